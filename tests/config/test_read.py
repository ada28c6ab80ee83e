"""Files and overrides as people write them."""

import json
from pathlib import Path

import printing
import pytest
import yaml
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from runs import ROOT, printed_config, scanrl_command

FILES = sorted((ROOT / "configs").glob("*/*.yaml"))
SHIPPED = [f"{path.parent.name}/{path.stem}" for path in FILES if path.parent.name != "agent"]
FUZZ = settings(
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=100,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
SPELLINGS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without bom": lambda text: text.encode("utf-16-be"),
    "json": lambda text: json.dumps(yaml.safe_load(text), indent="\t").encode(),
    "markers": lambda text: f"---\n{text}...\n---\n".encode(),
    "case": lambda text: text.replace("Buffer", "BUFFER").replace("false", "No").encode(),
}


@pytest.mark.parametrize("name", SHIPPED)
def test_a_shipped_config_prints_the_same_when_fed_back(name, write):
    text = printing.text(name)
    assert printing.text(write("printed.yaml", text)) == text


@pytest.mark.parametrize("name", ["dqn/cartpole", "pbt/ppo_cartpole"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings_of_a_file(name, spelling, write):
    text = printing.text(name)
    assert printing.text(write("other.yaml", SPELLINGS[spelling](text))) == text


@pytest.mark.parametrize("text", ["1e6", "1_000_000", "1.0E+6", "1000000.0", "'1e6'", "01000000"])
def test_spellings_of_an_integer(text, ppo):
    total = printing.keys(ppo, [f"train.total_timesteps={text}"]).train.total_timesteps
    assert (total, type(total)) == (10**6, int)


@pytest.mark.parametrize(
    "name", ["no", "010", "2026-01-01", "1e3", "1.10", "12:30", "None", "ü\xa0é"]
)
def test_a_name_stays_text(name, ppo, write):
    in_file = printing.text(write("named.yaml", f"{ppo.read_text()}log:\n  name: {name}\n"))
    assert printing.text(ppo, [f"log.name={name}"]) == in_file
    assert printing.keys(write("again.yaml", in_file)).log.name == name


@pytest.mark.parametrize("path", ["/a b/c #d", "[old] runs", "a: b", "{x}", "a=b", "*", "!x"])
def test_a_path_in_an_override_stays_text(path, ppo):
    assert printing.keys(ppo, [f"log.log_dir={path}"]).log.log_dir == path


def test_small_conveniences(ppo):
    overrides = ["log.log_dir=~", "train.save_dir=~/c", "log.level=warining", "train.parallel=None"]
    got = printing.keys(ppo, [*overrides, "env.backend=PGX", "env.task=2048"])
    assert (got.log.log_dir, got.train.save_dir) == (str(Path.home()), str(Path.home() / "c"))
    assert (got.log.level, got.train.parallel) == ("WARNING", None)
    assert (got.env.backend, got.env.task) == ("pgx", "2048")


def test_untyped_values(ppo, write):
    text = printing.text(ppo, ["env.env_kwargs={a: 1e-3, b: '1e-3', c: [1, off], d: null, e: x}"])
    expected = {"a": 0.001, "b": "1e-3", "c": [1, False], "d": None, "e": "x"}
    assert printed_config(write("again.yaml", text))["env"]["env_kwargs"] == expected


def test_json_with_an_escaped_emoji(ppo, write):
    data = printed_config(ppo, "log.name=🙂")
    assert printing.keys(write("run.json", json.dumps(data))).log.name == "🙂"


def test_anchors_merge_keys_and_empty_groups(write):
    text = """
        defaults: [/agent: ppo]
        env:
          - &first {name: a, backend: gymnax, task: CartPole-v1, num_envs: 8}
          - {name: b, <<: *first}
        policy:
        log:
        train: {max_epochs: 1, batch_size: 16}
    """
    envs = printing.keys(write("mix.yaml", text)).env
    assert [(env.name, env.num_envs) for env in envs] == [("a", 8), ("b", 8)]


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 20))
CHAIN = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 2000))
BAD_FILES = {
    "limit of 1,000,000 bytes": "#" * 1_000_001,
    "limit of 32 levels": "a: " + "[" * 100_000,
    "bad.yaml:32: nests deeper": CHAIN,
    "limit of 200,000 values": BOMB,
    "names no finished anchor": "a: &a [*a]",
    "bad.yaml:1: the tag !!python/name:builtins.dict": "seed: !!python/name:builtins.dict ''",
    "bad.yaml:3: seed: is repeated (first at bad.yaml:1)": "seed: 1\ndebug: no\nseed: 2",
    "no-break space": "debug: no\nseed:\xa01\nverbose: no",
    "Markdown fence": "```yaml\nseed: 1\n```",
    "not tabs": "train:\n\tlr: 1",
    "bad.yaml:2: is not UTF-8": b"seed: 1\n# \xe9\n",
    "second document": "seed: 1\n---\nseed: 2",
    "expected `key: value` lines, got a list": "- seed: 1",
    "a key must be a name": "[a]: 1",
    "env: expected a backend and a task": "",
    "and more": "".join(f"key{n}: 1\n" for n in range(5000)),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_bad_files(message, write, refusal):
    assert message in refusal(write("bad.yaml", BAD_FILES[message]))


@FUZZ
@given(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"), min_size=1))
def test_any_text_survives_printing(ppo, write, text):
    assume("${" not in text and text != "???")
    quoted = yaml.dump(text, default_style='"', width=10**6).strip()
    printed = printing.text(ppo, [f"log.project={quoted}", f"env.env_kwargs.x={quoted}"])
    again = printing.keys(write("again.yaml", printed.encode()))
    assert (again.log.project, vars(again.env.env_kwargs)) == (text, {"x": text})


@pytest.mark.parametrize(
    "name", ["ppo/cartpole", pytest.param("pbt/sac_pendulum", marks=pytest.mark.slow)]
)
def test_any_shape_at_any_key_loads_and_reads_back_or_is_refused(name, write):
    def keys(data, prefix=""):
        for key, value in data.items():
            yield prefix + key
            if isinstance(value, dict):
                yield from keys(value, f"{prefix}{key}.")

    loaded = 0
    for key in keys(printed_config(name)):
        for value in ("null", "[{a: 1}]", "{a: 1}", "0"):
            result = scanrl_command("train", "--print-config", "--config", name, f"{key}={value}")
            if result.returncode == 2:
                continue
            assert printing.text(write("again.yaml", result.stdout)) == result.stdout
            loaded += 1
    assert loaded > 20
