import math

import numpy as np
import pytest
from scipy import stats

from scanrl._tools import statistics


def draw(*sizes, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.gamma(2.0, size=size) + task for task, size in enumerate(sizes)]


def scipy_interval(samples, statistic):
    """scipy draws each sample again on its own, which is stratifying."""
    options = {"method": "percentile", "n_resamples": 5000, "random_state": 1}
    return tuple(stats.bootstrap(samples, statistic, **options).confidence_interval)


def test_five_scores_get_a_t_interval_not_a_normal_one():
    assert statistics.t_interval([1, 2, 3, 4, 5]) == pytest.approx((3, 1.963), abs=1e-3)


def test_one_seed_has_no_interval():
    mean, half = statistics.t_interval([4])
    assert mean == 4 and math.isnan(half)
    assert statistics.stratified_bootstrap(statistics.iqm, [np.array([4.0])]) == (4, None, None)


def test_a_band_uses_the_seeds_present_at_each_point():
    values = np.array([[1, 5, 6, 9], [2, np.nan, 4, np.nan], [np.nan, 3, np.nan, np.nan]])
    mean, half = statistics.t_band(values)
    for point, present in enumerate([[1, 5, 6, 9], [2, 4]]):
        expected = stats.ttest_1samp(present, 0).confidence_interval()
        assert (mean[point] - half[point], mean[point] + half[point]) == pytest.approx(expected)
    assert mean[2] == 3 and np.isnan(half[2])


@pytest.mark.parametrize("sizes", [(1,), (3,), (4,), (7,), (5, 9, 16)])
def test_iqm_is_scipys_trimmed_mean(sizes):
    tasks = draw(*sizes)
    assert statistics.iqm(tasks) == pytest.approx(stats.trim_mean(np.concatenate(tasks), 0.25))


def test_the_stratified_interval_is_scipys():
    def reference(*tasks, axis):
        return stats.trim_mean(np.concatenate(tasks, axis=axis), 0.25, axis=axis)

    tasks = draw(10, 14, 8)
    _, *interval = statistics.stratified_bootstrap(statistics.iqm, tasks)
    assert interval == pytest.approx(scipy_interval(tasks, reference), abs=0.04)


def test_the_gap_between_tasks_is_not_noise_and_tasks_weigh_the_same():
    tasks = [np.zeros(2), np.ones(8)]
    assert statistics.stratified_bootstrap(statistics.mean_over_tasks, tasks) == (0.5, 0.5, 0.5)


def test_probability_of_improvement_is_the_mean_mann_whitney_statistic():
    def reference(x1, x2, y1, y2, axis=-1):
        wins = [
            stats.mannwhitneyu(x, y, axis=axis, method="asymptotic").statistic
            / (x.shape[axis] * y.shape[axis])
            for x, y in [(x1, y1), (x2, y2)]
        ]
        return np.mean(wins, axis=0)

    ours, theirs = [x.round() for x in draw(10, 12)], [y.round() for y in draw(9, 7, seed=1)]
    value, *interval = statistics.probability_of_improvement(ours, theirs)
    assert value == pytest.approx(reference(*ours, *theirs))
    assert interval == pytest.approx(scipy_interval([*ours, *theirs], reference), abs=0.015)
