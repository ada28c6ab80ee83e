"""The tables and the plot of `benchmarks.speed`."""

from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

from matplotlib.figure import Figure

from benchmarks import timing
from benchmarks.measure import Result
from benchmarks.sides import OURS
from benchmarks.tables import show

_LIBRARIES = {"rejax": "Rejax", "ajax": "Ajax", "brax": "Brax", "evorl": "EvoRL"}
_LIBRARIES |= {"sbx": "SBX", "sb3": "SB3", "sb3-contrib": "sb3-contrib", "jaxmarl": "JaxMARL"}
_HEADLINES = ("ppo-1", "ppo-rnn", "ppo-brax", "ppo-pong")  # in the README, beside the worst


class Standing(NamedTuple):
    """One of scanrl's sides, beside the fastest peer if there is one."""

    name: str
    entry: Result
    side: str
    peer: str | None

    @property
    def lead(self) -> float:
        assert self.peer
        return _rate(self.entry, self.side) / _rate(self.entry, self.peer)


def library(side: str) -> str | None:
    """None for one of scanrl's sides."""
    return _LIBRARIES.get(side.partition(",")[0])


def _rate(entry: Result, side: str) -> float:
    return median(timing.rate(run["parts"]) for run in entry["runs"][side])


def _extremes(entry: Result, side: str) -> tuple[float, float]:
    rates = [steps / seconds for run in entry["runs"][side] for steps, seconds in run["parts"]]
    return min(rates), max(rates)


def _share(entry: Result, side: str) -> str:
    gflops = _rate(entry, side) * entry["runs"][OURS][0]["mflop_per_step"] / 1e3
    return f"{gflops / median(entry['limit_gflops']):.0%}"


def _mean(runs: list[Result], key: str) -> str:
    known = [run[key] for run in runs if run.get(key) is not None]
    return f"{fmean(known):.4g}" if known else ""


def _row(name: str, entry: Result, side: str) -> list[str]:
    runs, (low, high) = entry["runs"][side], _extremes(entry, side)
    return [
        name,
        side,
        f"{_rate(entry, side):,.0f}" + f" ({low:,.0f}–{high:,.0f})" * (low < high),
        f"{_rate(entry, OURS) / _rate(entry, side):.2f}×" if library(side) else "",
        _share(entry, side),
        f"{runs[0]['compile_s']:.1f}" + ", cached" * runs[0]["cached"],
        f"{runs[0]['peak_mib']:.0f}",
        *(_mean(runs, key) for key in ("return", "training_return")),
    ]


def _standings(name: str, entry: Result) -> list[Standing]:
    peer = max(filter(library, entry["runs"]), key=lambda side: _rate(entry, side), default=None)
    return [
        Standing(name if side == OURS else f"{name}, {side}", entry, side, peer)
        for side in entry["runs"]
        if not library(side)
    ]


def _summary(standing: Standing) -> list[str]:
    name, entry, side, peer = standing
    return [
        f"`{name.partition(',')[0]}`",
        entry["title"] + f", through `{side}`" * (side != OURS),
        *((library(peer) or peer, f"{standing.lead:.2f}×") if peer else ("None", "")),
        _share(entry, side),
    ]


def write(entries: dict[str, Result], results: Path) -> None:
    header = ["Workload", "Kit", "Steps/s", "scanrl's lead", "Share of peak FLOP/s", "Compile s"]
    rows = [_row(name, entry, side) for name, entry in entries.items() for side in entry["runs"]]
    show(results.stem, results, [*header, "Peak MiB", "Evaluation", "Training"], rows)
    standings = [x for name, entry in entries.items() for x in _standings(name, entry)]
    if not (compared := [x for x in standings if x.peer]):
        return
    header = ["Workload", "Work", "Fastest other library", "Lead", "Share of peak FLOP/s"]
    show(f"{results.stem} leads", results, header, list(map(_summary, standings)))
    worst = min(compared, key=lambda x: x.lead)
    shown = [x for x in compared if x.name in _HEADLINES or x is worst]
    show(f"{results.stem} headlines", results, header, list(map(_summary, shown)))
    _plot(compared).savefig(results.with_suffix(".png"), dpi=110)


def _plot(standings: list[Standing]) -> Figure:
    figure = Figure((8, 0.9 + 0.27 * len(standings)), layout="constrained")
    axes = figure.subplots()
    for place, standing in enumerate(standings):
        _, entry, side, peer = standing
        low, high = (standing.lead * x / _rate(entry, side) for x in _extremes(entry, side))
        axes.barh(place, standing.lead, 0.6, color="#3b78b5")
        axes.hlines(place, low, high, color="black")
        axes.annotate(f"  {standing.lead:.1f}× {peer}", (high, place), va="center", size=9)
    axes.axvline(1, color="grey", linestyle="--")
    axes.set_yticks(range(len(standings)), [x.name for x in standings])
    axes.set_xlim(0, 1.55 * axes.get_xlim()[1])
    axes.set_xlabel("scanrl's steps per second over the fastest peer's, with scanrl's range")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    return figure
