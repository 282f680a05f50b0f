"""A group is the `n` samples of one prompt in one call. They draft from each other's answers."""

import dataclasses

import jax
import jax.numpy as jnp

from pallas_kernels.common.top_k import best_numbers

_MOST_PEERS = 7


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Groups:
    """Every slot's sequence. That of a finished request stays until its slot is reused."""

    tokens: jax.Array  # int32 [slots, context_length]
    newest: jax.Array  # int32 [slots]: the last position that holds a token
    is_peer: jax.Array  # bool [batch, slots]: whether it holds another sample of the row's group

    def excerpts(self, first: jax.Array, around: jax.Array, length: int) -> jax.Array:
        """Text from each row's peers with the longest sequences: [batch, peers, length].

        An excerpt starts at position first [batch] or later, and is centred on around [batch]
        where the sequence allows. It has -1 for every token that doesn't exist.
        """
        ends = jnp.where(self.is_peer, self.newest + 1, 0)
        ends, slots = best_numbers(ends, min(_MOST_PEERS, len(self.newest)))
        starts = jnp.maximum(
            jnp.minimum(around[:, None] - length // 2, ends - length), first[:, None]
        )
        positions = starts[..., None] + jnp.arange(length)
        tokens = self.tokens.at[slots[..., None], positions].get(mode="clip")
        return jnp.where(positions < ends[..., None], tokens, -1)
