"""Every option of a shipped algorithm changes its program, or what it learns."""

import dataclasses
import re
import typing
from functools import partial

import jax
import numpy as np
import pytest
from jax.interpreters import partial_eval
from runs import CONTINUOUS, DQN, IQN, PPO, ROOT, SAC, TINY, edited, same

import scanrl
from scanrl._core.options.settings import options_of, with_options

KEY = jax.random.key(0)
PRIORITIZED = "buffer.sampler.type=prioritized"
SHORT_DECAY = "policy.exploration_config.epsilon_timesteps=100"
IMAGES = ["env.task=Breakout-MinAtar"]
# With these, every option of the algorithm is in play.
BASES = {
    "ppo": (PPO, ["policy.exploration_config.type=EpsilonSoft", PRIORITIZED]),
    "ppo_rnn": ("ppo_rnn/memory_chain", ["env=gymnax/cartpole", PRIORITIZED]),
    "dqn": (
        DQN,
        ["policy.target_period=40", "policy.n_step=2", SHORT_DECAY, PRIORITIZED],
    ),
    "iqn": (
        IQN,
        [
            "policy={target_period: 40, munchausen: true, munchausen_clip: 0.05, noisy: true}",
            *(SHORT_DECAY, PRIORITIZED),
        ],
    ),
    "sac": (SAC, ["policy.target_entropy=-1", PRIORITIZED]),
    "pqn": (PPO, [SHORT_DECAY, PRIORITIZED]),
    "td3": (SAC, [PRIORITIZED]),
    "flashsac": ("flashsac/pendulum", [PRIORITIZED]),
    "mappo": (PPO, [PRIORITIZED]),
    "alphazero": ("alphazero/tic_tac_toe", ["policy.model_cfg.num_blocks=1", PRIORITIZED]),
}
# Another value for each static option that is neither a number nor a flag, and what it needs.
OTHER = {
    "model_cfg.hidden_sizes": ("[8]", []),
    "model_cfg.head_sizes": ("[8]", []),
    "model_cfg.activation": ("elu", []),
    "model_cfg.encoder": ("cnn", IMAGES),
    "model_cfg.memory": ("mingru", []),
    "exploration_config.type": ("EpsilonGreedy", []),
}
IN_PROGRAM = {
    "train.max_rollout_steps": "4",
    "train.batch_size": "8",
    "buffer.capacity": "100",
    "buffer.storage.mode": "fixed",
    "buffer.sampler.type": "all",
    "env.num_envs": "2",
    "env.max_episode_steps": "7",
    "env.task": "Acrobot-v1",
}


def keys_of(cls, prefix=""):
    for field in dataclasses.fields(cls):
        kind = typing.get_type_hints(cls)[field.name]
        if dataclasses.is_dataclass(kind):
            yield from keys_of(kind, f"{prefix}{field.name}.")
        elif field.name != "_target_":
            yield prefix + field.name


def build(name, *overrides):
    config, base = BASES[name]
    return scanrl.build(config, [*TINY[name.removesuffix("_rnn")][1], *base, *overrides])


def trained(algorithm, env, cfg):
    return algorithm.train(cfg, env, algorithm.init(cfg, env, KEY, KEY), KEY, 0, 8)[0].agent


def program(name, *overrides):
    """The operations and constants that the trained agent depends on."""
    cfg, env = build(name, *overrides)
    traced = jax.make_jaxpr(partial(trained, scanrl.load_algorithm(name), env))(cfg)
    return re.sub(r"0x\w+", "", str(partial_eval.dce_jaxpr(traced.jaxpr, True)[0]))


@pytest.mark.slow
def test_each_size_changes_the_program():
    base = program("dqn")
    assert program("dqn") == base
    assert [k for k, value in IN_PROGRAM.items() if program("dqn", f"{k}={value}") == base] == []


@pytest.mark.parametrize("name", BASES)
@pytest.mark.slow
def test_each_tunable_option_changes_what_is_learned(name):
    clip = ["policy.optim_cfg.max_grad_norm=0.5"] * (name not in ("flashsac", "alphazero"))
    cfg, env = build(name, *clip, "train.lr=3e-2")
    learn = jax.jit(partial(trained, scanrl.load_algorithm(name), env))
    options, base = options_of(cfg), learn(cfg)
    changed = {key: learn(with_options(cfg, {key: value / 10})) for key, value in options.items()}
    assert [key for key, agent in changed.items() if same(agent, base)] == []
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(changed))


@pytest.mark.parametrize("name", BASES)
@pytest.mark.slow
def test_each_static_option_changes_the_program(name):
    policy, base, idle = build(name)[0].policy, program(name), []
    for key in keys_of(type(policy)):
        value = policy
        for part in key.split("."):
            value = value[part]
        if value is None or isinstance(value, float):
            continue  # tunable, so tested above, or observation keys, as in algos/test_inputs.py
        if isinstance(value, int):
            other, needs = (not value if isinstance(value, bool) else 2 * value + 1), []
        else:
            other, needs = OTHER[key]
        if name in ("dqn", "iqn", "pqn") and key == "exploration_config.type":
            continue  # it has one choice
        if name in CONTINUOUS and key == "model_cfg.encoder":
            needs = [f"env.task={ROOT / 'tests' / 'tasks.py'}:Pictured"]
        if name == "mappo" and key == "model_cfg.encoder":
            needs = ["env.backend=jaxmarl", "env.task=overcooked"]
        if key == "model_cfg.memory_window":
            needs = ["policy.model_cfg.memory=transformer"]
        if key == "munchausen":
            needs = ["policy.munchausen_clip=1"]
        if key == "learn_temperature":
            needs = ["policy.target_entropy=null"]
        if program(name, *needs, f"policy.{key}={other}") == (
            program(name, *needs) if needs else base
        ):
            idle.append(key)
    assert idle == []


@pytest.mark.parametrize("closing", [False, True])
def test_an_algorithm_may_ask_for_episodes(closing, tmp_path):
    file = edited(tmp_path, "dqn", ("scanrl.About(", 'scanrl.About(units=("episode",), '))
    words = [
        *TINY["dqn"][1],
        "buffer.storage.unit=episode",
        f"buffer.auto_truncate_episode={closing}",
    ]
    cfg, _ = scanrl.build(DQN, words, algorithm=file)
    buffer = scanrl.EpisodeBuffer.from_config(cfg.buffer, 1, 5)
    steps = {"terminated": np.array([[False], [True]]), "truncated": np.zeros((2, 1), bool)}
    assert buffer.add(buffer.init({"terminated": False, "truncated": False}), steps).size == closing
    for refused in (words, ["buffer.type=RolloutBuffer"]):
        with pytest.raises(scanrl.InputError, match="buffer"):
            scanrl.build(DQN, refused)
