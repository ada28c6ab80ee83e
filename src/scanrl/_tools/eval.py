"""`scanrl eval`: a run's returns on new episodes."""

import argparse
import json
import math
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from scanrl._core.env import Env, copies_of
from scanrl._core.errors import InputError, ScanrlError
from scanrl._core.evaluation import Episodes, evaluate
from scanrl._store import counts, records
from scanrl._store.policy import SavedRun
from scanrl._tools.formats import Cell, Table, as_text, emit
from scanrl._tools.saved import add_policy_arguments, live_env, open_run, sound_member
from scanrl._tools.statistics import Estimate, t_estimate

AT_ONCE = 256  # episodes played together, which bounds the memory
MOST_EPISODES = 1_000_000
_STREAM = 2**31  # not one of training's, so these episodes did not pick the best member

Result = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_policy_arguments(parser, allow_all=True)
    parser.add_argument(
        "--episodes", type=int, default=100, metavar="N",
        help="for each member and task (default: 100)",
    )  # fmt: skip
    parser.add_argument("--sample", action="store_true", help="sample actions; default: greedy")
    parser.add_argument("--seed", type=int, default=0, metavar="S", help="of the episodes")
    parser.add_argument("--json", action="store_true", help="print JSON, with every return")


def run(args: argparse.Namespace) -> int:
    if not 1 <= args.episodes <= MOST_EPISODES:
        raise InputError(f"--episodes is {args.episodes}. Give 1 to {MOST_EPISODES:,}.")
    if not 0 <= args.seed < 2**32:
        raise InputError(f"--seed is {args.seed}. Give 0 to {2**32 - 1}.")
    saved, everyone = open_run(args), args.member == "all"
    indices = range(len(saved.summary["members"])) if everyone else [saved.index(args.member)]
    env = live_env(saved)
    play, results = _player(saved, env, args), []
    for index in indices:
        try:
            member = sound_member(saved, index, args.checkpoint)
        except InputError as error:
            if not everyone:
                raise
            print(f"warning: {error}", file=sys.stderr)
            member = None
        returns = play(*member) if member else np.zeros((len(copies_of(env)), 0))
        results.append(_result(saved, index, returns, args))
    if args.json:
        print(json.dumps(results if everyone else results[0], allow_nan=False))
    else:
        emit(as_text(_table(saved, results, args)))
    return 0


def _player(saved: SavedRun, env: Env, args: argparse.Namespace) -> Callable[..., np.ndarray]:
    """From `cfg` and `agent` to returns [tasks, episodes]. One program serves every member."""
    rounds = math.ceil(args.episodes / AT_ONCE)
    count = math.ceil(args.episodes / rounds)

    @jax.jit
    def one_round(cfg: Any, agent: Any, seed: Any, number: Any) -> Episodes:
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), _STREAM), number)
        return evaluate(saved.algorithm, cfg, env, agent, key, count, not args.sample)

    def play(cfg: Any, agent: Any) -> np.ndarray:
        seed = np.uint32(args.seed)
        parts = [jax.device_get(one_round(cfg, agent, seed, n)) for n in range(rounds)]
        played = jax.tree.map(lambda *xs: np.concatenate(xs, axis=1)[:, : args.episodes], *parts)
        faults = {"eval_nan_episodes": played.nan, "eval_stray_indices": played.strays}
        for line in counts.describe({name: int(x.sum()) for name, x in faults.items()}):
            print(f"warning: {line}", file=sys.stderr)
        returns = played.returns.astype(float)
        if not np.isfinite(returns).all():
            raise ScanrlError("an episode's return overflows float32. Scale the rewards down.")
        return returns

    return play


def _scores(returns: np.ndarray) -> Result:
    mean, low, high = t_estimate(returns) if len(returns) else (None, None, None)
    interval = None if low is None else [low, high]
    return {"mean": mean, "interval": interval, "returns": returns.tolist()}


def _result(saved: SavedRun, index: int, returns: np.ndarray, args: argparse.Namespace) -> Result:
    result = {
        "member": index,
        "checkpoint": args.checkpoint,
        "sample": args.sample,
        "seed": args.seed,
        "episodes": returns.shape[1],
        **_scores(returns.mean(axis=0)),  # in a mix, each task weighs the same
    }
    if len(returns) > 1:
        names = (batch.name for batch in copies_of(saved.env))
        result["tasks"] = dict(zip(names, map(_scores, returns), strict=True))
    return result


def _table(saved: SavedRun, results: list[Result], args: argparse.Namespace) -> Table:
    varied = records.swept_names(saved.summary)

    def row(result: Result) -> list[Cell]:
        member = saved.summary["members"][result["member"]]
        scores = [
            None if x["mean"] is None else Estimate(x["mean"], *x["interval"] or ())
            for x in (result, *result.get("tasks", {}).values())
        ]
        return [result["member"], member["seed"], *(member["hyper"][x] for x in varied), *scores]

    title = (
        f"Mean return [95% interval] of {args.episodes} {'sampled' if args.sample else 'greedy'} "
        f"episode(s), {args.checkpoint} checkpoint"
    )
    head = ["member", "seed", *varied, "return", *results[0].get("tasks", {})]
    return Table(title, head, [row(result) for result in results])
