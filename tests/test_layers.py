"""`scanrl.Dense` and `scanrl.Conv` are flax's own, however their products are arranged."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import scanrl

pytestmark = pytest.mark.any_device
KEY = jax.random.key(0)


def assert_same_layer(ours, theirs, shape):
    x = jax.random.normal(KEY, shape)

    def everything(layer):
        params = layer.init(KEY, x)
        loss = lambda params, x: jnp.sin(layer.apply(params, x)).sum()  # noqa: E731
        grad = jax.grad(loss, (0, 1))
        mapped = jax.vmap(grad, (None, 0))(params, jnp.stack([x, -x]))
        return params, layer.apply(params, x), mapped, jax.jvp(grad, (params, x), (params, x))

    found = [jax.jit(partial(everything, layer))() for layer in (ours, theirs)]
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-3), *found)


@pytest.mark.parametrize(
    ("shape", "width"),
    [
        ((4, 3), 20),
        ((40, 20), 2),
        ((40, 20), 20),
        ((40, 70), 20),
        ((40, 70), 80),
        ((2, 3, 4), 5),
        ((3,), 2),
    ],
)
def test_dense(shape, width):
    assert_same_layer(scanrl.Dense(width), nn.Dense(width), shape)


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("dtype", [bool, np.uint8, np.float32])
def test_flatten(dtype):
    x = np.random.default_rng(0).integers(3, size=(2, 3, 4)).astype(dtype)
    np.testing.assert_array_equal(scanrl.flatten(x), np.float32(x).reshape(2, 12), strict=True)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 5, 6, 3), {"kernel_size": (3, 2), "padding": "VALID"}),
        ((2, 5, 6, 3), {"kernel_size": (3, 3), "padding": "VALID", "strides": 2}),
        ((2, 9, 14, 3), {"kernel_size": (4, 3), "padding": "VALID", "strides": (2, 3)}),
        ((2, 5, 6, 3), {"kernel_size": (3, 3)}),
        ((2, 7, 7, 3), {"kernel_size": (2, 1), "padding": "VALID", "strides": 3}),
        ((3, 16, 16, 32), {"kernel_size": (14, 14), "padding": "VALID", "strides": 2}),  # in pieces
        ((2, 5, 3), {"kernel_size": (3,), "padding": "VALID"}),
    ],
)
def test_conv(shape, options):
    assert_same_layer(scanrl.Conv(4, **options), nn.Conv(4, **options), shape)
