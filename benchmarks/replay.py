"""Time one add and one sample of the replay buffer, at a small and a large capacity.

python -m benchmarks.replay [--steps N] [--json PATH]
"""

import argparse
import json
import os
import platform
import statistics
import time
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from scanrl import BufferState, ReplayBuffer

CAPACITIES = (10_000, 1_000_000)
SAMPLERS = ("uniform", "prioritized")
NUM_ENVS, BATCH_SIZE, REPEATS = 10, 128, 7


def transitions(length: int, value: Any) -> dict[str, jax.Array]:
    """Steps shaped like CartPole's, [length, NUM_ENVS, ...]."""
    number = jnp.full((length, NUM_ENVS), value, jnp.float32)
    obs = number[..., None] + jnp.arange(4)
    return {
        "obs": obs,
        "action": number.astype(jnp.int32),
        "reward": number,
        "terminated": number < 0,
        "truncated": number < 0,
        "next_obs": obs + 1,
    }


@partial(jax.jit, static_argnums=0)
def filled(buffer: ReplayBuffer, items: Any) -> BufferState:
    return buffer.add(buffer.init(jax.tree.map(lambda x: x[0, 0], items)), items)


@partial(jax.jit, static_argnums=(0, 3), donate_argnums=1)
def run(buffer: ReplayBuffer, state: BufferState, key: jax.Array, steps: int) -> Any:
    def step(state: BufferState, index: jax.Array) -> tuple[BufferState, jax.Array]:
        state = buffer.add(state, transitions(1, index))
        state, batch = buffer.sample(state, jax.random.fold_in(key, index), BATCH_SIZE)
        # Every array is read, or XLA would leave its sampling out.
        error = sum(x.reshape(BATCH_SIZE, -1).sum(axis=1) for x in jax.tree.leaves(batch.items))
        return buffer.update_priorities(state, batch.index, error), (batch.weight * error).sum()

    return jax.lax.scan(step, state, jnp.arange(steps))


def microseconds_per_step(sampler: str, capacity: int, steps: int) -> float:
    """The median of several runs on a full buffer, after one that compiles."""
    buffer = ReplayBuffer(capacity, NUM_ENVS, sampler)
    state, seconds = filled(buffer, transitions(capacity // NUM_ENVS, 1)), []
    for key in jax.random.split(jax.random.key(0), 1 + REPEATS):
        start = time.perf_counter()
        state, _ = jax.block_until_ready(run(buffer, state, key, steps))
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:]) / steps * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=5000, help="steps in each timed run")
    parser.add_argument("--json", type=Path, metavar="PATH", help="save the results here too")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    print(f"Microseconds to add {NUM_ENVS} transitions, sample {BATCH_SIZE} and set priorities\n")
    print("| Sampler | Capacity {:,} | Capacity {:,} | Ratio |".format(*CAPACITIES))
    print("|---|---|---|---|")
    results = []
    for sampler in SAMPLERS:
        small, large = (microseconds_per_step(sampler, size, args.steps) for size in CAPACITIES)
        print(f"| `{sampler}` | {small:.1f} | {large:.1f} | {large / small:.2f} |", flush=True)
        for capacity, taken in zip(CAPACITIES, (small, large), strict=True):
            results.append({"sampler": sampler, "capacity": capacity, "us_per_step": taken})
    if args.json:
        report = {
            "jax": jax.__version__,
            "device": jax.devices()[0].device_kind,
            "machine": platform.machine(),
            "cores": os.cpu_count(),
            "num_envs": NUM_ENVS,
            "batch_size": BATCH_SIZE,
            "steps": args.steps,
            "results": results,
        }
        args.json.parent.mkdir(parents=True, exist_ok=True)
        args.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
