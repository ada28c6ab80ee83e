"""A vector environment: many copies of one task, stepped together."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from scanrl._core.env.adapter import Adapter, Outcome, TimeStep
from scanrl._core.env.advice import Adviser
from scanrl._core.env.info import Rules
from scanrl._core.env.spaces import Spaces
from scanrl._core.env.states import Drawn, Timed, rescheduled
from scanrl._core.env.team import Team
from scanrl._core.env.wrapper import Delayed, ObsActionWrapper
from scanrl._core.options.settings import EnvConfig
from scanrl._core.trees import cast, where
from scanrl._speed import batch_last, cpu, rewrites
from scanrl._speed.rewrites import with_short_loops_unrolled

Schedule = Mapping[str, Callable[[jax.Array], jax.Array]]  # parameters, as functions of the step
_NONE: Mapping[str, Any] = MappingProxyType({})
_WIDE = 32  # environments, from which `batch_last` repays its compilation on `small_matrices`


class Stepped(NamedTuple):
    """One action's outcome in each of N environments, with no restart."""

    timestep: TimeStep
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    broken: jax.Array  # it was not finite, so it is cut out
    info: dict[str, jax.Array]  # [N] for each key of `env.info`
    lost: jax.Array | None = None  # cut out as a resume could not rebuild it: its episode is void
    overflowed: jax.Array | None = None  # cut out as the simulator had too little room


class Dynamics(NamedTuple):
    """One environment, in the task's own units and dtypes, but with a flat action and mask."""

    reset: Callable[..., TimeStep]  # of a key and, if it has any, the scheduled parameters
    step: Callable[[Any, jax.Array, jax.Array], Outcome]
    restart: Callable[[Any, Any], TimeStep]  # only if the task `restarts`
    state: Any  # the shapes and dtypes that hold the states of all three


class VectorEnv:
    """Any number of copies of one task, with steady dtypes and the algorithm's units."""

    info: Rules = _NONE
    schedule: Schedule = _NONE
    teacher: Adviser | None = None
    _scored: "VectorEnv | None" = None
    may_remember = False  # whether something can outlast an episode, as in a Python object

    def __init__(
        self,
        name: str,
        task: Adapter,
        num_envs: int,
        dynamics: Dynamics,
        *,
        info: Rules = _NONE,
        config: EnvConfig | None = None,
        schedule: Schedule = _NONE,
        scored: "VectorEnv | None" = None,
    ) -> None:
        """`task` has been validated, and its spaces are settled."""
        self.name, self.task, self.num_envs, self.info = name, task, num_envs, info
        self.schedule, self._scored = schedule, scored
        self._use(dynamics)
        self._connect(config)

    def with_dynamics(self, dynamics: Dynamics) -> "VectorEnv":
        changed = copy.copy(self)
        changed._use(dynamics)
        return changed

    def _use(self, dynamics: Dynamics) -> None:
        reset, step, self._restart_one, self._like = dynamics
        self.reset_one = jax.jit(lambda key, *scheduled: reset(key, *scheduled))
        self.step_one = jax.jit(lambda state, action, key: step(state, action, key))

    def _connect(self, config: EnvConfig | None) -> None:
        self.config = config
        spaces = self.task.agent_spaces if isinstance(self.task, Team) else self.task.spaces
        history = (config.history or 0) if config else spaces.history
        self.spaces: Spaces = replace(spaces, history=history)
        faults = (config.obs_noise, config.action_delay) if config else ()
        self.wrapper = ObsActionWrapper(self.spaces, *faults)

    @property
    def scored(self) -> "VectorEnv":
        """What a policy is evaluated on: itself, or in self-play, the game against random play."""
        return self._scored or self

    def shown_task(self) -> Any:
        """What an algorithm gets as `env.task`."""

    def begin(self, key: jax.Array, count: int) -> TimeStep:
        """Like `reset`, as an agent gets it."""
        return self.wrapper.begun(self.reset(key, count), key)

    def play(self, now: TimeStep, action: jax.Array, key: jax.Array) -> Stepped:
        """Like `step`, for episodes from `begin`."""
        stepped = self.step(self.wrapper.inner(now), self.wrapper.applied(now, action), key)
        return self.wrapper.after(now, action, stepped, key)

    def _steady(self, timestep: TimeStep) -> TimeStep:
        spaces = self.task.spaces
        obs = jax.tree.map(cast, spaces.observation, timestep.obs)
        mask = None if timestep.mask is None else timestep.mask.astype(bool)
        return TimeStep(jax.tree.map(cast, self._like, timestep.state), spaces.encode(obs), mask)

    def reset(self, key: jax.Array, count: int) -> TimeStep:
        return self.reset_each(jax.random.split(key, count))

    def _is_wide(self, count: int) -> bool:
        return self.task.small_matrices and count >= _WIDE and cpu.use_cpu_path()

    def reset_each(self, keys: jax.Array, *scheduled: Any, often: bool = False) -> TimeStep:
        """Without `scheduled` values, those parameters have their last ones.

        A reset that is run `often` is worth a longer compilation.
        """
        one = rewrites.with_selects(lambda key: self._steady(self.reset_one(key, *scheduled)))
        return (batch_last.vmap if often and self._is_wide(len(keys)) else jax.vmap)(one)(keys)

    def scheduled(self, steps: jax.Array) -> dict[str, jax.Array]:
        return {name: at(steps) for name, at in self.schedule.items()}

    def with_scheduled(self, states: Any, values: dict[str, jax.Array]) -> Any:
        return jax.vmap(lambda state: rescheduled(self.task, state, values))(states)

    def restart(self, ended: Any, start: Any) -> TimeStep:
        """For a task that `restarts`, from two batches of its states."""
        return jax.vmap(lambda *both: self._steady(self._restart_one(*both)))(ended, start)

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
        is_last = (self.task.short_vectors and cpu.is_tuned()) or self._is_wide(count)
        vmap = batch_last.vmap if is_last else jax.vmap
        timestep, reward, terminated, truncated, info = vmap(rewritten)(
            now.state, action, jax.random.split(key, count)
        )
        # A step that is not finite is cut out: the episode is truncated where it stood.
        broken = ~jnp.isfinite(reward)
        for x in jax.tree.leaves(timestep.obs):
            if jnp.issubdtype(x.dtype, jnp.floating):
                broken |= ~jnp.isfinite(x).reshape(count, -1).all(axis=1)
        overflowed = None
        if self.task.overflow:
            broken |= (overflowed := self.task.has_overflowed(own_state(timestep.state)))
        obs, mask = where(broken, (now.obs, now.mask), (timestep.obs, timestep.mask))
        reward = jnp.where(broken, 0.0, reward)
        timestep = TimeStep(timestep.state, obs, mask)
        ends = terminated & ~broken, truncated | broken
        return Stepped(timestep, reward, *ends, broken, info, overflowed=overflowed)


def own_state(state: Any) -> Any:
    """The suite's own, from inside the harness's wrappers."""
    return own_state(state.state) if isinstance(state, Delayed | Timed | Drawn) else state


def unwrapped(timestep: TimeStep, task: Adapter) -> tuple[TimeStep, Adapter]:
    """One environment as its suite knows it: its own state, and the task as it was drawn."""
    state = timestep.state.state if isinstance(timestep.state, Timed) else timestep.state
    if isinstance(state, Drawn):
        state, task = state.state, task.with_parameters(state.parameters)
    if isinstance(task, Team):
        state, task = state.state, task.inner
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
