"""Small environments with known answers, written as a user would write them."""

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces


@struct.dataclass
class Counter(environment.EnvState):
    start: float = 0.0


@struct.dataclass
class Params(environment.EnvParams):
    max_steps_in_episode: int = 5
    pay: float = 1.0
    ends_at: int = 1_000_000
    offset: float = 0.0


class Clock(environment.Environment):
    """Pays 1 a step. It shows the time, and a number drawn at the start of the episode."""

    def __init__(self, bonus=0.0):
        self.bonus = bonus

    @property
    def default_params(self):
        return Params()

    def reset_env(self, key, params):
        state = Counter(time=0, start=jax.random.uniform(key))
        return self.see(state, params), state

    def step_env(self, key, state, action, params):
        state = state.replace(time=state.time + 1)
        reward = self.reward(state, action, params)
        return self.see(state, params), state, reward, self.done(state, params), {}

    def see(self, state, params):
        return jnp.array([state.time, state.start]) + params.offset

    def reward(self, state, action, params):
        return params.pay + self.bonus

    def done(self, state, params):
        return state.time >= params.ends_at

    def action_space(self, params):
        return spaces.Discrete(3)

    def observation_space(self, params):
        return spaces.Box(-1e9, 1e9, (2,))


class Folded(Clock):
    """In the style of gymnax 0.0.x: the time limit is part of `done`."""

    def done(self, state, params):
        return super().done(state, params) | (state.time >= params.max_steps_in_episode)


class ShortOrLong(Clock):
    def done(self, state, params):
        return state.time >= jnp.where(state.start < 0.5, 1, 100)


class Thirds(Clock):
    """Pays for naming the third of [0, 1) that the number lies in."""

    def reward(self, state, action, params):
        return 1.0 * (action == jnp.int32(3 * state.start))


class Lopsided(Clock):
    """Shows the action that it was given."""

    def step_env(self, key, state, action, params):
        return action, state.replace(time=state.time + 1), -((action[0] - 5) ** 2), False, {}

    def action_space(self, params):
        return spaces.Box(jnp.array([2.0, -1.0]), jnp.array([6.0, 0.0]), (2,))


class Unbounded(Clock):
    def action_space(self, params):
        return spaces.Box(-jnp.inf, jnp.inf, (1,))


class Drifting(Clock):
    """Its reset writes an integer where its step writes a fraction."""

    def reset_env(self, key, params):
        return jnp.zeros(2), Counter(time=0, start=0)

    def step_env(self, key, state, action, params):
        return super().step_env(key, state.replace(start=state.start + 0.5), action, params)


class Exploding(Clock):
    def see(self, state, params):
        return jnp.array([jnp.sqrt(2.5 - state.time), state.start])


class Straying(Clock):
    """Its observation is an index, which leaves its range on the third step."""

    def see(self, state, params):
        return jnp.where(state.time == 3, 7, 0)

    def observation_space(self, params):
        return spaces.Discrete(2)


class Masked(Clock):
    """The legal actions rotate, with none on step 3. An illegal one costs 1000."""

    def action_mask(self, state, params):
        return (jnp.arange(3) != state.time % 3) & (state.time != 3)

    def step_env(self, key, state, action, params):
        mask = self.action_mask(state, params)
        obs, state, _, done, info = super().step_env(key, state, action, params)
        return obs, state, jnp.where(mask[action] | ~mask.any(), 1.0, -1000.0), done, info


class Keyed(Clock):
    """Its state holds a random key and an empty array."""

    def reset_env(self, key, params):
        return jnp.zeros(2), Counter(time=0, start=(key, jnp.zeros(0)))

    def see(self, state, params):
        return jax.random.uniform(jax.random.fold_in(state.start[0], state.time), (2,))


class Pictured(Clock):
    def see(self, state, params):
        return jnp.full((4, 4, 1), state.start)

    def action_space(self, params):
        return spaces.Box(-1, 1, (1,))
