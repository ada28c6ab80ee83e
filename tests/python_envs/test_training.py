"""Whole runs on Gymnasium's environments."""

import json
import shutil
import signal
import time

import jax.export
import numpy as np
import psutil
import pytest
from PIL import Image
from python_runs import FILE, gym
from runs import (
    QUIET,
    arrays,
    cli,
    command,
    finish,
    rows,
    same,
    scanrl_command,
    slow,
    start,
    summary,
    timeless,
    train,
)

import scanrl

FLAT = "policy.optim_cfg.anneal_lr=false"
LEARNING = ["policy.gamma=0.9", "env.num_envs=16", "train.batch_size=64", "train.lr=5e-3"]
LEARNING += ["train.max_epochs=250", "train.eval_interval=0", "policy.optim_cfg.anneal_lr=true"]
REPLAY = ["buffer.capacity=4096", "policy.updates_per_epoch=8", "policy.tau=0.2"]
KITS = {  # the tiny config, the file, and what makes it learn quickly
    "ppo": ("ppo", None, ["policy.normalize_obs=true"]),
    "ppo_rnn": ("ppo", "ppo_rnn", ["policy.normalize_obs=true"]),
    "dqn": ("dqn", None, [*REPLAY, "policy.target_period=16", "policy.n_step=3"]),
    "sac": ("sac", None, [*REPLAY, "policy={learn_temperature: false, entropy_coeff: 1e-3}"]),
}


@pytest.mark.parametrize("kit", ["ppo", *slow("ppo_rnn", "dqn", "sac")])
def test_a_cut_is_valued_from_its_true_last_observation(kit, tmp_path):
    """From the next episode's first, the value would be 8.1; and as a real end, 2.3."""
    config, file, settings = KITS[kit]
    offset = 50 if "ppo" in kit else 0
    task = gym("LopsidedRamp" if kit == "sac" else "Ramp", offset=offset)
    run = train(tmp_path / "run", config, *task, *LEARNING, *settings, file=file)
    policy, memory = scanrl.load_policy(run), None
    start, later = np.array([0.0, 0]) + offset, np.array([1.0, 0]) + offset
    if kit == "ppo_rnn":
        memory = policy.step(start, [False, True, True])[1]
    assert policy.value(later, memory=memory) == pytest.approx(10, abs=0.5)
    last = rows(run)[-1]
    assert (last["episode_return"], last["episode_length"], last["eval_return"]) == (4, 5, 4)


@pytest.mark.slow
@pytest.mark.parametrize("kit", ["ppo", "ppo_rnn", "sac"])
def test_the_best_action_is_reachable_in_lopsided_bounds(kit, tmp_path):
    config, file, settings = KITS[kit]
    run = train(tmp_path / "run", config, *gym("Aim", 1), *LEARNING, *settings, file=file)
    assert scanrl.load_policy(run).step([0.0, 0])[0][0] == pytest.approx(5, abs=0.3)


@pytest.mark.slow
def test_ppo_learns_several_masked_choices(tmp_path):
    run = train(tmp_path / "run", "ppo", *gym("Dials"), *LEARNING)
    assert rows(run)[-1]["eval_return"] == 4


@pytest.fixture(scope="module")
def unbroken(log_dir):
    return train(log_dir / "gym", "ppo", *gym("Drift", 13), FLAT, "num_seeds=3")


def test_a_resume_in_the_middle_of_episodes_is_exact(unbroken, tmp_path):
    words = [*gym("Drift", 13), FLAT, "num_seeds=3"]
    train(tmp_path / "run", "ppo", *words, "train.max_epochs=4")
    run = train(tmp_path / "run", "ppo", *words, "cluster.num_devices=1", resume=True)
    assert summary(run)["steps"] == summary(unbroken)["steps"]
    ours, theirs = arrays(run), arrays(unbroken)
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-3), *(
        {name: x for name, x in each.items() if name.startswith("agent")} for each in (ours, theirs)
    ))  # fmt: skip
    assert len({member["eval_return"] for member in summary(run)["members"]}) == 3


@pytest.mark.slow
@pytest.mark.parametrize("kit", ["ppo", "ppo_rnn", "dqn", "sac"])
def test_neither_a_resume_nor_workers_nor_evaluating_change_a_bit(kit, tmp_path):
    config, file, _ = KITS[kit]
    task = "Pendulum-v1" if kit == "sac" else "LunarLander-v3"
    words = ["env.backend=gymnasium", f"env.task={task}", FLAT]
    whole = train(tmp_path / "whole", config, *words, "train.eval_interval=0", file=file)
    train(tmp_path / "run", config, *words, "train.max_epochs=5", file=file)
    run = train(tmp_path / "run", config, *words, "env.num_workers=2", file=file, resume=True)
    assert all(same(arrays(run, name), arrays(whole, name)) for name in ("agent", "worker"))
    assert timeless(run)[-1] == timeless(whole)[-1]


@pytest.mark.slow
def test_one_that_does_not_repeat_itself_starts_new_episodes_and_says_so_once(tmp_path):
    words = [*gym("Forgetful", 13), "num_seeds=2"]
    train(tmp_path / "run", "ppo", *words, "train.max_epochs=4")
    result = cli(*command(tmp_path / "run", "ppo", *words, "--resume"))
    assert result.returncode == 0 and result.stderr.count("did not repeat") == 1
    assert {row["episode_length"] for row in rows(tmp_path / "run")} == {13, None}


def test_the_tools_work_from_a_stored_run(unbroken, tmp_path):
    result = scanrl_command("render", unbroken, "--out", tmp_path / "p.gif")
    assert result.returncode == 0, result.stderr
    with Image.open(tmp_path / "p.gif") as picture:
        picture.seek(2)
        assert picture.n_frames == 14 and picture.convert("L").getpixel((5, 5)) == pytest.approx(
            80, abs=8
        )
    assert scanrl_command("export", unbroken, "--out", tmp_path / "p.bin").returncode == 0
    exported, obs = jax.export.deserialize((tmp_path / "p.bin").read_bytes()), np.eye(2, dtype="f")
    assert same(exported.call(obs), scanrl.load_policy(unbroken)(obs))
    words = [
        f"env.task={FILE}:ShortOrLong",
        "env.max_episode_steps=100",
        "--episodes=400",
        "--json",
    ]
    assert json.loads(scanrl_command("eval", unbroken, *words).stdout)["mean"] == pytest.approx(
        50.5, abs=8
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        ["cluster.num_devices=2"],
        ["num_seeds=3", "cluster.num_devices=2"],
        ["sweep.lr=[1e-3, 1e-2]", "cluster.train_worker_num=2", "env.num_workers=2"],
        ["policy.rollout_mode=async", "cluster.num_devices=2"],
    ],
)
def test_no_environment_is_stepped_twice(layout, tmp_path):
    words = [*gym("Fragile", folder=tmp_path), "train.max_rollout_steps=128", "train.max_epochs=4"]
    run = train(tmp_path / "run", "ppo", *words, "train.eval_interval=0", *layout)
    members = len(summary(run)["members"])
    evaluated = 4 * 5 * (1 if members == 1 else 2)
    taken = sum(path.stat().st_size for path in tmp_path.glob("*.steps"))
    assert taken == 1 + members * (summary(run)["steps"] + evaluated)  # one is to validate it


@pytest.mark.slow
def test_pbt_resumes_exactly(tmp_path):
    def pbt(name, rounds):
        small = "{train: {max_rollout_steps: 8, batch_size: 16, eval_episodes: 2}}"
        words = [*gym("Drift", 13), "pop_size=2", "num_seeds=2", "workflow_steps_per_iter=2"]
        words += ["warmup_steps=0"]
        words += [f"target_workflow={small}", f"target_workflow.{FLAT}", f"num_iters={rounds}"]
        place = [f"log.log_dir={tmp_path}", f"log.name={name}"]
        return scanrl.train("pbt/ppo_cartpole", [*words, *QUIET, *place], resume=True)

    whole, _, run = pbt("whole", 5), pbt("run", 2), pbt("run", 5)
    assert same(arrays(run), arrays(whole)) and timeless(run) == timeless(whole)


def processes(folder):
    """Those that stepped an environment, or that one started, and are still running."""
    numbers = [int(path.stem) for kind in ("steps", "child") for path in folder.glob(f"*.{kind}")]
    running = (x for x in psutil.process_iter(["status"]) if x.pid in numbers)
    return [x for x in running if x.info["status"] != psutil.STATUS_ZOMBIE]


@pytest.mark.parametrize(
    ("how", "workers", "message"),
    [
        ("raise", 0, "KeyError: 'the rope broke'"),
        pytest.param("raise", 2, 'raise KeyError("the rope broke")', marks=pytest.mark.slow),
        pytest.param("die", 2, "died with status 7", marks=pytest.mark.slow),
        pytest.param("hang", 2, "has not answered in 5 s", marks=pytest.mark.slow),
    ],
)
def test_a_failure_ends_the_run_with_a_good_checkpoint(how, workers, message, tmp_path):
    (tmp_path / ".fail").write_text(how)
    words = [*gym("Fragile", 13, folder=tmp_path, after=45), "cluster.timeout_s=5"]
    words += ["train.eval_episodes=3"]  # which one instance plays, in fewer steps than that
    result = cli(*command(tmp_path / "run", "ppo", *words, f"env.num_workers={workers}"))
    assert result.returncode == 1 and message in result.stderr and "jax" not in result.stderr
    assert not processes(tmp_path)
    assert summary(tmp_path / "run")["steps"] == 5 * 32
    (tmp_path / ".fail").unlink()
    run = train(tmp_path / "run", "ppo", *words, resume=True)
    whole = train(tmp_path / "whole", "ppo", *words)
    assert same(arrays(run), arrays(whole)) and timeless(run) == timeless(whole)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_no_worker_outlives_a_run_that_is_stopped(number, tmp_path):
    words = [*gym("Fragile", folder=tmp_path), "env.num_workers=2", "train.max_epochs=1000000"]
    process = start("-m", "scanrl", *command(tmp_path / "run", "ppo", *words))
    while len(processes(tmp_path)) < 3:
        assert process.poll() is None, process.communicate()[1]
        time.sleep(0.05)
    for each in processes(tmp_path) if number == signal.SIGTERM else [process]:  # as Slurm does
        each.send_signal(number)
    assert finish(process).returncode == (143 if number == signal.SIGTERM else -9)
    assert not psutil.wait_procs(processes(tmp_path), 5)[1] or not processes(tmp_path)


@pytest.mark.slow
def test_a_registered_task_and_a_wrapper_of_the_users_are_stored_with_the_run(tmp_path):
    (lab := tmp_path / "project" / "lab").mkdir(parents=True)
    shutil.copy(FILE, lab / "tasks.py")
    (lab / "__init__.py").write_text(
        "import gymnasium\n"
        "gymnasium.register('Lab/Clock-v0', 'lab.tasks:Clock', max_episode_steps=4)\n"
    )
    (lab.parent / "extra.py").write_text(FILE.read_text())
    words = ["env.backend=gymnasium", "env.task=lab:Lab/Clock-v0", "env.wrappers=[extra:Bonus]"]
    words += ["env.max_episode_steps=null", "env.num_workers=1"]
    result = cli(*command(tmp_path / "run", "ppo", *words), cwd=lab.parent)
    assert result.returncode == 0, result.stderr
    shutil.rmtree(lab.parent)
    result = cli("eval", tmp_path / "run", "--episodes=2", "--json", cwd=tmp_path)
    assert json.loads(result.stdout or "{}").get("returns") == [44, 44], result.stderr


@pytest.mark.parametrize(
    ("task", "failed"),
    [
        (gym("Ramp"), None),
        (gym("Dials"), None),
        (gym("Forgetful"), "repeatability"),
        (gym("Odd", how="nan", at=3), "bounds"),
        (gym("Odd", how="dead end"), "masks"),
    ],
)
def test_check_plays_them(task, failed):
    result = scanrl_command("check", task[1].partition("=")[2], *task[2:])
    failures = [line for line in result.stdout.splitlines() if line.lower().startswith("fail")]
    assert result.returncode == bool(failed), result.stdout + result.stderr
    assert len(failures) == bool(failed) and all(failed in line for line in failures)


@pytest.mark.slow
def test_an_atari_run_leaves_no_emulator_to_report_itself_as_a_leak(tmp_path):
    small = ["env.num_envs=2", "env.max_episode_steps=10", "train.eval_episodes=1"]
    budget = ["train.max_rollout_steps=4", "train.batch_size=8", "train.total_timesteps=8"]
    done = cli("train", "--config", "ppo/pong", *small, *budget, cwd=tmp_path)
    drawn = cli("render", done.stdout.splitlines()[-1], cwd=tmp_path)
    for each in (done, drawn):
        assert each.returncode == 0 and "leak" not in each.stderr.replace(str(tmp_path), "")
