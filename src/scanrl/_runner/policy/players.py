"""The players of a game for two, as `match`, `eval` and `env.opponent` load them."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from scanrl._core.env.adapter import TimeStep
from scanrl._core.env.env import Env, spaces_of, vector_envs_of
from scanrl._core.env.evaluation import first_memory
from scanrl._core.env.spaces import Spaces
from scanrl._core.errors import InputError, describe, suggest
from scanrl._core.options.settings import EnvConfig, RunPlayer
from scanrl._runner.policy.policy import SavedRun, require_sampling
from scanrl._tasks.games import changes_when_traced, try_moves, why_unsearchable
from scanrl._tasks.project.loading import entry_of
from scanrl._tasks.suites import make_env
from scanrl._tasks.user_tasks import task_file, user_task

Game = Callable[[], Env]  # with both sides to play. Only some players need it to be built.
_SIGNATURE = "Write a JAX function from one game's obs, mask and key to an integer action."


class Player(NamedTuple):
    """A suite gets these, and the text `random`, as `config.opponents`."""

    # From N games' `TimeStep`, a memory and a key to their actions and the next memory. It is a
    # pytree of the player's weights, so one program serves all the agents of a run.
    move: jax.tree_util.Partial
    is_random: bool  # whether its moves depend on the key
    first_memory: Callable[[int], Any] = lambda count: None
    spaces: Spaces | None = None  # that it was trained on
    copies: tuple[str, Path] | None = None  # a run's path in the config, and the copy that plays


def both_sides(config: EnvConfig) -> EnvConfig:
    """A game without its opponent, or anything that stood between it and the agent."""
    return config.replace(opponent=None, history=None, obs_noise=0, action_delay=0, action_repeat=1)


def game_of(config: EnvConfig) -> Game:
    @functools.cache
    def game() -> Env:
        env = make_env([both_sides(config)])
        if not spaces_of(env).self_play:
            raise InputError(f"{vector_envs_of(env)[0].name} is not a game of two players.")
        return env

    return game


@functools.lru_cache(1)  # as it may play many games, and each agent of a history asks
def _why_unsearchable(game: Game) -> str | None:
    return why_unsearchable(vector_envs_of(game())[0])


@dataclass(frozen=True)
class RunMoves:
    """How a run's agents choose their moves. Raises `InputError` if they cannot search."""

    saved: SavedRun
    game: Game
    search: int
    sample: bool

    def __post_init__(self) -> None:
        if not self.search:
            return
        self.game()  # which refuses any other kind of task
        if not hasattr(self.saved.algorithm, "act_with_search"):
            raise InputError(
                f"search: the run's {self.saved.summary['algorithm']} file defines no "
                "act_with_search. Let it play without search. If a newer version of the file "
                "has that function, start a run of it from this one, with train.init_from."
            )
        if why := _why_unsearchable(self.game):
            raise InputError(f"search: {why}, so a search would see what a player cannot.")

    def __call__(self, member: Any, position: TimeStep, memory: Any, key: jax.Array) -> Any:
        (cfg, agent), given = member, key if self.sample else None
        if not self.search:
            return self.saved.act(cfg, agent, position.obs, position.mask, memory, given)
        algorithm = self.saved.algorithm
        position = TimeStep(position.state, *self.saved.seen(position.obs, position.mask))
        act = partial(algorithm.act_with_search, cfg, self.game(), agent, position, memory)
        if self.sample:
            require_sampling(algorithm, lambda key: act(self.search, key)[0], key)
        return act(self.search, given)


def run_player(saved: SavedRun, wanted: RunPlayer, game: Game) -> Player:
    """`saved` may have been opened at any checkpoint."""
    moves = RunMoves(saved, game, wanted.search, wanted.sample)
    cfg, agent = saved.at(wanted.checkpoint).member(wanted.member)
    memory = partial(first_memory, saved.standalone, cfg)
    return Player(jax.tree_util.Partial(moves, (cfg, agent)), wanted.sample, memory, saved.spaces)


def random_player() -> Player:
    def move(position: TimeStep, memory: None, key: jax.Array) -> tuple[jax.Array, None]:
        return jax.random.categorical(key, jnp.where(position.mask, 0, -jnp.inf)), memory  # type: ignore[arg-type]

    return Player(jax.tree_util.Partial(move), is_random=True)


def function_player(name: str, game: Game) -> Player:
    """`name` is `file.py:function`. It is tried on some games first."""
    file, module, function = _function(name)

    def move(position: TimeStep, memory: None, key: jax.Array) -> tuple[jax.Array, None]:
        def one(obs: Any, mask: Any, key: jax.Array) -> jax.Array:
            try:
                action = jnp.asarray(function(obs, mask, key))
            except Exception as error:
                raise InputError(f"{name} failed. {describe(error, file)}\n{_SIGNATURE}") from error
            if action.shape or not jnp.issubdtype(action.dtype, jnp.integer):
                raise InputError(f"{name} returns {action.dtype}{list(action.shape)}. {_SIGNATURE}")
            return action.astype(jnp.int32)

        keys = jax.random.split(key, len(jax.tree.leaves(position.obs)[0]))
        return jax.vmap(one)(position.obs, position.mask, keys), memory

    def choose(position: TimeStep, key: jax.Array) -> jax.Array:
        return move(position, None, key)[0]

    (played,) = vector_envs_of(game())
    if changes_when_traced(played, choose, module):
        raise InputError(
            f"{name} uses Python's or NumPy's random numbers, or other state. Its Python runs only "
            "once, so every move would see the same values. Draw random numbers from its key."
        )
    tried = try_moves(played, choose)
    if tried.illegal is not None:
        raise InputError(
            f"{name} chose action {tried.illegal} where that is not legal. Have it choose an index "
            "at which its mask is true."
        )
    return Player(jax.tree_util.Partial(move), tried.is_random)


def _function(name: str) -> tuple[Path, ModuleType, Callable[..., Any]]:
    file, attribute = user_task(name)  # type: ignore[misc]
    module = task_file(file)
    if not callable(function := getattr(module, attribute, None)):
        known = [key for key, x in vars(module).items() if inspect.isfunction(x)]
        raise InputError(f"{file} has no function {attribute}. {suggest(attribute, known)}")
    return file, module, entry_of(file).project.entered()(function)
