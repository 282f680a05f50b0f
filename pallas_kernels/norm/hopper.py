"""RMS norm on Hopper. Each row has its own thread block, so no sum depends on the row count."""

import functools
import operator
from typing import Any

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp

from pallas_kernels.common import mosaic
from pallas_kernels.common.mosaic import Ref, pad_to, round_up

type _Row = list[jax.Array]  # In pieces.


def _pieces(size: int) -> list[tuple[pl.Slice, Any]]:
    """A row's columns, with their layouts. The warps share what they can, and each has the rest."""
    shared = size // 512 * 512 if size >= 1024 or size % 512 == 0 else 0
    pieces = []
    if shared:
        layout = plgpu.Layout.WG_STRIDED((shared,), vec_size=4 if shared % 1024 else 8)
        pieces.append((pl.ds(0, shared), layout))
    if rest := size - shared:
        pieces.append((pl.ds(shared, rest), mosaic.vector_layout(rest)))
    return pieces


@functools.partial(jax.jit, static_argnames=("eps", "interpret"))
def add_norm(
    x: jax.Array,
    residual: jax.Array,
    weight: jax.Array,
    x_weight: jax.Array | None = None,
    factor: jax.Array | None = None,
    *,
    eps: float,
    interpret: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """See `reference.add_norm`."""
    rows, hidden_size = x.shape
    padded_size = round_up(hidden_size, 32)
    pieces = _pieces(padded_size)

    def load(ref: Ref) -> _Row:
        return [mosaic.load(ref.at[columns], layout) for columns, layout in pieces]

    def store(ref: Ref, row: _Row) -> None:
        for (columns, _), piece in zip(pieces, row, strict=True):
            mosaic.store(ref.at[columns], piece)

    def widened(row: _Row) -> _Row:
        return [piece.astype(jnp.float32) for piece in row]

    def norm(row: _Row, gains: _Row) -> _Row:
        wide = widened(row)
        squares = functools.reduce(operator.add, (jnp.sum(piece * piece) for piece in wide))
        scale = jax.lax.rsqrt(squares * (1 / hidden_size) + eps)
        return [(a * scale * gain).astype(x.dtype) for a, gain in zip(wide, gains, strict=True)]

    def kernel(
        x_ref: Ref, residual_ref: Ref, weight_refs: Ref, out_ref: Ref, total_ref: Ref
    ) -> None:
        weight_ref, x_weight_ref, factor_ref = weight_refs
        row = jax.lax.axis_index("row")
        gains = widened(load(weight_ref))
        x_gains = None if x_weight_ref is None else widened(load(x_weight_ref))
        multiple = None if factor_ref is None else factor_ref[0]
        mosaic.await_inputs()
        added = load(x_ref.at[row])
        stream = load(residual_ref.at[row])
        total = list(map(operator.add, added if x_gains is None else norm(added, x_gains), stream))
        if multiple is not None:
            total = [(piece * multiple).astype(x.dtype) for piece in widened(total)]
        store(out_ref.at[row], norm(total, gains))
        store(total_ref.at[row], total)

    weights = [None if w is None else pad_to(w, padded_size) for w in (weight, x_weight)]
    out_type = jax.ShapeDtypeStruct((rows, padded_size), x.dtype)
    normed, total = mosaic.launch(
        kernel,
        name="add_norm",
        grid={"row": rows},
        out=(out_type, out_type),
        sums_across_warps=True,
        starts_early=padded_size == hidden_size,
        interpret=interpret,
    )(
        pad_to(x, rows, padded_size),
        pad_to(residual, rows, padded_size),
        (*weights, factor),
    )
    return normed[:, :hidden_size], total[:, :hidden_size]
