"""Distillation by DAgger (Ross et al., 2011, arXiv:1011.0686): a student acts, and learns what a
teacher would have done in its place.

    python algos/distill.py --config configs/distill/pendulum.yaml policy.teacher=RUN

The teacher is any trained run. It sees the task without noise, through its own normaliser, history
and memory. The student sees what this config gives it, such as fewer keys, a history or noise.

Without a memory, the student has the networks of ppo.py, and with one those of ppo_rnn.py, so that
either can go on from it. For that it also learns a critic, which has no part in the imitation.

Where this departs from the paper:
- Each epoch learns from its own rollout alone, as rsl_rl's distillation does. The paper keeps all.
- The teacher never acts. The paper mixes in its actions at first.
- The student samples its actions, so that it learns to recover. The noise on a continuous action
  has a fixed size.
- The label is the teacher's greedy action, and the loss its cross-entropy or its squared error.
- The last student is the result, where the paper chooses among all by validation.

Shapes: T steps of a rollout or a sequence, N environments, A actions (or dimensions), K choices,
and M numbers in a memory.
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

MEMORY = {"memory": ("gru", "mingru", "transformer")}
LOG_STD = -1.5


@dataclass
class ModelConfig(BaseConfig):
    hidden_sizes: tuple[int, ...] = option((64, 64), "Widths of the dense layers.", ge=1)
    critic_hidden_sizes: tuple[int, ...] | None = option(None, "null: `hidden_sizes`.", ge=1)
    memory: Literal["gru", "mingru", "transformer"] | None = option(None, "The kind, if any.")
    memory_size: int = option(64, "Width of the memory.", ge=1, needs=MEMORY)
    memory_layers: int = option(1, "Layers of the memory.", ge=1, needs=MEMORY)
    memory_window: int = option(
        16, "Steps attended to, with the present one.", ge=2, needs={"memory": ("transformer",)}
    )
    activation: Literal["tanh", "relu", "swish", "elu", "gelu"] = option("tanh", "Nonlinearity.")
    encoder: Literal["mlp", "cnn", "nature"] = option("mlp", "`cnn` for grids, `nature` for video.")
    actor_obs: tuple[str, ...] | None = option(None, "Observation keys for the actor. null: all.")
    critic_obs: tuple[str, ...] | None = option(None, "Those for the critic. null: all.")
    initial_log_std: float = option(
        LOG_STD, "Of a continuous action. Only PPO goes on to change it.", ge=-10, le=2, static=True
    )


@dataclass
class OptimConfig(BaseConfig):
    max_grad_norm: float = option(0.5, "Largest norm of a gradient.", gt=0)
    anneal_lr: bool = option(True, "Lower the learning rate linearly to 0 over the budget.")
    b1: float = option(0.9, "Adam's decay of the mean.", ge=0, lt=1)
    b2: float = option(0.999, "Adam's decay of the variance.", ge=0, lt=1)
    eps: float = option(1e-5, "Adam's epsilon.", gt=0)


@dataclass
class Config(BaseConfig):
    teacher: str | scanrl.Teacher | None = option(None, "The run to learn from.")
    update_epochs: int = option(4, "Passes over each rollout.", ge=1)
    gamma: float = option(0.99, "The critic's discount.", ge=0, le=1)
    gae_lambda: float = option(0.95, "Its trade of bias (0) against variance (1).", ge=0, le=1)
    normalize_obs: bool = option(False, "Standardise observations with running moments.")
    normalize_reward: bool = option(False, "Divide rewards by the discounted return's deviation.")
    model_cfg: ModelConfig = option(ModelConfig)
    optim_cfg: OptimConfig = option(OptimConfig)


Cfg = scanrl.RunConfig[Config]  # `cfg.policy` is the Config above


# ---- Networks ----

Distribution = scanrl.Categorical | scanrl.Gaussian
Memory = Array | None  # [N, 2, M]: the actor's row and the critic's
HIDDEN_INIT = orthogonal(2**0.5)
CRITIC_LAYERS = ("critic", "critic_head")


def select(obs: Obs, keys: tuple[str, ...] | None) -> Obs:
    """The parts of a dict observation that `keys` names, or all of it."""
    return {key: obs[key] for key in keys} if keys else obs


def merged(obs: Obs) -> Obs:
    """From [T, N, ...] to [T · N, ...]."""
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), obs)


def hidden_layers(model: ModelConfig, history: int, obs: Obs, sizes: tuple[int, ...]) -> Array:
    """Features [B, F]. The layers belong to the module that calls this."""
    activation = getattr(nn, model.activation)
    if model.encoder == "cnn":
        obs = scanrl.as_grids(obs, history)
    parts = []
    for x in jax.tree.leaves(obs):  # a dict observation has several
        if model.encoder == "cnn" and x.ndim == 4:
            x = activation(scanrl.Conv(16, (3, 3), padding="VALID", kernel_init=HIDDEN_INIT)(x))
        parts.append(scanrl.flatten(x))
    x = jnp.concatenate(parts, axis=1)
    for width in sizes:
        x = activation(scanrl.Dense(width, kernel_init=HIDDEN_INIT)(x))
    return x


def critic_sizes(model: ModelConfig) -> tuple[int, ...]:
    return model.hidden_sizes if model.critic_hidden_sizes is None else model.critic_hidden_sizes


class Trunk(nn.Module):
    model: ModelConfig
    history: int  # `env.history`

    @nn.compact
    def __call__(self, obs: Obs, keys: tuple[str, ...] | None, sizes: tuple[int, ...]) -> Array:
        return hidden_layers(self.model, self.history, select(obs, keys), sizes)


class FeedForward(nn.Module):
    """The actor and the critic of ppo.py."""

    model: ModelConfig
    env: Env

    @nn.compact
    def __call__(self, obs: Obs) -> tuple[Array, Array]:
        """The logits or means [B, A], and the value [B, 1]."""
        model = self.model
        history = self.env.history
        if model.encoder == "nature":
            obs = scanrl.NatureCNN(HIDDEN_INIT, history=history, name="encoder")(obs)
        actor = Trunk(model, history, name="actor")(obs, model.actor_obs, model.hidden_sizes)
        obs = jax.lax.stop_gradient(obs)  # so that the critic leaves a shared encoder alone
        critic = Trunk(model, history, name="critic")(obs, model.critic_obs, critic_sizes(model))
        out = scanrl.Dense(self.env.num_actions, kernel_init=orthogonal(0.01), name="head")(actor)
        return out, scanrl.Dense(1, kernel_init=orthogonal(1.0), name="critic_head")(critic)


def memory_layer(model: ModelConfig) -> scanrl.Memory:
    if model.memory == "mingru":
        return scanrl.MinGRU(model.memory_size, model.memory_layers)
    if model.memory == "transformer":
        return scanrl.Transformer(model.memory_size, model.memory_layers, model.memory_window)
    return scanrl.GRU(model.memory_size, model.memory_layers, name="GRUCell_0")  # as in checkpoints


class Recurrent(nn.Module):
    """The actor or the critic of ppo_rnn.py: dense layers, a memory and a head."""

    model: ModelConfig
    history: int  # `env.history`
    keys: tuple[str, ...] | None  # of a dict observation, that it sees; None for all
    sizes: tuple[int, ...]  # of the dense layers
    outputs: int
    gain: float  # of the head's initial weights

    @nn.compact
    def __call__(self, memory: Array, obs: Obs, done: Array) -> tuple[Array, Array]:
        """The outputs [T · N, outputs] and the last memory [N, M], for `forward`'s arguments."""
        obs = merged(select(obs, self.keys))
        if self.model.encoder == "nature":
            obs = scanrl.NatureCNN(HIDDEN_INIT, history=self.history)(obs)
        x = hidden_layers(self.model, self.history, obs, self.sizes)

        length, count = done.shape
        steps = x.reshape(-1, count, x.shape[1])
        next_steps = steps[length:] if len(steps) > length else None
        y, memory, next_y = memory_layer(self.model).unroll(
            memory, steps[:length], done, next_steps
        )
        if next_y is not None:
            y = jnp.concatenate([y, next_y])
        x = jnp.concatenate([x, y.reshape(x.shape[0], -1)], axis=1)
        return scanrl.Dense(self.outputs, kernel_init=orthogonal(self.gain))(x), memory


def recurrent_networks(cfg: Cfg, env: Env) -> tuple[Recurrent, Recurrent]:
    """The actor and the critic."""
    model = cfg.policy.model_cfg
    return (
        Recurrent(model, env.history, model.actor_obs, model.hidden_sizes, env.num_actions, 0.01),
        Recurrent(model, env.history, model.critic_obs, critic_sizes(model), 1, 1.0),
    )


def forward(
    cfg: Cfg, env: Env, params: Params, memory: Memory, obs: Obs, done: Array
) -> tuple[Array, Array, Memory]:
    """The logits or means [T, N, A], the values [T, N] and the last memory.

    `done` [T, N] says whether each step ended its episode. After its T steps, `obs` may hold each
    one's true next observation, for which T more results follow.
    """
    if memory is None:
        network = FeedForward(cfg.policy.model_cfg, env)
        out, value = cast(tuple, network.apply({"params": params}, merged(obs)))
    else:
        actor, critic = recurrent_networks(cfg, env)
        out, actor_memory = cast(tuple, actor.apply(params["actor"], memory[:, 0], obs, done))
        value, critic_memory = cast(tuple, critic.apply(params["critic"], memory[:, 1], obs, done))
        memory = jnp.stack([actor_memory, critic_memory], axis=1)
    steps, count = jax.tree.leaves(obs)[0].shape[:2]
    return out.reshape(steps, count, env.num_actions), value.reshape(steps, count), memory


def distribution(env: Env, params: Params, out: Array, mask: Mask) -> Distribution:
    if env.discrete:
        return scanrl.Categorical.masked(out, mask, env.choices)
    return scanrl.Gaussian(mean=out, log_std=jnp.broadcast_to(params["log_std"], out.shape))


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

    envs: scanrl.EnvState  # which holds the teacher's history and memory too
    memory: Memory  # the student's, before `envs.obs`
    discounted_return: Array  # [N]


State = scanrl.State[Agent, Worker]


class Rollout(NamedTuple):
    steps: Transition  # [T, N, ...]
    label: Array  # the teacher's action at each step
    memory: Memory  # before the first step


class Batch(NamedTuple):
    obs: Obs  # [T, N, ...], normalised
    done: Array  # [T, N]
    mask: Mask  # [T, N, A]
    label: Array  # [T, N], [T, N, K] or [T, N, A]
    target: Array  # [T, N], for the critic


# ---- Mathematics ----


def lambda_return(cfg: Cfg, step: Transition, value: Array, next_value: Array) -> Array:
    """The critic's target, V(s) plus its generalised advantage estimate. All are [T, N]."""
    gamma = cfg.policy.gamma
    delta = step.reward + gamma * jnp.where(step.terminated, 0.0, next_value) - value
    decay = jnp.where(step.terminated | step.truncated, 0.0, gamma * cfg.policy.gae_lambda)
    return value + scanrl.discounted_sums(delta, decay, reverse=True)


def imitation_loss(policy: Distribution, label: Array) -> Array:
    """The cross-entropy of a choice, or the mean squared error of a continuous action, [T, N]."""
    if isinstance(policy, scanrl.Gaussian):
        return ((policy.mean - label) ** 2).mean(axis=-1)
    return -policy.log_prob(label)


def loss(
    params: Params, cfg: Cfg, env: Env, memory: Memory, batch: Batch, weight: Array
) -> tuple[Array, Metrics]:
    """`memory` is what each sequence began with, and `weight` [N] its importance."""
    out, value, _ = forward(cfg, env, params, memory, batch.obs, batch.done)
    policy = distribution(env, params, out, batch.mask)
    actor_loss = (weight * imitation_loss(policy, batch.label)).mean()
    value_loss = 0.5 * (weight * (value - batch.target) ** 2).mean()
    return actor_loss + value_loss, {"imitation_loss": actor_loss, "value_loss": value_loss}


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
    """Adam. The critic's gradient has the scale of the rewards, so it is clipped on its own."""
    options = cfg.policy.optim_cfg

    def labels(params: Params) -> dict[str, str]:
        return {name: "critic" if name in CRITIC_LAYERS else "actor" for name in params}

    clip = optax.flatten(optax.clip_by_global_norm(options.max_grad_norm))
    clip_separately = optax.partition({"critic": clip, "actor": clip}, labels)
    # `eps_root` is too small to change an update. It keeps a meta-gradient finite.
    adam = optax.adam(lr, options.b1, options.b2, options.eps, eps_root=1e-30)
    return optax.chain(clip_separately, adam)


def initial_memory(cfg: Cfg) -> Array | None:
    model = cfg.policy.model_cfg
    return jnp.zeros((2, memory_layer(model).size)) if model.memory else None


def init(cfg: Cfg, env: Env, agent_key: Key, worker_key: Key) -> State:
    model = cfg.policy.model_cfg
    envs = env.reset(worker_key)
    memory = initial_memory(cfg)
    params: Params
    if memory is None:
        params = FeedForward(model, env).init(agent_key, envs.obs)["params"]
    else:
        memory = jnp.tile(memory, (env.num_envs, 1, 1))
        example = (memory[:, 0], *one_step(envs.obs))
        actor, critic = recurrent_networks(cfg, env)
        actor_key, critic_key = jax.random.split(agent_key)
        params = {
            "actor": actor.init(actor_key, *example),
            "critic": critic.init(critic_key, *example),
        }
    if not env.discrete:
        params["log_std"] = jnp.zeros(env.num_actions) + model.initial_log_std

    worker = Worker(envs=envs, memory=memory, discounted_return=jnp.zeros(env.num_envs))
    agent = Agent(
        params=params,
        opt_state=optimiser(cfg, cfg.train.lr).init(params),
        obs_moments=scanrl.Moments.like(envs.obs),
        return_moments=scanrl.Moments.like(worker.discounted_return),
    )
    return State(agent, worker)


def collect(
    cfg: Cfg, env: Env, state: State, key: Key, index: Array
) -> tuple[State, Rollout, Metrics]:
    """The student plays T steps in each environment, and the teacher labels them."""
    agent, worker = state

    def step(carry: tuple[scanrl.EnvState, Memory], keys: Key) -> tuple[tuple, tuple]:
        envs, memory = carry
        action_key, step_key = keys
        label = env.teacher_action(envs)
        action, memory = act(cfg, env, agent, envs.obs, envs.mask, memory, action_key)
        envs, transition = env.step(envs, action, step_key)
        if memory is not None:
            done = transition.terminated | transition.truncated
            memory = jnp.where(done[:, None, None], 0.0, memory)
        return (envs, memory), (transition, label)

    keys = jax.random.split(key, (cfg.train.max_rollout_steps, 2))
    (envs, memory), (steps, label) = scanrl.scan(step, (worker.envs, worker.memory), keys)
    envs, metrics = env.episode_metrics(envs)
    rollout = Rollout(steps=steps, label=label, memory=worker.memory)
    return State(agent, worker._replace(envs=envs, memory=memory)), rollout, metrics


def make_batch(cfg: Cfg, env: Env, agent: Agent, rollout: Rollout) -> tuple[Batch, Array]:
    """A rollout with the critic's targets, and the student's error [T, N] before it learns."""
    steps, label, memory = rollout
    if cfg.policy.normalize_reward:
        steps = steps._replace(reward=steps.reward / reward_scale(agent))
    obs = normalised(cfg, agent, steps.obs)
    next_obs = normalised(cfg, agent, steps.next_obs)
    done = steps.terminated | steps.truncated

    both = jax.tree.map(lambda *xs: jnp.concatenate(xs), obs, next_obs)
    out, values, _ = forward(cfg, env, agent.params, memory, both, done)
    target = lambda_return(cfg, steps, *jnp.split(values, 2))
    error = imitation_loss(distribution(env, agent.params, out[: len(done)], steps.mask), label)
    return Batch(obs=obs, done=done, mask=steps.mask, label=label, target=target), error


def sequence_length(cfg: Cfg) -> int:
    """The steps that a minibatch keeps together: with a memory, an environment's whole rollout."""
    return cfg.train.max_rollout_steps if cfg.policy.model_cfg.memory else 1


def sequences_per_batch(cfg: Cfg) -> int:
    """A minibatch's size over all of a member's devices, whose number `problems` cannot know."""
    length = sequence_length(cfg)
    devices = scanrl.device_count()
    count = cfg.train.batch_size // length
    if count % devices:
        raise scanrl.InputError(
            f"train.batch_size: its {count} sequence(s) of {length} steps cannot be split over "
            f"{devices} devices (cluster.train_worker_num). Use a multiple of {length * devices}."
        )
    return count


def learn(
    cfg: Cfg, env: Env, state: State, rollout: Rollout, key: Key, index: Array
) -> tuple[State, Metrics]:
    """Make `update_epochs` passes over a rollout, with a gradient step for each minibatch."""
    if cfg.policy.normalize_reward:
        state = track_returns(cfg, state, rollout.steps)
    batch, error = make_batch(cfg, env, state.agent, rollout)
    lr = learning_rate(cfg, index)

    def as_sequences(x: Array) -> Array:
        return x.swapaxes(0, 1).reshape(-1, sequence_length(cfg), *x.shape[2:])

    # Each row of `indices` lists the sequences of one minibatch. By default, each pass shuffles the
    # sequences and all `weights` are 1. Only the prioritised sampler reads `error`.
    sequences, (indices, weights) = scanrl.minibatches(
        cfg.buffer,
        (rollout.memory, jax.tree.map(as_sequences, batch)),
        error=as_sequences(error).mean(axis=1),
        key=key,
        size=sequences_per_batch(cfg),
        passes=cfg.policy.update_epochs,
    )

    def update(agent: Agent, row: tuple[Array, Array]) -> tuple[Agent, Metrics]:
        chosen, weight = row
        memory, minibatch = jax.tree.map(lambda x: x[chosen], sequences)
        minibatch = jax.tree.map(lambda x: x.swapaxes(0, 1), minibatch)
        grads, stats = scanrl.gradient(loss, agent.params, cfg, env, memory, minibatch, weight)
        grads = scanrl.device_mean(grads)
        updates, opt_state = optimiser(cfg, lr).update(grads, agent.opt_state, agent.params)
        params = optax.apply_updates(agent.params, updates)
        return agent._replace(params=params, opt_state=opt_state), stats

    # A compiled loop: `update` for each row in turn, with the mean of its statistics.
    agent, stats = scanrl.run_updates(update, state.agent, (indices, weights))

    if cfg.policy.normalize_obs:
        agent = agent._replace(obs_moments=agent.obs_moments.update(rollout.steps.obs))
    return State(agent, state.worker), stats | {"lr": lr}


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
    cfg: Cfg, env: Env, agent: Agent, obs: Obs, mask: Mask, memory: Memory, key: Key | None
) -> tuple[Array, Memory]:
    """A sampled action, or without a key the likeliest."""
    obs, done = one_step(normalised(cfg, agent, obs))
    out, _, memory = forward(cfg, env, agent.params, memory, obs, done)
    policy = distribution(env, agent.params, out[0], mask)
    return policy.mode() if key is None else policy.sample(key), memory


def value(cfg: Cfg, env: Env, agent: Agent, obs: Obs, mask: Mask, memory: Memory) -> Array:
    """The student's V, in the environment's own reward. `memory` is from before `obs`."""
    obs, done = one_step(normalised(cfg, agent, obs))
    _, scaled_value, _ = forward(cfg, env, agent.params, memory, obs, done)
    return scaled_value[0] * reward_scale(agent)


# ---- Harness hooks ----

ABOUT = scanrl.About(
    actions=("discrete", "multi_discrete", "continuous"),
    side_by_side=True,
    default_config="distill/pendulum",
    check_overrides=("policy.model_cfg.hidden_sizes=[32]",),
)


def needs(cfg: Cfg) -> scanrl.Needs:
    model = cfg.policy.model_cfg
    memory_size = model.memory_size if model.memory else 1
    return scanrl.Needs(
        width=max((*model.hidden_sizes, *critic_sizes(model), memory_size)),
        images=None if model.encoder == "mlp" else "policy.model_cfg.encoder",
        history_as_channels=True,
        sequence=sequence_length(cfg),
        actor_obs=model.actor_obs,
        critic_obs=model.critic_obs,
    )


def problems(cfg: Cfg, env: Env | None) -> dict[str, str]:
    """Settings that cannot work together, by key. `env` is None until it has been built."""
    length = sequence_length(cfg)
    size = cfg.train.batch_size
    if cfg.steps_per_epoch and size % length:  # it is 0 until the rollout's length is known
        envs = cfg.steps_per_epoch // length
        fitting = (n * length for n in range(1, envs + 1) if envs % n == 0)
        nearest = min(fitting, key=lambda n: abs(n - size))
        return {
            "train.batch_size": f"{size} is not a whole number of sequences of {length} steps "
            f"(train.max_rollout_steps). Use {nearest}."
        }
    if env and env.discrete and cfg.policy.model_cfg.initial_log_std != LOG_STD:
        return {"policy.model_cfg.initial_log_std": "needs continuous actions. Remove it."}
    return {}


if __name__ == "__main__":
    scanrl.main(__file__)
