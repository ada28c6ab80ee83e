"""Printing a benchmark's table, and keeping the manual's copy of it current."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.measure import HERE

_PAGES = (HERE / "README.md", HERE.parent / "README.md", *HERE.parent.glob("docs/*.md"))


def show(name: str, results: Path, header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """If `results` is the project's own file, the table under `<!-- name -->` is replaced too."""
    lines = (header, ["---"] * len(header), *rows)
    table = "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)
    print(table)
    if results.resolve().parent == (HERE / "results").resolve():
        marked = rf"(?<=<!-- {re.escape(name)} -->\n\n)(\|.*\n)+"
        for page in _PAGES:
            page.write_text(re.sub(marked, lambda _: table, page.read_text("utf-8")), "utf-8")
