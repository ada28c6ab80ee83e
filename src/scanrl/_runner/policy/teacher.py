"""Loading the run that `policy.teacher` names, and fitting it to the student's tasks."""

from dataclasses import replace
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp

from scanrl._config.checks import needs_of
from scanrl._config.opponents import OpponentPath
from scanrl._config.teacher import takes_teacher, teacher_of
from scanrl._core.algorithm.layers import precision
from scanrl._core.env.adapter import TimeStep
from scanrl._core.env.advice import Adviser
from scanrl._core.env.env import Env, spaces_of, vector_envs_of
from scanrl._core.env.evaluation import first_memory
from scanrl._core.env.spaces import Spaces
from scanrl._core.errors import InputError, log
from scanrl._core.options.settings import EnvConfig, RunConfig, Settings
from scanrl._runner.policy.observations import only
from scanrl._runner.policy.policy import SavedRun
from scanrl._runner.store.opponents import frozen_copy
from scanrl._tasks.user_tasks import is_own


def with_teacher(env: Env, settings: Settings) -> Env:
    """`env`, whose tasks now have the config's teacher, if its algorithm takes one."""
    if not takes_teacher(type(settings.policy)):
        return env
    if (wanted := teacher_of(settings.policy)) is None:
        raise InputError(
            "policy.teacher: this algorithm learns from another run. Give that run's directory."
        )
    path = cast(OpponentPath, wanted.run)
    try:
        saved = SavedRun(frozen_copy(path, [wanted.checkpoint]), wanted.checkpoint)
    except InputError as error:
        raise InputError(f"policy.teacher: {error}") from error
    try:
        cfg, agent = saved.member(wanted.member)
    except InputError as error:  # which names the copy
        raise InputError(f"policy.teacher: {str(error).replace(str(saved.path), path)}") from error

    read = only(saved.spaces.observation, saved.keys_read(needs_of(saved.algorithm, cfg).actor_obs))
    if why := _misfit(saved.spaces, read, spaces_of(env)):
        raise InputError(f"policy.teacher: {path} {why}")
    if not wanted.any_task:
        _check_tasks(path, saved.experiment.settings.env, settings.env)
    memory = partial(first_memory, saved.standalone, cfg)
    adviser = Adviser(partial(_act, saved, cfg, agent, read), memory, (str(path), saved.path))
    for vector in vector_envs_of(env):
        vector.teacher = adviser
    return env


def _act(
    saved: SavedRun, cfg: RunConfig, agent: Any, read: Any, now: TimeStep, memory: Any
) -> tuple[jax.Array, Any]:
    obs = now.obs
    if isinstance(read, dict):  # the keys that only its critic read need not be there
        count = len(jax.tree.leaves(obs)[0])
        blank = jax.tree.map(
            lambda x: x.encode(jnp.zeros((count, *x.shape), x.dtype)), saved.spaces.observation
        )
        obs = blank | {key: obs[key] for key in read}
    with precision("float32"):  # as in its evaluation, whatever the student trains in
        action, memory = saved.standalone.act(cfg, saved.env, agent, obs, now.mask, memory, None)
    return action if saved.spaces.discrete else action.clip(-1.0, 1.0), memory


def _misfit(trained: Spaces, read: Any, here: Spaces) -> str | None:
    """`read` is the part of the teacher's observation that it acts on."""
    shown = here.observation
    if isinstance(read, dict) and isinstance(shown, dict):
        if missing := [key for key in read if key not in shown]:
            return (
                f"observes '{missing[0]}', and this task gives only {', '.join(shown)}. Have the "
                "task give it, and hide it from the student with policy.model_cfg.actor_obs."
            )
        shown = {key: shown[key] for key in read}
    theirs = replace(trained, observation=read, history=0)
    ours = replace(here, observation=shown, history=0)
    if theirs == ours:
        return None
    part = "observations" if read != shown else "actions or agents"
    return (
        f"has other {part}: its task and this one differ in {theirs.difference(ours)}. "
        "Give a run that was trained on this task."
    )


def _check_tasks(path: str, trained: tuple[EnvConfig, ...], here: tuple[EnvConfig, ...]) -> None:
    """Two tasks can have the same spaces, and mean other things by them."""

    def name(config: EnvConfig) -> str:
        repeat = f" with action_repeat={config.action_repeat}" * (config.action_repeat > 1)
        return config.task.rpartition(":")[2] + repeat

    known = sorted({name(config) for config in trained})
    for config in (x for x in here if name(x) not in known):
        said = (
            f"policy.teacher: {path} was trained on {', '.join(known)}, and this is "
            f"{name(config)}. If their observations and actions mean the same, set "
            "policy.teacher.any_task=true"
        )
        if not any(is_own(x.task) for x in (config, *trained)):
            raise InputError(f"{said}.")
        log.warning(f"{said} to hide this warning.")  # a user's class may have a subclass for this
