"""Compile every program of every shipped config for one H100, and for eight.

python -m benchmarks.accelerator.configs [CONFIG ...] [--jobs N]

It can be stopped and given again: a config that compiled is passed over until it or scanrl's
version changes, or it is named.
"""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor

from benchmarks import peers
from benchmarks.accelerator.__main__ import compile_with, install
from benchmarks.fingerprints import fingerprint
from benchmarks.measure import HERE, Results, machine
from scanrl._config.compose import shipped_configs


def main() -> None:
    known = shipped_configs()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("configs", nargs="*", help="names from `scanrl list`; default: all")
    parser.add_argument("--jobs", type=int, default=1, help="configs to compile at once")
    args = parser.parse_args()
    if unknown := set(args.configs) - set(known):
        parser.error(f"no config {', '.join(unknown)}; `scanrl list` has their names")
    install(folder := peers.FOLDER.resolve() / "h100")
    results = Results(HERE / "results" / "configs.json")

    def has_compiled(name: str) -> bool:
        entry = results.entries.get(name, {})
        stands = entry.get("fingerprint") == fingerprint(name, [])
        return (
            stands and entry["machine"]["scanrl"] == machine()["scanrl"] and "failed" not in entry
        )

    def compile_one(name: str) -> None:
        try:
            found = compile_with("config", folder, {"config": name})
        except SystemExit as failure:
            found = {"failed": str(failure)[-1000:]}
        results.put(name, found | {"fingerprint": fingerprint(name, [])})
        print(f"{name}: {found}", file=sys.stderr)

    with ThreadPoolExecutor(args.jobs) as pool:
        list(pool.map(compile_one, args.configs or [x for x in known if not has_compiled(x)]))
    print(f"{sum(map(has_compiled, known))} of {len(known)} configs compile.")
    sys.exit(not all(map(has_compiled, args.configs or known)))


if __name__ == "__main__":
    main()
