"""Copies blocks of 64 keys and values out of the paged pool, for pages of any power of two."""

import dataclasses
from typing import NamedTuple

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels import mosaic
from pallas_kernels.attention.hopper.order import BLOCK
from pallas_kernels.attention.inputs import Past
from pallas_kernels.mosaic import Ref


class Stages(NamedTuple):
    """Where blocks land in shared memory."""

    landed: Ref  # [stages, 2, BLOCK, head_dim], in the pool's type
    widened: Ref  # [2, BLOCK, head_dim] in 16 bits, for an FP8 pool
    arrived: Ref

    @staticmethod
    def scratch(past: Past, count: int, dtype: DTypeLike) -> "Stages":
        shape = 2, BLOCK, past.pool.shape[-1]
        return Stages(
            mosaic.swizzled((count, *shape), past.pool.dtype),
            mosaic.swizzled(shape, dtype) if past.pool.dtype == jnp.uint8 else None,
            plgpu.Barrier(num_arrivals=copies_a_block(past), num_barriers=count),
        )

    def wait(self, stage: jax.Array) -> Ref:
        """The block [2, BLOCK, head_dim] in 16 bits. It lasts until the next wait or fetch."""
        plgpu.barrier_wait(self.arrived.at[stage])
        if self.widened is None:
            return self.landed.at[stage]
        for which in range(2):
            bits = plgpu.load(self.landed.at[stage, which], layout=mosaic.MATRIX)
            exact = jax.lax.bitcast_convert_type(bits, jnp.float8_e4m3fn).astype(jnp.float32)
            self.widened[which] = exact.astype(self.widened.dtype)
        plgpu.commit_smem()
        return self.widened


def copies_a_block(past: Past) -> int:
    """The arrivals that a barrier must expect for one block."""
    return 2 * max(1, BLOCK // past.pool.shape[4])


def capacity_in_blocks(past: Past) -> int:
    return -(-past.page_table.shape[1] * past.pool.shape[4] // BLOCK)


def flat_pool(past: Past) -> Past:
    """Merges the pool's leading axes, since a copy takes five at most, tiling included."""
    return dataclasses.replace(past, pool=past.pool.reshape(-1, *past.pool.shape[4:]))


@dataclasses.dataclass(frozen=True)
class Reader:
    """One KV head of one request, inside a kernel that was given `flat_pool(past)`."""

    past: Ref
    pool_shape: tuple[int, ...]
    request: jax.Array
    head: jax.Array

    def fetch(self, block: jax.Array, stages: Stages, stage: jax.Array | int) -> None:
        """Starts copying a block."""
        into, barrier = stages.landed.at[stage], stages.arrived.at[stage]
        _, pages, _, kv_heads, page_size, _ = self.pool_shape
        size, last = min(page_size, BLOCK), self.past.page_table.shape[1] - 1
        for row in range(0, BLOCK, size):
            position = block * BLOCK + row
            entry = jnp.minimum(jax.lax.div(position, page_size), last)
            page = self.past.layer[0] * pages + self.past.page_table[self.request, entry]
            rows = pl.ds(jax.lax.rem(block, page_size // size) * size, size)
            for which in range(2):
                source = self.past.pool.at[(page * 2 + which) * kv_heads + self.head, rows]
                plgpu.copy_gmem_to_smem(source, into.at[which, pl.ds(row, size)], barrier)
