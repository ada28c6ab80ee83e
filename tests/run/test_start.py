"""How JAX starts: with which devices and tuning, whatever the user's files and machine."""

import json
import logging
import os
import shlex
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import jax
import pytest
from jax._src import hardware_utils
from runs import ALGOS, TINY, command, edited, finish, start, summary, train

import scanrl
from scanrl._speed import cpu
from scanrl._speed.cpu import usable_cores
from scanrl._speed.lanes import LANE

MAIN = 'if __name__ == "__main__":'
EARLY = "ONES = jnp.ones(3)\n"
# Stands in for the algorithm's `init`: it tells how JAX was started, and saves the training.
TELL = """
def init(*_):
    import json, os, pathlib, sys
    names = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
    print(json.dumps({
        "devices": jax.device_count(),
        "mesh": dict(jax.sharding.get_abstract_mesh().shape),
        "flags": os.environ.get("XLA_FLAGS", ""),
        "threads": sum("Eigen" in name for name in names),
        "pool": os.environ.get("PJRT_NPROC"),
        "optimised": sys.flags.optimize,
    }), flush=True)
    os._exit(0)
"""
PAIRED = "train.max_rollout_steps=64"
SCRIPT = Path(sys.executable).with_name("scanrl")


def told(folder, entry, *words, top="", env=None):
    file = edited(folder, ALGOS / "ppo.py", (MAIN, f"{top}{TELL}\n{MAIN}"))
    rest = command(folder / "run", "ppo", PAIRED, *words)[1:]
    config, small = TINY["ppo"]
    call = f"import scanrl; scanrl.train({config!r}, {[*small, *words]}, algorithm='mine.py')"
    program = {
        "file": [file, *rest],
        "module": ["-m", "mine", *rest],
        "package": ["-m", "scanrl", "train", *rest, f"policy.type={file}"],
        "script": [SCRIPT, "train", *rest, f"policy.type={file}"],
        "call": ["-c", call],
        "late call": ["-c", f"import jax; jax.devices(); {call}"],
    }[entry]
    env = {"PJRT_NPROC": "", "XLA_FLAGS": ""} | (env or {})
    result = finish(start("-O", "-W", "ignore", *program, cwd=folder, env=env))
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout) | {"said": result.stderr}


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    return told(tmp_path_factory.mktemp("usual"), "file")


def test_a_cpu_is_tuned(usual):
    assert usual["devices"] == min(2, usable_cores()) and "while_loop" in usual["flags"]
    assert (LANE in usual["mesh"]) == (usable_cores() > 1) and not usual["pool"]


@pytest.mark.parametrize(
    "entry",
    ["file", *(pytest.param(x, marks=pytest.mark.slow) for x in ("module", "package", "script"))],
)
def test_an_array_at_module_level_changes_nothing(entry, usual, tmp_path):
    assert told(tmp_path, entry, top=EARLY) == usual


@pytest.mark.slow
def test_nor_does_it_from_python_unless_jax_ran_before_the_call(tmp_path):
    assert told(tmp_path, "call", top=EARLY) == told(tmp_path, "call")
    assert "warning: JAX had already started" in told(tmp_path, "late call")["said"]


@pytest.mark.slow
def test_a_run_that_started_afresh_prints_its_own_command(tmp_path):
    file, run = edited(tmp_path, ALGOS / "ppo.py", (MAIN, EARLY + MAIN)), tmp_path / "run"
    words = [str(file), *command(run, "ppo", "train.max_epochs=null", "cluster.num_devices=3")[1:]]
    process = start(*words)
    try:
        while not (run / "metrics.jsonl").exists() and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(signal.SIGTERM)
    finally:
        result = finish(process, 60)
    assert result.returncode == 143 and summary(run)["status"] == "interrupted", result.stderr
    assert shlex.split(result.stderr.splitlines()[-1]) == [sys.executable, *words, "--resume"]


def test_the_switch_turns_all_tuning_off(tmp_path, monkeypatch):
    off = told(tmp_path, "file", "cluster.num_devices=2", env={"SCANRL_CPU_TUNING": "0"})
    assert not off["flags"] and LANE not in off["mesh"]
    monkeypatch.setenv("SCANRL_CPU_TUNING", "0")
    assert cpu.options("cpu") == cpu.options("cpu", once=True) == {}


def at_start(*overrides, before=""):
    """The environment and device count that JAX would start with. It is not really started."""
    script = f"""
import json, os, jax, scanrl
def tell():
    told = [os.environ.get(name) for name in ("XLA_FLAGS", "PJRT_NPROC")]
    print(json.dumps([*told, jax.config.jax_num_cpu_devices]), flush=True)
    os._exit(0)
jax.devices = tell
del os.environ["PJRT_NPROC"]
os.environ.pop("XLA_FLAGS", None)
{before}
scanrl.train("ppo/cartpole", {list(overrides)})
"""
    result = finish(start("-c", script))
    assert result.returncode == 0, result.stderr
    return (*json.loads(result.stdout), result.stderr)


def test_a_gpu_gets_no_cpu_setting():
    on_gpu = "jax.config.update('jax_platforms', 'cuda')"
    assert at_start(before=on_gpu)[:3] == (None, None, -1)


def test_every_program_of_a_deterministic_run_is_compiled_so(tmp_path, monkeypatch):
    usual, given = jax.stages.Lowered.compile, []
    monkeypatch.setattr(cpu, "_dropped", set())
    monkeypatch.setattr("scanrl._runner.reuse.is_wanted", lambda: False)
    monkeypatch.setattr(
        jax.stages.Lowered, "compile", lambda self, x: given.append(x) or usual(self, x)
    )
    train(tmp_path / "run", "ppo", "cluster.deterministic=true")
    assert len(given) == 3 and all(x["xla_gpu_deterministic_ops"] for x in given)
    assert not cpu._dropped


@pytest.mark.parametrize(
    ("width", "switch", "expected"),
    [(64, 1, "1"), (512, 1, "8"), pytest.param(64, 0, None, marks=pytest.mark.slow)],
)
def test_only_wide_networks_get_a_thread_pool(width, switch, expected):
    before = (
        "from scanrl._runner import devices; devices.usable_cores = lambda: 8;"
        f"os.environ['SCANRL_CPU_TUNING'] = '{switch}'"
    )
    assert at_start(f"policy.model_cfg.hidden_sizes=[{width}]", before=before)[1] == expected


@pytest.mark.parametrize(
    "option", [{"xla_cpu_no_more": True}, {"xla_cpu_experimental_ynn_fusion_type": "NO_MORE"}]
)
def test_an_option_that_xla_lacks_is_dropped_with_a_warning(option, monkeypatch):
    monkeypatch.setattr(cpu, "_OPTIONS", cpu._OPTIONS | option)
    monkeypatch.setattr(cpu, "_dropped", set())
    with mock.patch.object(logging.getLogger("scanrl"), "warning") as warning:
        for number in (1, 2):
            lowered = jax.jit(lambda x, number=number: x + number).lower(1)
            assert int(cpu.compile(lowered, "cpu")(1)) == 1 + number
    assert warning.call_count == 1 and next(iter(option)) in warning.call_args[0][0]
    assert "xla_cpu_prefer_vector_width" in cpu.options("cpu") and cpu.options("gpu") == {}


@pytest.mark.parametrize(
    ("has_gpu", "platforms", "warns"), [(True, "", True), (True, "cpu", False), (False, "", False)]
)
def test_a_gpu_that_jax_cannot_use_is_named(has_gpu, platforms, warns, monkeypatch, capsys):
    monkeypatch.setattr(hardware_utils, "has_visible_nvidia_gpu", lambda: has_gpu)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    jax.config.update("jax_platforms", platforms)
    try:
        with pytest.raises(scanrl.InputError, match="num_devices"):  # a quick end, after the start
            scanrl.train("ppo/cartpole", ["cluster.num_devices=200"])
    finally:
        jax.config.update("jax_platforms", os.environ["JAX_PLATFORMS"])
    assert ("make train DEVICE=cuda13" in capsys.readouterr().err) == warns
