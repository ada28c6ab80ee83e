"""A name for what a config states, by which a benchmark knows that a result still stands."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from scanrl._config.compose import compose
from scanrl._config.problems import Problems
from scanrl._core.options.nodes import Node

_CLONE = str(Path(__file__).parents[1])


def fingerprint(config: str, overrides: Sequence[str]) -> str:
    """Defaults have no part in it, so that a new key outdates no result."""

    def text(node: Node) -> Any:
        if isinstance(node.value, list):
            return [text(item) for item in node.value]
        if node.is_text:
            return str(node.value).removeprefix(_CLONE)
        return {key: text(x) for key, x in node.entries.items()}

    stated = json.dumps(text(compose(config, overrides, Problems(), None).tree), sort_keys=True)
    return hashlib.sha256(stated.encode()).hexdigest()[:12]
