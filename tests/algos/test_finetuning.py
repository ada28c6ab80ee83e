"""SAC, TD3 and FlashSAC from an actor alone, and PPO's adaptive learning rate."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from runs import CONTINUOUS, PPO, QUIET, rows, same, scanrl_command, train

import scanrl


@pytest.mark.parametrize("name", CONTINUOUS)
def test_the_actor_waits_for_new_critics_only_after_a_start_from_an_actor(name):
    def shares(*words):
        """Epoch 124 is the last of the 1,000 first steps, and an epoch has 8 updates."""
        cfg, _ = scanrl.build(f"{name}/pendulum", words)
        epochs = 124 + jnp.array([0, 625, 3125, 6875, 9999])
        return np.broadcast_to(scanrl.load_algorithm(name).actor_share(cfg, epochs), 5).tolist()

    alone = "train.init_from={run: old, only: [actor]}"
    assert shares(alone) == pytest.approx([0, 0, 0.4, 1, 1])
    assert shares("policy.critic_warmup=2000") == pytest.approx([0, 0.15, 1, 1, 1])
    assert shares() == shares("train.init_from=old") == [1] * 5
    assert shares(alone, "policy.critic_warmup=0") == [1] * 5


@pytest.mark.parametrize("name", CONTINUOUS)
def test_a_trained_actor_acts_at_random_only_now_and_then(name):
    def chances(*words):
        many = "env.num_envs=10000", "train.total_timesteps=800000", "buffer.capacity=100000"
        cfg, env = scanrl.build(f"{name}/pendulum", [*many, *words])
        is_random = partial(scanrl.load_algorithm(name).acts_at_random, cfg, env, jax.random.key(0))
        return [float(np.mean(is_random(jnp.int32(epoch)))) for epoch in (0, 1, 7)]

    assert chances() == [1, 0, 0]
    warm_up = "policy={critic_warmup: 4, warmup_epsilon: 0.5}"  # an epoch has 8 updates
    assert chances(warm_up) == pytest.approx([0.5, 0.45, 0], abs=0.02)
    with pytest.raises(scanrl.InputError, match="warmup_epsilon: has no effect"):
        chances("policy.warmup_epsilon=0.5")


@pytest.mark.slow
@pytest.mark.parametrize("name", CONTINUOUS)
def test_while_the_critics_learn_the_policy_stays(name, tmp_path):
    words = ["policy.normalize_obs=true"] * (name != "flashsac")
    source = train(tmp_path / "source", name, *words)
    run = train(tmp_path / "run", name, *words, f"train.init_from={{run: {source}, only: [actor]}}")
    obs = np.random.default_rng(0).normal(size=(20, 3))
    before, after = scanrl.load_policy(source), scanrl.load_policy(run)
    np.testing.assert_allclose(after(obs), before(obs), atol=1e-5)
    assert rows(run)[-1]["critic_loss"] > rows(run)[-1]["actor_lr"] == 0


@pytest.mark.slow
def test_sac_keeps_an_offline_policy(tmp_path, optimised):
    """Random play scores about -1,250, so a quarter of the way there is about -440."""
    place, data = [*QUIET, f"log.log_dir={tmp_path}"], tmp_path / "play.npz"
    source = scanrl.train("sac/pendulum", place)
    scanrl_command("collect", source, "--steps", 10_000, "--sample", "--out", data)
    place += [f"train.dataset={data}"]
    pupil = scanrl.train("offline/pendulum", [*place, "train.total_timesteps=10000"])
    words = [f"train.init_from.run={pupil}", "train.total_timesteps=14000"]
    run = scanrl.train("sac/pendulum_finetune", [*place, *words, "train.eval_interval=25"])
    assert min(row["eval_return"] for row in rows(run) if "eval_return" in row) > -440
    assert not same(*(scanrl.load_policy(x).agent.actor.params for x in (pupil, run)))


def test_the_rate_follows_the_kl_within_its_bounds():
    def adapted(lr, kl, epoch=0, anneal=False):
        options = f"policy.optim_cfg={{target_kl: 0.01, anneal_lr: {anneal}}}"
        cfg, _ = scanrl.build(PPO, [options, "train.max_epochs=10"])
        return scanrl.load_algorithm("ppo").adapted_rate(cfg, *map(jnp.array, (lr, kl, epoch)))

    found = adapted(3e-3, [0, 0.004, 0.006, 0.019, 0.021])
    np.testing.assert_allclose(found, [4.5e-3, 4.5e-3, 3e-3, 3e-3, 2e-3], rtol=1e-6)
    np.testing.assert_allclose(adapted([9e-3, 1.2e-5], [0, 1]), [1e-2, 1e-5], rtol=1e-6)
    np.testing.assert_allclose(adapted(9e-3, 0, [5, 10, 20], True), [5e-3, 0, 0], rtol=1e-6)
    with pytest.raises(scanrl.InputError, match=r"train\.lr: target_kl keeps it from"):
        scanrl.build(PPO, ["policy.optim_cfg.target_kl=0.01", "train.lr=0"])


@pytest.mark.slow
def test_ppo_holds_its_target_kl_and_starts_from_a_run_without_one(tmp_path):
    plain = train(tmp_path / "plain", "ppo")
    words = ["sweep={target_kl: [1e-4, 3e-3]}", "policy.optim_cfg={target_kl: 1, anneal_lr: false}"]
    words += [f"train.init_from={plain}", "cluster.train_worker_num=2", "train.max_epochs=40"]
    run = train(tmp_path / "run", "ppo", *words)
    for member, target in enumerate([1e-4, 3e-3]):
        held = np.mean([row["approx_kl"] for row in rows(run)[20:] if row["member"] == member])
        assert target / 3 < held < 3 * target
    assert rows(train(tmp_path / "back", "ppo", f"train.init_from={run}"))[0]["lr"] > 0
