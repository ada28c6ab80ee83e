"""A user's project: the modules that its files import, kept apart from every other project's.

Its modules run with an `__import__` of its own. So even an import made late, while tracing, gets
this project's `helper.py`, and runs the very bytes that a run directory will keep.
"""

import builtins
import contextlib
import hashlib
import importlib
import importlib.util
import os
import re
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from scanrl._config.code import assets, imports
from scanrl._config.code.assets import Asset, Reader
from scanrl._config.code.imports import Found
from scanrl._core.errors import READER

_OWNER = "__project__"  # the global that marks a module which a project has run
_entered: list["Project"] = []
_importing = threading.RLock()
# Some modules can run only once in a process, as one that registers a task's name.
_ONLY_ONCE = re.compile(r"already|duplicate|twice", re.IGNORECASE)
_ran: dict[tuple[str, bytes], tuple[ModuleType, "Project", Path]] = {}  # by name and source


@dataclass
class Contents:
    """What one file needs of its project."""

    modules: dict[str, Path] = field(default_factory=dict)
    tops: dict[str, Found] = field(default_factory=dict)
    assets: dict[Path, Asset] = field(default_factory=dict)
    installed: set[str] = field(default_factory=set)


class Project:
    def __init__(self) -> None:
        self.roots: list[Path] = []  # where its top-level modules are looked for
        self.above: list[Path] = []  # folders around its files, which they may name as packages
        self.tops: dict[str, Found] = {}  # those found so far
        self.cwd: Path | None = None  # the working directory that a stored project needs
        self.sources: dict[Path, bytes] = {}
        self.readers: list[Reader] = []
        self._began_in, self._first_path = Path.cwd(), list(sys.path)
        self._files: dict[Path, ModuleType] = {}  # those loaded by path
        self._modules: dict[str, dict[str, ModuleType]] = {}  # by top-level name, then full name
        self._asked: dict[Path, set[str]] = {}  # the names that each file has imported
        self._installed: set[str] = set()
        self._adopted: set[str] = set()
        self._chose_modules = False
        self._undo = contextlib.ExitStack()
        self._visible: set[str] = set()

    def source(self, path: Path) -> bytes:
        """A file as it was when first read."""
        if path not in self.sources:
            self.sources[path] = path.read_bytes()
        return self.sources[path]

    def is_stale(self) -> bool:
        """Whether loading it afresh could give other code or data."""
        held = (asset for reader in self.readers for asset in reader.assets.values())
        known = self.sources | {asset.path: asset.content for asset in held if asset.content}
        try:
            return any(path.read_bytes() != content for path, content in known.items()) or (
                bool(self.tops) and not self.cwd and self._began_in != Path.cwd()
            )
        except OSError:
            return True

    def varies(self) -> bool:
        """Whether another run of the same code might need other files."""
        return self._chose_modules or any(reader.assets for reader in self.readers)

    def progress(self) -> int:
        """A number that grows whenever its code imports or reads something new."""
        return sum(map(len, self._asked.values())) + sum(len(r.assets) for r in self.readers)

    def find(self, top: str) -> Found | None:
        """The user's own top-level module of this name, if that is what importing it means."""
        if top in self.tops or imports.is_library(top) or top in self._installed:
            return self.tops.get(top)
        there = imports.place_of(sys.modules[top]) if top in sys.modules else None
        owner = getattr(sys.modules.get(top), "__dict__", {}).get(_OWNER)
        plain = imports.on_path(top) or (there if not owner or owner in _entered else None)
        if any(place and imports.is_installed(top, place) for place in (plain, there)):
            self._installed.add(top)
            return None
        added = [Path(entry).absolute() for entry in sys.path if entry not in self._first_path]
        near = imports.look(top, [*(added if self in _entered else ()), *self.roots])
        near = near or imports.look(top, [each.parent for each in self.above if each.name == top])
        if found := (plain if plain and plain.file and not (near and near.file) else near or plain):
            self.tops[top] = found
        return found

    def contents(self, path: Path, package: str, module: str | None) -> Contents:
        """The modules that a file imports or may import, theirs in turn, and what all have read."""
        found, waiting, seen = Contents(), [(path, package)], {path}
        for file, within in waiting:  # which grows
            code = self.source(file) if file.suffix == ".py" else b""
            names = imports.mentioned(code, within)[0] | self._asked.get(file, set())
            for name in sorted(names | {module} if module else names):
                top = name.partition(".")[0]
                if not (place := self.find(top)):
                    found.installed |= set() if imports.is_standard(top) else {top}
                    continue
                found.tops[top] = place
                for each, part in imports.chain(name, place).items():
                    if part.file and part.file not in seen:
                        seen.add(part.file)
                        found.modules[each] = part.file
                        waiting.append((part.file, each if part.folders else _parent(each)))
        for reader in (reader for reader in self.readers if reader.file in seen):
            found.assets |= {p: x for p, x in reader.assets.items() if p not in assets.written}
        return found

    def load(self, path: Path, package: str, name: str | None) -> ModuleType:
        """Run a file, once. With a `name`, it is imported by that, after its packages."""
        if path in self._files:
            return self._files[path]
        source = self.source(path)
        with self.entered():
            if name:
                module = self._import(name, ["__name__"], path)
            else:
                name = "_scanrl_" + hashlib.sha256(bytes(path) + source).hexdigest()[:16]
                module = sys.modules[name] = ModuleType(name)  # dataclasses look it up as it runs
                module.__file__, module.__package__ = str(path), package
                self.run(path, vars(module))
        self._files[path] = module
        return module

    def run(self, path: Path, names: dict[str, Any]) -> None:
        """Execute a file with `names` as its globals."""

        def imported(
            name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
        ) -> Any:
            if level:
                name = importlib.util.resolve_name("." * level + name, globals["__package__"])
            module = self._import(name, fromlist or (), path)
            return stand_in if module is importlib else module

        def import_module(name: str, package: str | None = None) -> ModuleType:
            self._chose_modules = True
            return self._import(importlib.util.resolve_name(name, package), ["__name__"], path)

        stand_in: Any = ModuleType("importlib")  # as importlib does not go through `__import__`
        stand_in.__getattr__ = lambda name: getattr(importlib, name)
        stand_in.import_module = import_module
        reader, source = Reader(path, self.readers), self.source(path)
        own = vars(builtins) | {"__import__": imported}
        names |= {"__builtins__": own, READER: reader, _OWNER: self}
        exec(compile(source, str(path), "exec", dont_inherit=True), names)
        if assets.may_name_a_model(source):
            reader.note_models(imports.mentioned(source, names["__package__"] or "")[1])

    def run_module(self, path: Path, module: ModuleType) -> None:
        """If it refuses to run a second time, an earlier copy that is the same in all serves."""
        key = module.__name__, self.source(path)
        try:
            self.run(path, vars(module))
            _ran[key] = module, self, path
        except Exception as error:
            if not (_ONLY_ONCE.search(str(error)) and key in _ran):
                raise
            earlier, project, place = _ran[key]
            then = project.contents(place, module.__package__ or "", None)
            now = self.contents(path, module.__package__ or "", None)
            if [project.source(x) for x in then.modules.values()] != [
                self.source(x) for x in now.modules.values()
            ]:
                raise
            for asset in then.assets.values():
                ours = Path(os.path.abspath(path / os.path.relpath(asset.path, place)))
                vars(module)[READER].note(asset.relative or ours)
            read = {asset.sha256 for asset in vars(module)[READER].assets.values()}
            if not read >= {asset.sha256 for asset in then.assets.values()}:
                raise
            sys.modules[module.__name__] = earlier

    def _import(self, name: str, fromlist: Sequence[str], importer: Path) -> Any:
        top, asked = name.partition(".")[0], [name, *(f"{name}.{item}" for item in fromlist)]
        self._asked.setdefault(importer, set()).update(asked)
        if not (place := self.find(top)):
            if _OWNER in getattr(sys.modules.get(top), "__dict__", {}):  # another project's
                raise ModuleNotFoundError(f"No module named {top!r}", name=top)
            return builtins.__import__(name, fromlist=fromlist)
        with _importing, self.entered():
            self._show(top)
            sys.meta_path.insert(0, self)
            try:
                module = builtins.__import__(name, fromlist=fromlist)
            finally:
                sys.meta_path.remove(self)
                self._modules[top] = imports.family(top)
            if "*" in fromlist and hasattr(module, "__path__"):
                asked += [f"{name}.{item}" for item in getattr(module, "__all__", ())]
                self._asked[importer].update(asked)
            for each in (each for full in asked for each in imports.chain(full, place)):
                self._adopt(each)
        return module

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """As a finder on `sys.meta_path`, while one of its own modules is being imported."""
        top = name.partition(".")[0]
        if _entered[-1:] != [self] or top not in self._visible:
            return None
        if not (found := imports.chain(name, self.tops[top]).get(name)):
            return None
        folders = [str(folder) for folder in found.folders] or None
        if found.file is None:
            spec = ModuleSpec(name, _Loader(self, name, ""))
            spec.submodule_search_locations = folders
            return spec
        loader = _Loader(self, name, str(found.file)) if found.file.suffix == ".py" else None
        return importlib.util.spec_from_file_location(
            name, found.file, loader=loader, submodule_search_locations=folders
        )

    def _adopt(self, name: str) -> None:
        """Learn what a module needs that the user's script had imported itself.

        That module stays the one in use, as the script may have set things in it. A copy is run
        only to see what it imports and reads.
        """
        names = getattr(sys.modules.get(name), "__dict__", {})
        file = str(names.get("__file__"))
        if name in self._adopted or _OWNER in names or not file.endswith(".py"):
            return
        self._adopted.add(name)
        path, earlier = Path(file).absolute(), names.get(READER)
        kept = ("__name__", "__file__", "__package__", "__path__", "__spec__")
        copy = {key: names[key] for key in kept if key in names}
        with contextlib.suppress(Exception):  # such as from registering a name twice
            self.run(path, copy)
        names[READER] = reader = copy.get(READER) or Reader(path, self.readers)
        _ran[name, self.source(path)] = sys.modules[name], self, path
        for asset in earlier.assets.values() if earlier else ():  # it may have cached them
            reader.assets.setdefault(asset.path, asset)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Within this, `sys.modules` and the working directory are as its code expects."""
        if _entered[-1:] == [self]:
            yield
            return
        outer, path = (self._undo, self._visible), list(sys.path)
        with contextlib.ExitStack() as undo:
            self._undo, self._visible = undo, set()
            self._first_path = self._first_path if self in _entered else path
            _entered.append(self)
            undo.callback(_entered.pop)
            if self.cwd and self.cwd.is_dir():
                undo.enter_context(contextlib.chdir(self.cwd))
            try:
                for top in list(self._modules):
                    self._show(top)
                yield
            finally:
                self._undo, self._visible = outer
                self._keep_added_roots(path)

    def _keep_added_roots(self, before: list[str]) -> None:
        """Folders of its own that its code put on `sys.path` are for no other project."""
        for entry in [entry for entry in sys.path if entry not in before]:
            folder = Path(entry).absolute()
            if not imports.in_installation(folder) and not any(folder.glob("*.dist-info")):
                self.roots.insert(0, folder)
                if any(imports.look(top, [folder]) for top in self.tops):
                    sys.path.remove(entry)

    def _show(self, top: str) -> None:
        """Put its own modules under `top` in `sys.modules`, until it is left."""
        if top in self._visible:
            return
        self._visible.add(top)
        hidden = imports.family(top)
        theirs = bool(hidden) and _OWNER not in vars(hidden.get(top, ModuleType(top)))
        if hidden.get(top) is not None and hidden.get(top) is self._modules.get(top, {}).get(top):
            return
        if theirs and top not in self._modules and self._are_current(hidden, self.tops[top]):
            return
        _replace(hidden, self._modules.get(top, {}))

        def restore() -> None:
            plain = imports.on_path(top)
            if theirs or (hidden and len(_entered) > 1) or plain not in (None, self.tops[top]):
                _replace(imports.family(top), hidden)

        self._undo.callback(restore)

    def _are_current(self, family: Mapping[str, ModuleType], top: Found) -> bool:
        """Whether modules that the user's script imported are this project's files, unedited."""
        for name, module in family.items():
            found = imports.chain(name, top).get(name)
            if not found or imports.place_of(module).file != found.file:
                return False
            if (
                found.file
                and found.file.suffix == ".py"
                and not imports.was_made_from(module, found.file, self.source(found.file))
            ):
                return False
        return True


class _Loader(SourceFileLoader):
    def __init__(self, project: Project, name: str, path: str) -> None:
        super().__init__(name, path)
        self._project = project

    def exec_module(self, module: ModuleType) -> None:
        vars(module)[_OWNER] = self._project
        if self.path:
            self._project.run_module(Path(self.path), module)


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


def _replace(old: Mapping[str, ModuleType], new: Mapping[str, ModuleType]) -> None:
    for name in old:
        del sys.modules[name]
    sys.modules.update(new)
