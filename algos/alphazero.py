"""Gumbel AlphaZero (Danihelka et al., 2022, openreview.net/forum?id=bERaNdoegnO), by self-play.

    python algos/alphazero.py --config configs/alphazero/tic_tac_toe.yaml [key=value ...]

Each epoch, `collect` plays a rollout in which a `search` chooses every move. `learn` then trains
the network towards the search's improved policy, and towards the game's result.

The search is the authors' own, from `mctx`. They did not publish their training code, so the rest
follows the paper and pgx's AlphaZero example. Where this departs from both:
- A game that the rollout's end or a time limit cuts is bootstrapped from its last position. The
  paper plays games to their ends, and pgx's example leaves cut games out of the value loss.
- A share `epsilon` of moves is random, so that positions which good play avoids are learned too.
  No result is passed back through such a move.
- With `td_lambda` below 1, a value's target also leans on the values of later positions.
- A value changes sign only when the turn passes, so a player may move several times in a row.
- Where the two players' rewards do not sum to 0, the mover's reward is half of their difference.
- The network is dense by default. Its residual blocks have LayerNorm in place of BatchNorm, both
  heads read the same dense layers, and the value has no tanh.
- Illegal moves are masked in the policy loss too, and not only in the search.
- The learning rate falls linearly to 0. The default batches and rollouts are far smaller.
- Training evaluates the network alone, greedily. `act_with_search` adds the search on request.

Where it follows pgx's example, and not the paper:
- It learns from each rollout with Adam, with no replay and no weight decay.
- The search scales its Q-values by mctx's default c_scale of 0.1. The paper's board games use 1.

Unlike pgx's example, it does not halve the squared error of the value, and games carry on from one
rollout to the next.

Values and rewards are for the player to move. Shapes: T moves of a rollout, N games, B samples, A
actions.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array

import scanrl
from scanrl import BaseConfig, Env, Key, Mask, Metrics, Obs, Params, Scalar, Transition, option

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


# ---- Network ----


class Network(nn.Module):
    """`scanrl.Dense` and `scanrl.Conv` are flax's layers, arranged to run faster on a CPU."""

    model: ModelConfig
    num_actions: int

    @nn.compact
    def __call__(self, obs: Obs) -> tuple[Array, Array]:
        """Logits [B, A] and values [B]."""
        parts = []
        for x in jax.tree.leaves(obs):  # a dict observation has several
            if self.model.num_blocks and x.ndim == 4:
                x = residual_blocks(x, self.model.num_blocks, self.model.channels)
            parts.append(scanrl.flatten(x))
        x = jnp.concatenate(parts, axis=1)
        for width in self.model.hidden_sizes:
            x = nn.relu(scanrl.Dense(width)(x))
        logits = scanrl.Dense(self.num_actions)(x)
        value = scanrl.Dense(1)(x)[:, 0]
        return logits, value


def residual_blocks(board: Array, count: int, channels: int) -> Array:
    """Features [B, height, width, channels]. Their layers belong to the module that calls this."""
    x = scanrl.Conv(channels, (3, 3))(board.astype(jnp.float32))
    for _ in range(count):
        second = scanrl.Conv(channels, (3, 3))  # made first, as stored weights are numbered so
        first = scanrl.Conv(channels, (3, 3))
        hidden = nn.relu(nn.LayerNorm()(x))
        hidden = nn.relu(first(hidden))
        x = x + second(hidden)
    return nn.relu(nn.LayerNorm()(x))


def forward(
    cfg: Cfg, env: Env, params: Params, obs: Obs, mask: Mask
) -> tuple[scanrl.Categorical, Array]:
    """The policy π [B] and the value V [B]."""
    network = Network(cfg.policy.model_cfg, env.num_actions)
    logits, value = cast(tuple[Array, Array], network.apply(params, obs))
    return scanrl.Categorical.masked(logits, mask), value


# ---- State ----


class Agent(NamedTuple):
    """What is learned."""

    params: Params
    opt_state: optax.OptState


State = scanrl.State[Agent, scanrl.EnvState]
Position: TypeAlias = Any  # N games as they stand, from `env.position`. It has `obs` and `mask`.


class SearchResult(NamedTuple):
    action: Array  # [N], the move to play
    action_weights: Array  # [N, A], the improved policy


class Moves(NamedTuple):
    """A rollout."""

    steps: Transition  # [T, N, ...]
    policy: Array  # [T, N, A], as the search improved it
    passes: Array  # [T, N]: whether the other player moves next
    was_random: Array  # [T, N]: whether a random move replaced the search's


class Batch(NamedTuple):
    obs: Obs  # [B, ...]
    mask: Mask  # [B, A]
    policy_target: Array  # [B, A]
    value_target: Array  # [B]
    value: Array  # [B], before this epoch's updates


# ---- Mathematics ----


def signed_discount(gamma: Scalar, terminated: Array, passes: Array) -> Array:
    """The factor on the next position's value, which is the other player's if the turn passes."""
    return jnp.where(terminated, 0.0, jnp.where(passes, -gamma, gamma))


def search(cfg: Cfg, env: Env, params: Params, position: Position, key: Key | None) -> SearchResult:
    """Sequential halving (algorithm 2 of the paper), with the game as model.

    The key is for the Gumbel noise. Without a key, the search has no noise.
    """
    try:
        import mctx
    except ModuleNotFoundError:
        raise scanrl.InputError('mctx is not installed. Run: pip install ".[mctx]"') from None

    def expand(
        params: Params, key: Key, action: Array, position: Position
    ) -> tuple[mctx.RecurrentFnOutput, Position]:
        move = env.simulate(position, action)
        policy, value = forward(cfg, env, params, move.position.obs, move.position.mask)
        node = mctx.RecurrentFnOutput(
            reward=move.reward,
            discount=signed_discount(cfg.policy.gamma, move.terminated, move.passes),
            prior_logits=policy.logits,
            value=jnp.where(move.terminated, 0.0, value),
        )
        return node, move.position

    policy, value = forward(cfg, env, params, position.obs, position.mask)
    output = mctx.gumbel_muzero_policy(
        params=params,
        rng_key=jax.random.key(0) if key is None else key,
        root=mctx.RootFnOutput(prior_logits=policy.logits, value=value, embedding=position),
        recurrent_fn=expand,
        num_simulations=cfg.policy.num_simulations,
        invalid_actions=None if position.mask is None else ~position.mask,
        max_num_considered_actions=cfg.policy.num_considered,
        gumbel_scale=0.0 if key is None else 1.0,
        loop_fn=scanrl.fori_loop,
    )
    return SearchResult(action=output.action, action_weights=output.action_weights)


def value_targets(
    moves: Moves, value: Array, next_value: Array, gamma: Scalar, trace: Scalar
) -> Array:
    """G_t = r_t ± γ ((1 - λ) V(s') + λ G_{t+1}), or with V(s') alone where a game is cut. [T, N].

    A random move says nothing of its position, whose target is its present value.
    """
    steps = moves.steps
    discount = signed_discount(gamma, steps.terminated, moves.passes)
    delta = jnp.where(moves.was_random, 0.0, steps.reward + discount * next_value - value)
    decay = trace * discount * ~moves.was_random * ~steps.truncated
    return value + scanrl.discounted_sums(delta, decay, reverse=True)


def loss(params: Params, cfg: Cfg, env: Env, batch: Batch, weight: Array) -> tuple[Array, Metrics]:
    """Cross-entropy to the search's policy, and the squared error of the value."""
    policy, value = forward(cfg, env, params, batch.obs, batch.mask)
    cross_entropy = optax.softmax_cross_entropy(policy.logits, batch.policy_target)
    policy_loss = (weight * cross_entropy).mean()
    value_loss = (weight * (value - batch.value_target) ** 2).mean()
    return policy_loss + value_loss, {
        "policy_loss": policy_loss,
        "value_loss": value_loss,
        "entropy": policy.entropy().mean(),
    }


# ---- Training ----


def learning_rate(cfg: Cfg, index: Array) -> Scalar:
    """The rate in epoch `index`. An annealed rate stays at 0 once the budget is spent."""
    if not cfg.policy.optim_cfg.anneal_lr:
        return cfg.train.lr
    return cfg.train.lr * jnp.maximum(1 - cfg.progress(index), 0.0)


def init(cfg: Cfg, env: Env, agent_key: Key, worker_key: Key) -> State:
    envs = env.reset(worker_key)
    params = Network(cfg.policy.model_cfg, env.num_actions).init(agent_key, envs.obs)
    agent = Agent(params=params, opt_state=optax.adam(cfg.train.lr).init(params))
    return State(agent, envs)


def collect(
    cfg: Cfg, env: Env, state: State, key: Key, index: Array
) -> tuple[State, Moves, Metrics]:
    """Play T moves in each game."""

    def step(envs: scanrl.EnvState, keys: Array) -> tuple[scanrl.EnvState, Moves]:
        search_key, epsilon_key, random_key, step_key = keys
        position = env.position(envs)
        found = search(cfg, env, state.agent.params, position, search_key)

        uniform = scanrl.Categorical.masked(jnp.zeros_like(found.action_weights), envs.mask)
        explores = jax.random.uniform(epsilon_key, (env.num_envs,)) < cfg.policy.epsilon
        action = jnp.where(explores, uniform.sample(random_key), found.action)

        passes = env.simulate(position, action).passes
        envs, transition = env.step(envs, action, step_key)
        return envs, Moves(
            steps=transition,
            policy=found.action_weights,
            passes=passes,
            was_random=action != found.action,
        )

    keys = jax.random.split(key, (cfg.train.max_rollout_steps, 4))
    envs, moves = jax.lax.scan(step, state.worker, keys)
    envs, metrics = env.episode_metrics(envs)
    return State(state.agent, envs), moves, metrics


def make_batch(cfg: Cfg, env: Env, params: Params, moves: Moves) -> Batch:
    """Find the targets of a rollout [T, N, ...], and lay it out as [T · N, ...]."""

    def value_of(obs: Obs) -> Array:
        _, value = forward(cfg, env, params, obs, mask=None)
        return value

    value, next_value = scanrl.map_rollout(value_of, moves.steps.obs, moves.steps.next_obs)
    target = value_targets(moves, value, next_value, cfg.policy.gamma, cfg.policy.td_lambda)
    batch = Batch(
        obs=moves.steps.obs,
        mask=moves.steps.mask,
        policy_target=moves.policy,
        value_target=target,
        value=value,
    )
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), batch)


def learn(
    cfg: Cfg, env: Env, state: State, moves: Moves, key: Key, index: Array
) -> tuple[State, Metrics]:
    """Make `update_epochs` passes over a rollout, with a gradient step for each minibatch."""
    batch = make_batch(cfg, env, state.agent.params, moves)

    # Each row of `indices` lists the samples of one minibatch. By default, each pass shuffles the
    # batch and all `weights` are 1. Only the prioritised sampler reads `error`.
    batch, (indices, weights) = scanrl.minibatches(
        cfg.buffer,
        batch,
        error=batch.value_target - batch.value,
        key=key,
        size=cfg.train.batch_size,
        passes=cfg.policy.update_epochs,
    )
    lr = learning_rate(cfg, index)

    def update(agent: Agent, row: tuple[Array, Array]) -> tuple[Agent, Metrics]:
        samples, weight = row
        minibatch = jax.tree.map(lambda x: x[samples], batch)
        grads, stats = jax.grad(loss, has_aux=True)(agent.params, cfg, env, minibatch, weight)
        grads = scanrl.device_mean(grads)
        # `eps_root` is too small to change an update. It keeps a meta-gradient finite.
        updates, opt_state = optax.adam(lr, eps_root=1e-30).update(grads, agent.opt_state)
        params = optax.apply_updates(agent.params, updates)
        return Agent(params=params, opt_state=opt_state), stats

    # A compiled loop: `update` for each row in turn, with the mean of its statistics.
    agent, stats = scanrl.run_updates(update, state.agent, (indices, weights))
    stats["lr"] = lr
    return State(agent, state.worker), stats


def train(
    cfg: Cfg, env: Env, state: State, key: Key, start: Array, stop: Array
) -> tuple[State, Metrics]:
    """Run the epochs from `start` to `stop - 1`."""

    def epoch(state: State, key: Key, index: Array) -> tuple[State, Metrics]:
        collect_key, learn_key = jax.random.split(key)
        state, moves, metrics = collect(cfg, env, state, collect_key, index)
        state, stats = learn(cfg, env, state, moves, learn_key, index)
        return state, metrics | stats

    return scanrl.run_epochs(epoch, state, key, start, stop)


# ---- Using the policy ----


def act(
    cfg: Cfg, env: Env, agent: Agent, obs: Obs, mask: Mask, memory: None, key: Key | None
) -> tuple[Array, None]:
    policy, _ = forward(cfg, env, agent.params, obs, mask)
    action = policy.mode() if key is None else policy.sample(key)
    return action, memory


def act_with_search(
    cfg: Cfg,
    env: Env,
    agent: Agent,
    position: Position,
    memory: None,
    simulations: int,
    key: Key | None,
) -> tuple[Array, None]:
    """Like `act`, for a player that is asked to search. `env` is the game that is being played."""
    cfg = cfg.replace(policy=cfg.policy.replace(num_simulations=simulations))
    return search(cfg, env, agent.params, position, key).action, memory


def value(cfg: Cfg, env: Env, agent: Agent, obs: Obs, mask: Mask, memory: None) -> Array:
    """For the player to move, against an opponent like itself."""
    _, value = forward(cfg, env, agent.params, obs, mask)
    return value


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
    model = cfg.policy.model_cfg
    if not model.num_blocks and model.channels != ModelConfig.channels:
        return {"policy.model_cfg.channels": "has no effect unless num_blocks is above 0."}
    return {}


if __name__ == "__main__":
    scanrl.main(__file__)
