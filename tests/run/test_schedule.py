"""`schedule.csv`, and its replay by `train.schedule`."""

import csv
import shutil

import pytest
from pbt_runs import evolve
from runs import PPO, SAC, arrays, printed_config, rows, same, summary, timeless, train
from written_runs import plotted, write_lines, write_pbt_run

import scanrl

CLEAN = (
    "round,step,member,eval_return,lr,gamma,used/lr\n1,100,0,,0.001,0.9,1\n2,250,3,9,2e-3,0.5,1\n"
)
READ = {"until": [100, 250], "options": {"gamma": [0.9, 0.5], "lr": [0.001, 0.002]}}


@pytest.fixture(scope="module")
def source(log_dir):
    return evolve(log_dir / "annealed", "ppo", "target_workflow.policy.optim_cfg.anneal_lr=true")


def schedule(run):
    with (run / "schedule.csv").open() as file:
        return [{key: float(x) for key, x in row.items()} for row in csv.DictReader(file)]


def test_the_schedule_has_the_values_that_annealing_left(source):
    found = schedule(source)
    assert list(found[0])[:6] == ["round", "step", "member", "eval_return", "lr", "entropy_coeff"]
    left = [row["used/lr"] / row["lr"] for row in found]
    assert left == pytest.approx([10 / 12, 7 / 12, 4 / 12, 1 / 12], rel=1e-5)
    assert all(row["used/entropy_coeff"] == row["entropy_coeff"] for row in found)


def test_the_plot_shows_the_values_that_were_used(tmp_path):
    run = write_pbt_run(tmp_path / "run", copies=())
    write_lines(run / "metrics.jsonl", [row | {"lr": 8 / row["epoch"]} for row in rows(run)])
    (panel,) = (ax for ax in plotted(run).axes if ax.get_ylabel() == "lr")
    assert panel.lines[-1].get_ydata().ravel() == pytest.approx([4, 2, 4 / 3, 1])


def test_a_replay_uses_the_values_that_the_winner_did(source, tmp_path):
    file = shutil.copy(source / "schedule.csv", tmp_path)
    run = train(tmp_path / "run", "ppo", f"train.schedule={file}", "seed=50", "num_seeds=2")
    logged = {(row["step"], row["member"]): row for row in rows(run)}
    for stretch in schedule(source):
        for row in (logged[stretch["step"], member] for member in (0, 1)):
            assert row["lr"] == pytest.approx(stretch["used/lr"], rel=1e-6)
            assert row["hyper/entropy_coeff"] == stretch["entropy_coeff"]
    (tmp_path / "schedule.csv").unlink()
    assert scanrl.load_policy(run)([0.0] * 4) in (0, 1)


@pytest.mark.parametrize("mode", ["sync", pytest.param("async", marks=pytest.mark.slow)])
def test_values_change_at_their_step_and_a_resume_is_exact(mode, tmp_path, capsys):
    words = ["train.schedule={until: [96, 130, 200], options: {lr: [0.01, 0, 0.002]}}"]
    words += ["policy.optim_cfg.anneal_lr=false", f"policy.rollout_mode={mode}"]
    whole = train(tmp_path / "whole", "ppo", *words)
    assert [row["lr"] for row in rows(whole)] == [0.01] * 3 + [0] * 2 + [0.002] * 7
    assert "ends at step 200, and this run at 384" in capsys.readouterr().err
    train(tmp_path / "run", "ppo", *words, "train.max_epochs=4")
    run = train(tmp_path / "run", "ppo", *words, resume=True)
    assert same(arrays(run, "agent"), arrays(whole, "agent")) and timeless(run) == timeless(whole)
    assert summary(run)["members"][0]["hyper"]["lr"] == 0.002
    with pytest.raises(scanrl.InputError, match=r"train\.schedule"):
        train(run, "ppo", *words, "train.schedule.options.lr=[0.01, 0.1, 0.002]", resume=True)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig") + b",,,,,,\r\n\r\n",
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace(",", ";").replace(".", ",").encode(),
        CLEAN.replace(",", ", ").replace("lr,", '"train.lr",', 1).replace("\n", "\r").encode(),
    ],
    ids=["clean", "excel", "unicode text", "decimal commas", "by hand"],
)
def test_a_file_reads_the_same_however_it_was_saved(saved, tmp_path):
    (tmp_path / "schedule.csv").write_bytes(saved)
    config = printed_config(PPO, f"train.schedule={tmp_path}")
    assert config["train"]["schedule"] == READ and config["policy"]["gamma"] == 0.9


@pytest.mark.parametrize(
    ("text", "more", "why"),
    [
        (None, [], "cannot be read"),
        ("", [], "no rows with a `step`"),
        ("step,lr\n", [], "no rows with a `step`"),
        ("step,used/lr\n1,1\n", [], "gives no values"),
        ("step,lr\n1,1\n2,\n", [], r"csv:3: lr is '', not a number"),
        ("step,lr\n1,nan\n", [], "not a number"),
        ("step,lr\n1.5,1\n", [], "not a whole number"),
        ("step,lr\n1,0,5\n", [], "3 cells for 2 columns"),
        ("step,lr\n2,1\n1,1\n", [], "1 follows 2"),
        ("step,lr,lr\n1,1,1\n", [], "two columns named lr"),
        ("step,lr,train.lr\n1,1,1\n", [], "given twice"),
        ("step,gama\n1,1\n", [], "Did you mean 'gamma'"),
        ("step,update_epochs\n1,1\n", [], "not one tunable option"),
        ("step,gamma\n1,1\n2,1.5\n", [], "gamma must be ≥ 0 and ≤ 1, not 1.5"),
        ("step,lr\n1,1\n", ["sweep.lr=[1,2]"], "swept too"),
        ("step,entropy_coeff\n1,1\n", [], "learned temperature"),
        ("step,lr\n" + "".join(f"{n},1\n" for n in range(1, 20_002)), [], "limit of 40,000"),
    ],
    ids=lambda x: str(x)[:30],
)
def test_a_schedule_that_cannot_be_followed_is_refused(text, more, why, tmp_path):
    if text is not None:
        (tmp_path / "s.csv").write_text(text)
    with pytest.raises(scanrl.InputError, match=rf"train\.schedule: .*{why}"):
        scanrl.build(SAC, [f"train.schedule={tmp_path / 's.csv'}", *more])
