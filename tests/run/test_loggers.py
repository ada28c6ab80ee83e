import json
import os
import signal
import sqlite3
import sys
import threading
from contextlib import closing

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from scanrl._config.schema import LogConfig
from scanrl._core.errors import InputError
from scanrl._run.loggers import Loggers, check_loggers

CONFIG = {"train": {"lr": 0.125}, "policy": {"hidden_sizes": (64, 64)}}


def rows(step, members=2, offset=0):
    return [
        {"member": m, "epoch": 1, "step": step, "time": 0.5, "loss": step + m + offset, "gap": None}
        for m in range(members)
    ]


def log_steps(log, run, steps, members=2, resume_step=None, offset=0):
    check_loggers(log)
    loggers = Loggers(log, run, CONFIG, "abc123", members, resume_step)
    for step in steps:
        loggers.write(rows(step, members, offset))
    loggers.flush()
    loggers.close()


def read_events(run):
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    return {
        tag: [(e.step, make_ndarray(e.tensor_proto).item()) for e in events.Tensors(tag)]
        for tag in events.Tags()["tensors"]
    }


@pytest.fixture
def run(tmp_path, monkeypatch):
    """A run directory, beside an empty home and working directory that must stay so."""
    for name in ("home", "run"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "home")
    yield tmp_path / "run"
    assert [path for path in (tmp_path / "home").rglob("*") if path.is_file()] == []


def test_tensorboard_has_the_config_and_a_curve_per_member(run):
    log_steps(LogConfig(), run, [10, 2**33])
    events = read_events(run)
    assert events["loss/member_1"][0] == (10, 11) and events["loss/mean"][0] == (10, 10.5)
    assert events["loss/member_0"][1] == (2**33, 2**33)
    assert b"lr: 0.125" in events["config/text_summary"][0][1]
    assert not any(tag.startswith("gap") for tag in events)


def test_tensorboard_forgets_what_a_resume_repeats(run):
    log_steps(LogConfig(), run, [10, 20, 30, 40], members=1)
    log_steps(LogConfig(), run, [30], members=1, resume_step=20, offset=100)
    assert read_events(run)["loss"] == [(10, 10), (20, 20), (30, 130)]


def test_many_members_share_one_file_and_start_no_thread(run):
    before = set(threading.enumerate())
    loggers = Loggers(LogConfig(), run, CONFIG, "abc123", 200, None)
    loggers.write(rows(10, 200))
    loggers.flush()
    assert set(threading.enumerate()) <= before and len(os.listdir(run / "tensorboard")) == 1
    assert read_events(run)["loss/member_007"] == [(10, 17)]
    loggers.close()


def test_a_logger_that_cannot_start_warns_once(run, caplog):
    (run / "tensorboard").write_text("in the way")
    log_steps(LogConfig(), run, [10, 20])
    assert [record.name for record in caplog.records] == ["scanrl"]
    assert "tensorboard logger failed" in caplog.text


def test_a_logger_that_fails_later_warns_once(run, caplog, monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    loggers = Loggers(LogConfig(), run, CONFIG, "abc123", 1, None)
    loggers.write(rows(10, 1))
    monkeypatch.setattr("tensorboardX.record_writer.RecordWriter.write", full)
    loggers.write(rows(20, 1))
    loggers.write(rows(30, 1))
    loggers.close()
    assert len(caplog.records) == 1 and "No space left" in caplog.text
    assert read_events(run)["loss"] == [(10, 10)]


@pytest.mark.parametrize(
    "log", [LogConfig(backend=("none",)), LogConfig(backend=("wandb", "swanlab"), mode="disabled")]
)
def test_loggers_that_are_off_write_nothing(run, log):
    log_steps(log, run, [10])
    assert os.listdir(run) == []


@pytest.mark.parametrize("name", ["wandb", "swanlab"])
def test_a_logger_that_could_not_start_is_refused_first(name, monkeypatch):
    with pytest.raises(InputError, match=r"log\.project"):
        check_loggers(LogConfig(backend=(name,), project="a/b"))
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(InputError, match=rf"pip install .*\[{name}\]"):
        check_loggers(LogConfig(backend=(name,)))


def wandb_records(path):
    """The records of a short `.wandb` file: a 7-byte header, then 7 bytes before each record."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at = path.read_bytes(), 7
    while at < len(data):
        size = int.from_bytes(data[at + 4 : at + 6], "little")
        yield Record.FromString(data[at + 7 : at + 7 + size])
        at += 7 + size


def test_wandb_logs_offline_and_resumes_the_same_run(run, monkeypatch, capfd, caplog):
    monkeypatch.setenv("WANDB_MODE", "disabled")  # were it obeyed, nothing would be written
    log = LogConfig(backend=("wandb",), project="mine")
    log_steps(log, run, [10, 20])
    log_steps(log, run, [20], resume_step=10, offset=100)
    sys.modules["wandb"].teardown()
    files = sorted(run.glob("wandb/offline-run-*/run-abc123.wandb"))
    records = [record for path in files for record in wandb_records(path)]
    history = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in r.history.item}
        for r in records
        if r.HasField("history")
    ]
    assert [(row["step"], row["loss/member_1"]) for row in history] == [
        (10, 11),
        (20, 21),
        (20, 121),
    ]
    started = next(record.run for record in records if record.HasField("run"))
    assert started.project == "mine" and "0.125" in str(started.config)
    assert capfd.readouterr().out == "" and "logger failed" not in caplog.text
    assert os.environ["WANDB_MODE"] == "disabled"


def test_swanlab_logs_locally_and_leaves_ctrl_c_alone(run, monkeypatch, capfd, caplog):
    posts = []
    monkeypatch.setattr("requests.Session.request", lambda *call, **_: posts.append(call))
    monkeypatch.setenv("SWANLAB_MODE", "disabled")
    monkeypatch.setenv("SWANLAB_WEBHOOK", "not-an-address")
    log, handler = LogConfig(backend=("swanlab",)), signal.getsignal(signal.SIGINT)
    loggers = Loggers(log, run, CONFIG, "abc123", 2, None)
    assert signal.getsignal(signal.SIGINT) is handler
    loggers.write(rows(10))
    loggers.close()
    log_steps(log, run, [20], resume_step=10)
    first, second = sorted(run.glob("swanlab/run-*-abc123"))
    assert "0.125" in (first / "files/config.yaml").read_text()
    assert all(b"loss/member_1" in next(f.glob("*.swanlab")).read_bytes() for f in (first, second))
    with closing(sqlite3.connect(run / "swanlab/runs.swanlab")) as board:
        assert ("loss/member_1",) in board.execute("select name from tag").fetchall()
    assert capfd.readouterr().out == "" and "logger failed" not in caplog.text and not posts
