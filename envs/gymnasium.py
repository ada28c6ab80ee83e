"""Gymnasium's environments and users' own, which Python steps."""

import contextlib
import copy
import dataclasses
import functools
import importlib
import importlib.util
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from scanrl.envs import _actuators, _atari
from scanrl.envs import _gymnasium_instance as instances
from scanrl.envs import _gymnasium_spaces as reading
from scanrl.envs._gymnasium_instance import Instance, layers, library
from scanrl.suite import (
    NO_LIMIT,
    Baseline,
    Bounds,
    EnvConfig,
    InputError,
    Leaf,
    Outcome,
    OwnGenerators,
    PythonAdapter,
    Scene,
    Spaces,
    TimeStep,
    Trial,
    as_annotated,
    borrowed_generators,
    changing,
    construct,
    converted_params,
    derived_names,
    describe,
    expanded,
    flattened,
    import_extra,
    kind_of,
    legal,
    matches,
    seed_generators,
    spaces_for,
    spans_of,
    suggest,
    unpacked,
)

PACKAGES, IS_PYTHON = ("gymnasium", "mujoco", "ale_py", "Box2D"), True
OFFERS = ("wrappers", "num_workers")
ELSEWHERE = "Atari's games need the extra `atari`. For another package's task, write module:Id."
REFUSED = {"Pusher-v4": "Pusher-v4 does not run on MuJoCo 3. Use Pusher-v5."}
_PURE = ("gymnasium.", "ale_py.")  # their classes draw only from np_random, and remember nothing
_EXTRAS = {  # by the module that a task is in: what it imports, and the extra that installs that
    "gymnasium.envs.box2d": ("Box2D", "box2d"),
    "gymnasium.envs.mujoco": ("mujoco", "mujoco"),
    "ale_py": ("cv2", "atari"),
}
_ATARI = ("ALE/", "NoFrameskip-", "Deterministic-")
_SOUGHT_STEPS = 1000  # played to find a reward, or a name of `env.info`, that the first step lacks
_FPS = 30
_OLD_LIMIT = 10_000  # that tasks with none had, in runs of revision 0


def tasks() -> list[str]:
    """Less those that only remain to say that they were removed, or need JAX or `gym`."""
    homes = ("gymnasium.envs.phys2d", "gymnasium.envs.tabular")
    specs = library().registry.items()
    points = {name: spec.entry_point for name, spec in specs if name not in REFUSED}
    return [name for name, x in points.items() if isinstance(x, str) and not x.startswith(homes)]


def has_task(name: str) -> bool:
    """A package registers its tasks as it is imported."""
    is_unknown = name not in library().registry
    if name.startswith(("MiniGrid-", "BabyAI-")) and importlib.util.find_spec("minigrid"):
        importlib.import_module("minigrid")
    elif any(x in name for x in _ATARI) or (is_unknown and importlib.util.find_spec("ale_py")):
        ale = import_extra("ale_py", "atari")
        ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)
    return name in library().registry


def needs(name: str) -> str | None:
    for home, (module, extra) in _EXTRAS.items():
        is_there = str(library().spec(name).entry_point).startswith(home)
        if is_there and not importlib.util.find_spec(module):
            return f"the extra '{extra}'"
    return None


def base_class() -> type:
    return library().Env


def make(config: EnvConfig, source: Any) -> PythonAdapter:
    """`source` is a user's class, or the id that their module registered, or None."""
    return GymnasiumTask(config, source or config.task)


def view(config: EnvConfig) -> Scene:
    def draw(canvas: Any, timestep: TimeStep, task: PythonAdapter) -> None:
        canvas.picture(task.shown.picture())

    def pace(task: GymnasiumTask) -> float:
        return 1000 * config.action_repeat / (task.metadata.get("render_fps") or _FPS)

    return Scene(draw, pace)


class GymnasiumTask(PythonAdapter):
    def __init__(self, config: EnvConfig, source: Any) -> None:
        super().__init__(config)
        self._source = source
        self.methods = {"action_mask": "action mask"}
        self._parameters: dict[str, Any] = {}

    @functools.cached_property
    def _spec(self) -> Any:
        """How to make it, or None for a class."""
        if not isinstance(self._source, str):
            return None
        if not has_task(self._source):
            raise InputError(
                f"no task '{self._source}' is registered. {suggest(self._source, tasks())}"
            )
        spec = library().spec(self._source)
        for home, needed in _EXTRAS.items():
            if str(spec.entry_point).startswith(home):
                import_extra(*needed)
        creator = spec.entry_point
        if isinstance(creator, str):
            creator = library().envs.registration.load_env_creator(creator)
        return dataclasses.replace(spec, entry_point=creator, order_enforce=False)

    def worker_state(self) -> Any:
        """A task that the user's script registered is unknown to a new process."""
        is_plain_id = isinstance(self._source, str) and self._source == self.config.task
        return self._spec if is_plain_id else None, self.action_space, self.spans

    def set_worker_state(self, worker_state: Any) -> None:
        spec, self.action_space, self.spans = worker_state
        if spec:
            has_task(spec.id)
            vars(self)["_spec"] = spec

    @functools.cached_property
    def is_pure(self) -> bool:  # type: ignore[override]
        makers = [self._spec.entry_point if self._spec else self._source]
        makers += [wrapper for wrapper, _ in self.config.wrappers]
        if self._spec and self._spec.additional_wrappers:
            return False
        return all(str(getattr(x, "__module__", "")).startswith(_PURE) for x in makers)

    def _made(self, arguments: Mapping[str, Any]) -> Any:
        """The environment without the config's wrappers, with further arguments."""
        config, factory = self.config, self._source
        if self._spec:
            limit = {"max_episode_steps": -1} if config.max_episode_steps else {}

            @functools.wraps(self._spec.entry_point, updated=())
            def factory(**kwargs: Any) -> Any:
                return library().make(self._spec, **kwargs | limit | {"disable_env_checker": True})

        if self.draws:
            with contextlib.suppress(InputError):  # or else it may draw regardless
                drawing = {**arguments, "render_mode": "rgb_array"}
                return construct(factory, copy.deepcopy(config.env_kwargs) | drawing)
        return construct(factory, copy.deepcopy(config.env_kwargs) | dict(arguments))

    @functools.cached_property
    def _usual(self) -> tuple[type, dict[str, Any], set[str]]:
        """Its class, its parameters, and those that its constructor takes as they are."""
        with contextlib.closing(self._made({})) as env:
            kind, parameters = type(env.unwrapped), instances.parameters_of(env.unwrapped)
        maker = self._spec.entry_point if self._spec else self._source
        given = {name: x.default for name, x in inspect.signature(maker).parameters.items()}
        stated = (self._spec.kwargs if self._spec else {}) | self.config.env_kwargs
        given = {name: stated.get(name, x) for name, x in given.items() if name in parameters}
        taken = {name for name, x in given.items() if np.array_equal(x, parameters[name])}
        return kind, parameters, set() if self.is_pure else taken

    def _with(self, drawn: Mapping[str, float]) -> Any:
        """Made with `init_params` and `drawn` in force from the start of its constructor."""
        if not (self.config.init_params or drawn):
            return self._made({})
        kind, parameters, taken = self._usual
        values = converted_params(self.config.init_params, parameters) | dict(drawn)
        values = jax.tree.map(lambda x: np.array(x) if np.ndim(x) else x, values)
        cartpole = importlib.import_module("gymnasium.envs.classic_control").CartPoleEnv
        if self.config.revision < 1 and kind is not cartpole:
            env = self._made({})
        else:
            with changing(kind, {name: lambda _, x=x: x for name, x in values.items()}):  # type: ignore[misc]
                env = self._made({name: x for name, x in values.items() if name in taken})
        vars(env.unwrapped).update(values)
        return env

    @functools.cached_property
    def _derived(self) -> set[str]:
        """The attributes that its constructor works out from those that are drawn."""
        built = []
        with contextlib.ExitStack() as undo, borrowed_generators():
            for drawn in ({}, {}, self.drawn(0)):
                with OwnGenerators():
                    seed_generators(0)
                    built.append(undo.enter_context(contextlib.closing(self._with(drawn))))
            names = derived_names(*(env.unwrapped for env in built))
        # A space stays as it was, and `spec` and `_ezpickle...` only record the arguments.
        kept = (x for x in names if not x.startswith("_ezpickle") and x != "spec")
        return {x for x in kept if not x.endswith("_space")} - self.spans.keys()

    def with_derived(self, drawn: Mapping[str, float]) -> Mapping[str, Any]:
        """The attributes to set for an episode that has these values."""
        if not self._derived:
            return drawn
        env = self._with(drawn).unwrapped  # not closed, as its parts are taken
        return {name: vars(env)[name] for name in self._derived} | dict(drawn)

    def create(self) -> Instance:
        config, env = self.config, self._with({})
        if _atari.is_game(env):
            _atari.load_once(env.unwrapped)
        if config.max_episode_steps and config.wrappers:  # as TimeAwareObservation asks for it
            spec = env.unwrapped.spec or library().envs.registration.EnvSpec(type(env).__name__)
            env.unwrapped.spec = dataclasses.replace(
                spec, max_episode_steps=config.max_episode_steps
            )
        is_hidden = config.wrappers and self.revision and instances.carries_mask(env)
        inner_mask = instances.tapped_mask(env) if is_hidden else None
        for index, (wrapper, arguments) in enumerate(config.wrappers):
            try:
                env = wrapper(env, **as_annotated(wrapper, copy.deepcopy(arguments)))
            except Exception as error:
                why = describe(error)
                raise InputError(f"wrappers.{index} ({wrapper.__name__}) failed. {why}") from error
        if _atari.is_game(env) and self.is_pure:  # a user's wrapper might ask the game itself
            _atari.skip_unread_frames(env)
        instance = Instance(env, self, inner_mask)
        if self.draws:
            self.shown = instance
        return instance

    def try_once(self) -> Trial:
        with contextlib.closing(self.create()) as instance:
            env = instance.env
            # Only its class is kept, so that closing the instance frees it.
            self.env, self.metadata = type(env.unwrapped), env.unwrapped.metadata
            self._parameters = instances.parameters_of(env.unwrapped)
            self.action_space, self._observed = _bounded_actions(env), env.observation_space
            self.spaces = spaces_for(None, self.action_space)
            self.own_limit, self._simulator = self._limit(env), _simulator(env.unwrapped)
            numbers = {name: x for name, x in self._parameters.items() if not np.ndim(x)}
            self.spans = spans_of(self.config, numbers)
            with self.playing():
                return self._trial(instance)

    def simulator(self) -> dict[str, Any]:
        return self._simulator

    def _limit(self, env: Any) -> int:
        stated = [x._max_episode_steps for x in layers(env) if _is(x, "TimeLimit")]
        arguments = self._spec.kwargs | self.config.env_kwargs if self._spec else {}
        stated += filter(None, [arguments.get("max_num_frames_per_episode")])  # ALE's own
        unstated = NO_LIMIT if self.revision else _OLD_LIMIT
        return int(self.config.max_episode_steps or min(stated, default=unstated))

    def _trial(self, instance: Instance) -> Trial:
        env, drawn = instance.env, self.drawn(0)
        seed_generators(0)
        result = unpacked(instance.begin(0, drawn), self.origin("reset"), "obs", "info")
        first, baseline = self._snapshot(instance, "reset", *result), Baseline(env)
        self._mask_in_obs = instance.mask_came_from_obs
        for name, value in (self.config.init_params | drawn).items():
            if not np.allclose(getattr(env.unwrapped, name), value):
                raise InputError(
                    f"{self.origin('reset')} sets {name} anew, so a value given for it would be "
                    "lost. Set it only in the constructor, or use env.env_kwargs."
                )
        names = ("obs", "reward", "terminated", "truncated", "info")
        obs, *flags, info = unpacked(env.step(self._any_action(first)), self.origin("step"), *names)
        flags = [self._numbers(x, name, "step") for x, name in zip(flags, names[1:], strict=False)]
        timestep = self._snapshot(instance, "step", obs, info, bool(np.all(flags[1])))
        if (first.mask is None) != (timestep.mask is None):
            raise InputError(
                f"only one of {self.origin('reset')} and {self.origin('step')} gives "
                "info['action_mask']. Give it from both."
            )
        self._check_info(instance, timestep, info, bool(np.any(flags[1]) or np.any(flags[2])))
        trial = Trial(first, Outcome(timestep, *flags))
        self._check_normalisers(instance, baseline)
        if not self.is_pure:
            seed_generators(0)
            instance.reset(0, drawn)
            self.remembers = bool(baseline.changes())
        return trial

    def _check_normalisers(self, instance: Instance, baseline: Baseline) -> None:
        if not (owners := instances.moved_statistics(baseline)):
            return
        running = importlib.import_module("gymnasium.wrappers.utils").RunningMeanStd
        if not any(isinstance(x, running) for x in owners):  # they may be kept only for a log
            before, again = (self._first_paid_step(instance) for _ in range(2))
            if all(map(np.allclose, before, again)):
                return
        self.refuse(
            "it normalises its observations or rewards by running statistics, as "
            "NormalizeObservation and NormalizeReward do. Evaluation and exported policies would "
            "lack those, and logged returns would not be the task's. Remove that, and set "
            "policy.normalize_obs=true or policy.normalize_reward=true."
        )

    def _first_paid_step(self, instance: Instance) -> list[Any]:
        """Its observation and reward, in an episode whose seed and actions are always the same."""
        seed_generators(0)
        obs, mask = instance.reset(0, self.drawn(0))
        rng = np.random.default_rng(0)
        for _ in range(min(self.own_limit, _SOUGHT_STEPS)):
            action = self._any_action(TimeStep(None, obs, self.spaces.flat_mask(mask)), rng)
            obs, mask, reward, terminated, truncated, _ = instance.step(action)
            if reward or terminated or truncated:
                break
        return jax.tree.map(np.array, jax.tree.leaves((obs, reward)))

    def _snapshot(self, instance: Any, role: str, obs: Any, info: Any, ended: bool = False) -> Any:
        if not isinstance(info, Mapping):
            raise InputError(f"{self.origin(role)} gives {info!r:.60} as its info. Give a dict.")
        if is_dict := kind_of(self._observed) == "Dict" and isinstance(obs, Mapping):
            for name in obs.keys() - self._observed.keys():
                self.warn(f"observation_space has no '{name}', so that part is left unread.")
        try:
            given, obs = obs, reading.read(self._observed, obs)
            unread = list(reading.unread(self._observed, given))
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(
                f"{self.origin(role)} gives an observation that lacks the form of its "
                f"observation_space ({f'no {error}' if is_dict else error}). Make the two agree."
            ) from None
        for space, part in unread:
            if not isinstance(part, str | bytes):
                raise reading.shapeless(space)
            self.warn("the text in its observation is left unread.")
        obs = jax.tree.map(lambda x: self._numbers(x, "observation", role), obs)
        mask: Any = self.spaces.flat_mask(instance.mask(given, info, ended))
        mask = mask if mask is None else self._numbers(mask, "mask", role)
        return TimeStep(None, obs, mask)

    def _numbers(self, value: Any, name: str, role: str) -> np.ndarray:
        array = np.array(value)  # a copy, as many environments fill one array again and again
        if array.dtype.kind not in "biuf":
            shown = f"{array.tolist()!r:.60}"
            raise InputError(f"{self.origin(role)} gives {shown} as its {name}. Give real numbers.")
        return array

    def _any_action(self, timestep: TimeStep, rng: np.random.Generator | None = None) -> Any:
        spaces = self.spaces
        noise = (rng or np.random.default_rng(0)).random(spaces.num_actions)
        if not spaces.discrete:
            low, high = spaces.action_bounds()
            flat = (low + noise * (high - low)).astype(spaces.action_dtype)
            return self.actions(flat.reshape(1, *spaces.action_shape))[0]
        if (
            timestep.mask is not None and timestep.mask.size == noise.size
        ):  # validation refuses any other
            noise += legal(np.ravel(timestep.mask))
        parts = np.split(noise, np.cumsum(spaces.choices)[:-1]) if spaces.choices else [noise]
        chosen = np.array([part.argmax() for part in parts]) + spaces.action_start
        return self.actions(chosen[None] if spaces.choices else chosen)[0]

    def _check_info(self, instance: Instance, timestep: TimeStep, info: Any, done: bool) -> None:
        """Many tasks report a success only at the episode's end."""
        seen, rng = flattened(info), np.random.default_rng(0)
        for _ in range(min(self.own_limit, _SOUGHT_STEPS)):
            if done or seen.keys() >= self.config.info.keys():
                break
            obs, mask, _, *ends, info = instance.step(self._any_action(timestep, rng))
            timestep, done = TimeStep(None, obs, self.spaces.flat_mask(mask)), any(ends)
            seen |= flattened(info)
        numbers = [k for k, x in seen.items() if isinstance(k, str) and _is_number(x)]
        for name in self.config.info:
            if "*" in name and matches(name, numbers):
                continue
            if name not in seen:
                raise InputError(
                    f"info: {self.origin('step')} gave no info['{name}'] in an episode of random "
                    f"actions. Give it at every step. {suggest(name, map(str, seen))}"
                )
            if self._numbers(seen[name], f"info['{name}']", "step").size != 1:
                raise InputError(f"info['{name}'] has shape {np.shape(seen[name])}. Give a number.")
        self.config = self.config.replace(info=expanded(self.config.info, numbers))

    def find_spaces(self, first: TimeStep) -> Spaces:
        def leaf_of(path: Any, x: Any, space: Any) -> Leaf:
            name = f"observation{jax.tree_util.keystr(path)}"
            if tuple(space.shape) != x.shape:
                self.warn(
                    f"{name} has shape {x.shape}, but observation_space declares shape "
                    f"{space.shape}. What is returned is used."
                )
            leaf = Leaf(x.shape, jax.dtypes.canonicalize_dtype(space.dtype).name)
            if kind_of(space) not in ("Discrete", "MultiDiscrete"):
                return leaf
            return reading.as_index(leaf, space, each_apart=bool(self.revision))

        observation = jax.tree.map_with_path(leaf_of, first.obs, reading.declared(self._observed))
        found = spaces_for(observation, self.action_space, first.mask is not None)
        dtype = self.action_space.dtype.name if kind_of(self.action_space) == "Box" else None
        is_narrow = dtype and not np.can_cast(found.action_dtype, dtype)
        return dataclasses.replace(
            found, mask_in_obs=self._mask_in_obs, box_dtype=dtype if is_narrow else None
        )

    def declared_bounds(self) -> Any:
        def bounds(leaf: Leaf, space: Any) -> Bounds | None:
            is_box = kind_of(space) == "Box" and space.shape == leaf.shape
            return Bounds(space.low, space.high) if is_box else None

        return jax.tree.map(bounds, self.spaces.observation, reading.declared(self._observed))

    def parameters(self) -> Mapping[str, Any]:
        return self._parameters

    def actions(self, flat: np.ndarray) -> Sequence[Any]:
        spaces, space = self.spaces, self.action_space
        if spaces.action_form:
            return [reading.typed(space, spaces.nested(row)) for row in flat]
        if spaces.discrete:
            return flat.tolist()
        return list(flat.copy() if flat.dtype == space.dtype else reading.typed(space, flat))


def _is(layer: Any, wrapper: str) -> bool:
    return isinstance(layer, getattr(library().wrappers, wrapper))


def _bounded_actions(env: Any) -> Any:
    """ClipAction declares no bounds, and clips to those of what it wraps."""
    space = env.action_space
    for layer in layers(env):
        if _is(layer, "ClipAction") and layer.action_space is space:
            space = layer.env.action_space
    return space


def _is_number(x: Any) -> bool:
    is_array = isinstance(x, int | float) or hasattr(x, "dtype")
    return is_array and np.size(x) == 1 and np.asarray(x).dtype.kind in "biuf"


def _simulator(env: Any) -> dict[str, Any]:
    """Gymnasium's `MujocoEnv`s keep an MjModel as `model`."""
    if not (hasattr(getattr(env, "model", None), "actuator_gainprm") and hasattr(env, "dt")):
        return {}
    return _actuators.description(env.model, env.dt)
