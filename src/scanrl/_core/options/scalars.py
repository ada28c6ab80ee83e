"""Reading one piece of text as a number, a boolean, a choice or a name."""

import math
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from scanrl._core.options.nodes import NULLS
from scanrl._core.options.rules import Rule

LARGEST_FLOAT = 3.4e38  # of a float32
LARGEST_INT = 2**63 - 1
_NUMBER = re.compile(r"[-+]?(\d[\d_]*(\.[\d_]*)?|\.\d[\d_]*)([eE][-+]?\d{1,4})?", re.ASCII)
_NOT_FINITE = re.compile(r"[-+]?\.?(nan|inf|infinity)", re.IGNORECASE)
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def _decimal(text: str) -> Decimal | None:
    text = text.strip().replace("\N{MINUS SIGN}", "-")
    return Decimal(text.replace("_", "")) if _NUMBER.fullmatch(text) else None


def to_float(text: str) -> float | None:
    number = _decimal(text)
    return float(number) if number is not None and abs(number) <= LARGEST_FLOAT else None


def to_int(text: str) -> int | None:
    number = _decimal(text)
    if number is None or abs(number) > LARGEST_INT or number != int(number):
        return None
    return int(number)


def to_bool(text: str) -> bool | None:
    return _BOOLEANS.get(text.strip().lower())


def to_choice(text: str, choices: Sequence[Any]) -> Any:
    """The choice that `text` spells in any letter case, or None."""
    if text in choices:
        return text
    wanted = text.strip().lower()
    by_lower = {str(choice).lower(): choice for choice in choices}
    return by_lower.get(wanted)


def guess(text: str) -> Any:
    """The value of unquoted text that has no declared type. NaN stands for any non-finite."""
    if text in NULLS:
        return None
    if _NOT_FINITE.fullmatch(text):
        return math.nan
    if _decimal(text) is not None:
        number = to_float(text) if re.search("[.eE]", text) else to_int(text)
        return math.nan if number is None else number
    return _BOOLEANS.get(text.lower(), text)


def bounds(rule: Rule) -> str:
    signs = {"≥": rule.ge, ">": rule.gt, "≤": rule.le, "<": rule.lt}
    return " and ".join(f"{sign} {bound}" for sign, bound in signs.items() if bound is not None)


def within(value: float, rule: Rule) -> bool:
    return (
        (rule.ge is None or value >= rule.ge)
        and (rule.gt is None or value > rule.gt)
        and (rule.le is None or value <= rule.le)
        and (rule.lt is None or value < rule.lt)
    )
