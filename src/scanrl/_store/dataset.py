"""`train.dataset`: logged transitions, checked against a task, in the algorithm's form."""

import math
import os
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from scanrl._env.env import Env, Transition, spaces_of, vector_envs_of
from scanrl._env.spaces import Leaf, Spaces, plain
from scanrl._errors import InputError, import_extra
from scanrl._options.settings import MAX_INT32, RunConfig

Arrays = Mapping[str, np.ndarray]
# Ours first, and then those of D4RL, Gymnasium, Stable-Baselines3 and Tianshou.
_SPELLINGS = {
    "obs": ("observations", "observation", "states"),
    "action": ("actions", "act"),
    "reward": ("rewards", "rew"),
    "next_obs": ("next_observations", "next_observation", "next_states", "obs_next"),
    "terminated": ("terminations", "terminals", "terminal", "dones", "done"),
    "truncated": ("truncations", "timeouts", "timeout"),
    "mask": ("action_mask", "action_masks"),
    "next_mask": ("next_action_mask", "next_action_masks"),
}
_SLACK = 1e-4  # of an action's range, for rounding


def named_arrays(root: str, tree: Any) -> dict[str, Any]:
    """Each array of a tree by its name in a file, as in `obs.position`."""
    return {_name(root, path): x for path, x in jax.tree.leaves_with_path(tree)}


def _name(root: str, path: Any) -> str:
    return f"{root}.{jax.tree_util.keystr(path, simple=True, separator='.')}" if path else root


def load_dataset(cfg: RunConfig, env: Env) -> Transition | None:
    """Arrays [rows, ...]. A row that the next one does not go on from is truncated."""
    if cfg.train.dataset is None and cfg.buffer.type == "Dataset":
        raise InputError(
            "train.dataset: this algorithm learns from logged data alone. Give an .npz file, as "
            "`scanrl collect RUN --steps N --out FILE.npz` writes, or a Minari data set."
        )
    if cfg.train.dataset is None:
        return None
    if env.num_agents:
        raise InputError(
            "train.dataset: a data set holds one agent's steps, and this task has several."
        )
    limit = max(vector.task.max_episode_steps for vector in vector_envs_of(env))
    try:
        path = Path(cfg.train.dataset)
        if not os.path.exists(path):
            raise InputError("there is no such file or folder. Check the path.")
        arrays = _from_minari(path) if path.is_dir() else _from_npz(path)
        data = _Reader(arrays, spaces_of(env)).transitions(limit)
    except InputError as error:
        raise InputError(f"train.dataset {cfg.train.dataset}: {error}") from None
    columns = sum(vector.num_envs for vector in vector_envs_of(env))
    needed = math.ceil(len(data.reward) / columns) * columns
    if cfg.buffer.type == "ReplayBuffer" and needed > (cfg.buffer.capacity or 0):
        raise InputError(
            f"buffer.capacity: {cfg.buffer.capacity:,} cannot hold the {len(data.reward):,} "
            f"transitions of train.dataset. Raise it to {needed:,} or more."
        )
    return data


def _from_npz(path: Path) -> Arrays:
    roots = {x for name, others in _SPELLINGS.items() for x in (name, *others)}
    try:
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream) as file:
            names = {name.replace("/", "."): name for name in file.files}
            # The others may be Python objects, which are never unpickled.
            return {
                k: file[x] if k.split(".")[0] in roots else np.zeros(0) for k, x in names.items()
            }
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"it cannot be read ({error}). Save arrays of numbers with np.savez, with an array "
            "for each key of a dict, as in obs.KEY."
        ) from None


def _from_minari(folder: Path) -> Arrays:
    """Its episodes hold one observation more than they have steps."""
    inner = next((x for x in (folder / "data", folder) if (x / "metadata.json").is_file()), None)
    if inner is None:
        raise InputError("it has no data/metadata.json. Give an .npz file or a Minari data set.")
    minari, parts = import_extra("minari", "minari"), []
    try:
        for episode in minari.MinariDataset(inner).iterate_episodes():
            seen = {"obs": plain(episode.observations)}
            if (mask := (episode.infos or {}).get("action_mask")) is not None:
                seen["mask"] = mask
            ends = np.arange(len(episode)) == len(episode) - 1
            part = named_arrays("action", plain(episode.actions)) | {"reward": episode.rewards}
            for root, tree in seen.items():
                for name, x in named_arrays(root, tree).items():
                    part |= {name: x[:-1], f"next_{name}": x[1:]}
            parts.append(part | {"terminated": episode.terminations, "truncated": ends})
        return {name: np.concatenate([x[name] for x in parts]) for name in parts[0]}
    except Exception as error:
        raise InputError(f"Minari cannot read it ({error!r}). Restore it from a copy.") from None


class _Reader:
    def __init__(self, arrays: Arrays, spaces: Spaces) -> None:
        self._arrays, self._spaces = arrays, spaces
        roots = {name.split(".")[0] for name in arrays}
        self._roots = {
            name: next((x for x in (name, *others) if x in roots), None)
            for name, others in _SPELLINGS.items()
        }
        self._first: tuple[str, int] | None = None  # the first array that was read, and its rows

    def transitions(self, limit: int) -> Transition:
        obs, action = self._observations("obs"), self._actions()
        reward, count = self._array("reward", (), "float32"), len(action)
        terminated, truncated = self._ends()
        mask = self._mask("mask", obs)
        self._check_legal(action, mask)
        if self._roots["next_obs"] or not self._roots["truncated"]:
            next_obs = self._observations("next_obs")
            next_mask, keep = self._mask("next_mask", next_obs), np.ones(count, bool)
            truncated |= ~_goes_on(obs, next_obs)
        else:  # as in D4RL's older files, where what followed a cut is lost
            following = np.minimum(np.arange(count) + ~terminated, count - 1)
            next_obs, next_mask = jax.tree.map(lambda x: x[following], (obs, mask))
            keep = terminated | (~truncated & (following > np.arange(count)))
            truncated = np.append(~keep[1:], True)
        if not self._roots["truncated"]:
            self._check_lengths(terminated, truncated, limit)
        obs, next_obs = jax.tree.map(np.asarray, [*map(self._spaces.encode, (obs, next_obs))])
        columns: Any = obs, mask, action, reward, terminated, truncated & ~terminated
        data = Transition._make([*columns, next_obs, next_mask])
        if not keep.any():
            raise InputError("no row has a next observation. Give next_obs.")
        data = data if keep.all() else jax.tree.map(lambda x: x[keep], data)
        return _with_history(data, self._spaces.history) if self._spaces.history else data

    def _array(self, root: str, shape: tuple[int, ...], dtype: Any, path: Any = ()) -> np.ndarray:
        name = _name(self._roots[root] or root, path)
        if name not in self._arrays:
            others = "" if path else f" It may also be named {' or '.join(_SPELLINGS[root])}."
            found = ", ".join(list(self._arrays)[:20]) or "nothing"
            raise InputError(f"it has no '{name}'.{others} It has: {found}.")
        x = np.atleast_1d(self._arrays[name])
        if x.dtype.kind not in "biuf":
            raise InputError(f"'{name}' holds {x.dtype}. Give real numbers.")
        if not 0 < len(x) <= MAX_INT32:
            raise InputError(f"'{name}' has {len(x):,} rows. Give from 1 to {MAX_INT32:,}.")
        first, count = self._first = self._first or (name, len(x))
        if len(x) != count:
            raise InputError(
                f"'{name}' has {len(x):,} rows and '{first}' has {count:,}, so row "
                f"{min(len(x), count)} is incomplete. Give each array a row for each step."
            )
        if [n for n in x.shape[1:] if n != 1] != [n for n in shape if n != 1]:
            raise InputError(
                f"'{name}' has shape {x.shape}, and this task needs {(count, *shape)}. Check that "
                "the data is of this task, with the steps along the first axis."
            )
        with np.errstate(all="ignore"):
            typed = x.astype(dtype, copy=False)
        if typed.dtype.kind == "f":
            _refuse_rows(~np.isfinite(typed), name, x, "is not finite in float32")
        elif typed is not x:
            _refuse_rows(typed != x, name, x, f"is no {typed.dtype}, as this task's are")
        return typed.reshape(count, *shape)

    def _observations(self, root: str) -> Any:
        def read(path: Any, leaf: Leaf) -> np.ndarray:
            x = self._array(root, leaf.shape, bool if leaf.binary else leaf.dtype, path)
            if leaf.categories:
                start, stop = leaf.index_bounds()
                name = _name(self._roots[root] or root, path)
                _refuse_rows((x < start) | (x >= stop), name, x, f"is outside {leaf}")
            return x

        return jax.tree.map_with_path(read, self._spaces.observation)

    def _actions(self) -> np.ndarray:
        """The inverse of `Spaces.scale`."""
        spaces, name = self._spaces, self._roots["action"] or "action"
        shape = (len(spaces.choices),) if spaces.choices else spaces.action_shape
        size, dtype = math.prod(shape), "int32" if spaces.discrete else spaces.action_dtype
        lowest = spaces.nested(np.zeros(shape, int))  # where the task's numbers do not start at 0
        places = jax.tree.leaves(spaces.nested(np.arange(size).reshape(shape)))
        parts, columns = [], []
        for (path, low), place in zip(jax.tree.leaves_with_path(lowest), places, strict=True):
            x = self._array("action", low.shape, dtype, path) - low.astype(dtype)
            parts.append(x.reshape(len(x), -1))
            columns += np.ravel(place - low).tolist()
        flat = np.concatenate(parts, axis=1)[:, np.argsort(columns)]
        if spaces.discrete:
            index, counts = flat - spaces.action_start, spaces.choices or spaces.num_actions
            _refuse_rows((index < 0) | (index >= counts), name, flat, "is none of the task's")
            return index if spaces.choices else index[:, 0]
        low, high = spaces.action_bounds()
        is_outside = (flat < low - _SLACK * (high - low)) | (flat > high + _SLACK * (high - low))
        _refuse_rows(is_outside, name, flat, f"is outside the bounds {low} to {high}")
        if dtype != "float32":  # the middle of each whole number's share
            low, high = low - 0.5, high + 0.5
        unit = (flat - (high + low) / 2) / np.where(high > low, (high - low) / 2, 1)
        return unit.clip(-1, 1).astype(np.float32, copy=False)

    def _ends(self) -> tuple[np.ndarray, np.ndarray]:
        ended, name = self._array("terminated", (), bool), self._roots["terminated"]
        if not self._roots["truncated"]:
            if name in ("done", "dones"):
                raise InputError(
                    f"'{name}' does not tell a true end from a time limit. Add 'timeouts', or give "
                    "'terminated' and 'truncated'."
                )
            return ended, np.zeros_like(ended)
        cut = self._array("truncated", (), bool).copy()
        # In Gymnasium's words both may be true of a real end. In others', that is a time limit.
        return ended if name in ("terminated", "terminations") else ended & ~cut, cut

    def _check_lengths(self, terminated: np.ndarray, truncated: np.ndarray, limit: int) -> None:
        ends = np.flatnonzero(terminated | truncated)
        if len(rows := ends[(np.diff(ends, prepend=-1) == limit) & terminated[ends]]):
            raise InputError(
                f"row {rows[0]} ends an episode at the time limit of {limit:,} steps, and may be "
                "only a cut. Add 'truncated' or 'timeouts' to say which."
            )

    def _mask(self, root: str, obs: Any) -> np.ndarray | None:
        if self._spaces.mask_in_obs and not self._roots[root]:
            return np.asarray(jax.vmap(self._spaces.mask_of)(obs))
        return self._array(root, (self._spaces.num_actions,), bool) if self._spaces.masked else None

    def _check_legal(self, action: np.ndarray, mask: np.ndarray | None) -> None:
        if mask is not None:
            starts = np.cumsum((0, *self._spaces.choices[:-1]))
            is_illegal = ~np.take_along_axis(mask, action.reshape(len(mask), -1) + starts, axis=1)
            is_illegal &= np.logical_or.reduceat(mask, starts, axis=1)  # or else any had to do
            _refuse_rows(is_illegal, self._roots["action"], action, "is illegal by its mask")


def _refuse_rows(is_wrong: np.ndarray, name: str | None, x: np.ndarray, why: str) -> None:
    if is_wrong.any():
        rows = np.flatnonzero(is_wrong.reshape(len(x), -1).any(axis=1))
        more = f", like {len(rows) - 1:,} more" if len(rows) > 1 else ""
        shown = np.array2string(x[rows[0]].ravel(), threshold=8, separator=", ")
        raise InputError(f"row {rows[0]} of '{name}', {shown}, {why}{more}. Mend or remove it.")


def _goes_on(obs: Any, next_obs: Any) -> np.ndarray:
    """Whether each row's next observation is that of the following row."""
    pairs = zip(jax.tree.leaves(obs), jax.tree.leaves(next_obs), strict=True)
    same = [(now[1:] == after[:-1]).all(axis=tuple(range(1, now.ndim))) for now, after in pairs]
    return np.append(np.all(same, axis=0), False)


def _with_history(data: Transition, length: int) -> Transition:
    rows, is_first = np.arange(len(data.reward)), np.roll(data.terminated | data.truncated, 1)
    starts = np.maximum.accumulate(np.where(is_first, rows, 0))
    earlier = np.maximum(rows[:, None] + np.arange(1 - length, 1), starts[:, None])
    obs = jax.tree.map(lambda x: x[earlier], data.obs)
    next_obs = jax.tree.map(lambda x, y: np.hstack([x[:, 1:], y[:, None]]), obs, data.next_obs)
    return data._replace(obs=obs, next_obs=next_obs)
