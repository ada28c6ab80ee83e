"""What the report runs."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.gpu.turns import Job
from benchmarks.measure import HERE, Result
from benchmarks.workloads import merged, workloads

_TRAINED = (
    *("ppo/cartpole", "dqn/cartpole", "pqn/cartpole", "sac/pendulum", "td3/pendulum"),
    *("ppo_rnn/memory_chain", "pbt/ppo_cartpole", "flashsac/pendulum"),
    *("mappo/simple_spread", "alphazero/tic_tac_toe"),
)
# Workloads of `benchmarks.speed`, and the steps that each one's peer is timed over.
_BESIDE = {
    "ant-50m": 1_310_720,
    "ppo-brax": 409_600,
    "ppo-2048": 30_720,
    "ppo-1": 51_200,
    "ppo-minatar-300": 81_920,
    "ppo-minatar": 491_520,
    "dqn": 50_000,
    "pqn-minatar": 409_600,
    "sac": 2400,
    "td3-256": 2400,
    "large/cheetah": 3_932_160,
    "large/walker": 3_932_160,
}
_ALONE = ("large/breakout", "ppo-rnn")
_PHYSICS = ("large/cheetah", "large/walker", "ant-50m", "ppo-brax")
# Brax's trainer, for the work of `large/cheetah`.
_PLAYGROUND = {
    "algorithm": "ppo",
    "suite": "playground",
    "network": {
        "policy_hidden_layer_sizes": [256, 256],
        "value_hidden_layer_sizes": [256, 256],
        "activation": "swish",
    },
    "config": {
        "num_envs": 2048,
        "unroll_length": 30,
        "batch_size": 1024,
        "num_minibatches": 32,
        "num_updates_per_batch": 16,
        "discounting": 0.995,
        "max_grad_norm": 1.0,
        "normalize_observations": True,
        "learning_rate": 1e-3,
    },
}
_GRAPHS = "--xla_gpu_enable_command_buffer=+WHILE,+CONVOLUTION --xla_gpu_graph_min_graph_size=1"
_SMALL_AND_WIDE = ("ppo-1", "ppo-2048")
# Each arm's change, and the workloads that it is tried on.
_ARMS: dict[str, tuple[dict[str, Any], tuple[str, ...]]] = {
    "without unrolling": ({"without": "unrolling"}, ("large/cheetah",)),
    "loops as graphs": ({"flags": _GRAPHS}, ("ppo-brax", *_SMALL_AND_WIDE)),
    "without batch_last": ({"without": "batch_last"}, ("ppo-brax",)),
    "without the stock": ({"without": "stock"}, ("ppo-brax",)),
    "without stages": ({"without": "stages"}, ("ant-50m",)),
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
    timed = [job._replace(is_long=job.name.startswith(_PHYSICS)) for job in _timed(kit, is_trial)]
    return sorted([*timed, *_checks(is_trial)], key=lambda job: not job.is_long)


def _checks(is_trial: bool) -> Iterator[Job]:
    for path in sorted((HERE.parent / "tests").rglob("test_*.py")):
        if "mark.any_device" in path.read_text("utf-8"):
            words = ["-m", "pytest", "-q", "-m", "any_device", str(path)]
            yield Job(f"tests {path.stem.removeprefix('test_')}", words, {})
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
    for config in () if is_trial else ("large/ant", "large/breakout"):
        words = [*module, "trained", config, "num_seeds=3", "train.eval_interval=0"]
        yield Job(f"train {config}", words, {}, is_long=True)
    for config, precision in (
        ("ppo/cartpole", "bfloat16"),
        ("quick/breakout", "float32"),
        ("quick/breakout", "bfloat16"),
    ):
        words = [config, seeds, *brief, f"train.precision={precision}"]
        yield Job(f"train {config}, {precision}", [*module, "trained", *words], {})


def _timed(kit: Path, is_trial: bool) -> Iterator[Job]:
    known = _workloads()
    configs = {name: known[name]["scanrl"] for name in (*_BESIDE, *_ALONE)}
    if is_trial:
        configs = {k: x | {"num_seeds": min(x.get("num_seeds", 1), 2)} for k, x in configs.items()}

    def ours(name: str, arm: str = "", flags: str = "", **change: Any) -> Job:
        sizes = [f"env.num_envs={_TRIAL_ENVS}", "train.max_rollout_steps=8", "train.batch_size=32"]
        overrides = [*change.get("overrides", ()), *(sizes if is_trial else ())]
        given = {"config": configs[name], "overrides": overrides, "without": change.get("without")}
        words = [
            "-m",
            "benchmarks.gpu.time_scanrl",
            json.dumps(given | {"seconds": 0.1 if is_trial else 0.3}),
        ]
        # A shared cache would hand it the kernels that were chosen without its flags.
        env = {"XLA_FLAGS": flags, "XDG_CACHE_HOME": str(kit / arm)} if flags else {}
        return Job(f"{name}: {arm or 'scanrl'}", words, env)

    for name, config in configs.items():
        yield ours(name)
        if name in _BESIDE:
            yield _peer(name, known[name], config.get("num_seeds", 1), kit, is_trial)
    for arm, (change, names) in _ARMS.items():
        yield from (ours(name, arm, **change) for name in names)


def _workloads() -> dict[str, Result]:
    cheetah = {"defaults": ["/large/cheetah"]}
    walker = cheetah | {"env": {"task": "WalkerWalk"}}
    return workloads(on_accelerator=True) | {
        "large/breakout": {"scanrl": {"defaults": ["/large/breakout"]}},
        "large/cheetah": {"scanrl": cheetah, "brax": _PLAYGROUND | {"task": "CheetahRun"}},
        "large/walker": {"scanrl": walker, "brax": _PLAYGROUND | {"task": "WalkerWalk"}},
    }


def _peer(name: str, spec: Result, seeds: int, kit: Path, is_trial: bool) -> Job:
    module, steps = ["-m", "benchmarks.gpu.time_peer"], _BESIDE[name]
    if "brax" in spec:
        given = merged(spec["brax"], {"steps": steps})
        if is_trial:
            sizes = {"num_envs": _TRIAL_ENVS, "batch_size": _TRIAL_ENVS, "num_minibatches": 2}
            given = merged(given, {"config": sizes, "steps": 1920})
        return Job(f"{name}: Brax", [*module, "brax", json.dumps(given)], {})
    budget = {"total_timesteps": steps // 10 if is_trial else steps}
    given = merged(spec["rejax"], {"seeds": seeds, "config": budget})
    path = f"{kit / 'rejax'}:{kit / 'packages'}"
    return Job(f"{name}: Rejax", [*module, "rejax", json.dumps(given)], {"PYTHONPATH": path})
