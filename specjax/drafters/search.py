"""Searches for a draft tree: level by level, or all at once if the levels are independent."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import Kernels, RaggedBatch
from pallas_kernels.common.top_k import best, best_numbers
from specjax.drafters.base import Context
from specjax.drafters.tree import Tree
from specjax.sampling.noise import gumbel

_GROUPS = 512
_FEWEST_STEPS = 3
_WIDEST_BEAM = 4  # Twice as wide, the bundled drafter's trees of 32 nodes accept only 0.2% more.
_WIDEST_LEVEL = 64
_SCORE_GRID = 2**15  # Logprobs that are multiples of its inverse add up exactly in float32.

_take = functools.partial(jnp.take_along_axis, axis=-1, mode="promise_in_bounds")


@dataclasses.dataclass(frozen=True)
class TreeShape:
    steps: int  # The levels below the root.
    top_k: int  # The nodes of a level that get children.
    nodes: int  # The size of the final tree, with the root.
    # The draft budget leaves each request of a large batch only a few nodes, so a small search will
    # do. With this set, about so many nodes of a level get children, in the whole batch.
    batch_beam: int | None = None

    def for_batch(self, requests: int) -> tuple[int, int]:
        """The levels to draft, and how many of each level's nodes to extend."""
        if self.batch_beam is None:
            return self.steps, self.top_k
        steps = max(8 * self.batch_beam // requests, _FEWEST_STEPS)
        beam = max(self.batch_beam // requests, 1)
        return min(self.steps, steps), min(self.top_k, beam, _WIDEST_BEAM)

    def level_width(self, requests: int) -> int:
        """The most nodes on one level, for `best_tree`."""
        width = max(_WIDEST_LEVEL, self.top_k)
        if self.batch_beam is not None:
            width = min(width, 8 * max(self.batch_beam // requests, 1))
        return min(width, self.top_k**self.steps, self.nodes - 1)


@dataclasses.dataclass(frozen=True)
class Frontier:
    """The nodes that are to get children."""

    depth: int
    tokens: jax.Array  # int32 [batch, nodes]
    parents: jax.Array  # int32 [batch, nodes]: indices into the previous frontier
    visible: jax.Array  # bool [batch, nodes, the nodes of all frontiers so far]

    @staticmethod
    def root(context: Context) -> "Frontier":
        tokens = context.tokens_at(context.positions[:, None])
        return Frontier(0, tokens, jnp.zeros_like(tokens), jnp.ones((len(tokens), 1, 1), bool))

    def batch(self, kernels: Kernels, lengths: jax.Array, page_table: jax.Array) -> RaggedBatch:
        """The nodes as trees that follow lengths [batch] cached tokens."""
        rows = kernels.padded_rows(self.tokens.size)
        return RaggedBatch.uniform(lengths, page_table, self.tokens.shape[1], rows, self.visible)


# Tokens, and each one's draft logprob given its parent: [batch, parents, children], best first.
type Children = tuple[jax.Array, jax.Array]


def with_noise(
    context: Context, logits: jax.Array, depth: int | jax.Array, ids: jax.Array | None = None
) -> jax.Array:
    """Adds the target's noise at `depth`, or at each node's, to logits [batch, nodes, vocab].

    It ranks tokens as `Context.perturb` does, but in the logits' own units. A softmax of the result
    is thus no surer at a low temperature than for a greedy request. `ids` names the tokens of a
    reduced vocabulary.
    """
    sampling = context.sampling
    index = (context.positions - sampling.prompt_length)[:, None] + depth
    tokens = logits.shape[-1] if ids is None else ids

    def add(zero: jax.Array, logits: jax.Array) -> jax.Array:
        # `zero` stops XLA from moving the noise out of the loop.
        noise = gumbel(sampling.seed, index + zero, tokens)
        return logits + sampling.temperature[:, None, None] * noise

    # A loop leaves a greedy batch's logits where they are. A branch would copy them.
    return jax.lax.fori_loop(0, (sampling.temperature > 0).any().astype(int), add, logits)


def _in_groups(logits: jax.Array) -> jax.Array:
    """[..., vocab] -> [..., members, groups], with -inf for NaN and as padding."""
    *outer, size = logits.shape
    groups = min(_GROUPS, size)
    padding = [(0, 0)] * len(outer) + [(0, -size % groups)]
    logits = jnp.where(jnp.isnan(logits), -jnp.inf, logits)
    return jnp.pad(logits, padding, constant_values=-jnp.inf).reshape(*outer, -1, groups)


def likeliest(logits: jax.Array, k: int) -> Children:
    """An approximate top-k of logits [..., vocab] in one pass: the ids, and their logprobs.

    Ids that are a multiple of 512 apart form a group, and only each group's best takes part. The
    likeliest of all is therefore always found, and the j-th is missed less than j times in 512.
    """
    grid = _in_groups(logits)
    winners = grid.max(axis=-2)
    values, group = best_numbers(winners, k)
    # A GPU finds every group's argmax in the pass for its max. On a CPU that is far slower.
    member = jax.lax.platform_dependent(
        cpu=lambda: _take(grid, group[..., None, :]).argmax(axis=-2),
        default=lambda: _take(grid.argmax(axis=-2), group),
    )
    # This form of a log-softmax needs no max, so it is a single kernel.
    logprobs = -jnp.log(jnp.exp(winners[..., None, :] - values[..., None]).sum(axis=-1))
    return member * grid.shape[-1] + group, logprobs


def exactly_best(scores: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """The `k` highest of scores [..., vocab], and their ids. It takes a few more kernels.

    They all lie in the `k` groups with the highest maxima, so the search goes on among those.
    """
    size = scores.shape[-1]
    if size <= _GROUPS or 2 * k > _GROUPS:
        return best(scores, k)
    grid = _in_groups(scores)
    _, group = best_numbers(grid.max(axis=-2), k)
    members = _take(grid, group[..., None, :])
    values, index = exactly_best(members.reshape(*scores.shape[:-1], -1), k)
    return values, index // k * _GROUPS + _take(group, index % k)


def grow[Carry](
    shape: TreeShape,
    children: Children,
    extend: Callable[[Carry, Frontier], tuple[Carry, Children]],
    carry: Carry,
) -> Tree:
    """A beam search from the root's `children`, and then the best of all the nodes that it met.

    A node's score is the sum of the logprobs on its path.
    """
    batch = len(children[0])
    steps, beam = shape.for_batch(batch)
    rows = jnp.arange(batch)[:, None]
    score = jnp.zeros((batch, 1))
    visible = jnp.zeros((batch, 1, 0), bool)
    levels: list[tuple[jax.Array, jax.Array, jax.Array]] = []
    first = -1  # The index of the frontier's first node among the candidates.
    for depth in range(1, steps + 1):
        tokens, logprobs = children
        # Each node of this level that is kept brings its depth - 1 ancestors with it.
        max_kept = max(shape.nodes - depth, 1)
        score = (score[..., None] + logprobs).reshape(batch, -1)
        if tokens.shape[1] > 1:
            score, index = best(score, max_kept)
        else:  # One parent's children are in order already.
            score = score[:, :max_kept]
            index = jnp.indices(score.shape)[1]
        children_per_parent = tokens.shape[2]
        tokens = tokens.reshape(batch, -1)[rows, index]
        parents = index // children_per_parent
        num_candidates = sum(level[0].shape[1] for level in levels)
        levels.append((tokens, first + parents, score))
        if depth < steps:
            beam_size = min(beam, score.shape[1], max(max_kept - 1, 1))
            first = num_candidates
            score = score[:, :beam_size]
            tokens = tokens[:, :beam_size]
            parents = parents[:, :beam_size]
            itself = jnp.broadcast_to(jnp.eye(beam_size, dtype=bool), (batch, beam_size, beam_size))
            visible = jnp.concatenate([visible[rows, parents], itself], axis=-1)
            carry, children = extend(carry, Frontier(depth, tokens, parents, visible))
    tokens, parents, scores = (jnp.concatenate(x, axis=1) for x in zip(*levels, strict=True))
    return Tree.best_of(tokens, parents, scores, shape.nodes)


def _best_sums(a: jax.Array, b: jax.Array, k: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The `k` highest a[i] + b[j], with their i and j. Both lists fall along the last axis."""
    # Each pair is beaten by all with lower indices, so few of them can be among the best.
    i, j = np.nonzero(np.outer(1 + np.arange(a.shape[-1]), 1 + np.arange(b.shape[-1])) <= k)
    sums, index = best_numbers(a[..., i] + b[..., j], k)
    return sums, jnp.asarray(i, jnp.int32)[index], jnp.asarray(j, jnp.int32)[index]


def best_tree(shape: TreeShape, levels: Children) -> Tree:
    """The likeliest nodes, where all of a level's have the same children: levels [batch, steps, k].

    A scan finds each level's best path scores, in as many rounds as the depth has bits. Then all
    levels pick their nodes at once. Sums are exact, so the two agree.
    """
    tokens, logprobs = levels
    batch, steps, _ = tokens.shape
    width = shape.level_width(batch)
    logprobs = jnp.round(logprobs[..., :width] * _SCORE_GRID) / _SCORE_GRID
    logprobs = jnp.where(jnp.isnan(logprobs), -jnp.inf, logprobs)
    # Row d is to hold the scores of the paths of d drafts. Row 0 has only the root.
    padding = (0, 0), (1, 0), (0, width - logprobs.shape[-1])
    above = jnp.pad(logprobs[:, :-1], padding, constant_values=-jnp.inf).at[:, 0, 0].set(0)
    for bit in range(max(steps - 2, 0).bit_length()):
        span = 2**bit  # Each row has summed so many levels.
        longer = _best_sums(above[:, :-span], above[:, span:], width)[0]
        above = jnp.concatenate([above[:, :span], longer], axis=1)
    scores, parents, children = _best_sums(above, logprobs, width)
    parents = jnp.maximum(parents + width * jnp.arange(-1, steps - 1)[:, None], -1)
    found = _take(tokens, children), parents, scores
    tokens, parents, scores = (x.reshape(batch, -1) for x in found)
    return Tree.best_of(tokens, parents, scores, shape.nodes)
