"""Checking a task once, before it is used: reset and step against each other and its spaces.

The checks read the shapes of the programs that training will run, so they cost no trace.
"""

import math
import random
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from scanrl._core.env.adapter import Adapter, Outcome, TimeStep
from scanrl._core.env.spaces import MASK_KEY, Leaf, Spaces, best_choices, legal, plain
from scanrl._core.env.team import TRUNCATED
from scanrl._core.errors import InputError
from scanrl._core.options.settings import REVISION
from scanrl._core.trees import by_path, cast, is_key
from scanrl._speed.tracing import Once, retracing
from scanrl._tasks.operations import computation, negates_integers

_RETRACES = 4  # a drawn number may come out the same by chance
_TRIALS = 256  # first steps that are played, to see whether a time limit of 1 is meant
IS_CHECKING = ContextVar("is_checking", default=False)  # `scanrl check` then shows the difference
AS_BEFORE = "This run goes on as it was trained, but a new one would"


class Validated(NamedTuple):
    reset: Callable[..., TimeStep]
    step: Callable[[Any, jax.Array, jax.Array], Outcome]  # of an action from `Spaces.scale_flat`
    state: Any  # the shapes and dtypes that hold the states of both
    validator: "Validator"
    restart: Callable[[Any, Any], TimeStep]  # only if the task `restarts`


class Stored(NamedTuple):
    """Of a run that has already trained on a task."""

    spaces: Spaces
    has_new_parameters: bool  # as when `scanrl eval` changes them
    validator: type["Validator"]


def in_float32() -> AbstractContextManager[None]:
    """For a task's own arithmetic. By default a GPU multiplies in TF32, and a TPU in bfloat16."""
    return jax.default_matmul_precision("highest")


def validate(task: Adapter, run: Stored | None = None, info: Collection[str] = ()) -> Validated:
    """Settle `task.spaces` and add to `task.warnings`, or raise `InputError`.

    For a stored `run`, whatever once ran is let in, and read as that run read it.
    Of a step's info, only the names in `info` are kept.
    """
    stored, kind = (run.spaces, run.validator) if run else (None, Validator)
    before = python_state(task.env) if task.is_own else {}
    try:
        validated = kind(task, stored, info, lambda key: key).run()
    except Exception as error:
        try:  # it may be written for `jax.random.PRNGKey`, whose keys are pairs of integers
            validated = kind(task, stored, info, jax.random.key_data).run()
        except Exception as other:
            if isinstance(other, InputError) and not isinstance(error, InputError):
                raise  # it got further with those
            raise error from error.__cause__
    now = python_state(task.env) if task.is_own else {}
    for name in (name for name, x in now.items() if before.get(name, x) != x):
        why = (
            f"{task.origin('reset')} or {task.origin('step')} changes {name}. Their Python runs "
            "only once, so every episode sees the same values. Keep what changes in the state, "
            "and draw random numbers from the key."
        )
        if IS_CHECKING.get():
            task.warn(why)
        elif validated.validator.depends_on(name.removeprefix("self."), validated.state):
            task.refuse(why)
    if task.short_limit_refusal and not _ends_at_once(task.spaces, validated):
        task.refuse(task.short_limit_refusal)
    for why in task.refusals:
        _refuse_unless(stored, task, why)
    return validated


class Validator:
    spaces: Spaces | None = None  # once they are found
    action: jax.ShapeDtypeStruct
    kept: list[str]  # the names in a step's info that `info` chooses, once that has been traced
    _widened = ""  # what to say of a boolean in the state that is held as an integer

    def __init__(
        self,
        task: Adapter,
        stored: Spaces | None,
        info: Collection[str],
        keyed: Callable[[Any], Any],
    ) -> None:
        self.task, self.stored, self.info, self.keyed = task, stored, info, keyed
        self.reset = Once(lambda key: self.reset_of(task, key))
        self.step = Once(lambda *args: self.step_of(task, *args))
        self.restart = Once(lambda *args: self.restart_of(task, *args))

    def reset_of(self, task: Adapter, key: jax.Array) -> TimeStep:
        """The reset of this task, or of one like it with other parameters."""
        with in_float32():
            return self._plain(task.reset(self.keyed(key)))

    def step_of(self, task: Adapter, state: Any, action: jax.Array, key: jax.Array) -> Outcome:
        assert self.spaces
        with in_float32():
            outcome = task.step(state, self.spaces.nested(action), self.keyed(key))
        info = task.kept_info(outcome.info, self.info)
        self.kept = [name for name in info if name != TRUNCATED]
        return outcome._replace(timestep=self._plain(outcome.timestep), info=info)

    def restart_of(self, task: Adapter, ended: Any, start: Any) -> TimeStep:
        with in_float32():
            return self._plain(task.restart(ended, start))

    def depends_on(self, name: str, state: Any) -> bool:
        """Whether its program changes as this attribute or generator goes on changing."""

        def traced() -> Any:
            def both(state: Any, action: jax.Array, key: jax.Array) -> Any:
                return self.reset_of(self.task, key), self.step_of(self.task, state, action, key)

            key = jax.eval_shape(jax.random.key, 0)
            with retracing():
                return computation(both, state, self.action, key)

        first, own = traced(), getattr(self.task.env, "__dict__", {})
        if any(traced() != first for _ in range(_RETRACES)):
            return True
        if not isinstance(value := own.get(name), int | float):
            return False
        try:  # a counter may matter only once it is far higher or lower
            for shift in (10**6, -(10**6)):
                own[name] = value + shift
                if traced() != first:
                    return True
            return False
        except Exception:
            return True
        finally:
            own[name] = value

    def _plain(self, timestep: TimeStep) -> TimeStep:
        obs = plain(timestep.obs)
        mask: Any = timestep.mask
        if self.spaces and mask is None and self.spaces.mask_in_obs and MASK_KEY in obs:
            mask = self.spaces.mask_of(obs)
        mask = self.spaces.flat_mask(mask) if self.spaces else mask
        is_float = hasattr(mask, "dtype") and jnp.issubdtype(mask.dtype, jnp.floating)
        return TimeStep(timestep.state, obs, legal(mask) if is_float and self.spaces else mask)

    def run(self) -> Validated:
        task, key = self.task, jax.eval_shape(jax.random.key, 0)
        first = self.reset.shapes(key)
        self._check_observation(first.obs, "reset")
        revision = self.stored.revision if self.stored else REVISION
        found = replace(task.find_spaces(first), revision=revision)
        has_key = isinstance(first.obs, dict) and MASK_KEY in first.obs
        if has_key and revision and found.discrete and first.mask is None:
            found = replace(found, masked=True, mask_in_obs=True)
        self.spaces = found
        self._check_actions(found)
        if found.masked:  # only now can the mask be read
            nested = self.reset
            self.reset = Once(lambda key: self._plain(nested(key)))
            first = self.reset.shapes(key)
        self._check_mask(found, first.mask, "reset")
        self._compare("observation", found.observation, first.obs, "its spaces", "reset")
        earlier = self.trained_spaces(found)
        state, outcome = self._settle_state(earlier or found, first, key)
        if self._widened and negates_integers(self.step, state, self.action, key):
            task.refuse(self._widened)

        seen = jax.tree.map(_wider_leaf, found.observation, first.obs, outcome.timestep.obs)
        found = replace(found, observation=seen, checked=True)
        task.spaces = earlier or found
        if task.spaces != found:
            task.warn(
                f"its spaces were misread when this run began. {AS_BEFORE} differ in "
                f"{task.spaces.difference(found)}."
            )
        elif found.action_dtype != "float32":
            task.warn(
                "its Box holds whole numbers, so the algorithm's continuous actions are rounded. "
                "Declare a float Box if they are not meant to be, or a Discrete for plain choices."
            )
        return Validated(self.reset, self.step, state, self, self.restart)

    def _settle_state(self, spaces: Spaces, first: TimeStep, key: Any) -> tuple[Any, Outcome]:
        """The shapes of a state that can go round a loop, and of a step from it."""
        dtype = "int32" if spaces.discrete else spaces.action_dtype
        shape = (len(spaces.choices),) if spaces.choices else spaces.action_shape
        self.action = jax.ShapeDtypeStruct(shape, dtype)

        def step(state: Any) -> Outcome:
            outcome = self.step.shapes(state, self.action, key)
            self._check_outcome(spaces, first, outcome)
            return outcome

        def following(state: Any) -> Any:
            after = step(state).timestep.state
            if not self.task.restarts:
                return after
            again = self.restart.shapes(state, state)
            self._compare("observation", first.obs, again.obs, "reset", "restart")
            self._compare("state", first.state, again.state, "reset", "restart")
            return (*wider_state(after, again.state), after)[0]

        state = self.settled_state(first.state, following)
        return state, step(state)

    def settled_state(self, state: Any, stepped: Callable[[Any], Any]) -> Any:
        """A reset often writes 0 where a step writes 0.5, and one new dtype may change another."""
        state = jax.tree.map(_strong, state)
        while wider := wider_state(state, stepped(state)):
            (state,) = wider
        return state

    def trained_spaces(self, found: Spaces) -> Spaces | None:
        """The spaces of a stored run, if they are another reading of this task than `found`."""
        return None

    def _check_outcome(self, spaces: Spaces, first: TimeStep, outcome: Outcome) -> None:
        step = self.task.origin("step")
        values = (outcome.reward, outcome.terminated, outcome.truncated)
        fixes = ("Sum its parts.", "Combine them with any() or all().", "Combine them with any().")
        for name, value, fix in zip(("reward", "done", "truncated"), values, fixes, strict=True):
            self._check_real(value, name, "step")
            if value.size != 1:
                raise InputError(
                    f"{step} gives a {name} of shape {value.shape}, and it must be one number, "
                    f"of shape (). {fix}"
                )
        if outcome.reward.dtype == bool and jnp.issubdtype(outcome.terminated.dtype, jnp.floating):
            self.task.warn(f"{step} gives a boolean reward and a float done. Are they swapped?")
        self._check_observation(outcome.timestep.obs, "step")
        self._compare("observation", first.obs, outcome.timestep.obs, "reset", "step")
        self._compare("state", first.state, outcome.timestep.state, "reset", "step")
        self._check_mask(spaces, outcome.timestep.mask, "step")

    def _check_observation(self, obs: Any, role: str) -> None:
        for path, x in (by_path(obs, "observation") or {"observation": None}).items():
            self._check_real(x, path, role)

    def _check_real(self, x: Any, name: str, role: str) -> None:
        is_array = hasattr(x, "dtype")
        if is_array and not (is_key(x) or jnp.issubdtype(x.dtype, jnp.complexfloating)):
            return
        kind = "nothing" if x is None else f"a {x.dtype if is_array else type(x).__name__}"
        why = f"{self.task.origin(role)} gives {kind} as its {name}. Give a real number or array."
        _refuse_unless(self.stored if is_array else None, self.task, why)

    def _check_actions(self, spaces: Spaces) -> None:
        space = self.task.origin("action_space")
        if spaces.num_actions < 1:
            raise InputError(f"{space} has no actions. Give it one or more.")
        if not spaces.discrete and np.any(np.greater(*spaces.action_bounds())):
            why = f"{space} has no action from low {spaces.low} to high {spaces.high}."
            _refuse_unless(self.stored, self.task, f"{why} Put the lower bound first.")

    def _check_mask(self, spaces: Spaces, mask: Any, role: str) -> None:
        name = self.task.origin("action_mask")
        if mask is None and not spaces.masked:
            return
        if not spaces.discrete:
            raise InputError(f"it has an {name}, but only discrete actions can be masked.")
        if getattr(mask, "shape", None) != (spaces.num_actions,):
            raise InputError(
                f"its {name} has shape {getattr(mask, 'shape', None)} after {role}, not "
                f"{(spaces.num_actions,)}. Return one boolean for each of its "
                f"{spaces.num_actions} actions."
            )

    def _compare(self, name: str, first: Any, second: Any, one: str, other: str) -> None:
        one, other = self.task.origin(one), self.task.origin(other)
        ours, theirs = by_path(first, name), by_path(second, name)
        if not same_parts(first, second):
            raise InputError(
                f"{one} gives {_parts(name, first, ours, theirs)}, but {other} gives "
                f"{_parts(name, second, theirs, ours)}. Give the same parts from both."
            )
        for (path, a), b in zip(ours.items(), theirs.values(), strict=True):
            both = f"{path} has shape {a.shape} from {one}, but {b.shape} from {other}."
            why = f"{both} Give it one shape."
            if math.prod(a.shape) != math.prod(b.shape):
                raise InputError(why)
            if [n for n in a.shape if n != 1] != [n for n in b.shape if n != 1]:
                _refuse_unless(self.stored, self.task, why)
            elif a.shape != b.shape and name == "observation":
                self.task.warn(f"{both} The first is used.")
            if name == "state" and b.dtype == bool and jnp.issubdtype(a.dtype, jnp.integer):
                self._widened = (
                    f"{path} is an integer from {one}, but a boolean from {other}. It is held as "
                    "an integer, which `~` does not negate. Start it as False or True."
                )
            if a.dtype != b.dtype and (is_key(a) or is_key(b)):
                raise InputError(
                    f"{path} is {a.dtype} from {one}, but {b.dtype} from {other}. Give it one type."
                )


def _refuse_unless(stored: Spaces | None, task: Adapter, why: str) -> None:
    if stored is None:
        raise InputError(why)
    task.warn(f"{why} {AS_BEFORE} be refused.")


def same_parts(first: Any, second: Any) -> bool:
    structure: Any = jax.tree.structure(first)
    return structure == jax.tree.structure(second)


def _parts(name: str, tree: Any, ours: dict[str, Any], theirs: dict[str, Any]) -> str:
    """What one tree has that the other lacks."""
    if extra := [f"{path} of shape {x.shape}" for path, x in ours.items() if path not in theirs]:
        return ", ".join([*extra[:4], "..."] if extra[4:] else extra)
    if ours.keys() != theirs.keys():
        return f"no {next(path for path in theirs if path not in ours)}"
    return f"the {name} as {jax.tree.structure(tree)}"


def _strong(x: Any, dtype: Any = None) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype if dtype is None else dtype)


def _holding(a: Any, b: Any) -> Any:
    """A dtype for the values of both."""
    if a == b:
        return a
    dtype = jax.dtypes.canonicalize_dtype(jnp.promote_types(a, b))
    widest = max((x.itemsize for x in (a, b) if jnp.issubdtype(x, jnp.integer)), default=0)
    if jnp.issubdtype(dtype, jnp.floating) and widest >= dtype.itemsize:
        return jnp.promote_types(dtype, jnp.float32)  # float16 would round int32's values
    return dtype


def _wider_leaf(leaf: Leaf, first: Any, second: Any) -> Leaf:
    dtype = _holding(_holding(jnp.dtype(leaf.dtype), first.dtype), second.dtype)
    return replace(leaf, dtype=dtype.name)


def wider_state(before: Any, after: Any) -> tuple[Any, ...]:
    """In a tuple, the shapes that hold both; or nothing, if `before` does."""
    wider = jax.tree.map(lambda x, y: _strong(x, _holding(x.dtype, y.dtype)), before, after)
    pairs = zip(jax.tree.leaves(wider), jax.tree.leaves(before), strict=True)
    return () if all(x.dtype == y.dtype for x, y in pairs) else (wider,)


def python_state(env: Any) -> dict[str, Any]:
    """What Python code may change as it is traced, by the name that the user knows."""
    found: dict[str, Any] = {"Python's random generator": random.getstate()}
    generators = {"NumPy's random generator": np.random}
    for name, value in getattr(env, "__dict__", {}).items():
        if isinstance(value, np.random.RandomState):
            generators[f"self.{name}"] = value  # type: ignore[assignment]
        elif isinstance(value, np.random.Generator):
            found[f"self.{name}"] = str(value.bit_generator.state)
        elif isinstance(value, random.Random):
            found[f"self.{name}"] = value.getstate()
        elif isinstance(value, int | float):
            found[f"self.{name}"] = repr(value)
    for name, generator in generators.items():
        _, words, *rest = generator.get_state()
        found[name] = (np.asarray(words).tobytes(), rest)
    return found


def _ends_at_once(spaces: Spaces, task: Validated) -> bool:
    """Whether every episode that is tried really ends on its first step."""

    def ends(key: jax.Array) -> jax.Array:
        reset_key, act_key, step_key = jax.random.split(key, 3)
        state, _, mask = task.reset(reset_key)
        action = jax.random.uniform(act_key, (spaces.num_actions,), jnp.float32, -1, 1)
        if spaces.discrete:
            action = best_choices(spaces, action if mask is None else jnp.where(mask, action, -2))
        state = jax.tree.map(cast, task.state, state)
        return task.step(state, spaces.scale_flat(action), step_key).terminated

    keys = jax.random.split(jax.random.key(0), _TRIALS)
    return bool(jax.jit(jax.vmap(ends))(keys).all())
