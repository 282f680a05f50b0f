"""Split-K for the quantized matmul: the order of its sums, which both of its kernels keep.

Only the left operand of `wgmma` can come from registers, where weights are dequantized. So the
kernels compute the transposed matmul, 64 rows of a weight to a warpgroup. That leaves too little
work to fill the GPU, so K is cut into splits, by the weight's shape alone. Each split is summed
from zero, and their sums are added first to last.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.common import mosaic
from pallas_kernels.matmul.hopper.packed import GRAIN, Packed
from pallas_kernels.matmul.hopper.windows import Windows

# Four thread blocks for each SM of an H200. Results depend on it, so it can't follow the device.
_TARGET_THREAD_BLOCKS = 528
_MAX_SPLITS = 8
_FEW_WINDOWS = 32  # Splits must not depend on the number of windows, so they assume this many.
_FEWEST_WINDOWS = 4
_LONG_UNITS = 20  # A block that takes so many in turn is worth cutting in two.


@dataclasses.dataclass(frozen=True)
class Splits:
    count: int  # A power of two.
    units: int  # Of K.

    @staticmethod
    def of(weight: Packed, windows: Windows | None) -> "Splits":
        blocks, units = weight.words.shape[:2]
        if windows is not None:
            each = windows.size // GRAIN
            blocks = each * _FEW_WINDOWS
            if units >= _LONG_UNITS:  # A lone row's experts would leave the GPU half empty.
                blocks = min(blocks, max(each * _FEWEST_WINDOWS, _TARGET_THREAD_BLOCKS // 2))
        most = min(_MAX_SPLITS, _TARGET_THREAD_BLOCKS // blocks, units // Splits(1, units).stride)
        return Splits(1 << max(most, 1).bit_length() - 1, units)

    @property
    def stride(self) -> int:
        """Splits are cut at multiples of this many units."""
        return math.gcd(self.units, 2)

    @property
    def longest(self) -> int:
        """In units. The last split is this long."""
        return mosaic.round_up(self.units, self.count * self.stride) // self.count

    def start(self, split: jax.Array | int) -> jax.Array:
        """The first unit of `split`."""
        return jax.lax.div(jnp.int32(split * (self.units // self.stride)), self.count) * self.stride


def output_tile(
    sums: Sequence[jax.Array],
    gains: Sequence[jax.Array],
    biases: Sequence[jax.Array],
    epilogue: Callable[..., jax.Array],
    out_dtype: DTypeLike,
) -> jax.Array:
    """In a kernel: from each weight's sums [64, rows] to the output, laid out to be transposed."""
    shape = sums[0].shape
    parts = [s * mosaic.along_rows(g, shape) for s, g in zip(sums, gains, strict=True)]
    for i, bias in enumerate(biases):
        parts[i] += mosaic.along_rows(bias.astype(jnp.float32), shape)
    return plgpu.layout_cast(epilogue(*parts).astype(out_dtype), plgpu.Layout.WGMMA_TRANSPOSED)
