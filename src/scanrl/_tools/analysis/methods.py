"""Runs, studies and CSV files as what plots and reports compare: a named method on a task."""

import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from scanrl._core.errors import InputError
from scanrl._runner.store import records
from scanrl._runner.store.records import Row, Summary
from scanrl._tools.analysis import csv_results, names
from scanrl._tools.analysis.names import StudyRun

Warn = Callable[[str], None]
_MOST_NAMED = 4  # differences in a warning
SAME_BUDGET = 1.05  # budgets are rounded down to whole epochs, which differ between methods


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    path: Path
    summary: Summary

    def __str__(self) -> str:
        return str(self.path)

    @property
    def is_pbt(self) -> bool:
        return bool(self.summary.get("pbt"))

    @property
    def has_ended(self) -> bool:
        """Whether it trained for as long as it could."""
        return self.summary["status"] in ("finished", "diverged")

    @functools.cached_property
    def samples(self) -> list[Row]:
        """Independent members. Those of a PBT population are not: it has one, its winner."""
        summary, members = self.summary, self.summary["members"]
        if not self.is_pbt:
            return members

        def sample(indices: range, best: int | None, population: Row) -> Row:
            first = members[indices[0]]
            if best is None:
                is_lost = records.count_diverged(members[i] for i in indices) == len(indices)
                return first | {"status": "diverged" if is_lost else summary["status"]}
            winner = members[best] | {"seed": first["seed"]}
            fresh = population.get("best_eval_return")
            is_kept = fresh is None or "rank_by" in summary  # then `fresh` is one role's
            return winner if is_kept else winner | {"eval_return": fresh}

        indices, winners = records.populations_of(summary), records.winners_of(summary)
        return list(map(sample, indices, winners, summary.get("populations", [summary])))

    @functools.cached_property
    def sample_size(self) -> int:
        """The members behind each sample."""
        return len(self.summary["members"]) // len(self.samples)

    @functools.cached_property
    def recipe(self) -> dict[str, str]:
        """What other runs must have in common with it to be pooled."""
        return names.recipe(self.path, self.summary)

    def all_rows(self) -> Iterator[Row]:
        return records.iter_metrics(self.path, self.summary)

    def rows(self) -> Iterator[Row]:
        """The rows of its samples, whose index is each row's `member`."""
        rows = self.all_rows()
        if not self.is_pbt:
            return rows
        size, winners = self.sample_size, records.winners_of(self.summary)
        shown = [size * number if x is None else x for number, x in enumerate(winners)]
        ancestors = filter(records.ancestry(self.path, self.summary, shown), rows)
        return (row | {"member": row["member"] // size} for row in ancestors)


@dataclasses.dataclass(frozen=True, eq=False)
class CsvRun(Run):
    """One seed in a CSV file, as a run with one member."""

    name: csv_results.SeedName
    points: csv_results.Points

    def __str__(self) -> str:
        return f"seed {self.name.seed} of {self.name.method} on {self.name.task} in {self.path}"

    @functools.cached_property
    def recipe(self) -> dict[str, str]:
        return {"method": self.name.method, "task": self.name.task}

    def all_rows(self) -> Iterator[Row]:
        return ({"member": 0, **point} for point in self.points)


class Seed(NamedTuple):
    run: Run
    sample: int

    @property
    def member(self) -> Row:
        return self.run.samples[self.sample]

    @property
    def has_diverged(self) -> bool:
        return self.member["status"] == "diverged"

    @property
    def is_unfinished(self) -> bool:
        return not (self.run.has_ended or self.has_diverged)

    @property
    def steps(self) -> int:
        """What it cost: for PBT, the steps of the whole population."""
        return self.run.summary["steps"] * self.run.sample_size


class Entry(NamedTuple):
    """The seeds of one method on one task."""

    method: str
    task: str
    seeds: list[Seed]
    source: Path  # the run, study or file that was given

    @property
    def runs(self) -> list[Run]:
        return list(dict.fromkeys(seed.run for seed in self.seeds))


def runs_of(entries: Iterable[Entry]) -> list[Run]:
    return list(dict.fromkeys(seed.run for entry in entries for seed in entry.seeds))


class _Group(NamedTuple):
    candidate: names.Candidate
    seeds: list[Seed]
    source: Path


def read_entries(
    paths: Iterable[Path],
    pool: bool = False,
    warn: Warn = lambda _: None,
    metrics: Sequence[str] = (),
    x: str = "step",
) -> list[Entry]:
    """Every setting of every run and study, and every method of every file, in the order given.

    A method is named by its algorithm and swept values. Those that would then be confused on a
    task are named by their folders, with as many parent folders as tell them apart.
    CSV files are taken only if `metrics` says which of their columns to read, beside `x`.
    """
    sources: dict[Path, Path] = {}
    for path in paths:
        sources.setdefault(path.resolve(), path)
    files = {real for real, path in sources.items() if metrics and _is_csv(path)}
    listed = {real: _listed(path, warn) for real, path in sources.items() if real not in files}
    tasks = names.tasks_told_apart([run for runs in listed.values() for run in runs])
    by_source = {
        real: _csv_groups(path, real, metrics, x)
        if real in files
        else _groups(path, real, listed[real], tasks)
        for real, path in sources.items()
    }
    in_studies = {
        seed.run.path.resolve()
        for real, groups in by_source.items()
        if len(sources) > 1 and names.is_study(real)
        for group in groups
        for seed in group.seeds
    }
    groups = [group for real in by_source if real not in in_studies for group in by_source[real]]
    if pool:
        groups = _pooled(groups, warn)
    candidates = [group.candidate for group in groups]
    methods = names.told_apart(
        candidates, bare=len({candidate.task for candidate in candidates}) > 1
    )
    entries = [
        Entry(method, group.candidate.task, group.seeds, group.source)
        for method, group in zip(methods, groups, strict=True)
    ]
    return [entry._replace(seeds=_each_once(entry, warn)) for entry in entries]


def _is_csv(path: Path) -> bool:
    return not path.is_dir() and (path.exists() or path.suffix.lower() in csv_results.SUFFIXES)


def _csv_groups(source: Path, real: Path, metrics: Sequence[str], x: str) -> list[_Group]:
    by_entry: dict[tuple[str, str], dict[csv_results.SeedName, csv_results.Points]] = {}
    for name, points in csv_results.read_seeds(source, metrics, x).items():
        by_entry.setdefault((name.method, name.task), {})[name] = points
    groups = []
    for (method, task), seeds in by_entry.items():
        budget = max((points[-1]["step"] for points in seeds.values() if points), default=0)
        runs = [CsvRun(source, _csv_summary(*seed, budget), *seed) for seed in seeds.items()]
        parts = (*real.parts[1:-1], real.stem)
        candidate = names.Candidate(method, f"/{method}", task, parts, (real, method))
        groups.append(_Group(candidate, [Seed(run, 0) for run in runs], source))
    return groups


def _csv_summary(name: csv_results.SeedName, points: csv_results.Points, budget: float) -> Summary:
    """A seed is unfinished if it stops well short of `budget`, with room for another row."""
    steps = [0.0, *(point["step"] for point in points)]
    interval = max((b - a for a, b in itertools.pairwise(steps)), default=0)
    is_short = SAME_BUDGET * steps[-1] < budget and steps[-1] + interval <= budget
    status = "running" if is_short else "finished"
    last = next((x["eval_return"] for x in reversed(points) if "eval_return" in x), None)
    member: Row = {"seed": name.seed, "hyper": {}, "eval_return": last, "status": status}
    return {"status": status, "task": name.task, "steps": int(steps[-1]), "members": [member]}


def _listed(source: Path, warn: Warn) -> list[StudyRun]:
    if names.is_study(source):
        return names.read_study(source, warn)
    summary = records.read_summary(source)
    return [StudyRun(source, summary, names.of_algorithm(summary), summary["task"])]


def _groups(
    source: Path, real: Path, listed: list[StudyRun], tasks: dict[Path, str]
) -> list[_Group]:
    is_study = names.is_study(source)
    settings: dict[tuple[str, str, tuple[tuple[str, float], ...]], list[Seed]] = {}
    for path, summary, method, _ in listed:
        run, swept, task = Run(path, summary), records.swept_names(summary), tasks[path]
        for index, member in enumerate(run.samples):
            values = tuple((name, member["hyper"][name]) for name in swept)
            settings.setdefault((method, task, values), []).append(Seed(run, index))
    distinct = {values for _, _, values in settings}
    for spec in ("g", ""):  # six digits, unless it takes more to tell two settings apart
        stated = {each: "".join(f" {key}={x:{spec}}" for key, x in each) for each in distinct}
        if len(set(stated.values())) == len(stated):
            break
    groups = []
    for (method, task, values), seeds in settings.items():
        name = method + stated[values]
        suffix = f"/{name}" if is_study else stated[values]
        groups.append(
            _Group(names.Candidate(name, suffix, task, real.parts[1:], real), seeds, source)
        )
    return groups


def _pooled(groups: list[_Group], warn: Warn) -> list[_Group]:
    alike: dict[Hashable, list[_Group]] = {}
    first: dict[tuple[str, str], tuple[Path, dict[str, str]]] = {}
    for group in groups:
        seed = group.seeds[0]
        options = {} if seed.run.is_pbt else seed.member["hyper"]
        made = seed.run.recipe | {name: repr(value) for name, value in options.items()}
        path, other = first.setdefault(
            (group.candidate.name, group.candidate.task), (seed.run.path, made)
        )
        if (key := frozenset(made.items())) not in alike and made != other:
            keys = sorted(k for k in made.keys() | other.keys() if made.get(k) != other.get(k))
            listed = ", ".join([*keys[:_MOST_NAMED], "more"] if keys[_MOST_NAMED:] else keys)
            warn(f"--pool keeps {seed.run.path} apart from {path}: they differ in {listed}.")
        alike.setdefault(key, []).append(group)

    paths = {group.candidate.parts for group in groups}
    inside = Counter(path[:length] for path in paths for length in range(len(path)))

    def merged(each: list[_Group]) -> _Group:
        """Named by the folder that holds them all, or if that holds others too, by the first."""
        levels = zip(*(group.candidate.parts for group in each), strict=False)
        parts = tuple(x[0] for x in itertools.takewhile(lambda x: len(set(x)) == 1, levels))
        if inside[parts] > len(each):
            parts = each[0].candidate.parts
        seeds = [seed for group in each for seed in group.seeds]
        return _Group(each[0].candidate._replace(parts=parts), seeds, each[0].source)

    return list(map(merged, alike.values()))


def _refuse_other_results(one: Run, other: Run) -> None:
    """Two files may each number their seeds from 0, and dropping one would lose its results."""
    if isinstance(one, CsvRun) and isinstance(other, CsvRun) and one.points != other.points:
        raise InputError(
            f"--pool: {one} has other results than the same seed in {other.path}. Give each run "
            "its own seed, or leave one file out."
        )


def _each_once(entry: Entry, warn: Warn) -> list[Seed]:
    """A seed that was trained twice is one sample. The copy that got further stands for it."""
    if len(entry.runs) == 1:
        return entry.seeds
    kept: dict[int, Seed] = {}
    for seed in entry.seeds:
        number = seed.member["seed"]
        _refuse_other_results(kept.get(number, seed).run, seed.run)
        if number not in kept or (kept[number].is_unfinished and seed.steps > kept[number].steps):
            kept[number] = seed
    if repeats := sorted({s.member["seed"] for s in entry.seeds if kept[s.member["seed"]] != s}):
        warn(
            f"{entry.method} on {entry.task}: seeds that are in several runs count once "
            f"({', '.join(map(str, repeats))}). Give further runs another `seed`."
        )
    return list(kept.values())
