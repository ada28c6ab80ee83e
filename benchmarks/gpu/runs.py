"""Train a config with the real command and print its returns; or kill it, resume it and compare."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.measure import train, train_in


def trained(config: str, overrides: list[str]) -> dict[str, Any]:
    result = train(config, *overrides)
    if None in result["returns"]:
        sys.exit(f"A member of {config} diverged: {result['returns']}")
    return {key: result[key] for key in ("returns", "steps", "compile_s", "train_s")}


def resumed(config: str, overrides: list[str]) -> dict[str, Any]:
    """Whether it ends as an unbroken run does: with the first run's cache, and with an empty one.

    XLA chooses kernels by the clock as it compiles, so the second is the harder.
    """
    with tempfile.TemporaryDirectory() as name:
        folder, cache = Path(name), {"XDG_CACHE_HOME": name}
        train_in(folder / "whole", config, *overrides, env=cache)
        found = {}
        for label, env in {"cached": cache, "afresh": {"XDG_CACHE_HOME": f"{name}/new"}}.items():
            _kill_after_a_save(folder / label, config, overrides, cache)
            train_in(folder / label, config, *overrides, "--resume", env=env)
            found[f"is_exact_{label}"] = _rows(folder / label) == _rows(folder / "whole")
    return found


def _kill_after_a_save(run: Path, config: str, overrides: list[str], env: dict[str, str]) -> None:
    words = ["train", "--config", config, f"log.log_dir={run.parent}", f"log.name={run.name}"]
    command = [sys.executable, "-m", "scanrl", *words, *overrides]
    with subprocess.Popen(command, env=os.environ | env) as process:
        while process.poll() is None and not any(run.glob("checkpoints/*/seal.json")):
            time.sleep(0.01)
        process.kill()
    if json.loads((run / "summary.json").read_text())["status"] != "running":
        sys.exit("The run ended before it could be killed.")


def _rows(run: Path) -> list[dict[str, Any]]:
    lines = (run / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) | {"time": None} for line in lines]


if __name__ == "__main__":
    kind, config, *overrides = sys.argv[1:]
    print(json.dumps({"trained": trained, "resumed": resumed}[kind](config, overrides)))
