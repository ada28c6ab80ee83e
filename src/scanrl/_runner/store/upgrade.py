"""All that is kept only so that runs stored by earlier releases go on as they began.

- Checkpoints of format 1 held a spare start for each environment, where format 2 has a shared stock
  of them. The run goes on with an empty stock, and the stored spares, which no episode has used,
  are passed over. So does one that moves to an accelerator, which may keep no stock.
- Replay, physics, spaces and time limits stay as they were. A suite's file sees that in
  `EnvConfig.revision`, which a run records as `Spaces.revision`.
- An `EpisodeBuffer` keeps a padded row for each episode: see `_core/replay/padded.py`.
- Logged data is read as it was: see `logged/revision1.py`.
- A run without `project.json` looks for its modules around it: see `_tasks/project/loading.py`.

`tests/fixtures/format*` has a run of each kind.
"""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from scanrl._core.env.env import Env
from scanrl._core.env.spaces import Spaces
from scanrl._core.options.settings import BufferConfig, EnvConfig, RunConfig
from scanrl._tasks import validation
from scanrl._tasks.suites import make_env

# Counts and checksums, which an older run starts at zero, and the stock.
_OPTIONAL = re.compile(
    r"metrics\..*|.*\.strays|.*\bhidden\.\d+\.state\.history|"
    r"worker\..*\bstock\.(starts\..*|left|end)"
)
# The actions of Python environments' episodes. A resume may set the time limit that sizes them.
ANY_LENGTH = re.compile(r".*\bhidden\.\d+\.state\.actions")
ANY_WIDTH = ("best.score", "best.epoch")  # with JAX_ENABLE_X64, older runs stored 64 bits


def is_optional(name: str) -> bool:
    return bool(_OPTIONAL.fullmatch(name))


def stand_in(seal: Path, name: str, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Zeros, but for the number of a stock's next start: no two stocks may draw the same ones."""
    if not name.endswith("stock.end"):
        return np.broadcast_to(np.zeros((), dtype), shape)
    seed = hashlib.sha256(name.encode() + seal.read_bytes()).digest()
    return np.random.default_rng(list(seed)).integers(2**32, size=shape, dtype=np.uint32)


def renamed_metric(name: str) -> str:
    """The column for a metric that has one of the harness's names, as the first release allowed."""
    return f"algorithm/{name}"


class _WholeItems(BufferConfig):
    compact = False


def stored_config(cfg: RunConfig, summary: Mapping[str, Any] | None) -> RunConfig:
    """The first release stored each observation twice in replay."""
    is_old = summary and not summary.get("compact_replay")
    return cfg.replace(buffer=_WholeItems(**cfg.buffer)) if is_old else cfg


class _Revision0(EnvConfig):
    revision = 0


class _Revision1(EnvConfig):
    revision = 1


class _Revision2(EnvConfig):
    revision = 2


_ENV_CONFIGS = (_Revision0, _Revision1, _Revision2, EnvConfig)


def stored_env(
    configs: Sequence[EnvConfig],
    summary: Mapping[str, Any] | None,
    held_out: Sequence[EnvConfig] = (),
    new_physics: bool = False,
) -> Env:
    """Tasks as the run of `summary` had them, unless their parameters have been given anew."""
    if summary is None:
        return make_env(configs, held_out)
    spaces = Spaces.from_json(summary["spaces"])
    # From revision 1, the values that follow from a parameter change with it.
    as_stored = _ENV_CONFIGS[max(spaces.revision, 1) if new_physics else spaces.revision]
    configs, held_out = ([as_stored(**x) for x in group] for group in (configs, held_out))
    kind = validation.Validator if spaces.checked else _Unchecked
    return make_env(configs, held_out, validation.Stored(spaces, new_physics, kind))


class _Unchecked(validation.Validator):
    """Reads a task as the first release did, which took spaces, dtypes and limits as they came."""

    def trained_spaces(self, found: Spaces) -> Spaces | None:
        assert self.stored
        if not validation.same_parts(self.stored.observation, found.observation):
            return None
        seen = jax.tree.map(
            lambda old, new: new if old.categories else replace(new, categories=0, start=0),
            self.stored.observation,
            found.observation,
        )
        is_same = replace(found, observation=seen, action_dtype="float32") == self.stored
        return self.stored if is_same else None

    def settled_state(self, state: Any, stepped: Any) -> Any:
        def dtype_then(first: Any, second: Any) -> jax.ShapeDtypeStruct:
            dtype = first.dtype if first.dtype == second.dtype else jnp.result_type(first, second)
            return jax.ShapeDtypeStruct(first.shape, dtype)

        narrow = jax.tree.map(dtype_then, state, stepped(jax.tree.map(dtype_then, state, state)))
        if validation.wider_state(narrow, stepped(narrow)):
            why = f"its state is cut to narrower dtypes. {validation.AS_BEFORE} keep it whole."
            self.task.warn(why)
        return narrow

    def run(self) -> validation.Validated:
        validated = super().run()
        self.task.spaces = replace(self.task.spaces, checked=False)
        self.task.max_episode_steps = self.task.unchecked_limit or self.task.max_episode_steps
        return validated
