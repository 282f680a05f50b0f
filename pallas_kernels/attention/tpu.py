"""Paged attention on a TPU, in an order that depends on absolute positions alone.

A query has one online softmax. It starts from its sink, and takes blocks of 128 positions from
first to last. A block of which it sees nothing leaves it unchanged.

The flat batch is cut into tiles of rows, whatever their requests. A tile is *visited* once for
each request that it holds, with the other requests' rows masked. The grid's last axis takes the
visit's blocks, and ends with the longest visit. Beyond the end of a shorter one the index maps
repeat themselves, so Pallas copies nothing. The visits and the page table are prefetched into
scalar memory, where they steer the pipeline's copies.

Past the KV cache, a one-hot matmul moves uncommitted keys to their positions in the block: once
for all the rows of a chunk, and for each node of a tree with its own ancestors.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.attention.inputs import KVContext
from pallas_kernels.attention.tiled import LOG2_E, SUM_WIDTH, Part, column
from pallas_kernels.attention.tiles import key_starts, longest, uncommitted
from pallas_kernels.common.tpu_parts import LANES, SUBLANES, Interpret, Ref, fixed_dot, padded
from pallas_kernels.ragged import MAX_KEYS, RaggedBatch, row_owners, starts_of

_BLOCK = MAX_KEYS  # Positions in a step. One matmul can thus place all the keys of a tree.
_MOST_QUERIES = 256  # Of one KV head, in a tile.
_MOST_COLUMNS = 8 * LANES  # Of the keys of all the KV heads in a step.
_TABLE_ENTRIES = 2**16  # In one call: a quarter of scalar memory.
_HIDDEN = -(2**30)  # The position of a key that a node doesn't see.


class _Visit(NamedTuple):
    """Each is int32 [visits], or a scalar in the kernel."""

    tile: jax.Array
    first_row: jax.Array  # The request has the tile's rows from `first_row` to `end_row`.
    end_row: jax.Array
    oldest: jax.Array  # The first position that any of those sees.
    first_block: jax.Array  # They see keys in so many `steps` from this block on.
    steps: jax.Array
    table_row: jax.Array
    length: jax.Array
    is_tree: jax.Array
    first_key: jax.Array  # The request's, among those that `uncommitted` gives.

    def start(self, step: jax.Array) -> jax.Array:
        """The first position of a step's block."""
        return (self.first_block + jnp.minimum(step, self.steps - 1)) * _BLOCK

    def run(self, step: jax.Array) -> jax.Array:
        """The first of the `_BLOCK` uncommitted keys among which a step finds its own."""
        past_the_cache = jnp.maximum(self.start(step) - self.length, 0)
        return self.first_key + jnp.where(self.is_tree != 0, 0, past_the_cache)


class _Tiles(NamedTuple):
    """A tile has `tokens` rows. Their queries are padded to `size`."""

    q: Any  # [kv_heads, tiles, size, width]
    seen: Any  # int32 [tiles, size, 2]: the first and the last position that each query sees
    # int32 [tiles, tokens, 1, _BLOCK]: where a node sees each key of its tree, or None with no tree
    places: Any
    sinks: Any  # float32 [kv_heads, size, 1], with log2(e)


def _visits(
    batch: RaggedBatch, seen: jax.Array, requests: range, tokens: int
) -> tuple[_Visit, jax.Array]:
    """The visits of these requests, and how many are real. seen is [tiles, tokens, 2]."""
    starts = batch.starts[requests.start : requests.stop + 1]
    first_tile = starts[:-1] // tokens
    counts = jnp.where(jnp.diff(starts) > 0, pl.cdiv(starts[1:], tokens) - first_tile, 0)
    visit_starts = starts_of(counts)
    most = len(seen) + len(requests) - 1
    owner = row_owners(visit_starts, most)
    tile = first_tile[owner] + jnp.arange(most) - visit_starts[owner]
    first_row = jnp.maximum(starts[owner] - tile * tokens, 0)
    end_row = jnp.minimum(starts[owner + 1] - tile * tokens, tokens)
    own = (jnp.arange(tokens) >= first_row[:, None]) & (jnp.arange(tokens) < end_row[:, None])
    last = jnp.where(own, seen[tile, :, 1], 0).max(axis=1)
    oldest = jnp.where(own, seen[tile, :, 0], last[:, None]).min(axis=1)
    request = requests.start + owner
    of_request = (x[request] for x in (batch.lengths, batch.is_tree, key_starts(batch)))
    blocks = oldest // _BLOCK, last // _BLOCK - oldest // _BLOCK + 1
    visits = tile, first_row, end_row, oldest, *blocks, owner, *of_request
    real = jnp.arange(most) < visit_starts[-1]
    found = _Visit(*(jnp.where(real, x, 0) for x in visits))
    return found._replace(steps=jnp.maximum(found.steps, 1)), visit_starts[-1]


def _places(batch: RaggedBatch) -> jax.Array | None:
    """int32 [rows, 1, _BLOCK]. See `_Tiles`."""
    if batch.visible is None:
        return None
    visible = padded(batch.visible, 1, _BLOCK)
    positions = batch.lengths[batch.request, None] + jnp.cumsum(visible, axis=1) - 1
    return jnp.where(visible, positions, _HIDDEN)[:, None]


def attend(
    q: jax.Array,
    kv: jax.Array,
    past: KVContext | None,
    batch: RaggedBatch,
    sinks: jax.Array | None,
    scale: jax.Array | float,
    value_width: int,
    *,
    interpret: Interpret,
) -> jax.Array:
    """See `reference.attend`."""
    rows, kv_heads, group, width = q.shape
    if past is None:
        pool = jnp.zeros((1, 1, *kv.shape[1:3], _BLOCK, width), q.dtype)
        past = KVContext(pool, jnp.zeros(1, jnp.int32))
    width = past.pool.shape[5]
    # Twice a request's rows, so that few requests lie in two tiles and are visited twice.
    tokens = max(1, min(_MOST_QUERIES // group, 2 * longest(batch), rows))

    def in_tiles(x: jax.Array) -> jax.Array:
        return padded(x, 0, tokens).reshape(-1, tokens, *x.shape[1:])

    q = jnp.moveaxis(in_tiles(q), 2, 0).reshape(kv_heads, -1, tokens * group, q.shape[3])
    oldest = jnp.zeros(rows, jnp.int32) if batch.oldest is None else batch.oldest
    seen = in_tiles(jnp.stack([oldest, batch.positions], axis=1))
    logits = jnp.full(kv_heads * group, -jnp.inf) if sinks is None else sinks.astype(jnp.float32)
    tiles = _Tiles(
        padded(padded(q, 2, SUBLANES), 3, width),
        padded(seen.repeat(group, axis=1), 1, SUBLANES),
        jax.tree.map(in_tiles, _places(batch)),
        padded(jnp.tile(logits.reshape(kv_heads, group, 1) * LOG2_E, (1, tokens, 1)), 1, SUBLANES),
    )
    new = padded(padded(uncommitted(kv, past, batch).transpose(1, 2, 0, 3), 2, _BLOCK), 3, width)
    # A one-hot matmul would spread a NaN to every key, so the largest number stands in for it.
    new = jnp.where(jnp.isfinite(new), new, jnp.finfo(new.dtype).max)
    factor = jnp.full(1, scale * LOG2_E, jnp.float32)

    out = jnp.zeros((rows, kv_heads, group, value_width), jnp.float32)
    requests, max_pages = batch.page_table.shape
    at_once = max(1, _TABLE_ENTRIES // max_pages)
    for first in range(0, requests, at_once):
        some = range(requests)[first : first + at_once]
        table = batch.page_table[some.start : some.stop]
        visits, count = _visits(batch, seen, some, tokens)
        found = _call(visits, count, table, tiles, new, past, factor, group, value_width, interpret)
        found = found[:, :, : tokens * group].reshape(kv_heads, -1, group, value_width)
        written = batch.is_real & (batch.request >= some.start) & (batch.request < some.stop)
        out = jnp.where(written[:, None, None, None], found[:, :rows].swapaxes(0, 1), out)
    return out


def _iota(shape: tuple[int, ...], axis: int) -> jax.Array:
    return jax.lax.broadcasted_iota(jnp.int32, shape, axis)


def _widened(cached: jax.Array) -> jax.Array:
    if cached.dtype == jnp.uint8:
        cached = jax.lax.bitcast_convert_type(cached, jnp.float8_e4m3fn)
    return cached.astype(jnp.float32)


class _Step:
    """In the kernel: one block of one visit, for one KV head at a time."""

    def __init__(self, visit: _Visit, tiles: _Tiles, state: Part, scale: Ref, group: int) -> None:
        self.visit = visit
        self.start = visit.start(pl.program_id(2))
        self._run = visit.run(pl.program_id(2))
        self._tiles = tiles
        self._state = state
        self._scale = scale[0]
        self._group = group

    def owns(self, shape: tuple[int, ...], first_row: jax.Array, end_row: jax.Array) -> jax.Array:
        """bool [queries, n]: whether a query is one of these rows'."""
        query = _iota(shape, 0)
        return (query >= first_row * self._group) & (query < end_row * self._group)

    def cached(self, pieces: list[Ref], head: jax.Array) -> list[jax.Array]:
        """For each part, float32 [_BLOCK, width]. It is zero where the visit sees no cached key."""
        parts, _, size, width = pieces[0].shape
        positions = self.start + _iota((_BLOCK, width), 0)
        live = (positions >= self.visit.oldest) & (positions < self.visit.length)
        missing = _BLOCK - len(pieces) * size  # No request has that many pages.
        zeros = [jnp.zeros((missing, width), jnp.float32)] if missing else []
        found = (
            jnp.concatenate([*(_widened(piece[part, head]) for piece in pieces), *zeros])
            for part in range(parts)
        )
        # Mask with `where`, as a slot that the request doesn't see may hold NaN.
        return [jnp.where(live, x, 0) for x in found]

    def _run_keys(self, halves: list[Ref], head: jax.Array) -> list[jax.Array]:
        """For each part, the run's keys [_BLOCK, width]. Key i of the batch is at i % _BLOCK."""
        early, late = halves
        parts, _, *shape = early.shape
        is_early = _iota(tuple(shape), 0) >= jax.lax.rem(self._run, _BLOCK)
        found = (
            jnp.where(is_early, _widened(early[part, head]), _widened(late[part, head]))
            for part in range(parts)
        )
        return [x.astype(early.dtype) for x in found]

    def _one_hot(self, row: jax.Array) -> jax.Array:
        """[_BLOCK, _BLOCK]: for each position of the block, the key that `row` sees there."""
        visit = self.visit
        square = _BLOCK, _BLOCK
        places = visit.length + self._run - visit.first_key + _iota(square, 1)
        if self._tiles.places is not None:
            in_tree = jnp.broadcast_to(self._tiles.places[row], square)
            places = jnp.where(visit.is_tree != 0, in_tree, places)
        places = pltpu.roll(places, jax.lax.rem(self._run, _BLOCK), 1)
        is_there = places == self.start + _iota(square, 0)
        return jnp.where(is_there, 1.0, 0.0).astype(self._tiles.q.dtype)

    def with_uncommitted(
        self, cached: list[jax.Array], halves: list[Ref], head: jax.Array, row: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The block's keys and values as `row` sees them."""
        one_hot = self._one_hot(row)
        run = self._run_keys(halves, head)
        # One of the two terms is zero, so the sum is exact.
        found = [old + fixed_dot(one_hot, new) for old, new in zip(cached, run, strict=True)]
        is_broken = found[0] == float(jnp.finfo(one_hot.dtype).max)
        return jnp.where(is_broken, jnp.nan, found[0]), found[-1]

    def add(
        self, head: jax.Array, keys: jax.Array, values: jax.Array, rows: tuple[jax.Array, jax.Array]
    ) -> None:
        """Takes the block into the softmax of a range of rows."""
        q, limits, _, _ = self._tiles
        scores = fixed_dot(q[head], keys.astype(q.dtype), transposed=True) * self._scale
        positions = self.start + _iota(scores.shape, 1)
        seen = (positions >= limits[:, 0:1]) & (positions <= limits[:, 1:2])
        scores = jnp.where(seen & self.owns(scores.shape, *rows), scores, -jnp.inf)
        values = values[:, : self._state.out.shape[2]].astype(q.dtype)
        self.store(head, self.load(head).add(scores, values, fixed_dot))

    def load(self, head: jax.Array) -> Part:
        return Part(*(ref[head] for ref in self._state))

    def store(self, head: jax.Array, part: Part) -> None:
        for ref, value in zip(self._state, part, strict=True):
            ref[head] = value


def _body(
    visits: _Visit,
    _table: Ref,
    _layer: Ref,
    scale: Ref,
    tiles: _Tiles,
    new: list[Ref],
    pieces: list[Ref],
    out: Ref,
    *state: Ref,
    group: int,
) -> None:
    visit = _Visit(*(ref[pl.program_id(1)] for ref in visits))
    number = pl.program_id(2)
    step = _Step(visit, tiles, Part(*state), scale, group)
    is_cached = step.start + _BLOCK <= visit.length
    # In a block that isn't all cached, each node of a tree has keys of its own.
    together = jnp.where(is_cached | (visit.is_tree == 0), visit.end_row - visit.first_row, 1)

    def take_block(head: jax.Array) -> None:
        @pl.when(number == 0)
        def _() -> None:
            step.store(head, Part.sink(tiles.sinks[head], out.shape[2]))

        cached = step.cached(pieces, head)

        @pl.loop(visit.first_row, visit.end_row - together + 1)
        def _(row: jax.Array) -> None:
            keys, values = jax.lax.cond(
                is_cached,
                lambda: (cached[0], cached[-1]),
                lambda: step.with_uncommitted(cached, new, head, row),
            )
            step.add(head, keys, values, (row, row + together))

        @pl.when(number == visit.steps - 1)
        def _() -> None:
            total = step.load(head)
            result = total.out / column(total.row_sum)
            owned = step.owns(result.shape, visit.first_row, visit.end_row)
            out[head] = jnp.where(owned, result, out[head])

    pl.when(number < visit.steps)(lambda: pl.loop(0, out.shape[0])(take_block))


def _call(
    visits: _Visit,
    count: jax.Array,
    table: jax.Array,
    tiles: _Tiles,
    new: jax.Array,
    past: KVContext,
    scale: jax.Array,
    group: int,
    value_width: int,
    interpret: Interpret,
) -> jax.Array:
    """float32 [kv_heads, tiles, size, value_width]. Rows that no visit owns may hold anything."""
    kv_heads, _, size, width = tiles.q.shape
    parts = len(new)
    page_size = past.pool.shape[4]
    max_pages = table.shape[1]
    # A block is fetched in pieces, each of which lies in one page and is an operand of its own.
    piece = math.gcd(page_size, _BLOCK)
    pieces = min(_BLOCK, max_pages * page_size) // piece
    pool = past.pool.reshape(*past.pool.shape[:4], -1, piece, width)
    waste = pl.cdiv(8, piece)  # Memory has tiles of 8 rows.
    most_heads = max(1, _MOST_COLUMNS // (max(width, LANES) * waste))
    heads = max(n for n in range(1, most_heads + 1) if kv_heads % n == 0)

    def spec(shape: tuple[int | None, ...], place: Any) -> pl.BlockSpec:
        """`place` takes the block of heads, the visit, the step, the page table and the layer."""

        def index_map(head: Any, number: Any, step: Any, visits: Any, *scalars: Any) -> Any:
            return place(head, _Visit(*(x[number] for x in visits)), step, *scalars)

        return pl.BlockSpec(shape, index_map)

    def piece_at(i: int, head: Any, visit: _Visit, step: Any, table: Any, layer: Any) -> Any:
        position = jnp.minimum(visit.start(step) + i * piece, jnp.maximum(visit.length - 1, 0))
        page = table[visit.table_row * max_pages + jax.lax.div(position, page_size)]
        return layer[0], page, 0, head, jax.lax.div(jax.lax.rem(position, page_size), piece), 0, 0

    def half_at(i: int, head: Any, visit: _Visit, step: Any, *_: Any) -> Any:
        block = jax.lax.div(visit.run(step) + i * (_BLOCK - 1), _BLOCK)
        return 0, head, jnp.minimum(block, new.shape[2] // _BLOCK - 1), 0

    def of_queries(columns: int) -> pl.BlockSpec:
        return spec((heads, None, size, columns), lambda head, visit, *_: (head, visit.tile, 0, 0))

    def of_tile(x: jax.Array) -> pl.BlockSpec:
        return spec((None, *x.shape[1:]), lambda _, visit, *__: (visit.tile, *[0] * (x.ndim - 1)))

    of_places = jax.tree.map(of_tile, tiles.places)
    of_sinks = spec((heads, size, 1), lambda head, *_: (head, 0, 0))
    of_piece = None, None, parts, heads, None, piece, width
    return pl.pallas_call(
        functools.partial(_body, group=group),
        name="attend",
        out_shape=jax.ShapeDtypeStruct((*tiles.q.shape[:3], value_width), jnp.float32),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=3,
            grid=(kv_heads // heads, jnp.maximum(count, 1), visits.steps.max()),
            in_specs=[
                pl.BlockSpec(memory_space=pltpu.SMEM),
                _Tiles(of_queries(width), of_tile(tiles.seen), of_places, of_sinks),
                [
                    spec((parts, heads, _BLOCK, width), functools.partial(half_at, i))
                    for i in (0, 1)
                ],
                [spec(of_piece, functools.partial(piece_at, i)) for i in range(pieces)],
            ],
            out_specs=of_queries(value_width),
            scratch_shapes=[
                pltpu.VMEM((heads, size, n), jnp.float32) for n in (1, SUM_WIDTH, value_width)
            ],
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary", "arbitrary")
        ),
        interpret=interpret,
    )(visits, table.ravel(), past.layer, scale, tiles, [new] * 2, [pool] * pieces)
