"""A thread block's queries, and their online softmax over one run of keys after another."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.attention.splits import BLOCK, body_blocks
from pallas_kernels.attention.tiled import LOG2_E, Part, column
from pallas_kernels.attention.triton.keys import Reader, Source
from pallas_kernels.common import triton_parts as triton
from pallas_kernels.common.triton_parts import static
from pallas_kernels.matmul.tiled import dot
from pallas_kernels.ragged import RaggedBatch

_MOST_ACCUMULATORS = 64 * 128  # Of one part. A thread block holds two in registers.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Queries:
    """A kernel's argument."""

    q: Any  # [rows * heads * group, width]
    last: Any  # int32 [rows]: the last position that each row sees
    oldest: Any  # int32 [rows]: the first
    scale: Any  # float32 [1], with log2(e)
    heads: int = static()
    group: int = static()
    value_width: int = static()

    @staticmethod
    def of(q: jax.Array, batch: RaggedBatch, scale: Any, value_width: int) -> "Queries":
        """q is [rows, heads, group, width]."""
        _, heads, group, width = q.shape
        last = batch.positions
        oldest = jnp.zeros_like(last) if batch.oldest is None else batch.oldest
        factor = jnp.full(1, scale * LOG2_E, jnp.float32)
        return Queries(q.reshape(-1, width), last, oldest, factor, heads, group, value_width)

    @property
    def pieces(self) -> list[tuple[int, int]]:
        """Tiles are powers of two, so 576 columns go as 512 and 64. The first covers a value."""
        first = triton.tile_size(self.value_width)
        rest = self.q.shape[1] - first
        return [(0, first), *([(first, triton.tile_size(rest))] if rest > 0 else [])]

    def tile(self, rows: int) -> tuple[int, int]:
        """The queries of a thread block, and the rows that they cover, of at most `rows`.

        A row with more queries than that is cut into slices, each for one thread block.
        """
        most = min(128, _MOST_ACCUMULATORS // self.pieces[0][1])
        size = triton.tile_size(rows * self.group, most)
        return size, max(1, min(size // self.group, rows))

    def launch(
        self, body: Callable[..., None], size: int, items: int, **options: Any
    ) -> Callable[..., Any]:
        """The grid's axes are the slices, the items and the heads."""
        value_width = self.pieces[0][1]
        is_full = size * value_width >= _MOST_ACCUMULATORS
        grid = pl.cdiv(self.group, size), items, self.heads
        large = is_full or value_width > 256
        warps = 8 if is_full and size < 64 else 4  # Otherwise each warp has 16 queries or more.
        return triton.launch(body, grid=grid, warps=warps, large=large, **options)


class Tile:
    """In a kernel that `Queries.launch` runs: the queries of `filled` rows, from `row` on."""

    def __init__(self, queries: Queries, reader: Reader, size: int, row: Any, filled: Any) -> None:
        group = queries.group
        self.reader = reader
        self.places = pl.program_id(0) * size + jnp.arange(size)
        self.real = self.places < filled * group
        rows = row + jnp.where(self.real, self.places // group, 0)
        self.heads = pl.program_id(2) * group + self.places % group
        self.index = rows * queries.heads * group + self.heads  # In `Queries.q`.
        self.last = queries.last[rows][:, None]
        self.oldest = queries.oldest[rows][:, None]
        self.tail = body_blocks(self.last) * BLOCK  # Its first position.
        self._scale = queries.scale[0]
        self._pieces = queries.pieces
        self._q = [triton.read(queries.q, self.index, self.real, *x) for x in self._pieces]
        width = self._pieces[0][1]
        # The keys in a step. They divide a block, and depend on the model alone.
        self.span = 64 if width <= 128 else 32 if reader.keys.parts * width <= 512 else 16

    def empty(self) -> Part:
        return Part.empty(len(self.places), self._pieces[0][1])

    def add(self, part: Part, at: jax.Array, live: jax.Array, seen: Any, source: Source) -> Part:
        """One step, over positions `at`. A query that has none `seen` comes back unchanged."""
        reader = self.reader
        keys = [reader.read(at, live, source, 0, piece) for piece in self._pieces]
        values = keys[0]
        if reader.keys.parts > 1:
            values = reader.read(at, live, source, 1, self._pieces[0])
        dots = [dot(*pair, transposed=True) for pair in zip(self._q, keys, strict=True)]
        scores = jnp.where(seen, sum(dots[1:], dots[0]) * self._scale, -jnp.inf)
        return part.add(scores, values)

    def walk(self, part: Part, first: Any, end: Any, source: Source, seen: tuple[Any, Any]) -> Part:
        """Adds positions `first` to `end`, of which each query sees its own range `seen`."""

        def step(start: jax.Array, part: Part) -> Part:
            at = start + jnp.arange(self.span)
            live = (at >= first) & (at < end)
            sees = live[None] & (at[None] >= seen[0]) & (at[None] < seen[1])
            return self.add(part, at, live, sees, source)

        return self.loop(step, part, first, end, pipelined=source != "either")

    def loop(
        self,
        step: Callable[[jax.Array, Part], Part],
        part: Part,
        first: Any,
        end: Any,
        *,
        pipelined: bool,
    ) -> Part:
        """Calls `step` with the start of each span that holds any of `first` to `end`.

        Triton pipelines only a counted loop. Two sources' buffers would outgrow shared memory.
        """
        span = self.span
        end = jnp.where(first < end, end, 0)
        if pipelined:
            steps = first // span, pl.cdiv(end, span)
            return jax.lax.fori_loop(*steps, lambda i, part: step(i * span, part), part)
        start = jnp.int32(first // span * span), part
        return jax.lax.while_loop(lambda x: x[0] < end, lambda x: (x[0] + span, step(*x)), start)[1]

    def write(self, out: Any, total: Part) -> None:
        """Normalizes the softmax, into [rows * heads * group, value width]."""
        triton.write(out, self.index, self.real, 0, total.out / column(total.row_sum))
