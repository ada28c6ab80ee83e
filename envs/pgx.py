"""pgx's games for one player and for two."""

import importlib
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from scanrl.suite import (
    Adapter,
    EnvConfig,
    InputError,
    Outcome,
    Scene,
    Spaces,
    TimeStep,
    construct,
    import_extra,
    leaves_of,
)

PACKAGES, EXTRA, KIND = ("pgx",), "pgx", "game"
OFFERS = ("opponent",)
OWN_GAME = (
    'Write a game of your own, whose two players take turns, as a pgx.Env: see "Your own game" in '
    "docs/games.md."
)
REFUSED = {x: f"{x} has more than two players." for x in ("bridge_bidding", "sparrow_mahjong")}
_TIME_LIMIT = 10_000  # pgx has none, and a good Breakout policy would play for ever
_TRIED_GAMES, _TRIED_MOVES = 32, 100
_GAMES = {
    "2048": ("play2048", "Play2048"),
    "minatar-asterix": ("minatar.asterix", "MinAtarAsterix"),
    "minatar-breakout": ("minatar.breakout", "MinAtarBreakout"),
    "minatar-freeway": ("minatar.freeway", "MinAtarFreeway"),
    "minatar-seaquest": ("minatar.seaquest", "MinAtarSeaquest"),
    "minatar-space_invaders": ("minatar.space_invaders", "MinAtarSpaceInvaders"),
}
_DUELS = {  # each with its class, and the arguments that pgx gives it
    "animal_shogi": ("animal_shogi", "AnimalShogi", {}),
    "backgammon": ("backgammon", "Backgammon", {}),
    "chess": ("chess", "Chess", {}),
    "connect_four": ("connect_four", "ConnectFour", {}),
    "gardner_chess": ("gardner_chess", "GardnerChess", {}),
    "go_9x9": ("go", "Go", {"size": 9}),
    "go_19x19": ("go", "Go", {"size": 19}),
    "hex": ("hex", "Hex", {}),
    "kuhn_poker": ("kuhn_poker", "KuhnPoker", {}),
    "leduc_holdem": ("leduc_holdem", "LeducHoldem", {}),
    "othello": ("othello", "Othello", {}),
    "shogi": ("shogi", "Shogi", {}),
    "tic_tac_toe": ("tic_tac_toe", "TicTacToe", {}),
}
_HIDDEN = ("kuhn_poker", "leduc_holdem")
_STONES = ("connect_four", "go_9x9", "go_19x19", "hex", "othello", "tic_tac_toe")
_TILES = (
    "#CDC1B4", "#EEE4DA", "#EDE0C8", "#F2B179", "#F59563", "#F67C5F",
    "#F65E3B", "#EDCF72", "#EDCC61", "#EDC850", "#EDC53F", "#EDC22E",
)  # fmt: skip


def tasks() -> list[str]:
    return [*_GAMES, *_DUELS]


def base_class() -> type:
    return import_extra("pgx", "pgx").Env


def make(config: EnvConfig, user_class: type | None) -> Adapter:
    if config.init_params:
        raise InputError("pgx games have no init_params. Use env_kwargs.")
    import_extra("pgx", "pgx")
    kwargs = config.env_kwargs
    if user_class is None:
        module, name, usual = _DUELS.get(config.task) or (*_GAMES[config.task], {})
        user_class, kwargs = getattr(importlib.import_module(f"pgx.{module}"), name), usual | kwargs
    env = construct(user_class, kwargs)
    if env.num_players > 2:
        raise InputError(f"it has {env.num_players} players. Games of one or two can be run.")
    if env.num_players == 2:
        if config.revision >= 3 and not type(env).__module__.startswith("pgx."):
            _check_rules(env)
        return Against(env, config) if config.opponent else SelfPlay(env, config)
    if config.opponent:
        raise InputError("it has one player. Remove env.opponent.")
    return PgxTask(env, config)


def _check_rules(env: Any) -> None:
    """Play a user's game at random, for mistakes that pgx lets through or reports obscurely."""

    def move(state: Any, key: jax.Array) -> tuple[Any, tuple[jax.Array, jax.Array]]:
        choice_key, step_key = jax.random.split(key)
        goes_on, player = ~(state.terminated | state.truncated), state.current_player
        faults = goes_on & (player != 0) & (player != 1), goes_on & ~state.legal_action_mask.any()
        action = jax.random.categorical(choice_key, jnp.where(state.legal_action_mask, 0, -jnp.inf))
        after = env.step(state, action, step_key)
        return jax.tree.map(lambda x, y: jnp.asarray(x, jnp.result_type(y)), after, state), faults

    def play(key: jax.Array) -> Any:
        keys = jax.random.split(key, 1 + _TRIED_MOVES)
        return jax.lax.scan(move, env.init(keys[0]), keys[1:])[1]

    def rewards(key: jax.Array) -> Any:
        state = env.init(key)
        return state.rewards, env._step(state, jnp.int32(0), key).rewards

    keys = jax.random.split(jax.random.key(0), _TRIED_GAMES)
    try:
        shapes = {x.shape for x in jax.eval_shape(rewards, keys[0])} - {(2,)}
        faults: Any = None if shapes else jax.jit(jax.vmap(play))(keys)
    except Exception:  # the harness's own checks follow, and say where it failed
        return
    if shapes:
        raise InputError(f"its rewards have shape {shapes.pop()}. Give one for each of 2 players.")
    if faults[0].any():
        raise InputError("its current_player is not always 0 or 1. Number the players so.")
    if faults[1].any():
        raise InputError("a game that has not ended has no legal move. End it, or add a pass.")


class PgxTask(Adapter):
    def __init__(self, env: Any, config: EnvConfig) -> None:
        self.env, self.methods = env, {"reset": "_init", "step": "_step"}
        self.is_own = not type(env).__module__.startswith("pgx.")
        self.max_episode_steps = config.max_episode_steps or _TIME_LIMIT

    def find_spaces(self, first: TimeStep) -> Spaces:
        return Spaces(leaves_of(first.obs), first.mask.size, True)  # type: ignore[union-attr]

    def reset(self, key: jax.Array) -> TimeStep:
        state = self.env.init(key)
        return TimeStep(state, state.observation, state.legal_action_mask)

    def step(self, state: Any, action: jax.Array, key: jax.Array) -> Outcome:
        state = self.env.step(state, action, key)
        timestep = TimeStep(state, state.observation, state.legal_action_mask)
        return Outcome(timestep, state.rewards, state.terminated, state.truncated, state)


class SelfPlay(PgxTask):
    """Each step is one move, by whoever's turn it is.

    Its reward is half of the mover's reward less the other player's. In a zero-sum game, that is
    the mover's own.
    """

    def __init__(self, env: Any, config: EnvConfig) -> None:
        super().__init__(env, config)
        # A run of revision 1 saw only the mover's reward, and was scored on longer games.
        self.counts_both = config.revision >= 2
        most_moves = config.max_episode_steps if self.counts_both else None
        self.scored = Against(env, config.replace(opponent="random"), most_moves)
        if not self.is_own and env.id in _HIDDEN:  # a user's own game is judged by playing it
            self.unsearchable = f"{env.id} has hidden cards"
        try:  # by pgx's rule, only a game with no chance can be stepped with no key
            jax.eval_shape(lambda key: env.step(env.init(key), 0), jax.random.key(0))
        except (AssertionError, TypeError, AttributeError):
            self.unsearchable = f"{env.id} is a game of chance"

    def find_spaces(self, first: TimeStep) -> Spaces:
        return replace(super().find_spaces(first), self_play=True)

    def player(self, state: Any) -> jax.Array:
        return state.current_player

    def step(self, state: Any, action: jax.Array, key: jax.Array) -> Outcome:
        outcome = super().step(state, action, key)
        own = outcome.reward[state.current_player]
        other = outcome.reward[1 - state.current_player]
        return outcome._replace(reward=own / 2 - other / 2 if self.counts_both else own)


class _Duel(NamedTuple):
    """Checkpoints store these fields by name."""

    game: Any
    seat: jax.Array  # the agent's id. pgx draws which id moves first.
    owed: jax.Array  # its reward from moves since its own last one
    memory: Any  # the opponent's; or with several, a tuple of each one's
    opponent: jax.Array | None = None  # which of several plays this game


class Against(PgxTask):
    """Each step is the agent's move, and all the opponent's that follow it.

    `most_moves` is a further time limit, on the moves of both players together.
    """

    def __init__(self, env: Any, config: EnvConfig, most_moves: int | None = None) -> None:
        super().__init__(env, config)
        self.most_moves = most_moves
        self.opponents = config.opponents

    def reset(self, key: jax.Array) -> TimeStep:
        game_key, seat_key, move_key = jax.random.split(key, 3)
        game = self.env.init(game_key)
        ours = self.find_spaces(TimeStep(None, game.observation, game.legal_action_mask))
        for spaces in (x.spaces for x in self.opponents if x != "random" and x.spaces):
            if ours != (theirs := replace(spaces, history=0)):
                raise InputError(
                    f"its opponent was trained on another task, as they differ in "
                    f"{ours.difference(theirs)}. Give a run of this game."
                )
        seat = jax.random.randint(seat_key, (), 0, 2, jnp.int32)
        memories = tuple(None if x == "random" else x.first_memory(1) for x in self.opponents)
        duel = _Duel(game, seat, jnp.float32(0), memories[0])
        if len(memories) > 1:
            drawn = jax.random.randint(jax.random.fold_in(key, 3), (), 0, len(memories), jnp.int32)
            duel = duel._replace(memory=memories, opponent=drawn)
        return self._seen(self._answered(duel, move_key))

    def game_state(self, state: _Duel) -> Any:
        return state.game

    def step(self, state: _Duel, action: jax.Array, key: jax.Array) -> Outcome:
        """If the opponent has ended the game before the agent's first move, this only pays."""
        own_key, other_key = jax.random.split(key)
        duel = self._answered(self._moved(state, action, own_key), other_key)
        timestep, game = self._seen(duel._replace(owed=jnp.float32(0))), duel.game
        return Outcome(timestep, duel.owed, game.terminated, game.truncated, game)

    def _seen(self, duel: _Duel) -> TimeStep:
        return TimeStep(duel, duel.game.observation, duel.game.legal_action_mask)

    def _moved(self, duel: _Duel, action: jax.Array, key: jax.Array) -> _Duel:
        game = self.env.step(duel.game, action, key)
        game = jax.tree.map(
            lambda new, old: jnp.asarray(new, jnp.result_type(old)), game, duel.game
        )
        if self.most_moves:
            game = game.replace(truncated=game.truncated | (game._step_count >= self.most_moves))
        return duel._replace(game=game, owed=duel.owed + game.rewards[duel.seat])

    def _answered(self, duel: _Duel, key: jax.Array) -> _Duel:
        def is_theirs(carry: tuple[_Duel, jax.Array]) -> jax.Array:
            game = carry[0].game
            return (game.current_player != duel.seat) & ~game.terminated & ~game.truncated

        def move(carry: tuple[_Duel, jax.Array]) -> tuple[_Duel, jax.Array]:
            now, (key, choice_key, step_key) = carry[0], jax.random.split(carry[1], 3)
            action, memory = self._answer(now, choice_key)
            return self._moved(now._replace(memory=memory), action, step_key), key

        return jax.lax.while_loop(is_theirs, move, (duel, key))[0]

    def _answer(self, duel: _Duel, key: jax.Array) -> tuple[jax.Array, Any]:
        """The opponent's action, and the duel's next memory."""
        if duel.opponent is None:
            return _choice(self.opponents[0], duel.game, duel.memory, key)
        pairs = zip(self.opponents, duel.memory, strict=True)
        each = [_choice(player, duel.game, memory, key) for player, memory in pairs]
        actions, memories = zip(*each, strict=True)  # in a batch, a branch would compute all too
        return jnp.stack(actions)[duel.opponent], memories


def _choice(player: Any, game: Any, memory: Any, key: jax.Array) -> tuple[jax.Array, Any]:
    if player == "random":
        return jax.random.categorical(key, jnp.where(game.legal_action_mask, 0, -jnp.inf)), None
    position = TimeStep(game, game.observation, game.legal_action_mask)
    action, memory = player.move(
        jax.tree.map(lambda x: jnp.asarray(x)[None], position), memory, key
    )
    return action[0], memory


def view(config: EnvConfig) -> Scene | None:
    if config.task.startswith("minatar-"):
        return Scene(lambda canvas, timestep, task: canvas.planes(timestep.obs), 100)
    if config.task in _STONES:
        return Scene(lambda canvas, timestep, task: canvas.planes(timestep.obs[..., :2]), 500)
    return Scene(_tiles, 150) if config.task == "2048" else None


def _tiles(canvas: Any, timestep: TimeStep, task: Adapter) -> None:
    canvas.frame((-0.55, -3.55), (3.55, 0.55), 260)
    canvas.box((1.5, -1.5), 4.1, 4.1, "#BBADA0")
    for (row, column), power in np.ndenumerate(np.asarray(timestep.obs).argmax(axis=2)):
        canvas.box((column, -row), 0.9, 0.9, _TILES[min(power, len(_TILES) - 1)])
        if power:
            canvas.text((column, -row), str(2**power), 24 if power < 10 else 17)
