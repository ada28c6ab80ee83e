"""Compile a config's training, wait for a turn, and print its steps a second."""

import json
import math
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import yaml

from benchmarks.gpu.turns import end_with, wait_for_turn
from scanrl._config.load import load
from scanrl._core.algorithm import loops
from scanrl._core.env import restarts, vector
from scanrl._runner import devices, staged
from scanrl._runner.layout import build_executor, build_programs
from scanrl._speed import rewrites, scan


def _plain_scan(step: Any, carry: Any, xs: Any, packed: int) -> Any:
    return jax.lax.scan(step, carry, xs)


def _as_it_is(x: Any) -> Any:
    return x


# What to replace, so that plain JAX stands for one of scanrl's rewrites.
PLAIN: dict[str, list[tuple[Any, str, Any]]] = {
    "scan": [(scan, "arranged", _plain_scan), (loops, "arranged", _plain_scan)],
    "packing": [(scan, "packed_trees", lambda like, limit: (_as_it_is, _as_it_is))],
    "grids": [(rewrites, "with_selects", _as_it_is)],
    "batch_last": [(vector.batch_last, "vmap", jax.vmap)],
    "unrolling": [(x, "with_short_loops_unrolled", _as_it_is) for x in (vector, restarts)],
    "stock": [(restarts, "_is_cheap", lambda task: True)],
    "stages": [(staged, "_LONG", math.inf)],
}


def main(config: dict[str, Any], overrides: list[str], without: str | None, seconds: float) -> None:
    for module, name, plain in PLAIN[without] if without else ():
        assert hasattr(module, name), f"{module.__name__} has no {name}"
        setattr(module, name, plain)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.yaml").write_text(yaml.safe_dump(config))
        experiment = load(Path(folder, "config.yaml"), overrides)
    devices.start(experiment, own_process=True)
    began, executor = time.process_time(), build_executor(experiment)
    programs = build_programs(experiment, executor)
    programs.compile(evaluation=False)
    compile_s, carry, epoch = time.process_time() - began, programs.init(), 0

    def pace(epochs: int) -> float:
        nonlocal carry, epoch
        began = time.perf_counter()
        carry, _ = jax.block_until_ready(programs.train(carry, epoch, epoch + epochs, True))
        epoch += epochs
        return (time.perf_counter() - began) / epochs

    pace(1)
    wait_for_turn()
    pace(1)  # a CUDA graph is recorded on its second run
    epochs = 2  # of large/cheetah, that is about one episode, and so one reset
    while (each := pace(epochs)) * epochs < seconds:
        epochs = math.ceil(1.5 * seconds / each)
    if each * epochs < 3 * seconds:  # a short time is easily disturbed
        each = statistics.median([each, pace(epochs), pace(epochs)])
    steps = executor.cfg.steps_per_epoch * executor.size
    end_with({"steps_per_s": steps / each, "epochs": epochs, "compile_cpu_s": compile_s})


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
