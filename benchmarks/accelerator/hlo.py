"""Counting launches, waits and bytes in the text of a compiled program.

A launch is an operation that starts a kernel or a transfer. A wait is each test of a loop whose
trip count is not known, and each conditional: the host must then read a value from the device.
Bytes are those of each launch's results; of an update in place, only the part that changes.
"""

import math
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

_FREE = {
    *("add-dependency", "after-all", "bitcast", "constant", "get-tuple-element"),
    *("opt-barrier", "parameter", "tuple"),
}
_COLLECTIVE = re.compile(r"all-(reduce|gather|to-all)|reduce-scatter|collective-|^(send|recv)$")
_HEADER = re.compile(r"(ENTRY )?%?([\w.-]+) .*\{$")
_OPERATION = re.compile(r"\s+(?:ROOT )?%?([\w.-]+) = (.*?) ([a-z][\w-]*)\((.*)")


class Operation(NamedTuple):
    name: str
    shape: str
    kind: str
    rest: str  # operands and attributes

    def called(self, *roles: str) -> list[str]:
        found = re.findall(rf"\b(?:{'|'.join(roles)})=(\{{[^}}]*\}}|%?[\w.-]+)", self.rest)
        return re.findall(r"[\w.-]+", " ".join(found))

    @property
    def operands(self) -> list[str]:
        return re.findall(r"%([\w.-]+)", self.rest.partition(")")[0])

    @property
    def trips(self) -> int | None:
        found = re.search(r"known_trip_count\W+n\W+(\d+)", self.rest)
        return int(found[1]) if found else None

    @property
    def written(self) -> str:
        """The shape of its results. One that starts some work lists its operands before them."""
        starts = self.kind.endswith("-start")
        return re.sub(r"^\(\(.*?\), ", "(", self.shape) if starts else self.shape

    @property
    def sizes(self) -> list[int]:
        """The number of elements in each result."""
        shapes = re.findall(r"\w\[([\d,]*)\]", self.shape)
        return [math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes]


class Cost(NamedTuple):
    launches: float = 0
    waits: float = 0
    written: float = 0  # bytes

    def as_json(self) -> dict[str, float]:
        mib = self.written / 2**20
        return {"launches": round(self.launches), "waits": round(self.waits), "written_mib": mib}

    def times(self, count: float) -> "Cost":
        return Cost(*(count * x for x in self))


def _bytes(shape: str) -> list[int]:
    """Of each array in a shape."""
    return [
        math.prod(map(int, re.findall(r"\d+", sizes))) * max(int(bits or 8) // 8, 1)
        for bits, sizes in re.findall(r"\b[a-z]+(\d*)\w*\[([\d,]*)\]", shape)
    ]


def total(*costs: Cost) -> Cost:
    return Cost(*map(sum, zip(Cost(), *costs, strict=True)))


class Program:
    def __init__(self, text: str, trips: Callable[[list[Operation]], float] = lambda _: 1) -> None:
        """`trips` says from its body how often, on average, a loop of unknown length goes round."""
        self._trips = trips
        self.computations: dict[str, list[Operation]] = {}
        for line in text.splitlines():
            if header := _HEADER.match(line):
                current = self.computations[header[2]] = []
                if header[1]:
                    self.entry = header[2]
            elif operation := _OPERATION.match(line):
                current.append(Operation(*operation.groups()))

    def operations(self, *names: str) -> Iterator[Operation]:
        """Those of some computations and of all that they call, but not the insides of fusions."""
        for name in names or [self.entry]:
            for operation in self.computations[name]:
                yield operation
                if inner := _inner(operation):
                    yield from self.operations(*inner)

    def cost(self, *names: str) -> Cost:
        """Of running each computation once."""
        return total(*(self._cost(x) for name in names for x in self.computations[name]))

    def _cost(self, operation: Operation) -> Cost:
        if operation.kind == "while":
            if operation.trips is not None:
                return self.trip(operation).times(operation.trips)
            last_test = total(self.cost(*operation.called("condition")), Cost(waits=1))
            trips = self._trips(self.computations[operation.called("body")[0]])
            return total(self.trip(operation).times(trips), last_test)
        if operation.kind == "conditional":  # its dearest branch
            return total(max(map(self.cost, _inner(operation))), Cost(waits=1))
        if operation.kind == "call":
            return self.cost(*_inner(operation))
        if operation.kind in _FREE or operation.kind.endswith("-done"):
            return Cost()
        return Cost(1, 0, self._written(operation))

    def _written(self, operation: Operation) -> int:
        sizes = _bytes(operation.written)
        if operation.kind == "custom-call" and re.search(r"[su]8\[\d+\]\S*\)$", operation.shape):
            return sum(sizes[:-1])  # the last is a library's workspace
        if operation.kind not in ("fusion", "fusion-start"):
            return sum(sizes)
        inside = {x.name: x for x in self.computations[operation.called("calls")[0]]}

        def changed(result: Operation) -> int:
            if result.kind in ("tuple", "bitcast"):
                return sum(changed(inside[name]) for name in result.operands)
            place = {"dynamic-update-slice": 1, "scatter": -1}.get(result.kind)
            return sum(_bytes((result if place is None else inside[result.operands[place]]).shape))

        return changed(next(reversed(inside.values())))

    def trip(self, loop: Operation) -> Cost:
        """Of once round a loop. XLA does not run the test of one whose length it knows."""
        if loop.trips is not None:
            return self.cost(*loop.called("body"))
        return total(self.cost(*loop.called("body", "condition")), Cost(waits=1))

    def loop(self, trips: int | None) -> Operation:
        """The loop with the dearest body among those of this length; None is an unknown one."""
        found = (x for x in self.operations() if x.kind == "while" and x.trips == trips)
        return max(found, key=self.trip)

    def collectives(self) -> list[Operation]:
        everything = (x for operations in self.computations.values() for x in operations)
        return [x for x in everything if _COLLECTIVE.search(x.kind) and "-done" not in x.kind]

    def copies(self, shapes: set[str]) -> list[Operation]:
        """The operations that write a whole array with the size and type of one of `shapes`.

        Those that only change some rows in place do not count.
        """

        def signatures(shape: str) -> set[tuple[str, int]]:
            sizes = Operation("", shape, "", "").sizes
            return set(zip(re.findall(r"(\w+)\[", shape), sizes, strict=True))

        def is_in_place(operation: Operation) -> bool:
            inner = [x for name in operation.called("calls") for x in self.computations[name]]
            return any(x.kind in ("scatter", "dynamic-update-slice") for x in [operation, *inner])

        wanted = signatures(" ".join(shapes))
        return [
            x
            for x in self.operations()
            if not _inner(x) and self._cost(x).launches
            if signatures(x.written) & wanted and not is_in_place(x)
        ]


def _inner(operation: Operation) -> list[str]:
    roles = {
        "while": ("body", "condition"),
        "conditional": ("true_computation", "false_computation", "branch_computations"),
        "call": ("to_apply",),
    }
    return operation.called(*roles[operation.kind]) if operation.kind in roles else []
