"""Distributions over actions. A is the number of choices, or of an action's dimensions."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, nn

from scanrl._core.contract import Key, Mask


class Categorical(NamedTuple):
    logits: Array  # [..., A]

    @staticmethod
    def masked(logits: Array, mask: Mask) -> "Categorical":
        """Over the legal actions alone. A finite floor keeps 0 · log 0 from being NaN."""
        return Categorical(logits if mask is None else jnp.where(mask, logits, -1e30))

    def mode(self) -> Array:
        return self.logits.argmax(axis=-1)

    def sample(self, key: Key) -> Array:
        return jax.random.categorical(key, self.logits)

    def log_prob(self, action: Array) -> Array:
        return (nn.log_softmax(self.logits) * nn.one_hot(action, self.logits.shape[-1])).sum(-1)

    def entropy(self) -> Array:
        log_probs = nn.log_softmax(self.logits)
        return -(jnp.exp(log_probs) * log_probs).sum(axis=-1)


class Gaussian(NamedTuple):
    """Its dimensions are independent."""

    mean: Array  # [..., A]
    log_std: Array  # [..., A]

    def mode(self) -> Array:
        return self.mean

    def sample(self, key: Key) -> Array:
        return self.mean + jnp.exp(self.log_std) * jax.random.normal(key, self.mean.shape)

    def log_prob(self, action: Array) -> Array:
        return jax.scipy.stats.norm.logpdf(action, self.mean, jnp.exp(self.log_std)).sum(axis=-1)

    def entropy(self) -> Array:
        return (self.log_std + 0.5 * jnp.log(2 * jnp.pi * jnp.e)).sum(axis=-1)
