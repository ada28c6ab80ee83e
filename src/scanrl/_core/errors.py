"""Errors that are shown to the user as a message, without a traceback."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class ScanrlError(Exception):
    """A failure whose message names the cause and the fix. The command exits 1."""

    exit_status = 1


class InputError(ScanrlError, ValueError):
    """A config, argument or file that cannot be used. The command exits 2."""

    exit_status = 2


def nearest(name: str, valid: Iterable[str]) -> str | None:
    """The valid name that `name` most likely misspells, if any is close."""
    by_lower = {option.lower(): option for option in valid}
    close = difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=0.6)
    close = close or [option for option in by_lower if name and name.lower() in option]
    return by_lower[close[0]] if close else None


def suggest(name: str, valid: Iterable[str]) -> str:
    """A sentence that offers the nearest valid name, or else all of them."""
    names = list(valid)
    if best := nearest(name, names):
        return f"Did you mean '{best}'?"
    return f"Choose from: {', '.join(names)}." if names else "There are none to choose from."


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"{error.name or module} is not installed. In a clone of scanrl, run: "
            f'pip install ".[{extra}]"  (with scanrl installed: pip install "scanrl[{extra}]")'
        ) from None
