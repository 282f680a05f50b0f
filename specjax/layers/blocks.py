"""The layers of a decoder. They hold weights only, and work on flat rows of tokens.

A matrix may be an array or quantized: the kernels dispatch on its type.
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from pallas_kernels import Branches, Kernels, Past, Rotary
from specjax.layers.sharding import weight


class AddNorm(nnx.Module):
    """Adds a layer's output to the residual stream, and normalizes the sum for the next."""

    def __init__(self, width: int, eps: float, dtype: DTypeLike) -> None:
        self.scale = weight(dtype, embed=width)
        self.eps = eps

    def __call__(
        self, kernels: Kernels, x: jax.Array, residual: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        return kernels.add_norm(x, residual, self.scale[...], eps=self.eps)


class GatedMlp(nnx.Module):
    def __init__(self, width: int, inner: int, dtype: DTypeLike) -> None:
        self.gate = weight(dtype, mlp=inner, embed=width)
        self.up = weight(dtype, mlp=inner, embed=width)
        self.down = weight(dtype, embed=width, mlp=inner)

    def __call__(self, kernels: Kernels, x: jax.Array) -> jax.Array:
        inner = kernels.gated_matmul(x, self.gate.get_value(), self.up.get_value())
        return kernels.matmul(inner, self.down.get_value())


def _optional(param: nnx.Param | None) -> jax.Array | None:
    return None if param is None else param[...]


class Attention(nnx.Module):
    """Grouped-query attention.

    `qkv` holds, for each KV head in turn, its queries, its key and its value. Cutting it between
    KV heads therefore gives each device whole groups.
    """

    def __init__(
        self,
        width: int,
        heads: int,
        kv_heads: int,
        head_dim: int,
        dtype: DTypeLike,
        *,
        qkv_bias: bool,
        out_bias: bool,
        head_norm_eps: float | None,
        fp8_cache: bool = False,
        input_width: int | None = None,
    ) -> None:
        rows, normed = (heads + 2 * kv_heads) * head_dim, head_norm_eps is not None
        self.qkv = weight(dtype, heads=rows, embed=input_width or width)
        self.qkv_bias = weight(dtype, heads=rows) if qkv_bias else None
        self.q_norm = weight(dtype, head_dim=head_dim) if normed else None
        self.k_norm = weight(dtype, head_dim=head_dim) if normed else None
        self.out = weight(dtype, embed=width, heads=heads * head_dim)
        self.out_bias = weight(dtype, embed=width) if out_bias else None
        self.cache_scales = weight(jnp.float32, key_value=2) if fp8_cache else None
        self.kv_heads, self.eps = kv_heads, head_norm_eps or 0.0

    def __call__(
        self,
        kernels: Kernels,
        x: jax.Array,
        cos_sin: tuple[jax.Array, jax.Array],
        past: Past | None,
        branches: Branches | None,
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the output, and the new keys and values."""
        qkv = kernels.matmul(x, self.qkv.get_value(), _optional(self.qkv_bias))
        norms = _optional(self.q_norm), _optional(self.k_norm)
        rotary = Rotary(*cos_sin, *norms, self.eps, _optional(self.cache_scales))
        mixed, kv = kernels.attention(qkv, rotary, past, branches, kv_heads=self.kv_heads)
        return kernels.matmul(mixed, self.out.get_value(), _optional(self.out_bias)), kv
