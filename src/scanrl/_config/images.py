"""Whether a task has the images that an algorithm's config asks for."""

from typing import Any

import jax
import numpy as np

from scanrl._core.contract import Needs
from scanrl._core.env import Env, copies_of, is_hosted, spaces_of
from scanrl._core.errors import InputError
from scanrl._core.layers import LEAST_SIDE, height_axis, is_frame
from scanrl._core.log import log
from scanrl._core.settings import RunConfig
from scanrl._core.spaces import Leaf

_MOST_CHANNELS = 4  # that a first axis may have and still look like a stack of planes


def image_problems(needs: Needs, cfg: RunConfig, env: Env) -> dict[str, str]:
    if not needs.images:
        return {}
    observation = spaces_of(env).observation
    if needs.actor_obs and needs.critic_obs:
        observation = {key: observation[key] for key in (*needs.actor_obs, *needs.critic_obs)}
    parts = jax.tree.leaves(observation)
    chosen: Any = cfg
    for name in needs.images.split("."):
        chosen = getattr(chosen, name, None)
    if chosen == "nature":
        why = _frame_problem(needs.images, parts)
        _warn_of_unscaled_pixels(needs.images, env)
    else:
        why = _grid_problem(needs.images, [list(part.shape) for part in parts], is_hosted(env))
    return {needs.images: why} if why else {}


def _frame_problem(key: str, parts: list[Leaf]) -> str | None:
    shapes = [[*part.shape, *[part.categories] * bool(part.categories)] for part in parts]
    wanted = f"nature needs images of at least {LEAST_SIDE}×{LEAST_SIDE}"
    if not any(map(is_frame, shapes)):
        return (
            f"{wanted}, and this task's observation is {', '.join(map(str, shapes))}. "
            "Resize them, or use cnn for a small grid and mlp for anything else."
        )
    for part, shape in zip(parts, shapes, strict=True):
        if is_frame(shape):
            try:
                height_axis(shape)
            except InputError as error:
                return f"nature {error}"
        elif len(shape) > 2:
            log.warning(f"{key}: {wanted}, so the part that is {part} is only flattened.")
    return None


def _warn_of_unscaled_pixels(key: str, env: Env) -> None:
    task = copies_of(env)[0].task
    if (declared := task.declared_bounds()) is None:
        return
    structure: Any
    parts, structure = jax.tree.flatten(task.spaces.observation)
    for part, bounds in zip(parts, structure.flatten_up_to(declared), strict=True):
        if is_frame(part.shape) and part.dtype != "uint8" and bounds and np.max(bounds.high) == 255:
            log.warning(
                f"{key}: nature divides only uint8 pixels by 255, and these are {part}, up to 255. "
                "Unless they are normalised, give them as uint8, or scale them to [0, 1]."
            )


def _grid_problem(key: str, shapes: list[list[int]], is_hosted: bool) -> str | None:
    images = [shape for shape in shapes if len(shape) == 3]
    wanted = "cnn needs an observation of shape [height, width, channels]"
    move = "If the channels come first, put them last in the environment"
    if not images:
        other = "nature" if any(map(is_frame, shapes)) else "mlp"
        return f"{wanted}, and this task's is {', '.join(map(str, shapes))}. Use {other}."
    for shape in images:
        # Gymnasium stacks frames first. Other tasks only warn, as stored runs must resume.
        if is_hosted and shape[0] < LEAST_SIDE <= min(shape[1:]):
            return f"{wanted}, and this task's is {shape}. Use nature, or put the channels last."
        if 1 < shape[0] <= _MOST_CHANNELS < shape[1] == shape[2]:
            log.warning(f"{key}: {wanted}, and this task's is {shape}. {move}.")
    return None
