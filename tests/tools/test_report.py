import csv
import json

import pytest
from written_runs import command, write_pbt_run, write_run

FIVE = [1, 2, 3, 4, 5]


def compare(*runs):
    done = command("report", *runs, "--json")
    found = json.loads(done.stdout)
    assert done.stderr.splitlines() == [f"Warning: {note}" for note in found["warnings"]]
    return found


def methods(found, table="tasks"):
    return [row["method"] for row in found[table]]


def test_one_run_has_its_mean_and_iqm(tmp_path):
    found = compare(write_run(tmp_path / "run", FIVE))
    (row,) = found["tasks"]
    assert row["mean"] == pytest.approx({"value": 3, "low": 1.037, "high": 4.963}, abs=1e-3)
    assert 1 <= row["iqm"]["low"] < row["iqm"]["value"] == 3 < row["iqm"]["high"] <= 5
    assert found["aggregate"] == found["improvement"] == found["warnings"] == []


def test_algorithms_aggregate_across_tasks_of_any_scale(tmp_path):
    found = compare(
        write_run(tmp_path / "a", [0, 2], algorithm="dqn"),
        write_run(tmp_path / "b", [8, 10]),
        write_run(tmp_path / "c", [-1000, -500], algorithm="dqn", task="Acrobot-v1"),
        write_run(tmp_path / "d", [-500, 0], task="Acrobot-v1"),
        write_run(tmp_path / "e", [5], algorithm="sac"),
    )
    means = {row["method"]: row["mean"]["value"] for row in found["aggregate"]}
    assert means == pytest.approx({"ppo": (0.9 + 0.75) / 2, "dqn": (0.1 + 0.25) / 2})
    pairs = {(r["method"], r["versus"]): r["probability"]["value"] for r in found["improvement"]}
    assert pairs == {("ppo", "dqn"): (1 + 3.5 / 4) / 2, ("ppo", "sac"): 1, ("sac", "dqn"): 1}
    assert "too few seeds" in found["warnings"][0]
    assert found["warnings"][1].endswith("left out across tasks: sac.")


def test_runs_of_one_algorithm_stay_apart_and_aggregate_by_name(tmp_path):
    runs = [
        write_run(tmp_path / task / name, [score] * 5, task=task)
        for task in ("Pong", "Catch")
        for name, score in [("base", 1), ("wide", 2)]
    ]
    assert methods(compare(*runs), "aggregate") == ["wide", "base"]


def test_equal_names_gain_their_folder_and_a_repeat_counts_once(tmp_path):
    old, new = write_run(tmp_path / "old/run", [1]), write_run(tmp_path / "new/run", [2])
    assert methods(compare(old, new, old / "../run")) == ["new/run", "old/run"]


def test_each_setting_of_a_sweep_is_a_method(tmp_path):
    found = compare(write_run(tmp_path / "run", {n / 10: [n] * 5 for n in range(1, 9)}))
    assert methods(found)[:2] == ["ppo lr=0.8", "ppo lr=0.7"]
    assert methods(found, "improvement") == ["ppo lr=0.8"] * 7
    close = write_run(tmp_path / "close", {0.9999991: [1], 0.9999992: [2]})
    assert methods(compare(close)) == ["ppo lr=0.9999992", "ppo lr=0.9999991"]


def test_a_pbt_run_is_one_sample_at_its_fresh_score_and_whole_cost(tmp_path):
    (row,) = compare(write_pbt_run(tmp_path / "run"))["tasks"]
    assert (row["method"], row["seeds"], row["steps"]) == ("ppo PBT", 1, 3 * 400)
    assert row["mean"] == {"value": 37.5, "low": None, "high": None}


def test_divergence_does_not_flatter_a_method(tmp_path):
    shaky = write_run(tmp_path / "shaky", [6, None, None, None, None])
    found = compare(shaky, write_run(tmp_path / "steady", FIVE, status="running"))
    assert [(row["mean"]["value"], row["diverged"]) for row in found["tasks"]] == [(3, 0), (2, 4)]
    assert "4 of 5 seeds diverged" in found["warnings"][0]
    assert "has not finished" in found["warnings"][1]


@pytest.mark.parametrize(
    ("suffix", "expected"),
    [
        ("txt", r"=a_b|<i>$\x%\n[red]"),
        ("md", r"| =a\_b\|\<i\>\$\\x%\\n\[red\] |"),
        ("tex", r"=a\_b\textbar{}\textless{}i\textgreater{}\$\textbackslash{}x\%"),
        ("csv", r",'=a_b|<i>$\x%\n[red],"),
        ("json", r'"=a_b|<i>$\\x%\n[red]"'),
    ],
)
def test_run_names_stay_text(tmp_path, suffix, expected):
    runs = [write_run(tmp_path / name, FIVE) for name in ("=a_b|<i>$\\x%\n[red]", "plain")]
    out = tmp_path / "tables" / f"report.{suffix}"
    command("report", *runs, "--out", out)
    assert expected in out.read_text()


def test_csv_keeps_negative_returns_as_numbers(tmp_path):
    done = command("report", write_run(tmp_path / "run", [-1, -2]), "--format", "csv")
    mean, iqm = csv.DictReader(done.stdout.splitlines())
    assert (mean["statistic"], mean["value"], iqm["low"]) == ("mean", "-1.5", "-2.0")


def test_what_cannot_be_reported_is_refused(tmp_path):
    run = write_run(tmp_path / "run", FIVE)
    for message, words in {
        "--format": [run, "--out", tmp_path / "report.xlsx"],
        "Cannot write": [run, "--out", run, "--format", "text"],
        "no member has an evaluation return": [write_run(tmp_path / "lost", [None])],
    }.items():
        assert message in command("report", *words, status=2).stderr


def test_an_environments_faults_are_given_with_their_counts(tmp_path):
    counts = {"nan_episodes": 0, "eval_nan_episodes": 1200, "stray_indices": 3}
    broken = write_run(tmp_path / "broken", {0.1: FIVE, 0.2: FIVE}, **counts)
    nan, stray = compare(broken, write_run(tmp_path / "old", FIVE))["warnings"]
    assert nan.startswith(str(broken)) and "(nan_episodes): 1,200 in evaluation." in nan
    assert "(stray_indices): 3 in training." in stray and "all zeros" in stray
