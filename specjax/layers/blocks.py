"""The layers of a decoder. They hold weights only, and work on flat rows of tokens.

A matrix may be an array or quantized: the kernels dispatch on its type.
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from pallas_kernels import Branches, Kernels, Past, Rotary
from specjax.layers.parallel import EVERYWHERE, Rank, on_parts
from specjax.layers.sharding import spec_of, weight


def pad_rows(kernels: Kernels, x: jax.Array) -> jax.Array:
    """[batch, tokens, ...] -> [rows, ...], with as many rows as the kernels take."""
    x = x.reshape(-1, *x.shape[2:])
    return jnp.pad(x, [(0, kernels.padded_rows(len(x)) - len(x))] + [(0, 0)] * (x.ndim - 1))


def unpad_rows(x: jax.Array, batch: int, tokens: int) -> jax.Array:
    """[rows, ...] -> [batch, tokens, the rest]"""
    return x[: batch * tokens].reshape(batch, tokens, -1)


class AddNorm(nnx.Module):
    """Adds a layer's output to the residual stream, and normalizes the sum for the next."""

    def __init__(self, width: int, eps: float, dtype: DTypeLike) -> None:
        self.scale = weight(dtype, embed=width)
        self.eps = eps

    def __call__(
        self, kernels: Kernels, x: jax.Array, residual: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        return kernels.add_norm(x, residual, self.scale[...], eps=self.eps)


def normalize(kernels: Kernels, norm: AddNorm, x: jax.Array) -> jax.Array:
    return norm(kernels, x, jnp.zeros_like(x))[0]


class GatedMlp(nnx.Module):
    def __init__(self, width: int, inner: int, dtype: DTypeLike) -> None:
        self.gate = weight(dtype, mlp=inner, embed=width)
        self.up = weight(dtype, mlp=inner, embed=width)
        self.down = weight(dtype, embed=width, mlp=inner)

    def __call__(self, kernels: Kernels, x: jax.Array, real_rows: int | None = None) -> jax.Array:
        """Called like `MixtureOfExperts`. Here padding rows cost nothing, so all rows run."""
        return on_parts(
            kernels, lambda self, rank, x: rank.total(self.part(rank.kernels, x)), self, x
        )

    def part(self, kernels: Kernels, x: jax.Array) -> jax.Array:
        inner = kernels.gated_matmul(x, self.gate.get_value(), self.up.get_value())
        return kernels.matmul(inner, self.down.get_value())


def _optional(param: nnx.Param | None) -> jax.Array | None:
    return None if param is None else param[...]


class Attention(nnx.Module):
    """Grouped-query attention.

    `qkv` holds, for each KV head in turn, its queries, its key and its value. Cutting it between
    KV heads therefore gives each device whole groups. With more devices than KV heads, each gets
    some of a group's queries and a copy of its key and value.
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
        for param in (self.qkv, self.qkv_bias):
            if param is not None:
                param.set_metadata(kv_heads=kv_heads, head_dim=head_dim)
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
        in_pool, in_layer = spec_of((None, None, None, "heads")), spec_of((None, None, "heads"))
        specs = (
            EVERYWHERE,
            EVERYWHERE,
            past and Past(in_pool, EVERYWHERE, EVERYWHERE, EVERYWHERE),  # type: ignore[arg-type]
            branches and Branches(EVERYWHERE, in_layer),  # type: ignore[arg-type]
        )
        given = self, x, cos_sin, past, branches
        return on_parts(
            kernels, Attention._part, *given, in_specs=specs, out_specs=(EVERYWHERE, in_layer)
        )

    def _part(
        self,
        rank: Rank,
        x: jax.Array,
        cos_sin: tuple[jax.Array, jax.Array],
        past: Past | None,
        branches: Branches | None,
    ) -> tuple[jax.Array, jax.Array]:
        kernels, kv_heads = rank.kernels, max(1, self.kv_heads // rank.count)
        qkv = kernels.matmul(x, self.qkv.get_value(), _optional(self.qkv_bias))
        norms = _optional(self.q_norm), _optional(self.k_norm)
        rotary = Rotary(*cos_sin, *norms, self.eps, _optional(self.cache_scales))
        mixed, kv = kernels.attention(qkv, rotary, past, branches, kv_heads=kv_heads)
        bias = rank.first_only(_optional(self.out_bias))
        return rank.total(kernels.matmul(mixed, self.out.get_value(), bias)), kv
