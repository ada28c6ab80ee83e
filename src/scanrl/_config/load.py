"""`load`: from a config and overrides to an `Experiment`, or one error with every problem."""

import glob
import math
import os
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from scanrl._config import aliases, checks, code, references, search, secrets
from scanrl._config.acting import acting_problems, host_problems
from scanrl._config.compose import Composed, Config, compose
from scanrl._config.envs import read_envs, read_held_out
from scanrl._config.experiment import Experiment, ask
from scanrl._config.read import Override, is_run
from scanrl._config.schedule import with_schedule
from scanrl._config.sizes import check_sizes, sized
from scanrl._config.teacher import with_located_teacher
from scanrl._core.errors import brief, log
from scanrl._core.options import declare
from scanrl._core.options.base import BaseConfig
from scanrl._core.options.data import (
    Data,
    at,
    described,
    entries,
    is_null,
    source_of,
    text_of,
    with_value,
    without,
)
from scanrl._core.options.problems import AGENT_GROUPS, MOUNT, Problems
from scanrl._core.options.settings import (
    MAX_MEMBERS,
    ActingConfig,
    EnvConfig,
    LogConfig,
    RunConfig,
    Settings,
    keys_by_name,
)
from scanrl._core.options.validate import REFUSED, build, refuse_unknown
from scanrl._tasks.project.loading import is_workflow

_PBT_SIGNS = (MOUNT, "workflow_cls", "pop_size", "search_space")


def load(
    config: Config,
    overrides: Sequence[str | Override] = (),
    file: Path | None = None,
    *,
    check_tasks: bool = True,
    stored: Path | None = None,
) -> Experiment:
    """Compose and validate a config. No environment is built.

    A config whose sweep takes several runs raises `sweeps.IsStudy`.

    Args:
        config: A path, a shipped name or data. None: the default of `file`.
        overrides: As on the command line.
        file: The algorithm or workflow file that is being run. It wins over the config's.
        check_tasks: Whether to import each suite, to see that it has the task.
        stored: A run's `config.yaml`, to take the place of every shipped config.
    """
    chosen = [x for x in overrides if isinstance(x, Override) and x.swept]
    problems = Problems(explain=aliases.explain_key, swept={x.key: x.among for x in chosen})
    script = code.load_module(file) if file else None
    composed, whole = read(config, overrides, problems, script, stored, check_tasks)
    layers, tree = composed.layers, whole

    workflow, rounds = _workflow(tree, script, problems), None
    pbt_data: Data = {}
    if workflow:
        is_new = not (composed.is_stored or named_run(tree))
        if is_new and code.written_name(workflow, {}) == "pbt":
            aliases.check_workflow(tree, problems)
        own = declare.options(workflow.Config)
        tree, rounds = aliases.without_evorl_keys(tree, layers, own, problems)
        tree, pbt_data = _unmount(tree, workflow, composed.mounted, problems)
    if script and not is_workflow(script):
        algorithm: Any = script
    else:
        algorithm = code.stated_algorithm(at(tree, "policy", "type"), problems)
    problems.known = _known_keys(algorithm, workflow)
    if workflow:
        pbt_data = references.without_variables(pbt_data, layers, ["_target_", *own], problems)
    else:
        ours = [*declare.options(Settings), *_PBT_SIGNS]
        tree = without(references.without_variables(tree, layers, ours, problems), *_PBT_SIGNS)
    if algorithm:
        tree = _without_other_algorithms_keys(tree, problems)

    tree, acting = _lift_acting(tree, algorithm, problems)
    settings = _settings(tree, algorithm, problems, check_tasks)
    seeds: tuple[int, ...] = ()
    if algorithm:
        taken = {name for x in chosen for name in x.swept}
        variables = without(whole, *tree, *pbt_data, *_PBT_SIGNS)
        settings, seeds = search.read_sweep(tree, taken, variables, settings, problems)
        settings = with_schedule(settings, tree, algorithm, problems)
    checks.check_settings(settings, problems)
    if algorithm is None or "policy" in problems.unusable:
        problems.raise_any()
    pbt = _pbt(pbt_data, workflow, search.as_cfg(settings), problems) if workflow else None
    if pbt is not None and rounds is not None:
        epochs = rounds * pbt.workflow_steps_per_iter
        settings = settings.replace(train=settings.train.replace(save_interval=epochs))
    experiment = Experiment(
        *(settings, algorithm, workflow, pbt, Path(algorithm.__file__).stem, problems.origins),
        acting=acting,
        listed_seeds=seeds,
        secrets=secrets.find(composed.tree, whole),
        references=secrets.references_of(whole),
    )
    for key in () if named_run(whole) else secrets.names_with_secrets(composed.tree, whole):
        problems.add(key, "would show a secret in a folder's name or a label. Leave it out.")
    _check(experiment, problems)
    if check_tasks and problems.sound("env") and not (composed.is_stored or named_run(tree)):
        problems.add_all(host_problems(experiment))
    _name_other_algorithm(tree, layers, experiment, problems)
    problems.raise_any()
    return experiment


def read(
    config: Config,
    overrides: Sequence[str | Override],
    problems: Problems,
    script: ModuleType | None = None,
    stored: Path | None = None,
    check_tasks: bool = True,
) -> tuple[Composed, Data]:
    """The passes before validation: the config as composed, and its tree with no references."""
    fallback = checks.about(script).default_config if script else None
    composed = compose(config, overrides, problems, fallback, stored)
    needs_secrets = check_tasks or not composed.is_stored
    tree = references.resolved(composed.tree, problems, script, needs_secrets)
    tree = aliases.with_our_keys(tree, problems)  # those that a reference has brought
    problems.locate(tree)
    return composed, tree


def named_run(tree: Data) -> Path | None:
    """The run that a config's `log` keys name, if it exists."""
    name, parent = at(tree, "log", "name"), text_of(at(tree, "log", "log_dir"))
    if is_null(name) or not text_of(name):
        return None
    folder = Path(os.path.expanduser(parent or LogConfig().log_dir), text_of(name) or "")
    return folder if is_run(folder) else None


def _workflow(tree: Data, script: ModuleType | None, problems: Problems) -> ModuleType | None:
    if script and is_workflow(script):
        return script
    if all(is_null(tree.get(key)) for key in _PBT_SIGNS):
        return None
    stated = code.stated_workflow(aliases.plain_workflow(tree.get("workflow_cls")), problems)
    return stated or code.load_module("pbt")  # to go on and check the other keys


def _unmount(
    tree: Data, workflow: ModuleType, mounted: set[str], problems: Problems
) -> tuple[Data, Data]:
    """Split a PBT config into an ordinary one and the workflow's own keys."""
    mount = tree.get(MOUNT)
    if not (is_null(mount) or isinstance(mount, dict)):
        problems.add(MOUNT, f"expected a mapping, got {described(mount)}.")
    problems.known = _known_keys(None, workflow)
    others = without(entries(mount), *AGENT_GROUPS)
    for name in others:
        refuse_unknown(MOUNT, name, AGENT_GROUPS, problems)
    agent = without(entries(mount), *others)
    for name in (name for name in tree if name in AGENT_GROUPS and entries(tree[name])):
        example = f"{MOUNT}.{name}.{brief(next(iter(tree[name])))}"
        problems.add(name, f"PBT keeps this under {MOUNT}, as in {example}.")
        agent.setdefault(name, tree[name])
    problems.mounted = True
    problems.locate(agent)
    if at(agent, "train", "eval_interval") is not None:
        agent["train"] = without(agent["train"], "eval_interval")
        if (origin := problems.origins.get("train.eval_interval")) not in {None, *mounted}:
            log.warning(f"{origin}: eval_interval is dropped, as PBT evaluates every round.")
    rest = without(tree, MOUNT, "workflow_cls", *AGENT_GROUPS)
    own = without(rest, *declare.options(Settings))
    return without(rest, *own) | agent, own


def _without_other_algorithms_keys(tree: Data, problems: Problems) -> Data:
    """In a study over algorithms, an option holds only in the runs whose file has it."""
    for key in search.keys_of_swept_files(problems):
        *above, last = key.split(".")
        is_ours = any(f"{x}.".startswith(f"{key}.") for x in problems.known)
        if not is_ours and last in entries(at(tree, *above)):
            tree = with_value(tree, above, without(at(tree, *above), last))
    return tree


def _lift_acting(
    tree: Data, algorithm: ModuleType | None, problems: Problems
) -> tuple[Data, ActingConfig]:
    """Take the harness's own keys out of `policy`."""
    names = declare.options(ActingConfig).keys() - (
        declare.options(algorithm.Config) if algorithm else ()
    )
    if not (ours := {k: x for k, x in entries(tree.get("policy")).items() if k in names}):
        return tree, ActingConfig()
    acting = build(ActingConfig, ours, "policy", problems)
    rest = tree | {"policy": without(tree["policy"], *ours)}
    return rest, ActingConfig() if acting is REFUSED else acting


def _known_keys(algorithm: ModuleType | None, workflow: ModuleType | None) -> list[str]:
    owners = [(Settings, ""), (EnvConfig, "env"), (ActingConfig, "policy")]
    owners += [(algorithm.Config, "policy")] if algorithm else []
    owners += [(workflow.Config, "")] if workflow else []
    return [key for cls, prefix in owners for key, _, _ in declare.walk(cls, prefix)]


def _settings(
    tree: Data, algorithm: ModuleType | None, problems: Problems, check_tasks: bool
) -> Settings:
    """The settings, with stand-ins for whatever was refused."""
    env, policy = read_envs(tree.get("env"), problems, check_tasks), REFUSED
    if algorithm:
        policy = build(algorithm.Config, without(tree.get("policy"), "type"), "policy", problems)
    if policy is REFUSED:
        problems.unusable.add("policy")
    else:
        policy = with_located_teacher(policy, at(tree, "policy", "teacher"))
    given: dict[str, Any] = {
        "env": env,
        "eval_env": read_held_out(tree.get("eval_env"), tree.get("env"), problems, check_tasks),
        "policy": BaseConfig() if policy is REFUSED else policy,
        "sweep": {},
    }
    settings = build(Settings, tree, "", problems, given)
    if settings is REFUSED:
        problems.raise_any()
    train, buffer, logs = settings.train, settings.buffer, settings.log
    if algorithm:
        uses = checks.about(algorithm).buffer
        sampler = buffer.sampler.type or ("all" if uses == "RolloutBuffer" else "uniform")
        buffer = buffer.replace(
            type=buffer.type or uses, sampler=buffer.sampler.replace(type=sampler)
        )
    beside = source_of(at(tree, "log", "store_files")).folder or Path.cwd()
    patterns = [
        os.path.join(glob.escape(str(beside)), x)
        if beside != Path.cwd() and glob.glob(x, root_dir=beside, recursive=True)
        else x
        for x in logs.store_files
    ]
    if train.dataset:
        folder = source_of(at(tree, "train", "dataset")).folder
        train = train.replace(dataset=_dataset_path(train.dataset, folder))
    return settings.replace(
        buffer=buffer,
        train=train.replace(save_dir=train.save_dir and os.path.expanduser(train.save_dir)),
        log=logs.replace(log_dir=os.path.expanduser(logs.log_dir), store_files=tuple(patterns)),
    )


def _dataset_path(text: str, beside: Path | None) -> str:
    """Beside its config, in the working directory, or by its id among Minari's."""
    minari = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser()
    places = [x / os.path.expanduser(text) for x in (beside or Path(), Path(), minari)]
    return os.path.abspath(next(filter(os.path.exists, places), places[0]))


def _pbt(data: Data, workflow: ModuleType, cfg: RunConfig, problems: Problems) -> Any:
    own = declare.options(workflow.Config)
    unknown = without(data, "_target_", *own)
    for name in unknown:
        refuse_unknown(
            "", name, [*own, MOUNT, "workflow_cls", *declare.options(Settings)], problems
        )
    data = without(data, *unknown)
    for key in data.keys() & {"search_space", "perturb_factor"}:
        data[key] = search.searched(data[key], str(key), cfg, problems)
    pbt = build(workflow.Config, data, "", problems)
    if pbt is REFUSED:
        return None
    for key, why in ask(workflow, "problems", pbt).items():
        if problems.sound(key.replace("perturb_factor", "search_space")):
            problems.add(key, why)
    return pbt


def _check(experiment: Experiment, problems: Problems) -> None:
    settings, algorithm, pbt = experiment.settings, experiment.algorithm, experiment.pbt
    needs, name = checks.about(algorithm), experiment.algorithm_name
    if problems.sound("buffer.storage.unit"):
        problems.add_all(checks.buffer_problems(settings, needs, name))
    if needs.agents == "self_play":
        problems.add_all(checks.self_play_problems(settings, name))
    if settings.buffer.type != needs.buffer:
        problems.unusable.add("buffer.type")
    limits = [env.max_episode_steps or 0 if env.action_repeat == 1 else 0 for env in settings.env]
    cfg = sized(settings, pbt, max(limits) if limits and all(limits) else None)
    check_sizes(settings, pbt, cfg, problems)
    problems.add_all(acting_problems(experiment))
    if problems.sound("env", *AGENT_GROUPS):
        problems.add_all(experiment.algorithm_problems(cfg, None))
    problems.add_all(_member_problems(experiment, problems))
    if pbt is not None:
        fixed = ask(algorithm, "fixed_options", cfg)
        problems.add_all(search.search_problems(pbt.search_space, cfg, fixed))
        if getattr(pbt, "copy_buffer", False) and needs.buffer != "ReplayBuffer":
            problems.add("copy_buffer", f"{name} keeps no ReplayBuffer to copy. Remove this.")


def _member_problems(experiment: Experiment, problems: Problems) -> dict[str, str]:
    settings, pbt, found = experiment.settings, experiment.pbt, {}
    if pbt is not None and problems.swept:
        keys = keys_by_name(search.as_cfg(settings))
        for name in (name for name in pbt.search_space if keys[name] in problems.swept):
            found[f"sweep.{name}"] = "PBT searches this. Remove it here, or from search_space."
    seeds = len(experiment.listed_seeds) or settings.num_seeds * (pbt.pop_size if pbt else 1)
    if settings.seed + seeds > 2**32:
        found["seed"] = f"with {seeds} seeds, it can be at most {2**32 - seeds}."
    count = seeds * math.prod(len(values) for values in settings.sweep.values())
    if count > MAX_MEMBERS:
        key, others = ("num_seeds", "pop_size") if pbt else ("sweep", "the seeds")
        found[key] = f"makes {count:,} members with {others}, and the most is {MAX_MEMBERS:,}."
    return found


def _name_other_algorithm(
    tree: Data, layers: list[Data], experiment: Experiment, problems: Problems
) -> None:
    """Say first that a config was written for another algorithm, if that is why it fails."""
    stated = (at(layer.get(MOUNT, layer), "policy", "type") for layer in layers)
    first = next((x for x in stated if isinstance(x, str) and x and "${" not in x), None)
    if not first or Path(first).stem.lower() == experiment.algorithm_name:
        return
    own = ("type", "_target_", *declare.options(type(experiment.settings.policy)))
    is_foreign = any(name.folder for name in without(entries(tree.get("policy")), *own))
    if is_foreign or not problems.sound("buffer.type"):
        problems.lines.insert(
            0,
            f"{source_of(first).origin}: this config was written for {brief(first)}, but the "
            f"algorithm is {experiment.algorithm_name}. Choose a config of its own (scanrl list).",
        )
