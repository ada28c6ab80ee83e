"""Reading a config that belongs to a run: its own, or one that resumes it after an upgrade."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from scanrl._config import load
from scanrl._config.code import load_module, standing_in
from scanrl._config.compose import Config, find_config
from scanrl._config.experiment import Experiment
from scanrl._config.read import Override, is_run
from scanrl._core.errors import InputError, silenced
from scanrl._core.options.problems import Problems
from scanrl._runner.store import provenance, records
from scanrl._runner.store.differences import key_differences, stored_experiment
from scanrl._runner.store.directory import named_run, task_label
from scanrl._runner.store.inputs import Inputs
from scanrl._runner.store.opponents import refuse_missing_functions, with_stored_opponents
from scanrl._runner.store.stored_project import StoredProject
from scanrl._tasks.project.assets import digest
from scanrl._tasks.project.loading import is_shipped


def load_experiment(
    config: Config,
    overrides: Sequence[str | Override] = (),
    file: Path | None = None,
    *,
    resume: bool = False,
    check_tasks: bool = True,
) -> Experiment:
    """As `load.load`, but what a run has stored is taken from the run."""
    source = find_config(config) if isinstance(config, str | Path) else config
    read = partial(_read, source, overrides, file, check_tasks, resume)
    is_pipe = isinstance(source, Path) and not os.path.isfile(source)  # it can be read only once
    if resume and not is_pipe:
        script = load_module(file) if file else None
        with silenced():
            tree = load.read(source, overrides, Problems(), script)[1]
        run = load.named_run(tree)
        if run and provenance.began_with(records.read_summary(run)) != provenance.version():
            return _across_upgrade(run, read)
    return read()


def _read(
    source: Config,
    overrides: Sequence[str | Override],
    file: Path | None,
    check_tasks: bool,
    resume: bool,
    stored: Path | None = None,
) -> Experiment:
    is_stored = isinstance(source, Path) and source.name == "config.yaml" and is_run(source.parent)
    project = StoredProject(Path(str(source)).resolve().parent) if is_stored else None
    try:
        experiment = load.load(source, overrides, file, check_tasks=check_tasks, stored=stored)
    except InputError as error:
        if project and (advice := project.advice(error)):
            raise InputError(f"{error}{advice}") from error
        raise
    experiment = project.redirected(experiment) if project else experiment
    if resume and (run := named_run(experiment)) and is_run(run):
        settings = with_stored_opponents(experiment.settings, run)
        experiment = dataclasses.replace(experiment, settings=settings)
    if check_tasks:
        refuse_missing_functions(experiment.settings)
    algorithm = Path(experiment.algorithm.__file__)
    if algorithm.name == "algorithm.py" and is_run(algorithm.parent):
        with contextlib.suppress(InputError):
            name = records.read_summary(algorithm.parent)["algorithm"]
            return dataclasses.replace(experiment, algorithm_name=name)
    return experiment


def _across_upgrade(run: Path, read: Callable[..., Experiment]) -> Experiment:
    """The same command, with the run's own copies in place of the shipped files that differ."""
    summary, project, copies = records.read_summary(run), StoredProject(run), set[str]()

    def stand_in(path: Path) -> Path:
        name = "algorithm.py" if path.stem == summary["algorithm"] else path.name
        copy = run / project.file_of("workflow.py" if path.name == "pbt.py" else name)
        if not (os.path.isfile(path) and os.path.isfile(copy) and is_shipped(path)):
            return path
        if digest(copy.read_bytes()) == digest(path.read_bytes()):
            return path
        copies.add(copy.name)
        return copy

    def fits(experiment: Experiment) -> bool:
        return not key_differences(stored_experiment(run, Inputs(experiment)), experiment)

    with standing_in(stand_in):
        today = None
        with contextlib.suppress(InputError), silenced():  # its overrides may not suit today's
            today = read()
        is_other = today and (today.algorithm_name, task_label(today)) != (
            summary["algorithm"],
            summary["task"],
        )
        if today and (is_other or fits(today)):
            experiment = read()
        else:
            experiment = read(stored=run / "config.yaml")
            copies.add("config.yaml")
    if not copies:
        return experiment
    note = (
        f"scanrl has been upgraded since {run.name} began. It goes on with its own stored "
        f"{', '.join(sorted(copies))}."
    )
    return dataclasses.replace(experiment, upgrade=note)
