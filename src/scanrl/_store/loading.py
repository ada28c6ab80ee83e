"""Reading a config that belongs to a run: its own, or one that resumes it after an upgrade."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from scanrl._config import dump
from scanrl._config.code import releases
from scanrl._config.code.releases import Release
from scanrl._config.compose import find_config
from scanrl._config.experiment import Experiment
from scanrl._config.files import standing_in
from scanrl._config.overrides import Override
from scanrl._config.resolve import load
from scanrl._config.stored import is_run
from scanrl._core.errors import InputError
from scanrl._core.log import log
from scanrl._core.options.hints import default_of, walk
from scanrl._core.options.nodes import Node
from scanrl._store import provenance, records
from scanrl._store.differences import flat, key_differences, stored_experiment
from scanrl._store.directory import named_run
from scanrl._store.inputs import Inputs
from scanrl._store.stored_project import StoredProject

Read = Callable[[], Experiment]
_METHOD = ("algorithm", "workflow")


def load_experiment(
    config: str | Path | Node | None,
    overrides: Sequence[str | Override] = (),
    file: Path | None = None,
    *,
    resume: bool = False,
    check_tasks: bool = True,
) -> Experiment:
    """As `resolve.load`, but what a run has stored is taken from the run."""
    source = config if config is None or isinstance(config, Node) else find_config(config)
    read = partial(_read, source, overrides, file, check_tasks=check_tasks, resume=resume)
    is_pipe = isinstance(source, Path) and not os.path.isfile(source)
    if not resume or is_pipe:  # which can be read only once
        return read()
    try:
        given = read()
    except InputError:  # overrides that suited a shipped config may not suit it today
        for release in reversed(releases.releases()):
            then = _attempt(read, release, {})
            if then and _begun(then) and (found := _across_upgrade(then, read, is_today=False)):
                return found
        raise
    return (_begun(given) and _across_upgrade(given, read, is_today=True)) or given


def _read(
    source: Path | Node | None, overrides: Sequence[str | Override], file: Path | None, **how: bool
) -> Experiment:
    path = source if isinstance(source, Path) else None
    is_stored = path and path.name == "config.yaml" and is_run(path.parent)
    project = StoredProject(path.resolve().parent) if path and is_stored else None
    try:
        experiment = load(source, overrides, file, **how)
    except InputError as error:
        if project and "cannot be loaded" in str(error) and (advice := project.advice(str(error))):
            raise InputError(f"{error}{advice}") from error
        raise
    experiment = project.redirected(experiment) if project else experiment
    algorithm = Path(experiment.algorithm.__file__)
    if algorithm.name == "algorithm.py" and is_run(algorithm.parent):
        with contextlib.suppress(InputError):
            name = records.read_summary(algorithm.parent)["algorithm"]
            return dataclasses.replace(experiment, algorithm_name=name)
    return experiment


def _begun(experiment: Experiment) -> Path | None:
    run = named_run(experiment)
    return run if run and is_run(run) else None


def _across_upgrade(given: Experiment, read: Read, is_today: bool) -> Experiment | None:
    """The same command, with the run's files in place of those that only an upgrade changed."""
    run, inputs = _begun(given), Inputs(given)
    assert run is not None
    copies = dict(_upgraded_files(run, inputs))
    mark, every = provenance.shipped_mark(records.read_summary(run)), releases.releases()[::-1]
    hashes = {releases.digest(copy.read_bytes()) for copy in copies.values()}
    readings = [x for x in every if releases.mark(x) == mark != releases.mark()] + [None]
    readings += [x for x in every if x not in readings and hashes & set(x.hashes.values())]
    if is_today and not copies and readings == [None]:
        return None
    found: list[Experiment] = []
    for release in readings:
        experiment = _attempt(read, release, copies)
        if experiment is None and copies:  # the command may name an option that is newer
            tasks = {path: copy for path, copy in copies.items() if copy.stem not in _METHOD}
            experiment = _without_new_options(run, _attempt(read, release, tasks), copies)
        if experiment is None:
            continue
        found.append(experiment)
        with contextlib.suppress(InputError), _quiet():
            if not key_differences(stored_experiment(run, Inputs(experiment)), experiment):
                names = ", ".join(copy.name for copy in copies.values())
                kept = [f"its own stored {names}"] if names else []
                if release and not (is_today and _reads_alike(read, copies, experiment)):
                    kept.append(f"the shipped configs as {release.version} had them")
                note = f"scanrl has been upgraded since {run.name} began. It goes on with "
                return dataclasses.replace(
                    experiment, upgrade=f"{note}{' and '.join(kept)}." if kept else ""
                )
    return found[0] if found else None  # which is refused, with only the user's own changes shown


def _reads_alike(read: Read, copies: Mapping[Path, Path], experiment: Experiment) -> bool:
    today = _attempt(read, None, copies)
    return today is not None and today.to_dict() == experiment.to_dict()


def _upgraded_files(run: Path, inputs: Inputs) -> Iterator[tuple[Path, Path]]:
    """Each unedited shipped file that the run holds an earlier release's version of, and that."""
    project = StoredProject(run)
    for name, entry in inputs.entries.items():
        shipped, copy = releases.shipped_name(entry.path, entry.source), run / project.file_of(name)
        if shipped and os.path.isfile(copy) and os.access(copy, os.R_OK):
            stored = releases.digest(copy.read_bytes())
            is_released = any(x.hashes.get(shipped) == stored for x in releases.releases())
            if is_released and stored != releases.digest(entry.source):
                yield entry.path, copy


def _attempt(read: Read, release: Release | None, copies: Mapping[Path, Path]) -> Experiment | None:
    with contextlib.suppress(InputError), _quiet():  # noqa: SIM117
        with releases.reading_as(release), standing_in(copies):
            return read()
    return None


def _without_new_options(
    run: Path, given: Experiment | None, copies: Mapping[Path, Path]
) -> Experiment | None:
    """`given` with the run's algorithm and workflow, if their new options are at the defaults."""
    if given is None:
        return None
    with _quiet():
        stored = _read(run / "config.yaml", (), None, check_tasks=False)
    if (stored.pbt is None) != (given.pbt is None):
        return None
    pbt = stored.pbt and stored.pbt.replace(num_iters=given.pbt.num_iters)
    changed = [
        *_changed(stored.settings.policy, given.settings.policy, "policy."),
        *(_changed(pbt, given.pbt, "") if pbt else ()),
    ]
    if changed:
        raise InputError(
            f"{run} cannot be resumed, as this would change its training:\n"
            + "\n".join(changed)
            + "\nUndo that, or choose another log.name."
        )
    is_kept = {name: run / f"{name}.py" in copies.values() for name in _METHOD}
    changes: dict[str, Any] = {name: getattr(stored, name) for name in is_kept if is_kept[name]}
    if is_kept["algorithm"]:
        changes["settings"] = given.settings.replace(policy=stored.settings.policy)
    return dataclasses.replace(given, **changes, pbt=pbt if is_kept["workflow"] else given.pbt)


def _changed(then: Any, now: Any, prefix: str) -> Iterator[str]:
    before, after = flat(dump.plain(then)), flat(dump.plain(now))
    defaults = {key: dump.plain(default_of(declared)) for key, _, declared in walk(type(now))}
    for key, value in after.items():
        if key in before and before[key] != value:
            yield f"  {prefix}{key}: was {before[key]!r}, is now {value!r}"
        elif key not in before and flat(defaults).get(key, dataclasses.MISSING) != value:
            yield f"  {prefix}{key}: is now {value!r}, and is newer than the run's own files"


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The config's warnings have been given once."""

    def drop(record: logging.LogRecord) -> bool:
        return False

    log.addFilter(drop)
    try:
        yield
    finally:
        log.removeFilter(drop)
