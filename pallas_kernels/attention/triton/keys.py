"""Reads a row's keys by their positions, from pages or from the uncommitted ones."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp

from pallas_kernels.attention.inputs import KVContext
from pallas_kernels.attention.tiles import tree_paths
from pallas_kernels.common import triton_parts as triton
from pallas_kernels.common.triton_parts import Ref, static
from pallas_kernels.ragged import RaggedBatch

type Source = Literal["cached", "new", "either"]


def _as_rows(x: jax.Array) -> jax.Array:
    """FP8 goes in pairs: Pallas's offsets overflow in an array of 2 to 4 GiB of single bytes."""
    rows = x.reshape(-1, x.shape[-1])
    if x.dtype != jnp.uint8:
        return rows
    return jax.lax.bitcast_convert_type(rows.reshape(len(rows), -1, 2), jnp.int16)


def _read(ref: Ref, rows: jax.Array, live: jax.Array, start: int, width: int) -> jax.Array:
    if ref.dtype != jnp.int16:
        return triton.read(ref, rows, live, start, width)
    pairs = triton.read(ref, rows, live, start // 2, width // 2)
    # Not `triton.interleave`: after that, Triton groups a matmul's terms in another way.
    shifts = (8 - 8 * jnp.arange(2)).astype(jnp.int16)
    return triton.from_e4m3(pairs[:, :, None] << shifts[None, None]).reshape(len(rows), width)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Keys:
    """A kernel's argument. The arrays of keys have a row for each token, part and head."""

    new: Any  # The rows' own keys, and then the earlier ones.
    pool: Any  # None without a KV cache, as are the next two.
    layer: Any
    page_table: Any
    paths: Any  # `tree_paths`, or None if there is no tree.
    starts: Any
    lengths: Any
    is_tree: Any
    parts: int = static()  # 2 for a key and a value, or 1 if a key begins with its value.
    heads: int = static()
    pages: int = static()
    page_size: int = static()

    @staticmethod
    def of(kv: jax.Array, past: KVContext | None, batch: RaggedBatch) -> "Keys":
        """kv is [rows, parts, heads, width]."""
        paths = None if batch.visible is None else tree_paths(batch, batch.visible)
        requests = paths, batch.starts, batch.lengths, batch.is_tree.astype(jnp.int32)
        _, parts, heads, _ = kv.shape
        if past is None:
            return Keys(_as_rows(kv), None, None, None, *requests, parts, heads, 0, 0)
        if past.earlier is not None:
            kv = jnp.concatenate([kv, past.earlier])
        _, pages, _, _, page_size, _ = past.pool.shape
        cache = _as_rows(past.pool), past.layer, batch.page_table
        return Keys(_as_rows(kv), *cache, *requests, parts, heads, pages, page_size)

    @property
    def most_cached(self) -> int:
        return 0 if self.pool is None else self.page_table.shape[1] * self.page_size


class Reader:
    """In a kernel: one head of a request's keys. In a tree, they are those that `row` sees."""

    def __init__(self, keys: Keys, request: jax.Array, head: Any, row: Any = None) -> None:
        self.keys = keys
        self.length = keys.lengths[request]
        self.start = keys.starts[request]
        self._request = request
        self._head = head
        self._row = None if keys.paths is None else row
        self._is_tree = None if self._row is None else keys.is_tree[request] != 0
        self._layer = 0 if keys.pool is None else keys.layer[0]

    def read(
        self, at: jax.Array, live: jax.Array, source: Source, part: int, piece: tuple[int, int]
    ) -> jax.Array:
        """[positions, columns], with zeros where not `live`. `piece` is a start and a width."""
        keys = self.keys
        if keys.pool is None or source == "new":
            return _read(keys.new, self._new_rows(at, part), live, *piece)
        if source == "cached":
            found = _read(keys.pool, self._pool_rows(at, part), live, *piece)
            return found.astype(keys.new.dtype)
        is_cached = at < self.length
        cached = self.read(at, live & is_cached, "cached", part, piece)
        new = self.read(at, live & ~is_cached, "new", part, piece)
        return jnp.where(is_cached[:, None], cached, new)

    def _pool_rows(self, at: jax.Array, part: int) -> jax.Array:
        keys = self.keys
        column = jnp.clip(at // keys.page_size, 0, keys.page_table.shape[1] - 1)
        page = self._layer * keys.pages + keys.page_table[self._request, column]
        stack = (page * keys.parts + part) * keys.heads + self._head
        return stack * keys.page_size + at % keys.page_size

    def _new_rows(self, at: jax.Array, part: int) -> jax.Array:
        keys = self.keys
        depth = at - self.length
        token = self.start + depth
        if self._is_tree is not None:
            on_path = keys.paths[self._row, jnp.clip(depth, 0, keys.paths.shape[1] - 1)]
            token = jnp.where(self._is_tree, on_path, token)
        return (token * keys.parts + part) * keys.heads + self._head
