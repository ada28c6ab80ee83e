"""Writing files so that a kill or a full disk never leaves half of one."""

import contextlib
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from scanrl._core.errors import ScanrlError


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ScanrlError(
            f"{error.filename or path}: cannot be written ({error.strerror or error}). "
            "Free some space, or choose a folder that is writable."
        ) from error


def write_atomically(path: Path, content: str | bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        try:
            with partial.open("wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def append_rows(path: Path, rows: list[dict[str, Any]]) -> None:
    text = "".join(json.dumps(row, allow_nan=False) + "\n" for row in rows)
    with writing(path), path.open("ab") as file:
        file.write(text.encode())


def number(value: Any) -> float | None:
    """A float32 as the shortest decimal that means it, or None if it is not finite."""
    return float(str(value)) if math.isfinite(value) else None
