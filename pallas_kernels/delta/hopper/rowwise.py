"""The stages before and after the recurrence. A thread block takes a row, and a warp a key head."""

import dataclasses
from typing import Any

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp

from pallas_kernels.common import mosaic
from pallas_kernels.common.mosaic import Ref
from pallas_kernels.delta.inputs import DeltaContext, DeltaWeights, Records
from pallas_kernels.delta.plan import DeltaPlan
from pallas_kernels.delta.reference import UNIT_EPS


def _my_heads(key_heads: int) -> pl.Slice:
    taken, _ = mosaic.rows_to_warps(key_heads)
    return pl.ds(jnp.minimum(jax.lax.axis_index("head") * taken, key_heads - taken), taken)


def _silu(x: jax.Array) -> jax.Array:
    return x * jax.nn.sigmoid(x)


def _over_root(x: jax.Array, weight: float, eps: float, layout: Any, interpret: bool) -> jax.Array:
    """x / sqrt(weight * sum(x * x) + eps), for each row."""
    # Given x * x, the compiler could fuse either of two squares into their sum.
    squares = mosaic.multiply_add(x, x, jnp.zeros_like(x), interpret, layout)
    factor = jax.lax.rsqrt(squares.sum(axis=1) * weight + eps)
    return x * plgpu.layout_cast(mosaic.along_rows(factor, x.shape), layout)


def _gates(logits: Ref, weights: Ref, heads: pl.Slice) -> jax.Array:
    """One row's `Records.gates`, for these heads. All the lanes of a warp hold the same."""
    taken, group = weights.a_log.at[heads].shape
    layout = plgpu.Layout.TILED(
        plgpu.Tiling(((taken, 1),)),
        warp_dims={1: (plgpu.Replicated(4),), 2: (plgpu.Replicated(2), -2), 4: (-2,)}[taken],
        lane_dims=(plgpu.Replicated(32),),
        vector_dim=-1,
    )
    b, a = (mosaic.load(logits.at[heads, pl.ds(i, group)], layout) for i in (0, group))
    x = a + mosaic.load(weights.dt_bias.at[heads], layout)
    softplus = jnp.maximum(x, 0.0) + jnp.log(1 + jnp.exp(-jnp.abs(x)))
    rate = jnp.exp(mosaic.load(weights.a_log.at[heads], layout))
    return jnp.concatenate([jax.nn.sigmoid(b), jnp.exp(-rate * softplus)], axis=1)


def convolve(
    projected: jax.Array,
    gate_logits: jax.Array,
    weights: DeltaWeights,
    past: DeltaContext | None,
    plan: DeltaPlan,
    interpret: bool,
) -> tuple[jax.Array, Records]:
    """The queries [rows, key_heads, key_dim] and the records. Both inputs have an axis of heads."""
    sizes = weights.sizes
    rows = len(projected)
    my_heads, head_blocks = mosaic.rows_to_warps(sizes.key_heads)
    inputs = projected  # By key.
    if past is not None and past.earlier is not None:
        both = projected, past.earlier.vectors
        inputs = jnp.concatenate([x[..., : sizes.channels] for x in both])
    tails = None if past is None else (past.tails, past.layer)
    a_log, dt_bias = (x.reshape(sizes.key_heads, -1) for x in (weights.a_log, weights.dt_bias))
    weights = dataclasses.replace(weights, a_log=a_log, dt_bias=dt_bias)

    def kernel(
        inputs_ref: Ref, logits_ref: Ref, weights_ref: Ref, tails_ref: Ref, plan_ref: Ref, *out: Ref
    ) -> None:
        queries_ref, vectors_ref, gates_ref = out
        row = jax.lax.axis_index("row")
        heads = _my_heads(sizes.key_heads)
        before = [plan_ref.before[row, tap] for tap in range(sizes.taps - 1)]
        state = plan_ref.read[plan_ref.request[row]]

        def read(key: jax.Array, columns: pl.Slice, layout: Any) -> jax.Array:
            """Both sources are loaded, since a branch would keep the loads from overlapping."""
            own = mosaic.load(inputs_ref.at[jnp.maximum(key, 0), heads, columns], layout)
            found = jnp.where(key >= 0, own.astype(jnp.float32), 0.0)
            if tails_ref is None:
                return found
            pool, layer = tails_ref
            tap = sizes.taps - 1 + jnp.minimum(key, -1)
            old = mosaic.load(pool.at[layer[0], jnp.maximum(state, 0), heads, tap, columns], layout)
            return jnp.where((key < 0) & (state >= 0), old.astype(jnp.float32), found)

        def mixed(start: int, width: int) -> jax.Array:
            columns = pl.ds(start, width)
            layout = mosaic.vector_layout(width, my_heads)
            conv = weights_ref.conv
            taps = [mosaic.load(conv.at[heads, t, columns], layout) for t in range(sizes.taps)]
            own = mosaic.load(inputs_ref.at[row, heads, columns], layout)
            total = own.astype(jnp.float32) * taps[-1]
            for key, tap in zip(before, taps, strict=False):
                x = read(key, columns, layout)
                total = mosaic.multiply_add(x, tap, total, interpret, layout)
            unstored.append((vectors_ref.at[row, heads, columns], own))
            return _silu(total)

        def unit(start: int) -> jax.Array:
            layout = mosaic.vector_layout(sizes.key_dim, my_heads)
            return _over_root(mixed(start, sizes.key_dim), 1, UNIT_EPS, layout, interpret)

        def recorded(start: int, width: int) -> Ref:
            return vectors_ref.at[row, heads, pl.ds(sizes.channels - sizes.key_dim + start, width)]

        unstored: list[tuple[Ref, jax.Array]] = []  # No load could pass a store.
        unstored.append((gates_ref.at[row, heads], _gates(logits_ref.at[row], weights_ref, heads)))
        unstored.append((queries_ref.at[row, heads], unit(0) * sizes.key_dim**-0.5))
        unstored.append((recorded(sizes.key_dim, sizes.key_dim), unit(sizes.key_dim)))
        for start in range(2 * sizes.key_dim, sizes.channels, sizes.value_dim):
            unstored.append((recorded(start, sizes.value_dim), mixed(start, sizes.value_dim)))
        for ref, value in unstored:
            mosaic.store(ref, value.astype(ref.dtype))

    query_type = jax.ShapeDtypeStruct((rows, sizes.key_heads, sizes.key_dim), projected.dtype)
    queries, *records = mosaic.launch(
        kernel,
        name="delta_convolve",
        grid={"row": rows, "head": head_blocks},
        out=(query_type, *sizes.record_types(rows, projected.dtype)),
        interpret=interpret,
    )(inputs, gate_logits, weights, tails, plan)
    return queries, Records(*records)


def norm_and_gate(
    answers: jax.Array, projected: jax.Array, weights: DeltaWeights, interpret: bool
) -> jax.Array:
    """float32 answers [rows, key_heads, values] -> the layer's output, in the same shape."""
    sizes = weights.sizes
    width = sizes.value_dim
    my_heads, head_blocks = mosaic.rows_to_warps(sizes.key_heads)
    layout = mosaic.vector_layout(width, my_heads)

    def kernel(answers_ref: Ref, projected_ref: Ref, norm_ref: Ref, out_ref: Ref) -> None:
        row = jax.lax.axis_index("row")
        heads = _my_heads(sizes.key_heads)
        gains = mosaic.load(norm_ref, layout.reduce(0))
        gains = mosaic.along_columns(gains, (my_heads, width), layout)

        def gated(start: int) -> jax.Array:
            x = mosaic.load(answers_ref.at[row, heads, pl.ds(start, width)], layout)
            z = projected_ref.at[row, heads, pl.ds(sizes.channels + start, width)]
            gate = _silu(mosaic.load(z, layout).astype(jnp.float32))
            return _over_root(x, 1 / width, weights.eps, layout, interpret) * gains * gate

        results = {start: gated(start) for start in range(0, sizes.values, width)}
        for start, x in results.items():
            mosaic.store(out_ref.at[row, heads, pl.ds(start, width)], x.astype(projected.dtype))

    return mosaic.launch(
        kernel,
        name="delta_gate",
        grid={"row": len(answers), "head": head_blocks},
        out=jax.ShapeDtypeStruct(answers.shape, projected.dtype),
        interpret=interpret,
    )(answers, projected, weights.norm)
