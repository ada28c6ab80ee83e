import subprocess
import sys

import pytest

from scanrl._config.resolve import load
from scanrl._core.errors import InputError
from scanrl._core.modules import shipped_algorithms

SHIPPED = shipped_algorithms()


@pytest.fixture
def main(write):
    """A config built from group files in ./configs."""
    write("configs/agent/small.yaml", "policy: {type: ppo, gamma: 0.5}\ntrain: {max_epochs: 2}")
    write("configs/agent/other.yaml", "defaults: [/agent: small]\npolicy: {gamma: 0.6}")
    write("configs/env/cart.yaml", "{backend: gymnax, task: CartPole-v1, init_params: {tau: 1}}")
    write("configs/env/toy/arm.yml", "env: {backend: gymnax, task: Acrobot-v1, num_envs: 2}")
    return write("own/main.yaml", "defaults: [/agent: small, /env: cart]\nenv: {num_envs: 8}")


@pytest.mark.parametrize(
    ("defaults", "gamma"),
    [("/agent: small", 0.9), ("/agent: small, _self_", 0.9), ("_self_, /agent: small", 0.5)],
)
def test_self_marks_the_files_place(defaults, gamma, main, write):
    path = write("a.yaml", f"defaults: [/env: cart, {defaults}]\npolicy: {{gamma: 0.9}}")
    assert load(path).settings.policy.gamma == gamma


def test_a_file_beside_the_config_comes_first(main, write):
    write("own/agent/small.yaml", "policy: {type: dqn}\ntrain: {max_epochs: 2}")
    assert load(main).algorithm_name == "dqn"


def test_a_config_builds_on_another(main, write):
    path = write("own/b.yaml", "defaults: [main, override /agent: other]\nseed: 3")
    got = load(path).settings
    assert (got.seed, got.policy.gamma, got.env[0].num_envs) == (3, 0.6, 8)
    with pytest.raises(InputError, match="no agnet to override"):
        load(write("own/typo.yaml", "defaults: [main, override /agnet: other]"))
    shipped = load(write("c.yaml", "defaults: [/ppo/cartpole]"))
    assert shipped.settings == load("ppo/cartpole").settings


@pytest.mark.parametrize("name", ["toy/arm", "env/toy/arm", "configs/env/toy/arm.yml"])
def test_swapping_the_env_drops_the_old_file(name, main):
    (env,) = load(main, [f"env={name}"]).settings.env
    assert (env.task, env.num_envs, env.init_params) == ("Acrobot-v1", 8, {})


def test_swapping_an_inline_env_keeps_only_num_envs(main, write):
    printed = write("printed.yaml", load(main).to_yaml())
    assert load(printed, ["env=toy/arm"]).settings == load(main, ["env=toy/arm"]).settings


def test_swapping_and_adding_agents(main, write):
    assert load(main, ["agent=other"]).settings.policy.gamma == 0.6
    write("extra.yaml", "policy: {gamma: 0.7}")
    assert load(main, ["+agent=extra.yaml"]).settings.policy.gamma == 0.7
    assert load(main, ["policy.gamma=0.8", "+agent=extra.yaml"]).settings.policy.gamma == 0.8
    assert load(main, ["+seed=4", "++train.lr=1"]).settings.seed == 4


def test_a_group_of_the_users_own(main, write):
    write("configs/log/quiet.yaml", "level: ERROR")
    write("configs/log/loud.yaml", "level: DEBUG")
    path = write("own/b.yaml", "defaults: [main, /log: quiet]")
    assert load(path).settings.log.level == "ERROR"
    assert load(path, ["log=loud"]).settings.log.level == "DEBUG"


def test_overriding_an_env_list(ppo, refusal):
    mix = (
        "env=["
        + ", ".join(f"{{name: {n}, backend: gymnax, task: CartPole-v1}}" for n in "ab")
        + "]"
    )
    envs = load(ppo, [mix, "env.num_envs=8", "env.1.max_episode_steps=5"]).settings.env
    assert [(env.num_envs, env.max_episode_steps) for env in envs] == [(8, None), (8, 5)]
    assert "env.2: there is no such entry" in refusal(ppo, [mix, "env.2.num_envs=1"])
    assert "env.1.name: 'a' is taken" in refusal(ppo, [mix, "env.1.name=a"])


def test_shorthands(ppo, write, refusal):
    assert load(ppo, ["recorders=[log]"]).settings.log.backend == ("none",)
    assert load(ppo, ["recorders=[log,wandb]"]).settings.log.backend == ("wandb",)
    kwargs = write("k.yaml", "defaults: [ppo.yaml]\npolicy: {policy_kwargs: {gamma: 0.1}}")
    assert load(kwargs).settings.policy.gamma == 0.1
    assert load(kwargs, ["policy.gamma=0.2"]).settings.policy.gamma == 0.2
    assert "Keep one" in refusal(ppo, ["policy={gamma: 1, policy_kwargs: {gamma: 0}}"])


def test_missing_files_and_cycles_are_named(main, ppo, write, refusal):
    assert "Did you mean 'ppo/cartpole'" in refusal("ppo/cartpol")
    assert "Did you mean 'toy/arm'" in refusal(main, ["env=toy/arn"])
    assert "+agent=" in refusal(ppo, ["agent=small"])
    write("a.yaml", "seed: 1\ndefaults:\n  - /agent: absent")
    assert "a.yaml:3: no file agent/absent" in refusal("a.yaml")
    write("a.yaml", "defaults: [b]")
    write("b.yaml", "defaults: [a]")
    assert "a.yaml → b.yaml → a.yaml" in refusal("a.yaml")


def test_defaults_cannot_multiply_without_end(write, refusal):
    for n in range(30):
        write(f"f{n}.yaml", f"defaults: [f{n + 1}, f{n + 1}]")
    write("f30.yaml", "seed: 1")
    assert "limit of 100 files" in refusal("f0.yaml")


def test_shipped_names_and_default_configs(write):
    expected = load("ppo/cartpole").settings
    assert load("configs/ppo/cartpole.yaml").settings == expected
    assert load(None, file=SHIPPED["ppo"]).settings == expected
    assert load(None, file=SHIPPED["pbt"]).pbt == load("pbt/ppo_cartpole").pbt


def test_a_users_algorithm_and_its_options(write, monkeypatch, refusal):
    extra = '    bonus: float = option(1, "Mine.", ge=0)\n    cap: float = float("inf")\n'
    source = SHIPPED["ppo"].read_text().replace("    gamma: float", extra + "    gamma: float", 1)
    mine = write("own/mine.py", source)
    config = write("own/a.yaml", "defaults: [/ppo/cartpole]\npolicy: {type: mine.py}")
    experiment = load(config, ["sweep.bonus=[1, 2]"])
    assert experiment.to_dict()["policy"]["type"] == str(mine)
    assert load("ppo/cartpole", ["sweep.bonus=[1, 2]"], mine).settings == experiment.settings
    assert load(write("b.yaml", experiment.to_yaml())).to_yaml() == experiment.to_yaml()
    assert "policy.bonus: expected number ≥ 0" in refusal(config, ["policy.bonus=-1"])


def test_a_run_directory_loads_after_a_move(ppo, write, tmp_path):
    task = write("task.py", "")
    experiment = load(ppo, ["env.task=task.py:Mine"])
    paths = {experiment.algorithm.__file__: "algorithm.py", str(task): "env.py"}
    write("run/config.yaml", experiment.to_yaml(paths))
    write("run/algorithm.py", SHIPPED["ppo"].read_bytes())
    write("run/env.py", "")
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    again = load(moved)
    assert again.algorithm.__file__ == str(moved / "algorithm.py")
    assert again.settings.env[0].task == f"{moved / 'env.py'}:Mine"


def test_loading_starts_no_backend():
    code = (
        "import jax; from scanrl._config.resolve import load; load('pbt/ppo_cartpole'); "
        "jax.config.update('jax_num_cpu_devices', 3); print(len(jax.devices('cpu')))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], timeout=120).strip() == b"3"
