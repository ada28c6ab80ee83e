"""The commands as users type them."""

import os
import pty
import re
import subprocess
import sys

import pytest
from runs import ROOT, TINY, cli, command, edited, finish, start, summary

from scanrl import InputError
from scanrl._cli import dispatch


def test_a_copy_in_another_folder_runs_as_it_is(tmp_path):
    file = edited(tmp_path, "ppo", ('"entropy": entropy,', '"entropy": 0 * entropy - 7,'))
    result = finish(start(file, *TINY["ppo"][1], "policy.type=dqn", cwd=tmp_path))
    (run,) = (tmp_path / "runs").iterdir()
    assert result.returncode == 0 and result.stdout.splitlines()[-1] == str(run)
    assert re.search(r"100%.*return [\d.]+.* steps/s.* left\n", result.stderr)
    assert "\x1b" not in result.stderr and "steps/s" not in result.stdout
    assert '"entropy": -7.0' in (run / "metrics.jsonl").read_text()
    assert run.name.startswith("mine_CartPole-v1_") and any((run / "tensorboard").rglob("events*"))


def test_a_terminal_gets_a_bar(tmp_path):
    ours, theirs = pty.openpty()
    words = [sys.executable, "-m", "scanrl", *command(tmp_path / "run", "ppo", "verbose=true")]
    subprocess.run(
        words, stderr=theirs, env=os.environ | {"TERM": "xterm"}, check=True, timeout=200
    )
    shown = os.read(ours, 1 << 16).decode(errors="replace")
    assert "\x1b[" in shown and "100%" in shown and "steps/s" in shown


def test_bad_input_exits_2_before_anything_is_written(tmp_path):
    hints = {
        "train.learning_rat=1": "train.learning_rat",
        "policy.gama=0.9": "gamma",
        "env.num_envs=many": "env.num_envs",
        "env.task=Cartpole-v0": "CartPole-v1",
    }
    result = finish(start(ROOT / "algos" / "ppo.py", *hints, cwd=tmp_path))
    assert result.returncode == 2 and "Traceback" not in result.stderr
    assert [hint for hint in hints.values() if hint not in result.stderr] == []
    assert not any(tmp_path.iterdir())


def test_help_lists_a_users_option_in_any_locale(tmp_path):
    added = 'class Config(BaseConfig):\n    zest: int = option(3, "How lively.")\n'
    file = edited(tmp_path, "ppo", ("class Config(BaseConfig):\n", added))
    result = finish(start(file, "--help", env={"PYTHONIOENCODING": "ascii"}))
    assert result.returncode == 0
    assert all(text in result.stdout for text in ("zest", "How lively.", "--resume", "batch_size"))


def test_help_on_a_pbt_config_has_the_workflows_options_and_the_algorithms(capsys):
    assert dispatch(["train", "--config", "pbt/ppo_cartpole", "--help"]) == 0
    shown = capsys.readouterr().out
    assert "pop_size" in shown and "gae_lambda" in shown


def test_an_if_on_a_tunable_option_gets_a_hint(tmp_path):
    file = edited(tmp_path, "ppo", ("if options.normalize_advantage:", "if options.gamma > 0:"))
    result = cli(*command(tmp_path / "run", "ppo", f"policy.type={file}"))
    assert result.returncode == 1 and "static=True" in result.stderr


def test_verbose_and_log_level_choose_what_is_shown(tmp_path, capsys):
    def shown(name, *words):
        assert dispatch(command(tmp_path / name, "ppo", *words)) == 0
        assert summary(tmp_path / name)["status"] == "finished"
        return capsys.readouterr().err

    assert shown("a", "log.level=WARINING") == ""
    loud = shown("b", "verbose=true", "log.level=debug")
    assert "steps/s" in loud and "debug: saving epoch 12" in loud


def test_list_shows_configs_and_tasks(capsys):
    assert dispatch(["list"]) == 0
    assert {"ppo/cartpole", "CartPole-v1", "hopper", "2048"} <= set(capsys.readouterr().out.split())


def test_copy_gives_the_shipped_file_and_overwrites_nothing(tmp_path):
    assert dispatch(["copy", "dqn", str(tmp_path / "mine.py")]) == 0
    assert (tmp_path / "mine.py").read_bytes() == (ROOT / "algos" / "dqn.py").read_bytes()
    for name, file, message in [
        ("ppo", "mine.py", "already exists"),
        ("ppo", "random.py", "would hide"),
        ("ppo", "mine", "end in .py"),
        ("poo", "new.py", "Did you mean 'ppo'"),
    ]:
        with pytest.raises(InputError, match=message):
            dispatch(["copy", name, str(tmp_path / file)])


def test_an_unknown_command_gets_the_nearest():
    with pytest.raises(InputError, match="Did you mean 'train'"):
        dispatch(["trian"])
