"""The layers that remember, judged by flax's layers, the papers' equations and each other."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import scanrl

KEY = jax.random.key(0)


class LSTM(scanrl.Memory):
    """A fourth memory, as a user would add one."""

    @property
    def layer_size(self):
        return 2 * self.features

    def cell(self, memory, x):
        carry, out = nn.LSTMCell(self.features)(tuple(jnp.split(memory, 2, axis=1)), x)
        return jnp.concatenate(carry, axis=1), out


LAYERS = {
    "gru": scanrl.GRU(4, 2),
    "mingru": scanrl.MinGRU(4, 2),
    "short window": scanrl.Transformer(6, 2, window=4),
    "long window": scanrl.Transformer(8, 2, window=12),
    "least window": scanrl.Transformer(3, 1, window=2),
    "lstm": LSTM(4, 2),
}


def case(layer, length, lead=(4,), seed=0):
    """Random weights, and a sequence. The first episode in it never ends."""
    rng = np.random.default_rng(seed)
    x, next_x = rng.normal(size=(2, length, *lead, 3)).astype("f")
    done = rng.random((length, lead[0])) < np.linspace(0, 0.5, lead[0])
    memory = np.zeros((*lead, layer.size), "f")
    shapes = jax.eval_shape(layer.init, KEY, memory, x, done)
    params = jax.tree.map(lambda w: 0.4 * rng.normal(size=w.shape).astype("f"), shapes)
    return params, memory, x, done, next_x


def unrolling(layer):
    return jax.jit(lambda params, *given: layer.apply(params, *given, method="unroll"))


def assert_close(ours, theirs):
    for got, wanted in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=2e-4, atol=2e-4)


@pytest.mark.parametrize("name", LAYERS)
def test_whole_rollouts_equal_acting_step_by_step(name):
    layer, length = LAYERS[name], 7
    params, memory, x, done, next_x = case(layer, 3 * length)
    unroll, going = unrolling(layer), np.zeros_like(done[:1])
    carried = memory
    for start in range(0, len(x), length):
        steps = slice(start, start + length)
        outs, carried, next_outs = unroll(params, carried, x[steps], done[steps], next_x[steps])
        for t in range(start, start + length):
            out, memory, _ = unroll(params, memory, x[t][None], going)
            next_out = unroll(params, memory, next_x[t][None], going)[0]
            assert_close((outs[t - start], next_outs[t - start]), (out[0], next_out[0]))
            memory = np.where(done[t][:, None], 0, memory)
        assert_close(carried, memory)
