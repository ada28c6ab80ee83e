"""Cutting a traced epoch into stages, which can be compiled, and so cached, apart.

The cuts come after the environments' last step, and before the largest loop that follows it, which
in most algorithms is the updates'. An edit to a loss then leaves the earlier stages as they were.
"""

from collections.abc import Sequence
from typing import NamedTuple

from scanrl._speed.tracing import Dataflow, Operation, Value, Work, work_of

_LARGE = 100  # traced operations; fewer are not worth a program, nor a call's being opened


class Stage(NamedTuple):
    spent: list[Value]  # arrays of the state that it replaces, and that no later stage reads
    kept: list[Value]  # what else it reads, of the state and of what earlier stages made
    finishes: list[int]  # the places of the epoch's outputs that it gives, the successors first
    makes: list[Value]  # what else it gives, for later stages


def work_in(operations: Sequence[Operation]) -> Work:
    return work_of(x.equation for x in operations)


def cuts_of(flow: Dataflow, observations: Sequence[int]) -> list[int]:
    """Where to cut the operations, given the places among the outputs of the next observations."""
    flow.open_calls(lambda call: work_of([call]).written >= _LARGE)
    flow.drop_aliases()
    stepping = flow.needed_for(flow.outputs[place] for place in observations)
    if not stepping:
        return []
    stepped = 1 + next(i for i, x in enumerate(flow.operations) if x is stepping[-1])
    sizes = [work_in([x]).written for x in flow.operations[stepped:]]
    if max(sizes, default=0) < _LARGE:
        return []
    largest = stepped + sizes.index(max(sizes))
    return [stepped, largest] if sum(sizes[: largest - stepped]) >= _LARGE else [stepped]


def stages_of(flow: Dataflow, cuts: list[int], state: list[Value], key: Value) -> list[Stage]:
    """The first outputs are the next `state`. An array that the epoch leaves alone is in no stage.

    What follows from neither the state nor the key is computed again wherever it is needed. It
    then stays a constant, or stays the same for all the members under a `vmap`.
    """
    made_in = dict.fromkeys(state, -1)
    for index, (_, inputs, outputs) in enumerate(flow.operations):
        if any(x == key or x in made_in for x in inputs):
            made_in |= dict.fromkeys(outputs, sum(index >= cut for cut in cuts))

    def finished_in(place: int, value: Value) -> int | None:
        if place < len(state) and value == state[place]:
            return None
        is_early = place < len(state) and made_in.get(value, -1) >= 0
        return made_in[value] if is_early else len(cuts)

    ends = [finished_in(place, value) for place, value in enumerate(flow.outputs)]
    stages: list[Stage] = []
    read_later: set[Value] = set()
    for number in reversed(range(len(cuts) + 1)):
        places = [place for place, end in enumerate(ends) if end == number]
        freed = [i for i in places if i < len(state) and state[i] not in read_later]
        finished = [flow.outputs[place] for place in places]
        makes = sorted(x for x in read_later - set(finished) if made_in[x] == number)
        wanted, known = [*finished, *makes], {x for x, at in made_in.items() if at < number}
        used = {x for operation in flow.needed_for(wanted, known) for x in operation.inputs}
        reads, spent = known & {*used, *wanted}, [state[place] for place in freed]
        finishes = [*freed, *sorted(set(places) - set(freed))]
        stages.append(Stage(spent, sorted(reads - set(spent)), finishes, makes))
        read_later |= reads
    return stages[::-1]
