"""The table and the figure that a study ends with."""

from pathlib import Path

from scanrl._tools import figures, selection
from scanrl._tools.formats import write_file
from scanrl._tools.methods import read_entries
from scanrl._tools.panels import read_panels
from scanrl._tools.plot import Look, draw_panels
from scanrl._tools.report import compare, render
from scanrl._tools.scores import Scoring
from scanrl._tools.selection import Selection

_ENOUGH_POINTS = 10  # evaluations, for them to make a curve
_MOST_LINES = 30  # of the table, in a terminal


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
