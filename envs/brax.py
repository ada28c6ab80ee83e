"""brax's tasks, and users' subclasses of its `Env`."""

import contextlib
import copy
import dataclasses
import importlib
import io
import math
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from scanrl._core.adapting import Page, construct, converted_params
from scanrl._core.errors import InputError, import_extra
from scanrl._core.settings import MAX_INT32, EnvConfig
from scanrl._core.spaces import Spaces, box_spaces, leaves_of
from scanrl._core.task import Outcome, Snapshot, Task

PACKAGES, EXTRA = ("brax",), "brax"
REFUSED = {"swimmer": "swimmer does not run in brax 0.14 itself. gymnax has Swimmer-misc."}
_TIME_LIMIT = 1000  # as in brax's trainers
# Listed here because importing brax takes seconds, and a misspelt task should be caught sooner.
_TASKS = (
    "ant fast halfcheetah hopper humanoid humanoidstandup inverted_double_pendulum "
    "inverted_pendulum pusher reacher walker2d"
)


def _envs() -> Any:
    with contextlib.redirect_stdout(io.StringIO()):  # it prints about optional GPU libraries
        return import_extra("brax.envs", "brax")


def tasks() -> list[str]:
    registered = _envs()._envs if "brax.envs" in sys.modules else ()
    return sorted({*_TASKS.split(), *registered} - REFUSED.keys())


def base_class() -> type:
    return _envs().Env


def make(config: EnvConfig, user_class: type | None) -> Task:
    factory = user_class or _envs()._envs[config.task]
    import_extra("mujoco", "brax").set_mju_user_warning(warnings.warn)  # or it writes a log file
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Brax System, piplines")
        return BraxTask(construct(factory, config.env_kwargs), config)


class BraxTask(Task):
    _drawn: Any = None  # the physics system of one episode

    def __init__(self, env: Any, config: EnvConfig) -> None:
        self.env, self.is_own = env, not type(env).__module__.startswith("brax.")
        self.max_episode_steps = config.max_episode_steps or _TIME_LIMIT
        self.short_vectors = getattr(env, "backend", None) in ("positional", "spring")
        if config.init_params:
            _set_params(env.unwrapped, config.init_params)
        for wrapper in _wrappers(env):
            self._take_over(wrapper, config)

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
            self.warn(
                "it restarts episodes as an AutoResetWrapper, so a truncated one is valued from "
                "its first observation, not its last. Subclass brax's Wrapper instead."
            )

    def find_spaces(self, first: Snapshot) -> Spaces:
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

    def with_parameters(self, drawn: Mapping[str, jax.Array]) -> Task:
        task = copy.copy(self)
        task._drawn = _changed(self.env.unwrapped.sys, drawn)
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
        # By default an accelerator multiplies matrices with 10 bits or fewer, which is enough for
        # networks, but changes the physics.
        with jax.default_matmul_precision("highest"), self._physics():
            state = getattr(self.env, method)(*args)
        if not all(hasattr(state, name) for name in ("obs", "reward", "done")):
            kind = type(state).__name__
            raise InputError(f"{self.origin(method)} returns a {kind}. Return brax's State.")
        return state

    def reset(self, key: jax.Array) -> Snapshot:
        state = self._run("reset", key)
        return Snapshot(state, state.obs, None)

    def step(self, state: Any, action: jax.Array, key: jax.Array) -> Outcome:
        state = self._run("step", state, action)
        reward = state.reward
        for name in ("q", "qd"):  # physics can go NaN in a part that is not observed
            if hasattr(state.pipeline_state, name):
                sound = jnp.isfinite(getattr(state.pipeline_state, name)).all()
                reward = jnp.where(sound, reward, jnp.nan)
        moment, info = Snapshot(state, state.obs, None), getattr(state, "info", None)
        cut = info.get("truncation") if isinstance(info, Mapping) else None
        info = {
            name: x
            for part in (info, getattr(state, "metrics", None))
            for name, x in (part.items() if isinstance(part, Mapping) else ())
        }
        if cut is None:
            return Outcome(moment, reward, state.done, info=info)
        truncated = jnp.logical_and(state.done, cut)  # how brax marks a `done` that is only a cut
        return Outcome(moment, reward, jnp.logical_and(state.done, ~truncated), truncated, info)


def _wrappers(env: Any) -> Iterator[Any]:
    while isinstance(env, _envs().Wrapper):
        yield env
        env = env.env


def _inner(wrapper: Any, method: str) -> Any:
    return lambda *args: getattr(wrapper.env, method)(*args)


def _set_params(env: Any, overrides: dict[str, Any]) -> None:
    """Override fields of the physics system, by dotted name: `gravity`, `opt.timestep`."""
    if not hasattr(env, "sys"):
        raise InputError("it has no physics system for init_params to change. Use env_kwargs.")
    env.sys = _changed(env.sys, converted_params(overrides, _numeric_fields(env.sys, "")))


def _changed(system: Any, values: Mapping[str, Any]) -> Any:
    if "gravity" in values:
        values = {**values, "opt.gravity": values["gravity"]}  # where the mjx pipeline reads it
    return system.tree_replace(values)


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
    return Page(_viewer, "The page loads brax's viewer from a CDN, so it needs a network.")


def _viewer(moments: Iterable[Snapshot], task: BraxTask) -> str | None:
    if not hasattr(task.env, "sys"):
        return None
    # The viewer reads only the links' places.
    poses = [SimpleNamespace(x=jax.device_get(m.state.pipeline_state.x)) for m in moments]
    system = task.env.sys.tree_replace({"opt.timestep": task.env.dt})  # so it plays in real time
    return importlib.import_module("brax.io.html").render(system, poses, "100vh", colab=False)
