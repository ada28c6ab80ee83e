"""Hydra's command-line flags: read where they have a meaning here, and otherwise answered."""

import argparse
import os
from pathlib import Path

from scanrl._config.compose import SUFFIXES
from scanrl._core.errors import InputError

_USUAL_FOLDERS = (".", "conf", "config", "configs")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("as in Hydra")
    group.add_argument("--config-name", "-cn", metavar="NAME", help="--config DIR/NAME")
    group.add_argument(
        "--config-path", "-cp", "--config-dir", "-cd", metavar="DIR", action="append",
        help=f"where NAME is (default: {', '.join(_USUAL_FOLDERS)})",
    )  # fmt: skip
    group.add_argument("--cfg", "-c", metavar="job", help="--print-config")
    group.add_argument("--resolve", action="store_true", help=argparse.SUPPRESS)
    group.add_argument("--multirun", "-m", action="store_true", help=argparse.SUPPRESS)


def translate(args: argparse.Namespace, script: Path | None) -> None:
    """Set `args.config` and `args.print_config` from them."""
    if args.multirun:
        raise InputError(
            "--multirun (-m) is Hydra's. Here one run holds many members: use num_seeds=N for "
            "seeds, and 'sweep.lr=[1e-3,3e-4]' for an option that is a float. For any other key, "
            "start one run for each value."
        )
    if args.cfg not in (None, "job"):
        raise InputError(f"--cfg {args.cfg}: there is only the job's config. Use --print-config.")
    if args.resolve and not (args.cfg or args.print_config):
        raise InputError("--resolve goes with --cfg job. References are always resolved.")
    args.print_config |= bool(args.cfg)
    if args.config_name or args.config_path:
        if args.config:
            raise InputError("give either --config, or --config-name and --config-path.")
        args.config = _find(args.config_name or "config", args.config_path, script)


def _find(name: str, given: list[str] | None, script: Path | None) -> str:
    bases = [Path(), *([script.parent] if script else [])]
    folders = [base / os.path.expanduser(x) for x in given or _USUAL_FOLDERS for base in bases]
    for path in (f"{folder / name}{suffix}" for folder in folders for suffix in ("", *SUFFIXES)):
        if os.path.isfile(path):
            return path
    if given:
        raise InputError(
            f"--config-name {name}: there is no such file in {', '.join(given)}. "
            "Name one that is there, or give its path with --config."
        )
    return name  # which may be a shipped config
