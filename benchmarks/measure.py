"""What the benchmarks share: running a process, and keeping results."""

import importlib.metadata
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
Result = dict[str, Any]


def run_process(words: Sequence[Any], env: Mapping[str, str] | None = None) -> tuple[str, Result]:
    """A command's output, with its whole time and peak memory."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        began = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, words)), stdout=out, stderr=err, env={**os.environ, **(env or {})}
        )
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode, seconds = status, time.perf_counter() - began
        out.seek(0)
        err.seek(0)
        if status:
            sys.exit(f"{' '.join(map(str, words))[:200]} failed:\n{err.read()[-3000:]}")
        unit = 2**20 if sys.platform == "darwin" else 2**10
        return out.read(), {"process_s": seconds, "peak_mib": usage.ru_maxrss / unit}


def train(config: str | Path, *overrides: str, env: Mapping[str, str] | None = None) -> Result:
    """Train with the real command, in a folder that is then thrown away."""
    with tempfile.TemporaryDirectory() as folder:
        place = [f"log.log_dir={folder}", "log.name=run"]
        words = [sys.executable, "-m", "scanrl", "train", "--config", config, *overrides, *place]
        _, process = run_process(words, env)
        summary = json.loads(Path(folder, "run", "summary.json").read_text())
    returns = [member["eval_return"] for member in summary["members"]]
    return {
        **summary["timing"],
        **process,
        "steps": summary["steps"] * len(returns),
        "returns": returns,
        "best_return": summary["best_eval_return"],
        "best_lr": summary["members"][summary["best"]]["hyper"]["lr"],
    }


def machine() -> Result:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    versions = {name: importlib.metadata.version(name) for name in ("scanrl", "jax", "gymnax")}
    cpu = names[0] if names else platform.processor()
    return {"cpu": cpu, "cores": os.cpu_count(), "python": platform.python_version(), **versions}


class Results:
    """A JSON file of results by name, saved after each one, so that a benchmark can be resumed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.entries: Result = json.loads(path.read_text()) if path.exists() else {}

    def put(self, name: str, result: Result) -> None:
        rounded = json.loads(
            json.dumps(result), parse_float=lambda text: float(f"{float(text):.5g}")
        )
        self.entries[name] = {**rounded, "machine": machine()}
        lines = [f" {json.dumps(key)}: {json.dumps(x)}" for key, x in self.entries.items()]
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def print_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, row))} |")
