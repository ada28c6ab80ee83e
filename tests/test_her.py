"""The example of hindsight experience replay."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import runs
from runs import ALGOS, QUIET, ROOT, rows

import scanrl

FILE, CONFIG = ROOT / "examples" / "her_dqn.py", ROOT / "examples" / "her_dqn.yaml"
CARTPOLE = {
    "defaults": [{"/agent": "dqn"}, {"/env": "gymnax/cartpole"}],
    "train": {"max_epochs": 1},
}
her = scanrl.load_algorithm(FILE)


def test_a_relabelled_step_is_the_one_that_the_task_gives_for_that_goal():
    _, env = scanrl.build(CONFIG, ["env.env_kwargs.bits=2"])
    keys = jax.random.split(jax.random.key(0), 200)

    @jax.jit
    def both():
        start, goal, other = jax.random.rademacher(keys[0], (3, 200, 2), jnp.float32)
        action = jax.random.randint(keys[1], (200,), 0, 2)

        def played(goal):
            obs = {"achieved_goal": start, "desired_goal": goal}
            _, after, reward, terminated, _ = jax.vmap(env.task.step)(obs, action, keys)
            return scanrl.Transition(obs, None, action, reward, terminated, None, after, None)

        return played(goal), her.with_goal(env, played(goal), other), played(other)

    first, relabelled, real = both()
    assert len(set(zip(first.terminated.tolist(), real.terminated.tolist(), strict=True))) == 4
    jax.tree.map(np.testing.assert_array_equal, relabelled, real)


def test_an_end_that_no_goal_caused_stays():
    _, env = scanrl.build(CONFIG, ["env.env_kwargs.bits=2"])
    obs = {"achieved_goal": jnp.ones((1, 2)), "desired_goal": -jnp.ones((1, 2))}
    fall = scanrl.Transition(obs, None, None, None, jnp.array([True]), None, obs, None)
    assert her.with_goal(env, fall, jnp.array([[1.0, -1.0]])).terminated.tolist() == [True]


@pytest.mark.parametrize(
    ("config", "words", "message"),
    [
        (CARTPOLE, [], "has no goals"),
        (CONFIG, ["env.history=2"], "history of goals"),
        (CONFIG, ["env.action_repeat=2"], "Remove env.action_repeat"),
        (CONFIG, ["env.obs_noise=0.1"], "Remove env.obs_noise"),
    ],
)
def test_a_task_that_cannot_be_relabelled_is_refused(config, words, message):
    with pytest.raises(scanrl.InputError, match=message):
        scanrl.build(config, words, algorithm=FILE)


@pytest.mark.parametrize("returned", ["reward", "done, reward"])
def test_a_goal_reward_of_another_form_is_refused(returned, tmp_path):
    source = (runs.ROOT / "examples" / "bit_flip.py").read_text()
    source = source.replace("def goal_reward", "def own").replace("self.goal_reward", "self.own")
    source += f"""
    def goal_reward(self, *goals):
        reward, done = self.own(*goals)
        return {returned}
"""
    (tmp_path / "bits.py").write_text(source)
    with pytest.raises(scanrl.InputError, match="returns a reward and a Boolean flag"):
        scanrl.build(CONFIG, [f"env.task={tmp_path}/bits.py:BitFlip"], algorithm=FILE)


@pytest.mark.slow
def test_it_flips_bits_where_dqn_never_finds_the_goal(tmp_path, optimised):
    words = [*QUIET, "train.total_timesteps=50_000", f"log.log_dir={tmp_path}"]
    run = scanrl.train(CONFIG, words)
    plain = scanrl.train(CONFIG, words, algorithm=ALGOS / "dqn.py")
    assert rows(run)[-1]["eval_info/success"] > 0.95
    assert rows(plain)[-1]["eval_info/success"] < 0.05
    obs = {"achieved_goal": np.ones(20), "desired_goal": np.where(np.arange(20) == 7, -1, 1)}
    assert scanrl.load_policy(run)(obs) == 7
