"""Drafts with DFlash or DSpark: one pass gives logits for every level of the tree."""

import jax
import jax.numpy as jnp

from pallas_kernels import Branches
from specjax.drafters.base import CacheLayout, Context, Observed
from specjax.drafters.learned import LearnedDrafter
from specjax.drafters.search import Children, Frontier, grow, likeliest
from specjax.drafters.tree import Tree
from specjax.layers.blocks import Attention, pad_rows, unpad_rows
from specjax.layers.paged import PagedKV
from specjax.models.block import BlockModel
from specjax.sampling.choose import scale


class BlockDrafter(LearnedDrafter[BlockModel]):
    """Its state is a pool with the context's keys and values."""

    def init_state(self, layout: CacheLayout) -> jax.Array:
        return self.new_pool(layout)

    def observe(self, state: jax.Array, context: Context, observed: Observed) -> jax.Array:
        features = [pad_rows(self.kernels, feature) for feature in observed.features]
        projected = self.model.project(self.kernels, features)
        cos_sin = self.cos_sin(observed.start[:, None] + jnp.arange(observed.features[0].shape[1]))
        # Only the keys and values are used, so the attention itself is never computed.
        kv = [
            x.attention(self.kernels, projected, cos_sin, None, None)[1] for x in self.model.layers
        ]
        cached = PagedKV(state, context.page_table, observed.start)
        return cached.write(jnp.stack(kv), observed.count, projected, self.mesh)

    def propose(self, state: jax.Array, context: Context) -> Tree:
        anchors = context.tokens_at(context.positions[:, None])
        hidden, logits = self.run_block(state, context, anchors[:, 0])
        scores = scale(logits, context.sampling.temperature) + self.noise(context)
        markov, top_k = self.model.config.markov_rank, self.shape.top_k
        # Without a Markov head the parent makes no difference, so one pass serves every level.
        of_any_parent = None if markov else likeliest(scores, top_k)

        def children(parents: jax.Array, level: int) -> Children:
            if of_any_parent:
                states, shape = None, (*parents.shape, of_any_parent[0].shape[-1])
                found, beliefs = (jnp.broadcast_to(x[:, level, None], shape) for x in of_any_parent)
            else:
                # The whole vocabulary, since the base logits say little about what this favours.
                states = self.model.markov_state(parents)
                corrected = self._corrected(context, scores[:, level, None], states)
                found, beliefs = likeliest(corrected, top_k)
            confidence = self._confidence(hidden[:, level, None], states)
            return self.target_ids(found), beliefs + confidence

        def extend(_: None, nodes: Frontier) -> tuple[None, Children]:
            return None, children(nodes.tokens, nodes.depth)

        return grow(self.shape, children(anchors, 0), extend, None, self.deepest(context))

    def run_block(
        self, pool: jax.Array, context: Context, anchors: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """For each level of the tree: z [batch, steps, width], and the base logits."""
        config, batch = self.model.config, len(anchors)
        cached, size = PagedKV(pool, context.page_table, context.positions), config.block_size
        cos_sin = self.cos_sin(context.positions[:, None] + jnp.arange(size))

        def attend(i: int, attention: Attention, x: jax.Array) -> jax.Array:
            seen = _recent(cached, config.window) if i in config.sliding_layers else cached
            visible = jnp.tri(size, dtype=bool) | (i not in config.causal_layers)
            branches = Branches(jnp.broadcast_to(visible, (batch, size, size)))
            return attention(self.kernels, x, cos_sin, seen.past(i), branches)[0]

        tokens = pad_rows(self.kernels, self.model.block_tokens(anchors))
        hidden = self.model(self.kernels, self.model.vocabulary.embed(self.kernels, tokens), attend)
        levels = slice(size - config.drafts, size - config.drafts + self.shape.steps)
        hidden = unpad_rows(hidden, batch, size)[:, levels]
        return hidden, self.logits(pad_rows(self.kernels, hidden), *hidden.shape[:2])

    def _corrected(self, context: Context, scores: jax.Array, states: jax.Array) -> jax.Array:
        """Adds the Markov head's logits for states [batch, nodes, rank]."""
        logits = self.model.markov_logits(self.kernels, pad_rows(self.kernels, states))
        return scores + scale(unpad_rows(logits, *states.shape[:2]), context.sampling.temperature)

    def _confidence(self, hidden: jax.Array, states: jax.Array | None) -> jax.Array | float:
        """The log of the belief that the target agrees with one of a node's children."""
        if not self.model.config.confidence:
            return 0.0
        return jax.nn.log_sigmoid(self.model.confidence_logit(hidden, states))[..., None]


def _recent(cached: PagedKV, window: int) -> PagedKV:
    """Drops the pages that lie wholly before the last `window` tokens."""
    page_size, entries = cached.pool.shape[4], jnp.arange(cached.page_table.shape[1])
    dropped = jnp.maximum(cached.lengths - window, 0) // page_size
    table = jnp.take_along_axis(cached.page_table, dropped[:, None] + entries, axis=1, mode="clip")
    return PagedKV(cached.pool, table, cached.lengths - dropped * page_size)
