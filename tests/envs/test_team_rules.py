"""The rewards, ends, limits and masks of teams, in each suite that has them."""

import dataclasses
import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import runs
from suite_runs import chosen, play

import scanrl
from scanrl._core.env.env import vector_envs_of
from scanrl._tasks.checked import CheckedVectorEnv
from scanrl._tasks.validation import Stored, Validator

HERE = Path(__file__).parent
FILES = {
    "jaxmarl": HERE / "jaxmarl_tasks.py",
    "jumanji": HERE / "jumanji_tasks.py",
    "custom": HERE.parent / "team_tasks.py",
}


def build(suite, task, **keys):
    config, small = runs.TINY["mappo"]
    return scanrl.build(config, [*small, *chosen(suite, task, **keys)])[1]


def own(suite, name, **keys):
    return build(suite, f"{FILES[suite]}:{name}", **keys)


def ends(steps, agent=0):
    """One agent's steps as text: T for a real end, C for a cut, and . for neither."""
    pairs = zip(steps.terminated[:, 0, agent], steps.truncated[:, 0, agent], strict=True)
    return "".join("T" if terminated else "C" if cut else "." for terminated, cut in pairs)


@pytest.mark.parametrize(
    ("name", "keys", "stops", "expected"),
    [
        ("Walk", {}, "000001", "..C..T"),  # the second end is real, and on the last step
        ("Walk", {"env_kwargs": {"max_steps": 1}}, "01", "CT"),
        ("Walk", {"max_episode_steps": 2}, "0001", ".C.T"),
        ("Late", {}, "00000001", "...C...T"),
        ("Late", {"max_episode_steps": 3}, "000", "..C"),
        ("Holding", {"max_episode_steps": 5}, "0000000001", "....C....T"),
        ("Countdown", {}, "00001", "..C.T"),
        ("Constant", {}, "00001", "..C.T"),
        ("Unenforced", {}, "00001", "..C.T"),
    ],
)
def test_jaxmarls_time_limit_cuts_and_a_real_end_does_not(name, keys, stops, expected):
    steps, _ = play(own("jaxmarl", name, **keys), [[int(stop), 0] for stop in stops])
    assert ends(steps) == ends(steps, 1) == expected


@pytest.mark.parametrize("name", ["Benched", "BenchedSMAX"])
def test_jaxmarls_agent_that_is_flagged_done_is_still_paid(name):
    steps, metrics = play(own("jaxmarl", name), [[0, 0]] * 3)
    assert ends(steps) == ends(steps, 1) == "..C"
    assert (steps.reward == 1).all() and metrics["episode_return"] == 3


@pytest.mark.parametrize(
    ("name", "kwargs", "expected"),
    [
        ("Knobs", {"form": "flat"}, [1, 0, 0, 1, 1]),
        ("Knobs", {"form": "parts"}, [1, 0, 0, 1, 1]),
        ("Legal", {}, [1, 0]),
    ],
)
def test_jaxmarls_mask_is_read_in_each_form(name, kwargs, expected):
    first = jax.jit(own("jaxmarl", name, env_kwargs=kwargs).reset)(jax.random.key(0))
    assert first.mask[0].tolist() == [expected] * 2


def test_a_mask_that_fits_no_action_is_refused_unless_it_is_a_stub():
    assert jax.eval_shape(own("jaxmarl", "Stub").reset, jax.random.key(0)).mask is None
    with pytest.raises(scanrl.InputError, match=r"mask has parts of sizes \[3\]"):
        own("jaxmarl", "Knobs", env_kwargs={"form": "short"})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "kwargs", "shape", "actions"),
    [
        ("HeuristicEnemySMAX", {"scenario": "3m", "unit_type_health": [9.0] * 6}, (3, 75), 8),
        (f"{FILES['jaxmarl']}:Battle", {"scenario": "3m"}, (3, 75), 8),
        ("overcooked", {"layout": "coord_ring"}, (2, 5, 5, 26), 6),
        (f"{FILES['jaxmarl']}:Kitchen", {"layout": "coord_ring"}, (2, 5, 5, 26), 6),
        ("jaxnav", {"act_type": "Discrete"}, (2, 205), 15),
        ("MPE_simple_v3", {"rad": [0.1, 0.2]}, (1, 4), 5),
    ],
)
def test_env_kwargs_are_given_as_jaxmarl_wants_them(task, kwargs, shape, actions, capsys):
    env = build("jaxmarl", task, env_kwargs=kwargs)
    assert jax.eval_shape(env.reset, jax.random.key(0)).obs.shape[1:] == shape
    assert env.num_actions == actions and not capsys.readouterr().out


@pytest.mark.parametrize(
    ("task", "kwargs", "message"),
    [
        ("SMAX", {"scenario": "3s5"}, "Did you mean '3s5z'"),
        ("overcooked", {"layout": "cramped"}, "Did you mean 'cramped_room'"),
        ("MPE_simple_spread_v3", {"num_agent": 5}, "has no 'num_agent'. Did you mean 'num_agents'"),
        ("HeuristicEnemySMAX", {"num_alies": 5}, "Did you mean 'num_allies'"),
    ],
)
def test_env_kwargs_that_jaxmarl_lacks_are_refused(task, kwargs, message):
    with pytest.raises(scanrl.InputError, match=message):
        build("jaxmarl", task, env_kwargs=kwargs)


def test_jaxmarls_agents_of_one_name_are_roles_of_their_own_if_their_spaces_differ():
    env = own("jaxmarl", "Uneven")
    steps, _ = play(env, [[0, 2], [1, 0]])
    assert env.roles.names == ("agent_0", "agent_1") and ends(steps) == ".T"
    assert steps.mask[0, 0].tolist() == [[1, 1, 0], [1, 1, 1]]


@pytest.mark.slow
def test_smax_is_won_where_jaxmarl_pays_its_bonus():
    """The scripted enemies walk into range and do not shoot. The allies shoot, or stand still."""
    kwargs = {"scenario": "3m", "enemy_shoots": False}
    env = build("jaxmarl", "HeuristicEnemySMAX", env_kwargs=kwargs, info={"won": "last"})

    def step(envs, key):
        last_legal = env.num_actions - 1 - envs.mask[..., ::-1].argmax(axis=-1)
        action = jnp.where(jnp.arange(env.num_envs)[:, None] % 2, last_legal, 4)
        envs, transition = env.step(envs, action, key)
        return envs, (env.info(envs)["won"], transition.reward[:, 0] >= 1)

    keys = jax.random.split(jax.random.key(0), 60)
    won, paid = jax.jit(lambda: jax.lax.scan(step, env.reset(keys[0]), keys)[1])()
    assert (won == paid).all() and won[:, 1::2].any() and not won[:, ::2].any()


@pytest.mark.parametrize("name", ["Matching", "Blocked"])
def test_jumanjis_team_is_known_by_its_rewards_and_ends_together(name):
    steps, metrics = play(own("jumanji", name), [[1, 2]] * 2)
    assert steps.reward[:, 0].tolist() == [[1, 2]] * 2 and metrics["episode_return"] == 3
    assert ends(steps) == ends(steps, 1) == ".C"


def test_a_tasks_truncation_cuts_only_its_own_agent():
    steps, metrics = play(own("custom", "Watch", info={"time": "last"}), [[0, 0]] * 4)
    assert (ends(steps), ends(steps, 1)) == ("CCCC", "..T.")
    assert steps.reward[:, 0].tolist() == [[1, 1], [0, 1], [0, 1], [1, 1]]
    assert (metrics["episode_return"], metrics["episode_length"]) == (2, 3)
    assert metrics["episode_info/time"] == 3
    with pytest.raises(scanrl.InputError, match=r"truncated of shape \(3,\)"):
        own("custom", "Watch", env_kwargs={"flags": 3})


@pytest.mark.parametrize(
    ("blind", "episode_return", "length"), [([3, 9], 5, 4), ([2, 4], 5, 4), ([9, 3], 3, 3)]
)
def test_only_a_live_agents_nan_cuts_the_episode(blind, episode_return, length):
    steps, metrics = play(own("custom", "Fading", env_kwargs={"blind": blind}), [[0, 0]] * 4)
    assert (metrics["episode_return"], metrics["episode_length"]) == (episode_return, length)
    assert np.isfinite(steps.next_obs).all()


def test_in_a_run_of_release_0_3_a_finished_agents_nan_still_cuts_the_episode():
    new = vector_envs_of(own("custom", "Fading", env_kwargs={"blind": [2, 9]}))[0]
    stored = Stored(dataclasses.replace(new.task.spaces, revision=1), False, Validator)
    for vector, is_cut in (new, False), (CheckedVectorEnv("a", new.task.inner, 1, stored), True):
        now, step = vector.reset(key := jax.random.key(0), 1), jax.jit(vector.step)
        action = np.zeros((1, 2), "int32")
        assert step(step(now, action, key).timestep, action, key).broken == is_cut


@pytest.mark.parametrize("name", runs.slow("format2_teams", "format2_mpe"))
def test_a_run_of_release_0_3_goes_on_as_it_did_under_that_release(name, tmp_path):
    """`continued.json` is the last row that release 0.3 logged when it resumed the run."""
    run = shutil.copytree(runs.ROOT / "tests" / "fixtures" / name, tmp_path / name)
    expected = json.loads((run / "continued.json").read_text())
    scanrl.train(
        run / "config.yaml", [f"log.log_dir={tmp_path}", "train.max_epochs=4"], resume=True
    )
    last = runs.rows(run)[-1]
    for column, value in expected.items():
        np.testing.assert_allclose(last[column], value, rtol=1e-4, atol=1e-5, err_msg=column)
