"""Recurrent PPO: PPO (Schulman et al., 2017, arXiv:1707.06347) with a memory, for tasks that hide
part of their state. The memory is a GRU, a minGRU or a transformer over a window.

    python algos/ppo_rnn.py --config configs/ppo_rnn/memory_chain.yaml [key=value ...]

As in the authors' code (`ppo2` in openai/baselines), a minibatch is whole sequences: each is one
environment's rollout, replayed from the memory that it began with. Memory is cleared when an
episode ends. It passes from one rollout to the next, but gradients do not.

Where this departs from that code and the paper:
- The actor and the critic each have a memory, where the code shares one LSTM. Their heads read the
  memory's input as well as its output.
- An episode that a time limit cuts is bootstrapped from its true last observation and its memory.
- The value loss is not clipped, as it is in the code. `clip_eps` is not annealed, as it is in the
  paper's Atari runs.
- Observations and rewards are normalised only on request. Their moments are updated after each
  rollout, not each step. The scale of rewards has a floor, and scaled rewards are not clipped.
- Continuous actions are sampled for a range of [-1, 1], which is then scaled to the task's.
- Illegal actions have no probability, in sampling, log-probabilities and entropy alike.
- `approx_kl` is the mean of r - 1 - log r, and evaluation is greedy.
- With asynchronous rollouts, the policy μ that acted is an epoch older than π_old. A sample then
  weighs min(1, π_old / μ), and the critic's target is V-trace (arXiv:1802.01561).

Unlike ppo.py, and like the authors' code, this clips the gradient's norm as a whole. So it has a
`value_coeff`, which sets the critic's share of that norm.

Shapes: T steps of a rollout, N environments, A actions (or dimensions), K choices, and M numbers
in a memory.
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
    hidden_sizes: tuple[int, ...] = option((64,), "Widths of the layers before the memory.", ge=1)
    critic_hidden_sizes: tuple[int, ...] | None = option(None, "null: `hidden_sizes`.", ge=1)
    memory: Literal["gru", "mingru", "transformer"] = option("gru", "The kind of memory.")
    memory_size: int = option(64, "Width of the memory.", ge=1)
    memory_layers: int = option(1, "Layers of the memory.", ge=1)
    memory_window: int = option(
        16, "Steps attended to, with the present one.", ge=2, needs={"memory": ("transformer",)}
    )
    activation: Literal["tanh", "relu", "swish", "elu", "gelu"] = option("tanh", "Nonlinearity.")
    encoder: Literal["mlp", "cnn", "nature"] = option("mlp", "`cnn` for grids, `nature` for video.")
    actor_obs: tuple[str, ...] | None = option(None, "Observation keys for the actor. null: all.")
    critic_obs: tuple[str, ...] | None = option(None, "Those for the critic. null: all.")
    initial_log_std: float = option(0.0, "Of a continuous action.", ge=-10, le=2, static=True)


@dataclass
class OptimConfig(BaseConfig):
    max_grad_norm: float = option(0.5, "Largest norm of a gradient.", gt=0)
    anneal_lr: bool = option(True, "Lower the learning rate linearly to 0 over the budget.")
    b1: float = option(0.9, "Adam's decay of the mean.", ge=0, lt=1)
    b2: float = option(0.999, "Adam's decay of the variance.", ge=0, lt=1)
    eps: float = option(1e-5, "Adam's epsilon.", gt=0)


@dataclass
class Config(BaseConfig):
    gamma: float = option(0.99, "Discount.", ge=0, le=1)
    gae_lambda: float = option(0.95, "GAE's trade of bias (0) against variance (1).", ge=0, le=1)
    clip_eps: float = option(0.2, "How far the probability ratio may usefully move from 1.", gt=0)
    entropy_coeff: float = option(0.01, "Weight of the entropy bonus.", ge=0)
    value_coeff: float = option(0.5, "Weight of the value loss.", ge=0)
    update_epochs: int = option(4, "Passes over each rollout.", ge=1)
    normalize_advantage: bool = option(True, "Standardise advantages in each minibatch.")
    normalize_obs: bool = option(False, "Standardise observations with running moments.")
    normalize_reward: bool = option(False, "Divide rewards by the discounted return's deviation.")
    model_cfg: ModelConfig = option(ModelConfig)
    optim_cfg: OptimConfig = option(OptimConfig)


Cfg = scanrl.RunConfig[Config]  # `cfg.policy` is the Config above


# ---- Networks ----

Distribution = scanrl.Categorical | scanrl.Gaussian
HIDDEN_INIT = orthogonal(2**0.5)
ACTOR, CRITIC = 0, 1  # the rows of an environment's memory, [2, M]


def memory_layer(model: ModelConfig) -> scanrl.Memory:
    if model.memory == "mingru":
        return scanrl.MinGRU(model.memory_size, model.memory_layers)
    if model.memory == "transformer":
        return scanrl.Transformer(model.memory_size, model.memory_layers, model.memory_window)
    return scanrl.GRU(model.memory_size, model.memory_layers, name="GRUCell_0")  # as in checkpoints


def forget(memory: Array, done: Array) -> Array:
    """Clear the memory [N, M] of each environment whose episode has ended."""
    return jnp.where(done[:, None], 0.0, memory)


class Network(nn.Module):
    """The actor or the critic: dense layers, a memory and a head.

    `scanrl.Dense` and `scanrl.Conv` are flax's layers, arranged to run faster.
    """

    model: ModelConfig
    history: int  # `env.history`
    keys: tuple[str, ...] | None  # of a dict observation, that it sees; None for all
    sizes: tuple[int, ...]  # of the dense layers
    outputs: int
    gain: float  # of the head's initial weights

    @nn.compact
    def __call__(
        self, memory: Array, obs: Obs, done: Array, next_obs: Obs | None = None
    ) -> tuple[Array, Array]:
        """From memory [N, M], obs [T, N, ...] and whether each step ended its episode [T, N].

        Returns the outputs and the last memory. With `next_obs`, T more outputs follow: one for
        each of those, with the memory of the episode that led to it, even if that has ended.
        """
        if next_obs is not None:
            obs = jax.tree.map(lambda *xs: jnp.concatenate(xs), obs, next_obs)
        length, count = done.shape
        x = self.encode(obs)
        steps = x.reshape(-1, count, x.shape[1])
        next_steps = None if next_obs is None else steps[length:]
        layer = memory_layer(self.model)
        y, memory, next_y = layer.unroll(memory, steps[:length], done, next_steps)
        if next_y is not None:
            y = jnp.concatenate([y, next_y])
        x = jnp.concatenate([x, y.reshape(x.shape[0], -1)], axis=1)
        out = scanrl.Dense(self.outputs, kernel_init=orthogonal(self.gain))(x)
        return out.reshape(-1, count, self.outputs), memory

    def encode(self, obs: Obs) -> Array:
        """From [T, N, ...] to [T · N, features]."""
        activation = getattr(nn, self.model.activation)
        if self.keys:
            obs = {key: obs[key] for key in self.keys}
        obs = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), obs)
        if self.model.encoder == "nature":
            obs = scanrl.NatureCNN(HIDDEN_INIT, history=self.history)(obs)
        if self.model.encoder == "cnn":
            obs = scanrl.as_grids(obs, self.history)
        parts = []
        for x in jax.tree.leaves(obs):  # a dict observation has several
            if self.model.encoder == "cnn" and x.ndim == 4:
                x = activation(scanrl.Conv(16, (3, 3), padding="VALID", kernel_init=HIDDEN_INIT)(x))
            parts.append(scanrl.flatten(x))
        x = jnp.concatenate(parts, axis=1)
        for width in self.sizes:
            x = activation(scanrl.Dense(width, kernel_init=HIDDEN_INIT)(x))
        return x


def critic_sizes(model: ModelConfig) -> tuple[int, ...]:
    return model.hidden_sizes if model.critic_hidden_sizes is None else model.critic_hidden_sizes


def actor_network(cfg: Cfg, env: Env) -> Network:
    model = cfg.policy.model_cfg
    return Network(
        model,
        history=env.history,
        keys=model.actor_obs,
        sizes=model.hidden_sizes,
        outputs=env.num_actions,
        gain=0.01,
    )


def critic_network(cfg: Cfg, env: Env) -> Network:
    model = cfg.policy.model_cfg
    return Network(
        model,
        history=env.history,
        keys=model.critic_obs,
        sizes=critic_sizes(model),
        outputs=1,
        gain=1.0,
    )


def actor(
    cfg: Cfg, env: Env, params: Params, memory: Array, obs: Obs, done: Array, mask: Mask
) -> tuple[Distribution, Array]:
    """The policy [T, N], and the last memory [N, M]."""
    network = actor_network(cfg, env)
    out, memory = cast(tuple[Array, Array], network.apply(params["actor"], memory, obs, done))
    if env.discrete:
        return scanrl.Categorical.masked(out, mask, env.choices), memory
    log_std = jnp.broadcast_to(params["log_std"], out.shape)
    return scanrl.Gaussian(mean=out, log_std=log_std), memory


def critic(
    cfg: Cfg, env: Env, params: Params, memory: Array, obs: Obs, done: Array, next_obs: Obs = None
) -> tuple[Array, Array]:
    """The values [T, N], then any `next_obs`' values [T, N]; and the last memory [N, M]."""
    result = critic_network(cfg, env).apply(params["critic"], memory, obs, done, next_obs)
    out, memory = cast(tuple[Array, Array], result)
    return out[..., 0], memory


def one_step(obs: Obs) -> tuple[Obs, Array]:
    """Observations [N, ...] as a sequence of one step, with its `done`."""
    count = jax.tree.leaves(obs)[0].shape[0]
    return jax.tree.map(lambda x: x[None], obs), jnp.zeros((1, count), bool)


# ---- State ----


class Agent(NamedTuple):
    """What is learned."""

    params: Params
    opt_state: optax.OptState
    obs_moments: scanrl.Moments
    return_moments: scanrl.Moments  # of the discounted return, which sets the scale of rewards


class Worker(NamedTuple):
    """The episodes in progress."""

    envs: scanrl.EnvState
    memory: Array  # [N, 2, M], before `envs.obs`
    discounted_return: Array  # [N]


State = scanrl.State[Agent, Worker]


class Rollout(NamedTuple):
    """Besides the steps, what the weights that acted made of them."""

    steps: Transition  # [T, N, ...]
    memory: Array  # [N, 2, M], before the first step
    log_mu: Array  # [T, N]: each action's log-probability under μ, the policy that took it
    value: Array  # [T, N]
    next_value: Array  # [T, N], of the true next observation, even if the episode was cut


class Batch(NamedTuple):
    obs: Obs  # [T, N, ...], normalised
    done: Array  # [T, N]
    mask: Mask  # [T, N, A]
    action: Array  # [T, N], [T, N, K] or [T, N, A]
    log_prob: Array  # [T, N], under π_old
    weight: Array | None  # [T, N]; None if μ is π_old
    advantage: Array  # [T, N]
    target: Array  # [T, N], for the critic
    error: Array  # [T, N]: the target less the value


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
    """min(r A, clip(r, 1 - ε, 1 + ε) A): equation 7 of the paper. All are [T, N]."""
    return jnp.minimum(ratio * advantage, ratio.clip(1 - clip_eps, 1 + clip_eps) * advantage)


def loss(
    params: Params, cfg: Cfg, env: Env, memory: Array, batch: Batch, weight: Array
) -> tuple[Array, Metrics]:
    """`memory` [N, 2, M] is what each sequence began with, and `weight` [N] its importance."""
    options = cfg.policy
    advantage = batch.advantage
    if options.normalize_advantage:  # over the whole minibatch, which devices may share
        advantage -= scanrl.device_mean(advantage.mean())
        advantage /= jnp.sqrt(scanrl.device_mean((advantage**2).mean())) + 1e-8

    policy, _ = actor(cfg, env, params, memory[:, ACTOR], batch.obs, batch.done, batch.mask)
    value, _ = critic(cfg, env, params, memory[:, CRITIC], batch.obs, batch.done)
    log_ratio = policy.log_prob(batch.action) - batch.log_prob
    if batch.weight is not None:  # μ may have done what π_old never would, so exp could overflow
        weight = weight * batch.weight
        log_ratio = log_ratio.clip(max=20.0)
    ratio = jnp.exp(log_ratio)

    policy_loss = -(weight * clipped_objective(ratio, advantage, options.clip_eps)).mean()
    value_loss = 0.5 * (weight * (value - batch.target) ** 2).mean()
    entropy = policy.entropy().mean()
    total = policy_loss + options.value_coeff * value_loss - options.entropy_coeff * entropy
    return total, {
        "policy_loss": policy_loss,
        "value_loss": value_loss,
        "entropy": entropy,
        "approx_kl": (ratio - 1 - log_ratio).mean(),
        "clip_fraction": (jnp.abs(ratio - 1) > options.clip_eps).mean(),
    }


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


# ---- Training ----


def learning_rate(cfg: Cfg, index: Array) -> Scalar:
    """The rate in epoch `index`. An annealed rate stays at 0 once the budget is spent."""
    if not cfg.policy.optim_cfg.anneal_lr:
        return cfg.train.lr
    return cfg.train.lr * jnp.maximum(1 - cfg.progress(index), 0.0)


def optimiser(cfg: Cfg, lr: Scalar) -> optax.GradientTransformation:
    options = cfg.policy.optim_cfg
    # `eps_root` is too small to change an update. It keeps a meta-gradient finite.
    adam = optax.adam(lr, options.b1, options.b2, options.eps, eps_root=1e-30)
    return optax.chain(optax.clip_by_global_norm(options.max_grad_norm), adam)


def initial_memory(cfg: Cfg) -> Array:
    return jnp.zeros((2, memory_layer(cfg.policy.model_cfg).size))


def init(cfg: Cfg, env: Env, agent_key: Key, worker_key: Key) -> State:
    envs = env.reset(worker_key)
    memory = jnp.tile(initial_memory(cfg), (env.num_envs, 1, 1))
    example = (memory[:, ACTOR], *one_step(envs.obs))
    actor_key, critic_key = jax.random.split(agent_key)
    params: Params = {
        "actor": actor_network(cfg, env).init(actor_key, *example),
        "critic": critic_network(cfg, env).init(critic_key, *example),
    }
    if not env.discrete:
        params["log_std"] = jnp.zeros(env.num_actions) + cfg.policy.model_cfg.initial_log_std
    opt_state = optimiser(cfg, cfg.train.lr).init(params)
    worker = Worker(envs=envs, memory=memory, discounted_return=jnp.zeros(env.num_envs))
    agent = Agent(
        params=params,
        opt_state=opt_state,
        obs_moments=scanrl.Moments.like(envs.obs),
        return_moments=scanrl.Moments.like(worker.discounted_return),
    )
    return State(agent, worker)


def values(
    cfg: Cfg, env: Env, agent: Agent, memory: Array, steps: Transition
) -> tuple[Array, Array, Array]:
    """V(s) and V(s') for a rollout, and the critic's memory after it."""
    obs, next_obs = normalised(cfg, agent, steps.obs), normalised(cfg, agent, steps.next_obs)
    done = steps.terminated | steps.truncated
    both, memory = critic(cfg, env, agent.params, memory, obs, done, next_obs)
    value, next_value = jnp.split(both, 2)
    return value, next_value, memory


def collect(
    cfg: Cfg, env: Env, state: State, key: Key, index: Array
) -> tuple[State, Rollout, Metrics]:
    """Play T steps in each environment."""
    agent, worker = state
    length = cfg.train.max_rollout_steps

    def step(carry: tuple[scanrl.EnvState, Array], keys: Key) -> tuple[tuple, tuple]:
        envs, memory = carry
        action_key, step_key = keys
        obs, done = one_step(normalised(cfg, agent, envs.obs))
        policy, memory = actor(cfg, env, agent.params, memory, obs, done, envs.mask)
        action = policy.sample(action_key)  # [1, N]: a sequence of one step
        envs, transition = env.step(envs, action[0], step_key)
        memory = forget(memory, transition.terminated | transition.truncated)
        log_mu = policy.log_prob(action)[0]
        return (envs, memory), (transition, log_mu)

    first = (worker.envs, worker.memory[:, ACTOR])
    keys = jax.random.split(key, (length, 2))
    (envs, actor_memory), (steps, log_mu) = scanrl.scan(step, first, keys)

    # The critic has no part in acting, so it reads the whole rollout afterwards.
    value, next_value, critic_memory = values(cfg, env, agent, worker.memory[:, CRITIC], steps)
    memory = jnp.stack([actor_memory, critic_memory], axis=1)

    envs, metrics = env.episode_metrics(envs)
    rollout = Rollout(
        steps=steps, memory=worker.memory, log_mu=log_mu, value=value, next_value=next_value
    )
    return State(agent, worker._replace(envs=envs, memory=memory)), rollout, metrics


def make_batch(cfg: Cfg, env: Env, agent: Agent, rollout: Rollout) -> Batch:
    """Estimate the advantages of a rollout."""
    options = cfg.policy
    steps, memory, log_mu, value, next_value = rollout
    if options.normalize_reward:
        steps = steps._replace(reward=steps.reward / reward_scale(agent))
    obs = normalised(cfg, agent, steps.obs)
    done = steps.terminated | steps.truncated

    log_prob = log_mu
    weight = None
    if cfg.is_async:  # older weights acted, so replay with those that this update starts from
        policy, _ = actor(cfg, env, agent.params, memory[:, ACTOR], obs, done, steps.mask)
        value, next_value, _ = values(cfg, env, agent, memory[:, CRITIC], steps)
        log_prob = policy.log_prob(steps.action)
        weight = jnp.exp(jnp.minimum(log_prob - log_mu, 0.0))

    advantage = gae(steps, value, next_value, options.gamma, options.gae_lambda)
    error = advantage
    if weight is not None:  # the next action's weight cuts the critic's trace, but not the actor's
        trace = options.gae_lambda * jnp.roll(weight, -1, axis=0)
        error = gae(steps, value, next_value, options.gamma, trace)
    return Batch(
        obs=obs,
        done=done,
        mask=steps.mask,
        action=steps.action,
        log_prob=log_prob,
        weight=weight,
        advantage=advantage,
        target=value + error,
        error=error,
    )


def sequences_per_batch(cfg: Cfg) -> int:
    """A minibatch's size over all of a member's devices, whose number `problems` cannot know."""
    length = cfg.train.max_rollout_steps
    devices = scanrl.device_count()
    count = cfg.train.batch_size // length
    if count % devices:
        raise scanrl.InputError(
            f"train.batch_size: its {count} sequence(s) of {length} steps cannot be split over "
            f"{devices} devices (cluster.train_worker_num). Use a multiple of {length * devices}."
        )
    return count


def transposed(batch: Batch) -> Batch:
    """From [T, N, ...] to [N, T, ...], or back."""
    return jax.tree.map(lambda x: x.swapaxes(0, 1), batch)


def learn(
    cfg: Cfg, env: Env, state: State, rollout: Rollout, key: Key, index: Array
) -> tuple[State, Metrics]:
    """Make `update_epochs` passes over a rollout, with a gradient step for each minibatch."""
    if cfg.policy.normalize_reward:
        state = track_returns(cfg, state, rollout.steps)
    batch = make_batch(cfg, env, state.agent, rollout)
    lr = learning_rate(cfg, index)

    # Each row of `indices` lists the sequences of one minibatch. By default, each pass shuffles the
    # sequences and all `weights` are 1. Only the prioritised sampler reads `error`.
    error = jnp.abs(batch.advantage).mean(axis=0)
    sequences, (indices, weights) = scanrl.minibatches(
        cfg.buffer,
        (rollout.memory, transposed(batch)),
        error=error,
        key=key,
        size=sequences_per_batch(cfg),
        passes=cfg.policy.update_epochs,
    )

    def update(agent: Agent, row: tuple[Array, Array]) -> tuple[Agent, Metrics]:
        chosen, weight = row
        memory, minibatch = jax.tree.map(lambda x: x[chosen], sequences)
        minibatch = transposed(minibatch)
        grads, stats = scanrl.gradient(loss, agent.params, cfg, env, memory, minibatch, weight)
        grads = scanrl.device_mean(grads)
        updates, opt_state = optimiser(cfg, lr).update(grads, agent.opt_state, agent.params)
        params = optax.apply_updates(agent.params, updates)
        return agent._replace(params=params, opt_state=opt_state), stats

    # A compiled loop: `update` for each row in turn, with the mean of its statistics.
    agent, stats = scanrl.run_updates(update, state.agent, (indices, weights))

    if cfg.policy.normalize_obs:  # only now, so that the updates saw what π_old saw
        agent = agent._replace(obs_moments=agent.obs_moments.update(rollout.steps.obs))
    stats["explained_variance"] = scanrl.Mean(1 - batch.error.var() / (batch.target.var() + 1e-8))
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
    cfg: Cfg, env: Env, agent: Agent, obs: Obs, mask: Mask, memory: Array, key: Key | None
) -> tuple[Array, Array]:
    obs, done = one_step(normalised(cfg, agent, obs))
    policy, actor_memory = actor(cfg, env, agent.params, memory[:, ACTOR], obs, done, mask)
    _, critic_memory = critic(cfg, env, agent.params, memory[:, CRITIC], obs, done)
    action = policy.mode() if key is None else policy.sample(key)
    return action[0], jnp.stack([actor_memory, critic_memory], axis=1)


def value(cfg: Cfg, env: Env, agent: Agent, obs: Obs, mask: Mask, memory: Array) -> Array:
    """V, in the environment's own reward. `memory` is from before `obs`, as for `act`."""
    obs, done = one_step(normalised(cfg, agent, obs))
    out, _ = critic(cfg, env, agent.params, memory[:, CRITIC], obs, done)
    return out[0] * reward_scale(agent)


# ---- Harness hooks ----

ABOUT = scanrl.About(
    actions=("discrete", "multi_discrete", "continuous"),
    buffer="RolloutBuffer",
    side_by_side=True,
    halves=True,
    default_config="ppo_rnn/memory_chain",
    check_overrides=(
        "policy.model_cfg={hidden_sizes: [32], memory_size: 16}",
        "policy.entropy_coeff=1e-3",
    ),
)


def needs(cfg: Cfg) -> scanrl.Needs:
    model = cfg.policy.model_cfg
    return scanrl.Needs(
        width=max((*model.hidden_sizes, *critic_sizes(model), model.memory_size)),
        images=None if model.encoder == "mlp" else "policy.model_cfg.encoder",
        history_as_channels=True,
        sequence=cfg.train.max_rollout_steps,
        actor_obs=model.actor_obs,
        critic_obs=model.critic_obs,
    )


def problems(cfg: Cfg, env: Env | None) -> dict[str, str]:
    """Settings that cannot work together, by key. `env` is None until it has been built."""
    length = cfg.train.max_rollout_steps
    size = cfg.train.batch_size
    if cfg.steps_per_epoch and size % length:  # it is 0 until the rollout's length is known
        envs = cfg.steps_per_epoch // length
        fitting = (n * length for n in range(1, envs + 1) if envs % n == 0)
        nearest = min(fitting, key=lambda n: abs(n - size))
        return {
            "train.batch_size": f"{size} is not a whole number of sequences of {length} steps "
            f"(train.max_rollout_steps). Use {nearest}."
        }
    if env and env.discrete and cfg.policy.model_cfg.initial_log_std:
        return {"policy.model_cfg.initial_log_std": "needs continuous actions. Remove it."}
    if cfg.policy.normalize_advantage and size == 1:
        return {"train.batch_size": "one advantage is 0 after normalize_advantage. Use 2 or more."}
    return {}


if __name__ == "__main__":
    scanrl.main(__file__)
