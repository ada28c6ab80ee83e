"""The loops that algorithms share, each in the form that suits the device."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from scanrl._core.algorithm.contract import Mean, Metrics, Scalar, Total
from scanrl._core.replay.buffer import BufferState, with_sum_tree_of
from scanrl._speed import cpu, lanes, scan
from scanrl._speed.jax_internals import INLINE
from scanrl._speed.loops import while_loop, with_derivative_of
from scanrl._speed.scan import arranged
from scanrl._speed.tracing import strong

Carry = TypeVar("Carry")
_PIECES = 4
_CPU_ROWS = 1024  # a CPU loses time on a smaller piece


def discounted_sums(values: Array, discounts: Array, reverse: bool = False) -> Array:
    """y[t] = values[t] + discounts[t] · y[t - 1], from 0; or with `reverse`, · y[t + 1].

    All are [T, ...]. An accelerator takes log T steps for it, where a loop would take T.
    """

    def step(so_far: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        so_far = now[0] + now[1] * so_far
        return so_far, so_far

    values = values + jnp.zeros_like(discounts)  # in one dtype
    values, discounts = jnp.broadcast_arrays(values, discounts)
    if cpu.use_cpu_path():
        return lax.scan(step, jnp.zeros_like(values[0]), (values, discounts), reverse=reverse)[1]

    def shifted(x: Array, by: int) -> Array:
        edges = (-by, by, 0) if reverse else (by, -by, 0)
        return lax.pad(x, jnp.zeros((), x.dtype), [edges, *[(0, 0, 0)] * (x.ndim - 1)])

    for power in range((len(values) - 1).bit_length()):  # each pass doubles the span that is summed
        values = values + discounts * shifted(values, 1 << power)
        discounts = discounts * shifted(discounts, 1 << power)
    return values


def map_rollout(function: Callable[[Any], Any], *rollouts: Any) -> tuple[Any, ...]:
    """Apply a function of a batch [B, ...] to each of some rollouts [T, N, ...].

    It is given a few steps at a time, so that its activations take little memory.
    """
    length, count = jax.tree.leaves(rollouts)[0].shape[:2]
    if len(rollouts) == 1 and length % 2 == 0 and lanes.has_spare():
        early = jax.tree.map(lambda x: x[: length // 2], rollouts[0])
        late = jax.tree.map(lambda x: x[length // 2 :], rollouts[0])
        return (jax.tree.map(lambda *xs: jnp.concatenate(xs), *map_rollout(function, early, late)),)
    most = min(_PIECES, length * count // _CPU_ROWS) if cpu.use_cpu_path() else _PIECES
    pieces = max((n for n in range(1, most + 1) if length % n == 0), default=1)
    function = jax.jit(function)

    def apply(rollout: Any) -> Any:
        batches = jax.tree.map(lambda x: x.reshape(pieces, -1, *x.shape[2:]), rollout)
        results = lax.map(function, batches)
        return jax.tree.map(lambda x: x.reshape(length, count, *x.shape[2:]), results)

    if len(rollouts) == 2:
        return lanes.side_by_side(lambda: apply(rollouts[0]), lambda: apply(rollouts[1]))
    return tuple(map(apply, rollouts))


def next_values(critic: Callable[[Any], Array], next_obs: Any, value: Array, done: Array) -> Array:
    """V(s') [T, N, ...] for a rollout's steps, given V(s) and whether each step ended its episode.

    `critic` takes a batch of `next_obs`. Within an episode, V(s') is the next step's V(s), so a
    CPU calls the critic only where an episode or the rollout ends. An accelerator would have to
    wait for the host to count those steps, so it calls the critic for every step.
    """
    length, count = done.shape[:2]

    def everywhere() -> Array:
        return map_rollout(critic, next_obs)[0]

    def where_unknown() -> Array:
        is_unknown = jnp.reshape(done, (length, count, -1)).any(axis=2)
        steps = jnp.where(is_unknown, jnp.arange(length)[:, None], length - 1)
        upcoming = lax.cummin(steps, reverse=True)  # the first unknown step from each step on
        envs = jnp.arange(count)

        def fill(now: tuple[Array, Array]) -> tuple[Array, Array]:
            """One more value for each environment."""
            start, values = now
            step = upcoming[jnp.minimum(start, length - 1), envs]
            found = critic(jax.tree.map(lambda x: jnp.asarray(x)[step, envs], next_obs))
            return step + 1, values.at[step, envs].set(found)

        first = jnp.zeros(count, steps.dtype), jnp.roll(value, -1, axis=0)
        return lax.while_loop(lambda now: now[0].min() < length, fill, first)[1]

    return with_derivative_of(everywhere, where_unknown) if cpu.use_cpu_path() else everywhere()


def map_ensemble(function: Callable[[Any], Any], stacked: Any) -> Any:
    """What `jax.vmap(function)(stacked)` computes, for the weights of a few networks."""
    if not cpu.use_cpu_path():
        return jax.vmap(function)(stacked)
    leaves, structure = jax.tree.flatten(stacked)  # on a CPU, plain products beat batched ones
    each = [
        function(jax.tree.unflatten(structure, x))
        for x in zip(*map(jnp.unstack, leaves), strict=True)
    ]
    return jax.tree.map(lambda *xs: jnp.stack(xs), *each)


def run_updates(
    update: Callable[[Carry, Any], tuple[Carry, Metrics]],
    state: Carry,
    xs: Any,
    when: Scalar | bool = True,
) -> tuple[Carry, Metrics]:
    """Run `update(state, x)` for each x, and return the `Mean` of each of its statistics.

    Unless `when` holds, as in a warm-up, the state stays as it is and the means have no weight.
    """
    count = len(jax.tree.leaves(xs)[0])
    # A branch would make an accelerator wait for the host, so it does the work and discards it.
    skips = when is not True and cpu.use_cpu_path()
    discards = when is not True and not skips
    # Jitted, so that finding the statistics' names costs no second trace.
    once = jax.jit(partial(_only_when, when, update) if discards else update, inline=INLINE)

    def step(carry: tuple[Carry, Any], x: Any) -> tuple[tuple[Carry, Any], None]:
        state, stats = once(carry[0], x)
        return (state, jax.tree.map(jnp.add, carry[1], stats)), None

    def at(number: Any) -> Any:
        return jax.tree.map(lambda x: jnp.asarray(x)[number], xs)

    def numbered(now: tuple[Any, Any]) -> tuple[Any, Any]:
        number, carry = now
        return number + 1, step(carry, at(number))[0]

    state = strong(state)
    like = once.eval_shape(state, jax.eval_shape(at, 0))[1]
    first = state, jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.result_type(x, float)), like)
    done = jnp.where(when, count, 0)
    if skips:
        _, (state, totals) = while_loop(lambda now: now[0] < done, numbered, (0, first), count)
    else:
        (state, totals), _ = arranged(step, first, xs, scan.COUNTERS)
    totals = jax.tree.map(lambda x: jnp.where(when, x, 0.0), totals)
    return state, {
        k: x if isinstance(x, Mean | Total) else Mean(x, done) for k, x in totals.items()
    }


def _only_when(when: Any, update: Callable[..., Any], state: Any, x: Any) -> tuple[Any, Any]:
    def is_buffer(node: Any) -> bool:
        return isinstance(node, BufferState)

    def hidden(node: Any) -> Any:
        """A buffer that seems empty takes no priorities, so they need not be copied to be kept."""
        return node._replace(size=jnp.where(when, node.size, 0)) if is_buffer(node) else node

    def choose(new: Any, old: Any) -> Any:
        if is_buffer(old):  # one that was added to has new priorities, and is put back whole
            kept = with_sum_tree_of(new, old) if new.head is old.head else old
            return jax.tree.map(choose, new, kept)
        return old if new is old else jnp.where(when, new, old)

    after, stats = update(jax.tree.map(hidden, state, is_leaf=is_buffer), x)
    return jax.tree.map(choose, after, state, is_leaf=is_buffer), stats
