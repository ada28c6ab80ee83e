"""What a run records as it goes: rows of metrics, lineage, the summary and the progress bar."""

import importlib.metadata
import platform
import time
import uuid
from pathlib import Path
from typing import Any

import numpy as np

from scanrl._config.experiment import Experiment
from scanrl._core.contract import DATA, MEMBER, Mean, Metrics, Total
from scanrl._core.env import copies_of, spaces_of
from scanrl._core.log import log
from scanrl._core.tunable import options_of
from scanrl._run import hosts
from scanrl._run.executor import Executor
from scanrl._run.loggers import Loggers
from scanrl._run.progress import Progress
from scanrl._store import records
from scanrl._store.directory import RunDirectory, task_label
from scanrl._store.files import append_rows, number

_PACKAGES = ("scanrl", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint")
_SUMMARY_EVERY_S = 2.0


def new_summary(experiment: Experiment, executor: Executor, name: str) -> dict[str, Any]:
    settings, cfg, pbt = experiment.settings, executor.cfg, experiment.pbt
    packages = (*_PACKAGES, *sorted({env.backend for env in settings.env}))
    save_dir = settings.train.save_dir
    epochs = pbt["workflow_steps_per_iter"] if pbt else 0
    return {
        "format": records.FORMAT,
        "id": uuid.uuid4().hex,
        "status": "running",
        "algorithm": experiment.algorithm_name,
        "task": task_label(experiment),
        "steps": 0,
        "epoch": 0,
        "budget": cfg.train.total_timesteps,
        "best": None,
        "best_eval_return": None,
        "varied": list(pbt["search_space"] if pbt else settings.sweep),
        "pbt": pbt
        and {"epochs_per_round": epochs, "steps_per_round": epochs * cfg.steps_per_epoch},
        "members": [
            {
                "seed": seed,
                "hyper": {name: number(x) for name, x in (options_of(cfg) | swept).items()},
                "eval_return": None,
                "status": "running",
            }
            for seed, swept in experiment.members()
        ],
        "timing": dict.fromkeys(
            ("compile_s", "train_s", "steps_per_s", "eval_s", "log_s", "save_s"), 0.0
        ),
        "mesh": {axis: executor.mesh.shape[axis] for axis in (MEMBER, DATA)},
        "checkpoint_dir": str(Path(save_dir).expanduser().resolve() / name)
        if save_dir
        else "checkpoints",
        "spaces": spaces_of(executor.env).to_json(),
        "max_episode_steps": [batch.task.max_episode_steps for batch in copies_of(executor.env)],
        "versions": {"python": platform.python_version()}
        | {package: importlib.metadata.version(package) for package in packages},
        "devices": [f"{d.device_kind} {d.id}" for d in executor.mesh.devices.flat],
    }


class Recorder:
    """Every process keeps the summary, so that all decide alike. Only the leader writes."""

    def __init__(
        self,
        experiment: Experiment,
        executor: Executor,
        directory: RunDirectory,
        summary: dict[str, Any],
        resumed: bool,
    ) -> None:
        self.summary, self._directory = summary, directory
        settings, cfg = experiment.settings, executor.cfg
        self._members, self._steps_per_epoch = summary["members"], cfg.steps_per_epoch
        self._tasks = [batch.name for batch in copies_of(executor.env)]
        self._leader, self._written = hosts.is_leader(), 0.0
        self._clock: float | None = None
        self._loggers = self._leader and Loggers(
            settings.log,
            directory.path,
            experiment.to_dict(),
            summary["id"],
            len(self._members),
            summary["steps"] if resumed else None,
        )
        shown = settings.verbose and self._leader
        self._progress = Progress(cfg.train.total_timesteps or 0, len(self._members), shown)

    def start_clock(self) -> None:
        self._clock = time.perf_counter() - self.summary["timing"]["train_s"]

    def stop_clock(self) -> None:
        self._seconds()
        self._clock = None

    def _seconds(self) -> float:
        timing = self.summary["timing"]
        if self._clock is not None:
            timing["train_s"] = time.perf_counter() - self._clock
            timing["steps_per_s"] = self.summary["steps"] * len(self._members) / timing["train_s"]
        return timing["train_s"]

    def reached(self, epoch: int) -> None:
        self.summary.update(epoch=epoch, steps=epoch * self._steps_per_epoch)
        self._progress.show(self.summary["steps"], self._seconds())

    def log(
        self, epoch: int, metrics: Metrics, finite: np.ndarray, returns: np.ndarray | None
    ) -> None:
        """`finite` is [members], and `returns` [members, tasks] if they were evaluated."""
        columns = {name: _over_devices(value) for name, value in metrics.items()}
        if returns is not None:
            columns["eval_return"] = returns.mean(axis=1)
            if len(self._tasks) > 1:
                columns |= {f"eval_return/{n}": returns[:, i] for i, n in enumerate(self._tasks)}
        self._write_rows(epoch, columns, finite)

    def log_round(
        self,
        epoch: int,
        metrics: Metrics,
        scores: np.ndarray,
        parent: np.ndarray,
        used: dict[str, np.ndarray],
        options: dict[str, np.ndarray],
    ) -> None:
        """One round of a workflow, which trained with the options `used` and left `options`."""
        columns = {name: _over_devices(value) for name, value in metrics.items()}
        columns |= {f"hyper/{name}": used[name] for name in self.summary["varied"]}
        self._write_rows(epoch, columns | {"eval_return": scores}, ~np.isnan(scores))
        iteration, copies = epoch // self.summary["pbt"]["epochs_per_round"], []
        for index, member in enumerate(self._members):
            member["hyper"] = {name: number(options[name][index]) for name in member["hyper"]}
            if parent[index] != index:
                member.pop("diverged_at", None)
                member.update(status="running", eval_return=None)
                copy = {"iteration": iteration, "member": index, "parent": int(parent[index])}
                copies.append(copy | {"hyper": member["hyper"]})
        if self._leader:
            append_rows(self._directory.path / "lineage.jsonl", copies)

    def _write_rows(self, epoch: int, columns: dict[str, np.ndarray], finite: np.ndarray) -> None:
        step, seconds, rows = epoch * self._steps_per_epoch, round(self._seconds(), 3), []
        for index, member in enumerate(self._members):
            row: dict[str, Any] = {"member": index, "epoch": epoch, "step": step, "time": seconds}
            row |= {"episode_return": None, "episode_length": None}
            rows.append(row | {name: number(values[index]) for name, values in columns.items()})
            member["eval_return"] = rows[-1].get("eval_return", member["eval_return"])
            if not finite[index] and member["status"] != "diverged":
                member.update(status="diverged", diverged_at=step, eval_return=None)
                log.warning(f"member {index} has diverged by step {step:,}.")
        if self._loggers:
            append_rows(self._directory.path / "metrics.jsonl", rows)
            self._loggers.write(rows)
            self._progress.note(rows)
            if time.monotonic() - self._written > _SUMMARY_EVERY_S:
                self.write_summary()

    def notes(self) -> dict[str, Any]:
        """What a checkpoint needs, beyond its arrays, to put the records back as they are now."""
        if not self._loggers:
            return {}
        self._loggers.flush()
        kept = {key: self.summary[key] for key in ("epoch", "steps", "members", "timing")}
        return {"summary": kept, "journals": self._directory.journal_sizes()}

    def write_summary(self) -> None:
        if self._leader:
            self._directory.write_summary(self.summary)
            self._written = time.monotonic()

    def close(self) -> None:
        self._progress.close()
        if self._loggers:
            self._loggers.close()

    def conclude(self, status: str) -> None:
        self.summary["status"] = status
        for member in self._members:
            member["status"] = "diverged" if member["status"] == "diverged" else status
        self.write_summary()


def _over_devices(metric: Any) -> np.ndarray:
    """From [slots, data] to [slots]."""
    if isinstance(metric, Mean):
        with np.errstate(all="ignore"):
            return metric.total.sum(axis=1) / metric.weight.sum(axis=1)
    return metric.value.sum(axis=1) if isinstance(metric, Total) else metric.mean(axis=1)
