"""Gather the packages that a GPU machine with no network is likely to lack, in one small file.

python -m benchmarks.gpu.kit [--python 3.12]

That machine must have JAX for its GPU, flax, optax, Orbax, pytest with xdist, hypothesis and the
usual scientific packages. The kit has the rest, without their dependencies.
"""

import argparse
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from pathlib import Path

from benchmarks.measure import HERE

KIT = HERE.parent / "build" / "gpu-kit.tar.xz"
_PROJECT = tomllib.loads((HERE.parent / "pyproject.toml").read_text("utf-8"))["project"]
_PACKAGES = (
    "gymnax>=1.1,<2 gymnasium>=1.1,<2 farama-notifications orjson google-crc32c brax>=0.14.2,<0.15 "
    "mujoco>=3.17,<4 mujoco-mjx>=3.17,<4 playground>=0.2,<0.3 pgx>=2.6,<3 craftax>=1.6.1,<2 "
    "ml-collections jaxopt trimesh mediapy svgwrite tensorboardX importlib-resources "
    "distrax tfp-nightly rlax dm-env dm-tree gast decorator omegaconf>=2.4,<3 "
    "mctx chex toolz jaxmarl>=0.2,<0.3 jaxtyping wadler-lindig safetensors"
)
_UNUSED = ("mujoco/experimental", "bin", "mctx/_src/tests")


def gather(python: str) -> None:
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    pip += ["--only-binary=:all:", f"--python-version={python}"]
    pip += [f"--platform=manylinux_2_{minor}_x86_64" for minor in (28, 27, 24, 17)]
    pip += ["--platform=manylinux2014_x86_64"]
    # Rejax needs an older gymnax, so those two lie apart.
    wanted = {"packages": _PACKAGES.split(), "rejax": ["-r", str(HERE / "peers" / "rejax.txt")]}
    with tempfile.TemporaryDirectory() as folder:
        for name, words in wanted.items():
            subprocess.run([*pip, "--target", Path(folder, name), *words], check=True)
        for name in _UNUSED:
            shutil.rmtree(Path(folder, "packages", name), ignore_errors=True)
        KIT.parent.mkdir(exist_ok=True)
        with tarfile.open(partial := KIT.with_suffix(".partial"), "w:xz") as archive:
            archive.add(folder, ".")
    partial.replace(KIT)
    print(f"{KIT}: {KIT.stat().st_size / 2**20:.0f} MiB. Take it along with this checkout.")


def unpack(folder: Path) -> None:
    """Put the kit in `folder`, and among its packages this checkout as it is now."""
    if not KIT.exists():
        sys.exit(f"{KIT} is missing. Run `make gpu-kit` where there is a network, and bring it.")
    with tarfile.open(KIT) as archive:
        archive.extractall(folder, filter="data")
    root, package = HERE.parent, folder / "packages" / "scanrl"
    shutil.copytree(root / "src" / "scanrl", package)
    for name in ("algos", "configs", "envs"):
        shutil.copytree(root / name, package / name)
    version = _PROJECT["version"]
    (about := package.with_name(f"scanrl-{version}.dist-info")).mkdir()
    (about / "METADATA").write_text(f"Metadata-Version: 2.1\nName: scanrl\nVersion: {version}\n")
    script = _PROJECT["scripts"]["scanrl"]
    (about / "entry_points.txt").write_text(f"[console_scripts]\nscanrl = {script}\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--python", default="3.12", help="the GPU machine's version")
    gather(parser.parse_args().python)
