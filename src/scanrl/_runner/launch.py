"""From a validated config to a finished run directory: set-up, resuming and the last word."""

import contextlib
import math
import os
import shutil
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax

from scanrl._config.experiment import Experiment
from scanrl._core.errors import InputError, ScanrlError, log, set_level
from scanrl._core.options.settings import InitFrom
from scanrl._core.training.member import refuse_reserved
from scanrl._runner import devices, hosts, memory, signals
from scanrl._runner.callback import FAILED, STOP, Callback, Watcher
from scanrl._runner.executor import Executor
from scanrl._runner.garbage import seldom_collected
from scanrl._runner.guard import Guard
from scanrl._runner.layout import build_executor, build_programs
from scanrl._runner.loggers import check_loggers
from scanrl._runner.policy.envs import store_opponents
from scanrl._runner.programs import Carry, Programs
from scanrl._runner.recorder import Recorder, new_summary
from scanrl._runner.runner import Diverged, Runner
from scanrl._runner.store import arrays, checkpoints, records, warm_start
from scanrl._runner.store.directory import (
    RunDirectory,
    checkpoint_folder,
    own_checkpoints,
    own_kept,
    shares_checkpoints,
)
from scanrl._runner.store.files import new_folder, writing
from scanrl._runner.store.warm_start import Source

_STATUS = {STOP: "stopped", FAILED: "interrupted"}


@seldom_collected()
def launch(
    experiment: Experiment,
    resume: bool,
    own_process: bool,
    finish: Callable[[Path], None],
    callback: Callback | None = None,
    meanwhile: Callable[[], None] = lambda: None,
) -> Path:
    """Train, or go on training. Nothing is written until the run is known to be possible.

    `finish` may add files to a run that has ended, before it is marked so. `meanwhile` is
    called while training compiles.
    """
    settings = experiment.settings
    set_level(settings.log.level)
    check_loggers(settings.log)
    directory = RunDirectory(experiment, resume)
    origin = warm_start.wanted(experiment)  # before a stored project changes the working directory
    if not resume:
        warm_start.check_source(experiment)
    devices.start(experiment, own_process)
    earlier = hosts.from_leader(hosts.together(directory.earlier))
    executor = hosts.together(lambda: build_executor(experiment, earlier, run=directory.path))
    if earlier and _nothing_left(earlier, executor, directory.path):
        log.info(f"{directory.path} has already finished.")
        return directory.path

    began = time.perf_counter()
    programs = build_programs(experiment, executor)
    load_source, source = partial(_source, origin, experiment, executor, programs), None
    if earlier is None:
        refuse_reserved(programs.shapes.metrics, experiment.algorithm.__file__)
        source = load_source()
    has_saved = bool(earlier and earlier["steps"])
    cluster = settings.cluster
    acting = cluster.eval_worker_num or executor.mesh.devices.shape[1]
    each = sum(math.ceil(x.num_workers / acting) for x in (*settings.env, *settings.eval_env))
    workers = math.ceil(executor.size * acting / jax.process_count()) * each
    fits = partial(
        memory.check_fits, programs.shapes, executor.size, executor.mesh, workers=workers
    )
    episodes = settings.train.eval_episodes
    simulators = memory.simulators_bytes(executor.env, episodes, executor.size, executor.mesh)
    fits(simulators, has_saved)
    with contextlib.ExitStack() as undo:
        undo.callback(directory.release)
        guard = undo.enter_context(
            Guard(executor.env).watching(executor.size, acting, cluster.timeout_s)
        )
        programs.compile(meanwhile)
        fits(simulators + programs.scratch_bytes(), has_saved, programs.scratch_bytes(on_host=True))
        compile_s = time.perf_counter() - began

        stop = undo.enter_context(
            signals.deferred(own_process, guard.progress(), cluster.timeout_s)
        )
        summary, checkpoint, sizes = hosts.by_leader(lambda: _open(experiment, executor, directory))
        folder = checkpoint_folder(directory.path, summary)
        carry = None
        if checkpoint:  # before anything is rewritten, as it may be refused
            restoring = partial(arrays.restore, folder / checkpoint, programs.shapes, executor.size)
            carry, source = hosts.together(restoring), None
            guard.restore(hosts.together(lambda: checkpoints.envs_of(folder / checkpoint)))
        elif source := source or load_source():
            summary["init_from"] = source.record
        summary["timing"]["compile_s"] += compile_s
        hosts.by_leader(lambda: store_opponents(executor.env, directory.path))
        hosts.by_leader(lambda: _rewind(directory, summary, sizes))
        log.info(_announcement(summary, directory.path))
        recorder = Recorder(experiment, executor, directory, summary, earlier is not None)
        watcher, signal, has_failed = Watcher(callback), 0, True
        try:
            try:
                runner = Runner(experiment, executor, programs, recorder, folder, watcher, guard)
                signal = runner.run(carry or _first(programs, source), stop, bool(source))
                has_failed = bool(signal) or watcher.verdict == FAILED
            finally:
                recorder.close(has_failed)
        except Diverged:
            _conclude(recorder, directory.path, "diverged", finish)
            if watcher.error is None:
                raise
        except BaseException:
            with contextlib.suppress(ScanrlError):  # the disk may be the trouble
                recorder.conclude("interrupted")
            raise
        else:
            status = "interrupted" if signal else _STATUS.get(watcher.verdict, "finished")
            _conclude(recorder, directory.path, status, finish)
    if watcher.error is not None:
        raise watcher.error
    if watcher.verdict == FAILED:
        raise ScanrlError("another process's callback failed; its output says why.")
    if signal:
        raise signals.Interrupted(signal, directory.name)
    return directory.path


def _source(
    origin: InitFrom | None, experiment: Experiment, executor: Executor, programs: Programs
) -> Source | None:
    if origin is None:
        return None
    like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[2:], x.dtype), programs.shapes.agent)
    given = (executor.cfg, executor.env, like)
    return hosts.together(lambda: warm_start.load_source(origin, experiment, *given))


def _first(programs: Programs, source: Source | None) -> Carry:
    carry = programs.init()
    if source is None:
        return carry
    best = carry.best._replace(agent=source.put_in_slots(carry.best.agent))
    return carry._replace(agent=source.put_in_slots(carry.agent), best=best)


def _nothing_left(earlier: dict[str, Any], executor: Executor, run: Path) -> bool:
    budget = executor.cfg.train.total_timesteps or 0
    if budget < earlier["budget"]:
        raise InputError(
            f"{run} cannot be resumed with a smaller budget: it was {earlier['budget']:,} steps, "
            f"and is now {budget:,}. Give one at least as large."
        )
    return earlier["status"] == "finished" and budget == earlier["steps"]


def _open(
    experiment: Experiment, executor: Executor, directory: RunDirectory
) -> tuple[dict[str, Any], str | None, dict[str, int]]:
    """Claim the directory. Returns the summary, checkpoint and row files' sizes to start from.

    Only the leader does this, so that all processes start from the same checkpoint.
    """
    if experiment.settings.log.name and not os.path.exists(directory.path):  # before it is made
        fresh = new_summary(experiment, executor, directory)
        _check_unused(checkpoint_folder(directory.path, fresh))
    directory.claim()
    earlier = directory.earlier()  # again, as another process may have written since
    summary = new_summary(experiment, executor, directory)
    if earlier:
        own = checkpoint_folder(directory.path, summary)
        summary |= {key: earlier[key] for key in ("id", "algorithm", "checkpoint_dir")}
        if shares_checkpoints(directory.path, earlier):
            summary["checkpoint_dir"] = str(_copied_checkpoints(directory.path, earlier, own))
    folder = checkpoint_folder(directory.path, summary)
    if not earlier:
        _check_unused(folder)
    checkpoint, notes = next(checkpoints.whole_ones(folder), (None, {}))
    if earlier and not checkpoint and _had_checkpoints(earlier, folder):
        raise InputError(
            f"{folder} holds no whole checkpoint, so the run cannot be resumed. "
            "Restore one from a copy, or start again under another log.name."
        )
    name = checkpoint.name if checkpoint else None
    return summary | notes.get("summary", {}), name, notes.get("journals", {})


def _copied_checkpoints(run: Path, earlier: dict[str, Any], wanted: Path) -> Path:
    """A run that was copied or moved goes on in a new folder, and leaves the original's alone."""
    newest, _ = next(own_checkpoints(run, earlier), (None, None))
    if newest is None and earlier["steps"]:
        raise InputError(
            f"{earlier['checkpoint_dir']} holds no whole checkpoint of {run}. If that is a copy, "
            "its original has trained on. Resume the original, or copy it again."
        )
    folder = new_folder(wanted)
    with writing(folder):
        if newest:
            shutil.copytree(newest, folder / newest.name)
        for kept in own_kept(run, earlier).values():
            shutil.copytree(kept, folder / checkpoints.KEPT / kept.name)
    return folder


def _check_unused(folder: Path) -> None:
    if checkpoints.numbered(folder) or checkpoints.numbered(folder / checkpoints.KEPT):
        raise InputError(
            f"{folder} holds another run's checkpoints, or folders numbered like them. "
            "Choose another train.save_dir."
        )


def _had_checkpoints(earlier: dict[str, Any], folder: Path) -> bool:
    """False for a run that was killed before its first save, which may start again."""
    is_lost = earlier["steps"] > 0 and not folder.is_dir()
    return is_lost or checkpoints.any_sealed(folder) or earlier["status"] == "finished"


def _rewind(directory: RunDirectory, summary: dict[str, Any], sizes: dict[str, int]) -> None:
    directory.write_summary(summary)
    directory.write_inputs()
    directory.rewind(sizes)
    folder = checkpoint_folder(directory.path, summary)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        checkpoints.remove_after(folder, summary["epoch"])


def _announcement(summary: dict[str, Any], run: Path) -> str:
    unit = records.unit_of(summary).removesuffix("s")
    resumed = f", from {unit} {summary['steps']:,}" if summary["steps"] else ""
    if (source := summary.get("init_from")) and not resumed:
        resumed = f", from member {source['member']} of {source['run']}"
    return (
        f"{summary['algorithm']} on {summary['task']}: {len(summary['members'])} member(s) on "
        f"{len(summary['devices'])} {jax.default_backend()} device(s){resumed}, in {run}"
    )


def _conclude(recorder: Recorder, run: Path, status: str, finish: Callable[[Path], None]) -> None:
    if hosts.is_leader() and status != "interrupted":  # a signal should not wait for a picture
        recorder.write_summary()
        try:
            finish(run)
        except InputError as error:  # the weights are safe, and `scanrl plot` can draw it later
            log.warning(str(error))
    recorder.conclude(status)
