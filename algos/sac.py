"""Soft actor-critic (Haarnoja et al., 2018, arXiv:1812.05905), for continuous actions.

    python algos/sac.py --config configs/sac/pendulum.yaml [key=value ...]

Each epoch, `collect` plays a rollout, and `learn` stores it and updates on batches from the buffer.

As in the authors' code (rail-berkeley/softlearning), an episode that a time limit cuts is
bootstrapped from its true last observation, and actions are uniformly random until learning starts.

Where this departs from that code and the paper:
- The actor follows the smaller of the two Qs, as in the paper. The code takes their mean.
- The actor gives a log deviation, clipped to [-20, 2]. The code gives a deviation, by a softplus.
- log α follows the gradient of log α · (H - target), where theirs has α · (H - target). H is the
  entropy from before the actor's step.
- Updates follow each rollout, not each step. By default there is still one for each step.
- The warm-up is 1,000 steps by default, where the code's is 10 time limits.
- Weights start as flax's do (LeCun normal), not as Keras's (Glorot uniform).
- n-step returns, prioritised replay, LayerNorm, normalised observations, gradient clipping and
  annealing are additions, and off by default. Of n steps, only the last earns the entropy bonus.

Shapes: T steps of a rollout, N environments, B samples, A action dimensions.
"""

from dataclasses import dataclass
from functools import partial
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
    hidden_sizes: tuple[int, ...] = option((256, 256), "Widths of the dense layers.", ge=1)
    critic_hidden_sizes: tuple[int, ...] | None = option(None, "null: `hidden_sizes`.", ge=1)
    activation: Literal["tanh", "relu", "swish", "elu", "gelu"] = option("relu", "Nonlinearity.")
    encoder: Literal["mlp", "cnn", "nature"] = option("mlp", "`cnn` for grids, `nature` for video.")
    actor_obs: tuple[str, ...] | None = option(None, "Observation keys for the actor. null: all.")
    critic_obs: tuple[str, ...] | None = option(None, "Those for the critic. null: all.")
    layer_norm: bool | None = option(
        None, "Put LayerNorm after the critics' hidden layers. null: only from an actor alone."
    )


@dataclass
class OptimConfig(BaseConfig):
    max_grad_norm: float | None = option(None, "Largest norm of a gradient. null: any.", gt=0)
    anneal_lr: bool = option(False, "Lower the learning rate linearly to 0 over the budget.")
    b1: float = option(0.9, "Adam's decay of the mean.", ge=0, lt=1)
    b2: float = option(0.999, "Adam's decay of the variance.", ge=0, lt=1)
    eps: float = option(1e-8, "Adam's epsilon.", gt=0)


@dataclass
class Config(BaseConfig):
    gamma: float = option(0.99, "Discount.", ge=0, le=1)
    learning_starts: int = option(1000, "Steps before the first update.", ge=0, le=2**30)
    updates_per_epoch: int = option(1, "Gradient steps after each rollout.", ge=1, le=2**30)
    critic_warmup: int | None = option(
        None, "Updates before the actor moves. null: 5,000 from an actor alone, or else 0.", ge=0
    )
    warmup_epsilon: float | None = option(
        None, "With that warm-up: the first chance of a random action. null: 0.2.", ge=0, le=1
    )
    n_step: int = option(1, "Rewards in a target before it bootstraps.", ge=1, le=1000)
    tau: float = option(0.005, "How far each update moves the target critics.", gt=0, le=1)
    entropy_coeff: float = option(1.0, "The temperature, or its start when it is learned.", ge=0)
    learn_temperature: bool = option(True, "Tune the temperature to reach `target_entropy`.")
    target_entropy: float | None = option(
        None, "In nats. Default: -1 per action dimension.", needs={"learn_temperature": (True,)}
    )
    normalize_obs: bool = option(False, "Standardise observations with running moments.")
    model_cfg: ModelConfig = option(ModelConfig)
    optim_cfg: OptimConfig = option(OptimConfig)


Cfg = scanrl.RunConfig[Config]  # `cfg.policy` is the Config above


# ---- Networks ----


class Network(nn.Module):
    """`scanrl.Dense` and `scanrl.Conv` are flax's layers, arranged to run faster on a CPU."""

    model: ModelConfig
    history: int  # `env.history`
    sizes: tuple[int, ...]
    outputs: int
    layer_norm: bool = False

    @nn.compact
    def __call__(self, inputs: Obs) -> Array:
        activation = getattr(nn, self.model.activation)
        if self.model.encoder == "nature":
            inputs = scanrl.NatureCNN(history=self.history)(inputs)
        if self.model.encoder == "cnn":
            inputs = scanrl.as_grids(inputs, self.history)
        parts = []
        for x in jax.tree.leaves(inputs):  # an observation's parts, and a critic's action
            if self.model.encoder == "cnn" and x.ndim == 4:
                x = activation(scanrl.Conv(16, (3, 3), padding="VALID")(x))
            parts.append(scanrl.flatten(x))
        x = jnp.concatenate(parts, axis=1)
        for width in self.sizes:
            x = scanrl.Dense(width)(x)
            if self.layer_norm:
                x = nn.LayerNorm()(x)
            x = activation(x)
        return scanrl.Dense(self.outputs)(x)


def critic_sizes(model: ModelConfig) -> tuple[int, ...]:
    return model.hidden_sizes if model.critic_hidden_sizes is None else model.critic_hidden_sizes


def actor_network(cfg: Cfg, env: Env) -> Network:
    model = cfg.policy.model_cfg
    return Network(model, env.history, model.hidden_sizes, outputs=2 * env.num_actions)


def critic_network(cfg: Cfg, env: Env) -> Network:
    model = cfg.policy.model_cfg
    layer_norm = starts_from_actor(cfg) if model.layer_norm is None else model.layer_norm
    return Network(model, env.history, critic_sizes(model), outputs=1, layer_norm=layer_norm)


def select(obs: Obs, keys: tuple[str, ...] | None) -> Obs:
    """The parts of a dict observation that `keys` names, or all of it."""
    return {key: obs[key] for key in keys} if keys else obs


def actor(cfg: Cfg, env: Env, params: Params, obs: Obs) -> scanrl.Gaussian:
    """The Gaussian before the tanh, [B, A]."""
    obs = select(obs, cfg.policy.model_cfg.actor_obs)
    out = cast(Array, actor_network(cfg, env).apply(params, obs))
    mean, log_std = jnp.split(out, 2, axis=1)
    return scanrl.Gaussian(mean=mean, log_std=log_std.clip(-20.0, 2.0))


def critics(cfg: Cfg, env: Env, params: Params, obs: Obs, action: Array) -> Array:
    """Both critics' Q, [2, B]."""
    network = critic_network(cfg, env)
    inputs = (select(obs, cfg.policy.model_cfg.critic_obs), action)
    q = scanrl.map_ensemble(lambda one_critic: network.apply(one_critic, inputs), params)
    return q[..., 0]


# ---- State ----


class Learner(NamedTuple):
    params: Params
    opt_state: optax.OptState


class Agent(NamedTuple):
    """What is learned."""

    actor: Learner
    critics: Learner  # the two critics' weights are stacked, [2, ...]
    log_temperature: Learner  # unused when the temperature is fixed
    target_params: Params  # of the critics
    obs_moments: scanrl.Moments


class Worker(NamedTuple):
    """What is experienced."""

    envs: scanrl.EnvState
    buffer: scanrl.BufferState  # of Transitions, with raw observations


State = scanrl.State[Agent, Worker]


# ---- Mathematics ----


def tanh_gaussian(gaussian: scanrl.Gaussian, noise: Array) -> tuple[Array, Array]:
    """a = tanh(u) [B, A], where u = mean + std · noise, and log π(a) [B]: equation 26.

    log(1 - tanh²u) is written as 2 (log 2 - u - softplus(-2u)), which never saturates.
    """
    u = gaussian.mean + jnp.exp(gaussian.log_std) * noise
    log_slope = 2 * (jnp.log(2.0) - u - nn.softplus(-2 * u))
    action = jnp.tanh(u)
    log_prob = jax.scipy.stats.norm.logpdf(noise) - gaussian.log_std - log_slope
    return action, log_prob.sum(axis=-1)


def temperature(cfg: Cfg, agent: Agent) -> Scalar:
    """α, the weight of the entropy bonus."""
    if cfg.policy.learn_temperature:
        return jnp.exp(agent.log_temperature.params)
    return cfg.policy.entropy_coeff


def soft_value(q: Array, log_prob: Array, alpha: Scalar) -> Array:
    """V = min(Q₁, Q₂) - α log π: equation 3. `q` is [2, B] and `log_prob` is [B]."""
    # Not `q.min`, whose gradient is 0 / 0 if XLA computes q twice and rounds the two differently.
    return jnp.where(q[0] < q[1], q[0], q[1]) - alpha * log_prob


def critic_loss(
    params: Params, cfg: Cfg, env: Env, obs: Obs, action: Array, target: Array, weight: Array
) -> tuple[Array, Array]:
    """½ (Q - y)², summed over the two critics: equation 5. Also returns Q [2, B]."""
    q = critics(cfg, env, params, obs, action)
    return 0.5 * (weight * (q - target) ** 2).sum(axis=0).mean(), q


def actor_loss(
    params: Params, cfg: Cfg, env: Env, agent: Agent, obs: Obs, noise: Array
) -> tuple[Array, Array]:
    """-V at an action that is drawn afresh: equation 9. Also returns the entropy."""
    action, log_prob = tanh_gaussian(actor(cfg, env, params, obs), noise)
    q = critics(cfg, env, agent.critics.params, obs, action)
    loss = -soft_value(q, log_prob, temperature(cfg, agent)).mean()
    entropy = -log_prob.mean()
    return loss, entropy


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
    """The rate in epoch `index`. An annealed rate stays at 0 once the budget is spent."""
    if not cfg.policy.optim_cfg.anneal_lr:
        return cfg.train.lr
    return cfg.train.lr * jnp.maximum(1 - cfg.progress(index), 0.0)


def optimiser(cfg: Cfg, lr: Scalar) -> optax.GradientTransformation:
    options = cfg.policy.optim_cfg
    limit = options.max_grad_norm
    clip = optax.identity() if limit is None else optax.clip_by_global_norm(limit)
    # `eps_root` is too small to change an update. It keeps a meta-gradient finite.
    adam = optax.adam(lr, options.b1, options.b2, options.eps, eps_root=1e-30)
    return optax.chain(clip, adam)


def gradient_step(cfg: Cfg, learner: Learner, grads: Params, lr: Scalar) -> Learner:
    grads = scanrl.device_mean(grads)
    updates, opt_state = optimiser(cfg, lr).update(grads, learner.opt_state, learner.params)
    params = optax.apply_updates(learner.params, updates)
    return learner._replace(params=params, opt_state=opt_state)


def normalised(cfg: Cfg, agent: Agent, obs: Obs) -> Obs:
    return agent.obs_moments.normalise(obs) if cfg.policy.normalize_obs else obs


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
    actor_params = actor_network(cfg, env).init(keys[0], select(envs.obs, model.actor_obs))
    inputs = (select(envs.obs, model.critic_obs), actions)
    critic_params = jax.lax.map(lambda key: critic_network(cfg, env).init(key, inputs), keys[1:])
    alpha = cfg.policy.entropy_coeff if cfg.policy.learn_temperature else 1.0
    log_alpha = jnp.log(jnp.asarray(alpha, jnp.float32))

    def new_learner(params: Params) -> Learner:
        return Learner(params=params, opt_state=optimiser(cfg, cfg.train.lr).init(params))

    agent = Agent(
        actor=new_learner(actor_params),
        critics=new_learner(critic_params),
        log_temperature=new_learner(log_alpha),
        target_params=jax.tree.map(jnp.copy, critic_params),
        obs_moments=scanrl.Moments.like(envs.obs),
    )
    return State(agent, Worker(envs=envs, buffer=empty_buffer(cfg, env, envs)))


def warm_up_epochs(cfg: Cfg) -> int:
    """How many epochs act at random: `learning_starts`, rounded up."""
    return (cfg.policy.learning_starts + cfg.steps_per_epoch - 1) // cfg.steps_per_epoch


def collect(
    cfg: Cfg, env: Env, state: State, key: Key, index: Array
) -> tuple[State, Transition, Metrics]:
    """Play T steps in each environment."""
    agent, worker = state
    shape = (env.num_envs, env.num_actions)

    def step(envs: scanrl.EnvState, keys: Array) -> tuple[scanrl.EnvState, Transition]:
        action_key, step_key = keys[0], keys[1]
        noise = jax.random.normal(action_key, shape)
        gaussian = actor(cfg, env, agent.actor.params, normalised(cfg, agent, envs.obs))
        uniform = jax.random.uniform(action_key, shape, minval=-1)
        action, _ = tanh_gaussian(gaussian, noise)
        is_random = acts_at_random(cfg, env, action_key, index)
        action = jnp.where(is_random, uniform, action)  # so only one draw of the key is used
        return env.step(envs, action, step_key)

    keys = jax.random.split(key, (cfg.train.max_rollout_steps, 2))
    envs, steps = scanrl.scan(step, worker.envs, keys)
    envs, metrics = env.episode_metrics(envs)
    return State(agent, worker._replace(envs=envs)), steps, metrics


def update(
    cfg: Cfg, env: Env, state: State, key: Key, lr: Scalar, share: Scalar = 1.0
) -> tuple[State, Metrics]:
    """One gradient step for the critics, and a `share` of one for the actor and the temperature."""
    agent, worker = state
    options = cfg.policy
    replay = replay_buffer(cfg, env)
    size = cfg.train.batch_size // scanrl.device_count()
    alpha = temperature(cfg, agent)

    sample_key, noise_key = jax.random.split(key)
    noise, next_noise = jax.random.normal(noise_key, (2, size, env.num_actions))
    buffer, batch = replay.sample(worker.buffer, sample_key, size)
    reward, discount, last = replay.n_step(buffer, batch.index, options.n_step, options.gamma)
    obs = normalised(cfg, agent, batch.items.obs)
    next_obs = normalised(cfg, agent, last.next_obs)

    # The critics, towards y = r + γ V(s') by the target critics.
    next_gaussian = actor(cfg, env, agent.actor.params, next_obs)
    next_action, next_log_prob = tanh_gaussian(next_gaussian, next_noise)
    next_q = critics(cfg, env, agent.target_params, next_obs, next_action)
    target = reward + discount * soft_value(next_q, next_log_prob, alpha)
    (q_loss, q), grads = jax.value_and_grad(critic_loss, has_aux=True)(
        agent.critics.params, cfg, env, obs, batch.items.action, target, batch.weight
    )
    new_critics = gradient_step(cfg, agent.critics, grads, lr)
    target_params = optax.incremental_update(new_critics.params, agent.target_params, options.tau)
    agent = agent._replace(critics=new_critics, target_params=target_params)
    buffer = replay.update_priorities(buffer, batch.index, jnp.abs(q - target).mean(axis=0))

    # The actor, by the new critics.
    (policy_loss, entropy), grads = jax.value_and_grad(actor_loss, has_aux=True)(
        agent.actor.params, cfg, env, agent, obs, noise
    )
    agent = agent._replace(actor=gradient_step(cfg, agent.actor, grads, share * lr))

    # The temperature, which falls while the entropy is above its target: equation 18.
    if options.learn_temperature:
        target_entropy = options.target_entropy
        if target_entropy is None:
            target_entropy = -env.num_actions
        grad = jnp.float32(entropy - target_entropy)
        agent = agent._replace(
            log_temperature=gradient_step(cfg, agent.log_temperature, grad, share * lr)
        )

    return State(agent, worker._replace(buffer=buffer)), {
        "critic_loss": q_loss,
        "actor_loss": policy_loss,
        "q_value": q.mean(),
        "entropy": entropy,
        "temperature": alpha,
    }


def learn(
    cfg: Cfg, env: Env, state: State, steps: Transition, key: Key, index: Array
) -> tuple[State, Metrics]:
    """Store a rollout [T, N, ...], and after the warm-up make `updates_per_epoch` updates."""
    agent, worker = state
    worker = worker._replace(buffer=replay_buffer(cfg, env).add(worker.buffer, steps))
    is_finetuning = cfg.train.init_from and critic_warmup(cfg)  # new moments would move the policy
    if cfg.policy.normalize_obs and not is_finetuning:
        agent = agent._replace(obs_moments=agent.obs_moments.update(steps.obs))
    lr = learning_rate(cfg, index)

    # A compiled loop: `update` for each key in turn, with the mean of its statistics.
    state, stats = scanrl.run_updates(
        partial(update, cfg, env, lr=lr, share=actor_share(cfg, index)),
        State(agent, worker),
        jax.random.split(key, cfg.policy.updates_per_epoch),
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
    gaussian = actor(cfg, env, agent.actor.params, normalised(cfg, agent, obs))
    if key is None:
        return jnp.tanh(gaussian.mean), memory
    action, _ = tanh_gaussian(gaussian, jax.random.normal(key, gaussian.mean.shape))
    return action, memory


def value(cfg: Cfg, env: Env, agent: Agent, obs: Obs, mask: Mask, memory: None) -> Array:
    """The smaller Q of the greedy action. It includes the entropy bonus of later steps."""
    action, _ = act(cfg, env, agent, obs, mask, memory, key=None)
    q = critics(cfg, env, agent.critics.params, normalised(cfg, agent, obs), action)
    return q.min(axis=0)


# ---- Harness hooks ----

ABOUT = scanrl.About(
    actions=("continuous",),
    buffer="ReplayBuffer",
    halves=True,
    default_config="sac/pendulum",
    check_overrides=lambda policy: (
        "policy={learning_starts: 256, updates_per_epoch: 8, tau: 0.2}",
        "policy={model_cfg: {hidden_sizes: [32]}, optim_cfg: {anneal_lr: true}}",
        f"policy.entropy_coeff={0.1 if policy.learn_temperature else 1e-3}",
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
    if cfg.policy.learn_temperature and cfg.policy.entropy_coeff == 0:
        return {"policy.entropy_coeff": "a learned temperature must start above 0."}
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
    reason = "it is only where the learned temperature starts. Set learn_temperature=false."
    return {"entropy_coeff": reason} if cfg.policy.learn_temperature else {}


if __name__ == "__main__":
    scanrl.main(__file__)
