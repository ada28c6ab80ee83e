"""Run the IPPO script of a clone of JaxMARL, and print the measurements as JSON."""

import json
import runpy
import sys
import time
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.experimental
import yaml

SCRIPT = Path("baselines", "IPPO", "ippo_ff_mpe.py")


def main(first_seed: int, clone: str, config: dict[str, Any]) -> None:
    # Like every peer, it logs nothing: the script would call the host after each rollout.
    sys.modules["wandb"] = mock.Mock()
    vars(jax.experimental)["io_callback"] = lambda *args: None
    script = Path(clone, SCRIPT)
    usual = yaml.safe_load((script.parent / "config" / f"{script.stem}.yaml").read_text())
    train = runpy.run_path(str(script))["make_train"](config := usual | config)
    key, began = jax.random.PRNGKey(first_seed), time.perf_counter()
    compiled = jax.jit(train).lower(key).compile()
    compiled_at = time.perf_counter()
    returns = jax.block_until_ready(compiled(key))["metrics"]["returned_episode_returns"]
    agents = config["NUM_ACTORS"] // config["NUM_ENVS"]  # by which its logger multiplies
    result = {
        "compile_s": compiled_at - began,
        "train_s": time.perf_counter() - compiled_at,
        "steps": config["NUM_UPDATES"] * config["NUM_STEPS"] * config["NUM_ENVS"],
        "return": float(returns[-10:].mean()) / agents,
        "versions": {"jax": jax.__version__},
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
