"""The quantized product on Hopper: weights are widened in registers, on their way to `wgmma`.

Only the left operand can come from registers, so this computes the transposed product, 64 rows of
a weight to a thread block. That leaves too few blocks to fill the card, so K is cut into splits,
by the weight's shape alone, and their sums are added first to last. For few rows each split has a
warpgroup of its own. For many, one warpgroup takes them in turn, to the same bits.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels import mosaic
from pallas_kernels.matmul.hopper.dense import padded_rows
from pallas_kernels.matmul.hopper.packed import RUN, UNIT, Packed, widen
from pallas_kernels.mosaic import MATRIX, MMA_ROWS, MULTIPROCESSORS, PER_ROW, Ref, pad_to, round_up

_SHARED_BYTES = 216 * 1024
_CHUNK = 64  # Columns in one call of `wgmma`.


@dataclasses.dataclass(frozen=True)
class Tiles:
    splits: int
    warpgroups: int  # `splits`, or 1.
    rows: int
    units: int  # In a stage.
    stages: int
    drain: bool = False


def _stride(units: int) -> int:
    """Splits are cut at multiples of this many units."""
    return math.gcd(units, 4)


def choose_tiles(rows: int, like: Packed, weights: int) -> Tiles:
    blocks, units = like.words.shape[:2]
    splits = min(4 if blocks <= 132 else 2 if blocks <= 264 else 1, units // _stride(units))
    tile_rows = 128 if rows % 128 == 0 and weights == 1 else min(rows, MMA_ROWS)
    resident = min(3, -(-blocks * (rows // tile_rows) // MULTIPROCESSORS))
    weight_bytes = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(_streamed(like)))
    unit_bytes = weights * weight_bytes // (blocks * units) + 2 * UNIT * tile_rows
    sums_bytes = 4 * MMA_ROWS * tile_rows
    for warpgroups in (splits, 1):
        room = _SHARED_BYTES // resident - sums_bytes * (1 + weights * (warpgroups - 1))
        held = room // (warpgroups * unit_bytes)
        if held >= 4 and tile_rows <= 32:
            break
    span = math.gcd(_stride(units), 4 if held >= 12 else 2 if held >= 6 else 1)
    return Tiles(splits, warpgroups, tile_rows, span, min(max(held // span, 2), 6))


def _streamed(weight: Packed) -> tuple[Ref, Ref, Ref]:
    """Words, scales and zeros as matrices, in which each unit has rows of its own."""
    arrays = weight.words, weight.scales, weight.zeros
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((x.size // x.shape[-1], x.shape[-1]), x.dtype), arrays
    )


def product(
    x: jax.Array,
    weights: Sequence[Packed],
    bias: jax.Array | None,
    finish: Callable[..., jax.Array],
    out_dtype: DTypeLike,
    interpret: bool,
) -> jax.Array:
    """finish(x w for w in weights) + bias, for weights that are packed alike."""
    like = weights[0]
    if x.dtype != like.dtype:
        raise ValueError(f"the weight was prepared for {like.dtype}, not {x.dtype}")
    if like.columns is not None:
        x = x[:, like.columns]
    (blocks, units), rows, k = (
        like.words.shape[:2],
        padded_rows(len(x)),
        round_up(x.shape[1], _CHUNK),
    )
    tiles = choose_tiles(rows, like, len(weights))
    step_k, groups = tiles.units * UNIT, UNIT // like.group
    piece = step_k if k % UNIT == 0 else _CHUNK  # Columns of x in one copy.
    pieces, rows_a_unit = step_k // piece, (MMA_ROWS, groups, groups)

    def kernel(
        x_ref: Ref,
        weight_refs: Ref,
        gain_refs: Ref,
        bias_ref: Ref,
        out_ref: Ref,
        *,
        buffers: Ref,
        barriers: Ref,
    ) -> None:
        (x_smem, w_smem, sums_smem, out_smem), (arrived, summed) = buffers, barriers
        block, me = jax.lax.axis_index("n"), jax.lax.axis_index("warpgroup")
        my_rows = pl.ds(jax.lax.axis_index("rows") * tiles.rows, tiles.rows)
        my_n = pl.ds(block * MMA_ROWS, MMA_ROWS)

        def first_step(split: jax.Array | int) -> jax.Array:
            cut = jax.lax.div(jnp.int32(split * (units // _stride(units))), tiles.splits)
            return cut * (_stride(units) // tiles.units)

        begin, end = first_step(me), first_step(me + tiles.splits // tiles.warpgroups)

        def stage_of(step: jax.Array) -> jax.Array:
            return me * tiles.stages + jax.lax.rem(step, tiles.stages)

        def fetch(step: jax.Array) -> None:
            @pl.when(step < end)
            def _() -> None:
                stage, unit = stage_of(step), block * units + step * tiles.units
                for refs, smems in zip(weight_refs, w_smem, strict=True):
                    for ref, smem, size in zip(refs, smems, rows_a_unit, strict=True):
                        if ref is not None:
                            source = ref.at[pl.ds(unit * size, tiles.units * size)]
                            plgpu.copy_gmem_to_smem(source, smem.at[stage], arrived.at[stage])
                for i in range(pieces):  # Past K the weights are zero, so any part of x will do.
                    start = jnp.minimum(step * pieces + i, k // piece - 1) * piece
                    source = x_ref.at[my_rows, pl.ds(start, piece)]
                    plgpu.copy_gmem_to_smem(source, x_smem.at[stage, i], arrived.at[stage])

        def widened(smems: Ref, stage: jax.Array, start: int) -> jax.Array:
            """[64, 64], from column `start` of the stage."""
            (words, scales, zeros), (unit, column) = smems, divmod(start, UNIT)
            held = plgpu.load(words.at[stage, pl.ds(unit * MMA_ROWS, MMA_ROWS)], layout=MATRIX)
            runs = []
            for at in range(column, column + _CHUNK, RUN):
                word, run = divmod(at // RUN, like.runs_a_word)
                scale, zero = (
                    None
                    if ref is None
                    else mosaic.load(ref.at[stage, unit * groups + at // like.group], PER_ROW)
                    for ref in (scales, zeros)
                )
                source = held[:, word * RUN : (word + 1) * RUN]
                runs.append(widen(like, source, run, scale, zero, interpret))
            return jnp.concatenate(runs, axis=1)

        def accumulate(split: jax.Array, *accs: Ref) -> list[jax.Array]:
            @pl.loop(first_step(split), first_step(split + 1))
            def _(step: jax.Array) -> None:
                stage = stage_of(step)
                plgpu.barrier_wait(arrived.at[stage])
                for start in range(0, step_k, _CHUNK):
                    x_chunk = x_smem.at[stage, start // piece, :, pl.ds(start % piece, _CHUNK)]
                    for acc, smems in zip(accs, w_smem, strict=True):
                        plgpu.wgmma(acc, widened(smems, stage, start), x_chunk.transpose((1, 0)))
                        plgpu.wgmma_wait(1)
                    if start == 0 and not tiles.drain:
                        pl.when(step > begin)(lambda: fetch(step - 1 + tiles.stages))
                if tiles.drain:
                    plgpu.wgmma_wait(0)
                    fetch(step + tiles.stages)

            return [acc[...] for acc in accs]

        def split_sums(split: jax.Array) -> list[jax.Array]:
            accs = [plgpu.ACC((MMA_ROWS, tiles.rows))] * len(weights)
            return pl.run_scoped(functools.partial(accumulate, split), *accs)

        def added(a: list[jax.Array], b: list[jax.Array]) -> list[jax.Array]:
            return [i + j for i, j in zip(a, b, strict=True)]

        def per_row(ref: Ref) -> jax.Array:
            values = mosaic.load(ref.at[my_n], PER_ROW).astype(jnp.float32)
            return mosaic.along_rows(values, (MMA_ROWS, tiles.rows))

        pl.loop(begin, begin + tiles.stages)(fetch)
        gains, offset = (
            [per_row(ref) for ref in gain_refs],
            0.0 if bias_ref is None else per_row(bias_ref),
        )
        zeros = plgpu.layout_cast(jnp.zeros((MMA_ROWS, tiles.rows), jnp.float32), MATRIX)
        mine = jax.lax.fori_loop(
            me,
            me + tiles.splits // tiles.warpgroups,
            lambda split, sums: added(sums, split_sums(split)),
            [zeros] * len(weights),
        )

        @pl.when(me == 0)
        def _() -> None:
            sums = mine
            if tiles.warpgroups > 1:
                plgpu.barrier_wait(summed)
            for other in range(tiles.warpgroups - 1):
                sums = added(sums, [mosaic.load(smem.at[other], MATRIX) for smem in sums_smem])
            y = finish(*(total * gain for total, gain in zip(sums, gains, strict=True))) + offset
            flipped = plgpu.layout_cast(y.astype(out_dtype), plgpu.Layout.WGMMA_TRANSPOSED)
            out_smem.transpose((1, 0))[...] = flipped
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(out_smem, out_ref.at[my_rows, my_n])
            plgpu.wait_smem_to_gmem(0)

        if tiles.warpgroups > 1:

            @pl.when(me > 0)
            def _() -> None:
                for smem, total in zip(sums_smem, mine, strict=True):
                    smem[me - 1] = total
                plgpu.barrier_arrive(summed)

    stages, others = tiles.warpgroups * tiles.stages, tiles.warpgroups - 1
    words, *small = _streamed(like)
    w_smem = (
        mosaic.swizzled((stages, tiles.units * MMA_ROWS, words.shape[1]), words.dtype),
        *jax.tree.map(
            lambda x: plgpu.SMEM((stages, tiles.units * groups, MMA_ROWS), x.dtype),
            small,
        ),
    )
    copies = len(weights) * len(jax.tree.leaves(_streamed(like))) + pieces
    out = mosaic.launch(
        kernel,
        name=f"matmul_{like.kind}",
        grid={"n": blocks, "rows": rows // tiles.rows},
        warpgroups=tiles.warpgroups,
        out=jax.ShapeDtypeStruct((rows, blocks * MMA_ROWS), out_dtype),
        scratch={
            "buffers": (
                mosaic.swizzled((stages, pieces, tiles.rows, piece), x.dtype),
                [w_smem] * len(weights),
                [plgpu.SMEM((others, MMA_ROWS, tiles.rows), jnp.float32)]
                * len(weights)
                * bool(others),
                mosaic.swizzled((tiles.rows, MMA_ROWS), out_dtype),
            ),
            "barriers": (
                plgpu.Barrier(num_arrivals=copies, num_barriers=stages),
                plgpu.Barrier(num_arrivals=max(others, 1)),
            ),
        },
        interpret=interpret,
    )(
        pad_to(x, rows, k),
        [
            jax.tree.map(lambda a: a.reshape(-1, a.shape[-1]), (w.words, w.scales, w.zeros))
            for w in weights
        ],
        [w.gains for w in weights],
        None if bias is None else pad_to(bias, blocks * MMA_ROWS),
    )
    return out[: len(x), : like.shape[0]]
