"""How time and memory grow with cores, members, buffer size and the length of a run.

python -m benchmarks.scaling [cores members overhead length]
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from benchmarks.measure import HERE, Result, Results, print_table, train

_PPO = ("ppo/cartpole", "train.eval_interval=0", "train.save_interval=0")
_PRODUCTS = """
import time, jax, jax.numpy as jnp
x, w = jnp.ones((128, 64)), jnp.eye(64)
run = jax.jit(lambda x, w, n: jax.lax.fori_loop(0, n, lambda _, x: x @ w, x))
run(x, w, 1).block_until_ready()
input("ready\\n")
began = time.perf_counter()
run(x, w, 200_000).block_until_ready()
print(200_000 * 2 * 128 * 64 * 64 / (time.perf_counter() - began) / 1e9)
"""


def products(processes: int) -> float:
    """GFLOP/s of plain matrix products of PPO's size, in several processes at once."""
    words, env = [sys.executable, "-c", _PRODUCTS], os.environ | {"PJRT_NPROC": "1"}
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


def cores() -> list[Result]:
    rows = []
    for count in (1, 2):
        sizes = ["num_seeds=16", "train.total_timesteps=150_000", f"cluster.num_devices={count}"]
        rate, gflops = train(*_PPO, *sizes)["steps_per_s"], products(count)
        rows.append(
            {"Cores": count, "PPO steps/s": round(rate), "Products, GFLOP/s": round(gflops)}
        )
    return rows


def members() -> list[Result]:
    rows = []
    for count in (16, 160):
        result = train(*_PPO, f"num_seeds={count}", "train.total_timesteps=51_200")
        rows.append(
            {
                "Members": count,
                "Seconds per member": round(result["train_s"] / count, 3),
                "Peak MiB per member": round(result["peak_mib"] / count, 1),
            }
        )
    return rows


def overhead() -> list[Result]:
    full = ("env.num_envs=64", "train.total_timesteps=2_000_000", "buffer.capacity=1_000_000")
    rows = []
    for config, *overrides in (
        ("ppo/cartpole",),
        ("dqn/cartpole",),
        ("sac/pendulum",),
        ("sac/pendulum", *full, "policy.updates_per_epoch=4", "train.save_interval=1000"),
    ):
        result = train(config, *overrides)
        shares = {
            name: f"{result[key] / result['process_s']:.1%}"
            for name, key in (("Saving", "save_s"), ("Evaluating", "eval_s"), ("Logging", "log_s"))
        }
        name = config + ", full 1M buffer" * bool(overrides)
        rows.append({"Config": name, "Process s": round(result["process_s"], 1), **shares})
    return rows


def length() -> list[Result]:
    rows, uncached = [], {"JAX_ENABLE_COMPILATION_CACHE": "false"}  # so that both runs compile
    for steps in (500_000, 5_000_000):
        result = train("ppo/cartpole", f"train.total_timesteps={steps}", env=uncached)
        rows.append({"Steps": steps, "Peak MiB": round(result["peak_mib"])})
    return rows


PARTS = {part.__name__: part for part in (cores, members, overhead, length)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; default: all")
    parser.add_argument("--out", type=Path, default=HERE / "results" / "scaling.json")
    args = parser.parse_args()
    if unknown := set(args.parts) - PARTS.keys():
        parser.error(f"no part {', '.join(unknown)}; choose from {', '.join(PARTS)}")
    for name in args.parts or PARTS:
        rows = PARTS[name]()
        Results(args.out).put(name, {"rows": rows})
        print_table(list(rows[0]), [list(row.values()) for row in rows])
        print()


if __name__ == "__main__":
    main()
