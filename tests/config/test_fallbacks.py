"""Checks that the harness makes only for algorithm files that have no `needs`."""

import shutil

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
