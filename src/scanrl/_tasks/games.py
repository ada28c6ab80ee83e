"""Finding out, by random play, whether a game of two players has chance or hidden information, and
whether a player keeps to its rules.

For the first, games are played in pairs. The two games of a pair start from positions that look
alike, and are given the same moves, but each has its own random keys.
"""

import functools
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from scanrl._core.env.adapter import TimeStep
from scanrl._core.env.vector import VectorEnv
from scanrl._core.errors import log
from scanrl._tasks.operations import computation
from scanrl._tasks.validation import python_state

_TRACES = 4  # a drawn number may come out the same by chance
_STARTS = 4096  # that are drawn, to find some that look alike
_PAIRS = 512
_MOST_MOVES = 1000
_TRIED_GAMES, _TRIED_MOVES = 64, 200  # on which a player is tried


class _Turn(NamedTuple):
    """One move of the games that have not ended. Equal labels stand for equal things."""

    games: np.ndarray  # their numbers
    first: np.ndarray  # the id of the player who moved first
    seat: np.ndarray  # of the mover: 0 for the player who moved first, and 1 for the other
    move: np.ndarray  # a label for what the mover saw and did
    result: np.ndarray  # a label for the reward, the end, and whether the turn passed
    following: np.ndarray  # a label for what the next mover sees


class _Findings(NamedTuple):
    chance: bool = False  # equal moves from starts that look alike had different outcomes
    hidden_moves: bool = False  # an outcome depended on a move that the mover was not shown


class Tried(NamedTuple):
    illegal: int | None  # an action that a player chose where it was not legal
    is_random: bool  # whether another key changed one of its moves


def try_moves(game: VectorEnv, choose: Callable[[TimeStep, jax.Array], jax.Array]) -> Tried:
    """Ask for a move in each position of some random games. `choose` takes a batch and a key."""

    @jax.jit
    def play(now: TimeStep, number: int) -> Any:
        keys = jax.random.split(jax.random.fold_in(jax.random.key(1), number), 4)
        actions = jax.vmap(choose, (None, 0))(now, keys[:2])
        mask = jnp.asarray(now.mask)
        is_legal = (mask & (actions[..., None] == jnp.arange(game.spaces.num_actions))).any(-1)
        scores = jnp.where(mask, jax.random.uniform(keys[2], mask.shape), -1)
        stepped = game.step(now, scores.argmax(axis=1), keys[3])
        return stepped.timestep, (actions, is_legal, stepped.terminated | stepped.truncated)

    position = jax.jit(functools.partial(game.reset, count=_TRIED_GAMES))(jax.random.key(0))
    goes_on, is_random = np.ones(_TRIED_GAMES, bool), False
    for number in range(min(game.task.max_episode_steps, _TRIED_MOVES)):
        position, found = play(position, number)
        actions, is_legal, ended = jax.device_get(found)
        if len(illegal := actions[goes_on & ~is_legal]):
            return Tried(int(illegal[0]), is_random)
        is_random |= bool((goes_on & (actions[0] != actions[1])).any())
        if not (goes_on := goes_on & ~ended).any():
            break
    return Tried(None, is_random)


def changes_when_traced(
    game: VectorEnv, choose: Callable[[TimeStep, jax.Array], Any], module: ModuleType
) -> bool:
    """Whether a player from this module changes Python's state, or is another program each time."""
    key = jax.eval_shape(jax.random.key, 0)
    position = jax.eval_shape(functools.partial(game.reset, count=1), key)
    before = python_state(module)
    first, *others = (computation(lambda *x: choose(*x), position, key) for _ in range(_TRACES))
    return python_state(module) != before or any(other != first for other in others)


def why_unsearchable(game: VectorEnv) -> str | None:
    """Why a search from the game's state would see what a player cannot, if it would."""
    task = game.task
    is_new = game.spaces.revision >= 2  # a stored run goes on as it trained
    if task.unsearchable or not (game.spaces.self_play and task.is_own and is_new):
        return task.unsearchable
    found = _findings(game)
    if found.chance:
        return (
            f"{game.name} has chance or hidden information: games that start alike and have the "
            "same moves turn out differently"
        )
    if found.hidden_moves:
        return f"{game.name} has hidden information: its observations leave out moves that matter"
    return None


def has_chance(game: VectorEnv) -> bool:
    """Whether games with the same moves can differ, by their starts or by anything later."""
    if game.task.unsearchable:
        return True
    starts, first = _starts(game)
    if not _decides([first], _labels(starts.obs, starts.mask)):
        return True
    return game.task.is_own and _findings(game).chance


def _findings(game: VectorEnv) -> _Findings:
    # Labels for each game so far: all of it, and the part that each seat has seen.
    whole = np.zeros(2 * _PAIRS, int)
    seen = np.zeros((2, 2 * _PAIRS), int)
    hidden_moves = False
    for turn in _random_turns(game):
        whole[turn.games] = _labels(whole[turn.games], turn.seat, turn.move)
        if not _explains([whole[turn.games]], turn):
            return _Findings(chance=True)
        for seat in (0, 1):
            own_move = np.where(turn.seat == seat, turn.move, -1)
            seen[seat, turn.games] = _labels(seen[seat, turn.games], own_move)
        hidden_moves |= not _explains([turn.seat, seen[turn.seat, turn.games]], turn)
    return _Findings(hidden_moves=hidden_moves)


def _explains(known: list[np.ndarray], turn: _Turn) -> bool:
    """An observation may show the players' ids, so it may also depend on which moved first."""
    return _decides(known, turn.result) and _decides([*known, turn.first], turn.following)


def _decides(causes: list[np.ndarray], effect: np.ndarray) -> bool:
    """Whether games with equal causes have equal effects."""
    return bool(_labels(causes, effect).max() == _labels(causes).max())


def _labels(*trees: Any) -> np.ndarray:
    """For arrays [N, ...]: a number for each row, from 0, which equal rows share."""
    arrays = [np.asarray(x) + np.zeros((), x.dtype) for x in jax.tree.leaves(trees)]  # no -0.0
    rows = np.hstack([np.ascontiguousarray(x.reshape(len(x), -1)).view(np.uint8) for x in arrays])
    numbers: dict[bytes, int] = {}
    return np.array([numbers.setdefault(row.tobytes(), len(numbers)) for row in rows])


def _starts(game: VectorEnv) -> tuple[TimeStep, np.ndarray]:
    """Many starts, and the id of each one's first player."""
    starts = jax.jit(functools.partial(game.reset, count=_STARTS))(jax.random.key(0))
    return starts, np.asarray(jax.vmap(game.task.player)(starts.state))


def _paired_starts(game: VectorEnv) -> tuple[TimeStep, np.ndarray]:
    """Like `_starts`, with the two of each pair side by side."""
    starts, first = _starts(game)
    looks = _labels(starts.obs, starts.mask)
    order = np.argsort(looks, kind="stable")
    pairs = np.stack([order[:-1], order[1:]], axis=1)
    alike = pairs[looks[pairs[:, 0]] == looks[pairs[:, 1]]]
    if len(alike):
        pairs = alike
    else:
        log.warning(f"no two starts of {game.name} look alike, so a hidden deal would go unseen.")
    chosen = np.resize(np.random.default_rng(0).permutation(pairs), 2 * _PAIRS)
    return jax.tree.map(lambda x: x[chosen], starts), first[chosen]


def _random_turns(game: VectorEnv) -> Iterator[_Turn]:
    @jax.jit
    def play(position: TimeStep, number: int) -> Any:
        choice_key, step_key = jax.random.split(jax.random.fold_in(jax.random.key(1), number))
        scores = jax.random.uniform(choice_key, (_PAIRS, game.spaces.num_actions)).repeat(2, axis=0)
        if position.mask is not None:
            scores = jnp.where(position.mask, scores, -1)
        action = scores.argmax(axis=1)
        stepped = game.step(position, action, step_key)
        return action, stepped, jax.vmap(game.task.player)(stepped.timestep.state)

    def labels(*trees: Any) -> np.ndarray:
        return _labels(jax.tree.map(lambda x: np.asarray(x)[games], trees))

    position, first = _paired_starts(game)
    games, mover = np.arange(2 * _PAIRS), first
    for number in range(min(game.task.max_episode_steps, _MOST_MOVES)):
        action, stepped, next_mover = play(position, number)
        after = stepped.timestep
        ended = np.asarray(stepped.terminated | stepped.truncated)
        passes = np.asarray(next_mover != mover) & ~ended
        yield _Turn(
            games=games,
            first=first[games],
            seat=(mover != first)[games].astype(int),
            move=labels(position.obs, position.mask, action),
            result=labels(stepped.reward, ended, passes),
            following=np.where(ended[games], -1, labels(after.obs, after.mask)),
        )
        position, mover = after, np.asarray(next_mover)
        games = games[~ended[games]]
        if not len(games):
            return
