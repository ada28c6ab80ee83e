"""Reading a run directory: its summary, its rows, its settings and its winner."""

import codecs
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import yaml

from scanrl._config.syntax import is_special
from scanrl._core.errors import InputError
from scanrl._core.options.data import join

FORMAT = 2  # of a run
STUDY_FORMAT = 1
STUDY = "study.json"  # in a study's folder, it lists the runs
Summary = dict[str, Any]
Row = dict[str, Any]
_SUMMARY_KEYS = {"status": str, "algorithm": str, "task": str, "steps": int, "varied": list}


def read_summary(run: Path) -> Summary:
    path = run / "summary.json"
    summary = read_json(path, FORMAT)
    if key := _damaged_key(summary):
        raise InputError(f"{path} is damaged: `{key}` is missing or wrong. Restore it from a copy.")
    return summary


def read_study(folder: Path) -> dict[str, Any]:
    """A study's `study.json`: its swept keys, and each run's folder, values and seeds."""
    study = read_json(folder / STUDY, STUDY_FORMAT)
    lists = [study.get(name) for name in ("runs", "keys", "task_keys")]
    if not (all(isinstance(x, list) for x in lists) and all(map(_is_listed_run, study["runs"]))):
        raise InputError(
            f"{folder / STUDY} is damaged: its keys or runs are wrong. Restore it from a copy."
        )
    return study


def _is_listed_run(run: Any) -> bool:
    match run:
        case {"folder": str(folder), "values": dict(), "seeds": list(seeds)}:
            return bool(re.fullmatch(r"\w[\w.+-]*", folder)) and {*map(type, seeds)} == {int}
    return False


def read_json(path: Path, newest: int) -> dict[str, Any]:
    """A run's summary or a study's list, in a format that this version knows."""
    try:
        found = json.loads(path.read_bytes())  # from bytes, json finds the encoding and a BOM
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(_not_a_run(path.parent)) from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}. Restore it from a copy.") from None
    if not isinstance(found, dict) or not isinstance(found.get("format"), int):
        raise InputError(f"{path} has no `format` number, so scanrl did not write it.")
    if found["format"] > newest:
        raise InputError(
            f"{path} has format {found['format']}, and this scanrl reads up to {newest}. "
            "Upgrade scanrl."
        )
    return found


def _not_a_run(run: Path) -> str:
    if not run.exists():
        return f"{run} does not exist. Give the run directory that training printed."
    inner = min(run.glob("*/summary.json"), default=None)
    if (run / STUDY).exists():
        which = f"such as {inner.parent}" if inner else "once one has begun"
        return f"{run} is a study. Choose one of its runs, {which}."
    fix = f"Did you mean {inner.parent}?" if inner else "Give the folder that training printed."
    return f"{run} is not a run directory: it has no summary.json. {fix}"


def _damaged_key(summary: Summary) -> str | None:
    for key, kind in _SUMMARY_KEYS.items():
        if not isinstance(summary.get(key), kind):
            return key
    members = summary.get("members")
    if not (isinstance(members, list) and members):
        return "members"
    if not all(_is_member(member, summary["varied"]) for member in members):
        return "members"
    if "populations" in summary and not _are_populations(summary["populations"], len(members)):
        return "populations"
    return None if summary.get("best") in (None, *range(len(members))) else "best"


def _are_populations(populations: Any, members: int) -> bool:
    return (
        isinstance(populations, list)
        and 0 < len(populations) <= members
        and members % len(populations) == 0
        and all(isinstance(x, dict) and "best" in x for x in populations)
        and all(x["best"] is None or x["best"] in range(members) for x in populations)
    )


def _is_member(member: Any, varied: list[str]) -> bool:
    return (
        isinstance(member, dict)
        and {"seed", "hyper", "eval_return", "status"} <= member.keys()
        and isinstance(member["eval_return"], int | float | None)
        and isinstance(member.get("score"), int | float | None)
        and isinstance(member["hyper"], dict)
        and all(name in member["hyper"] for name in varied)
    )


def iter_rows(path: Path) -> Iterator[Row]:
    """Stream a JSON-lines file. A file not yet written is empty; a torn last line is skipped."""
    import orjson

    try:
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                # json is slower, but reads the NaN that a user's own script may have written.
                row = _parse_row(line, orjson.loads) or _parse_row(line, json.loads)
                if row is not None:
                    yield row
                elif line.endswith(b"\n") and line.strip():
                    raise InputError(f"{path}, line {number}, is damaged. Mend or delete the line.")
    except FileNotFoundError:
        return
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def _parse_row(line: bytes, loads: Callable[[str], Any]) -> Row | None:
    try:
        row = loads(line.removeprefix(codecs.BOM_UTF8).decode())
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) else None


def iter_metrics(run: Path, summary: Summary) -> Iterator[Row]:
    """The rows of `metrics.jsonl`, each known to say whose it is and when."""
    path = run / "metrics.jsonl"
    members, numeric = len(summary["members"]), {int, float}
    for number, row in enumerate(iter_rows(path), 1):
        placed = {type(row.get("epoch")), type(row.get("step")), type(row.get("time"))} <= numeric
        member = row.get("member")
        if not (placed and isinstance(member, int) and 0 <= member < members):
            raise InputError(
                f"{path}, row {number}, lacks a valid member, epoch, step or time. "
                "Mend or delete the row."
            )
        yield row


def swept_names(summary: Summary) -> list[str]:
    """The options that tell a run's settings apart. Those that PBT varies do not."""
    return [] if summary.get("pbt") else summary["varied"]


def settings_of(summary: Summary) -> list[list[int]]:
    """Member indices, grouped by their swept values. A PBT population is one group."""
    names = swept_names(summary)
    groups: dict[tuple[float, ...], list[int]] = {}
    for index, member in enumerate(summary["members"]):
        groups.setdefault(tuple(member["hyper"][name] for name in names), []).append(index)
    return list(groups.values())


def score_of(member: Row) -> float | None:
    """A member's evaluation return, unless it diverged or has not been evaluated."""
    score = member["eval_return"]
    usable = member["status"] != "diverged" and score is not None and math.isfinite(score)
    return score if usable else None


def count_diverged(members: Iterable[Row]) -> int:
    return sum(member["status"] == "diverged" for member in members)


def read_config(run: Path) -> dict[str, Any]:
    """A run's config, to compare with others'. A stand-in ends in a tag of the value it hides."""

    def tagged(data: Any, key: str) -> Any:
        if isinstance(data, dict):
            return {name: tagged(x, join(key, name)) for name, x in data.items()}
        if isinstance(data, list):
            return [tagged(x, join(key, index)) for index, x in enumerate(data)]
        return f"{data}#{hashed[key]['tag']}" if key in hashed and is_special(str(data)) else data

    config, summary = stored_config(run), run / "summary.json"
    hashed = read_json(summary, FORMAT).get("hashed", {}) if summary.exists() else {}
    return tagged(config, "") if hashed else config


def stored_config(run: Path) -> dict[str, Any]:
    """A run's config as plain data. Nothing that it names is loaded."""
    path = run / "config.yaml"
    try:
        data = yaml.load(path.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except FileNotFoundError:
        return {}
    except (OSError, yaml.YAMLError):
        data = None
    if not isinstance(data, dict):
        raise InputError(f"{path} is damaged. Restore it from a copy.")
    return data


def floor_of(summary: Summary) -> float | None:
    """What a seed that diverged scores: the lowest return that the run has logged."""
    lowest = lowest_score(summary["members"]), summary.get("lowest_return")
    return min((x for x in lowest if x is not None), default=None)


def lowest_score(members: Iterable[Row]) -> float | None:
    return min((score for score in map(score_of, members) if score is not None), default=None)


def scores_of(members: Iterable[Row], floor: float | None) -> list[float]:
    """A score per seed. One that diverged scores `floor`: dropping it would flatter the rest."""
    scores = (floor if member["status"] == "diverged" else score_of(member) for member in members)
    return [score for score in scores if score is not None]


def merit(members: list[Row], floor: float | None) -> tuple[bool, float, int]:
    """What ranks a setting: its seeds' mean, with one that diverged counted as `floor`.

    Those that lost half their seeds or more come last, as that score may be a good one.
    """
    diverged = count_diverged(members)
    if lowest_score(members) is None:
        return False, -math.inf, -diverged
    return 2 * diverged < len(members), fmean(scores_of(members, floor)), -diverged


def as_ranked(summary: Summary) -> Summary:
    """The summary, with the return of the role that `train.rank_by` names as each member's."""
    if not (role := summary.get("rank_by")):
        return summary
    members = [x | {"eval_return": x.get(f"eval_return/{role}")} for x in summary["members"]]
    return summary | {"members": members, "lowest_return": None}


def has_opposed_roles(summary: Summary) -> bool:
    """Whether its return is a mean of roles' returns that differ, and no role is chosen to rank.

    Agents who are alike but for their names are ranked by that mean.
    """
    is_mixed = summary.get("role_returns_differ") and summary["spaces"].get("distinct_roles")
    return bool(is_mixed and not summary.get("rank_by"))


def is_unranked(summary: Summary) -> bool:
    """Whether nothing says which member or checkpoint is the best. PBT may have its own score."""
    return has_opposed_roles(summary) and not any("score" in x for x in summary["members"])


def no_ranking(summary: Summary) -> str:
    roles = ", ".join(dict.fromkeys(summary["spaces"]["roles"]))
    return (
        f"the returns of its roles ({roles}) differ, so their mean does not show which is best. "
        "Train with train.rank_by=ROLE."
    )


def ranked_settings(summary: Summary) -> list[list[int]]:
    """The settings, best first, with a diverged seed counted as the run's lowest return."""
    summary = as_ranked(summary)
    members, floor = summary["members"], floor_of(summary)
    return sorted(
        settings_of(summary),
        key=lambda setting: merit([members[index] for index in setting], floor),
        reverse=True,
    )


def best_member(summary: Summary, among: Iterable[int] | None = None) -> int | None:
    """The best member of the best setting, or None if no member has a score that ranks it.

    Where PBT ranked them by another `score`, that comes before the evaluation return.
    """
    if is_unranked(summary) and len(summary["members"]) > 1:
        return None
    summary = as_ranked(summary)
    members = {index: summary["members"][index] for index in among or ranked_settings(summary)[0]}
    ranked = {index: member.get("score") for index, member in members.items()}
    for scores in (ranked, {index: score_of(member) for index, member in members.items()}):
        if scored := {index: score for index, score in scores.items() if score is not None}:
            return max(scored, key=scored.__getitem__)
    return None


def winner_of(summary: Summary) -> int | None:
    """The recorded winner, or in a run that has none yet, the member in the lead."""
    return best_member(summary) if summary.get("best") is None else summary["best"]


def populations_of(summary: Summary) -> list[range]:
    """The members of each of a PBT run's populations."""
    members = len(summary["members"])
    size = members // len(summary.get("populations", [None]))
    return [range(first, first + size) for first in range(0, members, size)]


def winners_of(summary: Summary) -> list[int | None]:
    """`winner_of` each population."""
    recorded = [population.get("best") for population in summary.get("populations", [summary])]
    pairs = zip(recorded, populations_of(summary), strict=True)
    return [best_member(summary, among) if best is None else best for best, among in pairs]


def round_of(row: Row, summary: Summary) -> int:
    """The PBT round, from 1, that a row of metrics closes."""
    return math.ceil(row["epoch"] / summary["pbt"]["epochs_per_round"])


def ancestry(run: Path, summary: Summary, winners: Iterable[int | None]) -> Callable[[Row], bool]:
    """A test for the rows of metrics in which some PBT members' weights were being trained."""
    path = run / "lineage.jsonl"
    try:
        copies = [
            (int(row["iteration"]), int(row["member"]), int(row["parent"]))
            for row in iter_rows(path)
        ]
    except (KeyError, TypeError):
        raise InputError(f"{path} has a row without its iteration, member or parent.") from None
    last = max((iteration for iteration, _, _ in copies), default=0)
    parents = {(iteration, member): parent for iteration, member, parent in copies}
    final = held = {member for member in winners if member is not None}
    owners = {}
    for iteration in range(last, 0, -1):  # a copy made after a round holds the parent's work in it
        held = owners[iteration] = {parents.get((iteration, member), member) for member in held}
    return lambda row: row["member"] in owners.get(round_of(row, summary), final)


def used_value(row: Row, name: str) -> float | None:
    """An option's value at the end of a round. One that is annealed is logged under its name."""
    return row.get(name, row.get(f"hyper/{name}"))


def schedule_of(run: Path, summary: Summary) -> Iterator[Row]:
    """A row per PBT round: the winner's ancestor, its return and the options it trained with."""
    whose = f"/{summary['rank_by']}" if "rank_by" in summary else ""
    for row in filter(ancestry(run, summary, [winner_of(summary)]), iter_metrics(run, summary)):
        yield {
            "round": round_of(row, summary),
            "step": row["step"],
            "member": row["member"],
            "eval_return": row.get(f"eval_return{whose}"),
            "episode_return": row.get(f"episode_return{whose}"),
            "hyper": {name: row.get(f"hyper/{name}") for name in summary["varied"]},
            "used": {name: used_value(row, name) for name in summary["varied"]},
        }


class _Fault(NamedTuple):
    happened: str
    matters: str


# Each is a metric in training. With `eval_` before it, it is the count in evaluation.
FAULTS = {
    "nan_episodes": _Fault(
        "episodes cut by a reward or observation that was not finite",
        "An episode that goes NaN is cut short, so an agent can learn to cause it, and its "
        "return is flattered. Mend the environment; debug=true stops at the first in training.",
    ),
    "stray_indices": _Fault(
        "index observations outside their declared range",
        "The agent sees an out-of-range index as all zeros, so it cannot tell one from another. "
        "Declare a Discrete that holds every index.",
    ),
}
FAULT_NAMES = tuple(prefix + name for name in FAULTS for prefix in ("", "eval_"))
SAME_EPISODES = (
    "every episode of {} was the same, as neither the task nor the policy drew anything at "
    "random. The return is that of one episode, and says nothing of any other."
)


def unit_of(summary: Summary) -> str:
    """What a run's `steps` and each row's `step` count."""
    return summary.get("unit", "steps")


def describe_faults(totals: Mapping[str, Any], why: bool = True) -> Iterator[str]:
    """A line for each fault that has happened. Runs that predate the counts have none."""
    for name, fault in FAULTS.items():
        counts = {"training": totals.get(name), "evaluation": totals.get(f"eval_{name}")}
        parts = [f"{n:,} in {when}" for when, n in counts.items() if isinstance(n, int) and n]
        if parts:
            line = f"{fault.happened} ({name}): {' and '.join(parts)}."
            yield f"{line} {fault.matters}" if why else line
