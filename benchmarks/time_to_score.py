"""Time how long each kit trains before its greedy policy first reaches a score.

python -m benchmarks.time_to_score [TASK ...] [--only KIT] [--report]
"""

import argparse
import json
import math
import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from benchmarks import peers, tables
from benchmarks.measure import HERE, Result, Results, run_process

LIMIT_S = 150  # of training, after which a peer's seed has never got there
OURS = "scanrl"


def races() -> dict[str, Result]:
    return yaml.safe_load((HERE / "races.yaml").read_text())


def run_ours(task: str, score: float, cache: str, seed: int) -> Result:
    words = [sys.executable, "-m", "benchmarks.race_scanrl", f"quick/{task}", score, seed]
    out, process = run_process(words, {"XDG_CACHE_HOME": cache})
    return json.loads(out.splitlines()[-1]) | process


def run_peer(spec: Result, score: float, place: Path, cache: str, seed: int) -> Result:
    spec = spec | {"score": score, "limit_s": LIMIT_S}
    env = peers.cached_in(cache) | (peers.ONE_THREAD if spec.pop("one_thread", False) else {})
    return peers.run(spec.pop("peer"), place, spec, env, seed, script="race")


def measure(task: str, race: Result, place: Path, only: str | None) -> dict[str, list[Result]]:
    """The kits take turns, seed by seed. Each starts with an empty compilation cache."""
    sides: dict[str, Callable[[str, int], Result]] = {OURS: partial(run_ours, task, race["score"])}
    for kit, spec in race["peers"].items():
        sides[kit] = partial(run_peer, spec, race["score"], place)
    runs: dict[str, list[Result]] = {kit: [] for kit in sides if only in (None, kit)}
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(race["seeds"]):
            for kit, done in runs.items():
                done.append(sides[kit](str(Path(folder, kit)), seed))
                print(f"{task}, seed {seed}, {kit}: {done[-1]}", file=sys.stderr)
    return runs


def median_time(runs: list[Result]) -> tuple[float, bool]:
    """With whether it is only a lower bound, as when the middle seed never got there."""
    ranked = sorted(runs, key=lambda run: (not run["reached"], run["seconds"]))
    middle = ranked[(len(ranked) - 1) // 2 : len(ranked) // 2 + 1]
    is_bound = not all(run["reached"] for run in middle)
    return statistics.fmean(run["seconds"] for run in middle), is_bound


def _figure(x: float) -> str:
    return f"{x:,.{max(0, 1 - math.floor(math.log10(x)))}f}"


def _lead(ours: list[Result], theirs: list[Result]) -> str:
    (mine, is_unreached), (other, is_bound) = median_time(ours), median_time(theirs)
    return "none" if is_unreached else f"{'over ' * is_bound}{_figure(other / mine)}×"


def _seconds(runs: list[Result]) -> str:
    seconds, is_bound = median_time(runs)
    return f"{'over ' * is_bound}{_figure(seconds)}"


def _process(runs: list[Result]) -> str:
    first, *rest = (run["process_s"] for run in runs)
    return " / ".join(map(_figure, [first, *([statistics.median(rest)] if rest else [])]))


def report(results: Results) -> None:
    rows: list[list[Any]] = []
    for task, race in races().items():
        found = {kit: results.entries.get(f"{task}, {kit}") for kit in (OURS, *race["peers"])}
        sides = {kit: entry["runs"] for kit, entry in found.items() if entry}
        for kit, runs in sides.items():
            times = [run["seconds"] for run in runs if run["reached"]]
            spread = f" ({_figure(min(times))}–{_figure(max(times))})" if times else ""
            lead = _lead(sides[OURS], runs) if kit != OURS and OURS in sides else ""
            steps = f"{statistics.median(run['steps'] for run in runs):,.0f}"
            reached = f"{len(times)} of {len(runs)}"
            rows.append([task, kit, reached, _seconds(runs) + spread, lead, steps, _process(runs)])
    header = ["Task", "Kit", "Seeds there", "Seconds", "scanrl's lead", "Steps", "Process s"]
    tables.show("time to a score", results.path, header, rows)


def main() -> None:
    known = races()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tasks", nargs="*", help=f"of {', '.join(known)}; default: all")
    parser.add_argument("--only", metavar="KIT", help="one side, as the table names it")
    parser.add_argument("--report", action="store_true", help="only print the saved results")
    parser.add_argument("--peers", type=Path, default=peers.FOLDER, help="where peers install")
    parser.add_argument("--out", type=Path, default=HERE / "results" / "time_to_score.json")
    args = parser.parse_args()
    if unknown := set(args.tasks) - known.keys():
        parser.error(f"no task {', '.join(unknown)}; choose from {', '.join(known)}")
    tasks = args.tasks or list(known)
    kits = {OURS, *(kit for task in tasks for kit in known[task]["peers"])}
    if args.only and args.only not in kits:
        parser.error(f"no kit {args.only} on these tasks; choose from {', '.join(sorted(kits))}")
    results = Results(args.out)
    for task in () if args.report else tasks:
        for kit, runs in measure(task, known[task], args.peers, args.only).items():
            results.put(f"{task}, {kit}", {"runs": runs})
    report(results)


if __name__ == "__main__":
    main()
