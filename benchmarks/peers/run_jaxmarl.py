"""Run a baseline script of a clone of JaxMARL, and print the measurements as JSON."""

import json
import runpy
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.experimental
import numpy as np
from jaxmarl.environments.overcooked import overcooked_layouts
from omegaconf import OmegaConf

from benchmarks.timing import report, time_function


def main(
    first_seed: int,
    seeds: int,
    steps: int,
    clone: str,
    config: dict[str, Any],
    script: str = "IPPO/ippo_ff_mpe.py",
    settings: str = "ippo_ff_mpe.yaml",
) -> None:
    # Like every peer, it logs nothing: the script would call the host after each rollout.
    sys.modules["wandb"] = mock.Mock()
    vars(jax.experimental)["io_callback"] = lambda *args: None
    vars(jax.debug)["callback"] = lambda *args: None
    file = Path(clone, "baselines", script)
    usual: Any = OmegaConf.to_container(OmegaConf.load(file.parent / "config" / settings))
    config = usual | config | {"TOTAL_TIMESTEPS": steps}
    if layout := config["ENV_KWARGS"].get("layout"):  # which the script's `main` looks up
        config["ENV_KWARGS"] = {"layout": overcooked_layouts[layout]}
    train = runpy.run_path(str(file))["make_train"](config)
    done = config["NUM_UPDATES"] * config["NUM_STEPS"] * config["NUM_ENVS"]
    result, times = time_function(
        lambda seed: train(jax.random.PRNGKey(seed)), first_seed, seeds, lambda _: done
    )
    if "metrics" not in result:  # it gives them only to its logger
        return report(times, done, None)
    returns = result["metrics"]["returned_episode_returns"]
    if config["ENV_NAME"].startswith("MPE"):  # whose logger multiplies by the number of agents
        returns /= config["NUM_ACTORS"] // config["NUM_ENVS"]
    parts = np.array_split(np.asarray(returns), min(20, returns.shape[1]), axis=1)
    curve = [float(part.mean()) for part in parts]
    report(times | {"curve": curve}, done, None, returns[:, 3 * returns.shape[1] // 4 :].mean())


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
