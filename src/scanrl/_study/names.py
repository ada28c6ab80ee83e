"""A run's swept values: as data, in a message and as the name of its folder."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from scanrl._config import dump
from scanrl._config.experiment import Experiment
from scanrl._config.groups import MOUNT
from scanrl._config.overrides import Override
from scanrl._core.options.nodes import Node
from scanrl._core.options.problems import brief
from scanrl._core.options.scalars import guess
from scanrl._store.differences import flat

# Keys whose values are names, which say what they are without the key.
_NAMING = re.compile(r"config|agent(@.*)?|policy\.type|workflow_cls|env|env(\.\d+)?\.task")
_OF_TASK = re.compile(
    r"env|env(\.\d+)?(\.(name|backend|task|max_episode_steps|env_kwargs|init_params)(\..*)?)?"
)
_LONGEST = 100


def values(chosen: Iterable[Override], experiment: Experiment) -> dict[str, Any]:
    """An option's value is the one that it was read as, so `1e3` and `1000` are alike."""
    read = {key.removeprefix(f"{MOUNT}."): x for key, x in flat(experiment.to_dict()).items()}
    found = {}
    for key, node in ((x.key, x.node) for x in chosen if x.key != "seed"):
        if node and node.is_text and _NAMING.fullmatch(key):
            found[key] = node.value
        else:
            found[key] = read[key] if key in read and key != "eval_env" else _written(node)
    return found


def is_of_task(key: str) -> bool:
    """Whether a key changes the problem, rather than how it is learned."""
    return bool(_OF_TASK.fullmatch(key))


def label(chosen: Iterable[Override]) -> str:
    return " ".join(brief(f"{x.key}={_typed(x.node)}", 200) for x in chosen)


def described(values: Mapping[str, Any]) -> str:
    return " ".join(brief(f"{key}={dump.inline(value)}", 200) for key, value in values.items())


def folder(values: Mapping[str, Any], seeds: Sequence[int], used: Collection[str]) -> str:
    """A name that any file system and shell takes. `used` holds the others, in lower case."""
    lasts = [key.rpartition(".")[2] for key in values]
    parts = []
    for (key, value), last in zip(values.items(), lasts, strict=True):
        if isinstance(value, str) and _NAMING.fullmatch(key):
            short = re.sub(r"\.(py|ya?ml|json)(?=$|:)", "", "/".join(value.split("/")[-2:]))
            parts.append(_safe(short.rpartition("/")[2] if ".py" in value else short))
        else:
            parts.append(_safe(f"{last if lasts.count(last) == 1 else key}-{_words(value)}"))
    if seeds:
        parts.append(f"seeds-{seeds[0]}-{seeds[-1]}" if seeds[1:] else f"seed-{seeds[0]}")
    name = stem = "_".join(filter(None, parts))[:_LONGEST].strip(".-_") or "run"
    number = 1
    while name.lower() in used:
        number += 1
        name = f"{stem}_{number}"
    return name


def _written(node: Node | None) -> Any:
    if node is None or node.is_text:
        value = node and (node.value if node.quoted else guess(node.value))
        return node.value if node and value != value else value
    if isinstance(node.value, list):
        return [_written(item) for item in node.value]
    return {name: _written(item) for name, item in node.entries.items()}


def _typed(node: Node | None) -> str:
    return node.value if node and node.is_text else dump.inline(_written(node))


def _words(value: Any) -> str:
    if isinstance(value, Mapping):
        return "-".join(f"{name}-{_words(item)}" for name, item in value.items()) or "none"
    if isinstance(value, list):
        return ("x" if {*map(type, value)} == {int} else "+").join(map(_words, value)) or "none"
    if isinstance(value, int | float) and value < 0:
        return f"minus{-value}"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def _safe(text: str) -> str:
    return re.sub(r"[^\w.+]+", "-", text, flags=re.ASCII)[:48].strip(".-")
