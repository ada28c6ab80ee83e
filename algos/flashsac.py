"""FlashSAC (Kim et al., 2026, arXiv:2604.04539): SAC with a normalised, distributional critic.

    python algos/flashsac.py --config configs/flashsac/pendulum.yaml [key=value ...]

BatchNorm, weights of unit norm and a cross-entropy loss keep the critic's gradients bounded. With
the options of configs/agent/xqc.yaml, this is XQC (Palenicek et al., 2025, arXiv:2509.25174).

Each epoch, `collect` plays a rollout, and `learn` stores it and updates on batches from the buffer.

As in the authors' code (Holiday-Robot/FlashSAC and danielpalenicek/xqc), an episode that a time
limit cuts is bootstrapped from its true last observation.

Where this departs from both:
- The return that scales rewards runs on across a time limit, as values do. Theirs starts again.
- log α follows the gradient of log α · (H - target), where theirs has α · (H - target).
- Updates follow each rollout, not each step.
- Weights start as flax's do (LeCun normal), not orthogonal, before they are given unit norm.
- Prioritised replay and the encoders of images are additions, and off by default.

From FlashSAC:
- The atoms cover the value that is bootstrapped at a time limit too: see `largest_value`.
- The critics step before the actor, whose BatchNorm sees only the present observations.
- The learning rate falls linearly, not along a cosine.
- Each environment draws for itself how long it holds its noise.
- By default, critics are 128 wide, batches 256 and the warm-up 1,000 steps. Theirs are 256, 512 and
  10,000 on MuJoCo, as in configs/large/.

From XQC:
- The actor's and the temperature's rates fall with the critics'. Theirs fall only with their own
  steps, and so a third as fast.
- The discount is an option, where theirs follows the time limit.
- The critics' losses are averaged, not summed, which Adam cancels.

Shapes: T steps of a rollout, N environments, B samples, A action dimensions, Z atoms.
"""

from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import scanrl
from scanrl import BaseConfig, Env, Key, Mask, Metrics, Obs, Params, Scalar, Transition, option

# ---- Options ----


@dataclass
class ModelConfig(BaseConfig):
    hidden_sizes: tuple[int, ...] = option((128, 128), "Widths of the blocks or layers.", ge=1)
    critic_hidden_sizes: tuple[int, ...] | None = option(None, "null: `hidden_sizes`.", ge=1)
    residual: bool = option(True, "Residual blocks that widen 4×. false: plain layers, as in XQC.")
    norm_eps: float = option(1e-5, "BatchNorm's epsilon.", gt=0, static=True)
    squash_log_std: bool = option(True, "Bound the log deviation by a tanh. false: clip, as XQC.")
    encoder: Literal["mlp", "cnn", "nature"] = option("mlp", "`cnn` for grids, `nature` for video.")
    actor_obs: tuple[str, ...] | None = option(None, "Observation keys for the actor. null: all.")
    critic_obs: tuple[str, ...] | None = option(None, "Those for the critic. null: all.")
    num_atoms: int = option(101, "Values that a critic gives a probability to.", ge=2, le=1001)
    max_value: float = option(5.0, "The atoms span ± this, in scaled reward.", gt=0, static=True)


@dataclass
class OptimConfig(BaseConfig):
    anneal_lr: bool = option(True, "Lower the learning rate linearly.")
    final_lr_share: float = option(
        0.5, "Its last value, as a share of its first.", ge=0, le=1, needs={"anneal_lr": (True,)}
    )
    anneal_timesteps: int | None = option(
        None, "Steps from first to last. null: the budget.", ge=1, needs={"anneal_lr": (True,)}
    )


@dataclass
class Config(BaseConfig):
    gamma: float = option(0.99, "Discount.", ge=0, le=1)
    learning_starts: int = option(1000, "Steps before the first update.", ge=0, le=2**30)
    updates_per_epoch: int = option(1, "Critic steps after each rollout.", ge=1, le=2**30)
    policy_delay: int = option(2, "Critic steps for each step of the actor.", ge=1, le=1000)
    critic_warmup: int | None = option(
        None, "Updates before the actor moves. null: 5,000 from an actor alone, or else 0.", ge=0
    )
    warmup_epsilon: float | None = option(
        None, "With that warm-up: the first chance of a random action. null: 0.2.", ge=0, le=1
    )
    n_step: int = option(1, "Rewards in a target before it bootstraps.", ge=1, le=1000)
    tau: float = option(0.01, "How far each update moves the target critics.", gt=0, le=1)
    entropy_coeff: float = option(0.01, "Where the learned temperature starts.", gt=0)
    target_entropy_per_dim: float = option(-0.478, "In nats. This is a Gaussian's with σ = 0.15.")
    noise_repeat: int = option(16, "Most steps for which exploration holds its noise.", ge=1, le=99)
    bound_returns: bool = option(True, "Scale rewards so that the largest return fits the atoms.")
    model_cfg: ModelConfig = option(ModelConfig)
    optim_cfg: OptimConfig = option(OptimConfig)


Cfg = scanrl.RunConfig[Config]  # `cfg.policy` is the Config above


# ---- Networks ----


class BatchNorm(nn.Module):
    """In training, by the batch on all of a member's devices. Otherwise, by running moments."""

    eps: float = 1e-5

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = x.astype(jnp.float32)
        size = x.shape[1]
        running = self.variable("stats", "moments", jnp.stack, [jnp.zeros(size), jnp.ones(size)])
        mean, var = running.value
        if self.is_mutable_collection("stats") and not self.is_initializing():
            mean = scanrl.device_mean(x.mean(axis=0))
            var = scanrl.device_mean(((x - mean) ** 2).mean(axis=0))
            running.value = optax.incremental_update(jnp.stack([mean, var]), running.value, 0.01)
        scale = self.param("scale", nn.initializers.ones, size)
        bias = self.param("bias", nn.initializers.zeros, size)
        scale *= jax.lax.rsqrt(var + self.eps)
        return (x - mean) * scale + bias


class Network(nn.Module):
    """`scanrl.Dense` and `scanrl.Conv` are flax's layers, arranged to run faster on a CPU."""

    model: ModelConfig
    history: int  # `env.history`
    sizes: tuple[int, ...]
    outputs: int

    @nn.compact
    def __call__(self, inputs: Obs) -> Array:
        def layer(x: Array, width: int) -> Array:
            x = scanrl.Dense(width, use_bias=False)(x)
            return nn.relu(BatchNorm(self.model.norm_eps)(x))

        if self.model.encoder == "nature":
            inputs = scanrl.NatureCNN(history=self.history)(inputs)
        if self.model.encoder == "cnn":
            inputs = scanrl.as_grids(inputs, self.history)
        parts = []
        for x in jax.tree.leaves(inputs):  # an observation's parts, and a critic's action
            if self.model.encoder == "cnn" and x.ndim == 4:
                x = nn.relu(scanrl.Conv(16, (3, 3), padding="VALID")(x))
            parts.append(scanrl.flatten(x))
        x = jnp.concatenate(parts, axis=1)
        x = BatchNorm(self.model.norm_eps)(x)

        if self.model.residual:
            for block, width in enumerate(self.sizes):
                if block == 0 or x.shape[1] != width:
                    x = scanrl.Dense(width, use_bias=False)(x)
                x = x + layer(layer(x, 4 * width), width)
            x = nn.RMSNorm()(x)
        else:
            for width in self.sizes:
                x = layer(x, width)
        return scanrl.Dense(self.outputs)(x)


def critic_sizes(model: ModelConfig) -> tuple[int, ...]:
    return model.hidden_sizes if model.critic_hidden_sizes is None else model.critic_hidden_sizes


def actor_network(cfg: Cfg, env: Env) -> Network:
    model = cfg.policy.model_cfg
    return Network(model, env.history, model.hidden_sizes, outputs=2 * env.num_actions)


def critic_network(cfg: Cfg, env: Env) -> Network:
    model = cfg.policy.model_cfg
    return Network(model, env.history, critic_sizes(model), outputs=model.num_atoms)


def select(obs: Obs, keys: tuple[str, ...] | None) -> Obs:
    """The parts of a dict observation that `keys` names, or all of it."""
    return {key: obs[key] for key in keys} if keys else obs


def apply(
    network: Network, params: Params, stats: Params, inputs: Obs, training: bool
) -> tuple[Array, Params]:
    """The outputs, and BatchNorm's running moments, which only `training` changes."""
    variables = {"params": params, "stats": stats}
    out, changed = network.apply(variables, inputs, mutable=["stats"] if training else [])
    return cast(Array, out), changed.get("stats", stats)


def actor(
    cfg: Cfg, env: Env, params: Params, stats: Params, obs: Obs, training: bool = False
) -> tuple[scanrl.Gaussian, Params]:
    """The Gaussian before the tanh, [B, A], and BatchNorm's moments."""
    obs = select(obs, cfg.policy.model_cfg.actor_obs)
    out, stats = apply(actor_network(cfg, env), params, stats, obs, training)
    mean, log_std = jnp.split(out, 2, axis=1)
    if cfg.policy.model_cfg.squash_log_std:
        log_std = 6 * jnp.tanh(log_std) - 4  # from -10 to 2
    else:
        log_std = log_std.clip(-10.0, 2.0)
    return scanrl.Gaussian(mean=mean, log_std=log_std), stats


def critics(
    cfg: Cfg,
    env: Env,
    params: Params,
    stats: Params,
    obs: Obs,
    action: Array,
    training: bool = False,
) -> tuple[Array, Params]:
    """Both critics' logits, [2, B, Z], and BatchNorm's moments."""
    network = critic_network(cfg, env)
    inputs = (select(obs, cfg.policy.model_cfg.critic_obs), action)

    def one_critic(variables: tuple[Params, Params]) -> tuple[Array, Params]:
        return apply(network, *variables, inputs, training)

    return scanrl.map_ensemble(one_critic, (params, stats))


# ---- State ----


class Learner(NamedTuple):
    params: Params
    stats: Params  # BatchNorm's running moments
    opt_state: optax.OptState


class Agent(NamedTuple):
    """What is learned."""

    actor: Learner
    critics: Learner  # the two critics' arrays are stacked, [2, ...]
    log_temperature: Learner
    target_params: Params  # of the critics
    return_moments: scanrl.Moments  # of the discounted return
    largest_return: Array  # so far, by `largest_value`


class Worker(NamedTuple):
    """What is experienced."""

    envs: scanrl.EnvState
    buffer: scanrl.BufferState  # of Transitions, with raw rewards
    discounted_return: Array  # [N]
    noise: Array  # [N, A], for exploration
    noise_steps: Array  # [N], for which that noise is still held


State = scanrl.State[Agent, Worker]


class JointBatch(NamedTuple):
    """B samples and then their successors, so that BatchNorm treats the two alike."""

    obs: Obs  # [2 B, ...]
    action: Array  # [2 B, A]


# ---- Mathematics ----


def tanh_gaussian(gaussian: scanrl.Gaussian, noise: Array) -> tuple[Array, Array]:
    """a = tanh(u) [B, A], where u = mean + std · noise, and log π(a) [B].

    log(1 - tanh²u) is written as 2 (log 2 - u - softplus(-2u)), which never saturates.
    """
    u = gaussian.mean + jnp.exp(gaussian.log_std) * noise
    log_slope = 2 * (jnp.log(2.0) - u - nn.softplus(-2 * u))
    action = jnp.tanh(u)
    log_prob = jax.scipy.stats.norm.logpdf(noise) - gaussian.log_std - log_slope
    return action, log_prob.sum(axis=-1)


def atoms(cfg: Cfg) -> np.ndarray:
    """The values [Z] that a critic gives probabilities to."""
    model = cfg.policy.model_cfg
    return np.linspace(-model.max_value, model.max_value, model.num_atoms, dtype=np.float32)


def pessimistic(logits: Array, support: np.ndarray) -> tuple[Array, Array]:
    """The probabilities [B, Z] and the mean [B] of the critic whose mean is the lower."""
    probs = nn.softmax(logits)
    q = (probs * support).sum(axis=-1)
    first_is_lower = q[0] < q[1]
    lower_probs = jnp.where(first_is_lower[:, None], probs[0], probs[1])
    lower_q = jnp.where(first_is_lower, q[0], q[1])
    return lower_probs, lower_q


def project(values: Array, probs: Array, support: np.ndarray) -> Array:
    """Share each value's probability [B, Z] between the two nearest atoms, by distance.

    Equation 7 of Bellemare et al. (2017, arXiv:1707.06887).
    """
    low, high = support[0], support[-1]
    position = (values.clip(low, high) - low) * (len(support) - 1) / (high - low)  # in atoms
    distance = jnp.abs(position[:, :, None] - np.arange(len(support), dtype=np.float32))
    shares = nn.relu(1 - distance)  # [B, Z, Z]
    return (probs[:, :, None] * shares).sum(axis=1)


def unit_norms(cfg: Cfg, params: Params) -> Params:
    """Give each unit's weights norm 1. FlashSAC's normalising layers also get mean square 1."""

    def is_layer(node: Params) -> bool:
        return "kernel" in node or "scale" in node

    def rescaled(layer: Params) -> Params:
        if "kernel" in layer:
            kernel = layer["kernel"]
            squared_norms = (kernel**2).sum(axis=range(kernel.ndim - 1))
            return layer | {"kernel": kernel * jax.lax.rsqrt(squared_norms + 1e-12)}
        size: Scalar = 1.0
        if cfg.policy.model_cfg.residual:
            size = jnp.sqrt(sum((x**2).mean() for x in layer.values()))
        return {name: x / size for name, x in layer.items()}

    return jax.tree.map(rescaled, params, is_leaf=is_layer)


def critic_loss(
    params: Params,
    cfg: Cfg,
    env: Env,
    stats: Params,
    joint: JointBatch,
    target: Array,
    weight: Array,
) -> tuple[Array, tuple[Array, Params]]:
    """Cross-entropy to the target [B, Z]. Also returns the logits and BatchNorm's moments."""
    logits, stats = critics(cfg, env, params, stats, joint.obs, joint.action, training=True)
    logits = logits[:, : len(target)]  # without the successors'
    loss = (weight * optax.softmax_cross_entropy(logits, target)).mean()
    return loss, (logits, stats)


def actor_loss(
    params: Params, cfg: Cfg, env: Env, agent: Agent, obs: Obs, noise: Array
) -> tuple[Array, tuple[Array, Params]]:
    """α log π - min(Q₁, Q₂) at a fresh action. Also returns the entropy and BatchNorm's moments."""
    gaussian, stats = actor(cfg, env, params, agent.actor.stats, obs, training=True)
    action, log_prob = tanh_gaussian(gaussian, noise)
    logits, _ = critics(cfg, env, agent.critics.params, agent.critics.stats, obs, action)
    _, q = pessimistic(logits, atoms(cfg))
    alpha = jnp.exp(agent.log_temperature.params)
    loss = (alpha * log_prob - q).mean()
    entropy = -log_prob.mean()
    return loss, (entropy, stats)


# ---- The scale of rewards ----


def reward_scale(cfg: Cfg, agent: Agent) -> Array:
    """The discounted return's deviation, or as much more as keeps the return within the atoms."""
    bound = agent.largest_return / cfg.policy.model_cfg.max_value
    return jnp.maximum(agent.return_moments.std, bound if cfg.policy.bound_returns else 0.0)


def largest_value(cfg: Cfg, steps: Transition, returns: Array) -> Array:
    """The largest value, in size, that some steps and their discounted returns suggest.

    A critic bootstraps past a time limit, so a last reward r that keeps coming is worth
    r / (1 - γ), though no episode lasts long enough to earn that. As r may also be paid only once,
    this estimate is held to 5 times the largest return.
    """
    largest_return = jnp.abs(returns).max()
    last_reward = jnp.where(steps.truncated, jnp.abs(steps.reward), 0.0).max()
    bootstrapped = last_reward / jnp.maximum(1 - cfg.policy.gamma, 1e-6)
    largest = bootstrapped.clip(largest_return, 5 * largest_return)
    if scanrl.device_count() > 1:
        largest = jax.lax.all_gather(largest, "data").max()  # over this member's devices
    return largest


def track_returns(cfg: Cfg, agent: Agent, steps: Transition, so_far: Scalar) -> tuple[Agent, Array]:
    """Take in the discounted return at each step [T, ...]. Also returns the last, to go on from."""
    continues = ~steps.terminated  # even past a time limit, as values do
    rewards = jnp.asarray(steps.reward).at[0].add(cfg.policy.gamma * so_far)
    discounts = cfg.policy.gamma * jnp.roll(continues, 1, axis=0)
    returns = scanrl.discounted_sums(rewards, discounts)
    agent = agent._replace(
        return_moments=agent.return_moments.update(returns),
        largest_return=jnp.maximum(agent.largest_return, largest_value(cfg, steps, returns)),
    )
    return agent, returns[-1] * continues[-1]


# ---- Fine-tuning an actor (off by default: this section can be skipped) ----

RAMP = 10  # the actor's rate rises for this many times as long as the critics' warm-up


def starts_from_actor(cfg: Cfg) -> bool:
    """Whether `train.init_from` gives an actor, and leaves the critics new."""
    taken = getattr(cfg.train.init_from, "only", None) or ()
    return "actor" in taken and "critics" not in taken


def critic_warmup(cfg: Cfg) -> int:
    """New critics would lead a trained actor astray, so they first learn alone."""
    if cfg.policy.critic_warmup is not None:
        return cfg.policy.critic_warmup
    return 5000 if starts_from_actor(cfg) else 0


def actor_share(cfg: Cfg, index: Array) -> Scalar:
    """The actor's share of the learning rate: 0 in the critics' warm-up, and then rising to 1."""
    if not critic_warmup(cfg):
        return 1.0
    updates = (index + 1.0 - warm_up_epochs(cfg)) * cfg.policy.updates_per_epoch
    return jnp.clip((updates / critic_warmup(cfg) - 1) / RAMP, 0.0, 1.0)


def acts_at_random(cfg: Cfg, env: Env, key: Key, index: Array) -> Array:
    """A new actor does until learning starts. A trained one does now and then, [N, 1].

    Otherwise its actions would follow from its states, and a critic could not tell the two apart.
    """
    if not critic_warmup(cfg):
        return index < warm_up_epochs(cfg)
    epsilon = 0.2 if cfg.policy.warmup_epsilon is None else cfg.policy.warmup_epsilon
    chance = epsilon * (1 - actor_share(cfg, index))
    return jax.random.bernoulli(jax.random.fold_in(key, 1), chance, (env.num_envs, 1))


# ---- Training ----


def learning_rate(cfg: Cfg, index: Array) -> Scalar:
    """The rate in epoch `index`. An annealed rate stays at its last value once it is there."""
    options = cfg.policy.optim_cfg
    if not options.anneal_lr:
        return cfg.train.lr
    steps = options.anneal_timesteps
    spent = cfg.progress(index) if steps is None else index / (steps / cfg.steps_per_epoch)
    progress = jnp.minimum(spent, 1.0)
    return cfg.train.lr * (1 - (1 - options.final_lr_share) * progress)


def gradient_step(learner: Learner, grads: Params, lr: Scalar) -> Learner:
    grads = scanrl.device_mean(grads)
    # `eps_root` is too small to change an update. It keeps a meta-gradient finite.
    updates, opt_state = optax.adam(lr, eps_root=1e-30).update(grads, learner.opt_state)
    params = optax.apply_updates(learner.params, updates)
    return learner._replace(params=params, opt_state=opt_state)


def replay_buffer(cfg: Cfg, env: Env) -> scanrl.ReplayBuffer:
    return scanrl.ReplayBuffer.from_config(cfg.buffer, env.num_envs)


def empty_buffer(cfg: Cfg, env: Env, envs: scanrl.EnvState) -> scanrl.BufferState:
    obs = jax.tree.map(lambda x: x[0], envs.obs)
    example = Transition(
        obs=obs,
        mask=None,
        action=jnp.zeros(env.num_actions),
        reward=jnp.float32(0),
        terminated=jnp.array(False),
        truncated=jnp.array(False),
        next_obs=obs,
        next_mask=None,
    )
    return replay_buffer(cfg, env).init(example)


def init(cfg: Cfg, env: Env, agent_key: Key, worker_key: Key) -> State:
    model = cfg.policy.model_cfg
    envs = env.reset(worker_key)
    keys = jax.random.split(agent_key, 3)  # for the actor and the two critics
    actions = jnp.zeros((env.num_envs, env.num_actions))
    actor_vars = actor_network(cfg, env).init(keys[0], select(envs.obs, model.actor_obs))
    inputs = (select(envs.obs, model.critic_obs), actions)
    critic_vars = jax.lax.map(lambda key: critic_network(cfg, env).init(key, inputs), keys[1:])
    actor_params = unit_norms(cfg, actor_vars["params"])
    critic_params = jax.vmap(partial(unit_norms, cfg))(critic_vars["params"])
    log_alpha = jnp.log(jnp.float32(cfg.policy.entropy_coeff))

    def new_learner(params: Params, stats: Params) -> Learner:
        return Learner(params=params, stats=stats, opt_state=optax.adam(cfg.train.lr).init(params))

    worker = Worker(
        envs=envs,
        buffer=empty_buffer(cfg, env, envs),
        discounted_return=jnp.zeros(env.num_envs),
        noise=jnp.zeros((env.num_envs, env.num_actions)),
        noise_steps=jnp.zeros(env.num_envs, jnp.int32),
    )
    agent = Agent(
        actor=new_learner(actor_params, actor_vars["stats"]),
        critics=new_learner(critic_params, critic_vars["stats"]),
        log_temperature=new_learner(log_alpha, stats=None),
        target_params=jax.tree.map(jnp.copy, critic_params),
        return_moments=scanrl.Moments.like(worker.discounted_return),
        largest_return=jnp.float32(0),
    )
    if cfg.dataset is not None:  # it will be in the buffer, so its returns must fit the atoms
        agent, _ = track_returns(cfg, agent, cfg.dataset, so_far=0.0)
    return State(agent, worker)


def warm_up_epochs(cfg: Cfg) -> int:
    """How many epochs act at random: `learning_starts`, rounded up."""
    return (cfg.policy.learning_starts + cfg.steps_per_epoch - 1) // cfg.steps_per_epoch


def held_noise(cfg: Cfg, noise: Array, steps: Array, key: Key) -> tuple[Array, Array]:
    """Noise [N, A] is drawn again when its steps [N] run out, for k steps with chance ∝ 1 / k²."""
    noise_key, steps_key = jax.random.split(key)
    lengths = 1 + np.arange(cfg.policy.noise_repeat)
    new_steps = jax.random.categorical(steps_key, -2 * np.log(lengths), shape=steps.shape)  # k - 1
    noise = jnp.where(steps[:, None] > 0, noise, jax.random.normal(noise_key, noise.shape))
    steps = jnp.where(steps > 0, steps - 1, new_steps)
    return noise, steps


def collect(
    cfg: Cfg, env: Env, state: State, key: Key, index: Array
) -> tuple[State, Transition, Metrics]:
    """Play T steps in each environment."""
    agent, worker = state
    shape = (env.num_envs, env.num_actions)

    def step(carry: tuple[scanrl.EnvState, Array, Array], keys: Array) -> tuple[tuple, Transition]:
        envs, noise, noise_steps = carry
        noise_key, action_key, step_key = keys[0], keys[1], keys[2]
        noise, noise_steps = held_noise(cfg, noise, noise_steps, noise_key)
        gaussian, _ = actor(cfg, env, agent.actor.params, agent.actor.stats, envs.obs)
        action, _ = tanh_gaussian(gaussian, noise)
        uniform = jax.random.uniform(action_key, shape, minval=-1)
        is_random = acts_at_random(cfg, env, action_key, index)
        action = jnp.where(is_random, uniform, action)
        envs, transition = env.step(envs, action, step_key)
        return (envs, noise, noise_steps), transition

    keys = jax.random.split(key, (cfg.train.max_rollout_steps, 3))
    carry = (worker.envs, worker.noise, worker.noise_steps)
    (envs, noise, noise_steps), steps = scanrl.scan(step, carry, keys)
    envs, metrics = env.episode_metrics(envs)
    worker = worker._replace(envs=envs, noise=noise, noise_steps=noise_steps)
    return State(agent, worker), steps, metrics


def update_critics(
    cfg: Cfg, env: Env, state: State, key: Key, lr: Scalar
) -> tuple[State, Obs, Metrics]:
    """One gradient step on a batch from the buffer, whose observations are returned too."""
    agent, worker = state
    options = cfg.policy
    replay = replay_buffer(cfg, env)
    size = cfg.train.batch_size // scanrl.device_count()
    support = atoms(cfg)

    sample_key, noise_key = jax.random.split(key)
    buffer, batch = replay.sample(worker.buffer, sample_key, size)
    reward, discount, last = replay.n_step(buffer, batch.index, options.n_step, options.gamma)
    noise = jax.random.normal(noise_key, (size, env.num_actions))
    next_gaussian, _ = actor(cfg, env, agent.actor.params, agent.actor.stats, last.next_obs)
    next_action, next_log_prob = tanh_gaussian(next_gaussian, noise)
    joint = JointBatch(
        obs=jax.tree.map(lambda *xs: jnp.concatenate(xs), batch.items.obs, last.next_obs),
        action=jnp.concatenate([batch.items.action, next_action]),
    )

    # The target: each atom z of the lower target critic moves to r + γ (z - α log π).
    target_logits, _ = critics(
        cfg, env, agent.target_params, agent.critics.stats, joint.obs, joint.action, training=True
    )
    next_probs, _ = pessimistic(target_logits[:, size:], support)
    alpha = jnp.exp(agent.log_temperature.params)
    scale = reward_scale(cfg, agent)
    soft_reward = reward / scale - discount * alpha * next_log_prob
    moved_atoms = soft_reward[:, None] + discount[:, None] * support
    target = project(moved_atoms, next_probs, support)

    (loss, (logits, stats)), grads = jax.value_and_grad(critic_loss, has_aux=True)(
        agent.critics.params, cfg, env, agent.critics.stats, joint, target, batch.weight
    )
    new_critics = gradient_step(agent.critics, grads, lr)
    params = jax.vmap(partial(unit_norms, cfg))(new_critics.params)
    agent = agent._replace(
        critics=new_critics._replace(params=params, stats=stats),
        target_params=optax.incremental_update(params, agent.target_params, options.tau),
    )

    _, q = pessimistic(logits, support)
    buffer = replay.update_priorities(buffer, batch.index, q - (target * support).sum(axis=1))
    metrics = {"critic_loss": loss, "q_value": scale * q.mean(), "temperature": alpha}
    return State(agent, worker._replace(buffer=buffer)), batch.items.obs, metrics


def update_actor(
    cfg: Cfg, env: Env, agent: Agent, obs: Obs, key: Key, lr: Scalar, share: Scalar = 1.0
) -> tuple[Agent, Array, Array]:
    """A `share` of a step for the actor and the temperature. Also the loss and the entropy."""
    size = cfg.train.batch_size // scanrl.device_count()
    noise = jax.random.normal(key, (size, env.num_actions))
    (loss, (entropy, stats)), grads = jax.value_and_grad(actor_loss, has_aux=True)(
        agent.actor.params, cfg, env, agent, obs, noise
    )
    # The temperature falls while the entropy is above its target.
    target_entropy = cfg.policy.target_entropy_per_dim * env.num_actions
    temperature_grad = jnp.float32(entropy - target_entropy)

    new_actor = gradient_step(agent.actor, grads, share * lr)
    if critic_warmup(cfg):  # BatchNorm's moments are part of the policy too
        stats = optax.incremental_update(stats, agent.actor.stats, share)
    agent = agent._replace(
        actor=new_actor._replace(params=unit_norms(cfg, new_actor.params), stats=stats),
        log_temperature=gradient_step(agent.log_temperature, temperature_grad, share * lr),
    )
    return agent, loss, entropy


def actor_is_due(cfg: Cfg, index: Array) -> Array:
    """For each of an epoch's critic steps, whether a step of the actor follows it."""
    count = cfg.policy.updates_per_epoch
    delay = cfg.policy.policy_delay
    earlier_steps = (index % delay) * (count % delay)  # index · count could overflow
    return (earlier_steps + jnp.arange(1, count + 1)) % delay == 0


def learn(
    cfg: Cfg, env: Env, state: State, steps: Transition, key: Key, index: Array
) -> tuple[State, Metrics]:
    """Store a rollout [T, N, ...], and after the warm-up make `updates_per_epoch` updates."""
    agent, worker = state
    agent, discounted_return = track_returns(cfg, agent, steps, worker.discounted_return)
    buffer = replay_buffer(cfg, env).add(worker.buffer, steps)
    worker = worker._replace(buffer=buffer, discounted_return=discounted_return)
    lr = learning_rate(cfg, index)

    def update(state: State, inputs: tuple[Array, Array]) -> tuple[State, Metrics]:
        (critic_key, actor_key), is_due = inputs
        (agent, worker), obs, stats = update_critics(cfg, env, state, critic_key, lr)
        agent, loss, entropy = jax.lax.cond(
            is_due,
            lambda: update_actor(cfg, env, agent, obs, actor_key, lr, actor_share(cfg, index)),
            lambda: (agent, 0.0, 0.0),
        )
        stats["actor_loss"] = scanrl.Mean(loss, weight=is_due)
        stats["entropy"] = scanrl.Mean(entropy, weight=is_due)
        return State(agent, worker), stats

    # A compiled loop: `update` for each key in turn, with the mean of its statistics.
    state, stats = scanrl.run_updates(
        update,
        State(agent, worker),
        (jax.random.split(key, (cfg.policy.updates_per_epoch, 2)), actor_is_due(cfg, index)),
        when=index + 1 >= warm_up_epochs(cfg),
    )
    if critic_warmup(cfg):
        stats["actor_lr"] = actor_share(cfg, index) * lr
    return state, stats | {"lr": lr}


def train(
    cfg: Cfg, env: Env, state: State, key: Key, start: Array, stop: Array
) -> tuple[State, Metrics]:
    """Run the epochs from `start` to `stop - 1`."""

    def epoch(state: State, key: Key, index: Array) -> tuple[State, Metrics]:
        collect_key, learn_key = jax.random.split(key)
        state, steps, metrics = collect(cfg, env, state, collect_key, index)
        state, stats = learn(cfg, env, state, steps, learn_key, index)
        return state, metrics | stats

    return scanrl.run_epochs(epoch, state, key, start, stop)


# ---- Using the policy ----


def act(
    cfg: Cfg, env: Env, agent: Agent, obs: Obs, mask: Mask, memory: None, key: Key | None
) -> tuple[Array, None]:
    """A sampled action, or without a key the Gaussian's mean, squashed."""
    gaussian, _ = actor(cfg, env, agent.actor.params, agent.actor.stats, obs)
    if key is None:
        return jnp.tanh(gaussian.mean), memory
    action, _ = tanh_gaussian(gaussian, jax.random.normal(key, gaussian.mean.shape))
    return action, memory


def value(cfg: Cfg, env: Env, agent: Agent, obs: Obs, mask: Mask, memory: None) -> Array:
    """The smaller Q of the greedy action. It includes the entropy bonus of later steps."""
    action, _ = act(cfg, env, agent, obs, mask, memory, key=None)
    logits, _ = critics(cfg, env, agent.critics.params, agent.critics.stats, obs, action)
    _, q = pessimistic(logits, atoms(cfg))
    return q * reward_scale(cfg, agent)


# ---- Harness hooks ----

ABOUT = scanrl.About(
    actions=("continuous",),
    buffer="ReplayBuffer",
    halves=True,
    default_config="flashsac/pendulum",
    check_overrides=(
        "policy={learning_starts: 256, updates_per_epoch: 4, tau: 0.2, entropy_coeff: 0.003}",
        # With weights of unit norm, a narrow critic cannot put nearly all its mass on one atom.
        "policy.model_cfg={hidden_sizes: [16], critic_hidden_sizes: [64], num_atoms: 31}",
        "policy.optim_cfg.final_lr_share=0",
    ),
)


def needs(cfg: Cfg) -> scanrl.Needs:
    model = cfg.policy.model_cfg
    width = max((*model.hidden_sizes, *critic_sizes(model)), default=1)
    return scanrl.Needs(
        width=2 * width if model.residual else width,
        images=None if model.encoder == "mlp" else "policy.model_cfg.encoder",
        history_as_channels=True,
        actor_obs=model.actor_obs,
        critic_obs=model.critic_obs,
    )


def problems(cfg: Cfg, env: Env | None) -> dict[str, str]:
    """Settings that cannot work together, by key. `env` is None until it has been built."""
    if cfg.train.batch_size == 1:
        return {"train.batch_size": "one sample is 0 after BatchNorm. Use 2 or more."}
    if cfg.policy.warmup_epsilon is not None and not critic_warmup(cfg):
        return {"policy.warmup_epsilon": "has no effect while critic_warmup is 0. Remove it."}
    capacity = cfg.buffer.capacity or 0
    least = cfg.policy.learning_starts
    if capacity < least:
        why = f"{capacity} is below policy.learning_starts ({least}). Raise it, or lower that."
        return {"buffer.capacity": why}
    return {}


def fixed_options(cfg: Cfg) -> dict[str, str]:
    """Options that only `init` reads, so that PBT would change them in vain."""
    return {"entropy_coeff": "it is only where the learned temperature starts."}


if __name__ == "__main__":
    scanrl.main(__file__)
