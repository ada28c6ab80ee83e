"""`scanrl plot`, and the curves that every run ends with."""

import argparse
import io
import math
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from scanrl._core.errors import InputError, suggest
from scanrl._store import records
from scanrl._tools.curves import Curve, read_curves
from scanrl._tools.formats import as_csv, emit, printable, write_file
from scanrl._tools.methods import Entry, read_entries
from scanrl._tools.statistics import t_band

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

RETURNS = {"episode_return": "Training return", "eval_return": "Evaluation return"}
X_LABELS = {"step": "Environment steps", "time": "Training time (s)"}
SUFFIXES = (".png", ".svg", ".pdf")
# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
GREY = "#B0B0B0"
STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.use_mathtext": False,
    "axes.formatter.useoffset": False,
    "grid.color": "#EBEBEB",
    "legend.frameon": False,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "text.parse_math": False,  # a name with $ in it is still a name
    "text.usetex": False,
}


class Line(NamedTuple):
    method: str
    x: np.ndarray  # (points,)
    values: np.ndarray  # (points, seeds)


Panels = dict[tuple[str, str], list[Line]]  # by title and metric


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="run directories")
    parser.add_argument(
        "--out", type=Path, default=Path("plot.png"), metavar="FILE",
        help="a .png, .svg or .pdf file (default: plot.png)",
    )  # fmt: skip
    parser.add_argument(
        "--metric", action="append", metavar="M",
        help="a name in metrics.jsonl; repeat for more (default: training and evaluation return)",
    )  # fmt: skip
    parser.add_argument("--x", choices=X_LABELS, default="step", help="the x axis (default: step)")


def run(args: argparse.Namespace) -> int:
    out = args.out.expanduser()
    if out.suffix.lower() not in SUFFIXES:
        raise InputError(f"--out {out}: the name must end in one of {', '.join(SUFFIXES)}.")
    entries = read_entries(path.expanduser() for path in args.runs)
    if not any(next(records.iter_rows(entry.run / "metrics.jsonl"), None) for entry in entries):
        raise InputError(f"{entries[0].run} has no metrics yet. Try again once it has logged some.")
    _save(entries, args.metric or [], args.x, out, dpi=300)
    emit(printable(str(out)))
    return 0


def write_curves(run: Path) -> None:
    """Write `curves.png`, and for a PBT run `schedule.csv`."""
    entries = read_entries([run])
    _save(entries, [], "step", run / "curves.png", dpi=130)
    summary = entries[0].summary
    if summary.get("pbt"):
        head = ["round", "step", "member", "eval_return"]
        schedule = records.schedule_of(run, summary)
        rows = ([*(row[key] for key in head), *row["hyper"].values()] for row in schedule)
        text = as_csv([[*head, *summary["varied"]], *rows])
        write_file(run / "schedule.csv", f"{text}\n".encode())


def _save(entries: list[Entry], metrics: list[str], x: str, out: Path, dpi: int) -> None:
    import matplotlib

    picture = io.BytesIO()
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = draw(entries, metrics, x)
        figure.savefig(picture, format=out.suffix[1:].lower(), dpi=dpi)
    write_file(out, picture.getvalue())


def draw(entries: list[Entry], metrics: list[str], x: str) -> "Figure":
    if len(entries) == 1 and entries[0].summary.get("pbt") and not metrics:
        return _draw_population(entries[0], x)
    return _draw_methods(entries, _read_panels(entries, metrics, x), x)


def _read(
    entry: Entry, wanted: Callable[[str], bool], x: str, winner_only: bool
) -> tuple[dict[str, Curve], list[str]]:
    rows = records.iter_metrics(entry.run, entry.summary)
    if not winner_only:
        return read_curves(rows, len(entry.summary["members"]), wanted, x)
    ancestors = filter(records.ancestry(entry.run, entry.summary), rows)
    return read_curves((row | {"member": 0} for row in ancestors), 1, wanted, x)


def _read_panels(entries: list[Entry], metrics: list[str], x: str) -> Panels:
    def wanted(name: str) -> bool:
        return name in metrics if metrics else name.partition("/")[0] in RETURNS

    panels: Panels = {(entry.task, name): [] for entry in entries for name in metrics or RETURNS}
    known: set[str] = set()
    for path, first in {entry.run: entry for entry in entries}.items():
        pbt = bool(first.summary.get("pbt"))
        curves, names = _read(first, wanted, x, winner_only=pbt)
        known.update(names)
        for name, curve in curves.items():
            metric, _, part = (name, "", "") if metrics else name.partition("/")
            title = f"{part} (in a mix)" if part else first.task
            panels.setdefault((title, metric), []).extend(
                Line(entry.method, *curve.points([0] if pbt else entry.indices))
                for entry in entries
                if entry.run == path
            )
    if unknown := next((name for name in metrics if name not in known), None):
        raise InputError(f"--metric {unknown}: no run has it. {suggest(unknown, sorted(known))}")
    return panels


def _draw_methods(entries: list[Entry], panels: Panels, x: str) -> "Figure":
    methods = _by_prominence(entries)
    colours = dict(zip(methods, COLOURS, strict=False))
    labels = [_label(method, entries) for method in colours]
    keys = [{"color": colour} for colour in colours.values()]
    if others := len(methods) - len(colours):
        labels.append(f"{others} more")
        keys.append({"color": GREY})
    ordered = sorted(panels, key=lambda key: [title for title, _ in panels].index(key[0]))
    metrics = len({metric for _, metric in panels})
    figure, axes = _figure(len(panels), 2 if metrics == 2 else 3, x, labels, keys)
    for ax, (title, metric) in zip(axes, ordered, strict=True):
        ax.set(title=_short(title, 40), ylabel=_short(RETURNS.get(metric, metric), 32))
        _draw_bands(ax, [line for line in panels[title, metric] if len(line.x)], colours)
    return figure


def _by_prominence(entries: list[Entry]) -> list[str]:
    """Each run's best method, then each run's second best, and so on."""
    seen: Counter[Path] = Counter()

    def place(entry: Entry) -> int:
        seen[entry.run] += 1
        return seen[entry.run]

    ranked = sorted(entries, key=place)  # which asks for each entry's place once, in order
    return list(dict.fromkeys(entry.method for entry in ranked))


def _label(method: str, entries: list[Entry]) -> str:
    samples = [entry.samples for entry in entries if entry.method == method]
    fewest, most = min(map(len, samples)), max(map(len, samples))
    seeds = f"{most} seeds" if fewest == most else f"{fewest} to {most} seeds"
    notes = [seeds] if most > 1 else []
    if diverged := sum(map(records.count_diverged, samples)):
        notes.append(f"{diverged} diverged")
    return _short(method, 80) + (f" ({', '.join(notes)})" if notes else "")


def _draw_bands(ax: "Axes", lines: list[Line], colours: dict[str, str]) -> None:
    if not lines:
        ax.text(0.5, 0.5, "No values", ha="center", color="grey", transform=ax.transAxes)
        ax.set(xticks=[], yticks=[])
        return
    if others := [line for line in lines if line.method not in colours]:
        _draw_grey(ax, others)
    for rank, line in enumerate(line for line in lines if line.method in colours):
        (mean, half), colour = t_band(line.values), colours[line.method]
        top = 2 + 1 / (1 + rank)  # the best is drawn over the rest
        ax.plot(line.x, mean, color=colour, lw=1.4, marker=_marker(line.x), ms=3, zorder=top)
        if len(line.x) == 1:
            ax.vlines(line.x, mean - half, mean + half, color=colour, alpha=0.3, lw=5)
        elif line.values.shape[1] > 1:
            ax.fill_between(line.x, mean - half, mean + half, color=colour, alpha=0.16, lw=0)
    # The interval of two or three seeds can be many times wider than anything that happened.
    low = min(np.nanmin(line.values) for line in lines)
    high = max(np.nanmax(line.values) for line in lines)
    if (margin := 0.08 * (high - low)) > 0:
        bottom, top = ax.get_ylim()
        ax.set_ylim(max(bottom, low - margin), min(top, high + margin))
    ax.set_xlim(left=0)


def _draw_grey(ax: "Axes", lines: list[Line]) -> None:
    """As one artist, since a sweep can have thousands of them."""
    from matplotlib.collections import LineCollection

    means = [np.column_stack([line.x, np.nanmean(line.values, axis=1)]) for line in lines]
    ax.add_collection(LineCollection(means, colors=GREY, linewidths=0.6, zorder=0.9))
    if marked := [mean for mean in means if _marker(mean)]:
        ax.plot(*np.concatenate(marked).T, color=GREY, ls="", marker="o", ms=2, zorder=0.9)
    ax.autoscale_view()


def _draw_population(entry: Entry, x: str) -> "Figure":
    names = RETURNS | {f"hyper/{name}": name for name in entry.summary["varied"]}
    population, _ = _read(entry, names.__contains__, x, winner_only=False)
    winner, _ = _read(entry, names.__contains__, x, winner_only=True)
    dots: dict[str, Any] = {"color": GREY, "ls": "", "marker": "o", "mew": 0}
    labels = [f"{len(entry.indices)} members", "The winner and its ancestors"]
    figure, axes = _figure(len(names), 2, x, labels, [dots, {"color": COLOURS[1]}])
    figure.suptitle(_short(f"{entry.method} on {entry.task}", 80), fontsize=10)
    for ax, (name, label) in zip(axes, names.items(), strict=True):
        ax.set_ylabel(_short(label, 32))
        if name not in population:
            _draw_bands(ax, [], {})
            continue
        xs, values = population[name].points()
        ax.plot(xs.repeat(values.shape[1]), values.ravel(), ms=2.5, rasterized=True, **dots)
        if name in winner:
            xs, line = winner[name].points()
            steps = "default" if name in RETURNS else "steps-pre"  # a row closes its round
            ax.plot(xs, line, color=COLOURS[1], lw=1.6, marker=_marker(xs), ms=3, drawstyle=steps)
        if name not in RETURNS and 0 < 20 * np.nanmin(values) < np.nanmax(values):
            ax.set_yscale("log")
            ax.yaxis.set_major_formatter("{x:g}")
        ax.set_xlim(left=0)
    return figure


def _figure(
    panels: int, max_columns: int, x: str, labels: list[str], keys: Sequence[dict[str, Any]]
) -> tuple["Figure", list["Axes"]]:
    """A grid of panels, over a legend with as many columns as fit."""
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.ticker import EngFormatter, MaxNLocator

    columns = min(panels, max_columns)
    rows = math.ceil(panels / columns)
    key_width = 0.7 + 0.072 * max(map(len, labels))  # inches
    width = max(3.6 * columns, key_width)
    key_columns = min(len(labels), int(width / key_width))
    height = 2.6 * rows + 0.2 * math.ceil(len(labels) / key_columns) + 0.1
    figure = Figure(figsize=(width, height), layout="constrained")
    axes = [figure.add_subplot(rows, columns, index + 1) for index in range(panels)]
    for ax in axes:
        ax.set_xlabel(X_LABELS[x])
        ax.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
        if x == "step":
            ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    handles = [Line2D([], [], **key) for key in keys]
    legend = figure.legend(
        handles, ["-"] * len(keys), loc="outside lower center", ncols=key_columns
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)  # given to `legend`, a label that starts with _ may be dropped
    return figure, axes


def _marker(x: np.ndarray) -> str:
    return "o" if len(x) <= 12 else ""


def _short(name: str, limit: int) -> str:
    name = printable(name)
    return name if len(name) <= limit else f"{name[: limit // 2 - 1]}…{name[-(limit // 2) :]}"
