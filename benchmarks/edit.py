"""Time whole runs of a copy of PPO: the first, one after an edit to its loss, and a repeat.

python -m benchmarks.edit [--repeats N]
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from benchmarks.measure import HERE, Result, Results, train
from benchmarks.tables import show

CONFIGS = {"quick/cartpole": (), "quick/hopper": ("train.total_timesteps=20480",)}
_CONSTANT = "value_loss = 0.5 *"
_STAGES = ("Empty cache", "After the edit", "Unchanged")


def measure(config: str, repeats: int) -> Result:
    source = (HERE.parent / "algos" / "ppo.py").read_text("utf-8")
    assert _CONSTANT in source
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "mine.py")

        def run(edit: int) -> Result:
            file.write_text(source.replace(_CONSTANT, f"value_loss = 0.5{edit} *"), "utf-8")
            words = (f"policy.type={file}", *CONFIGS[config])
            done = train(config, *words, env={"XDG_CACHE_HOME": folder})
            return {key: done[key] for key in ("process_s", "compile_s", "train_s")}

        first = run(0)
        edited, unchanged = zip(*((run(n + 1), run(n + 1)) for n in range(repeats)), strict=True)
    return dict(zip(_STAGES, ([first], edited, unchanged), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("configs", nargs="*", help=f"of {', '.join(CONFIGS)}; default: both")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--out", type=Path, default=HERE / "results" / "edit.json")
    args = parser.parse_args()
    if unknown := set(args.configs) - CONFIGS.keys():
        parser.error(f"no config {', '.join(unknown)}; choose from {', '.join(CONFIGS)}")
    results = Results(args.out)
    for config in args.configs or CONFIGS:
        results.put(config, measure(config, args.repeats))

    def median(runs: list[Result], key: str) -> str:
        return f"{statistics.median(run[key] for run in runs):.1f}"

    rows = [
        [
            f"`{config}`",
            *(median(entry[stage], "process_s") for stage in _STAGES),
            median(entry["Unchanged"], "train_s"),
        ]
        for config, entry in results.entries.items()
    ]
    show("edit", args.out, ["Config", *(f"{x}, s" for x in _STAGES), "Of which training"], rows)


if __name__ == "__main__":
    main()
