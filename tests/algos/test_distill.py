"""A student, its teacher, and the runs that go on from it."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from runs import QUIET, TEACHER, arrays, same, scanrl_command, train

import scanrl

distill = scanrl.load_algorithm("distill")
KEY = jax.random.key(0)
TASKS = """
import gymnasium, jax, jax.numpy as jnp, scanrl

class Drift(scanrl.Task):
    action_space = gymnasium.spaces.Box(-2, 4, (2,))
    max_episode_steps = 5
    keys = ("seen", "secret", "extra")

    def reset(self, key):
        return 0, dict(zip(self.keys, jax.random.normal(key, (3, 2))))

    def step(self, state, action, key):
        return *self.reset(key), -(action**2).sum(), jax.random.bernoulli(key, 0.2)

class NoExtra(Drift):
    keys = ("seen", "secret")

class NoSecret(Drift):
    keys = ("seen",)

class Stronger(Drift):
    action_space = gymnasium.spaces.Box(-2, 5, (2,))
"""


def on(file, name):
    return ["env.backend=custom", f"env.task={file}:{name}", "env.max_episode_steps=null"]


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    """A teacher with a normaliser, a history and a memory, and the file of its task."""
    folder = tmp_path_factory.mktemp("teacher")
    (file := folder / "drift.py").write_text(TASKS)
    words = ["policy.type=ppo_rnn", "policy.normalize_obs=true", "env.history=2", "train.lr=0.05"]
    words += ["policy.model_cfg.actor_obs=[seen, secret]"]
    return train(folder / "run", "ppo", *words, *on(file, "Drift")), file


def student(teacher, *words):
    return scanrl.build("distill/pendulum", [f"policy.teacher={teacher}", "env.num_envs=4", *words])


def labelled(cfg, env):
    state = distill.init(cfg, env, KEY, KEY)
    return jax.jit(lambda state: distill.collect(cfg, env, state, KEY, 0)[1])(state)


@pytest.mark.slow
def test_labels_are_the_loaded_teachers_actions_without_the_students_noise(taught):
    teacher, file = taught
    plain = labelled(*student(teacher, *on(file, "Drift")))
    policy, done = scanrl.load_policy(teacher), plain.steps.terminated | plain.steps.truncated
    assert plain.steps.terminated.any() and plain.steps.truncated.any()
    for column in range(4):
        memory = None
        for t in range(len(done)):
            obs = {key: x[t, column] for key, x in plain.steps.obs.items()}
            action, memory = policy.step(obs, memory=memory)
            np.testing.assert_allclose(1 + 3 * plain.label[t, column], action, atol=1e-5)
            memory = None if done[t, column] else memory
    assert np.ptp(plain.label) > 0.1

    # The observations do not depend on the actions, so any student meets the same ones.
    words = ["env.obs_noise=5", "env.history=3", "policy.model_cfg.actor_obs=[seen]"]
    blind = labelled(*student(teacher, *on(file, "NoExtra"), *words))
    np.testing.assert_allclose(blind.label, plain.label, atol=1e-5)


@pytest.mark.slow
def test_a_teacher_that_does_not_fit_is_refused_with_the_cause(taught, tmp_path):
    teacher, file = taught
    cases = {
        "observes 'secret', and this task gives only seen": (teacher, *on(file, "NoSecret")),
        r"differ in high: \(4.0, 4.0\) and \(5.0, 5.0\)": (teacher, *on(file, "Stronger")),
        r"differ in observation: float32\[4\] and float32\[3\]": (TEACHER,),
        "this is CartPole-v1 with action_repeat=2.*any_task": (
            *(TEACHER, "env=gymnax/cartpole", "env.action_repeat=2"),
        ),
        "Give that run's directory": ("null",),
        "format2_ppo has no member 7": (TEACHER, "policy.teacher.member=7"),
        "nowhere": (tmp_path / "nowhere",),
    }
    for words, given in cases.items():
        with pytest.raises(scanrl.InputError, match=f"policy.teacher: .*{words}"):
            student(*given)
    anyway = f"{{run: {TEACHER}, any_task: true}}"
    assert student(anyway, "env=gymnax/cartpole", "env.action_repeat=2")[1].discrete


@pytest.mark.parametrize("member", [0, 1])
def test_a_member_of_the_teacher_can_be_chosen(member):
    _, env = student(TEACHER, f"policy.teacher.member={member}", "env=gymnax/cartpole")
    envs = jax.jit(env.reset)(KEY)
    assert same(env.teacher_action(envs), scanrl.load_policy(TEACHER, member)(envs.obs))


def test_the_losses_by_hand():
    gaussian = scanrl.Gaussian(jnp.array([[0.5, -1.0]]), jnp.zeros((1, 2)))
    assert distill.imitation_loss(gaussian, jnp.array([[1.0, 0.0]])) == (0.25 + 1) / 2
    choice = scanrl.Categorical.masked(jnp.array([[0.0, 9.0, 0.0]]), jnp.array([[1, 0, 1]]))
    assert distill.imitation_loss(choice, jnp.array([2])) == pytest.approx(np.log(2))


@pytest.mark.slow
def test_a_run_keeps_its_teacher_and_resumes_exactly_without_the_source(taught, tmp_path):
    source = shutil.copytree(taught[0], tmp_path / "source")
    words = [f"policy.teacher={source}", *on(taught[1], "Drift"), "policy.model_cfg.memory=mingru"]
    words += ["policy.optim_cfg.anneal_lr=false", "num_seeds=2", "cluster.num_devices=2"]
    whole = train(tmp_path / "whole", "distill", *words)
    train(tmp_path / "parts", "distill", *words, "train.max_epochs=4")
    shutil.rmtree(source)
    parts = train(tmp_path / "parts", "distill", *words, resume=True)
    again = scanrl.train(whole / "config.yaml", ["log.name=again"])
    for other in (parts, again):
        assert same(arrays(other, "agent"), arrays(whole, "agent"))
    assert scanrl_command("eval", parts, "--episodes", 2).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("memory", ["null", "gru", "transformer"])
def test_ppo_goes_on_from_the_student(memory, tmp_path):
    same_keys = ["policy.normalize_reward=true"]
    if memory != "null":
        same_keys += [f"policy.model_cfg.memory={memory}"]
    first = train(tmp_path / "student", "distill", *same_keys)
    words = [f"policy.type={'ppo' if memory == 'null' else 'ppo_rnn'}", f"train.init_from={first}"]
    then = train(tmp_path / "ppo", "ppo", *same_keys, *words, "train.lr=0")
    before, after = scanrl.load_policy(first), scanrl.load_policy(then)
    obs = np.random.default_rng(0).normal(size=(50, 4))
    assert same(before.agent.params, after.agent.params)
    assert same(before.step(obs)[0], after.step(obs)[0])
    assert (before.step(obs)[1] is None) == (memory == "null")


@pytest.mark.slow
def test_the_shipped_student_nears_a_sac_teacher(tmp_path, optimised):
    place = [*QUIET, f"log.log_dir={tmp_path}", "train.eval_interval=0"]
    teacher = scanrl.train("sac/pendulum", place)
    pupil = scanrl.train("distill/pendulum", [*place, f"policy.teacher={teacher}"])
    scores = [json.loads(scanrl_command("eval", x, "--json").stdout) for x in (pupil, teacher)]
    assert scores[0]["mean"] > scores[1]["mean"] - 20 > -300
