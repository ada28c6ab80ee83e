"""Which runs a command asks of a study's folder, and whether they can all be trained."""

import hashlib
import itertools
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import jax

from scanrl._config import dump
from scanrl._config.experiment import Experiment
from scanrl._config.read import Override
from scanrl._config.teacher import teacher_of
from scanrl._core.env.env import Env
from scanrl._core.env.evaluation import with_random_data
from scanrl._core.errors import InputError
from scanrl._core.options.data import Text
from scanrl._core.options.settings import InitFrom, RunConfig
from scanrl._runner import devices
from scanrl._runner.loggers import check_loggers
from scanrl._runner.policy.envs import training_env
from scanrl._runner.store import warm_start
from scanrl._runner.store.differences import fixed_keys
from scanrl._runner.store.directory import RunDirectory
from scanrl._runner.store.files import new_folder
from scanrl._runner.store.inputs import Inputs
from scanrl._runner.store.records import read_summary
from scanrl._tasks.project.loading import one_run
from scanrl._tasks.suites import code_named, is_python_suite
from scanrl._tasks.user_tasks import is_own, user_task
from scanrl._tools.study import grid, manifest
from scanrl._tools.study.grid import Faults, Point, Source
from scanrl._tools.study.manifest import Record

OTHER_COMMAND = (
    "another process is training this study with other settings or code, so the runs would not "
    "compare. Give both the same command, or choose another log.name."
)


class Job(NamedTuple):
    """One run, in terms that can be sent to another process."""

    number: int  # of its point, by which a Slurm task chooses it
    folder: str
    picks: Sequence[int]
    reseed: Sequence[str]  # overrides, if its seeds are not the command's
    budget: int
    digest: str  # of its config
    files: dict[str, str]  # the digests of its code
    fixed: str  # a digest of its code, and of the keys that a resume may not change
    setup: str  # equal for runs that one process may train; empty for one that needs its own

    def load(self, source: Source, study: str) -> Experiment:
        """The run of the study named `study`, which must still be what was validated."""
        changed = [path for path, digest in self.files.items() if _file_digest(path) != digest]
        if not changed:
            more: list[Any] = [*source.chosen(self.picks), *self.reseed, _named(study, self.folder)]
            experiment = source.load(more, resume=True)
            if _config_digest(experiment) == self.digest:
                return experiment
        raise InputError(
            f"{changed[0] if changed else 'the config'} has changed since the study began, so this "
            "run would not compare with the others. Undo that, and resume the study."
        )


@dataclass
class Study:
    source: Source
    points: list[Point]
    log_dir: Path
    name: str
    is_named: bool  # by the user
    jobs: list[Job] = field(default_factory=list)

    @property
    def folder(self) -> Path:
        return self.log_dir / self.name

    def point(self, index: int) -> Point:
        if not 0 <= index < len(self.points):
            last = len(self.points) - 1
            raise InputError(
                f"the study has no run {index}. Its runs are numbered from 0 to {last}, so give "
                f"sbatch --array=0-{last}."
            )
        return self.points[index]

    def to_yaml(self) -> str:
        runs = [
            {"run": index, **record._asdict(), "config": self.points[index].experiment.to_dict()}
            for index, record in _records(self, [])
        ]
        for run in runs:
            del run["error"], run["digest"]
        place = str(self.folder) if self.is_named else None
        return dump.to_yaml({"study": place, "num_runs": len(runs), "runs": runs})


def study_of(source: Source) -> Study:
    """Validate every run's config. No environment is built, and no run directory is read."""
    points = grid.points_of(source)
    first = points[0].experiment.settings.log
    for point in points:
        settings = point.experiment.settings
        for key in (key for key in ("name", "log_dir") if settings.log[key] != first[key]):
            raise InputError(
                f"log.{key}: is {dump.inline(first[key])} with {points[0].label}, but "
                f"{dump.inline(settings.log[key])} with {point.label}. A study has one folder, in "
                f"which it names its runs, so give one log.{key} on the command line."
            )
        if settings.cluster.coordinator_address or jax.distributed.is_initialized():
            raise InputError(
                "cluster.coordinator_address: a study's runs cannot span several processes. "
                "Remove it, and spread the runs over machines with --array or --run."
            )
    name = first.name or time.strftime("study_%Y%m%d-%H%M%S")
    if not os.path.exists(Path(first.log_dir, name)):  # one that has begun may go on
        _refuse_shared_members(points)
    return Study(source, points, Path(first.log_dir).resolve(), name, first.name is not None)


def begin(study: Study, resume: bool) -> None:
    """Check every run against its environment and the folder. Only then list them there."""
    if resume and not study.is_named:
        raise InputError("--resume, --array and --run need log.name, to say which study is meant.")
    envs: dict[str, Env] = {}
    records = _checked(study, _earlier(study, resume), envs)
    if not study.is_named:
        study.name = new_folder(study.folder).name
    with manifest.locked(study.folder):
        listed = _earlier(study, resume)  # again, as another process may have written since
        now = [record for _, record in _records(study, listed)]
        if [x[:3] for x in now] != [x[:3] for x in records]:
            now = _checked(study, listed, envs)
        now = [_with_digest(study, *pair) for pair in zip(now, study.jobs, strict=True)]
        if now != listed:
            manifest.write(study.folder, now)


def has_ended(run: Path, budget: int) -> bool:
    if not os.path.exists(run / "summary.json"):
        return False
    summary = read_summary(run)
    is_finished = summary["status"] == "finished" and summary["steps"] >= budget
    return is_finished or summary["status"] == "diverged"


def _with_digest(study: Study, record: Record, job: Job) -> Record:
    """A run that is still being compiled has written no config to compare with."""
    is_other = record.digest not in (None, job.fixed)
    is_written = os.path.exists(study.folder / record.folder / "summary.json")
    if is_other and not is_written and manifest.has_begun(study.folder, record.folder):
        raise InputError(f"{study.folder}: {OTHER_COMMAND}")
    return record._replace(digest=job.fixed)


def _earlier(study: Study, resume: bool) -> list[Record]:
    folder = study.folder
    if blocker := next(filter(os.path.isfile, (folder, *folder.parents)), None):
        raise InputError(f"{blocker} is a file. Choose another log.name or log.log_dir.")
    if not study.is_named:
        return []
    if os.path.exists(folder / "summary.json"):
        raise InputError(f"{folder} holds a single run, not a study. Choose another log.name.")
    has_runs = any(folder.glob("*/summary.json"))  # asked first, as a study lists them first
    records = manifest.read(folder)
    if records is not None and not resume:
        raise InputError(
            f"{folder} already holds a study. Add --resume to continue or extend it, "
            "or choose another log.name."
        )
    if records is None and has_runs:
        raise InputError(f"{folder} holds runs that are not a study's. Choose another log.name.")
    return records or []


def _records(study: Study, earlier: list[Record]) -> list[tuple[int, Record]]:
    """The runs that the study has and those that it gains, each with its point's index."""
    settings: dict[str, list[int]] = {}
    for index, point in enumerate(study.points):
        settings.setdefault(manifest.setting_of(point.values), []).append(index)
    kept: dict[str, list[Record]] = {setting: [] for setting in settings}
    for record in earlier:
        if record.setting in settings:
            wanted = {x for index in settings[record.setting] for x in study.points[index].seeds}
            is_cut = bool(wanted & {*record.seeds}) and not wanted >= {*record.seeds}
            # One that could not start, as for want of memory, may be asked for with fewer seeds.
            if not (is_cut and record.error) or manifest.has_begun(study.folder, record.folder):
                kept[record.setting].append(record)
        elif manifest.has_begun(study.folder, record.folder):
            raise InputError(
                f"{study.folder} has a run with {grid.described_values(record.values)}, which this "
                "sweep leaves out. A study can gain values and seeds, but its keys stay the same. "
                f"Put that back, delete {study.folder / record.folder}, or choose another log.name."
            )
    used = {record.folder.lower() for records in kept.values() for record in records}
    found = []
    for setting, indices in settings.items():
        records = kept[setting]
        for point in (study.points[index] for index in indices):
            taken = {seed for record in records for seed in record.seeds}
            for seeds in _untaken(point, taken):
                shown = seeds if records or len(indices) > 1 else []
                records.append(
                    Record(grid.folder_name(point.values, shown, used), point.values, seeds)
                )
                used.add(records[-1].folder.lower())
        for record in records:
            own = (i for i in indices if record.seeds[0] in study.points[i].seeds)
            found.append((next(own, indices[0]), record))
    grid.check_count(len(found))
    return sorted(found, key=lambda pair: pair[0])


def _untaken(point: Point, taken: set[int]) -> list[list[int]]:
    """The seeds of each run that is still needed. A run's populations must follow each other."""
    stretches = [
        list(x) for has, x in itertools.groupby(point.seeds, taken.__contains__) if not has
    ]
    if point.experiment.pbt is None and stretches:
        return [list(itertools.chain(*stretches))]
    return stretches


def _checked(study: Study, earlier: list[Record], envs: dict[str, Env]) -> list[Record]:
    faults, records = Faults(), _records(study, earlier)
    study.jobs = []
    for index, record in records:
        with faults.of(study.points[index].label), one_run():
            study.jobs.append(_job(study, index, record, envs))
    faults.raise_any()
    return [record for _, record in records]


def _job(study: Study, index: int, record: Record, envs: dict[str, Env]) -> Job:
    point = study.points[index]
    reseed = [] if record.seeds == point.seeds else _reseed(record.seeds, point)
    more: list[Any] = [*point.chosen, *reseed, _named(study.name, record.folder)]
    experiment = study.source.load(more, resume=study.is_named)
    settings, inputs = experiment.settings, Inputs(experiment)
    check_loggers(settings.log)
    origin = warm_start.wanted(experiment)  # before a stored project changes the working directory
    inputs.settle()
    directory = RunDirectory(experiment, resume=True) if study.is_named else None
    earlier = directory.earlier() if directory else None
    teacher = teacher_of(settings.policy)
    key = repr((settings.env, settings.eval_env, teacher, earlier and earlier["spaces"]))
    if key not in envs:
        envs[key] = training_env(settings, earlier, directory.path if directory else None)
    cfg = experiment.run_config(envs[key])
    budget = cfg.train.total_timesteps or 0
    if origin and not earlier:
        _check_origin(origin, experiment, cfg, envs[key])
    if earlier and budget < earlier["budget"]:
        raise InputError(
            f"cannot be resumed with a smaller budget: it was {earlier['budget']:,} steps, "
            f"and is now {budget:,}. Give one at least as large."
        )
    files = {str(path): _file_digest(path) for path in _code(inputs)}
    fixed = hashlib.sha256(repr([fixed_keys(experiment), sorted(files.values())]).encode())
    digests = _config_digest(experiment), files, fixed.hexdigest()[:16]
    setup = _setup(experiment, files)
    return Job(index, record.folder, point.picks, reseed, budget, *digests, setup)


def _setup(experiment: Experiment, files: dict[str, str]) -> str:
    """All that a process cannot undo: how JAX starts, and the code that it has imported."""
    tasks = (*experiment.settings.env, *experiment.settings.eval_env)
    is_installed = any(is_own(x) and not user_task(x) for env in tasks for x in code_named(env))
    if is_installed or any(is_python_suite(env.backend) for env in tasks):
        return ""  # such code may keep anything from one run to the next
    suites = sorted({env.backend for env in tasks})
    text = repr((devices.choices(experiment), suites, sorted(files)))
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def _check_origin(origin: InitFrom, experiment: Experiment, cfg: RunConfig, env: Env) -> None:
    """Whether the agent of `train.init_from` fits this run."""

    def agent(key: jax.Array) -> Any:
        return experiment.algorithm.init(with_random_data(cfg, env, key), env, key, key)[0]

    like = jax.eval_shape(agent, jax.random.key(0))
    warm_start.load_source(origin, experiment, cfg, env, like)


def _reseed(seeds: list[int], point: Point) -> list[str]:
    if point.experiment.pbt is not None:
        return [f"seed={seeds[0]}", f"num_seeds={len(seeds)}"]
    if seeds[-1] - seeds[0] < len(seeds):
        return [f"seed={seeds[0]}", f"num_seeds={len(seeds)}", "sweep.seed=null"]
    return ["num_seeds=1", f"sweep.seed={seeds}"]


def _named(study: str, folder: str) -> Override:
    name = Text(f"{study}/{folder}", "log.name", quoted=True, literal=True)
    return Override("", "log.name", name, name.origin)


def _code(inputs: Inputs) -> Iterator[Path]:
    for name, entry in inputs.entries.items():
        yield from (entry.path, *inputs.contents()[name].modules.values())


def _file_digest(path: str | Path) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest() if os.path.isfile(path) else ""


def _config_digest(experiment: Experiment) -> str:
    """Without `log`, as a study that has no name is given one after it is checked."""
    data: dict[str, Any] = experiment.to_dict() | {"log": None}
    return hashlib.sha256(dump.to_yaml(data).encode(errors="replace")).hexdigest()


def _refuse_shared_members(points: list[Point]) -> None:
    populations = [x for x in points if x.experiment.pbt is not None]
    ordered = sorted(populations, key=lambda x: (manifest.setting_of(x.values), x.seeds))
    for one, other in itertools.pairwise(ordered):
        size = len(one.experiment.members())
        if one.values == other.values and other.seeds[0] - one.seeds[0] < size:
            raise InputError(
                f"sweep.seed: a PBT run takes {size} seeds from its own on, so these would share "
                f"members, and not be independent. Choose seeds {size} or more apart, or use "
                "num_seeds."
            )
