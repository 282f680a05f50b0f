"""Top-k, top-p and min-p, found by searching for a threshold rather than by sorting.

Every sum here is over integers, so its order can't change the result.
"""

import jax
import jax.numpy as jnp

from specjax.sampling.logprobs import log_normalizer

_BITS_A_PASS = 2
_WHOLE = 2.0**30  # A probability of one.


def _sortable(x: jax.Array) -> jax.Array:
    """float32 -> uint32 in the same order."""
    bits = jax.lax.bitcast_convert_type(jnp.where(x == 0, 0.0, x), jnp.uint32)
    return jnp.where(x < 0, ~bits, bits | jnp.uint32(1 << 31))


def _keep_heaviest(scores: jax.Array, weights: jax.Array, needed: jax.Array) -> jax.Array:
    """Keeps the highest scores [..., vocab] until their weights reach needed [...]. Ties stay."""
    keys = _sortable(scores)

    def refine(i: jax.Array, threshold: jax.Array) -> jax.Array:
        shift = (32 - _BITS_A_PASS * (i + 1)).astype(jnp.uint32)
        best = threshold
        for digit in range(1, 2**_BITS_A_PASS):
            trial = threshold | jnp.uint32(digit) << shift
            enough = jnp.where(keys >= trial[..., None], weights, 0).sum(axis=-1) >= needed
            best = jnp.where(enough, trial, best)
        return best

    lowest = jnp.zeros(scores.shape[:-1], jnp.uint32)
    threshold = jax.lax.fori_loop(0, 32 // _BITS_A_PASS, refine, lowest)
    return jnp.where(keys >= threshold[..., None], scores, -jnp.inf)


def _top_k(scores: jax.Array, k: jax.Array) -> jax.Array:
    return _keep_heaviest(scores, jnp.int32(1), k[:, None])


def _top_p(scores: jax.Array, p: jax.Array) -> jax.Array:
    weights = jnp.round(jnp.exp(scores - log_normalizer(scores)[..., None]) * _WHOLE)
    weights = weights.astype(jnp.int32)
    total = weights.sum(axis=-1)
    return _keep_heaviest(
        scores, weights, jnp.clip((total * p[:, None]).astype(jnp.int32), 1, total)
    )


def truncate(scores: jax.Array, top_k: jax.Array, top_p: jax.Array, min_p: jax.Array) -> jax.Array:
    """Sets the excluded scores [batch, nodes, vocab] to -inf. The options are each [batch]."""
    for keep, option, used in ((_top_k, top_k, top_k > 0), (_top_p, top_p, top_p < 1)):
        kept = jax.lax.cond(used.any(), keep, lambda scores, _: scores, scores, option)
        scores = jnp.where(used[:, None, None], kept, scores)
    lowest = scores.max(axis=-1, keepdims=True) + jnp.log(min_p)[:, None, None]
    return jnp.where(scores >= lowest, scores, -jnp.inf)
