"""The matmul on a TPU: 16-bit or quantized, and for MoE.

One accumulator takes the tiles of K from first to last, and their depth depends on K alone.

A quantized weight is held transposed. Its K then runs along sublanes, where Mosaic unpacks a word
into neighbouring rows, and a group's scales are one row that is broadcast over them.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from pallas_kernels.common.tpu_parts import LANES, SUBLANES, Interpret, fixed_dot
from pallas_kernels.matmul.gating import Activation
from pallas_kernels.matmul.tiled import UNIT, Routing, Words, gated

_DEPTHS, _WIDTHS = (1024, 768, 512, 256, 128), (512, 384, 256, 128)  # Of a tile, in K and in N.
# A TPU's vector unit has no arithmetic in these types, and the wider one holds all their values.
_WIDER = {"float16": jnp.float32, "float8_e8m0fnu": jnp.bfloat16}


def _depth(k: int) -> int:
    return next(depth for depth in _DEPTHS if (k + -k % UNIT) % depth == 0)


def pack(weight: Words) -> Words:
    """Words, scales and zeros are each [tiles along K, their rows in a tile, N]. So are gains."""
    n, k = weight.shape
    codes = weight.words.T
    steps = pl.cdiv(k, _depth(k))
    words = sum(codes[byte::4].astype(jnp.uint32) << 8 * byte for byte in range(4))

    def tiled(x: Any) -> Any:
        if x is None:
            return None
        return x.astype(_WIDER.get(x.dtype.name, x.dtype)).T.reshape(steps, -1, n)

    return dataclasses.replace(
        weight,
        words=jnp.reshape(words, (steps, -1, n)),
        scales=tiled(weight.scales),
        zeros=tiled(weight.zeros),
        gains=weight.gains.reshape(1, 1, n),
    )


def _from_e2m1(codes: jax.Array) -> jax.Array:
    """Decodes FP4 by hand, since only TPU7x has this cast."""
    # Read as if it were normal, a subnormal 0 or 0.5 comes out as 0.5 or 0.75.
    normal = jax.lax.bitcast_convert_type(((codes & 7) << 22) + (126 << 23), jnp.float32)
    size = jnp.minimum(normal, 2 * normal - 1)
    return jnp.where(codes < 8, size, -size)


def _dequantize(tile: Words) -> jax.Array:
    """In a kernel: float32 [depth, width], without the gains."""
    if tile.kind == "fp8":
        values = pltpu.bitcast(tile.words[...], jnp.float8_e4m3fn).astype(jnp.float32)
    else:
        codes = pltpu.bitcast(tile.words[...], jnp.uint4).astype(jnp.int32)
        values = _from_e2m1(codes) if tile.kind == "fp4" else codes.astype(jnp.float32)
    groups = values.reshape(-1, tile.group, values.shape[1])
    if tile.zeros is not None:
        groups -= tile.zeros[...].astype(jnp.int32).astype(jnp.float32)[:, None]
    elif tile.kind == "int4":
        groups -= 8
    if tile.scales is not None:
        groups *= tile.scales[...].astype(jnp.float32)[:, None]
    return groups.reshape(values.shape)


def _within(tile: jax.Array, k: int, step: jax.Array) -> jax.Array:
    """In a kernel: a 16-bit tile with zeros past K, since padding would copy the weight."""
    depth = tile.shape[1]
    if k % depth == 0:
        return tile
    columns = step * depth + jax.lax.broadcasted_iota(jnp.int32, tile.shape, 1)
    return jnp.where(columns < k, tile.astype(jnp.float32), 0).astype(tile.dtype)


def _padded(weight: jax.Array | Words, count: int, n: int) -> jax.Array | Words:
    """Each of `count` matrices in whole tiles. That costs nothing for the usual sizes."""

    def pad(x: jax.Array, axis: int) -> jax.Array:
        each = x.reshape(*x.shape[:axis], count, -1, *x.shape[axis + 1 :])
        extra = [(0, n - size if i == axis + 1 else 0) for i, size in enumerate(each.shape)]
        return jnp.pad(each, extra).reshape(*x.shape[:axis], -1, *x.shape[axis + 1 :])

    if isinstance(weight, Words):
        return jax.tree.map(lambda x: pad(x, 2), dataclasses.replace(weight, columns=None))
    return pad(weight, 0)


def grouped_matmul(
    x: jax.Array,
    weights: Sequence[jax.Array | Words],
    routing: Routing | None,
    dtype: DTypeLike,
    activation: Activation,
    biases: Sequence[jax.Array],
    *,
    interpret: Interpret,
) -> jax.Array:
    """See `tiled.Matmuls`."""
    if routing is None:
        size = min(256, len(x) + -len(x) % SUBLANES)
        routing = Routing(1, jnp.zeros(pl.cdiv(len(x), size), jnp.int32), None)
    else:
        x = x if routing.rows is None else x[routing.rows.ravel()]
        size = len(x) // len(routing.matrices)
    rows, k = x.shape
    count = routing.count
    real_n = weights[0].shape[0] // count
    # A lone matrix may end inside a tile, but an expert must start where one does.
    n = real_n if count == 1 else real_n + -real_n % LANES
    depth = _depth(k)
    width = next(width for width in _WIDTHS if (n + -n % LANES) % width == 0)
    tiles = len(routing.matrices)
    columns = pl.cdiv(n, width)
    steps = pl.cdiv(k, depth)
    x = jnp.pad(x, ((0, tiles * size - rows), (0, steps * depth - k)))
    weights = [_padded(weight, count, n) for weight in weights]
    biases = [
        jnp.pad(b.reshape(count, -1), ((0, 0), (0, n - real_n))).reshape(1, 1, -1) for b in biases
    ]

    def body(
        matrices: Any, x: Any, weights: list[Any], biases: list[Any], out: Any, *sums: Any
    ) -> None:
        step = pl.program_id(2)

        @pl.when(step == 0)
        def _() -> None:
            for total in sums:
                total[...] = jnp.zeros_like(total)

        for total, weight in zip(sums, weights, strict=True):
            if isinstance(weight, Words):
                total[...] += fixed_dot(x[...], _dequantize(weight).astype(x.dtype))
            else:
                total[...] += fixed_dot(x[...], _within(weight[...], k, step), transposed=True)

        @pl.when(step == steps - 1)
        def _() -> None:
            gains = (w.gains[...] if isinstance(w, Words) else 1 for w in weights)
            whole = [total[...] * gain for total, gain in zip(sums, gains, strict=True)]
            for i, bias in enumerate(biases):
                whole[i] += bias[...]
            out[...] = gated(activation, *whole).astype(out.dtype)

    def spec(array: jax.Array) -> pl.BlockSpec:
        def index_map(column: Any, tile: Any, step: Any, matrices: Any) -> tuple[Any, ...]:
            column += jnp.maximum(matrices[tile], 0) * columns
            return (column, step) if array.ndim == 2 else (step if len(array) > 1 else 0, 0, column)

        block = (width, depth) if array.ndim == 2 else (None, array.shape[1], width)
        return pl.BlockSpec(block, index_map)

    # The tiles in use come first, so the grid ends with them.
    used = tiles if count == 1 else jnp.maximum((routing.matrices >= 0).sum(), 1)
    return pl.pallas_call(
        body,
        name="product",
        out_shape=jax.ShapeDtypeStruct((tiles * size, n), dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(columns, used, steps),
            in_specs=[
                pl.BlockSpec((size, depth), lambda column, tile, step, _: (tile, step)),
                jax.tree.map(spec, weights),
                jax.tree.map(spec, biases),
            ],
            out_specs=pl.BlockSpec((size, width), lambda column, tile, step, _: (tile, column)),
            scratch_shapes=[pltpu.VMEM((size, width), jnp.float32)] * len(weights),
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary", "arbitrary")
        ),
        interpret=interpret,
    )(routing.matrices, x, weights, biases)[:rows, :real_n]
