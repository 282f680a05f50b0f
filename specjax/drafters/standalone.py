"""Drafts with a smaller model that shares the target's tokenizer."""

import dataclasses

import jax
import jax.numpy as jnp

from specjax.drafters.base import CacheLayout, Context, Drafter, Observed
from specjax.drafters.tree import Tree
from specjax.layers.paged import PagedKV
from specjax.models.decoder import Decoder
from specjax.sampling.logprobs import pop_best


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _State:
    pool: jax.Array  # Paged like the target's, and one token ahead of it: it includes the root.
    root_hidden: jax.Array  # [slots, width]


def _likeliest(logits: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """The logprobs and ids of the `k` likeliest tokens, each [..., k]."""
    rest, found = logits, []
    for _ in range(k):
        rest, best = pop_best(rest)
        found.append(best)
    tokens = jnp.stack(found, axis=-1)
    normalizer = jax.nn.logsumexp(logits, axis=-1, keepdims=True)
    return jnp.take_along_axis(logits, tokens, axis=-1) - normalizer, tokens


class StandaloneDrafter(Drafter):
    """Grows a tree for `steps` levels, extending the best `top_k` nodes of each by `top_k` tokens.

    Observing already runs the root, so a round takes `steps` passes of the draft model in all.
    """

    def __init__(
        self, model: Decoder, steps: int = 3, top_k: int = 1, num_nodes: int | None = None
    ) -> None:
        self.model, self.steps, self.top_k = model, steps, top_k
        self.num_nodes, self.max_depth = num_nodes or 1 + steps * top_k, steps

    def init_state(self, layout: CacheLayout) -> _State:
        hidden = jnp.zeros((layout.slots, self.model.config.width), self.model.dtype)
        return _State(self.model.new_pool(layout.pages, layout.page_size), hidden)

    def observe(self, state: _State, context: Context, observed: Observed) -> _State:
        cached, live = PagedKV(state.pool, context.page_table, observed.start), observed.count > 0
        out = self.model.forward(observed.tokens, cached)
        root = out.hidden[jnp.arange(len(live)), observed.count]
        slots = jnp.where(live, context.slots, len(state.root_hidden))
        return _State(
            cached.write(out.kv, jnp.where(live, observed.count + 1, 0), root),
            state.root_hidden.at[slots].set(root, mode="drop"),
        )

    def propose(self, state: _State, context: Context) -> Tree:
        batch, k = len(context.slots), self.top_k
        rows = jnp.arange(batch)[:, None]
        cached = PagedKV(state.pool, context.page_table, context.positions + 1)
        # The frontier: its nodes' hidden states, scores, candidate numbers and ancestors.
        hidden = state.root_hidden[context.slots][:, None]
        score, number = jnp.zeros((batch, 1)), jnp.full((batch, 1), -1)
        visible, earlier = jnp.zeros((batch, 1, 0), bool), None
        levels: list[tuple[jax.Array, jax.Array, jax.Array]] = []

        for depth in range(1, self.steps + 1):
            logits = self.model.logits(hidden)[..., : self.model.config.token_count]
            beliefs, tokens = _likeliest(context.perturb(logits, depth), k)
            trained = (context.positions + depth <= self.model.config.max_positions)[:, None]
            scores = (score[..., None] + beliefs).reshape(batch, -1)
            scores = jnp.where(trained & ~jnp.isnan(scores), scores, -jnp.inf)
            tokens, numbered = tokens.reshape(batch, -1), sum(level[0].shape[1] for level in levels)
            levels.append((tokens, jnp.repeat(number, k, axis=1), scores))
            if depth == self.steps:
                break

            score, best = jax.lax.top_k(scores, k)
            number = numbered + best
            itself = jnp.broadcast_to(jnp.eye(k, dtype=bool), (batch, k, k))
            visible = jnp.concatenate([visible[rows, best // k], itself], axis=-1)
            out = self.model.forward(tokens[rows, best], cached, visible, earlier)
            hidden = out.hidden
            earlier = out.kv if earlier is None else jnp.concatenate([earlier, out.kv], axis=4)

        tokens, parents, scores = (jnp.concatenate(x, axis=1) for x in zip(*levels, strict=True))
        return Tree.best_of(tokens, parents, scores, self.num_nodes)
