"""Fills any module's weights, from a checkpoint's tensors or with random numbers.

A module declares its weights with `sharding.weight`. A loader then needs only a table of names:

    names = {"fc": "fc.weight"} | layer_names("layer.", "midlayer.")
    fill(module, open_tensors(folder), names, config=config, like=target, where=str(folder))
"""

import dataclasses
import fnmatch
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from pallas_kernels import Quantized
from specjax.errors import InputError
from specjax.layers.sharding import sharding_of
from specjax.loading import placing
from specjax.loading.quantize import can_quantize, quantize, quantize_checked, still_to_apply
from specjax.loading.stored import Tensors, check_shape, listed, schemes_in
from specjax.models.config import ModelConfig
from specjax.models.decoder import Decoder
from specjax.progress import track

_LAYER_NAMES = {
    "attention_norm.scale": "input_layernorm.weight",
    "attention.qkv": "self_attn.{}_proj.weight",
    "attention.qkv_bias": "self_attn.{}_proj.bias",
    "attention.q_norm": "self_attn.q_norm.weight",
    "attention.k_norm": "self_attn.k_norm.weight",
    "attention.out": "self_attn.o_proj.weight",
    "attention.out_bias": "self_attn.o_proj.bias",
    "attention.cache_scales": "self_attn.{}_scale",
    "mlp_norm.scale": "post_attention_layernorm.weight",
    "mlp.gate": "mlp.gate_proj.weight",
    "mlp.up": "mlp.up_proj.weight",
    "mlp.down": "mlp.down_proj.weight",
}
# Older checkpoints store RoPE's frequencies, and only an FP8 cache has scales.
_ALWAYS_SPARE = ("*rotary_emb.inv_freq", "*self_attn.[kv]_scale")


def layer_names(path: str, prefix: str) -> dict[str, str]:
    """The names of a decoder layer that lies at `path` in a module and `prefix` in a checkpoint.

    Both end with a dot, unless they are empty.
    """
    return {path + ours: prefix + theirs for ours, theirs in _LAYER_NAMES.items()}


@dataclasses.dataclass(frozen=True)
class _Empty:
    """A weight that is still to be filled."""

    path: str
    param: nnx.Param

    @property
    def is_cache_scales(self) -> bool:
        return self.param.axes == ("key_value",)

    @property
    def is_float(self) -> bool:
        return jnp.issubdtype(self.param.dtype, jnp.floating)

    @property
    def is_product(self) -> bool:
        return self.is_float and len(self.param.shape) == 2 and "embedding" not in self.path

    def takes(self, scheme: str | None) -> bool:
        """Whether `--quantization` applies. It leaves heads alone, as published models do."""
        if scheme is None or not self.is_product or "vocab" in self.param.axes:
            return False
        return can_quantize(self.param.shape, scheme)

    def set(self, value: placing.Weight, like: Decoder) -> None:
        value = placing.put(value, self.param.axes, like.mesh)
        if isinstance(value, Quantized):
            value = like.kernels.prepare(value, like.dtype)
        self.param.set_value(value)


def _empty_weights(module: nnx.Module) -> list[_Empty]:
    return [
        _Empty(".".join(map(str, path)), node)
        for path, node in nnx.iter_graph(module)
        if isinstance(node, nnx.Param) and isinstance(node.get_value(), jax.ShapeDtypeStruct)
    ]


def _parts(
    empty: _Empty, name: str, config: ModelConfig, rows: int | None
) -> dict[str, tuple[int, ...]]:
    """The names and shapes of the checkpoint's tensors that make up one weight."""
    if empty.is_cache_scales:
        return {name.format(letter): () for letter in "kv"}
    held, *rest = empty.param.shape
    if "{}" in name:
        heads = {"q": config.heads, "k": config.kv_heads, "v": config.kv_heads}
        return {name.format(k): (n * config.head_dim, *rest) for k, n in heads.items()}
    return {name: (rows or (config.vocab_size if empty.param.axes[0] == "vocab" else held), *rest)}


type _Plan = list[tuple[_Empty, dict[str, tuple[int, ...]]]]


def _check(plan: _Plan, tensors: Tensors, spare: Sequence[str], where: str) -> None:
    wanted = {name for empty, parts in plan if not empty.is_cache_scales for name in parts}
    unused = {
        name
        for name in tensors.keys() - wanted
        if not any(fnmatch.fnmatchcase(name, pattern) for pattern in (*spare, *_ALWAYS_SPARE))
        # AutoGPTQ gives every product a bias, of zeros if the model has none.
        and not (name.endswith(".bias") and not np.any(tensors[name].read()))
    }
    faults = {"missing": wanted - tensors.keys(), "unused": unused}
    if any(faults.values()):
        lists = (f"{kind} tensors: {listed(found)}" for kind, found in faults.items() if found)
        raise InputError(where, "; ".join(lists))
    for empty, parts in plan:
        for name in filter(tensors.__contains__, parts):
            tensor = tensors[name]
            check_shape(name, tensor, parts[name])
            fits = tensor.is_float or tensor.is_quantized if empty.is_float else tensor.is_integer
            if not fits:
                raise InputError(name, f"has type {tensor.dtype}, which is not supported")


def _kernels_take(weight: Quantized) -> bool:
    return weight.group % 16 == 0 or weight.group >= weight.shape[1]


def _plan(
    module: nnx.Module, names: Mapping[str, str], config: ModelConfig, rows: Mapping[str, int]
) -> _Plan:
    return [
        (empty, _parts(empty, names[empty.path], config, rows.get(empty.path)))
        for empty in _empty_weights(module)
    ]


def check(
    module: nnx.Module,
    tensors: Tensors,
    names: Mapping[str, str],
    *,
    config: ModelConfig,
    where: str,
    spare: Sequence[str] = (),
) -> None:
    """Refuses what `fill` would refuse for its names, shapes and types, and reads nothing."""
    _check(_plan(module, names, config, {}), tensors, spare, where)


def fill(
    module: nnx.Module,
    tensors: Tensors,
    names: Mapping[str, str],
    *,
    config: ModelConfig,
    like: Decoder,
    where: str,
    spare: Sequence[str] = (),
    rows: Mapping[str, int] | None = None,
    quantization: str | None = None,
) -> None:
    """Checks every name and shape first, then moves one weight at a time to the devices.

    Weights that hold a value already, such as those shared with a target, are left alone. Any
    matrix may come out quantized, unless its path contains "embedding", so pass it to the kernels
    as `param.get_value()`.

    Args:
        names: for each weight's dotted path in `module`, its tensor. A `{}` stands for q, k and
            v, which are joined as `Attention.qkv` holds them. Extra entries do no harm.
        config: gives the heads for that, and the rows stored for a first axis named "vocab".
        like: the model whose mesh, kernels and type of activations to use.
        where: what an error about the tensors as a whole is to name.
        spare: glob patterns of tensors that may be left unused.
        rows: by path, the rows stored, where they are other than `config.vocab_size`. The
            weight's further rows are zero.
        quantization: one of `QUANTIZATIONS`. It applies to matrices without a "vocab" axis, and
            must agree with a checkpoint that is quantized already.
    """
    plan = _plan(module, names, config, rows or {})
    _check(plan, tensors, spare, where)
    scheme = still_to_apply(quantization, schemes_in(tensors))

    def read(empty: _Empty, parts: Iterable[str]) -> placing.Weight:
        if empty.is_cache_scales:
            return np.array([tensors[x].read() if x in tensors else 1 for x in parts], np.float32)
        param, name = empty.param, names[empty.path].replace("{}", "[qkv]")
        value = placing.interleave(name, [tensors[part].read() for part in parts], config.kv_heads)
        if isinstance(value, Quantized) and not (empty.is_product and _kernels_take(value)):
            value = placing.dense(value)
        value = placing.pad_rows(value, param.shape[0])
        if scheme and empty.takes(scheme):
            return quantize_checked(name, placing.put(value, param.axes, like.mesh), scheme)
        return value if isinstance(value, Quantized) else value.astype(param.dtype, copy=False)

    for empty, parts in track(plan, len(plan), "Loading weights"):
        empty.set(read(empty, parts), like)  # Nothing of it stays on the host for the next.


def fill_randomly(
    module: nnx.Module, *, like: Decoder, quantization: str | None = None, seed: int = 0
) -> None:
    """The same weights every time, made on the device, at a scale that keeps activations sane.

    Vectors are ones, and integers are zeros. The other arguments are those of `fill`.
    """

    @functools.cache
    def maker(shape: tuple[int, ...], dtype: np.dtype, axes: tuple[str, ...]) -> Any:
        def make(seed: int) -> jax.Array:
            if not jnp.issubdtype(dtype, jnp.floating):
                return jnp.zeros(shape, dtype)
            if len(shape) == 1:
                return jnp.ones(shape, dtype)
            noise = jax.random.normal(jax.random.key(seed, impl="rbg"), shape)
            return (noise * shape[-1] ** -0.5).astype(dtype)

        return jax.jit(make, out_shardings=sharding_of(like.mesh, axes))

    scheme = still_to_apply(quantization, ())
    for empty in _empty_weights(module):
        value = maker(empty.param.shape, empty.param.dtype, empty.param.axes)(seed)
        empty.set(quantize(value, scheme) if empty.takes(scheme) else value, like)
        seed += not empty.is_cache_scales  # The kind of cache doesn't change the weights.
