"""The FLOPs that a step of training needs, from a run's resolved config and its spaces.

Only the networks' products count, and only those that the algorithm cannot do without. So a pass
that a kit repeats lowers its share of the machine's peak.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from benchmarks.measure import Result

_NATURE = ((32, 8, 4), (64, 4, 2), (64, 3, 1))  # filters, their size and their stride


class Network(NamedTuple):
    """FLOPs for one sample."""

    forward: int
    gradient: int  # by the weights, with the forward pass


def _network(products: Sequence[int]) -> Network:
    """From each layer's multiplications. The first layer needs no gradient by its input."""
    return Network(2 * sum(products), 6 * sum(products) - 2 * products[0])


def _dense(*widths: int) -> list[int]:
    return [a * b for a, b in pairwise(widths)]


def _nature(frames: int, side: int, outputs: int) -> list[int]:
    products, channels = [], frames
    for filters, size, stride in _NATURE:
        side = (side - size) // stride + 1
        products.append(side**2 * size**2 * channels * filters)
        channels = filters
    return products + _dense(side**2 * channels, 512, outputs)


def _memory(model: Result, inputs: int) -> int:
    """The multiplications in one layer."""
    width = model["memory_size"]
    if model["memory"] == "transformer":  # any embedding, 4 projections, the MLP and attention
        return width * (inputs * (inputs != width) + 8 * width + 2 * model["memory_window"])
    return 2 * width * inputs if model["memory"] == "mingru" else 3 * width * (inputs + width)


def _layers(model: Result, shape: Sequence[int], widths: Sequence[int], outputs: int) -> Network:
    inputs = math.prod(shape)
    if model.get("encoder") == "nature" and not widths:
        return _network(_nature(shape[0], shape[1], outputs))
    if model.get("encoder", "mlp") != "mlp" or model.get("num_blocks"):
        raise ValueError("these convolutions are not counted")
    if memory := model.get("memory") and model["memory_size"]:  # whose input the head reads too
        layers = [_memory(model, widths[-1]), (model["memory_layers"] - 1) * _memory(model, memory)]
        return _network([*_dense(inputs, *widths), *layers, (widths[-1] + memory) * outputs])
    if model.get("residual"):  # blocks of one width, which widen fourfold
        widths = [widths[0], *(size for width in widths for size in (4 * width, width))]
    return _network(_dense(inputs, *widths, outputs))


def flop_per_step(algorithm: str, config: Result, spaces: Result) -> float:
    """`config` is as in a run's config.yaml, and `spaces` as in its summary.json."""
    learner = config.get("target_workflow", config)
    policy, train, model = learner["policy"], learner["train"], learner["policy"]["model_cfg"]
    seen, actions = spaces["observation"], spaces["num_actions"]
    shape = seen.get("shape") or [sum(math.prod(x["shape"]) for x in seen["dict"].values())]
    widths = model["hidden_sizes"]
    critic_widths = model.get("critic_hidden_sizes") or widths

    def network(outputs: int) -> Network:
        return _layers(model, shape, widths, outputs)

    def on_policy(*networks: Network) -> float:
        return sum(x.forward + policy["update_epochs"] * x.gradient for x in networks)

    value = _layers(model, shape, critic_widths, 1)
    if algorithm in ("ppo", "ppo_rnn", "mappo", "mappo_rnn"):
        if model["encoder"] == "nature":  # which the actor and the critic share
            return on_policy(network(actions + 1))
        return max(spaces["num_agents"], 1) * on_policy(network(actions), value)
    if algorithm == "distill":  # whose teacher is as large as its actor
        return network(actions).forward + on_policy(network(actions), value)
    if algorithm == "ppo_selfplay":  # a past self makes half the moves of its games
        learned = (1 - policy["pool_share"] / 2) * policy["update_epochs"]
        return sum(x.forward + learned * x.gradient for x in (network(actions), value))
    if algorithm == "pqn":
        return on_policy(network(actions))
    if algorithm == "alphazero":
        both = network(actions + 1)
        return policy["num_simulations"] * both.forward + on_policy(both)

    if algorithm in ("dqn", "her_dqn"):
        actor = network(actions)
        update: float = (1 + policy["double_q"]) * actor.forward + actor.gradient
    elif algorithm == "iqn":  # the head runs for each fraction; a batch shares their embedding
        count, head = policy["num_quantiles"], _dense(widths[-1], *model["head_sizes"], actions)
        actor = _network([*_dense(math.prod(shape), *widths), *(count * x for x in head)])
        update = actor.forward + actor.gradient
    elif algorithm == "r2d2":  # for a sequence, which both networks read to its last bootstrap
        actor, learned = network(actions), policy["sequence_length"]
        others = policy["burn_in"] + policy["n_step"]
        update = (2 * others + learned) * actor.forward + learned * actor.gradient
    else:
        actor = network(actions if algorithm == "td3" else 2 * actions)
        atoms = model.get("num_atoms", 1)
        critic = _layers(model, [math.prod(shape) + actions], critic_widths, atoms)
        critics = 2 * (critic.forward + critic.gradient)  # two, each with its target
        if algorithm == "offline":  # a step is an update
            return train["batch_size"] * (critics + value.forward + value.gradient + actor.gradient)
        if algorithm == "flashsac":  # BatchNorm sees each step and its successor
            critics *= 2
        judges = 1 if algorithm == "td3" else 2  # critics that the actor's gradient passes through
        improving = (actor.gradient + judges * 2 * critic.forward) / policy.get("policy_delay", 1)
        update = actor.forward + critics + improving
    steps = config["env"]["num_envs"] * train["max_rollout_steps"]
    return actor.forward + update * train["batch_size"] * policy["updates_per_epoch"] / steps
