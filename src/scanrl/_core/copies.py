"""Many copies of one task, stepped together."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from scanrl._core import batch_last, grids
from scanrl._core.door import admit, cast
from scanrl._core.info import Rules
from scanrl._core.randomize import Drawn, randomized
from scanrl._core.repeat import Timed, repeated
from scanrl._core.settings import Range
from scanrl._core.spaces import Spaces
from scanrl._core.task import Outcome, Snapshot, Task
from scanrl._core.trees import where
from scanrl._cpu import switch

_NONE: Mapping[str, Any] = MappingProxyType({})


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

    info: Rules = _NONE

    def __init__(
        self,
        name: str,
        task: Task,
        num_envs: int,
        stored: Spaces | None = None,
        *,
        info: Rules = _NONE,
        randomize: Mapping[str, Range] = _NONE,
        action_repeat: int = 1,
    ) -> None:
        self.name, self.task, self.num_envs, self.info = name, task, num_envs, info
        admitted = admit(task, stored, info)
        if randomize:
            admitted = randomized(task, admitted, randomize)
        if action_repeat > 1:
            admitted = repeated(task, admitted, action_repeat, info)
        reset, step, self._like, _ = admitted
        # One environment, in the task's own units and dtypes, but with a flat action and mask.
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
            moment, reward, terminated, truncated, info = self.step_one(state, action, key)
            return Outcome(
                self._steady(moment),
                jnp.asarray(reward, jnp.float32).reshape(()),
                jnp.asarray(terminated, bool).reshape(()),
                jnp.asarray(truncated, bool).reshape(()),
                info,
            )

        count = len(action)
        action = self.task.spaces.scale_flat(action)
        vmap = batch_last.vmap if self.task.short_vectors and switch.is_allowed() else jax.vmap
        moment, reward, terminated, truncated, info = vmap(grids.with_selects(one))(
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
        return Stepped(moment, reward, terminated & ~broken, truncated | broken, broken, info)


def unwrapped(moment: Snapshot, task: Task) -> tuple[Snapshot, Task]:
    """One environment as its suite knows it: its own state, and the task as it was drawn."""
    state = moment.state.state if isinstance(moment.state, Timed) else moment.state
    if isinstance(state, Drawn):
        state, task = state.state, task.with_parameters(state.parameters)
    return moment._replace(state=state), task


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
