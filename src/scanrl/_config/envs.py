"""The `env` and `eval_env` groups: one entry or a list, checked without starting an environment."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from scanrl._config import aliases, dump, references
from scanrl._config.code import locate
from scanrl._config.compose import compose
from scanrl._config.merge import merge, removed
from scanrl._config.opponents import with_each_path, with_located_opponents
from scanrl._config.read import Override, parse_override
from scanrl._core.errors import InputError, brief, suggest
from scanrl._core.options.data import (
    Data,
    Text,
    as_list,
    at,
    entries,
    from_python,
    is_null,
    nested,
    source_of,
    text_of,
    without,
)
from scanrl._core.options.problems import Problems
from scanrl._core.options.settings import EnvConfig, Scaled, Settings, Steps
from scanrl._core.options.validate import REFUSED, build
from scanrl._tasks import suites
from scanrl._tasks.project.loading import file_of, shipped
from scanrl._tasks.ranges import matches
from scanrl._tasks.user_tasks import IN_MODULE, label, user_task

_GROUPS = ("env", "eval_env")
# Mappings whose names may hold dots, each with the keys that its values have.
_DOTTED: dict[str, set[str]] = {
    "randomize": {"low", "high", "scale"},
    "schedule": {""},
    "info": set(),
}
_UNNAMED = "held_out"  # for a held-out task whose own name another has
_SUITES_OWN: tuple[str, ...] = ("env_kwargs", "init_params", "randomize", "randomizer", "schedule")
_SUITES_OWN += ("wrappers", "num_workers", "opponent")


def read_envs(data: Data, problems: Problems, check_tasks: bool) -> tuple[EnvConfig, ...]:
    if isinstance(data, Text) or not data:
        message = f"expected a backend and a task. Or choose a file, as in env={_example()}."
        problems.refuse("env", message)
        return ()
    envs = {
        key: env
        for key, item in _entries("env", data)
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
    data: Data, env: Data, problems: Problems, check_tasks: bool
) -> tuple[EnvConfig, ...]:
    """The `eval_env` group. Its entries take from `env` what they leave out."""
    if is_null(data) or not data:
        return ()
    if isinstance(data, Text):
        fix = f"or a file, as in eval_env={_example()}."
        problems.refuse("eval_env", f"expected keys like env's, a list of them, {fix}")
        return ()
    trained = read_envs(env, quiet := Problems(), check_tasks)
    if quiet.lines:  # each would be said again for every entry
        return ()
    parents = list(zip(trained, (item for _, item in _entries("env", env)), strict=True))
    held_out = {
        key: config
        for key, item in _entries("eval_env", data)
        if (config := _read(key, _inherited(item, parents), problems, check_tasks))
    }
    return tuple(_named(held_out, trained, problems))


def with_changed_envs(settings: Settings, words: Sequence[str]) -> Settings:
    """A run's settings with the overrides of `scanrl eval`."""
    problems = Problems(explain=aliases.explain_key)
    given = {
        group: [dump.plain(_with_opponents_source(env)) for env in settings[group]]
        for group in _GROUPS
        if settings[group]
    }
    tree = from_python({group: x if len(x) > 1 else x[0] for group, x in given.items()})
    changes = {word: change for word in words if (change := parse_override(word, problems))}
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
    problems.locate(tree)
    env, held_out = map(tree.get, _GROUPS)
    if any(change.key.startswith("eval_env") for change in changes.values()):
        settings = settings.replace(eval_env=read_held_out(held_out, env, problems, True))
    settings = settings.replace(env=read_envs(env, problems, True))
    if len(set(map(label, settings.env))) < len(settings.env):
        problems.add("env", "two entries have one name. Give each its own.")
    problems.raise_any()
    return settings


def _with_opponents_source(env: EnvConfig) -> EnvConfig:
    """Plain text cannot say that an opponent is a run's copy, except by that copy's path."""
    return with_each_path(env, lambda path: path.source)


def located(task: str, folder: Path | None) -> str:
    """A task or wrapper that a file in `folder` names, as it can be found from any folder."""
    if own := user_task(task):
        return f"{locate(str(own[0]), folder)}:{own[1]}"
    if match := IN_MODULE.fullmatch(task):  # a module of the user's own is a file like any other
        file = file_of(match["module"], [*filter(None, [folder]), Path.cwd()])
        return f"{file}:{match['name']}" if file else task
    return task


def _example() -> str:
    file = min(shipped("configs").glob("env/*/cartpole.yaml"), key=lambda x: (len(str(x)), x))
    return f"{file.parent.name}/{file.stem}"


def _entries(group: str, data: Data) -> Iterator[tuple[str, Data]]:
    """Each entry and its key. A command line nests a name like `opt.timestep`: join it again."""
    for index, item in enumerate(items := as_list(data)):
        for name, inner in _DOTTED.items():
            if entries(at(item, name)):
                item = item | {name: _joined(item[name], inner)}
        yield f"{group}.{index}" if len(items) > 1 else group, item


def _joined(data: dict[Text, Data], inner: set[str]) -> dict[Text, Data]:
    found: dict[Text, Data] = {}
    for name, x in data.items():
        is_nested = not inner or all(map(entries, entries(x).values()))
        if entries(x) and is_nested and inner.isdisjoint(x):
            parts = {
                rest.with_text(f"{name}.{rest}"): leaf for rest, leaf in _joined(x, inner).items()
            }
        else:
            parts = {name: x}
        found = _over(found, parts)
    return found


def _read(key: str, item: Data, problems: Problems, check_tasks: bool) -> EnvConfig | None:
    if origin := source_of(item).origin:
        problems.origins[f"{key}.name"] = origin
    problems.locate(item, key)
    env = build(EnvConfig, item, key, problems)
    if env is not REFUSED and check_tasks and not suites.is_suite(env.backend):
        known = {name.lower(): name for name in suites.names()}
        if env.backend.lower() in known:
            env = env.replace(backend=known[env.backend.lower()])
        else:
            hint = suggest(env.backend, known.values())
            problems.refuse(f"{key}.backend", f"'{brief(env.backend)}' is not a suite. {hint}")
            env = REFUSED
    if env is REFUSED:
        problems.unusable.add(key.partition(".")[0])
        return None
    folder = source_of(item.get("wrappers")).folder
    env = env.replace(
        task=located(env.task, source_of(item["task"]).folder),
        wrappers=tuple(_located_wrapper(wrapper, folder) for wrapper in env.wrappers),
        randomizer=env.randomizer
        and located(env.randomizer, source_of(item.get("randomizer")).folder),
    )
    env = with_located_opponents(env, item.get("opponent"), f"{key}.opponent", problems)
    found = dict(_range_problems(env))
    if check_tasks:
        found |= suites.key_problems(env) or suites.python_problems(env)
        if not problems.full and (why := _task_problem(env)):
            found["task"] = why
    problems.add_all({f"{key}.{name}": why for name, why in found.items()})
    return env


def _located_wrapper(wrapper: Any, folder: Path | None) -> Any:
    if isinstance(wrapper, dict) and "type" in wrapper:
        return wrapper | {"type": _located_wrapper(wrapper["type"], folder)}
    return located(wrapper, folder) if isinstance(wrapper, str) else wrapper


def _range_problems(env: EnvConfig) -> Iterator[tuple[str, str]]:
    for name, given in env.randomize.items():
        given = given.scale if isinstance(given, Scaled) else given
        key, low, high = f"randomize.{name}", np.asarray(given.low), np.asarray(given.high)
        if low.shape and high.shape and low.shape != high.shape:
            yield key, "low and high differ in length. Give lists of one length."
        elif (low > high).any():
            yield key, f"low {low.tolist()} is above high {high.tolist()}. Swap them."
    for name, points in env.schedule.items():
        if name in env.randomize:
            yield f"schedule.{name}", "is in randomize too. Keep one of the two."
        elif not points or min(points) < 0:
            yield f"schedule.{name}", "give values at steps from 0 up, as in {0: 5, 100_000: 15}."
    if isinstance(delay := env.action_delay, Steps) and delay.low > delay.high:
        yield "action_delay", f"low {delay.low} is above high {delay.high}. Swap them."


def _task_problem(env: EnvConfig) -> str | None:
    try:
        return suites.task_problem(env)
    except (InputError, OSError) as error:  # such as a suite that is not installed
        return str(error)


def _named(
    held_out: dict[str, EnvConfig], trained: Sequence[EnvConfig], problems: Problems
) -> Iterator[EnvConfig]:
    uses = Counter(map(label, (*trained, *held_out.values())))
    taken = set(map(label, trained))
    for index, (key, env) in enumerate(held_out.items()):
        if not env.name and uses[label(env)] > 1:
            env = env.replace(name=f"{_UNNAMED}_{index}" if len(held_out) > 1 else _UNNAMED)
        if label(env) in taken:
            problems.add(f"{key}.name", f"'{brief(label(env))}' is taken. Give each task its own.")
        taken.add(label(env))
        yield env


def _inherited(item: Data, parents: Sequence[tuple[EnvConfig, Data]]) -> Data:
    """An entry of `eval_env`, over the entry of `env` with its task, or else the first."""
    if not isinstance(item, dict):
        return item
    wanted = located(text_of(item.get("task")) or "", source_of(item.get("task")).folder)
    config, parent = next((x for x in parents if x[0].task == wanted), parents[0])
    is_same_suite = (
        text_of(item.get("backend")) or config.backend
    ).lower() == config.backend.lower()
    parent = without(parent, "name", *(() if is_same_suite else _SUITES_OWN))
    return _over(_without_draws(parent, item), item)


def _without_draws(under: Data, over: Data) -> Data:
    """`under`, which no longer draws or schedules a parameter that `over` gives in another way.

    Nor does it pass its opponent's options on to another run.
    """
    if not (isinstance(under, dict) and isinstance(over, dict)):
        return under
    ((_, over),) = _entries("", over)
    if at(over, "opponent", "run"):
        under = without(under, "opponent")
    fixed = _joined(entries(over.get("init_params")), set())
    draws, curves = (entries(under.get(x)) for x in ("randomize", "schedule"))
    redrawn = entries(over.get("randomize"))
    rescaled = [x for x in redrawn if _is_scaled(redrawn[x]) != _is_scaled(draws.get(x))]
    draws = without(draws, *fixed, *rescaled, *entries(over.get("schedule")))
    curves = without(curves, *fixed, *redrawn)
    has_randomizer = not is_null(over.get("randomizer", under.get("randomizer")))
    for name in fixed.keys() - redrawn:  # which a wildcard or a randomiser would go on changing
        if has_randomizer or any(matches(x, name) for x in (*draws, *curves)):
            draws = draws | from_python({name: {"scale": {"low": 1, "high": 1}}})
    changed = {"randomize": draws, "schedule": curves}
    return under | {Text(k): x for k, x in changed.items() if x or k in under}


def _is_scaled(data: Data) -> bool:
    return "scale" in entries(data)


def _over(under: Data, over: Data) -> Data:
    """Mappings merge key by key, but an empty one replaces what was there."""
    if not (entries(under) and entries(over)):
        return over
    names = {name: name for name in over}  # which know the later file and line
    merged = under | {name: _over(under.get(name), x) for name, x in over.items()}
    return {names.get(name, name): x for name, x in merged.items()}


def _changed(tree: Data, word: str, change: Override, problems: Problems) -> Data:
    group, *path = change.key.split(".")
    if change.sign == "~":
        return removed(tree, [group, *path], change, problems)
    if not path and isinstance(change.value, Text) and not is_null(change.value):  # a file
        file = compose(os.devnull, [f"env={word.partition('=')[2]}"], problems).tree
        return tree | {Text(group, change.origin): file["env"]}
    over = nested([group, *path], change.value, Text("", change.origin))
    over = references.resolved(over, problems)
    if tree.get(group):
        items = enumerate(as_list(tree[group]))
        kept = [_without_draws(x, at(over, group, str(i)) or over[group]) for i, x in items]
        tree = tree | {group: kept if len(kept) > 1 else kept[0]}
    return merge(tree, over, problems, is_override=True)
