"""The bookkeeping of the race to a score. Its clocks are made up: nothing here is timed."""

import json
import sys
from types import SimpleNamespace

import jax.monitoring
import pytest

from benchmarks import race_scanrl, stopwatch, time_to_score
from benchmarks.measure import Results
from scanrl._config.load import load

COMPILING = "/jax/core/compile/jaxpr_trace_duration"


@pytest.fixture
def clock(monkeypatch):
    now = SimpleNamespace(seconds=0.0, listeners=[])
    monkeypatch.setattr(stopwatch, "time", SimpleNamespace(time=lambda: now.seconds))
    monkeypatch.setattr(jax.monitoring, "register_event_time_span_listener", now.listeners.append)
    return now


def test_a_stopwatch_leaves_out_set_up_compilation_and_evaluation(clock, capsys):
    watch = stopwatch.Stopwatch(score=10, limit_s=100)
    (heard,) = clock.listeners

    def evaluation(score):
        heard(COMPILING, clock.seconds, clock.seconds + 20)
        clock.seconds += 50
        return score

    heard(COMPILING, 1, 4)
    clock.seconds = 5
    watch.start()
    for event, began, ended in [(COMPILING, 7, 8), (COMPILING, 6, 10), ("/other", 11, 12)]:
        heard(event, began, ended)  # an inner span ends, and is told, first
    clock.seconds = 12
    assert watch.goes_on(100, lambda: evaluation(9))
    clock.seconds += 2
    assert not watch.goes_on(200, lambda: evaluation(10))
    watch.report()
    told = json.loads(capsys.readouterr().out)
    assert told == {"seconds": 5, "steps": 200, "best": 10, "reached": True}


def test_a_stopwatch_gives_up_at_its_limit(clock, capsys):
    watch = stopwatch.Stopwatch(score=10, limit_s=100)
    clock.seconds = 100
    assert not watch.goes_on(7, lambda: 9)
    watch.report()
    assert json.loads(capsys.readouterr().out)["reached"] is False


def side(*seconds):
    """A negative time is that of a seed that never got there."""
    others = {"steps": 1000, "process_s": 30}
    return {"runs": [others | {"seconds": abs(x), "reached": x > 0} for x in seconds]}


@pytest.mark.parametrize(
    ("ours", "theirs", "cells"),
    [
        (side(1, 2, 9), side(1, 6, 7), "| 3 of 3 | 6.0 (1.0–7.0) | 3.0× |"),
        (side(-1, 2, 4), side(8, 8, 8), "| 3 of 3 | 8.0 (8.0–8.0) | 2.0× |"),
        (side(1, 3), side(4, -8), "| 1 of 2 | over 6.0 (4.0–4.0) | over 3.0× |"),
        (side(-1, -1, 1), side(8, 8, 8), "| 3 of 3 | 8.0 (8.0–8.0) | none |"),
    ],
)
def test_the_lead_is_the_ratio_of_the_medians(tmp_path, capsys, ours, theirs, cells):
    path = tmp_path / "results.json"
    path.write_text(json.dumps({"cartpole, scanrl": ours, "cartpole, Rejax PPO": theirs}))
    time_to_score.report(Results(path))
    assert f"| cartpole | Rejax PPO {cells}" in capsys.readouterr().out


def test_every_race_is_on_one_task_and_checks_scanrl_as_often_as_its_peers():
    for task, race in time_to_score.races().items():
        settings = load(f"quick/{task}").settings
        between, spare = divmod(race_scanrl.epochs_of(f"quick/{task}"), stopwatch.CHECKS)
        assert between and not spare, task
        theirs = {peer.get("task") or peer["config"]["env"] for peer in race["peers"].values()}
        assert theirs == {settings.env[0].task}


@pytest.mark.slow
def test_scanrl_stops_at_the_first_check_that_reaches_the_score(tmp_path, monkeypatch, capsys):
    race = time_to_score.races()["cartpole"] | {"seeds": 1}
    monkeypatch.setattr(time_to_score, "races", lambda: {"cartpole": race})
    path = tmp_path / "results.json"
    monkeypatch.setattr(sys, "argv", ["race", "--only", "scanrl", "--out", str(path)])
    time_to_score.main()
    (run,) = json.loads(path.read_text())["cartpole, scanrl"]["runs"]
    assert run["best"] >= 475 and run["steps"] < 81_920 and run["steps"] % 2048 == 0
    assert "| cartpole | scanrl | 1 of 1 |" in capsys.readouterr().out
