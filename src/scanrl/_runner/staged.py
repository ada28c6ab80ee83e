"""An epoch as several programs in turn, so that an edit has only one of them compiled again."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from scanrl._core.algorithm.contract import Metrics, State, accumulate
from scanrl._core.algorithm.population import Options
from scanrl._core.env.env import EnvState, is_python
from scanrl._core.options.settings import RunConfig
from scanrl._core.replay import offload
from scanrl._core.training.member import cleared, training_key
from scanrl._core.training.timetable import epochs_per_row
from scanrl._core.trees import is_finite
from scanrl._runner.executor import Executor
from scanrl._runner.programs import INT, Carry, Programs, placed
from scanrl._speed import cpu
from scanrl._speed.stages import Stage, cuts_of, stages_of, work_in
from scanrl._speed.tracing import Dataflow, Value, strong
from scanrl._tasks.project.loading import entry_of, shipped_algorithms

# Operations that an epoch runs. Starting a program takes up to a millisecond, which a long epoch
# does not notice. Nor does a brief run on a CPU, whose rows end a program at every epoch anyway.
# But the budget then chooses the programs, which is worth it only for a file that is being edited.
_LONG = 200_000
_NOT_TINY = 20_000
# An accelerator needs so many times the work. On an H100, stages cost up to 30% of the speed of PPO
# on a physics task whose epoch takes 6 ms.
_FASTER = 10


class Staged(Programs):
    """`Programs` that cut an epoch into stages, but only where that costs no speed."""

    def _start_training(self) -> None:
        stages = self._plan()
        names = [*("collect", "prepare")[: len(stages) - 1], "train"]
        self._stages, self._handed_bytes = dict(zip(names, stages, strict=False)), 0
        if not stages:
            return super()._start_training()
        executor, spread = self._executor, self._executor.spread
        axes = executor.slots, executor.mesh.devices.shape[1]

        def like(value: Value) -> Any:
            one = self._flow.like(value)
            return placed(jax.ShapeDtypeStruct(axes + one.shape, one.dtype), spread)

        for name, stage in reversed(self._stages.items()):  # the last is the likeliest to be new
            given = [*map(like, stage.spent)], [*map(like, stage.kept)], self.shapes.options
            self._start(name, partial(self._run, stage), spread, *given, INT, INT, consumes=True)
            for x in map(like, stage.makes):
                self._handed_bytes += math.prod(spread.shard_shape(x.shape)) * x.dtype.itemsize

    def _plan(self) -> list[Stage]:
        executor, cfg = self._executor, self._executor.cfg
        platform = executor.devices[0].platform
        if self._workflow or self._is_debugging or jax.config.values["jax_disable_jit"]:
            return []
        # A program that calls Python is never cached, and groups take turns to stay in the cache.
        if is_python(executor.env) or executor.takes_turns:
            return []
        if offload.is_wanted(cfg.buffer, platform):
            return []

        def epoch(own: Any, cfg: RunConfig, key: jax.Array, index: Any, ends_row: Any) -> Any:
            state, new = executor.member.one_epoch(cfg, own[0], key, index)
            metrics = accumulate(own[1], new)
            return (State(*state), cleared(metrics, ends_row)), (metrics, is_finite(state[0]))

        def trace(cfg: RunConfig, seed: jax.Array, own: Any) -> None:
            self._flow = Dataflow(epoch, own, cfg, training_key(seed), jnp.int32(0), jnp.int32(0))

        own = _own(self.shapes)
        jax.eval_shape(partial(executor.over, trace), self.shapes.options, own)
        flow, is_brief = self._flow, cpu.use_cpu_path(platform) and epochs_per_row(cfg) == 1
        least = _NOT_TINY if is_brief and _is_edited(executor.algorithm) else _LONG
        least *= 1 if platform == "cpu" else _FASTER
        if flow.has_effects or work_in(flow.operations).run < least:
            return []
        if not (cuts := cuts_of(flow, _observations(own))):
            return []
        state, key = flow.inputs[: len(jax.tree.leaves(own))], flow.inputs[-3]
        # A CPU's cores start the programs too, so there a third would slow training.
        return stages_of(flow, cuts[-1:] if cpu.use_cpu_path(platform) else cuts, state, key)

    def _run(
        self, stage: Stage, executor: Executor, spent: Any, kept: Any, options: Options, *when: Any
    ) -> list[jax.Array]:
        def run(cfg: RunConfig, seed: jax.Array, arrays: Any, *when: Any) -> list[jax.Array]:
            flow, others = self._flow, jax.tree.leaves((cfg, training_key(seed), when))
            given = dict(zip(flow.inputs[-len(others) :], others, strict=True))
            given |= zip([*stage.spent, *stage.kept], arrays, strict=True)
            return strong(flow.run(self._results(stage), given))

        return executor.over(run, options, [*spent, *kept], *when)

    def _results(self, stage: Stage) -> list[Value]:
        return [*(self._flow.outputs[place] for place in stage.finishes), *stage.makes]

    def scratch_bytes(self, on_host: bool = False) -> int:
        """With what passes between stages: one epoch's, and that of the next, which is queued."""
        return super().scratch_bytes(on_host) + (0 if on_host else 2 * self._handed_bytes)

    def train(
        self, carry: Carry, start: int, stop: int, ends_row: bool
    ) -> tuple[Carry, tuple[Metrics, jax.Array]]:
        if not self._stages:
            return super().train(carry, start, stop, ends_row)
        if start == stop:  # a resume that has only a row to write
            ended, out = partial(self._ended, self._executor), (self._layout, self._executor.spread)
            return jax.jit(ended, out_shardings=out, donate_argnums=0)(carry, ends_row)
        flow = self._flow
        outputs = dict(enumerate(jax.tree.leaves(_own(carry))))
        count = len(outputs)
        for epoch in range(start, stop):
            when = np.int32(epoch), np.int32(ends_row and epoch + 1 == stop)
            values = {flow.inputs[place]: outputs[place] for place in range(count)}
            before = outputs.get(len(flow.outputs) - 1)
            for name, stage in self._stages.items():
                given = ([values[x] for x in part] for part in (stage.spent, stage.kept))
                results = self.call(name, *given, carry.options, *when)
                outputs |= zip(stage.finishes, results, strict=False)
                values = dict(zip(self._results(stage), results, strict=True)) | values
            jax.block_until_ready(before)  # the last epoch, or rollouts would pile up in the queue
        leaves = [outputs[place] for place in range(len(outputs))]
        (state, metrics), row = jax.tree.unflatten(jax.tree.structure(flow.result), leaves)
        return carry._replace(agent=state.agent, worker=state.worker, metrics=metrics), row


def _is_edited(algorithm: Any) -> bool:
    """By its text, so that a run's stored copy counts as the file that it was."""
    source = entry_of(Path(algorithm.__file__)).source
    return all(source != path.read_bytes() for path in shipped_algorithms().values())


def _own(carry: Carry) -> tuple[State, Metrics]:
    """The part that an epoch changes."""
    return State(carry.agent, carry.worker), carry.metrics


def _observations(tree: Any) -> list[int]:
    """The places among a tree's arrays of the environments' observations."""
    places = jax.tree.unflatten(jax.tree.structure(tree), range(len(jax.tree.leaves(tree))))
    nodes = jax.tree.leaves(places, is_leaf=lambda node: isinstance(node, EnvState))
    return jax.tree.leaves([node.obs for node in nodes if isinstance(node, EnvState)])
