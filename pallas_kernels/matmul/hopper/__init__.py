"""The products on Hopper. A weight's type chooses the kernel."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.matmul.hopper import dense, widening
from pallas_kernels.matmul.hopper.dense import padded_rows
from pallas_kernels.matmul.hopper.packed import Packed, prepare
from pallas_kernels.matmul.hopper.windows import Windows
from pallas_kernels.matmul.quantized import Quantized

__all__ = ["gated_matmul", "matmul", "padded_rows", "prepare"]

type Weight = jax.Array | Quantized | Packed


def _product(x: jax.Array, weights: Sequence[Weight], *rest: Any) -> jax.Array:
    ready = [prepare(w, x.dtype) if isinstance(w, Quantized) else w for w in weights]
    product: Callable[..., jax.Array] = (
        widening.product if isinstance(ready[0], Packed) else dense.product
    )
    return product(x, ready, *rest)


def _layout(weight: Weight) -> object:
    return jax.tree.structure(weight), [x.dtype for x in jax.tree.leaves(weight)]


def _gated(gate: jax.Array, up: jax.Array) -> jax.Array:
    return gate * up / (1 + jnp.exp(-gate))


@functools.partial(jax.jit, static_argnames=("out_dtype", "interpret"))
def matmul(
    x: jax.Array,
    weight: Weight,
    bias: jax.Array | None = None,
    *,
    out_dtype: DTypeLike | None = None,
    windows: Windows | None = None,
    interpret: bool = False,
) -> jax.Array:
    """See `reference.matmul`. A `Quantized` that wasn't prepared is repacked at every call."""
    return _product(x, [weight], bias, lambda y: y, out_dtype or x.dtype, interpret, windows)


@functools.partial(jax.jit, static_argnames="interpret")
def gated_matmul(
    x: jax.Array,
    gate: Weight,
    up: Weight,
    *,
    windows: Windows | None = None,
    interpret: bool = False,
) -> jax.Array:
    """See `reference.gated_matmul`."""
    if _layout(gate) == _layout(up) and getattr(gate, "columns", None) is None:
        return _product(x, [gate, up], None, _gated, x.dtype, interpret, windows)
    apart = (
        matmul(x, w, out_dtype=jnp.float32, windows=windows, interpret=interpret)
        for w in (gate, up)
    )
    return _gated(*apart).astype(x.dtype)
