"""The figure of performance profiles."""

from typing import TYPE_CHECKING

import numpy as np

from scanrl._tools import figures, statistics
from scanrl._tools.comparison import Comparison
from scanrl._tools.plot import pens_for

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def draw_profiles(comparison: Comparison) -> "Figure":
    """Each method has the colour that it has in the curves of the same runs."""
    pens = {m: pen for m, pen in pens_for(comparison.chosen).items() if m in comparison.complete}
    lost = {result.entry.method: 0 for result in comparison.results}
    for result in comparison.results:
        lost[result.entry.method] += result.diverged
    legend = [(m + f" ({lost[m]} diverged)" * bool(lost[m]), pen) for m, pen in pens.items()]
    if others := len(comparison.complete) - len(pens):
        legend.append((f"{others} more", {"color": figures.GREY}))
    figure, (ax,) = figures.grid([(0, 0)], legend)
    for method in comparison.complete:
        tasks = comparison.of(method)
        steps = np.unique(np.concatenate([comparison.span, *tasks]))  # the profile falls at each
        value, low, high = np.array(statistics.performance_profile(tasks, steps), float).T
        if method in pens:
            ax.step(steps, value, where="post", lw=1.3, **pens[method])
            colour = pens[method]["color"]
            ax.fill_between(steps, low, high, step="post", color=colour, alpha=0.18, lw=0)
        else:
            ax.step(steps, value, where="post", lw=0.5, color=figures.GREY, zorder=0.9)
    ax.set(xlabel="Normalised score τ", ylabel="Fraction of runs above τ", ylim=(-0.03, 1.03))
    return figure
