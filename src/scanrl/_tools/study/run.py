"""Training a study's runs in turn, and ending with its report."""

import contextlib
import datetime
import functools
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax

from scanrl._config.compose import Config
from scanrl._config.experiment import Experiment
from scanrl._config.read import Override
from scanrl._core.errors import InputError, ScanrlError, log, set_level
from scanrl._runner import devices
from scanrl._runner.callback import Callback, Rows
from scanrl._runner.launch import launch
from scanrl._runner.signals import Interrupted
from scanrl._runner.store import records
from scanrl._speed.jax_internals import has_started
from scanrl._tasks.project.loading import one_run
from scanrl._tools.analysis import plot
from scanrl._tools.analysis.tables import emit, printable
from scanrl._tools.study import grid, manifest
from scanrl._tools.study.child import Child, reason
from scanrl._tools.study.grid import Source
from scanrl._tools.study.plan import OTHER_COMMAND, Job, Study, begin, has_ended, study_of

Trainer = Callable[[Job], str | None]  # returns why the run failed, if it did


class _Stopped(Exception):
    """By the user's callback."""


def train_here(
    config: Config,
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
    """For the command line: train a study, or `only` one point of it, in a child process."""
    set_level(study.points[0].experiment.settings.log.level)
    if not has_started():
        jax.config.update("jax_platforms", "cpu")  # the accelerator is for the runs
    with Child(study, argv) as child:
        trainer: Trainer = child.train
        if has_started() and jax.default_backend() != "cpu":  # the user's files have taken it
            trainer = functools.partial(_in_process, study, None)
        else:
            child.start()
        begin(study, resume or only is not None)
        jobs = [job for job in study.jobs if only in (None, job.number)]
        _work(study, jobs, trainer, quiet=False)


def _work(study: Study, jobs: list[Job], trainer: Trainer, quiet: bool) -> None:
    failed: dict[str, str] = {}
    seconds: list[float] = []
    waiting = sum(not has_ended(study.folder / job.folder, job.budget) for job in jobs)
    for job in jobs:
        run = study.folder / job.folder
        with manifest.claimed(study.folder, job.folder) as is_ours:
            if not is_ours:
                log.info(f"{run} is being trained by another process.")
                continue
            if not has_ended(run, job.budget):
                with manifest.locked(study.folder):
                    listed = {x.folder: x.digest for x in manifest.read(study.folder) or ()}
                if listed.get(job.folder) != job.fixed:
                    raise InputError(f"{study.folder}: {OTHER_COMMAND}")
                _announce(study, job, waiting - len(seconds), seconds)
                manifest.set_error(study.folder, job.folder, None)
                began = time.monotonic()
                error = trainer(job)
                if not (error or has_ended(run, job.budget)):
                    error = "it exited before it had finished, as when a simulator calls exit."
                if error:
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

    def tell(rows: Rows) -> Any:
        assert callback is not None
        for row in rows:
            row["run"] = job.folder
        try:
            return callback(rows)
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
        return reason(error)
    if records.read_summary(run)["status"] != "finished":
        raise _Stopped
    return None


def _demands(experiment: Experiment) -> int:
    """JAX starts only once in a process, so it does for the run that asks the most."""
    cluster = experiment.settings.cluster
    counts = (cluster.num_devices, cluster.train_worker_num)
    return max(x if isinstance(x, int) else 1 for x in counts)


def _announce(study: Study, job: Job, waiting: int, seconds: list[float]) -> None:
    if not study.points[job.number].experiment.settings.verbose:
        return
    count, place = len(study.jobs), study.jobs.index(job) + 1
    ended = sum(has_ended(study.folder / x.folder, x.budget) for x in study.jobs)
    text = f"Run {place} of {count}: {job.folder}. The study is {ended / count:.0%} done"
    if seconds:
        left = datetime.timedelta(seconds=round(waiting * sum(seconds) / len(seconds)))
        text += f", with about {left} left"
    print(f"{text}.", file=sys.stderr, flush=True)


def _conclude(study: Study, quiet: bool) -> None:
    """Whichever process finds that no run is left writes the table and the figure."""
    from scanrl._tools.analysis.report import write_study

    shown = [printable(str(study.folder))]
    budgets = {job.folder: job.budget for job in study.jobs}
    with manifest.locked(study.folder):
        left = sum(
            not (x.error or has_ended(study.folder / x.folder, budgets.get(x.folder, 0)))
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
