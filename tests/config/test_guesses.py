"""Checks that the harness makes only for algorithm files that have no `needs`."""

import shutil

import jax
import pytest
from runs import RELEASED, ROOT, printed_config

import scanrl

NEEDS = "\n\ndef needs(cfg):\n    return scanrl.Needs()\n"
CASES = [
    ("ppo", "train.batch_size=1", "makes every advantage 0"),
    ("ppo_rnn", "train.batch_size=1 train.max_rollout_steps=1", "makes every advantage 0"),
    ("dqn", "buffer.capacity=500", "below policy.learning_starts"),
    ("ppo", "policy.model_cfg.encoder=cnn", "cnn needs an observation"),
]


@pytest.mark.parametrize(("name", "overrides", "message"), CASES)
def test_only_a_file_without_needs_is_guessed_at(name, overrides, message, ppo, write):
    with pytest.raises(ValueError, match=message):
        scanrl.build(ppo, overrides.split(), algorithm=RELEASED / f"{name}.py")
    newer = write("newer.py", ((RELEASED / f"{name}.py").read_text() + NEEDS).encode())
    cfg, _ = scanrl.build(ppo, overrides.split(), algorithm=newer)
    assert cfg.steps_per_epoch


def test_a_batch_of_one_is_fine_without_normalising(ppo):
    words = [f"policy.type={RELEASED / 'ppo.py'}", "policy.normalize_advantage=false"]
    assert printed_config(ppo, *words, "train.batch_size=1")["train"]["batch_size"] == 1


def test_a_stored_run_with_a_batch_of_one_is_not_refused(tmp_path, refusal):
    run = shutil.copytree(ROOT / "tests/fixtures/format1_pbt", tmp_path / "moved")
    config = run / "config.yaml"
    config.write_text(config.read_text().replace("batch_size: 16", "batch_size: 1"))
    assert printed_config(run)["target_workflow"]["train"]["batch_size"] == 1
    place = f"log.log_dir={tmp_path}"
    assert printed_config(run, place, "log.name=moved", "num_iters=3")["num_iters"] == 3
    assert "makes every advantage 0" in refusal(run, [place, "log.name=fresh"])


def test_todays_file_does_not_stop_a_resume_with_a_batch_of_one(tmp_path, refusal):
    run = shutil.copytree(ROOT / "tests/fixtures/format1_pbt", tmp_path / "old")
    text = (run / "config.yaml").read_text().replace("batch_size: 16", "batch_size: 1")
    (run / "config.yaml").write_text(text)
    shutil.copy(RELEASED / "ppo.py", run / "algorithm.py")
    shutil.copy(RELEASED / "pbt.py", run / "workflow.py")
    first = tmp_path / "first.yaml"
    first.write_text(text.replace("algorithm.py", "ppo").replace("workflow.py", "pbt"))
    place = [f"log.log_dir={tmp_path}", "log.name=old"]
    assert "train.batch_size" in refusal(first, place)
    kept = printed_config(first, *place, "--resume")["target_workflow"]["policy"]["type"]
    assert kept == str(run / "algorithm.py")


PICTURE = """\
import jax.numpy as jnp
from gymnax.environments import spaces
from gymnax.environments.classic_control import CartPole


class Picture(CartPole):
    def get_obs(self, state, params=None, key=None):
        return jnp.zeros(SHAPE)

    def observation_space(self, params):
        return spaces.Box(0, 1, SHAPE)
"""


@pytest.mark.parametrize("algorithm", ["ppo", RELEASED / "ppo.py"], ids=["shipped", "released"])
def test_an_image_with_its_channels_first(algorithm, ppo, write, caplog):
    def build(*shape):
        task = write(f"picture{shape[0]}.py", PICTURE.replace("SHAPE", str(shape)))
        words = [f"env.task={task}:Picture", "policy.model_cfg.encoder=cnn"]
        (cfg, env), key = scanrl.build(ppo, words, algorithm=algorithm), jax.random.key(0)
        jax.eval_shape(lambda: scanrl.load_algorithm(algorithm).init(cfg, env, key, key))

    with pytest.raises(
        scanrl.InputError, match=r"\[1, 6, 6\].*\[height, width, channels\].*put them last"
    ):
        build(1, 6, 6)
    build(6, 6, 3)
    assert "put them last" not in caplog.text
    build(3, 6, 6)
    assert "[3, 6, 6]. If the channels come first" in caplog.text
