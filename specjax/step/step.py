"""The step: one pass over a flat run of rows, which holds prompt chunks and draft trees.

A chunk is a chain that is accepted whole, and plain decoding is a tree with only a root. The six
stages form three functions, which are launched one after another so that the host can compute a
grammar's masks meanwhile, or all together in a loop where launching would take longer than they do.
"""

import jax
import jax.numpy as jnp

from specjax.drafters import Drafter
from specjax.drafters.base import reach_of
from specjax.models.decoder import Decoder
from specjax.step.budget import deal_rows
from specjax.step.commit import commit
from specjax.step.drafts import checked_drafts, proposal
from specjax.step.pack import pack_rows
from specjax.step.state import DeviceState
from specjax.step.types import (
    Batch,
    Details,
    Drafts,
    Forwarded,
    GrammarMask,
    StepConfig,
    StepOutput,
)
from specjax.step.verify import accept_paths, sample_rows

_MOST_DEEP_REQUESTS = 32  # A larger batch has no rows to spare for long matches.


def draft(
    model: Decoder, drafter: Drafter, state: DeviceState, batch: Batch, config: StepConfig
) -> Drafts:
    # 1. Draft: a scored tree for each decoding request.
    with jax.named_scope("propose"):
        reach = reach_of(drafter, config.adaptive and len(batch.slots) <= _MOST_DEEP_REQUESTS)
        tree = proposal(drafter, state, batch, reach)
        drafts = checked_drafts(model, state, batch, tree, reach.depth)
    # 2. Budget: the whole batch's likeliest nodes take the rows that are left.
    return deal_rows(drafts, state, batch) if config.adaptive else drafts


def forward(
    model: Decoder,
    drafter: Drafter,
    state: DeviceState,
    batch: Batch,
    drafts: Drafts,
    config: StepConfig,
) -> Forwarded:
    drafts = jax.tree.map(jnp.asarray, drafts).within(config.rows)
    with jax.named_scope("verify"):
        # 3. Pack: offsets, positions and ancestors are data.
        tokens, rows = pack_rows(state, batch, drafts, config)
        # 4. Forward: it only reads the KV cache, and returns what it would write.
        activations = model.run(tokens, rows, state.kv, feature_layers=drafter.feature_layers)
    return Forwarded(batch, drafts, rows, activations)


def accept(
    model: Decoder,
    drafter: Drafter,
    state: DeviceState,
    forwarded: Forwarded,
    masks: GrammarMask | None,
    config: StepConfig,
) -> tuple[DeviceState, StepOutput]:
    # 5. Accept: sample after each node and each finished prompt, and follow the trees.
    with jax.named_scope("verify"):
        samples = sample_rows(model, state, forwarded, masks, config)
        accepted = accept_paths(drafter, state, forwarded, samples, config)
    # 6. Commit: the caches take the accepted rows, and the drafter observes them.
    with jax.named_scope("commit"):
        state = commit(model, drafter, state, forwarded, accepted, config)
    return state, StepOutput(accepted, Details(samples.logprobs, forwarded.drafts))
