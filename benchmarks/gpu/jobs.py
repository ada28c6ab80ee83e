"""What the report runs."""

import copy
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from benchmarks.gpu.turns import Job
from benchmarks.measure import HERE

_TRAINED = (
    *("ppo/cartpole", "dqn/cartpole", "pqn/cartpole", "sac/pendulum", "td3/pendulum"),
    *("ppo_rnn/memory_chain", "pbt/ppo_cartpole", "flashsac/pendulum"),
    *("mappo/simple_spread", "alphazero/tic_tac_toe"),
)
# A workload of `benchmarks.speed`, its seeds, and the steps that its peer is timed over.
_BESIDE = {
    "ant-50m": ("ant-50m", 1, 1_310_720),
    "ppo-brax": ("ppo-brax", 1, 409_600),
    "ppo-2048": ("ppo-1", 2048, 30_720),
    "ppo-1": ("ppo-1", 1, 51_200),
    "ppo-minatar-300": ("ppo-minatar", 300, 81_920),
    "ppo-minatar": ("ppo-minatar", 1, 491_520),
    "dqn": ("dqn", 1, 50_000),
    "sac": ("sac", 1, 2400),
}
_LARGE = ("large/cheetah", "large/breakout")
_GRAPHS = "--xla_gpu_enable_command_buffer=+WHILE,+CONVOLUTION --xla_gpu_graph_min_graph_size=1"
_SMALL_AND_WIDE = ("ppo-1", "ppo-2048")
# Each arm's change, and the workloads that it is tried on.
_ARMS: dict[str, tuple[dict[str, Any], tuple[str, ...]]] = {
    "without unrolling": ({"without": "unrolling"}, ("large/cheetah",)),
    "loops as graphs": ({"flags": _GRAPHS}, ("ppo-brax", *_SMALL_AND_WIDE)),
    "without batch_last": ({"without": "batch_last"}, ("ppo-brax",)),
    "without the stock": ({"without": "stock"}, ("ppo-brax",)),
    "without stages": ({"without": "stages"}, ("ppo-brax",)),
    "bfloat16": ({"overrides": ["train.precision=bfloat16"]}, ("ppo-2048", "large/breakout")),
    "deterministic": ({"overrides": ["cluster.deterministic=true"]}, (*_SMALL_AND_WIDE, "dqn")),
    "unrolled graphs": (
        {"flags": f"{_GRAPHS} --xla_gpu_command_buffer_unroll_loops=true"},
        ("dqn", "ppo-1"),
    ),
    "no autotuning": ({"flags": "--xla_gpu_autotune_level=0"}, ("ppo-2048",)),
    "no fusion autotuning": (
        {"flags": "--xla_gpu_experimental_enable_fusion_autotuner=false"},
        ("ppo-2048",),
    ),
    "no latency model": (
        {"flags": "--xla_gpu_enable_analytical_sol_latency_estimator=false"},
        ("ppo-2048",),
    ),
    "no Triton products": ({"flags": "--xla_gpu_enable_triton_gemm=false"}, _SMALL_AND_WIDE),
    "without scan": ({"without": "scan"}, _SMALL_AND_WIDE),
    "without packing": ({"without": "packing"}, _SMALL_AND_WIDE),
    "without grids": ({"without": "grids"}, ("ppo-minatar",)),
    "host replay": ({"overrides": ["buffer.storage.device=cpu"]}, ("dqn",)),
}
_TRIAL_ENVS = 8


def jobs(kit: Path, is_trial: bool) -> list[Job]:
    """Those that compile longest are first. A trial has the same jobs at sizes that suit a CPU."""
    timed = list(_timed(kit, is_trial))
    physics = [job for job in timed if any(x in job.name for x in ("cheetah", "ant-", "brax"))]
    checks = list(_checks(is_trial))
    return [checks[0], *physics, *checks[1:], *(job for job in timed if job not in physics)]


def _checks(is_trial: bool) -> Iterator[Job]:
    yield Job(
        "tests", ["-m", "pytest", "-q", "-n", "1" if is_trial else "5", "-m", "any_device"], {}
    )
    module, seeds = ["-m", "benchmarks.gpu.runs"], f"num_seeds={2 if is_trial else 8}"
    for exact in ("false", "true"):
        words = ["train.save_interval=10", f"cluster.deterministic={exact}"]
        yield Job(
            f"resume, deterministic={exact}", [*module, "resumed", "ppo/cartpole", *words], {}
        )
    brief = ["train.max_epochs=2"] if is_trial else []
    for config in _TRAINED:
        words = [seeds, *brief]
        if config.startswith("pbt"):
            words = ["num_iters=2", "workflow_steps_per_iter=1", "pop_size=2"] if is_trial else []
        yield Job(f"train {config}", [*module, "trained", config, *words], {})
    for config, precision in (
        ("ppo/cartpole", "bfloat16"),
        ("quick/breakout", "float32"),
        ("quick/breakout", "bfloat16"),
    ):
        words = [config, seeds, *brief, f"train.precision={precision}"]
        yield Job(f"train {config}, {precision}", [*module, "trained", *words], {})


def _timed(kit: Path, is_trial: bool) -> Iterator[Job]:
    configs = {name: {"defaults": [f"/{name}"]} for name in _LARGE}
    peers = []
    for name, (file, seeds, steps) in _BESIDE.items():
        spec = yaml.safe_load((HERE / "workloads" / f"{file}.yaml").read_text())
        seeds = min(seeds, 2) if is_trial else seeds
        configs[name] = spec["scanrl"] | {"num_seeds": seeds}
        peers.append(_peer(name, copy.deepcopy(spec), seeds, steps, kit, is_trial))

    def ours(name: str, arm: str = "", flags: str = "", **change: Any) -> Job:
        sizes = [f"env.num_envs={_TRIAL_ENVS}", "train.max_rollout_steps=8", "train.batch_size=32"]
        overrides = [*change.get("overrides", ()), *(sizes if is_trial else ())]
        given = {"config": configs[name], "overrides": overrides, "without": change.get("without")}
        words = [
            "-m",
            "benchmarks.gpu.time_scanrl",
            json.dumps(given | {"seconds": 0.1 if is_trial else 0.7}),
        ]
        return Job(f"{name}: {arm or 'scanrl'}", words, {"XLA_FLAGS": flags} if flags else {})

    yield from map(ours, configs)
    yield from peers
    for arm, (change, names) in _ARMS.items():
        yield from (ours(name, arm, **change) for name in names)


def _peer(
    name: str, spec: dict[str, Any], seeds: int, steps: int, kit: Path, is_trial: bool
) -> Job:
    module = ["-m", "benchmarks.gpu.time_peer"]
    if "brax" in spec:
        given = {key: x for key, x in spec["brax"].items() if key != "also"}
        given["config"] |= {"num_timesteps": steps}
        if is_trial:
            sizes = {"num_envs": _TRIAL_ENVS, "batch_size": _TRIAL_ENVS, "num_minibatches": 2}
            given["config"] |= sizes | {"num_timesteps": 640}
        return Job(f"{name}: Brax", [*module, "brax", json.dumps(given)], {})
    theirs = spec.get("rejax") or spec["rejax_counted"]
    config = theirs["config"] | {"total_timesteps": steps // 10 if is_trial else steps}
    given = {"algorithm": theirs["algorithm"], "seeds": seeds, "config": config}
    path = f"{kit / 'rejax'}:{kit / 'packages'}"
    return Job(f"{name}: Rejax", [*module, "rejax", json.dumps(given)], {"PYTHONPATH": path})
