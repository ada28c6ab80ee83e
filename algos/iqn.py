"""Implicit quantile networks (Dabney et al., 2018, arXiv:1806.06923): DQN that learns the whole
distribution of the return.

    python algos/iqn.py --config configs/iqn/cartpole.yaml [key=value ...]

Options add Munchausen targets (Vieillard et al., 2020, arXiv:2007.14430), noisy layers (Fortunato
et al., 2018, arXiv:1706.10295), a dueling head (Wang et al., 2016, arXiv:1511.06581), n-step
returns and, with `buffer.sampler.type=prioritized`, prioritised replay. With all five, this is the
learner of Beyond The Rainbow (Clark et al., 2025, arXiv:2411.03820), without its Impala encoder.

Where this departs from the papers:
- An episode that a time limit cuts is bootstrapped from its true last observation.
- A batch shares its K fractions τ, where the paper draws them for each sample. They are stratified:
  one comes from each Kth of [0, 1]. The gradient's mean is the same, at half the arithmetic.
- Acting takes the middle of each Kth, so a greedy action has no randomness. It is risk-neutral.
- The target's action is chosen by the mean of the target's own quantiles, not of further ones.
- The loss is not divided by κ, so that κ can be 0. Adam cancels the difference.
- The gradient's norm is clipped, and weights start as flax's do (LeCun normal).
- ε-greedy exploration goes on beside noisy layers. Environments share one draw of the noise.
- Of n steps, only the first earns the Munchausen bonus.
- The dueling head is one linear layer, where its paper has two streams.
- A priority is the mean absolute error between quantiles and targets, and its β is fixed.
- Rewards are not clipped and frames are not stacked here: that is left to the task's config.
- The defaults suit small tasks, not Atari: a small network, few fractions, and frequent syncs.
- Illegal actions count for nothing: in exploration, targets, the Munchausen policy and the dueling
  mean alike.

Shapes: T steps of a rollout, N environments, B samples, K fractions, A actions, F features.
"""

import math
from dataclasses import dataclass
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

MUNCHAUSEN = {"munchausen": (True,)}


@dataclass
class ModelConfig(BaseConfig):
    hidden_sizes: tuple[int, ...] = option((64,), "Widths of the layers before τ joins.", ge=1)
    head_sizes: tuple[int, ...] = option((64,), "Widths of the layers after it.", ge=1)
    num_cosines: int = option(64, "Cosines that embed τ.", ge=2, le=1024)
    activation: Literal["tanh", "relu", "swish", "elu", "gelu"] = option("relu", "Nonlinearity.")
    encoder: Literal["mlp", "cnn", "nature"] = option("mlp", "`cnn` for grids, `nature` for video.")
    layer_norm: bool = option(False, "Put LayerNorm after each of the layers before τ joins.")


@dataclass
class OptimConfig(BaseConfig):
    max_grad_norm: float | None = option(10.0, "Largest norm of a gradient. null: any.", gt=0)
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
    n_step: int = option(1, "Rewards in a target before it bootstraps.", ge=1, le=1000)
    target_period: int = option(500, "Environment steps between target syncs.", ge=1, le=2**30)
    tau: float = option(1.0, "Size of a sync: 1 copies, less is Polyak averaging.", gt=0, le=1)
    num_quantiles: int = option(8, "Fractions for a sample, its target or an action.", ge=1, le=512)
    kappa: float = option(
        1.0, "Errors below this are squared. 0: plain quantile regression.", ge=0, static=True
    )
    dueling: bool = option(False, "Build quantiles from a state's value and advantages.")
    noisy: bool = option(False, "Put learned noise on the weights of the layers after τ joins.")
    initial_noise: float = option(
        0.5, "σ₀, its first size.", gt=0, static=True, needs={"noisy": (True,)}
    )
    munchausen: bool = option(False, "Add the log-policy to rewards, and bootstrap softly.")
    munchausen_scale: float = option(0.9, "α, the bonus's weight.", ge=0, le=1, needs=MUNCHAUSEN)
    munchausen_clip: float = option(1.0, "Its largest size before α.", ge=0, needs=MUNCHAUSEN)
    temperature: float = option(0.03, "Of that policy, in reward.", gt=0, needs=MUNCHAUSEN)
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
    def __call__(self, obs: Obs, fractions: Array) -> Array:
        """f(ψ(s) ⊙ φ(τ)) [K, B, outputs], for fractions τ [K]."""
        activation = getattr(nn, self.model.activation)
        features = self.encode(obs)

        # φ(τ) [K, F]: equation 4.
        frequencies = np.pi * np.arange(self.model.num_cosines, dtype=np.float32)
        cosines = jnp.cos(fractions[:, None] * frequencies)
        embedding = nn.relu(scanrl.Dense(features.shape[1], name="embedding")(cosines))

        joined = features * embedding[:, None]  # [K, B, F]
        x = joined.reshape(-1, joined.shape[2])
        for number, width in enumerate(self.model.head_sizes):
            x = activation(scanrl.Dense(width, name=f"head_{number}")(x))
        out = scanrl.Dense(self.outputs, name="head_out")(x)
        return out.reshape(*joined.shape[:2], self.outputs)

    def encode(self, obs: Obs) -> Array:
        """ψ(s) [B, F]."""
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
        return x


def network(cfg: Cfg, env: Env) -> Network:
    outputs = env.num_actions + (1 if cfg.policy.dueling else 0)
    return Network(cfg.policy.model_cfg, outputs, env.history)


def first_deviations(cfg: Cfg, weights: Params) -> Params:
    """σ = σ₀ / √inputs, for each weight and bias of the layers after τ joins."""

    def deviations(layer: Params) -> Params:
        size = cfg.policy.initial_noise / math.sqrt(len(layer["kernel"]))
        return {name: jnp.full_like(x, size) for name, x in layer.items()}

    return {name: deviations(layer) for name, layer in weights.items() if name.startswith("head")}


def noisy_weights(params: Params, key: Key | None) -> Params:
    """μ + σ ε, with factorised Gaussian noise ε. Without a key or noisy layers, μ."""
    weights = dict(params["mean"])
    if key is None:
        return weights
    for number, (name, deviation) in enumerate(sorted(params["deviation"].items())):
        inputs, outputs = deviation["kernel"].shape
        normal = jax.random.normal(jax.random.fold_in(key, number), (inputs + outputs,))
        rows, columns = jnp.split(jnp.sign(normal) * jnp.sqrt(jnp.abs(normal)), [inputs])
        weights[name] = {
            "kernel": weights[name]["kernel"] + deviation["kernel"] * jnp.outer(rows, columns),
            "bias": weights[name]["bias"] + deviation["bias"] * columns,
        }
    return weights


def quantiles(cfg: Cfg, env: Env, weights: Params, obs: Obs, mask: Mask, fractions: Array) -> Array:
    """Z_τ(s, ·) [K, B, A], by weights from `noisy_weights`."""
    out = cast(Array, network(cfg, env).apply({"params": weights}, obs, fractions))
    if cfg.policy.dueling:
        return dueling(value=out[..., :1], advantage=out[..., 1:], mask=mask)
    return out


def q_values(cfg: Cfg, env: Env, weights: Params, obs: Obs, mask: Mask) -> Array:
    """Q(s, ·) [B, A]: the mean of evenly spaced quantiles."""
    return quantiles(cfg, env, weights, obs, mask, middles(cfg.policy.num_quantiles)).mean(axis=0)


# ---- State ----


class Agent(NamedTuple):
    params: Params  # the weights' "mean", and the "deviation" of those that are noisy
    target_params: Params
    opt_state: optax.OptState
    since_sync: Array  # environment steps; always below `target_period`, so it cannot wrap


class Worker(NamedTuple):
    envs: scanrl.EnvState
    buffer: scanrl.BufferState  # of Transitions


State = scanrl.State[Agent, Worker]


# ---- Mathematics ----


def middles(count: int) -> Array:
    """The middle of each of K equal parts of [0, 1]."""
    return (jnp.arange(count) + 0.5) / count


def draw_fractions(count: int, key: Key) -> Array:
    """A uniform draw from each of K equal parts of [0, 1]."""
    return (jnp.arange(count) + jax.random.uniform(key, (count,))) / count


def legal(q: Array, mask: Mask) -> Array:
    """[B, A], also for quantiles [K, B, A]."""
    return jnp.ones(q.shape[-2:], bool) if mask is None else mask


def pick(q: Array, action: Array) -> Array:
    """From [..., B, A] to [..., B]. Unlike indexing, this has a gradient that needs no scatter."""
    return jnp.where(action[:, None] == jnp.arange(q.shape[-1]), q, 0.0).sum(axis=-1)


def greedy(q: Array, mask: Mask) -> Array:
    return jnp.where(legal(q, mask), q, -jnp.inf).argmax(axis=1)


def dueling(value: Array, advantage: Array, mask: Mask) -> Array:
    """Z = V + A - the mean of A over the legal actions. V is [K, B, 1] and A is [K, B, A]."""
    mask = legal(advantage, mask)
    mean = jnp.where(mask, advantage, 0.0).sum(axis=-1) / jnp.maximum(mask.sum(axis=-1), 1)
    return value + advantage - mean[..., None]


def best_value(z: Array, mask: Mask) -> Array:
    """The quantiles [K, B] of the legal action with the highest mean, or 0 if none is legal."""
    return jnp.where(legal(z, mask).any(axis=1), pick(z, greedy(z.mean(axis=0), mask)), 0.0)


def log_policy(q: Array, mask: Mask, temperature: Scalar) -> Array:
    """log π [B, A], where π = softmax(Q / temperature) over the legal actions."""
    return nn.log_softmax(scanrl.Categorical.masked(q / temperature, mask).logits)


def soft_value(z: Array, mask: Mask, temperature: Scalar) -> Array:
    """Σ π(a) (Z(a) - temperature · log π(a)) [K, B], over the legal actions."""
    log_pi = log_policy(z.mean(axis=0), mask, temperature)
    terms = jnp.exp(log_pi) * (z - temperature * log_pi)
    return jnp.where(legal(z, mask), terms, 0.0).sum(axis=-1)


def munchausen_bonus(options: Config, q: Array, mask: Mask, action: Array) -> Array:
    """α · max(temperature · log π(a), -clip) [B]."""
    log_pi = pick(log_policy(q, mask, options.temperature), action)
    bonus = jnp.maximum(options.temperature * log_pi, -options.munchausen_clip)
    return options.munchausen_scale * bonus


def quantile_loss(z: Array, fractions: Array, target: Array, kappa: float) -> Array:
    """Σ_i mean_j |τ_i - 1(δ_ij < 0)| Huber(δ_ij) [B], where δ_ij = target_j - z_i: equation 3.

    `fractions` is [K], and the other two are [K, B].
    """
    error = target[None] - z[:, None]  # [K, K, B]
    size = optax.huber_loss(error, delta=kappa) if kappa else jnp.abs(error)
    weight = jnp.where(error < 0, 1 - fractions[:, None, None], fractions[:, None, None])
    return (weight * size).mean(axis=1).sum(axis=0)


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


def td_target(
    cfg: Cfg, env: Env, params: Params, step: Transition, n_steps: tuple, key: Key
) -> Array:
    """Samples [K, B] of r + γ Z(s', ·), by the target network's `params`.

    `n_steps` has the rewards' sum, the discount after them, and the step that is bootstrapped from.
    """
    options = cfg.policy
    reward, discount, last = n_steps
    noise_key, fraction_key = jax.random.split(key)
    weights = noisy_weights(params, noise_key)
    fractions = draw_fractions(options.num_quantiles, fraction_key)
    next_z = quantiles(cfg, env, weights, last.next_obs, last.next_mask, fractions)
    if not options.munchausen:
        return reward + discount * best_value(next_z, last.next_mask)
    q = q_values(cfg, env, weights, step.obs, step.mask)
    bonus = munchausen_bonus(options, q, step.mask, step.action)
    return reward + bonus + discount * soft_value(next_z, last.next_mask, options.temperature)


def loss(
    params: Params, cfg: Cfg, env: Env, step: Transition, target: Array, weight: Array, key: Key
) -> tuple[Array, Array]:
    """The weighted quantile loss, and the quantiles Z_τ(s, a) [K, B]."""
    noise_key, fraction_key = jax.random.split(key)
    weights = noisy_weights(params, noise_key)
    fractions = draw_fractions(cfg.policy.num_quantiles, fraction_key)
    z = pick(quantiles(cfg, env, weights, step.obs, step.mask, fractions), step.action)
    return (weight * quantile_loss(z, fractions, target, cfg.policy.kappa)).mean(), z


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
    weights = network(cfg, env).init(agent_key, envs.obs, middles(1))["params"]
    deviations = first_deviations(cfg, weights) if cfg.policy.noisy else {}
    params = {"mean": weights, "deviation": deviations}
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
        (noise_key, action_key, step_key), epsilon = inputs
        q = q_values(cfg, env, noisy_weights(agent.params, noise_key), envs.obs, envs.mask)
        action = epsilon_greedy(q, envs.mask, epsilon, action_key)
        return env.step(envs, action, step_key)

    epsilons = epsilon_at(cfg, index + jnp.arange(length) / length)
    keys = jax.random.split(key, (length, 3))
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
    sample_key, target_key, loss_key = jax.random.split(key, 3)
    buffer, batch = replay.sample(worker.buffer, sample_key, size)
    n_steps = replay.n_step(buffer, batch.index, options.n_step, options.gamma)
    target = td_target(cfg, env, agent.target_params, batch.items, n_steps, target_key)

    (total, z), grads = jax.value_and_grad(loss, has_aux=True)(
        agent.params, cfg, env, batch.items, target, batch.weight, loss_key
    )
    grads = scanrl.device_mean(grads)
    updates, opt_state = optimiser(cfg, lr).update(grads, agent.opt_state, agent.params)
    params = optax.apply_updates(agent.params, updates)
    agent = agent._replace(params=params, opt_state=opt_state)
    error = jnp.abs(target[None] - z[:, None]).mean(axis=(0, 1))
    buffer = replay.update_priorities(buffer, batch.index, error)
    return State(agent, worker._replace(buffer=buffer)), {"loss": total, "q_value": z.mean()}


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
    """The greedy action, or with a key an ε-greedy one. The weights have no noise here."""
    q = q_values(cfg, env, agent.params["mean"], obs, mask)
    if key is None:
        return greedy(q, mask), memory
    epsilon = cfg.policy.exploration_config.final_epsilon
    return epsilon_greedy(q, mask, epsilon, key), memory


def value(cfg: Cfg, env: Env, agent: Agent, obs: Obs, mask: Mask, memory: None) -> Array:
    """The largest Q of a legal action."""
    q = q_values(cfg, env, agent.params["mean"], obs, mask)
    return best_value(q[None], mask)[0]


# ---- Harness hooks ----

ABOUT = scanrl.About(
    actions=("discrete",),
    buffer="ReplayBuffer",
    halves=True,
    default_config="iqn/cartpole",
    check_overrides=(
        "policy={learning_starts: 256, updates_per_epoch: 8, target_period: 16, tau: 0.2}",
        "policy.model_cfg={hidden_sizes: [32], head_sizes: [], num_cosines: 8}",
        "policy={num_quantiles: 4, optim_cfg: {anneal_lr: true}}",
        "policy.exploration_config.epsilon_timesteps=5000",
    ),
)


def needs(cfg: Cfg) -> scanrl.Needs:
    model = cfg.policy.model_cfg
    width = max((*model.hidden_sizes, *model.head_sizes), default=1)
    return scanrl.Needs(
        width=width * math.sqrt(cfg.policy.num_quantiles),  # a product has K rows for each sample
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
    return {}


if __name__ == "__main__":
    scanrl.main(__file__)
