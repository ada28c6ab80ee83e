"""Parallelised Q-network, PQN (Gallici et al., 2024, arXiv:2407.04811).

    python algos/pqn.py --config configs/pqn/cartpole.yaml [key=value ...]

Q(λ) on the newest rollout of many environments. LayerNorm keeps it stable, so it needs neither a
replay buffer nor a target network.

Where this departs from the paper and the authors' code (mttga/purejaxql):
- An episode that a time limit cuts is bootstrapped from its true last observation.
- Every step of a λ-return uses the value of its own next observation, as in the paper. In the
  code, a rollout's last step but one uses the value of the observation after that.
- Illegal actions count for nothing, in exploration and targets alike.
- There is no BatchNorm of the observations, which the authors have as an option, and no weight
  decay. Grids are not divided by 255, as their MinAtar script does.
- Rewards are not scaled, where the authors' CartPole config multiplies them by 0.1.
- All weights start LeCun normal, where the authors' convolutional networks start He normal.
- ε falls with each step, not each rollout, and over `epsilon_timesteps`, not a share of the budget.
- The learning rate falls with each epoch, not each gradient step.

Shapes: T steps of a rollout, N environments, B samples, A actions.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple, cast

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
    hidden_sizes: tuple[int, ...] = option((128, 128), "Widths of the dense layers.", ge=1)
    activation: Literal["tanh", "relu", "swish", "elu", "gelu"] = option("relu", "Nonlinearity.")
    encoder: Literal["mlp", "cnn", "nature"] = option("mlp", "`cnn` for grids, `nature` for video.")


@dataclass
class OptimConfig(BaseConfig):
    max_grad_norm: float | None = option(10.0, "Largest norm of a gradient. null: any.", gt=0)
    anneal_lr: bool = option(True, "Lower the learning rate linearly to 0 over the budget.")
    b1: float = option(0.9, "RAdam's decay of the mean.", ge=0, lt=1)
    b2: float = option(0.999, "RAdam's decay of the variance.", ge=0.7, lt=1)
    eps: float = option(1e-8, "RAdam's epsilon.", gt=0)


@dataclass
class ExplorationConfig(BaseConfig):
    type: Literal["EpsilonGreedy"] = option("EpsilonGreedy", "Unless acting at random, be greedy.")
    initial_epsilon: float = option(1.0, "First chance of acting at random.", ge=0, le=1)
    final_epsilon: float = option(0.05, "Last chance of acting at random.", ge=0, le=1)
    epsilon_timesteps: int = option(10_000, "Steps from first to last.", ge=1)


@dataclass
class Config(BaseConfig):
    gamma: float = option(0.99, "Discount.", ge=0, le=1)
    q_lambda: float = option(0.65, "λ: 0 bootstraps at once, and 1 only at the end.", ge=0, le=1)
    update_epochs: int = option(2, "Passes over each rollout.", ge=1)
    model_cfg: ModelConfig = option(ModelConfig)
    optim_cfg: OptimConfig = option(OptimConfig)
    exploration_config: ExplorationConfig = option(ExplorationConfig)


Cfg = scanrl.RunConfig[Config]  # `cfg.policy` is the Config above


# ---- Networks ----


class Network(nn.Module):
    """`scanrl.Dense` and `scanrl.Conv` are flax's layers, arranged to run faster on a CPU."""

    model: ModelConfig
    outputs: int
    history: int  # `env.history`

    @nn.compact
    def __call__(self, obs: Obs) -> Array:
        activation = getattr(nn, self.model.activation)
        if self.model.encoder == "cnn":
            obs = scanrl.as_grids(obs, self.history)
        parts = []
        for x in jax.tree.leaves(obs):  # a dict observation has several
            if self.model.encoder == "nature":
                x = scanrl.NatureCNN(layer_norm=True, history=self.history)(x)
            if self.model.encoder == "cnn" and x.ndim == 4:
                x = scanrl.Conv(16, (3, 3), padding="VALID")(x)
                x = activation(nn.LayerNorm()(x))
            parts.append(scanrl.flatten(x))
        x = jnp.concatenate(parts, axis=1)
        for width in self.model.hidden_sizes:
            x = scanrl.Dense(width)(x)
            x = activation(nn.LayerNorm()(x))
        return scanrl.Dense(self.outputs)(x)


def network(cfg: Cfg, env: Env) -> Network:
    return Network(cfg.policy.model_cfg, env.num_actions, env.history)


def q_values(cfg: Cfg, env: Env, params: Params, obs: Obs) -> Array:
    """Q(s, ·) [B, A]."""
    return cast(Array, network(cfg, env).apply(params, obs))


# ---- State ----


class Agent(NamedTuple):
    params: Params
    opt_state: optax.OptState


class Worker(NamedTuple):
    envs: scanrl.EnvState


State = scanrl.State[Agent, Worker]


class Rollout(NamedTuple):
    steps: Transition  # [T, N, ...]
    q: Array  # [T, N, A], by the network that acted


class Batch(NamedTuple):
    obs: Obs  # [B, ...]
    action: Array  # [B]
    target: Array  # [B]


# ---- Mathematics ----


def legal(q: Array, mask: Mask) -> Array:
    return jnp.ones(q.shape, bool) if mask is None else mask


def pick(q: Array, action: Array) -> Array:
    """Q(s, a) [B]. Unlike indexing, this has a gradient that needs no scatter."""
    return jnp.where(action[:, None] == jnp.arange(q.shape[1]), q, 0.0).sum(axis=1)


def greedy(q: Array, mask: Mask) -> Array:
    return jnp.where(legal(q, mask), q, -jnp.inf).argmax(axis=1)


def best_value(q: Array, mask: Mask) -> Array:
    """The largest `q` [..., A] of a legal action, or 0 where no action is legal."""
    mask = legal(q, mask)
    return jnp.where(mask.any(axis=-1), q.max(axis=-1, where=mask, initial=-jnp.inf), 0.0)


def lambda_returns(step: Transition, next_q: Array, gamma: Scalar, q_lambda: Scalar) -> Array:
    """Peng's Q(λ): G_t = r_t + γ ((1 - λ) max_a Q(s'_t, a) + λ G_{t+1}). `next_q` is [T, N, A].

    λ is 0 at the last step of an episode or of the rollout, and Q is 0 after a real termination.
    """
    next_value = jnp.where(step.terminated, 0.0, best_value(next_q, step.next_mask))
    is_last = (jnp.arange(len(next_q)) == len(next_q) - 1)[:, None]
    trace = jnp.where(step.terminated | step.truncated | is_last, 0.0, q_lambda)
    immediate = step.reward + gamma * (1 - trace) * next_value
    return scanrl.discounted_sums(immediate, gamma * trace, reverse=True)


def epsilon_greedy(q: Array, mask: Mask, epsilon: Scalar, key: Key) -> Array:
    """With probability ε any legal action, or else the greedy one."""
    # The first column decides whether to explore. The largest of the others is a uniform choice.
    noise = jax.random.uniform(key, (len(q), 1 + q.shape[1]))
    return greedy(jnp.where(noise[:, :1] < epsilon, noise[:, 1:], q), mask)


def epsilon_at(cfg: Cfg, epochs: Array) -> Array:
    """ε after a number of epochs, which may have a fraction."""
    options = cfg.policy.exploration_config
    progress = jnp.minimum(epochs * (cfg.steps_per_epoch / options.epsilon_timesteps), 1.0)
    return (1 - progress) * options.initial_epsilon + progress * options.final_epsilon


def loss(params: Params, cfg: Cfg, env: Env, batch: Batch, weight: Array) -> tuple[Array, Array]:
    """The weighted error of Q(s, a) from its target, and Q(s, a) itself [B]."""
    q = pick(q_values(cfg, env, params, batch.obs), batch.action)
    return (weight * optax.l2_loss(q, batch.target)).mean(), q


# ---- Training ----


def learning_rate(cfg: Cfg, index: Array) -> Scalar:
    """The rate in epoch `index`. An annealed rate stays at 0 once the budget is spent."""
    if not cfg.policy.optim_cfg.anneal_lr:
        return cfg.train.lr
    return cfg.train.lr * jnp.maximum(1 - cfg.progress(index), 0.0)


def optimiser(cfg: Cfg, lr: Scalar) -> optax.GradientTransformation:
    options = cfg.policy.optim_cfg
    limit = options.max_grad_norm
    clip = optax.identity() if limit is None else optax.clip_by_global_norm(limit)
    # `eps_root` is too small to change an update. It keeps a meta-gradient finite.
    adam = optax.radam(lr, options.b1, options.b2, options.eps, eps_root=1e-30)
    return optax.chain(clip, adam)


def init(cfg: Cfg, env: Env, agent_key: Key, worker_key: Key) -> State:
    envs = env.reset(worker_key)
    params = network(cfg, env).init(agent_key, envs.obs)
    agent = Agent(params=params, opt_state=optimiser(cfg, cfg.train.lr).init(params))
    return State(agent, Worker(envs))


def collect(
    cfg: Cfg, env: Env, state: State, key: Key, index: Array
) -> tuple[State, Rollout, Metrics]:
    """Play T steps in each environment."""
    agent, worker = state
    length = cfg.train.max_rollout_steps

    def step(envs: scanrl.EnvState, inputs: tuple[Key, Array]) -> tuple[scanrl.EnvState, Rollout]:
        (action_key, step_key), epsilon = inputs
        q = q_values(cfg, env, agent.params, envs.obs)
        action = epsilon_greedy(q, envs.mask, epsilon, action_key)
        envs, transition = env.step(envs, action, step_key)
        return envs, Rollout(steps=transition, q=q)

    epsilons = epsilon_at(cfg, index + jnp.arange(length) / length)
    keys = jax.random.split(key, (length, 2))
    envs, rollout = scanrl.scan(step, worker.envs, (keys, epsilons))

    envs, metrics = env.episode_metrics(envs)
    metrics["epsilon"] = epsilon_at(cfg, index + 1)
    return State(agent, Worker(envs)), rollout, metrics


def learn(
    cfg: Cfg, env: Env, state: State, rollout: Rollout, key: Key, index: Array
) -> tuple[State, Metrics]:
    """Work out the targets once, and make `update_epochs` passes over them in minibatches."""
    agent, worker = state
    options = cfg.policy
    steps = rollout.steps

    def q_of(obs: Obs) -> Array:
        return q_values(cfg, env, agent.params, obs)

    if cfg.is_async:  # the rollout's values are an older network's
        (next_q,) = scanrl.map_rollout(q_of, steps.next_obs)
    else:
        next_q = scanrl.next_values(q_of, steps.next_obs, rollout.q, steps.truncated)
    target = lambda_returns(steps, next_q, options.gamma, options.q_lambda)
    batch = Batch(obs=steps.obs, action=steps.action, target=target)
    batch = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), batch)

    # Each row of `indices` lists the samples of one minibatch. By default, each pass shuffles the
    # batch and all `weights` are 1. Only the prioritised sampler reads `error`.
    batch, (indices, weights) = scanrl.minibatches(
        cfg.buffer,
        batch,
        error=batch.target - pick(rollout.q.reshape(-1, env.num_actions), batch.action),
        key=key,
        size=cfg.train.batch_size,
        passes=options.update_epochs,
    )
    lr = learning_rate(cfg, index)

    def update(agent: Agent, row: tuple[Array, Array]) -> tuple[Agent, Metrics]:
        samples, weight = row
        minibatch = jax.tree.map(lambda x: x[samples], batch)
        loss_and_grads = jax.value_and_grad(loss, has_aux=True)
        (total, q), grads = loss_and_grads(agent.params, cfg, env, minibatch, weight)
        grads = scanrl.device_mean(grads)
        updates, opt_state = optimiser(cfg, lr).update(grads, agent.opt_state, agent.params)
        params = optax.apply_updates(agent.params, updates)
        return Agent(params=params, opt_state=opt_state), {"loss": total, "q_value": q.mean()}

    # A compiled loop: `update` for each row in turn, with the mean of its statistics.
    agent, stats = scanrl.run_updates(update, agent, (indices, weights))
    stats["lr"] = lr
    return State(agent, worker), stats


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
    q = q_values(cfg, env, agent.params, obs)
    if key is None:
        return greedy(q, mask), memory
    epsilon = cfg.policy.exploration_config.final_epsilon
    return epsilon_greedy(q, mask, epsilon, key), memory


def value(cfg: Cfg, env: Env, agent: Agent, obs: Obs, mask: Mask, memory: None) -> Array:
    """The largest Q of a legal action. With λ above 0, it includes some of exploration's cost."""
    return best_value(q_values(cfg, env, agent.params, obs), mask)


# ---- Harness hooks ----

ABOUT = scanrl.About(
    actions=("discrete",),
    halves=True,
    default_config="pqn/cartpole",
    check_overrides=(
        "policy={model_cfg: {hidden_sizes: [32]}, optim_cfg: {b2: 0.9}}",
        "policy.exploration_config.epsilon_timesteps=5000",
    ),
)


def needs(cfg: Cfg) -> scanrl.Needs:
    model = cfg.policy.model_cfg
    return scanrl.Needs(
        width=max(model.hidden_sizes, default=1),
        images=None if model.encoder == "mlp" else "policy.model_cfg.encoder",
        history_as_channels=True,
    )


def problems(cfg: Cfg, env: Env | None) -> dict[str, str]:
    """Settings that cannot work together, by key. `env` is None until it has been built."""
    if 1 in cfg.policy.model_cfg.hidden_sizes:
        return {"policy.model_cfg.hidden_sizes": "LayerNorm erases a layer of 1. Use 2 or more."}
    return {}


if __name__ == "__main__":
    scanrl.main(__file__)
