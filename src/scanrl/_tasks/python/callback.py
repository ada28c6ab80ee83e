"""The traced side of environments that Python steps: one call to the host for each step."""

import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from scanrl._core.algorithm.contract import device_index
from scanrl._core.env.adapter import TimeStep
from scanrl._core.env.vector import PythonVectorEnv, Stepped
from scanrl._core.errors import InputError
from scanrl._core.options.settings import NO_LIMIT, REVISION
from scanrl._core.trees import where
from scanrl._speed import cpu
from scanrl._speed.jax_internals import buffer_callback, keep_thread_state
from scanrl._tasks.python import rows
from scanrl._tasks.python.registry import EnvRegistry
from scanrl._tasks.python.rows import BROKEN, DONE, LOST, MISSED, TERMINATED, TRUNCATED, Rows
from scanrl._tasks.python.task import PythonAdapter
from scanrl._tasks.validation import Stored, validate

LONGEST_REPLAYED = 100_000  # actions of an episode that are kept, to rebuild it from


class _Episodes(NamedTuple):
    """All that the host needs to find or rebuild some episodes. Checkpoints store these by name."""

    digest: jax.Array  # [N]
    seed: jax.Array  # [N]
    length: jax.Array  # [N]
    actions: jax.Array  # [N, time limit, words]
    history: jax.Array  # [N]


class _Played(NamedTuple):
    """Episodes that are played once, and never saved."""

    digest: jax.Array
    history: jax.Array
    seed: jax.Array
    ended: jax.Array


class CallbackVectorEnv(PythonVectorEnv):
    task: PythonAdapter

    def __init__(
        self, name: str, task: PythonAdapter, stored: Stored | None, opener: Callable[[], Any]
    ) -> None:
        """`opener` can be pickled, and gives a context in which a worker has its own `task`."""
        if (chosen := jax.config.values["jax_platforms"]) and "cpu" not in chosen.split(","):
            raise InputError(
                "Python steps it, and JAX calls Python through its CPU back end, which "
                f"JAX_PLATFORMS={chosen} leaves out. Set JAX_PLATFORMS={chosen},cpu"
            )
        self.name, self.task, self.num_envs = name, task, task.config.num_envs
        self.may_remember = not task.is_pure
        task.revision = stored.spaces.revision if stored else REVISION
        assert task.trial
        task.max_episode_steps = task.own_limit
        self.info = task.config.info  # in which the trial has expanded any wildcard
        validate(task, stored)
        # With a mask, a repeat ends as soon as its action is illegal.
        if not task.spaces.masked and task.own_limit != NO_LIMIT:
            task.max_episode_steps = math.ceil(task.own_limit / task.config.action_repeat)
        self._connect(task.config)
        self._rows = Rows(task.spaces, task.config)
        self.registry = EnvRegistry(name, task, self._rows, opener)
        weakref.finalize(self, self.registry.close)

    def reset(self, key: jax.Array, count: int) -> TimeStep:
        """A member's devices would all play the same episodes, so only its first does."""
        idle = jnp.full(count, device_index() != 0)
        request = self._request(key, count).at[:, rows.SKIP].set(idle.astype(jnp.uint32))
        reply = self._call(self.registry.reset, request)
        state = _Played(*_handle(reply), request[:, rows.SEED], idle)
        return TimeStep(state, *self._seen(reply, self._rows.start))

    def step(self, now: TimeStep, action: jax.Array, key: jax.Array) -> Stepped:
        *_, seed, ended = now.state
        request = self._request(None, len(action), now.state, action)
        request = request.at[:, rows.SKIP].set(jnp.where(ended, TRUNCATED, request[:, rows.SKIP]))
        reply = self._call(self.registry.step, request)
        state = _Played(*_handle(reply), seed, _has(reply, DONE))
        return self._stepped(now, reply, state, ended)

    def step_in_turn(
        self, first: TimeStep, now: TimeStep, action: jax.Array, index: jax.Array, is_idle: Any
    ) -> tuple[Stepped, TimeStep]:
        seeds = first.state.seed
        request = self._request(None, 1, now.state, action)
        skip = request[:, rows.SKIP] | jnp.where(index == len(seeds) - 1, rows.LAST, 0).astype("u4")
        skip = jnp.where(is_idle, TRUNCATED, jnp.where(index < 0, rows.FIRST, skip))
        seed = seeds[jnp.minimum(index + 1, len(seeds) - 1)]
        request = request.at[:, rows.SKIP].set(skip).at[:, rows.SEED].set(seed)
        reply = self._call(self.registry.step_in_turn, request)
        state = _Played(*_handle(reply), *now.state[2:])
        stepped = self._stepped(now, reply, state, False)
        seen = where(_has(reply, DONE), self._seen(reply, self._rows.start), stepped.timestep[1:])
        return stepped, TimeStep(state, *seen)

    def open(self, key: jax.Array, count: int) -> TimeStep:
        request = self._request(key, count)
        reply = self._call(self.registry.open, request)
        limit, words = self.task.max_episode_steps, math.prod(self._rows.action_shape)
        if limit == NO_LIMIT:  # most such episodes are short, and every checkpoint holds this
            limit = max(LONGEST_REPLAYED // 5, LONGEST_REPLAYED // words)
        actions = jnp.zeros((count, min(limit, LONGEST_REPLAYED), words), jnp.uint32)
        digest, history = _handle(reply)
        state = _Episodes(digest, request[:, rows.SEED], jnp.zeros_like(digest), actions, history)
        return TimeStep(state, *self._seen(reply, self._rows.start))

    def advance(self, now: TimeStep, action: jax.Array, key: jax.Array) -> tuple[Stepped, TimeStep]:
        (_, seed, length, actions, _), count = now.state, len(action)
        request = self._request(key, count, now.state, action)
        # Written before it is read, so that XLA need not keep a copy.
        actions = actions.at[np.arange(count), length].set(
            request[:, rows.ACTION :], mode="drop", unique_indices=True, indices_are_sorted=True
        )

        def rebuild(reply: jax.Array) -> jax.Array:
            missed = _has(reply, MISSED)
            known = jnp.where(missed, jnp.stack([seed, length]), 0).T  # so it stays in the loop
            past = jnp.concatenate([known, actions.reshape(count, -1)], axis=1)
            return self._call(self.registry.rebuild, request, past, missed.astype(jnp.uint32))

        reply = self._call(self.registry.advance, request)
        # Unlike a cond, a while stays a branch under vmap.
        reply = jax.lax.while_loop(lambda reply: _has(reply, MISSED)[0], rebuild, reply)
        done = _has(reply, DONE)
        state = _Episodes(
            reply[:, rows.DIGEST],
            jnp.where(done, request[:, rows.SEED], seed),
            jnp.where(done, 0, length + 1),
            actions,
            reply[:, rows.HISTORY],
        )
        stepped = self._stepped(now, reply, state, False)
        seen = where(done, self._seen(reply, self._rows.start), stepped.timestep[1:])
        return stepped, TimeStep(state, *seen)

    def _request(
        self, key: jax.Array | None, count: int, state: Any = None, action: jax.Array | None = None
    ) -> jax.Array:
        seed = 0 if key is None else jax.random.bits(key, (count,), jnp.uint32) >> 1  # a C int
        skip, words = jnp.uint32(0), jnp.zeros((count, 0), jnp.uint32)
        if action is not None:
            scaled = self.task.spaces.scale_flat(action)
            words = rows.to_words(scaled)
            if not self.task.spaces.discrete:  # a diverged member's NaN could crash a simulator
                skip = jnp.where(jnp.isnan(action).any(axis=1), BROKEN | TRUNCATED, 0)
        handle = (state.digest, state.history) if state else (0, 0)
        head = [jnp.broadcast_to(jnp.asarray(x, jnp.uint32), count) for x in (*handle, seed, skip)]
        return jnp.concatenate([jnp.stack(head, axis=1), words], axis=1)

    def _seen(self, reply: jax.Array, first: int) -> tuple[Any, jax.Array | None]:
        obs, mask = self._rows.seen(reply, first)
        return self.task.spaces.encode(obs), mask

    def _stepped(self, now: TimeStep, reply: jax.Array, state: Any, ended: Any) -> Stepped:
        """A step that did not really happen leaves the episode truncated where it stood."""
        void, floats = _has(reply, BROKEN | LOST) | ended, reply.view(jnp.float32)
        seen = where(void, (now.obs, now.mask), self._seen(reply, rows.SEEN))
        places = enumerate(self._rows.info, self._rows.first_info)
        return Stepped(
            TimeStep(state, *seen),
            jnp.where(void, 0.0, floats[:, rows.REWARD]),
            _has(reply, TERMINATED),
            _has(reply, TRUNCATED),
            _has(reply, BROKEN),
            {name: jnp.where(void, 0.0, floats[:, place]) for place, name in places},
            _has(reply, LOST),
        )

    def _call(self, method: Callable[..., np.ndarray], *given: jax.Array) -> jax.Array:
        answer, width = self.registry.answer, self._rows.width
        like = jax.ShapeDtypeStruct((len(given[0]), width), jnp.uint32)

        def in_place(_: Any, reply: Any, *given: Any) -> None:
            keep_thread_state()
            answer(method, np.asarray(reply), *map(np.asarray, given))

        def by_copy(*given: Any) -> np.ndarray:
            reply = np.empty((*given[0].shape[:-1], width), np.uint32)
            answer(method, reply, *map(np.asarray, given))
            return reply

        if buffer_callback and cpu.use_cpu_path():  # an accelerator's buffers are not the host's
            return buffer_callback(in_place, like, vmap_method="broadcast_all")(*given)
        return jax.pure_callback(by_copy, like, *given, vmap_method="broadcast_all")


def _handle(reply: jax.Array) -> tuple[jax.Array, jax.Array]:
    return reply[:, rows.DIGEST], reply[:, rows.HISTORY]


def _has(reply: jax.Array, flags: int) -> jax.Array:
    return reply[:, rows.FLAGS] & flags != 0
