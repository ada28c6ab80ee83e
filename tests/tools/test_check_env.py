import random
import shutil

import pytest
from runs import ROOT, scanrl_command

FILE = ROOT / "tests" / "faulty_tasks.py"

# The class and its overrides, the check that must fail, and words of its report.
FAULTS = [
    ("NumpyReward", "repeatability", "another reward at step 1"),
    ("PythonStart", "repeatability", "another observation['cell'] from reset"),
    ("HiddenUnderJit", "repeatability", "traced again"),
    ("CountsOnItself", "repeatability", "traced again"),
    ("DrawnWhenBuilt", "repeatability", "from a new instance"),
    ("AsksTheHost", "repeatability", "a second time"),
    ("Unscaled", "bounds", "a value from -1 to 1"),
    ("Walk env.init_params.width=4", "bounds", "an index from 0 to 6"),
    ("NanReward", "bounds", "reward = nan, at step 1 of an episode, after action 0"),
    ("InfiniteView", "bounds", "observation['far'][0] = -inf, from reset"),
    ("DeadEnd", "masks", "none at step 1 of an episode, after action 2"),
    ("IndexMask", "masks", "mask[2] = 2"),
    ("Endless env.max_episode_steps=1000000000", "ends", "32 still going after 5,000 steps"),
    ("Walk env.max_episode_steps=1", "ends", "truncated after one step"),
    ("DoneIsACount", "ends", "done flag = 3"),
]


def check(*words, status=0):
    done = scanrl_command("check", *words)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def passed(done):
    return [line.split(":")[0] for line in done.stdout.splitlines() if line.startswith("ok ")]


@pytest.mark.parametrize(("task", "name", "words"), FAULTS)
def test_planted_faults_are_caught(task, name, words):
    random.seed(0)
    task, *overrides = task.split()
    out = check(f"{FILE}:{task}", *overrides, "--only", name, status=1).stdout
    assert out.startswith(f"FAIL {name} ({task})") and out.endswith("0 passed, 1 failed\n")
    assert all(part in out for part in (words, "expected:", "got:", "likely cause:")), out


def test_a_sound_class_passes_with_its_suite_inferred_and_only_legal_actions():
    done = check(f"{FILE}:Obedient")
    names = ("repeatability", "bounds", "masks", "ends")
    assert passed(done) == [f"ok   {name} (Obedient)" for name in names]
    assert "terminated after 2 to 12 steps and" in done.stdout
    assert "truncated after 12 steps" in done.stdout and "same first" not in done.stdout
    assert done.stdout.endswith("4 passed, 0 failed\n")


@pytest.mark.parametrize(
    ("task", "name", "note"),
    [
        ("FixedStart", "repeatability", "all gave the same first observation"),
        ("SeededWhenBuilt", "repeatability", "1 passed"),
        ("Bandit", "ends", "terminated after 1 step. Unless it is a bandit"),
        ("OwnDeadline", "ends", "terminated after 7 steps. If that is only a time limit"),
        ("Endless", "ends", "truncated after 12 steps\n"),
    ],
)
def test_what_may_be_meant_is_only_noted(task, name, note):
    assert note in check(f"{FILE}:{task}", "--only", name).stdout


def test_a_config_needs_no_algorithm_and_each_task_of_a_mix_is_checked(tmp_path):
    shutil.copy(FILE, tmp_path / "mine.py")
    entries = [f"{{backend: gymnax, task: 'mine.py:{name}'}}" for name in ("Walk", "Unscaled")]
    (tmp_path / "mix.yaml").write_text(f"env: [{', '.join(entries)}]")
    done = check("--config", tmp_path / "mix.yaml", "--only", "bounds", status=1)
    assert passed(done) == ["ok   bounds (Walk)"] and "FAIL bounds (Unscaled)" in done.stdout


def test_a_class_can_be_named_by_its_module(tmp_path, monkeypatch):
    (tmp_path / "checked_lab").mkdir()
    (tmp_path / "checked_lab" / "__init__.py").touch()
    shutil.copy(FILE, tmp_path / "checked_lab" / "walks.py")
    monkeypatch.syspath_prepend(tmp_path)
    assert passed(check("checked_lab.walks:Walk", "--only", "masks")) == ["ok   masks (Walk)"]


@pytest.mark.parametrize(
    "words",
    [
        "env.task=CartPole-v1",
        "--config pbt/sac_pendulum seed=3",
        *(
            pytest.param(words, marks=pytest.mark.slow)
            for words in (
                "env=gymnax/breakout",
                "env=gymnax/memory_chain",
                "env.task=2048 env.backend=pgx",
                "--config ppo/inverted_pendulum",
                f"{ROOT}/examples/knapsack.py:Knapsack",
            )
        ),
    ],
)
def test_shipped_tasks_pass(words):
    done = check(*words.split())
    assert ("own Box is too narrow" in done.stdout) == ("memory_chain" in words)
    masked = "2048" in words or "Knapsack" in words
    assert done.stdout.endswith("4 passed, 0 failed\n" if masked else "0 failed, 1 skipped\n")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "say what to check"),
        ([FILE], "name its class"),
        ([f"{FILE}:Wlak"], "Did you mean 'Walk'"),
        ([f"{FILE}:FourValues"], "step_env (line"),
        ([f"{FILE}:ShortMask"], "shape (2,)"),
        (["absent.py:Walk"], "absent.py"),
        (["env.task=CartPole-v9"], "env.backend"),
        (["env.task=CartPole-v9", "env.backend=gymnax"], "Did you mean 'CartPole-v1'"),
        ([f"{FILE}:Walk", "train.lr=1"], "has no effect"),
        ([f"{FILE}:Walk", "env.num_env=1"], "num_envs"),
        ([f"{FILE}:Walk", "seed=-1"], "seed"),
        ([f"{FILE}:Walk", "--only", "shapes"], "there is no check 'shapes'"),
        (["dqn", "--config", "dqn/cartpole", "--only", "masks"], "Remove it, or --config"),
        pytest.param([f"{FILE}:NoSuite"], "extends no suite's", marks=pytest.mark.slow),
    ],
)
def test_bad_input_is_refused(words, message):
    done = check(*words, status=2)
    assert message in done.stderr and not done.stdout
