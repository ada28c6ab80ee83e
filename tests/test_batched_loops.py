"""`scanrl.fori_loop` gives what JAX's gives, whatever its body's mapped loops write."""

import jax
import jax.numpy as jnp
import pytest
from runs import same

import scanrl

TRIPS = jnp.array([0, 3, 1, 7])  # the last row also writes out of bounds
WRITES = {
    "a cell": lambda x, i: x.at[i, 1].set(x[i - 1, 1] + 1),
    "a sum": lambda x, i: x.at[i].add(2.0),
    "two in turn": lambda x, i: x.at[i].set(5.0).at[i - 1, 0].add(1.0),
    "a clipped index": lambda x, i: x.at[i].add(1.0, mode="clip"),
    "a fixed index": lambda x, i: x.at[2].add(i.astype(float)),
    "several cells": lambda x, i: x.at[jnp.stack([i, 0]), 0].add(1.0),
}


@pytest.mark.parametrize("name", WRITES)
def test_rows_that_are_done_stand_still(name, either_path):
    @jax.vmap
    def walk(trips, x, total):
        def trip(now):
            i, x, total = now
            x = WRITES[name](x, i)
            return i + 1, x, total + x.sum()

        return jax.lax.while_loop(lambda now: now[0] < trips, trip, (0, x, total))[1:]

    def run(loop, scale):
        first = scale * jnp.arange(40.0).reshape(4, 5, 2), jnp.zeros(4)
        return loop(0, 2, lambda i, now: walk(TRIPS + i, *now), first)

    def everything(loop):
        mapped = jax.vmap(lambda scale: run(loop, scale))(jnp.arange(2.0))
        return mapped, jax.jvp(lambda scale: run(loop, scale), (1.0,), (1.0,))

    found = jax.jit(lambda: (everything(scanrl.fori_loop), everything(jax.lax.fori_loop)))()
    assert same(*found)
