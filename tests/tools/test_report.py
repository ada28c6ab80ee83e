import csv
import re

import pytest
from written_runs import (
    command,
    figure_of,
    legend,
    reported,
    write_pbt_run,
    write_run,
    write_seeds,
)

FIVE = [1, 2, 3, 4, 5]


def methods(found, table="tasks"):
    return [row["method"] for row in found[table]]


def test_one_run_has_its_mean_and_iqm(tmp_path):
    found = reported(write_run(tmp_path / "run", FIVE))
    (row,) = found["tasks"]
    assert row["mean"] == pytest.approx({"value": 3, "low": 1.037, "high": 4.963}, abs=1e-3)
    assert 1 <= row["iqm"]["low"] < row["iqm"]["value"] == 3 < row["iqm"]["high"] <= 5
    assert found["aggregate"] == found["improvement"] == found["warnings"] == []


def test_algorithms_aggregate_across_tasks_of_any_scale(tmp_path):
    found = reported(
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
    assert methods(reported(*runs), "aggregate") == ["wide", "base"]


def test_equal_names_gain_their_folder_and_a_repeat_counts_once(tmp_path):
    old, new = write_run(tmp_path / "old/run", [1]), write_run(tmp_path / "new/run", [2])
    assert methods(reported(old, new, old / "../run")) == ["new/run", "old/run"]


def test_each_setting_of_a_sweep_is_a_method(tmp_path):
    found = reported(write_run(tmp_path / "run", {n / 10: [n] * 5 for n in range(1, 9)}))
    assert methods(found)[:2] == ["ppo lr=0.8", "ppo lr=0.7"]
    assert methods(found, "improvement") == ["ppo lr=0.8"] * 7
    close = write_run(tmp_path / "close", {0.9999991: [1], 0.9999992: [2]})
    assert methods(reported(close)) == ["ppo lr=0.9999992", "ppo lr=0.9999991"]


def test_a_pbt_run_is_one_sample_at_its_fresh_score_and_whole_cost(tmp_path):
    (row,) = reported(write_pbt_run(tmp_path / "run"))["tasks"]
    assert (row["method"], row["seeds"], row["steps"]) == ("ppo PBT", 1, 3 * 400)
    assert row["mean"] == {"value": 37.5, "low": None, "high": None}


def test_divergence_does_not_flatter_a_method(tmp_path):
    shaky = write_run(tmp_path / "shaky", [6, None, None, None, None])
    found = reported(shaky, write_run(tmp_path / "steady", FIVE, status="running"))
    assert [row["diverged"] for row in found["tasks"]] == [0, 4]
    assert found["tasks"][1]["scores"] == [6, *[min(FIVE) / 20] * 4]  # the first training return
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
    nan, stray = reported(broken, write_run(tmp_path / "old", FIVE))["warnings"]
    assert nan.startswith(str(broken)) and "(nan_episodes): 1,200 in evaluation." in nan
    assert "(stray_indices): 3 in training." in stray and "all zeros" in stray


def means(found):
    return {row["method"]: row["mean"]["value"] for row in found["tasks"]}


def table(*words, kind="markdown"):
    return command("report", *words, "--format", kind, "--table", "scores").stdout.splitlines()


@pytest.fixture
def grid(tmp_path):
    scores = {
        ("Pole", "base"): [400, 410, 420, 430, 440],
        ("Pole", "my_ppo"): [500] * 5,
        ("Car", "base"): [-1.1, -1.2, -1.3, -1.4, -1.5],
        ("Car", "my_ppo"): [-2, -2, -2, -3, -3],
    }
    return [write_run(tmp_path / task / name, x, task=task) for (task, name), x in scores.items()]


def test_json_keeps_the_keys_of_the_first_release(grid):
    found = reported(*grid)
    assert found.keys() >= {"tasks", "aggregate", "improvement", "warnings"}
    row = {"task", "method", "run", "steps", "seeds", "diverged", "mean", "iqm"}
    assert found["tasks"][0].keys() >= row
    assert found["aggregate"][0].keys() >= {"method", "tasks", "mean", "iqm"}
    assert found["improvement"][0].keys() >= {"method", "versus", "tasks", "probability"}


@pytest.mark.parametrize(
    ("metric", "words", "expected"),
    [
        ("eval_info/success", [], 2),
        ("eval_return/heavy", ["--score", "best"], 8),
        ("eval_return", ["--score", "auc"], (2 * 4.5 + 5) / 3),
        ("episode_info/cost", ["--score", "best"], 1),
        ("episode_length", ["--score", "best", "--better", "lower"], 1),
        ("value_loss", ["--score", "best", "--better", "higher"], 8),
    ],
)
def test_any_metric_is_scored_by_its_last_value_area_or_best(tmp_path, metric, words, expected):
    run = write_seeds(tmp_path / "run", [[None, 1, None, 8, 2, None]], metric)
    assert means(reported(run, "--metric", metric, *words)) == {"ppo": pytest.approx(expected)}


def test_areas_are_over_the_steps_that_all_finished_curves_cover(tmp_path):
    """One curve, seen more or less often and for more or less long, has one area."""
    runs = [
        write_seeds(tmp_path / "dense", [[1, 2, 3, 4]], "eval_return"),
        write_seeds(tmp_path / "long", [[2, 4, 6, 8]], "eval_return", every=2000),
        write_seeds(tmp_path / "killed", [[1, 2, 3]], "eval_return", status="running"),
    ]
    found = reported(*runs, "--score", "auc")
    assert means(found) == {"dense": 3, "long": 3, "killed": 2.5}
    assert "steps 2,000 to 4,000" in found["warnings"][1]
    assert "unequal budgets, of 4,000 to 8,000" in found["warnings"][-1]
    assert table(*runs)[4].startswith("| CartPole-v1 § |") and "‡ |" in table(*runs)[4]


@pytest.mark.parametrize("score", ["last", "auc", "best"])
@pytest.mark.parametrize(("metric", "worst"), [("episode_return", -99), ("loss", 6)])
def test_what_a_seed_scored_before_it_diverged_does_not_count(tmp_path, score, metric, worst):
    run = write_seeds(tmp_path / "run", [[2, 2], [6, 6], [99, -99]], metric, {2: 2000})
    (row,) = reported(run, "--metric", metric, "--score", score)["tasks"]
    assert row["scores"] == [2, 6, worst] and row["diverged"] == 1


def test_a_diverged_seed_gives_no_score_to_a_method_that_lacks_the_metric(tmp_path):
    runs = write_seeds(tmp_path / "a", [[1]], "kl"), write_run(tmp_path / "b", [1, None])
    found = reported(*runs, "--metric", "kl")
    assert methods(found) == ["a"] and "b on CartPole-v1 has no kl" in found["warnings"][1]


def test_where_lower_is_better_the_lowest_wins_everywhere(grid):
    found = reported(*grid[:2], "--better", "lower")
    assert methods(found) == ["base", "my_ppo"] and found["lower_is_better"]
    assert methods(found, "improvement") == ["base"]
    assert found["improvement"][0]["probability"]["value"] == 1
    assert table(*grid, "--better", "lower")[4] == "| Pole | **420** ± 20 | 500 ± 0 |"


def test_tasks_by_methods_in_markdown(grid):
    title, _, head, _, *rows = table(*grid)
    assert "mean ± 95% t interval over 5 seeds" in title
    assert head == r"| Task | base | my\_ppo |"
    assert rows[:2] == [
        "| Pole | 420 ± 20 | **500** ± 0 |",
        "| Car | **-1.30** ± 0.20 | -2.40 ± 0.68 |",
    ]
    assert rows[3].startswith("| Mean, normalised | 0.55 [") and "**0.66** [" in rows[3]
    assert table(*grid, "--stat", "iqm")[4].endswith("| **500** [500, 500] |")


def test_latex_is_one_tabular_with_the_best_in_bold(grid, tmp_path):
    command("report", *grid, "--out", tmp_path / "table.tex", "--label", "my_ppo=λ--PPO & co")
    text = (tmp_path / "table.tex").read_text()
    assert text.count(r"\begin{tabular}") == 1 and text.partition("\n")[2].isascii()
    assert r"Task & base & $\lambda$-{}-PPO \& co \\" in text
    assert r"Pole & $420 \pm 20$ & $\mathbf{500} \pm 0$ \\" in text


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        ([500, 500], [499.9, 499.9], "**500** ± 0 | **500** ± 0"),
        ([99.51, 99.53], [99.31, 99.31], "**99.5** ± 0.1 | 99.3 ± 0.0"),
        ([500.10, 500.11], [500, 500], "**500.11** ± 0.06 | 500.00 ± 0.00"),
        ([12345.6], [-0.01], "**12346** | 0"),
        ([2e-6], [1e-6], "**2.00e-06** | 1.00e-06"),
        ([9, 9, 9], [1], "**9.00** ± 0.00 | 1.00 (n=1)"),
        ([9, None], [8, 8], "4.70 ± 54.64† | **8.00** ± 0.00"),
    ],
)
def test_digits_ties_and_marks(tmp_path, ours, theirs, expected):
    lines = table(write_run(tmp_path / "a", ours), write_run(tmp_path / "b", theirs))
    assert lines[4] == f"| CartPole-v1 | {expected} |"
    assert ("†" in expected) == ("† A diverged seed" in "".join(lines))


def test_many_methods_become_rows(tmp_path):
    lines = table(write_run(tmp_path / "run", {lr: [lr] for lr in range(1, 13)}))
    assert lines[2] == "| Method | CartPole-v1 |" and lines[-1] == "| ppo lr=12 | **12.0** |"


def test_reference_scores_normalise_and_give_a_gap_and_profiles(grid, tmp_path):
    reference = tmp_path / "reference.yaml"
    reference.write_text("Pole: [0, 4e2]\nCar: {high: -1, low: -3}\nUnused: [0, 1]\n")
    found = reported(*grid, "--reference", reference, "--label", "Car=Hill")
    assert [row["normalized"]["value"] for row in found["tasks"]] == pytest.approx(
        [0.85, 0.3, 1.25, 1.05]
    )
    gaps = {row["method"]: row["optimality_gap"]["value"] for row in found["aggregate"]}
    assert gaps == pytest.approx({"base": 0.075, "my_ppo": 0.35})
    above = {(r["method"], r["threshold"]): r["fraction"]["value"] for r in found["profile"]}
    assert (above["my_ppo", 0], above["my_ppo", 0.5], above["base", 1]) == (0.8, 0.5, 0.4)
    assert re.match(r"\| Optimality gap \| \*\*0.0", table(*grid, "--reference", reference)[-1])

    figure = figure_of("report", *grid, "--reference", reference, "--profile", tmp_path / "p.pdf")
    assert legend(figure) == ["base", "my_ppo"]
    assert figure.axes[0].lines[1].get_xydata().tolist() == [[0, 0.8], [0.5, 0.5], [1.25, 0]]


def test_bad_references_and_choices_are_refused_and_write_nothing(grid, tmp_path):
    reference, out = tmp_path / "reference.json", tmp_path / "table.md"
    for message, text in {
        "lacks Car": '{"Pole": [0, 1]}',
        "line 2: Car needs two numbers": "Pole: [0, 1]\nCar: 5",
        "Pole needs two numbers": "Pole: [0, high]",
        "finite and above": "Pole: [1, 1]",
        "must be finite": "Pole: [0, inf]",
        "given twice": "Pole: [0, 1]\nPole: [0, 2]",
        "not a YAML or JSON mapping": "{",
    }.items():
        reference.write_text(text)
        done = command("report", *grid, "--reference", reference, "--out", out, status=2)
        assert message in done.stderr
    for message, words in {
        "cannot read": [*grid, "--reference", tmp_path / "missing.yaml"],
        "Did you mean 'loss'": [*grid, "--metric", "los"],
        "Give each its own": [*grid, "--label", "base=my_ppo"],
        ".png, .svg, .pdf": [*grid, "--profile", tmp_path / "profile.txt"],
        "would be empty": [grid[0], "--table", "aggregate"],
    }.items():
        assert message in command("report", *words, "--out", out, status=2).stderr
    assert not out.exists()
