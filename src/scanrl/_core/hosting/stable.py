"""The live environments of one task, found by the digests that a traced state holds.

So a state stays a plain value. If its environments are not here, as after a resume, they are
rebuilt from each episode's seed and actions.
"""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from scanrl._core.hosting import rows
from scanrl._core.hosting.group import Group
from scanrl._core.hosting.rows import AT_LIMIT, DONE, LOST, MISSED, Rows
from scanrl._core.hosting.task import HostTask, explained
from scanrl._core.hosting.workers import Crew, Failure, RemoteGroup, recipe_of
from scanrl._core.log import log

TIMEOUT_S = 120.0  # for a worker's answer, outside a run
_UNWATCHED = 32  # states that are kept live when no run says how many it has
Pool = Group | RemoteGroup


class _Shelf:
    """Pools that wait for their next step, the longest waiting first, and those that are free."""

    def __init__(self) -> None:
        self.waiting: dict[bytes, list[Pool]] = {}  # members of one seed begin alike
        self.free: dict[int, list[Pool]] = {}  # by their number of environments
        self.all: list[Pool] = []

    def take(self, key: bytes) -> Pool | None:
        pools = self.waiting.get(key)
        if pools and len(pools) == 1:
            del self.waiting[key]
        return pools.pop() if pools else None


class Stable:
    """The methods that a program calls take one member's request, and return its reply."""

    def __init__(self, name: str, task: HostTask, layout: Rows, opener: Callable[[], Any]) -> None:
        self._name, self._task, self._layout, self._opener = name, task, layout, opener
        self._training, self._playing = _Shelf(), _Shelf()
        self._crews: list[Crew] = []
        self._threads: ThreadPoolExecutor | None = None
        self._lock = threading.Lock()
        self._said: set[str] = set()
        self._states, self._devices, self._timeout_s = _UNWATCHED, 1, TIMEOUT_S
        self._is_watched = False
        self.failure: Failure | None = None

    @contextlib.contextmanager
    def watched(self, members: int, devices: int, timeout_s: float) -> Iterator[None]:
        """For a caller who reads `failure` after each program, which then always runs to its end.

        An exception inside a program would leave its other devices waiting.
        """
        self._states, self._devices, self._timeout_s = members * devices, devices, timeout_s
        self._is_watched = True
        try:
            with self._in_project():
                yield
        finally:
            self.close()
            self._states, self._is_watched, self.failure = _UNWATCHED, False, None

    def _in_project(self) -> contextlib.ExitStack:
        inside = contextlib.ExitStack()
        for context in self._task.contexts:
            inside.enter_context(context())
        return inside

    def close(self) -> None:
        for each in (*self._training.all, *self._playing.all, *self._crews):
            each.close()
        if self._threads:
            self._threads.shutdown(wait=False)
        self._training, self._playing, self._crews, self._threads = _Shelf(), _Shelf(), [], None

    def answer(self, method: Callable[..., Any], reply: np.ndarray, *given: np.ndarray) -> None:
        """Fill `reply`. Under `vmap`, all arrays have leading axes for the members."""
        try:
            if not self._is_watched:
                with self._in_project():
                    return self._fill(method, reply, given)
            if not self.failure:
                return self._fill(method, reply, given)
        except BaseException as error:  # an environment may call sys.exit
            failure = Failure(f"env.task {self._name}: {explained(error)}")
            if not self._is_watched:
                self.close()
                raise failure from None
            self.failure = self.failure or failure
        reply[...] = self._flagged(reply, rows.TRUNCATED | LOST)

    def _fill(self, method: Callable[..., Any], reply: np.ndarray, given: Any) -> None:
        if reply.ndim == 2:
            reply[...] = method(*given)
            return
        members = list(np.ndindex(reply.shape[:-2]))
        self._states = max(self._states, len(members))
        replies = self._map(lambda at: method(*(x[at] for x in given)), members)
        for at, own in zip(members, list(replies), strict=True):
            reply[at] = own

    def _map(self, work: Callable[[Any], Any], members: list[Any]) -> Iterator[Any]:
        if not self._task.config.num_workers:
            return map(work, members)
        with self._lock:  # so that all members' workers step at once
            self._threads = self._threads or ThreadPoolExecutor(self._states)
        return self._threads.map(work, members)

    def open(self, request: np.ndarray) -> np.ndarray:
        return self._served(self._training, self._pool(self._training, request), "reset", request)

    def advance(self, request: np.ndarray) -> np.ndarray:
        with self._lock:
            pool = self._training.take(_key(request))
        if pool is None:
            return self._flagged(request, MISSED)
        return self._served(self._training, pool, "advance", request)

    def rebuild(self, request: np.ndarray, past: np.ndarray, missed: np.ndarray) -> np.ndarray:
        if not missed.any():  # it is another member of the `vmap` that needs this
            return self._flagged(request, 0)
        pool = self._pool(self._training, request)
        reply = self._served(self._training, pool, "rebuild", request, past)
        if (reply[:, rows.FLAGS] & LOST).any():
            self._say_once(
                "it did not repeat its episodes from their seeds and actions, so new ones start "
                "here, and the resume is not exact. `scanrl check` says why."
            )
        return reply

    def reset(self, request: np.ndarray) -> np.ndarray:
        if request[:, rows.SKIP].all():
            return self._flagged(request, 0)
        return self._served(self._playing, self._pool(self._playing, request), "reset", request)

    def step(self, request: np.ndarray) -> np.ndarray:
        if request[:, rows.SKIP].all() and not (request[:, rows.SKIP] & rows.BROKEN).any():
            return self._flagged(request, rows.TRUNCATED)
        with self._lock:
            pool = self._playing.take(_key(request))
        if pool is None:
            raise Failure("an evaluation's state was stepped twice, or after it was given up.")
        return self._served(self._playing, pool, "step", request)

    def _served(self, shelf: _Shelf, pool: Pool, method: str, *given: np.ndarray) -> np.ndarray:
        reply = getattr(pool, method)(*given).copy()
        flags = reply[:, rows.FLAGS]
        if self._task.has_default_limit and (flags & AT_LIMIT).any():
            self._say_once(
                f"it states no time limit, so an episode was cut after {self._task.own_limit:,} "
                "steps. Set env.max_episode_steps."
            )
        with self._lock:
            if method == "step" and (flags & DONE).all():
                shelf.free.setdefault(len(reply), []).append(pool)
            else:
                shelf.waiting.setdefault(_key(reply), []).append(pool)
        return reply

    def _pool(self, shelf: _Shelf, request: np.ndarray) -> Pool:
        """One to start afresh. No state says that it is done with, so the least used is taken.

        There is room for twice the states, as PBT restarts all members and then keeps some.
        """
        count, workers = len(request), self._task.config.num_workers
        with self._lock:
            if shelf.free.get(count):
                return shelf.free[count].pop()
            alike = [key for key in shelf.waiting if len(key) == 4 * count]
            if len(shelf.all) >= 2 * self._states and alike:
                return shelf.take(alike[0])  # type: ignore[return-value]
            pool: Pool
            if workers and not self._task.draws:
                place = len(shelf.all) % self._states
                if place >= len(self._crews):
                    recipe = recipe_of(self._task, self._opener)
                    self._crews.append(Crew(math.ceil(workers / self._devices), recipe))
                crew = self._crews[min(place, len(self._crews) - 1)]
                pool = RemoteGroup(crew, lambda: self._timeout_s)
            else:
                pool = Group(self._task, self._layout, count)
            shelf.all.append(pool)
            return pool

    def _flagged(self, like: np.ndarray, flags: int) -> np.ndarray:
        reply = np.zeros((*like.shape[:-1], self._layout.width), np.uint32)
        reply[..., rows.FLAGS] = flags
        return reply

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.warning(f"env.task {self._name}: {message}")


def _key(words: np.ndarray) -> bytes:
    return words[:, rows.DIGEST].tobytes()
