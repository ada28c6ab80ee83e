"""`option`, and what a field's declaration says."""

import dataclasses
import functools
import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Rule:
    """What `option` records about a field."""

    help: str = ""
    ge: float | None = None
    gt: float | None = None
    le: float | None = None
    lt: float | None = None
    static: bool = False
    needs: Mapping[str, tuple[Any, ...]] | None = None


def option(
    default: Any = dataclasses.MISSING,
    help: str = "",
    *,
    ge: float | None = None,
    gt: float | None = None,
    le: float | None = None,
    lt: float | None = None,
    static: bool = False,
    needs: Mapping[str, tuple[Any, ...]] | None = None,
) -> Any:
    """Declare a config field with its help and bounds.

    Args:
        default: A value, or a class to call for one (a nested config, `dict`).
        help: One line for `--help`.
        ge, gt, le, lt: Bounds on a number, or on each number of a sequence.
        static: Keep a float a Python number, for use in `if`. A sweep of it then takes a run
            for each value.
        needs: Sibling fields, with the values under which this option has an effect.
            Changing it under any other is refused.
    """
    metadata = {Rule: Rule(help, ge, gt, le, lt, static, needs)}
    if isinstance(default, type):
        return field(default_factory=default, metadata=metadata)
    return field(default=default, metadata=metadata)


def rule_of(declared: dataclasses.Field[Any]) -> Rule:
    return declared.metadata.get(Rule) or Rule(help=declared.metadata.get("help", ""))


@functools.cache
def hints_of(cls: type) -> dict[str, Any]:
    """The type of each field of a dataclass."""
    hints = typing.get_type_hints(cls)
    return {declared.name: hints[declared.name] for declared in dataclasses.fields(cls)}


def alternatives(hint: Any) -> tuple[Any, ...]:
    """The members of a union, or else the type alone."""
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return typing.get_args(hint) if is_union else (hint,)


def is_tunable(cls: type, declared: dataclasses.Field[Any]) -> bool:
    kinds = set(alternatives(hints_of(cls)[declared.name])) - {type(None)}
    return kinds == {float} and not rule_of(declared).static
