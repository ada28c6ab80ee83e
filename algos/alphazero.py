"""Gumbel AlphaZero (Danihelka et al., 2022, openreview.net/forum?id=bERaNdoegnO), by self-play.

    python algos/alphazero.py --config configs/alphazero/tic_tac_toe.yaml [key=value ...]

Each move is chosen by a search, from DeepMind's `mctx`. The network learns the search's policy and
the game's result. A trained policy plays without search.

Where this departs from the paper:
- A game that the rollout's end or a time limit cuts is bootstrapped from its last position.
- With `td_lambda` below 1, a value's target also leans on the values of later positions.
- A share `epsilon` of moves is random, so that positions which good play avoids are learned too.
  No result is passed back through such a move.
- It learns from each rollout once or a few times, with no replay. The value has no tanh.

Values and rewards are for the player to move. Shapes: T moves of a rollout, N games, B samples, A
actions.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array

import scanrl
from scanrl import BaseConfig, Env, Mask, Obs, option

# ---- Options ----


@dataclass
class ModelConfig(BaseConfig):
    num_blocks: int = option(0, "Residual blocks of 3×3 convolutions over the board.", ge=0)
    channels: int = option(64, "Of those convolutions.", ge=1)
    hidden_sizes: tuple[int, ...] = option((128, 128), "Widths of the dense layers.", ge=1)


@dataclass
class OptimConfig(BaseConfig):
    anneal_lr: bool = option(True, "Lower the learning rate linearly to 0 over the budget.")


@dataclass
class Config(BaseConfig):
    num_simulations: int = option(32, "Positions that a search adds for each move.", ge=2)
    num_considered: int = option(16, "Most moves that a search compares at its root.", ge=2)
    gamma: float = option(1.0, "Discount. Below 1, a quicker win is a better one.", ge=0, le=1)
    td_lambda: float = option(1.0, "1: a value's target is the game's result.", ge=0, le=1)
    epsilon: float = option(0.05, "Chance of a random move in self-play.", ge=0, le=1)
    update_epochs: int = option(1, "Passes over each rollout.", ge=1)
    model_cfg: ModelConfig = option(ModelConfig)
    optim_cfg: OptimConfig = option(OptimConfig)


Cfg = scanrl.RunConfig[Config]  # `cfg.policy` is the Config above


# ---- Network and state ----


class Network(nn.Module):
    """`scanrl.Dense` and `scanrl.Conv` are flax's layers, arranged to run faster on a CPU."""

    model: ModelConfig
    num_actions: int

    @nn.compact
    def __call__(self, obs: Obs) -> tuple[Array, Array]:
        """Logits [B, A] and values [B]."""
        conv, parts = partial(scanrl.Conv, self.model.channels, (3, 3)), []
        for x in jax.tree.leaves(obs):
            if self.model.num_blocks and x.ndim == 4:
                x = conv()(x.astype(jnp.float32))
                for _ in range(self.model.num_blocks):
                    x += conv()(nn.relu(conv()(nn.relu(nn.LayerNorm()(x)))))
                x = nn.relu(nn.LayerNorm()(x))
            parts.append(scanrl.flatten(x))
        x = jnp.concatenate(parts, axis=1)
        for width in self.model.hidden_sizes:
            x = nn.relu(scanrl.Dense(width)(x))
        return scanrl.Dense(self.num_actions)(x), scanrl.Dense(1)(x)[:, 0]


def forward(cfg: Cfg, env: Env, params: Any, obs: Obs, mask: Mask) -> tuple[Any, Array]:
    """π [B] and V [B]."""
    out: Any = Network(cfg.policy.model_cfg, env.num_actions).apply(params, obs)
    return scanrl.Categorical.masked(out[0], mask), out[1]


class Agent(NamedTuple):
    params: Any
    opt_state: optax.OptState


State = scanrl.State[Agent, scanrl.EnvState]


class Moves(NamedTuple):
    """A rollout, [T, N, ...]."""

    steps: scanrl.Transition
    policy: Array  # [T, N, A], as the search improved it
    passes: Array  # whether the other player moves next
    was_random: Array


# ---- Mathematics ----


def signed_discount(gamma: Any, terminated: Array, passes: Array) -> Array:
    """The factor on the next position's value, which is the other player's if the turn passes."""
    return jnp.where(terminated, 0.0, jnp.where(passes, -gamma, gamma))


def search(cfg: Cfg, env: Env, params: Any, position: Any, key: Array) -> Any:
    """The move to play, `action` [N], and the improved policy, `action_weights` [N, A]."""
    try:
        import mctx
    except ModuleNotFoundError:
        raise scanrl.InputError('mctx is not installed. Run: pip install ".[mctx]"') from None

    def expand(params: Any, key: Array, action: Array, position: Any) -> tuple[Any, Any]:
        position, reward, terminated, passes = env.simulate(position, action)
        policy, value = forward(cfg, env, params, position.obs, position.mask)
        discount = signed_discount(cfg.policy.gamma, terminated, passes)
        node = {"prior_logits": policy.logits, "value": jnp.where(terminated, 0.0, value)}
        return mctx.RecurrentFnOutput(reward=reward, discount=discount, **node), position

    policy, value = forward(cfg, env, params, position.obs, position.mask)
    return mctx.gumbel_muzero_policy(
        params,
        key,
        mctx.RootFnOutput(prior_logits=policy.logits, value=value, embedding=position),
        expand,
        cfg.policy.num_simulations,
        invalid_actions=None if position.mask is None else ~position.mask,
        max_num_considered_actions=cfg.policy.num_considered,
    )


def value_targets(moves: Moves, value: Array, next_value: Array, gamma: Any, trace: Any) -> Array:
    """G_t = r_t ± γ ((1 - λ) V(s') + λ G_{t+1}), or with V(s') alone where a game is cut. [T, N].

    A random move says nothing of its position, whose target is its present value.
    """
    step = moves.steps
    discount = signed_discount(gamma, step.terminated, moves.passes) * ~moves.was_random
    delta = jnp.where(moves.was_random, 0.0, step.reward + discount * next_value - value)
    return value + scanrl.discounted_sums(delta, trace * discount * ~step.truncated, reverse=True)


def loss(params: Any, cfg: Cfg, env: Env, batch: Any, weight: Array) -> tuple[Array, dict]:
    """Cross-entropy to the search's policy, and the squared error of the value."""
    obs, mask, improved, target = batch
    policy, value = forward(cfg, env, params, obs, mask)
    policy_loss = (weight * optax.softmax_cross_entropy(policy.logits, improved)).mean()
    value_loss = (weight * (value - target) ** 2).mean()
    stats = {"policy_loss": policy_loss, "value_loss": value_loss}
    return policy_loss + value_loss, stats | {"entropy": policy.entropy().mean()}


# ---- Training ----


def init(cfg: Cfg, env: Env, agent_key: Array, worker_key: Array) -> State:
    envs = env.reset(worker_key)
    params = Network(cfg.policy.model_cfg, env.num_actions).init(agent_key, envs.obs)
    return State(Agent(params, optax.adam(cfg.train.lr).init(params)), envs)


def collect(
    cfg: Cfg, env: Env, state: State, key: Array, index: Array
) -> tuple[State, Moves, dict]:
    def step(envs: scanrl.EnvState, keys: Array) -> tuple[scanrl.EnvState, Moves]:
        position = env.position(envs)
        found = search(cfg, env, state.agent.params, position, keys[0])
        uniform = scanrl.Categorical.masked(jnp.zeros_like(found.action_weights), envs.mask)
        is_random = jax.random.uniform(keys[1], (env.num_envs,)) < cfg.policy.epsilon
        action = jnp.where(is_random, uniform.sample(keys[2]), found.action)
        passes = env.simulate(position, action).passes
        envs, transition = env.step(envs, action, keys[3])
        return envs, Moves(transition, found.action_weights, passes, action != found.action)

    keys = jax.random.split(key, (cfg.train.max_rollout_steps, 4))
    envs, moves = jax.lax.scan(step, state.worker, keys)
    envs, metrics = env.episode_metrics(envs)
    return State(state.agent, envs), moves, metrics


def learn(
    cfg: Cfg, env: Env, state: State, moves: Moves, key: Array, index: Array
) -> tuple[State, dict]:
    """`update_epochs` passes over a rollout, with a gradient step for each minibatch."""
    options, steps, network = (
        cfg.policy,
        moves.steps,
        partial(forward, cfg, env, state.agent.params),
    )
    value, next_value = scanrl.map_rollout(lambda x: network(x, None)[1], steps.obs, steps.next_obs)
    target = value_targets(moves, value, next_value, options.gamma, options.td_lambda)
    batch = (steps.obs, steps.mask, moves.policy, target)
    batch, error = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), (batch, target - value))
    batch, deal = scanrl.minibatches(
        cfg.buffer, batch, error, key, cfg.train.batch_size, options.update_epochs
    )
    lr = cfg.train.lr * (1 - index / cfg.epochs if options.optim_cfg.anneal_lr else 1)

    def update(agent: Agent, dealt: tuple[Array, Array]) -> tuple[Agent, dict]:
        minibatch = jax.tree.map(lambda x: x[dealt[0]], batch)
        grads, stats = jax.grad(loss, has_aux=True)(agent.params, cfg, env, minibatch, dealt[1])
        changes, opt_state = optax.adam(lr).update(scanrl.device_mean(grads), agent.opt_state)
        return Agent(optax.apply_updates(agent.params, changes), opt_state), stats

    agent, stats = scanrl.run_updates(update, state.agent, deal)
    return State(agent, state.worker), stats | {"lr": lr}


def train(
    cfg: Cfg, env: Env, state: State, key: Array, start: Array, stop: Array
) -> tuple[State, dict]:
    def epoch(state: State, key: Array, index: Array) -> tuple[State, dict]:
        collect_key, learn_key = jax.random.split(key)
        state, moves, metrics = collect(cfg, env, state, collect_key, index)
        state, stats = learn(cfg, env, state, moves, learn_key, index)
        return state, metrics | stats

    return scanrl.run_epochs(epoch, state, key, start, stop)


# ---- Using the policy ----


def act(
    cfg: Cfg, env: Env, agent: Agent, obs: Obs, mask: Mask, memory: None, key: Array | None
) -> tuple[Array, None]:
    policy, _ = forward(cfg, env, agent.params, obs, mask)
    return policy.mode() if key is None else policy.sample(key), memory


def value(cfg: Cfg, env: Env, agent: Agent, obs: Obs, mask: Mask, memory: None) -> Array:
    """For the player to move, against an opponent like itself."""
    return forward(cfg, env, agent.params, obs, mask)[1]


# ---- Harness hooks ----

ABOUT = scanrl.About(
    actions=("discrete",),
    agents="self_play",
    default_config="alphazero/tic_tac_toe",
    check_overrides=(
        "policy={num_simulations: 4, update_epochs: 4}",
        "policy.model_cfg.hidden_sizes=[32]",
    ),
)


def needs(cfg: Cfg) -> scanrl.Needs:
    model = cfg.policy.model_cfg
    images = "policy.model_cfg.num_blocks" if model.num_blocks else None
    return scanrl.Needs(width=max(model.hidden_sizes, default=1), images=images)


def problems(cfg: Cfg, env: Env | None) -> dict[str, str]:
    """Settings that cannot work together, by key. `env` is None until it has been built."""
    if (
        not cfg.policy.model_cfg.num_blocks
        and cfg.policy.model_cfg.channels != ModelConfig.channels
    ):
        return {"policy.model_cfg.channels": "has no effect unless num_blocks is above 0."}
    return {}


if __name__ == "__main__":
    scanrl.main(__file__)
