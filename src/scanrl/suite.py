"""What a suite's file in `envs/` imports. `envs/__init__.py` says what such a file defines.

Most suites need only `Adapter`, `Spaces`, `Leaf`, `TimeStep` and `Outcome`. The rest reads spaces,
sets parameters, draws a task, and serves environments that Python steps.
"""

from scanrl._core.env.adapter import Adapter, DeclaringAdapter, Outcome, Task, TimeStep
from scanrl._core.env.info import expanded, flat, matches
from scanrl._core.env.spaces import (
    MASK_KEY,
    Bounds,
    Leaf,
    Spaces,
    box_spaces,
    kind_of,
    leaves_of,
    legal,
    plain,
    spaces_for,
)
from scanrl._core.errors import InputError, describe, import_extra, log, suggest
from scanrl._core.options.settings import MAX_INT32, NO_LIMIT, EnvConfig, Range
from scanrl._speed.members import for_whole_batch
from scanrl._speed.tracing import Once
from scanrl._tasks.drawing import Canvas, Page, Scene
from scanrl._tasks.parameters import (
    argument_names,
    as_annotated,
    as_mask,
    assigned,
    changing,
    construct,
    converted_params,
    derived_names,
    fields_of,
    replaced,
    replaced_values,
    traceable_fields,
    unpacked,
)
from scanrl._tasks.python.snapshots import Baseline
from scanrl._tasks.python.task import (
    OwnGenerators,
    PythonAdapter,
    Trial,
    borrowed_generators,
    flattened,
    seed_generators,
)
from scanrl._tasks.ranges import Span, refuse_idle, spans_of

__all__ = [
    "MASK_KEY",
    "MAX_INT32",
    "NO_LIMIT",
    "Adapter",
    "Baseline",
    "Bounds",
    "Canvas",
    "DeclaringAdapter",
    "EnvConfig",
    "InputError",
    "Leaf",
    "Once",
    "Outcome",
    "OwnGenerators",
    "Page",
    "PythonAdapter",
    "Range",
    "Scene",
    "Spaces",
    "Span",
    "Task",
    "TimeStep",
    "Trial",
    "argument_names",
    "as_annotated",
    "as_mask",
    "assigned",
    "borrowed_generators",
    "box_spaces",
    "changing",
    "construct",
    "converted_params",
    "derived_names",
    "describe",
    "expanded",
    "fields_of",
    "flat",
    "flattened",
    "for_whole_batch",
    "import_extra",
    "kind_of",
    "leaves_of",
    "legal",
    "log",
    "matches",
    "plain",
    "refuse_idle",
    "replaced",
    "replaced_values",
    "seed_generators",
    "spaces_for",
    "spans_of",
    "suggest",
    "traceable_fields",
    "unpacked",
]
