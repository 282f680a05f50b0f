"""The one decoder behind Llama, Qwen2 and Qwen3."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jax.typing import DTypeLike

from pallas_kernels import Branches, Kernels, Past
from specjax.errors import check_int
from specjax.layers.blocks import AddNorm, Attention, GatedMlp
from specjax.layers.paged import PagedKV
from specjax.layers.sharding import sharding_of, weight
from specjax.models.config import ModelConfig


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Activations:
    hidden: jax.Array  # [batch, tokens, width], after the last norm
    kv: jax.Array  # [layers, batch, 2, kv_heads, tokens, head_dim]
    features: tuple[jax.Array, ...]  # each [batch, tokens, width]


class Layer(nnx.Module):
    def __init__(self, config: ModelConfig, dtype: DTypeLike) -> None:
        self.attention_norm = AddNorm(config.width, config.norm_eps, dtype)
        self.attention = Attention(
            config.width,
            config.heads,
            config.kv_heads,
            config.head_dim,
            dtype,
            qkv_bias=config.qkv_bias,
            out_bias=config.out_bias,
            head_norm_eps=config.norm_eps if config.head_norm else None,
            fp8_cache=config.fp8_cache,
        )
        self.mlp_norm = AddNorm(config.width, config.norm_eps, dtype)
        self.mlp = GatedMlp(config.width, config.mlp_width, dtype)


class Decoder(nnx.Module):
    """A causal language model. `load_model` makes one and fills in its weights."""

    def __init__(self, config: ModelConfig, dtype: DTypeLike, kernels: Kernels, mesh: Mesh) -> None:
        self.config, self.dtype, self.kernels, self.mesh = config, jnp.dtype(dtype), kernels, mesh
        vocab = -(-config.vocab_size // 128) * 128  # Whole tiles for the kernels.
        self.embedding = weight(dtype, vocab=vocab, embed=config.width)
        self.layers = nnx.List([Layer(config, dtype) for _ in range(config.layers)])
        self.norm = AddNorm(config.width, config.norm_eps, dtype)
        self.head = (
            None if config.tied_embeddings else weight(dtype, vocab=vocab, embed=config.width)
        )

    @property
    def device(self) -> Any:
        """One of the devices that it runs on."""
        return self.mesh.devices.flat[0]

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """tokens [batch, length] -> float32 logits [batch, length, vocab_size], with no cache."""
        if not isinstance(tokens, jax.core.Tracer):  # Under jit, JAX clamps a bad index.
            for token in (np.asarray(tokens).min(), np.asarray(tokens).max()):
                check_int("tokens", token.item(), 0, self.config.vocab_size - 1)
        return self.logits(self.forward(jnp.asarray(tokens)).hidden)

    def forward(
        self,
        tokens: jax.Array,
        cached: PagedKV | None = None,
        visible: jax.Array | None = None,
        earlier: jax.Array | None = None,
        feature_layers: tuple[int, ...] = (),
    ) -> Activations:
        """Runs tokens [batch, tokens] after those that are cached.

        Args:
            visible: for a tree, each token's ancestors and itself, bool [batch, tokens, keys].
                Without it each token follows the one before.
            earlier: the `kv` of tree nodes that have run already. They come first among the keys.
            feature_layers: the layers whose input to return. The number of layers stands for
                the hidden state after the last norm.
        """
        kernels, (batch, count) = self.kernels, tokens.shape
        offsets = jnp.indices(tokens.shape)[1] if visible is None else visible.sum(axis=-1) - 1
        positions = offsets if cached is None else cached.lengths[:, None] + offsets
        cos_sin = self.config.rope.cos_sin(positions, self.config.head_dim)

        x = jnp.take(self.embedding[...], self._pad_rows(tokens.ravel()), axis=0, mode="clip")
        residual, kvs, streams = jnp.zeros_like(x), [], []
        for i, layer in enumerate(self.layers):
            past = branches = None
            if cached is not None:
                past = Past(cached.pool, jnp.array([i]), cached.page_table, cached.lengths)
            if visible is not None:
                branches = Branches(visible, None if earlier is None else earlier[i])
            x, residual = layer.attention_norm(kernels, x, residual)
            streams.append(residual)
            x, kv = layer.attention(kernels, x, cos_sin, past, branches)
            kvs.append(kv)
            x, residual = layer.mlp_norm(kernels, x, residual)
            x = layer.mlp(kernels, x)
        streams.append(self.norm(kernels, x, residual)[0])

        hidden, *features = (
            streams[i][: batch * count].reshape(batch, count, -1) for i in (-1, *feature_layers)
        )
        return Activations(hidden, jnp.stack(kvs), tuple(features))

    def logits(self, hidden: jax.Array) -> jax.Array:
        """[..., width] -> float32 [..., vocab_size]"""
        head = self.embedding if self.head is None else self.head
        rows = hidden.reshape(-1, hidden.shape[-1])
        logits = self.kernels.matmul(self._pad_rows(rows), head.get_value(), out_dtype=jnp.float32)
        return logits[: len(rows), : self.config.vocab_size].reshape(*hidden.shape[:-1], -1)

    def new_pool(self, pages: int, page_size: int) -> jax.Array:
        """An empty pool for `PagedKV`."""
        shape = self.config.layers, pages, 2, self.config.kv_heads, page_size, self.config.head_dim
        sharding = sharding_of(self.mesh, (None, None, None, "heads", None, "head_dim"))
        return jnp.zeros(shape, jnp.uint8 if self.config.fp8_cache else self.dtype, device=sharding)

    def _pad_rows(self, x: jax.Array) -> jax.Array:
        extra = self.kernels.padded_rows(len(x)) - len(x)
        return jnp.pad(x, [(0, extra)] + [(0, 0)] * (x.ndim - 1))
