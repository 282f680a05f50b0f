"""The products in plain JAX. These define the answer."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.matmul.quantized import Quantized

type Weight = jax.Array | Quantized


def _product(x: jax.Array, weight: Weight) -> jax.Array:
    if isinstance(weight, Quantized):
        # Or XLA unpacks every matrix of the model before it starts on the first product.
        x, packed = jax.lax.optimization_barrier((x, weight))
        weight = packed.dequantize().astype(x.dtype)
    return jnp.einsum(
        "tk,nk->tn", x, weight, precision="highest", preferred_element_type=jnp.float32
    )


def matmul(
    x: jax.Array,
    weight: Weight,
    bias: jax.Array | None = None,
    *,
    out_dtype: DTypeLike | None = None,
) -> jax.Array:
    """x [rows, K] times weight [N, K], plus bias [N] -> [rows, N], summed in float32."""
    y = _product(x, weight)
    return (y if bias is None else y + bias).astype(out_dtype or x.dtype)


def gated_matmul(x: jax.Array, gate: Weight, up: Weight) -> jax.Array:
    """silu(x gate) * (x up), for x [rows, K] and weights [N, K] -> [rows, N]."""
    return (jax.nn.silu(_product(x, gate)) * _product(x, up)).astype(x.dtype)
