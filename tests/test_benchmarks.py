"""The benchmarks' inputs and bookkeeping. Nothing here is timed."""

import json
import sys
import time

import pytest
import yaml
from runs import ROOT

from benchmarks import measure, scores, speed, speed_report
from benchmarks.score_table import ENTRIES, TOO_LONG, Entry, Published
from scanrl._config.compose import shipped_configs
from scanrl._config.load import load


def test_every_shipped_config_is_valid_and_scored():
    found = {name: load(name) for name in shipped_configs()}
    scored = {entry.config for entry in ENTRIES.values()} | set(TOO_LONG)
    elsewhere = ("pbt", "ppo_rnn", "offline")
    assert scored == {name for name in found if name.split("/")[0] not in elsewhere}


def test_both_sides_of_every_workload_take_the_same_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(speed, "on_cpu", lambda: False)
    workloads = speed.workloads()
    assert {"ppo-2048", "ppo-minatar-300", "ant-50m"} <= workloads.keys()
    assert {path.stem for path in (ROOT / "benchmarks" / "workloads").iterdir()} <= workloads.keys()
    for name, workload in workloads.items():
        (tmp_path / "c.yaml").write_text(yaml.safe_dump(workload["scanrl"]))
        ours = load(tmp_path / "c.yaml").settings
        for peer in workload.keys() & {"rejax", "brax", "sbx", "sb3"}:
            theirs = workload[peer] | workload[peer]["config"]
            steps = next(
                theirs[k] for k in ("total_timesteps", "num_timesteps", "steps") if k in theirs
            )
            assert (steps, theirs.get("seeds", 1)) == (
                ours.train.total_timesteps,
                ours.num_seeds,
            ), name


def test_a_deadline_ends_a_process():
    with pytest.raises(measure.OutOfTime):
        measure.run_process([sys.executable, "-c", "while True: pass"], None, time.monotonic())


def test_the_lead_is_over_the_fastest_peer(tmp_path, capsys):
    def side(*seconds):
        others = {"steps": 1000, "compile_s": 1, "process_s": 2, "peak_mib": 3, "return": 4}
        return [others | {"train_s": each} for each in seconds]

    runs = {"scanrl": side(1, 2, 9), "slow": side(9, 9, 9), "fast": side(1, 3, 4)}
    entry = {"runs": runs, "mflop_per_step": 10, "limit_gflops": [20]}
    entry["machine"] = {"scanrl": "1.0"}
    speed_report.write({"ppo-1": entry}, tmp_path / "speed.json")
    shown = capsys.readouterr().out
    assert "| scanrl | 500 (111–1,000) |  | 25% |" in shown
    assert "| `ppo-1` | PPO, CartPole | fast | 1.50× | 1.0 |" in shown


@pytest.mark.slow
def test_a_score_stands_until_its_config_changes(tmp_path, monkeypatch, capsys):
    def table(epochs, *words):
        published = (Published(500, "1k", "Zoo"), Published(1, "1k", "CleanRL"))
        entry = Entry("ppo/cartpole", 1, published, (f"train.max_epochs={epochs}",))
        monkeypatch.setattr(scores, "ENTRIES", {"ppo/cartpole": entry})
        monkeypatch.setattr(sys, "argv", ["scores", "--out", "scores.json", *words])
        scores.main()
        return capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    first = table(1)
    assert "Zoo 500 at 1k; CleanRL 1 at 1k |" in first.out and "Running" in first.err
    assert json.loads((tmp_path / "scores.json").read_text())["ppo/cartpole"]["steps"] == 512
    assert table(1) == (first.out, "") and (tmp_path / "scores.png").exists()
    assert "ppo/cartpole" not in table(2, "--report").out
