"""A parameter that is not loaded yet, and the checkpoint's tensors that make it up."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from specjax.layers.attention import Attention
from specjax.layers.mla import MLA, MLAConfig
from specjax.loading import placement
from specjax.loading.formats.lazy_tensor import Tensors
from specjax.loading.quantization.quantize import can_quantize
from specjax.models.config import AttentionConfig, ModelConfig


@dataclasses.dataclass(frozen=True)
class UnloadedParam:
    path: str
    param: nnx.Param
    mixer: AttentionConfig | None = None  # Of the attention that it belongs to, if any.

    @property
    def is_cache_scales(self) -> bool:
        return self.param.axes == ("key_value",)

    @property
    def is_experts(self) -> bool:
        return self.param.axes[0] == "experts"

    @functools.cached_property
    def is_float(self) -> bool:
        return jnp.issubdtype(self.param.dtype, jnp.floating)

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        """The parameter's shape or, for stacked experts, the shape of one expert."""
        return self.param.shape[1:] if self.is_experts else self.param.shape

    @property
    def is_matmul_weight(self) -> bool:
        return self.is_float and len(self.shape) == 2 and "embedding" not in self.path

    def takes(self, scheme: str | None) -> bool:
        """Whether `--quantization` applies. As is usual, it skips LM heads and routers."""
        if (
            scheme is None
            or not self.is_matmul_weight
            or {"vocab", "tokens", "scores", "decays"} & {*self.param.axes}
        ):
            return False
        return can_quantize(self.shape, scheme)


def params_of(module: nnx.Module) -> dict[str, nnx.Param]:
    """By dotted path. A parameter that is used twice has only its first."""
    nodes = nnx.iter_graph(module)
    return {".".join(map(str, path)): x for path, x in nodes if isinstance(x, nnx.Param)}


def unloaded_params(module: nnx.Module) -> list[UnloadedParam]:
    nodes = list(nnx.iter_graph(module))
    mixers = {path: node.config for path, node in nodes if isinstance(node, Attention | MLA)}
    return [
        UnloadedParam(".".join(map(str, path)), node, mixers.get(path[:-1]))
        for path, node in nodes
        if isinstance(node, nnx.Param) and isinstance(node.get_value(), jax.ShapeDtypeStruct)
    ]


def stored_shapes(
    unloaded: UnloadedParam, name: str, config: ModelConfig, rows: int | None
) -> dict[str, tuple[int, ...]]:
    """The names and shapes of a parameter's tensors. `rows` is as in `weights.fill`."""
    if unloaded.is_cache_scales:
        return {name.format(letter): () for letter in "kv"}
    param_rows, *rest = unloaded.param.shape
    if unloaded.is_experts:
        return {name.format(i): unloaded.shape for i in range(param_rows)}
    mixer = unloaded.mixer
    if len(rest) == 2 and isinstance(mixer, MLAConfig):
        return {name: (param_rows * (mixer.key_dim + mixer.value_dim), mixer.rank)}
    if mixer and "{}" in name:
        heads = {"q": mixer.heads, "k": mixer.kv_heads, "v": mixer.kv_heads}
        return {name.format(k): (n * mixer.head_dim, *rest) for k, n in heads.items()}
    is_table = unloaded.param.axes[0] in ("vocab", "tokens")
    return {name: (rows or (config.vocab_size if is_table else param_rows), *rest)}


def read_param(
    unloaded: UnloadedParam, names: Sequence[str], tensors: Tensors, expert: int
) -> placement.Weight:
    """A parameter's value, not yet placed, from the tensors that `stored_shapes` named."""
    if unloaded.is_experts:
        return tensors[names[expert]].read()
    mixer = unloaded.mixer
    parts = [tensors[name].read() for name in names]
    value = placement.interleave(names[0], parts, mixer.kv_heads if mixer else 1)
    if len(unloaded.shape) == 3 and isinstance(mixer, MLAConfig):
        by_head = placement.dense(value).reshape(unloaded.shape[0], -1, mixer.rank)
        keys, values = by_head[:, : mixer.key_dim], by_head[:, mixer.key_dim :]
        return keys.swapaxes(1, 2) if unloaded.path.endswith("key_up") else values
    if offset := unloaded.param.get_metadata("offset", 0):
        value = value.astype(np.float32) + offset
    return placement.with_rows(value, unloaded.shape[0])
