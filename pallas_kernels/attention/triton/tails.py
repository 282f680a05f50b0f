"""The second kernel of attention: it merges a query's parts, adds its tail, and normalizes.

A chunk's rows share their tails. A tree's node has its own, with its ancestors at their positions.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.attention.splits import BLOCK, body_blocks
from pallas_kernels.attention.tiled import Part, merge
from pallas_kernels.attention.tiles import tile_starts
from pallas_kernels.attention.triton.bodies import Bodies
from pallas_kernels.attention.triton.keys import Keys, Reader
from pallas_kernels.attention.triton.softmax import Queries, Tile
from pallas_kernels.common import triton_parts as triton
from pallas_kernels.common.triton_parts import Ref
from pallas_kernels.ragged import RaggedBatch, row_owners, starts_of


class _Items(NamedTuple):
    """Each is int32 [items]. An item is a node, or one of the first kernel's tiles of a chunk."""

    request: jax.Array
    row: jax.Array
    filled: jax.Array
    offset: jax.Array  # Of its first row in that tile.
    first_part: jax.Array
    end_part: jax.Array


def _items(batch: RaggedBatch, bodies: Bodies) -> _Items:
    tokens = bodies.tokens
    requests = len(batch.lengths)
    most = min(batch.rows, requests * max(batch.nodes, pl.cdiv(batch.longest_chunk, tokens)))
    step = jnp.where(batch.is_tree, 1, tokens)
    starts = starts_of(-(-batch.sizes // step))
    request = row_owners(starts, most)
    real = jnp.arange(most) < starts[-1]
    offset = (jnp.arange(most) - starts[request]) * step[request]
    tile = tile_starts(batch, tokens)[request] + offset // tokens
    filled = jnp.minimum(batch.sizes[request] - offset, step[request])
    parts = (jnp.take(bodies.item_starts, tile + i, mode="clip") for i in (0, 1))
    items = request, batch.starts[request] + offset, filled, offset % tokens, *parts
    return _Items(*(jnp.where(real, x, 0) for x in items))


def add_tails(
    queries: Queries,
    keys: Keys,
    batch: RaggedBatch,
    bodies: Bodies,
    sinks: jax.Array | None,
    interpret: bool,
) -> jax.Array:
    """float32 [rows * heads * group, value width]. Padding rows may hold anything."""
    size, _ = queries.tile(min(bodies.tokens, max(batch.longest_chunk, 1)))
    each = bodies.tokens * queries.group

    def body(items: Any, queries: Queries, keys: Keys, parts: Any, sinks: Ref, out: Ref) -> None:
        item = _Items(*(ref[pl.program_id(1)] for ref in items))
        head = pl.program_id(2)
        reader = Reader(keys, item.request, head, item.row)
        tile = Tile(queries, reader, size, item.row, item.filled)
        empty = tile.empty()

        def add_part(number: jax.Array, total: Part) -> Part:
            rows = (number * queries.heads + head) * each + item.offset * queries.group
            widths = 1, 1, empty.out.shape[1]
            found = (
                triton.read(ref, rows + tile.places, tile.real, 0, width)
                for ref, width in zip(parts, widths, strict=True)
            )
            return merge(total, Part(*found))

        total = jax.lax.fori_loop(item.first_part, item.end_part, add_part, empty)
        first = jnp.maximum(body_blocks(queries.last[item.row]) * BLOCK, queries.oldest[item.row])
        end = jnp.where(item.filled > 0, queries.last[item.row] + item.filled, 0)
        seen = jnp.maximum(tile.tail, tile.oldest), tile.last + 1
        total = merge(total, tile.walk(empty, first, end, "either", seen))
        if sinks is not None:
            total = merge(total, Part.sink(sinks[tile.heads][:, None], empty.out.shape[1]))
        tile.write(out, total)

    items = _items(batch, bodies)
    out = jax.ShapeDtypeStruct((len(queries.q), queries.value_width), jnp.float32)
    run = queries.launch(body, size, len(items.row), name="tails", out=out, interpret=interpret)
    return run(items, queries, keys, bodies.parts, sinks)
