"""`${key}` references, as people who know Hydra write them."""

import shutil

import pytest
from runs import ROOT, printed_config, scanrl_command

BASE = "defaults: [ppo.yaml]\n"
TWO = "env: [{name: a, backend: gymnax, task: CartPole-v1, num_envs: 2}, "

# The file, the overrides, a key and its value.
RESOLVED = [
    ("log: {name: 'try_${seed}'}", "", "log.name", "try_0"),
    ("log: {name: 'try_${seed}'}", "seed=7", "log.name", "try_7"),
    ("train: {save_dir: '${log.log_dir}/kept'}", "", "train.save_dir", "./runs/kept"),
    ("", "log.name=${env.task}_${policy.type}", "log.name", "CartPole-v1_ppo"),
    ("", "log.name=g${policy.gamma}", "log.name", "g0.99"),
    ("", "log.name=g${policy.gamma} policy.type=dqn policy.gamma=.5", "log.name", "g0.5"),
    ("", "log.name=${train.lr}_${debug} train.lr=1e-3", "log.name", "0.001_False"),
    ("", "log.name=n${train.total_timesteps} train.total_timesteps=1e3", "log.name", "n1000"),
    ("log: {project: 010, name: 'x${.project}'}", "", "log.name", "x010"),
    ("log: {name: '${..log.project}'}", "", "log.name", "default_project"),
    ("log: {name: 'a${ seed }b'}", "", "log.name", "a0b"),
    ("seed: ${num_seeds}\nnum_seeds: ${env.num_envs}", "", "seed", 4),
    ("seed: ${env.0.num_envs}0", "", "seed", 40),
    ("seed: ${policy.model_cfg.hidden_sizes[1]}", "policy.model_cfg.hidden_sizes=[3,5]", "seed", 5),
    ("seed: ${policy.model_cfg.hidden_sizes.0}", "policy.model_cfg.hidden_sizes=[3]", "seed", 3),
    (
        "",
        "seed=9 policy.model_cfg.hidden_sizes=[${seed},${.0}]",
        "policy.model_cfg.hidden_sizes",
        [9, 9],
    ),
    ("", "log={name:\t${.project},project:\tp}", "log.name", "p"),
    ("train: {max_epochs: '${cluster.num_processes}'}", "", "train.max_epochs", None),
    (
        "env: {env_kwargs: {a: 2, b: '${.a}', c: '${.a}${.a}'}}",
        "",
        "env.env_kwargs",
        {"a": 2, "b": 2, "c": "22"},
    ),
    ("env: {env_kwargs: {n: '${..num_envs}'}}", "", "env.env_kwargs", {"n": 4}),
    (
        "env: {env_kwargs: '${buffer.storage}'}",
        "buffer.storage.type=unified",
        "env.env_kwargs.mode",
        "circular",
    ),
    (
        "env: {env_kwargs: {a: 1, b: 2}, init_params: '${.env_kwargs}'}",
        "env.init_params.b=${.a}",
        "env.init_params",
        {"a": 1, "b": 1},
    ),
    (
        "env: {env_kwargs: {a: 1, b: 2}, init_params: '${.env_kwargs}'}",
        "env.init_params.b=3 seed=${env.init_params.a}",
        "seed",
        1,
    ),
    (
        "env: [{backend: gymnax, task: CartPole-v1, num_envs: 2}]\nseed: ${env.num_envs}",
        "",
        "seed",
        2,
    ),
    (TWO + "'${.0}']", "env.1.name=b seed=${env[1].num_envs}", "seed", 2),
    (
        "policy: {gamma: 0.5, policy_kwargs: {gae_lambda: '${..gamma}'}}",
        "",
        "policy.gae_lambda",
        0.5,
    ),
    (
        "policy: {policy_kwargs: {gamma: 0.5, clip_eps: '${.gamma}'}}",
        "train.lr=${policy.policy_kwargs.clip_eps}",
        "train.lr",
        0.5,
    ),
    ("sweep: {lr: ['${train.lr}', 1]}", "", "sweep.lr", [3e-4, 1]),
    ("algo: dqn\npolicy: {type: '${algo}'}", "", "policy.type", "dqn"),
    ("lr: 0.5\ntrain: {lr: '${lr}'}", "lr=0.25", "train.lr", 0.25),
    ("paths: {root: /a}\nlog: {log_dir: '${paths.root}/b'}", "", "log.log_dir", "/a/b"),
    ("tag: a\nlog: {name: 'x${tag}'}", "log.name=plain", "log.name", "plain"),
    ("log: {name: '${oc.env:USER}'}", "log.name=plain", "log.name", "plain"),
    ("a: true\nb: 1e-3\nlog: {name: '${a}_${b}'}", "", "log.name", "True_0.001"),
    ("seed: ???", "seed=3", "seed", 3),
    ("env: {num_envs: '???'}", "", "env.num_envs", 4),
    ("log:\n  name: \\${seed}", "", "log.name", "${seed}"),
    ("log:\n  name: a\\\\${seed}", "", "log.name", "a\\0"),
    ("log:\n  name: x${.project}\n  project: \\${seed}", "", "log.name", "x${seed}"),
    ("log:\n  name: a\\b $c {d} why???", "", "log.name", "a\\b $c {d} why???"),
    ("log:\n  name: !!str ???", "", "log.name", "???"),
]
REFUSED = {
    "seed: ${sed}": "a.yaml:2: seed: ${sed} names no key that has a value. Did you mean 'seed'?",
    "log:\n  name: a${policy.gama}": "a.yaml:3: log.name: ${policy.gama} names no key",
    "seed: ${env.1.num_envs}": "names no key",
    "seed: ${env.task.x}": "names no key",
    "seed: ${policy.model_cfg.hidden_sizes[1]}\npolicy: {model_cfg: {hidden_sizes: [8]}}": "no key",
    TWO + "{backend: gymnax, task: Acrobot-v1}]\nseed: ${env.num_envs}": "names no key",
    "seed: ${..seed}": "climbs above the top",
    "seed: ${seed}": "a.yaml:2: seed: references go round in a circle: seed → seed.",
    "seed: ${num_seeds}\nnum_seeds: 1${seed}": "circle: seed → num_seeds → seed",
    "env:\n  env_kwargs:\n    a: ${env}": "a.yaml:4: env.env_kwargs.a: references go round",
    "seed: ${seed.x}": "circle",
    "log:\n  name: ${oc.env:NO_SUCH}": "a.yaml:3: log.name: the environment variable NO_SUCH is",
    "log:\n  name: a_${now:%H-%M}": "calls a resolver",
    "log:\n  name: ${eval:'${seed} * 2'}": "calls a resolver",
    "log:\n  name: ${log.${seed}}": "${log.0} names no key",
    "log:\n  name: ${seed": "is not a reference",
    "log:\n  name: ${}": "is not a reference",
    "log:\n  name: ${hydra.job.name}": "names no key",
    "log:\n  name: ???": "a.yaml:3: log.name: ??? asks for a value",
    "env:\n  env_kwargs:\n    a: ['???']": "env.env_kwargs.a.0: ??? asks",
    "log:\n  name: a${train}": "is a mapping, so it cannot go in a text",
    "train:\n  save_dir: ${log.log_dir}/${log.name}": "${log.name} is nothing",
    "log: {name: ${seed}}": "put quotes around",
    "seed: ${env.task}": "a.yaml:2: seed: expected integer",
    "gamma: 0.5\nlog: {name: 'g${gamma}'}": "gamma: unknown key. Did you mean 'policy.gamma'?",
    "paths: {a: x, b: y}\nlog: {name: '${paths.a}'}": "paths.b: no reference names this",
    "unused: 1\nlog: {name: 'a${seed}'}": "unused: unknown key",
}
GROWING = {
    "1,000,000 characters": "a0: xx\n"
    + "".join(f"a{n + 1}: ${{a{n}}}${{a{n}}}\n" for n in range(60)),
    "200,000 values": "a0: []\n" + "".join(f"a{n + 1}: [{f'$$a{n}$, ' * 9}]\n" for n in range(20)),
    "32 levels": "a0: []\n" + "".join(f"a{n + 1}: [$$a{n}$]\n" for n in range(50)),
    "100 keys": "".join(f"a{n}: x${{a{n + 1}.b}}\n" for n in range(5000)),
}


def at(config, key):
    for name in key.split("."):
        config = config[name]
    return config


@pytest.mark.parametrize(("text", "overrides", "key", "value"), RESOLVED)
def test_a_reference_is_resolved_and_reads_back(text, overrides, key, value, ppo, write):
    words = ["train", "--print-config", "--config"]
    first = scanrl_command(
        *words, write("a.yaml", BASE + text), *filter(None, overrides.split(" "))
    )
    assert first.returncode == 0, first.stderr
    assert scanrl_command(*words, write("b.yaml", first.stdout)).stdout == first.stdout
    assert at(printed_config("b.yaml"), key) == value


@pytest.mark.parametrize("text", REFUSED)
def test_refused(text, ppo, write, refusal):
    message = refusal(write("a.yaml", BASE + text))
    assert REFUSED[text] in message
    assert "\n" not in message


@pytest.mark.parametrize("limit", GROWING)
def test_expansion_is_bounded(limit, write, refusal):
    text = GROWING[limit].replace("$$", "'${").replace("$,", "}',").replace("$]", "}']")
    assert limit in refusal(write("a.yaml", text))


def test_every_bad_reference_is_named_where_it_stands(ppo, write, refusal):
    write("log/mine.yaml", "project: p\nname: ${nowhere}")
    message = refusal(write("a.yaml", "defaults: [ppo.yaml, log: mine]"), ["seed=${now:%s}"])
    assert "log/mine.yaml:2: log.name: ${nowhere}" in message
    assert "override seed=${now:%s}: seed:" in message


def test_references_in_a_population(pbt, write):
    write("agent/mine.yaml", "policy: {type: '${algo}', clip_eps: '${train.lr}'}")
    text = "defaults: [pbt.yaml, agent@target_workflow: mine]\nalgo: ppo\nseed: ${pop_size}"
    got = printed_config(write("a.yaml", text), "log.name=g${target_workflow.policy.gamma}")
    assert (got["seed"], got["log"]["name"]) == (16, "g0.99")
    assert got["target_workflow"]["policy"]["clip_eps"] == 3e-4


def test_a_path_stays_beside_the_file_that_states_it(ppo, write):
    task = write("far/task.py", "class Mine: ...")
    write("far/base.yaml", "mine: task.py:Mine")
    config = write("a.yaml", "defaults: [ppo.yaml, far/base]\nenv: {task: '${mine}'}")
    assert printed_config(config)["env"]["task"] == f"{task}:Mine"


@pytest.fixture
def old_run(tmp_path):
    """A released run whose names were taken as they stood."""
    run = shutil.copytree(ROOT / "tests/fixtures/format1_dqn", tmp_path / "try_${seed}")
    text = (run / "config.yaml").read_text()
    for old, new in {
        "format1_dqn": run.name,
        "default_project": "${now:%Y}",
        "./runs": str(tmp_path),
    }.items():
        assert old in text
        text = text.replace(old, new)
    (run / "config.yaml").write_text(text)
    return run


def test_a_stored_config_is_plain_text(old_run, write):
    printed = scanrl_command("train", "--config", old_run, "--print-config").stdout
    for config in (old_run, write("copy.yaml", printed)):
        log = printed_config(config)["log"]
        assert (log["name"], log["project"]) == ("try_${seed}", "${now:%Y}")
    assert printed_config(old_run, "log.name=new_${seed}")["log"]["name"] == "new_0"
