"""Which project a Python file belongs to: the one around it, or the one that a run stored."""

import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from scanrl._config.code import assets, imports, releases
from scanrl._config.code.imports import Found
from scanrl._config.code.projects import Contents, Project

FOLDER, MANIFEST = "project", "project.json"  # in a run directory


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


def stay_in(project: Project) -> None:
    """Enter a project for the rest of `one_run`."""
    if _sessions:
        _sessions[-1].enter_context(project.entered())


def file_of(module: str, folders: Sequence[Path]) -> Path | None:
    """The file of a module of the user's own, which from now on is loaded by that name."""
    searcher = Project()
    searcher.roots += folders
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
    if (releases.shipped_name(path, path.read_bytes()) or "").startswith("algos/"):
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


def _base(manifest: dict[str, Any], folder: Path) -> Path:
    """The copy; or if that lacks a file, and the original is still the same, the original."""
    origin, files = Path(manifest["origin"]), manifest["files"]
    if all(os.path.exists(folder / file["path"]) for file in files):
        return folder
    copies = [file for file in (*files, *manifest["entries"].values()) if file["stored"]]
    with contextlib.suppress(OSError):
        if all((origin / file["path"]).stat().st_size == file["size"] for file in files) and all(
            (origin / file["path"]).read_bytes() == (folder / file["path"]).read_bytes()
            for file in copies
        ):
            return origin
    return folder


def _from_record(record: dict[str, Any], base: Path, run: Path) -> Entry:
    root = Path(os.path.normpath(base / record["root"]))
    project = _project(root, run)
    project.roots = project.roots or [root]
    project.cwd = base / record["cwd"] if record["cwd"] else project.cwd
    for name, (file, *folders) in record["modules"].items():
        found = Found(file and base / file, tuple(base / folder for folder in folders))
        if not found.file or os.path.isfile(found.file):
            project.tops.setdefault(name, found)
    path = base / record["path"]
    return Entry(path, project, root, record["package"], record["name"], is_own=True)
