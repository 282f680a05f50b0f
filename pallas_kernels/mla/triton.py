"""The indexer's scores and sparse MLA on Triton. Each row gathers its own keys, in their order."""

import functools

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.attention.inputs import KVContext
from pallas_kernels.attention.splits import BLOCK
from pallas_kernels.attention.tiled import Part
from pallas_kernels.attention.triton.keys import Keys, Reader
from pallas_kernels.attention.triton.softmax import Queries, Tile
from pallas_kernels.common import triton_parts as triton
from pallas_kernels.common.triton_parts import Ref
from pallas_kernels.matmul.tiled import dot
from pallas_kernels.mla import reference
from pallas_kernels.ragged import RaggedBatch


def _real_only(positions: jax.Array, batch: RaggedBatch) -> jax.Array:
    return jnp.where(batch.is_real[:, None], positions, -1)


def _scores(
    q: jax.Array,
    weights: jax.Array,
    keys: jax.Array,
    past: KVContext | None,
    batch: RaggedBatch,
    positions: jax.Array,
    *,
    interpret: bool,
) -> jax.Array:
    """See `reference._scores`. Every batch has the same tile, and so one order of heads."""
    rows, heads, width = q.shape
    piece = 0, triton.tile_size(width)

    def body(q: Ref, weights: Ref, keys: Keys, requests: Ref, positions: Ref, out: Ref) -> None:
        row = pl.program_id(0)
        columns = pl.ds(pl.program_id(1) * BLOCK, BLOCK)
        at = positions[row, columns]
        found = Reader(keys, requests[row], 0, row).read(at, at >= 0, "either", 0, piece)
        head = jnp.arange(triton.tile_size(heads))
        own = row * heads + head, head < heads
        dots = dot(triton.read(q, *own, *piece), found, transposed=True)
        # Unlike a maximum on Triton, this keeps a NaN.
        terms = triton.read(weights, *own, 0, 1) * jnp.where(dots < 0, 0, dots)
        out[row, columns] = jnp.where(own[1][:, None], terms, 0).sum(axis=0)

    return triton.launch(
        body,
        name="score",
        grid=(rows, positions.shape[1] // BLOCK),
        out=jax.ShapeDtypeStruct(positions.shape, jnp.float32),
        warps=4,
        large=False,
        interpret=interpret,
    )(
        q.reshape(-1, width),
        weights.astype(jnp.float32).reshape(-1, 1),
        Keys.of(keys[:, None, None], past, batch),
        batch.request,
        _real_only(positions, batch),
    )


def select_keys(*arguments: object, top_k: int, interpret: bool) -> jax.Array:
    """See `reference.select_keys`."""
    scores = functools.partial(_scores, interpret=interpret)
    return reference.select_keys(*arguments, top_k=top_k, scores=scores)  # type: ignore[arg-type]


def sparse_attention(
    q: jax.Array,
    keys: jax.Array,
    past: KVContext | None,
    plan: RaggedBatch,
    selected: jax.Array,
    *,
    scale: float,
    value_width: int,
    interpret: bool,
) -> jax.Array:
    """See `reference.sparse_attention`."""
    queries = Queries.of(q[:, None], plan, scale, value_width)
    size, _ = queries.tile(1)
    top_k = selected.shape[1]
    selected = jnp.pad(
        _real_only(selected, plan), ((0, 0), (0, -top_k % BLOCK)), constant_values=-1
    )

    def body(queries: Queries, keys: Keys, requests: Ref, selected: Ref, out: Ref) -> None:
        row = pl.program_id(1)
        tile = Tile(queries, Reader(keys, requests[row], 0, row), size, row, 1)

        def step(start: jax.Array, part: Part) -> Part:
            at = selected[row, pl.ds(start, tile.span)]
            return tile.add(part, at, at >= 0, (at >= 0)[None], "either")

        count = jnp.minimum(queries.last[row] + 1, top_k)
        tile.write(out, tile.loop(step, tile.empty(), 0, count, pipelined=False))

    shape = jax.ShapeDtypeStruct((len(queries.q), value_width), q.dtype)
    run = queries.launch(body, size, len(q), name="sparse", out=shape, interpret=interpret)
    out = run(queries, Keys.of(keys[:, None, None], past, plan), plan.request, selected)
    return jnp.where(plan.is_real[:, None, None], out.reshape(*q.shape[:2], -1), 0)
