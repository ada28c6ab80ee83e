"""What a sweep makes of each kind of key, as `--print-config` shows it."""

import json
import os
import re
import shlex

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from runs import ROOT, printed_config, scanrl_command

import scanrl

FILES = {
    "conf/main.yaml": "defaults: [/ppo/cartpole, exp: short]\nwidth: 8\n"
    "policy: {model_cfg: {hidden_sizes: ['${width}']}}",
    "conf/asks.yaml": "defaults: [/agent: ppo, env: '???']\nseed: ???\ntrain: {max_epochs: 1}",
    "conf/exp/short.yaml": "train: {eval_episodes: 2}",
    "conf/exp/long.yaml": "train: {eval_episodes: 9}",
    "conf/extra/calm.yaml": "debug: true",
    "conf/own.yaml": "defaults: [/dqn/cartpole]\nsweep: {n_step: [1, 2]}",
    "conf/near.py": (ROOT / "algos" / "ppo.py").read_text() + "# edited\n",
    "conf/files.yaml": "defaults: [/ppo/cartpole]\nsweep: {policy.type: [ppo, near.py]}",
    "conf/study.yaml": "sweep: {config: [main, own], lr: [1, 2]}\nnum_seeds: 2\n"
    "train: {total_timesteps: 9000}",
}
PPO, DQN, PBT = (
    f"--config {name}" for name in ("ppo/cartpole", "dqn/cartpole", "pbt/ppo_cartpole")
)
BOTH = "gymnax/cartpole,gymnax/acrobot"
TASKS = ["CartPole-v1", "Acrobot-v1"]


@pytest.fixture(autouse=True)
def files(write):
    for name, text in FILES.items():
        write(name, text)


def shown(words):
    done = scanrl_command("train", "--print-config", *shlex.split(words))
    assert done.returncode == 0, done.stderr
    return yaml.safe_load(done.stdout)


def each(study, key):
    found = [run["config"] for run in study["runs"]]
    for name in key.split("."):
        found = [item[int(name) if name.isdecimal() else name] for item in found]
    return found


@pytest.mark.parametrize(
    ("words", "key", "values"),
    [
        (f"{PPO} sweep.normalize_obs=[yes,no]", "policy.normalize_obs", [True, False]),
        (f"{PPO} 'sweep={{train.batch_size: [32, 1.28e2]}}'", "train.batch_size", [32, 128]),
        (f"{PPO} sweep.batch_size=[32,64] train.batch_size=7", "train.batch_size", [32, 64]),
        (f"{PPO} sweep.hidden_sizes=[[8,8],4]", "policy.model_cfg.hidden_sizes", [[8, 8], [4]]),
        (
            f"{PPO} -m policy.model_cfg.hidden_sizes=[8,8],[4]",
            "policy.model_cfg.hidden_sizes.0",
            [8, 4],
        ),
        (
            f"{PPO} 'sweep.model_cfg=[{{activation: relu}}, {{activation: tanh}}]'",
            "policy.model_cfg.activation",
            ["relu", "tanh"],
        ),
        (f"{PPO} -m 'env.task=choice(CartPole-v1, Acrobot-v1)'", "env.task", TASKS),
        (f"{PPO} sweep.init_params.gravity=[5,-5]", "env.init_params.gravity", [5, -5]),
        (f"{PPO} -m env={BOTH}", "env.task", TASKS),
        (f"{PPO} sweep.env=[{BOTH}] sweep.env.num_envs=[4,8]", "env.num_envs", [4, 8, 4, 8]),
        (f"{PPO} sweep.env.num_envs=[4,8] sweep.env=[{BOTH}]", "env.task", sorted(TASKS * 2)[::-1]),
        (
            f"{PPO} sweep.env=[{BOTH}] sweep.env.num_envs=[4,8] sweep.env=null",
            "env.num_envs",
            [4, 8],
        ),
        (
            f"{PPO} env=gymnax/acrobot 'sweep.env=[{{num_envs: 1}}, {{num_envs: 2}}]'",
            "env.num_envs",
            [1, 2],
        ),
        (f"{PPO} sweep.lr=[1,2] sweep.normalize_obs=[yes,no]", "sweep.lr", [[1, 2], [1, 2]]),
        (f"{DQN} sweep.max_grad_norm=[null,5]", "policy.optim_cfg.max_grad_norm", [None, 5]),
        (
            "-m agent=ppo,dqn env=gymnax/cartpole train.max_epochs=999",
            "policy.type",
            ["ppo", "dqn"],
        ),
        (
            "--config conf/main.yaml sweep.width=[4,16]",
            "policy.model_cfg.hidden_sizes",
            [[4], [16]],
        ),
        ("--config conf/main.yaml sweep.exp=[long,short,null]", "train.eval_episodes", [9, 2, 32]),
        ("--config conf/main.yaml sweep.extra=[null,calm]", "debug", [False, True]),
        ("--config conf/main.yaml +extra=calm sweep.extra=[null,calm]", "debug", [False, True]),
        (f"--config conf/asks.yaml seed=1 sweep.env=[{BOTH}]", "env.task", TASKS),
        (f"{PBT} sweep.gamma=[0.5,0.9]", "target_workflow.policy.gamma", [0.5, 0.9]),
        (
            f"{PBT} -m target_workflow.train.batch_size=32,64",
            "target_workflow.train.batch_size",
            [32, 64],
        ),
        (f"{PBT} -m pop_size=4,6 seed=0,100", "seed", [0, 100, 0, 100]),
        (f"{PBT} sweep.search_space.lr.high=[0.1,1]", "search_space.lr.high", [0.1, 1]),
    ],
)
def test_any_key_makes_runs(words, key, values):
    assert each(shown(words), key) == values


def test_a_swept_file_is_found_beside_the_config_that_names_it(tmp_path):
    study = shown("--config conf/files.yaml")
    assert each(study, "policy.type") == ["ppo", str(tmp_path / "conf" / "near.py")]
    assert [run["folder"] for run in study["runs"]] == ["ppo", "near"]


@pytest.mark.parametrize("base", ["", "--config ppo/acrobot"])
def test_each_swept_config_keeps_its_own_settings(base):
    names, common = ["ppo/cartpole", "dqn/acrobot"], ["train.total_timesteps=9000", "num_seeds=2"]
    study = shown(f"{base} sweep.config=[{','.join(names)}] {' '.join(common)}")
    assert [run["config"] for run in study["runs"]] == [printed_config(x, *common) for x in names]
    assert shown(f"{base} -m config={','.join(names)} {' '.join(common)} --run 1") == (
        printed_config(names[1], *common)
    )


def test_a_studys_file_lies_over_its_configs_which_may_sweep_too():
    study = shown("--config conf/study.yaml")
    assert [run["folder"] for run in study["runs"]] == ["main", "own_n_step-1", "own_n_step-2"]
    assert each(study, "policy.type") == ["ppo", "dqn", "dqn"]
    assert each(study, "train.total_timesteps") == [9000] * 3
    assert each(study, "sweep") == [{"lr": [1, 2]}] * 3 and each(study, "num_seeds") == [2] * 3


def test_an_option_that_a_swept_switch_makes_idle_applies_to_the_other_runs():
    study = shown(f"{DQN} -m sampler.type=uniform,prioritized alpha=0.1,0.2 buffer.sampler.beta=1")
    assert each(study, "sweep") == [{}, {"alpha": [0.1, 0.2]}]
    assert each(study, "buffer.sampler.beta") == [0.4, 1]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("-m seed=3,4,5 train.lr=1,2", {"seed": 3, "num_seeds": 3, "sweep": {"lr": [1, 2]}}),
        ("-m 'seed=range(2,4)'", {"seed": 2, "num_seeds": 2, "sweep": {}}),
        ("sweep.seed=[40,1] num_seeds=2", {"num_seeds": 1, "sweep": {"seed": [1, 2, 40, 41]}}),
        ("-m policy.model_cfg.hidden_sizes=[8,8] 'log.name=\"a,b\"'", {"sweep": {}}),
        ("sweep.batch_size=[8,16] sweep.train.batch_size=null", {"sweep": {}}),
        ("sweep.config=[a,b] sweep.config=null", {"sweep": {}}),
        ("sweep.max_grad_norm=[1,2]", {"sweep": {"max_grad_norm": [1, 2]}}),  # null in the config
    ],
)
def test_floats_and_seeds_stay_one_run(words, expected, write):
    config = shown(f"--config sac/pendulum {words}")
    assert {key: config[key] for key in expected} == expected
    assert printed_config(write("again.yaml", json.dumps(config))) == config


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-m config=ppo/cartpole,dqn/cartpole policy.clip_eps=1", "run with config=dqn/cartpole: "),
        ("-m config=ppo/cartpole,dqn/cartpole clip_eps=1,2", "run with config=dqn/cartpole: "),
        ("sweep.config=[ppo/cartpole,ppo/cartpol]", "Did you mean 'ppo/cartpole'"),
        ("sweep.config=[[a]]", "expected a config's path or name, got a list"),
        (f"{PPO} sweep.env=[gymnax/cartpol,gymnax/acrobot]", "Did you mean 'gymnax/cartpole'"),
        (f"{PPO} sweep.normalize_obs=[yes,no] policy.gama=1", "(and 1 more)"),
        (f"{PPO} sweep.hiden_sizes=[1]", "Did you mean 'hidden_sizes'"),
        (f"{PPO} sweep.name=[a,b]", "could mean log.name or env.name"),
        (f"{PPO} sweep.algorithm=[ppo,dqn]", "Sweep policy.type"),
        (f"{PPO} sweep.batch_size=[]", "expected a list of values"),
        (f"{PPO} sweep.batch_size=[32,3.2e1]", "is the same as the one with train.batch_size=32"),
        (f"{PPO} sweep.log.name=[a,b]", "cannot be swept"),
        (f"{PPO} sweep.num_seeds=[1,2]", "cannot be swept"),
        (f"{PPO} sweep.seed=[0,1] num_seeds=2", "that far apart"),
        (
            f"{PPO} -m 'update_epochs=range(1,99)' 'batch_size=range(1,99)'",
            "limit for a study is 1,000",
        ),
        (f"{PPO} -m 'env=glob(*)'", "List the values"),
        (f"{PPO} -m batch_size=32,64 'log.name=b${{train.batch_size}}'", "give one log.name"),
        (f"{PPO} -m batch_size=32,64 log.name=a cluster.coordinator_address=auto", "--array"),
        (f"{PPO} -m batch_size=32,64 --run 2", "numbered from 0 to 1"),
        (f"{PPO} -m batch_size=32,64 --array", "SLURM_ARRAY_TASK_ID"),
        (f"{PPO} -m lr=1,2 --run 0", "this config is one run"),
        (f"{DQN} -m sampler.type=uniform,batch alpha=0.1,0.2", "has no effect"),
        (f"--config {os.devnull} sweep.config=[ppo/cartpole]", "Save it as a file"),
    ],
)
def test_a_study_that_cannot_be_is_refused(words, message, monkeypatch):
    monkeypatch.delenv("SLURM_ARRAY_TASK_ID", raising=False)
    done = scanrl_command("train", "--print-config", *shlex.split(words))
    assert done.returncode == 2 and message in done.stderr, done.stderr


def test_build_refuses_a_study_and_help_reads_one():
    with pytest.raises(scanrl.InputError, match=r"sweep\.batch_size: .* is a study"):
        scanrl.build("ppo/cartpole", ["sweep.batch_size=[32,64]"])
    assert "gae_lambda" in scanrl_command("train", "--config", "conf/study.yaml", "--help").stdout


def test_folders_are_safe_and_distinct_whatever_the_values():
    awkward = st.sampled_from(["a", "A", "a_2", "..", "../x", "a/b", "a b", "-", "x" * 300])
    text = st.text(st.characters(codec="ascii", exclude_characters="\0$?"), min_size=1)

    @settings(max_examples=15)
    @given(st.lists(awkward | text, min_size=2, max_size=5, unique=True))
    def check(values):
        study = printed_config("ppo/cartpole", f"sweep.log.project={json.dumps(values)}")
        folders = [run["folder"] for run in study["runs"]]
        assert each(study, "log.project") == values
        assert len({name.lower() for name in folders}) == len(values)
        assert all(re.fullmatch(r"\w[\w.+-]{0,110}", name) for name in folders)

    check()


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("eval_env=gymnax/acrobot", [("Acrobot-v1", None)]),
        ("eval_env.name=x +eval_env=gymnax/acrobot", [("Acrobot-v1", "x")]),
        (f"eval_env=[{BOTH}] eval_env.0.name=x", [("CartPole-v1", "x"), ("Acrobot-v1", None)]),
        ("eval_env.name=x", [("CartPole-v1", "x")]),
        ("eval_env.0.name=x eval_env.1.name=y", [("CartPole-v1", "x"), ("CartPole-v1", "y")]),
        ("eval_env=gymnax/acrobot eval_env=null", []),
    ],
)
def test_eval_env_chooses_from_the_env_group(words, expected):
    held_out = shown(f"{PPO} env.name=home {words}")["eval_env"]
    assert [env["task"] for env in held_out] == [task for task, _ in expected]
    assert all(
        name in (None, env["name"]) for env, (_, name) in zip(held_out, expected, strict=True)
    )


@pytest.mark.parametrize(
    "text",
    [
        "defaults: [/ppo/cartpole]\neval_env: gymnax/acrobot",
        "defaults: [/ppo/cartpole, eval_env: gymnax/acrobot]",
        "defaults: [/ppo/cartpole, /env@eval_env: gymnax/acrobot]",
    ],
)
def test_a_file_chooses_an_eval_env_that_a_swap_of_env_leaves_alone(text, write):
    config = printed_config(write("held.yaml", text), "env=gymnax/mountaincar")
    assert (config["env"]["task"], config["eval_env"][0]["task"]) == ("MountainCar-v0", TASKS[1])
