"""PPO-Lagrangian, which holds the mean cost of an episode under a limit.

    python examples/constrained_ppo.py --config examples/constrained_ppo.yaml [key=value ...]

This is `scanrl copy ppo constrained_ppo.py`; the changes are marked NEW. The task reports a cost in
its `info`, and a second critic predicts it. The actor follows A_reward - λ A_cost. The multiplier
λ rises while episodes cost more than the limit, and falls towards 0 while they cost less. So the
limit holds on average once λ has settled, and not in every episode or early in training.

The rest is proximal policy optimisation (Schulman et al., 2017, arXiv:1707.06347). The docstring
of algos/ppo.py lists its departures from the paper.

Shapes: T steps of a rollout, N environments, B samples, A actions (or dimensions), K choices.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.nn.initializers import constant, orthogonal

import scanrl
from scanrl import BaseConfig, Env, Key, Mask, Metrics, Obs, Params, Scalar, Transition, option

# ---- Options ----

EPSILON_TYPES = ("EpsilonGreedy", "EpsilonSoft")


@dataclass
class ModelConfig(BaseConfig):
    hidden_sizes: tuple[int, ...] = option((64, 64), "Widths of the dense layers.", ge=1)
    critic_hidden_sizes: tuple[int, ...] | None = option(None, "null: `hidden_sizes`.", ge=1)
    activation: Literal["tanh", "relu", "swish", "elu", "gelu"] = option("tanh", "Nonlinearity.")
    encoder: Literal["mlp", "cnn", "nature"] = option("mlp", "`cnn` for grids, `nature` for video.")
    actor_obs: tuple[str, ...] | None = option(None, "Observation keys for the actor. null: all.")
    critic_obs: tuple[str, ...] | None = option(None, "Those for the critic. null: all.")
    initial_log_std: float = option(0.0, "Of a continuous action.", ge=-10, le=2, static=True)


@dataclass
class OptimConfig(BaseConfig):
    max_grad_norm: float = option(0.5, "Largest norm of a gradient.", gt=0)
    anneal_lr: bool = option(True, "Lower the learning rate linearly to 0 over the budget.")
    target_kl: float | None = option(None, "Adapt the learning rate to hold this KL.", gt=0)
    b1: float = option(0.9, "Adam's decay of the mean.", ge=0, lt=1)
    b2: float = option(0.999, "Adam's decay of the variance.", ge=0, lt=1)
    eps: float = option(1e-5, "Adam's epsilon.", gt=0)


@dataclass
class ExplorationConfig(BaseConfig):
    type: Literal["StochasticSampling", "EpsilonGreedy", "EpsilonSoft"] = option(
        "StochasticSampling", "Sample; or, unless acting at random, be greedy, or sample."
    )
    initial_epsilon: float = option(
        1.0, "First chance of acting at random.", ge=0, le=1, needs={"type": EPSILON_TYPES}
    )
    final_epsilon: float = option(
        0.05, "Last chance of acting at random.", ge=0, le=1, needs={"type": EPSILON_TYPES}
    )
    epsilon_timesteps: int = option(
        10_000, "Steps from first to last.", ge=1, needs={"type": EPSILON_TYPES}
    )


@dataclass
class Config(BaseConfig):
    gamma: float = option(0.99, "Discount.", ge=0, le=1)
    gae_lambda: float = option(0.95, "GAE's trade of bias (0) against variance (1).", ge=0, le=1)
    clip_eps: float = option(0.2, "How far the probability ratio may usefully move from 1.", gt=0)
    entropy_coeff: float = option(0.01, "Weight of the entropy bonus.", ge=0)
    update_epochs: int = option(4, "Passes over each rollout.", ge=1)
    normalize_advantage: bool = option(True, "Standardise advantages in each minibatch.")
    normalize_obs: bool = option(False, "Standardise observations with running moments.")
    normalize_reward: bool = option(False, "Divide rewards by the discounted return's deviation.")
    cost: str | None = option("cost", "The name in `env.info` to limit. null: none.")  # NEW
    cost_limit: float = option(25.0, "Largest mean of an episode's summed cost.")  # NEW
    multiplier_lr: float = option(0.01, "λ's rise per epoch and unit of excess cost.", ge=0)  # NEW
    model_cfg: ModelConfig = option(ModelConfig)
    optim_cfg: OptimConfig = option(OptimConfig)
    exploration_config: ExplorationConfig = option(ExplorationConfig)


Cfg = scanrl.RunConfig[Config]  # `cfg.policy` is the Config above


# ---- Networks ----

Distribution = scanrl.Categorical | scanrl.Gaussian
HIDDEN_INIT = orthogonal(2**0.5)
CRITIC_LAYERS = ("critic", "critic_head", "cost_critic")  # NEW


class Trunk(nn.Module):
    """The hidden layers of the actor or of the critic.

    `scanrl.Dense` and `scanrl.Conv` are flax's layers, arranged to run faster on a CPU.
    """

    model: ModelConfig
    history: int  # `env.history`

    @nn.compact
    def __call__(self, obs: Obs, keys: tuple[str, ...] | None, sizes: tuple[int, ...]) -> Array:
        """Features [B, F] of the parts of `obs` that `keys` names, or of all its parts."""
        activation = getattr(nn, self.model.activation)
        if keys:
            obs = {key: obs[key] for key in keys}
        if self.model.encoder == "cnn":
            obs = scanrl.as_grids(obs, self.history)
        parts = []
        for x in jax.tree.leaves(obs):  # a dict observation has several
            if self.model.encoder == "cnn" and x.ndim == 4:
                x = activation(scanrl.Conv(16, (3, 3), padding="VALID", kernel_init=HIDDEN_INIT)(x))
            parts.append(scanrl.flatten(x))
        x = jnp.concatenate(parts, axis=1)
        for width in sizes:
            x = activation(scanrl.Dense(width, kernel_init=HIDDEN_INIT)(x))
        return x


def critic_sizes(model: ModelConfig) -> tuple[int, ...]:
    return model.hidden_sizes if model.critic_hidden_sizes is None else model.critic_hidden_sizes


class ActorCritic(nn.Module):
    model: ModelConfig
    env: Env

    @nn.compact
    def __call__(self, obs: Obs, mask: Mask) -> tuple[Distribution, Array]:
        """The policy π [B] and the value V [B]. To share a trunk, set `critic = actor`."""
        model = self.model
        history = self.env.history
        if model.encoder == "nature":
            obs = scanrl.NatureCNN(HIDDEN_INIT, history=history, name="encoder")(obs)
        actor = Trunk(model, history, name="actor")(obs, model.actor_obs, model.hidden_sizes)
        critic = Trunk(model, history, name="critic")(obs, model.critic_obs, critic_sizes(model))

        out = scanrl.Dense(self.env.num_actions, kernel_init=orthogonal(0.01), name="head")(actor)
        value = scanrl.Dense(1, kernel_init=orthogonal(1.0), name="critic_head")(critic)[:, 0]
        if self.env.discrete:
            return scanrl.Categorical.masked(out, mask, self.env.choices), value
        log_std = self.param("log_std", constant(model.initial_log_std), out.shape[1:])
        return scanrl.Gaussian(mean=out, log_std=jnp.broadcast_to(log_std, out.shape)), value


def forward(cfg: Cfg, env: Env, params: Params, obs: Obs, mask: Mask) -> tuple[Distribution, Array]:
    network = ActorCritic(cfg.policy.model_cfg, env)
    return cast(tuple[Distribution, Array], network.apply({"params": params}, obs, mask))


class CostCritic(nn.Module):  # NEW
    model: ModelConfig
    history: int

    @nn.compact
    def __call__(self, obs: Obs) -> Array:
        model = self.model
        if model.encoder == "nature":
            obs = scanrl.NatureCNN(HIDDEN_INIT, history=self.history)(obs)
        features = Trunk(model, self.history)(obs, model.critic_obs, model.hidden_sizes)
        return scanrl.Dense(1, kernel_init=orthogonal(1.0))(features)[:, 0]


def cost_value(cfg: Cfg, env: Env, params: Params, obs: Obs) -> Array:  # NEW
    """The discounted cost to come, [B]."""
    network = CostCritic(cfg.policy.model_cfg, env.history)
    return cast(Array, network.apply(params["cost_critic"], obs))


# ---- State ----


class Agent(NamedTuple):
    """What is learned."""

    params: Params
    opt_state: optax.OptState
    obs_moments: scanrl.Moments
    return_moments: scanrl.Moments  # of the discounted return, which sets the scale of rewards
    multiplier: Array  # NEW: λ
    lr_opt_state: Array | None = None  # with `target_kl`: the present learning rate


class Worker(NamedTuple):
    """The episodes in progress."""

    envs: scanrl.EnvState
    discounted_return: Array  # [N]
    episode_cost: Array  # NEW: [N], so far


State = scanrl.State[Agent, Worker]


class Rollout(NamedTuple):
    steps: Transition  # [T, N, ...]
    log_mu: Array  # [T, N]: each action's log-probability under μ, the policy that took it
    cost: Array  # NEW: [T, N]
    value: Array | None = None  # [T, N]: V(s), if acting gave it


class Batch(NamedTuple):
    obs: Obs  # [B, ...], normalised
    mask: Mask  # [B, A]
    action: Array  # [B], [B, K] or [B, A]
    log_prob: Array  # [B], under π_old
    weight: Array  # [B]: 1, unless μ differs from π_old
    advantage: Array  # [B]
    target: Array  # [B], for the critic
    value: Array  # [B], by the critic before the update
    penalty: Array | None = None  # NEW: [B], λ A_cost
    cost_target: Array | None = None  # NEW: [B], for the cost's critic


# ---- Mathematics ----


def gae(step: Transition, value: Array, next_value: Array, gamma: Scalar, trace: Scalar) -> Array:
    """Generalised advantage estimation (Schulman et al., 2016, arXiv:1506.02438). All are [T, N].

    δ_t = r_t + γ V(s'_t) - V(s_t), where V(s'_t) is 0 only if the episode really terminated.
    A_t = δ_t + γ trace_t A_{t+1} within an episode, where trace is λ for plain GAE.
    """
    delta = step.reward + gamma * jnp.where(step.terminated, 0.0, next_value) - value
    decay = jnp.where(step.terminated | step.truncated, 0.0, gamma * trace)
    return scanrl.discounted_sums(delta, decay, reverse=True)


def clipped_objective(ratio: Array, advantage: Array, clip_eps: Scalar) -> Array:
    """min(r A, clip(r, 1 - ε, 1 + ε) A): equation 7 of the paper. All are [B]."""
    return jnp.minimum(ratio * advantage, ratio.clip(1 - clip_eps, 1 + clip_eps) * advantage)


def loss(params: Params, cfg: Cfg, env: Env, batch: Batch) -> tuple[Array, Metrics]:
    """Equation 9 of the paper, and statistics to log."""
    options = cfg.policy
    assert batch.penalty is not None and batch.cost_target is not None  # NEW
    advantage = batch.advantage - batch.penalty  # NEW
    if options.normalize_advantage:  # over the whole minibatch, which devices may share
        advantage -= scanrl.device_mean(advantage.mean())
        advantage /= jnp.sqrt(scanrl.device_mean((advantage**2).mean())) + 1e-8

    policy, value = forward(cfg, env, params, batch.obs, batch.mask)
    log_ratio = policy.log_prob(batch.action) - batch.log_prob
    log_ratio = log_ratio.clip(max=20.0)  # so that the ratio cannot overflow
    ratio = jnp.exp(log_ratio)

    policy_loss = -(batch.weight * clipped_objective(ratio, advantage, options.clip_eps)).mean()
    value_loss = 0.5 * (batch.weight * (value - batch.target) ** 2).mean()
    cost_error = cost_value(cfg, env, params, batch.obs) - batch.cost_target  # NEW
    value_loss += 0.5 * (batch.weight * cost_error**2).mean()  # NEW
    entropy = policy.entropy().mean()
    total = policy_loss + value_loss - options.entropy_coeff * entropy
    return total, {
        "policy_loss": policy_loss,
        "value_loss": value_loss,
        "entropy": entropy,
        "approx_kl": (ratio - 1 - log_ratio).mean(),
        "clip_fraction": (jnp.abs(ratio - 1) > options.clip_eps).mean(),
    }


# ---- Epsilon exploration and async rollouts (off by default: this section can be skipped) ----


def uses_epsilon(cfg: Cfg) -> bool:
    return cfg.policy.exploration_config.type in EPSILON_TYPES


def epsilon_at(cfg: Cfg, epochs: Array) -> Array:
    """ε after a number of epochs, which may have a fraction."""
    options = cfg.policy.exploration_config
    progress = jnp.minimum(epochs * (cfg.steps_per_epoch / options.epsilon_timesteps), 1.0)
    return (1 - progress) * options.initial_epsilon + progress * options.final_epsilon


def behaviour(cfg: Cfg, policy: Distribution, mask: Mask, epochs: Array) -> Distribution:
    """μ, the policy that acts: π itself, unless a random legal action is taken with chance ε."""
    if not uses_epsilon(cfg):
        return policy
    assert isinstance(policy, scanrl.Categorical)
    probs = nn.softmax(policy.logits)
    epsilon = epsilon_at(cfg, epochs)
    if cfg.policy.exploration_config.type == "EpsilonGreedy":
        probs = nn.one_hot(policy.mode(), probs.shape[-1])
    uniform = nn.softmax(scanrl.Categorical.masked(jnp.zeros_like(probs), mask).logits)
    probs = epsilon * uniform + (1 - epsilon) * probs
    return scanrl.Categorical.masked(jnp.log(probs), probs > 0)


def correct_off_policy(
    cfg: Cfg, env: Env, params: Params, batch: Batch, steps: Transition, next_value: Array
) -> Batch:
    """Weigh a batch [T, N, ...] that μ played, and cut its traces, by min(1, π_old / μ)."""

    def old_policy(inputs: tuple[Obs, Mask]) -> Distribution:
        obs, mask = inputs
        policy, _ = forward(cfg, env, params, obs, mask)
        return policy

    (policy,) = scanrl.map_rollout(old_policy, (batch.obs, batch.mask))
    log_mu = batch.log_prob
    log_prob = policy.log_prob(batch.action)
    weight = jnp.exp(jnp.minimum(log_prob - log_mu, 0.0))

    trace = cfg.policy.gae_lambda * jnp.roll(weight, -1, axis=0)  # the next action's weight
    error = gae(steps, batch.value, next_value, cfg.policy.gamma, trace)
    return batch._replace(
        log_prob=log_prob,
        weight=weight,
        # A policy that is only an epoch old keeps plain GAE, as cut traces shorten the horizon.
        advantage=error if uses_epsilon(cfg) else batch.advantage,
        target=batch.value + error,
    )


# ---- Normalisation (off by default) ----


def normalised(cfg: Cfg, agent: Agent, obs: Obs) -> Obs:
    return agent.obs_moments.normalise(obs) if cfg.policy.normalize_obs else obs


def reward_scale(agent: Agent) -> Array:
    """The discounted return's deviation, with a floor for returns that hardly vary."""
    return jnp.maximum(agent.return_moments.std, 0.1 * jnp.abs(agent.return_moments.mean))


def track_returns(cfg: Cfg, state: State, steps: Transition) -> State:
    """Add the discounted return so far, at each step, to the moments that scale rewards."""
    agent, worker = state
    continues = ~(steps.terminated | steps.truncated)
    rewards = steps.reward.at[0].add(cfg.policy.gamma * worker.discounted_return)
    discounts = cfg.policy.gamma * jnp.roll(continues, 1, axis=0)  # 0 at an episode's first step
    returns = scanrl.discounted_sums(rewards, discounts)
    agent = agent._replace(return_moments=agent.return_moments.update(returns))
    worker = worker._replace(discounted_return=returns[-1] * continues[-1])
    return State(agent, worker)


# ---- An adaptive learning rate (off by default) ----

LEAST_RATE, MOST_RATE = 1e-5, 1e-2


def adapted_rate(cfg: Cfg, lr: Array, kl: Array, index: Array) -> Array:
    """As in rsl_rl: 1.5 times less if the KL is over twice its target, and more if under half."""
    options = cfg.policy.optim_cfg
    assert options.target_kl is not None
    lr = jnp.where(kl > 2 * options.target_kl, lr / 1.5, lr)
    lr = jnp.where(kl < options.target_kl / 2, lr * 1.5, lr)
    share_left = jnp.maximum(1 - cfg.progress(index), 0.0) if options.anneal_lr else 1.0
    return jnp.minimum(jnp.maximum(lr, LEAST_RATE), MOST_RATE * share_left)


# ---- Training ----


def learning_rate(cfg: Cfg, index: Array) -> Scalar:
    """The rate in epoch `index`. An annealed rate stays at 0 once the budget is spent."""
    if not cfg.policy.optim_cfg.anneal_lr:
        return cfg.train.lr
    return cfg.train.lr * jnp.maximum(1 - cfg.progress(index), 0.0)


def optimiser(cfg: Cfg, lr: Scalar) -> optax.GradientTransformation:
    """Adam. The critic's gradient has the scale of the rewards, so it is clipped on its own."""
    options = cfg.policy.optim_cfg

    def labels(params: Params) -> dict[str, str]:
        return {name: "critic" if name in CRITIC_LAYERS else "actor" for name in params}

    clip = optax.flatten(optax.clip_by_global_norm(options.max_grad_norm))
    clip_separately = optax.partition({"critic": clip, "actor": clip}, labels)
    # `eps_root` is too small to change an update. It keeps a meta-gradient finite.
    adam = optax.adam(lr, options.b1, options.b2, options.eps, eps_root=1e-30)
    return optax.chain(clip_separately, adam)


def init(cfg: Cfg, env: Env, agent_key: Key, worker_key: Key) -> State:
    envs = env.reset(worker_key)
    worker = Worker(
        envs=envs,
        discounted_return=jnp.zeros(env.num_envs),
        episode_cost=jnp.zeros(env.num_envs),  # NEW
    )
    network = ActorCritic(cfg.policy.model_cfg, env)
    params = network.init(agent_key, envs.obs, envs.mask)["params"]
    cost_critic = CostCritic(cfg.policy.model_cfg, env.history)  # NEW
    params["cost_critic"] = cost_critic.init(jax.random.fold_in(agent_key, 1), envs.obs)  # NEW
    agent = Agent(
        params=params,
        opt_state=optimiser(cfg, cfg.train.lr).init(params),
        obs_moments=scanrl.Moments.like(envs.obs),
        return_moments=scanrl.Moments.like(worker.discounted_return),
        lr_opt_state=None if cfg.policy.optim_cfg.target_kl is None else jnp.float32(cfg.train.lr),
        multiplier=jnp.zeros(()),  # NEW
    )
    return State(agent, worker)


def collect(
    cfg: Cfg, env: Env, state: State, key: Key, index: Array
) -> tuple[State, Rollout, Metrics]:
    """Play T steps in each environment."""
    agent, worker = state
    length = cfg.train.max_rollout_steps
    # A shared encoder has done the critic's work while acting, which saves a pass over the rollout.
    keeps_value = cfg.policy.model_cfg.encoder == "nature" and not cfg.is_async

    def step(envs: scanrl.EnvState, inputs: tuple[Key, Array]) -> tuple[scanrl.EnvState, tuple]:
        key, time = inputs
        action_key, step_key = jax.random.split(key)
        obs = normalised(cfg, agent, envs.obs)
        policy, value = forward(cfg, env, agent.params, obs, envs.mask)
        mu = behaviour(cfg, policy, envs.mask, time)
        action = mu.sample(action_key)
        envs, transition = env.step(envs, action, step_key)
        name = cfg.policy.cost  # NEW
        cost = env.info(envs)[name] if name else jnp.zeros(env.num_envs)  # NEW
        return envs, (transition, mu, cost, value if keeps_value else None)  # NEW

    times = index + jnp.arange(length) / length  # in epochs
    keys = jax.random.split(key, length)
    envs, (steps, mu, cost, value) = scanrl.scan(step, worker.envs, (keys, times))  # NEW

    envs, metrics = env.episode_metrics(envs)
    if uses_epsilon(cfg):
        metrics["epsilon"] = epsilon_at(cfg, index + 1)
    rollout = Rollout(steps=steps, log_mu=mu.log_prob(steps.action), cost=cost, value=value)  # NEW
    return State(agent, worker._replace(envs=envs)), rollout, metrics


def update_multiplier(cfg: Cfg, state: State, steps: Transition, cost: Array) -> State:  # NEW
    """λ ← max(0, λ + lr · (mean cost - limit)), over the episodes that this rollout ends."""
    agent, worker = state
    ended = steps.terminated | steps.truncated
    costs = cost.at[0].add(worker.episode_cost)
    so_far = scanrl.discounted_sums(costs, 1.0 - jnp.roll(ended, 1, axis=0))
    excess = jnp.where(ended, so_far - cfg.policy.cost_limit, 0.0)
    total, count = scanrl.device_mean((excess.sum(), ended.sum(dtype=jnp.float32)))
    change = cfg.policy.multiplier_lr * total / jnp.where(count > 0, count, 1.0)
    agent = agent._replace(multiplier=jnp.maximum(agent.multiplier + change, 0.0))
    return State(agent, worker._replace(episode_cost=so_far[-1] * ~ended[-1]))


def make_batch(
    cfg: Cfg,
    env: Env,
    agent: Agent,
    steps: Transition,
    log_mu: Array,
    cost: Array,  # NEW
    value: Array | None = None,
) -> Batch:
    """Estimate the advantages of a rollout [T, N, ...], and lay it out as [T · N, ...]."""
    if cfg.policy.normalize_reward:
        steps = steps._replace(reward=steps.reward / reward_scale(agent))
    obs = normalised(cfg, agent, steps.obs)
    next_obs = normalised(cfg, agent, steps.next_obs)

    def critic(obs: Obs) -> Array:
        _, value = forward(cfg, env, agent.params, obs, mask=None)
        return value

    if value is None:
        (value,) = scanrl.map_rollout(critic, obs)
    done = steps.terminated | steps.truncated
    next_value = scanrl.next_values(critic, next_obs, value, done)
    advantage = gae(steps, value, next_value, cfg.policy.gamma, cfg.policy.gae_lambda)
    batch = Batch(
        obs=obs,
        mask=steps.mask,
        action=steps.action,
        log_prob=log_mu,
        weight=jnp.ones_like(value),
        advantage=advantage,
        target=value + advantage,
        value=value,
    )
    if uses_epsilon(cfg) or cfg.is_async:
        batch = correct_off_policy(cfg, env, agent.params, batch, steps, next_value)

    def cost_critic(obs: Obs) -> Array:  # NEW
        return cost_value(cfg, env, agent.params, obs)

    (to_come,) = scanrl.map_rollout(cost_critic, obs)  # NEW
    next_to_come = scanrl.next_values(cost_critic, next_obs, to_come, done)  # NEW
    trace = cfg.policy.gae_lambda * jnp.roll(batch.weight, -1, axis=0)  # NEW
    error = gae(steps._replace(reward=cost), to_come, next_to_come, cfg.policy.gamma, trace)  # NEW
    batch = batch._replace(penalty=agent.multiplier * error, cost_target=to_come + error)  # NEW
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), batch)


def learn(
    cfg: Cfg, env: Env, state: State, rollout: Rollout, key: Key, index: Array
) -> tuple[State, Metrics]:
    """Make `update_epochs` passes over a rollout, with a gradient step for each minibatch."""
    state = update_multiplier(cfg, state, rollout.steps, rollout.cost)  # NEW
    if cfg.policy.normalize_reward:
        state = track_returns(cfg, state, rollout.steps)
    batch = make_batch(cfg, env, state.agent, *rollout)  # NEW
    explained_variance = 1 - (batch.target - batch.value).var() / (batch.target.var() + 1e-8)

    # Each row of `indices` lists the samples of one minibatch. By default, each pass shuffles the
    # batch and all `weights` are 1. Only the prioritised sampler reads `error`.
    batch, (indices, weights) = scanrl.minibatches(
        cfg.buffer,
        batch,
        error=batch.advantage,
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
        rate = lr
        if agent.lr_opt_state is not None:
            kl = scanrl.device_mean(stats["approx_kl"])
            rate = adapted_rate(cfg, agent.lr_opt_state, kl, index)
            agent = agent._replace(lr_opt_state=rate)
        updates, opt_state = optimiser(cfg, rate).update(grads, agent.opt_state, agent.params)
        params = optax.apply_updates(agent.params, updates)
        return agent._replace(params=params, opt_state=opt_state), stats

    # A compiled loop: `update` for each row in turn, with the mean of its statistics.
    agent, stats = scanrl.run_updates(update, state.agent, (indices, weights))

    if cfg.policy.normalize_obs:  # only now, so that the updates saw what π_old saw
        agent = agent._replace(obs_moments=agent.obs_moments.update(rollout.steps.obs))
    stats["explained_variance"] = scanrl.Mean(explained_variance)
    stats["lr"] = lr if agent.lr_opt_state is None else agent.lr_opt_state
    stats["multiplier"] = agent.multiplier  # NEW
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
    policy, _ = forward(cfg, env, agent.params, normalised(cfg, agent, obs), mask)
    action = policy.mode() if key is None else policy.sample(key)
    return action, memory


def value(cfg: Cfg, env: Env, agent: Agent, obs: Obs, mask: Mask, memory: None) -> Array:
    """V, in the environment's own reward."""
    _, scaled_value = forward(cfg, env, agent.params, normalised(cfg, agent, obs), mask)
    return scaled_value * reward_scale(agent)


# ---- Harness hooks ----

ABOUT = scanrl.About(
    actions=("discrete", "multi_discrete", "continuous"),
    side_by_side=True,
    halves=True,
    check_overrides=(  # NEW: the probes have no cost
        "policy={cost: null, entropy_coeff: 1e-3, model_cfg: {hidden_sizes: [32]}}",
    ),
)


def needs(cfg: Cfg) -> scanrl.Needs:
    model = cfg.policy.model_cfg
    return scanrl.Needs(
        width=max((*model.hidden_sizes, *critic_sizes(model)), default=1),
        images=None if model.encoder == "mlp" else "policy.model_cfg.encoder",
        history_as_channels=True,
        actor_obs=model.actor_obs,
        critic_obs=model.critic_obs,
    )


def problems(cfg: Cfg, env: Env | None) -> dict[str, str]:
    """Settings that cannot work together, by key. `env` is None until it has been built."""
    if env and uses_epsilon(cfg) and (env.choices or not env.discrete):
        return {"policy.exploration_config.type": "needs discrete actions, one a step. Remove it."}
    name = cfg.policy.cost  # NEW
    if env and name and name not in env.info_names:  # NEW
        return {"policy.cost": f"env.info has no '{name}'. Add env.info.{name}=sum."}
    if env and env.discrete and cfg.policy.model_cfg.initial_log_std:
        return {"policy.model_cfg.initial_log_std": "needs continuous actions. Remove it."}
    if cfg.policy.optim_cfg.target_kl is not None and not LEAST_RATE <= cfg.train.lr <= MOST_RATE:
        return {"train.lr": f"target_kl keeps it from {LEAST_RATE} to {MOST_RATE}. Start it there."}
    if cfg.policy.normalize_advantage and cfg.train.batch_size == 1:
        return {"train.batch_size": "one advantage is 0 after normalize_advantage. Use 2 or more."}
    return {}


def fixed_options(cfg: Cfg) -> dict[str, str]:
    """Options that only `init` reads, so that PBT would change them in vain."""
    reason = "with target_kl, it is only where the rate starts. Search target_kl instead."
    return {} if cfg.policy.optim_cfg.target_kl is None else {"lr": reason}


if __name__ == "__main__":
    scanrl.main(__file__)
