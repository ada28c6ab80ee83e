"""Options that vary between members: `sweep`, and PBT's `search_space` and `perturb_factor`."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

from scanrl._config.groups import MOUNT
from scanrl._config.merge import merge
from scanrl._config.problems import Problems
from scanrl._config.spellings import KWARGS
from scanrl._core.errors import nearest
from scanrl._core.options import hints, is_tunable, rule_of, scalars
from scanrl._core.options.convert import BAD, convert, unmet_need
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
            problems.refuse(
                join(key, written), _not_tunable(dotted, names, cfg, problems), item.origin
            )
            continue
        earlier = entries.get(names[0])
        if earlier and item.folder and _file(earlier) == _file(item):
            problems.add(
                join(key, written), f"is repeated (first at {earlier.origin}).", item.origin
            )
        entries[names[0]] = merge(earlier, item, problems, join(key, names[0]))
    removed = [name for name, item in entries.items() if item.is_null and item.value]
    return node.holding(entries).without(*removed)


def read_sweep(node: Node, cfg: RunConfig, problems: Problems) -> dict[str, tuple[float, ...]]:
    if not (node.is_null or isinstance(node.value, dict)):
        message = f"expected a mapping like {{lr: [1e-4, 1e-3]}}, got {node.describe()}."
        problems.refuse("sweep", message, node.origin)
    sweep = {}
    for name, item in by_option(node, "sweep", cfg, problems).entries.items():
        key, (owner, field) = f"sweep.{name}", _declaration(cfg, name)
        values = convert(tuple[float, ...], item, key, rule_of(field), problems)
        if values is BAD:
            continue
        if not values or len(set(values)) < len(values):
            problems.add(key, "expected one or more values, all different.")
        if why := unmet_need(owner, field):
            problems.add(key, why)
        sweep[name] = values
    return sweep


def search_problems(
    space: Mapping[str, Any], cfg: RunConfig, fixed: Mapping[str, str]
) -> dict[str, str]:
    """Ranges that leave an option's bounds, and options that searching would not change."""
    found, keys = {}, keys_by_name(cfg)
    for name, span in space.items():
        owner, field = _declaration(cfg, name)
        if why := fixed.get(name) or fixed.get(keys[name]) or unmet_need(owner, field):
            found[f"search_space.{name}"] = why
        for end in ("low", "high"):
            value, rule = getattr(span, end, None), rule_of(field)
            if value is not None and not scalars.within(value, rule):
                found[f"search_space.{name}.{end}"] = (
                    f"{name} must be {scalars.bounds(rule)}, not {value}."
                )
    return found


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


def _declaration(cfg: RunConfig, name: str) -> tuple[Any, hints.Field]:
    """The config that holds a tunable option, and the option's field."""
    *path, last = keys_by_name(cfg)[name].split(".")
    owner: Any = functools.reduce(getattr, path, cfg)
    return owner, owner.__dataclass_fields__[last]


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
