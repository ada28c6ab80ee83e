"""The workloads of `benchmarks.speed`, from the files in this folder.

A file has a `title`, scanrl's config, and the arguments of each peer's script, which is also given
scanrl's budget and number of seeds. `peers` lists those that are timed, each as `NAME` or
`NAME/SETTING`, and `other_peers` those that only `--all-peers` adds. Each of `variants` is another
workload: the file, with some values replaced.
"""

from pathlib import Path

import yaml

from benchmarks.measure import Result

_FILES = (
    *("ppo-1", "ppo-minatar", "ppo-rnn", "dqn", "pqn", "sac", "td3", "flashsac", "iql"),
    *("mappo-rnn", "ppo-selfplay"),
    *("mappo", "alphazero", "pbt", "gym-cartpole", "gym-dqn", "gym-sac", "ppo-pong", "dqn-pong"),
    *("ppo-brax", "playground-cheetah", "ant-50m"),
    *("r2d2", "her", "iqn", "distill"),
)


def merged(base: Result, changes: Result) -> Result:
    return base | {
        key: merged(base.get(key, {}), value) if isinstance(value, dict) else value
        for key, value in changes.items()
    }


def workloads(on_accelerator: bool) -> dict[str, Result]:
    """By name. Those that only an accelerator runs come last."""
    found: dict[str, Result] = {}
    for file in _FILES:
        base = yaml.safe_load(Path(__file__).with_name(f"{file}.yaml").read_text("utf-8"))
        variants = {file: {}} | base.pop("variants", {})
        found |= {name: merged(base, changes) for name, changes in variants.items()}
    usual = {name: x for name, x in found.items() if not x.get("accelerator_only")}
    return usual | found if on_accelerator else usual
