import textwrap

import pytest
from runs import scanrl_command

import scanrl

PPO = """\
env: {backend: gymnax, task: CartPole-v1, num_envs: 4}
policy:
  type: ppo
train:
  total_timesteps: 1000
  max_rollout_steps: 32
"""
PBT = """\
env: {backend: gymnax, task: CartPole-v1, num_envs: 4}
search_space:
  lr: {low: 1e-4, high: 1e-2, log: true}
target_workflow:
  policy: {type: ppo}
  train: {max_rollout_steps: 32}
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Write a file under a fresh working directory."""
    monkeypatch.chdir(tmp_path)

    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        is_text = isinstance(content, str)
        path.write_bytes(textwrap.dedent(content).encode() if is_text else content)
        return path

    return write


@pytest.fixture
def ppo(write):
    return write("ppo.yaml", PPO)


@pytest.fixture
def pbt(write):
    return write("pbt.yaml", PBT)


@pytest.fixture
def refusal():
    """The message with which `--print-config` refuses a config."""

    def refusal(config, overrides=(), algorithm=None):
        if algorithm:
            with pytest.raises(ValueError) as caught:
                scanrl.build(config, overrides, algorithm=algorithm)
            return str(caught.value)
        result = scanrl_command("train", "--print-config", "--config", config, *overrides)
        assert result.returncode == 2, result.stdout
        return result.stderr.removeprefix("error: ").rstrip()

    return refusal
