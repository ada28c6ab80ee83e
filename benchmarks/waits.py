"""Time what a user waits for: each command, a loaded policy, and a trial of a search.

python -m benchmarks.waits [WAIT ...] [--resume]

Each is timed twice. The compilation cache starts empty, and is shared as a user's is.
"""

import argparse
import json
import shlex
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import peers
from benchmarks.measure import HERE, Result, Results, measure_each, run_process
from benchmarks.tables import show


class Wait(NamedTuple):
    """`words` follow `scanrl`, or name a function of `calls.py`. `{n}` is 1, and then 2."""

    title: str
    words: str
    needs: tuple[str, ...] = ()  # of `_RUNS`
    is_call: bool = False


_QUICK, _LARGE = "train --config quick/cartpole", "train --config quick/breakout"
_GAME = "train --config ppo/cartpole env=pgx/tic_tac_toe env.opponent=random train.max_epochs=4"
_RUNS = {
    "quick": _QUICK,
    "small": "train --config ppo/cartpole",
    "large": f"{_LARGE} train.max_epochs=10",
    "many": f"{_QUICK} num_seeds=16 sweep.lr=[1e-3,2e-3,4e-3,8e-3] train.max_epochs=20",
    **{f"player{seed}": f"{_GAME} seed={seed}" for seed in range(3)},
}
_PLAYERS = ("player0", "player1", "player2")


def _gravities(*values: int) -> str:
    return f"{_QUICK} sweep.env.init_params.gravity=[{','.join(f'{x}.{{n}}' for x in values)}]"


WAITS = {
    "train": Wait("`train` of `quick/cartpole`", _QUICK),
    "train-large": Wait("`train` of `quick/breakout`, for 10 epochs", _RUNS["large"]),
    "budget": Wait(
        "`train` of `quick/cartpole`, with a new budget each time",
        f"{_QUICK} train.total_timesteps=7{{n}}_000",
        ("quick",),
    ),
    "budget-large": Wait(
        "The same for `quick/breakout`", f"{_LARGE} train.max_epochs=1{{n}}", ("large",)
    ),
    "gravity": Wait(
        "`train` of `quick/cartpole`, with a new gravity each time",
        f"{_QUICK} env.init_params.gravity=9.{{n}}",
        ("quick",),
    ),
    "study": Wait("A study of 4 new gravities", _gravities(5, 10, 15, 20), ("quick",)),
    "study-large": Wait(
        "A study of 4 new gravities, on 8 seeds", f"{_gravities(6, 11, 16, 21)} num_seeds=8"
    ),
    "eval": Wait("`eval`, 100 episodes of CartPole", "eval runs/small", ("small",)),
    "eval-large": Wait(
        "`eval`, 1,000 episodes of Breakout", "eval runs/large --episodes 1000", ("large",)
    ),
    "match": Wait("`match`, 1 pair", "match runs/player0 runs/player1", _PLAYERS[:2]),
    "match-large": Wait(
        "`match`, 6 pairs with 500 games a seat",
        "match runs/player0 runs/player1 runs/player2 random --games 500",
        _PLAYERS,
    ),
    "render": Wait("`render`, CartPole", "render runs/small --out small{n}.gif", ("small",)),
    "render-large": Wait("`render`, Breakout", "render runs/large --out large{n}.gif", ("large",)),
    "export": Wait("`export` for JAX", "export runs/small --out small{n}.jax", ("small",)),
    "export-large": Wait(
        "`export` for ONNX, Breakout", "export runs/large --out large{n}.onnx", ("large",)
    ),
    "collect": Wait(
        "`collect`, 10,000 steps", "collect runs/small --steps 10000 --out few{n}.npz", ("small",)
    ),
    "collect-large": Wait(
        "`collect`, 1,000,000 steps",
        "collect runs/small --steps 1000000 --out many{n}.npz",
        ("small",),
    ),
    "check": Wait("`check` of a task", "check --config ppo/cartpole"),
    "check-large": Wait("`check ppo`", "check ppo"),
    "plot": Wait("`plot`, 1 member", "plot runs/small --out one{n}.png", ("small",)),
    "plot-large": Wait("`plot`, 64 members", "plot runs/many --out many{n}.png", ("many",)),
    "report": Wait("`report`, 1 member", "report runs/small", ("small",)),
    "report-large": Wait("`report`, 64 members", "report runs/many", ("many",)),
    "list": Wait("`list`", "list"),
    "copy": Wait("`copy`", "copy ppo mine{n}.py"),
    "policy": Wait("`policy(obs)`, 1 observation", "policy 1", ("small",), is_call=True),
    "policy-large": Wait(
        "`policy(obs)`, 10,000 observations", "policy 10000", ("small",), is_call=True
    ),
    "trial": Wait("A trial of `ppo/cartpole`, by `scanrl.train`", "trial", is_call=True),
    "trials": Wait("The same, by `make_train` in batches of 8", "trials 8", is_call=True),
    "trials-large": Wait("The same, in batches of 32", "trials 32", is_call=True),
}


def _command(words: str, folder: Path) -> float:
    command = [sys.executable, "-m", "scanrl", *shlex.split(words)]
    return run_process(command, {"XDG_CACHE_HOME": str(folder / "cache")}, cwd=folder)[1][
        "process_s"
    ]


def _call(python: str | Path, words: list[str], folder: Path) -> list[float]:
    env = {"XDG_CACHE_HOME": str(folder / "cache"), "PYTHONPATH": str(HERE.parent)}
    out, _ = run_process([python, "-m", "benchmarks.calls", *words], env, cwd=folder)
    return json.loads(out.splitlines()[-1])


def measure(wait: Wait, folder: Path, place: Path) -> Result:
    print(wait.title, file=sys.stderr)
    for name in wait.needs:
        if not (folder / "runs" / name).exists():
            _command(f"{_RUNS[name]} log.name={name}", folder)
    if not wait.is_call:
        return {"seconds": [_command(wait.words.format(n=n), folder) for n in (1, 2)]}
    function, *sizes = wait.words.split()
    result = {"seconds": _call(sys.executable, [function, *sizes], folder)}
    if function == "policy":
        result["sb3_seconds"] = _call(peers.install("sb3", place), ["predict", *sizes], folder)
    return result


def _duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.01 else f"{seconds * 1e6:,.0f} µs"


def run(names: list[str], out: Path, place: Path, resume: bool) -> list[str]:
    """Measure some waits, and show all that are saved in `out`. Returns those that failed."""
    results = Results(out / "waits.json")
    with tempfile.TemporaryDirectory() as folder:
        jobs = {x: partial(measure, WAITS[x], Path(folder), place.resolve()) for x in names}
        failed = measure_each(jobs, results, resume)
    rows = [
        [
            f"`{name}`",
            wait.title,
            *map(_duration, entry["seconds"]),
            f"SB3 {_duration(entry['sb3_seconds'][-1])}" if "sb3_seconds" in entry else "",
        ]
        for name, wait in WAITS.items()
        if (entry := results.entries.get(name))
    ]
    show("waits", results.path, ["Wait", "For", "First", "Again", "Beside"], rows)
    return failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("waits", nargs="*", help=f"of {', '.join(WAITS)}; default: all")
    parser.add_argument("--resume", action="store_true", help="skip what has a saved result")
    parser.add_argument("--peers", type=Path, default=peers.FOLDER, help="where peers install")
    parser.add_argument("--out", type=Path, default=HERE / "results", help="a folder")
    args = parser.parse_args()
    if unknown := set(args.waits) - WAITS.keys():
        parser.error(f"no wait {', '.join(unknown)}; choose from {', '.join(WAITS)}")
    if failed := run(args.waits or list(WAITS), args.out, args.peers, args.resume):
        sys.exit(f"Not measured: {', '.join(failed)}")


if __name__ == "__main__":
    main()
