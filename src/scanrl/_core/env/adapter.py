"""One environment of any suite: a user's `Task`, and the `Adapter` that a suite's file makes."""

import dataclasses
import functools
import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from scanrl._core.env.info import picked
from scanrl._core.env.spaces import Bounds, Leaf, Spaces, box_spaces, kind_of, leaves_of, spaces_for
from scanrl._core.errors import InputError


class Task:
    """One environment, written in JAX, for `env.backend=custom`. scanrl batches and restarts it.

    A subclass sets `action_space` and defines `reset` and `step`. It may also define
    `action_mask(state)`, which is true where an action is legal; `render(state)`, which gives an
    RGB image; and `restart(ended, start)`, which makes the next episode's `state, obs` from the
    state that ended and a fresh one. `env.env_kwargs` are its constructor's arguments.

    Attributes:
        action_space: One of `gymnasium.spaces`.
        observation_space: Optional. With it, an index is shown one-hot, and bounds can be checked.
        max_episode_steps: The time limit, unless `env.max_episode_steps` gives one.
        num_agents: Optional. With it, the observation, mask, action and reward lead with an axis
            of agents. The spaces are one agent's. `terminated` and `truncated` are each one flag,
            or one for each agent.
        roles: Optional. Each agent's role, as in `("hunter", "hunter", "prey")`. If their spaces
            differ, make `action_space` a plain dict by role. The observation, its space, the mask
            and the action are then dicts by role too, with a row for each of a role's agents.
        params: Numbers for `env.init_params`, `env.randomize` and `env.schedule`. Read them as
            `self.params[name]` inside `reset` and `step`.
    """

    action_space: Any = None
    observation_space: Any = None
    max_episode_steps: int | None = None
    num_agents: int | None = None
    roles: Any = None
    params: Any = MappingProxyType({})

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        """Return `state, obs` for a new episode."""
        raise NotImplementedError

    def step(self, state: Any, action: Any, key: jax.Array) -> tuple[Any, ...]:
        """Return `state, obs, reward, terminated`; then, if it has them, `truncated` and `info`.

        `terminated` is a real end, and never the time limit. `info` is a dict of numbers.
        """
        raise NotImplementedError


class TimeStep(NamedTuple):
    state: Any
    obs: Any
    mask: jax.Array | None


class Outcome(NamedTuple):
    timestep: TimeStep
    reward: Any
    terminated: Any
    truncated: Any = False  # by the task's own rule; `Env` adds the time limit
    info: Any = None  # the step's numbers by name, of which `env.info` picks some


class Adapter(ABC):
    """A single environment with no time limit, no automatic reset and no action scaling.

    It sets `spaces`, or gives `find_spaces`. `validate` checks it before it is used.
    """

    spaces: Spaces
    max_episode_steps: int
    short_vectors = False  # a step is mostly sums on 3 or 4 numbers, which `batch_last` speeds up
    small_matrices = False  # it also factors those, so that only a CPU with many of it gains
    env: Any = None  # the suite's own object
    is_own = False  # whether the user wrote its class
    methods: Mapping[str, str] = MappingProxyType({})  # its names for reset, step and the like
    warnings: tuple[str, ...] = ()
    refusals: tuple[str, ...] = ()
    replaced: Mapping[str, Any] = MappingProxyType({})  # the values that `init_params` changed
    is_physics = False  # whether only stepping it shows that a parameter has an effect
    certain: Collection[str] = ()  # the parameters that need no such test
    short_limit_refusal: str | None = None  # its refusal, unless all its episodes take one step
    unchecked_limit: int | None = None  # its time limit in runs whose spaces are not `checked`
    num_agents = 0  # above 0, it has an axis of agents, as a `Task` does
    roles: tuple[str, ...] = ()  # each agent's
    declares_roles = False  # or else they are only names, unless it is `by_role`
    by_role = False  # whether its observation, mask and action are dicts by role, of any spaces
    # For a game whose `spaces` are `self_play`: the same against random play, on which it is
    # scored; and why it cannot be searched, if it has chance or hidden information.
    scored: "Adapter | None" = None
    unsearchable: str | None = None
    restarts = False  # whether `restart` carries something from one episode to the next
    # From a key to an episode's values for `with_parameters`, beside those of `env.randomize`.
    randomizer: Callable[[jax.Array], dict[str, jax.Array]] | None = None
    overflow: str | None = None  # if its simulator can run out of room: what to say then

    @abstractmethod
    def reset(self, key: jax.Array) -> TimeStep: ...

    @abstractmethod
    def step(self, state: Any, action: Any, key: jax.Array) -> Outcome:
        """The action is in the task's own form, as `Spaces.scale` gives it."""

    def restart(self, ended: Any, start: Any) -> TimeStep:
        """The start of an episode, from the state in which the last one ended and a fresh one."""
        raise NotImplementedError

    def player(self, state: Any) -> jax.Array:
        """In self-play, who is to move. A step's reward is the mover's, and the other's loss."""
        raise NotImplementedError

    def game_state(self, state: Any) -> Any:
        """Against an opponent, the state that the same game has in self-play."""
        raise NotImplementedError

    def simulator(self) -> dict[str, Any]:
        """For a robot: its `control_period` in seconds, and its `actuators`, as plain data."""
        return {}

    def own_memory(self) -> int:
        """The bytes that its simulator takes on a GPU for each environment, outside XLA's pool."""
        return 0

    def has_overflowed(self, states: Any) -> jax.Array:
        """For a task with an `overflow`: whether each of some states [N] is wrong for that."""
        raise NotImplementedError

    def find_spaces(self, first: TimeStep) -> Spaces:
        """Its spaces, given the shapes that `reset` returns."""
        return self.spaces

    def find_role_spaces(self, role: str, first: TimeStep) -> Spaces:
        """If it is `by_role`: one role's spaces, given the shapes of one of its agents."""
        raise NotImplementedError

    def kept_info(self, info: Any, names: Collection[str]) -> dict[str, jax.Array]:
        """What the harness keeps of a step's info, given the names in `env.info`."""
        return picked(info, names, self.origin("step")) if names else {}

    def parameters(self) -> Mapping[str, Any]:
        """What may be drawn or scheduled, by name, each with its present value."""
        return {}

    def derived(self, drawn: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        """Values that follow from `drawn`, and are too dear to work out at each step."""
        return {}

    def with_parameters(self, drawn: Mapping[str, jax.Array]) -> "Adapter":
        """This task with other values, which are traced, for some `parameters` and `derived`."""
        raise NotImplementedError

    def declared_bounds(self) -> Any:
        """None, or a tree like `spaces.observation` in which each leaf is `Bounds` or None."""
        return None

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings = (*self.warnings, message)

    def refuse(self, message: str) -> None:
        """Give a reason to refuse it. A run that has already trained on it goes on."""
        if message not in self.refusals:
            self.refusals = (*self.refusals, message)

    def origin(self, role: str) -> str:
        """The name of the method that has this role, with the line where it is written."""
        name = self.methods.get(role, role)
        method = inspect.getattr_static(self.env, name, None)
        code = getattr(inspect.unwrap(getattr(method, "fget", method)), "__code__", None)  # type: ignore[arg-type]
        if code is None:
            return name
        return f"{name} (line {code.co_firstlineno} of {Path(code.co_filename).name})"


class StubTask(Adapter):
    """A task with the given spaces and no dynamics: enough to rebuild a saved policy."""

    def __init__(self, spaces: Spaces, max_episode_steps: int, info: Iterable[str] = ()) -> None:
        self.spaces, self.max_episode_steps = spaces, max_episode_steps
        self._info, self.num_agents = dict.fromkeys(info, 0.0), spaces.num_agents
        self._lead = (self.num_agents,) if self.num_agents else ()
        self.roles, self.declares_roles = spaces.roles, bool(spaces.distinct_roles)

    def reset(self, key: jax.Array) -> TimeStep:
        spaces, lead = self.spaces, self._lead
        obs = jax.tree.map(lambda x: jnp.zeros(lead + x.shape, x.dtype), spaces.observation)
        mask = jnp.ones((*lead, spaces.num_actions), bool) if spaces.masked else None
        return TimeStep(None, obs, mask)

    def step(self, state: Any, action: jax.Array, key: jax.Array) -> Outcome:
        return Outcome(self.reset(key), jnp.zeros(self._lead), False, info=self._info)


class DeclaringAdapter(Adapter):
    """Each space is an attribute of `env`, or a method that may take `params`."""

    params: Any = None
    binary = False  # whether its observations hold only 0 and 1

    def _is(self, space: Any, kind: str) -> bool:
        return kind_of(space) == kind

    def find_spaces(self, first: TimeStep) -> Spaces:
        """Shapes and dtypes come from a real observation, as several tasks declare wrong ones."""

        def describe(leaf: Leaf, space: Any) -> Leaf:
            if not (self._is(space, "Discrete") and leaf.shape == ()):
                return dataclasses.replace(leaf, binary=self.binary)
            return dataclasses.replace(leaf, categories=int(space.n), start=_start(space))

        leaves, masked = leaves_of(first.obs), first.mask is not None
        if self.is_own:
            self._compare(leaves)
        observation = jax.tree.map(describe, leaves, _declared(leaves, self.observation_space))
        action, origin = self._space("action_space"), self.origin("action_space")
        if self._is(action, "Discrete"):
            return Spaces(observation, int(action.n), masked, action_start=_start(action))
        if any(self._is(action, x) for x in ("MultiDiscrete", "MultiBinary", "Tuple", "Dict")):
            return spaces_for(observation, action, masked)
        if not self._is(action, "Box"):
            kind = f"{type(action).__module__.split('.')[0]}'s {type(action).__name__}"
            raise InputError(
                f"{origin} gives {'None' if action is None else kind}. "
                "Use a Discrete or a Box, a MultiDiscrete or a MultiBinary, or a Tuple or Dict of "
                "them, as gymnasium.spaces has them."
            )
        is_whole = np.dtype(action.dtype or float).kind in "iub"
        dtype = jax.dtypes.canonicalize_dtype(action.dtype).name if is_whole else "float32"
        return box_spaces(observation, *self._box(action), dtype)

    def _compare(self, leaves: Any) -> None:
        origin = self.origin("observation_space")

        def compare(path: Any, leaf: Leaf, space: Any) -> None:
            if self.observation_space is None or _shape(space) == leaf.shape:
                return
            said = "no such array" if _shape(space) is None else f"shape {_shape(space)}"
            self.warn(
                f"observation{jax.tree_util.keystr(path)} has shape {leaf.shape}, but {origin} "
                f"declares {said}. What is returned is used."
            )

        jax.tree.map_with_path(compare, leaves, _declared(leaves, self.observation_space))

    def declared_bounds(self) -> Any:
        def bounds(leaf: Leaf, space: Any) -> Bounds | None:
            if self._is(space, "Box") and _fits(space, leaf.shape):
                return Bounds(np.asarray(space.low), np.asarray(space.high))
            return None

        leaves = self.spaces.observation
        return jax.tree.map(bounds, leaves, _declared(leaves, self.observation_space))

    @functools.cached_property
    def observation_space(self) -> Any:
        try:
            return self._space("observation_space")
        except NotImplementedError:
            return None
        except Exception as error:  # its suite may never ask for it
            self.warn(
                f"{self.origin('observation_space')} raised {error!r}, so it is left unread: "
                "an index is not shown one-hot."
            )
            return None

    def _space(self, name: str) -> Any:
        space = getattr(self.env, name)
        if not callable(space):
            return space
        return space(self.params) if inspect.signature(space).parameters else space()

    def _box(self, box: Any) -> tuple[Any, Any, tuple[int, ...]]:
        """An action Box's low, high and shape. Bounds that contradict the shape overrule it."""
        shape = _shape(box)
        if shape is not None and _fits(box, shape):
            return box.low, box.high, shape
        low, high = np.broadcast_arrays(box.low, box.high)
        if shape is not None and low.size == math.prod(shape):
            return low.reshape(shape), high.reshape(shape), shape
        self.warn(
            f"{self.origin('action_space')} declares shape {shape}, but bounds of shape "
            f"{low.shape}. Actions take the shape of the bounds."
        )
        return low, high, low.shape


def _start(space: Any) -> int:
    return int(getattr(space, "start", 0))


def _shape(space: Any) -> tuple[int, ...] | None:
    try:
        return tuple(int(n) for n in np.atleast_1d(space.shape))
    except (AttributeError, TypeError, ValueError):  # it declares none that can be read
        return None


def _fits(box: Any, shape: tuple[int, ...]) -> bool:
    try:
        return np.broadcast_shapes(np.shape(box.low), np.shape(box.high), shape) == shape
    except ValueError:
        return False


def _declared(leaves: Any, space: Any) -> Any:
    """A tree like `leaves`, with the space that is declared for each, or None."""
    children: Any = getattr(space, "spaces", space)
    if isinstance(leaves, dict):
        named = {str(k): x for k, x in children.items()} if hasattr(children, "items") else {}
        return {name: _declared(x, named.get(name)) for name, x in leaves.items()}
    if isinstance(leaves, tuple):
        listed = dict(enumerate(children if isinstance(children, list | tuple) else ()))
        return tuple(_declared(x, listed.get(index)) for index, x in enumerate(leaves))
    return space
