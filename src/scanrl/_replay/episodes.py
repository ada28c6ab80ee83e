"""A replay buffer that stores, evicts and samples whole episodes."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from scanrl._errors import InputError
from scanrl._options.settings import BufferConfig
from scanrl._replay import frames, offload
from scanrl._replay.buffer import BufferState, Ring, fields, require_count, settings
from scanrl._replay.offload import put, take
from scanrl._trees import where


class EpisodeSample(NamedTuple):
    items: Any  # [B, max_length, ...], padded with zeros
    index: Any  # [B], for `update_priorities`
    weight: jax.Array  # [B], for the loss: 1 unless prioritised, and 0 from an empty buffer
    valid: jax.Array  # [B, max_length], false on the padding


class _Rows(NamedTuple):
    """Which row of `items` holds which episode. Closing one swaps two rows' numbers, not data."""

    closed: jax.Array  # [slots], the row of each slot of the ring
    closed_length: jax.Array  # [slots]
    open: jax.Array  # [N], the row that each environment is writing
    open_length: jax.Array  # [N]


class EpisodeBuffer(Ring):
    """A buffer of episodes. Its state's `head` and `size` count closed episodes.

    Args:
        capacity: In steps. It holds `capacity // max_length` episodes, beside the open ones.
        max_length: The length that episodes are padded to. One that reaches it is closed there.
        auto_truncate_episode: Close an episode when an item's `terminated` or `truncated` is true.

    The other arguments are those of `ReplayBuffer`.
    """

    def __init__(
        self,
        capacity: int,
        max_length: int,
        num_envs: int = 1,
        sampler: str = "uniform",
        mode: str = "circular",
        *,
        auto_truncate_episode: bool = False,
        alpha: Any = 0.6,
        beta: Any = 0.4,
        unified: bool = False,
    ) -> None:
        require_count("capacity", capacity)
        require_count("max_length", max_length)
        if capacity < max_length:
            raise InputError(
                f"buffer.capacity: {capacity:,} steps on a device cannot hold one episode of "
                f"{max_length:,}. Raise it."
            )
        super().__init__(capacity // max_length, num_envs, sampler, mode, alpha, beta, unified)
        self._max_length, self._auto_truncate = max_length, auto_truncate_episode

    @classmethod
    def from_config(cls, config: BufferConfig, num_envs: int, max_length: int) -> Self:
        """This device's buffer, as `cfg.buffer` describes it."""
        buffer = cls(
            max_length=max_length,
            num_envs=num_envs,
            auto_truncate_episode=config.auto_truncate_episode,
            **settings(config, "episode"),
        )
        buffer._on_host = offload.is_wanted(config)
        return buffer

    def init(self, example: Any) -> BufferState:
        """An empty buffer for steps with the shapes and dtypes of `example`, which is one step."""
        count = self._slots + self._num_envs * self._devices
        shapes = frames.stacked(jax.eval_shape(lambda x: x, example), count, self._max_length)
        state = self._empty(shapes, count * self._max_length)
        closed, writing = jnp.split(jnp.arange(count, dtype=jnp.int32), [self._slots])
        rows = _Rows(closed, jnp.zeros_like(closed), writing, jnp.zeros_like(writing))
        return state._replace(episodes=rows)

    def add(self, state: BufferState, items: Any) -> BufferState:
        """Append the next T steps, [T, num_envs, ...], to each environment's open episode."""

        def step(state: BufferState, item: Any) -> tuple[BufferState, None]:
            rows = state.episodes
            stored = put(state.items, (rows.open, rows.open_length), item)
            rows = rows._replace(open_length=rows.open_length + 1)
            done = rows.open_length == self._max_length
            if self._auto_truncate:
                done |= jnp.logical_or(*fields(item, "terminated", "truncated"))
            return self._close(state._replace(items=stored, episodes=rows), done), None

        return jax.lax.scan(step, state, self._incoming(state.items, items, row_axes=2))[0]

    def close(self, state: BufferState, done: Any = True) -> BufferState:
        """Close the open episodes where `done` [num_envs] is true, so that they can be sampled."""
        if jnp.shape(done) not in ((), (self._num_envs,)):
            raise InputError(
                f"close got flags of shape {list(jnp.shape(done))}. Give [{self._num_envs}]: "
                "one for each environment."
            )
        done = jnp.broadcast_to(jnp.asarray(done, bool), self._num_envs)
        return self._close(state, self._shared(done))

    def sample(
        self, state: BufferState, key: jax.Array, size: int
    ) -> tuple[BufferState, EpisodeSample]:
        """Draw `size` closed episodes."""
        state, index, weight = self._draw(state, key, size)
        valid = jnp.arange(self._max_length) < take(state.episodes.closed_length, index)[:, None]
        items = take(state.items, take(state.episodes.closed, index))
        items = where(valid, items, jax.tree.map(jnp.zeros_like, items))
        return state, EpisodeSample(items, index, weight, valid)

    def _close(self, state: BufferState, done: jax.Array) -> BufferState:
        rows = state.episodes
        done &= rows.open_length > 0
        rank = jnp.where(done, jnp.cumsum(done, dtype=jnp.int32) - 1, -1)
        state, slot = self._claim(state, rank, done.sum(dtype=jnp.int32))
        # Each environment takes over the row of the episode that it evicts. Adding the difference
        # makes the write wait for the read; otherwise XLA would copy the whole table to be safe.
        freed = jnp.where(slot < self._slots, take(rows.closed, slot), rows.open)
        rows = _Rows(
            closed=rows.closed.at[slot].add(rows.open - freed, mode="drop", unique_indices=True),
            closed_length=rows.closed_length.at[slot].set(
                rows.open_length, mode="drop", unique_indices=True
            ),
            open=freed,
            open_length=jnp.where(done, 0, rows.open_length),
        )
        return state._replace(episodes=rows)
