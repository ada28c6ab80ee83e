"""A key's type and default, for references to keys that a config leaves alone."""

from dataclasses import MISSING
from types import ModuleType
from typing import Any

from scanrl._config import dump, files, spellings
from scanrl._config.code.modules import is_workflow
from scanrl._config.groups import MOUNT
from scanrl._config.problems import Problems
from scanrl._config.references import Declared, Lookup
from scanrl._config.schema import Settings
from scanrl._config.syntax import Key, children
from scanrl._core.options import alternatives, hints, hints_of
from scanrl._core.options.nodes import Node, from_python
from scanrl._core.settings import EnvConfig


def declared(script: ModuleType | None, key: Key, lookup: Lookup) -> Declared:
    """`script` is the file that is being run, if any."""
    start = int(key[:1] == (MOUNT,))
    head = key[start : start + 1]
    cls: Any = Settings
    if head == ("policy",):
        start += 1
        if key[start:] == ("type",):
            return Declared(str)
        if script and not is_workflow(script):
            cls = script.Config
        else:
            algorithm = files.stated_algorithm(lookup((*key[:start], "type")), Problems())
            cls = algorithm and algorithm.Config
    elif head == ("env",):
        start += 1 + (key[1:2] != () and key[1].isdecimal())
        cls = EnvConfig if key[start:] and _is_one_env(key[1], lookup) else None
    elif head and head[0] not in hints.options(Settings):
        if lookup(head) or head == ("workflow_cls",):
            return Declared()
        workflow = script if script and is_workflow(script) else _workflow(lookup)
        cls = workflow and workflow.Config
    return _below(cls, key, start, lookup) if cls else Declared()


def _workflow(lookup: Lookup) -> ModuleType | None:
    if not lookup((MOUNT,)):
        return None
    return files.stated_workflow(spellings.plain_workflow(lookup(("workflow_cls",))), Problems())


def _below(cls: type, key: Key, start: int, lookup: Lookup) -> Declared:
    hint: Any = cls
    default: Node | None = _defaults(cls)
    for depth in range(start, len(key)):
        target = lookup((*key[:depth], "_target_")) if hints.is_group(hint) else None
        if target and target.value and not target.is_null:
            return Declared()  # a subclass may have other defaults
        kind = next((k for k in alternatives(hint) if k is not type(None)), Any)
        if hints.is_group(kind):
            hint = hints_of(kind).get(key[depth], Any)
        else:
            hint = hints.item_hint(kind) if hints.is_list(kind) or hints.is_mapping(kind) else Any
        if default and not hints.is_group(kind) and lookup(key[:depth]):
            default = None  # a stated list or mapping replaces the default one
        default = default and children(default).get(key[depth])
    return Declared(hint, default)


def _is_one_env(name: str, lookup: Lookup) -> bool:
    """Whether a key below `env` leads to exactly one environment."""
    if name.isdecimal():
        return bool(lookup(("env", name)))
    env = lookup(("env",))
    return not (env and isinstance(env.value, list) and len(env.value) > 1)


def _defaults(cls: type) -> Node:
    found = {name: hints.default_of(field) for name, field in hints.options(cls).items()}
    return from_python({name: dump.plain(x) for name, x in found.items() if x is not MISSING})
