"""A run begun on one release goes on under the next, and the user's own changes are refused."""

import json
import shutil
import sys
from unittest import mock

import labs
import pytest
import runs
from labs import algorithm, files_in, task, write
from runs import RELEASED, ROOT, scanrl_command, summary

import scanrl
from scanrl._config.code import releases
from scanrl._tools import release

LONGER = "train.max_epochs=4"
BASE = labs.CONFIG.replace("mine.py", "../algos/ppo.py").replace("job.py", "../examples/job.py")
OLD = {
    "algos/ppo.py": algorithm(),
    "examples/job.py": task("2.0"),
    "configs/base.yaml": BASE,
    "configs/tuned.yaml": "defaults: [base]\ntrain: {lr: 0.1}",
}
NEW = {  # the algorithm has another default and another option, and the task and configs differ
    "algos/ppo.py": algorithm(options="zest: int = 3").replace("float = 1.0", "float = 5.0"),
    "examples/job.py": task("7.0"),
    "configs/base.yaml": BASE.replace("num_envs: 2", "num_envs: 6"),
    "configs/tuned.yaml": "defaults: [base]\ntrain: {lr: 0.2, max_epochs: 1}",
}
OWN = {"own.yaml": "defaults: [configs/tuned.yaml]\nseed: 3"}


def record(clone, file, *version):
    words = ["release", *version, "--clone", str(clone), "--record", str(file)]
    with mock.patch.object(sys, "argv", words):
        release.main()
    return json.loads(file.read_text())


def install(patch, recorded):
    patch.setattr(releases, "_record", lambda: recorded)


@pytest.fixture(scope="module")
def begun(tmp_path_factory):
    """A clone that was upgraded after a run began in it, and the record that it ships."""
    clone = write(tmp_path_factory.mktemp("clone"), OLD | OWN)
    file = write(clone, {"record.json": '{"releases": {}}'}) / "record.json"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(clone)
        install(patch, record(clone, file, "1.0"))
        labs.train("own.yaml")
    return write(clone, NEW), record(clone, file)


@pytest.fixture
def clone(begun, tmp_path, monkeypatch):
    install(monkeypatch, begun[1])
    monkeypatch.chdir(shutil.copytree(begun[0], tmp_path / "clone"))
    return tmp_path / "clone"


def resume(*words):
    with mock.patch("scanrl._tools.plot.write_curves"):
        return scanrl_command("train", "--config", "own.yaml", *words, "--resume")


def test_the_same_command_goes_on_with_the_runs_files_and_configs_and_says_so(clone):
    run = clone / "runs" / "run"
    assert "already finished" in resume().stderr
    for epochs in (4, 6):  # the first resume must leave it known which release the run is of
        done = resume(f"train.max_epochs={epochs}")
        assert done.returncode == 0, done.stderr
        assert "own stored algorithm.py" in done.stderr and "as 1.0 had them" in done.stderr
    assert scanrl.load_policy(run).value([0.0]) == 6  # at the old pace of 1
    assert {row["episode_return"] for row in runs.rows(run)} == {2}
    assert (summary(run)["algorithm"], summary(run)["steps"]) == ("ppo", 12)
    assert (run / "algorithm.py").read_text() == OLD["algos/ppo.py"]
    assert len(summary(run)["resumes"]) == 2


@pytest.mark.parametrize(
    ("words", "edits"),
    [
        ([], {name: text.replace("\n", "\r\n") for name, text in NEW.items()}),
        (["train.batch_size=2", "env.max_episode_steps=3"], {}),
        (["policy.pace=1", "policy.zest=3"], {}),
    ],
    ids=["line endings", "the same values", "a new option at its default"],
)
def test_what_is_no_difference(words, edits, clone):
    write(clone, edits)
    done = resume(*words)
    assert done.returncode == 0 and "upgraded" in done.stderr, done.stderr


@pytest.mark.parametrize(
    ("words", "edits", "shown"),
    [
        ([], {"algos/ppo.py": NEW["algos/ppo.py"] + "# mine\n"}, "algorithm.py then"),
        ([], {"examples/job.py": task("8.0")}, "8.0"),
        ([], {"configs/tuned.yaml": "defaults: [base]\ntrain: {lr: 0.3}"}, "was 0.1, is now 0.3"),
        ([], {"own.yaml": OWN["own.yaml"].replace("3", "4")}, "seed: was 3, is now 4"),
        (["policy.type=copy.py"], {"copy.py": NEW["algos/ppo.py"]}, "zest"),
        (["train.lr=0.2"], {}, "train.lr: was 0.1, is now 0.2"),
        (["policy.pace=1", "policy.zest=4"], {}, "policy.zest"),
    ],
)
def test_the_users_change_is_refused(words, edits, shown, clone):
    before = files_in(write(clone, edits) / "runs")
    done = resume(LONGER, *words)
    assert done.returncode == 2 and shown in done.stderr, done.stderr
    assert "num_envs" not in done.stderr and files_in(clone / "runs") == before


def test_a_run_begun_on_an_edited_file_does_not_take_the_installed_one_for_its_own(clone):
    write(clone, {"runs/run/algorithm.py": OLD["algos/ppo.py"] + "# mine\n"})
    done = resume(LONGER)
    assert done.returncode == 2 and "-# mine" in done.stderr


def test_a_release_is_recorded_once(begun, tmp_path):
    file = shutil.copy(begun[0] / "record.json", tmp_path / "record.json")
    with pytest.raises(SystemExit):
        record(begun[0], file, "1.0")
    assert record(begun[0], file, "2.0")["releases"]["1.0"] == begun[1]["releases"]["1.0"]


def test_the_shipped_record_is_up_to_date_and_has_the_first_release():
    stale = [
        name
        for name, content in release.shipped_files(ROOT).items()
        if releases.shipped_name(ROOT / name, content) != name
    ]
    assert stale == [], "Run: python -m scanrl._tools.release"
    first = releases.releases()[0]
    for file in RELEASED.glob("*.py"):
        assert first.hashes[f"algos/{file.name}"] == releases.digest(file.read_bytes())
    assert [name for name in first.configs if not (ROOT / name).is_file()] == []


def released_run(name, folder):
    """A tiny run of a released file, and the config and overrides that train it."""
    kind = name if name in runs.TINY else "ppo"
    config, words = runs.TINY[kind]
    words = [*words, *runs.QUIET, f"log.log_dir={folder}", "log.name=run"]
    if name == "ppo_rnn":
        config = "ppo_rnn/memory_chain"
    if name == "pbt":
        inner = ("train.", "policy.")
        words = [f"target_workflow.{x}" if x.startswith(inner) else x for x in words]
        words = [x for x in words if "max_epochs" not in x and "eval_interval" not in x]
        words += ["pop_size=2", "num_iters=2", "workflow_steps_per_iter=2"]
        config = "pbt/ppo_cartpole"
    old = [f"target_workflow.policy.type={RELEASED / 'ppo.py'}"] * (name == "pbt")
    return labs.train(config, *words, *old, algorithm=RELEASED / f"{name}.py"), config, words


@pytest.mark.parametrize(
    "name",
    ["ppo", *(pytest.param(x, marks=pytest.mark.slow) for x in ("dqn", "sac", "ppo_rnn", "pbt"))],
)
def test_a_released_file_trains_and_its_run_resumes_under_the_installed_one(name, tmp_path):
    run, config, words = released_run(name, tmp_path)
    steps, kept = summary(run)["steps"], "workflow.py" if name == "pbt" else "algorithm.py"
    assert summary(run)["status"] == "finished" and runs.rows(run)[-1]["eval_return"] is not None
    longer = "num_iters=4" if name == "pbt" else "train.max_epochs=24"
    labs.train(config, *words, longer, resume=True)
    assert summary(run)["steps"] == 2 * steps
    assert (run / kept).read_bytes() == (RELEASED / f"{name}.py").read_bytes()
