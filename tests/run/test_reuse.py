"""A process's later runs reuse its compiled programs, but only those that come out the same."""

from functools import partial
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import steady
from runs import QUIET, arrays, edited, rows, same, train

import scanrl
from scanrl._runner import reuse
from scanrl._speed.identity import identity_of


def test_a_second_run_lowers_nothing_and_has_its_own_values(tmp_path):
    first = train(tmp_path / "first", "ppo", file=edited(tmp_path, "ppo"))
    file = edited(tmp_path, "ppo", ("# ---- Options ----", "# Its classes are defined anew."))
    with mock.patch.object(jax.stages.Traced, "lower", side_effect=AssertionError):
        again = train(tmp_path / "again", "ppo", file=file)
        other = train(tmp_path / "other", "ppo", "train.lr=0", file=file)
    assert same(arrays(again), arrays(first)) and rows(other)[-1]["lr"] == 0


def test_a_process_with_too_many_mappings_unloads_its_programs(tmp_path, monkeypatch):
    train(tmp_path / "first", "ppo")
    earlier = [program for _, program in reuse._kept]
    (tmp_path / "maps").write_text("a mapping\n" * 40_000)
    monkeypatch.setattr(reuse, "_MAPPINGS", tmp_path / "maps")
    train(tmp_path / "again", "ppo")
    assert earlier and not any(program in earlier for _, program in reuse._kept)


def test_a_value_that_no_file_holds_takes_effect(tmp_path, monkeypatch):
    read = "index + float(__import__('os').environ['SHIFT'])"
    file = edited(tmp_path, Path(steady.__file__), ("index + cfg.policy.offset", read))
    for shift in (10, 20):
        monkeypatch.setenv("SHIFT", str(shift))
        run = scanrl.train(None, steady.words(tmp_path / str(shift), *QUIET, f"policy.type={file}"))
        assert rows(run)[-1]["loss"] == shift + 1


def with_rule(scale):
    function = jax.custom_jvp(lambda x: x * scale)
    function.defjvp(lambda x, dx: (function(*x), *dx))
    return function


PROGRAMS = {
    "a number": lambda n: lambda x: x + n,
    "the sign of zero": lambda n: lambda x: x * (0.0, -0.0)[n],
    "an array": lambda n: lambda x: x + np.arange(4.0).clip(n),
    "a key": lambda n: partial(lambda key, x: jax.random.bits(key), jax.random.key(n)),
    "the order of operands": lambda n: lambda x: jnp.subtract(*(x, jnp.sin(x))[:: 1 - 2 * n]),
    "a setting": lambda n: lambda x: jax.lax.cumsum(x, reverse=bool(n)),
    "a loop's body": lambda n: lambda x: jax.lax.fori_loop(0, 2, lambda _, y: y + n, x),
    "a branch": lambda n: lambda x: jax.lax.cond(x[0] > 0, lambda: x, lambda: x + n),
    "a call's array": lambda n: jax.jit(lambda x: x + np.full(4, n)),
    "a function with a rule": with_rule,
}


@pytest.mark.parametrize("difference", PROGRAMS)
def test_programs_are_the_same_only_if_nothing_differs(difference):
    one, again, other = (
        identity_of(jax.make_jaxpr(PROGRAMS[difference](n))(np.ones(4, np.float32)))
        for n in (0, 0, 1)
    )
    assert one == again and one != other
