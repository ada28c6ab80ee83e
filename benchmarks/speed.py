"""Time each workload beside a peer, which is installed in an environment of its own.

python -m benchmarks.speed [WORKLOAD ...] [--repeats N]
"""

import argparse
import importlib.metadata
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import yaml

from benchmarks.measure import HERE, Result, Results, print_table, run_process, train

WORKLOADS = {path.stem: path for path in sorted((HERE / "workloads").glob("*.yaml"))}
# A peer runs as it comes, and again with any of these that its workload lists under `also`.
TUNINGS = {
    "one thread": {"PJRT_NPROC": "1"},
    "a device per core": {"PJRT_NPROC": "1", "JAX_NUM_CPU_DEVICES": str(os.cpu_count())},
}


def peer_python(peer: str, folder: Path) -> Path:
    """Install a peer once, with the same JAX as scanrl has here."""
    python, done = folder / peer / "bin" / "python", folder / peer / "installed"
    if not done.exists():
        print(f"Installing {peer} in {folder / peer}", file=sys.stderr)
        jax = f"jax=={importlib.metadata.version('jax')}"
        subprocess.run([sys.executable, "-m", "venv", folder / peer], check=True)
        pins = HERE / "peers" / f"{peer}.txt"
        subprocess.run([python, "-m", "pip", "install", "-q", "-r", pins, jax], check=True)
        done.touch()
    return python


def run_ours(config: Path, is_pbt: bool, cache: dict[str, str], seed: int) -> Result:
    # Peers evaluate only at the end and log nothing. metrics.jsonl and the last save stay on.
    quiet = [] if is_pbt else ["train.eval_interval=0", "train.save_interval=0"]
    result = train(config, f"seed={seed}", "log.backend=none", *quiet, env=cache)
    return result | {"return": statistics.fmean(result.pop("returns"))}


def run_peer(python: Path, peer: str, spec: Result, env: dict[str, str], seed: int) -> Result:
    script = HERE / "peers" / f"run_{peer}.py"
    out, process = run_process([python, script, json.dumps({**spec, "first_seed": seed})], env)
    return json.loads(out.splitlines()[-1]) | process


def measure(workload: Path, repeats: int, peers: Path) -> Result:
    specs = yaml.safe_load(workload.read_text())
    with tempfile.TemporaryDirectory() as folder:
        config, ours = Path(folder, "config.yaml"), specs.pop("scanrl")
        config.write_text(yaml.safe_dump(ours))
        cache = {"XDG_CACHE_HOME": folder}  # empty, so the first repeat compiles everything
        sides: dict[str, Callable[[int], Result]] = {
            "scanrl": partial(run_ours, config, "pop_size" in ours, cache)
        }
        for peer, spec in specs.items():
            tuned = {f"{peer}, {name}": TUNINGS[name] for name in spec.pop("also", ())}
            for name, env in {peer: {}, **tuned}.items():
                sides[name] = partial(run_peer, peer_python(peer, peers), peer, spec, env)
        runs: Result = {name: [] for name in sides}
        for repeat in range(repeats):
            for name in list(sides)[:: -1 if repeat % 2 else 1]:
                print(f"{workload.stem}, repeat {repeat + 1}: {name}", file=sys.stderr)
                runs[name].append(sides[name](100 * repeat))
    return {"runs": runs}


def table_rows(workload: str, runs: Result) -> list[list[str]]:
    rates = {name: [run["steps"] / run["train_s"] for run in side] for name, side in runs.items()}
    rows = []
    for name, side in runs.items():
        rate = statistics.median(rates[name])
        rows.append(
            [
                workload,
                name,
                f"{rate:,.0f} ({min(rates[name]):,.0f}–{max(rates[name]):,.0f})",
                "" if name == "scanrl" else f"{statistics.median(rates['scanrl']) / rate:.2f}×",
                *(
                    f"{side[0][key]:.1f} / {side[-1][key]:.1f}"
                    for key in ("compile_s", "process_s")
                ),
                f"{side[0]['peak_mib']:.0f} / {side[-1]['peak_mib']:.0f}",
                f"{statistics.fmean(run['return'] for run in side):.0f}",
            ]
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)}; default: all")
    parser.add_argument("--repeats", type=int, default=3, help="0 prints the saved results")
    parser.add_argument("--peers", type=Path, default=HERE / ".peers", help="where peers install")
    parser.add_argument("--out", type=Path, default=HERE / "results" / "speed.json")
    args = parser.parse_args()
    if unknown := set(args.workloads) - WORKLOADS.keys():
        parser.error(f"no workload {', '.join(unknown)}; choose from {', '.join(WORKLOADS)}")
    results, names = Results(args.out), args.workloads or list(WORKLOADS)
    for name in names if args.repeats else ():
        results.put(name, measure(WORKLOADS[name], args.repeats, args.peers))
    header = ["Workload", "Kit", "Steps/s", "scanrl's lead", "Compile s", "Process s", "Peak MiB"]
    saved = {name: results.entries[name]["runs"] for name in names if name in results.entries}
    print_table([*header, "Return"], [row for item in saved.items() for row in table_rows(*item)])


if __name__ == "__main__":
    main()
