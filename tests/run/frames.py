"""A task whose observations are 84×84×4 frames of noise, which a checkpoint cannot compress."""

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces

SHAPE = (84, 84, 4)


@struct.dataclass
class State(environment.EnvState):
    pass


class Frames(environment.Environment):
    @property
    def default_params(self):
        return environment.EnvParams(max_steps_in_episode=10)

    def see(self, key):
        x = jnp.arange(84 * 84, dtype=jnp.uint32) + jax.random.bits(key, dtype=jnp.uint32)
        for _ in range(2):  # a hash, as so many random numbers would be slow
            x = (x ^ (x >> 16)) * jnp.uint32(0x45D9F3B)
        return (x ^ (x >> 16)).view(jnp.uint8).reshape(SHAPE)

    def reset_env(self, key, params):
        return self.see(key), State(time=0)

    def step_env(self, key, state, action, params):
        return self.see(key), State(time=state.time + 1), 0.0, False, {}

    def action_space(self, params):
        return spaces.Discrete(2)

    def observation_space(self, params):
        return spaces.Box(0, 255, SHAPE, jnp.uint8)


class Small(Frames):
    """The smallest frames that replay stores once."""

    def see(self, key):
        return jax.random.bits(key, (16, 16, 4), jnp.uint8)

    def observation_space(self, params):
        return spaces.Box(0, 255, (16, 16, 4), jnp.uint8)
