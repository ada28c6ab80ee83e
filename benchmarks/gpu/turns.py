"""Running many jobs at once while they compile, and each alone while it is timed.

A job that is to be timed calls `wait_for_turn`. All others are then stopped until it has ended.
Its last line of output is its result, as JSON.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

_READY = "Waiting for its turn."
_LONGEST_TURN_S = 60


class Job(NamedTuple):
    name: str
    words: Sequence[str]  # for Python
    env: dict[str, str]
    is_long: bool = False  # to compile, so that other jobs should give way to it


def wait_for_turn() -> None:
    print(_READY, flush=True)
    sys.stdin.readline()


def end_with(result: dict[str, Any]) -> None:
    """At once, as the other jobs are waiting."""
    print(json.dumps(result), flush=True)
    os._exit(0)


class _Started:
    def __init__(self, job: Job, logs: Path) -> None:
        self.name, self.log = job.name, logs / f"{job.name.replace('/', ' ')}.log"
        self._began = time.monotonic()
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, *job.words],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=os.environ | job.env,
                process_group=0,
            )
        if not job.is_long:
            os.setpriority(os.PRIO_PGRP, self.process.pid, 10)

    def send(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def is_ready(self) -> bool:
        return self.process.poll() is None and _READY in self.log.read_text(errors="replace")

    def result(self) -> dict[str, Any]:
        """Ends it, and all that it started."""
        status = self.process.poll()
        self.send(signal.SIGKILL)
        self.process.communicate()
        text = self.log.read_text(errors="replace").strip()
        found: dict[str, Any] = {"process_s": time.monotonic() - self._began}
        if status != 0:
            why = "out of time" if status is None else f"exit status {status}"
            return found | {"failed": why, "output": text[-4000:]}
        last = text.rpartition("\n")[2]
        return found | (json.loads(last) if last.startswith("{") else {"output": last})


def run_all(
    jobs: Sequence[Job], logs: Path, at_once: int, seconds: float, keep: Callable[[str, Any], None]
) -> None:
    """Start them in order, and `keep` each one's result as it comes. All end within `seconds`."""
    deadline, waiting, running = time.monotonic() + seconds, list(jobs), list[_Started]()
    try:
        while (waiting or running) and (left := deadline - time.monotonic()) > 0:
            while waiting and len(running) < at_once:
                running.append(_Started(waiting.pop(0), logs))
            if ready := next(filter(_Started.is_ready, running), None):
                _give_turn(ready, [x for x in running if x is not ready], left)
            for job in [x for x in running if x is ready or x.process.poll() is not None]:
                running.remove(job)
                keep(job.name, job.result())
            time.sleep(0.1)
    finally:
        for name, result in [(job.name, job.result()) for job in running]:
            keep(name, result)
    for unstarted in waiting:
        keep(unstarted.name, {"failed": "out of time"})


def _give_turn(job: _Started, others: list[_Started], seconds: float) -> None:
    for other in others:
        other.send(signal.SIGSTOP)
    with contextlib.suppress(subprocess.TimeoutExpired):
        job.process.communicate(b"\n", timeout=min(seconds, _LONGEST_TURN_S))
    for other in others:
        other.send(signal.SIGCONT)
