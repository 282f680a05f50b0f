"""In which order the rows of a batch pass through their requests' states, for every back end.

A *key* numbers an uncommitted token: the batch's rows come first, and then the earlier nodes.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.attention.tiles import tree_paths
from pallas_kernels.ragged import RaggedBatch


class Walks(NamedTuple):
    """Walk i starts from a committed state, and visits keys[first[i]:][:steps[i]]."""

    keys: jax.Array
    first: jax.Array
    steps: jax.Array


class DeltaPlan(NamedTuple):
    """A pass walks to each leaf of each tree. A chunk's only leaf is its last row.

    A node on several walks is computed in each, to the same bits. All arrays are int32.
    """

    walks: Walks  # One for each row, which is empty unless the row is a leaf.
    leaves: jax.Array  # [requests, 2]: the range of rows that holds each request's leaves
    read: jax.Array  # [requests]: its state, or -1 for zeros
    request: jax.Array  # [rows]
    # [rows, taps - 1]: the keys before each row, oldest first. -i is the tail's ith from its end.
    before: jax.Array
    longest_first: jax.Array  # [the most leaves]: rows, by the steps of their walks


class ReplayPlan(NamedTuple):
    walks: Walks  # One for each request, over its kept rows. It is empty if it writes nothing.
    read: jax.Array  # As in `DeltaPlan`.
    write: jax.Array  # [requests]


def _own_states(named: jax.Array | None, batch: RaggedBatch) -> jax.Array:
    return jnp.arange(len(batch.lengths), dtype=jnp.int32) if named is None else named


def _states_to_read(batch: RaggedBatch) -> jax.Array:
    return jnp.where(batch.lengths > 0, jnp.maximum(_own_states(batch.read_state, batch), -1), -1)


def plan_delta(batch: RaggedBatch, taps: int) -> DeltaPlan:
    rows = jnp.arange(batch.rows)
    keys, first = rows, batch.starts[batch.request]
    count = batch.positions - batch.lengths[batch.request] + 1
    if batch.visible is not None:
        paths = tree_paths(batch, batch.visible)
        keys = jnp.concatenate([rows, paths.ravel()])
        first = jnp.where(batch.is_tree[batch.request], batch.rows + rows * paths.shape[1], first)
    count = jnp.where(batch.is_real, count, 0)
    depth = count[:, None] - taps + jnp.arange(taps - 1)
    found = jnp.take(keys, first[:, None] + depth, mode="clip")
    before = jnp.where(depth < 0, jnp.maximum(depth, 1 - taps), found)
    parent = jnp.where(before[:, -1] < 0, batch.rows, before[:, -1])
    starts, ends = batch.starts[:-1], batch.starts[1:]
    leaves = jnp.stack([jnp.where(batch.is_tree, starts, jnp.maximum(ends - 1, starts)), ends], 1)
    walks = Walks(keys, first, count.at[parent].set(0, mode="drop"))
    longest_first = jnp.argsort(-walks.steps)[: len(batch.lengths) * max(batch.nodes, 1)]
    plan = DeltaPlan(walks, leaves, _states_to_read(batch), batch.request, before, longest_first)
    return jax.tree.map(lambda x: x.astype(jnp.int32), plan)


def plan_replay(batch: RaggedBatch, kept: jax.Array, states: int) -> ReplayPlan:
    """kept [rows] marks a path in each request. A pool has so many `states`."""
    kept &= batch.is_real
    starts = (kept & (jnp.arange(batch.rows) < batch.starts[:, None])).sum(axis=1)
    write = _own_states(batch.write_state, batch)
    count = jnp.where((write >= 0) & (write < states), jnp.diff(starts), 0)
    walks = Walks(jnp.flatnonzero(kept, size=batch.rows), starts[:-1], count)
    plan = ReplayPlan(walks, _states_to_read(batch), write)
    return jax.tree.map(lambda x: x.astype(jnp.int32), plan)
