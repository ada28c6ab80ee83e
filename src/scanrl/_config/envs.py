"""The `env` and `eval_env` groups: one entry or a list, checked without starting an environment."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from scanrl._config import hosted
from scanrl._config.code.modules import shipped
from scanrl._config.inheriting import inherited, with_joined_names
from scanrl._config.own_tasks import label, located
from scanrl._config.problems import Problems
from scanrl._config.suites import is_suite, key_problems, names, task_problem
from scanrl._core.errors import InputError, suggest
from scanrl._core.options.convert import BAD, build
from scanrl._core.options.nodes import Node
from scanrl._core.options.problems import brief
from scanrl._core.settings import EnvConfig

_UNNAMED = "held_out"  # for a held-out task whose own name another has


def read_envs(node: Node, problems: Problems, check_tasks: bool) -> tuple[EnvConfig, ...]:
    if node.is_text or not node.value:
        message = f"expected a backend and a task. Or choose a file, as in env={_example()}."
        problems.refuse("env", message, node.origin)
        return ()
    envs = {
        key: env
        for key, item in _entries("env", node)
        if (env := _read(key, item, problems, check_tasks))
    }
    rules: dict[str, str] = {}
    for key, env in envs.items():
        for name, rule in env.info.items():
            if rules.setdefault(name, rule) != rule:
                why = f"is {rule}, but {rules[name]} in an earlier entry. Give both the same."
                problems.add(f"{key}.info.{name}", why)
    return tuple(envs.values())


def read_held_out(
    node: Node, env: Node, problems: Problems, check_tasks: bool
) -> tuple[EnvConfig, ...]:
    """The `eval_env` group. Its entries take from `env` what they leave out."""
    if node.is_null or not node.value:
        return ()
    if node.is_text:
        message = (
            f"expected keys like env's, a list of them, or a file, as in eval_env={_example()}."
        )
        problems.refuse("eval_env", message, node.origin)
        return ()
    trained = read_envs(env, quiet := Problems(), check_tasks)
    if quiet.lines:  # each would be said again for every entry
        return ()
    parents = [
        (config, item) for config, (_, item) in zip(trained, _entries("env", env), strict=True)
    ]
    held_out = {
        key: config
        for key, item in _entries("eval_env", node)
        if (config := _read(key, inherited(item, parents), problems, check_tasks))
    }
    return tuple(_named(held_out, trained, problems))


def _example() -> str:
    file = min(shipped("configs").glob("env/*/cartpole.yaml"), key=lambda x: (len(str(x)), x))
    return f"{file.parent.name}/{file.stem}"


def _entries(group: str, node: Node) -> list[tuple[str, Node]]:
    items = node.value if isinstance(node.value, list) else [node]
    keys = [f"{group}.{index}" for index in range(len(items))] if len(items) > 1 else [group]
    return [(key, with_joined_names(item)) for key, item in zip(keys, items, strict=True)]


def _read(key: str, item: Node, problems: Problems, check_tasks: bool) -> EnvConfig | None:
    group = key.partition(".")[0]
    problems.origins[f"{key}.name"] = item.origin
    env = build(EnvConfig, item, key, problems)
    if env is BAD:
        problems.unusable.add(group)
        return None
    try:
        env = env.replace(backend=_suite(env.backend, check_tasks))
    except InputError as error:
        problems.refuse(f"{key}.backend", str(error))
        problems.unusable.add(group)
        return None
    env = env.replace(task=located(env.task, item.entries["task"]))
    env = hosted.located_wrappers(env, item)
    found = dict(_range_problems(env))
    if check_tasks:
        found |= key_problems(env) or hosted.problems(env)
        if not problems.full and (why := _task_problem(env)):
            found["task"] = why
    problems.add_all({f"{key}.{name}": why for name, why in found.items()})
    return env


def _range_problems(env: EnvConfig) -> Iterator[tuple[str, str]]:
    for name, given in env.randomize.items():
        low, high = np.asarray(given.low), np.asarray(given.high)
        if low.shape and high.shape and low.shape != high.shape:
            yield f"randomize.{name}", "low and high differ in length. Give lists of one length."
        elif (low > high).any():
            yield (
                f"randomize.{name}",
                f"low {low.tolist()} is above high {high.tolist()}. Swap them.",
            )


def _named(
    held_out: dict[str, EnvConfig], trained: Sequence[EnvConfig], problems: Problems
) -> Iterator[EnvConfig]:
    uses = Counter(map(label, (*trained, *held_out.values())))
    taken = set(map(label, trained))
    for index, (key, env) in enumerate(held_out.items()):
        if not env.name and uses[label(env)] > 1:
            env = env.replace(name=_UNNAMED + f"_{index}" * (len(held_out) > 1))
        if label(env) in taken:
            problems.add(f"{key}.name", f"'{brief(label(env))}' is taken. Give each task its own.")
        taken.add(label(env))
        yield env


def _suite(backend: str, must_exist: bool) -> str:
    """A suite's name as its file spells it. A saved policy loads without its suite."""
    if not must_exist or is_suite(backend):
        return backend
    known = {name.lower(): name for name in names()}
    if backend.lower() not in known:
        raise InputError(f"'{brief(backend)}' is not a suite. {suggest(backend, known.values())}")
    return known[backend.lower()]


def _task_problem(env: EnvConfig) -> str | None:
    try:
        return task_problem(env)
    except (InputError, OSError) as error:  # such as a suite that is not installed
        return str(error)
