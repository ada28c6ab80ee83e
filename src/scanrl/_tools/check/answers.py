"""Checks that train on a probe and compare what was learned with the known answer."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from scanrl._core.algorithm.contract import State
from scanrl._core.env.env import spaces_of
from scanrl._core.training.member import Stream
from scanrl._tools.check.subject import GAMMA, Subject, ledger, probes
from scanrl._tools.check.verdicts import Failure, Skip

_REACH = 0.25  # how far a continuous action may be from the best, in units of [-1, 1]


class Trained(NamedTuple):
    """A policy's answers in each state that it can reach, in the order of the states."""

    table: Any
    state: State
    greedy: np.ndarray
    sampled: np.ndarray  # [states, COPIES, ...]
    values: np.ndarray
    memories: np.ndarray  # [states, numbers], as `act` returned them


def train_on(subject: Subject, name: str) -> Trained:
    table = probes.table(name)
    state = subject.advance(table, subject.start(table), 0, subject.cfg.train.max_epochs or 0)
    answers: dict[int, Any] = {}
    for first in np.flatnonzero(table.start):  # whole episodes, which a memory needs
        place, memory = int(first), subject.memory()
        while place != probes.END and place not in answers:
            given = (subject.cfg, table, state.agent, subject.key(Stream.EVALUATE), place, memory)
            (greedy, memory), (sampled, _), value = subject.answers(*given)
            kept = [x for leaf in jax.tree.leaves(memory) for x in np.ravel(leaf[0])]
            answers[place] = (np.asarray(greedy)[0], sampled, np.asarray(value)[0], kept)
            place = int(table.to[place])
    columns = [np.array(x) for x in zip(*(answers[i] for i in sorted(answers)), strict=True)]
    if not all(np.isfinite(x).all() for x in columns[:3]):
        cause = "a log of 0, a division by 0, or 0 × ∞ at a masked action. Train with debug=true."
        raise Failure("finite values and actions", "NaN or infinity", cause)
    return Trained(table, state, *columns)


def _numbers(values: Any) -> str:
    if np.ndim(values) == 2:
        return ", ".join(f"({_numbers(row)})" for row in values)
    return ", ".join(f"{x:.3g}" for x in values)


def _values(trained: Trained, right: Sequence[float], margin: float, why: str, cause: str) -> None:
    if np.abs(trained.values.ravel() - right).max() > margin:
        expected = f"a value of {_numbers(right)} (± {margin:g}), {why}"
        raise Failure(expected, _numbers(trained.values.ravel()), cause)


def _actions(subject: Subject, trained: Trained, why: str, cause: str) -> None:
    states = np.flatnonzero(trained.table.stake)
    got = trained.greedy[states]
    if subject.discrete:
        right, margin = trained.table.choice[states], np.zeros(1)
    else:
        right, margin = trained.table.point[states], _REACH * (probes.HIGH - probes.LOW) / 2
        got = np.asarray(spaces_of(subject.env(trained.table)).scale(jnp.asarray(got)))
    if (np.abs(got - right) > margin).any():
        within = "" if subject.discrete else f" (± {_numbers(margin)})"
        raise Failure(f"the greedy actions {_numbers(right)}{within}, {why}", _numbers(got), cause)


def _needs_gamma(subject: Subject) -> None:
    if "gamma" not in subject.cfg.policy:
        raise Skip("the answer depends on the discount, and Config has no `gamma` to set")


def constant(subject: Subject) -> None:
    """One step, with a mean reward of 1."""
    _values(
        train_on(subject, "constant"),
        [1],
        0.2,
        "for one step with a mean reward of 1",
        "the target bootstraps past `terminated`, or the value loss or the optimiser is wrong, "
        "or `value` is not in the environment's reward.",
    )


def observation(subject: Subject) -> None:
    """One step, with a reward that the observation shows."""
    _values(
        train_on(subject, "observation"),
        [-1, 2],
        0.3,
        "the rewards of two observations",
        "observations and targets are out of step, or the loss broadcasts [B] against [B, 1], "
        "or `value` prepares observations differently from training.",
    )


def discount(subject: Subject) -> None:
    """Four steps, with a reward at the end."""
    _needs_gamma(subject)
    _values(
        train_on(subject, "discount"),
        [2 * GAMMA**steps for steps in (3, 2, 1, 0)],
        0.15,
        f"along four steps to a reward of 2, with γ = {GAMMA}",
        "γ is missing, fixed or applied twice, or the target uses obs for next_obs, or a target "
        "network never moves.",
    )


def action(subject: Subject) -> None:
    """The best action depends on the observation."""
    _actions(
        subject,
        train_on(subject, "action"),
        "which pay most in two states",
        "the policy's loss or the advantage has the wrong sign, or no gradient reaches the "
        "policy, or `act` is not greedy without a key.",
    )


def time_limit(subject: Subject) -> None:
    """An endless reward, in episodes that are cut short."""
    _needs_gamma(subject)
    _values(
        train_on(subject, "time-limit"),
        [1 / (1 - GAMMA)],
        1.0,
        "for a reward of 1 for ever, in episodes that are truncated",
        "`truncated` is taken for `terminated`. Only `terminated` may stop the bootstrap.",
    )


def last_observation(subject: Subject) -> None:
    """A cut episode is bootstrapped from where it stood."""
    _needs_gamma(subject)
    _values(
        train_on(subject, "last-observation"),
        [2 * GAMMA, 2, -2],
        0.3,
        "where the first state leads to the second, and half its episodes are truncated there",
        "the target uses the next episode's first observation instead of the step's next_obs, "
        "or does not bootstrap when `truncated`.",
    )


def masks(subject: Subject) -> None:
    """Illegal actions are never taken, and count for nothing in a target."""
    _needs_gamma(subject)
    trained = train_on(subject, "masks")
    if count := 0 if subject.is_offline else int(ledger(trained.state).illegal.sum()):
        cause = "the rollout's sampling or exploration ignores the mask."
        raise Failure("only legal actions in training", f"{count} illegal ones", cause)
    for how, chosen in (("without", trained.greedy), ("with", trained.sampled)):
        for legal, actions in zip(trained.table.legal, chosen, strict=False):
            if not np.isin(actions, np.flatnonzero(legal)).all():
                raise Failure(
                    f"only legal actions from act {how} a key, under the mask {_numbers(legal)}",
                    _numbers(np.unique(actions)),
                    "`act` ignores the mask.",
                )
    _values(
        trained,
        [-5 * GAMMA, -5],
        0.5,
        "where the second state's only legal action has a reward of -5",
        "the target's max ignores next_mask or takes mask for it, or `value` ignores the mask.",
    )


def turns(subject: Subject) -> None:
    """One player moves, and then the other twice, for a reward."""
    _needs_gamma(subject)
    _values(
        train_on(subject, "turns"),
        [-2 * GAMMA**2, 2 * GAMMA, 2],
        0.2,
        "for the player to move, where the second player moves twice and wins 2",
        "a value must change sign when the turn passes, and only then.",
    )


def finished(subject: Subject) -> None:
    """One of two agents finishes early, and goes on seeing what the other sees."""
    _needs_gamma(subject)
    _values(
        train_on(subject, "finished"),
        [GAMMA, 2],
        0.2,
        "where only one of two agents goes on to a reward of 2",
        "an agent that has finished still counts in the loss. Weigh samples by env.active.",
    )


def bounds(subject: Subject) -> None:
    """The best actions lie near the corners of lopsided bounds."""
    _actions(
        subject,
        train_on(subject, "bounds"),
        "near opposite corners of [2, 6] × [-1, 0]",
        "the policy cannot reach all of [-1, 1], or `act` scales or squashes differently from "
        "the rollout. The harness scales actions to the task's bounds.",
    )


def memory(subject: Subject) -> None:
    """The best action depends on the previous observation."""
    trained = train_on(subject, "memory")

    def differ(*columns: np.ndarray) -> bool:
        """Between the two states that look alike, and so differ only in the step before."""
        return any(not np.array_equal(*x[np.flatnonzero(trained.table.stake)]) for x in columns)

    advice = (
        "Training may be too short: set `train.max_epochs` or `train.lr` in `check_overrides`. Or "
        "else the rollout or the loss reads sequences differently from `act`."
    )
    if differ(trained.greedy, trained.sampled, trained.values):
        cause = f"the outputs do depend on the step before, but wrongly. {advice}"
    elif differ(trained.memories):
        cause = f"`act` remembers the step before, but no action or value shows it. {advice}"
    else:
        cause = "memory is dropped between steps: `act` must read its memory, and return the next."
    _actions(subject, trained, "which depend on the step before", cause)
