"""flax's Dense and Conv, with the same weights, but faster on a CPU."""

from functools import partial
from typing import Any

import flax.linen as nn
from jax import Array

from scanrl._core.errors import InputError
from scanrl._cpu import layers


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
