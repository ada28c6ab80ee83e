import re

import pytest
from runs import ALGOS, CONTINUOUS, ROOT, cli, edited, scanrl_command, slow

SHIPPED = sorted({path.stem for path in (ROOT / "algos").glob("[!_]*.py")} - {"pbt"})
DISCRETE = ('("discrete", "multi_discrete", "continuous")', '("discrete",)')  # half the compiling
SYNC = "policy.rollout_mode=sync"  # or most checks run again with async rollouts
OVERRIDES = re.compile(r"check_overrides=\(.*?\n    \)", re.S)
EPOCHS = "scanrl.run_epochs(epoch, state, key, start, stop)"
DQN_TARGET = "    return reward + discount * best_value(q, chooser, mask)"
DQN_STEP = "return env.step(envs, action, step_key)"
STEP_METRIC = 'envs, metrics = env.episode_metrics(envs); metrics["step"] = 1.0'

# The algorithm, the check that must fail, words of its report, and the (old, new) text.
FAULTS = {
    "time limit ends the world": (
        ("ppo", "time-limit", "a value of 10"),
        ("jnp.where(step.terminated, 0.0,", "jnp.where(step.terminated | step.truncated, 0.0,"),
    ),
    "bootstrap past the end": (
        ("ppo", "constant", "a value of 1 "),
        ("jnp.where(step.terminated, 0.0, next_value)", "next_value"),
    ),
    "objective's sign": (
        ("ppo", "action", "the greedy actions 0, 2"),
        ("return jnp.minimum(ratio * advantage", "return -jnp.minimum(ratio * advantage"),
    ),
    "act forgets the mask": (
        ("dqn", "masks", "`act` ignores the mask"),
        ("return greedy(q, mask), memory", "return greedy(q, None), memory"),
    ),
    "exploration forgets the mask": (
        ("dqn", "masks", "illegal ones"),
        ("noise[:, 1:], q), mask)", "noise[:, 1:], q), None)"),
    ),
    "target forgets the mask": (
        ("dqn", "masks", "a value of -4.5, -5"),
        (DQN_TARGET, DQN_TARGET.replace("mask", "None")),
    ),
    "discount applied twice": (
        ("dqn", "discount", "a value of 1.46, 1.62, 1.8, 2"),
        (DQN_TARGET, DQN_TARGET.replace("discount", "discount**2")),
    ),
    "loss broadcasts": (
        ("dqn", "observation", "a value of -1, 2"),
        ("optax.l2_loss(q, target)", "(q[:, None] - target) ** 2"),
    ),
    "bootstrap from the next episode": (
        ("dqn", "last-observation", "a value of 1.8, 2, -2"),
        (
            DQN_STEP,
            DQN_STEP.replace("return", "envs, made =")
            + "\n        return envs, made._replace(next_obs=envs.obs)",
        ),
    ),
    "schedule restarts with each call": (
        ("dqn", "chunks", "in one call of train, or in three"),
        (EPOCHS, EPOCHS.replace("start, stop", "0, stop - start")),
    ),
    "fixed exploration key": (
        ("dqn", "keys", "the same actions"),
        ("jax.random.uniform(key,", "jax.random.uniform(jax.random.key(0),"),
    ),
    "gradients not averaged": (
        ("dqn", "replicas", "device_mean"),
        ("scanrl.device_mean(grads)", "grads"),
    ),
    "learning rate ignored": (
        ("dqn", "members", "half the learning rate"),
        ("optax.adam(lr,", "optax.adam(1e-3,"),
    ),
    "numpy's randomness": (
        ("dqn", "purity", "a different one, at line"),
        ("import optax\n", "import numpy as np\nimport optax\n"),
        ("jax.random.uniform(key, (len(q),", "np.random.uniform(size=(len(q),"),
    ),
    "a print left in": (
        ("dqn", "purity", "no call to the host in train"),
        (DQN_TARGET, '    jax.debug.print("{}", reward)\n' + DQN_TARGET),
    ),
    "value keeps an axis": (
        ("dqn", "shapes", "float32[200, 1]"),
        ("return best_value(q, q, mask)", "return best_value(q, q, mask)[:, None]"),
    ),
    "a metric takes a real column": (
        ("dqn", "shapes", "one named 'step'"),
        ("envs, metrics = env.episode_metrics(envs)", STEP_METRIC),
    ),
    "a task with no mask": (
        ("dqn", "shapes", "Line "),
        ("return jnp.ones(q.shape, bool) if mask is None else mask", "return mask.astype(bool)"),
    ),
    "act reaches half the range": (
        ("sac", "bounds", "[2, 6] × [-1, 0]"),
        ("return jnp.tanh(gaussian.mean), memory", "return nn.sigmoid(gaussian.mean), memory"),
    ),
}


def check(*words):
    done = scanrl_command("check", *words)
    return done.returncode, done.stdout + done.stderr * (done.returncode == 2)


@pytest.mark.parametrize("name", ["dqn", *slow(*(name for name in SHIPPED if name != "dqn"))])
def test_shipped_files_pass(name):
    status, out = check(ALGOS / f"{name}.py")
    assert status == 0, out
    assert out.endswith(" passed, 0 failed\n")
    assert ("ok   masks" in out) == (name not in CONTINUOUS)
    discrete_only = ("dqn", "iqn", "pqn", "r2d2", "alphazero", "ppo_selfplay")
    assert ("ok   bounds" in out) == (name not in discrete_only)
    assert ("ok   memory" in out) == (name.endswith("_rnn") or name == "r2d2")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("iqn", "policy={munchausen: true, noisy: true, dueling: true}"),
        ("distill", "policy.model_cfg={memory: mingru, memory_size: 16}"),
    ],
)
def test_options_that_change_the_learner_pass(name, options):
    status, out = check(ALGOS / f"{name}.py", options, SYNC)
    assert status == 0 and ("ok   memory" in out) == (name == "distill"), out


@pytest.mark.parametrize("fault", FAULTS)
def test_planted_faults_are_caught(fault, tmp_path):
    (algorithm, name, words), *swaps = FAULTS[fault]
    file = edited(tmp_path, algorithm, *swaps, *[DISCRETE] * (algorithm == "ppo"))
    status, out = check(file, SYNC, "--only", name)
    assert status == 1, out
    assert out.startswith(f"FAIL {name} ")
    assert words in out
    assert all(label in out for label in ("expected:", "got:", "likely cause:"))


def test_an_exception_under_an_option_is_a_failed_check_with_its_line(tmp_path):
    fault = "    if cfg.policy.dueling and cfg.policy.gamma > 0.5:\n        pass\n"
    file = edited(tmp_path, "dqn", ("    envs = env.reset(", fault + "    envs = env.reset("))
    line = file.read_text().splitlines().index(fault.splitlines()[0]) + 1
    words = [SYNC, "policy.dueling=true"]
    done = cli("check", file, *words, "--only", "shapes", "keys", "replicas")
    assert done.returncode == 1
    assert done.stdout.count(f"Line {line}: TracerBoolConversionError") == 1
    assert "static=True" in done.stdout
    assert done.stdout.endswith("0 passed, 3 failed\n")  # so replicas had its two devices
    assert "Traceback" not in done.stdout + done.stderr


def test_a_file_without_gamma_skips_the_probes_that_need_it(tmp_path):
    file = edited(tmp_path, "dqn", ("    gamma: float", "    discount: float"))
    status, out = check(file, SYNC, "--only", "time-limit")
    assert status == 0
    assert out.endswith("no `gamma` to set\n0 passed, 0 failed, 1 skipped\n")


def declaring(folder, overrides):
    """A copy of DQN with these `check_overrides`, whose `init` raises to show its options."""
    shown = "cfg.policy.learning_starts, cfg.policy.updates_per_epoch"
    return edited(
        folder,
        "dqn",
        (OVERRIDES.search((ALGOS / "dqn.py").read_text())[0], f"check_overrides={overrides!r}"),
        ("    envs = env.reset(", f"    raise ValueError({shown})\n    envs = env.reset("),
    )


@pytest.mark.parametrize(
    ("declared", "words", "options"),
    [
        ((), [], "(1000, 1)"),
        (("policy.learning_starts=77",), ["policy.updates_per_epoch=3"], "(77, 3)"),
        (("policy.learning_starts=77",), ["policy.learning_starts=99"], "(99, 1)"),
    ],
)
def test_declared_overrides_apply_under_those_of_the_command(declared, words, options, tmp_path):
    status, out = check(declaring(tmp_path, declared), *words, "--only", "shapes")
    assert status == 1 and f"ValueError: {options}" in out, out


@pytest.mark.parametrize(
    "declared", [("policy.learning_start=77",), "policy.learning_starts=77", ("env.num_envs=2",)]
)
def test_wrong_declared_overrides_are_refused(declared, tmp_path):
    status, out = check(declaring(tmp_path, declared))
    assert status == 2 and "mine.py: ABOUT.check_overrides" in out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["absent.py"], "cannot be read"),
        (["broken.py"], "SyntaxError"),
        (["pbt"], "is a workflow"),
        (["dqn", "--only", "mask"], "Did you mean 'masks'"),
        (["dqn", "--only", "bounds"], "continuous actions"),
        (["dqn", "policy.duelling=true"], "dueling"),
        (["dqn", "policy.gamma=0.5"], "answers are for 0.9"),
        (["dqn", "env.num_envs=2"], "has no effect"),
    ],
)
def test_bad_input_is_refused(words, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "broken.py").write_text("def init(:\n")
    status, out = check(*words)
    assert status == 2 and message in out
