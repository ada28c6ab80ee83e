"""Recurrent multi-agent PPO (Yu et al., 2022, arXiv:2103.01955), for agents that act at once and
see only part of the state. The memory is a GRU, a minGRU or a transformer over a window.

    python algos/mappo_rnn.py --config configs/mappo_rnn/smax_3m.yaml [key=value ...]

An actor sees and remembers only an agent's own observations. A central critic also sees the whole
team's. Without that, this is IPPO (de Witt et al., arXiv:2011.09533). All agents share one actor
and one critic, or with `share_weights=false`, those of each role do.

A minibatch is whole sequences: each is one team's rollout, replayed from the memories that it began
with. An agent's memory is cleared when its episode ends. It passes from one rollout to the next,
but gradients do not.

Where this departs from the authors' code (marlbenchmark/on-policy) and JaxMARL's baselines:
- An episode that a time limit cuts is bootstrapped from its true last observation and its memory.
- The critic remembers only the agent's own observations. A central critic joins that to every
  agent's present observation, in one more layer. Theirs remembers the task's global state, which
  an agent that acts alone could not keep up to date.
- The heads read the memory's input as well as its output. JaxMARL's have a hidden layer.
- A sequence is a whole rollout, as in JaxMARL. The authors cut it into chunks of 10 steps.
- The value loss is half the squared error. Both clip it, and the authors use a Huber loss.
- Rewards are scaled on request, where the authors normalise the critic's targets.
- The networks have none of the authors' LayerNorms. Observations can be standardised with running
  moments instead.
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
- The defaults are those of ppo_rnn.py. The authors use ReLU, 15 passes, one minibatch and a
  constant learning rate.

Shapes: T steps of a rollout, N environments, K agents, B sequences of a team, A actions, M numbers
in a memory. Networks take a row for each agent: R is N · K, or B · K.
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
    hidden_sizes: tuple[int, ...] = option((64,), "Widths of the layers before the memory.", ge=1)
    critic_hidden_sizes: tuple[int, ...] | None = option(None, "null: `hidden_sizes`.", ge=1)
    memory: Literal["gru", "mingru", "transformer"] = option("gru", "The kind of memory.")
    memory_size: int = option(64, "Width of the memory.", ge=1)
    memory_layers: int = option(1, "Layers of the memory.", ge=1)
    memory_window: int = option(
        16, "Steps attended to, with the present one.", ge=2, needs={"memory": ("transformer",)}
    )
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
ACTOR, CRITIC = 0, 1  # the rows of an agent's memory, [2, M]


def as_rows(tree: Tree) -> Tree:
    """Merge the first two axes. From [N, K, ...], that gives a row for each agent: [R, ...]."""
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), tree)


def all_rows(tree: Tree) -> Tree:
    """From [T, N, K, ...] to [T · R, ...]: the rows of the first step, then of the second."""
    return as_rows(as_rows(tree))


def memory_layer(model: ModelConfig) -> scanrl.Memory:
    if model.memory == "mingru":
        return scanrl.MinGRU(model.memory_size, model.memory_layers)
    if model.memory == "transformer":
        return scanrl.Transformer(model.memory_size, model.memory_layers, model.memory_window)
    return scanrl.GRU(model.memory_size, model.memory_layers)


class Steps(NamedTuple):
    """What a network reads: T steps of R agents."""

    memory: Array  # [R, M], from before the first step
    obs: Obs  # [T · R, ...]
    done: Array  # [T · R]: whether the step ended the agent's episode
    next_obs: Obs = None  # [T · R, ...], if there are to be outputs for these too


def one_step(memory: Array, obs: Obs) -> Steps:
    return Steps(memory, obs, done=jnp.zeros(memory.shape[0], bool))


class Network(nn.Module):
    """The actor or the critic: dense layers, a memory and a head.

    `scanrl.Dense` and `scanrl.Conv` are flax's layers, arranged to run faster on a CPU.
    """

    model: ModelConfig
    history: int  # `env.history`
    keys: tuple[str, ...] | None  # the parts of a dict observation that it sees; None for all
    sizes: tuple[int, ...]
    outputs: int  # 0 for no head, where only the memory is wanted
    gain: float  # of the head's initial weights
    roles: scanrl.Roles
    team_size: int = 0  # above 0, so many consecutive rows are a team, and each sees them all

    @nn.compact
    def __call__(self, steps: Steps, role: str | None = None) -> tuple[Array | None, Array]:
        """The outputs [T · R, outputs] and the last memory, for the rows of one role or for all.

        With `next_obs`, T · R more outputs follow: one for each of those, with the memory of the
        episode that led to it, even if that has ended.
        """
        memory, obs, done, next_obs = steps
        if next_obs is not None:
            obs = jax.tree.map(lambda *xs: jnp.concatenate(xs), obs, next_obs)
        x = everyone = self.encode(obs)
        if role:
            x, memory, done = self.roles.take(role, (x, memory, done))
        elif self.roles.are_distinct:
            x = jnp.concatenate([x, self.roles.one_hot(x.shape[0])], axis=1)
        x = self.dense(x, self.sizes)

        done = done.reshape(-1, memory.shape[0])
        by_step, length = x.reshape(-1, memory.shape[0], x.shape[1]), done.shape[0]
        next_x = None if next_obs is None else by_step[length:]
        y, memory, next_y = memory_layer(self.model).unroll(memory, by_step[:length], done, next_x)
        if not self.outputs:
            return None, memory
        y = y if next_y is None else jnp.concatenate([y, next_y])
        x = jnp.concatenate([x, as_rows(y)], axis=1)

        if self.team_size:
            team = self.dense(everyone.reshape(-1, self.team_size * everyone.shape[1]), self.sizes)
            x = jnp.concatenate([x, team.repeat(len(x) // len(team), axis=0)], axis=1)
            x = self.dense(x, (self.model.memory_size,))
        return scanrl.Dense(self.outputs, kernel_init=orthogonal(self.gain))(x), memory

    def encode(self, obs: Obs) -> Array:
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
        return jnp.concatenate(parts, axis=1)

    def dense(self, x: Array, sizes: tuple[int, ...]) -> Array:
        activation = getattr(nn, self.model.activation)
        for width in sizes:
            x = activation(scanrl.Dense(width, kernel_init=HIDDEN_INIT)(x))
        return x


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


def first_weights(cfg: Cfg, network: Network, key: Key, steps: Steps) -> Params:
    if cfg.policy.share_weights:
        return network.init(key, steps)
    roles = enumerate(network.roles.names)
    return {role: network.init(jax.random.fold_in(key, i), steps, role) for i, role in roles}


def outputs(cfg: Cfg, network: Network, weights: Params, steps: Steps) -> tuple[Array, Array]:
    """For each row: from the shared weights, or from those of its role."""
    if cfg.policy.share_weights:
        return cast(tuple[Array, Array], network.apply(weights, steps))
    roles = network.roles
    return roles.join({role: network.apply(weights[role], steps, role) for role in roles.present})


def log_std(cfg: Cfg, env: Env, params: Params, rows: int) -> Array:
    """Of the continuous action of each row: [rows, A]."""
    if cfg.policy.share_weights:
        return jnp.broadcast_to(params["log_std"], (rows, env.num_actions))
    by_role = jnp.stack([params["log_std"][role] for role in env.roles.names])
    return (env.roles.one_hot(rows)[:, :, None] * by_role).sum(axis=1)


def actor(
    cfg: Cfg, env: Env, params: Params, steps: Steps, mask: Mask
) -> tuple[Distribution, Array]:
    """The policy π for each row, and the last memory."""
    out, memory = outputs(cfg, actor_network(cfg, env), params["actor"], steps)
    if env.discrete:
        return scanrl.Categorical.masked(out, mask, env.choices), memory
    rows = out.shape[0]
    is_real = env.roles.action_mask(rows)
    return scanrl.Gaussian.masked(out, log_std(cfg, env, params, rows), is_real), memory


def critic(cfg: Cfg, env: Env, params: Params, steps: Steps) -> tuple[Array, Array]:
    """The value V for each row, then for any `next_obs`; and the last memory."""
    out, memory = outputs(cfg, critic_network(cfg, env), params["critic"], steps)
    return out[:, 0], memory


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
    memory: Array  # [N, K, 2, M], before `envs.obs`
    discounted_return: Array  # [N, K]


State = scanrl.State[Agent, Worker]


class Rollout(NamedTuple):
    steps: Transition  # [T, N, K, ...]
    memory: Array  # [N, K, 2, M], before the first step
    log_prob: Array  # [T, N, K], of each action
    active: Array  # [T, N, K]: false for an agent that had already finished
    value: Array  # [T, N, K]
    next_value: Array  # [T, N, K], of the true next observation, even if the episode was cut


class Batch(NamedTuple):
    obs: Obs  # [T, B, K, ...], normalised
    done: Array  # [T, B, K]
    mask: Mask  # [T, B, K, A]
    action: Array  # [T, B, K, ...]
    log_prob: Array  # [T, B, K], under π_old
    weight: Array  # [T, B, K]: 0 for an agent that had already finished
    advantage: Array  # [T, B, K]
    target: Array  # [T, B, K], for the critic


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


def loss(params: Params, cfg: Cfg, env: Env, memory: Array, batch: Batch) -> tuple[Array, Metrics]:
    """PPO's loss over the agents that act. Each sequence began with its `memory` [B, K, 2, M]."""
    options = cfg.policy
    memory, batch = as_rows(memory), all_rows(batch)
    weight = batch.weight / scanrl.device_mean(batch.weight.mean())

    def weighted_mean(x: Array) -> Array:
        return (weight * x).mean()

    advantage = env.roles.apart(standardised, batch.advantage, batch.weight)
    policy, _ = actor(cfg, env, params, Steps(memory[:, ACTOR], batch.obs, batch.done), batch.mask)
    value, _ = critic(cfg, env, params, Steps(memory[:, CRITIC], batch.obs, batch.done))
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


def initial_memory(cfg: Cfg) -> Array:
    return jnp.zeros((2, memory_layer(cfg.policy.model_cfg).size))


def init(cfg: Cfg, env: Env, agent_key: Key, worker_key: Key) -> State:
    envs = env.reset(worker_key)
    worker = Worker(
        envs=envs,
        memory=jnp.tile(initial_memory(cfg), (env.num_envs, env.num_agents, 1, 1)),
        discounted_return=jnp.zeros((env.num_envs, env.num_agents)),
    )
    obs = as_rows(envs.obs)
    example = one_step(as_rows(worker.memory)[:, ACTOR], obs)
    actor_key, critic_key = jax.random.split(agent_key)
    params: Params = {
        "actor": first_weights(cfg, actor_network(cfg, env), actor_key, example),
        "critic": first_weights(cfg, critic_network(cfg, env), critic_key, example),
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

    def step(carry: tuple[scanrl.EnvState, Array], keys: Key) -> tuple[tuple, tuple]:
        envs, memory = carry
        action_key, step_key = keys
        now = one_step(memory, as_rows(normalised(cfg, agent, envs.obs)))
        policy, memory = actor(cfg, env, agent.params, now, as_rows(envs.mask))
        action = policy.sample(action_key)
        log_prob = by_team(policy.log_prob(action))
        active = env.active(envs)
        envs, transition = env.step(envs, by_team(action), step_key)
        if cfg.policy.shaping:  # logged returns do not have it
            bonus = shaped_reward(cfg.policy.shaping, env.info(envs), cfg.progress(index))
            transition = transition._replace(reward=transition.reward + active * bonus)
        done = as_rows(transition.terminated | transition.truncated)
        memory = jnp.where(done[:, None], 0.0, memory)
        return (envs, memory), (transition, log_prob, active)

    first = as_rows(worker.memory)
    keys = jax.random.split(key, (cfg.train.max_rollout_steps, 2))
    last, (steps, log_prob, active) = scanrl.scan(step, (worker.envs, first[:, ACTOR]), keys)
    envs, actor_memory = last

    # The critic has no part in acting, so it reads the whole rollout afterwards.
    seen = Steps(
        memory=first[:, CRITIC],
        obs=all_rows(normalised(cfg, agent, steps.obs)),
        done=all_rows(steps.terminated | steps.truncated),
        next_obs=all_rows(normalised(cfg, agent, steps.next_obs)),
    )
    values, critic_memory = critic(cfg, env, agent.params, seen)
    value, next_value = values.reshape(2, *active.shape)
    memory = by_team(jnp.stack([actor_memory, critic_memory], axis=1))

    envs, metrics = env.episode_metrics(envs)
    rollout = Rollout(
        steps=steps,
        memory=worker.memory,
        log_prob=log_prob,
        active=active,
        value=value,
        next_value=next_value,
    )
    return State(agent, worker._replace(envs=envs, memory=memory)), rollout, metrics


def make_batch(cfg: Cfg, agent: Agent, rollout: Rollout) -> Batch:
    """Estimate the advantages of a rollout."""
    options, steps = cfg.policy, rollout.steps
    if options.normalize_reward:
        steps = steps._replace(reward=steps.reward / reward_scale(agent))
    advantage = gae(steps, rollout.value, rollout.next_value, options.gamma, options.gae_lambda)
    return Batch(
        obs=normalised(cfg, agent, steps.obs),
        done=steps.terminated | steps.truncated,
        mask=steps.mask,
        action=steps.action,
        log_prob=rollout.log_prob,
        weight=rollout.active.astype(jnp.float32),
        advantage=advantage,
        target=rollout.value + advantage,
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
        state = track_returns(cfg, state, rollout.steps, rollout.active)
    batch = make_batch(cfg, state.agent, rollout)

    # Each row of `indices` lists the teams' sequences in one minibatch. By default, each pass
    # shuffles them and all `weights` are 1. Only the prioritised sampler reads `error`.
    sequences, (indices, weights) = scanrl.minibatches(
        cfg.buffer,
        (rollout.memory, transposed(batch)),
        error=jnp.abs(batch.weight * batch.advantage).mean(axis=(0, 2)),
        key=key,
        size=sequences_per_batch(cfg),
        passes=cfg.policy.update_epochs,
    )
    lr = learning_rate(cfg, index)
    adam = optimiser(cfg, lr, state.agent.params)

    def update(agent: Agent, row: tuple[Array, Array]) -> tuple[Agent, Metrics]:
        chosen, weight = row
        memory, minibatch = jax.tree.map(lambda x: x[chosen], sequences)
        minibatch = transposed(minibatch)
        minibatch = minibatch._replace(weight=minibatch.weight * weight[:, None])
        grads, stats = jax.grad(loss, has_aux=True)(agent.params, cfg, env, memory, minibatch)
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
    cfg: Cfg, env: Env, agent: Agent, obs: Obs, mask: Mask, memory: Array, key: Key | None
) -> tuple[Array, Array]:
    """For each row, which is one agent: a sampled action, or without a key the likeliest."""
    obs = normalised(cfg, agent, obs)
    policy, actor_memory = actor(cfg, env, agent.params, one_step(memory[:, ACTOR], obs), mask)
    headless, now = critic_network(cfg, env).clone(outputs=0), one_step(memory[:, CRITIC], obs)
    _, critic_memory = outputs(cfg, headless, agent.params["critic"], now)
    action = policy.mode() if key is None else policy.sample(key)
    return action, jnp.stack([actor_memory, critic_memory], axis=1)


def value(cfg: Cfg, env: Env, agent: Agent, obs: Obs, mask: Mask, memory: Array) -> Array:
    """V for each row, in the environment's own reward. `memory` is from before `obs`."""
    rows = len(jax.tree.leaves(obs)[0])
    is_whole = len(env.roles.of_agents) == env.num_agents and rows % env.num_agents == 0
    if cfg.policy.central_critic and not is_whole:
        raise scanrl.InputError(
            f"a central critic needs a row for each of {env.num_agents} agents."
        )
    now = one_step(memory[:, CRITIC], normalised(cfg, agent, obs))
    scaled_value, _ = critic(cfg, env, agent.params, now)
    return scaled_value * reward_scale(agent)


# ---- Harness hooks ----

ABOUT = scanrl.About(
    actions=("discrete", "multi_discrete", "continuous"),
    agents="team",
    side_by_side=True,
    default_config="mappo_rnn/simple_spread",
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
