"""What configs written for RLightning and EvoRL say, and what it means here."""

import re

from scanrl._core.options.nodes import Node

_ONE_PROGRAM = "environments, buffer and learner are one compiled program on the same devices"
_SPLIT = "use cluster.train_worker_num to split a member over devices"
_DEVICES = "use cluster.num_devices to choose how many devices to use"
_EVAL = "evaluation runs on the training devices; see train.eval_episodes"
RAY_KEYS = {
    "env.num_workers": "use env.num_envs for parallel environments",
    "env.num_cpus": _DEVICES,
    "env.num_gpus": _DEVICES,
    "env.policy_setup": _ONE_PROGRAM,
    "buffer.node_affinity_env": "use buffer.storage.type",
    "buffer.node_affinity_train": "use buffer.storage.type",
    "policy.backend": "the backend is always JAX",
    "policy.train_num_gpus": _SPLIT,
    "policy.eval_num_gpus": _EVAL,
    "policy.rollout_mode": "rollouts are always synchronous; see train.max_rollout_steps",
    "policy.router_type": _ONE_PROGRAM,
    "policy.weight_buffer": "rollouts always use the learner's current weights",
    "cluster.ray_address": "use cluster.coordinator_address",
    "cluster.eval_worker_num": _EVAL,
    "cluster.train_each_gpu_num": _SPLIT,
    "cluster.eval_each_gpu_num": _EVAL,
    "cluster.buffer_worker_num": "the buffer is split with its member, by cluster.train_worker_num",
    "cluster.remote_train": _ONE_PROGRAM,
    "cluster.remote_eval": _ONE_PROGRAM,
    "cluster.remote_storage": _ONE_PROGRAM,
    "cluster.remote_env": _ONE_PROGRAM,
    "cluster.is_colocated": _ONE_PROGRAM,
    "cluster.enable_offload": "all state stays on the device; lower buffer.capacity to save memory",
    "cluster.placement": _SPLIT,
}


def explain_ray_key(key: str) -> str | None:
    reason = RAY_KEYS.get(re.sub(r"^env\.\d+", "env", key))
    return reason and f"only places Ray actors, and there are none: {reason}."


def respelt(tree: Node) -> Node:
    """A whole config with RLightning's misspelt log level put right."""
    log = tree.entries.get("log", Node(""))
    level = log.entries.get("level", Node(""))
    if str(level.value).strip().lower() != "warining":
        return tree
    log = log.holding(log.entries | {"level": level.holding("WARNING")})
    return tree.holding(tree.entries | {"log": log})
