"""Multi-agent PPO (Yu et al., 2022, arXiv:2103.01955), for agents that act at once.

    python algos/mappo.py --config configs/mappo/simple_spread.yaml [key=value ...]

All agents share one actor, which sees only an agent's own observation, and one critic. A central
critic also sees the whole team's. Without that, this is IPPO (de Witt et al., arXiv:2011.09533).

Where this departs from the paper:
- An episode that a time limit cuts is bootstrapped from its true last observation.
- Each agent has its own reward and advantage. One that has finished adds nothing to any loss.
- Rewards are scaled, where the paper normalises the critic's targets. Values are not clipped.
- Actor and critic are clipped apart, and have no memory.

Shapes: T steps of a rollout, N environments, K agents, B steps of a team, A actions.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.nn.initializers import orthogonal

import scanrl
from scanrl import BaseConfig, Env, Mask, Obs, Transition, option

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


@dataclass
class Config(BaseConfig):
    central_critic: bool = option(True, "Show the critic every agent's observation. false: IPPO.")
    gamma: float = option(0.99, "Discount.", ge=0, le=1)
    gae_lambda: float = option(0.95, "GAE's trade of bias (0) against variance (1).", ge=0, le=1)
    clip_eps: float = option(0.2, "How far the probability ratio may usefully move from 1.", gt=0)
    entropy_coeff: float = option(0.01, "Weight of the entropy bonus.", ge=0)
    update_epochs: int = option(4, "Passes over each rollout.", ge=1)
    normalize_obs: bool = option(False, "Standardise observations with running moments.")
    normalize_reward: bool = option(False, "Divide rewards by the discounted return's deviation.")
    model_cfg: ModelConfig = option(ModelConfig)
    optim_cfg: OptimConfig = option(OptimConfig)


Cfg = scanrl.RunConfig[Config]  # `cfg.policy` is the Config above


# ---- Networks and state ----


class Network(nn.Module):
    """From one row for each agent. `scanrl.Dense` and `Conv` are flax's, but faster on a CPU."""

    model: ModelConfig
    keys: tuple[str, ...] | None  # of a dict observation, that it sees; None for all
    sizes: tuple[int, ...]
    outputs: int
    gain: float  # of the last layer's initial weights
    team: int = 0  # above 0, so many rows in turn are a team, and each sees them all

    @nn.compact
    def __call__(self, obs: Obs) -> Array:
        activation, weights = getattr(nn, self.model.activation), orthogonal(2**0.5)
        parts = []
        for x in jax.tree.leaves({key: obs[key] for key in self.keys} if self.keys else obs):
            if self.model.encoder == "cnn" and x.ndim == 4:
                x = activation(scanrl.Conv(16, (3, 3), padding="VALID", kernel_init=weights)(x))
            parts.append(scanrl.flatten(x))
        x = jnp.concatenate(parts, axis=1)
        if self.team:
            whole = x.reshape(-1, self.team * x.shape[1])
            x = jnp.concatenate([x, whole.repeat(self.team, axis=0)], axis=1)
        for width in self.sizes:
            x = activation(scanrl.Dense(width, kernel_init=weights)(x))
        return scanrl.Dense(self.outputs, kernel_init=orthogonal(self.gain))(x)


def networks(cfg: Cfg, env: Env) -> dict[str, Any]:
    model, team = cfg.policy.model_cfg, env.num_agents if cfg.policy.central_critic else 0
    sizes = model.hidden_sizes if model.critic_hidden_sizes is None else model.critic_hidden_sizes
    return {
        "actor": Network(model, model.actor_obs, model.hidden_sizes, env.num_actions, 0.01),
        "critic": Network(model, model.critic_obs, sizes, 1, 1.0, team),
    }


def actor(cfg: Cfg, env: Env, params: dict, obs: Obs, mask: Mask) -> Any:
    """π for each row."""
    out = networks(cfg, env)["actor"].apply(params["actor"], obs)
    if env.discrete:
        return scanrl.Categorical.masked(out, mask, env.choices)
    return scanrl.Gaussian(out, jnp.broadcast_to(params["log_std"], out.shape))


def critic(cfg: Cfg, env: Env, params: dict, obs: Obs) -> Array:
    """V for each row."""
    return networks(cfg, env)["critic"].apply(params["critic"], obs)[:, 0]


def rows(tree: Any) -> Any:
    """From [B, K, ...] to [B · K, ...]."""
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), tree)


class Agent(NamedTuple):
    params: dict
    opt_state: optax.OptState
    obs_moments: scanrl.Moments
    return_moments: scanrl.Moments  # of the discounted return, which sets the scale of rewards


class Worker(NamedTuple):
    envs: scanrl.EnvState
    discounted_return: Array  # [N, K]


State = scanrl.State[Agent, Worker]


class Batch(NamedTuple):
    obs: Obs  # [B, K, ...], normalised
    mask: Mask  # [B, K, A]
    action: Array
    log_prob: Array  # [B, K], under π_old
    weight: Array  # [B, K]: 0 for an agent that has finished
    advantage: Array  # [B, K]
    target: Array  # [B, K], for the critic


# ---- Mathematics ----


def gae(step: Transition, value: Array, next_value: Array, gamma: Any, trace: Any) -> Array:
    """Generalised advantage estimation (Schulman et al., 2016, arXiv:1506.02438): [T, N, K].

    δ_t = r_t + γ V(s'_t) - V(s_t), where V(s'_t) is 0 only if the agent really terminated.
    """
    delta = step.reward + gamma * jnp.where(step.terminated, 0.0, next_value) - value
    decay = jnp.where(step.terminated | step.truncated, 0.0, gamma * trace)
    return scanrl.discounted_sums(delta, decay, reverse=True)


def loss(params: dict, cfg: Cfg, env: Env, batch: Batch) -> tuple[Array, dict]:
    """PPO's, over the agents that have not finished, and statistics to log."""
    batch, options = rows(batch), cfg.policy
    weight = batch.weight / scanrl.device_mean(batch.weight.mean())

    def mean(x: Array) -> Array:
        return (weight * x).mean()

    advantage = batch.advantage - scanrl.device_mean(mean(batch.advantage))
    advantage /= jnp.sqrt(scanrl.device_mean(mean(advantage**2))) + 1e-8
    policy = actor(cfg, env, params, batch.obs, batch.mask)
    log_ratio = (policy.log_prob(batch.action) - batch.log_prob).clip(max=20.0)  # or exp overflows
    ratio = jnp.exp(log_ratio)
    clipped = ratio.clip(1 - options.clip_eps, 1 + options.clip_eps)

    policy_loss = -mean(jnp.minimum(ratio * advantage, clipped * advantage))
    value_loss = 0.5 * mean((critic(cfg, env, params, batch.obs) - batch.target) ** 2)
    entropy = mean(policy.entropy())
    return policy_loss + value_loss - options.entropy_coeff * entropy, {
        "policy_loss": policy_loss,
        "value_loss": value_loss,
        "entropy": entropy,
        "approx_kl": mean(ratio - 1 - log_ratio),
    }


# ---- Training ----


def optimiser(cfg: Cfg, lr: Any) -> optax.GradientTransformation:
    clip = optax.flatten(optax.clip_by_global_norm(cfg.policy.optim_cfg.max_grad_norm))
    apart = optax.partition({True: clip, False: clip}, lambda x: {k: k == "critic" for k in x})
    return optax.chain(apart, optax.adam(lr, eps=1e-5))


def normalised(cfg: Cfg, agent: Agent, obs: Obs) -> Obs:
    return agent.obs_moments.normalise(obs) if cfg.policy.normalize_obs else obs


def reward_scale(agent: Agent) -> Array:
    """The discounted return's deviation, with a floor for returns that hardly vary."""
    return jnp.maximum(agent.return_moments.std, 0.1 * jnp.abs(agent.return_moments.mean))


def init(cfg: Cfg, env: Env, agent_key: Array, worker_key: Array) -> State:
    envs, returns = env.reset(worker_key), jnp.zeros((env.num_envs, env.num_agents))
    pairs = zip(networks(cfg, env).items(), jax.random.split(agent_key), strict=True)
    params = {name: network.init(key, rows(envs.obs)) for (name, network), key in pairs}
    params |= {} if env.discrete else {"log_std": jnp.zeros(env.num_actions)}
    moments = map(scanrl.Moments.like, rows((envs.obs, returns)))
    agent = Agent(params, optimiser(cfg, cfg.train.lr).init(params), *moments)
    return State(agent, Worker(envs, returns))


def collect(cfg: Cfg, env: Env, state: State, key: Array, index: Array) -> tuple[State, Any, dict]:
    """One rollout [T, N, K, ...]: its steps, their log-probabilities, and who had not finished."""
    agent, worker = state

    def step(envs: scanrl.EnvState, keys: Array) -> tuple[scanrl.EnvState, Any]:
        policy = actor(cfg, env, agent.params, *rows((normalised(cfg, agent, envs.obs), envs.mask)))
        action, active = policy.sample(keys[0]), env.active(envs)
        log_prob = policy.log_prob(action).reshape(active.shape)
        envs, transition = env.step(envs, action.reshape(*active.shape, *action.shape[1:]), keys[1])
        return envs, (transition, log_prob, active)

    keys = jax.random.split(key, (cfg.train.max_rollout_steps, 2))
    envs, rollout = scanrl.scan(step, worker.envs, keys)
    envs, metrics = env.episode_metrics(envs)
    return State(agent, worker._replace(envs=envs)), rollout, metrics


def track_returns(cfg: Cfg, state: State, steps: Transition) -> State:
    """Add the discounted return so far, at each step, to the moments that scale rewards."""
    (agent, worker), going_on = state, ~(steps.terminated | steps.truncated)
    rewards = steps.reward.at[0].add(cfg.policy.gamma * worker.discounted_return)
    returns = scanrl.discounted_sums(rewards, cfg.policy.gamma * jnp.roll(going_on, 1, axis=0))
    agent = agent._replace(return_moments=agent.return_moments.update(returns))
    return State(agent, worker._replace(discounted_return=returns[-1] * going_on[-1]))


def make_batch(cfg: Cfg, env: Env, agent: Agent, rollout: Any) -> Batch:
    """Score a rollout [T, N, K, ...] with the critic, and lay it out as [T · N, K, ...]."""
    steps, log_prob, active = rollout
    if cfg.policy.normalize_reward:
        steps = steps._replace(reward=steps.reward / reward_scale(agent))

    def values(obs: Obs) -> Array:
        return critic(cfg, env, agent.params, rows(obs)).reshape(-1, env.num_agents)

    obs, next_obs = normalised(cfg, agent, steps.obs), normalised(cfg, agent, steps.next_obs)
    value, next_value = scanrl.map_rollout(values, obs, next_obs)
    advantage = gae(steps, value, next_value, cfg.policy.gamma, cfg.policy.gae_lambda)
    weight = active.astype(jnp.float32)
    return rows(
        Batch(obs, steps.mask, steps.action, log_prob, weight, advantage, value + advantage)
    )


def learn(cfg: Cfg, env: Env, state: State, rollout: Any, key: Array, index: Array) -> tuple:
    """`update_epochs` passes over a rollout, with a gradient step for each minibatch of teams."""
    state = track_returns(cfg, state, rollout[0]) if cfg.policy.normalize_reward else state
    batch = make_batch(cfg, env, state.agent, rollout)
    error = jnp.abs(batch.weight * batch.advantage).mean(axis=1)
    batch, deal = scanrl.minibatches(
        cfg.buffer, batch, error, key, cfg.train.batch_size, cfg.policy.update_epochs
    )
    lr = cfg.train.lr * (1 - index / cfg.epochs if cfg.policy.optim_cfg.anneal_lr else 1)

    def update(agent: Agent, dealt: tuple[Array, Array]) -> tuple[Agent, dict]:
        minibatch = jax.tree.map(lambda x: x[dealt[0]], batch)
        minibatch = minibatch._replace(weight=minibatch.weight * dealt[1][:, None])
        grads, stats = jax.grad(loss, has_aux=True)(agent.params, cfg, env, minibatch)
        changes, opt_state = optimiser(cfg, lr).update(scanrl.device_mean(grads), agent.opt_state)
        params = optax.apply_updates(agent.params, changes)
        return agent._replace(params=params, opt_state=opt_state), stats

    agent, stats = scanrl.run_updates(update, state.agent, deal)
    if cfg.policy.normalize_obs:  # only now, so that the update saw what π_old saw
        agent = agent._replace(obs_moments=agent.obs_moments.update(rollout[0].obs))
    return State(agent, state.worker), stats | {"lr": lr}


def train(cfg: Cfg, env: Env, state: State, key: Array, start: Array, stop: Array) -> tuple:
    def epoch(state: State, key: Array, index: Array) -> tuple[State, dict]:
        collect_key, learn_key = jax.random.split(key)
        state, rollout, metrics = collect(cfg, env, state, collect_key, index)
        state, stats = learn(cfg, env, state, rollout, learn_key, index)
        return state, metrics | stats

    return scanrl.run_epochs(epoch, state, key, start, stop)


# ---- Using the policy ----


def act(
    cfg: Cfg, env: Env, agent: Agent, obs: Obs, mask: Mask, memory: None, key: Array | None
) -> tuple[Array, None]:
    """Each row is one agent."""
    policy = actor(cfg, env, agent.params, normalised(cfg, agent, obs), mask)
    return policy.mode() if key is None else policy.sample(key), memory


def value(cfg: Cfg, env: Env, agent: Agent, obs: Obs, mask: Mask, memory: None) -> Array:
    if cfg.policy.central_critic and jax.tree.leaves(obs)[0].shape[0] % env.num_agents:
        raise scanrl.InputError(
            f"a central critic needs a row for each of {env.num_agents} agents."
        )
    return critic(cfg, env, agent.params, normalised(cfg, agent, obs)) * reward_scale(agent)


# ---- Harness hooks ----

ABOUT = scanrl.About(
    actions=("discrete", "multi_discrete", "continuous"),
    agents="team",
    default_config="mappo/simple_spread",
    check_overrides=("policy.model_cfg.hidden_sizes=[32]", "policy.entropy_coeff=1e-3"),
)


def needs(cfg: Cfg) -> scanrl.Needs:
    model = cfg.policy.model_cfg
    actor, critic = model.actor_obs, model.critic_obs
    images = "policy.model_cfg.encoder" if model.encoder != "mlp" else None
    width = max((1, *model.hidden_sizes, *(model.critic_hidden_sizes or ())))
    return scanrl.Needs(width=width, images=images, actor_obs=actor, critic_obs=critic)


if __name__ == "__main__":
    scanrl.main(__file__)
