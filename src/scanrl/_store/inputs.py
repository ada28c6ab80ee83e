"""Every file that an experiment depends on: those that it names, and what they import and read."""

import functools
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from scanrl._config import dump
from scanrl._config.code import assets, imports, releases
from scanrl._config.code.assets import Asset, Reader
from scanrl._config.code.entries import Entry, entry_of, stay_in
from scanrl._config.code.projects import Contents
from scanrl._config.experiment import Experiment
from scanrl._config.own_tasks import user_task
from scanrl._core.errors import InputError
from scanrl._core.settings import EnvConfig

_IN_MODULE = re.compile(r"(\w+)[\w.]*:.+")


class Need(NamedTuple):
    """A file, and how it is reached."""

    asset: Asset
    entry: str | None  # the copy's name of the Python file that needs it
    module: str | None = None
    named: str | None = None  # the path in the config that is this file, or leads to it


def copy_names(experiment: Experiment) -> dict[str, str]:
    """The name in the run directory of each Python file that the config names."""
    names = {str(experiment.algorithm.__file__): "algorithm.py"}
    if experiment.workflow:
        names[str(experiment.workflow.__file__)] = "workflow.py"
    for own in filter(None, map(user_task, _code_named(experiment))):
        name = own[0].name
        while str(own[0]) not in names and name in (*names.values(), "workflow.py", "__init__.py"):
            name = f"env_{name}"
        names.setdefault(str(own[0]), name)
    return names


def _envs(experiment: Experiment) -> tuple[EnvConfig, ...]:
    return (*experiment.settings.env, *experiment.settings.eval_env)


def _code_named(experiment: Experiment) -> Iterator[str]:
    """Each task and wrapper, as the config names it."""
    for env in _envs(experiment):
        yield env.task
        yield from (str(x.get("type") if isinstance(x, Mapping) else x) for x in env.wrappers)


def _arguments(env: EnvConfig) -> list[Any]:
    """Of a task and its wrappers."""
    wrappers = (each for each in env.wrappers if isinstance(each, Mapping))
    return [env.env_kwargs, *(x for each in wrappers for k, x in each.items() if k != "type")]


class Inputs:
    def __init__(self, experiment: Experiment) -> None:
        self.experiment = experiment
        self._named: list[Need] | None = None
        self._contents: tuple[int, dict[str, Contents]] = (-1, {})

    @functools.cached_property
    def entries(self) -> dict[str, Entry]:
        """By the names of their copies."""
        try:
            return {name: entry_of(Path(x)) for x, name in copy_names(self.experiment).items()}
        except OSError as error:
            raise InputError(f"{error.filename}: cannot be read ({error.strerror}).") from None

    def settle(self) -> None:
        """Before the environment is built: enter the projects, and read what the config names."""
        if self._named is None:
            for entry in self.entries.values():
                if entry.is_own:
                    stay_in(entry.project)
            self._named = list(self._named_files())

    def progress(self) -> int:
        return len(assets.written) + sum(x.project.progress() for x in self.entries.values())

    def contents(self) -> dict[str, Contents]:
        if self._contents[0] != self.progress():
            try:
                found = {name: entry.contents() for name, entry in self.entries.items()}
            except OSError as error:
                raise InputError(f"{error.filename}: cannot be read ({error.strerror}).") from None
            self._contents = self.progress(), found
        return self._contents[1]

    def needs(self) -> list[Need]:
        """What is known so far. It grows as the user's code is run and traced."""
        found = [need for need in self._named or () if need.asset.path not in assets.written]
        known = {need.asset.path for need in found if need.named}
        places = self.absolute_paths()
        for name, contents in self.contents().items():
            entry = self.entries[name]
            for module, path in contents.modules.items():
                found.append(Need(_as_asset(path, entry), name, module))
            for path, asset in contents.assets.items():
                named = next((text for text, x in places.items() if path.is_relative_to(x)), None)
                if named and not entry.path.is_relative_to(places[named]):
                    found += [Need(asset, None, named=named)] * (path not in known)
                elif path != entry.path:
                    found.append(Need(asset, name))
        return list({(x.asset.path, *x[1:]): x for x in found}.values())

    def place_of(self, text: str) -> Path:
        """Where a path in the config leads."""
        return Path(os.path.abspath(os.path.expanduser(self.experiment.stored_as.get(text, text))))

    def absolute_paths(self) -> dict[str, Path]:
        given: list[Any] = [self.experiment.settings.policy]
        given += [(_arguments(env), env.init_params) for env in _envs(self.experiment)]
        texts = map(self._as_written, _texts(dump.plain(given)))
        return {text: self.place_of(text) for text in texts if text.startswith(("/", "~/"))}

    def paths_in_code(self) -> list[Path]:
        """The absolute paths that the user's code spells out."""
        texts: set[str] = set()
        for name, entry in self.entries.items():
            for path in (entry.path, *self.contents()[name].modules.values()):
                texts |= imports.mentioned(entry.project.source(path), "")[1]
        return [Path(os.path.expanduser(x)) for x in texts if x.startswith(("/", "~/")) and x[1:]]

    def versions(self) -> dict[str, str]:
        """Of the installed packages that the user's code imports, or that a task lies in."""
        named = (_IN_MODULE.fullmatch(x) for x in _code_named(self.experiment) if not user_task(x))
        tops = {match[1] for match in named if match}
        tops = tops.union(*(contents.installed for contents in self.contents().values()))
        return {name: x for top in sorted(tops) for name, x in imports.versions(top).items()}

    def _as_written(self, text: str) -> str:
        return next((was for was, now in self.experiment.stored_as.items() if now == text), text)

    def _named_files(self) -> Iterator[Need]:
        """The files in the tasks' arguments, which a C library may open unseen."""
        names = copy_names(self.experiment)
        for env in _envs(self.experiment):
            own = user_task(env.task)
            entry = self.entries[names[str(own[0])]] if own else None
            for text in map(self._as_written, _texts(dump.plain(_arguments(env)))):
                if entry and own and not text.startswith(("/", "~/")):
                    reader = Reader(entry.path, [])
                    reader.note(text if os.path.isfile(text) else entry.path.parent / text)
                    yield from (Need(x, names[str(own[0])]) for x in reader.assets.values())
                elif os.path.isfile(place := self.place_of(text)):
                    reader = Reader(entry.path if entry else Path.cwd() / "config.yaml", [])
                    reader.note(place)
                    yield from (Need(x, None, named=text) for x in reader.assets.values())


def _as_asset(path: Path, entry: Entry) -> Asset:
    source = entry.project.source(path)
    if assets.is_private(path, entry.path):
        return Asset(path, None, len(source), None, None, assets.PRIVATE)
    return Asset(path, None, len(source), releases.digest(source), source, None)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield from [value] * (bool(value) and "\0" not in value)
    elif isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item)
