"""Options that vary between members: `sweep`, and PBT's `search_space` and `perturb_factor`."""

import dataclasses
import functools
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from scanrl._config import sweeps, syntax
from scanrl._config.groups import MOUNT
from scanrl._config.merge import merge
from scanrl._config.problems import Problems
from scanrl._config.schema import MAX_MEMBERS, Settings
from scanrl._config.spellings import KWARGS
from scanrl._core.errors import nearest
from scanrl._core.options import BaseConfig, hints, is_tunable, rule_of, scalars
from scanrl._core.options.convert import BAD, convert, is_for_other_runs, unmet_need
from scanrl._core.options.nodes import Node
from scanrl._core.options.problems import join
from scanrl._core.settings import RunConfig
from scanrl._core.tunable import keys_by_name

_RANGE_KEYS = {"low", "high", "log"}


def by_option(node: Node, key: str, cfg: RunConfig, problems: Problems) -> Node:
    """A mapping whose keys name options in any way, under the options' own names."""
    if not isinstance(node.value, dict):
        return node
    tunable = keys_by_name(cfg)
    entries: dict[str, Node] = {}
    for written, item in _flattened(node, "", problems.known):
        dotted = written.removeprefix(f"{MOUNT}.").replace(f"{KWARGS}.", "")
        names = [name for name, full in tunable.items() if f".{full}".endswith(f".{dotted}")]
        if len(names) != 1:
            explain = _not_swept if key == "sweep" else _not_tunable
            problems.refuse(join(key, written), explain(dotted, names, cfg, problems), item.origin)
            continue
        earlier = entries.get(names[0])
        if earlier and item.folder and _file(earlier) == _file(item):
            problems.add(
                join(key, written), f"is repeated (first at {earlier.origin}).", item.origin
            )
        entries[names[0]] = merge(earlier, item, problems, join(key, names[0]))
    removed = [name for name, item in entries.items() if item.is_null and item.value]
    return node.holding(entries).without(*removed)


def read_sweep(
    tree: Node,
    taken: Collection[str],
    variables: Collection[str],
    settings: Settings,
    problems: Problems,
) -> tuple[Settings, tuple[int, ...]]:
    """The settings with their sweep, and the seeds if only a list can give them.

    A key in which members cannot differ raises IsStudy, unless its value has been `taken`.
    """
    node = tree.entries.get("sweep", Node(""))
    if not (node.is_null or isinstance(node.value, dict)):
        message = f"expected a mapping like {{lr: [1e-4, 1e-3]}}, got {node.describe()}."
        problems.refuse("sweep", message, node.origin)
    if not (swept := sweeps.entries(tree, taken, problems)):
        return settings, ()
    floats = floats_of(as_cfg(settings))
    tunable = [*floats, "seed"] * (not problems.mounted)  # PBT's members are its population
    stated = _keys(settings.policy, "policy")  # which may be a subclass's
    keys = dict.fromkeys([*problems.known, *stated, "policy.type", *variables])
    swept = sweeps.for_members(swept, tunable, keys, problems)
    if "policy" in problems.unusable:
        return settings, ()
    seeds = swept.pop("seed", None)
    for name, item in swept.items():  # an option that is null needs a number, to be traced
        found, first = (
            sweeps.matches(name, floats),
            next(iter(syntax.children(item).values()), item),
        )
        if len(found) == 1 and floats[found[0]] is None and not item.is_null:
            settings = with_value(
                settings, found[0].split("."), scalars.to_float(str(first.value)) or 0.0
            )
    settings = settings.replace(sweep=_values(node.holding(swept), as_cfg(settings), problems))
    if seeds is None or (seeds.is_null and seeds.value):
        return settings, ()
    return _with_seeds(settings, seeds, problems)


def _with_seeds(
    settings: Settings, node: Node, problems: Problems
) -> tuple[Settings, tuple[int, ...]]:
    rule, count = rule_of(hints.options(Settings)["seed"]), settings.num_seeds
    firsts = convert(tuple[int, ...], node, "sweep.seed", rule, problems)
    if firsts is BAD:
        return settings, ()
    if len(firsts) * count > MAX_MEMBERS or max(firsts, default=0) + count > 2**32:
        problems.add("sweep.seed", f"there may be {MAX_MEMBERS:,} seeds, each below {2**32}.")
        return settings, ()
    seeds = sorted({first + index for first in firsts for index in range(count)})
    if not seeds or len(seeds) < len(firsts) * count:
        apart = f" With num_seeds={count}, each starts that many, so they must be that far apart."
        problems.add(
            "sweep.seed", f"expected one or more values, all different.{apart * (count > 1)}"
        )
        return settings, ()
    if seeds[-1] - seeds[0] < len(seeds):
        return settings.replace(seed=seeds[0], num_seeds=len(seeds)), ()
    return settings.replace(seed=seeds[0], num_seeds=1), tuple(seeds)


def _values(node: Node, cfg: RunConfig, problems: Problems) -> dict[str, tuple[float, ...]]:
    sweep = {}
    for name, item in by_option(node, "sweep", cfg, problems).entries.items():
        key, (owner, field) = f"sweep.{name}", declaration(cfg, name)
        values = convert(tuple[float, ...], item, key, rule_of(field), problems)
        if values is BAD:
            continue
        if not values or len(set(values)) < len(values):
            problems.add(key, "expected one or more values, all different.")
        if why := unmet_need(owner, field):
            if is_for_other_runs(
                owner, field, keys_by_name(cfg)[name].rpartition(".")[0], problems
            ):
                continue
            problems.add(key, why)
        sweep[name] = values
    return sweep


def search_problems(
    space: Mapping[str, Any], cfg: RunConfig, fixed: Mapping[str, str]
) -> dict[str, str]:
    """Ranges that leave an option's bounds, and options that searching would not change."""
    found, keys = {}, keys_by_name(cfg)
    for name, span in space.items():
        owner, field = declaration(cfg, name)
        if why := fixed.get(name) or fixed.get(keys[name]) or unmet_need(owner, field):
            found[f"search_space.{name}"] = why
        for end in ("low", "high"):
            value, rule = getattr(span, end, None), rule_of(field)
            if value is not None and not scalars.within(value, rule):
                found[f"search_space.{name}.{end}"] = (
                    f"{name} must be {scalars.bounds(rule)}, not {value}."
                )
    return found


def as_cfg(settings: Settings) -> RunConfig:
    return RunConfig(settings.policy, settings.train, settings.buffer, 0)


def floats_of(config: Any, key: str = "") -> dict[str, float | None]:
    """Each tunable option by its dotted key, with those that are null."""
    found: dict[str, Any] = {}
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if isinstance(value, BaseConfig):
            found |= floats_of(value, join(key, field.name))
        elif is_tunable(type(config), field):
            found[join(key, field.name)] = value
    return found


def _keys(config: Any, key: str) -> Iterator[str]:
    for name in ("_target_", *hints.options(type(config))):
        value = getattr(config, name, None)
        is_group = dataclasses.is_dataclass(value)
        yield from _keys(value, join(key, name)) if is_group else [join(key, name)]


def with_value(config: Any, key: list[str], value: float) -> Any:
    return config.replace(
        **{key[0]: with_value(config[key[0]], key[1:], value) if key[1:] else value}
    )


def _file(node: Node) -> str:
    return node.origin.rpartition(":")[0]


def _flattened(node: Node, prefix: str, known: list[str]) -> Iterator[tuple[str, Node]]:
    """Undo the nesting that the dots of `sweep.train.lr=...` make."""
    groups = {part for key in known for part in key.split(".")[:-1]} | {MOUNT, KWARGS}
    for name, item in node.entries.items():
        if name in groups and item.entries and not item.entries.keys() & _RANGE_KEYS:
            yield from _flattened(item, join(prefix, name), known)
        else:
            yield join(prefix, name), item


def declaration(cfg: RunConfig, name: str) -> tuple[Any, hints.Field]:
    """The config that holds a tunable option, and the option's field."""
    *path, last = keys_by_name(cfg)[name].split(".")
    owner: Any = functools.reduce(getattr, path, cfg)
    return owner, owner.__dataclass_fields__[last]


def _not_swept(name: str, matches: list[str], cfg: RunConfig, problems: Problems) -> str:
    if matches := matches or sweeps.full_keys(name, problems.known):
        return f"could mean {' or '.join(matches)}. Write one of those."
    if why := problems.explain_unknown(name):
        return why
    if name in ("algorithm", "algo", "method"):
        return (
            "is not an option. Sweep policy.type for algorithm files, or config for whole configs."
        )
    names = problems.known if "." in name else [key.rpartition(".")[2] for key in problems.known]
    close = None if problems.full else nearest(name[:100], [*names, sweeps.CONFIG])
    hint = f"Did you mean {close!r}?" if close else "--help lists the keys."
    return f"is not an option. {hint}"


def _not_tunable(name: str, matches: list[str], cfg: RunConfig, problems: Problems) -> str:
    if matches:
        return f"could mean {' or '.join(matches)}. Write one of those."
    tunable = list(keys_by_name(cfg))
    listed = f"Tunable options: {', '.join(tunable)}."
    for key, owner, field in hints.walk(type(cfg.policy), "policy"):
        if f".{key}".endswith(f".{name}") and is_tunable(owner, field):
            return f"is null, so it cannot vary. Give {problems.shown(key)} a number first."
    if name == "seed":
        return f"is not tunable: use num_seeds. {listed}"
    if any(f".{key}".endswith(f".{name}") for key in problems.known):
        return f"is fixed when the program is compiled, so members cannot differ in it. {listed}"
    close = None if problems.full else nearest(name[:100], tunable)
    return f"is not an option. {f'Did you mean {close!r}? ' if close else ''}{listed}"
