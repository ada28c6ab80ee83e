"""Playing the games of a match: their openings, their time limit and their results.

The game and each player are separate programs, which Python calls move by move. No program is
compiled for a pair, and the agents of one run share theirs.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from scanrl._core.env.adapter import TimeStep
from scanrl._core.env.vector import VectorEnv
from scanrl._core.errors import InputError
from scanrl._core.trees import where
from scanrl._runner.policy.players import Player as Loaded
from scanrl._speed.tracing import strong
from scanrl._tasks.games import has_chance
from scanrl._tools.compiling import at_level

Player = Loaded | None  # None plays at random
_AT_ONCE = 256  # games played together, which bounds the memory
_FEWEST_AT_ONCE = 32
_FEWEST_OPENINGS = 256  # that are tried, to see how many of them end the game
_PLAYERS_KEYS = np.uint32(2**31)  # a stream of a game's key, beside those of its moves


class Limit(NamedTuple):
    """A time limit, as a run counted it in training."""

    moves: int
    is_for_each: bool  # whether each player has so many moves, and not the two together

    def is_reached(self, moves: jax.Array, seat: jax.Array) -> jax.Array:
        return (moves[seat] if self.is_for_each else moves.sum()) >= self.moves


class Results(NamedTuple):
    """Of a game, or in arrays of several."""

    reward: Any  # of the player who moved first
    digest: Any  # equal for games that went alike
    had_choice: Any  # whether a player had two or more legal moves, after the opening
    ended: Any  # by the game's own rules, and not by the time limit


class _Game(NamedTuple):
    """In progress. Seat 0 is that of the player who moves first."""

    key: jax.Array
    position: TimeStep
    first: jax.Array  # the game's own id of the player in seat 0
    moves: jax.Array  # made so far, by seat
    to_move: tuple[jax.Array, ...]  # a flag for each seat, and neither once the game is over
    results: Results


class Referee:
    """Has pairs of players play the same `count` games from each seat.

    Args:
        limits: Those of the players' runs. If they differ, no game may reach one.
        opening: Random moves that begin each game. None: one, if the game needs and can spare it.
    """

    def __init__(
        self, game: VectorEnv, limits: set[Limit], count: int, opening: int | None, seed: int
    ) -> None:
        self._game, self._limits = game, limits
        self._at_once = max(math.ceil(count / math.ceil(count / _AT_ONCE)), _FEWEST_AT_ONCE)
        self._begin_all = at_level(jax.vmap(self._begin), 0)
        self._move_all = at_level(jax.vmap(self._move, (0, 0, None, None)), 1)
        self._has_chance = has_chance(game)
        self.opening = int(not self._has_chance) if opening is None else opening

        drawn = jax.random.split(jax.random.key(np.uint32(seed)), max(4 * count, _FEWEST_OPENINGS))
        keys = np.asarray(jax.random.key_data(drawn))
        if self.opening:  # a game that its opening decides says nothing of the players
            is_open = self._play([None, None], keys).had_choice
            if is_open.mean() >= 0.5:
                keys = keys[is_open]
            elif opening is None:
                self.opening = 0
            else:
                raise InputError(
                    f"--opening is {opening}, and {1 - is_open.mean():.0%} of {game.name}'s games "
                    "are decided by so many random moves, before a player can choose one. Lower it."
                )
        self._keys, self._other_keys = keys[:count], keys[count : 2 * count]

    def meet(self, player: Player, opponent: Player) -> tuple[np.ndarray, int, int]:
        """The player's reward in each game, and how many games are distinct and independent."""
        # With no chance in the game or the players, both are given the same openings.
        is_drawn = self._has_chance or any(x is None or x.is_random for x in (player, opponent))
        first = self._play([player, opponent], self._keys)
        second = self._play([opponent, player], self._other_keys if is_drawn else self._keys)
        rewards = np.concatenate([first.reward, -second.reward]).astype(float)
        if not np.isfinite(rewards).all():
            raise InputError(f"{self._game.name} paid a reward that is not finite. Mend the game.")
        if len(self._limits) > 1 and not (first.ended.all() and second.ended.all()):
            raise InputError(
                "the runs were trained with different time limits, and some games reach one. Give "
                "env.max_episode_steps=N, for N moves by both players together."
            )
        distinct = len(np.unique(first.digest)) + len(np.unique(second.digest))
        return rewards, distinct, len(rewards) if is_drawn else distinct

    def _play(self, players: Sequence[Player], keys: np.ndarray) -> Results:
        """Games that are played again fill the last batch, so that all batches have one size."""
        shape = math.ceil(len(keys) / self._at_once), self._at_once, *keys.shape[1:]
        results = [self._play_batch(players, batch) for batch in np.resize(keys, shape)]
        return jax.tree.map(lambda *xs: np.concatenate(xs)[: len(keys)], *results)

    def _play_batch(self, players: Sequence[Player], keys: np.ndarray) -> Results:
        games, is_random = self._begin_all(keys), np.array([x is None for x in players])
        memories = [player and player.first_memory(len(keys)) for player in players]
        chosen, turn = [np.zeros(len(keys), np.int32)] * 2, 0
        while any(is_due := [np.asarray(flags).any() for flags in games.to_move]):
            for seat, player in enumerate(players):
                if player and is_due[seat]:
                    given = games, games.to_move[seat], memories[seat], turn
                    chosen[seat], memories[seat] = _ask(player.move, *given)
            games = self._move_all(games, chosen, is_random, self.opening)
            turn += 1
        return jax.device_get(games.results)

    def _begin(self, key_data: jax.Array) -> _Game:
        key = jax.random.wrap_key_data(key_data)
        start = self._game.reset_one(jax.random.fold_in(key, 0))
        results = Results(jnp.float32(0), _digest(jnp.uint32(1), start.obs), False, False)
        first = self._game.task.player(start.state)
        return self._with_turn(_Game(key, start, first, jnp.zeros(2, jnp.int32), (), results))

    def _with_turn(self, now: _Game) -> _Game:
        seat = (self._game.task.player(now.position.state) != now.first).astype(int)
        reached = [limit.is_reached(now.moves, seat) for limit in sorted(self._limits)]
        goes_on = ~(jnp.stack(reached).any() | now.results.ended)
        return strong(now._replace(to_move=(goes_on & (seat == 0), goes_on & (seat == 1))))

    def _move(self, now: _Game, chosen: list[Any], is_random: jax.Array, opening: int) -> _Game:
        """`chosen` and `is_random` are by seat. A game that is over stays as it is."""
        state, _, mask = now.position
        seat, number = now.to_move[1].astype(int), now.moves.sum()
        is_past_opening = number >= opening
        choice_key, step_key = jax.random.split(jax.random.fold_in(now.key, number + 1))
        legal = jnp.ones(self._game.spaces.num_actions, bool) if mask is None else mask
        action = jax.random.categorical(choice_key, jnp.where(legal, 0, -jnp.inf))
        action = jnp.where(is_past_opening & ~is_random[seat], jnp.stack(chosen)[seat], action)

        outcome = self._game.step_one(state, action, step_key)
        results = Results(
            reward=now.results.reward + jnp.where(seat, -outcome.reward, outcome.reward),
            digest=_digest(now.results.digest, action, outcome.timestep.obs),
            had_choice=now.results.had_choice | (is_past_opening & (legal.sum() > 1)),
            ended=outcome.terminated | outcome.truncated,
        )
        moves = now.moves + (jnp.arange(2) == seat)
        after = now._replace(position=outcome.timestep, moves=moves, results=results)
        return where(now.to_move[0] | now.to_move[1], self._with_turn(after), now)


@jax.jit
def _ask(move: Any, games: _Game, is_due: jax.Array, memory: Any, turn: int) -> Any:
    """A player's actions, and its memory, which moves on only in the games where it `is_due`."""
    key = jax.random.fold_in(jax.random.fold_in(games.key[0], _PLAYERS_KEYS), turn)
    action, after = move(games.position, memory, key)
    return action.astype(jnp.int32), where(is_due, after, memory)


def _digest(so_far: jax.Array, *seen: Any) -> jax.Array:
    for x in jax.tree.leaves(seen):
        weights = np.random.default_rng(0).integers(2**32, size=x.shape, dtype=np.uint32)
        bits = jax.lax.bitcast_convert_type(x.astype(jnp.float32), jnp.uint32)
        so_far = so_far * jnp.uint32(31) + (weights * (bits ^ (bits >> 16))).sum(dtype=jnp.uint32)
    return so_far
