"""Time each workload beside its peers, and then the waits, on a CPU, a GPU or a TPU.

python -m benchmarks.speed [WORKLOAD ...] [--repeats N] [--resume] [--all-peers] [--quick]
"""

import argparse
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks import peers, speed_report, waits
from benchmarks.measure import HERE, Result, Results, machine, measure_each, on_cpu, products
from benchmarks.sides import OURS, sides
from benchmarks.workloads import workloads

_QUICK_S = 570


def measure(
    name: str, workload: Result, repeats: int, place: Path, deadline: float | None
) -> Result:
    """The sides run back to back, in an order that turns at each repeat."""
    with tempfile.TemporaryDirectory() as folder:
        found = sides(workload, Path(folder), place, deadline)
        runs: Result = {side: [] for side in found}
        limits = []
        for repeat in range(repeats):
            for side in list(found)[:: -1 if repeat % 2 else 1]:
                print(f"{name}, repeat {repeat + 1}: {side}", file=sys.stderr)
                runs[side].append(found[side](100 * repeat))
                if side == OURS:
                    sizes = (machine()["cores"], 256, 256) if on_cpu() else (1, 4096, 4096)
                    limits.append(products(*sizes))
    return {"title": workload["title"], "runs": runs, "limit_gflops": limits}


def warm(workload: Result, place: Path) -> None:
    """Run each peer once. Nothing is timed, so the machine need not be idle."""
    with tempfile.TemporaryDirectory() as folder:
        for name, side in sides(workload, Path(folder), place).items():
            if speed_report.library(name):
                side(0)


def main() -> None:
    known = workloads(on_accelerator=not on_cpu())
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "workloads", nargs="*", help=f"of {', '.join(known)}; default: all, and then the waits"
    )
    parser.add_argument("--repeats", type=int, default=1, help="0 prints the saved results")
    parser.add_argument("--resume", action="store_true", help="skip what has a saved result")
    parser.add_argument("--all-peers", action="store_true", help="more peers, and more settings")
    parser.add_argument("--warm", action="store_true", help="only fill the peers' caches")
    parser.add_argument("--quick", action="store_true", help="no peers or waits, for 10 minutes")
    parser.add_argument("--peers", type=Path, default=peers.FOLDER, help="for peers and caches")
    parser.add_argument("--jaxmarl", type=Path, help="a clone of JaxMARL, the MAPPOs' peer")
    parser.add_argument("--out", type=Path, default=HERE / "results", help="a folder")
    args = parser.parse_args()
    if unknown := set(args.workloads) - known.keys():
        parser.error(f"no workload {', '.join(unknown)} here; choose from {', '.join(known)}")
    if args.jaxmarl and not (args.jaxmarl / "baselines" / "IPPO").is_dir():
        parser.error(f"{args.jaxmarl} has no baselines/IPPO; clone github.com/FLAIROx/JaxMARL")
    for workload in known.values():
        if args.all_peers:
            workload["peers"] = workload.get("peers", []) + workload.get("other_peers", [])
        if args.quick or ("jaxmarl" in workload and not args.jaxmarl):
            workload["peers"] = []
        elif "jaxmarl" in workload:
            workload["jaxmarl"]["clone"] = str(args.jaxmarl.resolve())
    if args.warm:
        for name in args.workloads or known:
            warm(known[name], args.peers)
        return

    kind = ["speed", *[machine()["backend"]] * (not on_cpu()), *["quick"] * args.quick]
    results = Results(args.out / f"{'-'.join(kind)}.json")
    deadline = time.monotonic() + _QUICK_S if args.quick else None
    jobs = {
        name: partial(measure, name, known[name], args.repeats, args.peers, deadline)
        for name in args.workloads or known
        if args.repeats > 0
    }
    failed = measure_each(jobs, results, args.resume)
    saved = {name: results.entries[name] for name in known if name in results.entries}
    speed_report.write(saved, results.path)
    if not (args.workloads or args.quick):
        chosen = list(waits.WAITS) if args.repeats > 0 else []
        failed += waits.run(chosen, args.out, args.peers, args.resume)
    if failed:
        sys.exit(f"Not measured: {', '.join(failed)}")


if __name__ == "__main__":
    main()
