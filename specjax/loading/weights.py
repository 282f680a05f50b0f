"""Fills a model's weights, from safetensors files or with random numbers."""

import dataclasses
import functools
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from flax import nnx

from specjax.errors import InputError
from specjax.layers.sharding import sharding_of, weight
from specjax.loading.source import INDEX, read_json
from specjax.models.config import ModelConfig
from specjax.models.decoder import Decoder
from specjax.progress import track

logger = logging.getLogger(__name__)

_NAMES = {
    "embedding": "model.embed_tokens.weight",
    "norm.scale": "model.norm.weight",
    "head": "lm_head.weight",
}
_LAYER_NAMES = {
    "attention_norm.scale": "input_layernorm.weight",
    "attention.qkv": "self_attn.{}_proj.weight",
    "attention.qkv_bias": "self_attn.{}_proj.bias",
    "attention.q_norm": "self_attn.q_norm.weight",
    "attention.k_norm": "self_attn.k_norm.weight",
    "attention.out": "self_attn.o_proj.weight",
    "attention.out_bias": "self_attn.o_proj.bias",
    "mlp_norm.scale": "post_attention_layernorm.weight",
    "mlp.gate": "mlp.gate_proj.weight",
    "mlp.up": "mlp.up_proj.weight",
    "mlp.down": "mlp.down_proj.weight",
}
_FLOATS = ("BF16", "F16", "F32", "F64")

type _Path = tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class _Tensor:
    name: str
    shape: tuple[int, ...]


def _params(model: Decoder) -> list[tuple[_Path, nnx.Param]]:
    return [(path, node) for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Param)]


def _stored_as(path: _Path, param: nnx.Param, config: ModelConfig) -> list[_Tensor]:
    """The checkpoint's tensors that make up one weight."""
    if path[0] == "layers":
        name = f"model.layers.{path[1]}.{_LAYER_NAMES['.'.join(path[2:])]}"
    else:
        name = _NAMES[".".join(path)]
    rows, *rest = param.shape
    if "{}" in name:
        heads = {"q": config.heads, "k": config.kv_heads, "v": config.kv_heads}
        return [_Tensor(name.format(k), (n * config.head_dim, *rest)) for k, n in heads.items()]
    return [_Tensor(name, (config.vocab_size if param.axes[0] == "vocab" else rows, *rest))]


def _open_tensors(folder: Path) -> dict[str, Any]:
    """Each tensor's name, and the open file that holds it."""
    weight_map = read_json(folder / INDEX).get("weight_map", {})
    if not isinstance(weight_map, dict):
        raise InputError(str(folder / INDEX), "weight_map must be an object")
    files = [folder / str(name) for name in sorted(set(map(str, weight_map.values())))]
    files = (
        files
        or sorted(folder.glob("model*.safetensors"))
        or sorted(folder.glob("[!.]*.safetensors"))
    )
    if not files:
        raise InputError(str(folder), "has no .safetensors files, the only weights that are read")
    tensors: dict[str, Any] = {}
    for file in files:
        try:
            opened = safetensors.safe_open(file, framework="numpy")
        except (OSError, safetensors.SafetensorError) as error:
            raise InputError(str(file), f"is missing, truncated or damaged: {error}") from error
        if twice := tensors.keys() & opened.keys():
            raise InputError(str(file), f"repeats tensors of another file: {_listed(twice)}")
        tensors |= dict.fromkeys(opened.keys(), opened)
    return tensors


def _listed(names: Iterable[str]) -> str:
    return ", ".join(sorted(names))


def _check(folder: Path, wanted: list[_Tensor], stored: dict[str, Any]) -> None:
    names = {tensor.name for tensor in wanted}
    # Older checkpoints store RoPE's frequencies, and some store a tied head a second time.
    spare = {n for n in stored if n.endswith("rotary_emb.inv_freq")} | {"lm_head.weight"}
    faults = {"missing": names - stored.keys(), "unused": stored.keys() - names - spare}
    if any(faults.values()):
        lists = (f"{kind} tensors: {_listed(found)}" for kind, found in faults.items() if found)
        raise InputError(str(folder), "; ".join(lists))
    for tensor in wanted:
        header = stored[tensor.name].get_slice(tensor.name)
        if (shape := tuple(header.get_shape())) != tensor.shape:
            raise InputError(tensor.name, f"has shape {shape}, but the config needs {tensor.shape}")
        if header.get_dtype() not in _FLOATS:
            raise InputError(tensor.name, f"has type {header.get_dtype()}, which is not supported")


def _has_own_head(stored: dict[str, Any]) -> bool:
    names = _NAMES["head"], _NAMES["embedding"]
    if not stored.keys() >= set(names):
        return False
    head, embedding = (stored[name].get_tensor(name) for name in names)
    return not np.array_equal(head, embedding)


def load_safetensors(model: Decoder, folder: Path) -> None:
    """Checks every name and shape first, then moves one weight at a time to the device."""
    stored = _open_tensors(folder)
    if model.head is None and _has_own_head(stored):
        logger.warning("The config ties the head to the embedding, but they differ. Using both.")
        model.config = dataclasses.replace(model.config, tied_embeddings=False)
        model.head = nnx.data(
            weight(model.dtype, vocab=model.embedding.shape[0], embed=model.config.width)
        )
    plan = [(param, _stored_as(path, param, model.config)) for path, param in _params(model)]
    _check(folder, [tensor for _, tensors in plan for tensor in tensors], stored)
    for param, tensors in track(plan, len(plan), "Loading weights"):
        parts = [stored[tensor.name].get_tensor(tensor.name) for tensor in tensors]
        value = parts[0]
        if len(parts) > 1:
            groups = [part.reshape(model.config.kv_heads, -1) for part in parts]
            value = np.concatenate(groups, axis=1).reshape(param.shape)
        if padding := param.shape[0] - len(value):
            value = np.pad(value, ((0, padding), (0, 0)))
        value = value.astype(model.dtype, copy=False)
        param.set_value(jax.device_put(value, sharding_of(model.mesh, param.axes)))


def load_random(model: Decoder) -> None:
    """The same weights every time, made on the device, at a scale that keeps activations sane."""

    @functools.cache
    def maker(shape: tuple[int, ...], axes: tuple[str, ...]) -> Any:
        def make(seed: int) -> jax.Array:
            if len(shape) == 1:
                return jnp.ones(shape, model.dtype)
            noise = jax.random.normal(jax.random.key(seed, impl="rbg"), shape)
            return (noise * shape[-1] ** -0.5).astype(model.dtype)

        return jax.jit(make, out_shardings=sharding_of(model.mesh, axes))

    for seed, (_, param) in enumerate(_params(model)):
        param.set_value(maker(param.shape, param.axes)(seed))
