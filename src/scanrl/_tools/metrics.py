"""Runs' logged rows, as one list for pandas."""

from pathlib import Path
from typing import Any


def load_metrics(*runs: str | Path) -> list[dict[str, Any]]:
    raise NotImplementedError
