"""RMS norm on a TPU: the reference, as a kernel whose tile is the same in every batch."""

import functools

import jax
import jax.numpy as jnp

from pallas_kernels.common.tpu_parts import SUBLANES, Interpret, map_kernel, padded
from pallas_kernels.norm import reference


def add_norm(
    x: jax.Array,
    residual: jax.Array,
    weight: jax.Array,
    x_weight: jax.Array | None = None,
    factor: jax.Array | None = None,
    *,
    eps: float,
    interpret: Interpret,
) -> tuple[jax.Array, jax.Array]:
    """See `reference.add_norm`."""
    rows, width = x.shape
    tiles = [padded(y, 0, SUBLANES).reshape(-1, SUBLANES, width) for y in (x, residual)]
    gains = jax.tree.map(
        lambda y: jnp.broadcast_to(y.astype(jnp.float32), (1, width)), (weight, x_weight, factor)
    )
    function = functools.partial(reference.add_norm, eps=eps)
    normed, total = map_kernel(function, tiles, gains, name="add_norm", interpret=interpret)
    return normed.reshape(-1, width)[:rows], total.reshape(-1, width)[:rows]
