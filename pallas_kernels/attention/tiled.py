"""What the Triton and TPU kernels share: a softmax in base 2, and serving MLA too."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.attention.inputs import KVContext
from pallas_kernels.attention.splits import EMPTY_MAX
from pallas_kernels.matmul.tiled import dot
from pallas_kernels.ragged import RaggedBatch

LOG2_E = 1 / math.log(2)
SUM_WIDTH = 16  # Triton's narrowest matmul.

type _Dot = Callable[[jax.Array, jax.Array], jax.Array]


class Part(NamedTuple):
    """The softmax over some of the keys. Scores include log2(e)."""

    row_max: jax.Array  # [queries, 1], rounded up to an integer
    # [queries, SUM_WIDTH], all alike. A matmul sums the weights, since the order of a reduction
    # would follow the tile's shape.
    row_sum: jax.Array
    out: jax.Array  # [queries, value width], not normalized

    @staticmethod
    def empty(queries: int, value_width: int) -> "Part":
        widths = 1, SUM_WIDTH, value_width
        row_max, *sums = (jnp.zeros((queries, n), jnp.float32) for n in widths)
        return Part(row_max + EMPTY_MAX, *sums)

    @staticmethod
    def sink(logits: jax.Array, value_width: int) -> "Part":
        """The part of one score a query [queries, 1] that has no value."""
        scores = jnp.clip(logits, EMPTY_MAX, -EMPTY_MAX)
        row_max = jnp.ceil(scores)
        _, zeros, out = Part.empty(len(logits), value_width)
        return Part(row_max, zeros + jnp.exp2(scores - row_max), out)

    def add(self, scores: jax.Array, values: jax.Array, dot: _Dot = dot) -> "Part":
        """Takes scores [queries, keys]. A query whose scores are all -inf comes back unchanged."""
        row_max = jnp.maximum(self.row_max, jnp.ceil(scores.max(axis=1, keepdims=True)))
        weights = jnp.exp2(scores - row_max).astype(values.dtype)
        rescale = _power_of_two(self.row_max - row_max)
        ones = jnp.ones((len(values), SUM_WIDTH), values.dtype)
        row_sum = self.row_sum * rescale + dot(weights, ones)
        return Part(row_max, row_sum, self.out * rescale + dot(weights, values))


def _power_of_two(exponent: jax.Array) -> jax.Array:
    """Exact, for an integer up to 0. It is 0 below the normal numbers."""
    biased = jnp.maximum(exponent, -127).astype(jnp.int32) + 127
    return jax.lax.bitcast_convert_type(biased << 23, jnp.float32)


def merge(first: Part, second: Part) -> Part:
    row_max = jnp.maximum(first.row_max, second.row_max)
    a, b = (_power_of_two(part.row_max - row_max) for part in (first, second))
    return Part(row_max, first.row_sum * a + second.row_sum * b, first.out * a + second.out * b)


def column(x: jax.Array) -> jax.Array:
    """[queries, n] whose columns are alike -> [queries, 1]"""
    return x.max(axis=1, keepdims=True)


def latent_attention(
    attend: Callable[..., jax.Array],
    q: jax.Array,
    keys: jax.Array,
    past: KVContext | None,
    plan: RaggedBatch,
    *,
    scale: float,
    value_width: int,
) -> jax.Array:
    """MLA is attention with one KV head, whose keys begin with its values."""
    keys = jnp.where(plan.is_real[:, None], keys, 0)  # `attend` needs finite values in every row.
    out = attend(q[:, None], keys[:, None, None], past, plan, None, scale, value_width)
    return out[:, 0].astype(q.dtype)
