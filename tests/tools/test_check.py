import pytest
from runs import ROOT, cli, edited

from scanrl import InputError
from scanrl._cli import dispatch
from scanrl._core.modules import shipped_algorithms

DISCRETE = ("scanrl.About(", 'scanrl.About(actions=("discrete",), ')  # half the compiling
EPOCHS = "scanrl.run_epochs(partial(epoch, cfg, env), state, key, start, stop)"
DQN_TARGET = "    return reward + discount * best_value(q, chooser, mask)"
DQN_STEP = "return env.step(envs, epsilon_greedy(q, envs.mask, epsilon, uniform), step_key)"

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
        ("jnp.cumsum(legal(q, mask), axis=1)", "jnp.cumsum(legal(q, None), axis=1)"),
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
        ("jax.random.uniform(keys[0],", "jax.random.uniform(jax.random.key(0),"),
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
        ("jax.random.uniform(keys[0], (length,", "np.random.uniform(size=(length,"),
    ),
    "a print left in": (
        ("dqn", "purity", "no call to the host in train"),
        (DQN_TARGET, '    jax.debug.print("{}", reward)\n' + DQN_TARGET),
    ),
    "value keeps an axis": (
        ("dqn", "shapes", "float32[200, 1]"),
        ("return best_value(q, q, mask)", "return best_value(q, q, mask)[:, None]"),
    ),
    "a task with no mask": (
        ("dqn", "shapes", "Line "),
        ("return jnp.ones(q.shape, bool) if mask is None else mask", "return mask.astype(bool)"),
    ),
    "act reaches half the range": (
        ("sac", "bounds", "[2, 6] × [-1, 0]"),
        ("return jnp.tanh(mean), memory", "return nn.sigmoid(mean), memory"),
    ),
}


def check(capsys, *words):
    status = dispatch(["check", *map(str, words)])
    return status, capsys.readouterr().out


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name == "ppo_rnn"))
        for name in shipped_algorithms()
        if name != "pbt"
    ],
)
def test_shipped_files_pass(name, capsys):
    status, out = check(capsys, ROOT / "algos" / f"{name}.py")
    assert status == 0, out
    assert out.endswith(" passed, 0 failed\n")
    assert ("ok   masks" in out) == (name != "sac")
    assert ("ok   bounds" in out) == (name != "dqn")
    assert ("ok   memory" in out) == (name == "ppo_rnn")


@pytest.mark.parametrize("fault", FAULTS)
def test_planted_faults_are_caught(fault, tmp_path, capsys):
    (algorithm, name, words), *swaps = FAULTS[fault]
    file = edited(tmp_path, algorithm, *swaps, *[DISCRETE] * (algorithm == "ppo"))
    status, out = check(capsys, file, "--only", name)
    assert status == 1, out
    assert out.startswith(f"FAIL {name} ")
    assert words in out
    assert all(label in out for label in ("expected:", "got:", "likely cause:"))


def test_an_exception_under_an_option_is_a_failed_check_with_its_line(tmp_path):
    fault = "    if cfg.policy.dueling and cfg.policy.gamma > 0.5:\n        pass\n"
    file = edited(tmp_path, "dqn", ("    envs = env.reset(", fault + "    envs = env.reset("))
    line = file.read_text().splitlines().index(fault.splitlines()[0]) + 1
    done = cli("check", file, "--only", "shapes", "keys", "replicas", "policy.dueling=true")
    assert done.returncode == 1
    assert done.stdout.count(f"Line {line}: TracerBoolConversionError") == 1
    assert "static=True" in done.stdout
    assert done.stdout.endswith("0 passed, 3 failed\n")  # so replicas had its two devices
    assert "Traceback" not in done.stdout + done.stderr


def test_a_file_without_gamma_skips_the_probes_that_need_it(tmp_path, capsys):
    file = edited(tmp_path, "dqn", ("    gamma: float", "    discount: float"))
    status, out = check(capsys, file, "--only", "time-limit")
    assert status == 0
    assert out.endswith("no `gamma` to set\n0 passed, 0 failed, 1 skipped\n")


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
    with pytest.raises(InputError, match=message):
        dispatch(["check", *words])
