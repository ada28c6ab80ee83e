"""Recurrences over time, in sequences in which episodes end.

`unroll` has one matrix product in each step of either direction. JAX's own gradient of such a loop
keeps every gate, and adds to each kernel's gradient at every step. Here both are computed outside
the loop, for all steps at once. `linear` has no product, and on an accelerator no loop.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from scanrl._speed import cpu, cpu_layers

Cell = Callable[[Array, Sequence[Array], Any, Any], Array]


def products_with(x: Array, kernels: Sequence[Array]) -> list[Array]:
    """`[x @ kernel for kernel in kernels]`, for x [T, N, F] and kernels of one shape."""

    def product(kernel: Array) -> Array:
        rows = cpu_layers.dot(x.reshape(-1, x.shape[2]), kernel, (((1,), (0,)), ((), ())))
        return rows.reshape(*x.shape[:2], kernel.shape[1])

    if 1 in (x.shape[0], len(kernels)):  # a rollout would join the kernels again at every step
        return [product(kernel) for kernel in kernels]
    return jnp.split(product(jnp.concatenate(kernels, axis=1)), len(kernels), axis=2)


def unroll(
    cell: Cell, kernels: Sequence[Array], biases: Any, memory: Array, inputs: Any, done: Array
) -> Array:
    """The memory [T, N, H] after each step. One that is `done` [T, N] leaves zeros to the next.

    A step is `cell(memory, [memory @ kernel for kernel in kernels], biases, step's inputs)`.
    The kernels are [H, H], and `cell` must be elementwise.
    """
    if len(done) == 1:
        return cell(memory[None], products_with(memory[None], kernels), biases, inputs)
    return _loop(cell, kernels, biases, memory, inputs, _later(done[..., None], 1))


def _later(x: Array, steps: int) -> Array:
    """x[t - steps], or zero where there is none."""
    return lax.pad(x, jnp.zeros((), x.dtype), [(steps, -steps, 0), (0, 0, 0), (0, 0, 0)])


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _loop(
    cell: Cell, kernels: Sequence[Array], biases: Any, memory: Array, inputs: Any, is_first: Array
) -> Array:
    joined = jnp.concatenate(kernels, axis=1)

    def step(memory: Array, now: tuple[Any, Array]) -> tuple[Array, Array]:
        inputs, is_first = now
        before = jnp.where(is_first, 0.0, memory)
        products = jnp.split(before @ joined, len(kernels), axis=1)
        # To put out the new memory, XLA would compute the cell again, an element at a time.
        return cell(before, products, biases, inputs), memory

    last, earlier = lax.scan(step, memory, (inputs, is_first))
    return jnp.concatenate([earlier[1:], last[None]])


@_loop.defjvp
def _loop_jvp(cell: Cell, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """A memory changes directly, by its step's weights and inputs, and through the last memory."""
    kernels, biases, memory, inputs, is_first = primals
    d_kernels, d_biases, d_memory, d_inputs, _ = tangents
    memories = _loop(cell, *primals)
    before = jnp.where(is_first, 0.0, jnp.concatenate([memory[None], memories[:-1]]))

    products, d_products = jax.jvp(partial(products_with, before), (kernels,), (d_kernels,))
    _, direct = jax.jvp(
        partial(cell, before), (products, biases, inputs), (d_products, d_biases, d_inputs)
    )
    slopes = jax.grad(lambda x, y: cell(x, y, biases, inputs).sum(), (0, 1))(before, products)
    by_memory, by_products = jax.tree.map(lambda x: jnp.where(is_first, 0.0, x), slopes)
    # Reverse mode, which is the one that trains, is then left with a plain product.
    transposed = jnp.concatenate([kernel.T for kernel in kernels])

    def step(change: Array, now: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        direct, by_memory, by_products = now
        through = by_products * jnp.inner(change, transposed).reshape(by_products.shape)
        change = direct + by_memory * change + through.sum(axis=1)
        return change, change

    _, d_memories = lax.scan(step, d_memory, (direct, by_memory, jnp.stack(by_products, axis=2)))
    return memories, d_memories


def linear(kept: Array, added: Array, memory: Array, done: Array) -> Array:
    """h[t] = kept[t] · h[t - 1] + added[t], for all of [T, N, H], from `memory` [N, H].

    A step that is `done` [T, N] leaves zeros to the next. They are chosen, as a product with 0
    would pass a NaN on.
    """
    if len(done) == 1:
        return kept * memory + added
    is_first = _later(done[..., None], 1)

    def step(memory: Array, now: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        kept, added, is_first = now
        memory = kept * jnp.where(is_first, 0.0, memory) + added
        return memory, memory

    if cpu.use_cpu_path():  # where this loop is a single kernel
        return lax.scan(step, memory, (kept, added, is_first))[1]
    for power in range((len(done) - 1).bit_length()):  # each pass doubles the span that is summed
        span = 1 << power
        is_whole = is_first | (jnp.arange(len(done)) < span)[:, None, None]
        added = jnp.where(is_whole, added, added + kept * _later(added, span))
        kept = jnp.where(is_whole, kept, kept * _later(kept, span))
        is_first |= _later(is_first, span)
    return added + kept * jnp.where(is_first, 0.0, memory)
