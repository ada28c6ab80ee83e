"""Compile Rejax's training for an H100, and print its costs as JSON."""

import json
import sys
import time
from typing import Any

import jax

from benchmarks.accelerator import card
from benchmarks.accelerator.hlo import Program
from benchmarks.peers.run_rejax import create


def main(algorithm: str, seeds: int, config: dict[str, Any], steps_per_epoch: int) -> None:
    """Rejax's DQN and SAC update after every step, so an epoch may be several of their loops."""
    algo, (device,) = create(algorithm, config), card.devices(1)
    place = jax.sharding.SingleDeviceSharding(device)
    keys = jax.ShapeDtypeStruct((seeds, 2) if seeds > 1 else (2,), "uint32", sharding=place)
    began = time.process_time()
    compiled: Any = jax.jit(jax.vmap(algo.train) if seeds > 1 else algo.train).lower(keys).compile()
    seconds = time.process_time() - began
    program, steps = Program(compiled.as_text()), algo.num_envs * config.get("num_steps", 1)
    trip = program.trip(program.loop(config["total_timesteps"] // steps))
    result = trip.times(steps_per_epoch / steps).as_json()
    scratch = compiled.memory_analysis().temp_size_in_bytes
    print(json.dumps(result | {"scratch_mib": scratch / 2**20, "compile_s": seconds}))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
