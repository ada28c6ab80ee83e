"""How an experiment differs from the run that it is to resume."""

import difflib
import os
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from scanrl._config.code import standing_in
from scanrl._config.experiment import Experiment
from scanrl._config.load import load
from scanrl._config.secrets import Hidden, is_same
from scanrl._core.errors import InputError
from scanrl._core.options.problems import MOUNT
from scanrl._core.options.settings import NO_LIMIT
from scanrl._core.trees import flatten_dict
from scanrl._runner.store import records
from scanrl._runner.store.inputs import Inputs, copy_names
from scanrl._runner.store.stored_project import StoredProject
from scanrl._tasks.project import assets
from scanrl._tasks.project.assets import digest

# Keys that a resume may change, as they leave the weights alone. The budget has its own check.
_FREE = re.compile(
    r"debug|verbose|num_iters|log\..*|cluster\..*|"
    r"(target_workflow\.)?train\.(total_timesteps|max_epochs|(eval|save|keep)_interval|parallel)|"
    r"(target_workflow\.)?buffer\.storage\.device|train\.eval_episodes|"
    r"(eval_)?env\.(\d+\.)?num_workers|(target_workflow\.)?policy\.weight_buffer\..*"
)
_MOST_LINES = 40  # of one file's difference
_MOST_COMPARED = 200_000  # bytes of text; difflib's time grows as their square
_MOST_FILES = 20


def differences(run: Path, inputs: Inputs) -> list[str]:
    project = StoredProject(run)
    code = [line for name in inputs.entries for line in _entry_difference(project, inputs, name)]
    files = [lines for lines in _file_differences(project, inputs) if lines]
    code += [line for lines in files[:_MOST_FILES] for line in lines]
    if len(files) > _MOST_FILES:
        code.append(f"and {len(files) - _MOST_FILES:,} more files")
    try:
        stored = stored_experiment(run, inputs)
        free = _unset_limits(run, stored)
        if _dataset_record(project, inputs):  # its content is compared, wherever it lies
            free |= {"train.dataset", f"{MOUNT}.train.dataset"}
        keys = key_differences(stored, inputs.experiment, free)
    except InputError:
        if not code:
            raise
        keys = []
    return [f"  {line}" for line in (*keys, *code)]


def stored_dataset(run: Path) -> str | None:
    """The path that a run's config gives as `train.dataset`."""
    config = flat(records.read_config(run))
    return config.get("train.dataset") or config.get(f"{MOUNT}.train.dataset")


def given_dataset(experiment: Experiment) -> str | None:
    """The path that the experiment's stored config will give, even if it reads a run's copy."""
    path = experiment.settings.train.dataset
    return next((text for text, copy in experiment.stored_as.items() if copy == path), path)


def _dataset_record(project: StoredProject, inputs: Inputs) -> str | None:
    """The name under which the run has its data set's hash, if the experiment has a data set."""
    if not (given := given_dataset(inputs.experiment)):
        return None
    hashed = {x.get("named") for x in project.manifest["files"] if x["sha256"]}
    return next((x for x in (stored_dataset(project.run), given) if x and x in hashed), None)


def stored_experiment(run: Path, inputs: Inputs) -> Experiment:
    """The run's config. Its algorithm is not run again if the one given is the same."""
    project = StoredProject(run)
    same = {
        run / project.file_of(name): entry.path
        for name, entry in inputs.entries.items()
        if name in ("algorithm.py", "workflow.py") and not _entry_difference(project, inputs, name)
    }
    with standing_in(lambda path: same.get(Path(os.path.realpath(path)), path)):
        return load(run / "config.yaml", check_tasks=False)


def key_differences(stored: Experiment, given: Experiment, free: Collection[str] = ()) -> list[str]:
    before, after = (flat(e.to_dict(copy_names(e))) for e in (stored, given))
    return [
        f"{key}: was {before.get(key)!r}, is now {after.get(key)!r}"
        for key in sorted(before.keys() | after.keys())
        if not (is_same(before.get(key), after.get(key)) or _FREE.fullmatch(key) or key in free)
    ]


def fixed_keys(experiment: Experiment) -> dict[str, Any]:
    """Those that a resume may not change."""
    every = flat(experiment.to_dict(copy_names(experiment)))
    return {
        key: x for key, x in every.items() if not (_FREE.fullmatch(key) or isinstance(x, Hidden))
    }


def _unset_limits(run: Path, stored: Experiment) -> set[str]:
    """A task with no time limit may be given one, as a run asks when an episode never ends."""
    if stored.settings.train.max_rollout_steps == -1:  # which follows the limit
        return set()
    limits = records.read_summary(run)["max_episode_steps"]
    keys = [
        f"env.{i}." if len(limits) > 1 else "env." for i, x in enumerate(limits) if x >= NO_LIMIT
    ]
    held_out = enumerate(stored.settings.eval_env)
    keys += [f"eval_env.{i}." for i, x in held_out if not x.max_episode_steps]
    return {f"{key}max_episode_steps" for key in keys}


def flat(tree: Any, prefix: str = "") -> dict[str, Any]:
    """A config by dotted keys. A list of mappings, such as `env`, has its indices as keys."""
    return flatten_dict(tree, prefix, parts_of=_entries)


def _entries(node: Any) -> Mapping[Any, Any] | None:
    if isinstance(node, list) and any(isinstance(item, Mapping) for item in node):
        return dict(enumerate(node))
    return node if isinstance(node, Mapping) else None


def _entry_difference(project: StoredProject, inputs: Inputs, name: str) -> list[str]:
    copy = project.run / project.file_of(name)
    try:
        return _difference(name, copy.read_bytes(), inputs.entries[name].source)
    except OSError as error:
        if isinstance(error, FileNotFoundError) and name != "algorithm.py":
            return [f"{name}: the run has no such file"]
        raise InputError(f"Cannot read {copy}: {error.strerror}. Restore it from a copy.") from None


def _file_differences(project: StoredProject, inputs: Inputs) -> Iterator[list[str]]:
    if not project.exists:
        return
    needs = inputs.needs()
    read = {need.asset.path: need.asset for need in needs}
    modules = {(need.entry, need.module): need.asset.path for need in needs if need.module}
    known, seen = set(), set()
    dataset, recorded = given_dataset(inputs.experiment), _dataset_record(project, inputs)
    moved = {recorded: dataset} if recorded and dataset else {}
    for file in project.manifest["files"]:
        if file["entry"] and file["entry"] not in inputs.entries:
            continue  # the config's difference says so
        module = modules.get((file["entry"], file["module"]))
        places = [module] if module else _places(project, inputs, file, moved)
        known.update(places)
        now = next((read[place] for place in places if place in read), None)
        if now is None and (place := next(filter(os.path.exists, places), None)):
            now = assets.fingerprint(place) if file.get("folder") else assets.capture(place, place)
        if file["sha256"] and (file["path"], places[0]) not in seen:
            seen.add((file["path"], places[0]))
            yield _changes(project, file, now, places[0])
    for path in project.manifest["written"]:  # such as a cache that the first start made
        for name in inputs.entries.keys() & project.manifest["entries"].keys():
            known.update(_places(project, inputs, {"path": path, "entry": name}, moved))
    outputs = project.manifest.get("outputs")  # None in a run that recorded no folders
    for need in needs:
        path, asset = need.asset.path, need.asset
        is_free = need.is_in_folder or (
            asset.is_folder and (outputs is None or need.text in outputs)
        )
        is_dataset = dataset and need.named == dataset  # which the config's difference names
        if path not in known and asset.sha256 and not (is_free or is_dataset):
            known.add(path)
            yield [f"{path}: is read now, and was not then"]


def _places(
    project: StoredProject, inputs: Inputs, file: Mapping[str, Any], moved: Mapping[str, str]
) -> list[Path]:
    """Where a file that the run read may be today, likeliest first."""
    manifest, original = project.manifest, Path(project.manifest["origin"], file["path"])
    if named := file.get("named"):
        then, now = manifest["named"][named], inputs.place_of(moved.get(named, named))
    else:
        then, now = manifest["entries"][file["entry"]]["path"], inputs.entries[file["entry"]].path
    places = [now / os.path.relpath(original, Path(manifest["origin"], then)), original]
    return [
        Path(os.path.abspath(x)) for x in ([file["relative"]] if file.get("relative") else places)
    ]


def _changes(
    project: StoredProject, file: Mapping[str, Any], now: assets.Asset | None, place: Path
) -> list[str]:
    if now is None:
        return [f"{place}: was read then, and is missing now"]
    if now.size == file["size"] and now.sha256 in (file["sha256"], None):
        return []
    copy = assets.capture(project.folder / file["path"], project.folder / file["path"])
    if copy and copy.content is not None and now.content is not None:
        if file["module"] or copy.content == now.content:
            return _difference(str(now.path), copy.content, now.content)
        if lines := _difference(str(now.path), copy.content, now.content):
            return lines
    return [f"{now.path}: has changed ({file['size']:,} bytes then, {now.size:,} now)"]


def _difference(name: str, then: bytes, now: bytes) -> list[str]:
    """Line endings make none."""
    if digest(then) == digest(now):
        return []
    if max(len(then), len(now)) > _MOST_COMPARED or b"\0" in then + now:
        return [f"{name}: has changed ({len(then):,} bytes then, {len(now):,} now)"]
    old, new = (source.decode(errors="replace").splitlines() for source in (then, now))
    lines = difflib.unified_diff(old, new, f"{name} then", "now", n=0, lineterm="")
    return [line[:200] for line in lines][:_MOST_LINES]
