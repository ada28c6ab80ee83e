import subprocess
import sys

import printing
import pytest
from runs import ALGOS

import scanrl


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
    assert printing.keys(path).policy.gamma == gamma


def test_a_file_beside_the_config_comes_first(main, write):
    write("own/agent/small.yaml", "policy: {type: dqn}\ntrain: {max_epochs: 2}")
    assert printing.keys(main).policy.type == "dqn"


def test_a_config_builds_on_another(main, write, refusal):
    path = write("own/b.yaml", "defaults: [main, override /agent: other]\nseed: 3")
    got = printing.keys(path)
    assert (got.seed, got.policy.gamma, got.env.num_envs) == (3, 0.6, 8)
    typo = write("own/typo.yaml", "defaults: [main, override /agnet: other]")
    assert "no agnet to override" in refusal(typo)
    assert printing.keys(write("c.yaml", "defaults: [/ppo/cartpole]")) == printing.keys(
        "ppo/cartpole"
    )


@pytest.mark.parametrize("name", ["toy/arm", "env/toy/arm", "configs/env/toy/arm.yml"])
def test_swapping_the_env_drops_the_old_file(name, main):
    env = printing.keys(main, [f"env={name}"]).env
    assert (env.task, env.num_envs, vars(env.init_params)) == ("Acrobot-v1", 8, {})


def test_swapping_an_inline_env_keeps_only_num_envs(main, write):
    printed = write("printed.yaml", printing.text(main))
    assert printing.keys(printed, ["env=toy/arm"]) == printing.keys(main, ["env=toy/arm"])


def test_swapping_and_adding_agents(main, write):
    assert printing.keys(main, ["agent=other"]).policy.gamma == 0.6
    write("extra.yaml", "policy: {gamma: 0.7}")
    assert printing.keys(main, ["+agent=extra.yaml"]).policy.gamma == 0.7
    assert printing.keys(main, ["policy.gamma=0.8", "+agent=extra.yaml"]).policy.gamma == 0.8
    assert printing.keys(main, ["+seed=4", "++train.lr=1"]).seed == 4


def test_a_group_of_the_users_own(main, write):
    write("configs/log/quiet.yaml", "level: ERROR")
    write("configs/log/loud.yaml", "level: DEBUG")
    path = write("own/b.yaml", "defaults: [main, /log: quiet]")
    assert printing.keys(path).log.level == "ERROR"
    assert printing.keys(path, ["log=loud"]).log.level == "DEBUG"


def test_overriding_an_env_list(ppo, refusal):
    mix = (
        "env=["
        + ", ".join(f"{{name: {n}, backend: gymnax, task: CartPole-v1}}" for n in "ab")
        + "]"
    )
    envs = printing.keys(ppo, [mix, "env.num_envs=8", "env.1.max_episode_steps=5"]).env
    assert [(env.num_envs, env.max_episode_steps) for env in envs] == [(8, None), (8, 5)]
    assert "env.2: there is no such entry" in refusal(ppo, [mix, "env.2.num_envs=1"])
    assert "env.1.name: 'a' is taken" in refusal(ppo, [mix, "env.1.name=a"])


def test_shorthands(ppo, write, refusal):
    assert printing.keys(ppo, ["recorders=[log]"]).log.backend == ["none"]
    assert printing.keys(ppo, ["recorders=[log,wandb]"]).log.backend == ["wandb"]
    kwargs = write("k.yaml", "defaults: [ppo.yaml]\npolicy: {policy_kwargs: {gamma: 0.1}}")
    assert printing.keys(kwargs).policy.gamma == 0.1
    assert printing.keys(kwargs, ["policy.gamma=0.2"]).policy.gamma == 0.2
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
    expected = printing.keys("ppo/cartpole")
    assert printing.keys("configs/ppo/cartpole.yaml") == expected
    for name, config in {"ppo": "ppo/cartpole", "pbt": "pbt/ppo_cartpole"}.items():
        assert scanrl.build(algorithm=name)[0] == scanrl.build(config)[0]


def test_a_users_algorithm_and_its_options(write, monkeypatch, refusal):
    extra = '    bonus: float = option(1, "Mine.", ge=0)\n    cap: float = float("inf")\n'
    source = (
        (ALGOS / "ppo.py").read_text().replace("    gamma: float", extra + "    gamma: float", 1)
    )
    mine = write("own/mine.py", source)
    config = write("own/a.yaml", "defaults: [/ppo/cartpole]\npolicy: {type: mine.py}")
    text = printing.text(config, ["sweep.bonus=[1, 2]"])
    assert printing.text(write("b.yaml", text)) == text
    assert printing.keys("b.yaml").policy.type == str(mine)
    assert scanrl.build("ppo/cartpole", algorithm=mine)[0] == scanrl.build(config)[0]
    assert "policy.bonus: expected number ≥ 0" in refusal(config, ["policy.bonus=-1"])


def test_a_run_directory_loads_after_a_move(ppo, write, tmp_path):
    write(
        "run/config.yaml",
        ppo.read_text().replace("ppo", "algorithm.py").replace("CartPole-v1", "'env.py:Mine'"),
    )
    write("run/algorithm.py", (ALGOS / "ppo.py").read_bytes())
    write("run/env.py", "class Mine: ...")
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    again = printing.keys(moved)
    assert again.policy.type == str(moved / "algorithm.py")
    assert again.env.task == f"{moved / 'env.py'}:Mine"


def test_loading_starts_no_backend():
    code = (
        "import jax; from scanrl._config.load import load; load('pbt/ppo_cartpole'); "
        "jax.config.update('jax_num_cpu_devices', 3); print(len(jax.devices('cpu')))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], timeout=120).strip() == b"3"
