"""Trees of draft tokens."""

import dataclasses
import enum

import jax
import jax.numpy as jnp

from pallas_kernels.common.top_k import ranks
from specjax.drafters.node_sets import ancestor_sets, to_marks


class Source(enum.IntEnum):
    """Where a node came from."""

    DRAFTER = 0
    SEQUENCE = 1  # A match in the request's own prompt or answer.
    GROUP = 2
    HISTORY = 3  # Earlier requests' prompts and answers.
    PREDICTION = 4


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tree:
    """Every field is [batch, nodes].

    Node 0 is the root: the newest token of the sequence, whatever `tokens` says. A parent comes
    before its children. A node that breaks these rules, or isn't valid, is ignored together with
    its descendants.
    """

    tokens: jax.Array  # int32
    parents: jax.Array  # int32
    valid: jax.Array  # bool
    scores: jax.Array  # float32: the drafter's log probability that the node is accepted
    sources: jax.Array | None = None  # int32: a `Source`. With None, all are the drafter's own.

    def each_source(self) -> jax.Array:
        return jnp.zeros_like(self.tokens) if self.sources is None else self.sources

    def padded(self, nodes: int) -> "Tree":
        """With invalid nodes after its own."""
        whole = dataclasses.replace(self, sources=self.each_source())
        return jax.tree.map(lambda x: jnp.pad(x, ((0, 0), (0, nodes - x.shape[1]))), whole)

    @staticmethod
    def chain(drafts: jax.Array) -> "Tree":
        """The root followed by drafts [batch, nodes - 1], one after another."""
        tokens = jnp.pad(drafts.astype(jnp.int32), ((0, 0), (1, 0)))
        parents = jnp.indices(tokens.shape)[1] - 1
        return Tree(tokens, parents, jnp.ones(tokens.shape, bool), jnp.zeros(tokens.shape))

    @staticmethod
    def best_of(
        tokens: jax.Array,
        parents: jax.Array,
        scores: jax.Array,
        nodes: int,
        sources: jax.Array | None = None,
    ) -> "Tree":
        """The root and the `nodes - 1` best of some candidates, each argument [batch, candidates].

        A parent is an earlier candidate, or -1 for the root, and scores no less than its
        children. A score of -inf marks a candidate that doesn't exist.
        """
        count = scores.shape[1]
        scores = jnp.where(jnp.isnan(scores), -jnp.inf, scores)
        node_index = 1 + ranks(scores)
        node = jnp.arange(nodes)
        chosen = jnp.where(node_index[:, None] == node[:, None], jnp.arange(count), count).min(-1)

        def take(x: jax.Array, index: jax.Array, absent: float) -> jax.Array:
            found = jnp.take_along_axis(x, index, axis=1, mode="clip")
            return jnp.where((index >= 0) & (index < count), found, absent)

        parents = take(node_index, take(parents, chosen, -1), 0)
        scores = jnp.where(node == 0, 0, take(scores, chosen, -jnp.inf))
        sources = None if sources is None else take(sources, chosen, 0)
        return Tree(take(tokens, chosen, 0), parents, scores > -jnp.inf, scores, sources)


def ancestry(parents: jax.Array, max_depth: int) -> jax.Array:
    """bool [batch, nodes, nodes]: whether node j is in node i's set from `ancestor_sets`."""
    return to_marks(ancestor_sets(parents, max_depth), parents.shape[1])
