"""Layers that remember. Each maps a first memory and whole sequences to the memory at each step."""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from scanrl._speed import recurrence


class GRU(nn.Module):
    """flax's `GRUCell`, with the same parameters, over sequences in which episodes end.

    It computes in float32, whatever `train.precision` is.
    """

    features: int

    @nn.compact
    def __call__(self, memory: Array, x: Array, done: Array) -> Array:
        """From memory [N, H], x [T, N, F] and whether each step ended its episode [T, N].

        Returns the memory after each step [T, N, H]. A step that follows an end begins with zeros.
        """
        layers = [_Weights(self.features, name=name)(x) for name in ("ir", "iz", "in")]
        kernels, biases = zip(*layers, strict=True)
        products = recurrence.products_with(x.astype(jnp.float32), kernels)
        inputs = [product + bias for product, bias in zip(products, biases, strict=True)]

        orthogonal = nn.initializers.orthogonal()
        reset, _ = _Weights(self.features, orthogonal, use_bias=False, name="hr")(memory)
        update, _ = _Weights(self.features, orthogonal, use_bias=False, name="hz")(memory)
        new, bias = _Weights(self.features, orthogonal, name="hn")(memory)
        return recurrence.unroll(_gru_cell, [reset, update, new], bias, memory, inputs, done)


def _gru_cell(memory: Array, products: Sequence[Array], bias: Array, x: Sequence[Array]) -> Array:
    """Cho et al. (2014, arXiv:1406.1078), with the reset gate after the product, as in flax."""
    reset = nn.sigmoid(x[0] + products[0])
    update = nn.sigmoid(x[1] + products[1])
    new = jnp.tanh(x[2] + reset * (products[2] + bias))
    return (1 - update) * new + update * memory


class _Weights(nn.Module):
    """The kernel and bias that `nn.Dense` would apply to `x`."""

    features: int
    kernel_init: nn.initializers.Initializer = nn.linear.default_kernel_init
    use_bias: bool = True

    @nn.compact
    def __call__(self, x: Array) -> tuple[Array, Any]:
        kernel = self.param("kernel", self.kernel_init, (x.shape[-1], self.features), jnp.float32)
        if not self.use_bias:
            return kernel, None
        return kernel, self.param("bias", nn.initializers.zeros, (self.features,), jnp.float32)
