"""What a run records as it goes: rows of metrics, lineage, the summary and the progress bar."""

import contextlib
import importlib.metadata
import platform
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from scanrl._config.experiment import Experiment
from scanrl._core.algorithm.contract import Metrics, Total
from scanrl._core.env.env import (
    OVERFLOWS,
    Env,
    logged_roles,
    refuse_overflow,
    spaces_of,
    vector_envs_of,
)
from scanrl._core.env.vector import VectorEnv
from scanrl._core.errors import InputError, log
from scanrl._core.options.settings import options_of
from scanrl._core.training.member import (
    RETURN,
    is_reserved,
    over_devices,
    ranked_role,
    require_scalar,
    return_columns,
)
from scanrl._runner import hosts
from scanrl._runner.executor import Executor
from scanrl._runner.loggers import Loggers
from scanrl._runner.progress import Progress
from scanrl._runner.store import records, upgrade
from scanrl._runner.store.directory import RunDirectory, task_label
from scanrl._runner.store.files import append_columns, append_rows, number, numbers
from scanrl._tasks import suites

_PACKAGES = ("scanrl", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint")
_SUMMARY_EVERY_S = 2.0
_SUMMARY_SHARE = 0.01  # of the time, at most: a summary of many members is slow to write
_CHECKPOINTED = ("epoch", "steps", "members", "timing", "init_from", "lowest_return")
_NAMED_MEMBERS = 5  # when more diverge at once, they share a warning

Columns = dict[str, np.ndarray]  # by name, each [members]


def new_summary(
    experiment: Experiment, executor: Executor, directory: RunDirectory
) -> dict[str, Any]:
    settings, cfg, pbt = experiment.settings, executor.cfg, experiment.pbt
    envs = (*settings.env, *settings.eval_env)
    packages = (*_PACKAGES, *sorted({p for env in envs for p in suites.packages(env.backend)}))
    save_dir, name, run = settings.train.save_dir, directory.name, directory.path
    epochs = pbt["workflow_steps_per_iter"] if pbt else 0
    hyper = {name: (numbers if np.ndim(x) else number)(x) for name, x in options_of(cfg).items()}
    return {
        "format": records.FORMAT,
        "id": uuid.uuid4().hex,
        "status": "running",
        "algorithm": experiment.algorithm_name,
        "task": task_label(experiment),
        "steps": 0,
        **({"unit": "updates"} if cfg.buffer.type == "Dataset" else {}),
        "epoch": 0,
        "budget": cfg.train.total_timesteps,
        "best": None,
        "best_eval_return": None,
        **({"rank_by": role} if (role := ranked_role(cfg, executor.env)) else {}),
        "varied": list(pbt["search_space"] if pbt else settings.sweep),
        "pbt": pbt
        and {"epochs_per_round": epochs, "steps_per_round": epochs * cfg.steps_per_epoch},
        **({"populations": _populations(experiment)} if pbt else {}),
        "members": [
            {
                "seed": seed,
                "hyper": hyper | {name: number(x) for name, x in swept.items()},
                "eval_return": None,
                "status": "running",
            }
            for seed, swept in experiment.members()
        ],
        "timing": dict.fromkeys(
            ("compile_s", "train_s", "steps_per_s", "eval_s", "log_s", "save_s"), 0.0
        ),
        "mesh": executor.sizes,
        "compact_replay": cfg.buffer.compact,
        "checkpoint_dir": str(Path(save_dir).expanduser().resolve() / name)
        if save_dir
        else "checkpoints",
        **({"saved_from": str(run)} if save_dir else {}),
        "spaces": spaces_of(executor.env).to_json(),
        "max_episode_steps": [
            batch.task.max_episode_steps for batch in vector_envs_of(executor.env)
        ],
        **_of_tasks(executor.env),
        "versions": {"python": platform.python_version(), **dict(_versions(packages))},
        "devices": [f"{d.device_kind} {d.id}" for d in executor.devices],
    }


def _of_tasks(env: Env) -> dict[str, Any]:
    """What loading and exporting a policy need, as neither builds the tasks."""
    vectors = vector_envs_of(env)
    simulator, *others = map(_simulator, vectors)
    found = {
        "info": any(x.info for x in vectors) and [dict(x.info) for x in vectors],
        "simulator": all(other == simulator for other in others) and simulator,
    }
    return {key: value for key, value in found.items() if value}


def _simulator(vector: VectorEnv) -> dict[str, Any]:
    found, repeat = vector.task.simulator(), vector.config.action_repeat if vector.config else 1
    return found and found | {"control_period": round(found["control_period"] * repeat, 9)}


def _populations(experiment: Experiment) -> list[dict[str, Any]]:
    firsts = experiment.members()[:: experiment.pbt.pop_size]
    return [{"seed": seed, "best": None, "best_eval_return": None} for seed, _ in firsts]


def _versions(packages: Iterable[str]) -> Iterator[tuple[str, str]]:
    for package in packages:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # an optional one
            yield package, importlib.metadata.version(package)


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
        self._env = executor.env
        self._leader, self._summary_due = hosts.is_leader(), 0.0
        self._renamed: set[str] = set()
        self._lacked_scores = False
        self.scheduled: dict[str, float] = {}  # the values of `train.schedule` that are in force
        summary.update({name: summary.get(name, 0) for name in records.FAULT_NAMES})
        self._clock: float | None = None
        self._loggers = self._leader and Loggers(
            settings.log,
            directory.path,
            experiment.to_dict(),
            summary["id"],
            summary["steps"] if resumed else None,
        )
        shown = settings.verbose and self._leader
        total, unit = cfg.train.total_timesteps or 0, records.unit_of(summary)
        is_self_play = spaces_of(executor.env).self_play
        roles = logged_roles(executor.env)
        self._progress = Progress(total, len(self._members), shown, unit, is_self_play, roles)

    def count(self, name: str, number: Any) -> None:
        """Add to one of `records.FAULT_NAMES`: a number, or one for each member."""
        before = self.summary[name]
        self.summary[name] += int(np.nansum(np.asarray(number, float)))
        if self._leader and not before:
            for line in records.describe_faults({name: self.summary[name]}):
                log.warning(f"so far, {line}")

    def start_clock(self) -> None:
        self._clock = time.perf_counter() - self.summary["timing"]["train_s"]

    def stop_clock(self) -> None:
        self._seconds()
        self._clock = None

    @contextlib.contextmanager
    def timed(self, name: str) -> Iterator[None]:
        """Add the time that this block takes to one of the summary's timings."""
        began = time.perf_counter()
        yield
        self.summary["timing"][name] += time.perf_counter() - began

    def _seconds(self) -> float:
        timing = self.summary["timing"]
        if self._clock is not None:
            timing["train_s"] = time.perf_counter() - self._clock
            timing["steps_per_s"] = self.summary["steps"] * len(self._members) / timing["train_s"]
        return timing["train_s"]

    def reached(self, epoch: int) -> None:
        self.summary.update(epoch=epoch, steps=epoch * self._steps_per_epoch)
        self._progress.show(self.summary["steps"], self._seconds())

    def follow(self, values: dict[str, float]) -> None:
        self.scheduled = values
        for member in self._members:
            member["hyper"] = member["hyper"] | {name: number(x) for name, x in values.items()}

    def log(
        self,
        epoch: int,
        metrics: Metrics,
        finite: np.ndarray,
        returns: np.ndarray | None = None,
        extras: Columns | None = None,
    ) -> Columns:
        """`finite` is [members], and `returns` [members, tasks] if they were evaluated."""
        columns = self._take_metrics(metrics)
        columns |= {f"hyper/{name}": np.full(len(finite), x) for name, x in self.scheduled.items()}
        if returns is not None:
            columns |= return_columns(self._env, returns)
            columns |= self.take_extras(extras or {}, finite)
        return self._write_rows(epoch, columns, finite)

    def log_round(
        self,
        epoch: int,
        metrics: Metrics,
        scores: np.ndarray,
        parent: np.ndarray,
        used: dict[str, np.ndarray],
        options: dict[str, np.ndarray],
        evaluation: Columns,
        scored_by: str,
    ) -> Columns:
        """One round of a workflow, which trained with the options `used` and left `options`."""
        columns = self._take_metrics(metrics)
        columns |= {f"hyper/{name}": used[name] for name in self.summary["varied"]}
        columns |= {RETURN: np.full(len(scores), np.nan)}
        columns |= self.take_extras(evaluation, ~np.isnan(scores))
        if scored_by == RETURN:
            columns[RETURN] = scores
        else:
            self._take_scores(scores, scored_by)
        written = self._write_rows(epoch, columns, ~np.isnan(scores))
        if scored_by in (RETURN, "episode_return") and records.has_opposed_roles(self.summary):
            raise InputError(records.no_ranking(self.summary))
        iteration, copies = epoch // self.summary["pbt"]["epochs_per_round"], []
        values = {name: numbers(options[name]) for name in self._members[0]["hyper"]}
        for index, member in enumerate(self._members):
            member["hyper"] = {name: each[index] for name, each in values.items()}
            if parent[index] != index:
                member.pop("diverged_at", None)
                member.update(_unscored(member), status="running")
                copy = {"iteration": iteration, "member": index, "parent": int(parent[index])}
                copies.append(copy | {"hyper": member["hyper"]})
        if self._leader:
            append_rows(self._directory.path / "lineage.jsonl", copies)
        return written

    def _take_scores(self, scores: np.ndarray, name: str) -> None:
        for member, score in zip(self._members, numbers(scores), strict=True):
            member["score"] = score
        if np.isneginf(scores).any() and self._leader and not self._lacked_scores:
            self._lacked_scores = True
            log.warning(
                f"score_by: {np.isneginf(scores).sum():,} member(s) had no {name} in a round, as "
                "when no episode ends in it. Such a member is neither replaced nor copied. If "
                "that is common, raise workflow_steps_per_iter."
            )

    def close_populations(self, fresh: list[float | None], outcome: Any) -> None:
        """Name each one's winner, and give every member its `outcome` on new episodes."""
        winners = records.winners_of(self.summary)
        for population, best in zip(self.summary["populations"], winners, strict=True):
            population.update(best=best, best_eval_return=None if best is None else fresh[best])
        for member, score in zip(self._members, numbers(outcome.returns.mean(axis=1)), strict=True):
            member[RETURN] = score
        self.take_extras(outcome.extras, np.isfinite(outcome.returns).all(axis=1))
        self.summary["same_episodes"] = bool(outcome.alike[self.summary["best"]])
        if self._leader and self.summary["same_episodes"]:
            log.warning(
                f"{records.SAME_EPISODES.format('the winner')} Select with "
                "score_by=episode_return, and test the winner with `scanrl eval --sample`."
            )

    def take_extras(self, extras: Columns, finite: np.ndarray) -> Columns:
        """An evaluation's further columns, noted in the summary. A diverged member has none."""
        refuse_overflow(self._env, extras.get(f"eval_{OVERFLOWS}", 0))
        columns = {name: np.where(finite, x, np.float32("nan")) for name, x in extras.items()}
        for name, values in columns.items():
            for member, value in zip(self._members, numbers(values), strict=True):
                member[name] = value
        return columns

    def _take_metrics(self, metrics: Metrics) -> dict[str, np.ndarray]:
        """The algorithm's metrics as columns, with the faults among them counted."""
        if isinstance(overflows := metrics.get(OVERFLOWS), Total):
            refuse_overflow(self._env, overflows.value)
        missing = np.full(len(self._members), np.nan)
        columns = {"episode_return": missing, "episode_length": missing}
        for name, metric in metrics.items():
            with np.errstate(all="ignore"):  # a member that has diverged
                values = over_devices(metric)[: len(self._members)]
            require_scalar(name, values)
            if name in records.FAULTS and isinstance(metric, Total):
                self.count(name, values)
            columns[self._column_name(str(name))] = values
        return columns

    def _column_name(self, name: str) -> str:
        """Only a run that began before such names were refused can have a reserved one."""
        if not is_reserved(name):
            return name
        column = upgrade.renamed_metric(name)
        if name not in self._renamed:
            self._renamed.add(name)
            log.warning(f"the algorithm's metric '{name}' is now logged as '{column}'.")
        return column

    def _write_rows(self, epoch: int, columns: Columns, finite: np.ndarray) -> Columns:
        step, size = epoch * self._steps_per_epoch, len(self._members)
        seconds = round(self._seconds(), 3)
        columns = {name: values[:size] for name, values in columns.items()}
        if "eval_return" in columns:
            for member, score in zip(self._members, numbers(columns["eval_return"]), strict=True):
                member["eval_return"] = score
        returns = np.concatenate([columns[x] for x in ("episode_return", RETURN) if x in columns])
        if (lowest := number(returns[np.isfinite(returns)].min(initial=np.inf))) is not None:
            self.summary["lowest_return"] = min(lowest, self.summary.get("lowest_return", lowest))
        self._compare_roles(columns)
        self._mark_diverged(np.flatnonzero(~finite[:size]).tolist(), step)
        when = {"epoch": epoch, "step": step, "time": seconds}
        place = {"member": np.arange(size)} | {k: np.full(size, x) for k, x in when.items()}
        if self._loggers:
            append_columns(self._directory.path / "metrics.jsonl", place | columns)
            self._loggers.write(step, {"epoch": epoch, "time": seconds}, columns)
            self._progress.note(columns)
            if time.monotonic() > self._summary_due:
                self.write_summary()
        return place | columns

    def _compare_roles(self, columns: Columns) -> None:
        """Note whether the roles' returns have ever differed."""
        for prefix in ("episode_return", RETURN):
            names = [f"{prefix}/{role}" for role in logged_roles(self._env)]
            each = [columns[name] for name in names if name in columns]
            if not all(np.allclose(x, each[0], rtol=1e-4, equal_nan=True) for x in each):
                self.summary["role_returns_differ"] = True

    def _mark_diverged(self, indices: list[int], step: int) -> None:
        new = [index for index in indices if self._members[index]["status"] != "diverged"]
        for index in new:
            member = self._members[index]
            member.update(_unscored(member), status="diverged", diverged_at=step)
        for index in new[:_NAMED_MEMBERS]:
            log.warning(f"member {index} has diverged by step {step:,}.")
        if more := len(new[_NAMED_MEMBERS:]):
            log.warning(f"so have {more:,} more; summary.json has each member's status.")

    def notes(self) -> dict[str, Any]:
        """What a checkpoint needs, beyond its arrays, to put the records back as they are now."""
        if not self._loggers:
            return {}
        self._loggers.flush()
        keys = (*_CHECKPOINTED, *records.FAULT_NAMES)
        kept = {key: self.summary[key] for key in keys if key in self.summary}
        return {"summary": kept, "journals": self._directory.journal_sizes()}

    def write_summary(self) -> None:
        if self._leader:
            began = time.monotonic()
            self._directory.write_summary(self.summary)
            took = time.monotonic() - began
            self._summary_due = began + max(_SUMMARY_EVERY_S, took / _SUMMARY_SHARE)

    def close(self, has_failed: bool) -> None:
        self._progress.close()
        if self._loggers:
            self._loggers.close(has_failed)

    def conclude(self, status: str) -> None:
        self.summary["status"] = status
        for member in self._members:
            member["status"] = "diverged" if member["status"] == "diverged" else status
        if self._leader:
            for line in records.describe_faults(self.summary):
                log.warning(f"in all, {line}")
        self.write_summary()


def _unscored(member: Mapping[str, Any]) -> dict[str, None]:
    return {name: None for name in member if name.startswith("eval_") or name == "score"}
