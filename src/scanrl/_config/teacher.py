"""Reading `policy.teacher`, in a file whose option of that name may be a `scanrl.Teacher`."""

from collections.abc import Callable
from typing import Any

from scanrl._config.opponents import located_run
from scanrl._core.options.data import Data, at, source_of
from scanrl._core.options.declare import alternatives, hints_of
from scanrl._core.options.settings import Teacher


def takes_teacher(config: type) -> bool:
    """`config` is an algorithm's `Config`."""
    return Teacher in alternatives(hints_of(config).get("teacher"))


def teacher_of(policy: Any) -> Teacher | None:
    """In the long form. Its `run` is an `OpponentPath`, as it is stored like an opponent."""
    given = policy.teacher if takes_teacher(type(policy)) else None
    return Teacher(run=given) if isinstance(given, str) else given


def with_teacher_path(policy: Any, change: Callable[[Any], str]) -> Any:
    if not (teacher := teacher_of(policy)):
        return policy
    path = change(teacher.run)
    is_short = isinstance(policy.teacher, str)
    return policy.replace(teacher=path if is_short else teacher.replace(run=path))


def with_located_teacher(policy: Any, data: Data) -> Any:
    """`data` is what the config has at `policy.teacher`."""
    folder = source_of(at(data, "run") or data).folder
    return with_teacher_path(policy, lambda text: located_run(text, folder))
