"""Sets of a tree's nodes, as uint32 [..., words] with a bit for each node.

As booleans, every node's ancestors would take time and memory by the square of the tree's size.
"""

import jax
import jax.numpy as jnp
import numpy as np

_BITS = 32


def singletons(nodes: int) -> np.ndarray:
    """[nodes, words]: the set of each node alone."""
    word, bit = np.divmod(np.arange(nodes)[:, None], _BITS)
    return np.where(word == np.arange(word.max() + 1), 1 << bit, 0).astype(np.uint32)


def from_marks(marks: jax.Array) -> jax.Array:
    """bool [..., nodes] -> [..., words]"""
    return jnp.where(marks[..., None], singletons(marks.shape[-1]), 0).sum(axis=-2)


def to_marks(sets: jax.Array, nodes: int) -> jax.Array:
    """[..., words] -> bool [..., nodes]"""
    bits = sets[..., None] >> jnp.arange(_BITS, dtype=jnp.uint32) & 1
    return bits.reshape(*sets.shape[:-1], -1)[..., :nodes] > 0


def size_of(sets: jax.Array | np.ndarray) -> jax.Array:
    return jax.lax.population_count(sets).astype(jnp.int32).sum(axis=-1)


def ancestor_sets(parents: jax.Array, max_depth: int) -> jax.Array:
    """[batch, nodes, words]: each node and its ancestors. The root is its own parent.

    Exact for nodes up to `max_depth` deep. A deeper node's set has more than `max_depth` + 1
    members, or lacks the root.
    """
    itself = singletons(parents.shape[1])
    word, bit = jnp.divmod(parents[..., None].astype(jnp.uint32), _BITS)
    reach = itself | jnp.where(word == jnp.arange(itself.shape[1]), jnp.uint32(1) << bit, 0)
    furthest = parents
    for _ in range(max(max_depth - 1, 0).bit_length()):  # Each pass doubles the distance.
        reach |= jnp.take_along_axis(reach, furthest[..., None], axis=1, mode="clip")
        furthest = jnp.take_along_axis(furthest, furthest, axis=1, mode="clip")
    return reach
