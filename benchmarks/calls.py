"""The waits that are calls in Python. Prints the first call's seconds, and the later ones' median.

`predict` runs in SB3's own environment, so each function imports its own library.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable

import numpy as np

_SEARCHED = "ppo/cartpole"


def _timed(call: Callable[[int], object], later: int) -> list[float]:
    seconds = []
    for number in range(1 + later):
        began = time.perf_counter()
        call(number)
        seconds.append(time.perf_counter() - began)
    return [seconds[0], statistics.median(seconds[1:])]


def _acting(act: Callable[[np.ndarray], object], count: int) -> list[float]:
    """On CartPole's observations, up to an action that NumPy can read."""
    batch = np.random.default_rng(0).uniform(-0.2, 0.2, (count, 4)).astype(np.float32)
    obs = batch[0] if count == 1 else batch
    return _timed(lambda _: np.asarray(act(obs)), 2000 if count == 1 else 100)


def policy(count: int) -> list[float]:
    import scanrl

    return _acting(scanrl.load_policy("runs/small"), count)


def predict(count: int) -> list[float]:
    """SB3's default networks are those of `ppo/cartpole`: 64×64, with tanh."""
    from stable_baselines3 import PPO

    model = PPO("MlpPolicy", "CartPole-v1", device="cpu")
    return _acting(lambda obs: model.predict(obs, deterministic=True)[0], count)


def trial() -> list[float]:
    import scanrl

    return _timed(lambda n: scanrl.train(_SEARCHED, {"train.lr": (n + 1) * 2e-4}), 3)


def trials(count: int) -> list[float]:
    """For each trial of a batch, as examples/optuna_search.py trains one."""
    import jax

    import scanrl

    train = scanrl.make_train(_SEARCHED)

    @jax.jit
    @jax.vmap
    def scores(seed: jax.Array, lr: jax.Array) -> jax.Array:
        _, metrics = train(jax.random.key(seed), {"lr": lr})
        return metrics["eval_return"][-1]

    seeds, rates = np.arange(count), np.geomspace(1e-4, 3e-3, count)
    return [x / count for x in _timed(lambda n: scores(seeds + n * count, rates).tolist(), 1)]


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*map(int, sys.argv[2:]))))
