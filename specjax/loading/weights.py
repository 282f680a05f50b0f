"""Fills any module's weights, from a checkpoint's tensors.

A module declares its weights with `sharding.weight`. A loader then needs only a table of names:

    names = {"fc": "fc.weight"} | layer_names(config, "layer.", "midlayer.")
    fill(module, open_tensors(folder), names, config=config, like=target, where=str(folder))
"""

import fnmatch
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from pallas_kernels import Quantized
from specjax.errors import InputError
from specjax.loading import placement
from specjax.loading.formats.lazy_tensor import Tensors, check_shape, listed, schemes_in
from specjax.loading.mesh import Block, blocks_of, check_divides
from specjax.loading.quantization.cache_scales import StoredLayer
from specjax.loading.quantization.quantize import GROUPS, as_asked, quantize_checked, still_to_apply
from specjax.loading.unloaded import (
    UnloadedParam,
    params_of,
    read_param,
    stored_shapes,
    unloaded_params,
)
from specjax.models.config import ModelConfig
from specjax.models.decoder import Decoder
from specjax.parallel.sharding import parts_along
from specjax.progress import track

# Older checkpoints store RoPE's frequencies, and only an FP8 cache has scales.
_ALWAYS_SPARE = ("*rotary_emb.inv_freq", "*self_attn.[kv]_scale")

# Each weight that is still to load, with the names and shapes of its tensors.
type Plan = list[tuple[UnloadedParam, dict[str, tuple[int, ...]]]]


def _check(plan: Plan, tensors: Tensors, spare: Sequence[str], where: str) -> None:
    wanted = {name for unloaded, parts in plan if not unloaded.is_cache_scales for name in parts}
    unused = {
        name
        for name in tensors.keys() - wanted
        if not any(fnmatch.fnmatchcase(name, pattern) for pattern in (*spare, *_ALWAYS_SPARE))
        # AutoGPTQ gives every linear layer a bias, of zeros if the model has none.
        and not (name.endswith(".bias") and not np.any(tensors[name].read()))
    }
    faults = {"missing": wanted - tensors.keys(), "unused": unused}
    if any(faults.values()):
        lists = (f"{kind} tensors: {listed(found)}" for kind, found in faults.items() if found)
        raise InputError(where, "; ".join(lists))
    for unloaded, parts in plan:
        for name in filter(tensors.__contains__, parts):
            tensor = tensors[name]
            check_shape(name, tensor, parts[name])
            fits = (
                tensor.is_float or tensor.is_quantized if unloaded.is_float else tensor.is_integer
            )
            if not fits:
                raise InputError(name, f"has type {tensor.dtype}, which is not supported")


def _stays_quantized(unloaded: UnloadedParam, weight: Quantized, like: Decoder) -> bool:
    if weight.columns is not None and parts_along(like.mesh.shape, unloaded.param.axes[-1]) > 1:
        return False  # With reordered columns, each shard would span every quantization group.
    return unloaded.is_matmul_weight and (weight.group % 16 == 0 or weight.group >= weight.shape[1])


def plan_of(
    module: nnx.Module, names: Mapping[str, str], config: ModelConfig, rows: Mapping[str, int]
) -> Plan:
    return [
        (unloaded, stored_shapes(unloaded, names[unloaded.path], config, rows.get(unloaded.path)))
        for unloaded in unloaded_params(module)
    ]


def check(
    module: nnx.Module,
    tensors: Tensors,
    names: Mapping[str, str],
    *,
    config: ModelConfig,
    where: str,
    spare: Sequence[str] = (),
    rows: Mapping[str, int] | None = None,
) -> dict[str, UnloadedParam]:
    """Refuses what `fill` would refuse for its names, shapes and types, and reads nothing.

    Returns the weight that each tensor goes into.
    """
    _check(plan := plan_of(module, names, config, rows or {}), tensors, spare, where)
    return {name: unloaded for unloaded, parts in plan for name in parts}


def loaders(
    plan: Plan,
    tensors: Tensors,
    names: Mapping[str, str],
    *,
    config: ModelConfig,
    like: Decoder,
    where: str,
    spare: Sequence[str] = (),
    quantization: str | None = None,
) -> dict[str, placement.Loader]:
    """Checks every name and shape, and returns by path what will load each weight.

    Any matrix may come out quantized, unless its path contains "embedding", so pass it to the
    kernels as `param.get_value()`.

    Args:
        names: for each weight's dotted path, its tensor's name, as in
            `families.tensor_names`. Extra entries do no harm.
        config: gives the sizes that the mesh must divide, and the vocabulary's rows.
        like: the model whose mesh, kernels and type of activations to use.
        where: what an error about the tensors as a whole is to name.
        spare: glob patterns of tensors that may be left unused.
        quantization: one of `QUANTIZATIONS`. It must agree with a checkpoint that is
            quantized already.
    """
    _check(plan, tensors, spare, where)
    scheme = still_to_apply(quantization, schemes_in(tensors))
    blocks: set[Block] = set()
    for unloaded, parts in plan:
        stored = {tensors[name].group for name in parts if name in tensors}
        blocks |= blocks_of(
            unloaded, [GROUPS[scheme]] if scheme and unloaded.takes(scheme) else stored
        )
    check_divides(config, like.mesh, blocks)

    def read(unloaded: UnloadedParam, parts: Sequence[str], expert: int) -> placement.Weight:
        if unloaded.is_cache_scales and (mixer := unloaded.mixer):
            layer = unloaded.path.removesuffix("attention.cache_scales")
            return StoredLayer(
                layer, names, tensors, mixer, config.norm, scheme, like.device
            ).cache_scales()
        value = as_asked(read_param(unloaded, parts, tensors, expert), quantization)
        if isinstance(value, Quantized) and not _stays_quantized(unloaded, value, like):
            value = placement.dense(value)
        if scheme and unloaded.takes(scheme):
            return quantize_checked(parts[expert], jax.device_put(value, like.device), scheme)
        return value

    def load(unloaded: UnloadedParam, parts: Sequence[str]) -> placement.Weight:
        reader = functools.partial(read, unloaded, parts)
        return placement.placed(parts[0], reader, unloaded.param, like)

    return {unloaded.path: functools.partial(load, unloaded, [*parts]) for unloaded, parts in plan}


def load_into(module: nnx.Module, found: Mapping[str, placement.Loader]) -> None:
    """Each weight's host copy is freed before the next is read."""
    params = params_of(module)
    for path, load in track(found.items(), len(found), "Loading weights"):
        params[path].set_value(load())


def fill(
    module: nnx.Module,
    tensors: Tensors,
    names: Mapping[str, str],
    *,
    config: ModelConfig,
    rows: Mapping[str, int] | None = None,
    **settings: Any,
) -> None:
    """Moves one weight at a time to the devices. The other arguments are those of `loaders`.

    Weights that hold a value already, such as those shared with a target, are left alone. `rows`
    has by path the rows stored, where they are other than `config.vocab_size`. The weight's further
    rows are zero.
    """
    plan = plan_of(module, names, config, rows or {})
    load_into(module, loaders(plan, tensors, names, config=config, **settings))
