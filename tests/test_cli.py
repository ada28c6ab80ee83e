"""The commands as users type them."""

import errno
import io
import os
import pty
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import labs
import pytest
import yaml
from runs import ALGOS, ROOT, TINY, cli, command, edited, finish, scanrl_command, start, summary

import scanrl

PPO = ALGOS / "ppo.py"


def test_a_copy_in_another_folder_runs_as_it_is(tmp_path):
    file = edited(tmp_path, PPO, ('"entropy": entropy,', '"entropy": 0 * entropy - 7,'))
    result = finish(start(file, *TINY["ppo"][1], "policy.type=dqn", cwd=tmp_path))
    (run,) = (tmp_path / "runs").iterdir()
    assert result.returncode == 0 and result.stdout.splitlines()[-1] == str(run)
    assert re.search(r"100%.*return [\d.]+.* steps/s.* left\n", result.stderr)
    assert "\x1b" not in result.stderr and "steps/s" not in result.stdout
    assert '"entropy": -7.0' in (run / "metrics.jsonl").read_text()
    assert run.name.startswith("mine_CartPole-v1_") and any((run / "tensorboard").rglob("events*"))


@pytest.mark.slow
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
    file = edited(tmp_path, PPO, ("class Config(BaseConfig):\n", added))
    result = finish(start(file, "--help", env={"PYTHONIOENCODING": "ascii"}))
    assert result.returncode == 0
    assert all(text in result.stdout for text in ("zest", "How lively.", "--resume", "batch_size"))


def test_help_on_a_pbt_config_has_the_workflows_options_and_the_algorithms():
    shown = scanrl_command("train", "--config", "pbt/ppo_cartpole", "--help").stdout
    assert "pop_size" in shown and "gae_lambda" in shown


def test_an_if_on_a_tunable_option_gets_a_hint(tmp_path):
    file = edited(tmp_path, PPO, ("if options.normalize_advantage:", "if options.gamma > 0:"))
    result = cli(*command(tmp_path / "run", "ppo", f"policy.type={file}"))
    assert result.returncode == 1 and "static=True" in result.stderr


def test_verbose_and_log_level_choose_what_is_shown(tmp_path):
    def shown(name, *words):
        done = scanrl_command(*command(tmp_path / name, "ppo", *words))
        assert done.returncode == 0 and summary(tmp_path / name)["status"] == "finished"
        return done.stderr

    assert shown("a", "log.level=WARINING") == ""
    loud = shown("b", "verbose=true", "log.level=debug")
    assert "steps/s" in loud and "debug: saving epoch 12" in loud


def test_list_shows_configs_and_tasks():
    shown = set(scanrl_command("list").stdout.split())
    assert {"ppo/cartpole", "CartPole-v1", "hopper", "2048"} <= shown


def refusal(*words):
    done = scanrl_command(*words)
    assert done.returncode == 2, done.stderr
    return done.stderr


def test_copy_gives_the_shipped_file_and_overwrites_nothing(tmp_path):
    assert scanrl_command("copy", "dqn", tmp_path / "mine.py").returncode == 0
    assert (tmp_path / "mine.py").read_bytes() == (ROOT / "algos" / "dqn.py").read_bytes()
    for name, file, message in [
        ("ppo", "mine.py", "already exists"),
        ("ppo", "random.py", "would hide"),
        ("ppo", "brax.py", "would hide"),
        ("ppo", "mine", "end in .py"),
        ("poo", "new.py", "Did you mean 'ppo'"),
    ]:
        assert message in refusal("copy", name, tmp_path / file)


def test_an_unknown_command_gets_the_nearest():
    assert "Did you mean 'train'" in refusal("trian")


@pytest.fixture
def lab(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return labs.lab(tmp_path)


@pytest.mark.parametrize(
    ("words", "seed"),
    [
        ("--config-name main --cfg job", 1),
        ("--config-path other --config-name=main.yaml --cfg job --resolve", 2),
        ("-cd other -cn main -c job", 2),
        ("-cp other --print-config", 3),
        ("-cn ppo/cartpole --cfg job seed=4", 4),
        ("-cn main ~seed --cfg job", 0),
    ],
)
def test_hydras_flags_are_read(words, seed, lab):
    seeds = {"conf/main.yaml": 1, "other/main.yaml": 2, "other/config.yaml": 3}
    labs.write(lab, {name: f"defaults: [/ppo/cartpole]\nseed: {x}" for name, x in seeds.items()})
    done = scanrl_command("train", *words.split())
    assert done.returncode == 0 and yaml.safe_load(done.stdout)["seed"] == seed, done.stderr
    assert not (lab / "runs").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--multirun --config c.yaml train.lr=interval(0,1)", "List the values"),
        ("--config c.yaml --cfg hydra", "--print-config"),
        ("--config c.yaml --config-name c", "either"),
        ("--config-path nowhere --config-name c", "no such file in nowhere"),
    ],
)
def test_hydras_other_uses_get_the_counterpart(words, message, lab):
    assert message in refusal("train", *words.split())


def test_overrides_may_be_a_generator(lab):
    run = scanrl.train("c.yaml", (f"{key}=3" for key in ("seed", "train.max_epochs")))
    assert (summary(run)["members"][0]["seed"], summary(run)["epoch"]) == (3, 3)


def test_a_picture_that_cannot_be_written_leaves_the_run_finished(lab, with_curves):
    (lab / "runs" / "run" / "curves.png").mkdir(parents=True)
    done = scanrl_command("train", "--config", "c.yaml")
    assert done.returncode == 0 and re.search(r"warning: .*curves.png", done.stderr)
    assert summary(lab / "runs" / "run")["status"] == "finished"


@pytest.mark.parametrize("name", ["job.py", "mine.py", "helper.py"])
def test_a_file_that_cannot_be_read_is_named(name, lab):
    labs.write(lab, {"job.py": labs.task(step="import helper"), "helper.py": ""})
    read = Path.read_bytes

    def denied(path):  # modes do not stop root
        if path.name == name:
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return read(path)

    with mock.patch.object(Path, "read_bytes", denied):
        message = refusal("train", "--config", "c.yaml")
    assert name in message and "Permission denied" in message and not (lab / "runs").exists()


@pytest.mark.parametrize(
    ("word", "status", "message"),
    [
        ("--config=shut/c.yaml", 2, "no such file"),
        ("policy.type=shut/mine.py", 2, "mine.py"),
        ("env.task=shut/job.py:Job", 2, "job.py"),
        ("log.log_dir=shut", 1, "cannot be written"),
    ],
)
def test_a_folder_that_cannot_be_entered_is_named(word, status, message, lab, monkeypatch):
    labs.lab(lab / "shut")

    def denying(call):
        def denied(path, *args, **options):
            if not isinstance(path, int) and "shut" in Path(os.fsdecode(path)).parts[:-1]:
                raise PermissionError(errno.EACCES, "Permission denied", str(path))
            return call(path, *args, **options)

        return denied

    for module, name in ((os, "stat"), (os, "lstat"), (os, "mkdir"), (io, "open")):
        monkeypatch.setattr(module, name, denying(getattr(module, name)))
    done = scanrl_command("train", "--config", "c.yaml", word)
    assert done.returncode == status and message in done.stderr, done.stderr


@pytest.mark.filterwarnings("ignore:flock not supported")
@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_without_flock_a_killed_jobs_marker_is_named_and_can_be_deleted(code, lab):
    marker = "runs/run/.lock" + ".held" * (code == errno.ENOLCK)
    labs.write(lab, {marker: "1\nanother-node\n"})
    with mock.patch("fcntl.flock", side_effect=OSError(code, "no flock")):
        named = refusal("train", "--config", "c.yaml", "--resume").split("delete ")[1].strip()
        os.unlink(named)
        assert summary(labs.train("c.yaml", resume=True))["status"] == "finished"


# As Python 3.14 does, this keeps a class's annotations out of its vars().
LATE_ANNOTATIONS = """
class Late(type(scanrl.BaseConfig)):
    def __new__(meta, name, bases, names):
        return super().__new__(meta, name, bases, names | {"late": names.pop("__annotations__")})

    __annotations__ = property(lambda cls: cls.late)
"""


@pytest.mark.parametrize(
    ("imports", "option"),
    [
        ("class Net(scanrl.BaseConfig):\n    width: int = 1", "net: Net = scanrl.option(Net)"),
        ("class Net(scanrl.BaseConfig):\n    width: int = 1", "nets: tuple[Net, ...] = ()"),
        (
            f"{LATE_ANNOTATIONS}class Net(scanrl.BaseConfig, metaclass=Late):\n    width: int = 1",
            "net: Net | None = None",
        ),
    ],
    ids=["nested", "in a list", "python 3.14"],
)
def test_a_config_class_without_dataclass_is_refused(imports, option, lab):
    labs.write(lab, {"mine.py": labs.algorithm(imports=imports, options=option)})
    assert "put @dataclass above its Net" in refusal("train", "--config", "c.yaml")
    labs.write(lab, {"mine.py": labs.ALGORITHM.replace("@dataclass", "")})
    assert "put @dataclass above its Config" in refusal("train", "--config", "c.yaml")
