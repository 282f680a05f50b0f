"""MLA, and the indexer's selection of keys for sparse MLA, in plain JAX. These define the answer.

All three operations take the same three arguments about keys:

    keys   [rows, width]: each row's own.
    past   the ones from before, in a pool [layers, pages, 1, 1, page_size, width], or None.
    plan   what the back end's `plan_latent` made of the batch, which has no window.

Here each row gathers its own keys by position, and its heads share them.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from pallas_kernels.attention.inputs import KVContext, from_pool
from pallas_kernels.attention.tiles import uncommitted
from pallas_kernels.mla.positions import KeyMap, most_keys
from pallas_kernels.mla.sizes import LatentSizes
from pallas_kernels.ragged import RaggedBatch

_KEYS_A_STEP = 64
_MASKED = -1e30

# The running maximum and sum [rows, heads], and the weighted values.
type _Softmax = tuple[jax.Array, jax.Array, jax.Array]
# Positions [rows, n] -> their keys, float32 [rows, n, width]. Position -1 has a key of zeros.
type _Read = Callable[[jax.Array], jax.Array]


def plan_latent(batch: RaggedBatch, *, sizes: LatentSizes) -> RaggedBatch:
    """Lays out the operations' work, once for all the layers of one kind."""
    return batch


def reader(keys: jax.Array, past: KVContext | None, batch: RaggedBatch) -> _Read:
    """Gathers each row's keys by position."""
    key_map = KeyMap.of(batch)
    keys = uncommitted(keys, past, batch).astype(jnp.float32)

    def read(positions: jax.Array) -> jax.Array:
        found = jnp.take(keys, key_map.indices(positions), axis=0, mode="clip")
        if past is not None:
            page_size = past.pool.shape[4]
            pages = key_map.pages(positions, page_size)
            cached = past.pool[past.layer[0], pages, 0, 0, positions % page_size]
            cached = from_pool(cached[..., : keys.shape[1]], jnp.float32)
            found = jnp.where((positions < key_map.cached)[..., None], cached, found)
        # Mask with `where`, not by multiplying: a slot that the request doesn't own may hold NaN.
        return jnp.where(positions[..., None] >= 0, found, 0)

    return read


def _longest(past: KVContext | None, batch: RaggedBatch) -> jax.Array | int:
    """The most positions that a row sees. With no cache it is static, so loops have a gradient."""
    return most_keys(batch) if past is None else batch.positions.max() + 1


def _run(last: jax.Array, index: jax.Array, span: int) -> jax.Array:
    """[rows, span]: the `index`-th run of positions, with -1 after each row's `last`."""
    positions = index * span + jnp.arange(span)
    return jnp.where(positions <= last[:, None], positions, -1)


def _attend(
    q: jax.Array,
    read: _Read,
    positions_of: Callable[[jax.Array], jax.Array],
    steps: jax.Array | int,
    scale: float,
    value_width: int,
) -> jax.Array:
    """An online softmax over `steps` runs of positions [rows, n], where -1 is no position."""
    scaled = q.astype(jnp.float32) * scale

    @jax.checkpoint  # Or a gradient would keep every row's copy of the keys.
    def step(index: jax.Array, state: _Softmax) -> _Softmax:
        row_max, row_sum, out = state
        positions = positions_of(index)
        keys = read(positions)
        scores = jnp.einsum("rhw,rsw->rhs", scaled, keys, precision="highest")
        scores = jnp.where(positions[:, None] >= 0, scores, -jnp.inf)
        new_max = jnp.maximum(row_max, scores.max(axis=-1))
        weights = jnp.exp(scores - new_max[..., None])
        rescale = jnp.exp(row_max - new_max)
        added = jnp.einsum("rhs,rsw->rhw", weights, keys[..., :value_width], precision="highest")
        return new_max, row_sum * rescale + weights.sum(axis=-1), out * rescale[..., None] + added

    zeros = jnp.zeros(q.shape[:2])
    fresh = zeros + _MASKED, zeros, jnp.zeros((*q.shape[:2], value_width))
    _, row_sum, out = jax.lax.fori_loop(0, steps, step, fresh)
    return (out / row_sum[..., None]).astype(q.dtype)


def latent_attention(
    q: jax.Array,
    keys: jax.Array,
    past: KVContext | None,
    plan: RaggedBatch,
    *,
    scale: float,
    value_width: int,
) -> jax.Array:
    """q [rows, heads, width] -> [rows, heads, value_width].

    A key's first `value_width` columns are its value too. In uncommitted keys those are finite,
    even where the other columns are not.
    """
    last = plan.positions
    steps = -(-_longest(past, plan) // _KEYS_A_STEP)
    read = reader(keys, past, plan)
    return _attend(q, read, lambda i: _run(last, i, _KEYS_A_STEP), steps, scale, value_width)


def by_runs(score: Callable[[jax.Array], jax.Array], positions: jax.Array, span: int) -> jax.Array:
    """Scores positions [rows, n], `span` of them at a time, so that few keys are held at once."""
    runs = positions.reshape(len(positions), -1, span).swapaxes(0, 1)
    return jax.lax.map(score, runs).swapaxes(0, 1).reshape(positions.shape)


def _scores(
    q: jax.Array,
    weights: jax.Array,
    keys: jax.Array,
    past: KVContext | None,
    batch: RaggedBatch,
    positions: jax.Array,
) -> jax.Array:
    """The indexer's scores for positions [rows, n], where n is a multiple of 64."""
    q = q.astype(jnp.float32)
    read = reader(keys, past, batch)

    def score(positions: jax.Array) -> jax.Array:
        dots = jnp.einsum("rhw,rsw->rhs", q, read(positions), precision="highest")
        return (weights[..., None] * jnp.maximum(dots, 0)).sum(axis=1)

    return by_runs(score, positions, _KEYS_A_STEP)


def select_keys(
    q: jax.Array,
    weights: jax.Array,
    keys: jax.Array,
    past: KVContext | None,
    plan: RaggedBatch,
    *,
    top_k: int,
    scores: Callable[..., jax.Array] = _scores,
) -> jax.Array:
    """Each row's `top_k` best positions in rising order, then -1: int32 [rows, top_k].

    A key's score is the sum over heads of weights [rows, heads] * relu(q . key), for
    q [rows, heads, width]. The earlier position wins a tie, and NaN counts as infinity.
    `scores` is a back end's kernel for those, to use in place of this module's.
    """
    type Best = tuple[jax.Array, jax.Array]
    last = plan.positions
    span = top_k + -top_k % _KEYS_A_STEP

    def step(index: jax.Array, best: Best) -> Best:
        positions = _run(last, index, span)
        new = scores(q, weights, keys, past, plan, positions)
        # `top_k` tells -0 from 0, and a visible key must outscore a masked one.
        new = jnp.nan_to_num(jnp.where(new == 0, 0, new), nan=jnp.inf)
        new = jnp.where(positions >= 0, new, -jnp.inf)
        # Stable, and the earlier come first.
        highest, kept = jax.lax.top_k(jnp.hstack([best[0], new]), top_k)
        return highest, jnp.take_along_axis(jnp.hstack([best[1], positions]), kept, axis=1)

    none = jnp.full((len(q), top_k), -jnp.inf, jnp.float32), jnp.full((len(q), top_k), -1, "int32")
    _, positions = jax.lax.fori_loop(0, -(-_longest(past, plan) // span), step, none)
    return jnp.sort(positions.astype(jnp.uint32), axis=1).astype(jnp.int32)


def sparse_attention(
    q: jax.Array,
    keys: jax.Array,
    past: KVContext | None,
    plan: RaggedBatch,
    selected: jax.Array,
    *,
    scale: float,
    value_width: int,
    attend: Callable[..., jax.Array] = _attend,
) -> jax.Array:
    """`latent_attention` over the positions that `select_keys` gave. No others are read.

    `attend` is a back end's softmax, to use in place of this module's.
    """
    top_k = selected.shape[1]
    span = min(top_k, _KEYS_A_STEP)
    runs = jnp.pad(selected, ((0, 0), (0, -top_k % span)), constant_values=-1)
    runs = runs.reshape(len(q), -1, span)
    least = min if past is None else jnp.minimum
    steps = -(-least(_longest(past, plan), top_k) // span)
    return attend(q, reader(keys, past, plan), lambda i: runs[:, i], steps, scale, value_width)
