"""For `scanrl match --history`: a run's kept agents as players, and their ratings against steps."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from scanrl._core.errors import InputError
from scanrl._core.options.settings import RunPlayer
from scanrl._runner.store.directory import StoredAgents, own_checkpoints, own_kept
from scanrl._tools.analysis import figures

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PANEL = 16  # agents of a history that every player meets, which keeps the work linear


class Entrant(NamedTuple):
    name: str
    player: str | RunPlayer
    curve: str | None = None  # for an agent of a history: the name of the player as it was given
    epoch: int | None = None
    step: int | None = None


def with_histories(entrants: Sequence[Entrant]) -> list[Entrant]:
    """Each run that has kept agents stands for them all, unless its checkpoint was chosen."""
    found = [agent for entrant in entrants for agent in _history(entrant) or [entrant]]
    if not any(entrant.curve for entrant in found):
        raise InputError(
            "--history needs a run that has kept agents, given with no checkpoint. Train one with "
            "train.keep_interval=N, which keeps them every N epochs."
        )
    return found


def _history(entrant: Entrant) -> list[Entrant]:
    name, player = entrant.name, entrant.player
    if not isinstance(player, RunPlayer) or player.checkpoint != "last":
        return []
    run = StoredAgents(player.run)
    if not (epochs := list(own_kept(run.path, run.summary))):
        return []
    _, notes = next(own_checkpoints(run.path, run.summary), (None, None))
    if notes and notes["summary"]["epoch"] > epochs[-1]:
        epochs.append(notes["summary"]["epoch"])
    steps_per_epoch = run.holder_of(epochs[0])[1]["summary"]["steps"] // epochs[0]
    return [
        Entrant(f"{name} @{x}", player.replace(checkpoint=x), name, x, x * steps_per_epoch)
        for x in epochs
    ]


def pairings(entrants: Sequence[Entrant]) -> list[tuple[str, str]]:
    """Every pair; but the agents of a long history meet only an evenly spaced few of theirs."""
    panel: set[str] = set()
    for curve, group in itertools.groupby(entrants, lambda entrant: entrant.curve):
        names = [entrant.name for entrant in group]
        places = np.linspace(0, len(names) - 1, _PANEL).round().astype(int)
        panel.update([names[i] for i in places] if curve else names)
    pairs = itertools.combinations((entrant.name for entrant in entrants), 2)
    return [pair for pair in pairs if not panel.isdisjoint(pair)]


def draw(game: str, entrants: Sequence[Entrant], ranking: list[dict[str, Any]], out: Path) -> None:
    """A curve for each history, and a level line for each other player, with 95% intervals."""
    measure = "elo" if "elo" in ranking[0] else "mean_reward"
    ratings = {row["player"]: row[measure] for row in ranking}
    names = dict.fromkeys(entrant.curve or entrant.name for entrant in entrants)
    styles = list(zip(names, itertools.cycle(figures.LINE_STYLES)))

    def figure() -> "Figure":
        from matplotlib.ticker import EngFormatter

        whole, (ax,) = figures.grid([(0, 0)], styles)
        for name, style in styles:
            band = {"color": style["color"], "alpha": 0.15, "lw": 0}
            if agents := [entrant for entrant in entrants if entrant.curve == name]:
                steps = np.array([agent.step for agent in agents])
                value, low, high = np.array([ratings[agent.name] for agent in agents]).T
                ax.plot(steps, value, marker="o", markersize=2.5, **style)
                ax.fill_between(steps, low, high, **band)
            else:
                ax.axhline(ratings[name].value, **style)
                ax.axhspan(ratings[name].low, ratings[name].high, **band)
        ax.set_title(figures.fitted(game, figures.COLUMN))
        ax.set(xlabel="Environment steps", ylabel="Elo" if measure == "elo" else "Mean reward")
        ax.xaxis.set_major_formatter(EngFormatter(sep=""))
        return whole

    figures.save(figure, [out])
