"""Training a run in a process of its own, as each may need JAX started in another way."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from scanrl._run import FIRST_FOLDER, restart, signals
from scanrl._study import ORDER, manifest
from scanrl._study.plan import Job, Study


def train(study: Study, job: Job, argv: Sequence[str]) -> str | None:
    """Returns why the run failed, if it did. `argv` are the arguments of `scanrl train`."""
    file = study.source.file and str(study.source.file.resolve())
    order = {"parent": os.getpid(), "file": file, "name": study.name, "job": job._asdict()}
    env = os.environ | {ORDER: json.dumps(order | {"folder": str(study.folder)})}
    if restart.is_possible([file] if file else []):  # a script may set things up before `main`
        words, cwd = sys.orig_argv[1:], FIRST_FOLDER
    else:
        words, cwd = ["-m", "scanrl", "train", *argv], None
    with signals.deferred(own_process=False) as stop, contextlib.ExitStack() as undo:
        # Ctrl-C reaches the child only through us. Heard twice, it would end it unsaved.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            process = undo.enter_context(
                subprocess.Popen([sys.executable, *words], env=env, cwd=cwd)
            )
            undo.callback(process.kill)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        while process.poll() is None and not stop.number:
            time.sleep(0.05)
        process.terminate()
        status = process.wait()
    if stop.number:
        raise signals.Interrupted(stop.number, study.name)
    if status < 0 or status - 128 in set(signal.Signals):
        return f"it was ended by a signal ({signal.strsignal(abs(status) % 128)})."
    said = manifest.error_of(study.folder, job.folder)
    return (said or f"it exited with status {status}.") if status else None


def take_order() -> tuple[Path, str, Job, Path | None]:
    """In the child: the study's folder and name, the run, and the file that is being run."""
    order = json.loads(os.environ[ORDER])
    threading.Thread(target=_end_with, args=(order["parent"],), daemon=True).start()
    file = order["file"] and Path(order["file"])
    return Path(order["folder"]), order["name"], Job(**order["job"]), file


def _end_with(parent: int) -> None:
    """A study that is killed takes its run along, so that a resume finds it free."""
    while os.getppid() == parent:
        time.sleep(0.1)
    os.kill(os.getpid(), signal.SIGKILL)
