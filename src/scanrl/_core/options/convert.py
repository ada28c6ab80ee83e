"""From a tree of text to config objects, led by their type hints."""

import dataclasses
import math
import os
import pkgutil
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import MISSING
from pathlib import Path
from typing import Any, get_args, get_origin

from yaml.representer import SafeRepresenter

from scanrl._core.errors import describe, nearest, suggest
from scanrl._core.options import hints, scalars
from scanrl._core.options.nodes import Node, from_python
from scanrl._core.options.problems import Problems, brief, join
from scanrl._core.options.rules import Rule, alternatives, hints_of, rule_of

BAD: Any = object()  # in place of a value that was refused
_UNWRITABLE = re.compile(r"[\x00\ud800-\udfff]")  # in a path, or in UTF-8
_READERS = {int: scalars.to_int, float: scalars.to_float, bool: scalars.to_bool}


def from_mapping(cls: type, mapping: Mapping[str, Any]) -> Any:
    problems = Problems(source=cls.__name__)
    config = build(cls, from_python(mapping), "", problems)
    problems.raise_any()
    return config


def build(
    cls: type,
    node: Node,
    key: str,
    problems: Problems,
    given: Mapping[str, Any] | None = None,
    base: Any = None,
) -> Any:
    """An instance of a dataclass, or BAD. A refused option falls back to its default.

    `given` holds fields that are already converted, and `base` stands in for the defaults.
    """
    if not (node.is_null or isinstance(node.value, dict)):
        return _refuse(cls, node, key, Rule(), problems)
    values = dict(given or {})
    if "_target_" in hints_of(cls) and (target := node.entries.get("_target_")):
        node = node.without("_target_")
        if target.value and not target.is_null:
            cls, values["_target_"] = (
                _target(cls, target, join(key, "_target_"), problems),
                target.text,
            )
    if cls is BAD:
        problems.unusable.add(key)
        return BAD
    declared = hints.options(cls)
    for name in node.entries:
        if name not in declared:
            refuse_unknown(key, name, node.entries[name], declared, problems)
    for name, field in declared.items():
        if name not in values:
            default = getattr(base, name) if type(base) is cls else hints.default_of(field)
            values[name] = _field(cls, field, default, node, key, problems)
    return BAD if any(v is BAD for v in values.values()) else _create(cls, values, key, problems)


def refuse_unknown(
    parent: str, name: str, node: Node, siblings: Iterable[str], problems: Problems
) -> None:
    key = join(parent, name)
    if problems.full:
        return
    if reason := problems.explain_unknown(key):
        problems.add(key, reason, node.origin)
        return
    name, siblings = name[:100], list(siblings)
    homes = [k for k in problems.known if f".{k}".endswith(f".{name}") and k != key]
    close = nearest(name, siblings)
    if "." in name and (homes or key in problems.known):
        hint = "In a file, nest the parts of a dotted key."
    elif homes:
        problems.unusable.add(homes[0])
        hint = f"Did you mean {' or '.join(repr(problems.shown(home)) for home in homes)}?"
    elif close:
        problems.unusable.add(join(parent, close))
        hint = f"Did you mean '{close}'?"
    else:
        hint = suggest(name, siblings)
    problems.add(key, f"unknown key. {hint}", node.origin)


def unmet_need(owner: Any, field: hints.Field) -> str | None:
    """Why an option has no effect, given its siblings in `owner`."""
    for sibling, wanted in (rule_of(field).needs or {}).items():
        if getattr(owner, sibling) not in wanted:
            values = " or ".join(str(v).lower() if isinstance(v, bool) else str(v) for v in wanted)
            return (
                f"has no effect unless {sibling} beside it is {values}. Set that, or remove this."
            )
    return None


def is_for_other_runs(owner: Any, field: hints.Field, key: str, problems: Problems) -> bool:
    """Whether an option that has no effect in this run of a study has one in another."""

    def values(sibling: str) -> list[Any]:
        kind: Any = type(owner)
        hint, nodes = hints_of(kind)[sibling], problems.swept.get(join(key, sibling), ())
        others = (convert(hint, node, "", Rule(), Problems()) for node in nodes)
        return [getattr(owner, sibling), *others]

    needs = rule_of(field).needs or {}
    return all(any(x in wanted for x in values(sibling)) for sibling, wanted in needs.items())


def convert(hint: Any, node: Node, key: str, rule: Rule, problems: Problems) -> Any:
    """The value of a node as the type `hint`, or BAD."""
    if node.origin:
        problems.origins[key] = node.origin
    kinds = alternatives(hint)
    spells_none = str not in kinds and node.is_text and node.value.lower() == "none"
    if type(None) in kinds and node.is_null:
        return None
    for kind in sorted(kinds, key=lambda kind: (hints.is_list(kind), kind is str)):
        value = _as(kind, node, key, rule, problems)
        if value is not None or kind is Any:
            return value
    if type(None) in kinds and spells_none:
        return None
    return _refuse(hint, node, key, rule, problems)


def _as(kind: Any, node: Node, key: str, rule: Rule, problems: Problems) -> Any:
    """The node as one type; None if it is not one; BAD if a problem inside it was reported."""
    if node.python is not None and (kind is Any or type(node.python) is kind is not str):
        return node.python
    if kind is Any:
        return _untyped(node, key, problems)
    if hints.is_group(kind) or hints.is_mapping(kind):
        if not (node.is_null or isinstance(node.value, dict)):
            return None
        if hints.is_mapping(kind):
            return _mapping(kind, node, key, rule, problems)
        return node.python if isinstance(node.python, kind) else build(kind, node, key, problems)
    if hints.is_list(kind):
        return _list(kind, node, key, rule, problems)
    if kind in (str, Path):
        is_usable = (node.text or node.quoted) and not _UNWRITABLE.search(node.text or "")
        text = node.text if is_usable else None
        return Path(os.path.expanduser(text)) if kind is Path and text is not None else text
    if not node.is_text:
        return None
    if choices := hints.choices_of(kind):
        return choices.get(scalars.to_choice(node.value, list(choices)))
    value = _READERS[kind](node.value) if kind in _READERS else None
    return value if value is None or kind is bool or scalars.within(value, rule) else None


def _list(kind: Any, node: Node, key: str, rule: Rule, problems: Problems) -> Any:
    if node.is_null or isinstance(node.value, dict):
        return None
    items = node.value if isinstance(node.value, list) else [node]  # one value is a list of one
    container, kinds = get_origin(kind) or kind, get_args(kind)
    if container is not tuple or not kinds or kinds[-1] is Ellipsis:
        kinds = (hints.item_hint(kind),) * len(items)
    if len(kinds) != len(items):
        problems.refuse(key, f"expected {len(kinds)} values, got {len(items)}.", node.origin)
        return BAD
    values = [
        convert(of, item, key if item is node else join(key, index), rule, problems)
        for index, (of, item) in enumerate(zip(kinds, items, strict=True))
    ]
    if any(value is BAD for value in values):
        return BAD
    return values if container is list else tuple(values)


def _mapping(kind: Any, node: Node, key: str, rule: Rule, problems: Problems) -> Any:
    of, key_kind = hints.item_hint(kind), (*get_args(kind), str)[0]
    values = {
        convert(key_kind, Node(name, item.origin, True), join(key, name), Rule(), problems): (
            convert(of, item, join(key, name), rule, problems)
        )
        for name, item in node.entries.items()
    }
    return BAD if any(x is BAD for pair in values.items() for x in pair) else values


def _untyped(node: Node, key: str, problems: Problems) -> Any:
    if not node.is_text:
        kind = list if isinstance(node.value, list) else dict
        return _as(kind, node, key, Rule(), problems)
    value = node.value if node.quoted else scalars.guess(node.value)
    if isinstance(value, float) and math.isnan(value):
        return _refuse(float, node, key, Rule(), problems)
    return value


def _refuse(hint: Any, node: Node, key: str, rule: Rule, problems: Problems) -> Any:
    message = f"expected {hints.type_name(hint, scalars.bounds(rule))}, got {node.describe()}."
    choices = [str(choice) for kind in alternatives(hint) for choice in hints.choices_of(kind)]
    if node.is_text and not problems.full:
        guessed = scalars.guess(node.value)
        if close := nearest(node.value[:100], choices):
            message += f" Did you mean '{close}'?"
        elif guessed != guessed:
            message += " It must be finite, and fit in 32 bits."
        elif re.fullmatch(r"[\d.eE+-]+(,[\d.eE+-]+)+", node.value):
            message += " Write numbers without commas, and lists in brackets."
    problems.refuse(key, message, node.origin)
    return BAD


def _field(
    cls: type, field: hints.Field, default: Any, parent: Node, key: str, problems: Problems
) -> Any:
    hint, key = hints_of(cls)[field.name], join(key, field.name)
    node = parent.entries.get(field.name)
    if node is None and default is MISSING:
        if problems.sound(key):  # or else it was misspelt, and that has been said
            message = f"is required ({hints.type_name(hint)}). {rule_of(field).help}"
            problems.refuse(key, message.strip(), parent.origin)
        return BAD
    if node is None or _spells(node, default):
        problems.origins.update({key: node.origin} if node and node.origin else {})
        is_whole_float = type(default) is int and set(alternatives(hint)) - {type(None)} == {float}
        return float(default) if is_whole_float else default
    if hints.is_group(hint) and node.python is None:
        value = build(hint, node, key, problems, base=default)
    else:
        value = convert(hint, node, key, rule_of(field), problems)
    return default if value is BAD and default is not MISSING else value


def _spells(node: Node, default: Any) -> bool:
    """Whether a node is a default as it is printed, which must read back even if it is `inf`."""
    is_scalar = default is None or type(default) in (int, float)
    if node.quoted or not is_scalar:
        return False
    return node.value == SafeRepresenter().represent_data(default).value


def _create(cls: type, values: dict[str, Any], key: str, problems: Problems) -> Any:
    try:
        config = cls(**values)
    except Exception as error:  # from a user's __post_init__
        problems.refuse(key, f"{cls.__name__} refuses these values. {describe(error)}")
        return BAD
    for name, field in hints.options(cls).items():
        siblings = [join(key, sibling) for sibling in rule_of(field).needs or ()]
        if not siblings or not problems.sound(*siblings):
            continue
        default = hints.default_of(field)
        if values[name] != default and (why := unmet_need(config, field)):
            if default is not MISSING and is_for_other_runs(config, field, key, problems):
                return _create(cls, values | {name: default}, key, problems)
            problems.add(join(key, name), why)
    return config


def _target(cls: type, node: Node, key: str, problems: Problems) -> Any:
    """The subclass of `cls` that `_target_` names."""
    name = node.text or ""
    beside = vars(sys.modules[cls.__module__]) if cls.__module__ in sys.modules else {}
    try:
        found = pkgutil.resolve_name(name) if "." in name else beside.get(name)
    except Exception as error:
        problems.add(key, f"'{brief(name)}' cannot be imported. {describe(error)}", node.origin)
        return BAD
    if name == cls.__name__:
        return cls
    if isinstance(found, type) and issubclass(found, cls):
        return found
    known = [
        k
        for k, v in beside.items()
        if dataclasses.is_dataclass(v) and v in (cls, *cls.__subclasses__())
    ]
    message = f"{node.describe()} is not a subclass of {cls.__name__}. {suggest(name, known)}"
    problems.add(key, message, node.origin)
    return BAD
