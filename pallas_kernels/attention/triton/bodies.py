"""The first kernel of attention: the keys before each query's tail, which a tile's rows share.

While there is room for their results, each KV split gets a thread block. Otherwise each tile does,
and merges its splits as the second kernel would.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.attention.splits import (
    BLOCK,
    body_blocks,
    first_block,
    most_splits,
    split_index,
)
from pallas_kernels.attention.tiled import Part, column, merge
from pallas_kernels.attention.tiles import Tiles, longest
from pallas_kernels.attention.triton.keys import Keys, Reader, Source
from pallas_kernels.attention.triton.softmax import Queries, Tile
from pallas_kernels.common import triton_parts as triton
from pallas_kernels.common.triton_parts import Ref
from pallas_kernels.ragged import RaggedBatch, row_owners, starts_of

_PARTS_BYTES = 64 * 2**20
_MOST_BLOCKS = 4096  # Thread blocks. Even an idle one takes time.


class Bodies(NamedTuple):
    """A tile of `tokens` rows has the parts item_starts[tile] to item_starts[tile + 1]."""

    parts: Part  # Each is [items * heads * tokens * group, 1 or the value width].
    item_starts: jax.Array
    tokens: int


class _Items(NamedTuple):
    """Each is int32 [items]. An item takes some splits of a tile, within `first` to `end`."""

    request: jax.Array
    row: jax.Array
    filled: jax.Array
    first: jax.Array
    end: jax.Array
    split: jax.Array
    splits: jax.Array


def _items(
    queries: Queries, batch: RaggedBatch, tiles: Tiles, room: int
) -> tuple[_Items, jax.Array]:
    first = tiles.oldest.min(axis=1)
    blocks = jnp.where(tiles.filled > 0, body_blocks(queries.last[tiles.rows].max(axis=1)), 0)
    split = split_index(first // BLOCK)
    splits = jnp.where(first < blocks * BLOCK, split_index(blocks - 1) - split + 1, 0)
    in_parallel = splits.sum() <= room
    starts = starts_of(jnp.where(in_parallel, splits, jnp.minimum(splits, 1)))
    tile = row_owners(starts, room)
    number = jnp.arange(room)
    own = jnp.where(number < starts[-1], jnp.where(in_parallel, 1, splits[tile]), 0)
    of_tile = tiles.request, tiles.rows[:, 0], tiles.filled, first, blocks * BLOCK
    fields = [*(x[tile] for x in of_tile), split[tile] + number - starts[tile], own]
    return _Items(*fields), starts


def sum_bodies(queries: Queries, keys: Keys, batch: RaggedBatch, interpret: bool) -> Bodies:
    size, tokens = queries.tile(longest(batch))
    tiles = Tiles.of(batch, tokens)
    heads = queries.heads
    each = tokens * queries.group
    room = min(
        len(tiles.rows) * most_splits(keys.most_cached + longest(batch)),
        _PARTS_BYTES // (4 * heads * each * queries.value_width),
        _MOST_BLOCKS // (heads * pl.cdiv(queries.group, size)),
    )
    room = max(room, len(tiles.rows))

    def body(items: Any, queries: Queries, keys: Keys, *outs: Ref) -> None:
        number = pl.program_id(1)
        head = pl.program_id(2)
        item = _Items(*(ref[number] for ref in items))
        place = (number * heads + head) * each
        tile = Tile(queries, Reader(keys, item.request, head), size, item.row, item.filled)
        # Only a chunk's body reaches past the cache. Reading from one place alone is faster.
        ranges: list[tuple[Source, Any, Any]] = [("cached", 0, item.end)]
        if keys.pool is None:
            ranges = [("new", 0, item.end)]
        elif batch.longest_chunk:
            before = tile.reader.length // BLOCK * BLOCK
            after = pl.cdiv(tile.reader.length, BLOCK) * BLOCK
            ranges = [("cached", 0, before), ("either", before, after), ("new", after, item.end)]

        def add_split(split: jax.Array, total: Part) -> Part:
            first = jnp.maximum(first_block(split) * BLOCK, item.first)
            end = jnp.minimum(first_block(split + 1) * BLOCK, item.end)
            part = tile.empty()
            for source, low, high in ranges:
                within = jnp.maximum(first, low), jnp.minimum(end, high)
                part = tile.walk(part, *within, source, (tile.oldest, tile.tail))
            return merge(total, part)

        total = jax.lax.fori_loop(item.split, item.split + item.splits, add_split, tile.empty())
        total = total._replace(row_sum=column(total.row_sum))
        for out, value in zip(outs, total, strict=True):
            triton.write(out, place + tile.places, tile.real & (item.splits > 0), 0, value)

    items, starts = _items(queries, batch, tiles, room)
    out = [
        jax.ShapeDtypeStruct((room * heads * each, n), jnp.float32)
        for n in (1, 1, queries.value_width)
    ]
    run = queries.launch(body, size, room, name="attend", out=out, interpret=interpret)
    items = items._replace(filled=jnp.where(items.splits > 0, items.filled, 0))
    return Bodies(Part(*run(items, queries, keys)), starts, tokens)
