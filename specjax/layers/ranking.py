"""Picks the highest of a few scores without sorting: on a GPU a sort costs a whole layer."""

import jax
import jax.numpy as jnp


def best(scores: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """The `k` highest along a short last axis, best first, and their places. NaN counts as -inf."""
    scores = jnp.where(jnp.isnan(scores), -jnp.inf, scores)
    if k == 1:
        return scores.max(axis=-1, keepdims=True), scores.argmax(axis=-1, keepdims=True)
    index = jnp.arange(scores.shape[-1])
    mine, other = scores[..., None], scores[..., None, :]
    rank = jnp.sum((other > mine) | ((other == mine) & (index < index[:, None])), axis=-1)
    chosen = rank[..., None, :] == jnp.arange(min(k, len(index)))[:, None]
    return jnp.where(chosen, other, 0).sum(axis=-1), jnp.where(chosen, index, 0).sum(axis=-1)
