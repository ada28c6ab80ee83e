"""Compile a peer's training, wait for a turn, and print its steps a second. None is evaluated."""

import json
import sys
import time
from typing import Any

import jax

from benchmarks.gpu.turns import end_with, wait_for_turn


def rejax(algorithm: str, seeds: int, config: dict[str, Any]) -> None:
    from benchmarks.peers.run_rejax import create

    algo = create(algorithm, config).replace(eval_callback=lambda *_: ())

    keys = jax.random.split(jax.random.PRNGKey(0), seeds)
    mapped = jax.vmap if seeds > 1 else lambda function: function
    began = time.process_time()
    first = jax.jit(mapped(algo.init_state))(keys if seeds > 1 else keys[0])
    go_on = jax.jit(mapped(lambda state: algo.train(train_state=state)[0]))
    jax.block_until_ready(go_on(first))
    compile_s = time.process_time() - began
    wait_for_turn()
    began = time.perf_counter()
    last = jax.block_until_ready(go_on(first))
    rate = int(last.global_step.sum()) / (time.perf_counter() - began)
    end_with({"steps_per_s": rate, "compile_cpu_s": compile_s})


def brax(**spec: Any) -> None:
    from benchmarks.peers import run_brax

    began = 0.0

    def after_part(number: int) -> None:
        """The first two parts may compile."""
        nonlocal began
        if number == 2:
            wait_for_turn()
            began = time.perf_counter()
        if number == run_brax.PARTS:
            steps = spec["steps"] * (number - 2) / number
            end_with({"steps_per_s": steps / (time.perf_counter() - began)})

    run_brax.main(0, **spec, after_part=after_part)


if __name__ == "__main__":
    {"rejax": rejax, "brax": brax}[sys.argv[1]](**json.loads(sys.argv[2]))  # type: ignore[operator]
