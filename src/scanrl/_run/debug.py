"""With `debug=true`: finding where training first made a NaN."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import checkify

from scanrl._core.contract import State
from scanrl._core.errors import ScanrlError
from scanrl._core.keys import Stream, key_for
from scanrl._core.trees import is_finite
from scanrl._core.tunable import with_options
from scanrl._run.executor import Executor
from scanrl._run.programs import Carry


def explain(executor: Executor, before: Carry, member: int, epochs: range) -> ScanrlError:
    """Run some epochs again for one member, with a check on every operation."""
    vague = f"debug: member {member} met a value that is not finite by epoch {epochs[-1]}."
    if executor.mesh.devices.shape[1] > 1 or jax.process_count() > 1:
        return ScanrlError(f"{vague} Run it on one device to see the line that made it.")
    cfg = with_options(executor.cfg, {name: x[member] for name, x in before.options.items()})
    key = key_for(executor.seeds[member], Stream.TRAIN)
    state = jax.tree.map(lambda x: x[member, 0], State(before.agent, before.worker))
    checked = jax.jit(checkify.checkify(executor.one_epoch, checkify.nan_checks))
    for epoch in epochs:
        try:
            error, (state, metrics) = checked(cfg, state, key, jnp.int32(epoch))
        except (NotImplementedError, ValueError, TypeError) as unsupported:
            return ScanrlError(f"{vague} JAX cannot follow it further: {unsupported}")
        if what := _what_broke(state.agent, metrics):
            origin = _origin(error.get_exception())
            return ScanrlError(f"debug: in epoch {epoch} of member {member}, {what}. {origin}")
    return ScanrlError(vague)


def _what_broke(agent: Any, metrics: dict[str, Any]) -> str | None:
    if "nan_episodes" in metrics and metrics["nan_episodes"].value > 0:
        return "the environment gave a NaN or an infinity"
    for path, x in jax.tree.leaves_with_path(agent):
        if not is_finite(x):
            return f"agent{jax.tree_util.keystr(path)} stopped being finite"
    return None


def _origin(found: Any) -> str:
    if found is None:
        return "No operation made a NaN: a value overflowed, or was not finite to begin with."
    frames = [f for f in found.traceback_info.frames if "/jax/_src/" not in f.file_name]
    lines = [f"\n  {f.file_name}:{f.line_num} in {f.function_name}" for f in frames[:5]]
    return f"The first NaN came from `{found.prim}`, at:{''.join(lines)}"
