"""Finds the newest tokens earlier in the sequence, in its group's answers, and in passages."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.common.top_k import best, best_numbers
from specjax.drafters.base import Context
from specjax.drafters.groups import Groups
from specjax.drafters.passages import Passages
from specjax.drafters.tree import Source

_LONGEST_SCAN = 16  # A scan compares so many tokens at every place.
_LONGEST_MATCH = 128  # The best places are then measured this far back.
_LANES = 128
_SPANS = 1024, 4096, 16384  # The scan covers the first of these that holds every sequence.
_FEW_TOKENS = 2**16  # Scanning so many takes no longer than choosing a span.
_EXCERPT = 512  # Of each peer's answer, so many tokens around the request's own position are read.
_PREDICTION_WEIGHT = 2  # A token that matches the prediction counts as so many.


class Matches(NamedTuple):
    """Places that end as a sequence does."""

    lengths: jax.Array  # int32 [batch, matches]; 0 for none
    continuations: jax.Array  # int32 [batch, matches, depth]; -1 past the end of their text
    sources: jax.Array  # int32 [batch, matches]: a `Source`

    def longest(self, count: int) -> "Matches":
        """The longest first. Among equals the earlier one wins."""
        lengths, chosen = best_numbers(self.lengths, count)
        tokens = jnp.take_along_axis(self.continuations, chosen[..., None], axis=1, mode="clip")
        return Matches(lengths, tokens, jnp.take_along_axis(self.sources, chosen, 1, mode="clip"))

    def then(self, others: "Matches") -> "Matches":
        return Matches(*(jnp.concatenate(x, axis=1) for x in zip(self, others, strict=True)))


def _take(text: jax.Array, places: jax.Array) -> jax.Array:
    """text [batch, size] at places [batch, ...], with -1 before its start."""
    found = jnp.take_along_axis(text, places.reshape(len(text), -1), axis=1, mode="clip")
    return jnp.where(places >= 0, found.reshape(places.shape), -1)


def _suffix(context: Context, length: int) -> jax.Array:
    """The newest tokens, newest first: [batch, length]. -2 stands before the first."""
    places = context.positions[:, None] - jnp.arange(length)
    return jnp.where(places >= 0, context.tokens_at(places), -2)


def _match_keys(
    text: jax.Array, context: Context, ends: jax.Array, size: int, latest: bool = True
) -> jax.Array:
    """The highest length * size + end in each lane, of the matches in text [batch, span].

    `ends` says where a match may end. Unless the `latest` should win, ends count back from `size`.
    """
    span = text.shape[1]
    suffix = _suffix(context, _LONGEST_SCAN)
    position = jnp.arange(span + -span % _LANES)
    spare = len(position) - span
    padded = jnp.pad(text, ((0, 0), (_LONGEST_SCAN, spare)), constant_values=-1)
    matching = jnp.pad(ends, ((0, 0), (0, spare)))
    keys = jnp.where(matching, position if latest else size - 1 - position, 0)
    for back in range(_LONGEST_SCAN):
        shifted = padded[:, _LONGEST_SCAN - back :][:, : len(position)]
        matching &= shifted == suffix[:, back, None]
        keys += jnp.where(matching, size, 0)
    return keys.reshape(len(keys), -1, _LANES).max(axis=1)


def _best_keys(keys: jax.Array, count: int, size: int) -> tuple[jax.Array, jax.Array]:
    _, lanes = best(keys.astype(jnp.float32), count)
    lengths, ends = jnp.divmod(jnp.take_along_axis(keys, lanes, axis=1, mode="clip"), size)
    return ends, lengths


def _measured(text: jax.Array, context: Context, ends: jax.Array, scanned: jax.Array) -> jax.Array:
    """The whole lengths of the matches that a scan found."""
    back = jnp.arange(_LONGEST_MATCH)
    differ = _take(text, ends[..., None] - back) != _suffix(context, len(back))[:, None]
    return jnp.where(scanned > 0, jnp.where(differ, back, len(back)).min(axis=-1), 0)


def best_matches(context: Context, count: int) -> tuple[jax.Array, jax.Array]:
    """Where the longest and then latest matches end, and their lengths, each [batch, count].

    Of matches that end a multiple of 128 tokens apart, only the best is found.
    """
    size = context.tokens.shape[1]
    newest = context.positions[:, None]

    def scan(span: int, tokens: jax.Array) -> jax.Array:
        return _match_keys(tokens[:, :span], context, jnp.arange(span) < newest, size)

    spans = [x for x in _SPANS if x < size] if context.tokens.size > _FEW_TOKENS else []
    scans = [functools.partial(scan, span) for span in (*spans, size)]
    keys = jax.lax.switch((newest.max() > jnp.array(spans)).sum(), scans, context.tokens)
    return _best_keys(keys, count, size)


def _own_matches(context: Context, count: int, depth: int) -> Matches:
    ends, scanned = best_matches(context, count)
    # A continuation that reaches the newest token goes round again, as a loop would.
    period = jnp.maximum(context.positions[:, None] - ends, 1)[..., None]
    tokens = _take(context.tokens, ends[..., None] + 1 + jnp.arange(depth) % period)
    lengths = _measured(context.tokens, context, ends, scanned)
    return Matches(lengths, tokens, jnp.full_like(ends, Source.SEQUENCE))


def _matches_in(
    excerpts: jax.Array,
    sources: jax.Array,
    context: Context,
    count: int,
    depth: int,
    first_end: int | None = None,
) -> Matches:
    """In excerpts [batch, n, length], which come from sources [batch, n].

    With `first_end`, matches end there or later, and the earliest win. Otherwise the latest do.
    """
    # An excerpt's -1 at the end stops continuations, and moves the next one to other lanes.
    stride = excerpts.shape[-1] + 1
    text = jnp.pad(excerpts, ((0, 0), (0, 0), (0, 1)), constant_values=-1).reshape(len(sources), -1)
    size = text.shape[1]
    may_end = (jnp.roll(text, -1, axis=1) >= 0) & (jnp.arange(size) % stride >= (first_end or 0))
    latest = first_end is None
    ends, scanned = _best_keys(_match_keys(text, context, may_end, size, latest), count, size)
    ends = ends if latest else size - 1 - ends
    levels = jnp.arange(depth)
    tokens = _take(text, ends[..., None] + 1 + levels)
    count_before_end = jnp.where(tokens < 0, levels, depth).min(-1, keepdims=True, initial=depth)
    tokens = jnp.where(levels < count_before_end, tokens, -1)
    return Matches(_measured(text, context, ends, scanned), tokens, _take(sources, ends // stride))


def _peers_matches(context: Context, groups: Groups, count: int, depth: int) -> Matches:
    # The prompt's last two tokens let a match at the start of an answer count for more.
    first = jnp.maximum(context.sampling.prompt_length - 2, 0)
    excerpts = groups.excerpts(first, context.positions, min(_EXCERPT, context.tokens.shape[1]))
    return _matches_in(excerpts, jnp.full(excerpts.shape[:2], Source.GROUP), context, count, depth)


def passages_matches(context: Context, passages: Passages, count: int, depth: int) -> Matches:
    """The place that the host knows of is the likeliest, and after an edit the next one is."""
    text, sources = jnp.asarray(passages.tokens), jnp.asarray(passages.sources)
    found = _matches_in(text, sources, context, count, depth, first_end=passages.behind - 1)
    weights = jnp.where(found.sources == Source.PREDICTION, _PREDICTION_WEIGHT, 1)
    return found._replace(lengths=found.lengths * weights)


def look_up(context: Context, count: int, depth: int, in_group: bool = True) -> Matches:
    """The `count` longest matches, in each sequence, its group's other answers and its passages."""
    found = _own_matches(context, count, depth)
    count = found.lengths.shape[1]
    found = found.longest(count)
    if in_group and (groups := context.groups) is not None and len(groups.tokens) > 1:

        def with_peers(own: Matches) -> Matches:
            return own.then(_peers_matches(context, groups, count, depth)).longest(count)

        found = jax.lax.cond(groups.is_peer.any(), with_peers, lambda x: x, found)
    if (passages := context.passages) is not None:

        def with_passages(others: Matches) -> Matches:
            return passages_matches(context, passages, count, depth).then(others).longest(count)

        found = jax.lax.cond(jnp.any(passages.sources), with_passages, lambda x: x, found)
    return found
