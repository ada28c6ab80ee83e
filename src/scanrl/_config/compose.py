"""From a config, the files in its `defaults` and the command line to one tree, as Hydra does it."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from scanrl._config import aliases, sweeps, syntax
from scanrl._config.merge import Place, is_whole, merge, place_of, placed, removed
from scanrl._config.read import (
    Document,
    Override,
    is_runs_config,
    parse_override,
    read_file,
    shown_path,
)
from scanrl._errors import InputError, brief, log, suggest
from scanrl._options.data import (
    Data,
    Text,
    as_list,
    at,
    described,
    entries,
    is_null,
    nested,
    origins_of,
    source_of,
    text_of,
    to_int,
    without,
)
from scanrl._options.problems import AGENT_GROUPS, MOUNT, Problems
from scanrl._options.settings import GROUPS, HELD_OUT
from scanrl._project.loading import is_shipped, shipped

MAX_FILES = 100
STUDY = "study.json"  # marks a study's folder
SUFFIXES = (".yaml", ".yml", ".json")
BLOCKS = ("agent", "env")  # the shipped groups, which are not ready to run
Config = str | Path | dict[Text, Data] | None  # a path, a shipped name, or data from Python
Trail = tuple[Path, ...]  # the files that led to this one


class Composed(NamedTuple):
    tree: Data
    layers: list[Data]  # that were merged, lowest first
    is_stored: bool  # whether it is a run's own config, with nothing changed
    mounted: set[str]  # the files and lines that came through `group@key`


class Choice(NamedTuple):
    """`group@package: name`, in `defaults` or on the command line."""

    group: str
    package: str
    names: tuple[str, ...]  # none for `null`
    origin: str
    folder: Path | None = None  # of the file that states it
    optional: bool = False
    implied: str = ""  # the group that a path lies in, as `train` for `train/long`

    @classmethod
    def of(cls, key: str, value: Data, origin: str = "", folder: Path | None = None) -> "Choice":
        group, _, package = key.partition("@")
        names = () if is_null(value) else tuple(text_of(x) or "" for x in as_list(value))
        return cls(group.strip("/"), package, names, origin, folder)

    @property
    def keys(self) -> list[str]:
        """The ways to name this entry in an override, the most exact first."""
        exact = f"{self.group}@{self.package}"
        return [exact] if self.package == HELD_OUT else [exact, self.group]


def shipped_configs() -> list[str]:
    """The names of the configs that are ready to run, such as `ppo/cartpole`."""
    return [name for name in _names(shipped("configs")) if name.split("/")[0] not in BLOCKS]


def find_config(config: str | Path) -> Path:
    """The file that `--config` means: a path, a run directory, or a shipped name."""
    path = Path(os.path.expanduser(config))
    name = Path(*path.parts[1:]) if path.parts[:1] == ("configs",) else path
    ours = shipped("configs") / name
    found = first_file([path, path / "config.yaml", Path("configs", name), ours])
    if found is None and os.path.exists(path) and not path.is_dir():
        return path  # a pipe
    if found is None and os.path.isfile(path / STUDY):
        raise InputError(
            f"{path} is a study. Choose one of its runs. Or, to go on with it, add --resume and "
            f"its log.name to its command, which is in {path / STUDY}."
        )
    if found is None:
        hint = suggest(re.sub(r"\.ya?ml$", "", name.as_posix()), shipped_configs())
        raise InputError(f"{brief(str(config), 300)}: no such file or shipped config. {hint}")
    return found


def compose(
    config: Config,
    overrides: Sequence[str | Override],
    problems: Problems,
    fallback: str | None = None,
    stored: Path | None = None,
) -> Composed:
    """Merge a config's files and overrides.

    Args:
        fallback: The config to use when neither `config` nor a `+group=file` gives one.
        stored: A run's `config.yaml`, to take the place of every shipped file.
    """
    parsed = list(filter(None, (parse_override(word, problems) for word in overrides)))
    composer = _Composer(
        problems, [Path("configs"), shipped("configs")], skips_shipped=bool(stored)
    )
    paths = [] if config is None else [composer.begin_at(config)]
    for override in [x for x in parsed if x.swept and x.key == sweeps.CONFIG]:
        paths = composer.with_swept_config(paths, override)
    changes = composer.sort(x for x in parsed if not (x.swept and x.key == sweeps.CONFIG))
    if not paths and fallback and not composer.additions:
        paths = [find_config(fallback)]
    problems.source = shown_path(paths[0]) if paths else ""
    layers = [composer.in_our_terms(layer) for layer in composer.layers(paths)]
    if stored:
        layers.insert(0, read_file(stored, problems).root)
    tree: Data = {}
    for layer in layers:
        tree = merge(tree, layer, problems)
    for change in changes:
        key = change.key.split(".")
        if change.swept and key[0] in AGENT_GROUPS and MOUNT in tree:
            key = [MOUNT, *key]
        if change.sign == "~" and change.key not in composer.dropped and not change.swept:
            tree = removed(tree, aliases.home_of(key), change, problems)
        elif change.sign != "~" and not composer.has_swapped(change):
            source = Text("", change.origin, source_of(change.value).folder)
            layers.append(composer.in_our_terms(nested(key, change.value, source)))
            tree = merge(tree, layers[-1], problems, is_override=True)
    taken = {name for override in parsed for name in override.swept}
    sweeps.stop_at_files(tree, taken, composer.is_swept_group)
    if composer.failures:  # with a file missing, the keys' problems would mislead
        problems.lines += reversed(composer.failures)
        problems.raise_any()
    is_stored = bool(paths and not overrides and is_runs_config(paths[0]))
    return Composed(tree, layers, is_stored, composer.mounted)


@dataclass
class _Composer:
    """Turns files into layers, following their `defaults`.

    Files are visited last to first, so that the latest `override` of a group is met first.
    """

    problems: Problems
    folders: list[Path]  # in which groups are looked for
    skips_shipped: bool = False
    additions: list[Choice] = field(default_factory=list)  # from `+group=name`
    swaps: dict[str, Choice] = field(default_factory=dict)  # by `group` or `group@package`
    swapped: set[str] = field(default_factory=set)  # those that met an entry of `defaults`
    swept: list[str] = field(default_factory=list)  # swept swaps, which add if they meet none
    added: list[str] = field(default_factory=list)  # those that did
    drops: dict[str, Override] = field(default_factory=dict)  # from `~group`
    dropped: set[str] = field(default_factory=set)
    env_layers: list[Data] = field(default_factory=list)  # those that `env=` brought
    mounted: set[str] = field(default_factory=set)
    documents: dict[Path, Document] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)
    files: int = 0

    def fail(self, origin: str, message: str) -> list[Data]:
        self.failures.append(f"{origin}: {message}")
        return []

    def begin_at(self, config: str | Path | dict[Text, Data]) -> Path:
        """The config's file. Data from Python stands for one in the working directory."""
        path = Path.cwd() / "config dict" if isinstance(config, dict) else find_config(config)
        if isinstance(config, dict):
            self.documents[path] = Document(config, "")
        self.folders.insert(0, path.parent)
        return path

    def with_swept_config(self, paths: list[Path], swept: Override) -> list[Path]:
        """A swept config, and above it the study's own, unless that is one to be replaced."""
        name = swept.value
        if not isinstance(name, Text) or is_null(name):
            message = f"expected a config's path or name, got {described(name)}."
            raise InputError(f"{swept.origin}: sweep.{sweeps.CONFIG}: {message}")
        if paths and not name.folder:
            trial = _Composer(Problems(), self.folders, documents=dict(self.documents))
            if any(at(x.get(MOUNT, x), "policy", "type") for x in trial.visit(paths)):
                log.warning(f"{shown_path(paths[0])} is not used, as sweep.config replaces it.")
                paths = []
        near = [name.folder / name, name.folder / name / "config.yaml"] if name.folder else []
        return [self.begin_at(first_file(near) or str(name)), *paths]

    def in_our_terms(self, layer: Data) -> Data:
        """Without other kits' keys, and with the content of each file that `eval_env` names."""
        layer = aliases.with_our_keys(layer, self.problems)
        items = as_list(layer.get(HELD_OUT))
        if not any(map(_is_name, items)):
            return layer
        envs = (self.env_of(item) if _is_name(item) else item for item in items)
        return layer | {HELD_OUT: [entry for env in envs for entry in as_list(env)]}

    def env_of(self, name: Text) -> Data:
        composer = _Composer(self.problems, self.folders, failures=self.failures)
        tree: Data = {"env": {}}
        for layer in composer.include(
            Choice.of("env", name, name.origin, name.folder), Place(), ()
        ):
            tree = merge(tree, layer, self.problems)
        return tree["env"]

    def sort(self, overrides: Iterable[Override]) -> list[Override]:
        """Note the files to add, and what may swap or drop a group. Returns what may set a key."""
        changes = []
        for override in overrides:
            sign, key, value, origin = override[:4]
            if override.swept and key not in BLOCKS:  # it replaces a file that the command adds
                self.additions = [x for x in self.additions if key not in x.keys]
                self.swept.append(key)
            if sign == "~":
                self.drops[key] = override
            elif key != HELD_OUT and _names_files(value) and not is_null(value):
                choice = Choice.of(key, value, origin)
                if "." not in choice.group and sign == "+" and self.is_group(choice):
                    self.additions.append(choice)
                    continue
                if "." not in choice.group and (isinstance(value, Text) or self.has_files(choice)):
                    self.swaps[key] = choice
            changes.append(override)
        return sorted(changes, key=lambda x: x.key != HELD_OUT or bool(entries(x.value)))

    def has_swapped(self, override: Override) -> bool:
        return _names_files(override.value) and override.key in (*self.swapped, *self.added)

    def is_swept_group(self, name: str, values: Data) -> bool:
        choices = [Choice.of(name, item) for item in as_list(values) if not is_null(item)]
        if name.startswith("+") or name.partition("@")[0] in BLOCKS:
            return True
        return bool(choices) and all(x.names and self.has_files(x) for x in choices)

    def is_group(self, choice: Choice) -> bool:
        has_folder = any(os.path.isdir(folder / choice.group) for folder in self.folders)
        return choice.group in BLOCKS or has_folder or choice.names[0].endswith(SUFFIXES)

    def has_files(self, choice: Choice) -> bool:
        homes = [x / choice.group for x in self.folders if os.path.isdir(x / choice.group)]
        return all(first_file(home / name for home in homes) for name in choice.names)

    def layers(self, paths: list[Path]) -> list[Data]:
        """Every file's content, lowest first."""
        typed = dict(self.swaps)
        layers = self.visit(paths)
        # An `override` may have stood before the entry that it swaps.
        late = {k: v for k, v in self.swaps.items() if v.folder and k not in self.swapped}
        unmet = [key for key in self.swept if key in typed and key not in self.swapped]
        self.added = [key for key in unmet if self.has_files(typed[key])]
        self.additions += [typed.pop(key) for key in self.added]
        if late or self.added:
            self.swaps, self.swapped, self.failures, self.files = late | typed, set(), [], 0
            layers = self.visit(paths)
        return self.with_unmatched_swaps(layers)

    def visit(self, paths: list[Path]) -> list[Data]:
        layers: list[Data] = []
        for choice in reversed(self.additions):
            later = next((key for key in choice.keys if key in self.swaps), None)
            if later and self.swaps[later].folder:
                layers = self.swap(later, choice, Place(), ()) + layers
            else:
                layers = self.include(choice, Place(), ()) + layers
        for path in reversed(paths):
            layers = self.expand(path, Choice("", "", (), ""), Place(), ()) + layers
        return layers

    def with_unmatched_swaps(self, layers: list[Data]) -> list[Data]:
        """Apply an `env=` or `agent=` that met no entry of `defaults`."""
        had_config = bool(layers)
        for key, choice in list(self.swaps.items()):
            if key in self.swapped:
                continue
            if choice.group not in BLOCKS and choice.folder:
                self.fail(choice.origin, f"`defaults` has no {key} to override. Check its name.")
            elif choice.group == "env" or (choice.group == "agent" and not had_config):
                layers = self.swap(key, choice, Place(), ()) + layers
            elif choice.group == "agent" or self.has_files(choice):  # or else it is a plain key
                self.fail(choice.origin, f"`defaults` has no {key} to swap. Add one with +{key}=")
        if "env" not in self.swapped:
            return layers
        brought = {id(layer) for layer in self.env_layers}
        return [layer if id(layer) in brought else _without_task(layer) for layer in layers]

    def follow(self, entry: Choice, place: Place, trail: Trail) -> list[Data]:
        """The layers of an entry of `defaults`, unless it is dropped or swapped."""
        for key in (key for key in entry.keys if key in self.drops):
            self.dropped.add(key)
            value, origin = self.drops[key][2:4]
            if value is not None and Choice.of(key, value).names != entry.names:
                chosen = brief(", ".join(entry.names)) or "null"
                self.fail(origin, f"`defaults` chooses {chosen}. Leave out the value.")
            return []
        for key in entry.keys:
            if key in self.swaps:
                return self.swap(key, entry, place, trail)
        if entry.group == HELD_OUT:
            source = Text(HELD_OUT, entry.origin, entry.folder)
            return [{source: [source.saying(name) for name in entry.names]}]
        return self.include(entry, place, trail)

    def swap(self, key: str, entry: Choice, place: Place, trail: Trail) -> list[Data]:
        choice = self.swaps.pop(key)  # the new file may build on others of its own group
        layers = self.include(choice._replace(package=entry.package), place, trail)
        self.swaps[key] = choice
        self.swapped.add(key)
        if key == "env":
            self.env_layers += layers
        return layers

    def include(self, choice: Choice, place: Place, trail: Trail) -> list[Data]:
        layers: list[Data] = []
        for path in filter(None, (self.find(choice, name) for name in reversed(choice.names))):
            if path.resolve() in trail:
                cycle = " → ".join(map(shown_path, (*trail, path.resolve())))
                return self.fail(choice.origin, f"`defaults` goes round in a cycle: {cycle}.")
            layers = self.expand(path, choice, place, trail) + layers
        return layers

    def find(self, choice: Choice, name: str) -> Path | None:
        folders = list(dict.fromkeys(filter(None, [choice.folder, *self.folders])))
        name, beside = os.path.expanduser(name), choice.folder or Path()
        inside = name.strip("/").removeprefix("configs/").removeprefix(f"{choice.group}/")
        candidates = [folder / choice.group / inside for folder in folders]
        if "/" in choice.group and choice.folder:
            candidates.insert(0, beside / Path(choice.group).name / inside)
        path = first_file([*candidates, beside / name])
        if path is None and "${" in name:
            self.fail(choice.origin, "a reference cannot choose a file. Write the file's name.")
        elif path is None and name == "???":
            self.fail(choice.origin, f"??? asks for a choice. Give one, as {choice.group}=NAME.")
        elif path is None and not choice.optional:
            known = sorted({n for folder in self.folders for n in _names(folder, choice.group)})
            places = ", ".join(dict.fromkeys(shown_path(f.absolute()) for f in folders))
            wanted = brief(str(Path(choice.group, inside)))
            hint = suggest(inside, known if choice.group else shipped_configs())
            self.fail(choice.origin, f"no file {wanted} in {places}. {hint}")
        return path

    def expand(self, path: Path, choice: Choice, includer: Place, trail: Trail) -> list[Data]:
        """A file's layers, lowest first: its `defaults` and itself."""
        self.files += 1
        if self.files > MAX_FILES:
            raise InputError(
                f"{shown_path(path)}: `defaults` is over the limit of {MAX_FILES} files."
            )
        try:
            if path not in self.documents:  # a pipe can be read only once
                self.documents[path] = read_file(path, self.problems)
        except InputError as error:
            self.failures.append(str(error))  # which names the file and the line
            return []
        root, header = self.documents[path]
        group = choice.group or ("" if is_whole(root) else choice.implied)
        is_env_list = group.split("/")[0] == "env" and isinstance(root, list)
        if not (isinstance(root, dict) or is_null(root) or is_env_list):
            origin = source_of(root).origin or shown_path(path)
            return self.fail(origin, f"expected `key: value` lines, got {described(root)}.")
        content = {} if is_null(root) else without(root, "defaults")
        place = place_of(content, group, choice.package, header, includer)
        own = {} if self.skips_shipped and is_shipped(path) else placed(content, place)
        if place.mount:
            self.mounted.update(origin for _, origin in origins_of(content))
        listed = self.defaults_of(root, group)
        layers: list[Data] = []
        for entry in reversed(listed if None in listed else [*listed, None]):
            layers[:0] = self.follow(entry, place, (*trail, path.resolve())) if entry else [own]
        return layers

    def defaults_of(self, root: Data, group: str) -> list[Choice | None]:
        """The entries of a file's `defaults`, with None for `_self_`."""
        if is_null(defaults := at(root, "defaults")):
            return []
        origin = next(name.origin for name in root if name == "defaults")
        if not isinstance(defaults, list):
            return self.fail(origin, "defaults: expected a list of lines like `- /agent: ppo`.")
        found: list[Choice | None] = []
        for item in defaults:
            if item == "_self_":
                found.append(None)
            elif isinstance(item, Text) and not is_null(item):
                found.append(_file_entry(item, group))
            elif entries(item) and all(map(_names_files, item.values())):
                found += filter(None, (self.choice_of(k, x, group) for k, x in item.items()))
            else:
                where = source_of(item).origin or origin
                self.fail(where, "defaults: expected `/group: name`, a file or `_self_`.")
        if found.count(None) > 1:
            self.fail(origin, "defaults: `_self_` is repeated. Keep one.")
        return found

    def choice_of(self, written: Text, value: Data, group: str) -> Choice | None:
        word, key = re.findall(r"(?s)^(?:(override|optional) +)?(.*)", written)[0]
        is_below = written.folder and os.path.isdir(written.folder / key.partition("@")[0])
        if group.split("/")[0] in GROUPS and is_below and not key.startswith("/"):
            key = f"{group}/{key}"
        choice = Choice.of(key, value, written.origin, written.folder)
        if choice.group.startswith("hydra/"):
            self.fail(
                written.origin, "hydra/... sets up Hydra itself, which is not used. Remove it."
            )
        elif word == "override":
            self.swaps.setdefault(key.strip("/"), choice)
        else:
            return choice._replace(optional=word == "optional")
        return None


def _file_entry(item: Text, group: str) -> Choice:
    """An entry with no colon: a file of the same group, or a path."""
    name, _, package = str(item).partition("@")
    within, first = "" if name.startswith("/") else group, name.strip("/").split("/")[0]
    implied = name.strip("/").rpartition("/")[0] if first in GROUPS else ""
    return Choice(within, package, (name,), item.origin, item.folder, implied=implied)


def _names_files(value: Data) -> bool:
    return value != [] and all(isinstance(item, Text) for item in as_list(value))


def _is_name(value: Data) -> bool:
    return isinstance(value, Text) and not is_null(value) and not syntax.is_active(value)


def _without_task(layer: Data) -> Data:
    """A layer whose own environment gives way to another. Only its `num_envs` stays."""
    env = layer.get("env")
    if isinstance(env, list):
        counts = [at(item, "num_envs") or Text("1") for item in env]
        total = source_of(env).saying(str(sum(to_int(str(x)) or 1 for x in counts)))
        return layer | {"env": {total.saying("num_envs"): counts[0] if len(env) == 1 else total}}
    if "task" in entries(env):
        return layer | {"env": {name: x for name, x in env.items() if name == "num_envs"}}
    return layer


def first_file(candidates: Iterable[Path]) -> Path | None:
    names = (f"{path}{suffix}" for path in candidates for suffix in ("", *SUFFIXES))
    return next((Path(name).absolute() for name in names if os.path.isfile(name)), None)


def _names(folder: Path, group: str = ".") -> list[str]:
    folder = folder / group
    is_listed = group and os.path.isdir(folder)
    files = (p for s in SUFFIXES for p in folder.rglob(f"*{s}")) if is_listed else ()
    return sorted(path.relative_to(folder).with_suffix("").as_posix() for path in files)
