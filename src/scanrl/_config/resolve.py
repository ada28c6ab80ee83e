"""`load`: from a config and overrides to an `Experiment`, or one error with every problem."""

import functools
import logging
import math
import os
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from scanrl._config import checks, files, guesses, references, search, spellings, stored
from scanrl._config.acting import ActingConfig
from scanrl._config.asynchrony import acting_problems
from scanrl._config.code.modules import is_workflow
from scanrl._config.compose import compose
from scanrl._config.declared import declared
from scanrl._config.envs import read_envs, read_held_out
from scanrl._config.experiment import Experiment, ask
from scanrl._config.groups import AGENT_GROUPS, MOUNT
from scanrl._config.overrides import Override
from scanrl._config.problems import Problems
from scanrl._config.schedule import with_schedule
from scanrl._config.schema import MAX_MEMBERS, Settings
from scanrl._config.shorthands import without_shorthands
from scanrl._config.sizes import check_sizes, sized
from scanrl._core.options import BaseConfig, hints
from scanrl._core.options.convert import BAD, build, refuse_unknown
from scanrl._core.options.nodes import Node
from scanrl._core.options.problems import brief
from scanrl._core.settings import EnvConfig, RunConfig
from scanrl._core.tunable import keys_by_name

_PBT_SIGNS = (MOUNT, "workflow_cls", "pop_size", "search_space")
_EMPTY = Node("")


def load(
    config: str | Path | Node | None,
    overrides: Sequence[str | Override] = (),
    file: Path | None = None,
    *,
    check_tasks: bool = True,
    resume: bool = False,
) -> Experiment:
    """Compose and validate a config. No environment is built.

    A config whose sweep takes several runs raises `sweeps.IsStudy`.

    Args:
        config: A path or a shipped name. None: the default of `file`.
        overrides: As on the command line.
        file: The algorithm or workflow file that is being run. It wins over the config's.
        check_tasks: Whether to import each suite, to see that it has the task.
        resume: Whether the run that the config names is to go on, if there is one.
    """
    chosen = [x for x in overrides if isinstance(x, Override) and x.swept]
    problems = Problems(swept={x.key: x.among for x in chosen})
    script = files.load_module(file) if file else None
    fallback = checks.about(script).default_config if script else None
    tree, layers, is_stored = compose(config, overrides, problems, fallback)
    if not (resume and stored.began_unresolved(tree)):
        tree = references.resolved(tree, functools.partial(declared, script), problems)
    tree = spellings.respelt(without_shorthands(tree, problems))
    is_new = not (is_stored or stored.named_run(tree))
    workflow, whole = _workflow(tree, script, problems), tree
    pbt_node, rounds = _EMPTY, None
    if workflow:
        if is_new and files.written_name(workflow, {}) == "pbt":
            spellings.check_workflow(tree, problems)
        own = hints.options(workflow.Config)
        tree, rounds = spellings.without_evorl_keys(tree, layers, own, problems)
        tree, pbt_node = _unmount(tree, workflow, problems)
    stated = tree.entries.get("policy", _EMPTY).entries.get("type")
    is_algorithm = script and not is_workflow(script)
    algorithm = script if is_algorithm else files.stated_algorithm(stated, problems)
    problems.known = _known_keys(algorithm, workflow)
    if workflow:
        pbt_node = references.without_variables(pbt_node, layers, ["_target_", *own], problems)
    else:
        ours = [*hints.options(Settings), *_PBT_SIGNS]
        tree = references.without_variables(tree, layers, ours, problems)

    tree, acting = _lift_acting(tree, algorithm, problems)
    settings = _settings(tree, algorithm, workflow, problems, check_tasks)
    seeds: tuple[int, ...] = ()
    if algorithm:
        taken = {name for x in chosen for name in x.swept}
        variables = whole.without(*tree.entries, *pbt_node.entries, MOUNT).entries
        settings, seeds = search.read_sweep(tree, taken, variables, settings, problems)
        settings = with_schedule(settings, tree, algorithm, problems)
    checks.check_settings(settings, problems)
    if algorithm is None or "policy" in problems.unusable:
        problems.raise_any()
    assert algorithm is not None
    name = Path(str(algorithm.__file__)).stem
    cfg = RunConfig(settings.policy, settings.train, settings.buffer, 0)
    pbt = _pbt(pbt_node, workflow, cfg, problems) if workflow else None
    if pbt is not None and rounds is not None:
        epochs = rounds * pbt.workflow_steps_per_iter
        settings = settings.replace(train=settings.train.replace(save_interval=epochs))
    if is_new and check_tasks and problems.sound("policy", "train.batch_size"):
        problems.add_all(guesses.advantage_problems(algorithm, cfg))
    experiment = Experiment(
        settings, algorithm, workflow, pbt, name, problems.origins, acting, listed_seeds=seeds
    )
    _check(experiment, problems, resume and not is_new)
    _name_other_algorithm(tree, stated, experiment, problems)
    problems.raise_any()
    return experiment


def _workflow(tree: Node, script: ModuleType | None, problems: Problems) -> ModuleType | None:
    if script and is_workflow(script):
        return script
    if not any(not tree.entries.get(key, _EMPTY).is_null for key in _PBT_SIGNS):
        return None
    stated = files.stated_workflow(
        spellings.plain_workflow(tree.entries.get("workflow_cls")), problems
    )
    return stated or files.load_module("pbt")  # to go on and check the other keys


def _unmount(tree: Node, workflow: ModuleType, problems: Problems) -> tuple[Node, Node]:
    """Split a PBT config into an ordinary one and the workflow's own keys."""
    mount = tree.entries.get(MOUNT, _EMPTY)
    agent = {name: node for name, node in mount.entries.items() if name in AGENT_GROUPS}
    if not (mount.is_null or isinstance(mount.value, dict)):
        problems.add(MOUNT, f"expected a mapping, got {mount.describe()}.", mount.origin)
    problems.known = _known_keys(None, workflow)
    for name, node in mount.without(*AGENT_GROUPS).entries.items():
        refuse_unknown(MOUNT, name, node, AGENT_GROUPS, problems)
    for name in AGENT_GROUPS:
        if (node := tree.entries.get(name, _EMPTY)).entries:
            example = f"{MOUNT}.{name}.{brief(next(iter(node.entries)))}"
            problems.add(name, f"PBT keeps this under {MOUNT}, as in {example}.", node.origin)
            agent.setdefault(name, node)
    problems.mounted = True
    if interval := agent.get("train", _EMPTY).entries.get("eval_interval"):
        agent["train"] = agent["train"].without("eval_interval")
        if not interval.mounted:
            logging.getLogger("scanrl").warning(
                "%s: eval_interval is dropped, as PBT evaluates every round.", interval.origin
            )
    rest = tree.without(MOUNT, "workflow_cls", *AGENT_GROUPS).entries
    ours = {name: node for name, node in rest.items() if name in hints.options(Settings)}
    return tree.holding(ours | agent), tree.holding(rest).without(*ours)


def _lift_acting(
    tree: Node, algorithm: ModuleType | None, problems: Problems
) -> tuple[Node, ActingConfig]:
    """Take the harness's own keys out of `policy`."""
    policy = tree.entries.get("policy", _EMPTY)
    theirs = hints.options(algorithm.Config) if algorithm else {}
    ours = {
        name: node
        for name, node in policy.entries.items()
        if name in hints.options(ActingConfig) and name not in theirs
    }
    if not ours:
        return tree, ActingConfig()
    acting = build(ActingConfig, policy.holding(ours), "policy", problems)
    rest = tree.with_node(("policy",), policy.without(*ours))
    return rest, ActingConfig() if acting is BAD else acting


def _known_keys(algorithm: ModuleType | None, workflow: ModuleType | None) -> list[str]:
    owners = [(Settings, ""), (EnvConfig, "env"), (ActingConfig, "policy")]
    owners += [(algorithm.Config, "policy")] if algorithm else []
    owners += [(workflow.Config, "")] if workflow else []
    return [key for cls, prefix in owners for key, _, _ in hints.walk(cls, prefix)]


def _settings(
    tree: Node,
    algorithm: ModuleType | None,
    workflow: ModuleType | None,
    problems: Problems,
    check_tasks: bool,
) -> Settings:
    """The settings, with stand-ins for whatever was refused."""
    stated, held_out = (tree.entries.get(name, _EMPTY) for name in ("env", "eval_env"))
    env = read_envs(stated, problems, check_tasks)
    node = tree.entries.get("policy", _EMPTY).without("type")
    policy = build(algorithm.Config, node, "policy", problems) if algorithm else BAD
    if policy is BAD:
        problems.unusable.add("policy")
    given: dict[str, Any] = {
        "env": env,
        "eval_env": read_held_out(held_out, stated, problems, check_tasks),
        "policy": BaseConfig() if policy is BAD else policy,
        "sweep": {},
    }
    unset = [key for key in _PBT_SIGNS if not workflow and key in tree.entries]
    settings = build(Settings, tree.without(*unset), "", problems, given)
    if settings is BAD:
        problems.raise_any()
    train, buffer, log = settings.train, settings.buffer, settings.log
    if algorithm:
        uses = checks.about(algorithm).buffer
        sampler = buffer.sampler.type or ("all" if uses == "RolloutBuffer" else "uniform")
        buffer = buffer.replace(
            type=buffer.type or uses, sampler=buffer.sampler.replace(type=sampler)
        )
    return settings.replace(
        buffer=buffer,
        train=train.replace(save_dir=train.save_dir and os.path.expanduser(train.save_dir)),
        log=log.replace(log_dir=os.path.expanduser(log.log_dir)),
    )


def _pbt(node: Node, workflow: ModuleType, cfg: RunConfig, problems: Problems) -> Any:
    own = ["_target_", *hints.options(workflow.Config)]
    siblings = [*own[1:], MOUNT, "workflow_cls", *hints.options(Settings)]
    for name, item in node.without(*own).entries.items():
        refuse_unknown("", name, item, siblings, problems)
    entries = {name: item for name, item in node.entries.items() if name in own}
    for key in entries.keys() & {"search_space", "perturb_factor"}:
        entries[key] = search.by_option(entries[key], key, cfg, problems)
    pbt = build(workflow.Config, node.holding(entries), "", problems)
    if pbt is BAD:
        return None
    found = ask(workflow, "problems", pbt)
    problems.add_all(
        {
            key: why
            for key, why in found.items()
            if problems.sound(key.replace("perturb_factor", "search_space"))
        }
    )
    return pbt


def _check(experiment: Experiment, problems: Problems, is_resumed: bool) -> None:
    settings, algorithm, pbt = experiment.settings, experiment.algorithm, experiment.pbt
    needs, name = checks.about(algorithm), experiment.algorithm_name
    if problems.sound("buffer.storage.unit"):
        problems.add_all(checks.buffer_problems(settings, needs, name))
    if settings.buffer.type != needs.buffer:
        problems.unusable.add("buffer.type")
    limits = [(env.max_episode_steps or 0) * (env.action_repeat == 1) for env in settings.env]
    cfg = sized(settings, pbt, max(limits) if limits and all(limits) else None)
    check_sizes(settings, pbt, cfg, problems)
    problems.add_all(acting_problems(experiment))
    if problems.sound("env", *AGENT_GROUPS):
        problems.add_all(guesses.warmup_problems(algorithm, cfg))
        # A resume may go on with the run's stored file, which is asked when the task is built.
        problems.add_all({} if is_resumed else experiment.algorithm_problems(cfg, None))
    problems.add_all(_member_problems(experiment, problems))
    if pbt is not None:
        fixed = ask(algorithm, "fixed_options", cfg)
        problems.add_all(search.search_problems(pbt.search_space, cfg, fixed))
        if getattr(pbt, "copy_buffer", False) and needs.buffer != "ReplayBuffer":
            problems.add("copy_buffer", f"{name} keeps no ReplayBuffer to copy. Remove this.")


def _member_problems(experiment: Experiment, problems: Problems) -> dict[str, str]:
    settings, pbt, found = experiment.settings, experiment.pbt, {}
    if pbt is not None and problems.swept:
        keys = keys_by_name(RunConfig(settings.policy, settings.train, settings.buffer, 0))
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
    tree: Node, stated: Node | None, experiment: Experiment, problems: Problems
) -> None:
    """Say first that a config was written for another algorithm, if that is why it fails."""
    first = stated and (stated.earlier or stated)
    if not first or not first.text or Path(first.text).stem.lower() == experiment.algorithm_name:
        return
    own = {"type", "_target_", *hints.options(type(experiment.settings.policy))}
    policy = tree.entries["policy"].entries
    foreign = any(node.folder and name not in own for name, node in policy.items())
    if foreign or not problems.sound("buffer.type"):
        problems.lines.insert(
            0,
            f"{first.origin}: this config was written for {brief(first.text)}, but the algorithm "
            f"is {experiment.algorithm_name}. Choose one of its own configs (scanrl list).",
        )
