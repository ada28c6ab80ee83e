"""Training a study: its runs, its failures, and resuming and extending it."""

import json
import os
import shlex
import shutil
import signal
import time
from pathlib import Path
from unittest import mock

import pytest
import steady
from runs import QUIET, edited, finish, rows, scanrl_command, start, summary, timeless, train

import scanrl

METRICS = "sweep.metric=[a,b]"
ENDINGS = ("table.md", "table.tex", "curves.png", "curves.pdf")


def study(folder, *overrides, drawn=False, **options):
    """Train steady.py in this process. Drawing takes longer than that, so it is mostly left out."""
    words = steady.words(folder, *QUIET, *overrides)
    if drawn:
        return scanrl.train(None, words, **options)
    with mock.patch("scanrl._tools.analysis.report.write_study", return_value=""):
        return scanrl.train(None, words, **options)


def listed(folder):
    return json.loads((folder / "study.json").read_text())["runs"]


def seeds(run):
    return [member["seed"] for member in summary(run)["members"]]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*.json*")}


@pytest.fixture(scope="module")
def finished(log_dir):
    return study(log_dir / "study", METRICS, "num_seeds=2", drawn=True)


@pytest.fixture
def copy(finished, tmp_path):
    return Path(shutil.copytree(finished, tmp_path / "study"))


def test_each_run_is_the_run_that_its_values_give_alone(finished, tmp_path):
    assert [(run["folder"], run["values"], run["seeds"]) for run in listed(finished)] == [
        ("metric-a", {"policy.metric": "a"}, [0, 1]),
        ("metric-b", {"policy.metric": "b"}, [0, 1]),
    ]
    alone = study(tmp_path / "alone", "policy.metric=b", "num_seeds=2")
    assert timeless(finished / "metric-b") == timeless(alone)
    assert "a" in rows(finished / "metric-a")[0] and "a" not in rows(alone)[0]
    assert all((finished / name).stat().st_size for name in ENDINGS)
    assert "metric=b" in (finished / "table.md").read_text()


def test_tools_for_one_run_say_to_choose_one(finished, tmp_path):
    out = ["--out", tmp_path / "policy.onnx"]
    for words in (["eval"], ["render"], ["export", *out], ["train", "--config"]):
        done = scanrl_command(*words, finished)
        assert done.returncode == 2 and "Choose one of its runs" in done.stderr, words
    with pytest.raises(scanrl.InputError, match="Choose one of its runs"):
        scanrl.load_policy(finished)


def test_listed_seeds_share_a_run(finished, tmp_path):
    run = study(tmp_path / "run", "policy.metric=a", "sweep.seed=[7,1]")
    assert seeds(run) == [1, 7] and not (run / "study.json").exists()


def test_seeds_and_values_are_added_later_and_pooled(copy):
    before = contents(copy / "metric-a")
    study(copy, METRICS, "num_seeds=4", resume=True)
    study(copy, "sweep.metric=[b,a,loss]", "seed=2", "num_seeds=2", resume=True)
    assert {run["folder"]: seeds(copy / run["folder"]) for run in listed(copy)} == {
        "metric-a": [0, 1],
        "metric-a_seeds-2-3": [2, 3],
        "metric-b": [0, 1],
        "metric-b_seeds-2-3": [2, 3],
        "metric-loss": [2, 3],
    }
    assert contents(copy / "metric-a") == before
    found = {(row["method"], row["seed"]) for row in scanrl.load_metrics(copy)}
    assert len({method for method, _ in found}) == 3 and len(found) == 10


@pytest.mark.parametrize(
    ("words", "resume", "message"),
    [
        ([METRICS], False, "Add --resume"),
        (["sweep.metric=[a,c]"], True, "policy.metric=b, which this sweep leaves out"),
        ([METRICS, "sweep.batch_size=[3,6]"], True, "its keys stay the same"),
        (["sweep.metric=[c,a,b]", "policy.offset=1"], True, "policy.offset: was 0.0, is now 1.0"),
        ([METRICS, "seed=8", "policy.offset=1"], True, "policy.offset: was 0.0, is now 1.0"),
        (["sweep.metric=[c,a,b]", "train.max_epochs=1"], True, "smaller budget"),
        (["policy.metric=a"], True, "study"),
        (["policy.metric=a"], False, "study"),
    ],
)
def test_a_changed_study_is_refused_and_left_alone(words, resume, message, copy):
    before = contents(copy)
    with pytest.raises(scanrl.InputError, match=message):
        study(copy, "num_seeds=2", *words, resume=resume)
    assert contents(copy) == before


@pytest.mark.parametrize("text", ["{", "[]", '{"format": 1, "runs": [{"folder": "../x"}]}'])
def test_a_damaged_list_of_runs_is_named(text, copy):
    (copy / "study.json").write_text(text)
    with pytest.raises(scanrl.InputError, match=r"study\.json (is damaged|has no `format`)"):
        study(copy, METRICS, resume=True)


def test_what_needs_the_environment_is_checked_before_anything_is_written(tmp_path):
    words = ["sweep.env=[gymnax/cartpole,gymnax/pendulum]", f"log.log_dir={tmp_path / 'runs'}"]
    done = scanrl_command("train", "--config", "dqn/cartpole", *words)
    assert done.returncode == 2 and "the run with env=gymnax/pendulum" in done.stderr
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_a_network_that_init_from_does_not_fit_is_refused_first(tmp_path):
    source = train(tmp_path / "source", "ppo")
    with pytest.raises(scanrl.InputError, match=r"(?s)^the run with \S+=\[8\]: .*init_from"):
        train(
            tmp_path / "study", "ppo", "sweep.hidden_sizes=[[16],[8]]", f"train.init_from={source}"
        )
    assert list(tmp_path.iterdir()) == [source]


def test_a_callback_stops_the_study_and_a_larger_budget_goes_on(copy):
    seen, words = [], [METRICS, "num_seeds=2", "train.max_epochs=4"]
    assert (
        study(copy, *words, resume=True, callback=lambda rows: seen.extend(rows) or False) == copy
    )
    assert {row["run"] for row in seen} == {"metric-a"}
    with pytest.raises(ZeroDivisionError):
        study(copy, *words, resume=True, callback=lambda rows: 1 / 0)
    assert summary(copy / "metric-b")["epoch"] == 2
    study(copy, *words, resume=True)
    assert [summary(copy / run["folder"])["epoch"] for run in listed(copy)] == [4, 4]


def test_a_failed_run_is_named_and_the_rest_go_on(tmp_path):
    with pytest.raises(scanrl.ScanrlError, match=r"1 of 2 runs failed.*\n  metric-step: "):
        study(tmp_path / "study", "sweep.metric=[step,a]", "num_seeds=2")
    assert [bool(run["error"]) for run in listed(tmp_path / "study")] == [True, False]
    assert summary(tmp_path / "study" / "metric-a")["status"] == "finished"
    study(tmp_path / "study", "sweep.metric=[a]", "num_seeds=2", resume=True)
    assert len(listed(tmp_path / "study")) == 1


@pytest.mark.parametrize("name", ["mine.py", "config.yaml"])
def test_an_edit_during_a_study_is_not_trained_on(name, tmp_path):
    file, config = edited(tmp_path, Path(steady.__file__)), tmp_path / "config.yaml"
    config.write_text("num_seeds: 2\n")

    def edit(_):
        with (tmp_path / name).open("a") as stream:
            stream.write("seed: 1\n")

    words = steady.words(tmp_path / "study", *QUIET, METRICS, f"policy.type={file}", epochs=1)
    with (
        mock.patch("scanrl._tools.analysis.report.write_study", return_value=""),
        pytest.raises(scanrl.ScanrlError, match=r"metric-b: .* has changed since the study began"),
    ):
        scanrl.train(config, words, callback=edit)


def command(folder, *words):
    return ["-m", "scanrl", "train", *steady.words(folder, *QUIET, *words)]


def wait_for(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.slow
def test_a_copy_goes_on_past_a_diverged_run_and_ends_with_the_table(tmp_path):
    file = edited(tmp_path, Path(steady.__file__), ("offset: float = 0.0", "offset: int = 0"))
    source = file.read_text().replace(
        "0 * cfg.policy.offset**2", "0 / jnp.float32(cfg.policy.offset)"
    )
    file.write_text(f"{source}\n\nif __name__ == '__main__':\n    scanrl.main(__file__)\n")
    words = steady.words(tmp_path / "x", "log.name=null", "verbose=true", "sweep.offset=[0,1]")
    done = finish(start(file, *words))
    (folder,) = tmp_path.glob("study_*")
    assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
    assert "Run 2 of 2: offset-1. The study is 50% done" in done.stderr
    assert "\n  offset-0: " in done.stderr and "diverged" in listed(folder)[0]["error"]
    assert "offset=1" in done.stdout and done.stdout.splitlines()[-1] == str(folder)
    assert summary(folder / "offset-1")["algorithm"] == "mine"
    assert all((folder / f"offset-{x}" / "curves.png").exists() for x in (0, 1))


CRASHING = """
import itertools, os

USES = itertools.count()


def init(cfg, env, agent_key, worker_key, usual=init):
    if cfg.policy.metric == "crash":
        os._exit(3)
    print(cfg.policy.metric, os.getpid(), next(USES), flush=True)
    return usual(cfg, env, agent_key, worker_key)
"""


@pytest.mark.slow
def test_runs_share_a_process_but_no_module_and_a_crash_loses_one_run(tmp_path):
    file = edited(tmp_path, Path(steady.__file__))
    file.write_text(file.read_text() + CRASHING)
    words = command(tmp_path / "study", f"policy.type={file}", "sweep.metric=[a,b,crash,c]")
    done = finish(start(*words))
    assert done.returncode == 1 and "metric-crash: it exited with status 3" in done.stderr
    names, processes, uses = zip(*map(str.split, done.stdout.splitlines()[:3]), strict=True)
    assert names == ("a", "b", "c") and uses == ("0",) * 3
    assert processes[0] == processes[1] != processes[2]
    assert all((tmp_path / "study" / f"metric-{x}" / "curves.png").exists() for x in names)


@pytest.mark.slow
def test_a_study_outlives_each_signal_and_leaves_no_process(tmp_path):
    folder, steps = tmp_path / "study", 0
    words = command(folder, "sweep.max_epochs=[2,2e8]", "train.save_interval=0")
    journal = folder / "max_epochs-200000000" / "metrics.jsonl"

    def size():
        return journal.stat().st_size if journal.exists() else 0

    for number, send in [
        (signal.SIGINT, os.killpg),  # as a terminal does
        (signal.SIGTERM, os.kill),
        (signal.SIGKILL, os.kill),
    ]:
        seen, process = size(), start(*words, start_new_session=True)
        try:
            wait_for(lambda seen=seen: size() > seen, process)
            send(process.pid, number)
        finally:
            done = finish(process, 60)  # which waits for the child too, as it holds the pipes
        if number != signal.SIGKILL:
            assert done.returncode == 128 + number and "Traceback" not in done.stderr
            saved = summary(journal.parent)
            assert saved["status"] == "interrupted" and saved["steps"] > steps
            steps, words = saved["steps"], shlex.split(done.stderr.splitlines()[-1])[1:]
    assert summary(folder / "max_epochs-2")["resumes"] == []
    assert len(summary(journal.parent)["resumes"]) == 2
    assert not any((folder / name).exists() for name in ENDINGS)


@pytest.mark.slow
def test_an_arrays_tasks_take_a_run_each_and_the_last_draws(tmp_path):
    folder = tmp_path / "study"
    words = command(folder, "sweep.metric=[a,b,loss]", "num_seeds=2", "--array")
    for tasks in ("20", "1"):
        assert not any((folder / name).exists() for name in ENDINGS)
        processes = [start(*words, env={"SLURM_ARRAY_TASK_ID": task}) for task in tasks]
        for done in [finish(process) for process in processes]:
            assert done.returncode == 0, done.stderr
        assert (folder / "metric-b").exists() == (tasks == "1")
    assert all(summary(folder / run["folder"])["resumes"] == [] for run in listed(folder))
    assert all((folder / name).exists() for name in ENDINGS)
