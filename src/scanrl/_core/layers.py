"""flax's Dense and Conv, with the same weights but faster on a CPU, and an encoder of frames."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from scanrl._core.contract import Obs
from scanrl._core.errors import InputError
from scanrl._cpu import layers

LEAST_SIDE = 36  # pixels, from which `NatureCNN`'s three convolutions leave one


def _convolve(x: Array, w: Array, strides: Any, padding: Any, **options: Any) -> Array:
    image, window = x.shape[1:-1], w.shape[:-2]
    if padding == "VALID" and any(n < least for n, least in zip(image, window, strict=True)):
        raise InputError(
            f"a filter of {list(window)} does not fit an image of {list(x.shape[1:])}, read as "
            "[height, width, channels]. If the channels come first, put them last in the "
            "environment; or use policy.model_cfg.encoder=mlp."
        )
    return layers.convolve(x, w, strides, padding, **options)


Dense = partial(nn.Dense, dot_general=layers.dot)
Conv = partial(nn.Conv, conv_general_dilated=_convolve)


def flatten(x: Array) -> Array:
    """One part of an observation [B, ...] as float32 features [B, F]."""
    return layers.as_floats(x.reshape(x.shape[0], -1))


def is_frame(shape: Sequence[int]) -> bool:
    """Whether one part of an observation is large enough for `NatureCNN` to take as an image."""
    return sum(size >= LEAST_SIDE for size in shape) >= 2


def height_axis(shape: Sequence[int]) -> int:
    """A frame's height and width are its only two long axes. The rest are time and colour."""
    long = [axis for axis, size in enumerate(shape) if size >= LEAST_SIDE]
    if long != [long[0], long[0] + 1]:
        raise InputError(
            f"cannot tell which axes of {list(shape)} are height and width. Put those side by "
            f"side, and keep every other axis below {LEAST_SIDE}."
        )
    return long[0]


class NatureCNN(nn.Module):
    """Mnih et al.'s (2015) three convolutions and layer of 512, each with a ReLU.

    It replaces each image in an observation by its features, and leaves the other parts alone.
    uint8 pixels are divided by 255, and others are taken as they are.
    """

    kernel_init: nn.initializers.Initializer = nn.linear.default_kernel_init
    batch_axes: int = 1  # 2 for sequences, [T, N, ...]

    @nn.compact
    def __call__(self, obs: Obs) -> Obs:
        return jax.tree.map(
            lambda x: self._features(x) if is_frame(x.shape[self.batch_axes :]) else x, obs
        )

    @nn.nowrap
    def _features(self, x: Array) -> Array:
        batch, shape = x.shape[: self.batch_axes], x.shape[self.batch_axes :]
        axis = height_axis(shape)
        x = jnp.moveaxis(x.reshape(-1, *shape), (1 + axis, 2 + axis), (1, 2))
        x = x.reshape(*x.shape[:3], -1)  # [B, height, width, channels]
        x = x.astype(jnp.float32) / (255 if x.dtype == jnp.uint8 else 1)
        for filters, size, stride in ((32, 8, 4), (64, 4, 2), (64, 3, 1)):
            layer = Conv(filters, (size, size), stride, "VALID", kernel_init=self.kernel_init)
            x = nn.relu(layer(x))
        x = nn.relu(Dense(512, kernel_init=self.kernel_init)(x.reshape(x.shape[0], -1)))
        return x.reshape(*batch, 512)
