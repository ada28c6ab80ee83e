"""The traced side of environments that Python steps: one call to the host for each step."""

import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from scanrl._core.contract import device_index
from scanrl._core.copies import Hosted, Stepped
from scanrl._core.door import admit
from scanrl._core.hosting import rows
from scanrl._core.hosting.rows import BROKEN, DONE, LOST, MISSED, TERMINATED, TRUNCATED, Rows
from scanrl._core.hosting.stable import Stable
from scanrl._core.hosting.task import HostTask
from scanrl._core.spaces import Spaces
from scanrl._core.task import Snapshot
from scanrl._core.trees import where
from scanrl._cpu import switch, threads

LONGEST_REPLAYED = 100_000  # actions of an episode that are kept, to rebuild it from


class _Episodes(NamedTuple):
    """All that the host needs to find or rebuild some episodes. Checkpoints store these by name."""

    digest: jax.Array  # [N]
    seed: jax.Array  # [N]
    length: jax.Array  # [N]
    actions: jax.Array  # [N, time limit, words]


class _Played(NamedTuple):
    """Episodes that are played once, and never saved."""

    digest: jax.Array
    ended: jax.Array


class HostCopies(Hosted):
    def __init__(
        self, name: str, task: HostTask, stored: Spaces | None, opener: Callable[[], Any]
    ) -> None:
        """`opener` can be pickled, and gives a context in which a worker has its own `task`."""
        self.name, self.task, self.num_envs = name, task, task.config.num_envs
        self.info = task.config.info
        assert task.trial
        task.max_episode_steps = task.own_limit
        admit(task, stored)
        if not task.spaces.masked:  # where a repeat ends as soon as its action is illegal
            task.max_episode_steps = math.ceil(task.own_limit / task.config.action_repeat)
        self._rows = Rows(task.spaces, task.config)
        self.stable = Stable(name, task, self._rows, opener)
        weakref.finalize(self, self.stable.close)

    def reset(self, key: jax.Array, count: int) -> Snapshot:
        """A member's devices would all play the same episodes, so only its first does."""
        idle = jnp.full(count, device_index() != 0)
        request = self._request(key, count).at[:, rows.SKIP].set(idle.astype(jnp.uint32))
        reply = self._call(self.stable.reset, request)
        state = _Played(reply[:, rows.DIGEST], idle)
        return Snapshot(state, *self._seen(reply, self._rows.start))

    def step(self, now: Snapshot, action: jax.Array, key: jax.Array) -> Stepped:
        digest, ended = now.state
        request = self._request(None, len(action), digest, action)
        request = request.at[:, rows.SKIP].set(jnp.where(ended, TRUNCATED, request[:, rows.SKIP]))
        reply = self._call(self.stable.step, request)
        state = _Played(reply[:, rows.DIGEST], _has(reply, DONE))
        return self._stepped(now, reply, state, ended)

    def open(self, key: jax.Array, count: int) -> Snapshot:
        request = self._request(key, count)
        reply = self._call(self.stable.open, request)
        kept = min(self.task.max_episode_steps, LONGEST_REPLAYED)
        actions = jnp.zeros((count, kept, math.prod(self._rows.action_shape)), jnp.uint32)
        length = jnp.zeros(count, jnp.uint32)
        state = _Episodes(reply[:, rows.DIGEST], request[:, rows.SEED], length, actions)
        return Snapshot(state, *self._seen(reply, self._rows.start))

    def advance(self, now: Snapshot, action: jax.Array, key: jax.Array) -> tuple[Stepped, Snapshot]:
        (digest, seed, length, actions), count = now.state, len(action)
        request = self._request(key, count, digest, action)
        # Written before it is read, so that XLA need not keep a copy.
        actions = actions.at[np.arange(count), length].set(
            request[:, rows.ACTION :], mode="drop", unique_indices=True, indices_are_sorted=True
        )

        def rebuild(reply: jax.Array) -> jax.Array:
            missed = _has(reply, MISSED)
            known = jnp.where(missed, jnp.stack([seed, length]), 0).T  # so it stays in the loop
            past = jnp.concatenate([known, actions.reshape(count, -1)], axis=1)
            return self._call(self.stable.rebuild, request, past, missed.astype(jnp.uint32))

        reply = self._call(self.stable.advance, request)
        # Unlike a cond, a while stays a branch under vmap.
        reply = jax.lax.while_loop(lambda reply: _has(reply, MISSED)[0], rebuild, reply)
        done = _has(reply, DONE)
        state = _Episodes(
            reply[:, rows.DIGEST],
            jnp.where(done, request[:, rows.SEED], seed),
            jnp.where(done, 0, length + 1),
            actions,
        )
        stepped = self._stepped(now, reply, state, False)
        seen = where(done, self._seen(reply, self._rows.start), stepped.moment[1:])
        return stepped, Snapshot(state, *seen)

    def _request(
        self, key: jax.Array | None, count: int, digest: Any = 0, action: jax.Array | None = None
    ) -> jax.Array:
        seed = 0 if key is None else jax.random.bits(key, (count,), jnp.uint32) >> 1  # a C int
        skip, words = jnp.uint32(0), jnp.zeros((count, 0), jnp.uint32)
        if action is not None:
            scaled = self.task.spaces.scale_flat(action)
            words = rows.to_words(scaled)
            if not self.task.spaces.discrete:  # a diverged member's NaN could crash a simulator
                skip = jnp.where(jnp.isnan(action).any(axis=1), BROKEN | TRUNCATED, 0)
        head = [jnp.broadcast_to(jnp.asarray(x, jnp.uint32), count) for x in (digest, seed, skip)]
        return jnp.concatenate([jnp.stack(head, axis=1), words], axis=1)

    def _seen(self, reply: jax.Array, first: int) -> tuple[Any, jax.Array | None]:
        obs, mask = self._rows.seen(reply, first)
        return self.task.spaces.encode(obs), mask

    def _stepped(self, now: Snapshot, reply: jax.Array, state: Any, ended: Any) -> Stepped:
        """A step that did not really happen leaves the episode truncated where it stood."""
        void, floats = _has(reply, BROKEN | LOST) | ended, reply.view(jnp.float32)
        seen = where(void, (now.obs, now.mask), self._seen(reply, rows.SEEN))
        places = enumerate(self._rows.info, self._rows.first_info)
        return Stepped(
            Snapshot(state, *seen),
            jnp.where(void, 0.0, floats[:, rows.REWARD]),
            _has(reply, TERMINATED),
            _has(reply, TRUNCATED),
            _has(reply, BROKEN),
            {name: jnp.where(void, 0.0, floats[:, place]) for place, name in places},
            _has(reply, LOST),
        )

    def _call(self, method: Callable[..., np.ndarray], *given: jax.Array) -> jax.Array:
        answer, width = self.stable.answer, self._rows.width
        like = jax.ShapeDtypeStruct((len(given[0]), width), jnp.uint32)

        def in_place(_: Any, reply: Any, *given: Any) -> None:
            threads.keep_state()
            answer(method, np.asarray(reply), *map(np.asarray, given))

        def by_copy(*given: Any) -> np.ndarray:
            reply = np.empty((*given[0].shape[:-1], width), np.uint32)
            answer(method, reply, *map(np.asarray, given))
            return reply

        if switch.is_on():  # on an accelerator, those buffers would be the device's own
            return buffer_callback(in_place, like, vmap_method="broadcast_all")(*given)
        return jax.pure_callback(by_copy, like, *given, vmap_method="broadcast_all")


def _has(reply: jax.Array, flags: int) -> jax.Array:
    return reply[:, rows.FLAGS] & flags != 0
