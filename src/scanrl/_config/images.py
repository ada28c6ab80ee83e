"""Whether a task has the images that an algorithm's config asks for."""

import jax

from scanrl._core.contract import Needs
from scanrl._core.env import Env, spaces_of
from scanrl._core.log import log

_MOST_CHANNELS = 4  # that a first axis may have and still look like a stack of planes


def image_problems(needs: Needs, env: Env) -> dict[str, str]:
    if not needs.images:
        return {}
    shapes = [list(part.shape) for part in jax.tree.leaves(spaces_of(env).observation)]
    images = [shape for shape in shapes if len(shape) == 3]
    wanted = "cnn needs an observation of shape [height, width, channels]"
    move = "If the channels come first, put them last in the environment"
    if not images:
        return {
            needs.images: f"{wanted}, and this task's is {', '.join(map(str, shapes))}. Use mlp."
        }
    for shape in images:
        if 1 < shape[0] <= _MOST_CHANNELS < shape[1] == shape[2]:
            log.warning(f"{needs.images}: {wanted}, and this task's is {shape}. {move}.")
    return {}
