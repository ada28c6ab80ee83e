"""MuJoCo Playground's tasks, and users' subclasses of its `MjxEnv`."""

import atexit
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
import numpy as np

from scanrl.envs._playground_parameters import Parameters
from scanrl.suite import (
    MAX_INT32,
    Adapter,
    EnvConfig,
    InputError,
    Outcome,
    Range,
    Scene,
    Spaces,
    TimeStep,
    box_spaces,
    construct,
    converted_params,
    import_extra,
    leaves_of,
    log,
    replaced_values,
    suggest,
)

PACKAGES, EXTRA = ("playground", "mujoco", "mujoco-mjx"), "playground"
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
# Settings that only Playground's trainers read, or that only its Warp simulator can serve.
_NOT_OURS = {
    "action_repeat": "Use env.action_repeat.",
    "impl": "Warp shares arrays between environments, so they could not restart apart. Use jax.",
    "vision": "Its cameras need Warp, which scanrl cannot run.",
}
_WIDTH, _HEIGHT = 320, 240


def _playground() -> Any:
    with contextlib.redirect_stdout(io.StringIO()):  # it prints about optional GPU libraries
        return import_extra("mujoco_playground", EXTRA)


def tasks() -> list[str]:
    found = {*_CONTROL.split(), *_ROBOTS.split()}
    if suite := sys.modules.get("mujoco_playground"):  # the user may have registered more
        found.update(suite.dm_control_suite.ALL_ENVS, suite.locomotion.ALL_ENVS)
        found.update(suite.manipulation.ALL_ENVS)
    return sorted(found)


def base_class() -> type:
    return _playground().MjxEnv


def make(config: EnvConfig, user_class: type | None) -> Adapter:
    suite = _playground()
    import_extra("mujoco", EXTRA).set_mju_user_warning(warnings.warn)  # or it writes a log file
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
    kwargs = dict(config.env_kwargs)
    if settings is not None:
        takes = _own_arguments(user_class) if user_class else set()
        changes = {name: kwargs.pop(name) for name in config.env_kwargs if name not in takes}
        kwargs["config"] = _configured(settings, changes, config.max_episode_steps)
    # These are about the suite's own models and MJX's own code, which a user cannot change.
    warnings.filterwarnings("ignore", "compiler attribute", module="mujoco_playground")
    warnings.filterwarnings("ignore", category=FutureWarning, module="mujoco.mjx")
    with _simulated_by_jax():
        return PlaygroundTask(construct(factory, kwargs), config)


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


def _configured(settings: Any, changes: Mapping[str, Any], limit: int | None) -> Any:
    known = dict(_flat(settings))
    for name, value in _flat(changes):
        if name not in known:
            raise InputError(f"env_kwargs has no '{name}'. {suggest(name, known)}")
        if name in _NOT_OURS and value != ("jax" if name == "impl" else known[name]):
            raise InputError(f"env_kwargs.{name} cannot be {value!r}. {_NOT_OURS[name]}")
        try:
            settings.update_from_flattened_dict({name: value})
        except TypeError:
            like = f"Give a value like {known[name]!r}."
            raise InputError(f"env_kwargs.{name} is {value!r}. {like}") from None
    if "impl" in known:
        settings.impl = "jax"
    if "episode_length" in known:  # some tasks count their steps up to it
        settings.episode_length = max(settings.episode_length, limit or 0)
    return settings


def _flat(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, x in tree.items():
        yield from _flat(x, f"{prefix}{name}.") if hasattr(x, "items") else [(f"{prefix}{name}", x)]


def _simulated_by_jax() -> Any:
    """For a subclass that keeps its config to itself: Playground's default is Warp."""
    from unittest import mock

    mjx = importlib.import_module("mujoco.mjx")
    put = mjx.put_model
    return mock.patch.object(mjx, "put_model", lambda *xs, **kw: put(*xs, **kw | {"impl": "jax"}))


class PlaygroundTask(Adapter):
    def __init__(self, env: Any, config: EnvConfig) -> None:
        self.env, self.is_own = env, not type(env).__module__.startswith("mujoco_playground.")
        settings = getattr(env.unwrapped, "_config", {})
        self.model = getattr(env.unwrapped, "_mjx_model", None)
        if self.model is not None and self.model.impl.value != "jax":
            raise InputError(f"its model's impl is {self.model.impl.value}. {_NOT_OURS['impl']}")
        limit = config.max_episode_steps or settings.get("episode_length", _TIME_LIMIT)
        if not 1 <= limit <= MAX_INT32:
            raise InputError(f"its episode_length is {limit}. Give a number of steps from 1 up.")
        self.max_episode_steps = int(limit)
        if "ctrl_dt" in settings and not 0 < env.sim_dt <= env.dt:
            raise InputError(f"its sim_dt must be above 0 and at most its ctrl_dt, {env.dt}.")
        if config.action_repeat == 1 != (repeat := settings.get("action_repeat", 1)):
            self.warn(f"Playground's own trainers run it as with env.action_repeat={repeat}.")
        self._is_old = not config.derives
        if config.init_params or config.randomize:
            self._set_params(config)

    @functools.cached_property
    def _parameters(self) -> Parameters:
        return Parameters(self.env.mj_model, follows=not self._is_old)

    def _set_params(self, config: EnvConfig) -> None:
        own = self.parameters()
        given = converted_params(config.init_params, own)
        if given:
            self.model = self._parameters.changed(self.model, given | self.derived(given))
        spans = {name: x for name, x in config.randomize.items() if _can_span(x, own.get(name))}
        usual = given | {name: np.array(span.low) for name, span in spans.items()}
        others = replaced_values(given, own) | {name: np.array(x.high) for name, x in spans.items()}
        for name, other in others.items() if not self._is_old else ():
            if why := self._parameters.idle(usual, name, other):
                key = "randomize" if name in spans else "init_params"
                raise InputError(f"{key}.{name} would change nothing: {why}")

    def parameters(self) -> Mapping[str, Any]:
        return {} if self.model is None else self._parameters.values(self.model)

    def derived(self, drawn: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        return self._parameters.derived(self.model, drawn)

    def with_parameters(self, drawn: Mapping[str, jax.Array]) -> Adapter:
        task = copy.copy(self)
        task.model = self._parameters.changed(self.model, drawn)
        return task

    def find_spaces(self, first: TimeStep) -> Spaces:
        return box_spaces(leaves_of(first.obs), -1.0, 1.0, (int(self.env.action_size),))

    def _run(self, method: str, *args: Any) -> Any:
        from unittest import mock

        model = mock.patch.object(self.env.unwrapped, "_mjx_model", self.model, create=True)
        # By default an accelerator multiplies matrices with too few bits for physics.
        with model, jax.default_matmul_precision("highest"):
            state = getattr(self.env, method)(*args)
        if not isinstance(state, _playground().State):
            kind = type(state).__name__
            raise InputError(f"{self.origin(method)} returns a {kind}. Return Playground's State.")
        return state

    def reset(self, key: jax.Array) -> TimeStep:
        state = self._run("reset", key)
        return TimeStep(state, state.obs, None)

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


def _can_span(span: Range, own: Any) -> bool:
    """Whether it is a true range that fits its parameter. The harness refuses one that does not."""
    fits = own is not None and {np.shape(span.low), np.shape(span.high)} <= {(), np.shape(own)}
    return fits and span.low != span.high


def view(config: EnvConfig) -> Scene:
    return Scene(_draw, lambda task: 1000 * task.env.dt * config.action_repeat)


def _draw(canvas: Any, timestep: TimeStep, task: PlaygroundTask) -> None:
    if not hasattr(task.env.mj_model, "ngeom"):
        raise NotImplementedError
    canvas.picture(_camera(task.env.mj_model).shoot(timestep.state.data))


@functools.lru_cache(maxsize=1)
def _camera(model: Any) -> "_Camera":
    return _Camera(model)


class _Camera:
    """The model's first camera, through MuJoCo's renderer or, with no OpenGL, by casting rays."""

    def __init__(self, model: Any) -> None:
        self.mujoco = mujoco = importlib.import_module("mujoco")
        self.model, self.data, self.view = model, mujoco.MjData(model), mujoco.MjvCamera()
        mujoco.mjv_defaultFreeCamera(model, self.view)
        if model.ncam:
            self.view.type, self.view.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, 0
        try:
            with warnings.catch_warnings(action="ignore"):
                self.renderer = mujoco.Renderer(model, _HEIGHT, _WIDTH)
            atexit.register(self.renderer.close)  # before the OpenGL library shuts down
        except Exception:  # each OpenGL library fails in its own way
            self.renderer, self.scene = None, mujoco.MjvScene(model, model.ngeom + 10_000)
            log.info("OpenGL did not start, so the picture is plainer. Try MUJOCO_GL=egl.")

    def shoot(self, data: Any) -> np.ndarray:
        for name in ("qpos", "qvel", "mocap_pos", "mocap_quat"):
            getattr(self.data, name)[:] = getattr(data, name)
        self.mujoco.mj_forward(self.model, self.data)
        if self.renderer is None:
            return self._cast_rays()
        self.renderer.update_scene(self.data, self.view)
        return self.renderer.render()

    def _cast_rays(self) -> np.ndarray:
        mujoco, model, scene, shown = self.mujoco, self.model, self.scene, self.mujoco.MjvOption()
        everything = mujoco.mjtCatBit.mjCAT_ALL
        mujoco.mjv_updateScene(model, self.data, shown, None, self.view, everything, scene)
        lens = mujoco.mjv_averageCamera(*scene.camera)
        eye, half = lens.pos.astype(float), lens.frustum_top / lens.frustum_near
        down, across = np.indices((_HEIGHT, _WIDTH)).reshape(2, -1, 1) * (2 * half / _HEIGHT)
        rays = lens.forward + (half - down) * lens.up
        rays += (across - half * _WIDTH / _HEIGHT) * np.cross(lens.forward, lens.up)
        rays /= np.linalg.norm(rays, axis=1, keepdims=True)

        hit, far, normal = np.empty(len(rays), np.int32), np.empty(len(rays)), np.empty(rays.shape)
        found = hit, far, normal.ravel(), len(rays), mujoco.mjMAXVAL
        mujoco.mj_multiRay(model, self.data, eye, rays.ravel(), shown.geomgroup, True, -1, *found)
        colours = np.full((model.ngeom + 1, 3), 0.1)  # the last is the sky's
        for geom in scene.geoms[: scene.ngeom]:
            if geom.objtype == mujoco.mjtObj.mjOBJ_GEOM:
                colours[geom.objid] = geom.rgba[:3]
        light = np.where(hit < 0, 1, 0.45 + 0.55 * np.abs((normal * rays).sum(axis=1)))
        # A chequered ground shows motion when the camera follows the body.
        squares = np.floor((eye + far[:, None] * rays)[:, :2] * 4 / model.stat.extent).sum(axis=1)
        is_ground = (hit >= 0) & (model.geom_type[hit] == mujoco.mjtGeom.mjGEOM_PLANE)
        light = np.where(is_ground, 0.25 + 0.08 * (squares % 2), light)
        pixels = colours[hit] * light[:, None]
        for site in scene.geoms[: scene.ngeom]:  # rays pass through sites, which mark targets
            if (
                site.objtype == mujoco.mjtObj.mjOBJ_SITE
                and site.type == mujoco.mjtGeom.mjGEOM_SPHERE
            ):
                along = rays @ (site.pos - eye)
                is_on = (along > 0) & (((site.pos - eye) ** 2).sum() - along**2 < site.size[0] ** 2)
                pixels[is_on] += site.rgba[3] * (site.rgba[:3] - pixels[is_on])
        return 255 * pixels.reshape(_HEIGHT, _WIDTH, 3)
