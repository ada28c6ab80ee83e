"""`*` in the names of `env.info`."""

import json

import pytest
from runs import PPO, rows, scanrl_command, train

import scanrl

TASKS = """
import gymnasium, jax.numpy as jnp, numpy as np, scanrl

INFO = {"reward": {"a": 1.0, "b[0]": 2.0, "many": np.ones(3)}, "reward/c": 3.0, "rewards": 9.0}

class InJax(scanrl.Task):
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, key):
        return 0, jnp.zeros(1)

    def step(self, state, action, key):
        return 0, jnp.zeros(1), 1.0, False, False, INFO

class InPython(gymnasium.Env):
    action_space = gymnasium.spaces.Discrete(2)
    observation_space = gymnasium.spaces.Box(0, 1, (1,))

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, "f4"), {}

    def step(self, action):
        return np.zeros(1, "f4"), 1.0, False, False, INFO | {"reward/text": "none"}
"""


@pytest.fixture(params=["custom", "gymnasium"])
def task(request, tmp_path):
    (tmp_path / "terms.py").write_text(TASKS)
    name = "InJax" if request.param == "custom" else "InPython"
    words = [f"env.backend={request.param}", f"env.task={tmp_path / 'terms.py'}:{name}"]
    return [*words, "env.max_episode_steps=4"]


def test_a_wildcard_names_each_number_that_it_matches(task):
    def names(info):
        return set(scanrl.build(PPO, [*task, f"env.info={info}"])[1].info_names)

    assert names("{reward/*: sum}") == {"reward/a", "reward/b[0]", "reward/c"}
    assert names("{'*[0]': sum, rewards: max}") == {"reward/b[0]", "rewards"}
    with pytest.raises(scanrl.InputError, match=r"cost/\*"):
        names("{cost/*: sum}")


@pytest.mark.slow
def test_each_match_is_logged_and_a_whole_name_keeps_its_own_rule(task, tmp_path):
    words = ["env.info={reward/c: last, reward/*: max, rew*/*: sum}", "env.action_repeat=2"]
    words += ["env.num_workers=2"] * ("env.backend=gymnasium" in task)
    run = train(tmp_path / "run", "ppo", *task, *words)
    wanted = {"reward/a": 4, "reward/b[0]": 8, "reward/c": 3}
    for prefix in ("episode_info/", "eval_info/"):
        logged = {k.removeprefix(prefix): x for k, x in rows(run)[-1].items() if prefix in k}
        assert logged == wanted
    evaluated = json.loads(scanrl_command("eval", run, "--json", "--episodes", 2).stdout)
    assert {name: x["mean"] for name, x in evaluated["info"].items()} == wanted
