"""What a suite of Python environments gives the harness."""

import contextlib
import functools
import traceback
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from scanrl._core.errors import InputError, ScanrlError
from scanrl._core.settings import EnvConfig
from scanrl._core.spaces import plain
from scanrl._core.task import Outcome, Snapshot, Task

DEFAULT_LIMIT = 10_000  # steps, for a task that states none: every evaluation must end


class Instance(Protocol):
    """One live environment, with no restart. A mask is None if there is none."""

    def reset(self, seed: int, drawn: Mapping[str, float]) -> tuple[Any, Any]:
        """The observation and mask, with values `drawn` for some of the parameters."""

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, Any, Mapping[str, Any]]:
        """The observation, mask, reward, terminated, truncated and info."""

    def picture(self) -> np.ndarray: ...

    def close(self) -> None: ...


class Trial(NamedTuple):
    """What one instance really returned, at its start and after a step."""

    first: Snapshot
    outcome: Outcome


class HostTask(Task):
    """As a `Task`, it repeats its `trial`, so that the door checks it like any other.

    Making one starts no environment, as each worker process makes its own.
    """

    own_limit: int  # in the task's own steps, where `max_episode_steps` counts repeated actions
    has_default_limit = False
    draws = False  # whether instances are made so that they can give a `picture`
    contexts: tuple[Callable[[], Any], ...] = ()  # in which the user's code finds its own files
    shown: Instance  # the one that was made last, if they are

    def __init__(self, config: EnvConfig) -> None:
        self.config = config

    @abstractmethod
    def create(self) -> Instance: ...

    @abstractmethod
    def try_once(self) -> Trial:
        """Make an instance, play it and close it. This sets `own_limit`."""

    @abstractmethod
    def actions(self, flat: np.ndarray) -> Sequence[Any]:
        """What to give each instance, from `Spaces.scale_flat` of the batch."""

    def luggage(self) -> Any:
        """What a worker's copy of this task cannot find from the config alone."""

    def unpack(self, luggage: Any) -> None:
        """Take that in."""

    @functools.cached_property
    def trial(self) -> Trial:
        return self.try_once()

    @contextlib.contextmanager
    def playing(self) -> Iterator[None]:
        """For `try_once`: an exception of the user's is shown with their traceback."""
        try:
            yield
        except ScanrlError:
            raise
        except Exception as error:
            raise InputError(explained(error)) from error

    def reset(self, key: jax.Array) -> Snapshot:
        return _traceable(self.trial.first)

    def step(self, state: Any, action: jax.Array, key: jax.Array) -> Outcome:
        moment, *rest = self.trial.outcome
        return Outcome(_traceable(moment), *jax.tree.map(jnp.asarray, rest))

    def drawn(self, seed: int) -> dict[str, float]:
        """An episode's values for `env.randomize`, which follow from its seed."""
        if not self.config.randomize:
            return {}
        rng = np.random.default_rng([seed, 1])  # not the stream that the environment has
        ranges = sorted(self.config.randomize.items())
        return {name: float(rng.uniform(span.low, span.high)) for name, span in ranges}


def flattened(info: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """With `outer/inner` for what is nested."""
    found: dict[str, Any] = {}
    for key, x in info.items():
        name = f"{prefix}{key}"
        found |= flattened(x, f"{name}/") if isinstance(x, dict) else {name: x}
    return found


def explained(error: BaseException) -> str:
    """An exception, with its traceback from the user's code on."""
    if isinstance(error, ScanrlError):
        return str(error)
    report = traceback.TracebackException.from_exception(error)
    ours = (str(Path(__file__).parent), contextlib.__file__)
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(ours)]
    return f"it raised an exception.\n{''.join(report.format()).rstrip()}"


def _traceable(moment: Snapshot) -> Snapshot:
    return Snapshot(None, *jax.tree.map(jnp.asarray, (plain(moment.obs), moment.mask)))
