"""Train a config until its greedy policy reaches a score, and print the time as JSON."""

import json
import sys
import tempfile
from typing import Any

import scanrl
from benchmarks.stopwatch import CHECKS, EPISODES
from scanrl._config.load import load
from scanrl._config.sizes import sized


def epochs_of(config: str) -> int:
    return sized(load(config).settings, None, 1).train.max_epochs or 0


def main(config: str, score: float, seed: int) -> None:
    checks: list[dict[str, Any]] = []

    def goes_on(rows: list[dict[str, Any]]) -> bool:
        checks.extend(row for row in rows if row.get("eval_return") is not None)
        return not checks or checks[-1]["eval_return"] < score

    with tempfile.TemporaryDirectory() as folder:
        train = {"eval_interval": epochs_of(config) // CHECKS, "eval_episodes": EPISODES}
        log = {"log_dir": folder, "backend": "none"}
        quiet = {"seed": seed, "verbose": False, "train": train | {"save_interval": 0}, "log": log}
        run = scanrl.train(config, quiet, callback=goes_on)
        timing = json.loads((run / "summary.json").read_text())["timing"]
    best = max(row["eval_return"] for row in checks)
    found = {"seconds": checks[-1]["time"] - timing["eval_s"], "steps": checks[-1]["step"]}
    print(json.dumps(found | {"best": best, "reached": best >= score}))


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]), int(sys.argv[3]))
