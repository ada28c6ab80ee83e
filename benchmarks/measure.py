"""What the benchmarks share: running a process, and keeping results."""

import functools
import importlib.metadata
import json
import os
import platform
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
Result = dict[str, Any]
Environment = Mapping[str, str] | None

_INTERFACES = {
    "command": ("-m", "scanrl", "train", "--config"),
    "scanrl.train": ("-c", "import sys, scanrl; scanrl.train(sys.argv[1], sys.argv[2:])"),
}
_PRODUCTS = """
import sys, time, jax, jax.numpy as jnp
rows, width = map(int, sys.argv[1:])
x, w = jnp.ones((rows, width)), jnp.eye(width)
run = jax.jit(lambda x, w: jax.lax.fori_loop(0, 100, lambda _, x: x @ w, x))
run(x, w).block_until_ready()
input("ready\\n")
began, calls = time.perf_counter(), 0
while (seconds := time.perf_counter() - began) < 1:
    run(x, w).block_until_ready()
    calls += 1
print(calls * 200 * rows * width**2 / seconds / 1e9)
"""


class OutOfTime(Exception):
    pass


def run_process(
    words: Sequence[Any],
    env: Environment = None,
    deadline: float | None = None,
    cwd: Path | None = None,
) -> tuple[str, Result]:
    """A command's output, with its whole time and peak memory. `deadline` is on `monotonic`."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        began = time.monotonic()
        process = subprocess.Popen(
            list(map(str, words)),
            stdout=out,
            stderr=err,
            env={**os.environ, **(env or {})},
            cwd=cwd,
        )
        alarm = threading.Timer((deadline or began) - began, process.kill)
        if deadline:
            alarm.start()
        try:
            _, status, usage = os.wait4(process.pid, 0)
        except ChildProcessError:  # `kill` has reaped it
            raise OutOfTime from None
        finally:
            alarm.cancel()
        process.returncode, seconds = status, time.monotonic() - began
        if status and deadline and time.monotonic() >= deadline:
            raise OutOfTime
        out.seek(0)
        err.seek(0)
        if status:
            sys.exit(f"{' '.join(map(str, words))[:200]} failed:\n{err.read()[-3000:]}")
        unit = 2**20 if sys.platform == "darwin" else 2**10
        return out.read(), {"process_s": seconds, "peak_mib": usage.ru_maxrss / unit}


def train_in(
    run: Path,
    config: str | Path,
    *overrides: str,
    env: Environment = None,
    deadline: float | None = None,
    interface: str = "command",
) -> Result:
    """Train in the run directory `run`, with the real command or with `scanrl.train`."""
    place = [f"log.log_dir={run.parent}", f"log.name={run.name}"]
    words = [sys.executable, *_INTERFACES[interface], config, *overrides, *place]
    _, process = run_process(words, env, deadline)
    summary = json.loads((run / "summary.json").read_text())
    returns = [member["eval_return"] for member in summary["members"]]
    return {
        **summary["timing"],
        **process,
        "steps": summary["steps"] * len(returns),
        "returns": returns,
        "best_return": summary["best_eval_return"],
        "best_lr": summary["members"][summary["best"]]["hyper"]["lr"],
    }


def train(config: str | Path, *overrides: str, **options: Any) -> Result:
    """`train_in` a folder that is then thrown away."""
    with tempfile.TemporaryDirectory() as folder:
        return train_in(Path(folder, "run"), config, *overrides, **options)


def products(processes: int, rows: int, width: int) -> float:
    """GFLOP/s of plain float32 products [rows, width] @ [width, width], a thread to a process."""
    words = [sys.executable, "-c", _PRODUCTS, str(rows), str(width)]
    env = os.environ | {"PJRT_NPROC": "1"}
    workers = [
        subprocess.Popen(words, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        for _ in range(processes)
    ]
    for worker in workers:
        assert worker.stdout
        worker.stdout.readline()
    for worker in workers:
        assert worker.stdin
        worker.stdin.write(b"\n")
    return sum(float(worker.communicate()[0]) for worker in workers)


@functools.cache
def machine() -> Result:
    # Asked in another process, so that this one holds none of an accelerator's memory.
    script = "import jax; print(jax.default_backend(), jax.devices()[0].device_kind, sep='\\n')"
    backend, device = run_process([sys.executable, "-c", script])[0].splitlines()[-2:]
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    return {
        "backend": backend,
        "device": device,
        "cpu": names[0] if names else platform.processor(),
        "cores": len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count(),
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in ("scanrl", "jax", "gymnax")},
    }


def on_cpu() -> bool:
    return machine()["backend"] == "cpu"


class Results:
    """A JSON file of results by name, saved after each one, so that a benchmark can be resumed."""

    def __init__(self, path: Path) -> None:
        self.path, self._lock = path, threading.Lock()
        self.entries: Result = json.loads(path.read_text()) if path.exists() else {}

    def put(self, name: str, result: Result) -> None:
        rounded = json.loads(
            json.dumps(result), parse_float=lambda text: float(f"{float(text):.5g}")
        )
        with self._lock:
            self.entries[name] = {**rounded, "machine": machine()}
            lines = [f" {json.dumps(key)}: {json.dumps(x)}" for key, x in self.entries.items()]
            self.path.parent.mkdir(parents=True, exist_ok=True)
            partial = self.path.with_suffix(".partial")
            partial.write_text("{\n" + ",\n".join(lines) + "\n}\n")
            partial.replace(self.path)


def measure_each(
    jobs: Mapping[str, Callable[[], Result]], results: Results, resume: bool
) -> list[str]:
    """Save each job's result, and go on past one that fails. Returns those that did."""
    failed = []
    for name, job in jobs.items():
        if resume and name in results.entries:
            continue
        try:
            results.put(name, job())
        except OutOfTime:
            print(f"Out of time: {name} and those after it were not measured.", file=sys.stderr)
            break
        except (Exception, SystemExit):
            traceback.print_exc()
            failed.append(name)
    return failed
