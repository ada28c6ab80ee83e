"""Compile the programs of a run for H100s, as training does, and print their costs as JSON."""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import yaml

from benchmarks.accelerator import card
from benchmarks.accelerator.hlo import Program
from scanrl import BufferState
from scanrl._config.resolve import load
from scanrl._run.layout import build_executor
from scanrl._run.programs import Programs

_TYPES = {"float32": "f32", "int32": "s32", "uint8": "u8", "bool": "pred"}


def measure(config: dict[str, Any], devices: list[Any]) -> tuple[dict[str, Any], str]:
    """The costs, and the text of the program that trains."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.yaml").write_text(yaml.safe_dump(config))
        experiment = load(Path(folder, "config.yaml"))
    executor = build_executor(experiment, usable=devices)
    began = time.process_time()
    programs = Programs(experiment, executor)
    programs.compile()
    compiled = {name: programs.compiled(name) for name in programs.names}
    seconds = time.process_time() - began

    text = compiled["train"].as_text()
    program = Program(text)
    scratch = max(x.memory_analysis().temp_size_in_bytes for x in compiled.values())
    return {
        **program.trip(program.loop(None))._asdict(),
        "scratch_mib": scratch / 2**20,
        "compile_s": seconds,
        "steps_per_epoch": executor.cfg.steps_per_epoch,
        "collectives": len(program.collectives()),
        "buffer_copies": len(program.copies(_buffer_shapes(programs.shapes.worker))),
    }, text


def _buffer_shapes(worker: Any) -> set[str]:
    """Of the large arrays in any replay buffer, on one device, as HLO writes them."""
    nodes = jax.tree.leaves(worker, is_leaf=lambda node: isinstance(node, BufferState))
    stored = [(x.items, x.sampler) for x in nodes if isinstance(x, BufferState)]
    return {
        f"{_TYPES[x.dtype.name]}[{','.join(map(str, x.sharding.shard_shape(x.shape)))}]"
        for x in jax.tree.leaves(stored)
        if x.ndim > 2
    }


if __name__ == "__main__":
    given = json.loads(sys.argv[1])
    costs, text = measure(given["config"], card.devices(given["cards"]))
    if given["dump"]:
        Path(given["dump"]).write_text(text)
    print(json.dumps(costs))
