"""The sides of a workload of `benchmarks.speed`: scanrl through each interface, and each peer.

A side is a function from a seed to a result, and runs in a process of its own.
"""

import json
import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import yaml

from benchmarks import peers
from benchmarks.arithmetic import flop_per_step
from benchmarks.measure import HERE, Result, machine, on_cpu, run_process, train_in
from benchmarks.timing import late_mean, steady_parts

Side = Callable[[int], Result]
OURS = "scanrl"
_DATA_STEPS = 20_000


def sides(
    workload: Result, folder: Path, place: Path, deadline: float | None = None
) -> dict[str, Side]:
    """`folder` is for the workload's files, and `place` for the peers and every side's cache."""
    ours, config, data = workload["scanrl"], folder / "config.yaml", {}
    if task := workload.get("random_play"):
        data = {"dataset": str(_random_play(task, folder / "play.npz"))}
        ours = ours | {"train": ours["train"] | data}
    if workload.get("teacher"):
        config.write_text(yaml.safe_dump(ours))
        train_in(folder / "teacher", config, "policy.type=ppo", "train.max_epochs=4")
        ours = ours | {"policy": ours["policy"] | {"teacher": str(folder / "teacher")}}
    config.write_text(yaml.safe_dump(ours))
    steps, seeds = ours.get("train", {}).get("total_timesteps"), ours.get("num_seeds", 1)

    def cache(name: str) -> Path:
        # XLA splits work by the threads that it has, which a cached program's key leaves out.
        return place.resolve() / "cache" / f"{name}, {machine()['cores']} cores"

    found: dict[str, Side] = {}
    for interface in workload.get("interfaces", ["command"]):
        name = OURS if interface == "command" else interface
        run = partial(_function, seeds)
        if interface != "make_train":
            run = partial(_run, interface, "pop_size" in ours)
        found[name] = partial(
            _noting_cache, partial(run, config, cache(name), deadline), cache(name)
        )
    for side in workload.get("peers", []):
        peer, _, setting = side.partition("/")
        name = f"{peer}, {setting}" if setting and on_cpu() else peer
        spec = workload[peer] | data | ({"steps": steps} if steps else {})
        if peer in ("rejax", "ajax", "jaxmarl"):
            spec["seeds"] = seeds
        env = peers.cached_in(cache(name)) | (_settings()[setting] if name != peer else {})
        found[name] = partial(
            _noting_cache, partial(peers.run, peer, place, spec, env), cache(name)
        )
    return found


def _settings() -> dict[str, dict[str, str]]:
    """Those that scanrl chooses for itself on a CPU, and that a peer may be faster with."""
    return {
        "one thread": peers.ONE_THREAD,
        "a device per core": {"PJRT_NPROC": "1", "JAX_NUM_CPU_DEVICES": str(machine()["cores"])},
    }


def _random_play(task: str, file: Path) -> Path:
    import gymnasium

    env, rows = gymnasium.make(task), []
    env.action_space.seed(0)
    obs, _ = env.reset(seed=0)
    for _ in range(_DATA_STEPS):
        action = env.action_space.sample()
        next_obs, reward, terminated, truncated, _ = env.step(action)
        rows.append((obs, action, reward, terminated, truncated, next_obs))
        obs = env.reset()[0] if terminated or truncated else next_obs
    names = ("obs", "action", "reward", "terminated", "truncated", "next_obs")
    np.savez(file, **dict(zip(names, zip(*rows, strict=True), strict=True)))  # type: ignore[arg-type]
    return file


def _written(cache: Path) -> set[float]:
    """When each program in a cache was compiled."""
    return {path.stat().st_mtime for path in cache.rglob("*-cache")}


def _noting_cache(side: Side, cache: Path, seed: int) -> Result:
    before, result = _written(cache), side(seed)
    return {"cached": _written(cache) == before} | result


def _run(
    interface: str, is_pbt: bool, config: Path, cache: Path, deadline: float | None, seed: int
) -> Result:
    """A run is timed by its rows of metrics.jsonl, but for the last, which is evaluated."""
    # Peers evaluate only at the end and log nothing. metrics.jsonl and the last save stay on.
    quiet = [] if is_pbt else ["train.eval_interval=0", "train.save_interval=0"]
    words = (f"seed={seed}", "log.backend=none", *quiet)
    env = {"XDG_CACHE_HOME": str(cache)}
    again: Result = {}
    while True:
        with tempfile.TemporaryDirectory() as folder:
            run = Path(folder, "run")
            result = train_in(run, config, *words, env=env, deadline=deadline, interface=interface)
            summary = json.loads((run / "summary.json").read_text())
            settings = yaml.safe_load((run / "config.yaml").read_text())
            rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
            ended = (run / "metrics.jsonl").stat().st_mtime
        members = len(result["returns"])
        marks = [(row["step"] * members, row["time"]) for row in rows if row["member"] == 0]
        parts = steady_parts(marks[:-1])
        untimed = marks[-1][1] - marks[-2][1]
        began = ended - untimed - sum(seconds for _, seconds in parts)
        # Evaluation compiles while training runs. If that took a core, the next run has it cached.
        if again or not any(began < moment < ended for moment in _written(cache)):
            break
        again = {key: result[key] for key in ("compile_s", "process_s", "peak_mib")}
    returns = [(row["step"], row.get("episode_return")) for row in rows]
    return {
        **{key: result[key] for key in ("compile_s", "process_s", "peak_mib")},
        **again,
        "parts": parts,
        "steps": summary["steps"],
        "return": statistics.fmean(x for x in result["returns"] if x is not None),
        "training_return": late_mean(returns, summary["steps"]),
        "mflop_per_step": flop_per_step(summary["algorithm"], settings, summary["spaces"]) / 1e6,
    }


def _function(seeds: int, config: Path, cache: Path, deadline: float | None, seed: int) -> Result:
    words = [sys.executable, "-m", "benchmarks.run_function", config, seeds, seed]
    env = peers.cached_in(cache) | {"PYTHONPATH": str(HERE.parent)}
    out, process = run_process(words, env, deadline)
    return json.loads(out.splitlines()[-1]) | process
