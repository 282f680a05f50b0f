"""Latent attention by a `Plan`: one kernel for the parts, and one that merges them.

A tile's sums need two warpgroups' registers, so each keeps half of the value columns. In a step
the first weighs the keys while the second starts to fetch the next, and then both add values.
Shared memory has no room for a third block of keys, so that one waits in the L2 cache.
"""

import math
from typing import NamedTuple

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp

from pallas_kernels import mosaic
from pallas_kernels.attention.hopper import order
from pallas_kernels.attention.hopper.combine import merge_parts
from pallas_kernels.attention.hopper.order import BLOCK, Part
from pallas_kernels.latent.hopper import gather
from pallas_kernels.latent.hopper.keys import Keys
from pallas_kernels.latent.hopper.plan import Job, Plan, by_row
from pallas_kernels.latent.hopper.shares import fill_the_card
from pallas_kernels.mosaic import MATRIX, MMA_ROWS, PER_ROW, Ref, pad_to, round_up


class _Own(NamedTuple):
    """Each token's own list of keys."""

    slots: Ref  # int32 [batch, tokens, a multiple of 64]
    counts: Ref  # int32 [tiles, 64]: how many are in use, for each row


class _Shared(NamedTuple):
    q: Ref  # [1, 64, width]
    keys: Ref  # [2, 64, width]: this step's and the next's
    weights: Ref  # [64, 64]
    top_and_sum: Ref  # float32 [2, 64]


def _merge_in_place(out: Ref, merged: Part, part: Part, is_first: jax.Array) -> Part:
    """Merges `part` into `merged`, whose wide `out` is in memory. Registers can't hold both."""
    for at in range(0, out.shape[1], 64):
        piece = out.at[:, pl.ds(at, 64)]
        held = merged._replace(out=jnp.where(is_first, 0, mosaic.load(piece, MATRIX)))
        both = order.merge(held, part._replace(out=part.out[:, at : at + 64].astype(jnp.float32)))
        mosaic.store(piece, both.out)
    return both._replace(out=None)


def _parts(
    q: jax.Array, keys: Keys, own: _Own, plan: Plan, scale: float, half: int, interpret: bool
) -> Part:
    """[tiles, parts, 64, ...]. Tiles that fill the card merge their parts as they go, into one."""
    batch, tokens, heads, width = q.shape
    tiles, rows = len(plan.parts), tokens * heads
    in_place, width = fill_the_card(tiles), max(round_up(width, gather.TILE), 2 * half)
    # Parts are rounded to save traffic, if to a type with float32's range.
    part_type = jnp.bfloat16 if q.dtype == jnp.bfloat16 else jnp.float32

    def run(job: Job, refs: tuple[Ref, ...], smem: _Shared, met: Ref) -> None:
        q_ref, keys_ref, own_ref, plan_ref, out_ref = refs
        warpgroup, request = jax.lax.axis_index("warpgroup"), jax.lax.div(job.tile, tiles // batch)
        first_row = jax.lax.rem(job.tile, tiles // batch) * MMA_ROWS
        my_columns = pl.ds(pl.multiple_of(warpgroup * half, half), half)

        def meet() -> None:
            plgpu.barrier_arrive(met)
            plgpu.barrier_wait(met)

        def turn(step: jax.Array) -> tuple[jax.Array, jax.Array]:
            """Whose own step this is, and from which entry of that token's list."""
            index = jnp.maximum(step - job.blocks, 0)
            token = job.first_token + jax.lax.rem(index, job.tokens)
            return token, jax.lax.div(index, job.tokens) * BLOCK

        def slots_of(step: jax.Array) -> jax.Array:
            token, entry = turn(step)
            listed = own_ref.slots.at[request, token, pl.ds(entry, BLOCK)]
            return jax.lax.cond(
                step < job.blocks,
                lambda: keys_ref.block_slots(request, step),
                lambda: mosaic.load(listed, gather.slot_layout(keys.pool.dtype)),
            )

        def fetch(step: jax.Array) -> None:
            keys_ref.fetch(smem.keys.at[step & 1], slots_of(step), interpret)
            if not in_place:  # Or many tiles read the same keys, which are then cached anyway.
                follows = step + 1 < job.end_step
                pl.when(follows)(lambda: keys_ref.prefetch(slots_of(step + 1), interpret))

        def finish(step: jax.Array) -> None:
            gather.finish(smem.keys.at[step & 1], keys.pool.dtype, interpret)

        @pl.when(warpgroup == 0)
        def _() -> None:
            layout = gather.slot_layout(q.dtype)
            row = first_row + plgpu.broadcasted_iota(jnp.int32, (MMA_ROWS,), 0, layout=layout)
            slots = jnp.where(row < rows, request * rows + row, gather.NOWHERE)
            gather.start(smem.q.at[0], slots, (q_ref, q_ref), interpret)
            gather.finish(smem.q.at[0], q.dtype, interpret)

        @pl.when(warpgroup == 1)
        def _() -> None:
            fetch(job.first_step)
            finish(job.first_step)

        shared, counts = (
            mosaic.load(ref.at[job.tile], PER_ROW) for ref in (plan_ref.shared, own_ref.counts)
        )

        def weigh(step: jax.Array, top: jax.Array) -> None:
            # Index 0 in disguise, or 36 addresses are worked out before the loop and spilled.
            queries = smem.q.at[jnp.minimum(step, 0)]
            scores = order.product(queries, smem.keys.at[step & 1].transpose((1, 0)))
            token, entry = turn(step)
            row = plgpu.broadcasted_iota(jnp.int32, (MMA_ROWS,), 0, layout=PER_ROW)
            head = row + (first_row - token * heads)
            listed = jnp.where((head >= 0) & (head < heads), counts - entry, 0)
            seen = jnp.where(step < job.blocks, shared - step * BLOCK, listed)
            visible = order.key_positions(0) < order.per_row(seen, scores)
            scores = jnp.where(visible, scores * (scale * math.log2(math.e)), -jnp.inf)
            top, weights = order.weigh(scores, top)
            smem.weights[...] = weights.astype(q.dtype)
            smem.top_and_sum[0], smem.top_and_sum[1] = top, weights.sum(axis=1)
            plgpu.commit_smem()

        def add_step(step: jax.Array, part: Part) -> Part:
            fetches = (warpgroup == 1) & (step + 1 < job.end_step)
            meet()  # This step's keys are here, and both are done with the last's.
            pl.when(warpgroup == 0)(lambda: weigh(step, part.top))
            pl.when(fetches)(lambda: fetch(step + 1))
            meet()
            top, added = (mosaic.load(smem.top_and_sum.at[i], PER_ROW) for i in range(2))
            shrink = jnp.exp2(part.top - top)

            def add_values(acc: Ref) -> None:
                plgpu.wgmma(acc, smem.weights, smem.keys.at[step & 1, :, my_columns])
                pl.when(fetches)(lambda: finish(step + 1))

            shrunk = plgpu.ACC.init(part.out * order.per_row(shrink, part.out))
            return Part(top, part.total * shrink + added, pl.run_state(add_values)(shrunk))

        def add_part(index: jax.Array, merged: Part) -> Part:
            first, end = (plan_ref.bounds[job.tile, index + i] for i in range(2))
            part = jax.lax.fori_loop(first, end, add_step, order.empty(half))
            part = part._replace(out=part.out.astype(part_type))
            at = job.tile, 0 if in_place else index
            out = out_ref.out.at[*at, :, my_columns]
            if in_place:
                part = merged = _merge_in_place(out, merged, part, index == 0)
            else:
                mosaic.store(out, part.out)

            @pl.when(warpgroup == 0)
            def _() -> None:
                mosaic.store(out_ref.top.at[at], part.top)
                mosaic.store(out_ref.total.at[at], part.total)

            return merged

        nothing = order.empty(half)._replace(out=None)
        jax.lax.fori_loop(job.first_part, job.end_part, add_part, nothing)

    def kernel(jobs_ref: Ref, *refs: Ref, smem: _Shared, met: Ref) -> None:
        job = Job(*(jobs_ref[jax.lax.axis_index("job"), i] for i in range(len(Job._fields))))
        pl.when(job.first_part < job.end_part)(lambda: run(job, refs, smem, met))

    shape = tiles, 1 if in_place else plan.bounds.shape[1] - 1, MMA_ROWS
    per_row = jax.ShapeDtypeStruct(shape, jnp.float32)
    out = jax.ShapeDtypeStruct((*shape, 2 * half), jnp.float32 if in_place else part_type)
    smem = _Shared(
        mosaic.swizzled((1, MMA_ROWS, width), q.dtype),
        mosaic.swizzled((2, BLOCK, width), q.dtype),
        mosaic.swizzled((MMA_ROWS, BLOCK), q.dtype),
        plgpu.SMEM((2, MMA_ROWS), jnp.float32),
    )
    (parts,) = mosaic.launch(
        kernel,
        name="latent_attention",
        grid={"job": len(plan.jobs)},
        out=[Part(per_row, per_row, out)],
        scratch={"smem": smem, "met": plgpu.Barrier(num_arrivals=2)},
        warpgroups=2,
        interpret=interpret,
    )(plan.jobs, q.reshape(batch * rows, -1), keys, own, plan)
    return parts


def attend(
    q: jax.Array,
    keys: Keys,
    slots: jax.Array,
    plan: Plan,
    scale: float,
    value_width: int,
    interpret: bool,
) -> jax.Array:
    """slots [batch, tokens, n] are the tokens' own lists, with those in use first."""
    (batch, tokens, heads, _), width = q.shape, round_up(value_width, 2 * gather.TILE)
    counts = by_row((slots != gather.NOWHERE).sum(axis=-1), heads)
    slots = pad_to(slots + 1, batch, tokens, round_up(slots.shape[2], BLOCK)) - 1
    parts = _parts(q, keys, _Own(slots, counts), plan, scale, width // 2, interpret)
    tiles, held, _ = parts.top.shape
    at_once, span = min(held, 4), 64

    def kernel(parts_ref: Ref, counts_ref: Ref, out_ref: Ref) -> None:
        tile, columns = jax.lax.axis_index("tile"), pl.ds(jax.lax.axis_index("span") * span, span)

        def read(index: jax.Array) -> Part:
            top, total = (mosaic.load(ref.at[tile, index], PER_ROW) for ref in parts_ref[:2])
            out = mosaic.load(parts_ref.out.at[tile, index, :, columns], MATRIX)
            return Part(top, total, out.astype(jnp.float32))

        count = jnp.minimum(counts_ref[tile], held)
        merged = merge_parts(read, count, held, order.empty(span), at_once)
        mosaic.store(out_ref.at[tile, :, columns], order.normalize(merged, None).astype(q.dtype))

    out = mosaic.launch(
        kernel,
        name="latent_combine",
        grid={"tile": tiles, "span": width // span},
        out=jax.ShapeDtypeStruct((tiles, MMA_ROWS, width), q.dtype),
        interpret=interpret,
    )(parts, plan.parts)
    out = out.reshape(batch, -1, width)[:, : tokens * heads, :value_width]
    return out.reshape(batch, tokens, heads, value_width)
