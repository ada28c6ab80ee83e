"""From a config, the files in its `defaults` and the command line to one tree."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from scanrl._config.merge import GROUPS, merge, nested, without_shorthands
from scanrl._config.problems import MOUNT, Problems
from scanrl._config.read import read_file, read_override, shown_path
from scanrl._core.errors import InputError, suggest
from scanrl._core.modules import shipped
from scanrl._core.options.nodes import MAX_DEPTH, Node
from scanrl._core.options.problems import brief

MAX_FILES = 100
SUFFIXES = (".yaml", ".yml", ".json")
BLOCKS = ("agent", "env")  # the shipped groups, which are not ready to run
_SHARED = ("env", "seed", "debug", "verbose", "log", "cluster")  # never under MOUNT


class Choice(NamedTuple):
    """`group@mount: name`, in `defaults` or on the command line."""

    group: str
    mount: str
    name: str
    origin: str
    folder: Path | None = None

    @classmethod
    def of(cls, key: str, node: Node) -> "Choice":
        group, _, mount = key.partition("@")
        return cls(group.strip("/"), mount, node.text or "", node.origin, node.folder)


def shipped_configs() -> list[str]:
    """The names of the configs that are ready to run, such as `ppo/cartpole`."""
    return [name for name in _names(shipped("configs")) if name.split("/")[0] not in BLOCKS]


def find_config(config: str | Path) -> Path:
    """The file that `--config` means: a path, a run directory, or a shipped name."""
    path = Path(os.path.expanduser(config))
    name = Path(*path.parts[1:]) if path.parts[:1] == ("configs",) else path
    found = _first_file([path, path / "config.yaml", Path("configs", name), _shipped() / name])
    if found is None and os.path.exists(path) and not path.is_dir():
        return path  # a pipe
    if found is None:
        hint = suggest(re.sub(r"\.ya?ml$", "", name.as_posix()), shipped_configs())
        raise InputError(f"{brief(str(config), 300)}: no such file or shipped config. {hint}")
    return found


def compose(
    config: str | Path | None, overrides: Sequence[str], problems: Problems, fallback: str | None
) -> Node:
    """`fallback` is the config to use when neither `config` nor a `+group=file` gives one."""
    path = None if config is None else find_config(config)
    composer = _Composer(problems, [*([path.parent] if path else []), Path("configs"), _shipped()])
    additions, settings = composer.sort(overrides)
    if path is None and fallback and not additions:
        path = find_config(fallback)
    problems.source = shown_path(path) if path else ""
    layers = composer.expand(path, "", (), ()) if path else []
    for choice in additions:
        layers += composer.include(choice, (), ())
    layers = composer.with_unmatched_swaps(layers)
    if composer.broken:
        problems.raise_any()  # with a file missing, the keys' problems would mislead
    for key, node in settings:
        if key not in composer.swapped:
            layers.append(nested(key.split("."), node))
    tree = Node({}, problems.source)
    for layer in layers:
        tree = merge(tree, without_shorthands(layer, problems), problems)
    return tree


@dataclass
class _Composer:
    problems: Problems
    folders: list[Path]
    swaps: dict[str, Choice] = field(default_factory=dict)  # by `group` or `group@mount`
    swapped: set[str] = field(default_factory=set)
    env_layers: list[Node] = field(default_factory=list)  # those that `env=` brought
    files: int = 0
    broken: bool = False

    def fail(self, origin: str, message: str) -> list[Node]:
        self.broken = True
        self.problems.add("", message, origin)
        return []

    def sort(self, overrides: Sequence[str]) -> tuple[list[Choice], list[tuple[str, Node]]]:
        """Split overrides into files to add and keys to set. Note those that may swap a group."""
        additions, settings = [], []
        for override in overrides:
            origin = f"override {brief(override)}"
            written, equals, text = override.partition("=")
            key = re.sub(r"\[(\d+)\]", r".\1", written.strip().lstrip("+"))
            if not equals or not all(key.split(".")) or key.count(".") > MAX_DEPTH:
                self.problems.add("", "expected key=value, such as train.lr=1e-3.", origin)
                continue
            node = read_override(text, origin, self.problems)
            choice = Choice.of(key, node)
            names_file = node.is_text and not node.is_null and "." not in choice.group
            if names_file and written.startswith("+") and self.is_group(choice):
                additions.append(choice)
                continue
            if names_file:
                self.swaps[key.strip("/")] = choice
            settings.append((key.strip("/"), node))
        return additions, settings

    def is_group(self, choice: Choice) -> bool:
        has_folder = any(os.path.isdir(folder / choice.group) for folder in self.folders)
        return choice.group in BLOCKS or has_folder or choice.name.endswith(SUFFIXES)

    def with_unmatched_swaps(self, layers: list[Node]) -> list[Node]:
        """Apply an `env=` or `agent=` that met no entry of `defaults`."""
        had_config = bool(layers)
        for key, choice in list(self.swaps.items()):
            if key in self.swapped or (choice.group not in BLOCKS and choice.folder is None):
                continue  # on the command line, that is a plain key
            if choice.group not in BLOCKS:
                self.fail(choice.origin, f"`defaults` has no {key} to override. Check its name.")
            elif choice.group == "agent" and had_config:
                self.fail(choice.origin, f"`defaults` has no {key} to swap. Add one with +{key}=")
            else:
                layers = self.swap(key, choice, (), ()) + layers
        if "env" not in self.swapped:
            return layers
        brought = {id(layer) for layer in self.env_layers}
        return [layer if id(layer) in brought else _without_task(layer) for layer in layers]

    def swap(
        self, key: str, entry: Choice, mount: tuple[str, ...], trail: tuple[Path, ...]
    ) -> list[Node]:
        choice = self.swaps.pop(key)  # the new file may build on others of its own group
        layers = self.include(choice._replace(mount=entry.mount), mount, trail)
        self.swaps[key] = choice
        self.swapped.add(key)
        if key == "env":
            self.env_layers += layers
        return layers

    def include(
        self, choice: Choice, mount: tuple[str, ...], trail: tuple[Path, ...]
    ) -> list[Node]:
        folders = list(dict.fromkeys([*([choice.folder] if choice.folder else []), *self.folders]))
        name = os.path.expanduser(choice.name)
        inside = name.strip("/").removeprefix("configs/").removeprefix(f"{choice.group}/")
        candidates = [folder / choice.group / inside for folder in folders]
        path = _first_file([*candidates, (choice.folder or Path()) / name])
        if path is None:
            known = sorted(
                {n for folder in self.folders[-2:] for n in _names(folder / choice.group)}
            )
            places = ", ".join(dict.fromkeys(shown_path(f.absolute()) for f in folders))
            wanted = brief(str(Path(choice.group, inside)))
            return self.fail(
                choice.origin, f"no file {wanted} in {places}. {suggest(inside, known)}"
            )
        if path.resolve() in trail:
            cycle = " → ".join(map(shown_path, (*trail, path.resolve())))
            return self.fail(choice.origin, f"`defaults` goes round in a cycle: {cycle}.")
        if choice.mount not in ("", "_global_", choice.group):
            mount = (*mount, *choice.mount.split("."))
        return self.expand(path, choice.group, mount, trail)

    def expand(
        self, path: Path, group: str, mount: tuple[str, ...], trail: tuple[Path, ...]
    ) -> list[Node]:
        """A file's layers, lowest first: its `defaults` and itself."""
        self.files += 1
        if self.files > MAX_FILES:
            raise InputError(
                f"{shown_path(path)}: `defaults` is over the limit of {MAX_FILES} files."
            )
        try:
            root = read_file(path, self.problems, mounted=bool(mount))
        except InputError as error:
            self.broken = True
            self.problems.lines.append(str(error))  # which names the file and the line
            return []
        is_env_list = group == "env" and isinstance(root.value, list)
        if not (isinstance(root.value, dict) or root.is_null or is_env_list):
            return self.fail(root.origin, f"expected `key: value` lines, got {root.describe()}.")
        own = _placed(root.holding({}) if root.is_null else root.without("defaults"), group, mount)
        entries = self.entries(root.entries.get("defaults", Node("")), group)
        layers = []
        for entry in entries if None in entries else [*entries, None]:
            layers += self.follow(entry, mount, (*trail, path.resolve())) if entry else [own]
        return layers

    def follow(self, entry: Choice, mount: tuple[str, ...], trail: tuple[Path, ...]) -> list[Node]:
        for key in (f"{entry.group}@{entry.mount}", entry.group):
            if key in self.swaps:
                return self.swap(key, entry, mount, trail)
        return self.include(entry, mount, trail)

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
            elif item.is_text and not item.is_null:  # a file of the same group, or a path
                name, _, mount = item.value.partition("@")
                within = "" if name.startswith("/") else group
                found.append(Choice(within, mount, name, item.origin, item.folder))
            elif item.entries and all(node.is_text for node in item.entries.values()):
                found += self.choices(item)
            else:
                self.fail(item.origin, "defaults: expected `/group: name`, a file or `_self_`.")
        if found.count(None) > 1:
            self.fail(defaults.origin, "defaults: `_self_` is repeated. Keep one.")
        return found

    def choices(self, item: Node) -> list[Choice]:
        found = []
        for key, node in item.entries.items():
            if key.startswith("override "):  # Hydra's way to swap a group of an included file
                key = key.removeprefix("override ").strip(" /")
                self.swaps.setdefault(key, Choice.of(key, node))
            elif not node.is_null:
                found.append(Choice.of(key, node))
        return found


def _placed(content: Node, group: str, mount: tuple[str, ...]) -> Node:
    """A file's content, put where it belongs in the whole."""
    if group in GROUPS and group not in content.entries:
        content = nested([group], content)
    shared = {k: v for k, v in content.entries.items() if k in _SHARED and mount == (MOUNT,)}
    placed = nested(mount, content.without(*shared))
    return placed.holding(placed.entries | shared)


def _without_task(layer: Node) -> Node:
    """A layer whose own environment gives way to another. Only its `num_envs` stays."""
    env = layer.entries.get("env", Node(""))
    if isinstance(env.value, list):
        counts = [str(item.entries.get("num_envs", Node("1")).value) for item in env.value]
        total = sum(int(count) if re.fullmatch(r"\d{1,9}", count) else 1 for count in counts)
        kept = {"num_envs": Node(str(total), env.origin)}
    elif "task" in env.entries:
        kept = {name: node for name, node in env.entries.items() if name == "num_envs"}
    else:
        return layer
    return layer.holding(layer.entries | {"env": env.holding(kept)})


def _shipped() -> Path:
    return shipped("configs")


def _first_file(candidates: Iterable[Path]) -> Path | None:
    names = (f"{path}{suffix}" for path in candidates for suffix in ("", *SUFFIXES))
    return next((Path(name).absolute() for name in names if os.path.isfile(name)), None)


def _names(folder: Path) -> list[str]:
    files = (p for s in SUFFIXES for p in folder.rglob(f"*{s}")) if os.path.isdir(folder) else ()
    return sorted(path.relative_to(folder).with_suffix("").as_posix() for path in files)
