"""What logged data is worth to IQL and to DQN, and how long it takes to load.

python -m benchmarks.logged_data [offline] [replay] [loading]
"""

import argparse
import math
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

import scanrl
from benchmarks.measure import HERE, Result, Results, run_process, train_in
from benchmarks.tables import show
from scanrl._analysis.statistics import t_interval
from scanrl._store.dataset import load_dataset

_HALF_TRAINED = {"cartpole": ("ppo/cartpole", 6144), "pendulum": ("sac/pendulum", 3500)}
_SOLVED = 475
_QUIET = ("log.backend=none", "train.eval_episodes=100")


def _logged(folder: Path, name: str, steps: int, *source: str) -> tuple[str, float]:
    """The override that names a policy's sampled play, and that policy's greedy return."""
    (score,) = train_in(folder / name, *source, *_QUIET)["returns"]
    file = folder / f"{name}.npz"
    words = ["collect", folder / name, "--steps", str(steps), "--sample", "--out", file]
    run_process([sys.executable, "-m", "scanrl", *words], None)
    return f"train.dataset={file}", score


def offline(folder: Path) -> Result:
    found = {}
    for task, (config, steps) in _HALF_TRAINED.items():
        data, score = _logged(folder, task, 100_000, config, f"train.total_timesteps={steps}")
        words = [data, "num_seeds=3", "sweep.temperature=[0,3]", *_QUIET]
        returns = train_in(folder / f"{task}_offline", f"offline/{task}", *words)["returns"]
        found[task] = {"policy": score, "cloning": returns[:3], "iql": returns[3:]}
    return {"tasks": found}


def replay(folder: Path) -> Result:
    data, _ = _logged(folder, "good", 20_000, "dqn/cartpole", "seed=1000")
    usual = ["num_seeds=8", "train.eval_interval=8", "train.eval_episodes=16", "log.backend=none"]
    usual += ["buffer.capacity=70000", "policy.learning_starts=0"]
    found = {}
    for name, words in {
        "Empty": usual[:-1],
        "Empty, no warm-up": usual,
        "Filled": [*usual, data],
    }.items():
        train_in(run := folder / str(len(found)), "dqn/cartpole", *words)
        solved = [x for x in scanrl.load_metrics(run) if (x.get("eval_return") or 0) >= _SOLVED]
        found[name] = [
            min((x["step"] for x in solved if x["member"] == i), default=None) for i in range(8)
        ]
    return {"steps": found}


def loading(folder: Path) -> Result:
    """Random arrays of HalfCheetah's shapes."""
    found, rng = {}, np.random.default_rng(0)
    for rows in (1_000_000, 10_000_000):
        obs, ends = rng.random((rows + 1, 17), np.float32), np.arange(rows) % 1000 == 999
        arrays: Any = {"obs": obs[:-1], "next_obs": obs[1:], "action": obs[1:, :6]}
        arrays |= {"reward": obs[1:, 0], "terminated": np.zeros_like(ends), "truncated": ends}
        np.savez(file := folder / "random.npz", **arrays)
        del obs, arrays
        cfg, env = scanrl.build("sac/mujoco_halfcheetah", [f"buffer.capacity={rows}"])
        cfg, times = cfg.replace(train=cfg.train.replace(dataset=str(file))), []
        for _ in range(3):
            began = time.perf_counter()
            load_dataset(cfg, env)
            times.append(time.perf_counter() - began)
        found[f"{rows:,}"] = median(times)
    return {"seconds": found}


def report(results: Results) -> None:
    def mean(values: list[float]) -> str:
        return "{:.0f} ± {:.0f}".format(*t_interval(values))

    def steps(values: list[Any]) -> list[str]:
        values = [math.inf if x is None else x for x in values]
        return [f"{x(values):,.0f}" for x in (median, min, max)]

    entries = results.entries
    if "offline" in entries:
        rows = [
            [f"`offline/{task}`", f"{x['policy']:.0f}", mean(x["cloning"]), mean(x["iql"])]
            for task, x in entries["offline"]["tasks"].items()
        ]
        show("offline", results.path, ["Config", "The data's policy", "Cloning", "IQL"], rows)
    if "replay" in entries:
        rows = [[name, *steps(x)] for name, x in entries["replay"]["steps"].items()]
        show("filled replay", results.path, ["Buffer", "Median steps", "Fewest", "Most"], rows)
    if "loading" in entries:
        rows = [[name, f"{x:.2f}"] for name, x in entries["loading"]["seconds"].items()]
        show("loading", results.path, ["Transitions", "Seconds"], rows)


def main() -> None:
    parts = {x.__name__: x for x in (offline, replay, loading)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; default: all")
    names = parser.parse_args().parts or list(parts)
    if unknown := set(names) - parts.keys():
        parser.error(f"no part {', '.join(unknown)}; choose from {', '.join(parts)}")
    results = Results(HERE / "results" / "logged_data.json")
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            results.put(name, parts[name](Path(folder)))
    report(results)


if __name__ == "__main__":
    main()
