"""Playing, for the checks of an environment, one that Python steps."""

import itertools
from typing import Any

import jax
import numpy as np

from scanrl._check.player import EPISODES, Player
from scanrl._check.verdicts import Failure
from scanrl._core.copies import Copies
from scanrl._core.hosting import rows
from scanrl._core.hosting.group import Group
from scanrl._core.hosting.task import HostTask

_REPEATED_STEPS = 200


class HostPlayer(Player):
    task: HostTask

    def _use(self, copies: Copies) -> None:
        assert isinstance(copies.task, HostTask)
        self.task = copies.task
        self._layout = rows.Rows(self.task.spaces, self.task.config)
        self._group = Group(self.task, self._layout, EPISODES)
        self._reset, self._step = self._begin, self._advance  # type: ignore[assignment]

    def _begin(self, key: jax.Array, count: int) -> Any:
        request = np.zeros((EPISODES, rows.ACTION), np.uint32)
        request[:, rows.SEED] = np.random.default_rng([self._seed, count]).integers(
            2**31, size=EPISODES
        )
        return np.zeros(EPISODES, np.uint32), *self._seen(
            self._group.reset(request), self._layout.start
        )

    def _advance(self, ended: np.ndarray, action: np.ndarray, *_: Any) -> Any:
        scaled = self.task.spaces.scale_flat(jax.numpy.asarray(action))
        request = np.zeros((EPISODES, rows.ACTION), np.uint32)
        request[:, rows.SKIP] = ended
        reply = self._group.step(np.concatenate([request, rows.to_words(scaled)], axis=1))
        flags, (obs, mask) = reply[:, rows.FLAGS].copy(), self._seen(reply, rows.SEEN)
        reward = np.where(flags & rows.BROKEN, np.nan, reply[:, rows.REWARD].view(np.float32))
        ends = (flags & flag != 0 for flag in (rows.TERMINATED, rows.TRUNCATED))
        return flags, (scaled, obs, mask, reward, *ends)

    def _seen(self, reply: np.ndarray, first: int) -> Any:
        return self._layout.seen(reply.copy(), first)  # type: ignore[arg-type]

    def rebuild(self) -> None:
        self._group.close()
        super().rebuild()


def repeatability(player: Player) -> None:
    """A resume rebuilds each episode in a new instance, from its seed and its actions."""

    def played() -> list[Any]:
        return [step[2:-1] for step in itertools.islice(player.play(), _REPEATED_STEPS)]

    first, second = played(), played()
    player.rebuild()
    causes = {
        "from a new instance": (
            played(),
            "reset does not call super().reset(seed=seed), or numbers are drawn from another "
            "generator than self.np_random.",
        ),
        "after other episodes": (
            second,
            "something outlasts reset, such as a counter, a curriculum or a normalising wrapper.",
        ),
    }
    for when, (steps, cause) in causes.items():
        for number, (ours, theirs) in enumerate(zip(first, steps, strict=False)):
            alike = jax.tree.map(lambda x, y: x.tobytes() == y.tobytes(), ours, theirs)
            if not jax.tree.all(alike):
                raise Failure(
                    f"the same transitions from the same seeds and actions, {when}",
                    "others " + (f"after {number} steps" if number else "from reset"),
                    f"{cause} It can still be trained on, but a resume will not be exact.",
                )
