"""PPO (Schulman et al., 2017, arXiv:1707.06347) against itself and a pool of its past selves.

    python algos/ppo_selfplay.py --config configs/ppo_selfplay/kuhn_poker.yaml [key=value ...]

Each epoch, `collect` plays a rollout of games for two, `make_batch` estimates each player's
advantages, and `learn` takes a gradient step on `loss` for each minibatch. In most games the
policy plays both sides, and learns from both. In the rest a past self plays one side, as in OpenAI
Five (Berner et al., 2019, arXiv:1912.06680).

A player sees only its own observations, so a game may have chance and hidden information. The
policy that nears an equilibrium of such a game is the sampled one, and not the greedy one.

PPO is as in `ppo.py`, which lists its departures from the paper, less its normalisers and its
epsilon exploration. Where this departs from that file and from OpenAI Five:
- A player's advantages bootstrap from its own later turns. What the other player expects rests on
  other information, and would bias them.
- Only where the rollout's end or a time limit cuts a game does the waiting player take the
  negative of the mover's value.
- The discount applies at every move, by either player, and λ at each of a player's own.
- Where the two players' rewards do not sum to 0, the mover's reward is half of their difference.
- The pool holds the newest past selves. One is drawn uniformly for each rollout, so a game that
  spans two rollouts may meet two. OpenAI Five keeps them all, and favours those that win.
- The entropy bonus is larger, as policy gradients circle an equilibrium without it.

Values and rewards are for the player to move. Shapes: T moves of a rollout, N games, B samples, A
actions, P past selves.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.nn.initializers import orthogonal

import scanrl
from scanrl import BaseConfig, Env, Key, Mask, Metrics, Obs, Params, Scalar, Transition, option

# ---- Options ----


@dataclass
class ModelConfig(BaseConfig):
    hidden_sizes: tuple[int, ...] = option((64, 64), "Widths of the dense layers.", ge=1)
    activation: Literal["tanh", "relu", "swish", "elu", "gelu"] = option("tanh", "Nonlinearity.")
    channels: tuple[int, ...] = option((), "Of 3×3 convolutions over the board, if any.", ge=1)


@dataclass
class OptimConfig(BaseConfig):
    max_grad_norm: float = option(0.5, "Largest norm of a gradient.", gt=0)
    anneal_lr: bool = option(True, "Lower the learning rate linearly to 0 over the budget.")


@dataclass
class Config(BaseConfig):
    gamma: float = option(1.0, "Discount. Below 1, a quicker win is a better one.", ge=0, le=1)
    gae_lambda: float = option(0.95, "GAE's trade of bias (0) against variance (1).", ge=0, le=1)
    clip_eps: float = option(0.2, "How far the probability ratio may usefully move from 1.", gt=0)
    entropy_coeff: float = option(0.05, "Weight of the entropy bonus.", ge=0)
    update_epochs: int = option(4, "Passes over each rollout.", ge=1)
    normalize_advantage: bool = option(True, "Standardise advantages in each minibatch.")
    pool_share: float = option(0.2, "Chance that a game is against a past self.", ge=0, le=1)
    pool_size: int = option(8, "Past selves in the pool. A new one replaces the oldest.", ge=1)
    pool_interval: int = option(10, "Epochs between additions to the pool.", ge=1)
    model_cfg: ModelConfig = option(ModelConfig)
    optim_cfg: OptimConfig = option(OptimConfig)


Cfg = scanrl.RunConfig[Config]  # `cfg.policy` is the Config above


# ---- Networks ----

HIDDEN_INIT = orthogonal(2**0.5)


class Network(nn.Module):
    """`scanrl.Dense` and `scanrl.Conv` are flax's layers, arranged to run faster on a CPU."""

    model: ModelConfig
    outputs: int
    gain: float  # of the last layer's first weights

    @nn.compact
    def __call__(self, obs: Obs) -> Array:
        activation = getattr(nn, self.model.activation)
        parts = []
        for x in jax.tree.leaves(obs):  # a dict observation has several
            for channels in self.model.channels if x.ndim == 4 else ():
                convolution = scanrl.Conv(channels, (3, 3), kernel_init=HIDDEN_INIT)
                x = activation(convolution(x.astype(jnp.float32)))
            parts.append(scanrl.flatten(x))
        x = jnp.concatenate(parts, axis=1)
        for width in self.model.hidden_sizes:
            x = activation(scanrl.Dense(width, kernel_init=HIDDEN_INIT)(x))
        return scanrl.Dense(self.outputs, kernel_init=orthogonal(self.gain))(x)


def actor_network(cfg: Cfg, env: Env) -> Network:
    return Network(cfg.policy.model_cfg, outputs=env.num_actions, gain=0.01)


def critic_network(cfg: Cfg) -> Network:
    return Network(cfg.policy.model_cfg, outputs=1, gain=1.0)


def actor(cfg: Cfg, env: Env, params: Params, obs: Obs, mask: Mask) -> scanrl.Categorical:
    """The policy π [B]. `params` are the actor's alone."""
    logits = cast(Array, actor_network(cfg, env).apply(params, obs))
    return scanrl.Categorical.masked(logits, mask)


def critic(cfg: Cfg, params: Params, obs: Obs) -> Array:
    """The value V [B]. `params` are the critic's alone."""
    out = cast(Array, critic_network(cfg).apply(params, obs))
    return out[:, 0]


# ---- State ----


class Agent(NamedTuple):
    """What is learned."""

    params: Params  # under "actor" and "critic"
    opt_state: optax.OptState


class Seating(NamedTuple):
    """Who plays each game. The learner has side 0, and also side 1 unless a past self has."""

    side: Array  # [N], of the player to move
    has_past_self: Array  # [N]

    @property
    def learner_moves(self) -> Array:
        return (self.side == 0) | ~self.has_past_self


class Worker(NamedTuple):
    """The games in progress, and the opponents."""

    envs: scanrl.EnvState
    seating: Seating
    pool: Params  # past actors, each array [P, ...]


State = scanrl.State[Agent, Worker]


class Rollout(NamedTuple):
    steps: Transition  # [T, N, ...]
    log_prob: Array  # [T, N], under the learner's policy
    seating: Seating  # [T, N]
    next_side: Array  # [T, N], of the player who sees `next_obs`


class Batch(NamedTuple):
    obs: Obs  # [B, ...]
    mask: Mask  # [B, A]
    action: Array  # [B]
    log_prob: Array  # [B], under π_old
    weight: Array  # [B]: 0 for a past self's move
    advantage: Array  # [B]
    target: Array  # [B], for the critic


# ---- Mathematics ----


def lambda_returns(
    rollout: Rollout, value: Array, next_value: Array, gamma: Scalar, trace: Scalar
) -> Array:
    """Each move's λ-return, over its own player's turns. Less V, it is GAE. All are [T, N].

    For each side, G_t = ±r_t + γ X_{t+1}, where X_t = (1 - λ) V(s_t) + λ G_t if that side moves at
    t, and X_t = G_t if it waits. Where a game is cut, X_{t+1} = ±V(s'_t).
    """
    steps = rollout.steps
    is_cut = steps.truncated.at[-1].set(~steps.terminated[-1])
    discount = jnp.where(steps.terminated | is_cut, 0.0, gamma)

    def for_side(side: int) -> Array:
        moves = rollout.seating.side == side
        reward = jnp.where(moves, steps.reward, -steps.reward)
        bootstrap = jnp.where(rollout.next_side == side, next_value, -next_value)
        reward += gamma * jnp.where(is_cut, bootstrap, 0.0)
        share = jnp.where(moves, trace, 1.0)  # of G_t in X_t
        own_part = (1 - share) * value + share * reward
        passed_back = scanrl.discounted_sums(own_part, share * discount, reverse=True)
        return reward + discount * jnp.roll(passed_back, -1, axis=0)

    return jnp.where(rollout.seating.side == 0, for_side(0), for_side(1))


def clipped_objective(ratio: Array, advantage: Array, clip_eps: Scalar) -> Array:
    """min(r A, clip(r, 1 - ε, 1 + ε) A): equation 7 of the paper. All are [B]."""
    return jnp.minimum(ratio * advantage, ratio.clip(1 - clip_eps, 1 + clip_eps) * advantage)


def loss(params: Params, cfg: Cfg, env: Env, batch: Batch) -> tuple[Array, Metrics]:
    """Equation 9 of the paper over the learner's moves, and statistics to log."""
    options = cfg.policy
    mean_weight = jnp.maximum(scanrl.device_mean(batch.weight.mean()), 1e-8)

    def mean(x: Array) -> Array:
        return (batch.weight * x).mean() / mean_weight

    advantage = batch.advantage
    if options.normalize_advantage:  # over the whole minibatch, which devices may share
        advantage -= scanrl.device_mean(mean(advantage))
        advantage /= jnp.sqrt(scanrl.device_mean(mean(advantage**2)) + 1e-16)

    policy = actor(cfg, env, params["actor"], batch.obs, batch.mask)
    value = critic(cfg, params["critic"], batch.obs)
    log_ratio = policy.log_prob(batch.action) - batch.log_prob
    log_ratio = log_ratio.clip(max=20.0)  # so that the ratio cannot overflow
    ratio = jnp.exp(log_ratio)

    policy_loss = -mean(clipped_objective(ratio, advantage, options.clip_eps))
    value_loss = 0.5 * mean((value - batch.target) ** 2)
    entropy = mean(policy.entropy())
    total = policy_loss + value_loss - options.entropy_coeff * entropy
    return total, {
        "policy_loss": policy_loss,
        "value_loss": value_loss,
        "entropy": entropy,
        "approx_kl": mean(ratio - 1 - log_ratio),
        "clip_fraction": mean(jnp.abs(ratio - 1) > options.clip_eps),
    }


# ---- The pool ----


def added_to_pool(cfg: Cfg, pool: Params, params: Params, index: Array) -> Params:
    """The pool in epoch `index`. Every `pool_interval` epochs, from the first, an actor joins."""
    additions, since = jnp.divmod(index, cfg.policy.pool_interval)
    slot = additions % cfg.policy.pool_size

    def add(past: Array, present: Array) -> Array:
        return past.at[slot].set(jnp.where(since == 0, present, past[slot]))

    return jax.tree.map(add, pool, params)


def draw_past_self(cfg: Cfg, pool: Params, key: Key, index: Array) -> Params:
    filled = jnp.minimum(index // cfg.policy.pool_interval + 1, cfg.policy.pool_size)
    slot = jax.random.randint(key, (), 0, filled)
    return jax.tree.map(lambda x: x[slot], pool)


def draw_seating(cfg: Cfg, env: Env, key: Key) -> Seating:
    """For new games. Either side may move first."""
    first, opponent = jax.random.uniform(key, (2, env.num_envs))
    side = (first < 0.5).astype(jnp.int32)
    return Seating(side=side, has_past_self=opponent < cfg.policy.pool_share)


def return_against_pool(rollout: Rollout) -> scanrl.Mean:
    """The learner's mean return in its games against past selves."""
    steps, (side, has_past_self) = rollout.steps, rollout.seating
    reward = jnp.where(side == 0, steps.reward, -steps.reward)
    ends = steps.terminated | steps.truncated
    return scanrl.Mean((has_past_self * reward).sum(), (has_past_self & ends).sum())


# ---- Training ----


def learning_rate(cfg: Cfg, index: Array) -> Scalar:
    """The rate in epoch `index`. An annealed rate stays at 0 once the budget is spent."""
    if not cfg.policy.optim_cfg.anneal_lr:
        return cfg.train.lr
    return cfg.train.lr * jnp.maximum(1 - cfg.progress(index), 0.0)


def optimiser(cfg: Cfg, lr: Scalar) -> optax.GradientTransformation:
    """Adam. The critic's gradient has the scale of the rewards, so it is clipped on its own."""
    clip = optax.flatten(optax.clip_by_global_norm(cfg.policy.optim_cfg.max_grad_norm))
    labels = {"actor": "actor", "critic": "critic"}
    clip_separately = optax.partition({"actor": clip, "critic": clip}, labels)
    # `eps_root` is too small to change an update. It keeps a meta-gradient finite.
    return optax.chain(clip_separately, optax.adam(lr, eps=1e-5, eps_root=1e-30))


def init(cfg: Cfg, env: Env, agent_key: Key, worker_key: Key) -> State:
    reset_key, seating_key = jax.random.split(worker_key)
    actor_key, critic_key = jax.random.split(agent_key)
    envs = env.reset(reset_key)
    params = {
        "actor": actor_network(cfg, env).init(actor_key, envs.obs),
        "critic": critic_network(cfg).init(critic_key, envs.obs),
    }
    agent = Agent(params=params, opt_state=optimiser(cfg, cfg.train.lr).init(params))
    pool = jax.tree.map(lambda x: x[None].repeat(cfg.policy.pool_size, axis=0), params["actor"])
    return State(agent, Worker(envs=envs, seating=draw_seating(cfg, env, seating_key), pool=pool))


def collect(
    cfg: Cfg, env: Env, state: State, key: Key, index: Array
) -> tuple[State, Rollout, Metrics]:
    """Play T moves in each game."""
    agent, worker = state
    pool_key, key = jax.random.split(key)
    pool = added_to_pool(cfg, worker.pool, agent.params["actor"], index)
    past_self = draw_past_self(cfg, pool, pool_key, index)

    def step(games: tuple[scanrl.EnvState, Seating], key: Key) -> tuple[tuple, Rollout]:
        envs, seating = games
        action_key, step_key, seating_key = jax.random.split(key, 3)
        policy = actor(cfg, env, agent.params["actor"], envs.obs, envs.mask)
        past_policy = actor(cfg, env, past_self, envs.obs, envs.mask)
        logits = jnp.where(seating.learner_moves[:, None], policy.logits, past_policy.logits)
        action = scanrl.Categorical(logits).sample(action_key)

        passes = env.simulate(env.position(envs), action, step_key).passes
        next_side = jnp.where(passes, 1 - seating.side, seating.side)
        envs, transition = env.step(envs, action, step_key)
        move = Rollout(transition, policy.log_prob(action), seating, next_side)

        done = transition.terminated | transition.truncated
        fresh = draw_seating(cfg, env, seating_key)
        seating = Seating(
            side=jnp.where(done, fresh.side, next_side),
            has_past_self=jnp.where(done, fresh.has_past_self, seating.has_past_self),
        )
        return (envs, seating), move

    keys = jax.random.split(key, cfg.train.max_rollout_steps)
    (envs, seating), rollout = scanrl.scan(step, (worker.envs, worker.seating), keys)

    envs, metrics = env.episode_metrics(envs)
    metrics["pool_return"] = return_against_pool(rollout)
    return State(agent, Worker(envs=envs, seating=seating, pool=pool)), rollout, metrics


def make_batch(cfg: Cfg, agent: Agent, rollout: Rollout) -> Batch:
    """Estimate the advantages of a rollout [T, N, ...], and lay it out as [T · N, ...]."""
    steps = rollout.steps

    def value_of(obs: Obs) -> Array:
        return critic(cfg, agent.params["critic"], obs)

    (value,) = scanrl.map_rollout(value_of, steps.obs)
    next_value = scanrl.next_values(value_of, steps.next_obs, value, steps.truncated)
    target = lambda_returns(rollout, value, next_value, cfg.policy.gamma, cfg.policy.gae_lambda)
    batch = Batch(
        obs=steps.obs,
        mask=steps.mask,
        action=steps.action,
        log_prob=rollout.log_prob,
        weight=rollout.seating.learner_moves.astype(value.dtype),
        advantage=target - value,
        target=target,
    )
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), batch)


def learn(
    cfg: Cfg, env: Env, state: State, rollout: Rollout, key: Key, index: Array
) -> tuple[State, Metrics]:
    """Make `update_epochs` passes over a rollout, with a gradient step for each minibatch."""
    batch = make_batch(cfg, state.agent, rollout)

    # Each row of `indices` lists the samples of one minibatch. By default, each pass shuffles the
    # batch and all `weights` are 1. Only the prioritised sampler reads `error`.
    batch, (indices, weights) = scanrl.minibatches(
        cfg.buffer,
        batch,
        error=batch.weight * batch.advantage,
        key=key,
        size=cfg.train.batch_size,
        passes=cfg.policy.update_epochs,
    )
    lr = learning_rate(cfg, index)

    def update(agent: Agent, row: tuple[Array, Array]) -> tuple[Agent, Metrics]:
        samples, weight = row
        minibatch = jax.tree.map(lambda x: x[samples], batch)
        minibatch = minibatch._replace(weight=minibatch.weight * weight)
        grads, stats = jax.grad(loss, has_aux=True)(agent.params, cfg, env, minibatch)
        grads = scanrl.device_mean(grads)
        updates, opt_state = optimiser(cfg, lr).update(grads, agent.opt_state, agent.params)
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
        state, rollout, metrics = collect(cfg, env, state, collect_key, index)
        state, stats = learn(cfg, env, state, rollout, learn_key, index)
        return state, metrics | stats

    return scanrl.run_epochs(epoch, state, key, start, stop)


# ---- Using the policy ----


def act(
    cfg: Cfg, env: Env, agent: Agent, obs: Obs, mask: Mask, memory: None, key: Key | None
) -> tuple[Array, None]:
    """A sampled action, or without a key the likeliest."""
    policy = actor(cfg, env, agent.params["actor"], obs, mask)
    action = policy.mode() if key is None else policy.sample(key)
    return action, memory


def value(cfg: Cfg, env: Env, agent: Agent, obs: Obs, mask: Mask, memory: None) -> Array:
    """For the player to move, against the opponents that it trained with."""
    return critic(cfg, agent.params["critic"], obs)


# ---- Harness hooks ----

ABOUT = scanrl.About(
    actions=("discrete",),
    agents="self_play",
    looks_ahead=False,
    default_config="ppo_selfplay/kuhn_poker",
    check_overrides=("policy.model_cfg.hidden_sizes=[32]", "policy.entropy_coeff=1e-3"),
)


def needs(cfg: Cfg) -> scanrl.Needs:
    model = cfg.policy.model_cfg
    images = "policy.model_cfg.channels" if model.channels else None
    return scanrl.Needs(width=max(model.hidden_sizes, default=1), images=images)


def problems(cfg: Cfg, env: Env | None) -> dict[str, str]:
    """Settings that cannot work together, by key. `env` is None until it has been built."""
    if cfg.policy.normalize_advantage and cfg.train.batch_size == 1:
        return {"train.batch_size": "one advantage is 0 after normalize_advantage. Use 2 or more."}
    return {}


if __name__ == "__main__":
    scanrl.main(__file__)
