"""Proximal policy optimisation (Schulman et al., 2017, arXiv:1707.06347).

    python algos/ppo.py --config configs/ppo/cartpole.yaml [key=value ...]

Where this departs from the paper:
- An episode that a time limit cuts is bootstrapped from its true last observation.
- Advantages are normalised in each minibatch.
- Actor and critic share no weights, so each has its own loss, gradient clipping and Adam.
- Illegal actions have no probability, in sampling, log-probabilities and entropy alike.
- With epsilon exploration, actions come from a behaviour policy μ, not from π_old. Each sample
  and its GAE trace is then weighted by min(1, π_old / μ), after the decoupled objective of
  Hilton et al. (2021, arXiv:2110.00641). Without exploration that weight is 1.

Shapes: T steps of a rollout, N environments, B samples, A actions (or action dimensions).
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array

import scanrl
from scanrl import BaseConfig, Env, EnvState, Mean, Metrics, Moments, State, Transition, option

ABOUT = scanrl.About(buffer="RolloutBuffer", side_by_side=True, default_config="ppo/cartpole")
EPSILON = {"type": ("EpsilonGreedy", "EpsilonSoft")}

# ---- Options ----


@dataclass
class ModelConfig(BaseConfig):
    hidden_sizes: tuple[int, ...] = option((64, 64), "Widths of the dense layers.", ge=1)
    activation: Literal["tanh", "relu", "swish", "elu", "gelu"] = option("tanh", "Nonlinearity.")
    encoder: Literal["mlp", "cnn"] = option("mlp", "`cnn` starts with 16 filters of 3×3.")


@dataclass
class OptimConfig(BaseConfig):
    max_grad_norm: float = option(0.5, "Largest norm of a gradient.", gt=0)
    anneal_lr: bool = option(True, "Lower the learning rate linearly to 0 over the budget.")
    b1: float = option(0.9, "Adam's decay of the mean.", ge=0, lt=1)
    b2: float = option(0.999, "Adam's decay of the variance.", ge=0, lt=1)
    eps: float = option(1e-5, "Adam's epsilon.", gt=0)


@dataclass
class ExplorationConfig(BaseConfig):
    type: Literal["StochasticSampling", "EpsilonGreedy", "EpsilonSoft"] = option(
        "StochasticSampling", "Sample; or, unless acting at random, be greedy, or sample."
    )
    initial_epsilon: float = option(
        1.0, "First chance of acting at random.", ge=0, le=1, needs=EPSILON
    )
    final_epsilon: float = option(
        0.05, "Last chance of acting at random.", ge=0, le=1, needs=EPSILON
    )
    epsilon_timesteps: int = option(10_000, "Steps from first to last.", ge=1, needs=EPSILON)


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
    model_cfg: ModelConfig = option(ModelConfig)
    optim_cfg: OptimConfig = option(OptimConfig)
    exploration_config: ExplorationConfig = option(ExplorationConfig)


def problems(cfg: Any, env: Env | None) -> dict[str, str]:
    """Settings that cannot work together, by key. `env` is None until it has been built."""
    if env and not env.discrete and cfg.policy.exploration_config.type in EPSILON["type"]:
        return {"policy.exploration_config.type": "epsilon exploration needs discrete actions."}
    return {}


# ---- Networks ----


class Network(nn.Module):
    """`scanrl.Dense` and `scanrl.Conv` are flax's layers, arranged to run faster on a CPU."""

    model: ModelConfig
    outputs: int
    gain: float  # of the last layer's initial weights

    @nn.compact
    def __call__(self, obs: Any) -> Array:
        activation = getattr(nn, self.model.activation)
        hidden_init = nn.initializers.orthogonal(2**0.5)
        parts = []
        for x in jax.tree.leaves(obs):  # a dict observation has several
            x = x.astype(jnp.float32)
            if self.model.encoder == "cnn" and x.ndim == 4:
                x = activation(scanrl.Conv(16, (3, 3), padding="VALID", kernel_init=hidden_init)(x))
            parts.append(x.reshape(x.shape[0], -1))
        x = jnp.concatenate(parts, axis=1)
        for width in self.model.hidden_sizes:
            x = activation(scanrl.Dense(width, kernel_init=hidden_init)(x))
        return scanrl.Dense(self.outputs, kernel_init=nn.initializers.orthogonal(self.gain))(x)


class Categorical(NamedTuple):
    log_probs: Array  # [B, A]

    def mode(self) -> Array:
        return self.log_probs.argmax(axis=-1)

    def sample(self, gumbel: Array) -> Array:
        return (self.log_probs + gumbel).argmax(axis=-1)

    def log_prob(self, action: Array) -> Array:
        return (self.log_probs * jax.nn.one_hot(action, self.log_probs.shape[-1])).sum(axis=-1)

    def entropy(self) -> Array:
        return -(jnp.exp(self.log_probs) * self.log_probs).sum(axis=-1)


class Gaussian(NamedTuple):
    mean: Array  # [B, A]
    log_std: Array  # [A]

    def mode(self) -> Array:
        return self.mean

    def sample(self, normal: Array) -> Array:
        return self.mean + jnp.exp(self.log_std) * normal

    def log_prob(self, action: Array) -> Array:
        return jax.scipy.stats.norm.logpdf(action, self.mean, jnp.exp(self.log_std)).sum(axis=-1)

    def entropy(self) -> Array:
        return (self.log_std + 0.5 * jnp.log(2 * jnp.pi * jnp.e)).sum(axis=-1)


def categorical(logits: Array, mask: Array | None) -> Categorical:
    """A softmax over the legal actions. A finite floor keeps 0 · log 0 from being NaN."""
    return Categorical(nn.log_softmax(logits if mask is None else jnp.where(mask, logits, -1e30)))


def actor(cfg: Any, env: Env, params: Any, obs: Any, mask: Array | None) -> Any:
    out: Any = Network(cfg.policy.model_cfg, env.num_actions, 0.01).apply(params["network"], obs)
    return categorical(out, mask) if env.discrete else Gaussian(out, params["log_std"])


def critic(cfg: Any, params: Any, obs: Any) -> Array:
    out: Any = Network(cfg.policy.model_cfg, 1, 1.0).apply(params, obs)
    return out[:, 0]


# ---- State ----


class Learner(NamedTuple):
    params: Any
    opt_state: Any


class Agent(NamedTuple):
    actor: Learner
    critic: Learner
    obs_moments: Moments
    return_moments: Moments  # of the discounted return, which sets the scale of rewards


class Worker(NamedTuple):
    envs: EnvState
    discounted_return: Array  # [N]


class Batch(NamedTuple):
    obs: Any  # [B, ...], normalised
    mask: Array | None  # [B, A]
    action: Array  # [B] or [B, A]
    log_prob: Array  # [B], under π_old
    weight: Array  # [B], min(1, π_old / μ)
    advantage: Array  # [B]
    target: Array  # [B], for the critic


# ---- Mathematics ----


def gae(step: Transition, value: Array, next_value: Array, gamma: Any, trace: Array) -> Array:
    """Generalised advantage estimation (Schulman et al., 2016, arXiv:1506.02438). All are [T, N].

    δ_t = r_t + γ V(s'_t) - V(s_t), where V(s'_t) is 0 only if the episode really terminated.
    A_t = δ_t + γ trace_{t+1} A_{t+1} within an episode, where trace is λ for plain GAE.
    """
    delta = step.reward + gamma * jnp.where(step.terminated, 0.0, next_value) - value
    decay = jnp.where(step.terminated | step.truncated, 0.0, gamma * jnp.roll(trace, -1, axis=0))

    def back(later: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        advantage = now[0] + now[1] * later
        return advantage, advantage

    return jax.lax.scan(back, jnp.zeros_like(delta[0]), (delta, decay), reverse=True)[1]


def clipped_objective(ratio: Array, advantage: Array, clip_eps: Any) -> Array:
    """min(r A, clip(r, 1 - ε, 1 + ε) A): equation 7 of the paper. All are [B]."""
    return jnp.minimum(ratio * advantage, ratio.clip(1 - clip_eps, 1 + clip_eps) * advantage)


def behaviour(kind: str, policy: Any, mask: Array | None, epsilon: Array) -> Any:
    """μ = ε · uniform over the legal actions + (1 - ε) · the greedy action, or π itself."""
    if kind == "StochasticSampling":
        return policy
    greedy = jax.nn.one_hot(policy.mode(), policy.log_probs.shape[-1])
    chosen = greedy if kind == "EpsilonGreedy" else jnp.exp(policy.log_probs)
    uniform = jnp.exp(categorical(jnp.zeros_like(chosen), mask).log_probs)
    probs = epsilon * uniform + (1 - epsilon) * chosen
    return Categorical(jnp.where(probs > 0, jnp.log(probs), -1e30))


def epsilon_at(cfg: Any, epochs: Array) -> Array:
    """ε after a number of epochs, which may have a fraction."""
    options = cfg.policy.exploration_config
    done = jnp.minimum(epochs * (cfg.steps_per_epoch / options.epsilon_timesteps), 1.0)
    return (1 - done) * options.initial_epsilon + done * options.final_epsilon


def actor_loss(cfg: Any, env: Env, params: Any, batch: Batch) -> tuple[Array, Metrics]:
    options, advantage = cfg.policy, batch.advantage
    if options.normalize_advantage:
        advantage -= scanrl.device_mean(advantage.mean())
        advantage /= jnp.sqrt(scanrl.device_mean((advantage**2).mean())) + 1e-8
    policy = actor(cfg, env, params, batch.obs, batch.mask)
    # Exploration can take an action that π_old all but ruled out, whose ratio would overflow.
    log_ratio = (policy.log_prob(batch.action) - batch.log_prob).clip(max=20.0)
    ratio = jnp.exp(log_ratio)
    policy_loss = -(batch.weight * clipped_objective(ratio, advantage, options.clip_eps)).mean()
    entropy = policy.entropy().mean()
    return policy_loss - options.entropy_coeff * entropy, {
        "policy_loss": policy_loss,
        "entropy": entropy,
        "approx_kl": (ratio - 1 - log_ratio).mean(),
        "clip_fraction": (jnp.abs(ratio - 1) > options.clip_eps).mean(),
    }


def critic_loss(cfg: Any, params: Any, batch: Batch) -> tuple[Array, Metrics]:
    value_loss = 0.5 * (batch.weight * (critic(cfg, params, batch.obs) - batch.target) ** 2).mean()
    return value_loss, {"value_loss": value_loss}


# ---- Training ----


def optimiser(cfg: Any, lr: Any) -> optax.GradientTransformation:
    options = cfg.policy.optim_cfg
    adam = optax.adam(lr, options.b1, options.b2, options.eps)
    # Flattened, Adam is a few operations on one vector instead of a few on each array.
    return optax.flatten(optax.chain(optax.clip_by_global_norm(options.max_grad_norm), adam))


def reward_scale(agent: Agent) -> Array:
    """The discounted return's deviation, with a floor for returns that hardly vary."""
    return jnp.maximum(agent.return_moments.std, 0.1 * jnp.abs(agent.return_moments.mean))


def normalised(cfg: Any, agent: Agent, obs: Any) -> Any:
    return agent.obs_moments.normalise(obs) if cfg.policy.normalize_obs else obs


def noise(env: Env, key: Array, shape: tuple[int, ...]) -> Array:
    draw = jax.random.gumbel if env.discrete else jax.random.normal
    return draw(key, (*shape, env.num_actions))


def init(cfg: Any, env: Env, agent_key: Array, worker_key: Array) -> State:
    envs, model = env.reset(worker_key), cfg.policy.model_cfg
    actor_key, critic_key = jax.random.split(agent_key)
    policy: Any = {"network": Network(model, env.num_actions, 0.01).init(actor_key, envs.obs)}
    if not env.discrete:
        policy["log_std"] = jnp.zeros(env.num_actions)
    values, returns = Network(model, 1, 1.0).init(critic_key, envs.obs), jnp.zeros(env.num_envs)
    agent = Agent(
        actor=Learner(policy, optimiser(cfg, cfg.train.lr).init(policy)),
        critic=Learner(values, optimiser(cfg, cfg.train.lr).init(values)),
        obs_moments=Moments.like(envs.obs),
        return_moments=Moments.like(returns),
    )
    return State(agent, Worker(envs, returns))


def collect(
    cfg: Any, env: Env, agent: Agent, envs: EnvState, key: Array, index: Array
) -> tuple[EnvState, tuple[Transition, Array, Array]]:
    """One rollout, with each action's log-probability under π_old and under μ, [T, N, ...]."""
    length, kind = cfg.train.max_rollout_steps, cfg.policy.exploration_config.type

    def step(envs: EnvState, drawn: tuple[Array, Array, Array]) -> tuple[EnvState, Any]:
        action_noise, step_key, epsilon = drawn
        policy = actor(cfg, env, agent.actor.params, normalised(cfg, agent, envs.obs), envs.mask)
        mu = behaviour(kind, policy, envs.mask, epsilon)
        action = mu.sample(action_noise)
        envs, transition = env.step(envs, action, step_key)
        return envs, (transition, policy.log_prob(action), mu.log_prob(action))

    noise_key, env_key = jax.random.split(key)  # drawn for all steps at once, which is faster
    noises, keys = noise(env, noise_key, (length, env.num_envs)), jax.random.split(env_key, length)
    epsilons = epsilon_at(cfg, index + jnp.arange(length) / length)
    return jax.lax.scan(step, envs, (noises, keys, epsilons))


def scale_rewards(cfg: Any, state: State, steps: Transition) -> tuple[State, Transition]:
    """Divide rewards by the running standard deviation of the discounted return."""

    def discount(so_far: Array, step: Transition) -> tuple[Array, Array]:
        so_far = cfg.policy.gamma * so_far + step.reward
        return jnp.where(step.terminated | step.truncated, 0.0, so_far), so_far

    agent, worker = state
    latest, returns = jax.lax.scan(discount, worker.discounted_return, steps)
    agent = agent._replace(return_moments=agent.return_moments.update(returns))
    steps = steps._replace(reward=steps.reward / reward_scale(agent))
    return State(agent, worker._replace(discounted_return=latest)), steps


def make_batch(cfg: Any, agent: Agent, steps: Transition, log_pi: Array, log_mu: Array) -> Batch:
    """Score a rollout [T, N, ...] with the critic, and lay it out as [T · N, ...]."""
    flat = partial(jax.tree.map, lambda x: x.reshape(-1, *x.shape[2:]))
    obs = normalised(cfg, agent, flat(steps.obs))
    next_obs = normalised(cfg, agent, flat(steps.next_obs))
    value, next_value = scanrl.side_by_side(  # on two cores, if one is spare
        lambda: critic(cfg, agent.critic.params, obs).reshape(log_pi.shape),
        lambda: critic(cfg, agent.critic.params, next_obs).reshape(log_pi.shape),
    )
    weight = jnp.exp(jnp.minimum(log_pi - log_mu, 0.0))
    advantage = gae(steps, value, next_value, cfg.policy.gamma, cfg.policy.gae_lambda * weight)
    rest = (steps.mask, steps.action, log_pi, weight, advantage, value + advantage)
    return Batch(obs, *flat(rest))


def descend(cfg: Any, lr: Array, batch: Batch, deal: Any, loss: Any, learner: Learner) -> Any:
    """A gradient step on `loss` for each minibatch that was dealt."""

    def step(learner: Learner, dealt: tuple[Array, Array]) -> tuple[Learner, Metrics]:
        rows, importance = dealt
        minibatch = jax.tree.map(lambda x: x[rows], batch)
        minibatch = minibatch._replace(weight=minibatch.weight * importance)
        grads, stats = jax.grad(loss, has_aux=True)(learner.params, minibatch)
        changes, opt_state = optimiser(cfg, lr).update(scanrl.device_mean(grads), learner.opt_state)
        return Learner(optax.apply_updates(learner.params, changes), opt_state), stats

    return jax.lax.scan(step, learner, deal)


def update(cfg: Any, env: Env, agent: Agent, batch: Batch, key: Array, lr: Array) -> Any:
    """`update_epochs` passes over the batch, for each network."""
    batch, deal = scanrl.minibatches(
        cfg.buffer, batch, batch.advantage, key, cfg.train.batch_size, cfg.policy.update_epochs
    )
    # The two learn apart, so a spare core can take one of them.
    (new_actor, actor_stats), (new_critic, critic_stats) = scanrl.side_by_side(
        lambda: descend(cfg, lr, batch, deal, partial(actor_loss, cfg, env), agent.actor),
        lambda: descend(cfg, lr, batch, deal, partial(critic_loss, cfg), agent.critic),
    )
    return agent._replace(actor=new_actor, critic=new_critic), actor_stats | critic_stats


def epoch(cfg: Any, env: Env, state: State, key: Array, index: Array) -> tuple[State, Metrics]:
    collect_key, update_key = jax.random.split(key)
    envs, rollout = collect(cfg, env, state.agent, state.worker.envs, collect_key, index)
    steps, log_pi, log_mu = rollout
    if cfg.policy.normalize_reward:
        state, steps = scale_rewards(cfg, state, steps)
    batch = make_batch(cfg, state.agent, steps, log_pi, log_mu)
    lr = cfg.train.lr * (1 - index / cfg.train.max_epochs if cfg.policy.optim_cfg.anneal_lr else 1)
    agent, stats = update(cfg, env, state.agent, batch, update_key, lr)
    if cfg.policy.normalize_obs:  # only now, so that the update saw what π_old saw
        agent = agent._replace(obs_moments=agent.obs_moments.update(steps.obs))

    envs, metrics = env.episode_metrics(envs)
    metrics |= {name: Mean(values.mean()) for name, values in stats.items()}
    metrics["explained_variance"] = Mean(1 - batch.advantage.var() / (batch.target.var() + 1e-8))
    metrics["lr"] = lr
    if cfg.policy.exploration_config.type in EPSILON["type"]:
        metrics["epsilon"] = epsilon_at(cfg, index + 1)
    return State(agent, state.worker._replace(envs=envs)), metrics


def train(cfg: Any, env: Env, state: State, key: Array, start: Any, stop: Any) -> Any:
    return scanrl.run_epochs(partial(epoch, cfg, env), state, key, start, stop)


# ---- Using the policy ----


def act(cfg: Any, env: Env, agent: Agent, obs: Any, mask: Any, memory: None, key: Any) -> Any:
    policy = actor(cfg, env, agent.actor.params, normalised(cfg, agent, obs), mask)
    greedy = policy.mode()
    return greedy if key is None else policy.sample(noise(env, key, greedy.shape[:1])), memory


def value(cfg: Any, env: Env, agent: Agent, obs: Any, mask: Any, memory: None) -> Array:
    """V, in the environment's own reward."""
    return critic(cfg, agent.critic.params, normalised(cfg, agent, obs)) * reward_scale(agent)


if __name__ == "__main__":
    scanrl.main(__file__)
