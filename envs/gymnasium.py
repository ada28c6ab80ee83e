"""Gymnasium's environments and users' own, which Python steps. See docs/gymnasium.md."""

import contextlib
import copy
import dataclasses
import functools
import importlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from scanrl._core.actions import kind_of, spaces_for
from scanrl._core.adapting import Scene, construct, converted_params, unpacked
from scanrl._core.errors import InputError, import_extra, suggest
from scanrl._core.hosting.task import DEFAULT_LIMIT, HostTask, Trial, flattened
from scanrl._core.settings import EnvConfig
from scanrl._core.spaces import Bounds, Leaf, Spaces
from scanrl._core.task import Outcome, Snapshot

PACKAGES, HOSTED = ("gymnasium", "mujoco", "ale_py", "Box2D"), True
OFFERS = ("wrappers", "num_workers")
_EXTRAS = {  # by the module that a task is in: what it imports, and the extra that installs that
    "gymnasium.envs.box2d": ("Box2D", "box2d"),
    "gymnasium.envs.mujoco": ("mujoco", "mujoco"),
    "ale_py": ("cv2", "atari"),
}
_ATARI = ("ALE/", "NoFrameskip-", "Deterministic-")
_SOUGHT_STEPS = 1000  # played to find a name of `env.info` that the first step lacks
_FPS = 30


def _gymnasium() -> Any:
    return importlib.import_module("gymnasium")


def tasks() -> list[str]:
    """Less those that only remain to say that they were removed, or need JAX or `gym`."""
    homes = ("gymnasium.envs.phys2d", "gymnasium.envs.tabular")
    specs = _gymnasium().registry.items()
    points = {name: spec.entry_point for name, spec in specs}
    return [name for name, x in points.items() if isinstance(x, str) and not x.startswith(homes)]


def has_task(name: str) -> bool:
    if any(sign in name for sign in _ATARI):
        ale = import_extra("ale_py", "atari")  # which registers its games
        ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)
    return name in _gymnasium().registry


def module_of(name: str) -> str | None:
    """The module that making a registered task will import."""
    point = has_task(name) and _gymnasium().spec(name).entry_point
    return point.partition(":")[0] if isinstance(point, str) else None


def base_class() -> type:
    return _gymnasium().Env


def make(config: EnvConfig, source: Any) -> HostTask:
    """`source` is a user's class, or the id that their module registered, or None."""
    return GymnasiumTask(config, source or config.task)


def view(config: EnvConfig) -> Scene:
    def draw(canvas: Any, moment: Snapshot, task: HostTask) -> None:
        canvas.picture(task.shown.picture())

    def pace(task: GymnasiumTask) -> float:
        return 1000 * config.action_repeat / (task.metadata.get("render_fps") or _FPS)

    return Scene(draw, pace)


class GymnasiumTask(HostTask):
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
        spec = _gymnasium().spec(self._source)
        for home, needed in _EXTRAS.items():
            if str(spec.entry_point).startswith(home):
                import_extra(*needed)
        creator = spec.entry_point
        if isinstance(creator, str):
            creator = _gymnasium().envs.registration.load_env_creator(creator)
        return dataclasses.replace(spec, entry_point=creator, order_enforce=False)

    def luggage(self) -> Any:
        """A task that the user's script registered is unknown to a new process."""
        is_plain_id = isinstance(self._source, str) and self._source == self.config.task
        return self._spec if is_plain_id else None, self.action_space

    def unpack(self, luggage: Any) -> None:
        spec, self.action_space = luggage
        if spec:
            has_task(spec.id)
            vars(self)["_spec"] = spec

    def create(self) -> "_Instance":
        config, make = self.config, _gymnasium().make
        kwargs = copy.deepcopy(config.env_kwargs)
        kwargs |= {"render_mode": "rgb_array"} if self.draws else {}
        if self._spec:
            limit = {"max_episode_steps": -1} if config.max_episode_steps else {}

            @functools.wraps(self._spec.entry_point, updated=())
            def factory(**kwargs: Any) -> Any:
                return make(self._spec, **kwargs | limit | {"disable_env_checker": True})
        else:
            factory = self._source
        try:
            env = construct(factory, kwargs)
        except InputError:
            if not self.draws:
                raise
            env = construct(factory, copy.deepcopy(config.env_kwargs))  # it may draw regardless
        for name, (wrapper, arguments) in enumerate(config.wrappers):
            try:
                env = wrapper(env, **copy.deepcopy(arguments))
            except Exception as error:
                why = f"{type(error).__name__}: {error}"
                raise InputError(f"wrappers.{name} ({wrapper.__name__}) failed. {why}") from error
        instance = _Instance(env, self)
        fixed = converted_params(config.init_params, instance.parameters())
        instance.set(jax.tree.map(lambda x: np.array(x) if np.ndim(x) else x, fixed))
        if self.draws:
            self.shown = instance
        return instance

    def try_once(self) -> Trial:
        with contextlib.closing(self.create()) as instance:
            env = instance.env
            # Only its class is kept, so that closing the instance frees it.
            self.env, self.metadata = type(env.unwrapped), env.unwrapped.metadata
            self._parameters = instance.parameters()
            self.action_space, self._observed = env.action_space, env.observation_space
            self.spaces = spaces_for(None, self.action_space)
            self._find_limit(env)
            self._check_drawn()
            with self.playing():
                return self._trial(instance)

    def _find_limit(self, env: Any) -> None:
        stated = []
        for layer in _layers(env):
            if isinstance(layer, _gymnasium().wrappers.TimeLimit):
                stated.append(layer._max_episode_steps)
        if frames := self._spec and self._spec.kwargs.get("max_num_frames_per_episode"):
            stated.append(self.config.env_kwargs.get("max_num_frames_per_episode", frames))
        self.has_default_limit = not (stated or self.config.max_episode_steps)
        self.own_limit = int(self.config.max_episode_steps or min(stated, default=DEFAULT_LIMIT))

    def _check_drawn(self) -> None:
        floats = [k for k, x in self._parameters.items() if isinstance(x, float | np.floating)]
        for name, span in self.config.randomize.items():
            if name not in floats:
                why = f"it has no attribute '{name}' that holds a float. {suggest(name, floats)}"
                raise InputError(f"randomize: {why}")
            if np.ndim(span.low) or np.ndim(span.high):
                raise InputError(f"randomize.{name}: it is one number, so low and high must be.")

    def _trial(self, instance: "_Instance") -> Trial:
        env, drawn = instance.env, self.drawn(0)
        instance.set(drawn)
        result = unpacked(env.reset(seed=0), self.origin("reset"), "obs", "info")
        first = self._snapshot(instance, "reset", *result)
        for name, value in (self.config.init_params | drawn).items():
            if not np.allclose(getattr(env.unwrapped, name), value):
                raise InputError(
                    f"{self.origin('reset')} sets {name} anew, so a value given for it would be "
                    "lost. Set it only in the constructor, or use env.env_kwargs."
                )
        names = ("obs", "reward", "terminated", "truncated", "info")
        obs, *flags, info = unpacked(env.step(self._any_action(first)), self.origin("step"), *names)
        flags = [self._numbers(x, name, "step") for x, name in zip(flags, names[1:], strict=False)]
        moment = self._snapshot(instance, "step", obs, info, bool(np.all(flags[1])))
        if (first.mask is None) != (moment.mask is None):
            raise InputError(
                f"only one of {self.origin('reset')} and {self.origin('step')} gives "
                "info['action_mask']. Give it from both."
            )
        self._check_info(instance, moment, info, bool(np.any(flags[1]) or np.any(flags[2])))
        return Trial(first, Outcome(moment, *flags))

    def _snapshot(self, instance: Any, role: str, obs: Any, info: Any, ended: bool = False) -> Any:
        if not isinstance(info, Mapping):
            raise InputError(f"{self.origin(role)} gives {info!r:.60} as its info. Give a dict.")
        if is_dict := kind_of(self._observed) == "Dict" and isinstance(obs, Mapping):
            for name in obs.keys() - self._observed.keys():
                self.warn(f"observation_space has no '{name}', so that part is left unread.")
        try:
            obs = _read(self._observed, obs)
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(
                f"{self.origin(role)} gives an observation that lacks the form of its "
                f"observation_space ({f'no {error}' if is_dict else error}). Make the two agree."
            ) from None
        obs = jax.tree.map(lambda x: self._numbers(x, "observation", role), obs)
        mask: Any = self.spaces.flat_mask(instance.mask(info, ended))
        mask = mask if mask is None else self._numbers(mask, "mask", role)
        return Snapshot(None, obs, mask)

    def _numbers(self, value: Any, name: str, role: str) -> np.ndarray:
        array = np.array(value)  # a copy, as many environments fill one array again and again
        if array.dtype.kind not in "biuf":
            shown = f"{array.tolist()!r:.60}"
            raise InputError(f"{self.origin(role)} gives {shown} as its {name}. Give real numbers.")
        return array

    def _any_action(self, moment: Snapshot, rng: np.random.Generator | None = None) -> Any:
        spaces = self.spaces
        noise = (rng or np.random.default_rng(0)).random(spaces.num_actions)
        if not spaces.discrete:
            low, high = spaces.action_bounds()
            flat = (low + noise * (high - low)).astype(spaces.action_dtype)
            return self.actions(flat.reshape(1, *spaces.action_shape))[0]
        if moment.mask is not None and moment.mask.size == noise.size:  # the door refuses any other
            noise += np.ravel(moment.mask) != 0
        parts = np.split(noise, np.cumsum(spaces.choices)[:-1]) if spaces.choices else [noise]
        chosen = np.array([part.argmax() for part in parts]) + spaces.action_start
        return self.actions(chosen[None] if spaces.choices else chosen)[0]

    def _check_info(self, instance: "_Instance", moment: Snapshot, info: Any, done: bool) -> None:
        """Many tasks report a success only at the episode's end."""
        seen, rng = flattened(info), np.random.default_rng(0)
        for _ in range(min(self.own_limit, _SOUGHT_STEPS)):
            if done or seen.keys() >= self.config.info.keys():
                break
            obs, mask, _, *ends, info = instance.step(self._any_action(moment, rng))
            moment, done = Snapshot(None, obs, self.spaces.flat_mask(mask)), any(ends)
            seen |= flattened(info)
        for name in self.config.info:
            if name not in seen:
                raise InputError(
                    f"info: {self.origin('step')} gave no info['{name}'] in an episode of random "
                    f"actions. Give it at every step. {suggest(name, map(str, seen))}"
                )
            if self._numbers(seen[name], f"info['{name}']", "step").size != 1:
                raise InputError(f"info['{name}'] has shape {np.shape(seen[name])}. Give a number.")

    def find_spaces(self, first: Snapshot) -> Spaces:
        def describe(path: Any, x: Any, space: Any) -> Leaf:
            name = f"observation{jax.tree_util.keystr(path)}"
            if tuple(space.shape) != x.shape:
                self.warn(
                    f"{name} has shape {x.shape}, but observation_space declares shape "
                    f"{space.shape}. What is returned is used."
                )
            leaf = Leaf(x.shape, jax.dtypes.canonicalize_dtype(space.dtype).name)
            if kind_of(space) not in ("Discrete", "MultiDiscrete"):
                return leaf
            start = int(np.min(space.start))
            stop = int(np.max(space.start + getattr(space, "nvec", getattr(space, "n", 0))))
            return dataclasses.replace(leaf, categories=stop - start, start=start)

        if any(isinstance(x, _gymnasium().spaces.Text) for x in _parts(self._observed)):
            self.warn("the text in its observation is left unread.")
        observation = jax.tree.map_with_path(describe, first.obs, _declared(self._observed))
        return spaces_for(observation, self.action_space, first.mask is not None)

    def declared_bounds(self) -> Any:
        def bounds(leaf: Leaf, space: Any) -> Bounds | None:
            is_box = kind_of(space) == "Box" and space.shape == leaf.shape
            return Bounds(space.low, space.high) if is_box else None

        return jax.tree.map(bounds, self.spaces.observation, _declared(self._observed))

    def parameters(self) -> Mapping[str, Any]:
        return self._parameters

    def actions(self, flat: np.ndarray) -> Sequence[Any]:
        spaces, space = self.spaces, self.action_space
        if spaces.action_form:
            return [_typed(space, spaces.nested(row)) for row in flat]
        if spaces.discrete:
            return flat.tolist()
        return list(flat.copy() if flat.dtype == space.dtype else _typed(space, flat))


class _Instance:
    def __init__(self, env: Any, task: GymnasiumTask) -> None:
        for name in ("observation_space", "action_space"):
            if not isinstance(getattr(env, name, None), _gymnasium().Space):
                raise InputError(
                    f"it has no {name}. Set it, in the constructor, to a Gymnasium space."
                )
        self.env, self._task, self._step = env, task, env.step
        self._space = _nested(env.observation_space)
        owner = next((x for x in _layers(env) if hasattr(type(x), "action_masks")), None)
        self._masks = owner and owner.action_masks
        self._has_mask = False

    def parameters(self) -> dict[str, Any]:
        env = self.env.unwrapped
        found = {k: x for cls in reversed(type(env).__mro__) for k, x in vars(cls).items()}
        kinds = bool | int | float | np.number | np.ndarray
        return {
            k: x for k, x in (found | vars(env)).items() if isinstance(x, kinds) and k[0] != "_"
        }

    def set(self, values: Mapping[str, Any]) -> None:
        env = self.env.unwrapped
        vars(env).update(values)
        if values and hasattr(env, "polemass_length"):  # CartPole works these out only once
            derived = {
                "total_mass": env.masspole + env.masscart,
                "polemass_length": env.masspole * env.length,
            }
            given = self._task.config.init_params | dict(values)
            vars(env).update({name: x for name, x in derived.items() if name not in given})

    def reset(self, seed: int, drawn: Mapping[str, float]) -> tuple[Any, Any]:
        self.set(drawn)
        obs, info = self.env.reset(seed=seed)
        return _read(self._space, obs) if self._space else obs, self.mask(info, False)

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, Any, Mapping[str, Any]]:
        obs, reward, terminated, truncated, info = self._step(action)
        obs = _read(self._space, obs) if self._space else obs
        return obs, self.mask(info, terminated), reward, terminated, truncated, info

    def mask(self, info: Mapping[str, Any], terminated: bool) -> Any:
        """Nothing follows a real end, so there it is not asked for one."""
        if terminated:
            return np.ones(self._task.spaces.num_actions, bool) if self._has_mask else None
        mask = info.get("action_mask")
        mask = self._masks() if mask is None and self._masks else mask
        self._has_mask = mask is not None
        return mask

    def picture(self) -> np.ndarray:
        try:
            frame = self.env.render()
        except _gymnasium().error.DependencyNotInstalled:
            import_extra("pygame", "box2d")
            raise
        except NotImplementedError:
            frame = None
        except Exception as error:
            hint = " With no display, set MUJOCO_GL=egl or osmesa." * hasattr(
                self.env.unwrapped, "mujoco_renderer"
            )
            raise InputError(f"its render failed: {error}{hint}") from error
        if np.ndim(frame) != 3:
            raise InputError(
                "it has no picture. With render_mode='rgb_array', render must give one."
            )
        return np.asarray(frame)

    def close(self) -> None:
        """Let go of it too: an emulator that is still alive at exit prints a page of leaks."""
        self.env.close()
        del self.env, self._step, self._masks


def _layers(env: Any) -> Iterator[Any]:
    """Its wrappers from the outermost, and then itself."""
    yield env
    if isinstance(env, _gymnasium().Wrapper):
        yield from _layers(env.env)


def _nested(space: Any) -> Any:
    return space if kind_of(space) in ("Dict", "Tuple") else None


def _parts(space: Any) -> Iterator[Any]:
    if _nested(space) is None:
        yield space
    else:
        for child in space.values() if kind_of(space) == "Dict" else space:
            yield from _parts(child)


def _children(space: Any) -> list[tuple[Any, Any]]:
    found = space.items() if hasattr(space, "items") else enumerate(space)
    return [(key, x) for key, x in found if not isinstance(x, _gymnasium().spaces.Text)]


def _declared(space: Any) -> Any:
    """A tree like the observation, of its arrays' spaces."""
    if kind_of(space) is None:
        raise InputError(
            f"its observation_space has a {type(space).__name__}, which has no fixed shape. "
            "Use a wrapper that turns it into a Box."
        )
    if _nested(space) is None:
        return space
    parts = {str(key): _declared(child) for key, child in _children(space)}
    return parts if kind_of(space) == "Dict" else tuple(parts.values())


def _read(space: Any, obs: Any) -> Any:
    """An observation as plain dicts and tuples of arrays."""
    if _nested(space) is None:
        return np.asarray(obs)
    parts = {str(key): _read(child, obs[key]) for key, child in _children(space)}
    return parts if kind_of(space) == "Dict" else tuple(parts.values())


def _typed(space: Any, action: Any) -> Any:
    """An action that its space contains."""
    kind = kind_of(space)
    if kind == "Dict":
        return {key: _typed(child, action[str(key)]) for key, child in space.items()}
    if kind == "Tuple":
        return tuple(map(_typed, space, action))
    if kind == "Discrete":
        return int(action)
    typed = np.array(action, space.dtype)
    if kind == "Box":  # float32 may have rounded past a bound
        typed.clip(space.low, space.high, out=typed)
    return typed
