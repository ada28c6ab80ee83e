"""The `env` group: one entry or a list, checked without starting an environment."""

from scanrl._config import hosted
from scanrl._config.code.modules import shipped
from scanrl._config.own_tasks import located
from scanrl._config.problems import Problems
from scanrl._config.suites import is_suite, names, task_problem
from scanrl._core.errors import InputError, suggest
from scanrl._core.options.convert import BAD, build
from scanrl._core.options.nodes import Node
from scanrl._core.options.problems import brief
from scanrl._core.settings import EnvConfig


def read_held_out(
    node: Node, env: Node, problems: Problems, check_tasks: bool
) -> tuple[EnvConfig, ...]:
    """The `eval_env` group. Its entries take from `env` what they leave out."""
    if node.value and not node.is_null:
        problems.refuse("eval_env", "is not available yet.", node.origin)
    return ()


def read_envs(node: Node, problems: Problems, check_tasks: bool) -> tuple[EnvConfig, ...]:
    if node.is_text or not node.value:
        file = min(shipped("configs").glob("env/*/cartpole.yaml"))
        example = f"env={file.parent.name}/{file.stem}"
        message = f"expected a backend and a task. Or choose a file, as in {example}."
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
        try:
            env = env.replace(backend=_suite(env.backend, check_tasks))
        except InputError as error:
            problems.refuse(f"{key}.backend", str(error))
            problems.unusable.add("env")
            continue
        env = env.replace(task=located(env.task, item.entries["task"]))
        env = hosted.located_wrappers(env, item)
        for name, why in hosted.problems(env).items() if check_tasks else ():
            problems.add(f"{key}.{name}", why)
        if check_tasks and not problems.full and (why := _task_problem(env)):
            problems.add(f"{key}.task", why)
        envs.append(env)
    return tuple(envs)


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
