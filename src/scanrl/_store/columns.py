"""Writing a logging point a column at a time, so that no Python code runs for each number."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from scanrl._store.files import writing


def numbers(values: np.ndarray) -> list[float | None]:
    """Each float as the shortest decimal that means it, or None if it is not finite."""
    return json.loads(_as_json(values))


def finite_mean(values: np.ndarray) -> float:
    """The mean of those values that are finite, or NaN."""
    finite = values[np.isfinite(values)]
    return float(finite.mean(dtype=float)) if finite.size else np.nan


def append_columns(path: Path, columns: Mapping[str, np.ndarray]) -> None:
    """Add a JSON line for each index of the columns, which are all [rows]."""
    fields = (json.dumps(name).replace("%", "%%") + ": %s" for name in columns)
    template = ("{" + ", ".join(fields) + "}\n").encode()
    cells = (_as_json(values)[1:-1].split(b",") for values in columns.values())
    text = b"".join(map(template.__mod__, zip(*cells, strict=True)))
    with writing(path), path.open("ab") as file:
        file.write(text)


def _as_json(values: np.ndarray) -> bytes:
    import orjson  # it prints floats ten times as fast as numpy does

    return orjson.dumps(np.ascontiguousarray(values), option=orjson.OPT_SERIALIZE_NUMPY)
