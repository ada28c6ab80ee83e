"""MuJoCo Playground's tasks, and users' subclasses of its `MjxEnv`."""

import contextlib
import copy
import functools
import importlib
import inspect
import io
import sys
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from scanrl.envs import _actuators, _camera, _warp
from scanrl.envs._playground_parameters import Parameters, randomizer
from scanrl.suite import (
    MAX_INT32,
    Adapter,
    EnvConfig,
    InputError,
    Outcome,
    Scene,
    Spaces,
    Span,
    TimeStep,
    box_spaces,
    construct,
    converted_params,
    import_extra,
    leaves_of,
    refuse_idle,
    replaced_values,
    spans_of,
    suggest,
)

PACKAGES, EXTRA = ("playground", "mujoco", "mujoco-mjx"), "playground"
OFFERS = ("randomizer",)
DEFAULTS = {"impl": "jax"}
_TIME_LIMIT = 1000  # as in Playground's trainers
# Listed here because importing Playground takes seconds.
_CONTROL = (
    "AcrobotSwingup AcrobotSwingupSparse BallInCup CartpoleBalance CartpoleBalanceSparse "
    "CartpoleSwingup CartpoleSwingupSparse CheetahRun FingerSpin FingerTurnEasy FingerTurnHard "
    "FishSwim HopperHop HopperStand HumanoidRun HumanoidStand HumanoidWalk PendulumSwingup "
    "PointMass ReacherEasy ReacherHard SwimmerSwimmer6 WalkerRun WalkerStand WalkerWalk"
)
_ROBOTS = (
    "AeroCubeRotateZAxis AlohaHandOver AlohaSinglePegInsertion ApolloJoystickFlatTerrain "
    "BarkourJoystick BerkeleyHumanoidJoystickFlatTerrain BerkeleyHumanoidJoystickRoughTerrain "
    "G1JoystickFlatTerrain G1JoystickRoughTerrain Go1Footstand Go1Getup Go1Handstand "
    "Go1JoystickFlatTerrain Go1JoystickRoughTerrain H1InplaceGaitTracking H1JoystickGaitTracking "
    "LeapCubeReorient LeapCubeRotateZAxis Op3Joystick PandaOpenCabinet PandaPickCube "
    "PandaPickCubeCartesian PandaPickCubeOrientation PandaRobotiqPushCube SpotFlatTerrainJoystick "
    "SpotGetup SpotJoystickGaitTracking T1JoystickFlatTerrain T1JoystickRoughTerrain"
)
_DOWNLOAD = "from mujoco_playground._src import mjx_env; mjx_env.ensure_menagerie_exists()"
# Settings that only Playground's trainers read.
_NOT_OURS = {
    "action_repeat": "Use env.action_repeat.",
    "vision": "Observations from cameras are not supported.",
}
_KEPT = "AutoResetWrapper_preserve_info"  # in a state's info: what outlasts an episode


def _playground() -> Any:
    with contextlib.redirect_stdout(io.StringIO()):  # it prints about optional GPU libraries
        return import_extra("mujoco_playground", EXTRA)


def tasks() -> list[str]:
    found = {*_CONTROL.split(), *_ROBOTS.split()}
    if suite := sys.modules.get("mujoco_playground"):  # the user may have registered more
        found.update(suite.dm_control_suite.ALL_ENVS, suite.locomotion.ALL_ENVS)
        found.update(suite.manipulation.ALL_ENVS)
    return sorted(found)


def needs(name: str) -> str | None:
    return "MuJoCo Menagerie" if name in _ROBOTS.split() else None


def has_own_memory(config: EnvConfig) -> bool:
    return config.env_kwargs.get("impl") == "warp"


def host_problem(config: EnvConfig) -> str | None:
    if config.env_kwargs.get("impl") != "warp":
        return None
    return (
        "Warp builds its physics for the accelerator, so the host cannot step it. "
        "Use Double, or env.env_kwargs.impl=jax."
    )


def base_class() -> type:
    return _playground().MjxEnv


def make(config: EnvConfig, user_class: type | None) -> Adapter:
    suite = _playground()
    mujoco = import_extra("mujoco", EXTRA)
    mujoco.set_mju_user_warning(warnings.warn)  # or it writes a log file
    # Playground's reacher compares versions as text, so it takes MuJoCo 3.17 for older than 3.3,
    # and calls this method by the name that it had then.
    mujoco.MjSpec.find_body = mujoco.MjSpec.body
    if user_class:
        factory: Any = user_class
        settings = _default_config(user_class)
    elif config.task in suite.dm_control_suite.ALL_ENVS or _has_robots():
        factory = functools.partial(_load, config.task)
        settings = suite.registry.get_default_config(config.task)
    else:
        raise InputError(
            "its robot is in MuJoCo Menagerie, which has not been downloaded. With git and a "
            f'network, run this once: python -c "{_DOWNLOAD}"'
        )
    kwargs, takes = dict(config.env_kwargs), _own_arguments(user_class) if user_class else set()
    if (impl := kwargs.get("impl", DEFAULTS["impl"])) not in ("jax", "warp"):
        raise InputError(f"env_kwargs.impl is {impl!r}. Use jax or warp.")
    if "impl" not in takes:
        kwargs.pop("impl", None)
    warp = None
    if impl == "warp":
        usual = settings.get("naconmax") if settings is not None else None
        warp = _warp.Warp(kwargs.get("naconmax"), usual, config.num_envs)
    if settings is not None:
        changes = {name: kwargs.pop(name) for name in list(kwargs) if name not in takes}
        kwargs["config"] = _configured(settings, changes, impl, config.max_episode_steps)
    # These are about the suite's own models and MJX's own code, which a user cannot change.
    warnings.filterwarnings("ignore", "compiler attribute", module="mujoco_playground")
    warnings.filterwarnings("ignore", category=FutureWarning, module="mujoco.mjx")
    with _simulated_by(impl), warp.sized_for(config.num_envs) if warp else contextlib.nullcontext():
        env = construct(factory, kwargs)
    return PlaygroundTask(env, config, warp)


def _has_robots() -> bool:
    return _playground()._src.mjx_env.MENAGERIE_PATH.exists()


def _load(name: str, config: Any) -> Any:
    return _playground().registry.load(name, config)


def _constructors(cls: type) -> Iterator[tuple[type, Mapping[str, inspect.Parameter]]]:
    """The class's constructor, and those to which it passes on its `**kwargs`."""
    for owner in (x for x in cls.__mro__ if "__init__" in vars(x)):
        takes = inspect.signature(vars(owner)["__init__"]).parameters
        yield owner, takes
        if not any(x.kind is x.VAR_KEYWORD for x in takes.values()):
            return


def _own_arguments(cls: type) -> set[str]:
    return {name for _, takes in _constructors(cls) for name in takes} - {"config"}


def _default_config(cls: type) -> Any:
    """A copy of what its `config` argument would be. None if it has no such argument."""
    for owner, takes in _constructors(cls):
        if "config" in takes:
            if hasattr(takes["config"].default, "update_from_flattened_dict"):
                return copy.deepcopy(takes["config"].default)
            # By Playground's custom, a task's file has this function.
            maker = vars(owner)["__init__"].__globals__.get("default_config")
            return maker and maker()
    return None


def _configured(settings: Any, changes: Mapping[str, Any], impl: str, limit: int | None) -> Any:
    known = dict(_flat(settings))
    for name, value in _flat(changes):
        if name not in known:
            raise InputError(f"env_kwargs has no '{name}'. {suggest(name, known)}")
        if name in _NOT_OURS and value != known[name]:
            raise InputError(f"env_kwargs.{name} cannot be {value!r}. {_NOT_OURS[name]}")
        try:
            settings.update_from_flattened_dict({name: value})
        except TypeError:
            like = f"Give a value like {known[name]!r}."
            raise InputError(f"env_kwargs.{name} is {value!r}. {like}") from None
    if "impl" in known:
        settings.impl = impl
    if "episode_length" in known:  # some tasks count their steps up to it
        settings.episode_length = max(settings.episode_length, limit or 0)
    return settings


def _flat(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, x in tree.items():
        yield from _flat(x, f"{prefix}{name}.") if hasattr(x, "items") else [(f"{prefix}{name}", x)]


def _simulated_by(impl: str) -> Any:
    """For a subclass that keeps its config to itself."""
    from unittest import mock

    mjx = importlib.import_module("mujoco.mjx")
    put, options = mjx.put_model, {"impl": impl} | (_warp.put_options() if impl == "warp" else {})
    return mock.patch.object(mjx, "put_model", lambda *xs, **kw: put(*xs, **kw | options))


class PlaygroundTask(Adapter):
    def __init__(self, env: Any, config: EnvConfig, warp: _warp.Warp | None) -> None:
        self.env, self.is_own = env, not type(env).__module__.startswith("mujoco_playground.")
        settings = getattr(env.unwrapped, "_config", {})
        self.model, self._warp = getattr(env.unwrapped, "_mjx_model", None), warp
        wanted = "warp" if warp else "jax"
        if (found := "jax" if self.model is None else self.model.impl.value) != wanted:
            raise InputError(
                f"env_kwargs.impl is {wanted}, but its physics is {found}. In its constructor, set "
                "self._mjx_model = mjx.put_model(...)."
            )
        self.small_matrices = not warp
        if warp:
            self.model = _warp.quiet(self.model)
            self.overflow = _warp.OVERFLOW.format(contacts=round(warp.slots * config.num_envs))
        limit = config.max_episode_steps or settings.get("episode_length", _TIME_LIMIT)
        if not 1 <= limit <= MAX_INT32:
            raise InputError(f"its episode_length is {limit}. Give a number of steps from 1 up.")
        self.max_episode_steps = int(limit)
        if "ctrl_dt" in settings and not 0 < env.sim_dt <= env.dt:
            raise InputError(f"its sim_dt must be above 0 and at most its ctrl_dt, {env.dt}.")
        if config.action_repeat == 1 != (repeat := settings.get("action_repeat", 1)):
            self.warn(f"Playground's own trainers run it as with env.action_repeat={repeat}.")
        self._is_old = config.revision < 1
        self._parameters = Parameters(env.mj_model, self.model, follows=not self._is_old)
        self._set_params(config)
        if config.randomizer:
            self.randomizer = randomizer(self._randomizer(config), self.model)

    def _set_params(self, config: EnvConfig) -> None:
        if not (config.init_params or config.randomize or config.schedule):
            return
        own = self.parameters()
        given = converted_params(config.init_params, own)
        if given:
            self.model = self._parameters.changed(self.model, given | self.derived(given))
        if self._is_old:
            return
        spans = spans_of(config, self.parameters())
        usual = given | {name: span.low for name, span in spans.items()}
        replaced = replaced_values(given, own)
        self.replaced = {k: x for k, x in replaced.items() if not self._parameters.is_tried(k)}
        spans = {name: Span(f"init_params.{name}", x, x) for name, x in replaced.items()} | {
            name: span for name, span in spans.items() if span.varies
        }

        def why(name: str) -> str | None:
            reason = self._parameters.idle(usual, name, spans[name].high)
            return reason and f" would change nothing: {reason}"

        refuse_idle(spans, why)

    def _randomizer(self, config: EnvConfig) -> Any:
        if self.model is None:
            raise InputError("randomizer: it has no self._mjx_model to change. Give it one.")
        if config.randomizer != "suite":
            return config.randomizer
        with contextlib.redirect_stdout(io.StringIO()):
            function = _playground().registry.get_domain_randomizer(config.task)
        if function is None:
            raise InputError(
                "randomizer: Playground has none for this task. Give file.py:function, or name "
                "the parameters in env.randomize."
            )
        return function

    def parameters(self) -> Mapping[str, Any]:
        return {} if self.model is None else self._parameters.values(self.model)

    def derived(self, drawn: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        return self._parameters.derived(self.model, drawn)

    def with_parameters(self, drawn: Mapping[str, jax.Array]) -> Adapter:
        task = copy.copy(self)
        task.model = self._parameters.changed(self.model, drawn)
        return task

    def find_spaces(self, first: TimeStep) -> Spaces:
        self.restarts = _KEPT in first.state.info and not self._is_old
        return box_spaces(leaves_of(first.obs), -1.0, 1.0, (int(self.env.action_size),))

    def _run(self, method: str, *args: Any) -> Any:
        if not self._warp:
            return self._run_on(self.model, method, *args)
        leaves, structure = jax.tree.flatten(self.model)
        drawn = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.core.Tracer)}

        def run(drawn: dict[int, jax.Array], *args: Any) -> Any:
            model = jax.tree.unflatten(structure, [drawn.get(i, x) for i, x in enumerate(leaves)])
            return self._run_on(model, method, *args)

        return self._warp.run(run, drawn, *args)

    def _run_on(self, model: Any, method: str, *args: Any) -> Any:
        from unittest import mock

        in_place = mock.patch.object(self.env.unwrapped, "_mjx_model", model, create=True)
        # By default an accelerator multiplies matrices with too few bits for physics.
        with in_place, jax.default_matmul_precision("highest"):
            state = getattr(self.env, method)(*args)
        if not isinstance(state, _playground().State):
            kind = type(state).__name__
            raise InputError(f"{self.origin(method)} returns a {kind}. Return Playground's State.")
        return state

    def reset(self, key: jax.Array) -> TimeStep:
        state = self._run("reset", key)
        return TimeStep(state, state.obs, None)

    def restart(self, ended: Any, start: Any) -> TimeStep:
        state = start.replace(info=start.info | {_KEPT: ended.info[_KEPT]})
        return TimeStep(state, state.obs, None)

    def simulator(self) -> dict[str, Any]:
        model, has_period = self.env.mj_model, hasattr(self.env.unwrapped, "_ctrl_dt")
        if not (hasattr(model, "nu") and has_period):
            return {}
        return _actuators.description(model, self.env.dt, self.model)

    def own_memory(self) -> int:
        return self._warp.staged_bytes() if self._warp else 0

    def has_overflowed(self, states: Any) -> jax.Array:
        return _warp.has_overflowed(states)

    def step(self, state: Any, action: jax.Array, key: jax.Array) -> Outcome:
        state = self._run("step", jax.tree.map(lambda x: x, state), action)  # it edits the dicts
        reward = state.reward
        for name in ("qpos", "qvel"):  # Playground calls NaN physics `done`, but it is no true end
            if hasattr(state.data, name):
                reward = jnp.where(jnp.isfinite(getattr(state.data, name)).all(), reward, jnp.nan)
        time_out = False if self._is_old else state.info.get("time_out", False)
        cut = jnp.logical_or(state.info.get("truncation", False), time_out)
        truncated = jnp.logical_and(state.done, cut)
        terminated = jnp.logical_and(state.done, ~truncated)
        timestep = TimeStep(state, state.obs, None)
        return Outcome(timestep, reward, terminated, truncated, {**state.info, **state.metrics})


def view(config: EnvConfig) -> Scene:
    return Scene(_draw, lambda task: 1000 * task.env.dt * config.action_repeat, has_cameras=True)


def _draw(canvas: Any, timestep: TimeStep, task: PlaygroundTask) -> None:
    if not hasattr(task.env.mj_model, "ngeom"):
        raise NotImplementedError
    data = timestep.state.data
    pose = {name: getattr(data, name) for name in ("qpos", "qvel", "mocap_pos", "mocap_quat")}
    _camera.draw(canvas, task.env.mj_model, task.model, pose)
