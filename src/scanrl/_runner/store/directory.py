"""Claiming a run directory and filling it, and finding the checkpoints that belong to it."""

import errno
import json
import os
import re
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from scanrl._config.experiment import Experiment
from scanrl._config.read import check_readable
from scanrl._core.errors import InputError, log
from scanrl._core.options.settings import Which
from scanrl._runner.store import checkpoints, hashes, provenance, records
from scanrl._runner.store.differences import differences, given_dataset, stored_dataset
from scanrl._runner.store.files import new_folder, write_atomically, writing
from scanrl._runner.store.inputs import Inputs
from scanrl._runner.store.stored_project import StoredProject
from scanrl._tasks.project.loading import MANIFEST
from scanrl._tasks.user_tasks import label

JOURNALS = ("metrics.jsonl", "lineage.jsonl")
_OURS = ("summary.json", "config.yaml", "algorithm.py", "checkpoints", MANIFEST, *JOURNALS)
_MOST_LISTED = 12  # epochs in a message


def task_label(experiment: Experiment) -> str:
    return "+".join(label(env) for env in experiment.settings.env)


def checkpoint_folder(run: Path, summary: Mapping[str, Any]) -> Path:
    return run / summary["checkpoint_dir"]  # which is absolute if train.save_dir was set


def own_checkpoints(run: Path, summary: Mapping[str, Any]) -> Iterator[tuple[Path, dict[str, Any]]]:
    """A run's whole checkpoints, newest first, less any that its original has made since."""
    is_shared = shares_checkpoints(run, summary)
    for path, notes in checkpoints.whole_ones(checkpoint_folder(run, summary)):
        sizes = notes.get("journals", {}).items() if is_shared else ()
        if all((run / x).is_file() and size <= (run / x).stat().st_size for x, size in sizes):
            yield path, notes


def own_kept(run: Path, summary: Mapping[str, Any]) -> dict[int, Path]:
    """Its kept agents by epoch, likewise."""
    kept = checkpoints.kept_in(checkpoint_folder(run, summary))
    if shares_checkpoints(run, summary):
        return {epoch: path for epoch, path in kept.items() if epoch <= summary["epoch"]}
    return kept


def shares_checkpoints(run: Path, summary: Mapping[str, Any]) -> bool:
    """Whether they lie outside the run, and were saved there by a run in another folder."""
    if not os.path.isabs(summary["checkpoint_dir"]):
        return False
    if "saved_from" in summary:
        return summary["saved_from"] != str(run)
    log = records.read_config(run).get("log", {})  # of a run that did not record it
    return Path(log.get("log_dir", ""), log.get("name") or run.name).resolve() != run


def named_run(experiment: Experiment) -> Path | None:
    """The folder that `log.name` names, if that is set."""
    settings = experiment.settings.log
    return Path(settings.log_dir).expanduser().resolve() / settings.name if settings.name else None


class RunDirectory:
    def __init__(self, experiment: Experiment, resume: bool) -> None:
        self._experiment, settings = experiment, experiment.settings.log
        if resume and settings.name is None:
            raise InputError("--resume needs log.name, to say which run to continue.")
        parent = Path(settings.log_dir).expanduser().resolve()
        self.path = parent / (settings.name or self._fresh_name())
        if not os.path.exists(self.path / "config.yaml"):
            check_readable(experiment.to_yaml())
        if re.search("[\ud800-\udfff]", str(self.path)):  # JAX cannot compile a file from there
            raise InputError(f"{str(self.path)!a} is not UTF-8. Choose another log.log_dir.")
        self._resume = resume
        self._lock: Any = None
        self._named = settings.name is not None
        self._inputs, self._began_in = Inputs(experiment), Path.cwd()
        self._earlier: dict[str, Any] | None = None
        self._origin: dict[str, Any] = {}
        self._project: StoredProject | None = None  # once this process has written it

    @property
    def name(self) -> str:
        """The run's `log.name`, given or made up."""
        return self._experiment.settings.log.name or self.path.name

    def _fresh_name(self) -> str:
        words = [self._experiment.algorithm_name, task_label(self._experiment)[:60]]
        name = "_".join(["pbt", *words] if self._experiment.workflow else words)
        return re.sub(r"[^\w+-]+", "-", name) + time.strftime("_%Y%m%d-%H%M%S")

    def earlier(self) -> dict[str, Any] | None:
        """The summary of the run to resume, if there is one. Nothing is written.

        Ask again after tracing, which shows more of what the user's code reads.
        """
        self._inputs.settle()
        if not self._named:
            return None
        # Unlike pathlib, os.path does not raise on a folder that cannot be entered.
        if blocker := next(filter(os.path.isfile, (self.path, *self.path.parents)), None):
            raise InputError(f"{blocker} is a file. Choose another log.name or log.log_dir.")
        if os.path.exists(self.path / records.STUDY):
            raise InputError(
                f"{self.path} holds a study, and this config is a single run. Give the study's "
                "sweep with --resume to continue it, or choose another log.name."
            )
        if not any(os.path.exists(self.path / name) for name in _OURS):
            self._check_against_study()
            return None
        if not self._resume:
            raise InputError(
                f"{self.path} already holds a run. Add --resume to continue it, "
                "or choose another log.name."
            )
        summary = records.read_summary(self.path)
        if not (self.path / "config.yaml").exists() and summary["steps"] == 0:
            return None  # it was killed while its first files were being written
        found = [
            f"  {key}: {value!r} is not the value that the run was given, whose hash it has"
            for key, value in hashes.changed(self._experiment, summary)
        ]
        if found := found or differences(self.path, self._inputs):
            raise InputError(
                f"{self.path} cannot be resumed, as this would change its training:\n"
                + "\n".join(found)
                + "\nUndo that, choose another log.name, or resume with the run's own config.yaml."
            )
        if self._experiment.upgrade and not self._earlier:
            log.info(self._experiment.upgrade)
        self._earlier = summary
        return summary

    def _check_against_study(self) -> None:
        """Once a study's new run has been traced: it must read what the others have."""
        if not (self._lock and os.path.exists(self.path.parent / records.STUDY)):
            return
        hashed = hashes.of_run(self._experiment, None)
        for other in sorted(x.parent for x in self.path.parent.glob("*/summary.json")):
            variable = hashed and hashes.other_variable(hashed, records.read_summary(other))
            if what := variable or StoredProject(other).changed(self._inputs):
                raise InputError(
                    f"{what} has changed since {other.name} was trained, so this run would "
                    "not compare with it. Undo that, and resume the study."
                )

    def claim(self) -> None:
        """Create the folder and lock it. The system drops the lock if this process dies."""
        with writing(self.path):
            if not self._named:
                self.path = new_folder(self.path)
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                self._lock = _locked(self.path / ".lock")
            except filelock.Timeout as held:
                raise InputError(
                    f"{self.path} is being written by another process. "
                    "Stop that one, or choose another log.name. If there is none, the lock has "
                    "outlived a killed job, as it can on a file system without flock: "
                    f"delete {held.lock_file}"
                ) from None

    def release(self) -> None:
        if self._lock:
            self._lock.release()

    def write_inputs(self) -> None:
        """The config, the Python files that it names and all that they need, as loaded."""
        for name, entry in self._inputs.entries.items():
            write_atomically(self.path / name, entry.source)
        project = StoredProject(self.path)
        if self._earlier and project.exists and not self._project:  # no change was found in it
            project.warn_of_versions(self._inputs)
            project.rename(stored_dataset(self.path), given_dataset(self._experiment))
        else:
            project.write(self._inputs)
            self._project = project
        paths = {str(x.path): project.file_of(name) for name, x in self._inputs.entries.items()}
        stored = records.stored_config(self.path) if self._earlier else None
        write_atomically(self.path / "config.yaml", self._experiment.to_yaml(paths, stored))

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        if self._project and self._project.is_behind(self._inputs):  # something was traced late
            self.write_inputs()
        own = [entry.path.parent for entry in self._inputs.entries.values() if entry.is_own]
        if not self._origin:
            self._origin = provenance.of_run([*own, self._began_in], self._earlier)
            if hashed := hashes.of_run(self._experiment, self._earlier):
                self._origin["hashed"] = hashed
        versions = self._inputs.versions() | summary["versions"]
        text = (
            json.dumps({**summary, **self._origin, "versions": versions}, indent=2, allow_nan=False)
            + "\n"
        )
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


def _locked(path: Path) -> Any:
    lock: Any = filelock.FileLock(path, thread_local=False)
    try:
        lock.acquire(blocking=False)
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):  # filelock itself knows ENOSYS
            raise
        lock = filelock.SoftFileLock(path.with_name(".lock.held"), thread_local=False)
        lock.acquire(blocking=False)
    return lock


def _is_integer(x: Any) -> bool:
    return isinstance(x, int | np.integer) and not isinstance(x, bool)


class StoredAgents:
    def __init__(self, run: str | Path, checkpoint: Which = "last") -> None:
        if not (_is_integer(checkpoint) or checkpoint in ("last", "best")):
            raise InputError(f"checkpoint is {checkpoint!r}. Use 'last', 'best' or a kept epoch.")
        self.path = Path(run).expanduser().resolve()
        self.summary = records.read_summary(self.path)

    def newest(self) -> tuple[Path, dict]:
        """The checkpoint, and its notes."""
        if found := next(own_checkpoints(self.path, self.summary), None):
            return found
        raise InputError(
            f"{self.path / self.summary['checkpoint_dir']} holds no whole checkpoint. "
            "Train, or resume, until one is saved."
        )

    def holder_of(self, checkpoint: Which) -> tuple[Path, dict]:
        """The checkpoint that holds those agents, and its notes."""
        if checkpoint == "best" and records.is_unranked(self.summary):
            why = records.no_ranking(self.summary)
            raise InputError(f"{self.path} has no best checkpoint: {why} Or use the last one.")
        if isinstance(checkpoint, str):
            return self.newest()
        kept = own_kept(self.path, self.summary)
        if path := kept.get(checkpoint):
            if notes := checkpoints.notes_if_whole(path):
                return path, notes
            raise InputError(f"{path} is damaged. Restore it from a copy, or choose another epoch.")
        newest = next(own_checkpoints(self.path, self.summary), None)
        if newest and newest[1]["summary"]["epoch"] == checkpoint:
            return newest
        epochs = [*map(str, kept)]
        if len(epochs) > _MOST_LISTED:
            epochs[_MOST_LISTED - 1 : -1] = ["..."]
        fix = f"Choose from {', '.join(epochs)}" if kept else "Train with train.keep_interval"
        raise InputError(
            f"{self.path} has kept no agent of epoch {checkpoint}. {fix}, or use last or best."
        )

    def index(self, member: int | None) -> int:
        """`member`, checked; or for None, the best one."""
        count = len(self.summary["members"])
        if member is None and count > 1 and records.is_unranked(self.summary):
            why = records.no_ranking(self.summary)
            raise InputError(
                f"{self.path} has no best member: {why} Or choose one, with --member or `member`."
            )
        if member is None:
            return records.winner_of(self.summary) or 0
        if not (_is_integer(member) and 0 <= member < count):
            raise InputError(f"{self.path} has no member {member!r}. Choose from 0 to {count - 1}.")
        return int(member)

    def check_member(self, index: int, best_score: float | None, is_sound: bool) -> None:
        """Refuse an agent that was never evaluated as the best, or that diverged and is unsound."""
        if best_score == -np.inf:
            raise InputError(
                f"{self.path}: member {index} has not been evaluated, so it has no best."
            )
        if self.summary["members"][index]["status"] == "diverged" and not is_sound:
            raise InputError(
                f"{self.path}: member {index} diverged. Choose another, or its best agent, with "
                '--checkpoint best or checkpoint="best".'
            )
