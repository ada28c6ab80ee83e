"""Teams that are subclasses of `scanrl.Task`."""

import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

import scanrl


class Watch(scanrl.Task):
    """A step pays 1. Agent 0 is truncated at step 1, and agent 1 terminates at step 3."""

    num_agents, max_episode_steps = 2, 9
    action_space = spaces.Discrete(2)

    def __init__(self, flags=2):
        self.flags = flags

    def reset(self, key):
        return jnp.int32(0), jnp.zeros((2, 1))

    def step(self, time, action, key):
        time = time + 1
        terminated = jnp.array([False, time >= 3])
        truncated = jnp.arange(self.flags) == 0
        return (
            time,
            jnp.full((2, 1), 1.0 * time),
            jnp.ones(2),
            terminated,
            truncated,
            {"time": time},
        )


class Lookouts(Watch):
    """Each agent sees a grid with two channels."""

    def reset(self, key):
        return jnp.int32(0), jnp.zeros((2, 4, 4, 2))

    def step(self, time, action, key):
        return time, jnp.zeros((2, 4, 4, 2)), jnp.ones(2), False


class Fading(Watch):
    """Agent 0 terminates at step 2, and agent 1 at step 4. Each sees NaN from step `blind`."""

    def __init__(self, blind):
        self.blind = blind

    def step(self, time, action, key):
        time = time + 1
        obs = jnp.where(time >= jnp.array(self.blind), jnp.nan, 1.0)[:, None]
        return time, obs, jnp.array([1.0, 2.0]), time >= jnp.array([2, 4])


class Sides(scanrl.Task):
    """All see the same. A hunter is paid its action, which costs the prey ten times as much."""

    roles, max_episode_steps = ("hunter", "prey", "hunter"), 9
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, roles=None):
        self.roles = roles or self.roles

    def reset(self, key):
        return 0, jnp.ones((3, 1))

    def step(self, state, action, key):
        left, prey, right = action[:, 0]
        return 0, jnp.ones((3, 1)), jnp.stack([left, -prey - 5 * (left + right), right]), True


class Crew(scanrl.Task):
    """Its roles' spaces differ. A pilot is paid the sum of its action, and the scout its own."""

    roles, max_episode_steps = ("pilot", "scout", "pilot"), 2

    def __init__(self, pilot="box", scout="box", rows=2):
        self.rows = rows
        pilots = {
            "box": spaces.Box(np.float32([2, -1]), np.float32([6, 0])),
            "choices": spaces.MultiDiscrete([2, 3]),
        }
        scouts = {"box": spaces.Box(10, 20, (1,)), "choice": spaces.Discrete(4, start=5)}
        self.action_space = {"pilot": pilots[pilot], "scout": scouts[scout]}

    def observe(self, time):
        return {"pilot": jnp.full((self.rows, 3), time + 1), "scout": jnp.full((1, 1), -1 - time)}

    def reset(self, key):
        return 0.0, self.observe(0)

    def step(self, time, action, key):
        first, second = action["pilot"].sum(axis=1)
        reward = jnp.stack([first, action["scout"].sum(), second])
        return time + 0.5, self.observe(time + 0.5), reward, False


class Motley(Crew):
    """The scout's observation has other parts, and it may not play 5."""

    def __init__(self):
        super().__init__("choices", "choice")
        seen = spaces.Dict(far=spaces.Box(-9, 9, (2,)), side=spaces.Discrete(3))
        self.observation_space = {"pilot": spaces.Box(-9, 9, (3,)), "scout": seen}

    def observe(self, time):
        return super().observe(time) | {"scout": {"far": jnp.ones((1, 2)), "side": jnp.array([1])}}

    def action_mask(self, time):
        return {"scout": jnp.array([[False, True, True, True]])}
