"""The indexer's scores and sparse MLA on a TPU.

As in the reference, XLA gathers a run of keys for each row. A kernel then takes one row at a time.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.attention.inputs import KVContext
from pallas_kernels.attention.tiled import LOG2_E, Part
from pallas_kernels.common.tpu_parts import Interpret, map_kernel
from pallas_kernels.matmul.tiled import dot
from pallas_kernels.mla import reference
from pallas_kernels.ragged import RaggedBatch

_MOST_SCORED = 256  # Keys of one row, in one launch.


def _score_row(q: jax.Array, weights: jax.Array, keys: jax.Array) -> jax.Array:
    """q [heads, width], weights [heads, 1] and keys [n, width] -> [1, n]"""
    dots = dot(q, keys, transposed=True)
    return (weights * jnp.where(dots < 0, 0, dots)).sum(axis=0, keepdims=True)


def _scores(
    q: jax.Array,
    weights: jax.Array,
    keys: jax.Array,
    past: KVContext | None,
    batch: RaggedBatch,
    positions: jax.Array,
    *,
    interpret: Interpret,
) -> jax.Array:
    """See `reference._scores`."""
    read = reference.reader(keys, past, batch)

    def score(positions: jax.Array) -> jax.Array:
        rows = q, weights.astype(jnp.float32)[..., None], read(positions).astype(q.dtype)
        return map_kernel(_score_row, rows, name="score", interpret=interpret)[:, 0]

    return reference.by_runs(score, positions, math.gcd(positions.shape[1], _MOST_SCORED))


def select_keys(*arguments: Any, top_k: int, interpret: Interpret) -> jax.Array:
    """See `reference.select_keys`."""
    scores = functools.partial(_scores, interpret=interpret)
    return reference.select_keys(*arguments, top_k=top_k, scores=scores)


def _attend(
    q: jax.Array,
    read: Callable[[jax.Array], jax.Array],
    positions_of: Callable[[jax.Array], jax.Array],
    steps: jax.Array | int,
    scale: float,
    value_width: int,
    *,
    interpret: Interpret,
) -> jax.Array:
    """See `reference._attend`."""
    rows, heads, _ = q.shape

    def add_run(part: Part, q: jax.Array, keys: jax.Array, positions: jax.Array) -> Part:
        scores = dot(q, keys, transposed=True) * (scale * LOG2_E)
        seen = jnp.broadcast_to(positions, scores.shape) >= 0
        return part.add(jnp.where(seen, scores, -jnp.inf), keys[:, :value_width])

    def step(index: jax.Array, part: Part) -> Part:
        positions = positions_of(index)
        each = part, q, read(positions).astype(q.dtype), positions[:, None]
        return map_kernel(add_run, each, name="sparse", interpret=interpret)

    empty = jax.tree.map(
        lambda x: x.reshape(rows, heads, -1), Part.empty(rows * heads, value_width)
    )
    total = jax.lax.fori_loop(0, steps, step, empty)
    return (total.out / total.row_sum[..., :1]).astype(q.dtype)


def sparse_attention(
    *arguments: Any, scale: float, value_width: int, interpret: Interpret
) -> jax.Array:
    """See `reference.sparse_attention`."""
    attend = functools.partial(_attend, interpret=interpret)
    return reference.sparse_attention(
        *arguments, scale=scale, value_width=value_width, attend=attend
    )
