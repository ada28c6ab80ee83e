"""`python -m scanrl._tools.release [VERSION]`: record the shipped files in `releases.json`."""

import argparse
import json
from pathlib import Path

from scanrl._config.code.releases import RECORD, digest

_SHIPPED = ("algos/[!_]*.py", "configs/**/*.yaml", "examples/*.py", "examples/*.yaml")


def shipped_files(clone: Path) -> dict[str, bytes]:
    paths = (path for pattern in _SHIPPED for path in clone.glob(pattern))
    return dict(sorted((path.relative_to(clone).as_posix(), path.read_bytes()) for path in paths))


def main() -> None:
    parser = argparse.ArgumentParser(description="Record the hashes of today's shipped files.")
    parser.add_argument("version", nargs="?", help="also keep them, and the configs, as a release")
    parser.add_argument("--clone", type=Path, default=Path(), help="default: this folder")
    parser.add_argument("--record", type=Path, default=RECORD, help="default: the package's")
    args = parser.parse_args()
    files, record = shipped_files(args.clone), json.loads(args.record.read_bytes())
    if "algos/ppo.py" not in files:
        parser.error(f"{args.clone.resolve()} is not a clone of scanrl. Give --clone.")
    if args.version in record["releases"]:
        parser.error(f"{args.version} is already recorded, and its runs rely on that record.")
    record["current"] = {name: digest(content) for name, content in files.items()}
    if args.version:
        configs = {
            name: content.decode().replace("\r\n", "\n")
            for name, content in files.items()
            if name.endswith(".yaml")
        }
        record["releases"][args.version] = {"hashes": record["current"], "configs": configs}
    args.record.write_bytes(json.dumps(record, indent=1).encode() + b"\n")


if __name__ == "__main__":
    main()
