"""What a command may not write over: the files that a run reads, and those that it consists of."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from scanrl._core.errors import InputError
from scanrl._runner.store import records
from scanrl._runner.store.checkpoints import KEPT
from scanrl._runner.store.differences import stored_dataset
from scanrl._runner.store.directory import JOURNALS
from scanrl._runner.store.stored_project import StoredProject
from scanrl._tasks.project.loading import FOLDER, MANIFEST


def check_not_input(flag: str, out: Path | None, sources: Iterable[Path | None]) -> None:
    """Refuse an output that is an input, or lies in one. Links count.

    `sources` are the runs, studies and files that the command reads.
    """
    if out is None:
        return
    target = Path(os.path.realpath(out.expanduser()))
    places = set(map(_identity, (target, *target.parents))) - {None}
    for source in (x.expanduser() for x in sources if x):
        for path in _inputs_of(source) if source.is_dir() else [source]:
            if _identity(path) in places:
                what = "lies in" if path.is_dir() else "is"
                reader = f"the run {source}" if source.is_dir() else "this command"
                raise InputError(
                    f"{flag} {out}: that {what} {path}, an input of {reader}, and it would "
                    "overwrite what is read. Choose another name."
                )


def _inputs_of(run: Path) -> Iterator[Path]:
    if not os.path.exists(run / "summary.json"):  # a study
        yield run / records.STUDY
        for summary in run.glob("*/summary.json"):
            yield from _inputs_of(summary.parent)
        return
    yield from (run / x for x in ("config.yaml", "summary.json", MANIFEST, FOLDER, *JOURNALS))
    yield from run.glob("*.py")
    yield from run.glob("opponents/*")
    if folder := records.read_summary(run).get("checkpoint_dir"):
        yield from (run / folder).glob("[0-9]*")
        yield run / folder / KEPT
    if dataset := stored_dataset(run):
        yield Path(dataset)
    manifest = StoredProject(run).manifest
    for record in (*manifest["files"], *manifest["entries"].values()):
        # Where it was, and where it is if it has moved with the run.
        for top in (manifest["origin"], run / manifest.get("from_run", manifest["origin"])):
            yield Path(os.path.normpath(Path(top, record["path"])))


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino
