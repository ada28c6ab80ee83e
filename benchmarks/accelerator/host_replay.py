"""Compile DQN on 84×84×4 frames for an H100, and show which memory holds its replay.

python -m benchmarks.accelerator.host_replay [CASE ...]
"""

import argparse

from benchmarks import peers
from benchmarks.accelerator.__main__ import compile_with, install
from benchmarks.measure import HERE, Result, Results
from benchmarks.tables import show

_ENV = {"task": f"{HERE.parent / 'tests' / 'run' / 'frames.py'}:Frames", "num_envs": 4}
_PBT = {
    "defaults": [{"/agent@target_workflow": "dqn"}, {"/env": "gymnax/cartpole"}],
    "workflow_cls": "pbt",
    "pop_size": 4,
    "copy_buffer": True,
    "search_space": {"lr": {"low": 1e-5, "high": 1e-3}},
}


def case(device: str, capacity: int, pbt: bool = False) -> Result:
    agent = {
        "policy": {"model_cfg": {"hidden_sizes": [64]}},
        "buffer": {"capacity": capacity, "storage": {"device": device}},
        "train": {"total_timesteps": 10**7, "max_rollout_steps": 1, "batch_size": 32},
    }
    alone = {"defaults": [{"/agent": "dqn"}, {"/env": "gymnax/cartpole"}], **agent}
    config = _PBT | {"target_workflow": agent} if pbt else alone
    return {"config": config | {"env": _ENV}, "cards": 2 if pbt else 1}


CASES = {
    "auto-1M": case("auto", 10**6),
    "cpu-1M": case("cpu", 10**6),
    "cpu-4M": case("cpu", 4 * 10**6),
    "cpu-1M-pbt": case("cpu", 10**6, pbt=True),
}
_COLUMNS = {
    "device_mib": "Card: state, MiB",
    "scratch_mib": "Card: training's scratch",
    "most_scratch_mib": "Card: most scratch",
    "host_mib": "Host: state",
    "host_scratch_mib": "Host: scratch",
    "buffer_copies": "Copies of the buffer",
    "launches": "Launches",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}")
    names = parser.parse_args().cases or list(CASES)
    if unknown := set(names) - CASES.keys():
        parser.error(f"no case {', '.join(unknown)}; choose from {', '.join(CASES)}")
    install(folder := peers.FOLDER.resolve() / "h100")
    results = Results(HERE / "results" / "host_replay.json")
    for name in names:
        results.put(name, compile_with("host_replay", folder, CASES[name]))
    rows = [
        [f"`{name}`", *(f"{results.entries[name][key]:,.0f}" for key in _COLUMNS)]
        for name in CASES
        if name in results.entries
    ]
    show("host replay", results.path, ["Case", *_COLUMNS.values()], rows)


if __name__ == "__main__":
    main()
