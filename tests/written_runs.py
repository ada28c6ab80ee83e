"""Run directories written by hand, for testing what reads them."""

import json

import numpy as np
from runs import scanrl_command


def write_lines(path, rows):
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def write_run(run, scores, points=20, **changes):
    """`scores` is a final return per seed, or {lr: such a list}. None is a seed that diverged."""
    swept = isinstance(scores, dict)
    members = [
        {
            "seed": seed,
            "hyper": {"lr": lr, "gamma": 0.99},
            "eval_return": score,
            "status": "diverged" if score is None else "finished",
        }
        for lr, seeds in (scores if swept else {3e-4: scores}).items()
        for seed, score in enumerate(seeds)
    ]
    summary = {
        "format": 1,
        "status": "finished",
        "algorithm": "ppo",
        "task": "CartPole-v1",
        "steps": 1000 * points,
        "epoch": points,
        "best": None,
        "best_eval_return": None,
        "varied": ["lr"] if swept else [],
        "pbt": None,
        "members": members,
    }
    run.mkdir(parents=True)
    (run / "summary.json").write_text(json.dumps(summary | changes))
    write_lines(run / "metrics.jsonl", ramps(members, points))
    return run


def ramps(members, points):
    """Each member's return rises in a line to its final score."""
    for epoch in range(1, points + 1):
        for index, member in enumerate(members):
            final = member["eval_return"]
            value = None if final is None else final * epoch / points
            row = {"member": index, "epoch": epoch, "step": 1000 * epoch, "time": epoch / 2}
            row |= {"episode_return": value, "loss": 1 / epoch}
            yield row | ({"eval_return": value} if epoch % 5 == 0 else {})


def write_pbt_run(run, copies=((1, 1, 0), (2, 2, 1), (3, 0, 2)), rounds=4, size=3):
    """`copies` are (iteration, member, parent); each doubles the parent's lr. The last wins."""
    pbt = {"epochs_per_round": 2, "steps_per_round": 100}
    finals = [10 * rounds + member for member in range(size)]
    about = {"best": size - 1, "best_eval_return": 37.5, "steps": 100 * rounds}
    write_run(run, finals, varied=["lr"], pbt=pbt, epoch=2 * rounds, **about)
    lrs, rows, lineage = np.geomspace(1e-3, 1e-5, size).tolist(), [], []
    for number in range(1, rounds + 1):
        for member, lr in enumerate(lrs):
            row = {"member": member, "epoch": 2 * number, "step": 100 * number, "time": number}
            score = 10 * number + member
            rows.append(row | {"episode_return": score - 1, "eval_return": score, "hyper/lr": lr})
        for _, member, parent in (copy for copy in copies if copy[0] == number):
            lrs[member] = 2 * lrs[parent]
            hyper = {"lr": lrs[member]}
            lineage.append(
                {"iteration": number, "member": member, "parent": parent, "hyper": hyper}
            )
    write_lines(run / "metrics.jsonl", rows)
    write_lines(run / "lineage.jsonl", lineage)
    return run


def command(*words, status=0):
    done = scanrl_command(*words)
    assert done.returncode == status, done.stderr
    return done
