"""Distributions over actions. A is the number of choices, or of an action's dimensions."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, nn

from scanrl._core.algorithm.contract import Key, Mask

_FLOOR = -1e30


class Categorical(NamedTuple):
    logits: Array  # [..., A]

    @staticmethod
    def masked(logits: Array, mask: Mask, choices: tuple[int, ...] = ()) -> "Categorical":
        """Over the legal actions alone. A finite floor keeps 0 · log 0 from being NaN.

        With `choices`, the last axis holds several independent ones side by side, of those sizes.
        """
        logits = logits if mask is None else jnp.where(mask, logits, _FLOOR)
        return _Several(_in_rows(logits, choices)) if choices else Categorical(logits)

    def mode(self) -> Array:
        return self.logits.argmax(axis=-1)

    def sample(self, key: Key) -> Array:
        return jax.random.categorical(key, self.logits)

    def log_prob(self, action: Array) -> Array:
        return (nn.log_softmax(self.logits) * nn.one_hot(action, self.logits.shape[-1])).sum(-1)

    def entropy(self) -> Array:
        log_probs = nn.log_softmax(self.logits)
        return -(jnp.exp(log_probs) * log_probs).sum(axis=-1)


class _Several(Categorical):
    """K choices at once. Logits are [..., K, the largest's size], and an action is [..., K]."""

    def log_prob(self, action: Array) -> Array:
        return super().log_prob(action).sum(axis=-1)

    def entropy(self) -> Array:
        return super().entropy().sum(axis=-1)


def _in_rows(logits: Array, choices: tuple[int, ...]) -> Array:
    """A row for each choice. Padding lies below the floor, so it loses if nothing is legal."""
    rows, start = [], 0
    for size, run in itertools.groupby(choices):  # a thousand switches are one reshape
        count = len(list(run))
        part = logits[..., start : start + count * size].reshape(*logits.shape[:-1], count, size)
        padding = [(0, 0)] * logits.ndim + [(0, max(choices) - size)]
        rows.append(jnp.pad(part, padding, constant_values=2 * _FLOOR))
        start += count * size
    return jnp.concatenate(rows, axis=-2)


class Gaussian(NamedTuple):
    """Its dimensions are independent."""

    mean: Array  # [..., A]
    log_std: Array  # [..., A]

    @staticmethod
    def masked(mean: Array, log_std: Array, mask: Mask) -> "Gaussian":
        """Over the dimensions where `mask` is true. The others are padding, and always 0."""
        if mask is None:
            return Gaussian(mean, log_std)
        return _Padded(jnp.where(mask, mean, 0.0), jnp.where(mask, log_std, -jnp.inf))

    def mode(self) -> Array:
        return self.mean

    def sample(self, key: Key) -> Array:
        return self.mean + jnp.exp(self.log_std) * jax.random.normal(key, self.mean.shape)

    def log_prob(self, action: Array) -> Array:
        return jax.scipy.stats.norm.logpdf(action, self.mean, jnp.exp(self.log_std)).sum(axis=-1)

    def entropy(self) -> Array:
        return (self.log_std + 0.5 * jnp.log(2 * jnp.pi * jnp.e)).sum(axis=-1)


class _Padded(Gaussian):
    """A dimension whose deviation is 0 takes no part in log-probabilities or entropy."""

    def log_prob(self, action: Array) -> Array:
        return self._summed(lambda each: each.log_prob(action[..., None]))

    def entropy(self) -> Array:
        return self._summed(Gaussian.entropy)

    def _summed(self, function: Callable[[Gaussian], Array]) -> Array:
        is_real = ~jnp.isneginf(self.log_std)
        each = Gaussian(self.mean[..., None], jnp.where(is_real, self.log_std, 0.0)[..., None])
        return function(each).sum(axis=-1, where=is_real)
