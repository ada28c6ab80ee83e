"""What an algorithm learns of its task from `env.max_episode_steps` and `env.task`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from runs import QUIET, edited

import scanrl

TASK = """
import gymnasium
import jax.numpy as jnp
import scanrl

class Toll(scanrl.Task):
    action_space = gymnasium.spaces.Discrete(2)
    max_episode_steps = 7
    params = {"fee": 1.0, "wind": 0.5}

    def __init__(self):
        self.gust = 2 * self.params["wind"]

    def reward(self):
        return -self.params["fee"]

    def reset(self, key):
        return 0.0, jnp.ones(1)

    def step(self, state, action, key):
        return state, jnp.full(1, self.gust), self.reward(), False
"""


@pytest.fixture
def config(tmp_path):
    (tmp_path / "toll.py").write_text(TASK)
    return {
        "defaults": [{"/agent": "dqn"}],
        "env": {"backend": "custom", "task": f"{tmp_path / 'toll.py'}:Toll", "num_envs": 2},
        "policy": {"learning_starts": 0, "model_cfg": {"hidden_sizes": []}},
        "train": {"max_epochs": 1, "max_rollout_steps": 2, "eval_episodes": 1},
        "buffer": {"capacity": 100},
    }


@pytest.mark.parametrize(
    ("words", "limit"), [([], 7), (["env.max_episode_steps=9"], 9), (["env.action_repeat=2"], 4)]
)
def test_the_limit_counts_calls_of_step(config, words, limit):
    _, env = scanrl.build(config, words)
    key = jax.random.key(0)

    def step(envs, _):
        return env.step(envs, jnp.zeros(2, int), key)

    truncated = jax.jit(lambda: jax.lax.scan(step, env.reset(key), length=10)[1].truncated)()
    assert env.max_episode_steps == limit == truncated[:, 0].argmax() + 1


def test_a_suites_task_has_a_limit_and_no_task():
    _, env = scanrl.build("dqn/cartpole")
    assert (env.max_episode_steps, env.task) == (500, None)


def test_a_parameter_that_varies_cannot_be_read(config):
    words = ["env.init_params.fee=3", "env.randomize.wind={low: 0, high: 1}"]
    task = scanrl.build(config, words)[1].task
    assert isinstance(task, scanrl.Task) and task.reward() == -3 and not hasattr(task, "gust")
    with pytest.raises(scanrl.InputError, match="no one value of the parameter 'wind'"):
        task.params["wind"]


def test_a_mix_has_the_longest_limit_and_no_one_task(config):
    both = [config["env"] | {"name": "short"}, config["env"] | {"max_episode_steps": 11}]
    _, env = scanrl.build(config | {"env": both})
    assert env.max_episode_steps == 11
    with pytest.raises(scanrl.InputError, match="a mix has several tasks"):
        _ = env.task


@pytest.fixture
def algorithm(tmp_path):
    """DQN that logs the task's reward, and whose value is that reward for a whole episode."""
    logged = 'metrics["epsilon"] = epsilon_at(cfg, index + 1)'
    whole = "return jnp.full(len(q), env.task.reward() * env.max_episode_steps)"
    return edited(
        tmp_path,
        "dqn",
        (logged, 'metrics["fee"] = -env.task.reward()'),
        ("return best_value(q, q, mask)", whole),
    )


def test_the_task_follows_a_traced_parameter(config, algorithm):
    train = scanrl.make_train(config, algorithm=algorithm)
    fee = jax.jit(lambda x: train(jax.random.key(0), {"env.init_params.fee": x})[1]["fee"])
    assert fee(5.0).tolist() == [5]


def test_a_loaded_policy_has_the_task_that_it_trained_with(config, algorithm, tmp_path):
    words = [*QUIET, "env.init_params.fee=3", f"log.log_dir={tmp_path}"]
    run = scanrl.train(config, words, algorithm=algorithm)
    (tmp_path / "toll.py").unlink()
    assert scanrl.load_policy(run).value(np.ones(1)) == -21
