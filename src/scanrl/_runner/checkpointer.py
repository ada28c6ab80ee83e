"""Whether to write a checkpoint now, and what goes into it beside the arrays."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from scanrl._core.algorithm.contract import DATA, Metrics
from scanrl._core.errors import ScanrlError, log
from scanrl._runner import hosts
from scanrl._runner.executor import Executor
from scanrl._runner.programs import Carry
from scanrl._runner.recorder import Recorder
from scanrl._runner.store import checkpoints

_UNEVALUATED = "unevaluated"  # in a checkpoint's summary: its last row is still to be written


class Checkpointer:
    """Saves each epoch once.

    A checkpoint may be saved before its epoch has been evaluated, and a resume then evaluates
    first. If that epoch is the run's last, it is saved again after the evaluation.
    """

    def __init__(self, folder: Path, executor: Executor, recorder: Recorder) -> None:
        self._folder, self._writer, self._recorder = folder, checkpoints.Writer(folder), recorder
        self._is_split, self._last = executor.mesh.shape[DATA] > 1, executor.cfg.epochs
        self._steps_per_epoch = executor.cfg.steps_per_epoch
        self.epoch: int = recorder.summary["epoch"]  # of the newest checkpoint
        self.is_unevaluated: bool = recorder.summary.pop(_UNEVALUATED, False)

    def save_new(self, epoch: int, carry: Carry, envs: Callable[[], Any]) -> None:
        """For a start that `init` alone would not give again."""
        self._write(epoch, carry, envs, None)

    def save(
        self, epoch: int, carry: Carry, envs: Callable[[], Any], unlogged: Metrics | None
    ) -> None:
        """`envs` gives what Python environments remember. `unlogged` is a row not yet evaluated."""
        if epoch == self.epoch:
            if not (self.is_unevaluated and not unlogged and epoch == self._last):
                return
            self.wait()
            hosts.together(lambda: checkpoints.set_aside(self._folder, epoch))
        self._write(epoch, carry, envs, unlogged)

    def keep(self, epoch: int, carry: Carry) -> None:
        """Save the agents for good: a checkpoint that has only what their policies need."""
        notes = {"summary": {"epoch": epoch, "steps": epoch * self._steps_per_epoch}}
        with self._recorder.timed("save_s"):
            tree = {"agent": carry.agent, "options": carry.options}
            self._writer.save(f"{checkpoints.KEPT}/{epoch}", tree, notes)

    def wait(self) -> None:
        """Until the newest checkpoint is on the disk."""
        with self._recorder.timed("save_s"):
            self._writer.wait()

    def _write(
        self, epoch: int, carry: Carry, envs: Callable[[], Any], unlogged: Metrics | None
    ) -> None:
        with self._recorder.timed("save_s"):
            if self._is_split and not _agree(carry.agent):
                raise ScanrlError(
                    "a member's devices no longer hold the same agent, so it was not saved. In "
                    "the algorithm file, pass gradients and statistics through scanrl.device_mean."
                )
            self._recorder.reached(epoch)
            notes = hosts.together(self._recorder.notes)
            if unlogged:
                carry = carry._replace(metrics=unlogged)
                notes["summary"] = notes.get("summary", {}) | {_UNEVALUATED: True}
            self._writer.save(epoch, carry, notes, envs())
        self.epoch, self.is_unevaluated = epoch, bool(unlogged)
        log.debug(f"saving epoch {epoch}")


@jax.jit
def _agree(agent: Any) -> jax.Array:
    def same(x: jax.Array) -> jax.Array:
        return ((x == x[:, :1]) | (x != x)).all()

    return jnp.array([same(x) for x in jax.tree.leaves(agent)], bool).all()
