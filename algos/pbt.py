"""Population-based training (Jaderberg et al., 2017, arXiv:1711.09846) of any algorithm file.

    python algos/pbt.py --config configs/pbt/ppo_cartpole.yaml [key=value ...]

A round trains every member, then scores them all from the same start states. Each of the worst
copies the agent and options of a random one of the best, and perturbs those options.

Where this departs from the paper:
- Rounds are synchronous, so that a whole round is one compiled function.
- A value is multiplied by 1 + f · U(-1, 1), not by 0.8 or 1.2, and is kept inside its range.
- A member that has diverged is always replaced, and never copied.

Shapes: P members.
"""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

import scanrl
from scanrl import BaseConfig, Key, Population, Round, State, option

ABOUT = scanrl.About(default_config="pbt/ppo_cartpole")
DEFAULT_FACTOR = 0.2

# ---- Options ----


@dataclass(kw_only=True)
class Range(BaseConfig):
    low: float = option(help="Smallest value.", static=True)
    high: float = option(help="Largest value.", static=True)
    log: bool = option(False, "Draw log-uniformly.")


@dataclass(kw_only=True)
class Config(BaseConfig):
    pop_size: int = option(16, "Members.", ge=2, le=100_000)
    num_iters: int = option(300, "Rounds.", ge=1)
    workflow_steps_per_iter: int = option(10, "Epochs in each round.", ge=1)
    warmup_steps: int = option(20, "Epochs before selection starts.", ge=0)
    bottom_ratio: float = option(0.25, "Share replaced in each round.", ge=0, lt=1, static=True)
    top_ratio: float = option(0.25, "Share that may be copied.", gt=0, le=1, static=True)
    search_space: dict[str, Range] = option(help="Tunable option → `{low, high, log}`.")
    perturb_factor: dict[str, float] = option(dict, "Option → f. Default: 0.2 each.", ge=0, le=1)
    copy_buffer: bool = option(False, "Copy the parent's replay buffer too.")


def problems(pbt: Config) -> dict[str, str]:
    """Settings that cannot work together, by key."""
    found = {}
    if pbt.bottom_ratio + pbt.top_ratio > 1:
        found["bottom_ratio"] = "overlaps top_ratio. Lower one, so that they sum to at most 1."
    if not pbt.search_space:
        found["search_space"] = "is empty. Give an option to search: {lr: {low: 1e-4, high: 1e-2}}"
    for name, span in pbt.search_space.items():
        if span.low >= span.high:
            found[f"search_space.{name}"] = f"low ({span.low}) must be below high ({span.high})."
        elif span.log and span.low <= 0:
            found[f"search_space.{name}"] = "a log range needs low above 0."
    for name in pbt.perturb_factor.keys() - pbt.search_space.keys():
        found[f"perturb_factor.{name}"] = "is not searched. Add it to search_space, or remove it."
    return found


# ---- Mathematics ----


def draw(span: Range, key: Key, count: int) -> Array:
    """Values [count] from a range: uniform, or uniform in the logarithm."""
    low, high = (math.log(span.low), math.log(span.high)) if span.log else (span.low, span.high)
    drawn = jax.random.uniform(key, (count,), minval=low, maxval=high)
    return (jnp.exp(drawn) if span.log else drawn).clip(span.low, span.high)


def perturb(values: Array, span: Range, factor: float, key: Key) -> Array:
    """Multiply `values` [P] by 1 + f · U(-1, 1). A zero would stay zero, so it is drawn again."""
    factor_key, draw_key = jax.random.split(key)
    moved = values * (1 + factor * jax.random.uniform(factor_key, values.shape, minval=-1))
    return jnp.where(
        values == 0, draw(span, draw_key, len(values)), moved.clip(span.low, span.high)
    )


def select(scores: Array, bottom_ratio: float, top_ratio: float, key: Key) -> Array:
    """Truncation selection. Returns the member [P] that each one copies: itself, if it is kept."""
    size, sound = len(scores), jnp.isfinite(scores)
    if bottom_ratio == 0:  # random search
        return jnp.arange(size)
    bottom = max(1, int(size * bottom_ratio + 1e-9))
    top = max(1, min(int(size * top_ratio + 1e-9), size - bottom))
    tie_key, parent_key = jax.random.split(key)
    best_first = jnp.lexsort(
        (jax.random.uniform(tie_key, (size,)), jnp.where(sound, -scores, jnp.inf))
    )
    rank = jnp.argsort(best_first)
    parent = best_first[jax.random.randint(parent_key, (size,), 0, jnp.minimum(top, sound.sum()))]
    replaced = ((rank >= size - bottom) | ~sound) & sound.any()
    return jnp.where(replaced, parent, jnp.arange(size))


# ---- Training ----


def first_options(pbt: Config, key: Key) -> dict[str, Array]:
    """The searched options' starting values, each [P]."""
    return {
        name: draw(span, jax.random.fold_in(key, index), pbt.pop_size)
        for index, (name, span) in enumerate(sorted(pbt.search_space.items()))
    }


def iterate(
    pbt: Config,
    population: Population,
    state: State,
    options: dict[str, Array],
    key: Key,
    index: Array,
) -> Round:
    """Round number `index`, from 0: train, score, exploit, explore."""
    score_key, select_key, perturb_key, restart_key = jax.random.split(key, 4)
    epochs = pbt.workflow_steps_per_iter
    state, metrics = population.train(state, options, index * epochs, (index + 1) * epochs)
    scores = population.score(state, options, score_key)  # NaN for a member that has diverged

    members = jnp.arange(pbt.pop_size)
    warm = index >= math.ceil(pbt.warmup_steps / epochs)
    parent = jnp.where(warm, select(scores, pbt.bottom_ratio, pbt.top_ratio, select_key), members)
    replaced = parent != members
    state = population.restart_workers(state, options, replaced & jnp.isnan(scores), restart_key)
    state = population.copy(state, parent, buffers=pbt.copy_buffer)

    options = dict(options)
    for number, (name, span) in enumerate(sorted(pbt.search_space.items())):
        factor = pbt.perturb_factor.get(name, DEFAULT_FACTOR)
        moved = perturb(
            options[name][parent], span, factor, jax.random.fold_in(perturb_key, number)
        )
        options[name] = jnp.where(replaced, moved, options[name])
    return Round(state, options, metrics, scores, parent)


if __name__ == "__main__":
    scanrl.main(__file__)
