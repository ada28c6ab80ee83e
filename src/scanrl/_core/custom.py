"""`scanrl.Task`: what a user writes to adapt any other JAX environment."""

from types import MappingProxyType
from typing import Any

import jax


class Task:
    """One environment, written in JAX, for `env.backend=custom`. scanrl batches and restarts it.

    A subclass sets `action_space` and defines `reset` and `step`. It may also define
    `action_mask(state)`, which is true where an action is legal, and `render(state)`, which gives
    an RGB image. `env.env_kwargs` are its constructor's arguments.

    Attributes:
        action_space: One of `gymnasium.spaces`.
        observation_space: Optional. With it, an index is shown one-hot, and bounds can be checked.
        max_episode_steps: The time limit, unless `env.max_episode_steps` gives one.
        params: Numbers that `env.init_params` can set and `env.randomize` can draw. Read them as
            `self.params[name]` inside `reset` and `step`.
    """

    action_space: Any = None
    observation_space: Any = None
    max_episode_steps: int | None = None
    params: Any = MappingProxyType({})

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        """Return `state, obs` for a new episode."""
        raise NotImplementedError

    def step(self, state: Any, action: Any, key: jax.Array) -> tuple[Any, ...]:
        """Return `state, obs, reward, terminated`; then, if it has them, `truncated` and `info`.

        `terminated` is a real end, and never the time limit. `info` is a dict of numbers.
        """
        raise NotImplementedError
