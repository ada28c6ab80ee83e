"""Playground's tasks on MuJoCo Warp, against the JAX physics."""

from pathlib import Path
from unittest import mock

import av
import jax
import numpy as np
import pytest
import runs
import yaml
from policy_runs import tool
from suite_runs import assert_resumes, build, chosen, play

import scanrl

pytestmark = pytest.mark.slow
BAR = f"{Path(__file__).with_name('playground_tasks.py')}:Bar"
KEYS = {"randomize": {"body_mass.bar": {"scale": {"low": 0.5, "high": 2}}}, "num_envs": 4}
WARP = KEYS | {"env_kwargs": {"impl": "warp"}}


def test_it_agrees_with_jax_while_environments_restart_apart():
    ours, theirs = (
        play(build("playground", BAR, max_episode_steps=6, **keys), [[1.0]] * 14)
        for keys in (WARP, KEYS)
    )
    ends = np.asarray(ours[0].terminated)
    assert (ends.any(axis=1) & ~ends.all(axis=1)).any() and runs.same(ends, theirs[0].terminated)
    assert len(np.unique(ours[0].obs[..., -1])) > 8  # masses
    assert ours[0].next_obs[..., 5].min() > -0.5  # the floor has stopped its fall
    np.testing.assert_allclose(ours[0].next_obs, theirs[0].next_obs, atol=2e-3)
    assert ours[1]["overflows"] == 0


def test_seeds_train_resume_export_and_are_filmed(tmp_path):
    run = assert_resumes(tmp_path, "playground", BAR, 2, "num_seeds=4", **WARP)
    assert yaml.safe_load((run / "config.yaml").read_text())["env"]["env_kwargs"]["impl"] == "warp"
    assert len({x["eval_return"] for x in runs.summary(run)["members"]}) == 4
    tool("export", run, "--out", tmp_path / "a.jax")
    obs, exported = np.ones((1, 7), "f4"), jax.export.deserialize((tmp_path / "a.jax").read_bytes())
    runs.assert_close(exported.call(obs), scanrl.load_policy(run)(obs))

    def red(camera):
        with mock.patch("mujoco.Renderer", side_effect=RuntimeError, create=True):
            tool("render", run, "--out", tmp_path / "a.mp4", "--camera", camera, "--size", "96x80")
        with av.open(tmp_path / "a.mp4") as video:
            picture = next(video.decode(video=0)).to_ndarray(format="rgb24").astype(int)
        assert picture.shape == (80, 96, 3)
        return (picture[..., 0] > picture[..., 1] + 50).sum()

    assert red("near") > 4 * red("far") > 0
    with pytest.raises(scanrl.InputError, match="Did you mean 'near'"):
        red("neer")
    with pytest.raises(scanrl.ScanrlError, match="too few slots"):
        tool("eval", run, "env.env_kwargs.naconmax=2", "--episodes", 4)


def test_too_few_contact_slots_stop_the_run(tmp_path):
    words = chosen("playground", BAR, env_kwargs={"impl": "warp", "naconmax": 2})
    with pytest.raises(scanrl.ScanrlError, match=r"Raise env.env_kwargs.naconmax.* \(2 now\)"):
        runs.train(tmp_path / "run", "ppo", *words, "train.eval_interval=0")
