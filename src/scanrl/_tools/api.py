"""Training and building from Python."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias

import jax

from scanrl._config import compose
from scanrl._config.experiment import Experiment
from scanrl._config.read import Override
from scanrl._config.sweeps import IsStudy
from scanrl._config.traced import TracedOptions
from scanrl._core.algorithm import layers
from scanrl._core.env.env import Env
from scanrl._core.errors import InputError, log
from scanrl._core.options.settings import RunConfig, Settings
from scanrl._core.replay.filling import prefilled
from scanrl._runner.callback import Callback
from scanrl._runner.policy.envs import env_of, training_env
from scanrl._runner.policy.teacher import with_teacher
from scanrl._runner.pure import Train, refuse_impure
from scanrl._runner.reuse import keeping_programs
from scanrl._runner.store.dataset import load_dataset
from scanrl._runner.store.resume import load_experiment
from scanrl._tasks.project.loading import algorithm_path, one_run

Config: TypeAlias = str | Path | Mapping[str, Any] | None
Overrides: TypeAlias = Sequence[str | Mapping[str, Any]] | Mapping[str, Any]
Algorithm: TypeAlias = str | Path | ModuleType | None


def _readable(
    config: Any, overrides: Any, algorithm: Any
) -> tuple[compose.Config, list[str | Override], Path | None]:
    """The arguments as the command line would give them, with a file for each class and module."""
    from scanrl._config.from_python import config_tree, override_list
    from scanrl._tasks.project.notebooks import module_file

    if not isinstance(config, str | os.PathLike | Mapping | None):
        raise InputError(f"config is a {type(config).__name__}. Give a name, a path or a dict.")
    if not isinstance(algorithm, str | os.PathLike | ModuleType | None):
        raise InputError(
            f"algorithm is a {type(algorithm).__name__}. Give a name, a path or a module."
        )
    algorithm = module_file(algorithm) if isinstance(algorithm, ModuleType) else algorithm
    config = os.fspath(config) if isinstance(config, os.PathLike) else config
    return (
        config_tree(config) if isinstance(config, Mapping) else config,
        override_list(overrides),
        algorithm_path(os.fspath(algorithm)) if algorithm else None,
    )


@keeping_programs()
def train(
    config: Config = None,
    overrides: Overrides = (),
    *,
    algorithm: Algorithm = None,
    resume: bool = False,
    callback: Callback | None = None,
) -> Path:
    """Run a config, as `scanrl train` does, and return the run's or the study's directory.

    Args:
        config: A YAML file, a shipped config's name such as "ppo/cartpole", or a dict.
        overrides: Strings of the form "key=value", or a dict, nested or with dotted keys.
            In a dict, `env.task` may be a class, and `policy.type` a module.
        algorithm: A name, a file or a module to use, whatever `policy.type` says.
        resume: Continue the run that `log.name` names, if there is one.
        callback: Called with each logging point's rows, one for each member. If it returns False
            the run is saved and ends. If it raises, the run is saved first.
    """
    from scanrl._runner import devices
    from scanrl._runner.launch import launch
    from scanrl._tools.analysis.plot import write_curves

    if not (callback is None or callable(callback)):
        raise InputError(f"callback is a {type(callback).__name__}. Give a function of the rows.")
    with contextlib.suppress(IsStudy), one_run():
        with devices.ready_for_any_run():
            given = _readable(config, overrides, algorithm)
            experiment = load_experiment(*given, resume=resume)
        return launch(experiment, resume, own_process=False, finish=write_curves, callback=callback)
    from scanrl._tools.study.run import train_here

    return train_here(*given, resume, callback)


def make_train(
    config: Config = None, overrides: Overrides | None = None, *, algorithm: Algorithm = None
) -> Train:
    """A run as a pure function, `agent, metrics = train(key, options=None)`. It writes no file.

    The arguments are those of `scanrl.train`. The key takes the place of the config's `seed`.
    """
    from scanrl._config.from_python import override_list
    from scanrl._runner import devices

    with one_run():
        source, words, file = _readable(config, overrides, algorithm)
        try:
            experiment = load_experiment(source, words, file)
        except IsStudy:
            raise InputError(
                "make_train: this config's sweep takes several programs. Call make_train for each "
                "value, or use scanrl.train."
            ) from None
        refuse_impure(experiment, None)
        env = training_env(experiment.settings, None, None)
        refuse_impure(experiment, env)
        devices.available(experiment.settings)  # which refuses what they cannot do
        cfg, folder = experiment.run_config(env), Path.cwd()
        cfg = cfg.replace(dataset=jax.device_put(load_dataset(cfg, env)))

        def reload(more: dict[str, str]) -> Experiment:
            with contextlib.chdir(folder), one_run():
                return load_experiment(source, [*words, *override_list(more)], file)

        def rebuild(settings: Settings) -> Env:
            with contextlib.chdir(folder), one_run():
                return training_env(settings, None, None)

        return Train(experiment, cfg, env, TracedOptions(experiment, cfg, env, reload, rebuild))


def build(
    config: Config = None, overrides: Overrides = (), *, algorithm: Algorithm = None
) -> tuple[RunConfig, Env]:
    """The `cfg` and `env` to call an algorithm's functions with, without the runner."""
    with one_run():
        experiment = load_experiment(*_readable(config, overrides, algorithm))
        if experiment.acting.rollout_mode == "async":
            log.warning(
                "policy.rollout_mode=async: an algorithm's own `train` collects and learns in "
                "turn, with fresh weights. Only scanrl.train and the command overlap the two."
            )
        if experiment.settings.train.init_from:
            log.warning(
                "train.init_from: an algorithm's own `init` starts afresh. "
                "scanrl.load_policy(run).agent has a run's weights."
            )
        if experiment.settings.train.schedule:
            log.warning("train.schedule: `cfg` has its first values. Only a run goes through it.")
        if (wanted := experiment.settings.train.precision) not in (
            "float32",
            layers.current_precision(),
        ):
            raise InputError(
                f"train.precision: only a run tells the layers to use {wanted}. Call build, and "
                f'the algorithm\'s functions, inside `with scanrl.precision("{wanted}"):`.'
            )
        env = with_teacher(env_of(experiment), experiment.settings)
        cfg = experiment.run_config(env)
        data = jax.device_put(load_dataset(cfg, env))
        if data is not None and cfg.buffer.type == "ReplayBuffer":
            cfg = cfg.replace(buffer=prefilled(cfg.buffer, data))
        return cfg.replace(dataset=data), env
