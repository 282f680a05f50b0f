"""Lays a step's trees and chunks end to end."""

from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels import RaggedBatch
from pallas_kernels.ragged import row_owners, starts_of
from specjax.drafters.node_sets import to_marks
from specjax.step.state import DeviceState, gather
from specjax.step.types import Batch, Drafts, StepConfig


def pack_rows(
    state: DeviceState, batch: Batch, drafts: Drafts, config: StepConfig
) -> tuple[jax.Array, RaggedBatch]:
    """Each row's token, and the rows' layout. A request that is done gets no row."""
    requests = gather(state, batch.slots)
    is_tree = jnp.asarray(batch.chunks == 0)
    starts = starts_of(jnp.where(requests.done, 0, jnp.where(is_tree, drafts.sizes, batch.chunks)))
    request = row_owners(starts, config.rows)
    node = jnp.minimum(jnp.arange(config.rows) - starts[request], drafts.tokens.shape[1] - 1)
    given: Any = jax.tree.map(jnp.asarray, batch)
    rows = RaggedBatch(
        starts=starts,
        lengths=requests.length,
        page_table=given.page_table,
        is_tree=is_tree,
        visible=to_marks(jnp.asarray(drafts.ancestors)[request, node], drafts.tokens.shape[1]),
        rows=config.rows,
        longest_chunk=config.longest_chunk,
        window_table=given.window_table,
        read_state=given.read_state,
        write_state=given.writes.states[:, 0] if given.writes else None,
    )
    known = state.slots.tokens.at[batch.slots[request], rows.positions].get(mode="clip")
    return jnp.where(is_tree[request] & (node > 0), drafts.tokens[request, node], known), rows
