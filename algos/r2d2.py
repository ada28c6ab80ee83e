"""R2D2: recurrent replay for deep Q-learning (Kapturowski et al., 2019, "Recurrent Experience
Replay in Distributed Reinforcement Learning"), for tasks that hide part of their state.

    python algos/r2d2.py --config configs/r2d2/memory_chain.yaml [key=value ...]

This is DQN with a memory, on sequences that never cross an episode's end. A sequence is replayed
from the memory that was stored when it was played. Older weights made that memory, so it first
passes through a burn-in: the steps before the sequence, which are not learned from.
`train.batch_size` counts sequences.

Where this departs from the paper:
- The memory is a GRU, a minGRU or a transformer, not an LSTM. It is not given the last action and
  reward, and the head reads its input as well as its output.
- A transformer's memory is not stored. Its burn-in covers all that it attends to, which rebuilds
  the memory exactly.
- A sequence is placed at random around a sampled step, where the paper cuts episodes every 40
  steps. Each step holds the priority of the last sequence that it was in.
- A burn-in is cut short at its episode's start, so an episode's first steps are learned from too.
- New steps get the largest priority so far, where the paper's actors compute one. The sampler's
  exponents are 0.6 and 0.4 by default, not 0.9 and 0.6.
- All environments share one ε, which falls, where the paper gives each actor a fixed one.
  Evaluation is greedy. Acting waits for learning, unless `rollout_mode` is async.
- An episode that a time limit cuts is bootstrapped from its true last observation and its memory.
- The gradient's norm is clipped, and `target_period` counts environment steps, not updates.
- The defaults suit small tasks, not Atari: a small network, short sequences, a lower discount, and
  frequent syncs of the target.
- The dueling head is one linear layer, where the paper has two streams with a hidden layer each.
- Illegal actions count for nothing, in exploration, targets and the dueling mean alike.

Shapes: T steps of a rollout, N environments, B sequences, A actions, M numbers in a memory. A
sequence has K steps: L that are learned from, and n - 1 more for their n-step returns.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array

import scanrl
from scanrl import BaseConfig, Env, Key, Mask, Metrics, Obs, Params, Scalar, option

RESCALING_EPS = 1e-3

# ---- Options ----


@dataclass
class ModelConfig(BaseConfig):
    hidden_sizes: tuple[int, ...] = option((64,), "Widths of the layers before the memory.", ge=1)
    memory: Literal["gru", "mingru", "transformer"] = option("gru", "The kind of memory.")
    memory_size: int = option(64, "Width of the memory.", ge=1)
    memory_layers: int = option(1, "Layers of the memory.", ge=1)
    memory_window: int = option(
        16, "Steps attended to, with the present one.", ge=2, needs={"memory": ("transformer",)}
    )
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
    sequence_length: int = option(16, "Steps of a sequence that are learned from.", ge=1, le=10_000)
    burn_in: int = option(8, "Steps before those, to refresh a stored memory.", ge=0, le=10_000)
    priority_eta: float = option(0.9, "Share of the largest error in a priority.", ge=0, le=1)
    rescale: bool = option(True, "Learn about the square root of Q, which suits any reward's size.")
    n_step: int = option(5, "Rewards in a target before it bootstraps.", ge=1, le=1000)
    target_period: int = option(500, "Environment steps between target syncs.", ge=1, le=2**30)
    tau: float = option(1.0, "Size of a sync: 1 copies, less is Polyak averaging.", gt=0, le=1)
    double_q: bool = option(True, "Let the online network choose the target's action.")
    dueling: bool = option(True, "Build Q from a state value and advantages.")
    huber: bool = option(False, "Make the loss linear in errors beyond 1.")
    model_cfg: ModelConfig = option(ModelConfig)
    optim_cfg: OptimConfig = option(OptimConfig)
    exploration_config: ExplorationConfig = option(ExplorationConfig)


Cfg = scanrl.RunConfig[Config]  # `cfg.policy` is the Config above


# ---- Networks ----


def memory_layer(model: ModelConfig) -> scanrl.Memory:
    if model.memory == "mingru":
        return scanrl.MinGRU(model.memory_size, model.memory_layers)
    if model.memory == "transformer":
        return scanrl.Transformer(model.memory_size, model.memory_layers, model.memory_window)
    return scanrl.GRU(model.memory_size, model.memory_layers)


class Network(nn.Module):
    """`scanrl.Dense` and `scanrl.Conv` are flax's layers, arranged to run faster on a CPU."""

    model: ModelConfig
    outputs: int
    history: int  # `env.history`

    @nn.compact
    def __call__(self, memory: Array, obs: Obs, done: Array) -> tuple[Array, Array]:
        """From memory [B, M], obs [T, B, ...] and whether each step ended its episode [T, B].

        Returns the outputs and the last memory.
        """
        activation = getattr(nn, self.model.activation)
        obs = jax.tree.map(lambda x: x.reshape(done.size, *x.shape[2:]), obs)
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

        y, memory, _ = memory_layer(self.model).unroll(memory, x.reshape(*done.shape, -1), done)
        x = jnp.concatenate([x, y.reshape(done.size, -1)], axis=1)
        return scanrl.Dense(self.outputs)(x).reshape(*done.shape, -1), memory


def network(cfg: Cfg, env: Env) -> Network:
    outputs = env.num_actions + (1 if cfg.policy.dueling else 0)
    return Network(cfg.policy.model_cfg, outputs, env.history)


def q_values(
    cfg: Cfg, env: Env, params: Params, memory: Array, obs: Obs, mask: Mask
) -> tuple[Array, Array]:
    """Q(s, ·) [T, B, A] for some steps of one episode in each column, and the last memory."""
    done = jnp.zeros(jax.tree.leaves(obs)[0].shape[:2], bool)
    out, memory = cast(tuple[Array, Array], network(cfg, env).apply(params, memory, obs, done))
    if cfg.policy.dueling:
        return dueling(value=out[..., :1], advantage=out[..., 1:], mask=mask), memory
    return out, memory


def one_step(
    cfg: Cfg, env: Env, params: Params, memory: Array, obs: Obs, mask: Mask
) -> tuple[Array, Array]:
    """Q(s, ·) [N, A] for one observation in each environment, and the memory after it."""
    obs, mask = jax.tree.map(lambda x: x[None], (obs, mask))
    q, memory = q_values(cfg, env, params, memory, obs, mask)
    return q[0], memory


# ---- State ----


class Agent(NamedTuple):
    params: Params
    target_params: Params
    opt_state: optax.OptState
    since_sync: Array  # environment steps; always below `target_period`, so it cannot wrap


class Worker(NamedTuple):
    envs: scanrl.EnvState
    memory: Array  # [N, M], before `envs.obs`
    time: Array  # [N], the steps so far in each episode
    buffer: scanrl.BufferState  # of Steps


State = scanrl.State[Agent, Worker]


class Step(NamedTuple):
    """A `scanrl.Transition`, with what it takes to replay its episode from there."""

    obs: Obs
    mask: Mask
    action: Array
    reward: Array
    terminated: Array
    truncated: Array
    next_obs: Obs
    next_mask: Mask
    memory: Array | None  # before `obs`; None if a burn-in rebuilds all of it
    time: Array  # how many steps of its episode came before


class Batch(NamedTuple):
    """B sequences, each within one episode. Where `valid` is false, steps are zeros."""

    obs: Obs  # [K + 1, B, ...]: the first step's `obs`, and then every `next_obs`
    mask: Mask  # [K + 1, B, A]
    action: Array  # [K, B]
    reward: Array  # [K, B]
    terminated: Array  # [K, B]
    valid: Array  # [K, B]
    weight: Array  # [B]


# ---- Mathematics ----


def legal(q: Array, mask: Mask) -> Array:
    return jnp.ones(q.shape, bool) if mask is None else mask


def pick(q: Array, action: Array) -> Array:
    """Q(s, a). Unlike indexing, this has a gradient that needs no scatter."""
    return jnp.where(action[..., None] == jnp.arange(q.shape[-1]), q, 0.0).sum(axis=-1)


def greedy(q: Array, mask: Mask) -> Array:
    return jnp.where(legal(q, mask), q, -jnp.inf).argmax(axis=-1)


def dueling(value: Array, advantage: Array, mask: Mask) -> Array:
    """Q = V + A - the mean of A over the legal actions. V is [..., 1] and A is [..., A]."""
    mask = legal(advantage, mask)
    mean = jnp.where(mask, advantage, 0.0).sum(axis=-1) / jnp.maximum(mask.sum(axis=-1), 1)
    return value + advantage - mean[..., None]


def best_value(q: Array, chooser: Array, mask: Mask) -> Array:
    """`q` of the legal action that `chooser` rates highest, or 0 where no action is legal."""
    return jnp.where(legal(q, mask).any(axis=-1), pick(q, greedy(chooser, mask)), 0.0)


def rescaled(cfg: Cfg, x: Array) -> Array:
    """h(x) = sign(x) (√(|x| + 1) - 1) + εx (Pohlen et al., 2018, arXiv:1805.11593)."""
    if not cfg.policy.rescale:
        return x
    return x / (jnp.sqrt(jnp.abs(x) + 1) + 1) + RESCALING_EPS * x


def unscaled(cfg: Cfg, y: Array) -> Array:
    """h⁻¹(y), in a form that subtracts no two numbers near 1."""
    if not cfg.policy.rescale:
        return y
    linear = 1 + 2 * RESCALING_EPS  # u = √(|x| + 1) - 1 solves ε u² + (1 + 2ε) u = |y|
    u = 2 * y / (linear + jnp.sqrt(linear**2 + 4 * RESCALING_EPS * jnp.abs(y)))
    return u * (jnp.abs(u) + 2)


def n_step_returns(batch: Batch, next_value: Array, n: int, gamma: Scalar) -> Array:
    """G_t = Σ_{i<k} γ^i r_{t+i} + γ^k V(s_{t+k}) [L, B], from `next_value` [K, B].

    k is n, or less where the valid steps run out. V is 0 only if the episode really terminated.
    """
    start = jnp.arange(len(batch.valid) - n + 1)[:, None]
    ahead = start + jnp.arange(n)  # [L, n]
    total = (gamma ** jnp.arange(n)[:, None] * batch.reward[ahead]).sum(axis=1)
    count = jnp.clip(batch.valid.sum(axis=0) - start, 1, n)
    next_value = jnp.where(batch.terminated, 0.0, next_value)
    return total + gamma**count * jnp.take_along_axis(next_value, start + count - 1, axis=0)


def td_target(cfg: Cfg, batch: Batch, q: Array, chooser: Array) -> Array:
    """y = h(G) [L, B], where V(s) = h⁻¹(Q_target(s, argmax_a Q_chooser(s, a)))."""
    value = unscaled(cfg, best_value(q, chooser, batch.mask))
    return rescaled(cfg, n_step_returns(batch, value[1:], cfg.policy.n_step, cfg.policy.gamma))


def sequence_mean(x: Array, valid: Array) -> Array:
    """From [L, B] to [B], over the valid steps."""
    return jnp.where(valid, x, 0.0).sum(axis=0) / jnp.maximum(valid.sum(axis=0), 1)


def priority(error: Array, valid: Array, eta: Scalar) -> Array:
    """η max |δ| + (1 - η) mean |δ| [B], over each sequence's valid steps."""
    error = jnp.where(valid, jnp.abs(error), 0.0)
    return eta * error.max(axis=0) + (1 - eta) * sequence_mean(error, valid)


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
    params: Params, cfg: Cfg, env: Env, memory: Array, batch: Batch, target_q: Array
) -> tuple[Array, tuple[Array, Array]]:
    """The weighted error of Q(s, a) from its target, and those two [L, B]."""
    length = cfg.policy.sequence_length
    learned = jax.tree.map(lambda x: x[:length], batch)._replace(weight=batch.weight)
    every_q, memory = q_values(cfg, env, params, memory, learned.obs, learned.mask)
    chooser = target_q
    if cfg.policy.double_q:  # the last n observations only choose actions, so have no gradient
        obs, mask = jax.tree.map(lambda x: x[length:], (batch.obs, batch.mask))
        chooser = jnp.concatenate([every_q, q_values(cfg, env, params, memory, obs, mask)[0]])
    q, target = pick(every_q, learned.action), td_target(cfg, batch, target_q, chooser)
    losses = optax.huber_loss(q, target) if cfg.policy.huber else optax.l2_loss(q, target)
    return (batch.weight * sequence_mean(losses, learned.valid)).mean(), (q, target)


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


def initial_memory(cfg: Cfg) -> Array:
    return jnp.zeros(memory_layer(cfg.policy.model_cfg).size)


def stored(cfg: Cfg, memory: Array) -> Array | None:
    """What the buffer keeps of a memory: nothing, if that reaches back only some steps."""
    return memory if memory_layer(cfg.policy.model_cfg).reach is None else None


def burn_in_steps(cfg: Cfg, env: Env) -> int:
    """Enough to rebuild a memory that is not stored, but no more than an episode can have."""
    reach = memory_layer(cfg.policy.model_cfg).reach
    return min(cfg.policy.burn_in if reach is None else reach, env.max_episode_steps - 1)


def init(cfg: Cfg, env: Env, agent_key: Key, worker_key: Key) -> State:
    envs = env.reset(worker_key)
    memory = jnp.tile(initial_memory(cfg), (env.num_envs, 1))
    sequence = jax.tree.map(lambda x: x[None], (envs.obs, jnp.zeros(env.num_envs, bool)))
    params = network(cfg, env).init(agent_key, memory, *sequence)
    opt_state = optimiser(cfg, cfg.train.lr).init(params)
    agent = Agent(
        params=params,
        target_params=jax.tree.map(jnp.copy, params),
        opt_state=opt_state,
        since_sync=jnp.zeros((), jnp.int32),
    )

    # One step shows the buffer the shapes and dtypes that it will store.
    obs, mask = jax.tree.map(lambda x: x[0], (envs.obs, envs.mask))
    example = Step(
        obs=obs,
        mask=mask,
        action=jnp.int32(0),
        reward=jnp.float32(0),
        terminated=jnp.bool_(False),
        truncated=jnp.bool_(False),
        next_obs=obs,
        next_mask=mask,
        memory=stored(cfg, memory[0]),
        time=jnp.int32(0),
    )
    buffer = replay_buffer(cfg, env).init(example)
    return State(agent, Worker(envs, memory, jnp.zeros(env.num_envs, jnp.int32), buffer))


def collect(
    cfg: Cfg, env: Env, state: State, key: Key, index: Array
) -> tuple[State, Step, Metrics]:
    """Play T steps in each environment."""
    agent, worker = state
    length = cfg.train.max_rollout_steps

    def step(carry: tuple, inputs: tuple[Key, Array]) -> tuple[tuple, Step]:
        envs, memory, time = carry
        (action_key, step_key), epsilon = inputs
        q, next_memory = one_step(cfg, env, agent.params, memory, envs.obs, envs.mask)
        action = epsilon_greedy(q, envs.mask, epsilon, action_key)
        envs, transition = env.step(envs, action, step_key)
        done = transition.terminated | transition.truncated
        carry = envs, jnp.where(done[:, None], 0.0, next_memory), jnp.where(done, 0, time + 1)
        return carry, Step(*transition, memory=stored(cfg, memory), time=time)

    epsilons = epsilon_at(cfg, index + jnp.arange(length) / length)
    keys = jax.random.split(key, (length, 2))
    first = worker.envs, worker.memory, worker.time
    (envs, memory, time), steps = scanrl.scan(step, first, (keys, epsilons))

    envs, metrics = env.episode_metrics(envs)
    metrics["epsilon"] = epsilon_at(cfg, index + 1)
    return State(agent, worker._replace(envs=envs, memory=memory, time=time)), steps, metrics


def make_batch(steps: Step, valid: Array, weight: Array, burn_in: int) -> Batch:
    """The K steps that follow the burn-in, from steps [burn-in + K, B, ...]."""
    # Where the buffer has overwritten part of a burn-in, the memory cannot be rebuilt.
    is_whole = valid[:burn_in].sum(axis=0) == jnp.minimum(steps.time[burn_in], burn_in)
    steps, valid = jax.tree.map(lambda x: x[burn_in:], (steps, valid))
    obs, mask = jax.tree.map(
        lambda now, after: jnp.concatenate([now[:1], after]),
        (steps.obs, steps.mask),
        (steps.next_obs, steps.next_mask),
    )
    return Batch(obs, mask, steps.action, steps.reward, steps.terminated, valid & is_whole, weight)


def burnt_in(cfg: Cfg, env: Env, params: Params, steps: Step, valid: Array) -> Array:
    """The memory [B, M] that these weights have after the burn-in, from the stored one."""
    burn_in = burn_in_steps(cfg, env)
    memory = jnp.tile(initial_memory(cfg), (valid.shape[1], 1))
    if steps.memory is not None:
        memory = steps.memory[0]
    if not burn_in:
        return memory
    # Steps from before the episode began count as ends, so the memory is clear when it does.
    obs, done = jax.tree.map(lambda x: x[:burn_in], (steps.obs, ~valid))
    return cast(Array, network(cfg, env).apply(params, memory, obs, done)[1])


def update(cfg: Cfg, env: Env, state: State, key: Key, lr: Scalar) -> tuple[State, Metrics]:
    """One gradient step on a batch of sequences from the buffer."""
    agent, worker = state
    options = cfg.policy
    length, burn_in = options.sequence_length, burn_in_steps(cfg, env)
    replay = replay_buffer(cfg, env)
    size = cfg.train.batch_size // scanrl.device_count()
    sample_key, place_key = jax.random.split(key)
    buffer, sample = replay.sample(worker.buffer, sample_key, size)

    # A sampled step has a random place in its sequence, which begins no earlier than its episode.
    place = jnp.minimum(jax.random.randint(place_key, (size,), 0, length), sample.items.time)
    first = replay.shift(buffer, sample.index, -place)
    window = replay.window(buffer, first, length + options.n_step - 1, before=burn_in)
    steps, valid = jax.tree.map(lambda x: x.swapaxes(0, 1), window)
    batch = make_batch(steps, valid, sample.weight, burn_in)

    target_memory = burnt_in(cfg, env, agent.target_params, steps, valid)
    target_q, _ = q_values(cfg, env, agent.target_params, target_memory, batch.obs, batch.mask)
    memory = burnt_in(cfg, env, agent.params, steps, valid)

    loss_and_grads = jax.value_and_grad(loss, has_aux=True)
    (total, (q, target)), grads = loss_and_grads(agent.params, cfg, env, memory, batch, target_q)
    grads = scanrl.device_mean(grads)
    updates, opt_state = optimiser(cfg, lr).update(grads, agent.opt_state, agent.params)
    params = optax.apply_updates(agent.params, updates)
    agent = agent._replace(params=params, opt_state=opt_state)

    # Each step that was learned from takes its sequence's priority.
    learned = batch.valid[:length]
    index = replay.shift(buffer, first, jnp.where(learned, jnp.arange(length)[:, None], 0))
    error = jnp.broadcast_to(priority(q - target, learned, options.priority_eta), index.shape)
    buffer = replay.update_priorities(buffer, index.ravel(), error.ravel())
    stats = {"loss": total, "q_value": sequence_mean(unscaled(cfg, q), learned).mean()}
    return State(agent, worker._replace(buffer=buffer)), stats


def learn(
    cfg: Cfg, env: Env, state: State, steps: Step, key: Key, index: Array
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
    cfg: Cfg, env: Env, agent: Agent, obs: Obs, mask: Mask, memory: Array, key: Key | None
) -> tuple[Array, Array]:
    q, memory = one_step(cfg, env, agent.params, memory, obs, mask)
    if key is None:
        return greedy(q, mask), memory
    epsilon = cfg.policy.exploration_config.final_epsilon
    return epsilon_greedy(q, mask, epsilon, key), memory


def value(cfg: Cfg, env: Env, agent: Agent, obs: Obs, mask: Mask, memory: Array) -> Array:
    """The largest Q of a legal action. `memory` is from before `obs`, as for `act`."""
    q, _ = one_step(cfg, env, agent.params, memory, obs, mask)
    return unscaled(cfg, best_value(q, q, mask))


# ---- Harness hooks ----

ABOUT = scanrl.About(
    actions=("discrete",),
    buffer="ReplayBuffer",
    halves=True,
    default_config="r2d2/memory_chain",
    check_overrides=(
        "policy={learning_starts: 256, updates_per_epoch: 2, target_period: 64, tau: 0.5}",
        "policy={sequence_length: 3, n_step: 2, optim_cfg: {anneal_lr: true}}",
        "policy.model_cfg={hidden_sizes: [32], memory_size: 16}",
        "policy.exploration_config.epsilon_timesteps=5000",
    ),
)


def needs(cfg: Cfg) -> scanrl.Needs:
    model = cfg.policy.model_cfg
    return scanrl.Needs(
        width=max((*model.hidden_sizes, model.memory_size)),
        images=None if model.encoder == "mlp" else "policy.model_cfg.encoder",
        history_as_channels=True,
    )


def problems(cfg: Cfg, env: Env | None) -> dict[str, str]:
    """Settings that cannot work together, by key. `env` is None until it has been built."""
    capacity = cfg.buffer.capacity or 0
    least = cfg.policy.learning_starts
    if capacity < least:
        why = f"{capacity} is below policy.learning_starts ({least}). Raise it, or lower that."
        return {"buffer.capacity": why}
    if (
        cfg.buffer.sampler.type != "prioritized"
        and cfg.policy.priority_eta != Config().priority_eta
    ):
        return {"policy.priority_eta": "needs buffer.sampler.type=prioritized. Remove it."}
    if cfg.policy.model_cfg.memory == "transformer" and cfg.policy.burn_in != Config().burn_in:
        return {"policy.burn_in": "a transformer's burn-in is all that it attends to. Remove this."}
    if env:
        each = burn_in_steps(cfg, env) + cfg.policy.sequence_length + cfg.train.max_rollout_steps
        if capacity < each * env.num_envs:
            return {
                "buffer.capacity": f"{capacity} cannot hold a burn-in, a sequence and a rollout "
                f"for each environment. Raise it to {each * env.num_envs} or more."
            }
    return {}


if __name__ == "__main__":
    scanrl.main(__file__)
