"""`make train DEVICE=...`, with a Python that only notes what it is asked to do."""

import os
import shutil
import subprocess

import pytest
from runs import ROOT


@pytest.fixture
def make(tmp_path):
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    python = tmp_path / ".venv" / "bin" / "python"
    python.parent.mkdir(parents=True)
    python.write_text('#!/bin/sh\necho "$@"\n')
    python.chmod(0o755)
    env = {"PATH": os.environ["PATH"]}  # without the flags of any make that runs this test
    options = {"cwd": tmp_path, "env": env, "capture_output": True, "text": True}
    return lambda *words: subprocess.run(["make", "--silent", *words], **options)


def test_a_device_is_installed_once_and_replaced_when_it_changes(make):
    assert "--editable .\n" in make("train").stdout
    assert "pip" not in make("train").stdout
    assert "--editable .[cuda13]" in make("train", "DEVICE=cuda13").stdout
    assert "pip" not in make("train", "DEVICE=cuda13").stdout + make("train").stdout
    assert "--editable .[dev,cuda13]" in make("install").stdout
    removed, installed, trained = make("train", "DEVICE=cuda12").stdout.splitlines()
    assert "uninstall" in removed and "jax-cuda13-plugin" in removed
    assert installed.endswith(".[cuda12]") and "scanrl train" in trained
    assert "jax-cuda12-plugin" in make("train", "DEVICE=cpu").stdout


@pytest.mark.parametrize("device", ["gpu", "cuda12 tpu", "%", ""])
def test_an_unknown_device_is_refused_with_the_choices(device, make):
    result = make("train", f"DEVICE={device}")
    assert result.returncode and not result.stdout and "cpu cuda12 cuda13 tpu" in result.stderr
