"""Run directories written by hand, for testing what reads them."""

import json
from unittest import mock

import numpy as np
from runs import scanrl_command


def write_lines(path, rows):
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def write_run(run, scores, points=20, seed=0, **changes):
    """`scores` is a final return per seed, or {lr: such a list}. None is a seed that diverged."""
    swept = isinstance(scores, dict)
    members = [
        {
            "seed": seed + index,
            "hyper": {"lr": lr, "gamma": 0.99},
            "eval_return": score,
            "status": "diverged" if score is None else "finished",
        }
        for lr, seeds in (scores if swept else {3e-4: scores}).items()
        for index, score in enumerate(seeds)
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


def write_seeds(run, curves, metric="episode_return", diverged_at=None, every=1000, **changes):
    """`curves` has each seed's values, with None in a gap. `diverged_at` is steps, by seed."""
    lost, points = diverged_at or {}, len(curves[0])
    finals = [None if seed in lost else 0 for seed in range(len(curves))]
    write_run(run, finals, points, **{"steps": every * points} | changes)
    summary = json.loads((run / "summary.json").read_text())
    for seed, step in lost.items():
        summary["members"][seed]["diverged_at"] = step
    (run / "summary.json").write_text(json.dumps(summary))
    rows = (
        {"member": member, "epoch": epoch, "step": every * epoch, "time": epoch, metric: value}
        for epoch, values in enumerate(zip(*curves, strict=True), 1)
        for member, value in enumerate(values)
    )
    write_lines(run / "metrics.jsonl", rows)
    return run


def write_study(folder, runs, task_keys=("env",)):
    """Each of `runs` is its swept values, and `write_run`'s arguments or None if it never began."""
    listed = []
    for index, (values, written) in enumerate(runs):
        listed.append({"folder": f"run{index}", "values": values, "seeds": [0], "error": None})
        if written is not None:
            write_run(folder / f"run{index}", **written)
    keys = list(dict.fromkeys(key for values, _ in runs for key in values))
    study = {"format": 1, "keys": keys, "task_keys": [k for k in task_keys if k in keys]}
    folder.mkdir(exist_ok=True)
    (folder / "study.json").write_text(json.dumps(study | {"runs": listed}))
    return folder


def reported(*words):
    """What `scanrl report` finds."""
    done = command("report", *words, "--json")
    found = json.loads(done.stdout)
    assert done.stderr.splitlines() == [f"Warning: {note}" for note in found["warnings"]]
    return found


def figure_of(*words):
    """The figure that a command would save, with the command's `warnings`."""
    with mock.patch("matplotlib.figure.Figure.savefig", autospec=True) as save:
        done = command(*words)
    figure = save.call_args.args[0]
    figure.warnings = done.stderr
    return figure


def plotted(run, *words):
    return figure_of("plot", run, *words, "--out", run.parent / "unsaved.png")


def legend(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]
