import numpy as np
import pytest
from PIL import Image
from runs import rows
from written_runs import command, write_lines, write_pbt_run, write_run

from scanrl._tools import plot
from scanrl._tools.curves import MAX_POINTS
from scanrl._tools.methods import read_entries


def draw(*runs, metrics=(), x="step"):
    return plot.draw(read_entries(runs), list(metrics), x)


def legend(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def test_seeds_are_one_line_and_a_t_band(tmp_path):
    figure = draw(write_run(tmp_path / "run", [1, 2, 3, 4, 5]))
    assert legend(figure) == ["ppo (5 seeds)"]
    for ax, points in zip(figure.axes, (20, 4), strict=True):
        (line,), (band,) = ax.lines, ax.collections
        assert len(line.get_xdata()) == points and tuple(line.get_xydata()[-1]) == (20_000, 3)
        assert band.get_paths()[0].vertices[:, 1].max() == pytest.approx(4.963, abs=1e-3)


def test_a_wide_sweep_colours_only_its_best_settings(tmp_path):
    figure = draw(write_run(tmp_path / "run", {lr: [lr, lr + 1] for lr in range(1, 31)}))
    assert legend(figure)[0] == "ppo lr=30 (2 seeds)" and legend(figure)[7:] == ["23 more"]
    grey, *bands = figure.axes[0].collections
    assert (len(figure.axes[0].lines), len(bands)) == (7, 7)
    assert sorted(line[-1, 1] for line in grey.get_segments()) == [n + 0.5 for n in range(1, 24)]
    assert figure.axes[0].get_ylim()[0] < 1


def test_any_metric_against_time_with_a_panel_per_task(tmp_path):
    runs = [write_run(tmp_path / task, [1], task=task) for task in ("Pong", "Catch")]
    figure = draw(*runs, metrics=["loss"], x="time")
    assert [ax.get_title() for ax in figure.axes] == ["Pong", "Catch"]
    assert tuple(figure.axes[1].lines[0].get_xydata()[-1]) == (10, 1 / 20)


def test_a_mix_has_a_panel_per_name(tmp_path):
    run = write_run(tmp_path / "run", [1], task="low+high")
    parts = {"episode_return/low": 1, "episode_return/high": 2}
    write_lines(run / "metrics.jsonl", [row | parts for row in rows(run)])
    ends = {ax.get_title(): ax.lines[0].get_ydata()[-1] for ax in draw(run).axes[2:]}
    assert ends == {"low (in a mix)": 1, "high (in a mix)": 2}


def test_a_long_run_is_averaged_to_a_bounded_curve(tmp_path):
    x, y = draw(write_run(tmp_path / "run", [3], points=3001)).axes[0].lines[0].get_data()
    assert MAX_POINTS / 2 <= len(x) <= MAX_POINTS and x[-1] > 2_990_000
    np.testing.assert_allclose(y, 3 * x / 3_001_000)


def test_pbt_marks_the_winners_ancestry(tmp_path):
    run = write_pbt_run(tmp_path / "run")
    population, winner = draw(run).axes[2].lines
    assert len(population.get_xdata()) == 12
    assert winner.get_ydata().tolist() == [1e-3, 2e-3, 4e-3, 4e-3]
    (line,) = draw(run, metrics=["eval_return"]).axes[0].lines
    assert line.get_ydata().tolist() == [10, 21, 32, 42]
    plot.write_curves(run)
    schedule = (run / "schedule.csv").read_text().splitlines()
    assert schedule[0] == "round,step,member,eval_return,lr" and schedule[2] == "2,200,1,21,0.002"


@pytest.mark.parametrize(("scores", "points"), [([2], 1), ([None, None], 5), ([1], 0)])
def test_every_run_ends_with_a_picture(tmp_path, scores, points):
    run = write_run(tmp_path / "run", scores, points=points)
    plot.write_curves(run)
    with Image.open(run / "curves.png") as picture:
        assert picture.convert("L").getextrema() == (0, 255)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("suffix", "marks"),
    [
        ("png", [b"PNG"]),
        ("PDF", [b"%PDF", b"CIDFontType2"]),
        ("svg", [b"<svg", rb"_$\frac$ &lt;b"]),
    ],
)
def test_runs_in_progress_with_awkward_names_are_drawn(tmp_path, suffix, marks):
    runs = [write_run(tmp_path / name, [1, 2]) for name in (r"_$\frac$ <b>", "试验")]
    with (runs[0] / "metrics.jsonl").open("a") as file:
        file.write('{"member": 0, "epo')
    out = tmp_path / "figures" / f"figure.{suffix}"
    command("plot", *runs, "--out", out, "--metric", "loss")
    assert all(mark in out.read_bytes() for mark in marks)


def test_what_cannot_be_drawn_is_refused(tmp_path):
    run, out = write_run(tmp_path / "run", [1]), tmp_path / "out.png"
    for message, words in {
        "Did you mean 'loss'": [run, "--metric", "los", "--out", out],
        ".png, .svg, .pdf": [run, "--out", tmp_path / "out.docx"],
        "no metrics yet": [write_run(tmp_path / "new", [1], points=0), "--out", out],
    }.items():
        assert message in command("plot", *words, status=2).stderr
    assert not out.exists()


def test_a_nan_written_by_another_script_is_a_missing_value(tmp_path):
    run = write_run(tmp_path / "run", [20])
    first, *rest = rows(run)
    write_lines(run / "metrics.jsonl", [first | {"episode_return": float("nan")}, *rest])
    assert draw(run).axes[0].lines[0].get_ydata().tolist() == list(range(2, 21))
