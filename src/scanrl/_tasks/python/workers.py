"""Worker processes, each of which holds `Group`s. Run as a program, this file is one of them.

They are started as new programs: forking a process in which JAX runs can deadlock, and
`multiprocessing` would run the user's main script again in each.
"""

import contextlib
import itertools
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from scanrl._core.errors import ScanrlError
from scanrl._tasks.lifeline import lifeline
from scanrl._tasks.python.group import Group
from scanrl._tasks.python.rows import Rows
from scanrl._tasks.python.task import PythonAdapter, explained

_STARTING_S = 60  # allowed for imports and constructors, on top of the usual patience
_CLOSING_S = 3


class Failure(ScanrlError):
    """An environment raised an exception, or its worker was lost."""


class WorkerPool:
    """Some processes that share out each request's rows."""

    def __init__(self, count: int, recipe: bytes) -> None:
        self._lock, self._numbers = threading.Lock(), itertools.count()
        self._workers = [_Worker(recipe) for _ in range(count)]

    def ask(self, method: str, group: Any, count: int, given: Any, seconds: float) -> list[Any]:
        """Each worker's answer. Every argument has a row for each of `count` environments."""
        ends = np.linspace(0, count, min(len(self._workers), count) + 1)
        spans = list(itertools.pairwise(ends.astype(int).tolist()))
        with self._lock:
            for worker, (a, b) in zip(self._workers, spans, strict=False):
                worker.send((method, group, b - a, [_sent(x[a:b]) for x in given]), seconds)
            return [worker.receive() for worker in self._workers[: len(spans)]]

    def new_number(self) -> int:
        return next(self._numbers)

    def close(self) -> None:
        for worker in self._workers:
            worker.dismiss()
        for worker in self._workers:
            worker.end()


class RemoteGroup:
    """A `Group` whose environments live in a `WorkerPool`'s processes."""

    def __init__(
        self, worker_pool: WorkerPool, count: int, is_training: bool, patience: Callable[[], float]
    ) -> None:
        self._pool, self._count, self._patience = worker_pool, count, patience
        self._group = worker_pool.new_number(), is_training

    def _ask(self, method: str, extra_s: float, *given: Any) -> Any:
        parts = self._pool.ask(method, self._group, self._count, given, self._patience() + extra_s)
        if isinstance(parts[0], bytes):
            return _read(b"".join(parts), self._count)
        return list(itertools.chain(*parts))

    def open(self, request: np.ndarray) -> np.ndarray:
        return self._ask("open", _STARTING_S, request)

    def reset(self, request: np.ndarray) -> np.ndarray:
        return self._ask("reset", _STARTING_S, request)

    def step(self, request: np.ndarray) -> np.ndarray:
        return self._ask("step", 0, request)

    def advance(self, request: np.ndarray) -> np.ndarray:
        return self._ask("advance", 0, request)

    def rebuild(self, request: np.ndarray, past: np.ndarray, saved: list[Any]) -> np.ndarray:
        steps = int(past[:, 1].max())
        return self._ask("rebuild", _STARTING_S + self._patience() * steps, request, past, saved)

    def states(self) -> list[Any]:
        return self._ask("states", _STARTING_S)

    def remember(self) -> list[bool]:
        return self._ask("remember", _STARTING_S)

    def close(self) -> None:
        """Its environments are closed with the `WorkerPool`."""


class _Worker:
    def __init__(self, recipe: bytes) -> None:
        self._socket, theirs = socket.socketpair()
        self._file, self._recipe, self._is_lost = self._socket.makefile("rwb"), recipe, False
        path = os.pathsep.join(entry or os.getcwd() for entry in sys.path)
        self._undo = contextlib.ExitStack()
        line = self._undo.enter_context(lifeline())
        with theirs:
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-c",
                    f"from {__name__} import serve; serve({theirs.fileno()})",
                ],
                stdin=line.end,  # which it watches, to know when this process has gone
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": path, "JAX_PLATFORMS": "cpu"},
                start_new_session=True,
            )
        line.attach(-self._process.pid)

    def send(self, message: Any, seconds: float) -> None:
        if seconds != self._socket.gettimeout():
            self._socket.settimeout(seconds)
        try:
            recipe, self._recipe = self._recipe, b""
            self._file.write(recipe + pickle.dumps(message))
            self._file.flush()
        except OSError as error:
            raise self._lost(error) from None

    def receive(self) -> Any:
        try:
            reply = pickle.load(self._file)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            raise self._lost(error) from None
        if isinstance(reply, str):
            raise Failure(reply)
        return reply

    def _lost(self, error: Exception) -> Failure:
        self._is_lost, name = True, f"its worker process {self._process.pid}"
        try:
            status = self._process.wait(0 if isinstance(error, TimeoutError) else _CLOSING_S)
        except subprocess.TimeoutExpired:
            return Failure(
                f"{name} hangs: it has not answered in {self._socket.gettimeout():g} s. "
                "If a step can take that long, raise cluster.timeout_s."
            )
        how = (
            f"signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"status {status}"
        )
        return Failure(f"{name} died with {how}.")

    def dismiss(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def end(self) -> None:
        """Give it a moment to close its environments. Then end it, and any process it started."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(0 if self._is_lost else _CLOSING_S)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with contextlib.suppress(OSError), self._undo, self._socket, self._process:
            self._file.close()


def serve(descriptor: int) -> None:
    """The worker's side: answer requests until the run's end of the socket is closed."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda *_: None)  # the run saves first, and then dismisses it
    threading.Thread(target=_end_with_parent, daemon=True).start()
    os.set_inheritable(descriptor, False)
    file = socket.socket(fileno=descriptor).makefile("rwb")
    groups: dict[Any, Group] = {}
    with contextlib.suppress(EOFError, OSError), contextlib.ExitStack() as undo:
        recipe, task = pickle.load(file), None
        while True:
            method, group, count, sent = pickle.load(file)
            try:
                task = task or _task(recipe, undo)
                if group not in groups:
                    groups[group] = Group(task, Rows(task.spaces, task.config), count, group[1])
                    undo.callback(groups[group].close)
                reply = _sent(getattr(groups[group], method)(*(_read(x, count) for x in sent)))
            except Exception as error:
                reply = explained(error)
            pickle.dump(reply, file)
            file.flush()


def _sent(x: Any) -> Any:
    return x.tobytes() if isinstance(x, np.ndarray) else x  # which is quicker than its pickle


def _read(x: Any, count: int) -> Any:
    return np.frombuffer(x, np.uint32).reshape(count, -1) if isinstance(x, bytes) else x


def recipe_of(task: PythonAdapter, opener: Callable[[], Any]) -> bytes:
    """`opener` gives a context in which a new process has its own copy of the task."""
    import cloudpickle

    return pickle.dumps(
        cloudpickle.dumps(
            (opener, task.spaces, task.own_limit, task.config.info, task.worker_state())
        )
    )


def _task(recipe: bytes, undo: contextlib.ExitStack) -> PythonAdapter:
    opener, spaces, limit, info, worker_state = pickle.loads(recipe)
    task = undo.enter_context(opener())
    task.config = task.config.replace(info=info)  # with its wildcards expanded
    task.spaces, task.own_limit, task.revision = spaces, limit, spaces.revision
    task.set_worker_state(worker_state)
    return task


def _end_with_parent() -> None:
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)
