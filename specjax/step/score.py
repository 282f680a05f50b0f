"""Logprobs of a prompt's own tokens, a tile at a time, as a chunk's logits can take gigabytes."""

import jax

from specjax.models.decoder import Decoder
from specjax.sampling.logprobs import Logprobs, compute_logprobs

TILE = 64


def score(
    model: Decoder, hidden: jax.Array, start: jax.Array, following: jax.Array, top_count: jax.Array
) -> Logprobs:
    """The logprobs of following [TILE], after the rows of hidden [rows, width] from `start` on."""
    logits = model.logits(jax.lax.dynamic_slice_in_dim(hidden, start, TILE))
    return compute_logprobs(logits, following, top_count, model.config.token_count)
