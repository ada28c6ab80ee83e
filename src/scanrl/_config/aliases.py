"""What configs written for Hydra, RLightning and EvoRL say, and what it means here."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from scanrl._config import syntax
from scanrl._config.merge import merge
from scanrl._core.errors import brief, log
from scanrl._core.options.base import BaseConfig
from scanrl._core.options.data import (
    Data,
    Key,
    Text,
    as_list,
    at,
    children,
    entries,
    is_null,
    nested,
    source_of,
    text_of,
    to_int,
    with_value,
    without,
)
from scanrl._core.options.declare import option
from scanrl._core.options.problems import MOUNT, Problems
from scanrl._core.options.validate import REFUSED, build

_APART = "use policy.rollout_mode=async and cluster.placement.strategy to act on other devices"
_WITH_LEARNER = "the buffer is with its learner; buffer.storage.device=cpu keeps it in host memory"
_SPLIT = "use cluster.train_worker_num to split a member over devices"
_DEVICES = "use cluster.num_devices to choose how many devices to use"
_EVAL = "use cluster.eval_worker_num for the devices that act, with policy.rollout_mode=async"
# By the reason for refusing them, each with its counterpart here.
REFUSED_KEYS = {
    "only places Ray actors, and there are none": {
        "env.num_cpus": "use cluster.num_devices, or env.num_workers for Gymnasium's processes",
        "env.num_gpus": _DEVICES,
        "env.policy_setup": "one policy acts in all of a member's environments",
        "buffer.node_affinity_env": "use buffer.storage.type",
        "buffer.node_affinity_train": "use buffer.storage.type",
        "policy.backend": "the backend is always JAX",
        "policy.train_num_gpus": _SPLIT,
        "policy.eval_num_gpus": _EVAL,
        "policy.router_type": "environments are split evenly over cluster.eval_worker_num devices",
        "cluster.ray_address": "use cluster.coordinator_address",
        "cluster.train_each_gpu_num": _SPLIT,
        "cluster.eval_each_gpu_num": _EVAL,
        "cluster.buffer_worker_num": "use cluster.train_worker_num to split a member's buffer",
        "cluster.remote_train": "use cluster.coordinator_address to train on several hosts",
        "cluster.remote_eval": _APART,
        "cluster.remote_storage": _WITH_LEARNER,
        "cluster.remote_env": "use env.num_workers to step Gymnasium's tasks in other processes",
        "cluster.enable_offload": "only replay leaves the device, with buffer.storage.device=cpu",
    },
    "is another kit's key": {
        "hydra": "use log.log_dir and log.name to place a run",
        "engine": "there is one engine, and policy.type chooses the algorithm",
        "env.env_name": "use env.task",
        "env.env_type": "use env.backend",
        "enable_jit": "set JAX_DISABLE_JIT=1 in the environment to step through the code",
        "output_dir": "use log.log_dir and log.name",
        "checkpoint": "use train.save_interval, which counts epochs",
        "checkpoint.max_to_keep": "older ones are always removed; use train.keep_interval",
        "num_eval_envs": "all of train.eval_episodes run at once",
        "rollout_length": "use train.max_rollout_steps",
        "minibatch_size": "use train.batch_size",
        "reuse_rollout_epochs": "use policy.update_epochs",
        "discount": "use policy.gamma",
        "clip_epsilon": "use policy.clip_eps",
        "normalize_gae": "use policy.normalize_advantage",
        "loss_weights": "use policy.entropy_coeff, or edit the loss in a copy of the algorithm",
        "optimizer": "use train.lr and policy.optim_cfg",
        "agent_network": "use policy.model_cfg",
    },
}
KWARGS = "policy_kwargs"  # RLightning's home for an algorithm's own options
_RECORDERS, _CONSOLE = "recorders", "log"  # EvoRL's loggers, and the one that only prints
# A value of RLightning's, and ours for it.
_VALUES: dict[Key, tuple[str, str]] = {
    ("log", "level"): ("warining", "WARNING"),
    ("train", "eval_interval"): ("-1", "0"),
    ("train", "save_interval"): ("-1", "0"),
}
# EvoRL's classes that select as pbt.py does, each with the algorithm that it is tied to.
_PLAIN_PBT = {
    "pbt": "",
    "pbtworkflow": "",
    "pbtworkflowtemplate": "",
    "pbtparamppoworkflow": "ppo",
    "pbtparamsacworkflow": "sac",
}
# These arrange EvoRL's two evaluations, where here there is one.
_IDLE = (
    ("num_eval_envs",),
    ("eval_interval",),
    (MOUNT, "num_eval_envs"),
    (MOUNT, "eval_episodes"),
)


def explain_key(key: str) -> str | None:
    """Why a key of another kit is refused."""
    key = re.sub(r"^env\.\d+", "env", key.removeprefix(f"{MOUNT}."))
    return next((f"{why}: {keys[key]}." for why, keys in REFUSED_KEYS.items() if key in keys), None)


def home_of(key: Sequence[str]) -> list[str]:
    """A dotted key's parts, once `with_our_keys` has moved it."""
    if list(key) == [_RECORDERS]:
        return ["log", "backend"]
    return [name for i, name in enumerate(key) if (*key[i - 1 : i], name) != ("policy", KWARGS)]


def with_our_keys(layer: Data, problems: Problems) -> Data:
    """Move other kits' keys and values. Do so in each layer, so that later ones override them."""
    layer = dict(entries(layer))
    if entries(layer.get(MOUNT)):
        layer[MOUNT] = with_our_keys(layer[MOUNT], problems)
    kwargs = at(layer, "policy", KWARGS)
    if kwargs is not None and (is_null(kwargs) or isinstance(kwargs, dict)):
        theirs = {name: name.origin for name in entries(kwargs)}
        for name in (name for name in layer["policy"] if name in theirs):
            message = f"is also under {KWARGS} ({theirs[name]}). Keep one."
            problems.add(f"policy.{name}", message, name.origin)
        layer["policy"] = without(layer["policy"], KWARGS) | entries(_lifted(kwargs))
    if source := next((name for name in layer if name == _RECORDERS), None):
        if at(layer, "log", "backend") is not None:
            problems.add(_RECORDERS, "is short for log.backend. Keep one.", source.origin)
        loggers = [x for x in as_list(layer.pop(_RECORDERS)) if str(x).lower() != _CONSOLE]
        backend = nested(["log", "backend"], loggers or source.with_text("none"), source)
        layer = merge(layer, backend, problems)
    for key, (said, ours) in _VALUES.items():
        value = at(layer, *key)
        if isinstance(value, Text) and said in (value.strip().lower(), str(to_int(value))):
            layer = with_value(layer, key, value.with_text(ours))
    return layer


def _lifted(data: Data, depth: int = 0) -> Data:
    """A mapping that gives way to its entries: a reference that climbs out has one less to go."""
    if syntax.is_active(data):
        return data.with_text(re.sub(rf"(?<!\\)(\$\{{\s*\.{{{depth}}})\.", r"\1", data))
    if not any(syntax.active_texts(data)):
        return data
    items = {name: _lifted(child, depth + 1) for name, child in children(data).items()}
    return list(items.values()) if isinstance(data, list) else items


def plain_workflow(stated: Data) -> Data:
    """`workflow_cls`, with any name of an EvoRL class read as the shipped file."""
    return source_of(stated).with_text("pbt") if _class_name(stated) else stated


def check_workflow(tree: Data, problems: Problems) -> None:
    """Refuse an EvoRL class that is not plain PBT of the config's algorithm."""
    stated = tree.get("workflow_cls")
    if not (name := _class_name(stated)):
        return
    trained = (text_of(at(tree, MOUNT, "policy", "type")) or "").lower()
    if name not in _PLAIN_PBT:
        problems.add(
            "workflow_cls",
            f"'{brief(str(stated).rpartition('.')[2])}' is another method than plain PBT, which "
            "is the one here. Give PBTWorkflow, or write the method in a copy (scanrl copy pbt).",
        )
    elif trained and not trained.endswith(".py") and not trained.startswith(_PLAIN_PBT[name]):
        why = f"trains {_PLAIN_PBT[name]}, but the algorithm is {brief(trained)}."
        problems.add("workflow_cls", f"{why} Give PBTWorkflow.")
    elif _PLAIN_PBT[name] == "sac":
        log.warning(f"{stated.origin}: each member has its own buffer, where EvoRL's share one.")


def _class_name(stated: Data) -> str:
    name = (text_of(stated) or "").rpartition(".")[2].lower().replace("_", "")
    return name if name == "pbt" or ("pbt" in name and "workflow" in name) else ""


@dataclass
class _Checkpoint(BaseConfig):
    enable: bool = True
    save_interval_steps: int | None = option(None, ge=0)


def without_evorl_keys(
    tree: Data, layers: Sequence[Data], own: Collection[str], problems: Problems
) -> tuple[Data, int | None]:
    """Read the keys of EvoRL's PBT configs, but for any that the workflow has as its `own`.

    Returns the rest, and the rounds between checkpoints if they are stated.
    """
    theirs = without(tree, *own)
    if idle := {".".join(key): key for key in _IDLE if at(theirs, *key) is not None}:
        log.warning(
            f"{problems.origins[next(iter(idle))]}: no effect, as "
            f"{'they arrange' if len(idle) > 1 else 'it arranges'} only EvoRL's evaluation: "
            f"{', '.join(idle)}. Here every round is scored once, on the outer eval_episodes, "
            "which all run at once."
        )
    for *above, name in idle.values():
        tree = with_value(tree, above, without(at(tree, *above), name))

    def wins(key: Key, ours: str) -> bool:
        """Whether EvoRL's key was set later than our own for the same thing."""
        home = (MOUNT, "train", ours)
        stated = [(at(x, *key) is not None, at(x, *home) is not None) for x in reversed(layers)]
        has_theirs, has_ours = next(filter(any, stated), (False, False))
        has_ours = has_ours and at(tree, *home) is not None
        if has_theirs and has_ours:
            problems.add(".".join(key), f"means {'.'.join(home)}. Keep one.")
        return not has_ours

    if "eval_episodes" in theirs:
        tree = without(tree, "eval_episodes")
        if wins(("eval_episodes",), "eval_episodes"):
            train = without(at(tree, MOUNT, "train"), "eval_episodes")
            train = with_value(train, ["eval_episodes"], theirs["eval_episodes"])
            tree = with_value(tree, (MOUNT, "train"), train)
    if "checkpoint" not in theirs:
        return tree, None
    saving, rounds = build(_Checkpoint, theirs["checkpoint"], "checkpoint", problems), None
    if saving is not REFUSED:
        name = "save_interval_steps" if saving.enable else "enable"
        rounds = saving.save_interval_steps if saving.enable else 0
    is_used = rounds is not None and wins(("checkpoint", name), "save_interval")
    return without(tree, "checkpoint"), rounds if is_used else None
