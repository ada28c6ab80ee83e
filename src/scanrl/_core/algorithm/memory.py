"""Layers that remember, over sequences in which episodes end.

Shapes: T steps, N sequences, F inputs, H features, M numbers in one layer's memory.
"""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

from scanrl._core.errors import InputError
from scanrl._speed import attention, recurrence

Unrolled = tuple[Array, Array, Array | None]
# Adam moves a weight by about the learning rate in a step. Attention that is to single out one lag
# needs a bias of 5 or more, which would take thousands of steps at a scale of 1.
_LAG_SCALE = 10.0
_LEAST = {"features": 1, "layers": 1, "window": 2, "heads": 1}


class Memory(nn.Module):
    """The base of every memory. What it remembers is a row of `size` floats, which start as zeros.

    A subclass describes one layer: its `cell`, and its `layer_size` if that is not `features`.
    It computes in float32, whatever `train.precision` is.
    """

    features: int
    layers: int = 1

    def __post_init__(self) -> None:
        for name, least in _LEAST.items():
            if (value := getattr(self, name, least)) < least:
                raise InputError(f"{type(self).__name__}: {name} is {value}. Give {least} or more.")
        super().__post_init__()

    @property
    def layer_size(self) -> int:
        return self.features

    @property
    def size(self) -> int:
        return self.layers * self.layer_size

    @property
    def reach(self) -> int | None:
        """How many earlier steps an output can depend on, or None if there is no limit."""
        return None

    def __call__(self, memory: Array, x: Array, done: Array) -> Array:
        """The outputs of `unroll`."""
        return self.unroll(memory, x, done)[0]

    @nn.compact
    def unroll(self, memory: Array, x: Array, done: Array, next_x: Array | None = None) -> Unrolled:
        """Read a sequence. For a team, N may be two axes, of which `done` needs only the first.

        Args:
            memory: [N, size], from before the first step.
            x: [T, N, F].
            done: [T, N], whether each step ended its episode. The next one begins with zeros.
            next_x: [T, N, F], what followed each step in its own episode, even if that ended.

        Returns:
            The outputs [T, N, H]; the memory after the last step, cleared if that was `done`; and
            the output for each of `next_x`, or None. `next_x` leaves no trace in the other two.
        """
        self._check_shapes(memory, x, done, next_x)
        lead = x.shape[:-1]

        def rows(x: Array) -> Array:
            return x.reshape(lead[0], -1, x.shape[-1]).astype(jnp.float32)

        done = jnp.expand_dims(done, tuple(range(done.ndim, len(lead))))
        done = jnp.broadcast_to(done, lead).reshape(lead[0], -1)
        x, next_x = rows(x), None if next_x is None else rows(next_x)
        memories = jnp.split(memory.reshape(-1, self.size), self.layers, axis=1)
        x, memories[0], next_x = self.layer(memories[0], x, done, next_x)
        for index in range(1, self.layers):
            above = self.clone(layers=1, parent=self, name=f"layer_{index}")
            out, memories[index], next_out = above.unroll(memories[index], x, done, next_x)
            x = self.joined(x, out)
            next_x = None if next_x is None or next_out is None else self.joined(next_x, next_out)
        last = jnp.where(done[-1, :, None], 0.0, jnp.concatenate(memories, axis=1))
        next_out = None if next_x is None else next_x.reshape(*lead, -1)
        return x.reshape(*lead, -1), last.reshape(memory.shape), next_out

    @nn.nowrap
    def _check_shapes(self, memory: Array, x: Array, done: Array, next_x: Array | None) -> None:
        name, lead = type(self).__name__, x.shape[:-1]
        if len(lead) < 2:
            raise InputError(f"{name}: x has shape {x.shape}. Give [T, N, F], with T = 1 to act.")
        wanted = {
            "memory": (memory, (*lead[1:], self.size)),
            "done": (done, lead[: max(2, len(getattr(done, "shape", ())))]),
            "next_x": (x if next_x is None else next_x, x.shape),
        }
        for part, (given, shape) in wanted.items():
            if (found := getattr(given, "shape", None)) != shape:
                raise InputError(f"{name}: {part} has shape {found}. For this x, give {shape}.")

    def cell(self, memory: Array, x: Array) -> tuple[Array, Array]:
        """One step of one layer: from [N, M] and [N, F] to the memory and the output [N, H]."""
        raise NotImplementedError(f"{type(self).__name__} must define `cell` or `layer`.")

    def layer(self, memory: Array, x: Array, done: Array, next_x: Array | None) -> Unrolled:
        """`unroll` for one layer, which need not clear the last memory. This one loops `cell`."""

        def step(module: Memory, memory: Array, now: Any) -> tuple[Array, Any]:
            x, done, next_x = now
            cell = module.clone(parent=module, name="cell")._shared_cell
            memory, out = cell(memory, x)
            next_out = None if next_x is None else cell(memory, next_x)[1]
            return jnp.where(done[:, None], 0.0, memory), (out, next_out)

        loop = nn.scan(step, variable_broadcast="params", split_rngs={"params": False})
        memory, (out, next_out) = loop(self, memory, (x, done, next_x))
        return out, memory, next_out

    @nn.compact
    def _shared_cell(self, memory: Array, x: Array) -> tuple[Array, Array]:
        """Each call of a compact method finds the same weights."""
        return self.cell(memory, x)

    def joined(self, x: Array, out: Array) -> Array:
        """What a layer after the first passes on: by default, with a residual connection."""
        return x + out


class GRU(Memory):
    """flax's `GRUCell`, with the same parameters. A layer's output is its memory."""

    def layer(self, memory: Array, x: Array, done: Array, next_x: Array | None) -> Unrolled:
        by_input = [_Weights(self.features, name=name)(x) for name in ("ir", "iz", "in")]
        orthogonal = nn.initializers.orthogonal()
        reset, _ = _Weights(self.features, orthogonal, use_bias=False, name="hr")(memory)
        update, _ = _Weights(self.features, orthogonal, use_bias=False, name="hz")(memory)
        new, bias = _Weights(self.features, orthogonal, name="hn")(memory)
        kernels = [reset, update, new]

        out = recurrence.unroll(_gru_cell, kernels, bias, memory, _affine(x, by_input), done)
        if next_x is None:
            return out, out[-1], None
        products = recurrence.products_with(out, kernels)
        return out, out[-1], _gru_cell(out, products, bias, _affine(next_x, by_input))


class MinGRU(Memory):
    """Feng et al. (2024, arXiv:2410.01201): h_t = (1 - z_t) h_{t-1} + z_t h̃_t.

    The gate z and the candidate h̃ depend on the input alone, so all steps are computed at once.
    """

    def layer(self, memory: Array, x: Array, done: Array, next_x: Array | None) -> Unrolled:
        weights = [_Weights(self.features, name=name)(x) for name in ("gate", "candidate")]

        def kept_and_added(x: Array) -> tuple[Array, Array]:
            gate, candidate = _affine(x, weights)
            gate = nn.sigmoid(gate)
            return 1 - gate, gate * candidate

        out = recurrence.linear(*kept_and_added(x), memory, done)
        if next_x is None:
            return out, out[-1], None
        kept, added = kept_and_added(next_x)
        return out, out[-1], kept * out + added


class Transformer(Memory):
    """Pre-norm blocks in which a step attends to the last `window` steps of its episode.

    As in Transformer-XL (Dai et al., 2019, arXiv:1901.02860), a layer remembers its inputs, not
    their keys and values. Position is a learned bias for each head and lag.
    """

    window: int = 16  # with the present step
    heads: int = 4

    @property
    def layer_size(self) -> int:
        return (self.window - 1) * (self.features + 1)  # each input, and a 1 to say it is there

    @property
    def reach(self) -> int:
        return self.layers * (self.window - 1)

    def layer(self, memory: Array, x: Array, done: Array, next_x: Array | None) -> Unrolled:
        width, heads = self.features, self.heads
        depth = -(-width // heads)
        embed = _Weights(width, name="embed")(x) if x.shape[2] != width else None
        kernels = [
            _Weights(heads * depth, use_bias=False, name=name)(jnp.zeros(width))[0]
            for name in ("query", "key", "value")
        ]
        lags = self.param("lags", nn.initializers.zeros, (heads, self.window), jnp.float32)
        mix = _Weights(width, name="mix")(jnp.zeros(heads * depth))
        widen = _Weights(2 * width, name="widen")(jnp.zeros(width))
        narrow = _Weights(width, name="narrow")(jnp.zeros(2 * width))

        def embedded(x: Array) -> tuple[Array, Array]:
            x = _affine(x, [embed])[0] if embed else x
            return x.swapaxes(0, 1), _normalised(x).swapaxes(0, 1)  # [N, T, H]

        x, inputs = embedded(x)
        slots = memory.reshape(-1, self.window - 1, width + 1)
        past = jnp.concatenate([slots[..., :-1], inputs], axis=1)
        ends = done.T.astype(jnp.float32)
        episodes = jnp.concatenate([slots[..., -1], 1 + ends.cumsum(axis=1) - ends], axis=1)

        def block(x: Array, own: Array, after: bool) -> Array:
            values = attention.attend(own, past, episodes, kernels, _LAG_SCALE * lags, after)
            x = x + _affine(values, [mix])[0]
            x = x + _affine(nn.relu(_affine(_normalised(x), [widen])[0]), [narrow])[0]
            return x.swapaxes(0, 1)

        slots = jnp.concatenate([past, jnp.ones_like(past[..., :1])], axis=2)
        slots = jnp.where((episodes == episodes[:, -1:])[..., None], slots, 0.0)
        last = slots[:, 1 - self.window :].reshape(memory.shape)
        next_out = None if next_x is None else block(*embedded(next_x), after=True)
        return block(x, inputs, after=False), last, next_out

    def joined(self, x: Array, out: Array) -> Array:
        return out  # a block has its own residual connections


def _normalised(x: Array) -> Array:
    """RMSNorm, with no scale: the product that follows can learn that."""
    return x * lax.rsqrt(jnp.square(x).mean(axis=-1, keepdims=True) + 1e-6)


def _affine(x: Array, weights: Sequence[tuple[Array, Array]]) -> list[Array]:
    """x @ kernel + bias, for each of some kernels of one shape."""
    kernels, biases = zip(*weights, strict=True)
    products = recurrence.products_with(x, kernels)
    return [product + bias for product, bias in zip(products, biases, strict=True)]


def _gru_cell(memory: Array, products: Sequence[Array], bias: Array, x: Sequence[Array]) -> Array:
    """Cho et al. (2014, arXiv:1406.1078), with the reset gate after the product, as in flax."""
    reset = nn.sigmoid(x[0] + products[0])
    update = nn.sigmoid(x[1] + products[1])
    new = jnp.tanh(x[2] + reset * (products[2] + bias))
    return (1 - update) * new + update * memory


class _Weights(nn.Module):
    """The kernel and bias that `nn.Dense` would apply to `x`."""

    features: int
    kernel_init: nn.initializers.Initializer = nn.linear.default_kernel_init
    use_bias: bool = True

    @nn.compact
    def __call__(self, x: Array) -> tuple[Array, Any]:
        kernel = self.param("kernel", self.kernel_init, (x.shape[-1], self.features), jnp.float32)
        if not self.use_bias:
            return kernel, None
        return kernel, self.param("bias", nn.initializers.zeros, (self.features,), jnp.float32)
