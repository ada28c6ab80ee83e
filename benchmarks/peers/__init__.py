"""Other kits, each installed in an environment of its own and run by a script in this folder."""

import importlib.metadata
import json
import subprocess
import sys
import threading
from pathlib import Path

from benchmarks.measure import HERE, Environment, Result, run_process

FOLDER = HERE / ".peers"
ONE_THREAD = {"PJRT_NPROC": "1", "OMP_NUM_THREADS": "1"}
_EXTRAS = {"jax-cuda12-plugin": "[cuda12]", "jax-cuda13-plugin": "[cuda13]", "libtpu": "[tpu]"}
_HOMES = {"sb3": "sbx", "sb3-contrib": "sbx"}  # all built on SB3, with one environment and script
_WITHOUT_DEPENDENCIES = {"evorl": "evorl-jax==0.1.1"}  # its file lists those that it needs
_installing = threading.Lock()


def install(peer: str, folder: Path) -> Path:
    """Install a peer once, with the same JAX as scanrl has here. Returns its Python."""
    peer = _HOMES.get(peer, peer)
    python, done = folder / peer / "bin" / "python", folder / peer / "installed"
    with _installing:
        if not done.exists():
            print(f"Installing {peer} in {folder / peer}", file=sys.stderr)
            names = {
                package.name.replace("_", "-") for package in importlib.metadata.distributions()
            }
            extra = next((extra for name, extra in _EXTRAS.items() if name in names), "")
            jax = f"jax{extra}=={importlib.metadata.version('jax')}"
            subprocess.run([sys.executable, "-m", "venv", folder / peer], check=True)
            pins = Path(__file__).with_name(f"{peer}.txt")
            pip = [str(python), "-m", "pip", "install", "-q"]
            subprocess.run([*pip, "-r", pins, jax], check=True)
            if package := _WITHOUT_DEPENDENCIES.get(peer):
                subprocess.run([*pip, "--no-deps", package], check=True)
            done.touch()
    return python


def run(
    peer: str, folder: Path, spec: Result, env: Environment, seed: int, script: str = "run"
) -> Result:
    """`spec` holds the arguments of the `main` in one of the peer's scripts, as `run_sbx.py`."""
    module = f"{__name__}.{script}_{_HOMES.get(peer, peer)}"
    words = [install(peer, folder), "-m", module, json.dumps({**spec, "first_seed": seed})]
    out, process = run_process(words, {**(env or {}), "PYTHONPATH": str(HERE.parent)})
    return json.loads(out.splitlines()[-1]) | process


def cached_in(folder: str | Path) -> dict[str, str]:
    """The environment variables that let a peer keep compiled programs, as scanrl does."""
    return {
        "AJAX_JAX_COMPILE_CACHE_DIR": str(folder),  # which Ajax reads instead
        "JAX_COMPILATION_CACHE_DIR": str(folder),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
