"""Training a study's runs one after another, and ending with its table and figure."""

import contextlib
import datetime
import functools
import os
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax

from scanrl._config.code.entries import one_run
from scanrl._config.experiment import Experiment
from scanrl._config.overrides import Override
from scanrl._core.errors import InputError, ScanrlError, describe
from scanrl._core.log import log, set_level
from scanrl._core.options.nodes import Node
from scanrl._run import backend, devices
from scanrl._run.callbacks import Callback
from scanrl._run.launch import launch
from scanrl._run.signals import Interrupted
from scanrl._store import records
from scanrl._study import child, grid, manifest
from scanrl._study.grid import Source
from scanrl._study.plan import Job, Study, begin, study_of
from scanrl._tools import plot
from scanrl._tools.formats import emit, printable

Trainer = Callable[[Job], str | None]  # returns why the run failed, if it did


class _Stopped(Exception):
    """By the user's callback."""


def train_here(
    config: str | Path | Node | None,
    overrides: Sequence[str | Override],
    file: Path | None,
    resume: bool,
    callback: Callback | None = None,
) -> Path:
    """Train a study in this process, and return its folder."""
    with grid.warning_once():
        with devices.ready_for_any_run():
            study = study_of(Source(config, overrides, file))
        experiments = [point.experiment for point in study.points]
        set_level(experiments[0].settings.log.level)
        devices.start(max(experiments, key=_demands), own_process=False)
        begin(study, resume)
    with contextlib.suppress(_Stopped):
        _work(study, study.jobs, functools.partial(_in_process, study, callback), quiet=True)
    return study.folder


def train_apart(study: Study, resume: bool, only: int | None, argv: Sequence[str]) -> None:
    """For the command line: train a study, or `only` one point of it, a process to a run."""
    set_level(study.points[0].experiment.settings.log.level)
    trainer: Trainer = functools.partial(child.train, study, argv=argv)
    if not backend.has_started():
        jax.config.update("jax_platforms", "cpu")  # the accelerator is for the runs
    elif jax.default_backend() != "cpu":  # the user's files have taken it already
        trainer = functools.partial(_in_process, study, None)
    begin(study, resume or only is not None)
    _work(study, [job for job in study.jobs if only in (None, job.number)], trainer, quiet=False)


def serve(source: Source) -> int:
    """In a child process: train the run that the study has ordered."""
    folder, name, job, file = child.take_order()
    experiment = None
    try:
        with grid.warning_once(said_already=True):
            experiment = job.load(source._replace(file=source.file or file), name)
        launch(experiment, True, own_process=True, finish=plot.write_curves)
    except Interrupted as stop:
        return 128 + stop.number
    except Exception as error:
        manifest.set_error(folder, job.folder, _reason(error))
        if isinstance(error, ScanrlError) and experiment and experiment.settings.debug:
            traceback.print_exc()
        raise
    return 0


def _work(study: Study, jobs: list[Job], trainer: Trainer, quiet: bool) -> None:
    failed: dict[str, str] = {}
    seconds: list[float] = []
    waiting = sum(not _has_ended(study.folder / job.folder, job.budget) for job in jobs)
    for job in jobs:
        run = study.folder / job.folder
        with manifest.claimed(study.folder, job.folder) as is_ours:
            if not is_ours:
                log.info(f"{run} is being trained by another process.")
                continue
            if not _has_ended(run, job.budget):
                _announce(study, job, waiting - len(seconds), seconds)
                manifest.set_error(study.folder, job.folder, None)
                began = time.monotonic()
                if error := trainer(job):
                    failed[job.folder] = error
                    manifest.set_error(study.folder, job.folder, error)
                seconds.append(time.monotonic() - began)
            elif records.read_summary(run)["status"] == "diverged":
                failed[job.folder] = manifest.error_of(study.folder, job.folder) or "it diverged."
    _conclude(study, quiet)
    if failed:
        lines = "".join(f"\n  {name}: {why}" for name, why in failed.items())
        raise ScanrlError(f"{len(failed)} of {len(jobs)} runs failed in {study.folder}:{lines}")


def _in_process(study: Study, callback: Callback | None, job: Job) -> str | None:
    raised: list[BaseException] = []

    def tell(rows: list[dict[str, Any]]) -> Any:
        assert callback is not None
        try:
            return callback([row | {"run": job.folder} for row in rows])
        except BaseException as error:
            raised.append(error)
            raise

    try:
        with one_run():
            with grid.warning_once(said_already=True):
                experiment = job.load(study.source, study.name)
            run = launch(experiment, True, False, plot.write_curves, callback and tell)
    except Interrupted as stop:
        raise Interrupted(stop.number, study.name) from None
    except Exception as error:
        if raised:
            raise
        is_explained = isinstance(error, ScanrlError)
        log.error(f"{job.folder}: {error if is_explained else traceback.format_exc()}")
        return _reason(error)
    if records.read_summary(run)["status"] != "finished":
        raise _Stopped
    return None


def _demands(experiment: Experiment) -> tuple[int, bool]:
    """JAX starts only once in a process, so it does for the run that asks the most."""
    cluster = experiment.settings.cluster
    counts = (cluster.num_devices, cluster.train_worker_num)
    return max(x if isinstance(x, int) else 1 for x in counts), cluster.deterministic


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, ScanrlError) else describe(error)


def _has_ended(run: Path, budget: int) -> bool:
    if not os.path.exists(run / "summary.json"):
        return False
    summary = records.read_summary(run)
    is_finished = summary["status"] == "finished" and summary["steps"] >= budget
    return is_finished or summary["status"] == "diverged"


def _announce(study: Study, job: Job, waiting: int, seconds: list[float]) -> None:
    if not study.points[job.number].experiment.settings.verbose:
        return
    count, place = len(study.jobs), study.jobs.index(job) + 1
    ended = sum(_has_ended(study.folder / x.folder, x.budget) for x in study.jobs)
    text = f"Run {place} of {count}: {job.folder}. The study is {ended / count:.0%} done"
    if seconds:
        left = datetime.timedelta(seconds=round(waiting * sum(seconds) / len(seconds)))
        text += f", with about {left} left"
    print(f"{text}.", file=sys.stderr, flush=True)


def _conclude(study: Study, quiet: bool) -> None:
    """Whichever process finds that no run is left writes the table and the figure."""
    from scanrl._tools.paper import write_study

    shown = [printable(str(study.folder))]
    budgets = {job.folder: job.budget for job in study.jobs}
    with manifest.locked(study.folder):
        left = sum(
            not (x.error or _has_ended(study.folder / x.folder, budgets.get(x.folder, 0)))
            for x in manifest.read(study.folder) or ()
        )
        if left:
            log.info(f"{left} run(s) are left. The last to end writes the table and the figure.")
        else:
            try:
                shown.insert(0, write_study(study.folder))
            except InputError as error:  # the runs are safe, and `scanrl plot` can draw them later
                log.warning(str(error))
    if not quiet:
        emit("\n".join(shown))
