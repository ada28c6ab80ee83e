"""The runs that a study's folder lists, and what each one's swept values call it."""

import json
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from scanrl._core.errors import InputError
from scanrl._store import records
from scanrl._store.records import Summary
from scanrl._tools import names

# These choose files, which the algorithm's name and the task's usually say well enough.
_FILE_KEYS = ("config", "agent", "policy.type", "workflow_cls")


class StudyRun(NamedTuple):
    path: Path
    summary: Summary
    method: str
    task: str


def is_study(folder: Path) -> bool:
    return (folder / records.STUDY).is_file()


def read_study(folder: Path, warn: Callable[[str], None]) -> list[StudyRun]:
    """Those that have begun. Runs of one method and task differ only in their seeds."""
    study, begun = _manifest(folder), []
    for run in study["runs"]:
        path = folder / run["folder"]
        if (path / "summary.json").exists():
            begun.append((path, records.read_summary(path), run["values"]))
        else:
            warn(f"{path} has {'failed' if run.get('error') else 'not begun'}, and is left out.")
    if not begun:
        raise InputError(f"{folder} is a study in which no run has begun. Try again once one has.")

    by_task = defaultdict(list)
    for _, summary, values in begun:
        by_task[summary["task"]].append(values)
    telling = {task: _varying(study["task_keys"], each) for task, each in by_task.items()}
    others = [key for key in study["keys"] if key not in study["task_keys"]]
    others = _varying(others, [run["values"] for run in study["runs"]])
    options = [key for key in others if key not in _FILE_KEYS]

    def claim(summary: Summary, values: dict[str, Any]) -> names.Claim:
        files = (str(values[key]) for key in others if key in _FILE_KEYS and key in values)
        parts = [part for file in files for part in _parts(file)]
        task = summary["task"] + _stated(telling[summary["task"]], values)
        stated = _stated(options, values)
        return names.Claim(names.of_algorithm(summary) + stated, stated, task, tuple(parts))

    claims = {json.dumps(values, sort_keys=True): claim(s, values) for _, s, values in begun}
    methods = dict(zip(claims, names.told_apart([*claims.values()], bare=True), strict=True))
    settings = (json.dumps(values, sort_keys=True) for _, _, values in begun)
    return [
        StudyRun(path, summary, methods[setting], claims[setting].task)
        for (path, summary, _), setting in zip(begun, settings, strict=True)
    ]


def _manifest(folder: Path) -> dict[str, Any]:
    path = folder / records.STUDY
    study = records.read_json(path)
    runs = study.get("runs")
    lists = (runs, study.get("keys"), study.get("task_keys"))
    if not (all(isinstance(each, list) for each in lists) and all(map(_is_run, runs or []))):
        raise InputError(f"{path} is damaged: its keys or runs are wrong. Restore it from a copy.")
    return study


def _is_run(run: Any) -> bool:
    return (
        isinstance(run, dict)
        and isinstance(run.get("folder"), str)
        and isinstance(run.get("values"), dict)
    )


def _varying(keys: list[str], settings: list[dict[str, Any]]) -> list[str]:
    return [key for key in keys if len({json.dumps(each.get(key)) for each in settings}) > 1]


def _parts(file: str) -> tuple[str, ...]:
    return Path(re.sub(r"\.(py|ya?ml)$", "", file)).parts


def _stated(keys: list[str], values: dict[str, Any]) -> str:
    """As in ` dueling=true`, with a key in full only if its last word would not do."""
    last = [key.rpartition(".")[2] for key in keys]
    return "".join(
        f" {_short(key) if last.count(word) == 1 else key}={_text(values[key])}"
        for key, word in zip(keys, last, strict=True)
        if key in values
    )


def _short(key: str) -> str:
    words = key.split(".")
    return ".".join(words[-2:]) if words[-1] in ("type", "mode") else words[-1]


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).replace('"', "")
