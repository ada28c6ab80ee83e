"""`train.init_from`: what a new run takes from another's agent, and when that is refused."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from scanrl._config import dump
from scanrl._config.code.entries import entry_of
from scanrl._config.experiment import Experiment, ask
from scanrl._config.groups import MOUNT
from scanrl._core.errors import InputError
from scanrl._core.log import log
from scanrl._core.moments import Moments
from scanrl._core.settings import InitFrom, RunConfig
from scanrl._core.spaces import Spaces
from scanrl._core.tunable import keys_by_name, options_of
from scanrl._store import arrays, checkpoints, records
from scanrl._store.directory import checkpoint_folder
from scanrl._store.meaning import Change, Reading, changes
from scanrl._store.policy import SavedRun

_OPTIMISER = re.compile(r"(.*_)?(opt|optim|optimi[sz]er)(_?state)?s?")  # a hand-written one's name
_FIRST_WEIGHTS = ("z", "params0", "init_params", "x0")  # which some of optax's states keep
_SCALES_REWARD = re.compile(r"(?=.*(norm|scale)).*(reward|return|value)")
_MOST_NAMED = 6  # arrays in a message


class Source(NamedTuple):
    arrays: dict[str, np.ndarray]  # by their names in the agent
    record: dict[str, Any]  # for the summary

    def put_in(self, agent: Any) -> Any:
        """`agent` [slots, data, ...], with these arrays in every slot."""

        def place(path: Any, fresh: jax.Array) -> jax.Array:
            if (array := self.arrays.get(arrays.name_of(path))) is None:
                return fresh
            whole = np.broadcast_to(array, fresh.shape[:2] + array.shape)
            placed = jax.make_array_from_callback(
                whole.shape, fresh.sharding, lambda index: whole[index].copy()
            )
            return arrays.typed(placed, fresh)

        return jax.tree.map_with_path(place, agent)


def wanted(experiment: Experiment) -> InitFrom | None:
    """The config's `train.init_from`, with a path that means the same from any folder."""
    if (given := experiment.settings.train.init_from) is None:
        return None
    given = InitFrom(run=given) if isinstance(given, str) else given
    return given.replace(run=os.path.realpath(os.path.expanduser(given.run)))


def check_source(experiment: Experiment) -> None:
    """Refuse a source that is no run. This does not start JAX."""
    if given := wanted(experiment):
        try:
            records.read_summary(Path(given.run))
        except InputError as error:
            raise InputError(f"{_key(experiment)}: {error}") from error


def load_source(
    given: InitFrom, experiment: Experiment, cfg: RunConfig, spaces: Spaces, agents: Any
) -> Source:
    """`agents` has the shapes of the new run's, [slots, data, ...]."""
    like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[2:], x.dtype), agents)
    try:
        saved = SavedRun(given.run, given.checkpoint)
        index = saved.index(given.member)
        taken = _Transfer(saved, index, experiment, cfg, spaces, like).checked()
        return Source(taken, _record(saved, index, given))
    except InputError as error:
        raise InputError(f"{_key(experiment)}: {error}") from error


def _key(experiment: Experiment) -> str:
    return f"{MOUNT}." * bool(experiment.pbt) + "train.init_from"


def _record(saved: SavedRun, index: int, given: InitFrom) -> dict[str, Any]:
    newest, notes = next(checkpoints.whole_ones(checkpoint_folder(saved.path, saved.summary)))
    epoch, step = notes["summary"]["epoch"], notes["summary"]["steps"]
    if given.checkpoint == "best" and epoch:
        best = arrays.read(newest, {"best": {"epoch": np.int32(0)}})["best"]["epoch"]
        step = step // epoch * int(best[index, 0])
    where = {"run": str(saved.path), "id": saved.summary.get("id"), "member": index}
    return where | {"checkpoint": given.checkpoint, "step": step}


class _Transfer:
    def __init__(
        self,
        saved: SavedRun,
        index: int,
        experiment: Experiment,
        cfg: RunConfig,
        spaces: Spaces,
        like: Any,
    ) -> None:
        self.saved, self.experiment, self.cfg, self.spaces = saved, experiment, cfg, spaces
        self.old_cfg, self.agent = saved.member(index)
        self.like, self.old, self.new = like, _named(self.agent), _named(like)
        self.changes = list(changes(saved.experiment.settings.policy, cfg.policy))
        self.reading = Reading(experiment.algorithm, cfg, spaces, like)

    def checked(self) -> dict[str, np.ndarray]:
        """The arrays to take."""
        acts, values = (self._read_by(role) for role in ("act", "value"))
        names = (self.new.keys() - _restarted(self.like)) | acts | values
        self._check_shapes(names)
        self._check_spaces()
        self._check_options()
        if scaling := [x for x in self.changes if _SCALES_REWARD.match(x.path[-1])]:
            names = names.difference(*(x for x in _moments(self.like) if not x & acts))
            _warn(f"{_told(scaling)}, so the critic must learn the rewards' new scale.")
        taken = {name: _plain(self.old[name], self.new[name]) for name in names}
        if not scaling:
            self._compare_files(taken)
        self._warn_of_starting_values()
        return taken

    def _read_by(self, role: Any) -> set[str]:
        return {name for name, x in zip(self.new, self.reading.reads(role), strict=True) if x}

    def _check_shapes(self, names: set[str]) -> None:
        found = []
        for name, like in self.new.items():
            if name in names and name not in self.old:
                found.append(f"{name} is missing there")
            elif name in names and _form(self.old[name]) != _form(like):
                found.append(f"{name} is {_form(self.old[name])} there, and {_form(like)} here")
        left = self.old.keys() - self.new.keys() - _restarted(self.agent)
        found += [f"{name} has no place here" for name in sorted(left)]
        if not found:
            return
        more = [f"and {len(found) - _MOST_NAMED} more"] * (len(found) > _MOST_NAMED)
        then, now = self.saved.summary["algorithm"], self.experiment.algorithm_name
        causes = [f"It was trained by {then}, and this is {now}."] * (then != now)
        if self.saved.spaces != self.spaces:
            causes.append(f"The tasks differ in {self.saved.spaces.difference(self.spaces)}.")
        if then == now and (shaping := self._that_change("act", "value")):
            causes.append(f"{_told(shaping)}.")
        raise InputError(
            f"the agent of {self.saved.path} does not fit this run's:\n  "
            + "\n  ".join(found[:_MOST_NAMED] + more)
            + "\n"
            + " ".join([*causes, "Use the same algorithm, network sizes and shapes of task."])
        )

    def _check_spaces(self) -> None:
        then, now = self.saved.spaces, self.spaces
        kinds = [(x.discrete, x.num_actions, x.choices) for x in (then, now)]
        if then != now and kinds[0] != kinds[1]:
            raise InputError(
                f"{self.saved.path} chose other actions. The tasks differ in "
                f"{then.difference(now)}. Start from a run whose task has the same actions."
            )
        if then != now:
            _warn(f"the weights fit, but the tasks differ in {then.difference(now)}.")

    def _that_change(self, *roles: Any) -> list[Change]:
        return [x for x in self.changes if any(self.reading.depends_on(r, x) for r in roles)]

    def _check_options(self) -> None:
        """A number that can be swept may change the policy: that is what it is for."""
        tunable = set(keys_by_name(self.cfg).values())
        acting = self._that_change("act")
        if fixed := [x for x in acting if _dotted(x) not in tunable]:
            undo = " ".join(f"{_dotted(x)}={dump.inline(x.then)}" for x in fixed)
            raise InputError(
                f"the weights of {self.saved.path} would mean another policy here: "
                f"{_told(fixed)}. Set {undo}, or start from another run."
            )
        if shifted := [
            x for x in self.changes if x in acting or self.reading.depends_on("value", x)
        ]:
            _warn(f"the same weights give other actions or values here: {_told(shifted)}.")

    def _compare_files(self, taken: dict[str, np.ndarray]) -> None:
        files = [Path(x.algorithm.__file__) for x in (self.saved.experiment, self.experiment)]
        if (
            entry_of(files[0]).source == entry_of(files[1]).source
            or self.saved.spaces != self.spaces
        ):
            return

        def leaf(path: Any, like: Any) -> Any:
            name = arrays.name_of(path)
            return self.old[name].astype(like.dtype) if name in taken else jnp.zeros_like(like)

        then = Reading(self.saved.algorithm, self.old_cfg, self.spaces, self.agent)
        before = then.outputs(self.agent)
        after = self.reading.outputs(jax.tree.map_with_path(leaf, self.like))
        pairs = zip(before, after, strict=False)
        if not all(a.shape == b.shape and np.allclose(a, b, 1e-2, 1e-3) for a, b in pairs):
            _warn(
                f"{files[1].name} gives other actions or values for these weights than {files[0]}."
            )

    def _warn_of_starting_values(self) -> None:
        then, now = options_of(self.old_cfg), options_of(self.cfg)
        began = ask(self.saved.experiment.algorithm, "fixed_options", self.old_cfg).keys() & then
        for name in ask(self.experiment.algorithm, "fixed_options", self.cfg).keys() & now.keys():
            is_same = name in began and np.float32(then[name]) == np.float32(now[name])
            if name in self.experiment.settings.sweep or not is_same:
                _warn(f"{name} only sets a starting value, and the source's own is taken.")


def _warn(message: str) -> None:
    log.warning(f"train.init_from: {message}")


def _dotted(change: Change) -> str:
    return ".".join(("policy", *change.path))


def _told(found: list[Change]) -> str:
    each = (f"{_dotted(x)} was {dump.inline(x.then)} and is {dump.inline(x.now)}" for x in found)
    return "; ".join(each)


def _named(agent: Any) -> dict[str, Any]:
    return {arrays.name_of(path): x for path, x in jax.tree.leaves_with_path(agent)}


def _form(x: Any) -> str:
    """Without the width of its numbers, which JAX_ENABLE_X64 may have changed."""
    kind = "float" if jnp.issubdtype(x.dtype, jnp.floating) else re.sub(r"\d+$", "", str(x.dtype))
    return f"{kind}{list(x.shape)}"


def _plain(x: jax.Array, like: Any) -> np.ndarray:
    return np.asarray(jax.random.key_data(x)) if arrays.is_key(x) else np.asarray(x, like.dtype)


def _in_optax_states(agent: Any) -> Iterator[tuple[str, str]]:
    """The name of each array in one, and its name within that."""
    for path, node in jax.tree.leaves_with_path(agent, _is_optax_state):
        for inner, _ in jax.tree.leaves_with_path(node) if _is_optax_state(node) else ():
            yield arrays.name_of((*path, *inner)), arrays.name_of(inner)


def _moments(agent: Any) -> Iterator[set[str]]:
    """The names of each normaliser's arrays."""
    for path, node in jax.tree.leaves_with_path(agent, lambda node: isinstance(node, Moments)):
        if isinstance(node, Moments):
            yield {arrays.name_of((*path, *inner)) for inner, _ in jax.tree.leaves_with_path(node)}


def _is_optax_state(node: Any) -> bool:
    return type(node).__module__.startswith("optax.") and type(node).__name__.endswith("State")


def _restarted(agent: Any) -> set[str]:
    """The arrays that belong to the course of a run: its optimisers' states, counters and keys."""
    states, named = dict(_in_optax_states(agent)), _named(agent)
    found = {name for name, inner in states.items() if inner.split(".")[0] not in _FIRST_WEIGHTS}
    averaged = {name.rpartition("mean")[0] for name in named if "mean" in name.split(".")}
    for name in named.keys() - states.keys():
        x, owner = named[name], name[: name.rfind(".") + 1]
        is_counter = jnp.issubdtype(x.dtype, jnp.integer) and not x.shape and owner not in averaged
        is_key = arrays.is_key(x) or (x.dtype == np.uint32 and x.shape == (2,))
        if is_key or is_counter or any(map(_OPTIMISER.fullmatch, name.split("."))):
            found.add(name)
    return found
