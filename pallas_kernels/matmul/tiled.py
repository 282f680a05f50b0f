"""Matmuls for the TPU and Triton back ends. Each supplies a packing of codes, and one kernel.

That kernel dequantizes tiles of a weight as it multiplies, and serves MoE as well.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.matmul import activations
from pallas_kernels.matmul.gating import SWIGLU, Activation
from pallas_kernels.matmul.quantized import Kind, Quantized
from pallas_kernels.moe.reference import Biases
from pallas_kernels.moe.tiles import into_tiles, weighted_sum

UNIT = 128  # K is padded to a multiple of this.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Words:
    """A `Quantized` with its codes in 32-bit words. The back end's `pack` gives the layout."""

    kind: Kind = dataclasses.field(metadata={"static": True})
    group: int = dataclasses.field(metadata={"static": True})  # It divides UNIT.
    shape: tuple[int, int] = dataclasses.field(metadata={"static": True})
    fp8_activations: bool = dataclasses.field(metadata={"static": True})
    words: Any
    scales: Any  # None if a row has only one, which is then part of its gain.
    zeros: Any  # None stands for 8.
    gains: Any  # float32 [N]
    columns: Any


type Weight = jax.Array | Quantized | Words


@dataclasses.dataclass(frozen=True)
class Routing:
    """For a grouped matmul: each tile of rows takes one of `count` stacked matrices."""

    count: int
    matrices: jax.Array  # int32 [tiles]: -1 for a tile whose result may be anything
    rows: jax.Array | None  # int32 [tiles, size]: rows of x to gather, or None if x is sorted


def dot(a: jax.Array, b: jax.Array, *, transposed: bool = False) -> jax.Array:
    """In a kernel: a @ b, or a @ b.T, summed in float32."""
    axes = ((1,), (int(transposed),)), ((), ())
    precision = "highest" if a.dtype == jnp.float32 else None
    return jax.lax.dot_general(a, b, axes, precision, preferred_element_type=jnp.float32)


def gated(activation: Activation, *sums: jax.Array) -> jax.Array:
    """One sum as it is, or the activation of two."""
    return sums[0] if len(sums) == 1 else activation(*sums)


def _in_units(weight: Quantized) -> Words:
    """Here the arrays are only padded and regrouped: `words` are still the bytes of `codes`."""
    n, k = weight.shape
    whole_rows = weight.group >= k
    padded = k + -k % UNIT
    if not whole_rows and weight.group % 16:
        raise ValueError(f"only the reference kernels take groups of {weight.group} columns")
    group = UNIT if whole_rows else math.gcd(UNIT, weight.group)

    def regrouped(x: jax.Array) -> jax.Array:
        return x[:, jnp.minimum(jnp.arange(0, padded, group), k - 1) // weight.group]

    gains = jnp.ones(n, jnp.float32) if weight.gains is None else weight.gains
    return Words(
        kind=weight.kind,
        group=group,
        shape=weight.shape,
        fp8_activations=weight.fp8_activations,
        words=jnp.pad(weight.codes, ((0, 0), (0, (padded - k) * weight.codes.shape[1] // k))),
        scales=None if whole_rows else regrouped(weight.scales),
        zeros=None if weight.zeros is None else regrouped(weight.zeros),
        gains=gains * weight.scales[:, 0].astype(jnp.float32) if whole_rows else gains,
        columns=weight.columns,
    )


def _input_for(weight: jax.Array | Words, x: jax.Array) -> jax.Array:
    """FP8 activations are rounded here and then multiplied in 16 bits, like the weights."""
    if not isinstance(weight, Words):
        return x
    if weight.columns is not None:
        x = x[:, weight.columns]
    if weight.fp8_activations:
        x = activations.rounded(x.astype(jnp.float32)).astype(x.dtype)
    return x


def _input_form(weight: jax.Array | Words) -> object:
    """Equal for weights that take the same input."""
    if not isinstance(weight, Words):
        return False
    return weight.fp8_activations if weight.columns is None else object()


@dataclasses.dataclass(frozen=True)
class Matmuls:
    """The operations of `Kernels`, which their references document."""

    pack: Callable[[Words], Words]
    # (x, one or two weights, a `Routing` or None, the result's type, an `Activation`, and perhaps
    # a bias for each weight) -> `gated` of the matmuls
    kernel: Callable[..., jax.Array]

    @functools.partial(jax.jit, static_argnames=("self", "dtype"))
    def prepare(self, weight: Quantized, dtype: DTypeLike) -> Words:
        return self.pack(_in_units(weight))

    def _matmul(
        self,
        x: jax.Array,
        weights: list[Weight],
        routing: Routing | None,
        dtype: DTypeLike,
        activation: Activation = SWIGLU,
        biases: Sequence[jax.Array] = (),
    ) -> jax.Array:
        ready: list[Any] = [
            self.prepare(w, x.dtype) if isinstance(w, Quantized) else w for w in weights
        ]
        if len(set(map(_input_form, ready))) == 1:
            return self.kernel(_input_for(ready[0], x), ready, routing, dtype, activation, biases)
        apart = (
            self.kernel(_input_for(w, x), [w], routing, jnp.float32, activation, biases[i : i + 1])
            for i, w in enumerate(ready)
        )
        return gated(activation, *apart).astype(dtype)

    @functools.partial(jax.jit, static_argnames=("self", "out_dtype"))
    def matmul(
        self,
        x: jax.Array,
        weight: Weight,
        bias: jax.Array | None = None,
        *,
        out_dtype: DTypeLike | None = None,
    ) -> jax.Array:
        biases = [] if bias is None else [bias.astype(jnp.float32)]
        return self._matmul(x, [weight], None, out_dtype or x.dtype, biases=biases)

    @functools.partial(jax.jit, static_argnames=("self", "activation"))
    def gated_matmul(
        self, x: jax.Array, gate: Weight, up: Weight, *, activation: Activation = SWIGLU
    ) -> jax.Array:
        return self._matmul(x, [gate, up], None, x.dtype, activation)

    @functools.partial(jax.jit, static_argnames=("self", "count", "activation"))
    def experts(
        self,
        x: jax.Array,
        chosen: jax.Array,
        shares: jax.Array,
        gate: Weight,
        up: Weight,
        down: Weight,
        biases: Biases | None = None,
        *,
        count: int,
        activation: Activation = SWIGLU,
    ) -> jax.Array:
        size = next((size for size in (16, 32) if chosen.size <= size * count), 64)
        tiles = into_tiles(chosen, count, size)
        offsets = [bias.astype(jnp.float32) for bias in biases or ()]
        gathered, in_order = (Routing(count, tiles.experts, rows) for rows in (tiles.rows, None))
        inner = self._matmul(x, [gate, up], gathered, x.dtype, activation, offsets[:2])
        outputs = self._matmul(inner, [down], in_order, x.dtype, biases=offsets[2:])
        return weighted_sum(outputs, tiles.places, shares)

    @functools.partial(jax.jit, static_argnames="self")
    def head_matmul(self, x: jax.Array, weight: jax.Array) -> jax.Array:
        """Each head is an expert that takes all the rows."""
        rows, heads, k = x.shape
        size = next((size for size in (16, 32) if rows <= size), 64)
        by_head = jnp.pad(x.swapaxes(0, 1), ((0, 0), (0, -rows % size), (0, 0)))
        routing = Routing(heads, jnp.arange(heads).repeat(by_head.shape[1] // size), None)
        out = self._matmul(by_head.reshape(-1, k), [weight.reshape(-1, k)], routing, x.dtype)
        return out.reshape(*by_head.shape[:2], -1)[:, :rows].swapaxes(0, 1)
