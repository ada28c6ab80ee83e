"""The `env` group: one entry or a list, checked without starting an environment."""

import ast
import functools
import importlib.util
from pathlib import Path

from scanrl._config.files import locate
from scanrl._config.own_tasks import user_task
from scanrl._config.problems import Problems
from scanrl._config.suites import task_problem
from scanrl._core.errors import InputError
from scanrl._core.options.convert import BAD, build
from scanrl._core.options.nodes import Node
from scanrl._core.settings import EnvConfig


def read_envs(node: Node, problems: Problems, check_tasks: bool) -> tuple[EnvConfig, ...]:
    if node.is_text or not node.value:
        message = "expected a backend and a task. Or choose a file, as in env=gymnax/cartpole."
        problems.refuse("env", message, node.origin)
        return ()
    items = node.value if isinstance(node.value, list) else [node]
    envs = []
    for index, item in enumerate(items):
        key = f"env.{index}" if len(items) > 1 else "env"
        problems.origins[f"{key}.name"] = item.origin
        env = build(EnvConfig, item, key, problems)
        if env is BAD:
            problems.unusable.add("env")
            continue
        if own := user_task(env.task):
            env = env.replace(task=f"{locate(str(own[0]), item.entries['task'])}:{own[1]}")
        if check_tasks and not problems.full and (why := _task_problem(env)):
            problems.add(f"{key}.task", why)
        envs.append(env)
    return tuple(envs)


def _task_problem(env: EnvConfig) -> str | None:
    if env.backend == "gymnax" and env.task in _gymnax_builtins():
        return None
    try:
        return task_problem(env)
    except (InputError, OSError) as error:  # such as a suite that is not installed
        return str(error)


@functools.cache
def _gymnax_builtins() -> list[str]:
    """gymnax's task ids, read from its source.

    Importing gymnax starts JAX's backend, after which the `cluster` keys could not take effect.
    """
    spec = importlib.util.find_spec("gymnax")
    source = Path(str(spec and spec.origin)).with_name("registration.py")
    for statement in ast.parse(source.read_bytes()).body if source.is_file() else ():
        match statement:
            case ast.Assign(targets=[ast.Name(id="_BUILTIN_ENV_IDS")], value=ast.List() as ids):
                return ast.literal_eval(ids)
    return []
