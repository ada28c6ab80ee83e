"""brax's tasks, and users' subclasses of its `Env`."""

import contextlib
import copy
import dataclasses
import functools
import importlib
import inspect
import io
import math
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from scanrl.envs import _actuators, _camera, _mjx
from scanrl.suite import (
    MAX_INT32,
    Adapter,
    EnvConfig,
    InputError,
    Outcome,
    Page,
    Scene,
    Spaces,
    TimeStep,
    box_spaces,
    construct,
    converted_params,
    import_extra,
    leaves_of,
    replaced_values,
)

PACKAGES, EXTRA = ("brax",), "brax"
REFUSED = {"swimmer": "swimmer does not run in brax 0.14 itself. gymnax has Swimmer-misc."}
_TIME_LIMIT = 1000  # as in brax's trainers
# Listed here because importing brax takes seconds, and a misspelt task should be caught sooner.
_TASKS = (
    "ant fast halfcheetah hopper humanoid humanoidstandup inverted_double_pendulum "
    "inverted_pendulum pusher reacher walker2d"
)
_SAME: tuple[Any, Any] = (lambda x: x, lambda x, _: x)
# A system holds many values twice: by MuJoCo's name, which the mjx simulator reads, and by its own,
# which the others do. Each entry has the second name, and the ways there and back.
_TWINS: dict[str, tuple[str, Any, Any]] = {
    "opt.gravity": ("gravity", *_SAME),
    "dof_damping": ("dof.damping", *_SAME),
    "dof_armature": ("dof.armature", *_SAME),
    "dof_invweight0": ("dof.invweight", *_SAME),
    "body_mass": ("link.inertia.mass", lambda x: x[1:], lambda x, old: old.at[1:].set(x)),
    "body_inertia": (
        "link.inertia.i",
        lambda x: x[1:, :, None] * np.eye(3, dtype=np.float32),
        lambda x, old: old.at[1:].set(x.diagonal(0, 1, 2)),
    ),
    "body_invweight0": ("link.invweight", lambda x: x[1:, 0], lambda x, old: old.at[1:, 0].set(x)),
    "actuator_gear": ("actuator.gear", lambda x: x[:, 0], lambda x, old: old.at[:, 0].set(x)),
}


def _envs() -> Any:
    with contextlib.redirect_stdout(io.StringIO()):  # it prints about optional GPU libraries
        return import_extra("brax.envs", "brax")


def tasks() -> list[str]:
    registered = _envs()._envs if "brax.envs" in sys.modules else ()
    return sorted({*_TASKS.split(), *registered} - REFUSED.keys())


def base_class() -> type:
    return _envs().Env


def make(config: EnvConfig, user_class: type | None) -> Adapter:
    factory = user_class or _envs()._envs[config.task]
    import_extra("mujoco", "brax").set_mju_user_warning(warnings.warn)  # or it writes a log file
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Brax System, piplines")
        return BraxTask(construct(factory, config.env_kwargs), config)


class BraxTask(Adapter):
    is_physics, certain = True, ("gravity", "opt.gravity", "opt.timestep")
    _drawn: Any = None  # the physics system of one episode

    def __init__(self, env: Any, config: EnvConfig) -> None:
        self.env, self.is_own = env, not type(env).__module__.startswith("brax.")
        self.max_episode_steps = config.max_episode_steps or _TIME_LIMIT
        self.short_vectors = getattr(env, "backend", None) in ("positional", "spring")
        self._is_old = config.revision < 1
        self._mends_falls = config.revision >= 2
        reads_time_out = self._mends_falls or (not self._is_old and _read_time_out_in_0_3(env))
        self._cuts = ("truncation", "time_out") if reads_time_out else ("truncation",)
        if config.init_params:
            self._set_params(config.init_params)
        for wrapper in _wrappers(env):
            self._take_over(wrapper, config)

    def _set_params(self, overrides: dict[str, Any]) -> None:
        """Override fields of the physics system, by dotted name: `gravity`, `opt.timestep`."""
        env = self.env.unwrapped
        if not hasattr(env, "sys"):
            raise InputError("it has no physics system for init_params to change. Use env_kwargs.")
        given = converted_params(overrides, self.parameters())
        self.replaced = replaced_values(given, self.parameters())
        env.sys = self._changed(given | self.derived(given))

    def simulator(self) -> dict[str, Any]:
        system: Any = getattr(self.env.unwrapped, "sys", None)
        if getattr(system, "mj_model", None) is None:
            return {}
        return _actuators.description(system.mj_model, round(float(self.env.dt), 7), system)

    def _changed(self, values: Mapping[str, Any]) -> Any:
        system, (values, fields) = self.env.unwrapped.sys, _mjx.split(values)
        for theirs, (own, to_own, to_theirs) in _TWINS.items():
            if own in values and (own == "gravity" or not self._is_old):
                fields[theirs] = to_theirs(values[own], getattr(system, theirs, None))
            if theirs in values | fields and own not in values and not self._is_old:
                fields[own] = to_own((values | fields)[theirs])
        return system.tree_replace(fields | values)

    @functools.cached_property
    def _constants(self) -> _mjx.Constants:
        return _mjx.Constants(self.env.unwrapped.sys.mj_model)

    def derived(self, drawn: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        sources = {*_mjx.SOURCES, *(_TWINS[name][0] for name in _mjx.SOURCES)}
        if self._is_old or not sources & drawn.keys() or self.env.unwrapped.sys.mj_model is None:
            return {}
        return self._constants.of(self._changed(drawn))

    def _take_over(self, wrapper: Any, config: EnvConfig) -> None:
        """The harness batches, restarts and cuts episodes, so brax's wrappers need not."""
        training = _envs().training
        if isinstance(wrapper, training.EpisodeWrapper) and not config.max_episode_steps:
            steps = math.ceil(wrapper.episode_length / wrapper.action_repeat)
            self.max_episode_steps = max(self.max_episode_steps, min(steps, MAX_INT32))
            self.unchecked_limit = _TIME_LIMIT
        if type(wrapper).step is training.VmapWrapper.step:
            wrapper.reset, wrapper.step = _inner(wrapper, "reset"), _inner(wrapper, "step")
        elif type(wrapper).step is training.AutoResetWrapper.step:
            wrapper.step = _inner(wrapper, "step")  # its own drops the last observation
        elif isinstance(wrapper, training.AutoResetWrapper):
            self.refuse(
                "it restarts episodes as an AutoResetWrapper, so a truncated one would be valued "
                "from its first observation, not its last. Subclass brax's Wrapper instead."
            )

    def find_spaces(self, first: TimeStep) -> Spaces:
        leaves, env = leaves_of(first.obs), self.env
        # Unless it is the user's own, this property would reset the environment to find out.
        owner = next(cls for cls in type(env).__mro__ if "observation_size" in vars(cls))
        if not owner.__module__.startswith("brax.") and hasattr(leaves, "shape"):
            with contextlib.suppress(Exception):  # brax steps it without asking
                size = env.observation_size
                if isinstance(size, int) and size not in (
                    math.prod(leaves.shape),
                    *leaves.shape[-1:],
                ):
                    self.warn(
                        f"its observation has shape {leaves.shape}, but "
                        f"{self.origin('observation_size')} is {size}. What is returned is used."
                    )
        return box_spaces(leaves, -1.0, 1.0, (int(env.action_size),))

    def parameters(self) -> Mapping[str, Any]:
        env = self.env.unwrapped
        return _numeric_fields(env.sys, "") if hasattr(env, "sys") else {}

    def with_parameters(self, drawn: Mapping[str, jax.Array]) -> Adapter:
        task = copy.copy(self)
        task._drawn = self._changed(drawn)
        return task

    @contextlib.contextmanager
    def _physics(self) -> Iterator[None]:
        """An environment reads its system from `self`, however deep in wrappers it lies."""
        if self._drawn is None:
            yield
            return
        env = self.env.unwrapped
        usual, env.sys = env.sys, self._drawn
        try:
            yield
        finally:
            env.sys = usual

    def _run(self, method: str, *args: Any) -> Any:
        falls = _falls_as_ends() if self._mends_falls else contextlib.nullcontext()
        # By default an accelerator multiplies matrices with 10 bits or fewer, which is enough for
        # networks, but changes the physics.
        with jax.default_matmul_precision("highest"), self._physics(), falls:
            state = getattr(self.env, method)(*args)
        if not all(hasattr(state, name) for name in ("obs", "reward", "done")):
            kind = type(state).__name__
            raise InputError(f"{self.origin(method)} returns a {kind}. Return brax's State.")
        return state

    def reset(self, key: jax.Array) -> TimeStep:
        state = self._run("reset", key)
        return TimeStep(state, state.obs, None)

    def step(self, state: Any, action: jax.Array, key: jax.Array) -> Outcome:
        state = self._run("step", state, action)
        reward = state.reward
        for name in ("q", "qd"):  # physics can go NaN in a part that is not observed
            if hasattr(state.pipeline_state, name):
                sound = jnp.isfinite(getattr(state.pipeline_state, name)).all()
                reward = jnp.where(sound, reward, jnp.nan)
        timestep, info = TimeStep(state, state.obs, None), getattr(state, "info", None)
        cuts = [info[name] for name in self._cuts if isinstance(info, Mapping) and name in info]
        info = {
            name: x
            for part in (info, getattr(state, "metrics", None))
            for name, x in (part.items() if isinstance(part, Mapping) else ())
        }
        if not cuts:
            return Outcome(timestep, reward, state.done, info=info)
        # These mark a `done` that is only a cut.
        truncated = jnp.logical_and(state.done, functools.reduce(jnp.logical_or, cuts))
        return Outcome(timestep, reward, jnp.logical_and(state.done, ~truncated), truncated, info)


def _wrappers(env: Any) -> Iterator[Any]:
    while isinstance(env, _envs().Wrapper):
        yield env
        env = env.env


def _inner(wrapper: Any, method: str) -> Any:
    return lambda *args: getattr(wrapper.env, method)(*args)


@contextlib.contextmanager
def _falls_as_ends() -> Iterator[None]:
    """brax's inverted pendulum sets `time_out` when it falls. A subclass's own marks count."""
    pendulum = _envs().inverted_pendulum.InvertedPendulum
    usual = pendulum.step

    def step(env: Any, state: Any, action: jax.Array) -> Any:
        state = usual(env, state, action)
        return state.replace(info=state.info | {"time_out": jnp.zeros_like(state.done)})

    pendulum.step = step
    try:
        yield
    finally:
        pendulum.step = usual


def _read_time_out_in_0_3(env: Any) -> bool:
    """For that release's runs: an inverted pendulum's counted only if a user's `step` named it."""
    if not isinstance(env.unwrapped, _envs().inverted_pendulum.InvertedPendulum):
        return True
    classes = (cls for layer in (*_wrappers(env), env.unwrapped) for cls in type(layer).__mro__)
    steps = (vars(cls).get("step") for cls in classes if not cls.__module__.startswith("brax."))
    sources = (inspect.getsource(step) for step in steps if inspect.isfunction(step))
    return any(re.search(r"""(?m)^[^#\n]*(["']time_out["']|\btime_out=)""", x) for x in sources)


def _numeric_fields(node: Any, prefix: str) -> dict[str, Any]:
    found = {}
    for field in dataclasses.fields(node):
        value = getattr(node, field.name)
        if dataclasses.is_dataclass(value):
            found.update(_numeric_fields(value, f"{prefix}{field.name}."))
        elif isinstance(value, jax.Array | np.ndarray | float):
            found[prefix + field.name] = value
    return found


def view(config: EnvConfig) -> Page:
    note = "The page loads brax's viewer from a CDN, so it needs a network."
    return Page(_viewer, note, Scene(_draw, lambda x: 1000 * x.env.dt * config.action_repeat, True))


def _draw(canvas: Any, timestep: TimeStep, task: BraxTask) -> None:
    if getattr(getattr(task.env, "sys", None), "mj_model", None) is None:
        raise NotImplementedError
    _camera.draw(canvas, task.env.sys.mj_model, None, {"qpos": timestep.state.pipeline_state.q})


def _viewer(timesteps: Iterable[TimeStep], task: BraxTask) -> str | None:
    if not hasattr(task.env, "sys"):
        return None
    # The viewer reads only the links' places.
    poses = [SimpleNamespace(x=jax.device_get(t.state.pipeline_state.x)) for t in timesteps]
    system = task.env.sys.tree_replace({"opt.timestep": task.env.dt})  # so it plays in real time
    return importlib.import_module("brax.io.html").render(system, poses, "100vh", colab=False)
