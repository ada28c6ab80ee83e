"""Many copies of one task, stepped together."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from scanrl._core import batch_last, grids
from scanrl._core.door import admit, cast
from scanrl._core.spaces import Spaces
from scanrl._core.task import Outcome, Snapshot, Task
from scanrl._core.trees import where
from scanrl._cpu import switch


class Stepped(NamedTuple):
    """One action's outcome in each of N environments, with no restart."""

    moment: Snapshot
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    broken: jax.Array  # it was not finite, so it is cut out
    info: dict[str, jax.Array]  # [N] for each key of `env.info`
    lost: jax.Array | None = None  # cut out as a resume could not rebuild it: its episode is void


class Copies:
    """Any number of copies of one task, with steady dtypes and the algorithm's units."""

    def __init__(self, name: str, task: Task, num_envs: int, stored: Spaces | None = None) -> None:
        self.name, self.task, self.num_envs = name, task, num_envs
        reset, step, self._like = admit(task, stored)
        # One environment, in the task's own units and dtypes.
        self.reset_one = jax.jit(lambda key: reset(key))
        self.step_one = jax.jit(lambda state, action, key: step(state, action, key))

    def _steady(self, moment: Snapshot) -> Snapshot:
        spaces = self.task.spaces
        obs = jax.tree.map(cast, spaces.observation, moment.obs)
        mask = None if moment.mask is None else moment.mask.astype(bool)
        return Snapshot(jax.tree.map(cast, self._like, moment.state), spaces.encode(obs), mask)

    def reset(self, key: jax.Array, count: int) -> Snapshot:
        one = grids.with_selects(lambda key: self._steady(self.reset_one(key)))
        return jax.vmap(one)(jax.random.split(key, count))

    def step(self, now: Snapshot, action: jax.Array, key: jax.Array) -> Stepped:
        def one(state: Any, action: jax.Array, key: jax.Array) -> Outcome:
            moment, reward, terminated, truncated, _ = self.step_one(state, action, key)
            return Outcome(
                self._steady(moment),
                jnp.asarray(reward, jnp.float32).reshape(()),
                jnp.asarray(terminated, bool).reshape(()),
                jnp.asarray(truncated, bool).reshape(()),
            )

        count = len(action)
        action = self.task.spaces.scale(action)
        vmap = batch_last.vmap if self.task.short_vectors and switch.is_allowed() else jax.vmap
        moment, reward, terminated, truncated, _ = vmap(grids.with_selects(one))(
            now.state, action, jax.random.split(key, count)
        )
        # A step that is not finite is cut out: the episode is truncated where it stood.
        broken = ~jnp.isfinite(reward)
        for x in jax.tree.leaves(moment.obs):
            if jnp.issubdtype(x.dtype, jnp.floating):
                broken |= ~jnp.isfinite(x).reshape(count, -1).all(axis=1)
        obs, mask = where(broken, (now.obs, now.mask), (moment.obs, moment.mask))
        reward = jnp.where(broken, 0.0, reward)
        moment = Snapshot(moment.state, obs, mask)
        return Stepped(moment, reward, terminated & ~broken, truncated | broken, broken, {})


class Hosted(Copies, ABC):
    """Copies that Python steps, outside the compiled program.

    They keep their own time limit, action repeat and drawn parameters. Their state is a handle on
    the whole batch, and has no row for each environment. After `reset`, one whose episode has
    ended stands still.
    """

    @abstractmethod
    def open(self, key: jax.Array, count: int) -> Snapshot:
        """Like `reset`, for environments that will `advance`."""

    @abstractmethod
    def advance(self, now: Snapshot, action: jax.Array, key: jax.Array) -> tuple[Stepped, Snapshot]:
        """A step, and where each stands after it: at a new start, if its episode ended."""
