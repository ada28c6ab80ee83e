"""`scanrl list`: the shipped algorithms and configs, and each suite's tasks."""

import argparse
import importlib.metadata
import textwrap

from scanrl._config.compose import shipped_configs
from scanrl._env.suites import adapter, names, packages
from scanrl._errors import InputError
from scanrl._project.loading import shipped_algorithms


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(args: argparse.Namespace) -> int:
    sections = {"Algorithms": list(shipped_algorithms()), "Configs": shipped_configs()}
    for suite in names():
        try:
            extra = getattr(adapter(suite), "EXTRA", None)
        except InputError as error:
            sections[f"{suite} tasks"] = [str(error)]
            continue
        is_missing = extra and not all(map(_is_installed, packages(suite)))
        missing = f" (needs the extra '{extra}')" if is_missing else ""
        sections[f"{suite} tasks{missing}"] = adapter(suite).tasks() or ["(your own classes)"]
    for title, items in sections.items():
        lines = textwrap.wrap("  ".join(items), 96, break_on_hyphens=False)
        print(f"{title}:", *(f"  {line}" for line in lines), sep="\n")
    return 0


def _is_installed(package: str) -> bool:
    return any(importlib.metadata.distributions(name=package))
