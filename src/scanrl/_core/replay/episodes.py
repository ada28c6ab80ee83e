"""A replay buffer that stores, evicts and samples whole episodes.

Steps are written once, to a ring in order of time, and a table says where each episode lies in it.
Only a sample is padded.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from scanrl._core.errors import InputError
from scanrl._core.options.settings import BufferConfig
from scanrl._core.replay import frames, offload, padded
from scanrl._core.replay.buffer import BufferState, Ring, fields, require_count, settings
from scanrl._core.replay.offload import put, take
from scanrl._core.replay.sampling import tree_set
from scanrl._core.trees import where

_MAX_ROWS = 2**30  # so that the sum of two rows' numbers fits in an int32


class EpisodeSample(NamedTuple):
    items: Any  # [B, max_length, ...], padded with zeros
    index: Any  # [B], for `update_priorities`
    weight: jax.Array  # [B], for the loss: 1 unless prioritised, and 0 from an empty buffer
    valid: jax.Array  # [B, max_length], false on the padding


class _Table(NamedTuple):
    """Where the episodes are. An environment's steps lie N rows apart in `items`."""

    start: jax.Array  # [slots], the row of each closed episode's first step
    length: jax.Array  # [slots]
    steps_before: jax.Array  # [slots], what `closed_steps` was when the episode closed
    closed_steps: jax.Array  # in all episodes so far. It is a uint32, whose differences may wrap.
    open_length: jax.Array  # [N]
    next_row: jax.Array  # where the first environment's next step goes


class EpisodeBuffer(Ring):
    """A buffer of episodes. Its state's `head` and `size` count closed episodes.

    Args:
        capacity: In steps. It holds the newest episodes that fit in it, beside the open ones.
        max_length: The length that samples are padded to. An episode that reaches it is closed.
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
        # A slot for each step, as every episode may be one step long.
        super().__init__(capacity, num_envs, sampler, mode, alpha, beta, unified)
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
        example = jax.eval_shape(lambda x: x, example)
        if padded.is_wanted():
            return self._padded.init(example)
        shapes = frames.stacked(example, self._rows)
        state = self._empty(shapes, self._rows, table_bytes=12 * self._slots)
        if self._rows > _MAX_ROWS:
            raise InputError(
                f"buffer.capacity: with its open episodes, this buffer needs {self._rows:,} steps "
                f"on a device, which holds at most {_MAX_ROWS:,}. Lower it, or max_length."
            )
        if self._sampler == "all":
            state = state._replace(sampler=state.sampler._replace(first=jnp.zeros((), jnp.int32)))
        table = _Table(
            start=jnp.zeros(self._slots, jnp.int32),
            length=jnp.zeros(self._slots, jnp.int32),
            steps_before=jnp.zeros(self._slots, jnp.uint32),
            closed_steps=jnp.zeros((), jnp.uint32),
            open_length=jnp.zeros(self._stride, jnp.int32),
            next_row=jnp.zeros((), jnp.int32),
        )
        return state._replace(episodes=table)

    def add(self, state: BufferState, items: Any) -> BufferState:
        """Append the next T steps, [T, num_envs, ...], to each environment's open episode."""
        if padded.is_padded(state):
            return self._padded.add(state, items, self._has_ended)

        def step(state: BufferState, item: Any) -> tuple[BufferState, None]:
            state = self._write(state, item)
            return self._close(state, self._has_ended(item, state.episodes.open_length)), None

        items = self._incoming(state.items, items, row_axes=1)
        state, _ = jax.lax.scan(step, state, items)
        return self._evict(state, new_steps=len(jax.tree.leaves(items)[0]))

    def close(self, state: BufferState, done: Any = True) -> BufferState:
        """Close the open episodes where `done` [num_envs] is true, so that they can be sampled."""
        if jnp.shape(done) not in ((), (self._num_envs,)):
            raise InputError(
                f"close got flags of shape {list(jnp.shape(done))}. Give [{self._num_envs}]: "
                "one for each environment."
            )
        done = jnp.broadcast_to(jnp.asarray(done, bool), self._num_envs)
        if padded.is_padded(state):
            return self._padded.close(state, self._shared(done))
        return self._evict(self._close(state, self._shared(done)), new_steps=0)

    def sample(
        self, state: BufferState, key: jax.Array, size: int
    ) -> tuple[BufferState, EpisodeSample]:
        """Draw `size` closed episodes."""
        step = jnp.arange(self._max_length)
        if padded.is_padded(state):
            state, index, weight, items, length = self._padded.sample(state, key, size)
        else:
            state, index, weight = self._draw(state, key, size)
            start, length = take((state.episodes.start, state.episodes.length), index)
            items = take(state.items, (start[:, None] + step * self._stride) % self._rows)
        valid = step < length[:, None]
        items = where(valid, items, jax.tree.map(jnp.zeros_like, items))
        return state, EpisodeSample(items, index, weight, valid)

    @property
    def _rows(self) -> int:
        """Enough that no episode is overwritten while it is held.

        The steps that follow the oldest episode's last are either held or in an open episode, and
        that episode began at most `max_length` steps earlier.
        """
        return self._stride * (self._slots // self._stride + 2 * self._max_length)

    @property
    def _padded(self) -> padded.PaddedEpisodes:
        return padded.PaddedEpisodes(self, self._max_length)

    def _evicts_early(self, state: BufferState) -> bool:
        return not padded.is_padded(state)

    def _has_ended(self, item: Any, open_length: jax.Array) -> jax.Array:
        done = open_length == self._max_length
        if self._auto_truncate:
            done |= jnp.logical_or(*fields(item, "terminated", "truncated"))
        return done

    def _write(self, state: BufferState, item: Any) -> BufferState:
        """Store one step of every environment."""
        table = state.episodes
        rows = table.next_row + jnp.arange(self._stride, dtype=jnp.int32)
        if self._mode == "fixed":  # a full buffer's writes go past the end, and are dropped
            rows = jnp.where(table.closed_steps < self._slots, rows, rows + self._rows)
        table = table._replace(
            open_length=table.open_length + 1,
            next_row=(table.next_row + self._stride) % self._rows,
        )
        return state._replace(items=put(state.items, (rows,), item), episodes=table)

    def _close(self, state: BufferState, done: jax.Array) -> BufferState:
        """Enter the open episodes where `done` is true in the table."""
        table = state.episodes
        length = jnp.where(done, table.open_length, 0)
        steps_after = table.closed_steps + jnp.cumsum(length, dtype=jnp.uint32)
        steps_before = steps_after - length.astype(jnp.uint32)
        closed_steps = steps_after[-1]
        # Reading `size` makes these writes wait for `_evict`, or XLA would copy the table for it.
        is_kept = (length > 0) & (state.size >= 0)
        if self._mode == "fixed":  # it is full from the first episode that does not fit
            is_kept &= steps_after <= self._slots
            closed_steps = jnp.minimum(closed_steps, self._slots)
        rank = jnp.where(is_kept, jnp.cumsum(is_kept, dtype=jnp.int32) - 1, -1)
        state, slot = self._claim(state, rank, is_kept.sum(dtype=jnp.int32))

        next_rows = table.next_row + jnp.arange(self._stride, dtype=jnp.int32)
        start = (next_rows - length * self._stride) % self._rows
        table = table._replace(
            start=put(table.start, (slot,), start),
            length=put(table.length, (slot,), length),
            steps_before=put(table.steps_before, (slot,), steps_before),
            closed_steps=closed_steps,
            open_length=table.open_length - length,
        )
        return state._replace(episodes=table)

    def _evict(self, state: BufferState, new_steps: int) -> BufferState:
        """Drop the oldest episodes until the rest fit, after `new_steps` of each environment."""
        if self._mode == "fixed":
            return state
        table = state.episodes
        bits = self._slots.bit_length()

        def bisect(turn: jax.Array, fitting: jax.Array) -> jax.Array:
            """Find how many of the newest episodes fit, one binary digit in each turn."""
            count = fitting + jnp.int32(1 << (bits - 1 - turn))
            steps = table.closed_steps - table.steps_before[(state.head - count) % self._slots]
            return jnp.where((count <= state.size) & (steps <= self._slots), count, fitting)

        size = jax.lax.fori_loop(0, bits, bisect, jnp.int32(0))
        if self._sampler == "prioritized":
            # Each step that has just been closed evicts at most one episode.
            most = min(self._stride * (new_steps + self._max_length), self._slots)
            age = jnp.arange(most, dtype=jnp.int32)
            slot = (state.head - state.size + age) % self._slots
            tree = tree_set(state.sampler.tree, slot, jnp.float32(0), age < state.size - size)
            state = state._replace(sampler=state.sampler._replace(tree=tree))
        return state._replace(size=size)
