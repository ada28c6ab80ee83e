"""Loading a Python file that a config names, in the project around it or the one a run stored."""

import atexit
import contextlib
import functools
import importlib.resources
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from scanrl._core.errors import InputError, describe, suggest
from scanrl._tasks.project import assets, imports
from scanrl._tasks.project.imports import Found
from scanrl._tasks.project.project import Contents, Project

_READS = re.compile(rb"\b(open|load\w*|read_\w+|from(file|_xml_path)|genfromtxt|import_module)\(")
FOLDER, MANIFEST = "project", "project.json"  # in a run directory
CONTRACT = ("Config", "init", "train", "act", "value")


class NotAnAlgorithm(InputError):
    """A file runs, and lacks what the contract asks for."""


class Entry(NamedTuple):
    """A file that a config names."""

    path: Path
    project: Project
    root: Path  # files with one root share their modules
    package: str  # in which its relative imports start
    name: str | None  # if it was named as a module
    is_own: bool  # False for an unedited shipped algorithm

    @property
    def source(self) -> bytes:
        return self.project.source(self.path)

    def contents(self) -> Contents:
        if not self.is_own:
            return Contents()
        return self.project.contents(self.path, self.package, self.name)


class _Session(contextlib.ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self.entries: dict[Path, Entry] = {}


_projects: dict[tuple[Path, Path | None], Project] = {}
_named: dict[Path, tuple[str, Found]] = {}
_sessions: list[_Session] = []


@contextlib.contextmanager
def one_run() -> Iterator[None]:
    """Within this, each file stays as it was first read, however it is edited."""
    for key in [key for key, project in _projects.items() if project.varies()]:
        del _projects[key]
    if not _sessions:  # what an earlier run wrote is an input to this one
        assets.written.clear()
    with _Session() as session:
        _sessions.append(session)
        session.callback(_sessions.remove, session)
        yield


def forget_projects() -> None:
    """The next run executes the user's files again, even those that have not changed."""
    _projects.clear()


def stay_in(project: Project) -> None:
    """Enter a project for the rest of `one_run`."""
    if _sessions:
        _sessions[-1].enter_context(project.entered())


def file_of(module: str, roots: Sequence[Path]) -> Path | None:
    """The file of a module of the user's own, which from now on is loaded by that name."""
    searcher = Project()
    searcher.roots += roots
    top = searcher.find(module.partition(".")[0])
    found = imports.chain(module, top).get(module) if top else None
    if not (top and found and found.file and found.file.suffix == ".py"):
        return None
    _named[found.file.resolve()] = module, top
    return found.file.resolve()


def entry_of(path: Path) -> Entry:
    path = Path(os.path.realpath(path))
    known = _sessions[-1].entries if _sessions else {}
    if path not in known:
        entry = _stored(path) or _in_place(path)
        entry.project.source(entry.path)
        known[path] = known[entry.path] = entry
        if entry.is_own:
            assets.watch()
    return known[path]


def _project(root: Path, run: Path | None = None) -> Project:
    project = _projects.get((root, run))
    in_use = _sessions and any(x.project is project for x in _sessions[-1].entries.values())
    if project is None or (not in_use and project.is_stale()):
        project = _projects[root, run] = Project()
    return project


def _in_place(path: Path) -> Entry:
    if "algos" in path.parts and is_shipped(path) and _stands_alone(path.read_bytes()):
        return Entry(path, _project(path), path, "", None, is_own=False)
    name, top = _named.get(path, (None, None))
    if name and top:
        root = (top.folders[0] if top.folders else path).parent
        package = name if path.stem == "__init__" else name.rpartition(".")[0]
    else:
        root, package = _package_around(path)
    project = _project(root)
    roots = [root, path.parent, Path.cwd()]
    if os.path.exists(path.with_name("summary.json")):  # a run that stored no modules:
        roots += path.parents[1:3]  # its project is likely to be around it
    project.roots += [folder for folder in roots if folder not in project.roots]
    project.above += [folder for folder in path.parents if folder not in project.above]
    if name and top:
        project.tops.setdefault(name.partition(".")[0], top)
    return Entry(path, project, root, package, name, is_own=True)


def _stands_alone(source: bytes) -> bool:
    """Whether it needs no other file. A shipped one may have been edited where it lies."""
    tops = (name.partition(".")[0] for name in imports.mentioned(source, "").modules)
    return all(map(imports.is_library, tops)) and not _READS.search(source)


def _package_around(path: Path) -> tuple[Path, str]:
    """The folder that holds a file's outermost package, and the name of its innermost."""
    root = next((x for x in path.parents if not os.path.isfile(x / "__init__.py")), path.parent)
    start = root
    if root == path.parent:  # relative imports work without an __init__.py too
        start = Path.cwd() if Path.cwd() in root.parents else root.parent
    parts = path.parent.relative_to(start).parts
    return root, "" if any("." in part for part in parts) else ".".join(parts)


def read_manifest(run: Path) -> dict[str, Any] | None:
    """What a run recorded of its project, if anything. It raises ValueError if that is damaged."""
    if not (os.path.isfile(run / MANIFEST) and os.path.isfile(run / "summary.json")):
        return None
    manifest = json.loads((run / MANIFEST).read_bytes())
    if not isinstance(manifest, dict) or not {"origin", "entries", "files"} <= manifest.keys():
        raise ValueError("it lacks `origin`, `entries` or `files`")
    return manifest


def _stored(path: Path) -> Entry | None:
    for folder in (folder for folder in path.parents if folder.name == FOLDER):
        try:
            manifest = read_manifest(folder.parent)
        except ValueError:
            continue
        for record in manifest["entries"].values() if manifest else ():
            if manifest and record["stored"] and folder / record["path"] == path:
                return _from_record(record, _base(manifest, folder), folder.parent)
    return None


def lacking(manifest: dict[str, Any], folder: Path) -> list[dict[str, Any]]:
    """The files and folders of which a run's `project/` has no whole copy."""

    def is_there(file: dict[str, Any]) -> bool:
        copy = folder / file["path"]
        if file.get("folder") and not file["stored"] and os.path.isdir(copy):
            return os.path.islink(copy) or assets.fingerprint(copy).sha256 == file["sha256"]
        return os.path.exists(copy)

    return [file for file in manifest["files"] if not is_there(file)]


def original_of(run: Path, manifest: dict[str, Any], path: str) -> Path | None:
    """Where a file is that the run read, if its project is in place or has moved with the run."""
    tops = manifest["origin"], run / manifest.get("from_run", manifest["origin"])
    return next(filter(os.path.exists, (Path(os.path.normpath(Path(x, path))) for x in tops)), None)


def _base(manifest: dict[str, Any], folder: Path) -> Path:
    """The copy. If that lacks a file: the original if it is unchanged, or else both together."""
    origin, files = Path(manifest["origin"]), manifest["files"]
    if not (absent := lacking(manifest, folder)):
        return folder
    files = [file for file in files if not file.get("folder")]
    copies = [file for file in (*files, *manifest["entries"].values()) if file["stored"]]
    with contextlib.suppress(OSError):
        if all((origin / file["path"]).exists() for file in absent) and all(
            (origin / file["path"]).read_bytes() == (folder / file["path"]).read_bytes()
            for file in copies
        ):
            return origin
    links = ((x["path"], original_of(folder.parent, manifest, x["path"])) for x in absent)
    found = tuple((path, x) for path, x in links if x and not path.startswith(".."))
    return (
        _with_links(folder, found, (folder.parent / MANIFEST).stat().st_mtime_ns)
        if found
        else folder
    )


@functools.cache
def _with_links(folder: Path, links: tuple[tuple[str, Path], ...], version: int) -> Path:
    """A temporary copy of a stored project, with links to the files that it lacks.

    In the run itself, a link would put its file into any archive that is made of the run.
    """
    run = Path(tempfile.mkdtemp(prefix="scanrl-")).resolve()
    atexit.register(shutil.rmtree, run, ignore_errors=True)
    for name in (MANIFEST, "summary.json"):
        shutil.copyfile(folder.with_name(name), run / name)
    top = shutil.copytree(folder, run / FOLDER, copy_function=shutil.copyfile)
    for path, original in sorted(links, reverse=True):  # a folder comes after the files in it
        shutil.rmtree(top / path, ignore_errors=True)
        (top / path).parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):  # it is listed twice
            (top / path).symlink_to(original)
    return top


def _from_record(record: dict[str, Any], base: Path, run: Path) -> Entry:
    root = Path(os.path.normpath(base / record["root"]))
    project = _project(root, run)
    project.roots = project.roots or [root]
    project.cwd = base / record["cwd"] if record["cwd"] else project.cwd
    for name, (file, *inner) in record["modules"].items():
        found = Found(file and base / file, tuple(base / folder for folder in inner))
        if not found.file or os.path.isfile(found.file):
            project.tops.setdefault(name, found)
    path = base / record["path"]
    return Entry(path, project, root, record["package"], record["name"], is_own=True)


def shipped(package: str) -> Path:
    """The folder of `scanrl.algos`, `scanrl.configs` or `scanrl.envs`."""
    return Path(str(importlib.resources.files(f"scanrl.{package}")))


def is_shipped(path: Path) -> bool:
    """Whether it is one of scanrl's algorithms, configs or examples, installed or in a clone."""
    path = Path(os.path.realpath(path))
    for package in ("algos", "configs"):
        for folder in (x for x in path.parents if x.name == package):
            ours = shipped(package) / path.relative_to(folder)
            if os.path.isfile(ours) and assets.digest(ours.read_bytes()) == assets.digest(
                path.read_bytes()
            ):
                return True
    clones = (x.parent for x in path.parents if x.name == "examples")
    return any(
        is_shipped(x / "algos" / "ppo.py") for x in clones if os.path.isfile(x / "algos" / "ppo.py")
    )


def shipped_algorithms() -> dict[str, Path]:
    files = sorted(shipped("algos").glob("[!_]*.py"))
    return {path.stem: path for path in files}


def load_file(path: Path) -> ModuleType:
    """Run a Python file as a module, once for each content that it and its project have had."""
    try:
        entry = entry_of(path)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}).") from None
    try:
        return entry.project.load(entry.path, entry.package, entry.name)
    except Exception as error:
        raise InputError(f"{path}: cannot be loaded. {describe(error, entry.path)}") from error


def algorithm_path(name: str | Path) -> Path:
    """The file of a shipped algorithm's name, or the path itself."""
    if str(name).endswith(".py"):
        return Path(name).expanduser()
    known = shipped_algorithms()
    if str(name).lower() not in known:
        raise InputError(
            f"'{name}' is neither a shipped algorithm nor a .py file. {suggest(str(name), known)}"
        )
    return known[str(name).lower()]


def is_workflow(module: ModuleType) -> bool:
    """Whether a file drives a population, like `pbt.py`, rather than training one agent."""
    return hasattr(module, "iterate") and not hasattr(module, "train")


def load_algorithm(name: str | Path) -> Any:
    """Load a shipped algorithm by name, or any algorithm file by path, as a module."""
    path = algorithm_path(name)
    module = load_file(path)
    missing = [name for name in CONTRACT if not hasattr(module, name)]
    if missing and not is_workflow(module):
        raise NotAnAlgorithm(
            f"{path}: is not an algorithm file, as it does not define {', '.join(missing)}. "
            "Start from a shipped one: scanrl copy ppo mine.py"
        )
    return module
