"""Test scanrl on this machine's GPU, and time it beside its peers and with other settings.

python -m benchmarks.gpu [PATTERN ...] [--out FOLDER] [--seconds S] [--trial]

It needs no network, but the file that `make gpu-kit` made. Each result is saved as it comes, and
the same command goes on with the jobs that have failed or not run.
"""

import argparse
import os
import signal
import statistics
import sys
import tempfile
import time
from fnmatch import fnmatch
from pathlib import Path

from benchmarks.gpu import kit
from benchmarks.gpu.jobs import jobs
from benchmarks.gpu.turns import run_all
from benchmarks.measure import HERE, Result, Results, machine


def outcome(name: str, entries: dict[str, Result]) -> str:
    entry = entries[name]
    if "failed" in entry:
        return f"FAILED: {entry['failed']}"
    if "returns" in entry:
        return f"mean return {statistics.fmean(entry['returns']):,.1f}"
    if "steps_per_s" not in entry:
        exact = (f"{key}: {x}" for key, x in entry.items() if key.startswith("is_exact"))
        return entry.get("output") or ", ".join(exact)
    usual = entries.get(f"{name.partition(':')[0]}: scanrl", {}).get("steps_per_s")
    ratio = f", {entry['steps_per_s'] / usual:.2f} of scanrl's" if usual else ""
    return f"{entry['steps_per_s']:,.0f} steps/s{ratio}"


def prepare(folder: Path, is_trial: bool) -> None:
    """The environment that every job inherits."""
    kit.unpack(folder)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ.update(
        PYTHONPATH=str(folder / "packages"),
        XDG_CACHE_HOME=str(folder / "cache"),
        XLA_PYTHON_CLIENT_PREALLOCATE="false",
        SCANRL_TEST_DEVICE="cpu" if is_trial else "cuda",
    )
    if is_trial:  # one CPU device, which runs an accelerator's operations
        os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="1", SCANRL_CPU_TUNING="0")
        os.environ.update(JAX_DISABLE_MOST_OPTIMIZATIONS="1")
    sys.path.insert(0, str(folder / "packages"))
    if not is_trial and machine()["backend"] != "gpu":
        sys.exit("JAX finds no GPU here. To try the report on a CPU: make gpu-report ARGS=--trial")


def main() -> None:
    began = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "patterns", nargs="*", help="jobs' names, such as 'ppo-2048*'; default: all"
    )
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-report"), help="for the results")
    parser.add_argument("--seconds", type=float, default=570, help="after which it stops")
    parser.add_argument("--trial", action="store_true", help="on a CPU, with small sizes")
    args = parser.parse_args()
    results = Results(args.out.resolve() / ("trial.json" if args.trial else "gpu.json"))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the jobs are ended too
    os.chdir(HERE.parent)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        every = jobs(folder, args.trial)
        chosen = [x for x in every if any(fnmatch(x.name, y) for y in args.patterns or "*")]
        if not chosen:
            parser.error(f"no such job. They are: {'; '.join(job.name for job in every)}")
        prepare(folder, args.trial)

        def keep(name: str, result: Result) -> None:
            results.put(name, result)
            print(f"{name}: {outcome(name, results.entries)}", file=sys.stderr, flush=True)

        left = [x for x in chosen if "failed" in results.entries.get(x.name, {"failed": ""})]
        at_once = machine()["cores"]
        run_all(left, folder, at_once, began + args.seconds - time.monotonic(), keep)
    names = sorted(job.name for job in chosen)
    print(*(f"{name:42}{outcome(name, results.entries)}" for name in names), sep="\n")
    print(f"Saved in {results.path}")
    sys.exit(any("failed" in results.entries[name] for name in names))


if __name__ == "__main__":
    main()
