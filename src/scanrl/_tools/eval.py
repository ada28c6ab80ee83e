"""`scanrl eval`: a player's returns on new episodes, of a run's own tasks or of others."""

import argparse
import json
import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from scanrl._config.opponents import RANDOM, read_player
from scanrl._config.secrets import censored
from scanrl._core.env.adapter import TimeStep
from scanrl._core.env.env import Env, held_out_of, logged_roles, refuse_overflow, vector_envs_of
from scanrl._core.env.evaluation import acted, begin, overflows_in, proceed, time_limit
from scanrl._core.env.vector import VectorEnv, own_state
from scanrl._core.errors import InputError, ScanrlError
from scanrl._core.options.settings import MAX_SIMULATIONS, EnvConfig, RunPlayer
from scanrl._runner import cache
from scanrl._runner.guard import unattended
from scanrl._runner.policy.envs import with_opponents
from scanrl._runner.policy.players import RunMoves, function_player, game_of, random_player
from scanrl._runner.policy.policy import SavedRun, require_sampling
from scanrl._runner.store import records
from scanrl._tasks.suites import make_env
from scanrl._tools.analysis.statistics import Estimate, t_estimate
from scanrl._tools.analysis.tables import Cell, Table, as_text, emit, printable
from scanrl._tools.arguments import (
    add_overrides,
    add_policy_arguments,
    changed_settings,
    check_range,
    check_seed,
    given_game,
    open_run,
    other_env,
    same_inputs,
    sound_member,
    trained_env,
)
from scanrl._tools.compiling import for_calls

AT_ONCE = 256  # episodes played together, which bounds the memory
MOST_EPISODES = 1_000_000
_STREAM = 2**31  # not one of training's, so these episodes did not pick the best member
Result = dict[str, Any]
# Like `act`, from a member's `cfg` and `agent`, a task, its `TimeStep`, a memory and a key.
Choose = Callable[[Any, VectorEnv, TimeStep, Any, jax.Array], Any]


class Played(NamedTuple):
    """Of one task. Arrays are [episodes]."""

    returns: np.ndarray
    info: dict[str, np.ndarray]  # NaN where an episode gave no value
    roles: dict[str, np.ndarray]  # each role's returns, if a team has several
    alike: bool = False  # whether they were all one episode


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_policy_arguments(
        parser, allow_all=True, run_help="a run directory, or in a game any player"
    )
    add_overrides(parser)
    parser.add_argument(
        "--episodes", type=int, default=100, metavar="N",
        help="for each member and task (default: 100)",
    )  # fmt: skip
    parser.add_argument("--sample", action="store_true", help="sample actions; default: greedy")
    parser.add_argument(
        "--search", type=int, default=0, metavar="N", help="in a game, simulations for each move"
    )
    parser.add_argument("--seed", type=int, default=0, metavar="S", help="of the episodes")
    parser.add_argument("--json", action="store_true", help="print JSON, with every return")


def run(args: argparse.Namespace) -> int:
    check_range("--episodes", args.episodes, 1, MOST_EPISODES)
    check_seed(args.seed)
    check_range("--search", args.search, 0, MAX_SIMULATIONS)
    player = read_player(args.run)
    if isinstance(player, RunPlayer):
        flags = {name: getattr(args, name) for name in _stated(args)}
        args = argparse.Namespace(**vars(args) | dict(player) | flags)
        results, table = _of_run(args)
    else:
        results, table = _of_function(player, args)
    if where := _repeated(results):
        fix = "" if args.sample else " Add --sample for episodes that differ."
        print(f"warning: {records.SAME_EPISODES.format(where)}{fix}", file=sys.stderr)
    if args.json:
        print(json.dumps(results if args.member == "all" else results[0], allow_nan=False))
    else:
        emit(as_text(table))
    return 0


def _stated(args: argparse.Namespace) -> list[str]:
    """The options of a player that flags give."""
    usual = RunPlayer(run="")
    return [x for x in ("member", "checkpoint", "search", "sample") if getattr(args, x) != usual[x]]


def _of_run(args: argparse.Namespace) -> tuple[list[Result], Table]:
    saved, everyone = open_run(args), args.member == "all"
    indices = range(len(saved.summary["members"])) if everyone else [saved.index(args.member)]
    settings, results = changed_settings(saved, args.overrides), []
    with same_inputs(saved, (*settings.env, *settings.eval_env)) as check_inputs:
        held_out = vector_envs_of(other_env(saved, settings.eval_env)) if settings.eval_env else ()
        env = Env(vector_envs_of(trained_env(saved, settings)), held_out)
        check_inputs()
        configs = (*settings.env, *settings.eval_env)
        choose = _searching(saved, env, configs, args) if args.search else _acting(saved, env, args)
        play = _player(saved.algorithm, choose, env, args, len(indices))
        for index in indices:
            try:
                member = sound_member(saved, index, args.checkpoint)
            except InputError as error:
                if not everyone:
                    raise
                print(f"warning: {error}", file=sys.stderr)
                member = None
            results.append(_result(env, index, play(*member) if member else _unplayed(env), args))
    return results, _table(saved, results, args)


def _of_function(name: str, args: argparse.Namespace) -> tuple[list[Result], Table]:
    """Of `random` or `file.py:function`, on the game that the overrides give."""
    if stated := _stated(args):
        raise InputError(f"--{stated[0]} is for a run, and {name} is none. Remove it.")
    cache.use_compilation_cache()
    config = given_game(args.overrides)
    (game := game_of(config))()  # which refuses any other kind of task
    player = random_player() if name == RANDOM else function_player(name, game)
    env = Env([x.scored for x in vector_envs_of(make_env(with_opponents([config])))])

    def choose(member: Any, task: VectorEnv, now: TimeStep, memory: Any, key: jax.Array) -> Any:
        return player.move(task.wrapper.inner(now), memory, key)

    result = _result(env, 0, _player(None, choose, env, args, 1)(None, None), args)
    title = f"Mean return [95% interval] of {args.episodes} episode(s)"
    head = ["player", *(column for column, _ in _columns(result))]
    return [result], Table(title, head, [[name, *_cells(result)]])


def _acting(saved: SavedRun, env: Env, args: argparse.Namespace) -> Choose:
    def choose(member: Any, task: VectorEnv, now: TimeStep, memory: Any, key: jax.Array) -> Any:
        cfg, agent = member
        act = partial(acted, saved.algorithm, cfg, env, agent, now, memory)
        if args.sample:
            require_sampling(saved.algorithm, lambda key: act(key)[0], key)
        return act(key if args.sample else None)

    return choose


def _searching(
    saved: SavedRun, env: Env, configs: Sequence[EnvConfig], args: argparse.Namespace
) -> Choose:
    """`configs` are those of `env`'s tasks, with the held-out ones last."""
    tasks = zip((*vector_envs_of(env), *held_out_of(env)), configs, strict=True)
    moves = {task: RunMoves(saved, game_of(x), args.search, args.sample) for task, x in tasks}

    def choose(member: Any, task: VectorEnv, now: TimeStep, memory: Any, key: jax.Array) -> Any:
        position = now._replace(state=task.task.game_state(own_state(now.state)))
        return moves[task](member, position, memory, key)

    return choose


def _repeated(results: list[Result]) -> str:
    """Whose episodes were all the same, and on which of several tasks."""
    members: list[int] = []
    tasks: list[str] = []
    for result in results:
        parts = result.get("tasks", {"env": result}) | result.get("held_out", {})
        if same := [name for name, scores in parts.items() if "same_episodes" in scores]:
            members.append(result["member"])
            tasks += [name for name in same if len(parts) > 1 and name not in tasks]
    whose = f"member {members[0]}" if len(members) == 1 else f"{len(members)} members"
    return printable(f"{whose} on {', '.join(tasks)}" if tasks else whose) if members else ""


def _unplayed(env: Env) -> list[Played]:
    tasks = (*vector_envs_of(env), *held_out_of(env))
    none, roles = np.zeros(0), logged_roles(env)
    return [Played(none, dict.fromkeys(x.info, none), dict.fromkeys(roles, none)) for x in tasks]


def _player(
    algorithm: Any, choose: Choose, env: Env, args: argparse.Namespace, members: int
) -> Callable[..., list[Played]]:
    """From `cfg` and `agent` to each task's episodes. One program serves every member."""
    rounds = math.ceil(args.episodes / AT_ONCE)
    count = math.ceil(args.episodes / rounds)

    def one_round(cfg: Any, agent: Any, seed: Any, number: Any) -> Any:
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), _STREAM), number)
        plays = begin(algorithm, cfg, env, key, count, compare=True)
        plays = proceed(
            algorithm, cfg, env, agent, key, plays, choose=partial(choose, (cfg, agent))
        )
        tasks = (*vector_envs_of(env), *held_out_of(env))
        pairs = zip(tasks, (*plays.trained, *plays.held_out), strict=True)
        return [_taken(x, task.info) for task, x in pairs], overflows_in(plays)

    play_round = for_calls(one_round, members * rounds * time_limit(env) * (1 + args.search))

    def play(cfg: Any, agent: Any) -> list[Played]:
        seed = np.uint32(args.seed)
        with unattended(env):
            parts = [jax.device_get(play_round(cfg, agent, seed, n)) for n in range(rounds)]
        parts, overflows = zip(*parts, strict=True)  # type: ignore[assignment]
        refuse_overflow(env, jax.tree.leaves(overflows))
        played = jax.tree.map(lambda *xs: np.concatenate(xs)[: args.episodes], *parts)
        episodes, alike, info, skipped = zip(*played, strict=True)
        faults = {
            "eval_nan_episodes": sum(int(x.nan.sum()) for x in episodes),
            "eval_stray_indices": sum(int(x.strays.sum()) for x in episodes),
        }
        lines = list(records.describe_faults(faults))
        if left_out := sum(int(x.sum()) for x in skipped if x is not None):
            lines.append(f"{left_out:,} values of env.info were not finite, and are left out.")
        for line in lines:
            print(f"warning: {line}", file=sys.stderr)
        returns = [x.returns.astype(float) for x in episodes]
        if not np.isfinite(returns).all():
            raise ScanrlError("an episode's return overflows float32. Scale the rewards down.")
        same = [bool(x.all() and np.ptp(y) == 0) for x, y in zip(alike, returns, strict=True)]
        names = list(enumerate(logged_roles(env)))
        roles = [{role: x.role_returns[:, i].astype(float) for i, role in names} for x in episodes]
        return list(map(Played, returns, info, roles, same))

    return play


def _taken(play: Any, rules: Any) -> tuple[Any, ...]:
    """Of one task: its episodes, whether they were alike, their info and the count left out."""
    alike = jnp.full(len(play.episodes.returns), play.alike)
    info = (play.info.reduced(rules), play.info.skipped) if play.info else ({}, None)
    return play.episodes, alike, *info


def _estimate(values: np.ndarray) -> Result:
    values = values[np.isfinite(values)].astype(float)
    mean, low, high = t_estimate(values) if len(values) else (None, None, None)
    return {"mean": mean, "interval": None if low is None else [low, high]}


def _scores(*tasks: Played) -> Result:
    """In a mix, each task weighs the same."""
    returns = np.mean([task.returns for task in tasks], axis=0)
    info = {
        name: _estimate(np.mean([x.info[name] for x in tasks if name in x.info], axis=0))
        for name in dict.fromkeys(name for task in tasks for name in task.info)
    }
    same = {"same_episodes": True} if all(task.alike for task in tasks) else {}
    by_role = {role: np.mean([x.roles[role] for x in tasks], axis=0) for role in tasks[0].roles}
    roles = {role: _estimate(x) | {"returns": x.tolist()} for role, x in by_role.items()}
    further = {name: x for name, x in (("roles", roles), ("info", info)) if x}
    return _estimate(returns) | {"returns": returns.tolist()} | same | further


def _result(env: Env, index: int, played: list[Played], args: argparse.Namespace) -> Result:
    trained, held_out = played[: len(vector_envs_of(env))], played[len(vector_envs_of(env)) :]
    result = {
        "member": index,
        "checkpoint": args.checkpoint,
        "sample": args.sample,
        "seed": args.seed,
        "episodes": len(played[0].returns),
        **_scores(*trained),
    }
    if args.search:
        result["search"] = args.search
    if args.overrides:
        result["overrides"] = list(map(censored, args.overrides))
    if len(trained) > 1:
        result["tasks"] = {
            x.name: _scores(y) for x, y in zip(vector_envs_of(env), trained, strict=True)
        }
    if held_out:
        pairs = zip(held_out_of(env), held_out, strict=True)
        result["held_out"] = {x.name: _scores(y) for x, y in pairs}
    return result


def _columns(result: Result) -> list[tuple[str, Result]]:
    def further(scores: Result) -> list[tuple[str, Result]]:
        return [*scores.get("roles", {}).items(), *scores.get("info", {}).items()]

    columns = [("return", result), *further(result)]
    for task, scores in (*result.get("tasks", {}).items(), *result.get("held_out", {}).items()):
        columns += [(task, scores), *((f"{k}/{task}", x) for k, x in further(scores))]
    return columns


def _cells(result: Result) -> list[Cell]:
    return [
        None if x["mean"] is None else Estimate(x["mean"], *x["interval"] or ())
        for _, x in _columns(result)
    ]


def _table(saved: SavedRun, results: list[Result], args: argparse.Namespace) -> Table:
    varied = records.swept_names(saved.summary)

    def row(result: Result) -> list[Cell]:
        member = saved.summary["members"][result["member"]]
        scores = _cells(result)
        return [result["member"], member["seed"], *(member["hyper"][x] for x in varied), *scores]

    is_kept = isinstance(args.checkpoint, int)
    which = f"epoch {args.checkpoint}" if is_kept else f"{args.checkpoint} checkpoint"
    search = f", with {args.search} simulations" if args.search else ""
    title = (
        f"Mean return [95% interval] of {args.episodes} {'sampled' if args.sample else 'greedy'} "
        f"episode(s), {which}{search}"
    )
    head = ["member", "seed", *varied, *(name for name, _ in _columns(results[0]))]
    return Table(title, head, [row(result) for result in results])
