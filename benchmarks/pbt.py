"""PBT against random search: the same population, steps and scoring, with nobody replaced.

python -m benchmarks.pbt [TASK ...] [--tuning [METHOD ...]] [--repeats N]

It can be stopped and given again: a result stands for as long as its config does, and a run that
was cut off goes on from its last checkpoint.
"""

import argparse
import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from benchmarks.fingerprints import fingerprint
from benchmarks.measure import HERE, Result, Results, machine, on_cpu, run_process, train_in
from benchmarks.tables import show
from scanrl._store.records import iter_rows
from scanrl._tools.statistics import t_interval

# Each one's config is `pbt/ppo_TASK`. MinAtar's games have one or two starts and no chance after
# that, so their winners are scored with sampled actions.
TASKS = {
    "space_invaders": ("--episodes", "512", "--sample"),
    "breakout": ("--episodes", "512", "--sample"),
    "hopper": ("--episodes", "128"),
}
_SEARCHED = ("lr", "entropy_coeff", "clip_eps", "gamma", "gae_lambda")
_RELEASED = HERE.parent / "tests" / "fixtures" / "release1" / "pbt.py"


class Method(NamedTuple):
    label: str
    overrides: tuple[str, ...]
    score_by: str = "episode_return"


def _selection(factor: float, bottom: float = 0.25) -> tuple[str, ...]:
    steps = (f"perturb_factor.{name}={factor}" for name in _SEARCHED)
    return (*steps, f"bottom_ratio={bottom}", "top_ratio=0.25", "warmup_steps=40")


def _pbt(
    label: str, factor: float, *frequencies: int, by: str = "episode_return", bottom: float = 0.25
) -> Method:
    """It states every key of selection, so that its results outlast the shipped choice of them."""
    keys = (f"score_by={by}", f"frequencies={list(frequencies)}", *_selection(factor, bottom))
    return Method(label, keys, by)


_NO_NEWER_KEYS = ("score_by=null", "~score_by", "frequencies=null", "~frequencies")
METHODS = {
    "random": _pbt("Random search", 0.2, 1, bottom=0),
    "shipped": Method("PBT, as shipped", ()),
    "released": Method(
        "PBT of scanrl 0.1.0",
        (*_selection(0.2), *_NO_NEWER_KEYS, f"workflow_cls={_RELEASED}"),
        "eval_return",
    ),
    "steps": _pbt("Steps that suit their options", 0.2, 1, by="eval_return"),
    "scores": _pbt("And `score_by: episode_return`", 0.2, 1),
    "frequencies": _pbt("And `frequencies: [1, 5]`", 0.2, 1, 5),
    "long": _pbt("`episode_return`, `perturb_factor` 1", 1, 1),
    "long-frequencies": _pbt("The same, with `frequencies: [1, 5]`", 1, 1, 5),
}
_FIRST_SEED = {"confirming": 0, "tuning": 1000}


class Job(NamedTuple):
    stage: str
    task: str
    method: str
    repeat: int

    @property
    def name(self) -> str:
        return f"{self.stage}, {self.task}, {self.method}, {self.repeat}"

    @property
    def words(self) -> list[str]:
        """A repeat has the same seeds and starting values in every method."""
        seed = _FIRST_SEED[self.stage] + 16 * self.repeat
        return [f"pbt/ppo_{self.task}", *METHODS[self.method].overrides, f"seed={seed}"]

    def mark(self) -> str:
        config, *overrides = self.words
        return fingerprint(config, overrides)


def _run(job: Job, mark: str) -> Result:
    """The winner's return on new episodes, by what chose it. Random search has one for each."""
    print(f"Running {job.name}", file=sys.stderr)
    run, env = Path("runs", "pbt", mark).resolve(), {"PJRT_NPROC": "1"} if on_cpu() else {}
    words = [*job.words, "log.backend=none", *["cluster.num_devices=1"] * on_cpu(), "--resume"]
    seconds = train_in(run, *words, env=env)["train_s"]
    summary = json.loads((run / "summary.json").read_text())
    winners = {METHODS[job.method].score_by: summary["best"]}
    if job.method == "random" and job.stage == "tuning":
        last = list(iter_rows(run / "metrics.jsonl"))[-len(summary["members"]) :]
        scored = (row for row in last if row["eval_return"] is not None)
        winners["eval_return"] = max(scored, key=lambda row: row["eval_return"])["member"]

    def score(member: int) -> float:
        words = ["-m", "scanrl", "eval", run, "--member", member, *TASKS[job.task], "--json"]
        return json.loads(run_process([sys.executable, *words], env)[0])["mean"]

    scores = {member: score(member) for member in set(winners.values())}
    options = summary["members"][summary["best"]]["hyper"]
    shutil.rmtree(run)
    return {
        "returns": {by: scores[member] for by, member in winners.items()},
        "options": {name: options[name] for name in _SEARCHED},
        "train_s": seconds,
        "config": mark,
    }


def _rows(stage: str, current: dict[Job, Result]) -> list[list[str]]:
    def returns(task: str, method: str, by: str) -> dict[int, float]:
        found = (x for x in current.items() if x[0][:3] == (stage, task, method))
        return {job.repeat: x["returns"][by] for job, x in found if by in x["returns"]}

    def interval(values: list[float], sign: str = "") -> str:
        mean, half = t_interval(values)
        digits = 0 if max(map(abs, values)) >= 1000 else 1
        return f"{mean:{sign},.{digits}f} ± {half:,.{digits}f}"

    rows = []
    for task in TASKS:
        for name, method in METHODS.items():
            ours, theirs = (returns(task, x, method.score_by) for x in (name, "random"))
            if len(repeats := sorted(ours.keys() & theirs.keys())) < 2:
                continue
            gains = [ours[n] - theirs[n] for n in repeats]
            share = fmean(gains) / abs(fmean(theirs[n] for n in repeats))
            gain = ["", ""] if name == "random" else [interval(gains, "+"), f"{share:+.0%}"]
            winner = interval([ours[n] for n in repeats])
            rows.append([f"`{task}`", method.label, str(len(repeats)), winner, *gain])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tasks", nargs="*", help=f"of {', '.join(TASKS)}; default: all")
    parser.add_argument(
        "--tuning", nargs="*", choices=METHODS, metavar="METHOD",
        help=f"compare these on the tuning seeds; of {', '.join(METHODS)}; default: all",
    )  # fmt: skip
    parser.add_argument("--repeats", type=int, default=8)
    parser.add_argument("--report", action="store_true", help="run nothing: write what there is")
    parser.add_argument("--jobs", type=int, help="at once; default: one a core, or 1 on a GPU")
    parser.add_argument("--out", type=Path, default=HERE / "results" / "pbt.json")
    args = parser.parse_args()
    if set(args.tasks) - TASKS.keys():
        parser.error(f"choose tasks from {', '.join(TASKS)}")
    if not 2 <= args.repeats <= 60 or (args.jobs is not None and args.jobs < 1):
        parser.error("give 2 to 60 repeats, and at least 1 job")
    results, stage, methods = Results(args.out), "confirming", ["random", "shipped"]
    if args.tuning is not None:
        stage = "tuning"
        methods = args.tuning or [name for name in METHODS if name != "shipped"]

    def current() -> dict[Job, Result]:
        found = {}
        for name, result in results.entries.items():
            *names, repeat = name.split(", ")
            if len(names) == 3 and names[1] in TASKS and names[2] in METHODS:
                found[Job(names[0], names[1], names[2], int(repeat))] = result
        return {job: x for job, x in found.items() if x["config"] == job.mark()}

    jobs = [
        Job(stage, task, method, repeat)
        for repeat in range(0 if args.report else args.repeats)
        for task in args.tasks or TASKS
        for method in dict.fromkeys(["random", *methods])
    ]
    done = current()
    marks = {job: job.mark() for job in jobs if job not in done}
    with ThreadPoolExecutor(args.jobs or (machine()["cores"] if on_cpu() else 1)) as pool:
        list(pool.map(lambda job: results.put(job.name, _run(job, marks[job])), marks))
    header, done = ["Task", "Method", "Repeats", "Winner's return", "Gain", "In percent"], current()
    for each in _FIRST_SEED:
        show(f"pbt {each}", args.out, header, _rows(each, done))


if __name__ == "__main__":
    main()
