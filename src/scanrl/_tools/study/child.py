"""The process that trains a study's runs for the command line, so that a crash loses one run.

It runs the study's own command line. It trains one run after another for as long as they succeed
and are set up alike, which saves each the time that starting JAX takes.
"""

import contextlib
import gc
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from scanrl._config.secrets import print_traceback
from scanrl._core.errors import InputError, ScanrlError, describe, log
from scanrl._runner import FIRST_FOLDER, restart, signals
from scanrl._runner.launch import launch
from scanrl._runner.reuse import keeping_programs
from scanrl._runner.signals import Interrupted
from scanrl._runner.store import checkpoints
from scanrl._tasks.lifeline import lifeline
from scanrl._tasks.project.loading import forget_projects, one_run
from scanrl._tools.analysis import plot
from scanrl._tools.study import ORDER, grid, manifest
from scanrl._tools.study.grid import Source
from scanrl._tools.study.plan import Job, Study, has_ended

_CURVES = "curves.png"
_MOST_RUNS = 20  # for one process, as JAX's caches only grow


class Child(contextlib.ExitStack):
    """The study's side. `argv` are the arguments of `scanrl train`."""

    def __init__(self, study: Study, argv: Sequence[str]) -> None:
        super().__init__()
        self._study, self._argv = study, argv
        self._process: subprocess.Popen[bytes] | None = None
        self._trained: list[Job] = []
        self._undrawn: list[Path] = []  # runs whose curves we draw, while it trains the next
        self._is_ending = False  # whether it ends by itself once its pipe is closed

    def start(self) -> subprocess.Popen[bytes]:
        """It imports its libraries while it waits for a run."""
        file = self._study.source.file and str(self._study.source.file.resolve())
        if restart.is_possible([file] if file else []):  # a script may set things up before `main`
            words, cwd = sys.orig_argv[1:], FIRST_FOLDER
        else:
            words, cwd = ["-m", "scanrl", "train", *self._argv], None
        line, (self._pipe, theirs) = self.enter_context(lifeline()), Pipe()
        order = {"parent": os.getpid(), "file": file, "pipe": theirs.fileno()}
        env, shared = os.environ | {ORDER: json.dumps(order)}, [line.end, theirs.fileno()]
        # Ctrl-C reaches the child only through us. Heard twice, it would end it unsaved.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            process = self.enter_context(
                subprocess.Popen([sys.executable, *words], env=env, cwd=cwd, pass_fds=shared)
            )
            line.attach(process.pid)
            self.callback(process.kill)
            self.callback(lambda: self._is_ending and process.wait())
            self.callback(self._draw)
            self.enter_context(self._pipe)
        finally:
            theirs.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self._process, self._is_ending = process, False
        self.callback(self._forget)
        return process

    def train(self, job: Job) -> str | None:
        """Returns why the run failed, if it did."""
        study, before = self._study, self._trained
        if before and (not job.setup or job.setup != before[0].setup or len(before) == _MOST_RUNS):
            self.close()
        with signals.deferred(own_process=False) as stop:
            process = self._process or self.start()
            self._trained.append(job)
            self._is_ending = False
            order = {"folder": str(study.folder), "name": study.name, "job": job._asdict()}
            with contextlib.suppress(EOFError, OSError):  # it has ended
                self._pipe.send_bytes(json.dumps(order).encode())
                self._draw()
                while process.poll() is None and not stop.number:
                    if self._pipe.poll(0.05) and self._pipe.recv_bytes() and not stop.number:
                        self._is_ending = True
                        self._undrawn.append(study.folder / job.folder)
                        return None
            if stop.number:
                process.terminate()
            else:
                self._undrawn.append(study.folder / job.folder)
            self._is_ending = True
            self.close()
        if stop.number:
            raise Interrupted(stop.number, study.name)
        if (status := process.returncode) < 0 or status - 128 in set(signal.Signals):
            return f"it was ended by a signal ({signal.strsignal(abs(status) % 128)})."
        said = manifest.error_of(study.folder, job.folder)
        return (said or f"it exited with status {status}.") if status else None

    def _draw(self) -> None:
        while self._undrawn:
            run = self._undrawn.pop()
            try:
                if has_ended(run, 0) and not os.path.exists(run / _CURVES):
                    plot.write_curves(run)
            except InputError as error:  # the weights are safe, and `scanrl plot` can draw it later
                log.warning(str(error))

    def _forget(self) -> None:
        self._process, self._trained = None, []


def serve(source: Source) -> int:
    """In the child: train the runs that the study orders."""
    told = json.loads(os.environ[ORDER])
    threading.Thread(target=_end_with, args=(told["parent"],), daemon=True).start()
    source = source._replace(file=source.file or (told["file"] and Path(told["file"])))
    checkpoints.preload()
    for order in _orders(told):
        folder, job = Path(order["folder"]), Job(**order["job"])
        try:
            _train(source, order["name"], job)
        except Interrupted as stop:
            return 128 + stop.number
        except Exception as error:
            manifest.set_error(folder, job.folder, reason(error))
            raise
    return 0


def _orders(told: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Each is reported as done when the next is asked for."""
    pipe, order = Connection(told["pipe"]), told.get("order")
    while True:
        try:
            if order is None:
                order = json.loads(pipe.recv_bytes())
                os.environ[ORDER] = json.dumps(told | {"order": order})  # in case of a restart
            gc.freeze()  # what is here stays, so the search for a run's arrays can skip it
            yield order
            sys.stdout.flush()
            pipe.send_bytes(b"done")
        except (EOFError, OSError):  # the study has no more
            return
        order = None
        forget_projects()  # so that the user's modules begin afresh, as in a new process
        gc.collect()


@one_run()
@keeping_programs()
def _train(source: Source, study: str, job: Job) -> None:
    with grid.warning_once(said_already=True):
        experiment = job.load(source, study)

    def finish(run: Path) -> None:
        (run / _CURVES).unlink(missing_ok=True)  # the study draws them anew
        if experiment.workflow:  # whose schedule is written with them, and cannot wait
            plot.write_curves(run)

    try:
        launch(experiment, True, True, finish)
    except ScanrlError as error:
        if experiment.settings.debug:
            print_traceback(error)
        raise


def reason(error: Exception) -> str:
    return str(error) if isinstance(error, ScanrlError) else describe(error)


def _end_with(parent: int) -> None:
    """A study that is killed takes its run along, so that a resume finds it free."""
    while os.getppid() == parent:
        time.sleep(0.1)
    os.kill(os.getpid(), signal.SIGKILL)
