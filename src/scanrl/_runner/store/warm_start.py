"""`train.init_from`: what a new run takes from another's agent, and when that is refused."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from scanrl._config import dump
from scanrl._config.checks import about
from scanrl._config.experiment import Experiment, ask
from scanrl._core.algorithm.moments import Moments
from scanrl._core.env.env import Env, spaces_of
from scanrl._core.env.spaces import Spaces
from scanrl._core.errors import InputError, log, suggest
from scanrl._core.options.settings import MOUNT, InitFrom, RunConfig, keys_by_name, options_of
from scanrl._core.trees import is_key
from scanrl._runner.store import arrays, records
from scanrl._runner.store.directory import StoredAgents
from scanrl._runner.store.probing import Change, Probe, Role, changes

# A hand-written optimiser's name, in a file that does not declare `About.optimisers`.
_OPTIMISER = re.compile(r"(.*_)?(opt|optim|optimi[sz]er)(_?state)?s?")
_FIRST_WEIGHTS = ("z", "params0", "init_params", "x0")  # which some of optax's states keep
_SCALES_REWARD = re.compile(r"(?=.*(norm|scale)).*(reward|return|value)")
_MOST_NAMED = 6  # arrays in a message


class Source(NamedTuple):
    arrays: dict[str, np.ndarray]  # by their names in the agent
    record: dict[str, Any]  # for the summary

    def put_in(self, agent: Any) -> Any:
        """`agent`, with these arrays in the place of its own."""

        def place(path: Any, fresh: jax.Array) -> jax.Array:
            array = self.arrays.get(arrays.name_of(path))
            return fresh if array is None else arrays.typed(jnp.asarray(array), fresh)

        return jax.tree.map_with_path(place, agent)

    def put_in_slots(self, agent: Any) -> Any:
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
    given: InitFrom, experiment: Experiment, cfg: RunConfig, env: Env, like: Any
) -> Source:
    """`like` has the shapes of one agent of the new run."""
    try:
        saved = _Trained(given)
        return Source(
            _Transfer(saved, experiment, cfg, env, like).checked(given.only), saved.record
        )
    except InputError as error:
        raise InputError(f"{_key(experiment)}: {error}") from error


def _key(experiment: Experiment) -> str:
    return f"{MOUNT}.train.init_from" if experiment.pbt else "train.init_from"


class _Trained(StoredAgents):
    """One agent's arrays and its config. The run may be a stranger's, so none of it is run."""

    def __init__(self, given: InitFrom) -> None:
        super().__init__(given.run, given.checkpoint)
        index, (newest, notes) = self.index(given.member), self.holder_of(given.checkpoint)
        prefix = "best." if given.checkpoint == "best" else ""
        self.arrays, self.options, score, epoch = (
            arrays.read_member(newest, name, index)
            for name in (f"{prefix}agent", f"{prefix}options", "best.score", "best.epoch")
        )
        is_sound = all(np.isfinite(x).all() for x in self.arrays.values())
        self.check_member(index, float(score[""]) if prefix else None, is_sound)
        config = records.read_config(self.path)
        self.policy = config.get(MOUNT, config).get("policy", {})
        self.spaces = Spaces.from_json(self.summary["spaces"])
        epochs, step = notes["summary"]["epoch"], notes["summary"]["steps"]
        step = step // epochs * int(epoch[""]) if prefix and epochs else step
        where = {"run": str(self.path), "id": self.summary.get("id"), "member": index}
        self.record = where | {"checkpoint": given.checkpoint, "step": step}


class _Transfer:
    def __init__(
        self, saved: _Trained, experiment: Experiment, cfg: RunConfig, env: Env, like: Any
    ) -> None:
        self.saved, self.experiment, self.cfg, self.spaces = saved, experiment, cfg, spaces_of(env)
        stored = {name: _as_stored(x) for name, x in _named(like).items()}
        empty = {name: np.zeros(x.shape, x.dtype) for name, x in stored.items() if not x.size}
        self.like, self.old, self.new = like, empty | saved.arrays, stored
        self.changes = list(changes(saved.policy, cfg.policy))
        self.probe = Probe(experiment.algorithm, cfg, env, like, saved.arrays)
        self.optimisers = about(experiment.algorithm).optimisers

    def checked(self, only: tuple[str, ...] | None) -> dict[str, np.ndarray]:
        """The arrays to take."""
        for name in self.optimisers or ():
            _under(name, set(self.new), "About.optimisers")
        acts, values = self._read_by("act"), self._read_by("value")
        names = (self.new.keys() - _restarted(self.like, self.optimisers)) | acts | values
        if only is not None:
            return self._part(names, only)
        self._check_shapes(names)
        self._check_spaces()
        self._check_options()
        if scaling := self._scaling_changes():
            names = names.difference(*(x for x in _moments(self.like) if not x & acts))
            _warn(f"{_told(scaling)}, so the critic must learn the rewards' new scale.")
        self._warn_of_starting_values()
        return {name: np.asarray(self.old[name], self.new[name].dtype) for name in names}

    def _part(self, every: set[str], only: tuple[str, ...]) -> dict[str, np.ndarray]:
        """`actor` is all that the policy reads. The normalisers of its inputs are always taken."""
        names: set[str] = set()
        others: set[str] = set()
        for part in only or ("",):
            found = _under(part, every, "only")
            if part == "actor":
                names |= found | self._read_by("sample")
            else:
                others |= found
        acts = self._read_by("act")
        normalisers = set().union(*(x for x in _moments(self.like) if x & acts))
        names |= others | normalisers
        has_critic = any(self.new[x].shape for x in others - normalisers - self._read_by("sample"))
        if has_critic:  # with the numbers that scale its values
            names |= {x for x in self._read_by("value") if _is_number(self.new[x])}
        self._check_shapes(names, is_whole=False)
        if has_critic:
            self._check_scale()
        if has_critic or names >= acts:
            self._check_spaces()
            # An option that reshapes arrays has left these alone, as they fit.
            self.changes = [x for x in self.changes if self.probe.fits("act", x)]
            self._check_options()
        return {name: np.asarray(self.old[name], self.new[name].dtype) for name in names}

    def _scaling_changes(self) -> list[Change]:
        return [x for x in self.changes if _SCALES_REWARD.match(x.path[-1])]

    def _check_scale(self) -> None:
        """Refuse a critic that may have learned in other units of reward than this run's.

        The source's code is not run, so any field that holds nothing but single numbers, and that
        this agent lacks, is taken for such a scale.
        """
        fields = {name: name.partition(".")[0] for name in self.old}
        placed = {name.partition(".")[0] for name in self.new}
        others = {field for name, field in fields.items() if not _is_number(self.old[name])}
        if scales := sorted(set(fields.values()) - placed - others):
            cause = f"that agent also has {', '.join(scales)}, for which this one has no place"
        elif scaling := self._scaling_changes():
            cause = _told(scaling)
        else:
            return
        raise InputError(
            f"the critic of {self.saved.path} would give other values here: {cause}. "
            "Set only: [actor], or start from a run that scales its rewards as this one does."
        )

    def _read_by(self, role: Role) -> set[str]:
        return {name for name, x in zip(self.new, self.probe.reads(role), strict=True) if x}

    def _check_shapes(self, names: set[str], is_whole: bool = True) -> None:
        found = []
        for name, like in self.new.items():
            if name in names and name not in self.old:
                found.append(f"{name} is missing there")
            elif name in names and _form(self.old[name]) != _form(like):
                found.append(f"{name} is {_form(self.old[name])} there, and {_form(like)} here")
        optimisers = {name.partition(".")[0] for name, _ in _in_optax_states(self.like)}
        left = self.old.keys() - self.new.keys() - _restarted(self.old, self.optimisers)
        left = {name for name in left if name.partition(".")[0] not in optimisers}
        found += [f"{name} has no place here" for name in sorted(left) if is_whole]
        if not found:
            return
        if len(found) > _MOST_NAMED:
            found[_MOST_NAMED:] = [f"and {len(found) - _MOST_NAMED} more"]
        then, now = self.saved.summary["algorithm"], self.experiment.algorithm_name
        causes = [f"It was trained by {then}, and this is {now}."] if then != now else []
        if self.saved.spaces != self.spaces:
            causes.append(f"The tasks differ in {self.saved.spaces.difference(self.spaces)}.")
        if then == now and (shaping := self._that_change("act", "value")):
            causes.append(f"{_told(shaping)}.")
        raise InputError(
            f"the agent of {self.saved.path} does not fit this run's:\n  "
            + "\n  ".join(found)
            + "\n"
            + " ".join([*causes, "Use the same networks, memory and shapes of task."])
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

    def _that_change(self, *roles: Role) -> list[Change]:
        return [x for x in self.changes if any(self.probe.depends_on(r, x) for r in roles)]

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
        if shifted := [x for x in self.changes if x in acting or self.probe.depends_on("value", x)]:
            _warn(f"the same weights give other actions or values here: {_told(shifted)}.")

    def _warn_of_starting_values(self) -> None:
        then, now = self.saved.options, options_of(self.cfg)
        fixed = ask(self.experiment.algorithm, "fixed_options", self.cfg).keys() & now.keys()
        for name in fixed - {"lr"}:  # which is the optimiser's, and so starts afresh
            is_same = name in then and np.array_equal(np.float32(then[name]), np.float32(now[name]))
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


def _as_stored(like: Any) -> Any:
    return jax.eval_shape(jax.random.key_data, like) if is_key(like) else like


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
    """Whether it has one of optax's types. Only `LookaheadParams` is no optimiser's state."""
    is_optax = type(node).__module__.partition(".")[0] == optax.__name__
    return is_optax and not isinstance(node, optax.LookaheadParams)


def _under(part: str, names: set[str], key: str) -> set[str]:
    """The names that have `part` in their path. `key` is the setting that asks for them."""
    found = {name for name in names if f".{part}." in f".{name}."}
    if not found:
        known = {x for name in names for x in name.split(".") if not x.isdecimal()}
        hint = suggest(part, sorted(known))
        raise InputError(f"{key}: this agent has no arrays under '{part}'. {hint}")
    return found


def _is_number(x: Any) -> bool:
    return not x.shape and jnp.issubdtype(x.dtype, jnp.floating)


def _restarted(agent: Any, optimisers: tuple[str, ...] | None) -> set[str]:
    """The arrays that belong to the course of a run: its optimisers' states, counters and keys."""
    states, named = dict(_in_optax_states(agent)), _named(agent)
    found = {name for name, inner in states.items() if inner.split(".")[0] not in _FIRST_WEIGHTS}
    averaged = {name.rpartition("mean")[0] for name in named if "mean" in name.split(".")}
    for name in named.keys() - states.keys():
        x, owner = named[name], name[: name.rfind(".") + 1]
        is_counter = jnp.issubdtype(x.dtype, jnp.integer) and not x.shape and owner not in averaged
        holds_key = is_key(x) or (x.dtype == np.uint32 and x.shape == (2,))
        if optimisers is None:
            is_optimiser = any(map(_OPTIMISER.fullmatch, name.split(".")))
        else:
            is_optimiser = any(f".{part}." in f".{name}." for part in optimisers)
        if holds_key or is_counter or is_optimiser:
            found.add(name)
    return found
