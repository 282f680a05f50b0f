"""Finds where two runs of one request part, and tells a fault from rounding."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from specjax import Result, SamplingParams
from specjax.models.decoder import Decoder
from specjax.sampling.noise import gumbel
from specjax.sampling.state import seed_words


@dataclasses.dataclass(frozen=True)
class Difference:
    position: int  # In the output.
    description: str
    near_tie: bool = False  # Rounding explains it, and this back end doesn't promise otherwise.


def tolerance(model: Decoder) -> float:
    """How far a logprob may move with the shape of its batch."""
    if model.kernels.row_invariant:
        return 0.0
    return 1e-3 if model.dtype == jnp.float32 else 0.3


def _margin(plain: Result, other: Result, at: int, params: SamplingParams) -> float:
    """By how much, in logits, plain decoding preferred its own token to the other run's."""
    assert plain.logprobs
    assert other.logprobs
    ours, theirs = plain.token_ids[at], other.token_ids[at]
    top = plain.top_logprobs[at] if plain.top_logprobs else {ours: plain.logprobs[at]}
    # The other run may be wrong, so its figure counts only as far as plain decoding allows it.
    margin = plain.logprobs[at] - top.get(theirs, min(other.logprobs[at], *top.values()))
    seed, index = jnp.asarray(seed_words(plain.seed))[None], jnp.full((1, 1), at)
    noise = np.asarray(gumbel(seed, index, max(ours, theirs) + 1))[0, 0]
    return float(margin + params.temperature * (noise[ours] - noise[theirs]))


def first_difference(
    plain: Result, other: Result, params: SamplingParams, allowed: float
) -> Difference | None:
    """Both results need logprobs. Those within `allowed` of each other count as equal."""
    assert plain.logprobs is not None
    assert other.logprobs is not None
    for at, (ours, theirs) in enumerate(zip(plain.token_ids, other.token_ids, strict=False)):
        if ours != theirs:
            margin = _margin(plain, other, at, params)
            text = f"token {ours} became {theirs}, at a margin of {margin:.2g}"
            return Difference(at, text, near_tie=abs(margin) < allowed)
        if not abs(plain.logprobs[at] - other.logprobs[at]) <= allowed:
            return Difference(at, f"logprob {plain.logprobs[at]!r} became {other.logprobs[at]!r}")
    lengths = len(plain.token_ids), len(other.token_ids)
    if lengths[0] != lengths[1]:
        return Difference(min(lengths), f"{lengths[0]} tokens became {lengths[1]}")
    return None
