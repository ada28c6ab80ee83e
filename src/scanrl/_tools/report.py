"""`scanrl report`: seeds' scores compared across methods and tasks."""

import argparse
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from scanrl._core.errors import InputError
from scanrl._tools import figures, formats, selection
from scanrl._tools.comparison import Comparison, Rows
from scanrl._tools.formats import Table, printable
from scanrl._tools.profiles import draw_profiles
from scanrl._tools.score_table import described, scale_of, score_table
from scanrl._tools.scores import SCORES, Scale, Scoring, read_reference, read_results
from scanrl._tools.selection import Selection
from scanrl._tools.statistics import Estimate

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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=Path, metavar="FILE",
        help=f"write to a file, in the format of its extension: {' '.join(FORMATS)}",
    )  # fmt: skip
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--format", choices=list(FORMATS.values()), help="default: text")
    choice.add_argument("--json", action="store_true", help="print JSON on stdout")
    parser.add_argument(
        "--metric", default="eval_return", metavar="M",
        help="the name in metrics.jsonl to score (default: eval_return)",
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
    chosen = selection.select(args, [args.metric], notes.append)
    scoring = Scoring(args.metric, args.score, chosen.is_lower_better(args.metric))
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
        formats.write_file(out, f"{as_kind(kind)}\n".encode())
    if args.profile:
        figures.save(lambda: draw_profiles(comparison), [args.profile.expanduser()])
    selection.print_warnings(notes)
    formats.emit(shown)
    return 0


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
            return formats.as_csv(_long_rows(report))
        plain = {name: list(map(_plain, rows)) for name, rows in report.items()}
        whole = {**plain, "warnings": list(notes), **comparison.scoring._asdict()}
        return json.dumps(whole, indent=2, allow_nan=False)
    if not tables and kind != "latex" and len(comparison.results) == 1:
        names.remove("scores")  # it would be one cell of the next table
    draw = {"text": formats.as_text, "markdown": formats.as_markdown, "latex": formats.as_latex}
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
    keys += ["threshold"] * ("profile" in report)
    yield ["table", *keys, "statistic", *Estimate._fields]
    for name, rows in report.items():
        for row in rows:
            estimates = [(key, *value) for key, value in row.items() if isinstance(value, Estimate)]
            yield from ([name, *map(row.get, keys), *estimate] for estimate in estimates)
