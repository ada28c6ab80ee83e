"""PBT against random search: the same population and steps, with nobody replaced.

python -m benchmarks.pbt [TASK ...] [--repeats N]

A task's repeats that already have a result are skipped.
"""

import argparse
import statistics
from pathlib import Path

from benchmarks.measure import HERE, Result, Results, train
from benchmarks.tables import show
from scanrl._tools.statistics import t_interval

_SEARCH = (
    "env.num_envs=4",
    "pop_size=8",
    "warmup_steps=0",
    "search_space.lr={low: 1e-5, high: 1e-2, log: true}",
    "search_space.entropy_coeff={low: 1e-4, high: 1e-1, log: true}",
    "target_workflow.policy.normalize_obs=true",
    "target_workflow.policy.normalize_reward=true",
    "target_workflow.policy.model_cfg.hidden_sizes=[32, 32]",
    "target_workflow.train.save_interval=0",
    "num_iters=10",
    "workflow_steps_per_iter=6",
)
# Budgets are short enough that neither method reaches a task's ceiling.
TASKS = {"Pendulum-v1": ("target_workflow.policy.gamma=0.95",), "Reacher-misc": ()}
METHODS = {
    "Random search": ("bottom_ratio=0",),
    "PBT, 10 rounds": (),
    "PBT, 3 rounds": ("num_iters=3", "workflow_steps_per_iter=20"),
    "PBT, 10 rounds, the first 5 warm-up": ("warmup_steps=30",),
}


def interval(values: list[float]) -> str:
    return "{:.1f} ± {:.1f}".format(*t_interval(values))


def winners(results: Results, name: str, words: list[str], repeats: int) -> list[Result]:
    """Each repeat's winner. A repeat has the same seeds and starting values in every method."""
    found = results.entries.get(name, {}).get("winners", [])
    for repeat in range(len(found), repeats):
        result = train("pbt/ppo_cartpole", *words, f"seed={8 * repeat}", "log.backend=none")
        found.append({key: result[key] for key in ("best_return", "best_lr")})
        results.put(name, {"winners": found})
    return found[:repeats]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tasks", nargs="*", help=f"of {', '.join(TASKS)}; default: all")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--out", type=Path, default=HERE / "results" / "pbt.json")
    args = parser.parse_args()
    if set(args.tasks) - TASKS.keys() or args.repeats < 2:
        parser.error(f"choose tasks from {', '.join(TASKS)}, and at least 2 repeats")
    results, rows = Results(args.out), []
    for task in args.tasks or TASKS:
        baseline: list[float] = []
        for method, overrides in METHODS.items():
            words = [*_SEARCH, f"env.task={task}", *TASKS[task], *overrides]
            found = winners(results, f"{task}, {method}", words, args.repeats)
            returns = [winner["best_return"] for winner in found]
            gains = [ours - theirs for ours, theirs in zip(returns, baseline, strict=False)]
            rate = statistics.geometric_mean(winner["best_lr"] for winner in found)
            rows.append([task, method, interval(returns), gains and interval(gains), f"{rate:.1e}"])
            baseline = baseline or returns
    header = ["Task", "Method", "Winner's return", "Gain over random search", "Winner's lr"]
    show("pbt", args.out, header, [[cell or "" for cell in row] for row in rows])


if __name__ == "__main__":
    main()
