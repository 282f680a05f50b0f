"""The paged pool of keys and values. A forward pass only reads it; `write` commits afterwards."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint

from pallas_kernels.attention.inputs import to_pool


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PagedKV:
    """A pool, as a batch of requests sees it."""

    pool: jax.Array  # [layers, pages, 2, kv_heads, page_size, head_dim]
    page_table: jax.Array  # int32 [batch, pages a request]
    lengths: jax.Array  # int32 [batch]

    def write(self, kv: jax.Array, counts: jax.Array, hidden: jax.Array) -> jax.Array:
        """Returns the pool with the first counts[b] tokens of `kv` appended to each request.

        kv is [layers, batch, 2, kv_heads, tokens, head_dim]. Other tokens are written nowhere.
        `hidden` is the output of the pass that made `kv`.
        """
        # Always adds zero, but orders the write after the last layer's read. Without that order
        # XLA copies the whole pool.
        counts += hidden.ravel()[0] * 0 > 1
        _, pages, _, kv_heads, page_size, head_dim = self.pool.shape
        rows = math.prod(self.pool.shape[:-1])
        layer, request, which, head, token = jnp.indices(kv.shape[:-1], sparse=True)
        position = self.lengths[request] + token
        page = layer * pages + self.page_table[request, position // page_size]
        row = ((page * 2 + which) * kv_heads + head) * page_size + position % page_size
        # One flat index: XLA would transpose the whole pool to scatter along several axes.
        row = jnp.where(token < counts[request], row, rows)
        flat = self.pool.reshape(rows, head_dim).at[row].set(to_pool(kv, self.pool), mode="drop")
        # With a single KV head XLA may pick another layout here, and then copy the pool back.
        return with_layout_constraint(flat.reshape(self.pool.shape), Layout(tuple(range(6))))
