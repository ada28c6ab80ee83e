"""Training and building from Python."""

from collections.abc import Sequence
from pathlib import Path

from scanrl._config.code.entries import one_run
from scanrl._config.code.modules import algorithm_path
from scanrl._config.experiment import Experiment
from scanrl._core.env import Env
from scanrl._core.errors import InputError
from scanrl._core.settings import RunConfig
from scanrl._run.callbacks import Callback
from scanrl._store.loading import load_experiment
from scanrl._store.policy import env_of


def _load(
    config: str | Path | None, overrides: Sequence[str], file: str | Path | None, resume: bool
) -> Experiment:
    items = list(overrides or ())
    if isinstance(overrides, str) or not all(isinstance(item, str) for item in items):
        raise InputError('overrides must be a list of strings, such as ["train.lr=1e-3"].')
    return load_experiment(config, items, algorithm_path(file) if file else None, resume=resume)


def train(
    config: str | Path | None = None,
    overrides: Sequence[str] = (),
    *,
    algorithm: str | Path | None = None,
    resume: bool = False,
    callback: Callback | None = None,
) -> Path:
    """Run a config, as `scanrl train` does, and return the run directory.

    Args:
        config: A YAML file, or a shipped config's name such as "ppo/cartpole".
        overrides: Strings of the form "key=value".
        algorithm: A name or a file to use, whatever `policy.type` says.
        resume: Continue the run that `log.name` names, if there is one.
    """
    from scanrl._run import devices
    from scanrl._run.launch import launch
    from scanrl._tools.plot import write_curves

    with one_run():
        with devices.ready_for_any_run():
            experiment = _load(config, overrides, algorithm, resume)
        return launch(experiment, resume, own_process=False, finish=write_curves, callback=callback)


def build(
    config: str | Path | None = None,
    overrides: Sequence[str] = (),
    *,
    algorithm: str | Path | None = None,
) -> tuple[RunConfig, Env]:
    """The `cfg` and `env` to call an algorithm's functions with, without the runner."""
    with one_run():
        experiment = _load(config, overrides, algorithm, resume=False)
        env = env_of(experiment)
        return experiment.run_config(env), env
