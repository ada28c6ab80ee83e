"""What logged data is worth to IQL and to DQN, and how long it takes to load.

python -m benchmarks.logged_data [offline] [replay] [loading]
"""

import json
import math
import sys
import time
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

import scanrl
from benchmarks import parts
from benchmarks.measure import Result, Results, run_process
from benchmarks.tables import show
from scanrl._runner.store.dataset import load_dataset

# The config that makes the data, the return that is half way to its best, and how often to look.
_HALF_TRAINED = {"cartpole": ("ppo/cartpole", 250, 1), "pendulum": ("sac/pendulum", -700, 12)}
_SOLVED, _SEEDS = 475, 16
_EPSILON = "policy.exploration_config.final_epsilon"


def _train(folder: Path, config: str, *words: str, **options: Any) -> Path:
    quiet = ["log.backend=none", "verbose=false", f"log.log_dir={folder}"]
    return scanrl.train(config, [*quiet, "train.eval_episodes=100", *words], **options)


def _returns(run: Path) -> list[float]:
    return [x["eval_return"] for x in json.loads((run / "summary.json").read_text())["members"]]


def _logged(run: Path, steps: int) -> str:
    """The override that names a policy's sampled play."""
    words = ["collect", str(run), "--steps", str(steps), "--sample", "--out", f"{run}.npz"]
    run_process([sys.executable, "-m", "scanrl", *words], None)
    return f"train.dataset={run}.npz"


def _is_below(score: float, rows: Any) -> bool:
    return (rows[0].get("eval_return") or -math.inf) < score


def offline(folder: Path) -> Result:
    found = {}
    for task, (config, half, interval) in _HALF_TRAINED.items():
        source = _train(
            folder, config, f"train.eval_interval={interval}", callback=partial(_is_below, half)
        )
        words = [_logged(source, 100_000), "num_seeds=3", "sweep.temperature=[0,3]"]
        returns = _returns(_train(folder, f"offline/{task}", *words))
        found[task] = {"policy": _returns(source)[0], "cloning": returns[:3], "iql": returns[3:]}
    return {"tasks": found}


def _steps_to_solve(folder: Path, *words: str) -> list[int | None]:
    first: dict[int, int] = {}

    def note(rows: Any) -> bool:
        for row in (x for x in rows if (x.get("eval_return") or 0) >= _SOLVED):
            first.setdefault(row["member"], row["step"])
        return len(first) < _SEEDS

    sizes = [f"num_seeds={_SEEDS}", "train.eval_interval=8", "train.eval_episodes=16"]
    _train(folder, "dqn/cartpole", *sizes, *words, callback=note)
    return [first.get(member) for member in range(_SEEDS)]


def replay(folder: Path) -> Result:
    at_once = "policy.learning_starts=0"
    found = {
        "Empty": _steps_to_solve(folder),
        "Empty, no warm-up": _steps_to_solve(folder, at_once),
    }
    for epsilon in (0.4, 0.1):
        data = _logged(_train(folder, "dqn/cartpole", "seed=2000", f"{_EPSILON}={epsilon}"), 20_000)
        found[f"Filled, ε = {epsilon}"] = _steps_to_solve(folder, at_once, data)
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
    def steps(values: list[Any]) -> list[str]:
        values = [math.inf if x is None else x for x in values]
        return [f"{x(values):,.0f}".replace("inf", "never") for x in (median, min, max)]

    entries = results.entries
    if "offline" in entries:
        kinds = ("cloning", "iql")
        rows = [
            [f"`offline/{task}`", f"{x['policy']:.0f}", *(parts.interval(x[k], 0) for k in kinds)]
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
    known = (offline, replay, loading)
    report(parts.measure("logged_data.json", known, parts.parser_for(__doc__, known).parse_args()))


if __name__ == "__main__":
    main()
