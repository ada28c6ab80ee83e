"""Games and teams that are small enough to work out by hand."""

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

import scanrl


class Relay(scanrl.Task):
    """Agent i is paid its action + i, and finishes after `ends[i]` steps. It cannot take i."""

    num_agents = 2
    action_space = spaces.Discrete(3)
    max_episode_steps = 4

    def __init__(self, ends=(1, 3)):
        self.ends, self.params = np.array(ends), {"wage": 1.0}

    def reset(self, key):
        return 0, self.observe(0)

    def observe(self, time):
        return jnp.array([[0.0, time], [1.0, time]])

    def step(self, time, action, key):
        reward = self.params["wage"] * (action + jnp.arange(2))
        return time + 1, self.observe(time + 1), reward, time + 1 >= self.ends

    def action_mask(self, time):
        return jnp.arange(3) != jnp.arange(2)[:, None]


class Pushers(scanrl.Task):
    """Each agent is paid what its partner sees, less its own distance from a goal."""

    num_agents = 2
    action_space = spaces.Box(0, 4, (1,))
    max_episode_steps = 2

    def reset(self, key):
        seen = jax.random.rademacher(key, (2,), jnp.float32)
        return seen, {"sign": seen[:, None], "me": jnp.eye(2)}

    def step(self, seen, action, key):
        reward = seen[::-1] - 0.1 * (action[:, 0] - jnp.array([1, 3])) ** 2
        return *self.reset(key), reward, True


class OneRow(Relay):
    def observe(self, time):
        return jnp.zeros(3)


class OneReward(Relay):
    def step(self, time, action, key):
        return time, self.observe(time), 1.0, False


class Unlike(Relay):
    def observe(self, time):
        return {"first": jnp.zeros(3), "second": jnp.zeros(5)}
