"""Laying some `env` keys over others, as a held-out task does over the one that is trained on."""

from collections.abc import Sequence

from scanrl._config.own_tasks import located
from scanrl._core.options.nodes import Node
from scanrl._core.settings import EnvConfig

_SUITES_OWN = ("env_kwargs", "init_params", "randomize", "wrappers", "num_workers")
_EMPTY = Node("")


def inherited(item: Node, parents: Sequence[tuple[EnvConfig, Node]]) -> Node:
    """An entry of `eval_env`, over the entry of `env` with its task, or else the first."""
    if not isinstance(item.value, dict):
        return item
    task, backend = (item.entries.get(name, _EMPTY) for name in ("task", "backend"))
    wanted = located(task.text or "", task)
    config, parent = next((x for x in parents if x[0].task == wanted), parents[0])
    is_same_suite = (backend.text or config.backend).lower() == config.backend.lower()
    parent = parent.without("name", *(() if is_same_suite else _SUITES_OWN))
    return _over(without_draws(parent, item), item)


def without_draws(under: Node, over: Node) -> Node:
    """`under`, which no longer draws the parameters that `over` sets."""
    drawn, fixed = under.entries.get("randomize", _EMPTY), over.entries.get("init_params", _EMPTY)
    if not drawn.entries:
        return under
    names = [name for name in drawn.entries if name in fixed.entries or fixed.at(name.split("."))]
    return under.with_node(["randomize"], drawn.without(*names))


def _over(under: Node | None, over: Node) -> Node:
    """Mappings merge key by key, but an empty one replaces what was there."""
    if not (under and under.entries and over.entries):
        return over
    merged = {name: _over(under.entries.get(name), x) for name, x in over.entries.items()}
    return over.holding(under.entries | merged)


def with_joined_names(item: Node) -> Node:
    """A command line nests a name like `opt.timestep`. Join its parts again."""
    for key, inner in (("randomize", {"low", "high"}), ("info", set())):
        if (node := item.entries.get(key, _EMPTY)).entries:
            item = item.with_node([key], node.holding(_joined(node, inner)))
    return item


def _joined(node: Node, inner: set[str]) -> dict[str, Node]:
    found: dict[str, Node] = {}
    for name, x in node.entries.items():
        is_nested = not inner or all(child.entries for child in x.entries.values())
        if x.entries and is_nested and inner.isdisjoint(x.entries):
            parts = {f"{name}.{rest}": leaf for rest, leaf in _joined(x, inner).items()}
        else:
            parts = {name: x}
        found |= {whole: _over(found.get(whole), leaf) for whole, leaf in parts.items()}
    return found
