"""`scanrl report`, and the table and figure that a study ends with."""

import argparse
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from scanrl._core.errors import InputError
from scanrl._runner.store import records
from scanrl._runner.store.outputs import check_not_input
from scanrl._tools.analysis import figures, selection, statistics
from scanrl._tools.analysis.comparison import Comparison, Rows, described, scale_of, score_table
from scanrl._tools.analysis.curves import read_panels
from scanrl._tools.analysis.methods import Run, read_entries
from scanrl._tools.analysis.plot import Look, draw_panels, styles_for
from scanrl._tools.analysis.scores import SCORES, Scale, Scoring, read_reference, read_results
from scanrl._tools.analysis.selection import Selection
from scanrl._tools.analysis.statistics import Estimate
from scanrl._tools.analysis.tables import (
    Table,
    as_csv,
    as_latex,
    as_markdown,
    as_text,
    emit,
    printable,
    write_file,
)

FORMATS = {".txt": "text", ".md": "markdown", ".csv": "csv", ".tex": "latex", ".json": "json"}
TABLES = ("scores", "tasks", "aggregate", "improvement", "profile")
HEADS = {"iqm": "IQM", "optimality_gap": "optimality gap"}
_DEFAULT_TABLES = {
    "text": TABLES[:-1],
    "markdown": TABLES[:-1],
    "latex": TABLES[:1],
    "csv": TABLES[1:-1],
    "json": TABLES[1:],
}
_ENOUGH_POINTS = 10  # evaluations, for them to make a curve
_MOST_LINES = 30  # of the table, in a terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=Path, metavar="FILE",
        help=f"write to a file, in the format of its extension: {' '.join(FORMATS)}",
    )  # fmt: skip
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--format", choices=list(FORMATS.values()), help="default: text")
    choice.add_argument("--json", action="store_true", help="print JSON on stdout")
    parser.add_argument(
        "--metric", metavar="M",
        help="the name in metrics.jsonl to score (default: eval_return, or train.rank_by's)",
    )  # fmt: skip
    parser.add_argument(
        "--score", choices=SCORES, default="last",
        help="a seed's last value (default), the area under its curve per step, or its best value",
    )  # fmt: skip
    selection.add_arguments(parser)
    parser.add_argument(
        "--reference", type=Path, metavar="FILE",
        help="normalise by a YAML or JSON file of `TASK: [LOW, HIGH]`, which count as 0 and 1",
    )  # fmt: skip
    parser.add_argument(
        "--table", action="append", choices=TABLES,
        help="write only this table; repeat for more (default for LaTeX: scores)",
    )  # fmt: skip
    parser.add_argument(
        "--profile", type=Path, metavar="FILE",
        help="draw performance profiles in a .png, .svg or .pdf file",
    )  # fmt: skip


def run(args: argparse.Namespace) -> int:
    out = args.out and args.out.expanduser()
    kind = args.format or (FORMATS.get(out.suffix.lower()) if out else "text")
    if kind is None:
        raise InputError(f"--out {out}: end the name in {', '.join(FORMATS)}, or give --format.")
    if args.profile:
        figures.check_suffix("--profile", args.profile)
    notes: list[str] = []
    metric = args.metric or "eval_return"
    chosen = selection.select(args, [metric], notes.append)
    if not args.metric and (role := _ranking_role(chosen, notes)):
        metric, notes = f"{metric}/{role}", []
        chosen = selection.select(args, [metric], notes.append)
    for flag, path in (("--out", out), ("--profile", args.profile)):
        check_not_input(flag, path, [*args.runs, args.reference])
    scoring = Scoring(metric, args.score, chosen.is_lower_better(metric))
    reference = args.reference and read_reference(
        args.reference.expanduser(), chosen.tasks, chosen.labels, scoring
    )
    comparison = compare(chosen, scoring, reference, notes)
    if args.profile and not comparison.complete:
        raise InputError("--profile: no method ran on every task. Choose tasks with --task.")

    def as_kind(kind: str) -> str:
        return render(comparison, kind, args.table, args.stat, notes)

    shown = as_kind("json") if args.json else printable(str(out)) if out else as_kind(kind)
    if out:
        write_file(out, f"{as_kind(kind)}\n".encode())
    if args.profile:
        figures.save(lambda: draw_profiles(comparison), [args.profile.expanduser()])
    selection.print_warnings(notes)
    emit(shown)
    return 0


def _ranking_role(chosen: Selection, notes: list[str]) -> str | None:
    """The role that every run is ranked by. Without one, a mean over opposed roles gets a note."""
    runs = [seed.run for entry in chosen.entries for seed in entry.seeds]
    summaries = [run.summary if isinstance(run, Run) else {} for run in runs]
    roles = {summary.get("rank_by") for summary in summaries}
    if len(roles) > 1 or any(map(records.has_opposed_roles, summaries)):
        notes.append(
            "the mean over roles whose returns differ does not show which method is best. Give "
            "--metric eval_return/ROLE."
        )
    return roles.pop() if len(roles) == 1 else None


def compare(
    chosen: Selection, scoring: Scoring, reference: dict[str, Scale] | None, notes: list[str]
) -> Comparison:
    """Score every seed, and add to `notes` whatever a reader should be warned of."""
    results = read_results(chosen.entries, scoring, notes.append)
    if not results:
        sources = ", ".join(dict.fromkeys(str(entry.source) for entry in chosen.entries))
        what = "an evaluation return" if scoring.metric == "eval_return" else scoring.metric
        raise InputError(
            f"{sources}: no member has {what}. Each has diverged, or has not logged it yet."
        )
    comparison = Comparison(chosen, results, scoring, reference)
    notes[:] = dict.fromkeys([*comparison.seed_warnings(), *notes, *comparison.other_warnings()])
    return comparison


def render(
    comparison: Comparison,
    kind: str,
    tables: Sequence[str] | None = None,
    stat: str = "mean",
    notes: Sequence[str] = (),
) -> str:
    names = list(dict.fromkeys(tables or _DEFAULT_TABLES[kind]))
    if kind in ("json", "csv"):  # in which `tasks` has all that `scores` shows
        names = ["tasks" if name == "scores" else name for name in names]
        report = {name: getattr(comparison, name) for name in names}
        if kind == "csv":
            return as_csv(_long_rows(report))
        plain = {name: list(map(_plain, rows)) for name, rows in report.items()}
        whole = {**plain, "warnings": list(notes), **comparison.scoring._asdict()}
        return json.dumps(whole, indent=2, allow_nan=False)
    if not tables and kind != "latex" and len(comparison.results) == 1:
        names.remove("scores")  # it would be one cell of the next table
    draw = {"text": as_text, "markdown": as_markdown, "latex": as_latex}
    best = "starred" if kind == "text" else "in bold"
    found = [
        score_table(comparison, stat, best) if name == "scores" else _table(comparison, name)
        for name in names
        if name == "scores" or getattr(comparison, name)
    ]
    if not found:
        raise InputError(
            f"--table {names[0]} would be empty. `improvement` needs two methods on one task; "
            "`aggregate` and `profile` need --reference, or a method on each of several tasks."
        )
    return "\n\n".join(map(draw[kind], found))


def _table(comparison: Comparison, name: str) -> Table:
    rows, scale = getattr(comparison, name), scale_of(comparison)
    title = {
        "tasks": f"{described(comparison)}, with 95% intervals over seeds",
        "aggregate": f"Across tasks, normalised {scale}",
        "improvement": "Probability that a seed of one method beats a seed of the other",
        "profile": f"Fraction of seeds above each threshold, normalised {scale}",
    }[name]
    hidden = ["run", "runs", "scores"]
    hidden += [key for key in ("diverged", "unfinished") if not any(row.get(key) for row in rows)]
    keys = [key for key in rows[0] if key not in hidden]
    head = [HEADS.get(key, key) for key in keys]
    return Table(title, head, [[row[key] for key in keys] for row in rows])


def _plain(row: dict[str, Any]) -> dict[str, Any]:
    return {key: x._asdict() if isinstance(x, Estimate) else x for key, x in row.items()}


def _long_rows(report: dict[str, Rows]) -> Iterator[list[Any]]:
    """All the tables as one, with a row per statistic."""
    keys = ["task", "method", "versus", "steps", "seeds", "diverged"]
    if any("updates" in row for row in report.get("tasks", ())):
        keys.append("updates")
    if "profile" in report:
        keys.append("threshold")
    yield ["table", *keys, "statistic", *Estimate._fields]
    for name, rows in report.items():
        for row in rows:
            estimates = [(key, *value) for key, value in row.items() if isinstance(value, Estimate)]
            yield from ([name, *map(row.get, keys), *estimate] for estimate in estimates)


if TYPE_CHECKING:
    from matplotlib.figure import Figure


def draw_profiles(comparison: Comparison) -> "Figure":
    """Each method has the colour that it has in the curves of the same runs."""
    styles = {
        m: style for m, style in styles_for(comparison.chosen).items() if m in comparison.complete
    }
    lost = {result.entry.method: 0 for result in comparison.results}
    for result in comparison.results:
        lost[result.entry.method] += result.diverged
    legend = [(f"{m} ({lost[m]} diverged)" if lost[m] else m, style) for m, style in styles.items()]
    if others := len(comparison.complete) - len(styles):
        legend.append((f"{others} more", {"color": figures.GREY}))
    figure, (ax,) = figures.grid([(0, 0)], legend)
    for method in comparison.complete:
        tasks = comparison.of(method)
        steps = np.unique(np.concatenate([comparison.span, *tasks]))  # the profile falls at each
        value, low, high = np.array(statistics.performance_profile(tasks, steps), float).T
        if method in styles:
            ax.step(steps, value, where="post", lw=1.3, **styles[method])
            colour = styles[method]["color"]
            ax.fill_between(steps, low, high, step="post", color=colour, alpha=0.18, lw=0)
        else:
            ax.step(steps, value, where="post", lw=0.5, color=figures.GREY, zorder=0.9)
    ax.set(xlabel="Normalised score τ", ylabel="Fraction of runs above τ", ylim=(-0.03, 1.03))
    return figure


def write_study(folder: Path) -> str:
    """Write `table.md`, `table.tex`, `curves.pdf` and `curves.png`. Returns the table as text."""
    notes: list[str] = []
    chosen = selection.whole(read_entries([folder], warn=notes.append))
    comparison = compare(chosen, Scoring(), None, notes)
    for name, kind in {"table.md": "markdown", "table.tex": "latex"}.items():
        write_file(folder / name, f"{render(comparison, kind, ['scores'])}\n".encode())

    panels = read_panels(chosen, [_best_curve(chosen)], "step", notes.append)
    outs = [folder / "curves.pdf", folder / "curves.png"]
    figures.save(lambda: draw_panels(chosen, panels, Look()), outs)
    selection.print_warnings(notes)
    lines = render(comparison, "text", ["scores"]).splitlines()
    more = [f"... and {len(lines) - _MOST_LINES:,} more lines, which table.md has."]
    return "\n".join(lines[:_MOST_LINES] + more * (len(lines) > _MOST_LINES))


def _best_curve(chosen: Selection) -> str:
    """The return that the table scores, unless it was evaluated too seldom to make a curve."""
    panels = read_panels(chosen, [], "step", lambda _: None)

    def quality(metric: str) -> tuple[int, int]:
        points = [len(line.x) for task in chosen.tasks for line in panels.lines[task, metric]]
        return len(points), min(*points, _ENOUGH_POINTS) if points else 0

    return max(["eval_return", "episode_return"], key=quality)
