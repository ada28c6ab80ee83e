"""How each of JAX's operations is done on every other row of its operands.

With alternate rows, and not a first and a second half, batches can be joined and cut in place.
"""

import math
from typing import Any, NamedTuple

SUM = -1  # in place of an axis: each lane has a term of the result
_ELEMENTWISE = {
    *("abs", "add", "add_any", "div", "integer_pow", "mul", "neg", "pow", "square", "sub"),
    *("and", "eq", "ge", "gt", "is_finite", "le", "lt", "ne", "not", "or", "select_n"),
    *("clamp", "floor", "max", "min", "round", "sign"),
    *("cos", "erf", "erfc", "exp", "expm1", "log", "log1p", "logistic", "rsqrt", "sin", "sqrt"),
    *("atanh", "one_minus_square", "tanh"),
    *("convert_element_type", "copy", "stop_gradient"),
}
_REDUCTIONS = {"argmax", "argmin", "reduce_and", "reduce_max", "reduce_min", "reduce_or"}
_MOVES = {
    *("broadcast_in_dim", "reshape", "squeeze", "transpose"),
    *("concatenate", "optimization_barrier", "stack"),
}


class Rule(NamedTuple):
    inputs: list[int | None]  # the axis along which each is halved; None if it is needed whole
    output: int  # that of all the results, or SUM
    params: dict[str, Any]  # those of the equation's that change


def rule_for(equation: Any, place: int, axis: int) -> Rule | None:
    """For an equation whose operand `place` is halved along `axis`. None if it must be whole."""
    name, params = equation.primitive.name, equation.params
    shapes = [x.aval.shape for x in equation.invars]

    if axis == SUM:  # XLA folds a gradient's transpose into its product, if no exchange parts them
        grows = equation.outvars[0].aval.size > sum(map(math.prod, shapes))
        is_linear = name == "add_any" or (name in _MOVES and not grows)
        return Rule([SUM] * len(shapes), SUM, {}) if is_linear else None

    def halved(sizes: Any, at: int = axis) -> tuple[int, ...]:
        return tuple(n // 2 if i == at else n for i, n in enumerate(sizes))

    def without(axes: Any) -> int:
        return axis - sum(other < axis for other in axes)

    if name in _ELEMENTWISE or (name == "optimization_barrier" and len(shapes) == 1):
        return Rule([axis if x and x[axis] > 1 else None for x in shapes], axis, {})
    match name:
        case "dot_general":
            return _product(params["dimension_numbers"], shapes, place, axis)
        case "reduce_sum":
            return Rule([axis], SUM if axis in params["axes"] else without(params["axes"]), {})
        case _ if name in _REDUCTIONS and axis not in params["axes"]:
            return Rule([axis], without(params["axes"]), {})
        case "squeeze":
            return Rule([axis], without(params["dimensions"]), {})
        case "transpose":
            return Rule([axis], params["permutation"].index(axis), {})
        case "broadcast_in_dim":
            new = params["broadcast_dimensions"][axis]
            return Rule([axis], new, {"shape": halved(params["shape"], new)})
        case "reshape" if params["dimensions"] is None:
            sizes, row = params["new_sizes"], math.prod(shapes[0][axis + 1 :])
            for new, size in enumerate(sizes):
                if size % 2 == 0 and math.prod(sizes[new + 1 :]) == row:
                    return Rule([axis], new, {"new_sizes": halved(sizes, new)})
        case "concatenate" if _are_even(*(x[axis] for x in shapes)):
            return Rule([axis] * len(shapes), axis, {})
        case "stack":
            return Rule([axis] * len(shapes), axis + (params["axis"] <= axis), {})
        case "split" | "unstack" if params["axis"] != axis:
            return Rule([axis], without([params["axis"]]) if name == "unstack" else axis, {})
        case "split" if _are_even(*params["sizes"]):
            return Rule([axis], axis, {"sizes": tuple(n // 2 for n in params["sizes"])})
        case "slice" if not params["strides"] or params["strides"][axis] == 1:
            ends = {key: params[key] for key in ("start_indices", "limit_indices")}
            if _are_even(*(x[axis] for x in ends.values())):
                return Rule([axis], axis, {key: halved(x) for key, x in ends.items()})
        case "pad":
            edges = list(params["padding_config"])
            before, after, between = edges[axis]
            if _are_even(before, after) and not between:
                edges[axis] = (before // 2, after // 2, 0)
                return Rule([axis, None], axis, {"padding_config": tuple(edges)})
    return None


def _are_even(*sizes: int) -> bool:
    return all(size % 2 == 0 for size in sizes)


def _product(numbers: Any, shapes: list[Any], place: int, axis: int) -> Rule:
    summed, batch = (list(map(list, axes)) for axes in numbers)
    if axis in summed[place]:
        return Rule([side[summed[place].index(axis)] for side in summed], SUM, {})
    if axis in batch[place]:
        return Rule(
            [side[batch[place].index(axis)] for side in batch], batch[place].index(axis), {}
        )
    free = [
        (side, i)
        for side in (0, 1)
        for i in range(len(shapes[side]))
        if i not in summed[side] + batch[side]
    ]
    inputs = [axis if side == place else None for side in (0, 1)]
    return Rule(inputs, len(batch[0]) + free.index((place, axis)), {})
