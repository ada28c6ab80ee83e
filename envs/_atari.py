"""Sparing an Atari game the work that changes nothing in its episodes."""

import importlib
import struct
from typing import Any

import numpy as np

from scanrl.envs._gymnasium_instance import layers, library


def is_game(env: Any) -> bool:
    return type(env.unwrapped).__module__.startswith("ale_py.")


def skip_unread_frames(env: Any) -> None:
    """AtariPreprocessing reads the screen itself, and throws away the game's observations.

    Colouring those takes a fifth of a step. So where no other wrapper could see them, have the game
    give its 128 bytes of memory instead.
    """
    wrappers = library().wrappers
    blind = wrappers.TimeLimit, wrappers.OrderEnforcing
    seeing = [x for x in layers(env) if type(x) not in blind]
    if len(seeing) > 1 and type(seeing[-2]) is wrappers.AtariPreprocessing:
        env.unwrapped._obs_type = "ram"


def load_once(game: Any) -> None:
    """ALE seeds its sticky actions only as it loads a ROM, so it does that at each seeded reset.

    That takes 90 ms. Restore the freshly loaded emulator instead, with that seed's generator
    written into its state. A state that is laid out otherwise is left to ALE.
    """
    ale, states = game.ale, importlib.import_module("ale_py").ALEState
    loaded = ale.cloneState(include_rng=True).serialize()
    before, generator, after = loaded.rpartition(_generator(ale))
    # The generator ends a string, which has its length before it.
    end = len(before) + len(generator)
    place = next((i for i in range(100) if loaded[i : i + 4] == _length(end - i - 4)), None)
    if not generator or place is None:
        return

    def load_game() -> None:
        inner = before[place + 4 :] + _generator(ale)
        ale.restoreState(states(before[:place] + _length(len(inner)) + inner + after))

    game.load_game = load_game


def _generator(ale: Any) -> bytes:
    """As C++ prints a Mersenne Twister that has just been seeded."""
    words = np.random.RandomState(ale.getInt("random_seed") % 2**32).get_state()[1]
    text = " ".join(map(str, [*words, len(words)])).encode()
    return _length(len(text)) + text


def _length(count: int) -> bytes:
    return struct.pack("<i", count)
