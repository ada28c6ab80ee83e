"""Multi-agent PPO (Yu et al., 2022, arXiv:2103.01955), for agents that act at once.

    python algos/mappo.py --config configs/mappo/simple_spread.yaml [key=value ...]

An actor sees only an agent's own observation. A central critic also sees the whole team's. Without
that, this is IPPO (de Witt et al., arXiv:2011.09533). All agents share one actor and one critic,
or with `share_weights=false`, those of each role do.

Each epoch, `collect` plays a rollout, `make_batch` estimates its advantages, and `learn` takes a
gradient step on `loss` for each minibatch.

Where this departs from the authors' code (marlbenchmark/on-policy) and JaxMARL's baselines:
- An episode that a time limit cuts is bootstrapped from its true last observation.
- The central critic's input is the agent's observation followed by every agent's. Theirs is the
  task's global state, which for MPE is every agent's observation.
- The value loss is half the squared error. Both clip it, and the authors use a Huber loss.
- Rewards are scaled on request, where the authors normalise the critic's targets.
- The networks have no memory, where both default to a GRU, and none of the authors' LayerNorms.
  Observations can be standardised with running moments instead.
- Advantages are standardised in each minibatch, as in JaxMARL, and for each role apart. The
  authors do so in each rollout.
- Networks that distinct roles share are told an agent's role, where both tell them its number.
  The normalisers are always shared.
- A minibatch holds whole teams, where both shuffle the agents apart.
- Only an agent that `env.active` reports as finished is left out of the losses and normalisers.
  A dead unit of SMAX still counts, as in JaxMARL. The authors leave dead units out.
- Actor and critic have one learning rate. Their gradients are clipped separately, as in both.
- Several choices at once have one probability ratio, where the authors clip a ratio for each.
- Continuous actions are sampled for a range of [-1, 1], which is then scaled to the task's.
- The probability ratio is at most e^20.
- The defaults are those of ppo.py. The authors use ReLU, 15 passes, one minibatch and a constant
  learning rate.

Shapes: T steps of a rollout, N environments, K agents, B steps of a team, A actions.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar, cast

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
    critic_hidden_sizes: tuple[int, ...] | None = option(None, "null: `hidden_sizes`.", ge=1)
    activation: Literal["tanh", "relu", "swish", "elu", "gelu"] = option("tanh", "Nonlinearity.")
    encoder: Literal["mlp", "cnn"] = option("mlp", "`cnn` for grids.")
    actor_obs: tuple[str, ...] | None = option(None, "Observation keys for the actor. null: all.")
    critic_obs: tuple[str, ...] | None = option(None, "Those for the critic. null: all.")


@dataclass
class OptimConfig(BaseConfig):
    max_grad_norm: float = option(0.5, "Largest norm of a gradient.", gt=0)
    anneal_lr: bool = option(True, "Lower the learning rate linearly to 0 over the budget.")


@dataclass(kw_only=True)
class ShapingConfig(BaseConfig):
    info: tuple[str, ...] = option(help="Its name in `env.info`, or a name for each agent.")
    fraction: float = option(0.5, "Share of the budget in which its weight falls to 0.", gt=0, le=1)


@dataclass
class Config(BaseConfig):
    central_critic: bool = option(True, "Show the critic every agent's observation. false: IPPO.")
    share_weights: bool = option(True, "One actor and one critic. false: those for each role.")
    gamma: float = option(0.99, "Discount.", ge=0, le=1)
    gae_lambda: float = option(0.95, "GAE's trade of bias (0) against variance (1).", ge=0, le=1)
    clip_eps: float = option(0.2, "How far the probability ratio may usefully move from 1.", gt=0)
    entropy_coeff: float = option(0.01, "Weight of the entropy bonus.", ge=0)
    update_epochs: int = option(4, "Passes over each rollout.", ge=1)
    normalize_obs: bool = option(False, "Standardise observations with running moments.")
    normalize_reward: bool = option(False, "Divide rewards by the discounted return's deviation.")
    shaping: ShapingConfig | None = option(None, "A further reward, in training only.")
    model_cfg: ModelConfig = option(ModelConfig)
    optim_cfg: OptimConfig = option(OptimConfig)


Cfg = scanrl.RunConfig[Config]  # `cfg.policy` is the Config above


# ---- Networks ----

Distribution = scanrl.Categorical | scanrl.Gaussian
Tree = TypeVar("Tree")
HIDDEN_INIT = orthogonal(2**0.5)


def as_rows(tree: Tree) -> Tree:
    """Merge the first two axes. From [B, K, ...], that gives a row for each agent: [B · K, ...]."""
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), tree)


class Network(nn.Module):
    """The actor or the critic, which takes a row for each agent.

    `scanrl.Dense` and `scanrl.Conv` are flax's layers, arranged to run faster on a CPU.
    """

    model: ModelConfig
    history: int  # `env.history`
    keys: tuple[str, ...] | None  # the parts of a dict observation that it sees; None for all
    sizes: tuple[int, ...]
    outputs: int
    gain: float  # of the last layer's initial weights
    roles: scanrl.Roles
    team_size: int = 0  # above 0, so many consecutive rows are a team, and each sees them all

    @nn.compact
    def __call__(self, obs: Obs, role: str | None = None) -> Array:
        """The outputs for the rows of one role, or for all rows."""
        activation = getattr(nn, self.model.activation)
        if self.keys:
            obs = {key: obs[key] for key in self.keys}
        if self.model.encoder == "cnn":
            obs = scanrl.as_grids(obs, self.history)
        parts = []
        for x in jax.tree.leaves(obs):  # a dict observation has several
            if self.model.encoder == "cnn" and x.ndim == 4:
                x = activation(scanrl.Conv(16, (3, 3), padding="VALID", kernel_init=HIDDEN_INIT)(x))
            parts.append(scanrl.flatten(x))
        x = jnp.concatenate(parts, axis=1)
        if self.team_size:
            team = x.reshape(-1, self.team_size * x.shape[1])
            x = jnp.concatenate([x, team.repeat(self.team_size, axis=0)], axis=1)
        if role:
            x = self.roles.take(role, x)
        elif self.roles.are_distinct:
            x = jnp.concatenate([x, self.roles.one_hot(x.shape[0])], axis=1)
        for width in self.sizes:
            x = activation(scanrl.Dense(width, kernel_init=HIDDEN_INIT)(x))
        return scanrl.Dense(self.outputs, kernel_init=orthogonal(self.gain))(x)


def critic_sizes(model: ModelConfig) -> tuple[int, ...]:
    return model.hidden_sizes if model.critic_hidden_sizes is None else model.critic_hidden_sizes


def actor_network(cfg: Cfg, env: Env) -> Network:
    model = cfg.policy.model_cfg
    return Network(
        model=model,
        history=env.history,
        keys=model.actor_obs,
        sizes=model.hidden_sizes,
        outputs=env.num_actions,
        gain=0.01,
        roles=env.roles,
    )


def critic_network(cfg: Cfg, env: Env) -> Network:
    model = cfg.policy.model_cfg
    return Network(
        model=model,
        history=env.history,
        keys=model.critic_obs,
        sizes=critic_sizes(model),
        outputs=1,
        gain=1.0,
        roles=env.roles,
        team_size=env.num_agents if cfg.policy.central_critic else 0,
    )


def first_weights(cfg: Cfg, network: Network, key: Key, obs: Obs) -> Params:
    if cfg.policy.share_weights:
        return network.init(key, obs)
    roles = enumerate(network.roles.names)
    return {role: network.init(jax.random.fold_in(key, i), obs, role) for i, role in roles}


def outputs(cfg: Cfg, network: Network, weights: Params, obs: Obs) -> Array:
    """For each row: from the shared weights, or from those of its role."""
    if cfg.policy.share_weights:
        return cast(Array, network.apply(weights, obs))
    roles = network.roles
    return roles.join({role: network.apply(weights[role], obs, role) for role in roles.present})


def log_std(cfg: Cfg, env: Env, params: Params, rows: int) -> Array:
    """Of the continuous action of each row: [rows, A]."""
    if cfg.policy.share_weights:
        return jnp.broadcast_to(params["log_std"], (rows, env.num_actions))
    by_role = jnp.stack([params["log_std"][role] for role in env.roles.names])
    return (env.roles.one_hot(rows)[:, :, None] * by_role).sum(axis=1)


def actor(cfg: Cfg, env: Env, params: Params, obs: Obs, mask: Mask) -> Distribution:
    """The policy π for each row."""
    out = outputs(cfg, actor_network(cfg, env), params["actor"], obs)
    if env.discrete:
        return scanrl.Categorical.masked(out, mask, env.choices)
    rows = out.shape[0]
    return scanrl.Gaussian.masked(out, log_std(cfg, env, params, rows), env.roles.action_mask(rows))


def critic(cfg: Cfg, env: Env, params: Params, obs: Obs) -> Array:
    """The value V for each row."""
    return outputs(cfg, critic_network(cfg, env), params["critic"], obs)[:, 0]


# ---- State ----


class Agent(NamedTuple):
    """What the whole team has learned."""

    params: Params
    opt_state: optax.OptState
    obs_moments: scanrl.Moments
    return_moments: scanrl.Moments  # of the discounted return, which sets the scale of rewards


class Worker(NamedTuple):
    """The episodes in progress."""

    envs: scanrl.EnvState
    discounted_return: Array  # [N, K]


State = scanrl.State[Agent, Worker]


class Rollout(NamedTuple):
    steps: Transition  # [T, N, K, ...]
    log_prob: Array  # [T, N, K], of each action
    active: Array  # [T, N, K]: false for an agent that had already finished


class Batch(NamedTuple):
    obs: Obs  # [B, K, ...], normalised
    mask: Mask  # [B, K, A]
    action: Array  # [B, K, ...]
    log_prob: Array  # [B, K], under π_old
    weight: Array  # [B, K]: 0 for an agent that had already finished
    advantage: Array  # [B, K]
    target: Array  # [B, K], for the critic


# ---- Mathematics ----


def gae(step: Transition, value: Array, next_value: Array, gamma: Scalar, trace: Scalar) -> Array:
    """Generalised advantage estimation (Schulman et al., 2016, arXiv:1506.02438): [T, N, K].

    δ_t = r_t + γ V(s'_t) - V(s_t), where V(s'_t) is 0 only if the agent really terminated.
    A_t = δ_t + γ trace A_{t+1} within an episode, where trace is λ.
    """
    delta = step.reward + gamma * jnp.where(step.terminated, 0.0, next_value) - value
    decay = jnp.where(step.terminated | step.truncated, 0.0, gamma * trace)
    return scanrl.discounted_sums(delta, decay, reverse=True)


def clipped_objective(ratio: Array, advantage: Array, clip_eps: Scalar) -> Array:
    """min(r A, clip(r, 1 - ε, 1 + ε) A): equation 7 of PPO's paper (arXiv:1707.06347)."""
    return jnp.minimum(ratio * advantage, ratio.clip(1 - clip_eps, 1 + clip_eps) * advantage)


def standardised(advantage: Array, weight: Array) -> Array:
    """To a weighted mean of 0 and deviation of 1, over a minibatch that devices may share."""
    weight /= jnp.maximum(scanrl.device_mean(weight.mean()), 1e-8)
    advantage -= scanrl.device_mean((weight * advantage).mean())
    variance = scanrl.device_mean((weight * advantage**2).mean())
    return advantage / (jnp.sqrt(variance) + 1e-8)


def loss(params: Params, cfg: Cfg, env: Env, batch: Batch) -> tuple[Array, Metrics]:
    """PPO's loss over the agents that act, and statistics to log."""
    options = cfg.policy
    batch = as_rows(batch)
    weight = batch.weight / scanrl.device_mean(batch.weight.mean())

    def weighted_mean(x: Array) -> Array:
        return (weight * x).mean()

    advantage = env.roles.apart(standardised, batch.advantage, batch.weight)
    policy = actor(cfg, env, params, batch.obs, batch.mask)
    value = critic(cfg, env, params, batch.obs)
    log_ratio = policy.log_prob(batch.action) - batch.log_prob
    log_ratio = log_ratio.clip(max=20.0)  # so that the ratio cannot overflow
    ratio = jnp.exp(log_ratio)

    policy_loss = -weighted_mean(clipped_objective(ratio, advantage, options.clip_eps))
    value_loss = 0.5 * weighted_mean((value - batch.target) ** 2)
    entropy = weighted_mean(policy.entropy())
    total = policy_loss + value_loss - options.entropy_coeff * entropy
    return total, {
        "policy_loss": policy_loss,
        "value_loss": value_loss,
        "entropy": entropy,
        "approx_kl": weighted_mean(ratio - 1 - log_ratio),
    }


# ---- Normalisation (off by default) ----


def normalised(cfg: Cfg, agent: Agent, obs: Obs) -> Obs:
    return agent.obs_moments.normalise(obs) if cfg.policy.normalize_obs else obs


def reward_scale(agent: Agent) -> Array:
    """The discounted return's deviation, with a floor for returns that hardly vary."""
    return jnp.maximum(agent.return_moments.std, 0.1 * jnp.abs(agent.return_moments.mean))


def track_returns(cfg: Cfg, state: State, steps: Transition, active: Array) -> State:
    """Add each acting agent's discounted return so far to the moments that scale rewards."""
    agent, worker = state
    continues = ~(steps.terminated | steps.truncated)
    rewards = steps.reward.at[0].add(cfg.policy.gamma * worker.discounted_return)
    discounts = cfg.policy.gamma * jnp.roll(continues, 1, axis=0)  # 0 at an episode's first step
    returns = scanrl.discounted_sums(rewards, discounts)
    agent = agent._replace(return_moments=agent.return_moments.update(returns, where=active))
    worker = worker._replace(discounted_return=returns[-1] * continues[-1])
    return State(agent, worker)


# ---- Training ----


def learning_rate(cfg: Cfg, index: Array) -> Scalar:
    """The rate in epoch `index`. An annealed rate stays at 0 once the budget is spent."""
    if not cfg.policy.optim_cfg.anneal_lr:
        return cfg.train.lr
    return cfg.train.lr * jnp.maximum(1 - cfg.progress(index), 0.0)


def shaped_reward(shaping: ShapingConfig, info: dict[str, Array], progress: Scalar) -> Array:
    """What is added to a step's rewards, [N, K] or [N, 1], at some share of the budget."""
    weight = jnp.maximum(1 - progress / shaping.fraction, 0.0)
    return weight * jnp.stack([info[name] for name in shaping.info], axis=1)


def optimiser(cfg: Cfg, lr: Scalar, params: Params) -> optax.GradientTransformation:
    """Adam. A critic's gradient has the scale of the rewards, so each network has its own clip."""

    def label(name: str) -> str | dict[str, str]:
        network = "critic" if name == "critic" else "actor"
        if cfg.policy.share_weights:
            return network
        return {role: f"{network}/{role}" for role in params[name]}

    labels = {name: label(name) for name in params}
    clip = optax.flatten(optax.clip_by_global_norm(cfg.policy.optim_cfg.max_grad_norm))
    clip_separately = optax.partition(dict.fromkeys(jax.tree.leaves(labels), clip), labels)
    # `eps_root` is too small to change an update. It keeps a meta-gradient finite.
    adam = optax.adam(lr, eps=1e-5, eps_root=1e-30)
    return optax.chain(clip_separately, adam)


def init(cfg: Cfg, env: Env, agent_key: Key, worker_key: Key) -> State:
    envs = env.reset(worker_key)
    worker = Worker(envs=envs, discounted_return=jnp.zeros((env.num_envs, env.num_agents)))
    obs = as_rows(envs.obs)
    actor_key, critic_key = jax.random.split(agent_key)
    params: Params = {
        "actor": first_weights(cfg, actor_network(cfg, env), actor_key, obs),
        "critic": first_weights(cfg, critic_network(cfg, env), critic_key, obs),
    }
    if not env.discrete:
        by_role = {role: jnp.zeros(env.num_actions) for role in env.roles.names}
        params["log_std"] = jnp.zeros(env.num_actions) if cfg.policy.share_weights else by_role
    agent = Agent(
        params=params,
        opt_state=optimiser(cfg, cfg.train.lr, params).init(params),
        obs_moments=scanrl.Moments.like(obs),
        return_moments=scanrl.Moments.like(as_rows(worker.discounted_return)),
    )
    return State(agent, worker)


def collect(
    cfg: Cfg, env: Env, state: State, key: Key, index: Array
) -> tuple[State, Rollout, Metrics]:
    """Play T steps in each environment."""
    agent, worker = state

    def by_team(rows: Array) -> Array:
        return rows.reshape(env.num_envs, env.num_agents, *rows.shape[1:])

    def step(envs: scanrl.EnvState, keys: Key) -> tuple[scanrl.EnvState, Rollout]:
        action_key, step_key = keys
        obs = normalised(cfg, agent, envs.obs)
        policy = actor(cfg, env, agent.params, as_rows(obs), as_rows(envs.mask))
        action = policy.sample(action_key)
        log_prob = by_team(policy.log_prob(action))
        active = env.active(envs)
        envs, transition = env.step(envs, by_team(action), step_key)
        if cfg.policy.shaping:  # logged returns do not have it
            bonus = shaped_reward(cfg.policy.shaping, env.info(envs), cfg.progress(index))
            transition = transition._replace(reward=transition.reward + active * bonus)
        return envs, Rollout(steps=transition, log_prob=log_prob, active=active)

    keys = jax.random.split(key, (cfg.train.max_rollout_steps, 2))
    envs, rollout = scanrl.scan(step, worker.envs, keys)
    envs, metrics = env.episode_metrics(envs)
    return State(agent, worker._replace(envs=envs)), rollout, metrics


def make_batch(cfg: Cfg, env: Env, agent: Agent, rollout: Rollout) -> Batch:
    """Estimate the advantages of a rollout [T, N, K, ...], and lay it out as [T · N, K, ...]."""
    steps, log_prob, active = rollout
    if cfg.policy.normalize_reward:
        steps = steps._replace(reward=steps.reward / reward_scale(agent))
    obs = normalised(cfg, agent, steps.obs)
    next_obs = normalised(cfg, agent, steps.next_obs)

    def team_values(obs: Obs) -> Array:
        return critic(cfg, env, agent.params, as_rows(obs)).reshape(-1, env.num_agents)

    (value,) = scanrl.map_rollout(team_values, obs)
    done = steps.terminated | steps.truncated
    next_value = scanrl.next_values(team_values, next_obs, value, done)
    advantage = gae(steps, value, next_value, cfg.policy.gamma, cfg.policy.gae_lambda)
    batch = Batch(
        obs=obs,
        mask=steps.mask,
        action=steps.action,
        log_prob=log_prob,
        weight=active.astype(jnp.float32),
        advantage=advantage,
        target=value + advantage,
    )
    return as_rows(batch)


def learn(
    cfg: Cfg, env: Env, state: State, rollout: Rollout, key: Key, index: Array
) -> tuple[State, Metrics]:
    """Make `update_epochs` passes over a rollout, with a gradient step for each minibatch."""
    if cfg.policy.normalize_reward:
        state = track_returns(cfg, state, rollout.steps, rollout.active)
    batch = make_batch(cfg, env, state.agent, rollout)

    # Each row of `indices` lists the teams' steps in one minibatch. By default, each pass shuffles
    # the batch and all `weights` are 1. Only the prioritised sampler reads `error`.
    batch, (indices, weights) = scanrl.minibatches(
        cfg.buffer,
        batch,
        error=jnp.abs(batch.weight * batch.advantage).mean(axis=1),
        key=key,
        size=cfg.train.batch_size,
        passes=cfg.policy.update_epochs,
    )
    lr = learning_rate(cfg, index)
    adam = optimiser(cfg, lr, state.agent.params)

    def update(agent: Agent, row: tuple[Array, Array]) -> tuple[Agent, Metrics]:
        samples, weight = row
        minibatch = jax.tree.map(lambda x: x[samples], batch)
        minibatch = minibatch._replace(weight=minibatch.weight * weight[:, None])
        grads, stats = jax.grad(loss, has_aux=True)(agent.params, cfg, env, minibatch)
        grads = scanrl.device_mean(grads)
        updates, opt_state = adam.update(grads, agent.opt_state, agent.params)
        params = optax.apply_updates(agent.params, updates)
        return agent._replace(params=params, opt_state=opt_state), stats

    # A compiled loop: `update` for each row in turn, with the mean of its statistics.
    agent, stats = scanrl.run_updates(update, state.agent, (indices, weights))

    if cfg.policy.normalize_obs:  # only now, so that the updates saw what π_old saw
        obs_moments = agent.obs_moments.update(rollout.steps.obs, where=rollout.active)
        agent = agent._replace(obs_moments=obs_moments)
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
    """For each row, which is one agent: a sampled action, or without a key the likeliest."""
    policy = actor(cfg, env, agent.params, normalised(cfg, agent, obs), mask)
    action = policy.mode() if key is None else policy.sample(key)
    return action, memory


def value(cfg: Cfg, env: Env, agent: Agent, obs: Obs, mask: Mask, memory: None) -> Array:
    """V for each row, in the environment's own reward."""
    rows = len(jax.tree.leaves(obs)[0])
    is_whole = len(env.roles.of_agents) == env.num_agents and rows % env.num_agents == 0
    if cfg.policy.central_critic and not is_whole:
        raise scanrl.InputError(
            f"a central critic needs a row for each of {env.num_agents} agents."
        )
    scaled_value = critic(cfg, env, agent.params, normalised(cfg, agent, obs))
    return scaled_value * reward_scale(agent)


# ---- Harness hooks ----

ABOUT = scanrl.About(
    actions=("discrete", "multi_discrete", "continuous"),
    agents="team",
    side_by_side=True,
    default_config="mappo/simple_spread",
    check_overrides=("policy.model_cfg.hidden_sizes=[32]", "policy.entropy_coeff=1e-3"),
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
    if not (cfg.policy.shaping and env and env.num_agents):
        return {}
    names = cfg.policy.shaping.info
    if unknown := [name for name in names if name not in env.info_names]:
        return {"policy.shaping.info": f"env.info has no '{unknown[0]}'. Add it there, as a sum."}
    if len(names) not in (1, env.num_agents):
        return {"policy.shaping.info": f"has {len(names)} names. Give one, or {env.num_agents}."}
    return {}


if __name__ == "__main__":
    scanrl.main(__file__)
