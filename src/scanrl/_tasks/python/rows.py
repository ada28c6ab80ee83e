"""A step's request and its reply: for each environment, one row of 32-bit words.

Each array that crosses to the host costs more than a cheap environment's step, so only one does.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from scanrl._core.env.info import STEPS
from scanrl._core.env.spaces import Spaces
from scanrl._core.options.settings import EnvConfig

# A request's words. Its action, as `Spaces.scale_flat` gives it, comes after them.
# DIGEST is a checksum of the episode so far, and HISTORY one of every request before this one.
DIGEST, HISTORY, SEED, SKIP, ACTION = range(5)
# A reply's words, after those two. Then come the observation and mask, a new start's, and the info.
FLAGS, REWARD, SEEN = range(2, 5)
TERMINATED, TRUNCATED, BROKEN, LOST, MISSED = (1 << bit for bit in range(5))
FIRST, LAST = 1 << 5, 1 << 6  # in SKIP, of consecutive episodes: build the instance; do not restart
DONE = TERMINATED | TRUNCATED


class Rows:
    """Where a reply holds each array."""

    def __init__(self, spaces: Spaces, config: EnvConfig) -> None:
        leaves, self._structure = jax.tree.flatten(spaces.observation)
        self._masked = spaces.masked
        self.info: dict[str, str] = dict(config.info)  # each name's rule
        if config.info and config.action_repeat > 1:
            self.info[STEPS] = "sum"
        self.parts = [(leaf.shape, np.dtype(leaf.dtype)) for leaf in leaves]
        self.parts += [((spaces.num_actions,), np.dtype(bool))] * spaces.masked
        sizes = [-(-math.prod(shape) * dtype.itemsize // 4) for shape, dtype in self.parts]
        self._ends = np.cumsum([0, *sizes]).tolist()
        self.start = SEEN + self._ends[-1]
        self.first_info = self.start + self._ends[-1]
        self.width = self.first_info + len(self.info)
        self.action_shape = (len(spaces.choices),) if spaces.choices else spaces.action_shape
        self.action_dtype = np.dtype("int32" if spaces.discrete else spaces.action_dtype)

    def views(self, row: np.ndarray, first: int) -> list[np.ndarray]:
        """The observation's arrays and the mask in one row, to be written in place."""
        return [
            row[first + begin :].view(np.uint8)[: math.prod(shape) * dtype.itemsize]
            .view(dtype)
            .reshape(shape)
            for begin, (shape, dtype) in zip(self._ends, self.parts, strict=False)
        ]  # fmt: skip

    def seen(self, reply: jax.Array, first: int) -> tuple[Any, jax.Array | None]:
        """The observations and masks in a reply [N, width]."""
        spans = zip(self._ends, self._ends[1:], self.parts, strict=False)
        arrays = [from_words(reply[:, first + a : first + b], *part) for a, b, part in spans]
        mask = arrays.pop() if self._masked else None
        return jax.tree.unflatten(self._structure, arrays), mask


def to_words(action: jax.Array) -> jax.Array:
    """[N, ...] as [N, words]."""
    dtype = jnp.float32 if jnp.issubdtype(action.dtype, jnp.floating) else jnp.int32
    return action.astype(dtype).reshape(len(action), -1).view(jnp.uint32)


def from_words(words: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    flat = words.view(jnp.uint8) != 0 if dtype == np.bool_ else words.view(dtype)
    return flat[:, : math.prod(shape)].reshape(len(words), *shape)
