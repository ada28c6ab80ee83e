"""`scanrl check FILE.py --config C`: the contract, on a config's own task."""

import pytest
from runs import ROOT, edited, scanrl_command, slow

HER = ROOT / "examples" / "her_dqn.py"
SYNC = "policy.rollout_mode=sync"
# An epoch of one step, with a warm-up of many epochs and the same start in every episode.
SPARSE = ["--config", "dqn/cartpole", "env.task=DeepSea-bsuite", "policy.learning_starts=40"]
ONE_STEP = [SYNC, "env.num_envs=1", "train.max_rollout_steps=1", "policy.updates_per_epoch=1"]


def check(*words):
    done = scanrl_command("check", *words)
    return done.returncode, done.stdout + done.stderr * (done.returncode == 2)


@pytest.mark.slow
def test_a_file_that_the_probes_do_not_fit_is_checked_on_its_own_task():
    status, out = check(HER)
    assert status == 2 and "has no goals" in out and "--config" in out
    status, out = check(HER, SYNC, "--config", HER.with_suffix(".yaml"))
    assert status == 0 and "ok   replicas (BitFlip)" in out and out.endswith("6 passed, 0 failed\n")


def test_a_long_warm_up_and_a_fixed_start_are_no_faults():
    status, out = check("dqn", *ONE_STEP, *SPARSE, "--only", "members", "keys", "replicas")
    assert status == 0 and "skip replicas (DeepSea-bsuite): env.num_envs is odd" in out, out
    assert out.endswith("2 passed, 0 failed, 1 skipped\n")


@pytest.mark.slow
def test_a_fault_after_the_warm_up_is_caught(tmp_path):
    file = edited(tmp_path, "dqn", ("scanrl.device_mean(grads)", "grads"))
    status, out = check(file, SYNC, "--config", "dqn/cartpole", "--only", "replicas")
    assert status == 1 and "device_mean" in out, out


@pytest.mark.parametrize(
    "config",
    slow("ppo/pendulum", "mappo/simple_spread", "alphazero/tic_tac_toe", "dqn/lunarlander"),
)
def test_every_kind_of_task_can_be_traced(config):
    status, out = check(config.partition("/")[0], "--config", config, "--only", "shapes")
    assert status == 0, out
