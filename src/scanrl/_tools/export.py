"""`scanrl export`: the greedy policy as one file, for `jax.export` or in ONNX."""

import argparse
import os
import sys
from functools import partial
from pathlib import Path
from typing import Any

import jax

from scanrl._core.errors import ScanrlError, describe, import_extra
from scanrl._runner.policy.policy import Greedy
from scanrl._runner.store.outputs import check_not_input
from scanrl._tools.analysis.tables import emit, printable, write_file
from scanrl._tools.arguments import add_policy_arguments, open_run, sound_member
from scanrl._tools.description import description
from scanrl._tools.team_export import greedy_of

PLATFORMS = ("cpu", "cuda", "tpu")
_OTHER_FORMATS = (
    ".pt .pth .pt2 .pte .ptl .ts .torch .torchscript .jit .tflite .lite .litert .pb .pbtxt .tf"
    " .savedmodel .h5 .hdf5 .keras .ort .engine .trt .plan .mlmodel .mlpackage .coreml .xml .rknn"
    " .safetensors .gguf .ckpt .msgpack .npy .npz .pkl .pickle .joblib .mat .mlir .json .yaml"
    " .zip .gz .tar"
)
_SYMBOLIC = "The batch size is symbolic here: use x.shape[0], not len(x), and do not branch on it."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_policy_arguments(parser)
    parser.add_argument(
        "--out", type=Path, required=True, metavar="FILE",
        help="the file to write: ONNX if its name ends in .onnx, and otherwise one for jax.export",
    )  # fmt: skip
    parser.add_argument("--role", help="of a team: only this role's policy, in its own spaces")


def run(args: argparse.Namespace) -> int:
    out = args.out.expanduser()
    if is_onnx := out.name.lower().endswith(".onnx"):
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime reads it on import
        for module in ("onnx", "onnxruntime"):
            import_extra(module, "onnx")
    saved = open_run(args)
    check_not_input("--out", out, [saved.path])
    index = saved.index(args.member)
    cfg, agent = sound_member(saved, index, args.checkpoint)
    greedy = greedy_of(saved, cfg, agent, args.role)
    export = partial(_for_onnx, description(saved, greedy)) if is_onnx else _for_jax
    data, inputs, usage = export(greedy, agent, Path(saved.algorithm.__file__))
    write_file(out, data)
    lines = [f"Member {index}. Use: {usage}"]
    for name, shapes in inputs.items():
        text = jax.tree.map(lambda x: f"{x.dtype}[{', '.join(map(str, x.shape))}]", shapes)
        lines.append(f"  {name}: {text}")
    if out.suffix.lower() in _OTHER_FORMATS.split():
        lines.append(
            f"warning: {out.name} is a jax.export file, which readers of {out.suffix} files cannot "
            "open. For runtimes other than JAX, end the name in .onnx."
        )
    print(*map(printable, lines), sep="\n", file=sys.stderr)
    emit(printable(str(out)))
    return 0


def _for_jax(greedy: Greedy, agent: Any, source: Path) -> tuple[bytes, dict[str, Any], str]:
    """The file, the shapes of its inputs by name, and how to call it."""
    is_recurrent = "memory" in greedy.inputs

    def policy(*arguments: Any) -> Any:
        action, memory = greedy(agent, *arguments)
        return (action, memory) if is_recurrent else action

    try:
        exported = jax.export.export(jax.jit(policy), platforms=PLATFORMS)(*greedy.inputs.values())
        data = bytes(exported.serialize())
    except Exception as error:
        raise ScanrlError(
            f"{source}: act() cannot be exported. {describe(error, source)}\n{_SYMBOLIC}"
        ) from error
    call = f"jax.export.deserialize(data).call({', '.join(greedy.inputs)})"
    return data, greedy.inputs, f"{'action, memory' if is_recurrent else 'action'} = {call}"


def _for_onnx(
    about: dict[str, Any], greedy: Greedy, agent: Any, source: Path
) -> tuple[bytes, dict[str, Any], str]:
    from scanrl._tools.onnx.file import Disagrees, onnx_file
    from scanrl._tools.onnx.graph import Unsupported

    failure = f"{source}: act() cannot be exported to ONNX."
    instead = "or export for JAX, with a name that ends in .jax."
    try:
        data, inputs, outputs = onnx_file(greedy, agent, str(source), about)
    except Unsupported as error:
        raise ScanrlError(
            f"{failure} The converter cannot write {error}. Do without that in act(), {instead}"
        ) from error
    except Disagrees as error:
        raise ScanrlError(
            f"{failure} The file was tried and not written, as {error}. Look in act() for "
            f"overflow or for a result that rounding can change, {instead}"
        ) from error
    except Exception as error:
        raise ScanrlError(f"{failure} {describe(error, source)}\n{_SYMBOLIC}") from error
    call = "onnxruntime.InferenceSession(file).run(None, inputs), with these inputs by name:"
    return data, inputs, f"[{', '.join(outputs)}] = {call}"
