"""From the `env` options to an `Env`, through the file of each suite in `envs/`."""

import contextlib
import importlib
import inspect
import itertools
import pkgutil
import traceback
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import jax

from scanrl._core.env.adapter import Adapter, TimeStep
from scanrl._core.env.env import Env
from scanrl._core.env.vector import VectorEnv, unwrapped
from scanrl._core.errors import InputError, describe, log, suggest
from scanrl._core.options.settings import EnvConfig
from scanrl._tasks.checked import CheckedVectorEnv
from scanrl._tasks.drawing import Page, Scene
from scanrl._tasks.project.imports import LIBRARIES
from scanrl._tasks.project.loading import entry_of, one_run
from scanrl._tasks.project.project import Project
from scanrl._tasks.python.callback import CallbackVectorEnv
from scanrl._tasks.python.task import PythonAdapter
from scanrl._tasks.user_tasks import (
    OtherBase,
    is_own,
    label,
    own_problem,
    task_class,
    task_file,
    user_task,
)
from scanrl._tasks.validation import Stored, in_float32

_OPTIONAL_KEYS = {  # a suite that lacks one, and what to do instead
    "wrappers": "takes no wrappers. Subclass the task, and name your class in env.task",
    "num_workers": "steps its environments inside the compiled program, with no processes. "
    "Use env.num_envs",
    "opponent": "has no games of two players. Remove it, or choose one such as tic_tac_toe",
    "randomizer": "takes no randomiser. Name the parameters in env.randomize",
}
# A held-out task takes these from `env`, though they may not suit it.
_INHERITED = ("env_kwargs", "init_params", "randomize", "schedule", "info")
_FORM = "Write module:Class, file.py:Class, or {type: module:Class, ...arguments}."


def names() -> list[str]:
    """The suites: the files in `envs/` that make tasks. This does not start JAX."""
    found = []
    for name in _files():
        try:
            if is_suite(name):
                found.append(name)
        except InputError:  # it says why to whoever asks for it, and hinders no other
            found.append(name)
    return found


def is_suite(name: str) -> bool:
    return name in _files() and hasattr(adapter(name), "make")


def _files() -> list[str]:
    files = pkgutil.iter_modules(importlib.import_module("scanrl.envs").__path__)
    return sorted(file.name for file in files if not file.name.startswith("_"))


def adapter(suite: str) -> Any:
    """A suite's file, as a module. `envs/__init__.py` says what it defines."""
    if suite not in _files():
        raise InputError(f"there is no suite '{suite}'. {suggest(suite, names())}")
    try:
        module = importlib.import_module(f"scanrl.envs.{suite}")
    except Exception as error:
        raise InputError(f"envs/{suite}.py cannot be loaded. {describe(error)}") from error
    LIBRARIES.update(getattr(module, "PACKAGES", ()))
    return module


def own_game() -> str:
    """How to write a game of two players, to follow another sentence."""
    with contextlib.suppress(InputError):  # a broken suite must not hide the error at hand
        return "".join(f" {x.OWN_GAME}" for x in map(adapter, names()) if hasattr(x, "OWN_GAME"))
    return ""


def packages(suite: str) -> tuple[str, ...]:
    return tuple(getattr(adapter(suite), "PACKAGES", ()))


def view(config: EnvConfig) -> Scene | Page | None:
    suite = adapter(config.backend)
    shown = suite.view(config) if hasattr(suite, "view") else None
    if isinstance(shown, Scene):
        return _unwrapping(shown)
    if isinstance(shown, Page):
        write = shown.write

        def write_own(timesteps: Iterable[TimeStep], task: Adapter) -> str | None:
            rest = (unwrapped(timestep, task) for timestep in timesteps)
            first, drawn = next(rest)
            return write(itertools.chain([first], (timestep for timestep, _ in rest)), drawn)

        return shown._replace(write=write_own, scene=shown.scene and _unwrapping(shown.scene))
    return shown


def _unwrapping(scene: Scene) -> Scene:
    return scene._replace(draw=lambda canvas, *args: scene.draw(canvas, *unwrapped(*args)))


def is_python_suite(suite: str) -> bool:
    with contextlib.suppress(InputError):  # a policy loads even where its suite does not
        return getattr(adapter(suite), "IS_PYTHON", False)
    return False


def in_guessing_order() -> list[str]:
    """The suites, with those that JAX steps first, as Python's have some of the same names."""
    return sorted(names(), key=is_python_suite)


def key_problems(config: EnvConfig) -> dict[str, str]:
    """By key, below `env`: those that are set, and that its suite does not offer."""
    offered = getattr(adapter(config.backend), "OFFERS", ())
    found = {
        key: f"{config.backend} {why}." + (own_game() if key == "opponent" else "")
        for key, why in _OPTIONAL_KEYS.items()
        if config[key] and key not in offered
    }
    if config.schedule and is_python_suite(config.backend):
        found["schedule"] = (
            f"{config.backend}'s environments are stepped by Python, and cannot be scheduled. "
            "Keep a level in the environment: it outlasts episodes, and is saved."
        )
    return found


def host_problem(config: EnvConfig) -> str | None:
    """Why the host's CPU cannot step this task beside an accelerator that learns."""
    suite = adapter(config.backend)
    return suite.host_problem(config) if hasattr(suite, "host_problem") else None


def has_own_memory(config: EnvConfig) -> bool:
    suite = adapter(config.backend)
    return hasattr(suite, "has_own_memory") and suite.has_own_memory(config)


def default_kwargs(suite: str) -> dict[str, Any]:
    """The `env_kwargs` that a run records even where they are not given."""
    with contextlib.suppress(InputError):
        return getattr(adapter(suite), "DEFAULTS", {})
    return {}


def code_named(config: EnvConfig) -> list[str]:
    """The task, and its wrappers, randomiser and scripted opponents, as the config names them."""
    wrappers = (str(_named(wrapper)[0]) for wrapper in config.wrappers)
    functions = (x for x in config.opponents if isinstance(x, str) and user_task(x))
    return [config.task, *wrappers, *filter(None, [config.randomizer]), *functions]


def task_problem(config: EnvConfig) -> str | None:
    """Why `config.task` names nothing, found without starting an environment."""
    task, suite = config.task, adapter(config.backend)
    if is_own(task):
        if not hasattr(suite, "base_class"):
            return f"{config.backend} takes no class of your own. Name one of its tasks."
        return own_problem(task)
    if task.endswith(".py"):
        return f"name the class too: {task}:ClassName"
    if why := getattr(suite, "REFUSED", {}).get(task):
        return why
    if task in suite.tasks() or (hasattr(suite, "has_task") and suite.has_task(task)):
        return None
    message = f"{config.backend} has no {getattr(suite, 'KIND', 'task')} '{task}'."
    for other in in_guessing_order():
        try:
            if other != config.backend and task in adapter(other).tasks():
                return f"{message} Set env.backend={other}."
        except InputError:
            continue
    if not suite.tasks():
        return f"{message} Name your own class, as file.py:Class or package.module:Class."
    return f"{message} {suggest(task, suite.tasks())} {getattr(suite, 'ELSEWHERE', '')}".strip()


def make_env(
    configs: Sequence[EnvConfig], held_out: Sequence[EnvConfig] = (), stored: Stored | None = None
) -> Env:
    groups = ["env"] * len(configs) + ["eval_env"] * len(held_out)
    entries = list(zip(groups, (*configs, *held_out), strict=True))
    with in_float32():  # a constructor may compute its task's matrices
        first, *_ = batches = [_make_vector_env(*entry, stored) for entry in entries]
    for group, batch in zip(groups, batches, strict=True):
        if batch.spaces != first.spaces:
            raise InputError(
                f"{group}: one policy cannot serve both '{first.name}' and '{batch.name}', as "
                f"their spaces differ in {first.spaces.difference(batch.spaces)}."
            )
    said: dict[str, str] = {}
    for (group, config), batch in zip(entries, batches, strict=True):
        for warning in batch.task.warnings:
            said.setdefault(f"{config.task}: {warning}", group)
    for warning, group in said.items():
        log.warning(f"{group}.task {warning}")
    return Env(batches[: len(configs)], batches[len(configs) :])


def _make_vector_env(group: str, config: EnvConfig, stored: Stored | None) -> VectorEnv:
    suite, own = adapter(config.backend), user_task(config.task)
    try:
        with in_projects(config):
            if is_python_suite(config.backend):
                opener = partial(_opened, config, suite.__name__)
                return CallbackVectorEnv(label(config), _task(config, suite), stored, opener)
            cls = _own_class(config.task, suite) if is_own(config.task) else None
            return vector_env_for(config, suite.make(with_code(config), cls), stored)
    except InputError as error:
        inherited = [key for key in _INHERITED if group != "env" and config[key]]
        hint = "".join(f"\nUnless {group}.{key} is {{}}, it has env's too." for key in inherited)
        raise InputError(f"{group}.task {config.task}: {error}{hint}") from error
    except Exception as error:
        why = _failure(error, own[0] if own else None)
        raise InputError(f"{group}.task {config.task}: it failed to start. {why}") from error


def _own_class(task: str, suite: Any) -> type:
    try:
        return task_class(task, suite.base_class())
    except OtherBase as error:
        raise InputError(f"{error} {getattr(suite, 'OWN_GAME', '')}".rstrip()) from error


def vector_env_for(config: EnvConfig, task: Adapter, stored: Stored | None = None) -> VectorEnv:
    return CheckedVectorEnv(
        label(config), task, config.num_envs, stored, info=config.info, config=config
    )


def with_code(config: EnvConfig) -> EnvConfig:
    """The suite gets a user's randomiser as its function."""
    if not (config.randomizer and is_own(config.randomizer)):
        return config
    module, name = _module(config.randomizer), config.randomizer.rpartition(":")[2]
    if not callable(function := getattr(module, name, None)):
        known = [key for key, x in vars(module).items() if inspect.isfunction(x)]
        raise InputError(f"randomizer: there is no function {name}. {suggest(name, known)}")
    return config.replace(randomizer=function)


def _failure(error: Exception, file: Path | None) -> str:
    fix = "Check env.env_kwargs and env.init_params"
    if isinstance(error, NotImplementedError) and not str(error):
        fix = f"Define {traceback.extract_tb(error.__traceback__)[-1].name} in its class"
    elif isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
        fix = "Its reset and step are traced by JAX: use jax.numpy, and jnp.where in place of `if`"
    return f"{describe(error, file).rstrip(': ')}\n{fix}; debug=true shows the traceback."


def python_problems(config: EnvConfig) -> dict[str, str]:
    """By key, below `env`. No code is run."""
    found = {}
    for index, wrapper in enumerate(config.wrappers):
        name = _named(wrapper)[0]
        if not (isinstance(name, str) and is_own(name)):
            found[f"wrappers.{index}"] = f"{name!r:.60} names no class. {_FORM}"
        elif why := own_problem(name):
            found[f"wrappers.{index}"] = why
    if config.randomizer not in (None, "suite"):
        why = "expected suite, for the task's own, or file.py:function."
        if why := own_problem(config.randomizer) if is_own(config.randomizer) else why:
            found["randomizer"] = why
    if config.num_workers > config.num_envs:
        found["num_workers"] = (
            f"{config.num_workers} processes cannot share {config.num_envs} environment(s). "
            "Lower it, or raise num_envs, which is the total."
        )
    return found


@contextlib.contextmanager
def _opened(config: EnvConfig, suite: str) -> Iterator[PythonAdapter]:
    with one_run(), in_projects(config):
        yield _task(config, importlib.import_module(suite))


def _task(config: EnvConfig, suite: Any) -> PythonAdapter:
    """The suite gets each wrapper as its class and its arguments."""
    with in_projects(config) as projects:
        wrappers = tuple(_wrapper(index, *_named(x)) for index, x in enumerate(config.wrappers))
        source = _source(config.task, suite) if is_own(config.task) else None
        task = suite.make(config.replace(wrappers=wrappers), source)
    for project in (x for x in projects if x.cwd or x.tops):
        task.contexts += (project.entered,)
    return task


@contextlib.contextmanager
def in_projects(config: EnvConfig) -> Iterator[list[Project]]:
    """Enter the projects of the user's files that the config names for a task."""
    files = [own[0] for own in map(user_task, code_named(config)) if own and own[0].is_file()]
    projects = list(dict.fromkeys(entry_of(file).project for file in files))
    with contextlib.ExitStack() as inside:
        for project in projects:
            inside.enter_context(project.entered())
        yield projects


def _module(name: str) -> ModuleType:
    if own := user_task(name):
        return task_file(own[0])
    try:
        return importlib.import_module(name.partition(":")[0])
    except Exception as error:
        raise InputError(f"{name} cannot be imported. {describe(error)}") from error


def _source(task: str, suite: Any) -> Any:
    """A class; or else an id, which loading the module may have registered."""
    module, name = _module(task), task.rpartition(":")[2]
    is_id = not name.isidentifier() or (suite.has_task(name) and not hasattr(module, name))
    if not is_id:
        return task_class(task, suite.base_class())
    return name


def _named(wrapper: Any) -> tuple[Any, dict[str, Any]]:
    if isinstance(wrapper, dict):
        return wrapper.get("type"), {key: x for key, x in wrapper.items() if key != "type"}
    return wrapper, {}


def _wrapper(index: int, name: str, arguments: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    module, name = _module(name), name.rpartition(":")[2]
    wrapper = getattr(module, name, None)
    if not callable(wrapper):
        known = [key for key, x in vars(module).items() if inspect.isclass(x)]
        raise InputError(f"wrappers.{index}: there is no class {name}. {suggest(name, known)}")
    return wrapper, arguments
