"""What configs written for Hydra, RLightning and EvoRL say, and what it means here."""

import logging
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from scanrl._config.groups import MOUNT
from scanrl._core.options import BaseConfig, option, scalars
from scanrl._core.options.convert import BAD, build
from scanrl._core.options.nodes import Node
from scanrl._core.options.problems import Problems, brief

_APART = "use policy.rollout_mode=async and cluster.placement.strategy to act on other devices"
_WITH_LEARNER = "the buffer is with its learner; buffer.storage.device=cpu keeps it in host memory"
_SPLIT = "use cluster.train_worker_num to split a member over devices"
_DEVICES = "use cluster.num_devices to choose how many devices to use"
_EVAL = "use cluster.eval_worker_num for the devices that act, with policy.rollout_mode=async"
RAY_KEYS = {
    "env.num_cpus": "use cluster.num_devices, or env.num_workers for Gymnasium's processes",
    "env.num_gpus": _DEVICES,
    "env.policy_setup": "one policy acts in all of a member's environments",
    "buffer.node_affinity_env": "use buffer.storage.type",
    "buffer.node_affinity_train": "use buffer.storage.type",
    "policy.backend": "the backend is always JAX",
    "policy.train_num_gpus": _SPLIT,
    "policy.eval_num_gpus": _EVAL,
    "policy.router_type": "environments are dealt evenly to cluster.eval_worker_num devices",
    "cluster.ray_address": "use cluster.coordinator_address",
    "cluster.train_each_gpu_num": _SPLIT,
    "cluster.eval_each_gpu_num": _EVAL,
    "cluster.buffer_worker_num": "the buffer is split with its member, by cluster.train_worker_num",
    "cluster.remote_train": "use cluster.coordinator_address to train on several hosts",
    "cluster.remote_eval": _APART,
    "cluster.remote_storage": _WITH_LEARNER,
    "cluster.remote_env": "env.num_workers steps Gymnasium's environments in other processes",
    "cluster.enable_offload": "only replay leaves the device, with buffer.storage.device=cpu",
}
COUNTERPARTS = {
    "hydra": "use log.log_dir and log.name to place a run",
    "engine": "there is one engine, and policy.type chooses the algorithm",
    "env.env_name": "use env.task",
    "env.env_type": "use env.backend",
    "enable_jit": "set JAX_DISABLE_JIT=1 in the environment to step through the code",
    "output_dir": "use log.log_dir and log.name",
    "checkpoint": "use train.save_interval, which counts epochs",
    "checkpoint.max_to_keep": "older checkpoints are always removed",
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
}
KWARGS = "policy_kwargs"  # RLightning's home for an algorithm's own options
RECORDERS, CONSOLE = "recorders", "log"  # EvoRL's loggers, and the one that only prints
# EvoRL's classes that select as pbt.py does, each with the algorithm that it is tied to.
_PLAIN_PBT = {
    "pbt": "",
    "pbtworkflow": "",
    "pbtworkflowtemplate": "",
    "pbtparamppoworkflow": "ppo",
    "pbtparamsacworkflow": "sac",
}
_OWN_EVALUATION = ("num_eval_envs", "eval_interval")
_INNER_EVALUATION = ("num_eval_envs", "eval_episodes")
_EMPTY = Node("")
_log = logging.getLogger("scanrl")


def explain_key(key: str) -> str | None:
    """Why a key of another kit is refused."""
    key = re.sub(r"^env\.\d+", "env", key.removeprefix(f"{MOUNT}."))
    if key in RAY_KEYS:
        return f"only places Ray actors, and there are none: {RAY_KEYS[key]}."
    return f"is another kit's key: {COUNTERPARTS[key]}." if key in COUNTERPARTS else None


def explain_group(group: str) -> str | None:
    """Why an entry of `defaults` is refused."""
    is_hydras = group.startswith("hydra/")
    return "hydra/... sets up Hydra itself, which is not used. Remove it." if is_hydras else None


def respelt(tree: Node) -> Node:
    """A whole config, with RLightning's -1 for off and its misspelt log level put our way."""
    swaps: dict[tuple[str, ...], tuple[str, str]] = {("log", "level"): ("warining", "WARNING")}
    for name in ("eval_interval", "save_interval"):
        swaps["train", name] = swaps[MOUNT, "train", name] = ("-1", "0")
    for key, (theirs, ours) in swaps.items():
        if (node := tree.at(key)) and node.is_text:
            said = node.value.strip().lower()
            if said == theirs or str(scalars.to_int(said)) == theirs:
                tree = tree.with_node(key, node.holding(ours))
    return tree


def plain_workflow(node: Node | None) -> Node | None:
    """`workflow_cls`, with any name of an EvoRL class read as the shipped file."""
    return Node("pbt", node.origin) if node and _class_name(node) else node


def check_workflow(tree: Node, problems: Problems) -> None:
    """Refuse an EvoRL class that is not plain PBT of the config's algorithm."""
    node = tree.entries.get("workflow_cls", _EMPTY)
    if not (name := _class_name(node)):
        return
    trained = ((tree.at((MOUNT, "policy", "type")) or _EMPTY).text or "").lower()
    if name not in _PLAIN_PBT:
        message = (
            f"'{brief(str(node.text).rpartition('.')[2])}' is another method than plain PBT, which "
            "is the one here. Give PBTWorkflow, or write the method in a copy (scanrl copy pbt)."
        )
    elif trained and not trained.endswith(".py") and not trained.startswith(_PLAIN_PBT[name]):
        message = (
            f"trains {_PLAIN_PBT[name]}, but the algorithm is {brief(trained)}. Give PBTWorkflow."
        )
    else:
        if _PLAIN_PBT[name] == "sac":
            _log.warning(
                "%s: each member has its own buffer, where EvoRL's share one.", node.origin
            )
        return
    problems.add("workflow_cls", message, node.origin)


def _class_name(node: Node) -> str:
    name = (node.text or "").rpartition(".")[2].lower().replace("_", "")
    return name if name == "pbt" or ("pbt" in name and "workflow" in name) else ""


@dataclass
class _Checkpoint(BaseConfig):
    enable: bool = True
    save_interval_steps: int | None = option(None, ge=0)


def without_evorl_keys(
    tree: Node, layers: Sequence[Node], own: Collection[str], problems: Problems
) -> tuple[Node, int | None]:
    """Read the keys of EvoRL's PBT configs, but for any that the workflow has as its `own`.

    Returns the rest, and the rounds between checkpoints if they are stated.
    """
    theirs = tree.without(*own).entries
    idle = {name: theirs[name] for name in _OWN_EVALUATION if name in theirs}
    mount = tree.entries.get(MOUNT, _EMPTY)
    idle |= {f"{MOUNT}.{k}": x for k, x in mount.entries.items() if k in _INNER_EVALUATION}
    if idle:
        _log.warning(
            "%s: no effect, as %s only EvoRL's evaluation: %s. Here every round is scored once, "
            "on the outer eval_episodes, which all run at once.",
            next(iter(idle.values())).origin,
            "they arrange" if len(idle) > 1 else "it arranges",
            ", ".join(idle),
        )
        tree = tree.without(*idle)
    if mount.entries:
        tree = tree.with_node((MOUNT,), mount.without(*_INNER_EVALUATION))

    def wins(key: tuple[str, ...], ours: str) -> bool:
        """Whether EvoRL's key was set later than our own for the same thing."""
        home = (MOUNT, "train", ours)
        last = next((x for x in reversed(layers) if x.at(key) or x.at(home)), _EMPTY)
        if (node := last.at(key)) and last.at(home) and tree.at(home):
            problems.add(".".join(key), f"means {'.'.join(home)}. Keep one.", node.origin)
        return not (last.at(home) and tree.at(home))

    if episodes := theirs.get("eval_episodes"):
        tree = tree.without("eval_episodes")
        if wins(("eval_episodes",), "eval_episodes"):
            tree = tree.with_node((MOUNT, "train", "eval_episodes"), episodes)
    if "checkpoint" not in theirs:
        return tree, None
    saving = build(_Checkpoint, theirs["checkpoint"], "checkpoint", problems)
    rounds = None
    if saving is not BAD:
        key, rounds = (
            ("save_interval_steps", saving.save_interval_steps) if saving.enable else ("enable", 0)
        )
    is_used = rounds is not None and wins(("checkpoint", key), "save_interval")
    return tree.without("checkpoint"), rounds if is_used else None
