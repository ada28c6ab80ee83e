"""The `options` of `make_train`'s functions: values that are arguments, and may be traced."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from scanrl._config import search, sweeps
from scanrl._config.experiment import Experiment
from scanrl._core.env.env import Env, held_out_of, vector_envs_of
from scanrl._core.errors import InputError, brief, silenced, suggest
from scanrl._core.options.declare import rule_of
from scanrl._core.options.settings import (
    EnvConfig,
    RunConfig,
    Schedule,
    Settings,
    keys_by_name,
    options_of,
    with_options,
)
from scanrl._core.options.validate import unmet_need
from scanrl._core.trees import flatten_dict
from scanrl._speed.jax_internals import outside_any_trace
from scanrl._tasks.checked import CheckedVectorEnv
from scanrl._tasks.suites import in_projects

_PARAMETERS = "init_params"


class _Task(NamedTuple):
    config: EnvConfig
    vector: CheckedVectorEnv
    keys: dict[str, str]  # for each parameter that an option sets, the option's key


class TracedOptions:
    """`reload` gives the experiment again with more overrides, and `build` its environments."""

    def __init__(
        self,
        experiment: Experiment,
        cfg: RunConfig,
        env: Env,
        reload: Callable[[dict[str, str]], Experiment],
        build: Callable[[Settings], Env],
    ) -> None:
        self._settings, self._cfg, self._env = experiment.settings, cfg, env
        self._reload, self._build = reload, build
        self._tunable = search.tunables_of(cfg.replace(dataset=None))
        self._tasks = functools.cache(self._traceable_tasks)

    def read(self, options: Any, has_task: bool = True) -> dict[str, jax.Array]:
        """The values as float32 arrays, under their full keys."""
        if not isinstance(options, Mapping | None):
            raise InputError(
                f"options is a {type(options).__name__}. Give a dict, such as {{'lr': 1e-3}}."
            )
        values: dict[str, jax.Array] = {}
        for name, given in flatten_dict(options or {}).items():
            if (key := self._full_key(name)) in values:
                raise InputError(f"options: {key} is given twice. Keep one.")
            if not (has_task or key in self._tunable):
                raise InputError(f"options: {name} has no effect on a policy. Remove it.")
            values[key] = _as_array(name, given)
            if key in self._tunable:
                self._check_value(key, given)
            elif not np.isfinite(_known(given)).all():
                raise InputError(f"options: {name} must be finite, not {given}.")
        if keys := self._task_keys(values):
            with outside_any_trace():  # checking a task plays it
                self._tasks(keys)
        return values

    def config(self, values: Mapping[str, Any]) -> RunConfig:
        """The algorithm's `cfg` with these values, named by full keys or as a schedule has them."""
        cfg = self._with_no_null(values)
        by_name = {name: values[key] for name, key in keys_by_name(cfg).items() if key in values}
        return with_options(cfg, {**values, **by_name})

    def env(self, values: Mapping[str, jax.Array]) -> Env:
        """The environments with these values of their parameters."""
        if not (keys := self._task_keys(values)):
            return self._env
        vectors, count = [], len(self._settings.env)
        for config, vector, own in self._tasks(keys):
            with in_projects(config):
                given = {name: values[key] for name, key in own.items()}
                vectors.append(vector.with_parameters(given) if given else vector)
        return Env(vectors[:count], vectors[count:])

    def _full_key(self, name: str) -> str:
        if name.startswith(("env.", "eval_env.")) and f".{_PARAMETERS}." in name:
            return name
        if len(found := sweeps.matches(name, self._tunable)) == 1:
            return found[0]
        if found:
            raise InputError(
                f"options: {name} could mean {' or '.join(found)}. Write one of those."
            )
        known = [*keys_by_name(self._with_no_null(self._tunable)), f"env.{_PARAMETERS}.NAME"]
        raise InputError(
            f"options: '{brief(name)}' is not a tunable option. {suggest(name[:100], known)} "
            "Give any other key to make_train, as an override."
        )

    def _check_value(self, key: str, given: Any) -> None:
        cfg = self._with_no_null([key])
        name = next(name for name, full in keys_by_name(cfg).items() if full == key)
        owner, field = search.declaration(cfg, name)
        schedule, shape = cfg.train.schedule, np.shape(options_of(cfg)[name])
        if why := unmet_need(owner, field):
            raise InputError(f"options: {name} {why}")
        if isinstance(schedule, Schedule) and name in schedule.options:
            raise InputError(f"options: train.schedule sets {name} too. Remove it from one.")
        if (found := jnp.asarray(given).shape) != shape:
            raise InputError(
                f"options: {name} has shape {list(found)}. Give one of shape {list(shape)}, and "
                "use jax.vmap for several values."
            )
        known = _known(given)
        if not all(np.isfinite(x) and rule_of(field).allows(x) for x in known.flat):
            bounds = " and ".join(filter(None, ("finite", rule_of(field).bounds)))
            raise InputError(f"options: {name} must be {bounds}, not {known.tolist()}.")

    def _with_no_null(self, keys: Any) -> RunConfig:
        """An option that is null needs a number before it can be traced."""
        cfg = self._cfg
        for key in (key for key in keys if self._tunable.get(key, 0) is None):
            cfg = search.with_option(cfg, key.split("."), 0.0)
        return cfg

    def _task_keys(self, values: Mapping[str, Any]) -> tuple[str, ...]:
        return tuple(sorted(key for key in values if f".{_PARAMETERS}." in key))

    def _traceable_tasks(self, keys: tuple[str, ...]) -> list[_Task]:
        """The tasks, built again as if they drew the parameters that these keys set.

        To find those, the config is read again with each key as its own value. So an option
        reaches just the tasks that the same override would, held-out ones included.
        """
        with silenced():
            marked = self._reload({key: key for key in keys}).settings
        owns = [
            {name: x for name, x in flatten_dict(config.init_params).items() if x in keys}
            for config in (*marked.env, *marked.eval_env)
        ]
        settings, count = self._settings, len(self._settings.env)
        entries = zip((*settings.env, *settings.eval_env), _vectors(self._env), owns, strict=True)
        try:
            configs = [
                config.replace(randomize=config.randomize | vector.ranges_for(own))
                for config, vector, own in entries
            ]
            with silenced():
                env = self._build(settings.replace(env=configs[:count], eval_env=configs[count:]))
                tasks = list(map(_Task, configs, _vectors(env), owns))
            for config, vector, own in tasks:
                with in_projects(config):
                    vector.refuse_other_spaces(own)
        except InputError as error:
            how = "An option is traced, as a parameter of env.randomize is."
            raise InputError(f"options: {error}\n{how}") from error
        return tasks


def _vectors(env: Env) -> list[CheckedVectorEnv]:
    vectors = (*vector_envs_of(env), *held_out_of(env))
    return [vector for vector in vectors if isinstance(vector, CheckedVectorEnv)]


def _known(given: Any) -> np.ndarray:
    """The numbers of a value; or none, if it is traced."""
    try:
        return np.asarray(given, float)
    except jax.errors.TracerArrayConversionError:
        return np.zeros(0)


def _as_array(name: str, given: Any) -> jax.Array:
    try:
        array = jnp.asarray(given)
    except (TypeError, ValueError, OverflowError):
        array = None
    if array is None or not jnp.isdtype(array.dtype, ("integral", "real floating")):
        raise InputError(f"options: {name} is {given!r:.60}. Give a number or an array of numbers.")
    return array.astype(jnp.float32)
