"""`scanrl match`: each of some players meets each other one, from both seats."""

import argparse
import dataclasses
import json
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from scanrl._config.envs import with_changed_envs
from scanrl._config.experiment import with_texts
from scanrl._config.opponents import RANDOM, read_player
from scanrl._core.env.env import Env, vector_envs_of
from scanrl._core.errors import InputError
from scanrl._core.options.settings import EnvConfig, RunPlayer
from scanrl._runner import cache
from scanrl._runner.policy.envs import env_of
from scanrl._runner.policy.players import (
    Game,
    Player,
    both_sides,
    function_player,
    game_of,
    run_player,
)
from scanrl._runner.policy.policy import SavedRun
from scanrl._runner.store.hashes import check_at_hand
from scanrl._runner.store.outputs import check_not_input
from scanrl._tools import history
from scanrl._tools.analysis import figures, ratings, tables
from scanrl._tools.analysis.statistics import Estimate
from scanrl._tools.arguments import check_range, check_seed, given_game, same_inputs
from scanrl._tools.history import Entrant
from scanrl._tools.referee import Limit, Referee

_MOST_GAMES = 10_000
_LONGEST_OPENING = 1000
_FEW = 30  # independent games, below which an interval is too wide to be of use
_FORMATS = {"text": tables.as_text, "markdown": tables.as_markdown, "latex": tables.as_latex}
_OVERRIDE = re.compile(r"[+~]*((?:eval_)?env(?:\.[^=/]*)?)=.*", re.DOTALL)
_LIMIT_KEY = "env.max_episode_steps"
Row = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs", nargs="+", metavar="PLAYER",
        help="`random`, a run, file.py:function or {run, member, checkpoint, search, sample}; "
        f"or key=value, for env.env_kwargs or {_LIMIT_KEY}",
    )  # fmt: skip
    parser.add_argument(
        "--games", type=int, default=100, metavar="N", help="for each pair and seat (default: 100)"
    )
    parser.add_argument(
        "--opening", type=int, metavar="K",
        help="random moves that begin each game (default: 1, or 0 in a game of chance)",
    )  # fmt: skip
    parser.add_argument("--history", action="store_true", help="rate each run's kept agents")
    parser.add_argument(
        "--out", type=Path, metavar="FILE", help="with --history, a figure: .png, .svg or .pdf"
    )
    parser.add_argument("--seed", type=int, default=0, metavar="S", help="of the games")
    parser.add_argument("--format", choices=_FORMATS, default="text", help="default: text")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    check_range("--games", args.games, 1, _MOST_GAMES)
    check_range("--opening", args.opening or 0, 0, _LONGEST_OPENING)
    check_seed(args.seed)
    words = [word for word in args.runs if not _OVERRIDE.fullmatch(word)]
    overrides = [word for word in args.runs if word not in words]
    given = list(map(read_player, words))
    entrants = list(map(Entrant, _names(words, given), given))
    if args.history:
        entrants = history.with_histories(entrants)
    if len(entrants) < 2:
        raise InputError("a match needs two players, such as two runs, or a run and `random`.")
    out = args.out and _checked_out(args, given)
    cache.use_compilation_cache()
    chosen = [x.player for x in entrants if isinstance(x.player, RunPlayer)]
    runs = {path: SavedRun(path, x) for path, x in {x.run: x.checkpoint for x in chosen}.items()}
    env, limits = _game(list(runs.values()), overrides) if runs else _given_game(overrides)
    players = _loaded(entrants, runs, lambda: env)
    (game,) = vector_envs_of(env)
    referee = Referee(game, limits, args.games, args.opening, args.seed)

    pairs, rows = [], []
    for name, other in history.pairings(entrants):
        rewards, distinct, independent = referee.meet(players[name], players[other])
        pairs.append(ratings.Pair(name, other, rewards, independent))
        rows.append(_row(pairs[-1], distinct))
    if (fewest := min(pair.independent for pair in pairs)) < min(_FEW, 2 * args.games):
        why = f"a pair played only {fewest} different games, so intervals are wide"
        print(f"note: {why}. Raise --opening for more.", file=sys.stderr)
    ranking = _ranking(list(players), pairs)
    if args.history:
        by_name = {row["player"]: row for row in ranking}
        ranking = [
            {"player": x.name, "epoch": x.epoch, "step": x.step} | by_name[x.name] for x in entrants
        ]
    _print(game.name, referee.opening, ranking, rows, args)
    if out:
        history.draw(game.name, entrants, ranking, out)
    return 0


def _checked_out(args: argparse.Namespace, players: Sequence[str | RunPlayer]) -> Path:
    if not args.history:
        raise InputError("--out is for the figure of --history. Add that, or remove this.")
    figures.check_suffix("--out", args.out)
    check_not_input("--out", args.out, [Path(x.run) for x in players if isinstance(x, RunPlayer)])
    return args.out.expanduser()


def _names(words: Sequence[str], players: Sequence[str | RunPlayer]) -> list[str]:
    """Each folder's or file's name, or its path where that is not enough; and a run's options."""
    short, long = [], []
    for word, player in zip(words, players, strict=True):
        path, options = word, []
        if isinstance(player, RunPlayer):
            usual = RunPlayer(run=player.run)
            path = player.run if word.lstrip().startswith("{") else word
            options = [k if x is True else f"{k} {x}" for k, x in player.items() if x != usual[k]]
        suffix = f" ({', '.join(options)})" if options else ""
        short.append(os.path.basename(os.path.abspath(path)) + suffix)
        long.append(path + suffix)
    names = [x if short.count(x) == 1 else path for x, path in zip(short, long, strict=True)]
    return [x if names.count(x) == 1 else f"{x} #{i + 1}" for i, x in enumerate(names)]


def _loaded(
    entrants: Sequence[Entrant], runs: dict[str, SavedRun], game: Game
) -> dict[str, Player | None]:
    def loaded(name: str, player: str | RunPlayer) -> Player | None:
        if not isinstance(player, RunPlayer):
            return None if player == RANDOM else function_player(player, game)
        try:
            return run_player(runs[player.run], player, game)
        except InputError as error:
            raise InputError(f"{name}: {error}") from error

    return {x.name: loaded(x.name, x.player) for x in entrants}


def _given_game(overrides: Sequence[str]) -> tuple[Env, set[Limit]]:
    """For players none of which is a run."""
    config = given_game(overrides)
    if config != both_sides(config):
        raise InputError("a match takes no env.opponent, history, noise, delay or repeat.")
    env = game_of(config)()
    return env, {Limit(vector_envs_of(env)[0].task.max_episode_steps, is_for_each=False)}


def _game(runs: Sequence[SavedRun], overrides: Sequence[str]) -> tuple[Env, set[Limit]]:
    """The game that they were all trained on, with both sides to play; and their time limits."""
    keys = [_OVERRIDE.sub(r"\1", word) for word in overrides]
    for key in keys:
        if key.split(".")[:2] != ["env", "env_kwargs"] and key != _LIMIT_KEY:
            raise InputError(f"{key}: a match can change only env.env_kwargs and {_LIMIT_KEY}.")
    configs = [_config(saved, overrides) for saved in runs]
    for saved, config in zip(runs, configs, strict=True):
        if _rules(saved, config) != _rules(runs[0], configs[0]):
            raise InputError(f"{saved.path} and {runs[0].path} were trained on different games.")

    saved, config = runs[0], configs[0].replace(max_episode_steps=None)
    settings = saved.experiment.settings.replace(env=(config,))
    with same_inputs(saved, [config]):
        env = env_of(dataclasses.replace(saved.experiment, settings=settings))

    (game,), limits = vector_envs_of(env), set()
    for saved, config in zip(runs, configs, strict=True):
        if (spaces := dataclasses.replace(saved.spaces, history=0)) != game.spaces:
            raise InputError(
                f"{saved.path} cannot play {game.name}, as their spaces differ in "
                f"{spaces.difference(game.spaces)}."
            )
        if config.max_episode_steps:
            had_opponent = saved.experiment.settings.env[0].opponent is not None
            is_for_each = had_opponent and _LIMIT_KEY not in keys
            limits.add(Limit(config.max_episode_steps, is_for_each))
        else:
            limits.add(Limit(game.task.max_episode_steps, is_for_each=False))
    return env, limits


def _config(saved: SavedRun, overrides: Sequence[str]) -> EnvConfig:
    """Of a run's game, with both sides to play."""
    settings = saved.experiment.settings
    if not (settings.env[0].opponent or saved.spaces.self_play):
        raise InputError(f"{saved.path} was not trained on a game of two players.")
    settings = settings.replace(env=(both_sides(settings.env[0]),), eval_env=())
    if overrides:
        settings = with_changed_envs(settings, overrides)
    check_at_hand(saved.experiment, saved.summary, settings.env)
    return settings.env[0]


def _rules(saved: SavedRun, config: EnvConfig) -> tuple[Any, ...]:
    """What makes two runs' games the same, though each run has its own copies of their files."""
    originals = {copy: path for path, copy in saved.experiment.stored_as.items()}
    return config.backend, config.task.rpartition(":")[2], with_texts(config.env_kwargs, originals)


def _row(pair: ratings.Pair, distinct: int) -> Row:
    return {
        "player": pair.player,
        "opponent": pair.opponent,
        "games": len(pair.rewards),
        "wins": int((pair.rewards > 0).sum()),
        "draws": int((pair.rewards == 0).sum()),
        "losses": int((pair.rewards < 0).sum()),
        "distinct_games": distinct,
        "score": ratings.score(pair),
        "mean_reward": ratings.mean_reward(pair.player, [pair]),
    }


def _ranking(names: Sequence[str], pairs: Sequence[ratings.Pair]) -> list[Row]:
    """Best first. Elo counts only wins, so it would put many small ones above a few large ones."""
    if ratings.stakes_vary(pairs):
        measure, values = "mean_reward", [ratings.mean_reward(name, pairs) for name in names]
    else:
        measure, values = "elo", ratings.elo(names, pairs)
    rows: list[Row] = [{"player": name, measure: x} for name, x in zip(names, values, strict=True)]
    return sorted(rows, key=lambda row: -row[measure].value)


def _print(
    game: str, opening: int, ranking: list[Row], pairs: list[Row], args: argparse.Namespace
) -> None:
    def as_json(row: Row) -> Row:
        return {key: x._asdict() if isinstance(x, Estimate) else x for key, x in row.items()}

    def as_table(title: str, rows: list[Row]) -> str:
        head = [key.replace("_", " ") for key in rows[0]]
        return _FORMATS[args.format](tables.Table(title, head, [[*row.values()] for row in rows]))

    if args.json:
        given = {"game": game, "opening": opening, "seed": args.seed}
        found = {"ratings": list(map(as_json, ranking)), "pairs": list(map(as_json, pairs))}
        print(json.dumps(given | found, allow_nan=False))
        return
    measure = "Elo" if "elo" in ranking[0] else "Mean reward"
    played = f"{args.games} games from each seat, after {opening} random move(s). A draw is 0.5"
    first = as_table(f"{measure} on {game}, with 95% intervals", ranking)
    tables.emit(first if args.history else f"{first}\n\n{as_table(played, pairs)}")
