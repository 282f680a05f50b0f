"""Drafts with DFlash or one of its relatives: one pass gives logits for every level of the tree."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import RaggedBatch
from pallas_kernels.common.top_k import best
from specjax.cache.kv_cache import KVCache
from specjax.drafters.base import CacheLayout, Context
from specjax.drafters.learned import LearnedDrafter
from specjax.drafters.packed import Committed
from specjax.drafters.search import Children, Frontier, best_tree, exactly_best, grow, with_noise
from specjax.drafters.tree import Tree
from specjax.layers.rows import pad_rows, unpad_rows
from specjax.models.dflash import DFlashModel
from specjax.models.stack import CachedAttend


class DFlashDrafter(LearnedDrafter[DFlashModel]):
    """Its state is the context's keys and values."""

    def init_state(self, layout: CacheLayout) -> KVCache:
        return self.new_kv_cache(layout)

    def observe_rows(self, state: KVCache, context: Context, committed: Committed) -> KVCache:
        projected = self.model.project(self.kernels, committed.features)
        # Only the keys and values are used, so no layer reads the cache.
        attend = CachedAttend(self.kernels, self.model.config.body, committed.batch)
        for i, layer in enumerate(self.model.layers):
            attend(i, layer.attention, projected)
        return state.commit(
            attend.pending(), committed.batch, committed.kept, projected, self.kernels
        )

    def propose(self, state: KVCache, context: Context) -> Tree:
        anchors = context.tokens_at(context.positions[:, None])
        hidden, logits = self.run_block(state, context, anchors[:, 0])
        logits = with_noise(context, logits, 1 + jnp.arange(logits.shape[1]), self.token_ids)
        if self.model.selector is not None:
            return self._grow_selected(anchors, hidden, logits)
        if not self.model.config.markov_rank:
            return self._grow_independent(anchors, hidden, logits)

        def children(parents: jax.Array, level: int) -> Children:
            # Score the whole vocabulary: the Markov head may favour any token.
            states = self.model.markov_state(parents)
            added = self.model.markov_logits(self.kernels, pad_rows(self.kernels, states))
            added = unpad_rows(added, *parents.shape)
            tokens, logprobs = self.children(logits[:, level, None] + added)
            return tokens, logprobs + self._confidence(hidden[:, level, None], states)

        return self._grow(anchors, children)

    def _grow_independent(self, anchors: jax.Array, hidden: jax.Array, logits: jax.Array) -> Tree:
        """Without a Markov head or a selector, all of a level's nodes have the same children."""
        tokens, logprobs = self.children(logits)
        logprobs += self._confidence(hidden, None)
        if self.shape.for_batch(len(anchors))[1] > 1:
            return best_tree(self.shape, (tokens, logprobs))
        # A beam of one has nothing to sort, so its levels fuse into a few kernels.
        return self._grow(anchors, lambda _, i: (tokens[:, i, None], logprobs[:, i, None]))

    def _grow_selected(self, anchors: jax.Array, hidden: jax.Array, logits: jax.Array) -> Tree:
        """Scores every pair of neighbouring levels' candidates at once, for the search to read."""
        selector = self.model.selector
        assert selector is not None
        logits = logits[..., : self.model.config.body.token_count]
        base, candidates = exactly_best(logits, selector.config.candidates)
        roots = jnp.broadcast_to(anchors[..., None], candidates[:, :1].shape)
        previous = jnp.concatenate([roots, candidates[:, :-1]], axis=1)
        scores = base[:, :, None] + selector(self.kernels, hidden, previous, candidates)
        # The selector only shares out the probability that the candidates have together.
        together = jax.nn.logsumexp(base, axis=-1) - jax.nn.logsumexp(logits, axis=-1)
        logprobs = jax.nn.log_softmax(scores) + jnp.minimum(together, 0)[..., None, None]
        logprobs, order = best(logprobs, self.shape.top_k)
        tokens = jnp.take_along_axis(candidates[:, :, None], order, axis=-1, mode="clip")

        def children(parents: jax.Array, level: int) -> Children:
            index = (parents[..., None] == previous[:, level, None]).argmax(axis=-1)
            at = jnp.arange(len(parents))[:, None], level, index
            return tokens[at], logprobs[at]

        return self._grow(anchors, children)

    def _grow(self, anchors: jax.Array, children: Callable[[jax.Array, int], Children]) -> Tree:
        """`children` takes the parents' tokens and their level."""

        def extend(_: None, nodes: Frontier) -> tuple[None, Children]:
            return None, children(nodes.tokens, nodes.depth)

        return grow(self.shape, children(anchors, 0), extend, None)

    def run_block(
        self, state: KVCache, context: Context, anchors: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """For each level of the tree: z [batch, steps, width], and the base logits."""
        kernels = self.kernels
        config = self.model.config
        size = config.block_size
        positions = pad_rows(kernels, context.positions[:, None] + jnp.arange(size))
        block = functools.cache(functools.partial(self._block, context))
        masks = {
            i: block(i in config.causal_layers, i in config.sliding_layers)
            for i in range(config.body.layers)
        }
        attend = CachedAttend(kernels, config.body, masks[0], state, None, positions, masks)
        tokens = pad_rows(kernels, self.model.block_tokens(anchors))
        hidden = self.model(kernels, self.model.vocabulary.embed(kernels, tokens), attend)
        first = size - config.drafts
        steps, _ = self.shape.for_batch(len(anchors))
        hidden = unpad_rows(hidden, len(anchors), size)[:, first : first + steps]
        return hidden, self.logits(pad_rows(kernels, hidden), *hidden.shape[:2])

    def _block(self, context: Context, causal: bool, sliding: bool) -> RaggedBatch:
        """Each request's block, as one kind of layer sees it."""
        config = self.model.config
        lengths = context.positions
        size = config.block_size
        row = np.arange(size)
        reach = size  # A row sees the rows that are less than this far ahead of it.
        window_ends = np.zeros_like(row)  # Counted from the anchor.
        if sliding and config.window_follows_row:
            reach = config.window
            window_ends = row + 1
        seen = row - row[:, None] < (1 if causal else reach)
        visible = jnp.broadcast_to(seen, (len(lengths), size, size))
        rows = self.kernels.padded_rows(len(lengths) * size)
        batch = RaggedBatch.uniform(lengths, context.page_table, size, rows, visible)
        if not sliding:
            return batch
        oldest = jnp.maximum(lengths[:, None] + window_ends - config.window, 0)
        return dataclasses.replace(batch, oldest=pad_rows(self.kernels, oldest))

    def _confidence(self, hidden: jax.Array, states: jax.Array | None) -> jax.Array | float:
        """The predicted log probability that the target accepts one of a node's children."""
        if not self.model.config.confidence:
            return 0.0
        return jax.nn.log_sigmoid(self.model.confidence_logit(hidden, states))[..., None]
