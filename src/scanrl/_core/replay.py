"""The replay buffer: pure functions over any pytree, which XLA updates in place."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from scanrl._core.contract import DATA, device_count, device_gather
from scanrl._core.errors import InputError, suggest
from scanrl._core.sampling import (
    PRIORITY_FLOOR,
    importance,
    shuffled,
    sum_tree,
    tree_draw,
    tree_set,
)
from scanrl._core.settings import REPLAY_CAPACITY, BufferConfig

_MAX_SLOTS = 2**29  # so that every index, the sum tree's too, fits in an int32


class BufferState(NamedTuple):
    """All that a buffer holds. No field grows with time, so none can wrap."""

    items: Any
    head: jax.Array  # the slot that is written next
    size: jax.Array  # how many slots are filled
    sampler: Any  # the buffer's own
    episodes: Any = None  # an EpisodeBuffer's own


class Sample(NamedTuple):
    items: Any  # [B, ...]
    index: Any  # [B], for `n_step` and `update_priorities`
    weight: jax.Array  # [B], for the loss: 1 unless prioritised, and 0 from an empty buffer


class NStep(NamedTuple):
    reward: jax.Array  # [B], the discounted sum of k rewards, where 1 <= k <= n
    discount: jax.Array  # [B], of the value that follows: γ^k, or 0 if the episode terminated
    last: Any  # [B, ...], the kth item


class _Pass(NamedTuple):
    """How far the `all` or `batch` sampler has gone through the buffer."""

    cursor: jax.Array
    length: jax.Array  # the buffer's size when this pass began
    order: jax.Array  # uint32: the shuffle's seed, or the slot that was then the oldest


class _Priorities(NamedTuple):
    tree: jax.Array
    largest_error: jax.Array  # so far; a new slot gets its priority


class Ring:
    """What both buffers share: a ring of slots, and the samplers that draw from it."""

    def __init__(
        self,
        slots: int,
        num_envs: int,
        sampler: str,
        mode: str,
        alpha: Any,
        beta: Any,
        unified: bool,
    ) -> None:
        _require_choice("sampler", sampler, ("uniform", "prioritized", "all", "batch"))
        _require_choice("mode", mode, ("circular", "fixed"))
        require_count("num_envs", num_envs)
        self._slots, self._num_envs, self._sampler, self._mode = slots, num_envs, sampler, mode
        self._alpha, self._beta, self._unified = alpha, beta, unified

    def update_priorities(self, state: BufferState, index: Any, error: Any) -> BufferState:
        """Give the slots `index` the priority |error|^α. Only `prioritized` keeps priorities."""
        if self._sampler != "prioritized":
            return state
        tree, largest = state.sampler
        index, error = self._shared((jnp.asarray(index), jnp.abs(jnp.asarray(error, jnp.float32))))
        keep = jnp.isfinite(error) & (index < state.size)  # one NaN would spoil every sum above it
        tree = tree_set(tree, index, self._priority(error), keep)
        largest = jnp.maximum(largest, jnp.where(keep, error, 0.0).max())
        return state._replace(sampler=_Priorities(tree, largest))

    @property
    def _devices(self) -> int:
        """How many devices write to this buffer."""
        return device_count() if self._unified else 1

    def _shared(self, tree: Any, axis: int = 0) -> Any:
        return device_gather(tree, axis) if self._unified else tree

    def _priority(self, error: jax.Array) -> jax.Array:
        return (error + PRIORITY_FLOOR) ** self._alpha

    def _empty(self, example: Any, rows: tuple[int, ...]) -> BufferState:
        example = jax.eval_shape(lambda x: x, example)
        item_bytes = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(example))
        tree_bytes = 8 << (self._slots - 1).bit_length() if self._sampler == "prioritized" else 0
        _require_memory(math.prod(rows), item_bytes, tree_bytes)
        if self._slots > _MAX_SLOTS:
            raise InputError(f"buffer.capacity: a device holds at most {_MAX_SLOTS:,}. Lower it.")
        sampler: Any = None
        if self._sampler == "prioritized":
            sampler = _Priorities(sum_tree(self._slots), jnp.ones((), jnp.float32))
        elif self._sampler != "uniform":
            sampler = _Pass(*(jnp.zeros((), kind) for kind in (jnp.int32, jnp.int32, jnp.uint32)))
        items = jax.tree.map(lambda x: jnp.zeros((*rows, *x.shape), x.dtype), example)
        return BufferState(items, jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32), sampler)

    def _incoming(self, state: BufferState, items: Any, row_axes: int) -> Any:
        """Check items [T, num_envs, ...] against the example, and give them its dtypes."""
        wanted: Any = jax.tree.structure(state.items)
        given = jax.tree.structure(items)
        if wanted != given:
            raise InputError(f"add got a {given}. Give a {wanted}, like the example.")
        length = jnp.shape(jax.tree.leaves(items)[0])[:1]

        def cast(path: Any, stored: jax.Array, x: Any) -> jax.Array:
            shape = (self._num_envs, *stored.shape[row_axes:])
            if jnp.shape(x) != (*length, *shape):
                raise InputError(
                    f"add got items{jax.tree_util.keystr(path)} of shape {list(jnp.shape(x))}. "
                    f"Give [T, {', '.join(map(str, shape))}]: T steps, environments, the item."
                )
            return jnp.asarray(x, stored.dtype)

        return self._shared(jax.tree.map_with_path(cast, state.items, items), axis=1)

    def _claim(self, state: BufferState, rank: Any, count: Any) -> tuple[BufferState, jax.Array]:
        """Make room for `count` arrivals, and give each its slot by its `rank` among them.

        One whose rank is negative, or that finds no room, gets a slot past the ring's end. No two
        get the same, so an accelerator can write them all with one kernel.
        """
        if self._mode == "fixed":
            count = jnp.minimum(count, self._slots - state.size)
        keep = (rank >= jnp.maximum(count - self._slots, 0)) & (rank < count)
        slot = (state.head + rank) % self._slots
        if self._sampler == "prioritized":
            tree, largest = state.sampler
            tree = tree_set(tree, slot, self._priority(largest), keep)
            state = state._replace(sampler=_Priorities(tree, largest))
        head, size = (state.head + count) % self._slots, state.size + count
        state = state._replace(head=head, size=jnp.minimum(size, self._slots))
        return state, jnp.where(keep, slot, self._slots + jnp.arange(len(slot), dtype=slot.dtype))

    def _draw(self, state: BufferState, key: jax.Array, size: int) -> tuple[BufferState, Any, Any]:
        """Choose `size` slots, with their weights."""
        require_count("size", size)
        weight = jnp.ones(size, jnp.float32)
        if self._sampler == "prioritized":
            index, priority = tree_draw(state.sampler.tree, key, size)
            weight = importance(priority, self._beta)
        elif self._sampler == "uniform":  # one draw, where `randint` makes three
            bits = jax.random.bits(key, (size,), jnp.uint32)
            index = (bits % jnp.maximum(state.size, 1).astype(jnp.uint32)).astype(jnp.int32)
        else:
            state, index = self._walk(state, key, size)
        return state, index, jnp.where(state.size > 0, weight, 0.0)

    def _walk(self, state: BufferState, key: jax.Array, size: int) -> tuple[BufferState, jax.Array]:
        """The next `size` slots of this pass, running on into new passes if it ends."""
        now, filled = state.sampler, jnp.maximum(state.size, 1)
        position = now.cursor + jnp.arange(size * self._devices, dtype=jnp.int32)
        beyond = position - now.length
        position = jnp.where(beyond < 0, position, beyond % filled)
        length = jnp.where(beyond < 0, now.length, filled)
        if self._sampler == "all":
            seed = self._shared(jax.random.bits(key, (1,), jnp.uint32))[0]
            order = jnp.where(beyond < 0, now.order, seed + (beyond // filled).astype(jnp.uint32))
            index = shuffled(position, length, order)
        else:
            oldest = (state.head - state.size) % self._slots
            order = jnp.where(beyond < 0, now.order, oldest.astype(jnp.uint32))
            index = (order.astype(jnp.int32) + position) % self._slots
        if self._devices > 1:  # they all walk one pass, and each keeps its share
            index = index.reshape(self._devices, size)[jax.lax.axis_index(DATA)]
        return state._replace(sampler=_Pass(position[-1] + 1, length[-1], order[-1])), index


class ReplayBuffer(Ring):
    """A buffer of transitions. It holds only settings: the data is in a `BufferState`.

    Args:
        capacity: How many items it holds, over all environments.
        num_envs: How many environments add an item at each step, on this device.
        sampler: `uniform`, `prioritized`, `all` (each once a pass, shuffled) or `batch` (in order).
        mode: When full, overwrite the oldest (`circular`) or stop accepting (`fixed`).
        alpha, beta: The exponents on priorities and on importance weights. They may be traced.
        unified: Whether to hold the items of all of a member's devices.
    """

    def __init__(
        self,
        capacity: int,
        num_envs: int = 1,
        sampler: str = "uniform",
        mode: str = "circular",
        *,
        alpha: Any = 0.6,
        beta: Any = 0.4,
        unified: bool = False,
    ) -> None:
        require_count("capacity", capacity)
        super().__init__(capacity, num_envs, sampler, mode, alpha, beta, unified)

    @classmethod
    def from_config(cls, config: BufferConfig, num_envs: int) -> Self:
        """This device's buffer, as `cfg.buffer` describes it."""
        return cls(num_envs=num_envs, **settings(config, "transition"))

    def init(self, example: Any) -> BufferState:
        """An empty buffer for items with the shapes and dtypes of `example`, which is one item."""
        return self._empty(example, (self._slots,))

    def add(self, state: BufferState, items: Any) -> BufferState:
        """Store the next T steps of every environment, [T, num_envs, ...]."""
        items = self._incoming(state, items, row_axes=1)
        count = math.prod(jax.tree.leaves(items)[0].shape[:2])
        state, slot = self._claim(state, jnp.arange(count, dtype=jnp.int32), count)

        def write(stored: jax.Array, x: jax.Array) -> jax.Array:
            rows = x.reshape(count, *x.shape[2:])
            return stored.at[slot].set(rows, mode="drop", unique_indices=True)

        return state._replace(items=jax.tree.map(write, state.items, items))

    def sample(self, state: BufferState, key: jax.Array, size: int) -> tuple[BufferState, Sample]:
        """Draw `size` items. The state changes too, as `all` and `batch` keep their place."""
        state, index, weight = self._draw(state, key, size)
        return state, Sample(take(state.items, index), index, weight)

    def n_step(self, state: BufferState, index: Any, n: int, gamma: Any) -> NStep:
        """Follow each item for `n` steps, or to its episode's end, or to the newest step stored.

        Items need `reward`, `terminated` and `truncated`, as fields or keys.
        """
        require_count("n", n)
        index, stride = jnp.asarray(index), self._num_envs * self._devices
        reward, terminated, truncated = fields(state.items, "reward", "terminated", "truncated")
        if n == 1:  # XLA merges these reads with those of `sample`
            discount = jnp.where(take(terminated, index), 0.0, gamma)
            return NStep(take(reward, index), discount, take(state.items, index))
        step = jnp.arange(n)
        slot = (index[:, None] + step * stride) % self._slots  # [B, n]
        newer = (state.head - 1 - index) % self._slots  # how many items came after each
        ended = jnp.logical_or(take(terminated, slot), take(truncated, slot))
        count = jnp.minimum(jnp.where(ended, step, n - 1).min(axis=1), newer // stride) + 1
        total = jnp.where(step < count[:, None], gamma**step * take(reward, slot), 0.0).sum(axis=1)
        last = (index + (count - 1) * stride) % self._slots
        discount = jnp.where(take(terminated, last), 0.0, gamma**count)
        return NStep(total, discount, take(state.items, last))


def with_sum_tree_of(source: BufferState, state: BufferState) -> BufferState:
    if not isinstance(state.sampler, _Priorities):
        return state
    return state._replace(sampler=state.sampler._replace(tree=source.sampler.tree))


def take(tree: Any, index: jax.Array) -> Any:
    return jax.tree.map(lambda x: x[index], tree)


def fields(items: Any, *names: str) -> list[jax.Array]:
    """Parts of an item, whether it has keys or attributes."""
    try:
        return [items[x] if isinstance(items, Mapping) else getattr(items, x) for x in names]
    except (KeyError, AttributeError):
        raise InputError(
            f"the buffer cannot find where episodes end. Give its items {', '.join(names)}, "
            "as fields or keys."
        ) from None


def settings(config: BufferConfig, unit: str) -> dict[str, Any]:
    """The constructor arguments that both buffers take from a config."""
    if config.storage.unit != unit:
        other = "EpisodeBuffer" if unit == "transition" else "ReplayBuffer"
        raise InputError(
            f"buffer.storage.unit is {config.storage.unit}, which needs scanrl.{other}. "
            f"Use that, or set buffer.storage.unit={unit}."
        )
    unified = config.storage.type == "unified"
    return {
        "capacity": (config.capacity or REPLAY_CAPACITY) // (1 if unified else device_count()),
        "sampler": config.sampler.type or "uniform",
        "mode": config.storage.mode,
        "alpha": config.sampler.alpha,
        "beta": config.sampler.beta,
        "unified": unified,
    }


def require_count(name: str, value: Any) -> None:
    if not hasattr(value, "__index__") or value < 1:
        raise InputError(
            f"the buffer's {name} is {value!r} on each device. Give an integer of at least 1."
        )


def _require_choice(name: str, value: str, valid: tuple[str, ...]) -> None:
    if value not in valid:
        raise InputError(f"the buffer has no {name} {value!r}. {suggest(str(value), valid)}")


def _require_memory(count: int, item_bytes: int, extra_bytes: int) -> None:
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    if not limit:  # CPU devices share the host's memory
        import psutil

        limit = psutil.virtual_memory().total // min(device_count(), jax.local_device_count())
    needed = count * item_bytes + extra_bytes
    if needed > limit:
        raise InputError(
            f"buffer.capacity: {count:,} items of {item_bytes:,} bytes need "
            f"{needed / 2**30:,.1f} GiB, but the device has {limit / 2**30:,.1f} GiB of memory. "
            "Lower buffer.capacity."
        )
