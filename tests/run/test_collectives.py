"""A cached CPU program whose collectives could overlap is compiled again."""

from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

from scanrl._speed import collectives, cpu


def mean(x):
    return jax.lax.pmean(jnp.sin(x), "data")


def looped(x):
    return jax.lax.fori_loop(0, 5, lambda _, x: mean(x), x)


PROGRAMS = {
    "a mean beside a loop": (True, lambda x, y: (looped(x), mean(y))),
    "two loops side by side": (True, lambda x, y: (looped(x), looped(y))),
    "the same inside a loop": (
        True,
        lambda *xs: jax.lax.fori_loop(0, 3, lambda _, xs: (looped(xs[0]), mean(xs[1])), xs),
    ),
    "a mean before a loop": (False, lambda x, y: looped(x + mean(y))),
    "a mean after a loop": (False, lambda x, y: mean(y + looped(x))),
    "two means": (False, lambda x, y: (mean(mean(x)), mean(y))),
    "no collective": (False, lambda x, y: x + y),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_only_a_program_whose_data_orders_its_collectives_comes_from_the_cache(name):
    overlaps, function = PROGRAMS[name]
    mesh, split = Mesh(jax.devices()[:2], ("data",)), PartitionSpec("data")
    x = np.arange(4, dtype=np.float32)

    def compiled():
        def overlapping(*xs):
            specs = {"in_specs": split, "out_specs": split}
            return jax.shard_map(function, mesh=mesh, check_vma=False, **specs)(*xs)

        return cpu.compile(jax.jit(overlapping).lower(x, x), "cpu")

    first = compiled()
    assert collectives.can_overlap(first.as_text()) == overlaps
    real = jax.stages.Lowered.compile
    with mock.patch.object(jax.stages.Lowered, "compile", autospec=True, side_effect=real) as spy:
        second = compiled()
    assert spy.call_count == 1 + overlaps
    if overlaps:  # and what it compiled is not stored, as nothing would ever ask for it
        cache = Path(jax.config.values["jax_compilation_cache_dir"])
        stored = set(cache.glob("jit_overlapping*"))
        compiled()
        assert set(cache.glob("jit_overlapping*")) == stored != set()
    np.testing.assert_array_equal(second(x, x), first(x, x))
