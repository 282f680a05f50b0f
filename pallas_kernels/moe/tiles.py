"""MoE dispatch and combine for any back end: sorts rows into tiles by expert, and sums results."""

import dataclasses

import jax
import jax.numpy as jnp

from pallas_kernels.common.ordered import ordered_sum, unfused_multiply

# Up to this many choices, one all-pairs comparison replaces a cumsum's several kernels. That saves
# a few microseconds at 256 choices. Where the two break even has not been measured.
_FEW_CHOICES = 2048


@dataclasses.dataclass(frozen=True)
class Tiles:
    """There are enough tiles for any routing, so no token is dropped. Those in use come first."""

    experts: jax.Array  # int32 [tiles]: -1 for a tile that is not in use
    rows: jax.Array  # int32 [tiles, size]: 0 for padding
    places: jax.Array  # int32 [rows, top_k]: each choice's index in `rows.ravel()`, or -1


def into_tiles(chosen: jax.Array, count: int, size: int) -> Tiles:
    """chosen [rows, top_k], among `count` experts. A choice outside that range is skipped."""
    flat = chosen.ravel()
    top_k = chosen.shape[1]
    most = min(count, flat.size)
    tiles = most + (flat.size - most) // size
    matches = flat[:, None] == jnp.arange(count)
    needed = -(-matches.sum(axis=0) // size)
    ends = (jnp.tri(count, dtype=bool) * needed).sum(axis=1)
    if flat.size <= _FEW_CHOICES:
        ranks = (jnp.tri(flat.size, dtype=bool) & (flat[:, None] == flat)).sum(axis=1)[:, None]
    else:
        ranks = jnp.cumsum(matches, axis=0, dtype=jnp.int32)
    places = jnp.where(matches, (ends - needed) * size + ranks, 0).sum(axis=1) - 1
    rows = jnp.zeros(tiles * size, jnp.int32)
    rows = rows.at[places].set(
        jnp.arange(flat.size) // top_k, mode="drop", wrap_negative_indices=False
    )
    experts = (jnp.arange(tiles)[:, None] >= ends).sum(axis=1)
    return Tiles(
        jnp.where(experts < count, experts, -1),
        rows.reshape(tiles, size),
        places.reshape(chosen.shape),
    )


def weighted_sum(outputs: jax.Array, places: jax.Array, shares: jax.Array) -> jax.Array:
    """outputs [places, hidden] -> float32 [rows, hidden]. Padding rows may hold anything."""

    def term(slot: int) -> jax.Array:  # Slot by slot, since XLA would first transpose the indices.
        taken = jnp.take(outputs, places[:, slot], axis=0, mode="clip")
        return jnp.where(
            places[:, slot, None] >= 0, unfused_multiply(taken, shares[:, slot, None]), 0
        )

    return ordered_sum(jnp.stack([term(slot) for slot in range(places.shape[1])]), axis=0)
