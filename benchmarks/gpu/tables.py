"""Rewrite the manual's GPU tables from benchmarks/results/gpu.json, a copy of a report's file.

python -m benchmarks.gpu.tables
"""

from collections import defaultdict
from statistics import fmean

from benchmarks.measure import HERE, Result, Results
from benchmarks.tables import show

_PEERS = ("Rejax", "Brax")


def _rates(entries: Result) -> dict[str, dict[str, float]]:
    """Steps a second, by workload and then by kit or setting."""
    rates: dict[str, dict[str, float]] = defaultdict(dict)
    for name, entry in sorted(entries.items()):
        if "steps_per_s" in entry:
            workload, side = name.split(": ")
            rates[workload][side] = entry["steps_per_s"]
    return {workload: sides for workload, sides in rates.items() if "scanrl" in sides}


def _speeds(results: Results) -> None:
    rows = []
    for workload, sides in _rates(results.entries).items():
        ours, peer = sides["scanrl"], next((name for name in _PEERS if name in sides), None)
        beside = [f"{peer} {sides[peer]:,.0f}", f"{ours / sides[peer]:.2f}×"] if peer else ["", ""]
        rows.append([f"`{workload}`", f"{ours:,.0f}", *beside])
    show("gpu speed", results.path, ["Workload", "scanrl's steps/s", "Beside", "Lead"], rows)


def _returns(results: Results) -> None:
    rows = [
        [f"`{name.removeprefix('train ')}`", len(returns), f"{fmean(returns):,.1f}"]
        for name, entry in sorted(results.entries.items())
        if (returns := entry.get("returns"))
    ]
    show("gpu returns", results.path, ["Config", "Members", "Mean evaluation"], rows)


def _settings(results: Results) -> None:
    ratios = defaultdict(list)
    for workload, sides in _rates(results.entries).items():
        for setting in sides.keys() - {"scanrl", *_PEERS}:
            ratios[setting].append(f"`{workload}` {sides[setting] / sides['scanrl']:.2f}")
    rows = [[setting, "; ".join(found)] for setting, found in sorted(ratios.items())]
    show("gpu settings", results.path, ["Setting", "Rate, as a share of the usual one"], rows)


if __name__ == "__main__":
    report = Results(HERE / "results" / "gpu.json")
    _speeds(report)
    _returns(report)
    _settings(report)
