"""One live Gymnasium environment, as the harness steps it."""

import importlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from scanrl.envs import _gymnasium_spaces as spaces
from scanrl.suite import MASK_KEY, Baseline, InputError, import_extra, kind_of

_MEAN, _SPREAD = re.compile(r":\w*(mean|avg|mu\b)"), re.compile(r":\w*(var|std|m2|sigma)")


def library() -> Any:
    return importlib.import_module("gymnasium")


def layers(env: Any) -> Iterator[Any]:
    """Its wrappers from the outermost, and then itself."""
    yield env
    if isinstance(env, library().Wrapper):
        yield from layers(env.env)


def parameters_of(env: Any) -> dict[str, Any]:
    found = {k: x for cls in reversed(type(env).__mro__) for k, x in vars(cls).items()}
    kinds = bool | int | float | np.number | np.ndarray
    return {k: x for k, x in (found | vars(env)).items() if isinstance(x, kinds) and k[0] != "_"}


def carries_mask(env: Any) -> bool:
    """Whether its observation holds the mask of its discrete actions."""
    seen: Any = getattr(env, "observation_space", None)
    is_discrete = kind_of(getattr(env, "action_space", None)) != "Box"
    return kind_of(seen) == "Dict" and MASK_KEY in seen.spaces and is_discrete


def tapped_mask(env: Any) -> list[Any]:
    """A list that always holds the latest observation's mask, whatever wrappers make of that."""
    latest = [None]

    def tapped(method: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            result = method(*args, **kwargs)
            latest[0] = result[0][MASK_KEY]
            return result

        return call

    vars(env).update(reset=tapped(env.reset), step=tapped(env.step))
    return latest


def moved_statistics(baseline: Baseline) -> list[Any]:
    """The objects within an environment whose mean and spread have both changed."""
    changed: dict[str, str] = {}
    for place in baseline.changes():
        name, _, attribute = place.rpartition(":")
        owner, _, held_as = name.rpartition("/")  # an array that is changed in place
        name, attribute = (name, attribute) if attribute else (owner, held_as)
        changed[name] = changed.get(name, "") + f":{attribute.lower()}"
    found = (name for name, x in changed.items() if _MEAN.search(x) and _SPREAD.search(x))
    return [baseline.parts[name] for name in found]


class Instance:
    def __init__(self, env: Any, task: Any, inner_mask: list[Any] | None) -> None:
        for name in ("observation_space", "action_space"):
            if not isinstance(getattr(env, name, None), library().Space):
                raise InputError(
                    f"it has no {name}. Set it, in the constructor, to a Gymnasium space."
                )
        self.env, self._task, self._step = env, task, env.step
        self._space = env.observation_space if spaces.is_nested(env.observation_space) else None
        self._owner = self._owner_of_masks()
        self._inner_mask, self._has_mask = inner_mask, False
        self._is_in_obs = bool(task.revision) and carries_mask(env)
        self.mask_came_from_obs = False

    def _owner_of_masks(self) -> Any:
        for layer in layers(self.env):
            is_set = self._task.revision and "action_masks" in vars(layer)
            if is_set or hasattr(type(layer), "action_masks"):
                return layer
        return None

    def begin(self, seed: int, drawn: Mapping[str, float]) -> Any:
        """What its own `reset` returns."""
        if drawn:
            vars(self.env.unwrapped).update(self._task.with_derived(drawn))
        result = self.env.reset(seed=seed)
        if self._owner is None and not self._task.is_pure:  # `reset` may be the first to set it
            self._owner = self._owner_of_masks()
        return result

    def reset(self, seed: int, drawn: Mapping[str, float]) -> tuple[Any, Any]:
        obs, info = self.begin(seed, drawn)
        mask = self.mask(obs, info, False)
        return spaces.read(self._space, obs) if self._space else obs, mask

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, Any, Mapping[str, Any]]:
        obs, reward, terminated, truncated, info = self._step(action)
        mask = self.mask(obs, info, terminated)
        obs = spaces.read(self._space, obs) if self._space else obs
        return obs, mask, reward, terminated, truncated, info

    def mask(self, obs: Any, info: Mapping[str, Any], terminated: bool) -> Any:
        """Nothing follows a real end, so there it is not asked for one."""
        if terminated:
            return np.ones(self._task.spaces.num_actions, bool) if self._has_mask else None
        mask = info.get(MASK_KEY)
        if mask is None and self._owner is not None:
            mask = self._owner.action_masks
            mask = mask() if callable(mask) else mask
        if mask is None and self._is_in_obs:
            mask, self.mask_came_from_obs = obs[MASK_KEY], True
        if mask is None and self._inner_mask:
            mask = self._inner_mask[0]
        self._has_mask = mask is not None
        return mask

    def picture(self) -> np.ndarray:
        try:
            frame = self.env.render()
        except library().error.DependencyNotInstalled:
            import_extra("pygame", "box2d")
            raise
        except NotImplementedError:
            frame = None
        except Exception as error:
            is_mujoco = hasattr(self.env.unwrapped, "mujoco_renderer")
            hint = " With no display, set MUJOCO_GL=egl or osmesa." if is_mujoco else ""
            raise InputError(f"its render failed: {error}{hint}") from error
        if np.ndim(frame) != 3:
            raise InputError(
                "it has no picture. With render_mode='rgb_array', render must give one."
            )
        return np.asarray(frame)

    def close(self) -> None:
        """Let go of it too: an emulator that is still alive at exit prints a page of leaks."""
        self.env.close()
        del self.env, self._step, self._owner
