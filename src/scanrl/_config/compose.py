"""From a config, the files in its `defaults` and the command line to one tree."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from scanrl._config import spellings, sweeps
from scanrl._config.chosen_envs import with_chosen_envs
from scanrl._config.code.modules import shipped
from scanrl._config.groups import AGENT_GROUPS, GROUPS, HELD_OUT, MOUNT
from scanrl._config.merge import merge, nested
from scanrl._config.overrides import Override, parse, removed
from scanrl._config.placing import Place, is_whole, place_of, placed
from scanrl._config.problems import Problems
from scanrl._config.read import Document, read_file, shown_path
from scanrl._config.shorthands import home_of, without_shorthands
from scanrl._config.stored import is_runs_config
from scanrl._core.errors import InputError, suggest
from scanrl._core.log import log
from scanrl._core.options.nodes import Node
from scanrl._core.options.problems import brief

MAX_FILES = 100
STUDY = "study.json"  # marks a study's folder
SUFFIXES = (".yaml", ".yml", ".json")
BLOCKS = ("agent", "env")  # the shipped groups, which are not ready to run
Trail = tuple[Path, ...]  # the files that led to this one


class Composed(NamedTuple):
    tree: Node
    layers: list[Node]  # that were merged, lowest first
    is_stored: bool  # whether it is a run's own config, with nothing changed


class Choice(NamedTuple):
    """`group@package: name`, in `defaults` or on the command line."""

    group: str
    package: str
    names: tuple[str, ...]  # none for `null`
    origin: str
    folder: Path | None = None
    optional: bool = False
    implied: str = ""  # the group that a path lies in, as `train` for `train/long`

    @classmethod
    def of(cls, key: str, node: Node) -> "Choice":
        group, _, package = key.partition("@")
        items = node.value if isinstance(node.value, list) else [] if node.is_null else [node]
        names = tuple(item.text or "" for item in items)
        return cls(group.strip("/"), package, names, node.origin, node.folder)

    @property
    def keys(self) -> list[str]:
        """The ways to name this entry in an override, the most exact first."""
        return [f"{self.group}@{self.package}", *[self.group] * (self.package != HELD_OUT)]


def shipped_configs() -> list[str]:
    """The names of the configs that are ready to run, such as `ppo/cartpole`."""
    names = _names(shipped("configs"))
    return [name for name in names if name.split("/")[0] not in BLOCKS]


def find_config(config: str | Path) -> Path:
    """The file that `--config` means: a path, a run directory, or a shipped name."""
    path = Path(os.path.expanduser(config))
    name = Path(*path.parts[1:]) if path.parts[:1] == ("configs",) else path
    ours = shipped("configs") / name
    found = _first_file([path, path / "config.yaml", Path("configs", name), ours])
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
    config: str | Path | Node | None,
    overrides: Sequence[str | Override],
    problems: Problems,
    fallback: str | None,
) -> Composed:
    """`fallback` is the config to use when neither `config` nor a `+group=file` gives one."""
    parsed = list(filter(None, (parse(word, problems) for word in overrides)))
    composer = _Composer(problems, [Path("configs"), shipped("configs")])
    paths = [] if config is None else [composer.begin_at(config)]
    for override in [x for x in parsed if x.swept and x.key == sweeps.CONFIG and x.node]:
        paths = composer.under(paths, override.node or Node(""))
    changes = composer.sort(x for x in parsed if not (x.swept and x.key == sweeps.CONFIG))
    if not paths and fallback and not composer.additions:
        paths = [find_config(fallback)]
    problems.source = shown_path(paths[0]) if paths else ""
    layers = [composer.plain(layer) for layer in composer.layers(paths)]
    tree = Node({}, problems.source)
    for layer in layers:
        tree = merge(tree, layer, problems)
    for change in changes:
        key = change.key.split(".")
        if change.swept and key[0] in AGENT_GROUPS and MOUNT in tree.entries:
            key = [MOUNT, *key]
        if change.sign == "~" and change.key not in composer.dropped and not change.swept:
            tree = removed(tree, home_of(key), change, problems)
        elif change.sign != "~" and change.node and not composer.has_swapped(change):
            layers.append(composer.plain(nested(key, change.node)))
            tree = merge(tree, layers[-1], problems)
    taken = {name for override in parsed for name in override.swept}
    sweeps.stop_at_files(tree, taken, composer.is_swept_group)
    if composer.failures:  # with a file missing, the keys' problems would mislead
        problems.lines += reversed(composer.failures)
        problems.raise_any()
    return Composed(tree, layers, bool(paths and not overrides and is_runs_config(paths[0])))


@dataclass
class _Composer:
    """Files are visited last to first, so that the latest `override` of a group is met first."""

    problems: Problems
    folders: list[Path]
    additions: list[Choice] = field(default_factory=list)
    swaps: dict[str, Choice] = field(default_factory=dict)  # by `group` or `group@package`
    swapped: set[str] = field(default_factory=set)
    wishes: list[str] = field(default_factory=list)  # swept swaps, which add if they meet nothing
    added: list[str] = field(default_factory=list)  # those that did
    drops: dict[str, Override] = field(default_factory=dict)
    dropped: set[str] = field(default_factory=set)
    env_layers: list[Node] = field(default_factory=list)  # those that `env=` brought
    documents: dict[Path, Document] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)
    files: int = 0

    def fail(self, origin: str, message: str) -> list[Node]:
        self.failures.append(f"{origin}: {message}")
        return []

    def begin_at(self, config: str | Path | Node) -> Path:
        """The config's file. A tree from Python stands for one in the working directory."""
        path = Path.cwd() / config.origin if isinstance(config, Node) else find_config(config)
        if isinstance(config, Node):
            self.documents[path] = Document(config, "")
        self.folders.insert(0, path.parent)
        return path

    def under(self, paths: list[Path], swept: Node) -> list[Path]:
        """A swept config, and above it the study's own, unless that is one to be replaced."""
        if not swept.is_text or swept.is_null:
            message = f"expected a config's path or name, got {swept.describe()}."
            raise InputError(f"{swept.origin}: sweep.{sweeps.CONFIG}: {message}")
        if paths and not swept.folder:
            layers = _Composer(Problems(), self.folders, documents=dict(self.documents)).visit(
                paths
            )
            if any(x.entries.get(MOUNT, x).at(("policy", "type")) for x in layers):
                log.warning(f"{shown_path(paths[0])} is not used, as sweep.config replaces it.")
                paths = []
        near = [swept.folder / swept.value] if swept.folder else []
        beside = _first_file([*near, *(path / "config.yaml" for path in near)])
        return [self.begin_at(beside or swept.value), *paths]

    def plain(self, layer: Node) -> Node:
        """A layer in the config's own terms."""

        def read(name: Node) -> list[Node]:
            composer = _Composer(self.problems, self.folders, failures=self.failures)
            return composer.include(Choice.of("env", name), Place(), ())

        return with_chosen_envs(without_shorthands(layer, self.problems), read, self.problems)

    def sort(self, overrides: Iterable[Override]) -> list[Override]:
        """Note the files to add, and what may swap or drop a group. Returns what may set a key."""
        changes = []
        for override in overrides:
            sign, key, node = override[:3]
            if override.swept:  # it takes the place of a file that the command line adds
                self.additions = [x for x in self.additions if key not in x.keys or key in BLOCKS]
                self.wishes += [key] * (key not in BLOCKS)
            if sign == "~":
                self.drops[key] = override
            elif key != HELD_OUT and node and _names_files(node) and not node.is_null:
                choice = Choice.of(key, node)._replace(folder=None)
                if "." not in choice.group and sign == "+" and self.is_group(choice):
                    self.additions.append(choice)
                    continue
                if "." not in choice.group and (node.is_text or self.has_files(choice)):
                    self.swaps[key] = choice
            changes.append(override)
        return sorted(changes, key=lambda x: x.key != HELD_OUT or bool(x.node and x.node.entries))

    def has_swapped(self, override: Override) -> bool:
        is_choice = bool(override.node and _names_files(override.node))
        return is_choice and override.key in (*self.swapped, *self.added)

    def is_swept_group(self, name: str, node: Node) -> bool:
        items = node.value if isinstance(node.value, list) else [node]
        choices = [Choice.of(name, item) for item in items if not item.is_null]
        if name.startswith("+") or name.partition("@")[0] in BLOCKS:
            return True
        return bool(choices) and all(x.names and self.has_files(x) for x in choices)

    def is_group(self, choice: Choice) -> bool:
        has_folder = any(os.path.isdir(folder / choice.group) for folder in self.folders)
        return choice.group in BLOCKS or has_folder or choice.names[0].endswith(SUFFIXES)

    def has_files(self, choice: Choice) -> bool:
        homes = [x / choice.group for x in self.folders if os.path.isdir(x / choice.group)]
        return all(_first_file(home / name for home in homes) for name in choice.names)

    def layers(self, paths: list[Path]) -> list[Node]:
        """Every file's content, lowest first."""
        typed = dict(self.swaps)
        layers = self.visit(paths)
        # An `override` may have stood before the entry that it swaps.
        late = {k: v for k, v in self.swaps.items() if v.folder and k not in self.swapped}
        unmet = [key for key in self.wishes if key in typed and key not in self.swapped]
        self.added = [key for key in unmet if self.has_files(typed[key])]
        self.additions += [typed.pop(key) for key in self.added]
        if late or self.added:
            self.swaps, self.swapped, self.failures, self.files = late | typed, set(), [], 0
            layers = self.visit(paths)
        return self.with_unmatched_swaps(layers)

    def visit(self, paths: list[Path]) -> list[Node]:
        layers: list[Node] = []
        for choice in reversed(self.additions):
            later = next((key for key in choice.keys if key in self.swaps), None)
            if later and self.swaps[later].folder:
                layers = self.swap(later, choice, Place(), ()) + layers
            else:
                layers = self.include(choice, Place(), ()) + layers
        for path in reversed(paths):
            layers = self.expand(path, Choice("", "", (), ""), Place(), ()) + layers
        return layers

    def with_unmatched_swaps(self, layers: list[Node]) -> list[Node]:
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

    def follow(self, entry: Choice, place: Place, trail: Trail) -> list[Node]:
        for key in (key for key in entry.keys if key in self.drops):
            self.dropped.add(key)
            node, origin = self.drops[key][2:4]
            if node and Choice.of(key, node).names != entry.names:
                chosen = brief(", ".join(entry.names)) or "null"
                self.fail(origin, f"`defaults` chooses {chosen}. Leave out the value.")
            return []
        for key in entry.keys:
            if key in self.swaps:
                return self.swap(key, entry, place, trail)
        if entry.group == HELD_OUT:
            names = [Node(name, entry.origin, folder=entry.folder) for name in entry.names]
            return [Node({HELD_OUT: Node(names, entry.origin)})]
        return self.include(entry, place, trail)

    def swap(self, key: str, entry: Choice, place: Place, trail: Trail) -> list[Node]:
        choice = self.swaps.pop(key)  # the new file may build on others of its own group
        layers = self.include(choice._replace(package=entry.package), place, trail)
        self.swaps[key] = choice
        self.swapped.add(key)
        if key == "env":
            self.env_layers += layers
        return layers

    def include(self, choice: Choice, place: Place, trail: Trail) -> list[Node]:
        layers: list[Node] = []
        for path in filter(None, (self.find(choice, name) for name in reversed(choice.names))):
            if path.resolve() in trail:
                cycle = " → ".join(map(shown_path, (*trail, path.resolve())))
                return self.fail(choice.origin, f"`defaults` goes round in a cycle: {cycle}.")
            layers = self.expand(path, choice, place, trail) + layers
        return layers

    def find(self, choice: Choice, name: str) -> Path | None:
        folders = list(dict.fromkeys([*([choice.folder] if choice.folder else []), *self.folders]))
        name, beside = os.path.expanduser(name), choice.folder or Path()
        inside = name.strip("/").removeprefix("configs/").removeprefix(f"{choice.group}/")
        candidates = [folder / choice.group / inside for folder in folders]
        if "/" in choice.group and choice.folder:
            candidates.insert(0, beside / Path(choice.group).name / inside)
        path = _first_file([*candidates, beside / name])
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

    def expand(self, path: Path, choice: Choice, includer: Place, trail: Trail) -> list[Node]:
        """A file's layers, lowest first: its `defaults` and itself."""
        self.files += 1
        if self.files > MAX_FILES:
            raise InputError(
                f"{shown_path(path)}: `defaults` is over the limit of {MAX_FILES} files."
            )
        try:
            if path not in self.documents:  # a pipe can be read only once
                self.documents[path] = read_file(path, self.problems, is_runs_config(path))
        except InputError as error:
            self.failures.append(str(error))  # which names the file and the line
            return []
        root, header = self.documents[path]
        group = choice.group or ("" if is_whole(root) else choice.implied)
        is_env_list = group.split("/")[0] == "env" and isinstance(root.value, list)
        if not (isinstance(root.value, dict) or root.is_null or is_env_list):
            return self.fail(root.origin, f"expected `key: value` lines, got {root.describe()}.")
        content = root.holding({}) if root.is_null else root.without("defaults")
        place = place_of(content, group, choice.package, header, includer)
        own = placed(content, place)
        entries = self.entries(root.entries.get("defaults", Node("")), group)
        layers: list[Node] = []
        for entry in reversed(entries if None in entries else [*entries, None]):
            layers[:0] = self.follow(entry, place, (*trail, path.resolve())) if entry else [own]
        return layers

    def entries(self, defaults: Node, group: str) -> list[Choice | None]:
        """The entries of a `defaults` list, with None for `_self_`."""
        if not isinstance(defaults.value, list):
            if not defaults.is_null:
                self.fail(
                    defaults.origin, "defaults: expected a list of lines like `- /agent: ppo`."
                )
            return []
        found: list[Choice | None] = []
        for item in defaults.value:
            if item.value == "_self_":
                found.append(None)
            elif item.is_text and not item.is_null:
                found.append(_file_entry(item, group))
            elif item.entries and all(map(_names_files, item.entries.values())):
                found += self.choices(item, group)
            else:
                self.fail(item.origin, "defaults: expected `/group: name`, a file or `_self_`.")
        if found.count(None) > 1:
            self.fail(defaults.origin, "defaults: `_self_` is repeated. Keep one.")
        return found

    def choices(self, item: Node, group: str) -> list[Choice]:
        found = []
        for written, node in item.entries.items():
            word, key = re.findall(r"(?s)^(?:(override|optional) +)?(.*)", written)[0]
            below = node.folder and os.path.isdir(node.folder / key.partition("@")[0])
            if group.split("/")[0] in GROUPS and below and not key.startswith("/"):
                key = f"{group}/{key}"
            choice = Choice.of(key, node)._replace(optional=word == "optional")
            if why := spellings.explain_group(choice.group):
                self.fail(node.origin, why)
            elif word == "override":
                self.swaps.setdefault(key.strip("/"), choice)
            else:
                found.append(choice)
        return found


def _file_entry(item: Node, group: str) -> Choice:
    """An entry with no colon: a file of the same group, or a path."""
    name, _, package = item.value.partition("@")
    within, first = "" if name.startswith("/") else group, name.strip("/").split("/")[0]
    implied = name.strip("/").rpartition("/")[0] if first in GROUPS else ""
    return Choice(within, package, (name,), item.origin, item.folder, implied=implied)


def _names_files(node: Node) -> bool:
    is_list = isinstance(node.value, list) and bool(node.value)
    return node.is_text or (is_list and all(item.is_text for item in node.value))


def _without_task(layer: Node) -> Node:
    """A layer whose own environment gives way to another. Only its `num_envs` stays."""
    env = layer.entries.get("env", Node(""))
    if isinstance(env.value, list):
        counts = [item.entries.get("num_envs", Node("1")) for item in env.value]
        numbers = [int(n.value) if re.fullmatch(r"\d{1,9}", str(n.value)) else 1 for n in counts]
        kept = {"num_envs": counts[0] if len(counts) == 1 else Node(str(sum(numbers)), env.origin)}
    elif "task" in env.entries:
        kept = {name: node for name, node in env.entries.items() if name == "num_envs"}
    else:
        return layer
    return layer.holding(layer.entries | {"env": env.holding(kept)})


def _first_file(candidates: Iterable[Path]) -> Path | None:
    names = (f"{path}{suffix}" for path in candidates for suffix in ("", *SUFFIXES))
    return next((Path(name).absolute() for name in names if os.path.isfile(name)), None)


def _names(folder: Path, group: str = ".") -> list[str]:
    folder = folder / group
    is_listed = group and os.path.isdir(folder)
    files = (p for s in SUFFIXES for p in folder.rglob(f"*{s}")) if is_listed else ()
    return sorted(path.relative_to(folder).with_suffix("").as_posix() for path in files)
