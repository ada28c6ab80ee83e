"""Time `scanrl.make_train` under a user's own `jit` and `vmap`, and print the result as JSON."""

import sys

import jax

import scanrl
from benchmarks.timing import report, time_function


def main(config: str, seeds: int, first_seed: int) -> None:
    """Its time includes one evaluation, which it cannot leave out."""
    train = scanrl.make_train(config, {"num_seeds": 1, "train.eval_interval": 0})
    metrics, times = time_function(
        lambda seed: train(jax.random.key(seed))[1], first_seed, seeds, lambda x: x["step"][0, -1]
    )
    report(times, metrics["step"][0, -1], metrics["eval_return"][:, -1].mean())


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
