"""DQN with hindsight experience replay (Andrychowicz et al., 2017, arXiv:1707.01495).

    python examples/her_dqn.py --config examples/her_dqn.yaml [key=value ...]
    scanrl check examples/her_dqn.py --config examples/her_dqn.yaml

This is `scanrl copy dqn her_dqn.py` with `relabel` for `n_step`; the changes are marked NEW.
A sampled step may take as its goal something that its episode went on to achieve, so there is a
reward to learn from even where the true goal is never reached.

The task is a `scanrl.Task`, such as bit_flip.py. Its observation is a dict with `achieved_goal` and
`desired_goal`, and its `goal_reward(achieved, desired)` gives one step's reward and whether the
goal ends the episode.

Where this departs from the paper's `future` strategy:
- Goals are drawn when a step is sampled, as in openai/baselines, and not when it is stored.
- A step can be sampled before its episode ends. Its goal then comes from the steps so far.
- The task decides whether reaching a goal ends an episode, and targets are not clipped.

The rest is deep Q-learning (Mnih et al., 2015, doi:10.1038/nature14236). The docstring of
algos/dqn.py lists its departures from the paper.

Shapes: T steps of a rollout, N environments, B samples, A actions.
"""

import math
from dataclasses import dataclass
from pathlib import Path  # NEW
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
    hidden_sizes: tuple[int, ...] = option((120, 84), "Widths of the dense layers.", ge=1)
    activation: Literal["tanh", "relu", "swish", "elu", "gelu"] = option("relu", "Nonlinearity.")
    encoder: Literal["mlp", "cnn", "nature"] = option("mlp", "`cnn` for grids, `nature` for video.")
    layer_norm: bool = option(False, "Put LayerNorm after each hidden dense layer.")


@dataclass
class OptimConfig(BaseConfig):
    max_grad_norm: float | None = option(
        10.0, "Largest norm of a gradient. null: any, which can suit large returns better.", gt=0
    )
    anneal_lr: bool = option(False, "Lower the learning rate linearly to 0 over the budget.")
    b1: float = option(0.9, "Adam's decay of the mean.", ge=0, lt=1)
    b2: float = option(0.999, "Adam's decay of the variance.", ge=0, lt=1)
    eps: float = option(1e-8, "Adam's epsilon.", gt=0)


@dataclass
class ExplorationConfig(BaseConfig):
    type: Literal["EpsilonGreedy"] = option("EpsilonGreedy", "Unless acting at random, be greedy.")
    initial_epsilon: float = option(1.0, "First chance of acting at random.", ge=0, le=1)
    final_epsilon: float = option(0.05, "Last chance of acting at random.", ge=0, le=1)
    epsilon_timesteps: int = option(10_000, "Steps from first to last.", ge=1)


@dataclass
class Config(BaseConfig):
    gamma: float = option(0.99, "Discount.", ge=0, le=1)
    learning_starts: int = option(1000, "Steps before the first update.", ge=0, le=2**30)
    updates_per_epoch: int = option(1, "Gradient steps after each rollout.", ge=1, le=2**30)
    relabel: float = option(0.8, "Share of samples with a goal in hindsight.", ge=0, le=1)  # NEW
    target_period: int = option(500, "Environment steps between target syncs.", ge=1, le=2**30)
    tau: float = option(1.0, "Size of a sync: 1 copies, less is Polyak averaging.", gt=0, le=1)
    double_q: bool = option(False, "Let the online network choose the target's action.")
    dueling: bool = option(False, "Build Q from a state value and advantages.")
    huber: bool = option(False, "Make the loss linear in errors beyond 1.")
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
        if self.model.encoder == "nature":
            obs = scanrl.NatureCNN(history=self.history)(obs)
        if self.model.encoder == "cnn":
            obs = scanrl.as_grids(obs, self.history)
        parts = []
        for x in jax.tree.leaves(obs):  # a dict observation has several
            if self.model.encoder == "cnn" and x.ndim == 4:
                x = activation(scanrl.Conv(16, (3, 3), padding="VALID")(x))
            parts.append(scanrl.flatten(x))
        x = jnp.concatenate(parts, axis=1)
        for width in self.model.hidden_sizes:
            x = scanrl.Dense(width)(x)
            x = activation(nn.LayerNorm()(x) if self.model.layer_norm else x)
        return scanrl.Dense(self.outputs)(x)


def network(cfg: Cfg, env: Env) -> Network:
    outputs = env.num_actions + (1 if cfg.policy.dueling else 0)
    return Network(cfg.policy.model_cfg, outputs, env.history)


def q_values(cfg: Cfg, env: Env, params: Params, obs: Obs, mask: Mask) -> Array:
    """Q(s, ·) [B, A]."""
    out = cast(Array, network(cfg, env).apply(params, obs))
    if cfg.policy.dueling:
        return dueling(value=out[:, :1], advantage=out[:, 1:], mask=mask)
    return out


# ---- State ----


class Agent(NamedTuple):
    params: Params
    target_params: Params
    opt_state: optax.OptState
    since_sync: Array  # environment steps; always below `target_period`, so it cannot wrap


class Worker(NamedTuple):
    envs: scanrl.EnvState
    buffer: scanrl.BufferState  # of Transitions


State = scanrl.State[Agent, Worker]


# ---- Mathematics ----


def legal(q: Array, mask: Mask) -> Array:
    return jnp.ones(q.shape, bool) if mask is None else mask


def pick(q: Array, action: Array) -> Array:
    """Q(s, a) [B]. Unlike indexing, this has a gradient that needs no scatter."""
    return jnp.where(action[:, None] == jnp.arange(q.shape[1]), q, 0.0).sum(axis=1)


def greedy(q: Array, mask: Mask) -> Array:
    return jnp.where(legal(q, mask), q, -jnp.inf).argmax(axis=1)


def dueling(value: Array, advantage: Array, mask: Mask) -> Array:
    """Q = V + A - the mean of A over the legal actions. V is [B, 1] and A is [B, A]."""
    mask = legal(advantage, mask)
    mean = jnp.where(mask, advantage, 0.0).sum(axis=1) / jnp.maximum(mask.sum(axis=1), 1)
    return value + advantage - mean[:, None]


def best_value(q: Array, chooser: Array, mask: Mask) -> Array:
    """`q` of the legal action that `chooser` rates highest, or 0 where no action is legal."""
    return jnp.where(legal(q, mask).any(axis=1), pick(q, greedy(chooser, mask)), 0.0)


def td_target(reward: Array, discount: Array, q: Array, chooser: Array, mask: Mask) -> Array:
    """y = r + γ Q_target(s', argmax_a Q_chooser(s', a)), over the actions legal in s'."""
    return reward + discount * best_value(q, chooser, mask)


def with_goal(env: Env, step: Transition, goal: Obs) -> Transition:  # NEW
    """The steps [B] as they would have gone, had their episodes had these goals."""
    goal_reward = jax.vmap(env.task.goal_reward)
    achieved = step.next_obs["achieved_goal"]
    _, was_reached = goal_reward(achieved, step.next_obs["desired_goal"])
    reward, is_reached = goal_reward(achieved, goal)
    # An end that the old goal did not cause, such as a fall, comes whatever the goal is.
    terminated = is_reached | (step.terminated & ~was_reached)
    return step._replace(
        obs=step.obs | {"desired_goal": goal},
        next_obs=step.next_obs | {"desired_goal": goal},
        reward=reward,
        terminated=terminated,
    )


def relabelled(cfg: Cfg, env: Env, step: Transition, later: Transition, key: Key) -> Transition:
    """NEW: the steps [B], of which a share aim for what `later` achieved."""
    is_chosen = jax.random.bernoulli(key, cfg.policy.relabel, step.reward.shape)
    changed = with_goal(env, step, later.next_obs["achieved_goal"])
    return jax.tree.map(lambda new, old: jax.vmap(jnp.where)(is_chosen, new, old), changed, step)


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


def sync_target(cfg: Cfg, agent: Agent, steps: Array) -> Agent:
    """Let `steps` environment steps pass, and make every sync that falls due in them."""
    due, since_sync = jnp.divmod(agent.since_sync + steps, cfg.policy.target_period)
    rate = 1 - (1 - cfg.policy.tau) ** due
    target_params = optax.incremental_update(agent.params, agent.target_params, rate)
    return agent._replace(target_params=target_params, since_sync=since_sync)


def loss(
    params: Params, cfg: Cfg, env: Env, step: Transition, target: Array, weight: Array
) -> tuple[Array, Array]:
    """The weighted error of Q(s, a) from its target, and Q(s, a) itself [B]."""
    q = pick(q_values(cfg, env, params, step.obs, step.mask), step.action)
    losses = optax.huber_loss(q, target) if cfg.policy.huber else optax.l2_loss(q, target)
    return (weight * losses).mean(), q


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


def replay_buffer(cfg: Cfg, env: Env) -> scanrl.ReplayBuffer:
    return scanrl.ReplayBuffer.from_config(cfg.buffer, env.num_envs)


def init(cfg: Cfg, env: Env, agent_key: Key, worker_key: Key) -> State:
    envs = env.reset(worker_key)
    params = network(cfg, env).init(agent_key, envs.obs)
    opt_state = optimiser(cfg, cfg.train.lr).init(params)
    agent = Agent(
        params=params,
        target_params=jax.tree.map(jnp.copy, params),
        opt_state=opt_state,
        since_sync=jnp.zeros((), jnp.int32),
    )

    # One transition shows the buffer the shapes and dtypes that it will store.
    obs, mask = jax.tree.map(lambda x: x[0], (envs.obs, envs.mask))
    example = Transition(
        obs=obs,
        mask=mask,
        action=jnp.int32(0),
        reward=jnp.float32(0),
        terminated=jnp.bool_(False),
        truncated=jnp.bool_(False),
        next_obs=obs,
        next_mask=mask,
    )
    buffer = replay_buffer(cfg, env).init(example)
    return State(agent, Worker(envs, buffer))


def collect(
    cfg: Cfg, env: Env, state: State, key: Key, index: Array
) -> tuple[State, Transition, Metrics]:
    """Play T steps in each environment."""
    agent, worker = state
    length = cfg.train.max_rollout_steps

    def step(
        envs: scanrl.EnvState, inputs: tuple[Key, Array]
    ) -> tuple[scanrl.EnvState, Transition]:
        (action_key, step_key), epsilon = inputs
        q = q_values(cfg, env, agent.params, envs.obs, envs.mask)
        action = epsilon_greedy(q, envs.mask, epsilon, action_key)
        return env.step(envs, action, step_key)

    epsilons = epsilon_at(cfg, index + jnp.arange(length) / length)
    keys = jax.random.split(key, (length, 2))
    envs, steps = scanrl.scan(step, worker.envs, (keys, epsilons))

    envs, metrics = env.episode_metrics(envs)
    metrics["epsilon"] = epsilon_at(cfg, index + 1)
    return State(agent, worker._replace(envs=envs)), steps, metrics


def update(cfg: Cfg, env: Env, state: State, key: Key, lr: Scalar) -> tuple[State, Metrics]:
    """One gradient step on a batch from the buffer."""
    agent, worker = state
    options = cfg.policy
    replay = replay_buffer(cfg, env)
    size = cfg.train.batch_size // scanrl.device_count()
    key, future_key, relabel_key = jax.random.split(key, 3)  # NEW
    buffer, batch = replay.sample(worker.buffer, key, size)

    # NEW: some steps get another goal. The target has one reward, as later ones were for the old.
    later = replay.future(buffer, batch.index, future_key)
    last = relabelled(cfg, env, batch.items, later, relabel_key)
    batch = batch._replace(items=last)
    reward, discount = last.reward, jnp.where(last.terminated, 0.0, options.gamma)
    target_q = q_values(cfg, env, agent.target_params, last.next_obs, last.next_mask)
    chooser = target_q
    if options.double_q:
        chooser = q_values(cfg, env, agent.params, last.next_obs, last.next_mask)
    target = td_target(reward, discount, target_q, chooser, last.next_mask)

    loss_and_grads = jax.value_and_grad(loss, has_aux=True)
    (total, q), grads = loss_and_grads(agent.params, cfg, env, batch.items, target, batch.weight)
    grads = scanrl.device_mean(grads)
    updates, opt_state = optimiser(cfg, lr).update(grads, agent.opt_state, agent.params)
    params = optax.apply_updates(agent.params, updates)
    agent = agent._replace(params=params, opt_state=opt_state)
    buffer = replay.update_priorities(buffer, batch.index, q - target)
    return State(agent, worker._replace(buffer=buffer)), {"loss": total, "q_value": q.mean()}


def learn(
    cfg: Cfg, env: Env, state: State, steps: Transition, key: Key, index: Array
) -> tuple[State, Metrics]:
    """Store a rollout, and make `updates_per_epoch` updates."""
    buffer = replay_buffer(cfg, env).add(state.worker.buffer, steps)
    state = State(state.agent, state.worker._replace(buffer=buffer))
    lr = learning_rate(cfg, index)

    def update_and_sync(state: State, inputs: tuple[Key, Array]) -> tuple[State, Metrics]:
        key, elapsed = inputs
        state, stats = update(cfg, env, state, key, lr)
        agent = sync_target(cfg, state.agent, elapsed)
        return State(agent, state.worker), stats

    # The epoch's steps are spread evenly over its updates, so that a sync can fall between two.
    count = cfg.policy.updates_per_epoch
    keys = jax.random.split(key, count)
    share, remainder = divmod(cfg.steps_per_epoch, count)
    elapsed = share + (jnp.arange(count) < remainder)

    warm_up_epochs = math.ceil(cfg.policy.learning_starts / cfg.steps_per_epoch)
    has_started = index + 1 >= warm_up_epochs
    state, stats = scanrl.run_updates(update_and_sync, state, (keys, elapsed), when=has_started)
    stats["lr"] = lr
    return state, stats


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
    q = q_values(cfg, env, agent.params, obs, mask)
    if key is None:
        return greedy(q, mask), memory
    epsilon = cfg.policy.exploration_config.final_epsilon
    return epsilon_greedy(q, mask, epsilon, key), memory


def value(cfg: Cfg, env: Env, agent: Agent, obs: Obs, mask: Mask, memory: None) -> Array:
    """The largest Q of a legal action."""
    q = q_values(cfg, env, agent.params, obs, mask)
    return best_value(q, q, mask)


# ---- Harness hooks ----

ABOUT = scanrl.About(
    actions=("discrete",),
    buffer="ReplayBuffer",
    halves=True,
    default_config=str(Path(__file__).with_suffix(".yaml")),  # NEW
    check_overrides=(
        "policy={learning_starts: 256, updates_per_epoch: 8, target_period: 16, tau: 0.2}",
        "policy={model_cfg: {hidden_sizes: [32]}, optim_cfg: {anneal_lr: true}}",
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


def lack_of_goals(env: Env) -> str | None:  # NEW
    form = "goal_reward(achieved, desired) that returns a reward and a Boolean flag"
    if not hasattr(env.task, "goal_reward"):
        return f"has no goals. Give a scanrl.Task with a {form}."
    if env.history:
        return "has a history of goals, and only one can be relabelled. Remove env.history."
    if env.action_repeat > 1:
        return "repeats actions, and a goal's reward is for one step. Remove env.action_repeat."
    if env.is_noisy:
        return "has noise, which would change whether a goal is reached. Remove env.obs_noise."
    obs = jax.eval_shape(env.reset, jax.random.key(0)).obs
    if not (isinstance(obs, dict) and {"achieved_goal", "desired_goal"} <= obs.keys()):
        return "shows no goals. Make its observation a dict with achieved_goal and desired_goal."
    goals = obs["achieved_goal"], obs["desired_goal"]
    given = jax.tree.leaves(jax.eval_shape(jax.vmap(env.task.goal_reward), *goals))
    if [x.ndim for x in given] != [1, 1] or given[1].dtype != bool:
        return f"has a goal_reward of another form. Write a {form}, each a scalar."
    return None


def problems(cfg: Cfg, env: Env | None) -> dict[str, str]:
    """Settings that cannot work together, by key. `env` is None until it has been built."""
    capacity = cfg.buffer.capacity or 0
    least = cfg.policy.learning_starts
    if capacity < least:
        why = f"{capacity} is below policy.learning_starts ({least}). Raise it, or lower that."
        return {"buffer.capacity": why}
    if env and (lack := lack_of_goals(env)):  # NEW
        return {"env.task": lack}
    return {}


if __name__ == "__main__":
    scanrl.main(__file__)
