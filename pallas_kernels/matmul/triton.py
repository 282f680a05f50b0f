"""The matmul on Triton: 16-bit or quantized, and for MoE.

K is cut into splits by the weight's shape alone, and their sums are added first to last. Few rows
fill the GPU with a thread block for each split, and a second kernel adds those. With many rows one
thread block takes all the splits, and the bits are the same.

The weight is the left operand. Triton chooses its matmul instruction by that side's rows, and the
instructions group a sum's terms differently, so the batch must be on the right.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels.common import triton_parts as triton
from pallas_kernels.common.triton_parts import Ref
from pallas_kernels.matmul.gating import Activation
from pallas_kernels.matmul.tiled import UNIT, Routing, Words, dot, gated

# For each kind: a code's bits, where its lowest goes in a float16, and how much too small that is.
_CODES = {"fp8": (8, 7, 2.0**8), "fp4": (4, 9, 2.0**14), "int4": (4, 0, 2.0**24)}
_BOTH_HALVES = 0x10001
_WIDTH = 128  # Of a tile of the result, over all its weights.
_USUAL_EXPERTS = 8  # That one row chooses.


def pack(weight: Words) -> Words:
    """Words [N, K / 8 or K / 4]. A unit is cut into runs, and a word holds two columns of each.

    Those lie in its two halves. They are thus moved into place together, and end up side by side
    in one register, as the tensor cores take them.
    """
    bits = _CODES[weight.kind][0]
    codes = weight.words.astype(jnp.uint32)
    if bits == 4:
        codes = jnp.stack([codes & 15, codes >> 4], axis=-1)
    codes = codes.reshape(len(codes), -1, 16 // bits, UNIT * bits // 32, 2)
    places = jnp.arange(0, 16, bits)[:, None, None] + jnp.array([0, 16])
    words = (codes << places.astype(jnp.uint32)).sum(axis=(2, 4)).reshape(len(codes), -1)
    return dataclasses.replace(weight, words=words, scales=_packed_scales(weight), zeros=None)


def _packed_scales(weight: Words) -> jax.Array | None:
    """Triton doesn't pipeline loads under four bytes, so a unit's scales fill at least that.

    For int4 they are uint32: a float32 whose lowest byte is replaced by the zero point.
    """
    scales = weight.scales
    if weight.kind == "int4":
        ones = jnp.ones((len(weight.words), 2 * weight.words.shape[1] // weight.group), jnp.float32)
        bits = (ones if scales is None else scales.astype(jnp.float32)).view(jnp.uint32)
        return bits >> 8 << 8 | (8 if weight.zeros is None else weight.zeros.astype(jnp.uint32))
    if scales is None:
        return None
    if UNIT // weight.group * scales.dtype.itemsize < 4:
        return scales.astype(jnp.float32)
    if scales.dtype.itemsize == 1:  # e4m3fn has a sign, and e8m0 has none.
        return scales.view(jnp.int8 if scales.dtype == jnp.float8_e4m3fn else jnp.uint8)
    return scales


def _scale(held: jax.Array, times: float) -> jax.Array:
    if held.dtype == jnp.int8:
        return triton.from_e4m3(held.astype(jnp.int16) << 8, times)
    if held.dtype == jnp.uint8:
        held = jax.lax.bitcast_convert_type(held.astype(jnp.uint32) << 23, jnp.float32)
    if held.dtype == jnp.uint32:
        held = jax.lax.bitcast_convert_type(held >> 8 << 8, jnp.float32)
    return held.astype(jnp.float32) * times


def _run(words: jax.Array, kind: str, run: int) -> jax.Array:
    """One run's codes as float32, too small by the factor in `_CODES`."""
    bits, lowest, _ = _CODES[kind]

    def moved(source: int, count: int, target: int) -> jax.Array:
        left = target - source - run * bits
        shifted = words << left if left >= 0 else words >> -left
        return shifted & jnp.uint32(((1 << count) - 1 << target) * _BOTH_HALVES)

    halves = (
        moved(0, 4, 0) if kind == "int4" else moved(0, bits - 1, lowest) | moved(bits - 1, 1, 15)
    )
    return triton.interleave(triton.from_half(halves), triton.from_half(halves >> 16))


def _runs(weight: Ref, rows: jax.Array, live: jax.Array, unit: jax.Array) -> Iterator[jax.Array]:
    """The runs [rows, columns] of one unit of a weight, without its gains."""
    if not isinstance(weight, Words):
        yield triton.read(weight, rows, live, unit * UNIT, UNIT)
        return
    bits, _, shrinkage = _CODES[weight.kind]
    runs = 16 // bits
    groups = UNIT // weight.group
    width = UNIT * bits // 32
    words = triton.read(weight.words, rows, live, unit * width, width)
    scales = None
    if weight.scales is not None:
        held = triton.read(weight.scales, rows, live, unit * groups, groups)
        scales = [part[:, :, None] for part in jnp.split(held, min(runs, groups), axis=1)]
    for run in range(runs):
        values = _run(words, weight.kind, run).reshape(len(rows), max(1, groups // runs), -1)
        if scales is None:
            values *= shrinkage
        else:
            scale = scales[run * len(scales) // runs]
            if weight.kind == "int4":
                values -= triton.from_half(scale & 255)
            values *= _scale(scale, shrinkage)
        yield values.reshape(len(rows), -1)


def _units_a_split(columns: int, units: int) -> int:
    """Enough splits for one row to fill the GPU, if each then repays the sums that it writes."""
    return max(pl.cdiv(units, max(1, triton.BLOCKS // pl.cdiv(columns, _WIDTH))), 4)


def _gains(weights: Sequence[Any]) -> list[Any]:
    return [weight.gains if isinstance(weight, Words) else None for weight in weights]


class _Tile(NamedTuple):
    """In a kernel: its tile of the result."""

    in_use: Any
    places: jax.Array  # Its rows.
    live: jax.Array  # Which of those exist.
    column: jax.Array  # Its first.
    weight_rows: jax.Array
    inside: jax.Array  # Which of those exist.


def grouped_matmul(
    x: jax.Array,
    weights: Sequence[jax.Array | Words],
    routing: Routing | None,
    dtype: DTypeLike,
    activation: Activation,
    biases: Sequence[jax.Array],
    *,
    interpret: bool,
) -> jax.Array:
    """See `tiled.Matmuls`."""
    n = weights[0].shape[0]
    units = pl.cdiv(x.shape[1], UNIT)
    matrices = gather = None
    if routing is None:
        rows = len(x)
        size = triton.tile_size(len(x), 64)
    else:
        n = n // routing.count
        matrices = routing.matrices
        gather = None if routing.rows is None else routing.rows.ravel()
        rows = len(x if gather is None else gather)
        size = rows // len(matrices)
    # Four warps take 64 rows of a weight. Fewer rows a warp would dequantize the same codes twice.
    wide = size == 64 and all(isinstance(weight, Words) for weight in weights)
    width = triton.tile_size(n, _WIDTH if wide else _WIDTH // len(weights))
    grid = pl.cdiv(rows, size), pl.cdiv(n, width)
    at_once = len(weights) * (min(routing.count, _USUAL_EXPERTS) if routing else 1)
    share = _units_a_split(at_once * n, units)
    splits = pl.cdiv(units, share)
    in_parallel = splits > 1 and grid[0] * grid[1] * splits <= 2 * triton.BLOCKS

    def tile_of(matrices: Ref) -> _Tile:
        places = pl.program_id(0) * size + jnp.arange(size)
        columns = pl.program_id(1) * width + jnp.arange(width)
        matrix = 0 if matrices is None else matrices[pl.program_id(0)]
        weight_rows = matrix * n + jnp.minimum(columns, n - 1)
        return _Tile(
            matrix >= 0, places, places < rows, pl.program_id(1) * width, weight_rows, columns < n
        )

    def finish(
        tile: _Tile, sums: list[jax.Array], gains: list[Ref], biases: list[Ref], out: Ref
    ) -> None:
        sums = [  # Adding zero rounds the product, which might otherwise be fused with the bias.
            total if gain is None else total * gain[tile.weight_rows][None] + 0.0
            for total, gain in zip(sums, gains, strict=True)
        ]
        for i, bias in enumerate(biases):
            sums[i] += bias[tile.weight_rows][None]
        triton.write(out, tile.places, tile.live, tile.column, gated(activation, *sums))

    def add_splits(split_sums: Callable[[Any], list[jax.Array]], *shape: int) -> list[jax.Array]:
        if splits == 1:
            return split_sums(jnp.int32(0))

        def step(split: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
            return jax.tree.map(jnp.add, sums, split_sums(split))

        return jax.lax.fori_loop(0, splits, step, zeros(*shape))

    def zeros(*shape: int) -> list[jax.Array]:
        return [jnp.zeros(shape, jnp.float32) for _ in weights]

    def product(
        x: Ref, weights: list[Ref], biases: list[Ref], matrices: Ref, gather: Ref, *outs: Ref
    ) -> None:
        tile = tile_of(matrices)
        x_rows = tile.places if gather is None else gather[tile.places]
        own_split = pl.program_id(2)

        def add(total: jax.Array, weight: Ref, unit: jax.Array) -> jax.Array:
            for i, run in enumerate(_runs(weight, tile.weight_rows, tile.inside, unit)):
                start = unit * UNIT + i * run.shape[1]
                part = triton.read(x, x_rows, tile.live, start, run.shape[1])
                total += dot(run.astype(x.dtype), part, transposed=True)
            return total

        def step(unit: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
            return [add(total, w, unit) for total, w in zip(sums, weights, strict=True)]

        def split_sums(split: jax.Array) -> list[jax.Array]:
            end = jnp.minimum((split + 1) * share, units)
            return jax.lax.fori_loop(split * share, end, step, zeros(width, size))

        @pl.when(tile.in_use)
        def _() -> None:
            if not in_parallel:
                sums = [total.T for total in add_splits(split_sums, width, size)]
                return finish(tile, sums, _gains(weights), biases, *outs)
            for out, total in zip(outs, split_sums(own_split), strict=True):
                triton.write(out, own_split * rows + tile.places, tile.live, tile.column, total.T)

    def merge(
        parts: list[Ref], gains: list[Ref], biases: list[Ref], matrices: Ref, out: Ref
    ) -> None:
        tile = tile_of(matrices)

        def split_sums(split: jax.Array) -> list[jax.Array]:
            places = split * rows + tile.places
            return [triton.read(part, places, tile.live, tile.column, width) for part in parts]

        @pl.when(tile.in_use)
        def _() -> None:
            finish(tile, add_splits(split_sums, size, width), gains, biases, out)

    warps = 4 * len(weights) if wide else 4
    launch = functools.partial(triton.launch, warps=warps, large=size == 64, interpret=interpret)
    inputs = x, list(weights), list(biases), matrices, gather
    out = jax.ShapeDtypeStruct((rows, n), dtype)
    if not in_parallel:
        return launch(product, name="product", grid=(*grid, 1), out=out)(*inputs)
    shapes = [jax.ShapeDtypeStruct((splits * rows, n), jnp.float32)] * len(weights)
    parts = launch(product, name="product", grid=(*grid, splits), out=shapes)(*inputs)
    run = launch(merge, name="merge", grid=grid, out=out)
    return run(list(parts), _gains(weights), list(biases), matrices)
