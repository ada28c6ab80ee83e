"""An algorithm's functions, mapped over members and devices.

Every array of a population's state has the leading axes [slots, data]. There is a slot for each
member, and a few spare ones, which repeat the last member, where members do not fill the mesh.
A run whose environments Python steps has no spare ones.
Options and seeds are small, so every device holds all of them: [members].
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from scanrl._core.algorithm.contract import (
    DATA,
    MEMBER,
    Metrics,
    State,
)
from scanrl._core.algorithm.population import Options
from scanrl._core.env.env import Env, is_python
from scanrl._core.options.settings import Arguments, RunConfig, with_options
from scanrl._core.replay import offload
from scanrl._core.training.member import Member
from scanrl._core.trees import is_finite, without_empties
from scanrl._speed import cpu
from scanrl._speed.members import batched_qr_may_hang, group_size
from scanrl._tasks.constants import TaskConstants

ACTING = "acting"
_SPREAD = PartitionSpec(MEMBER, DATA)


class Executor:
    """All members of a run, on the devices of a mesh."""

    def __init__(
        self,
        algorithm: Any,
        cfg: RunConfig,
        env: Env,
        mesh: Mesh,
        seeds: Sequence[int],
        slots: int = 0,
        dataset: Any = None,
    ) -> None:
        """`slots` is given where there must be as many as another executor has."""
        self.algorithm, self.cfg, self.env, self.mesh = algorithm, cfg, env, mesh
        constants = TaskConstants(env)
        self.member = Member(algorithm, env, constants.env)
        self.arguments = Arguments(np.array(cfg.epochs, np.float32), constants.values)
        self.dataset = dataset  # every device holds all of it, once for all its members
        self.actors: Executor | None = None  # with async rollouts, the same members as they act
        self.size = len(seeds)
        self.seeds: Any = np.array(seeds, np.uint32)
        self._per_device = math.ceil(self.size / mesh.shape[MEMBER])
        self._group = self._per_device
        if cpu.use_cpu_path(mesh.devices.flat[0].platform) and not is_python(env):
            self._group = group_size(self._per_device)
            self._per_device = math.ceil(self._per_device / self._group) * self._group
        self._per_device = slots // mesh.shape[MEMBER] or self._per_device
        self.slots = self._per_device * mesh.shape[MEMBER]
        self.spread = NamedSharding(mesh, _SPREAD)
        self.everywhere = NamedSharding(mesh, PartitionSpec())

    @property
    def sizes(self) -> dict[str, int]:
        """Of the mesh, and of a member's acting devices if its rollouts are async."""
        acting = {ACTING: self.actors.mesh.shape[DATA]} if self.actors else {}
        return {axis: self.mesh.shape[axis] for axis in (MEMBER, DATA)} | acting

    @property
    def devices(self) -> list[Any]:
        acting = self.actors.devices if self.actors else []
        return list(dict.fromkeys([*self.mesh.devices.flat, *acting]))

    @property
    def takes_turns(self) -> bool:
        """Whether a device trains its members in several groups, one after another."""
        return self._group < self._per_device

    @property
    def common(self) -> dict[str, Any]:
        """The arrays of `cfg` that all members share."""
        return {"dataset": self.dataset, "arguments": self.arguments}

    def with_traced(self, **arrays: Any) -> "Executor":
        """With traced `seeds`, `dataset` or `arguments`, which are then no part of a program."""
        traced = object.__new__(Executor)
        vars(traced).update(vars(self), **arrays)
        return traced

    def padded(self, per_member: jax.Array) -> jax.Array:
        return per_member[np.minimum(np.arange(self.slots), self.size - 1)]

    def over(
        self, work: Callable[..., Any], options: Options, own: Any, *shared: Any, group: int = 0
    ) -> Any:
        """Call `work(cfg, seed, own, *shared)` for each slot, on each of its devices."""
        group = group or self._group
        if jax.config.values["jax_disable_jit"] and self.mesh.shape[DATA] == 1:
            return self._in_turn(work, options, own, *shared)

        def on_device(small: Any, own: Any, shared: Any) -> Any:
            def one(member: Any) -> Any:
                (options, seed), own = member
                cfg = with_options(self.cfg, options).replace(**shared[0])
                return work(cfg, seed, own, *shared[1:])

            slots = jax.lax.axis_index(MEMBER) * self._per_device + jnp.arange(self._per_device)
            members = (
                jax.tree.map(lambda x: x[jnp.minimum(slots, self.size - 1)], small),
                jax.tree.map(lambda x: x[:, 0], own),
            )
            if self._per_device == 1:
                return jax.tree.map(lambda x: x[None, None], one(_first(members)))
            if group == self._per_device:
                results = jax.vmap(one)(members)
            elif offload.is_wanted(self.cfg.buffer):
                results = offload.map_in_turn(one, members)
            else:
                results = jax.lax.map(one, members, batch_size=group if group > 1 else None)
            return jax.tree.map(lambda x: cpu.row_major(x[:, None]), results)

        small = options, jnp.asarray(self.seeds)
        return self._sharded(on_device, small, own, (self.common, *shared))

    def _sharded(self, on_device: Callable[..., Any], small: Any, own: Any, shared: Any) -> Any:
        """`shard_map`, with the arrays of size 0 made again on each side of it.

        Physics states hold such arrays, and JAX 0.11.2's partitioner crashes on them.
        """
        given, own_on_device = without_empties(own)
        found = []

        @jax.jit  # which keeps constants inside, and some of those are empty too
        def inside(small: Any, given: Any, shared: Any) -> Any:
            own = own_on_device(given, self.spread.shard_shape)
            results, whole = without_empties(on_device(small, own, shared))
            found.append(whole)
            return results

        # With check_vma, pmean of a gradient gives its sum, and several suites do not trace.
        specs = (PartitionSpec(), _SPREAD, PartitionSpec())
        mapped = jax.shard_map(
            inside, mesh=self.mesh, in_specs=specs, out_specs=_SPREAD, check_vma=False
        )
        results = mapped(small, given, shared)
        return found[0](results, lambda shape: (self.slots, self.mesh.shape[DATA], *shape[2:]))

    def _in_turn(self, work: Callable[..., Any], options: Options, own: Any, *shared: Any) -> Any:
        """`over` with no transformation, so that a debugger sees plain values."""

        def one(slot: int) -> Any:
            member = min(slot, self.size - 1)
            chosen, seed = jax.tree.map(lambda x: jnp.asarray(x)[member], (options, self.seeds))
            mine = jax.tree.map(lambda x: x[slot, 0], own)
            cfg = with_options(self.cfg, chosen).replace(**self.common)
            return work(cfg, seed, mine, *shared)

        results = (jax.tree.map(jnp.asarray, one(slot)) for slot in range(self.slots))
        return jax.tree.map(lambda *xs: jnp.stack(xs)[:, None], *results)

    def init(self, options: Options, salt: Any = 0) -> State:
        def init(cfg: RunConfig, seed: jax.Array, _: None, salt: jax.Array) -> State:
            return self.member.init(cfg, seed, salt)

        # A CPU takes one member at a time. So does replay that is built in host memory.
        platform = self.mesh.devices.flat[0].platform
        in_turn = (
            batched_qr_may_hang(platform)
            or cpu.use_cpu_path(platform)
            or offload.is_wanted(self.cfg.buffer, platform)
        )
        group = 1 if in_turn else self._group
        return self.over(init, options, None, jnp.asarray(salt, jnp.uint32), group=group)

    def advance(
        self, state: State, so_far: Metrics | None, options: Options, start: Any, stop: Any
    ) -> tuple[State, Metrics]:
        """Train, adding to the metrics `so_far`."""

        def span(cfg: RunConfig, seed: jax.Array, own: Any, start: Any, stop: Any) -> Any:
            state, metrics = own
            metrics = self.member.no_metrics(cfg, seed, state) if metrics is None else metrics
            return self.member.advance(cfg, seed, state, metrics, start, stop)

        bounds = (jnp.asarray(start, jnp.int32), jnp.asarray(stop, jnp.int32))
        return self.over(span, options, (state, so_far), *bounds)

    def finite(self, agent: Any, options: Options) -> jax.Array:
        return self.over(lambda cfg, seed, agent: is_finite(agent), options, agent)

    def no_metrics(self, state: State, options: Options) -> Metrics:
        """The metrics of no epochs: all zeros."""
        return self.over(self.member.no_metrics, options, state)


def _first(tree: Any) -> Any:
    return jax.tree.map(lambda x: x[0], tree)
