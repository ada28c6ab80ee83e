"""A vector environment: many copies of one task, stepped together."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from scanrl._env.adapter import Adapter, Outcome, TimeStep
from scanrl._env.info import Rules
from scanrl._env.parameters import check_effects
from scanrl._env.validation import Stored, cast, validate
from scanrl._env.wrappers import Drawn, Timed, randomized, repeated
from scanrl._options.settings import Range
from scanrl._speed import batch_last, cpu, rewrites
from scanrl._speed.rewrites import with_short_loops_unrolled
from scanrl._trees import where

_NONE: Mapping[str, Any] = MappingProxyType({})


class Stepped(NamedTuple):
    """One action's outcome in each of N environments, with no restart."""

    timestep: TimeStep
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    broken: jax.Array  # it was not finite, so it is cut out
    info: dict[str, jax.Array]  # [N] for each key of `env.info`
    lost: jax.Array | None = None  # cut out as a resume could not rebuild it: its episode is void


class VectorEnv:
    """Any number of copies of one task, with steady dtypes and the algorithm's units."""

    info: Rules = _NONE
    may_remember = False  # whether something can outlast an episode, as in a Python object

    def __init__(
        self,
        name: str,
        task: Adapter,
        num_envs: int,
        stored: Stored | None = None,
        *,
        info: Rules = _NONE,
        randomize: Mapping[str, Range] = _NONE,
        action_repeat: int = 1,
    ) -> None:
        self.name, self.task, self.num_envs, self.info = name, task, num_envs, info
        plain = validate(task, stored, info)
        validated = randomized(task, plain, randomize) if randomize else plain
        if stored is None or stored.has_new_parameters:
            check_effects(task, plain, randomize)
        if action_repeat > 1:
            validated = repeated(task, validated, action_repeat, info)
        reset, step, self._like, _ = validated
        # One environment, in the task's own units and dtypes, but with a flat action and mask.
        self.reset_one = jax.jit(lambda key: reset(key))
        self.step_one = jax.jit(lambda state, action, key: step(state, action, key))

    def _steady(self, timestep: TimeStep) -> TimeStep:
        spaces = self.task.spaces
        obs = jax.tree.map(cast, spaces.observation, timestep.obs)
        mask = None if timestep.mask is None else timestep.mask.astype(bool)
        return TimeStep(jax.tree.map(cast, self._like, timestep.state), spaces.encode(obs), mask)

    def reset(self, key: jax.Array, count: int) -> TimeStep:
        return self.reset_each(jax.random.split(key, count))

    def reset_each(self, keys: jax.Array) -> TimeStep:
        return jax.vmap(rewrites.with_selects(lambda key: self._steady(self.reset_one(key))))(keys)

    def step(self, now: TimeStep, action: jax.Array, key: jax.Array) -> Stepped:
        def one(state: Any, action: jax.Array, key: jax.Array) -> Outcome:
            timestep, reward, terminated, truncated, info = self.step_one(state, action, key)
            return Outcome(
                self._steady(timestep),
                jnp.asarray(reward, jnp.float32).reshape(()),
                jnp.asarray(terminated, bool).reshape(()),
                jnp.asarray(truncated, bool).reshape(()),
                info,
            )

        count = len(action)
        action = self.task.spaces.scale_flat(action)
        rewritten = with_short_loops_unrolled(rewrites.with_selects(one))
        vmap = batch_last.vmap if self.task.short_vectors and cpu.is_tuned() else jax.vmap
        timestep, reward, terminated, truncated, info = vmap(rewritten)(
            now.state, action, jax.random.split(key, count)
        )
        # A step that is not finite is cut out: the episode is truncated where it stood.
        broken = ~jnp.isfinite(reward)
        for x in jax.tree.leaves(timestep.obs):
            if jnp.issubdtype(x.dtype, jnp.floating):
                broken |= ~jnp.isfinite(x).reshape(count, -1).all(axis=1)
        obs, mask = where(broken, (now.obs, now.mask), (timestep.obs, timestep.mask))
        reward = jnp.where(broken, 0.0, reward)
        timestep = TimeStep(timestep.state, obs, mask)
        return Stepped(timestep, reward, terminated & ~broken, truncated | broken, broken, info)


def unwrapped(timestep: TimeStep, task: Adapter) -> tuple[TimeStep, Adapter]:
    """One environment as its suite knows it: its own state, and the task as it was drawn."""
    state = timestep.state.state if isinstance(timestep.state, Timed) else timestep.state
    if isinstance(state, Drawn):
        state, task = state.state, task.with_parameters(state.parameters)
    return timestep._replace(state=state), task


class PythonVectorEnv(VectorEnv, ABC):
    """Environments that Python steps, outside the compiled program.

    They keep their own time limit, action repeat and drawn parameters. Their state is a handle on
    the whole batch, and has no row for each environment. After `reset`, one whose episode has
    ended stands still.
    """

    @abstractmethod
    def step_in_turn(
        self, first: TimeStep, now: TimeStep, action: jax.Array, index: jax.Array, is_idle: Any
    ) -> tuple[Stepped, TimeStep]:
        """Like `advance`, for one instance that plays in turn the episodes that `reset` began.

        This is how they are played if `step` says that they are `lost`. `first` is what `reset`
        gave, and `index` the episode that is being played: at -1, the step only begins the first.
        """

    @abstractmethod
    def open(self, key: jax.Array, count: int) -> TimeStep:
        """Like `reset`, for environments that will `advance`."""

    @abstractmethod
    def advance(self, now: TimeStep, action: jax.Array, key: jax.Array) -> tuple[Stepped, TimeStep]:
        """A step, and where each stands after it: at a new start, if its episode ended."""
