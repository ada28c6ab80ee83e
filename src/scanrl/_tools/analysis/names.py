"""Naming methods and tasks, so that runs share a name only if they can be pooled or compared."""

import hashlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from scanrl._core.errors import InputError
from scanrl._runner.store import records
from scanrl._runner.store.differences import flat
from scanrl._runner.store.records import Summary, read_config
from scanrl._tasks.project.assets import digest
from scanrl._tasks.project.loading import MANIFEST, read_manifest
from scanrl._tasks.suites import default_kwargs

Parts = tuple[str, ...]
# These choose files, which the algorithm's name and the task's usually say well enough.
_FILE_KEYS = ("config", "agent", "policy.type", "workflow_cls")
# The seeds, and where a run is trained and recorded. Swept values are compared member by member.
_FREE = re.compile(
    r"seed|num_seeds|sweep(\..*)?|debug|verbose|log\..*|"
    r"cluster\.(num_devices|coordinator_address|num_processes|process_id|timeout_s|deterministic)|"
    r"(target_workflow\.)?(train\.((save|keep)_interval|save_dir)|buffer\.storage\.device)"
)
_OPTIONS = re.compile(r"policy|train(?!\.schedule)|buffer")
_OF_TASK = (
    *("backend", "task", "env_kwargs", "init_params", "randomize", "randomizer", "schedule"),
    *("wrappers", "obs_noise", "action_delay", "opponent"),
)
_LIMIT = "max_episode_steps"


class Candidate(NamedTuple):
    """What would tell one method from the others on its task."""

    name: str  # its first choice
    suffix: str  # what follows the folder's name, if it is named by that
    task: str
    parts: Parts  # of the path to its folder or file
    owner: Hashable = None  # candidates with one owner, such as a sweep's settings, are named alike


def of_algorithm(summary: Summary) -> str:
    return summary["algorithm"] + (" PBT" if summary.get("pbt") else "")


def told_apart(candidates: Sequence[Candidate], bare: bool) -> list[str]:
    """Each candidate's name. One that is ambiguous on any task gives way, on all, to a path's end.

    With `bare`, the last folders of a path are left out if they only tell the tasks apart.
    """
    owners = [candidate.owner or index for index, candidate in enumerate(candidates)]
    depth: Counter[Hashable] = Counter()
    labels, paths = (
        [candidate.name for candidate in candidates],
        [candidate.parts for candidate in candidates],
    )
    if bare and (confused := _confused(labels, candidates)):
        paths = _without_tasks(candidates, confused)
    for _ in range(1 + max(map(len, paths))):
        if not (confused := _confused(labels, candidates)):
            return labels
        depth.update({owners[index] for index in confused})
        labels = [
            "/".join(path[-depth[owner] :]) + candidate.suffix
            if depth[owner] and path
            else candidate.name
            for candidate, path, owner in zip(candidates, paths, owners, strict=True)
        ]
    seen: Counter[tuple[str, str]] = Counter()
    for index in _confused(labels, candidates):
        seen[key := (labels[index], candidates[index].task)] += 1
        labels[index] = f"{candidates[index].name} #{seen[key]}"
    return labels


def _confused(labels: list[str], candidates: Sequence[Candidate]) -> list[int]:
    uses = Counter(zip(labels, (candidate.task for candidate in candidates), strict=True))
    ambiguous = {label for (label, _), count in uses.items() if count > 1}
    return [index for index, label in enumerate(labels) if label in ambiguous]


def _without_tasks(candidates: Sequence[Candidate], confused: list[int]) -> list[Parts]:
    """`base/cartpole` loses its last folder, if each task has one such folder of its own."""
    paths = [candidate.parts for candidate in candidates]
    while all(paths[index] for index in confused):
        last = defaultdict(set)
        for index in confused:
            last[candidates[index].task].add(paths[index][-1])
        if any(len(each) > 1 for each in last.values()) or len(set().union(*last.values())) < 2:
            break
        for index in confused:
            paths[index] = paths[index][:-1]
    return paths


class StudyRun(NamedTuple):
    path: Path
    summary: Summary
    method: str
    task: str


def is_study(folder: Path) -> bool:
    return (folder / records.STUDY).is_file()


def read_study(folder: Path, warn: Callable[[str], None]) -> list[StudyRun]:
    """Those that have begun. Runs of one method and task differ only in their seeds."""
    study, begun = records.read_study(folder), []
    for run in study["runs"]:
        path = folder / run["folder"]
        if (path / "summary.json").exists():
            begun.append((path, records.read_summary(path), run["values"]))
        else:
            warn(f"{path} has {'failed' if run.get('error') else 'not begun'}, and is left out.")
    if not begun:
        raise InputError(f"{folder} is a study in which no run has begun. Try again once one has.")

    by_task = defaultdict(list)
    for _, summary, values in begun:
        by_task[summary["task"]].append(values)
    telling = {task: varying(study["task_keys"], each) for task, each in by_task.items()}
    others = [key for key in study["keys"] if key not in study["task_keys"]]
    others = varying(others, [run["values"] for run in study["runs"]])
    options = [key for key in others if key not in _FILE_KEYS]

    def candidate(summary: Summary, values: dict[str, Any]) -> Candidate:
        files = (str(values[key]) for key in others if key in _FILE_KEYS and key in values)
        parts = [part for file in files for part in _parts(file)]
        task = summary["task"] + stated(telling[summary["task"]], values)
        said = stated(options, values)
        return Candidate(of_algorithm(summary) + said, said, task, tuple(parts))

    candidates = {
        json.dumps(values, sort_keys=True): candidate(s, values) for _, s, values in begun
    }
    methods = dict(zip(candidates, told_apart([*candidates.values()], bare=True), strict=True))
    settings = (json.dumps(values, sort_keys=True) for _, _, values in begun)
    return [
        StudyRun(path, summary, methods[setting], candidates[setting].task)
        for (path, summary, _), setting in zip(begun, settings, strict=True)
    ]


def varying(keys: list[str], settings: list[dict[str, Any]]) -> list[str]:
    return [key for key in keys if len({json.dumps(each.get(key)) for each in settings}) > 1]


def _parts(file: str) -> tuple[str, ...]:
    return Path(re.sub(r"\.(py|ya?ml)$", "", file)).parts


def stated(keys: list[str], values: dict[str, Any]) -> str:
    """As in ` dueling=true`, with a key in full only if its last word would not do."""
    last = [key.rpartition(".")[2] for key in keys]
    return "".join(
        f" {_short(key) if last.count(word) == 1 else key}={_text(values[key])}"
        for key, word in zip(keys, last, strict=True)
        if key in values
    )


def _short(key: str) -> str:
    words = key.split(".")
    return ".".join(words[-2:]) if words[-1] in ("type", "mode") else words[-1]


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).replace('"', "")


def recipe(run: Path, summary: Summary) -> dict[str, str]:
    """The run's settings and code, by name. Its tunable options are left to its members."""
    tunable = summary["members"][0]["hyper"]
    found = {
        key: value
        for key, value in flat(read_config(run)).items()
        if not _FREE.fullmatch(key)
        and not (_OPTIONS.match(key) and key.rpartition(".")[2] in tunable)
    }
    found |= {key: summary.get(key) for key in ("algorithm", "task", "pbt")}
    found["budget"] = summary.get("budget", summary["steps"])
    try:
        found |= {file.name: digest(file.read_bytes()) for file in run.glob("*.py")}
    except OSError as error:
        raise InputError(f"--pool: cannot read the code in {run}: {error}.") from None
    if files := manifest_of(run).get("files"):
        found[MANIFEST] = sorted(str(file["sha256"]) for file in files)
    return {key: repr(value) for key, value in found.items()}


def manifest_of(run: Path) -> dict[str, Any]:
    try:
        return read_manifest(run) or {}
    except (OSError, ValueError) as error:
        raise InputError(f"{run / MANIFEST} is damaged: {error}. Restore it from a copy.") from None


def tasks_told_apart(runs: list[StudyRun]) -> dict[Path, str]:
    """Each run's task. It keeps the name that it has, unless two tasks would then be confused."""
    by_name, found = defaultdict(list), {run.path: run.task for run in runs}
    for run in runs:
        by_name[run.summary["task"]].append(run)
    for name, alike in by_name.items():
        if len(alike) == 1:
            continue
        settings = [_settings(run.path) for run in alike]
        keys = list(dict.fromkeys(key for each in settings for key in each))
        if len({str(run.summary.get(_LIMIT)) for run in alike}) == 1:  # stated, or the task's own
            keys = [key for key in keys if not key.endswith(_LIMIT)]
        # Runs of one task may read different files, as when each episode draws a level.
        agreed = (x for x in keys if x.endswith(".data") and _is_agreed(x, settings))
        keys = _without_explained(varying(sorted({*keys} - {*agreed}), settings), settings)
        names = [name + stated(keys, each) for each in settings]
        pairs = set(zip(names, (run.task for run in alike), strict=True))
        if keys and not len(pairs) == len(set(names)) == len({run.task for run in alike}):
            found |= {run.path: x for run, x in zip(alike, names, strict=True)}
    return found


def _is_agreed(key: str, settings: list[dict[str, Any]]) -> bool:
    return len({each[key] for each in settings if key in each}) == 1


def _without_explained(keys: list[str], settings: list[dict[str, Any]]) -> list[str]:
    """Checksums are poor names, so they are left out where the other keys say as much."""
    named = [key for key in keys if not key.endswith((".code", ".data"))]
    counts = [len({stated(each, x) for x in settings}) for each in (keys, named)]
    return named if counts[0] == counts[1] else keys


def _settings(run: Path) -> dict[str, Any]:
    """What makes a run's tasks what they are, by dotted key."""
    envs, files = records.read_config(run).get("env") or [], manifest_of(run).get("files", [])
    envs = envs if isinstance(envs, list) else [envs]
    found: dict[str, Any] = {}
    for index, env in enumerate(envs):
        prefix = f"env.{index}." if len(envs) > 1 else "env."
        kwargs = default_kwargs(str(env.get("backend"))) | (env.get("env_kwargs") or {})
        env = env | {"env_kwargs": kwargs}
        own = {key: env[key] for key in (*_OF_TASK, _LIMIT) if env.get(key)}
        if "wrappers" in own:
            own["wrappers"] = "+".join(map(_wrapper, own["wrappers"]))
        file, _, name = str(own.get("task", "")).rpartition(":")
        if file.endswith(".py"):
            source = (run / file).read_bytes() if (run / file).is_file() else b""
            own |= {"task": name, "code": _checksum(source.replace(b"\r\n", b"\n").hex())}
        found |= flat(own, prefix)
    theirs = [x for x in files if x["sha256"] and x["entry"] not in ("algorithm.py", "workflow.py")]
    texts = json.dumps(list(found.values()), default=str)
    for x in (x for x in theirs if not x.get("named") or json.dumps(x["named"])[1:-1] in texts):
        found[f"{Path(x['path']).name}.data"] = x["sha256"][:6]
    return found


def _wrapper(wrapper: Any) -> str:
    arguments = dict(wrapper) if isinstance(wrapper, dict) else {"type": wrapper}
    name = str(arguments.pop("type", "")).rpartition(":")[2]
    return name + (f"({stated(sorted(arguments), arguments).strip()})" if arguments else "")


def _checksum(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:6]
