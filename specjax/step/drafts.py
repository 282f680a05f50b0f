"""Asks the drafter for trees, and makes them well formed, whatever it proposed."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from specjax.drafters import Drafter, Tree
from specjax.drafters.base import Reach, depth_limit
from specjax.drafters.node_sets import ancestor_sets, singletons, size_of
from specjax.drafters.prompt_lookup import with_passages
from specjax.errors import InputError
from specjax.models.decoder import Decoder
from specjax.parallel.collectives import broadcast_from_rank0
from specjax.scheduler.acceptance import LEVELS, LEVELS_PER_NAT
from specjax.step.state import DeviceState, context_of, gather, groups_of
from specjax.step.types import Batch, Drafts

_TYPES: tuple[DTypeLike, ...] = jnp.int32, jnp.int32, bool, jnp.float32, jnp.int32


def _drafted_slots(state: DeviceState, batch: Batch) -> jax.Array:
    return jnp.where(batch.drafted, batch.slots, state.layout.slots)


def typed(tree: Tree, requests: int, nodes: int) -> Tree:
    """Checks a user's tree, and gives its arrays their documented types."""
    expected = requests, nodes
    if not isinstance(tree, Tree) or any(x.shape != expected for x in jax.tree.leaves(tree)):
        got = jax.tree.map(jnp.shape, tree)
        raise InputError("drafter", f"must propose a Tree of {expected} arrays, not {got}")
    return Tree(*map(jnp.asarray, jax.tree.leaves(tree), _TYPES))


def proposal(drafter: Drafter, state: DeviceState, batch: Batch, reach: Reach) -> Tree:
    batch = dataclasses.replace(batch, slots=_drafted_slots(state, batch))
    requests = gather(state, batch.slots)
    groups = groups_of(state, requests, batch.slots)
    context = dataclasses.replace(context_of(requests, batch), kv=state.kv, groups=groups)
    for_lookups = dataclasses.replace(context, passages=batch.passages, reach=reach)
    if drafter.looks_up:
        return typed(drafter.propose(state.drafter, for_lookups), len(batch.slots), reach.nodes)
    tree = typed(drafter.propose(state.drafter, context), len(batch.slots), drafter.num_nodes)
    return with_passages(tree, depth_limit(drafter), for_lookups)


def checked_drafts(
    model: Decoder, state: DeviceState, batch: Batch, tree: Tree, max_depth: int
) -> Drafts:
    """The whole trees, in which a node that breaks the rules of `Tree` is invalid."""
    requests = gather(state, _drafted_slots(state, batch))
    levels = jnp.clip(jnp.nan_to_num(-tree.scores * LEVELS_PER_NAT, nan=LEVELS), 0, LEVELS - 1)
    # Broadcast rank 0's trees, so that all ranks verify the same tokens.
    tokens, parents, valid, levels = broadcast_from_rank0(
        model.mesh, (tree.tokens, tree.parents, tree.valid, levels.astype(jnp.int32))
    )

    node = jnp.arange(tokens.shape[1])
    well_formed = valid & (parents >= 0) & (parents < node)
    well_formed &= (tokens >= 0) & (tokens < model.config.token_count)
    # As its own parent, an ill-formed node cuts itself and its descendants off from the root.
    ancestors = ancestor_sets(jnp.where(well_formed, parents, node), max_depth)
    depth = size_of(ancestors) - 1
    valid = ancestors[..., 0] & 1 > 0
    # The last token that the limit allows is sampled, but never run through the model.
    valid &= (depth <= max_depth) & (depth + 1 < (requests.limit - requests.length)[:, None])
    is_draft = valid & (node > 0) & ~requests.done[:, None]
    alone = singletons(len(node))
    return Drafts(
        tokens=jnp.where(is_draft, tokens, 0),
        parents=jnp.where(well_formed, parents, 0),
        valid=is_draft | (node == 0),
        ancestors=jnp.where(is_draft[..., None], ancestors, alone | alone[0]),
        levels=jnp.where(is_draft, levels, LEVELS),
        sources=tree.each_source(),
        sizes=jnp.where(requests.done, 1, len(node)),
    )
