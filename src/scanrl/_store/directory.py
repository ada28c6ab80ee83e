"""Claiming a run directory, filling it, and checking that a resume continues the same run."""

import difflib
import json
import os
import re
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from scanrl._config.experiment import Experiment
from scanrl._config.own_tasks import label, user_task
from scanrl._config.resolve import load
from scanrl._core.errors import InputError
from scanrl._store import records
from scanrl._store.files import write_atomically, writing

JOURNALS = ("metrics.jsonl", "lineage.jsonl")
_OURS = ("summary.json", "config.yaml", "algorithm.py", "checkpoints", *JOURNALS)
# Keys that a resume may change, as they leave the weights alone. The budget has its own check.
_FREE = re.compile(
    r"debug|verbose|num_iters|log\..*|cluster\..*|"
    r"(target_workflow\.)?train\.(total_timesteps|max_epochs|(eval|save)_interval|parallel)|"
    r"(target_workflow\.)?buffer\.storage\.device|train\.eval_episodes"
)


def task_label(experiment: Experiment) -> str:
    return "+".join(label(env) for env in experiment.settings.env)


def checkpoint_folder(run: Path, summary: Mapping[str, Any]) -> Path:
    return run / summary["checkpoint_dir"]  # which is absolute if train.save_dir was set


class RunDirectory:
    def __init__(self, experiment: Experiment, resume: bool) -> None:
        self._experiment, log = experiment, experiment.settings.log
        if resume and log.name is None:
            raise InputError("--resume needs log.name, to say which run to continue.")
        parent = Path(log.log_dir).expanduser().resolve()
        self.path = parent / (log.name or self._fresh_name())
        self._resume, self._lock = resume, None
        self._named = log.name is not None

    @property
    def name(self) -> str:
        """The run's `log.name`, given or made up."""
        return self._experiment.settings.log.name or self.path.name

    def _fresh_name(self) -> str:
        words = [self._experiment.algorithm_name, task_label(self._experiment)[:60]]
        name = "_".join(["pbt"] * bool(self._experiment.workflow) + words)
        return re.sub(r"[^\w+-]+", "-", name) + time.strftime("_%Y%m%d-%H%M%S")

    def earlier(self) -> dict[str, Any] | None:
        """The summary of the run to resume, if there is one. Nothing is written."""
        if not self._named:
            return None
        # Unlike pathlib, os.path does not raise on a folder that cannot be entered.
        if blocker := next(filter(os.path.isfile, (self.path, *self.path.parents)), None):
            raise InputError(f"{blocker} is a file. Choose another log.name or log.log_dir.")
        if not any(os.path.exists(self.path / name) for name in _OURS):
            return None
        if not self._resume:
            raise InputError(
                f"{self.path} already holds a run. Add --resume to continue it, "
                "or choose another log.name."
            )
        summary = records.read_summary(self.path)
        if not (self.path / "config.yaml").exists() and summary["steps"] == 0:
            return None  # it was killed while its first files were being written
        if differences := list(self._differences()):
            raise InputError(
                f"{self.path} cannot be resumed, as this would change its training:\n"
                + "\n".join(differences)
                + "\nUndo that, choose another log.name, or resume with the run's own config.yaml."
            )
        return summary

    def _differences(self) -> Iterator[str]:
        stored = load(self.path / "config.yaml", check_tasks=False)
        before, after = (_flat(e.to_dict(_copy_names(e))) for e in (stored, self._experiment))
        for key in sorted(before.keys() | after.keys()):
            if before.get(key) != after.get(key) and not _FREE.fullmatch(key):
                yield f"  {key}: was {before.get(key)!r}, is now {after.get(key)!r}"
        now = _sources(self._experiment)
        for name, source in _sources(stored).items():
            old, new = (
                s.decode(errors="replace").splitlines() for s in (source, now.get(name, b""))
            )
            diff = list(difflib.unified_diff(old, new, f"{name} then", "now", n=0, lineterm=""))
            yield from (f"  {line}" for line in diff[:40])

    def claim(self) -> None:
        """Create the folder and lock it. The system drops the lock if this process dies."""
        with writing(self.path):
            if not self._named:
                self._make_unique()
            self.path.mkdir(parents=True, exist_ok=True)
            lock: Any = filelock.FileLock(self.path / ".lock", thread_local=False)
            try:
                lock.acquire(blocking=False)
            except filelock.Timeout:
                raise InputError(
                    f"{self.path} is being written by another process. "
                    "Stop that one, or choose another log.name."
                ) from None
        self._lock = lock

    def _make_unique(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        name, number = self.path.name, 1
        while True:
            try:
                return self.path.mkdir()
            except FileExistsError:
                number += 1
                self.path = self.path.with_name(f"{name}-{number}")

    def release(self) -> None:
        if self._lock:
            self._lock.release()

    def write_inputs(self) -> None:
        """The config, and the Python files that it names, as they were loaded."""
        for name, source in _sources(self._experiment).items():
            write_atomically(self.path / name, source)
        text = self._experiment.to_yaml(_copy_names(self._experiment))
        write_atomically(self.path / "config.yaml", text)

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        text = json.dumps(summary, indent=2, allow_nan=False) + "\n"
        write_atomically(self.path / "summary.json", text)

    def journal_sizes(self) -> dict[str, int]:
        """How long the row files are, once they are safely on disk."""
        sizes = {}
        for path in (self.path / name for name in JOURNALS):
            if path.exists():
                with writing(path), path.open("ab") as file:
                    os.fsync(file.fileno())
                    sizes[path.name] = file.tell()
        return sizes

    def rewind(self, sizes: Mapping[str, int]) -> None:
        """Drop the rows written after a checkpoint, as they will be written again."""
        for name in JOURNALS[: 2 if self._experiment.workflow else 1]:
            with writing(self.path / name), (self.path / name).open("ab") as file:
                file.truncate(min(sizes.get(name, 0), file.tell()))


def _copy_names(experiment: Experiment) -> dict[str, str]:
    """The name in the run directory of each Python file that the config names."""
    names = {str(experiment.algorithm.__file__): "algorithm.py"}
    if experiment.workflow:
        names[str(experiment.workflow.__file__)] = "workflow.py"
    for own in filter(None, (user_task(env.task) for env in experiment.settings.env)):
        name = own[0].name
        while str(own[0]) not in names and name in (*names.values(), "workflow.py"):
            name = f"env_{name}"
        names.setdefault(str(own[0]), name)
    return names


def _sources(experiment: Experiment) -> dict[str, bytes]:
    modules = filter(None, (experiment.algorithm, experiment.workflow))
    loaded = {module.__file__: module for module in modules}
    return {
        name: loaded[path].__source__ if path in loaded else _read(Path(path))
        for path, name in _copy_names(experiment).items()
    }


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Restore it from a copy.") from None


def _flat(tree: Any, prefix: str = "") -> dict[str, Any]:
    if isinstance(tree, list) and any(isinstance(item, Mapping) for item in tree):
        tree = dict(enumerate(tree))
    if not isinstance(tree, Mapping):
        return {prefix[:-1]: tree}
    return {k: v for name, x in tree.items() for k, v in _flat(x, f"{prefix}{name}.").items()}
