"""Craftax's games, against Craftax's own `step`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import runs
from PIL import Image
from suite_runs import assert_resumes, build, ends, play, task_of

import scanrl

CLASSIC = "Craftax-Classic-Symbolic-v1"
SMALL = {"map_size": [16, 16]}
FUSE = """
import jax.numpy as jnp
from craftax.environment_base import spaces
from craftax.environment_base.environment_bases import EnvironmentAutoReset
from flax import struct

@struct.dataclass
class Params:
    max_timesteps: int = 3
    pay: float = 1.0

class Fuse(EnvironmentAutoReset):
    '''Action 1 ends it.'''
    default_params = Params()
    def action_space(self, params):
        return spaces.Discrete(2)
    def reset_env(self, key, params):
        return jnp.zeros(1), (0, False)
    def is_terminal(self, state, params):
        return state[1] | (state[0] >= params.max_timesteps)
    def step_env(self, key, state, action, params):
        state = state[0] + 1, action == 1
        done = self.is_terminal(state, params)
        return jnp.ones(1) * state[0], state, params.pay, done, {"score": 100.0 * done}
"""


@pytest.fixture
def fuse(tmp_path):
    (tmp_path / "fuse.py").write_text(FUSE)
    return f"{tmp_path}/fuse.py:Fuse"


@pytest.mark.parametrize(
    ("keys", "actions", "expected"),
    [
        ({}, [0, 0, 0, 0], "..C."),
        ({}, [0, 0, 1, 1], "..TT"),
        ({"max_episode_steps": 4}, [0, 0, 0, 0], "...C"),
        ({"max_episode_steps": 2}, [0, 0, 0, 0], ".C.C"),
        ({"init_params": {"max_timesteps": 2}}, [0, 0, 0, 0], ".C.C"),
    ],
)
def test_the_limit_is_a_cut_on_which_the_score_is_still_given(fuse, keys, actions, expected):
    steps, metrics = play(build("craftax", fuse, info={"score": "last"}, **keys), actions)
    assert ends(steps) == expected and metrics["episode_info/score"] == 100
    assert steps.next_obs.min() == 1  # the last observation is not the next episode's first


def test_parameters_are_drawn_for_each_episode(fuse):
    env = build("craftax", fuse, randomize={"pay": {"low": 2, "high": 3}})
    pay = np.array(play(env, [0] * 6)[0].reward).reshape(2, 3, 2)
    assert len(np.unique(pay)) == 4 and (pay == pay[:, :1]).all() and 2 <= pay.min() < pay.max() < 3


@pytest.mark.slow
def test_steps_are_craftaxs_own():
    from craftax.craftax_env import make_craftax_env_from_name

    task = task_of(build("craftax", CLASSIC, max_episode_steps=30, init_params={"day_length": 50}))
    suite = make_craftax_env_from_name(CLASSIC, auto_reset=False)
    params = suite.default_params.replace(max_timesteps=30, day_length=50)
    keys, step = jax.random.split(jax.random.key(0), 30), jax.jit(task.step)
    strong = jax.jit(lambda tree: jax.tree.map(lambda x: x.astype(x.dtype), tree))
    timestep = strong(jax.jit(task.reset)(keys[0]))
    for key in keys:  # action 5 pulls at the grass, which soon gives a sapling
        before = strong(timestep.state)
        obs, _, reward, done, info = suite.step(key, before, jnp.int32(5), params)
        timestep, *outcome = step(before, jnp.int32(5), key)
        runs.assert_close((timestep.obs, *outcome), (obs, reward, False, done, info))
    assert done and info["Achievements/collect_sapling"] == 100
    dying = before.replace(player_health=0 * before.player_health)
    assert step(dying, jnp.int32(0), key)[2:4] == (True, False)


@pytest.mark.slow
def test_pixels_load_quietly_and_write_nothing(capsys):
    from craftax.craftax_classic import constants

    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(constants, "save_compressed_pickle")
        env = build("craftax", "Craftax-Classic-Pixels-v1", env_kwargs=SMALL)
    first = jax.eval_shape(task_of(env).reset, jax.random.key(0))
    assert (first.obs.shape, first.state.map.shape) == ((63, 63, 3), (16, 16))
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("Craftax-Symbolic-AutoReset-v1", {}, "Use Craftax-Symbolic-v1"),
        (CLASSIC, {"env_kwargs": {"max_zombie": 1}}, "Did you mean 'max_zombies'"),
        (CLASSIC, {"env_kwargs": {"map_size": 16}}, r"like \(64, 64\)"),
        (CLASSIC, {"init_params": {"day_lenght": 1}}, "Did you mean 'day_length'"),
        (CLASSIC, {"init_params": {"max_timesteps": 0}}, "from 1 up"),
    ],
)
def test_what_cannot_run_is_refused(name, keys, message):
    with pytest.raises(scanrl.InputError, match=message):
        build("craftax", name, **keys)


@pytest.mark.slow
def test_a_run_resumes_and_is_drawn(tmp_path):
    run = assert_resumes(tmp_path, "craftax", CLASSIC, env_kwargs=SMALL)
    result = runs.scanrl_command("render", run, "--out", tmp_path / "a.gif")
    assert result.returncode == 0, result.stderr
    with Image.open(tmp_path / "a.gif") as gif:
        assert (gif.n_frames, gif.width) == (6, 288)
