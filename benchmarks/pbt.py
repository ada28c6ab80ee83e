"""PBT against random search: the same population and steps, with nobody replaced.

python -m benchmarks.pbt [TASK ...] [--repeats N]

A task's repeats that already have a result are skipped.
"""

import argparse
from pathlib import Path

from benchmarks.measure import HERE, Results, print_table, train
from scanrl._tools.statistics import t_interval

_SEARCH = (
    "env.num_envs=8",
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
METHODS = {"PBT": (), "random search": ("bottom_ratio=0",)}


def interval(values: list[float]) -> str:
    return "{:.1f} ± {:.1f}".format(*t_interval(values))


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
        winners = []
        for method, overrides in METHODS.items():
            name = f"{task}, {method}"
            returns = results.entries.get(name, {}).get("returns", [])
            for repeat in range(len(returns), args.repeats):  # each has the same starting values
                words = [
                    *_SEARCH,
                    f"env.task={task}",
                    *TASKS[task],
                    *overrides,
                    f"seed={8 * repeat}",
                ]
                returns.append(train("pbt/ppo_cartpole", *words)["best_return"])
                results.put(name, {"returns": returns})
            winners.append(returns[: args.repeats])
        gains = [ours - theirs for ours, theirs in zip(*winners, strict=True)]
        rows.append([task, *map(interval, winners), interval(gains)])
    print_table(["Task", *METHODS, "Paired difference"], rows)


if __name__ == "__main__":
    main()
