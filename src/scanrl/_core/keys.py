"""Every random key of a run, derived from a member's seed."""

from enum import IntEnum
from typing import Any

import jax
import jax.numpy as jnp


class Stream(IntEnum):
    """What a key derived from a member's seed is for."""

    AGENT = 0
    WORKER = 1
    TRAIN = 2
    EVALUATE = 3
    RESCORE = 4
    FIRST_OPTIONS = 5
    ROUND = 6


def key_for(seed: Any, stream: Any, number: Any = 0) -> jax.Array:
    key = jax.random.key(jnp.asarray(seed, jnp.uint32))
    return jax.random.fold_in(jax.random.fold_in(key, stream), number)
