"""Stepping some live environments in turn, in this process."""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any
from zlib import crc32

import jax
import numpy as np

from scanrl._core.env.info import STEPS
from scanrl._core.env.spaces import legal
from scanrl._core.errors import ScanrlError
from scanrl._core.options.settings import ENDLESS, LONGEST_EVALUATED, NO_LIMIT
from scanrl._tasks.python import rows
from scanrl._tasks.python.rows import BROKEN, DONE, LOST, TERMINATED, TRUNCATED, Rows
from scanrl._tasks.python.snapshots import LARGE, Baseline, holds_an_iterator
from scanrl._tasks.python.task import (
    OwnGenerators,
    PythonAdapter,
    borrowed_generators,
    flattened,
    seed_generators,
)

_REDUCE: dict[str, Callable[[list[float]], float]] = {
    "last": lambda values: values[-1],
    "sum": sum,
    "mean": lambda values: sum(values) / len(values),
    "max": lambda values: float(np.max(values)),  # Python's would hide a NaN
}


class Misbehaved(ScanrlError):
    """An environment returned what cannot be read as its spaces say."""


def _running(method: Callable[..., Any]) -> Callable[..., Any]:
    """For a method of `Group` that runs its environments' code."""

    @functools.wraps(method)
    def run(group: "Group", *given: Any) -> Any:
        if group.is_pure:
            return method(group, *given)
        with borrowed_generators():
            return method(group, *given)

    return run


class Group:
    """Each method takes a request [N, words], and returns a reply that the next call overwrites.

    An environment's digest is a checksum of its episode so far: the seed, and every action,
    reward and observation.
    """

    def __init__(
        self, task: PythonAdapter, layout: Rows, count: int, is_training: bool = False
    ) -> None:
        self._task, self._layout, self.is_pure = task, layout, task.is_pure
        self._reply = np.zeros((count, layout.width), np.uint32)
        self._slots = [_Slot(task, layout, row, is_training) for row in self._reply]
        self._slots[0].is_thorough = True

    def open(self, request: np.ndarray) -> np.ndarray:
        """`reset`, on instances that remember nothing."""
        self._forget()
        return self.reset(request)

    @_running
    def reset(self, request: np.ndarray) -> np.ndarray:
        for slot, seed in zip(self._slots, request[:, rows.SEED].tolist(), strict=True):
            slot.begin(seed)
        return self._replied([0] * len(request))

    @_running
    def step(self, request: np.ndarray) -> np.ndarray:
        """One whose request says to skip is left as it is."""
        return self._replied(self._play(request, request[:, rows.SKIP].tolist()))

    @_running
    def advance(self, request: np.ndarray, skips: list[int] | None = None) -> np.ndarray:
        """A step, after which those that are done, or were skipped, start again."""
        flags = self._play(request, skips or request[:, rows.SKIP].tolist())
        for index, flag in enumerate(flags):
            if flag & DONE:
                self._slots[index].begin(int(request[index, rows.SEED]))
        return self._replied(flags)

    @_running
    def rebuild(self, request: np.ndarray, past: np.ndarray, saved: list[Any]) -> np.ndarray:
        """`advance`, after each has played its episode so far again.

        A row of `past` is the episode's seed, its length, and its actions. `saved` is what
        `states` gave, with None where nothing is known.
        """
        skips, width = request[:, rows.SKIP].tolist(), request.shape[1] - rows.ACTION
        self._forget()
        for index, (slot, row, state) in enumerate(zip(self._slots, past, saved, strict=True)):
            (seed, length), words = row[:2].tolist(), row[2:].reshape(-1, width)
            slot.begin_again(seed, state)
            words = words[: length if length <= len(words) else 0]
            for action, sent in zip(self._actions(words), words, strict=True):
                if slot.play(action, sent) & DONE:
                    break
            if state and slot.baseline:
                slot.baseline.restore(state["now"])
            if slot.digest != request[index, rows.DIGEST]:
                skips[index] = LOST | TRUNCATED
        return self.advance(request, skips)

    def states(self) -> list[Any]:
        """What each environment remembers, as JSON."""
        return [slot.state() for slot in self._slots]

    @_running
    def remember(self) -> list[bool]:
        """After one episode of each: whether anything of it would reach the next."""
        return [any(slot.remembers() for slot in self._slots)]

    def close(self) -> None:
        for slot in self._slots:
            slot.close()

    def _forget(self) -> None:
        if not self.is_pure:
            self.close()

    def _actions(self, words: np.ndarray) -> Any:
        flat = words.view(np.float32 if self._layout.action_dtype.kind == "f" else np.int32)
        return self._task.actions(flat.reshape(len(words), *self._layout.action_shape))

    def _play(self, request: np.ndarray, skips: list[int]) -> list[int]:
        words = request[:, rows.ACTION :].copy()
        work = zip(self._slots, skips, self._actions(words), words, strict=True)
        return [skip or slot.play(action, sent) for slot, skip, action, sent in work]

    def _replied(self, flags: list[int]) -> np.ndarray:
        self._reply[:, rows.DIGEST] = [slot.digest for slot in self._slots]
        self._reply[:, rows.FLAGS] = flags
        return self._reply


class _Slot:
    """One environment, with its row of the reply. It is built as its first episode begins."""

    def __init__(
        self, task: PythonAdapter, layout: Rows, row: np.ndarray, is_training: bool
    ) -> None:
        self.instance: Any = None
        self.baseline: Baseline | None = None  # as it was after its first reset
        self._before: Any = None  # its changes just before this episode; None in the first
        self.digest = self._elapsed = 0
        self._task, self._limit, self._repeat = task, task.own_limit, task.config.action_repeat
        self._is_training = is_training
        self.is_thorough = False  # whether `remembers` compares large values, which takes time
        self._is_endless = self._limit == NO_LIMIT and not is_training
        self._limit = LONGEST_EVALUATED if self._is_endless else self._limit
        self._generators: Any = None if task.is_pure else OwnGenerators()
        self._seen, self._start = (_Writer(task, layout, row, x) for x in (rows.SEEN, layout.start))
        self._floats = row.view(np.float32)
        self._outcome = row[rows.REWARD : layout.start].data
        self._first = row[layout.start : layout.first_info].data
        self._info = list(enumerate(layout.info.items(), layout.first_info))

    def begin(self, seed: int) -> None:
        if self._generators is None:
            self.instance = self.instance or self._task.create()
            return self._reset(seed)
        with self._generators:
            if self.instance is None:
                self._build(seed)
            elif self._is_training and self.baseline:
                self._before = self.baseline.changes(with_large=False)
            seed_generators(seed)
            self._reset(seed)
        self.baseline = self.baseline or Baseline(self.instance.env)
        if not self._is_training:
            self._began = seed, self.digest, self.baseline.changes(self.is_thorough)

    def _build(self, seed: int) -> None:
        seed_generators(seed + 2**31)  # episodes' seeds are below that
        untouched = self._generators.state()
        self.instance, self._first_seed = self._task.create(), seed
        self._was_drawn = self._generators.state() != untouched
        self._before = None

    def _reset(self, seed: int) -> None:
        obs, mask = self.instance.reset(seed, self._task.drawn(seed))
        if not self._start.write(obs, mask, "reset"):
            origin = self._task.origin("reset")
            raise Misbehaved(f"{origin} gave an observation that is not finite, with seed {seed}.")
        self.digest, self._elapsed = crc32(self._first, seed), 0
        self._task.calls += 1

    def state(self) -> Any:
        if self.baseline is None:
            return None
        return {"seed": self._first_seed, "before": self._before, "now": self.baseline.changes()}

    def begin_again(self, seed: int, state: Any) -> None:
        """Begin an episode as the instance that gave `state` did."""
        if state and state["before"] is not None:
            self.begin(state["seed"])
            assert self.baseline
            before, now = state["before"], state["now"]
            known = {place: x for place, x in before.items() if x != LARGE or place in now}
            self.baseline.restore({k: now[k] if x == LARGE else x for k, x in known.items()})
        self.begin(seed)

    def remembers(self) -> bool:
        """Whether it depends on more than its episode's seed. This begins that episode again."""
        assert self.baseline
        began = self._began
        self.begin(began[0])
        return self._was_drawn or began != self._began or holds_an_iterator(self.baseline)

    def close(self) -> None:
        instance, self.instance, self.baseline = self.instance, None, None
        if instance:
            with contextlib.suppress(Exception):  # it may be the one that failed
                instance.close()

    def play(self, action: Any, sent: np.ndarray) -> int:
        """Take one action, and return its flags."""
        if self._generators is None:
            return self._play(action, sent)
        with self._generators:
            return self._play(action, sent)

    def _play(self, action: Any, sent: np.ndarray) -> int:
        total, infos = 0.0, []
        for _ in range(self._repeat):
            given = action if self._repeat == 1 else jax.tree.map(_own_copy, action)
            obs, mask, reward, terminated, truncated, info = self.instance.step(given)
            total += reward if isinstance(reward, float) else self._number(reward, "reward")
            self._elapsed += 1
            self._task.calls += 1
            if self._info:  # now, as the same dict may be filled again
                infos.append(self._picked(info))
            flags = TERMINATED if terminated else TRUNCATED if truncated else 0
            if flags or self._elapsed >= self._limit:
                if self._is_endless and not flags:
                    raise Misbehaved(ENDLESS)
                flags = flags or TRUNCATED
                break
            if mask is not None and self._repeat > 1 and not self._is_legal(sent, mask):
                break
        if not (self._seen.write(obs, mask, "step") and abs(total) < 3e38):
            return BROKEN | TRUNCATED
        self._floats[rows.REWARD] = total
        for place, (name, rule) in self._info:
            self._floats[place] = _REDUCE[rule]([x[name] for x in infos])
        self.digest = crc32(self._outcome, crc32(sent, self.digest))  # type: ignore[arg-type]
        return flags

    def _picked(self, info: Mapping[str, Any]) -> dict[str, float]:
        """A step that lacks a name counts as 0 for it."""
        given = flattened(info) | {STEPS: 1}
        names = (name for _, (name, _) in self._info)
        return {name: self._number(given.get(name, 0), f"info['{name}']") for name in names}

    def _is_legal(self, sent: np.ndarray, mask: Any) -> bool:
        spaces = self._task.spaces
        places = sent.view(np.int32) - spaces.action_start + np.cumsum([0, *spaces.choices[:-1]])
        return bool(legal(np.ravel(spaces.flat_mask(mask)))[places].all())

    def _number(self, value: Any, name: str) -> float:
        array = np.asarray(value)
        if array.size != 1 or array.dtype.kind not in "biuf":
            step = self._task.origin("step")
            raise Misbehaved(f"{step} gave {value!r:.80} as its {name}. Give one number.")
        return float(array.item())


def _own_copy(x: Any) -> Any:
    return x.copy() if isinstance(x, np.ndarray) else x  # a step may scale its action in place


class _Writer:
    """Copies an observation and a mask into a row. NumPy alone would broadcast and round them."""

    def __init__(self, task: PythonAdapter, layout: Rows, row: np.ndarray, first: int) -> None:
        self._task, views = task, layout.views(row, first)
        self._mask = views.pop() if task.spaces.masked else None
        paths = [path for path, _ in jax.tree.leaves_with_path(task.spaces.observation)]
        self._parts = [
            (tuple(map(_index, path)), view, _finite_test(view), jax.tree_util.keystr(path))
            for path, view in zip(paths, views, strict=True)
        ]

    def write(self, obs: Any, mask: Any, role: str) -> bool:
        """Returns whether all is finite."""
        is_finite = True
        for steps, view, test, name in self._parts:
            x = self._part(obs, steps, name, role) if steps else obs
            is_plain = type(x) is np.ndarray and x.shape == view.shape
            if not (is_plain and (x.dtype.kind == "f" if test else x.dtype == view.dtype)):
                x = self._checked(x, view, f"observation{name}", role)
            view[...] = x
            if test and not test():
                is_finite = False
        if self._mask is not None or mask is not None:
            self._write_mask(mask, role)
        return is_finite

    def _part(self, obs: Any, steps: tuple[Any, ...], name: str, role: str) -> Any:
        try:
            for step in steps:
                obs = obs[step]
        except (LookupError, TypeError):
            origin = self._task.origin(role)
            raise Misbehaved(f"{origin} gave no observation{name}. Give it every time.") from None
        return obs

    def _write_mask(self, mask: Any, role: str) -> None:
        if mask is None or self._mask is None:
            raise Misbehaved(
                f"{self._task.origin(role)} gave {'no' if mask is None else 'an'} action mask, "
                "unlike at the start of the run. Give one from reset and from every step."
            )
        flat = legal(np.asarray(self._task.spaces.flat_mask(mask)))
        self._mask[...] = self._checked(flat, self._mask, "action mask", role)

    def _checked(self, value: Any, view: np.ndarray, name: str, role: str) -> np.ndarray:
        x = np.asarray(value)
        if x.dtype.kind not in "biuf":
            why = f"a {type(value).__name__} as its {name}. Give real numbers"
        elif x.squeeze().shape != view.squeeze().shape:
            why = f"an {name} of shape {x.shape}, after one of {view.shape}. Give it one shape"
        elif view.dtype.kind != "f" and not _fits(x, view.dtype):
            why = (
                f"an {name} of {x.dtype}, which {view.dtype} cannot hold. "
                "Declare its real dtype in the observation space"
            )
        else:
            return x.reshape(view.shape)
        raise Misbehaved(f"{self._task.origin(role)} gave {why}.")


def _finite_test(view: np.ndarray) -> Callable[[], bool] | None:
    """Says whether what `view` then holds is finite. None for integers, which always are."""
    if view.dtype.kind != "f":
        return None
    if view.dtype == np.float32 and view.size <= 64:  # so few that a NumPy call costs more
        numbers = view.reshape(-1).data
        return lambda: math.isfinite(sum(numbers))  # in float64, which they cannot overflow
    return lambda: bool(np.isfinite(view).all())


def _index(step: Any) -> Any:
    return step.key if hasattr(step, "key") else step.idx


def _fits(x: np.ndarray, dtype: np.dtype) -> bool:
    with np.errstate(invalid="ignore"):
        return bool((x.astype(dtype) == x).all())
