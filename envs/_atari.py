"""Seeding an Atari game without loading its ROM again, which takes 90 ms."""

import importlib
import struct
from typing import Any

import numpy as np


def load_once(game: Any) -> None:
    """ALE seeds its sticky actions only as it loads a ROM, so it does that at each seeded reset.

    Restore the freshly loaded emulator instead, with that seed's generator written into its state.
    The episodes are the same. A state that is laid out otherwise is left to ALE.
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
