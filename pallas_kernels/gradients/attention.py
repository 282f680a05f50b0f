"""Causal attention over sequences of one length, a block of queries at a time.

The backward pass computes each block's scores again, so no [length, length] array ever exists.
"""

import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.ragged import RaggedBatch

_BLOCK = 128
# The blocks form so many loops, each over only the keys that its queries can see.
_LOOPS = 4
_CUDNN_WIDTH = 128


def _einsum(spec: str, dtype: DTypeLike, a: jax.Array, b: jax.Array) -> jax.Array:
    """Rounds its operands to `dtype`, and sums in float32."""
    product = functools.partial(jnp.einsum, spec, preferred_element_type=jnp.float32)
    # XLA on a CPU has no batched matmul of 16-bit operands that accumulates in float32.
    return jax.lax.platform_dependent(
        a, b, cpu=product, default=lambda a, b: product(a.astype(dtype), b.astype(dtype))
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _product(axes: tuple[str, str, str], dtype: DTypeLike, a: jax.Array, b: jax.Array) -> jax.Array:
    """An einsum of float32 arrays. Its two backward matmuls take operands in `dtype` too."""
    return _einsum("{},{}->{}".format(*axes), dtype, a, b)


def _product_backward(
    axes: tuple[str, str, str], dtype: DTypeLike, saved: tuple[jax.Array, ...], dy: jax.Array
) -> tuple[jax.Array, jax.Array]:
    left, right, out = axes
    a, b = saved
    return _product((out, right, left), dtype, dy, b), _product((left, out, right), dtype, a, dy)


_product.defvjp(lambda axes, dtype, *x: (_product(axes, dtype, *x), x), _product_backward)


def attend(
    q: jax.Array,
    kv: jax.Array,
    past: None,
    batch: RaggedBatch,
    sinks: jax.Array | None,
    scale: jax.Array | float,
    value_width: int,
    selected: jax.Array | None = None,
    *,
    dtype: DTypeLike,
) -> jax.Array:
    """As `attention.reference.attend`. With `selected` [rows, any], a row sees those positions."""
    _, kv_heads, group, _ = q.shape
    sequences = len(batch.lengths)
    length = batch.longest_chunk
    size = min(_BLOCK, length)
    kv = kv.astype(jnp.float32).reshape(sequences, length, *kv.shape[1:])

    def in_blocks(x: jax.Array) -> jax.Array:
        """[rows, ...] -> [blocks, sequences, size, ...]. The last row fills the last block."""
        x = x.reshape(sequences, length, *x.shape[1:])
        x = jnp.pad(x, [(0, 0), (0, -length % size)] + [(0, 0)] * (x.ndim - 2), mode="edge")
        return x.reshape(sequences, -1, size, *x.shape[2:]).swapaxes(0, 1)

    @jax.checkpoint
    def attend_block(keys: jax.Array, values: jax.Array, block: tuple[jax.Array, ...]) -> jax.Array:
        queries, newest, oldest, chosen = block
        positions = jnp.arange(keys.shape[1])
        seen = positions <= newest[..., None]
        if oldest is not None:
            seen &= positions >= oldest[..., None]
        if chosen is not None:
            sequence, row, _ = jnp.indices(chosen.shape, sparse=True)
            marks = jnp.zeros_like(seen).at[sequence, row, chosen]
            seen &= marks.set(True, mode="drop", wrap_negative_indices=False)
        scores = _product(("bthgd", "bshd", "bhgts"), dtype, queries.astype(jnp.float32), keys)
        scores = jnp.where(seen[:, None, None], scores * scale, -jnp.inf)
        normalizer = jax.nn.logsumexp(scores, axis=-1, keepdims=True)
        if sinks is not None:
            normalizer = jnp.logaddexp(normalizer, sinks.reshape(kv_heads, group, 1, 1))
        return _product(("bhgts", "bshd", "bthgd"), dtype, jnp.exp(scores - normalizer), values)

    blocks = jax.tree.map(in_blocks, (q, batch.positions, batch.oldest, selected))
    count = len(blocks[0])
    step = max(-(-count // _LOOPS), 2)
    parts = []
    for first in range(0, count, step):
        seen = kv[:, : (first + step) * size]
        run = functools.partial(attend_block, seen[:, :, 0], seen[:, :, -1, :, :value_width])
        parts.append(jax.lax.map(run, jax.tree.map(lambda x, i=first: x[i : i + step], blocks)))
    out = jnp.concatenate(parts).swapaxes(0, 1).reshape(sequences, -1, kv_heads, group, value_width)
    return out[:, :length].reshape(-1, kv_heads, group, value_width)


def attend_with_cudnn(
    q: jax.Array,
    kv: jax.Array,
    past: None,
    batch: RaggedBatch,
    sinks: jax.Array | None,
    scale: jax.Array | float,
    value_width: int,
    *,
    dtype: DTypeLike,
) -> jax.Array:
    """As `attend` for GQA, on which it falls back. cuDNN's backward pass is one kernel."""
    length = batch.longest_chunk
    is_plain = sinks is None and batch.oldest is None and dtype == jnp.bfloat16
    if not (is_plain and length > _BLOCK and value_width <= _CUDNN_WIDTH):
        return attend(q, kv, past, batch, sinks, scale, value_width, dtype=dtype)
    if isinstance(scale, jax.Array):  # It holds an FP8 cache's scale, and cuDNN's is a constant.
        q = q * scale
        scale = 1.0

    def by_sequence(x: jax.Array) -> jax.Array:
        x = x.astype(dtype).reshape(len(batch.lengths), length, -1, value_width)
        return jnp.pad(x, [(0, 0), (0, -length % _BLOCK), (0, 0), (0, 0)])

    inputs = map(by_sequence, (q, kv[:, 0], kv[:, 1]))
    out = jax.nn.dot_product_attention(*inputs, scale=scale, is_causal=True, implementation="cudnn")
    return out[:, :length].reshape(q.shape).astype(jnp.float32)


def latent_attention(
    q: jax.Array,
    keys: jax.Array,
    past: None,
    batch: RaggedBatch,
    selected: jax.Array | None = None,
    *,
    scale: float,
    value_width: int,
) -> jax.Array:
    """As `mla.reference.latent_attention`, or with `selected` as its `sparse_attention`."""
    settings = scale, value_width, selected
    out = attend(q[:, None], keys[:, None, None], past, batch, None, *settings, dtype=q.dtype)
    return out[:, 0].astype(q.dtype)
