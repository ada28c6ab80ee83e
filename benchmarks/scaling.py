"""How time and memory grow with cores, members, buffer size and the length of a run.

python -m benchmarks.scaling [cores members overhead length]
"""

import argparse
from pathlib import Path
from statistics import median

from benchmarks.measure import HERE, Result, Results, products, train
from benchmarks.tables import show

# The work of the `ppo-16` workload, for fewer steps.
_PPO = ("ppo/cartpole", "policy.update_epochs=4", "train.eval_interval=0", "train.save_interval=0")


def cores() -> list[Result]:
    """Medians of three repeats, which alternate."""
    found: dict[int, list[tuple[float, float]]] = {1: [], 2: []}
    for count in (1, 2) * 3:
        sizes = ["num_seeds=16", "train.total_timesteps=51_200", f"cluster.num_devices={count}"]
        found[count].append((train(*_PPO, *sizes)["steps_per_s"], products(count, 128, 64)))
    one, two = ([median(column) for column in zip(*found[n], strict=True)] for n in (1, 2))
    return [
        {"Work": work, "One core": round(a), "Two cores": round(b), "Gain": f"{b / a:.2f}×"}
        for work, a, b in zip(
            ("PPO, 16 seeds, steps/s", "Products, GFLOP/s"), one, two, strict=True
        )
    ]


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
        costs = {"Saving": result["save_s"], "Evaluating": result["eval_s"]}
        costs["Logging"] = result["log_s"]
        costs["Together"] = sum(costs.values())
        shares = {name: f"{seconds / result['process_s']:.1%}" for name, seconds in costs.items()}
        name = config + ", full 1M buffer" * bool(overrides)
        rows.append({"Config": name, "Process s": round(result["process_s"], 1), **shares})
    return rows


def length() -> list[Result]:
    rows, uncached = [], {"JAX_ENABLE_COMPILATION_CACHE": "false"}  # so that both runs compile
    for steps in (100_000, 1_000_000):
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
        show(name, args.out, list(rows[0]), [list(row.values()) for row in rows])


if __name__ == "__main__":
    main()
