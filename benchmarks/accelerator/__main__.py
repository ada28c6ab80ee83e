"""Compile scanrl's and Rejax's training for an H100, and count what an epoch costs there.

python -m benchmarks.accelerator [WORKLOAD ...] [--json]
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks import peers
from benchmarks.measure import HERE, Result, Results, run_process
from benchmarks.tables import show
from benchmarks.workloads import workloads as timed_workloads

_JAX = "jax[cuda13]==0.11.2"
_MANY = 2048
_MOST_ITEMS = _MANY * 100_000  # in all replay buffers, so that they fit on the card
_CARDS = 8
_ONE_AND_MANY = ("ppo-1", "ppo-minatar", "ppo-brax", "dqn", "sac", "pbt")
_SPREAD = ("ppo-2048", "dqn-2048", "sac-2048")  # also compiled for several cards
_RECURRENT = ("ppo-rnn", "ppo-mingru", "ppo-transformer")
_ALONE = {
    "ppo-cheetah": {"defaults": ["/large/cheetah"]},
    "ppo-craftax": {"defaults": ["/large/craftax"], "env": {"task": "Craftax-Classic-Symbolic-v1"}},
    "flashsac": {
        "defaults": ["/flashsac/pendulum"],
        "policy": {"model_cfg": {"hidden_sizes": [128, 128], "critic_hidden_sizes": [256, 256]}},
        "train": {"batch_size": 512},
    },
    "mappo": {"defaults": ["/mappo/simple_spread"]},
    "alphazero": {"defaults": ["/alphazero/connect_four"]},
}
_EXTRAS = "playground,pgx,jumanji,jaxmarl,craftax,mctx,box2d,mujoco,atari"


def workloads() -> dict[str, Result]:
    """Those of `benchmarks.speed` that Rejax can run, and each with 2,048 members.

    Then those that scanrl alone is compiled for.
    """
    timed, found = timed_workloads(on_accelerator=True), {}
    for name in _ONE_AND_MANY:
        spec = timed[name]
        ours, theirs = spec["scanrl"], spec.get("rejax") or spec["rejax_counted"]
        key = "pop_size" if "pop_size" in ours else "num_seeds"
        for label, count in {
            name: ours.get(key, 1),
            f"{name.removesuffix('-1')}-{_MANY}": _MANY,
        }.items():
            rejax = {"algorithm": theirs["algorithm"], "config": theirs["config"], "seeds": count}
            found[label] = {"scanrl": ours | {key: count}, "rejax": rejax}
            if count * theirs["config"].get("buffer_size", 0) > _MOST_ITEMS:
                found[label]["scanrl"]["buffer"] = {"capacity": _MOST_ITEMS // count}
                rejax["config"] = rejax["config"] | {"buffer_size": _MOST_ITEMS // count}
    narrow = found["ppo-2048"]["scanrl"]
    narrow = narrow | {"train": narrow["train"] | {"precision": "bfloat16"}}
    recurrent = {name: timed[name]["scanrl"] for name in _RECURRENT}
    alone = {"ppo-2048-bfloat16": narrow, **recurrent, **_ALONE}
    return found | {name: {"scanrl": config} for name, config in alone.items()}


def install(folder: Path) -> None:
    """JAX for CUDA, with this checkout. Rejax needs an older gymnax, so those two lie apart."""
    done = folder / "installed"
    if done.exists() and done.read_text() == f"{_JAX} {_EXTRAS}":
        return
    print(f"Installing {_JAX} (5 GB) in {folder}", file=sys.stderr)
    subprocess.run([_new_python(), "-m", "venv", folder], check=True)
    pip: list[Any] = [folder / "bin" / "python", "-m", "pip", "install", "-q"]
    apart: list[Any] = [
        "--no-deps",
        "--target",
        folder / "rejax",
        "-r",
        HERE / "peers" / "rejax.txt",
    ]
    together: list[Any] = [_JAX, "distrax", "six", "-e", f"{HERE.parent}[{_EXTRAS}]"]
    for words in (together, apart):
        subprocess.run([*pip, *words], check=True, stdout=sys.stderr)
    done.write_text(f"{_JAX} {_EXTRAS}")


def _new_python() -> str:
    """An interpreter that this JAX supports."""
    if sys.version_info >= (3, 12):
        return sys.executable
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv", "versions")
    for name in ("python3.12", "python3.13"):
        for path in filter(None, (shutil.which(name), *pyenv.glob(f"*/bin/{name}"))):
            if subprocess.run([path, "-V"], capture_output=True).returncode == 0:
                return str(path)
    sys.exit(f"{_JAX} needs Python 3.12 or later. Put python3.12 on the PATH.")


def compile_with(kit: str, folder: Path, arguments: Result) -> Result:
    paths = [HERE.parent, *[folder / "rejax"] * (kit == "rejax")]
    env = {
        "JAX_PLATFORMS": "cpu",
        "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "0",
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
    }
    module = f"benchmarks.accelerator.compile_{kit}"
    out, _ = run_process([folder / "bin" / "python", "-m", module, json.dumps(arguments)], env)
    return json.loads(out.splitlines()[-1])


def measure(name: str, workload: Result, folder: Path, dump: Path | None) -> Result:
    print(f"Compiling {name}", file=sys.stderr)
    given = {"config": workload["scanrl"], "cards": 1, "dump": dump and str(dump / f"{name}.hlo")}
    ours = compile_with("scanrl", folder, given)
    if name in _SPREAD:
        spread = compile_with("scanrl", folder, given | {"cards": _CARDS, "dump": None})
        ours[f"on_{_CARDS}_cards"] = spread
    if "rejax" not in workload:
        return {"scanrl": ours}
    theirs = workload["rejax"] | {"steps_per_epoch": ours["steps_per_epoch"]}
    return {"scanrl": ours, "rejax": compile_with("rejax", folder, theirs)}


def report(entries: dict[str, Result], results: Path) -> None:
    def pair(entry: Result, key: str, form: str) -> str:
        return " / ".join(
            f"{entry[kit][key]:{form}}" for kit in ("scanrl", "rejax") if kit in entry
        )

    def row(name: str, entry: Result) -> list[str]:
        ours, theirs = entry["scanrl"], entry.get("rejax")
        ratio = f"{ours['launches'] / theirs['launches']:.2f}" if theirs else ""
        return [
            *(f"`{name}`", pair(entry, "launches", ",.0f"), ratio, pair(entry, "waits", ",.0f")),
            *(f"{ours[key]:,.0f}" for key in ("written_mib", "init_launches")),
            *(pair(entry, "scratch_mib", ",.1f"), pair(entry, "compile_s", ".0f")),
        ]

    rows = [row(name, entry) for name, entry in entries.items()]
    header = ["Workload", "Launches", "Ratio", "Waits", "Written MiB", "`init`"]
    header += ["Scratch MiB", "Compile CPU-s"]
    show("accelerator", results, header, rows)
    rows = [
        [f"`{name}`", f"{spread['launches']:,}", spread["collectives"], spread["buffer_copies"]]
        for name, entry in entries.items()
        if (spread := entry["scanrl"].get(f"on_{_CARDS}_cards"))
    ]
    if rows:
        header = [f"On {_CARDS} cards", "Launches", "Exchanges", "Copies of the replay buffer"]
        show("accelerator cards", results, header, rows)


def main() -> None:
    known = workloads()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(known)}")
    parser.add_argument("--json", action="store_true", help="print JSON, and save nothing")
    parser.add_argument("--jobs", type=int, default=1, help="workloads to compile at once")
    parser.add_argument("--dump", type=Path, help="a folder for the text of scanrl's programs")
    parser.add_argument("--peers", type=Path, default=peers.FOLDER, help="where to install")
    args = parser.parse_args()
    if unknown := set(args.workloads) - known.keys():
        parser.error(f"no workload {', '.join(unknown)}; choose from {', '.join(known)}")
    folder, names = args.peers.resolve() / "h100", args.workloads or list(known)
    install(folder)
    if args.dump:
        args.dump.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(args.jobs) as pool:
        measured = pool.map(lambda name: measure(name, known[name], folder, args.dump), names)
        if args.json:
            print(json.dumps(dict(zip(names, measured, strict=True))))
            return
        results = Results(HERE / "results" / "accelerator.json")
        for name, entry in zip(names, measured, strict=True):
            results.put(name, entry)
    report({name: results.entries[name] for name in known if name in results.entries}, results.path)


if __name__ == "__main__":
    main()
