"""Entries of `eval_env` that name a file of the `env` group, as in `eval_env=SUITE/NAME`."""

from collections.abc import Callable

from scanrl._config import syntax
from scanrl._config.groups import HELD_OUT
from scanrl._config.merge import merge
from scanrl._config.problems import Problems
from scanrl._core.options.nodes import Node


def with_chosen_envs(layer: Node, read: Callable[[Node], list[Node]], problems: Problems) -> Node:
    """A layer with each such file's entries in place of its name. `read` gives a file's layers."""
    node = layer.entries.get(HELD_OUT, Node(""))
    items = node.value if isinstance(node.value, list) else [node]
    if not any(map(_is_name, items)):
        return layer
    entries: list[Node] = []
    for item in items:
        env = _env_of(read(item), item, problems) if _is_name(item) else item
        entries += env.value if isinstance(env.value, list) else [env]
    return layer.with_node((HELD_OUT,), Node(entries, node.origin, folder=node.folder))


def _is_name(node: Node) -> bool:
    return node.is_text and not node.is_null and not syntax.is_active(node)


def _env_of(layers: list[Node], name: Node, problems: Problems) -> Node:
    tree = Node({"env": Node({}, name.origin)})
    for layer in layers:
        tree = merge(tree, layer, problems)
    return tree.entries["env"]
