"""A run's tasks with some of their keys changed, for `scanrl eval`."""

import os
from collections.abc import Sequence

from scanrl._config import dump
from scanrl._config.compose import compose
from scanrl._config.envs import read_envs, read_held_out
from scanrl._config.inheriting import without_draws
from scanrl._config.merge import merge, nested
from scanrl._config.overrides import Override, parse, removed
from scanrl._config.own_tasks import label
from scanrl._config.problems import Problems
from scanrl._config.schema import Settings
from scanrl._core.options.nodes import Node, from_python

_GROUPS = ("env", "eval_env")


def with_changed_envs(settings: Settings, words: Sequence[str]) -> Settings:
    problems = Problems()
    given = {group: dump.plain(settings[group]) for group in _GROUPS if settings[group]}
    tree = from_python({group: x if len(x) > 1 else x[0] for group, x in given.items()})
    changes = {word: change for word in words if (change := parse(word, problems))}
    for word, change in changes.items():
        path = change.key.split(".")
        if path[0] not in _GROUPS:
            why = "cannot be changed, as the policy is already trained. Give env or eval_env keys."
            problems.add(change.key, why, change.origin)
        elif path[-1] == "num_envs" and len(path) <= 2 + path[1].isdecimal():
            problems.add(change.key, "has no effect on evaluation. Use --episodes.", change.origin)
        else:
            tree = _changed(tree, word, change, problems)
    problems.raise_any()

    env, held_out = (tree.entries.get(group, Node("")) for group in _GROUPS)
    if any(change.key.startswith("eval_env") for change in changes.values()):
        settings = settings.replace(eval_env=read_held_out(held_out, env, problems, True))
    settings = settings.replace(env=read_envs(env, problems, True))
    if len(set(map(label, settings.env))) < len(settings.env):
        problems.add("env", "two entries have one name. Give each its own.")
    problems.raise_any()
    return settings


def _changed(tree: Node, word: str, change: Override, problems: Problems) -> Node:
    group, *path = change.key.split(".")
    if change.sign == "~" or change.node is None:
        return removed(tree, [group, *path], change, problems)
    if not path and change.node.is_text and not change.node.is_null:  # it names a file
        file = compose(os.devnull, [f"env={word.partition('=')[2]}"], problems, None).tree
        return tree.with_node([group], file.entries["env"])
    over = nested(path, change.node)
    if under := tree.entries.get(group):
        items = under.value if isinstance(under.value, list) else [under]
        items = [without_draws(x, over.entries.get(str(i), over)) for i, x in enumerate(items)]
        tree = tree.with_node([group], under.holding(items) if len(items) > 1 else items[0])
    return merge(tree, nested([group], over), problems)
