"""Users' subclasses of Jumanji's environments."""

import jax.numpy as jnp
from jumanji import wrappers
from jumanji.environments import LevelBasedForaging, Maze
from jumanji.environments.routing.maze.generator import Generator
from jumanji.environments.routing.maze.types import Position, State


class Corridor(Generator):
    """Action 1 reaches the target in `length` steps. Action 3 goes back."""

    def __init__(self, length=3):
        super().__init__(1, length + 1)

    def __call__(self, key):
        zero, walls = jnp.int32(0), jnp.zeros((1, self.num_cols), bool)
        return State(
            agent_position=Position(zero, zero),
            target_position=Position(zero, jnp.int32(self.num_cols - 1)),
            walls=walls,
            action_mask=None,
            key=key,
            step_count=zero,
        )


class Hurry(Maze):
    """Each step pays the share of the time that is left."""

    def step(self, state, action):
        state, now = super().step(state, action)
        left = 1 - state.step_count / self.time_limit
        return state, now.replace(reward=left, extras={"left": left})


class Team(wrappers.MultiToSingleWrapper):
    def __init__(self):
        super().__init__(LevelBasedForaging(time_limit=3))


class Foragers(LevelBasedForaging):
    pass


class Restarting(wrappers.AutoResetWrapper):
    def __init__(self):
        super().__init__(Maze())
