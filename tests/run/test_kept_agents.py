"""`train.keep_interval`, choosing a kept agent, and sampling from a loaded policy."""

import shutil

import jax
import numpy as np
import pytest
import runs
from pbt_runs import evolve
from policy_runs import tool

import scanrl

KEY = jax.random.key(0)
WORDS = ["num_seeds=2", "policy.optim_cfg.anneal_lr=false", "train.keep_interval=3"]
OBS = np.random.default_rng(0).normal(size=(50, 4)).astype(np.float32)


def kept(folder):
    return sorted(int(path.name) for path in (folder / "kept").iterdir())


def agent(run, *member, **which):
    return scanrl.load_policy(run, *member, **which).agent._asdict()


@pytest.fixture(scope="module")
def whole(log_dir):
    return runs.train(log_dir / "kept", "ppo", *WORDS, "train.max_epochs=10")


@pytest.fixture(scope="module")
def short(log_dir):
    return runs.train(log_dir / "unkept", "ppo", *WORDS[:2], "train.max_epochs=6")


def test_a_kept_agent_is_the_last_one_of_a_run_that_ends_there(whole, short):
    assert kept(whole / "checkpoints") == [3, 6, 9]
    for member in (0, 1):
        assert runs.same(agent(whole, member, checkpoint=6), agent(short, member))
    assert runs.same(agent(whole, checkpoint=10), agent(whole))
    assert "worker" not in (whole / "checkpoints" / "kept" / "3" / "_METADATA").read_text()


def test_the_commands_and_a_new_run_take_a_kept_agent(whole, short, tmp_path):
    def returns(*words):
        done = runs.scanrl_command("eval", *words, "--member", 1, "--episodes", 8, "--json")
        return runs.strict_json(done.stdout)["returns"]

    assert returns(whole, "--checkpoint", 6) == returns(short)
    tool("export", whole, "--member", 1, "--checkpoint", 6, "--out", tmp_path / "a.jax")
    exported = jax.export.deserialize(bytearray((tmp_path / "a.jax").read_bytes()))
    assert runs.same(exported.call(OBS), scanrl.load_policy(short, 1)(OBS))

    source = f"train.init_from={{run: {whole}, member: 1, checkpoint: 6}}"
    run = runs.train(tmp_path / "run", "ppo", *WORDS[:2], source, "train.lr=0")
    assert runs.same(agent(run)["params"], agent(short, 1)["params"])
    assert runs.summary(run)["init_from"]["step"] == runs.summary(short)["steps"]


def test_a_resume_keeps_the_earlier_agents_and_makes_the_later_ones_again(whole, tmp_path):
    words = [*WORDS, "train.save_interval=4", f"train.save_dir={tmp_path / 'saved'}"]
    run = runs.train(tmp_path / "run", "ppo", *words, "train.max_epochs=7")
    shutil.rmtree(tmp_path / "saved" / "run" / "7")  # as if it was killed after epoch 6
    copy = shutil.copytree(run, tmp_path / "copy")
    runs.train(copy, "ppo", *words, "train.max_epochs=10", resume=True)
    assert kept(tmp_path / "saved" / "run") == [3, 6]
    for epoch in (3, 6, 9):
        assert runs.same(agent(copy, 1, checkpoint=epoch), agent(whole, 1, checkpoint=epoch))


@pytest.mark.slow
def test_pbt_keeps_its_members_at_the_end_of_a_round(tmp_path):
    run = evolve(tmp_path / "run", "ppo", "target_workflow.train.keep_interval=5")
    assert kept(run / "checkpoints") == [6, 12]
    assert runs.same(agent(run, 2, checkpoint=12), agent(run, 2))
    assert not runs.same(agent(run, 2, checkpoint=6), agent(run, 2))


def test_an_agent_that_was_not_kept_or_is_damaged_is_refused(whole, short, tmp_path):
    with pytest.raises(scanrl.InputError, match=r"no agent of epoch 4\. Choose from 3, 6, 9"):
        agent(whole, checkpoint=4)
    with pytest.raises(scanrl.InputError, match=r"train\.keep_interval"):
        agent(short, checkpoint=3)
    copy = shutil.copytree(whole, tmp_path / "copy")
    (copy / "checkpoints" / "kept" / "3" / "_METADATA").write_text("{}")
    with pytest.raises(scanrl.InputError, match="is damaged"):
        agent(copy, checkpoint=3)


def test_a_policy_samples_with_a_key(whole):
    policy, obs = scanrl.load_policy(whole), np.zeros((3000, 4), np.float32)
    actions = policy(obs, key=KEY)
    assert actions.mean() == pytest.approx(0.5, abs=0.05)  # it has hardly trained
    assert runs.same(actions, policy(obs, key=jax.random.PRNGKey(0)))
    assert not runs.same(actions, policy(obs, key=jax.random.key(1)))
    each = jax.vmap(lambda key: policy(obs[0], key=key))(jax.random.split(KEY, 20))
    assert set(each.tolist()) == {0, 1} and len(set(policy(obs).tolist())) == 1
    with pytest.raises(scanrl.InputError, match="Give one key"):
        policy(obs, key=0)


def test_a_file_that_ignores_the_key_cannot_be_sampled(whole, tmp_path):
    copy = shutil.copytree(whole, tmp_path / "copy")
    greedy = ("policy.mode() if key is None else policy.sample(key)", "policy.mode()")
    runs.edited(copy, copy / "algorithm.py", greedy, name="algorithm.py")
    with pytest.raises(scanrl.InputError, match="cannot be sampled"):
        scanrl.load_policy(copy)(OBS, key=KEY)
