"""The tunable options of a config, by the bare names that sweeps, PBT and summaries use."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import jax

from scanrl._core.settings import RunConfig


def keys_by_name(cfg: RunConfig) -> dict[str, str]:
    """Each tunable option's name and dotted key. The name is bare unless two options share it."""
    paths = [path for path, _ in jax.tree.leaves_with_path(cfg)]
    keys = [".".join(part.name for part in path) for path in paths]
    uses = Counter(path[-1].name for path in paths)
    return {
        path[-1].name if uses[path[-1].name] == 1 else key: key
        for path, key in zip(paths, keys, strict=True)
    }


def options_of(cfg: RunConfig) -> dict[str, Any]:
    return dict(zip(keys_by_name(cfg), jax.tree.leaves(cfg), strict=True))


def with_options(cfg: RunConfig, options: Mapping[str, Any]) -> RunConfig:
    leaves = [options.get(name, value) for name, value in options_of(cfg).items()]
    return jax.tree.unflatten(jax.tree.structure(cfg), leaves)
