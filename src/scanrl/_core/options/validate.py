"""From a config's data to config objects, led by their type hints."""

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

import jax
import numpy as np
from yaml.representer import SafeRepresenter

from scanrl._core.errors import brief, describe, nearest, suggest
from scanrl._core.options import declare
from scanrl._core.options.data import (
    Data,
    Text,
    as_list,
    described,
    entries,
    from_python,
    guess,
    is_null,
    join,
    text_of,
    to_bool,
    to_float,
    to_int,
    without,
)
from scanrl._core.options.declare import Field, Rule, alternatives, hints_of, rule_of
from scanrl._core.options.problems import Problems

REFUSED: Any = object()  # in place of a value whose problem has been reported
_UNWRITABLE = re.compile(r"[\x00\ud800-\udfff]")  # in a path, or in UTF-8
_READERS = {int: to_int, float: to_float, bool: to_bool}


def build(
    cls: type,
    data: Data,
    key: str,
    problems: Problems,
    given: Mapping[str, Any] | None = None,
    base: Any = None,
) -> Any:
    """An instance of a dataclass, or REFUSED. A refused option falls back to its default.

    `given` holds fields that are already converted, and `base` stands in for the defaults.
    """
    if not (is_null(data) or isinstance(data, dict)):
        return _refuse(cls, data, key, Rule(), problems)
    values, stated = dict(given or {}), entries(data)
    if "_target_" in hints_of(cls):
        if (target := stated.get("_target_")) and not is_null(target):
            cls = _target(cls, target, join(key, "_target_"), problems)
            values["_target_"] = text_of(target)
        stated = without(stated, "_target_")
    if cls is REFUSED:
        problems.unusable.add(key)
        return REFUSED
    declared = declare.options(cls)
    for name in stated:
        if name not in declared:
            refuse_unknown(key, name, declared, problems)
    for name, field in declared.items():
        if name not in values:
            default = getattr(base, name) if type(base) is cls else declare.default_of(field)
            values[name] = _field(cls, field, default, stated.get(name), key, problems)
    if any(value is REFUSED for value in values.values()):
        return REFUSED
    return _create(cls, values, key, problems)


def convert(hint: Any, data: Data, key: str, rule: Rule, problems: Problems) -> Any:
    """`data` as the type `hint`, or REFUSED."""
    kinds = alternatives(hint)
    if not isinstance(data, Text | dict | list):  # an object from Python
        if any(
            kind is Any or (isinstance(kind, type) and isinstance(data, kind)) for kind in kinds
        ):
            return data
        data = from_python(dict(data) if isinstance(data, Mapping) else f"{data}")
    if type(None) in kinds and is_null(data):
        return None

    def order(kind: Any) -> tuple[bool, ...]:
        is_foreign = declare.is_group(kind) and entries(data).keys().isdisjoint(hints_of(kind))
        return declare.is_list(kind) != isinstance(data, list), kind is str, is_foreign

    for kind in sorted(kinds, key=order):
        value = _as(kind, data, key, rule, problems)
        if value is not None or kind is Any:
            return value
    if type(None) in kinds and isinstance(data, Text) and data.lower() == "none":
        return None
    return _refuse(hint, data, key, rule, problems)


def refuse_unknown(parent: str, name: str, siblings: Iterable[str], problems: Problems) -> None:
    key = join(parent, name)
    if problems.full:
        return
    if reason := problems.explain(key):
        problems.add(key, reason)
        return
    name, siblings = name[:100], list(siblings)
    homes = [k for k in problems.known if f".{k}".endswith(f".{name}") and k != key]
    if "." in name and (homes or key in problems.known):
        hint = "In a file, nest the parts of a dotted key."
    elif homes:
        problems.unusable.add(homes[0])
        hint = f"Did you mean {' or '.join(repr(problems.shown(home)) for home in homes)}?"
    else:
        hint = suggest(name, siblings)
        if close := nearest(name, siblings):
            problems.unusable.add(join(parent, close))
    problems.add(key, f"unknown key. {hint}")


def unmet_need(owner: Any, field: Field) -> str | None:
    """Why an option has no effect, given its siblings in `owner`."""
    for sibling, wanted in (rule_of(field).needs or {}).items():
        if getattr(owner, sibling) not in wanted:
            values = " or ".join(str(v).lower() if isinstance(v, bool) else str(v) for v in wanted)
            return (
                f"has no effect unless {sibling} beside it is {values}. Set that, or remove this."
            )
    return None


def is_for_other_runs(owner: Any, field: Field, key: str, problems: Problems) -> bool:
    """Whether an option that has no effect in this run of a study has one in another."""
    hints = hints_of(owner.__class__)

    def values(sibling: str) -> list[Any]:
        swept = problems.swept.get(join(key, sibling), ())
        others = (convert(hints[sibling], x, "", Rule(), Problems()) for x in swept)
        return [getattr(owner, sibling), *others]

    needs = rule_of(field).needs or {}
    return all(any(x in wanted for x in values(sibling)) for sibling, wanted in needs.items())


def _as(kind: Any, data: Data, key: str, rule: Rule, problems: Problems) -> Any:
    """`data` as one type; None if it is not one; REFUSED if a problem inside it was reported."""
    if kind is Any and isinstance(data, Text):
        value = str(data) if data.quoted else guess(data)
        is_nan = isinstance(value, float) and math.isnan(value)
        return _refuse(float, data, key, Rule(), problems) if is_nan else value
    if kind is Any:
        kind = list if isinstance(data, list) else dict
    is_mapping = is_null(data) or isinstance(data, dict)
    if declare.is_group(kind):
        return build(kind, data, key, problems) if is_mapping else None
    if declare.is_mapping(kind):
        return _mapping(kind, entries(data), key, rule, problems) if is_mapping else None
    if kind is jax.Array:
        return None if is_mapping else _array(data, key, rule, problems)
    if declare.is_list(kind):
        return None if is_mapping else _list(kind, data, key, rule, problems)
    if kind in (str, Path):
        text = text_of(data)
        if text is None or not (text or data.quoted) or _UNWRITABLE.search(text):
            return None
        return Path(os.path.expanduser(text)) if kind is Path else text
    if not isinstance(data, Text):
        return None
    if choices := declare.choices_of(kind):
        by_lower = {str(name).lower(): value for name, value in choices.items()}
        return choices.get(data, by_lower.get(data.strip().lower()))
    value = _READERS[kind](data) if kind in _READERS else None
    return value if value is None or kind is bool or rule.allows(value) else None


def _list(kind: Any, data: Data, key: str, rule: Rule, problems: Problems) -> Any:
    items, container, kinds = as_list(data), get_origin(kind) or kind, get_args(kind)
    if container is not tuple or not kinds or kinds[-1] is Ellipsis:
        kinds = (declare.item_hint(kind),) * len(items)
    if len(kinds) != len(items):
        problems.refuse(key, f"expected {len(kinds)} values, got {len(items)}.")
        return REFUSED
    values = [
        convert(of, item, key if item is data else join(key, index), rule, problems)
        for index, (of, item) in enumerate(zip(kinds, items, strict=True))
    ]
    if any(value is REFUSED for value in values):
        return REFUSED
    return values if container is list else tuple(values)


def _array(data: Data, key: str, rule: Rule, problems: Problems) -> Any:
    """A number, or lists of them that are nested to any depth."""
    if not isinstance(data, list):
        value = convert(float, data, key, rule, problems)
        return value if value is REFUSED else np.array(value, np.float32)
    rows = [_array(item, join(key, index), rule, problems) for index, item in enumerate(data)]
    if any(row is REFUSED for row in rows):
        return REFUSED
    if len({row.shape for row in rows}) != 1:
        problems.refuse(key, "expected one or more numbers, in rows of equal length.")
        return REFUSED
    return np.stack(rows)


def _mapping(kind: Any, data: dict[Text, Data], key: str, rule: Rule, problems: Problems) -> Any:
    of, key_kind = declare.item_hint(kind), (*get_args(kind), str)[0]
    values = {
        convert(key_kind, Text(name, quoted=True), join(key, name), Rule(), problems): (
            convert(of, item, join(key, name), rule, problems)
        )
        for name, item in data.items()
    }
    return REFUSED if any(x is REFUSED for pair in values.items() for x in pair) else values


def _refuse(hint: Any, data: Data, key: str, rule: Rule, problems: Problems) -> Any:
    message = f"expected {declare.type_name(hint, rule.bounds)}, got {described(data)}."
    choices = [str(choice) for kind in alternatives(hint) for choice in declare.choices_of(kind)]
    if isinstance(data, Text) and not problems.full:
        guessed = guess(data)
        if close := nearest(data[:100], choices):
            message += f" Did you mean '{close}'?"
        elif guessed != guessed:
            message += " It must be finite, and fit in 32 bits."
        elif re.fullmatch(r"[\d.eE+-]+(,[\d.eE+-]+)+", data):
            message += " Write numbers without commas, and lists in brackets."
    problems.refuse(key, message)
    return REFUSED


def _field(
    cls: type, field: Field, default: Any, data: Data, parent: str, problems: Problems
) -> Any:
    hint, key = hints_of(cls)[field.name], join(parent, field.name)
    if data is None and default is MISSING:
        if problems.sound(key):  # or else it was misspelt, and that has been said
            message = f"is required ({declare.type_name(hint)}). {rule_of(field).help}"
            problems.refuse(key, message.strip(), problems.origins.get(parent, ""))
        return REFUSED
    if jax.Array in alternatives(hint) and default is not None and default is not MISSING:
        default = np.array(default, np.float32)
    if data is None or _spells(data, default):
        is_whole_float = type(default) is int and set(alternatives(hint)) - {type(None)} == {float}
        return float(default) if is_whole_float else default
    if declare.is_group(hint) and isinstance(data, Text | dict | list):
        value = build(hint, data, key, problems, base=default)
    else:
        value = convert(hint, data, key, rule_of(field), problems)
    return default if value is REFUSED and default is not MISSING else value


def _spells(data: Data, default: Any) -> bool:
    """Whether it is a default as that is printed, which must read back even if it is `inf`."""
    is_scalar = default is None or type(default) in (int, float)
    if not (is_scalar and isinstance(data, Text)) or data.quoted:
        return False
    return data == SafeRepresenter().represent_data(default).value


def _create(cls: type, values: dict[str, Any], key: str, problems: Problems) -> Any:
    try:
        config = cls(**values)
    except Exception as error:  # from a user's __post_init__
        problems.refuse(key, f"{cls.__name__} refuses these values. {describe(error)}")
        return REFUSED
    for name, field in declare.options(cls).items():
        siblings = [join(key, sibling) for sibling in rule_of(field).needs or ()]
        if not siblings or not problems.sound(*siblings):
            continue
        default = declare.default_of(field)
        if _differs(values[name], default) and (why := unmet_need(config, field)):
            if default is not MISSING and is_for_other_runs(config, field, key, problems):
                return _create(cls, values | {name: default}, key, problems)
            problems.add(join(key, name), why)
    return config


def _differs(value: Any, default: Any) -> bool:
    if isinstance(value, np.ndarray) and default is not MISSING:
        return not np.array_equal(value, np.array(default, np.float32))
    return default is MISSING or value != default


def _target(cls: type, data: Data, key: str, problems: Problems) -> Any:
    """The subclass of `cls` that `_target_` names."""
    name = text_of(data) or ""
    beside = vars(sys.modules[cls.__module__]) if cls.__module__ in sys.modules else {}
    try:
        found = pkgutil.resolve_name(name) if "." in name else beside.get(name)
    except Exception as error:
        problems.add(key, f"'{brief(name)}' cannot be imported. {describe(error)}")
        return REFUSED
    if name == cls.__name__:
        return cls
    if isinstance(found, type) and issubclass(found, cls):
        return found
    family = (cls, *cls.__subclasses__())
    known = [k for k, v in beside.items() if dataclasses.is_dataclass(v) and v in family]
    hint = suggest(name, known)
    problems.add(key, f"{described(data)} is not a subclass of {cls.__name__}. {hint}")
    return REFUSED
