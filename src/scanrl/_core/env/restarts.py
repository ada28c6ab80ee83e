"""Fresh starts for the episodes that end, at little more cost than those episodes use.

Under `vmap`, a reset cannot be run for only some environments. Unless it is cheap enough to run
for all of them at every step, they share a stock of starts. The stock is drawn again when a step
needs more than it has left, so at most two starts are drawn for each one that is used.

Starts are numbered, and each follows from its number alone. Members that train under one `vmap`
can therefore refill together, as soon as any one has to, and no member's episodes depend on it.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap

from scanrl._core.env.adapter import TimeStep
from scanrl._core.env.vector import VectorEnv
from scanrl._core.trees import where
from scanrl._speed import cpu
from scanrl._speed.loops import while_loop
from scanrl._speed.rewrites import with_short_loops_unrolled
from scanrl._speed.tracing import work_of

# A stock makes an accelerator wait for the host at every step. A reset within these limits, for
# one environment, fuses into so few kernels that it costs less than the wait.
_FEW_OPERATIONS = 2000
_FEW_ELEMENTS = 100_000
_FEW_MIXES = 100  # about every second one starts a kernel


class Stock(NamedTuple):
    """Checkpoints store these fields by name."""

    starts: TimeStep  # [N], in the order of their numbers
    left: Array  # how many at the end of `starts` are unused
    end: Array  # the number after the last one's, as the high and low halves of 64 bits


def empty_stock(vector: VectorEnv, like: TimeStep, key: Array) -> Stock | None:
    """None where starts are drawn as needed, because that is cheaper or they follow a schedule."""
    if vector.schedule or _is_cheap(vector):
        return None
    end = jax.random.bits(key, (2,), jnp.uint32)
    return Stock(jax.tree.map(jnp.zeros_like, like), jnp.zeros((), jnp.int32), end)


def _is_cheap(vector: VectorEnv) -> bool:
    if cpu.use_cpu_path():
        return False
    work = work_of(jax.make_jaxpr(vector.reset_one)(jax.eval_shape(jax.random.key, 0)).eqns)
    is_small = work.run <= _FEW_OPERATIONS and work.elements <= _FEW_ELEMENTS
    return is_small and work.mixes <= _FEW_MIXES and not work.waits


def restarted(
    vector: VectorEnv, stock: Stock | None, now: TimeStep, done: Array, key: Array, *scheduled: Any
) -> tuple[TimeStep, Stock | None]:
    """`now`, with a start that nothing has used in each environment that is `done`."""
    count = len(done)

    def reset(keys: Array) -> TimeStep:
        return vector.reset_each(keys, *scheduled, often=True)

    def afresh() -> TimeStep:
        return where(done, reset(jax.random.split(key, count)), now)

    if stock is None and (not scheduled or _is_cheap(vector)):
        return afresh(), None
    if stock is None:
        return jax.lax.cond(_in_any_member(done.any()), afresh, lambda: now), None

    def refill(stock: Stock) -> Stock:
        high, low = stock.end
        unused = stock.left.astype(jnp.uint32)
        high, low = high - (low < unused), low - unused  # the first number that was not used
        lows = low + jnp.arange(count + 1, dtype=jnp.uint32)
        numbers = jnp.stack([high + (lows < low), lows], axis=1)
        starts = with_short_loops_unrolled(reset)(jax.vmap(_key_of)(numbers[:-1]))
        return Stock(starts, jnp.full_like(stock.left, count), numbers[-1])

    places = jnp.cumsum(done, dtype=jnp.int32)
    needed = places[-1]
    # A loop of one trip or none. A branch would copy the stock when it leaves it alone.
    stock = while_loop(lambda x: _in_any_member(needed > x.left), refill, stock, most=1)
    rows = count - stock.left + places - 1
    starts = jax.tree.map(lambda x: x.at[rows].get(mode="clip"), stock.starts)
    return where(done, starts, now), stock._replace(left=stock.left - needed)


def _key_of(number: Array) -> Array:
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(0), number[0]), number[1])


@custom_vmap
def _in_any_member(flag: Array) -> Array:
    """`flag`; or under `vmap`, one for the whole batch, so that a loop on it selects nothing."""
    return flag


@_in_any_member.def_vmap
def _over_members(size: int, is_batched: Any, flags: Array) -> tuple[Array, bool]:
    return _in_any_member(flags.any()), False
