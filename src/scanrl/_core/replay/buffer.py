"""The replay buffer: pure functions over any pytree, which XLA updates in place."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from scanrl._core.algorithm.contract import DATA, device_count, device_gather
from scanrl._core.errors import InputError, suggest
from scanrl._core.options.settings import REPLAY_CAPACITY, BufferConfig
from scanrl._core.replay import frames, offload
from scanrl._core.replay.offload import put, take
from scanrl._core.replay.sampling import (
    PRIORITY_FLOOR,
    importance,
    shuffled,
    sum_tree,
    tree_draw,
    tree_set,
)
from scanrl._core.trees import where
from scanrl._speed import cpu

_MAX_SLOTS = 2**29  # so that every index, the sum tree's too, fits in an int32
# Steps that a search for episodes' ends reads in each turn of its loop. An accelerator waits for
# the host after every turn, so it reads more, unless it must fetch them from the host one by one.
_FEW_STEPS, _MANY_STEPS = 32, 512


class BufferState(NamedTuple):
    """All that a buffer holds. No field grows with time, so none can wrap."""

    items: Any
    head: jax.Array  # the slot that is written next
    size: jax.Array  # how many slots are filled
    sampler: Any  # the buffer's own
    episodes: Any = None  # an EpisodeBuffer's own


class SharingState(BufferState):
    """That of a buffer which stores each observation once. Its first field is a `frames.Shared`.

    It holds the `size` slots before `head`. An older slot has lost its frames and reads as one of
    those, so that every index names a true item.
    """

    @property
    def items(self) -> Any:  # type: ignore[override]
        """Whole items, as any other state has them. Outside `jit`, this takes their full memory."""
        build = _whole_items
        for _ in self.head.shape:
            build = jax.vmap(build)
        if isinstance(self.head, jax.ShapeDtypeStruct):
            return jax.eval_shape(build, self)
        return build(self)

    def _replace(self, **changes: Any) -> Self:  # type: ignore[override]
        if "items" in changes and not isinstance(changes["items"], frames.Shared):
            raise InputError(
                "this buffer stores each observation once, so its `items` cannot be replaced. "
                "Build it with ReplayBuffer.from_config(..., compact=False)."
            )
        return super()._replace(**changes)


class Sample(NamedTuple):
    items: Any  # [B, ...]
    index: Any  # [B], for `n_step`, `window`, `future` and `update_priorities`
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
    first: Any = None  # where the shuffled slots begin, if that is not always slot 0


class _Priorities(NamedTuple):
    tree: jax.Array
    largest_error: jax.Array  # so far; a new slot gets its priority


class Ring:
    """What both buffers share: a ring of slots, and the samplers that draw from it."""

    _on_host = False  # whether `init` puts the items in host memory
    _fill: Any = None  # as in `BufferConfig`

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
        # One NaN would spoil every sum above it.
        keep = jnp.isfinite(error) & (self._position(state, index) < state.size)
        tree = tree_set(tree, index, self._priority(error), keep)
        largest = jnp.maximum(largest, jnp.where(keep, error, 0.0).max())
        return state._replace(sampler=_Priorities(tree, largest))

    @property
    def _devices(self) -> int:
        """How many devices write to this buffer."""
        return device_count() if self._unified else 1

    @property
    def _stride(self) -> int:
        """How many environments write to this buffer. Each one's steps lie that far apart."""
        return self._num_envs * self._devices

    def _shared(self, tree: Any, axis: int = 0) -> Any:
        return device_gather(tree, axis) if self._unified else tree

    def _evicts_early(self, state: BufferState) -> bool:
        """Whether a slot may be emptied before the ring comes round to it.

        The `size` slots before `head` are then held. Otherwise the first `size` slots are.
        """
        return isinstance(state, SharingState)

    def _position(self, state: BufferState, index: jax.Array) -> jax.Array:
        """A number that is below `state.size` for the slots that are held, and for no others."""
        if not self._evicts_early(state):
            return index
        age = (index - state.head + state.size) % self._slots
        return jnp.where(index < self._slots, age, index)

    def _held(self, state: BufferState, index: jax.Array) -> jax.Array:
        """`index`, with a slot that is held in place of each that has been emptied."""
        return _among_held(state, index, self._slots) if self._evicts_early(state) else index

    def _priority(self, error: jax.Array) -> jax.Array:
        return (error + PRIORITY_FLOOR) ** self._alpha

    @property
    def _tree_bytes(self) -> int:
        return 8 << (self._slots - 1).bit_length() if self._sampler == "prioritized" else 0

    def _empty(self, shapes: Any, count: int, table_bytes: int = 0) -> BufferState:
        """A state that stores `count` items in arrays of these `shapes`."""
        index_bytes = self._tree_bytes + table_bytes
        _require_memory(count, frames.size_of(shapes), index_bytes, self._on_host)
        if self._slots > _MAX_SLOTS:
            raise InputError(f"buffer.capacity: a device holds at most {_MAX_SLOTS:,}. Lower it.")
        sampler: Any = None
        if self._sampler == "prioritized":
            sampler = _Priorities(sum_tree(self._slots), jnp.ones((), jnp.float32))
        elif self._sampler != "uniform":
            sampler = _Pass(*(jnp.zeros((), kind) for kind in (jnp.int32, jnp.int32, jnp.uint32)))

        def zeros(x: Any) -> jax.Array:
            is_small = isinstance(shapes, frames.Shared) and (x is shapes.tails or not x.shape)
            return (offload.zeros if self._on_host and not is_small else jnp.zeros)(
                x.shape, x.dtype
            )

        items = jax.tree.map(zeros, shapes)
        return BufferState(items, jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32), sampler)

    def _incoming(self, like: Any, items: Any, row_axes: int) -> Any:
        """Check items [T, num_envs, ...] against those stored, and give them their dtypes."""
        wanted: Any = jax.tree.structure(like)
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

        return self._shared(jax.tree.map_with_path(cast, like, items), axis=1)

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
            if self._evicts_early(state):
                index = (state.head - state.size + index) % self._slots
        else:
            state, index = self._walk(state, key, size)
        return state, self._held(state, index), jnp.where(state.size > 0, weight, 0.0)

    def _walk(self, state: BufferState, key: jax.Array, size: int) -> tuple[BufferState, jax.Array]:
        """The next `size` slots of this pass, running on into new passes if it ends."""
        now, filled = state.sampler, jnp.maximum(state.size, 1)
        position = now.cursor + jnp.arange(size * self._devices, dtype=jnp.int32)
        beyond = position - now.length
        position = jnp.where(beyond < 0, position, beyond % filled)
        length = jnp.where(beyond < 0, now.length, filled)
        first = None
        if self._sampler == "all":
            seed = self._shared(jax.random.bits(key, (1,), jnp.uint32))[0]
            order = jnp.where(beyond < 0, now.order, seed + (beyond // filled).astype(jnp.uint32))
            index = shuffled(position, length, order)
            if now.first is not None:
                starts = jnp.where(beyond < 0, now.first, (state.head - state.size) % self._slots)
                index, first = (starts + index) % self._slots, starts[-1]
        else:
            oldest = (state.head - state.size) % self._slots
            order = jnp.where(beyond < 0, now.order, oldest.astype(jnp.uint32))
            index = (order.astype(jnp.int32) + position) % self._slots
        if self._devices > 1:  # they all walk one pass, and each keeps its share
            index = index.reshape(self._devices, size)[jax.lax.axis_index(DATA)]
        now = _Pass(position[-1] + 1, length[-1], order[-1], first)
        return state._replace(sampler=now), index


class ReplayBuffer(Ring):
    """A buffer of transitions. It holds only settings: the data is in a `BufferState`.

    Args:
        capacity: How many items it holds, over all environments.
        num_envs: How many environments add an item at each step, on this device.
        sampler: `uniform`, `prioritized`, `all` (each once a pass, shuffled) or `batch` (in order).
        mode: When full, overwrite the oldest (`circular`) or stop accepting (`fixed`).
        alpha, beta: The exponents on priorities and on importance weights. They may be traced.
        unified: Whether to hold the items of all of a member's devices.
        compact: Whether to store a large observation once, where it is both one item's `next_obs`
            and the next one's `obs`. That halves the memory, but an item that does not go on from
            its environment's last one takes the room of two.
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
        compact: bool = False,
    ) -> None:
        require_count("capacity", capacity)
        super().__init__(capacity, num_envs, sampler, mode, alpha, beta, unified)
        self._compact = compact

    @classmethod
    def from_config(cls, config: BufferConfig, num_envs: int, *, compact: bool = True) -> Self:
        """This device's buffer, as `cfg.buffer` describes it."""
        buffer = cls(num_envs=num_envs, **settings(config, "transition"))
        buffer._compact = compact and config.compact
        buffer._on_host, buffer._fill = offload.is_wanted(config), config.fill
        return buffer

    def init(self, example: Any) -> BufferState:
        """A buffer for items with the shapes and dtypes of `example`, which is one item.

        It is empty, unless its config is from `scanrl.build` with a `train.dataset`.
        """
        state = self._new(example)
        return self._fill(state, self._num_envs) if self._fill else state

    def _new(self, example: Any) -> BufferState:
        example, slots = jax.eval_shape(lambda x: x, example), self._slots
        stride = self._stride
        if not (self._compact and (names := frames.worth_sharing(example, slots, stride))):
            return self._empty(frames.stacked(example, slots), slots)
        state = self._empty(frames.plan(example, names, slots, stride, self._tree_bytes), slots)
        if self._sampler == "all":
            state = state._replace(sampler=state.sampler._replace(first=jnp.zeros((), jnp.int32)))
        return SharingState(*state)

    def add(self, state: BufferState, items: Any) -> BufferState:
        """Store the next T steps of every environment, [T, num_envs, ...]."""
        if isinstance(state, SharingState):
            like = frames.joined(state[0].rest, state[0].frames, state[0].frames)
            first: BufferState = state
            return jax.lax.scan(self._add_step, first, self._incoming(like, items, row_axes=1))[0]
        items = self._incoming(state.items, items, row_axes=1)
        count = math.prod(jax.tree.leaves(items)[0].shape[:2])
        state, slot = self._claim(state, jnp.arange(count, dtype=jnp.int32), count)
        rows = jax.tree.map(lambda x: x.reshape(count, *x.shape[2:]), items)
        return state._replace(items=put(state.items, (slot,), rows))

    def _add_step(self, state: BufferState, step: Any) -> tuple[BufferState, None]:
        wraps, stride = self._mode == "circular", len(state[0].tails)
        store, count, lost = frames.append(state[0], step, state.head, state.size, wraps)
        if self._sampler == "prioritized" and wraps:
            age = jnp.arange(frames.at_risk(stride), dtype=jnp.int32)
            slot = (state.head - state.size + age) % self._slots
            tree = tree_set(state.sampler.tree, slot, jnp.float32(0), age < lost)
            state = state._replace(sampler=state.sampler._replace(tree=tree))
        state = state._replace(items=store, size=state.size - lost)
        return self._claim(state, jnp.arange(stride, dtype=jnp.int32), count)[0], None

    def sample(self, state: BufferState, key: jax.Array, size: int) -> tuple[BufferState, Sample]:
        """Draw `size` items. The state changes too, as `all` and `batch` keep their place."""
        state, index, weight = self._draw(state, key, size)
        return state, Sample(_read(state, index), index, weight)

    def n_step(self, state: BufferState, index: Any, n: int, gamma: Any) -> NStep:
        """Follow each item for `n` steps, or to its episode's end, or to the newest step stored.

        Items need `reward`, `terminated` and `truncated`, as fields or keys.
        """
        require_count("n", n)
        index, stride = self._held(state, jnp.asarray(index)), self._stride
        reward, terminated, truncated = _stored(state, "reward", "terminated", "truncated")
        if n == 1:  # XLA merges these reads with those of `sample`
            discount = jnp.where(take(terminated, index), 0.0, gamma)
            return NStep(take(reward, index), discount, _read(state, index))
        step = jnp.arange(n)
        slot = (index[:, None] + step * stride) % self._slots  # [B, n]
        newer = (state.head - 1 - index) % self._slots  # how many items came after each
        ended = jnp.logical_or(take(terminated, slot), take(truncated, slot))
        count = jnp.minimum(jnp.where(ended, step, n - 1).min(axis=1), newer // stride) + 1
        total = jnp.where(step < count[:, None], gamma**step * take(reward, slot), 0.0).sum(axis=1)
        last = (index + (count - 1) * stride) % self._slots
        discount = jnp.where(take(terminated, last), 0.0, gamma**count)
        return NStep(total, discount, _read(state, last))

    def window(
        self, state: BufferState, index: Any, length: int, *, before: int = 0
    ) -> tuple[Any, jax.Array]:
        """The `length` steps from each index on, [B, length, ...], and which of them are valid.

        A step is valid if it is stored and is of that index's episode. The others are zeros.
        With `before`, that many earlier steps come first. Items need `terminated` and `truncated`.
        """
        for name, count, least in (("length", length, 1), ("before", before, 0)):
            if not isinstance(count, int | np.integer) or count < least:
                raise InputError(
                    f"window: {name} is {count!r:.40}. It sets a shape, so give a Python integer "
                    f"of at least {least}."
                )
        index, step = _integers("index", index)[..., None], jnp.arange(-before, length)
        earlier, later = self._neighbours(state, index)
        slot = self.shift(state, index, step)
        ended = _has_ended(state, slot)
        first = jnp.where(ended & (step < 0), step + 1, -earlier).max(axis=-1, keepdims=True)
        last = jnp.where(ended & (step >= 0), step, later).min(axis=-1, keepdims=True)
        valid = (step >= first) & (step <= last) & self._is_stored(state, index)
        items = _read(state, slot)
        return where(valid, items, jax.tree.map(jnp.zeros_like, items)), valid

    def future(self, state: BufferState, index: Any, key: jax.Array) -> Any:
        """For each index, an item that is drawn uniformly from it to its episode's last stored one.

        The time that this takes follows the longest such stretch, and not the capacity. Items
        need `terminated` and `truncated`.
        """
        index = self._held(state, _integers("index", index))
        is_dear = cpu.use_cpu_path() or self._on_host
        count = min(_FEW_STEPS if is_dear else _MANY_STEPS, self._slots // self._stride + 1)

        def search(now: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            """Lower `last` to the first of the next `count` steps that ends an episode."""
            start, last = now
            step = start + jnp.arange(count, dtype=jnp.int32)
            ended = _has_ended(state, self.shift(state, index[..., None], step))
            end = jnp.where(ended, step, self._slots).min(axis=-1)
            return start + count, jnp.minimum(last, end)

        first = jnp.int32(0), self._neighbours(state, index)[1]
        _, last = jax.lax.while_loop(lambda now: (now[0] < now[1]).any(), search, first)
        steps = jax.random.randint(key, index.shape, 0, last + 1, jnp.int32)
        return _read(state, self.shift(state, index, steps))

    def shift(self, state: BufferState, index: Any, steps: Any) -> jax.Array:
        """The index of the item that the same environment added `steps` later, or earlier if < 0.

        It stops at that environment's oldest and newest stored steps, but not at an episode's end.
        """
        index, steps = _integers("index", index), _integers("steps", steps)
        earlier, later = self._neighbours(state, index)
        return (index + jnp.clip(steps, -earlier, later) * self._stride) % self._slots

    def _is_stored(self, state: BufferState, index: jax.Array) -> jax.Array:
        return (index >= 0) & (self._position(state, index) < state.size)

    def _neighbours(self, state: BufferState, index: jax.Array) -> tuple[jax.Array, jax.Array]:
        """How many of its environment's steps are stored before each index, and how many after."""
        newer, is_stored = (state.head - 1 - index) % self._slots, self._is_stored(state, index)
        older = state.size - 1 - newer
        earlier, later = (jnp.where(is_stored, x // self._stride, 0) for x in (older, newer))
        return earlier, later


def with_sum_tree_of(source: BufferState, state: BufferState) -> BufferState:
    if not isinstance(state.sampler, _Priorities):
        return state
    return state._replace(sampler=state.sampler._replace(tree=source.sampler.tree))


def _among_held(state: BufferState, index: jax.Array, slots: int) -> jax.Array:
    oldest = state.head - state.size
    age = (index - oldest) % slots
    return (oldest + age % jnp.maximum(state.size, 1)) % slots


def _read(state: BufferState, index: jax.Array) -> Any:
    return (frames.read if isinstance(state, SharingState) else take)(state[0], index)


def _stored(state: BufferState, *names: str) -> list[jax.Array]:
    """Parts of all items, without their observations."""
    return fields(state[0].rest if isinstance(state, SharingState) else state.items, *names)


def _has_ended(state: BufferState, slot: jax.Array) -> jax.Array:
    """Whether each item is its episode's last. A team's is, once all its agents have finished."""
    ended = jnp.logical_or(*take(_stored(state, "terminated", "truncated"), slot))
    return ended.all(axis=range(slot.ndim, ended.ndim))


def _whole_items(state: BufferState) -> Any:
    state = jax.tree.map(jnp.asarray, state)
    slot = jnp.arange(len(state[0].before))
    items = _read(state, _among_held(state, slot, len(slot)))
    was_written = jnp.not_equal(*take((state[0].before, state[0].after), slot))
    return where(was_written, items, jax.tree.map(jnp.zeros_like, items))


def fields(items: Any, *names: str) -> list[jax.Array]:
    """Parts of an item, or of the one record inside it that has them, as keys or attributes."""

    def has_them(node: Any) -> bool:
        return all(x in node if isinstance(node, Mapping) else hasattr(node, x) for x in names)

    records = list(filter(has_them, jax.tree.leaves(items, is_leaf=has_them)))
    if len(records) != 1:
        raise InputError(
            f"the buffer cannot find where episodes end. Give its items {', '.join(names)}, "
            "as fields or keys."
        )
    (record,) = records
    return [record[x] if isinstance(record, Mapping) else getattr(record, x) for x in names]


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


def _integers(name: str, given: Any) -> jax.Array:
    if isinstance(given, Sample):
        raise InputError(f"the buffer was given a whole sample as its {name}. Give sample.index.")
    if not jnp.issubdtype((array := jnp.asarray(given)).dtype, jnp.integer):
        raise InputError(f"the buffer was given {array.dtype} as its {name}. Give integers.")
    return array


def require_count(name: str, value: Any) -> None:
    if not hasattr(value, "__index__") or value < 1:
        raise InputError(
            f"the buffer's {name} is {value!r} on each device. Give an integer of at least 1."
        )


def _require_choice(name: str, value: str, valid: tuple[str, ...]) -> None:
    if value not in valid:
        raise InputError(f"the buffer has no {name} {value!r}. {suggest(str(value), valid)}")


def _require_memory(count: int, items_bytes: int, index_bytes: int, on_host: bool) -> None:
    """Refuse one buffer that is larger than a whole memory. A run checks the sum of all it has."""
    card = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    if on_host or not card:  # CPU devices share the host's memory
        import psutil

        host = psutil.virtual_memory().total // min(device_count(), jax.local_device_count())
    if on_host:
        sides = [(items_bytes, host, "the host"), (index_bytes, card or host, "the device")]
    else:
        sides = [(items_bytes + index_bytes, card or host, "the device")]
    for needed, limit, place in sides:
        if needed > limit:
            other = ", or set buffer.storage.device=cpu" if card and not on_host else ""
            raise InputError(
                f"buffer.capacity: {count:,} items of {items_bytes // count:,} bytes need "
                f"{needed / 2**30:,.1f} GiB, but {place} has {limit / 2**30:,.1f} GiB of memory. "
                f"Lower buffer.capacity{other}."
            )
