"""What the Hopper kernels share: how they launch, and how tiles sit in memory."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax.typing import DTypeLike

type Ref = Any  # Pallas has no public type that covers sliced and transformed references.

MULTIPROCESSORS = 132  # Sizes grids only: no result depends on it.
MMA_ROWS = 64
MATRIX = plgpu.Layout.WGMMA
PER_ROW = MATRIX.reduce(1)
PER_COLUMN = MATRIX.reduce(0)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def pad_to(x: jax.Array, *shape: int) -> jax.Array:
    """Zero-pads the end of each axis. Free when the shape already matches."""
    if x.shape == shape:
        return x
    return jnp.pad(x, [(0, want - have) for have, want in zip(x.shape, shape, strict=True)])


def swizzled(shape: tuple[int, ...], dtype: DTypeLike, swizzle: int | None = None) -> Any:
    """Shared memory in the tiled layout that the copy engine and the tensor cores both read."""
    bits = jax.dtypes.itemsize_bits(dtype)
    swizzle = swizzle or plgpu.find_swizzle(shape[-1] * bits)
    tiles = plgpu.TilingTransform((8, swizzle * 8 // bits))  # type: ignore[abstract]
    swizzling = plgpu.SwizzleTransform(swizzle)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=(tiles, swizzling))


def vector_layout(size: int) -> Any:
    """A vector spread over the 32 lanes of a warp and repeated in all four warps.

    Unlike the default layout it takes any multiple of 32, and sums never leave the warp.
    """
    width = next((w for w in (8, 4, 2) if size % (32 * w) == 0), None)
    # A lane moves at least two numbers, so 32 of them repeat in each half of the warp.
    lanes, lane_dims = (32, (-2,)) if width else (16, (plgpu.Replicated(2), -2))
    width = width or 2
    return plgpu.Layout.TILED(
        plgpu.Tiling(((lanes * width,), (width,))),
        warp_dims=(plgpu.Replicated(4),),
        lane_dims=lane_dims,
        vector_dim=-1,
    )


def load(ref: Ref, layout: Any) -> jax.Array:
    """Reads global memory straight into registers, at any offset."""
    return plgpu.load(ref, layout=layout, optimized=False)


def store(ref: Ref, value: jax.Array) -> None:
    """Writes registers straight to global memory, even if they fill no whole cache line."""
    if hasattr(plgpu, "store"):  # From JAX 0.12, plain assignment refuses such a write.
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value


def along_rows(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """[rows] -> [rows, columns]"""
    return jax.lax.broadcast_in_dim(x, shape, (0,))


def along_columns(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """[columns] -> [rows, columns]"""
    return plgpu.layout_cast(jax.lax.broadcast_in_dim(x, shape, (1,)), MATRIX)


def launch(
    body: Callable[..., None],
    *,
    name: str,
    grid: Mapping[str, int],
    out: Any,
    scratch: Mapping[str, Any] | None = None,
    interpret: bool,
) -> Callable[..., Any]:
    """One warpgroup per block. The last axis of `grid` varies fastest."""
    return plgpu.kernel(
        body,
        kernel_name=name,
        out_type=out,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        scratch_types=scratch or {},
        compiler_params=plgpu.CompilerParams(
            # Layouts are stated, not inferred: an inferred layout could change a sum's order.
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            approx_math=True,
        ),
        interpret=plgpu.InterpretGPUParams() if interpret else None,
    )
