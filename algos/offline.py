"""Implicit Q-learning (Kostrikov et al., 2022, arXiv:2110.06169), from logged data alone.

    python algos/offline.py --config configs/offline/cartpole.yaml train.dataset=FILE.npz

The actor imitates the data, and weighs each action by its advantage. With `temperature=0` all weigh
the same, which is behaviour cloning. The environment is only evaluated on. An epoch is
`train.max_rollout_steps` updates, and the budget counts updates.

As in the authors' code (ikostrikov/implicit_q_learning), an episode that a time limit cuts is
bootstrapped, and a continuous action is a Gaussian whose mean alone goes through a tanh.

Where this departs from that code and the paper:
- Advantages are divided by their root mean square in the batch, so that one temperature suits any
  scale of reward. With `normalize_advantage=false` they are in the data's own reward: the losses
  are then the paper's, and `temperature` is its β.
- The networks learn in units of the rewards' root mean square, unless `normalize_reward=false`.
  The authors instead change D4RL's rewards, and their β goes with the result: they multiply
  MuJoCo's by 1,000 / (best return - worst return), and subtract 1 from AntMaze's.
- Observations are standardised, unless `normalize_obs=false`.
- All three networks step at once. Theirs steps V first, and the actor and critics use the new V.
- Every network's rate falls linearly. Theirs lowers only the actor's, along a cosine.
- A continuous actor has the layers of SAC's, so that SAC can start from it. Its deviation
  therefore depends on the observation, which theirs does not.
- Weights start as flax's do (LeCun normal), not orthogonal, and hidden biases at 0.1, not 0.
  The actor has no dropout.
- Discrete and multi-discrete actions are handled too, and illegal ones have no probability.

Shapes: B samples, A actions (or dimensions).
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


@dataclass
class OptimConfig(BaseConfig):
    anneal_lr: bool = option(True, "Lower the learning rate linearly to 0 over the budget.")


@dataclass
class Config(BaseConfig):
    gamma: float = option(0.99, "Discount.", ge=0, le=1)
    expectile: float = option(0.7, "Of Q, that V learns. 0.5 is its mean.", gt=0, lt=1)
    temperature: float = option(3.0, "β, on advantages. 0: behaviour cloning.", ge=0)
    max_weight: float = option(100.0, "Of one sample in the actor's loss.", ge=1)
    tau: float = option(0.005, "How far each update moves the target critics.", gt=0, le=1)
    normalize_advantage: bool = option(
        True, "Divide advantages by their root mean square. false: `temperature` is the paper's β."
    )
    normalize_reward: bool = option(True, "Have the critics learn in units of the rewards' size.")
    normalize_obs: bool = option(True, "Standardise observations with the data's moments.")
    model_cfg: ModelConfig = option(ModelConfig)
    optim_cfg: OptimConfig = option(OptimConfig)


Cfg = scanrl.RunConfig[Config]  # `cfg.policy` is the Config above, and `cfg.dataset` the data


# ---- Networks ----

Distribution = scanrl.Categorical | scanrl.Gaussian


class Network(nn.Module):
    """`scanrl.Dense` and `scanrl.Conv` are flax's layers, arranged to run faster on a CPU."""

    model: ModelConfig
    history: int  # `env.history`
    sizes: tuple[int, ...]
    outputs: int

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
            # An observation that never varies is standardised to 0, where a ReLU has no gradient.
            x = scanrl.Dense(width, bias_init=nn.initializers.constant(0.1))(x)
            x = activation(x)
        return scanrl.Dense(self.outputs)(x)


def critic_sizes(model: ModelConfig) -> tuple[int, ...]:
    return model.hidden_sizes if model.critic_hidden_sizes is None else model.critic_hidden_sizes


def actor_network(cfg: Cfg, env: Env) -> Network:
    model = cfg.policy.model_cfg
    outputs = env.num_actions if env.discrete else 2 * env.num_actions
    return Network(model, env.history, model.hidden_sizes, outputs)


def critic_network(cfg: Cfg, env: Env) -> Network:
    model = cfg.policy.model_cfg
    return Network(model, env.history, critic_sizes(model), outputs=1)


def select(obs: Obs, keys: tuple[str, ...] | None) -> Obs:
    """The parts of a dict observation that `keys` names, or all of it."""
    return {key: obs[key] for key in keys} if keys else obs


def actor(cfg: Cfg, env: Env, params: Params, obs: Obs, mask: Mask) -> Distribution:
    """The policy π [B]."""
    obs = select(obs, cfg.policy.model_cfg.actor_obs)
    out = cast(Array, actor_network(cfg, env).apply(params, obs))
    if env.discrete:
        return scanrl.Categorical.masked(out, mask, env.choices)
    mean, log_std = jnp.split(out, 2, axis=1)
    return scanrl.Gaussian(mean=jnp.tanh(mean), log_std=log_std.clip(-5.0, 2.0))


def critic_inputs(cfg: Cfg, env: Env, obs: Obs, action: Array) -> tuple[Obs, Array]:
    if env.discrete:
        action = nn.one_hot(action, max(env.choices, default=env.num_actions))
    return select(obs, cfg.policy.model_cfg.critic_obs), action.reshape(action.shape[0], -1)


def critics(cfg: Cfg, env: Env, params: Params, obs: Obs, action: Array) -> Array:
    """Both critics' Q, [2, B]."""
    network = critic_network(cfg, env)
    inputs = critic_inputs(cfg, env, obs, action)
    q = scanrl.map_ensemble(lambda one_critic: network.apply(one_critic, inputs), params)
    return q[..., 0]


def state_value(cfg: Cfg, env: Env, params: Params, obs: Obs) -> Array:
    """V [B], by a network like a critic's."""
    obs = select(obs, cfg.policy.model_cfg.critic_obs)
    out = cast(Array, critic_network(cfg, env).apply(params, obs))
    return out[:, 0]


# ---- State ----


class Learner(NamedTuple):
    params: Params
    opt_state: optax.OptState


class Agent(NamedTuple):
    """What is learned."""

    actor: Learner
    critics: Learner  # the two critics' weights are stacked, [2, ...]
    value: Learner
    target_params: Params  # of the critics
    obs_moments: scanrl.Moments
    reward_scale: Array | None  # None without `normalize_reward`


State = scanrl.State[Agent, None]  # nothing is experienced, so there is no worker


class AllParams(NamedTuple):
    """What `loss` is differentiated by."""

    actor: Params
    critics: Params
    value: Params


# ---- Mathematics ----


def expectile_loss(error: Array, expectile: Scalar) -> Array:
    """|τ - 1(u < 0)| u², for the errors u = Q - V [B]: equation 5."""
    return jnp.where(error < 0, 1 - expectile, expectile) * error**2


def advantage_weights(advantage: Array, temperature: Scalar, max_weight: Scalar) -> Array:
    """min(exp(β A), max_weight) [B]: equation 7."""
    return jnp.exp(jnp.minimum(temperature * advantage, jnp.log(max_weight)))


def reward_scale(agent: Agent) -> Scalar:
    """What one unit of the networks' values is, in the data's own reward."""
    return 1.0 if agent.reward_scale is None else agent.reward_scale


def loss(
    params: AllParams, cfg: Cfg, env: Env, agent: Agent, batch: Transition
) -> tuple[Array, Metrics]:
    """The sum of three losses, and statistics to log. Each reaches one network's weights alone."""
    options = cfg.policy
    fixed_value = agent.value.params  # the same as `params.value`, but not differentiated here

    # V, towards an expectile of the target critics' Q: equation 5.
    target_q = critics(cfg, env, agent.target_params, batch.obs, batch.action).min(axis=0)
    advantage = target_q - state_value(cfg, env, params.value, batch.obs)
    value_loss = expectile_loss(advantage, options.expectile).mean()

    # The critics, towards r + γ V(s'): equation 6.
    next_value = state_value(cfg, env, fixed_value, batch.next_obs)
    next_value = jnp.where(batch.terminated, 0.0, next_value)
    reward = batch.reward / reward_scale(agent)
    target = reward + options.gamma * next_value
    q = critics(cfg, env, params.critics, batch.obs, batch.action)
    critic_loss = ((q - target) ** 2).sum(axis=0).mean()

    # The actor, by advantage-weighted regression: equation 7.
    advantage = target_q - state_value(cfg, env, fixed_value, batch.obs)
    if options.normalize_advantage:  # over the whole batch, which devices may share
        advantage /= jnp.sqrt(scanrl.device_mean((advantage**2).mean())) + 1e-8
    else:
        advantage *= reward_scale(agent)
    weight = advantage_weights(advantage, options.temperature, options.max_weight)
    log_prob = actor(cfg, env, params.actor, batch.obs, batch.mask).log_prob(batch.action)
    actor_loss = -(weight * log_prob).mean()

    return value_loss + critic_loss + actor_loss, {
        "actor_loss": actor_loss,
        "critic_loss": critic_loss,
        "value_loss": value_loss,
        "q_value": reward_scale(agent) * q.mean(),
        "log_prob": log_prob.mean(),
    }


# ---- Training ----


def learning_rate(cfg: Cfg, index: Array) -> Scalar:
    """The rate in epoch `index`. An annealed rate stays at 0 once the budget is spent."""
    if not cfg.policy.optim_cfg.anneal_lr:
        return cfg.train.lr
    return cfg.train.lr * jnp.maximum(1 - cfg.progress(index), 0.0)


def gradient_step(learner: Learner, grads: Params, lr: Scalar) -> Learner:
    # `eps_root` is too small to change an update. It keeps a meta-gradient finite.
    updates, opt_state = optax.adam(lr, eps_root=1e-30).update(grads, learner.opt_state)
    params = optax.apply_updates(learner.params, updates)
    return learner._replace(params=params, opt_state=opt_state)


def normalised(cfg: Cfg, agent: Agent, obs: Obs) -> Obs:
    return agent.obs_moments.normalise(obs) if cfg.policy.normalize_obs else obs


def init(cfg: Cfg, env: Env, agent_key: Key, worker_key: Key) -> State:
    model = cfg.policy.model_cfg
    data = cfg.dataset
    keys = jax.random.split(agent_key, 4)  # for the actor, V and the two critics
    obs, action = jax.tree.map(lambda x: x[:1], (data.obs, data.action))
    actor_params = actor_network(cfg, env).init(keys[0], select(obs, model.actor_obs))
    value_params = critic_network(cfg, env).init(keys[1], select(obs, model.critic_obs))
    inputs = critic_inputs(cfg, env, obs, action)
    critic_params = jax.lax.map(lambda key: critic_network(cfg, env).init(key, inputs), keys[2:])

    obs_moments = scanrl.Moments.like(obs)
    if cfg.policy.normalize_obs:
        obs_moments = obs_moments.update(data.obs)
    scale = None
    if cfg.policy.normalize_reward:
        root_mean_square = jnp.sqrt((data.reward**2).mean())
        scale = jnp.where(root_mean_square > 0, root_mean_square, 1.0)

    def new_learner(params: Params) -> Learner:
        return Learner(params=params, opt_state=optax.adam(cfg.train.lr).init(params))

    agent = Agent(
        actor=new_learner(actor_params),
        critics=new_learner(critic_params),
        value=new_learner(value_params),
        target_params=jax.tree.map(jnp.copy, critic_params),
        obs_moments=obs_moments,
        reward_scale=scale,
    )
    return State(agent, None)


def update(cfg: Cfg, env: Env, agent: Agent, key: Key, lr: Scalar) -> tuple[Agent, Metrics]:
    """One gradient step for each network, on one batch."""
    size = cfg.train.batch_size // scanrl.device_count()
    rows = jax.random.randint(key, (size,), 0, len(cfg.dataset.reward))
    batch = jax.tree.map(lambda x: x[rows], cfg.dataset)
    batch = batch._replace(
        obs=normalised(cfg, agent, batch.obs),
        next_obs=normalised(cfg, agent, batch.next_obs),
    )

    params = AllParams(
        actor=agent.actor.params,
        critics=agent.critics.params,
        value=agent.value.params,
    )
    grads, stats = scanrl.gradient(loss, params, cfg, env, agent, batch)
    grads = scanrl.device_mean(grads)
    agent = agent._replace(
        actor=gradient_step(agent.actor, grads.actor, lr),
        critics=gradient_step(agent.critics, grads.critics, lr),
        value=gradient_step(agent.value, grads.value, lr),
    )
    tau = cfg.policy.tau
    target_params = optax.incremental_update(agent.critics.params, agent.target_params, tau)
    return agent._replace(target_params=target_params), stats


def train(
    cfg: Cfg, env: Env, state: State, key: Key, start: Array, stop: Array
) -> tuple[State, Metrics]:
    """Run the epochs from `start` to `stop - 1`."""

    def epoch(state: State, key: Key, index: Array) -> tuple[State, Metrics]:
        lr = learning_rate(cfg, index)
        keys = jax.random.split(key, cfg.steps_per_epoch)
        # A compiled loop: `update` for each key in turn, with the mean of its statistics.
        agent, stats = scanrl.run_updates(partial(update, cfg, env, lr=lr), state.agent, keys)
        return State(agent, None), stats | {"lr": lr}

    return scanrl.run_epochs(epoch, state, key, start, stop)


# ---- Using the policy ----


def act(
    cfg: Cfg, env: Env, agent: Agent, obs: Obs, mask: Mask, memory: None, key: Key | None
) -> tuple[Array, None]:
    """A sampled action, or without a key the likeliest."""
    policy = actor(cfg, env, agent.actor.params, normalised(cfg, agent, obs), mask)
    action = policy.mode() if key is None else policy.sample(key)
    return action, memory


def value(cfg: Cfg, env: Env, agent: Agent, obs: Obs, mask: Mask, memory: None) -> Array:
    """V, which is that of a policy between the data's own and the best that the data supports."""
    scaled_value = state_value(cfg, env, agent.value.params, normalised(cfg, agent, obs))
    return reward_scale(agent) * scaled_value


# ---- Harness hooks ----

ABOUT = scanrl.About(
    actions=("discrete", "multi_discrete", "continuous"),
    buffer="Dataset",
    side_by_side=True,
    default_config="offline/cartpole",
    check_overrides=(
        "policy={temperature: 10, expectile: 0.9, tau: 0.2}",
        "policy.model_cfg={hidden_sizes: [32], activation: tanh}",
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


if __name__ == "__main__":
    scanrl.main(__file__)
