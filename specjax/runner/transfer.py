"""Moves a pytree between host and device as one buffer, since each transfer has a fixed cost.

Leaves are bool or four bytes wide. Both functions work on the host and under jit.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


def pack(tree: Any) -> Any:
    leaves = [leaf.ravel() for leaf in jax.tree.leaves(tree)]
    words = [x.astype(np.int32) if x.dtype == bool else x.view(np.int32) for x in leaves]
    return (jnp if isinstance(words[0], jax.Array) else np).concatenate(words)


def unpack[T](words: Any, like: T) -> T:
    """The inverse of `pack`, given a tree with the same shapes and types. Leading axes stay."""
    leaves, structure = jax.tree.flatten(like)
    parts = []
    start = 0
    for leaf in leaves:
        end = start + math.prod(leaf.shape)
        part = words[..., start:end].reshape(words.shape[:-1] + leaf.shape)
        start = end
        parts.append(part != 0 if leaf.dtype == bool else part.view(leaf.dtype))
    return jax.tree.unflatten(structure, parts)


class Results(NamedTuple):
    """What a program returns to the host, packed."""

    words: jax.Array  # int32 [steps, words]
    like: Any  # The types of one step's, for `unpack`.

    @staticmethod
    def of(tree: Any) -> "Results":
        """One step's results."""
        like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)
        return Results(pack(tree)[None], like)
