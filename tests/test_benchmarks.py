"""The benchmarks' inputs and bookkeeping. Nothing here is timed."""

import json
import sys
import time

import pytest

from benchmarks import measure, scores
from benchmarks.score_table import ENTRIES, TOO_LONG, Entry, Published
from scanrl._config.compose import shipped_configs
from scanrl._config.load import load


def test_every_shipped_config_is_valid_and_scored():
    found = {name: load(name) for name in shipped_configs()}
    scored = {entry.config for entry in ENTRIES.values()} | set(TOO_LONG)
    elsewhere = ("pbt", "ppo_rnn", "r2d2", "offline", "ppo_selfplay", "mappo_rnn", "distill")
    teams = {"mappo/overcooked", "mappo/simple_tag", "mappo/speaker_listener"}
    learners = {f"iqn/{game}" for game in ("breakout", "asterix", "freeway", "space_invaders")}
    scored |= learners | {"sac/pendulum_finetune"}
    assert scored | teams == {name for name in found if name.split("/")[0] not in elsewhere}


def test_a_deadline_ends_a_process():
    with pytest.raises(measure.OutOfTime):
        measure.run_process([sys.executable, "-c", "while True: pass"], None, time.monotonic())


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
