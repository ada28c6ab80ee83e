"""brax and pgx classes with the oddities that real ones have."""

import jax.numpy as jnp
from brax.envs import Env, State, Wrapper, training
from pgx.play2048 import Play2048


class Walk(Env):
    """Shows the time, pays 1, and really ends at `end`."""

    observation_size, action_size, backend = 2, 1, "none"

    def __init__(self, end=10**6):
        self.end = end

    def reset(self, rng):
        return State(None, jnp.zeros(2), jnp.float32(0), jnp.float32(0))

    def step(self, state, action):
        done = jnp.float32(state.obs[0] + 0.25 >= self.end / 4)
        return state.replace(obs=state.obs + 0.25, reward=jnp.float32(1), done=done)


class Cut(training.EpisodeWrapper):
    def __init__(self, end=10**6, length=3):
        super().__init__(Walk(end), length, action_repeat=1)


class Trainers(Wrapper):
    """Wrapped as brax's trainers wrap it: batched, cut and restarted."""

    def __init__(self):
        super().__init__(training.wrap(Walk(), episode_length=3))


class Restarting(training.AutoResetWrapper):
    def __init__(self):
        super().__init__(Cut())

    def step(self, state, action):
        return super().step(state, -action)


class WholeStart(Walk):
    def reset(self, rng):
        return super().reset(rng).replace(obs=jnp.zeros(2, int))


class WrongSize(Walk):
    observation_size = 7


class NewMetric(Walk):
    def step(self, state, action):
        return state.replace(metrics={"speed": action[0]})


class TwoRewards(Walk):
    def step(self, state, action):
        return state.replace(reward=jnp.ones(2))


class GymLike(Walk):
    def step(self, state, action):
        return state.obs, 1.0, False, {}


class TwoScores(Play2048):
    def step(self, state, action, key):
        return state.replace(rewards=jnp.ones(2))
