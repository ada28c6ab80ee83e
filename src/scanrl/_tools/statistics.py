"""Means, IQM and probability of improvement, with 95% intervals over seeds.

The bootstrap statistics follow Agarwal et al. (2021), "Deep Reinforcement Learning at the Edge
of the Statistical Precipice". `tasks` is always one array of seeds' scores per task.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

RESAMPLES = 5000

Statistic = Callable[[Sequence[np.ndarray]], np.ndarray]  # per task (..., seeds) -> (...)


class Estimate(NamedTuple):
    value: float
    low: float | None = None  # None: one seed says nothing about the spread
    high: float | None = None


def t_band(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Mean and half-width of Student's interval along the last axis. NaN marks a missing value."""
    count = np.sum(~np.isnan(values), axis=-1)
    with np.errstate(invalid="ignore", divide="ignore"):
        mean = np.nansum(values, axis=-1) / count
        if values.shape[-1] < 2:
            return mean, np.full_like(mean, np.nan)
        from scipy.special import stdtrit  # scipy.stats is slow to import

        variance = np.nansum((values - mean[..., None]) ** 2, axis=-1) / (count - 1)
        return mean, stdtrit(count - 1, 0.975) * np.sqrt(variance / count)


def t_interval(values: ArrayLike) -> tuple[float, float]:
    """Mean and half-width of Student's interval. The half-width of one value is NaN."""
    mean, half_width = t_band(np.asarray(values, float).ravel())
    return float(mean), float(half_width)


def t_estimate(values: ArrayLike) -> Estimate:
    mean, half = t_interval(values)
    return Estimate(mean) if math.isnan(half) else Estimate(mean, mean - half, mean + half)


def mean_over_tasks(tasks: Sequence[np.ndarray]) -> np.ndarray:
    """Each task weighs the same, however many seeds it has."""
    return np.mean([scores.mean(axis=-1) for scores in tasks], axis=0)


def iqm(tasks: Sequence[np.ndarray]) -> np.ndarray:
    """The mean of all scores, less the lowest and the highest quarter (rounded down)."""
    ordered = np.sort(np.concatenate(tasks, axis=-1), axis=-1)
    cut = ordered.shape[-1] // 4
    return ordered[..., cut : ordered.shape[-1] - cut].mean(axis=-1)


def stratified_bootstrap(statistic: Statistic, tasks: Sequence[np.ndarray]) -> Estimate:
    """A percentile interval, from drawing seeds again within each task."""
    rng = np.random.default_rng(0)
    draws = statistic([rng.choice(scores, (RESAMPLES, len(scores))) for scores in tasks])
    return _estimate(float(statistic(tasks)), draws, tasks)


def probability_of_improvement(
    ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]
) -> Estimate:
    """The chance that a seed of ours beats one of theirs on a random task. A tie counts half."""
    rng = np.random.default_rng(0)

    def shares(seeds: int) -> np.ndarray:  # (RESAMPLES, seeds): how much of a draw each seed is
        return rng.multinomial(seeds, np.full(seeds, 1 / seeds), RESAMPLES) / seeds

    wins = [(np.sign(x[:, None] - y) + 1) / 2 for x, y in zip(ours, theirs, strict=True)]
    draws = [np.sum(shares(w.shape[0]) @ w * shares(w.shape[1]), axis=1) for w in wins]
    value = float(np.mean([w.mean() for w in wins]))
    return _estimate(value, np.mean(draws, axis=0).clip(0, 1), [*ours, *theirs])


def _estimate(value: float, draws: np.ndarray, tasks: Sequence[np.ndarray]) -> Estimate:
    if min(map(len, tasks)) < 2:
        return Estimate(value)
    low, high = np.percentile(draws, [2.5, 97.5])
    return Estimate(value, float(low), float(high))
