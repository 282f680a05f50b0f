"""The arguments of attention, the same for every back end."""

import dataclasses

import jax


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rotary:
    """What happens to queries and keys before they meet: an optional RMS norm, then RoPE."""

    cos: jax.Array  # float32 [batch, tokens, head_dim / 2]
    sin: jax.Array
    q_norm: jax.Array | None = None  # [head_dim]
    k_norm: jax.Array | None = None
    eps: float = dataclasses.field(default=1e-6, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Past:
    """Each request's committed keys and values. What lies past its length may be anything."""

    pool: jax.Array  # [layers, pages, 2, kv_heads, page_size, head_dim]
    layer: jax.Array  # int32 [1]
    page_table: jax.Array  # int32 [batch, pages a request]; every entry names a real page
    lengths: jax.Array  # int32 [batch]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Branches:
    """Which uncommitted keys each new token sees: its ancestors and itself.

    The keys are `earlier`, if any, and then the new tokens' own. Ancestors come before their
    descendants, and there are at most 64 keys in all.
    """

    visible: jax.Array  # bool [batch, tokens, keys]
    earlier: jax.Array | None = None  # [batch, 2, kv_heads, keys - tokens, head_dim]
