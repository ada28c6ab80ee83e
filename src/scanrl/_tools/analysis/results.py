"""What training prints when it ends."""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path

from scanrl._runner.store import records
from scanrl._runner.store.records import Row, Summary
from scanrl._tools.analysis.statistics import t_estimate
from scanrl._tools.analysis.tables import Cell, Table, as_text, emit, printable, show

MAX_ROWS = 20


def print_results(run: Path) -> None:
    """Print a run's scores, then its path alone on the last line."""
    summary = records.read_summary(run)
    count = len(summary["members"])
    members = f"{count} members, " if count > 1 else ""
    lines = [
        printable(f"{summary['algorithm']} on {summary['task']}: {summary['status']}, ")
        + f"{members}{summary['steps']:,} {records.unit_of(summary)}{' each' if members else ''}."
    ]
    ranked = records.as_ranked(summary)
    if count > 1 and "rank_by" in summary:
        lines.append(printable(f"The returns that rank members are of {summary['rank_by']}."))
    if summary.get("pbt"):
        lines += [*_populations(ranked), _winner(ranked), *_schedule(run, summary)]
    elif count > 1 and records.is_unranked(summary):
        lines += _unranked(summary)
    elif count > 1:
        lines += [*_settings(ranked), _winner(ranked)]
    elif (score := records.score_of(summary["members"][0])) is not None:
        lines.append(f"Evaluation return: {show(score)}")
    lines += _further_scores(summary)
    lines += [f"Warning: {line}" for line in records.describe_faults(summary, why=False)]
    if summary.get("same_episodes"):
        lines.append(f"Warning: {records.SAME_EPISODES.format('the winner')}")
    emit("\n".join([*lines, printable(str(run))]))


def _further_scores(summary: Summary) -> list[str]:
    """Roles' and held-out tasks' returns, and the numbers that `env.info` names."""
    member = summary["members"][records.winner_of(summary) or 0]
    whose = " (best member)" if len(summary["members"]) > 1 else ""
    if whose and records.is_unranked(summary):
        return []
    return [
        printable(f"{name}{whose}: {show(value)}")
        for name, value in member.items()
        if name.startswith(("eval_return/", "eval_info/")) and value is not None
    ]


def _unranked(summary: Summary) -> Iterator[str]:
    roles, varied = list(dict.fromkeys(summary["spaces"]["roles"])), summary["varied"]

    def cells(index: int, member: Row) -> list[Cell]:
        returns = (member.get(f"eval_return/{role}") for role in roles)
        return [index, member["seed"], *(member["hyper"][name] for name in varied), *returns]

    rows = [cells(*pair) for pair in enumerate(summary["members"][:MAX_ROWS])]
    yield "\n" + as_text(Table("Evaluation return", ["member", "seed", *varied, *roles], rows))
    yield "\n" + printable(f"No member is the best: {records.no_ranking(summary)} Or use --member.")


def _populations(summary: Summary) -> Iterator[str]:
    found = [each.get("best_eval_return") for each in summary.get("populations", [])]
    if len(found) > 1 and (scores := [x for x in found if x is not None]):
        floor = min(*scores, summary.get("lowest_return", math.inf))
        mean = t_estimate([floor if x is None else x for x in found])
        yield f"Winners of {len(found)} populations: mean return {show(mean)}, a 95% t interval."
        if lost := len(found) - len(scores):
            yield f"{lost} had no winner, and count as the lowest, {show(floor)}."


def _winner(summary: Summary) -> str:
    best = records.winner_of(summary)
    if best is None:
        return "No member has an evaluation return."
    member, fresh = summary["members"][best], summary.get("best_eval_return")
    options = "".join(f", {name}={member['hyper'][name]:g}" for name in summary["varied"])
    score = f"{show(member['eval_return'])} on the episodes that chose it"
    if fresh is not None and summary.get("pbt"):  # its members' scores were all made again
        score = f"{show(fresh)} on fresh episodes"
    elif fresh is not None:
        score = f"{show(fresh)} on fresh episodes ({score})"
    return printable(f"Best: member {best} (seed {member['seed']}{options}), return {score}.")


def _settings(summary: Summary) -> Iterator[str]:
    floor = records.floor_of(summary)
    diverged = records.count_diverged(summary["members"])

    def cells(setting: list[int]) -> list[Cell]:
        members = [summary["members"][index] for index in setting]
        scored = records.lowest_score(members) is not None
        return [
            *(members[0]["hyper"][name] for name in summary["varied"]),
            len(members),
            *([records.count_diverged(members)] if diverged else []),
            t_estimate(records.scores_of(members, floor)) if scored else None,
        ]

    ranked = records.ranked_settings(summary)
    head = [*summary["varied"], "seeds", *(["diverged"] if diverged else []), "mean return"]
    title = "Evaluation return, with 95% t intervals over seeds"
    yield "\n" + as_text(Table(title, head, [cells(setting) for setting in ranked[:MAX_ROWS]]))
    if len(ranked) > MAX_ROWS:
        yield f"... and {len(ranked) - MAX_ROWS} more settings: `scanrl report` lists them all."
    if diverged and floor is not None:
        yield f"A diverged seed counts as the run's lowest return, {show(floor)}."
        if len(ranked) > 1:
            yield "A setting that lost half its seeds or more ranks below the rest."
    yield ""


def _schedule(run: Path, summary: Summary) -> Iterator[str]:
    """A row for each stretch of rounds in which the winner's ancestor and options held."""

    def cells(rounds: list[Row]) -> list[Cell]:
        first, last = rounds[0], rounds[-1]
        span = f"{first['round']}-{last['round']}" if len(rounds) > 1 else str(last["round"])
        return [span, last["step"], last["member"], *last["used"].values(), last[shown_return]]

    schedule = list(records.schedule_of(run, summary))
    is_evaluated = all(row["eval_return"] is not None for row in schedule)
    shown_return = "eval_return" if is_evaluated else "episode_return"
    stretches = itertools.groupby(schedule, lambda row: (row["member"], row["hyper"]))
    rows = [cells(list(rounds)) for _, rounds in stretches]
    if not rows:
        return
    shown = rows
    if len(rows) > MAX_ROWS:
        shown = [rows[i * (len(rows) - 1) // (MAX_ROWS - 1)] for i in range(MAX_ROWS)]
    head = ["rounds", "to step", "member", *summary["varied"]]
    head.append("return" if is_evaluated else "training return")
    title = "The winner's schedule, through its ancestors: the values used at each step shown"
    yield "\n" + as_text(Table(title, head, shown))
    if shown is not rows:
        yield f"These are {MAX_ROWS} of {len(rows)} stretches: schedule.csv has every round."
    yield ""
