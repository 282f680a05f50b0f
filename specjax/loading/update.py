"""Opens new weights for a model that is loaded: another model, a folder, or arrays by name."""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from flax import nnx

from specjax.errors import InputError
from specjax.files import parse_object
from specjax.loading import from_model, placement
from specjax.loading.families.config import read_config
from specjax.loading.families.registry import FAMILIES
from specjax.loading.families.tensor_names import HEAD, open_model_tensors
from specjax.loading.formats.arrays import (
    copied,
    has_shards_for,
    is_on_device,
    open_arrays,
    unshared,
)
from specjax.loading.formats.lazy_tensor import Tensors
from specjax.loading.formats.tensors import assembled
from specjax.loading.hub import locate
from specjax.loading.model import has_own_head, model_loaders, model_plan
from specjax.loading.quantization.config import QuantizationConfig, read_quantization_config
from specjax.loading.quantization.quantize import still_to_apply
from specjax.loading.weights import Plan
from specjax.models.config import ModelConfig
from specjax.models.decoder import Decoder
from specjax.options import EngineOptions
from specjax.parallel.sharding import sharding_of

type Weights = Decoder | str | os.PathLike[str] | Mapping[str, Any]

# The engine keeps its own tokenizer, limits and drafter, and the tensors show if a head is tied.
_MAY_DIFFER = "token_count", "eos_token_ids", "max_positions", "mtp_specs", "tied_embeddings"


@dataclasses.dataclass(frozen=True)
class Update:
    loaders: Mapping[str, placement.Loader]  # By path. No value shares memory with the source.
    tensors: Tensors  # They may hold an MTP head too.
    # By path, the device arrays that a weight is made of, if it is made of nothing else.
    sources: Mapping[str, Sequence[jax.Array]]


def _check_config(theirs: ModelConfig, ours: ModelConfig) -> None:
    theirs, ours = (x.with_mixers(fp8_cache=False).with_dp_attention(1) for x in (theirs, ours))
    compared = (x.name for x in dataclasses.fields(ours) if x.compare and x.name not in _MAY_DIFFER)
    if differing := [name for name in compared if getattr(theirs, name) != getattr(ours, name)]:
        problem = f"belong to another architecture, whose {' and '.join(differing)} differ"
        raise InputError("weights", f"{problem}; start a new engine for them")


def _in_folder(
    path: str | os.PathLike[str], config: ModelConfig, options: EngineOptions
) -> Tensors:
    folder = locate(path, weights=True, field="weights")
    overrides = options.json_model_override_args or {}
    if isinstance(overrides, str):
        overrides = parse_object("json_model_override_args", overrides)
    _check_config(read_config(folder, overrides, None), config)
    return open_model_tensors(folder, config)


def _unshared(load: placement.Loader) -> placement.Weight:
    return unshared(load())


class Updates:
    """Opens updates for one model. What all of them share is worked out once."""

    def __init__(self, model: Decoder, options: EngineOptions) -> None:
        self._shape = model.config, model.dtype, model.kernels, model.mesh
        self._options = options

    @functools.cached_property
    def _unloaded(self) -> Decoder:
        return Decoder(*self._shape)

    @functools.cached_property
    def _plan(self) -> Plan:
        return model_plan(self._unloaded)

    @functools.cached_property
    def _copyable(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The types of the weights that are each one tensor, if it has their shape."""
        mesh = self._unloaded.mesh
        scheme = still_to_apply(self._options.quantization, ())
        return {
            x.path: jax.ShapeDtypeStruct(
                placement.global_shape(x.param, mesh),
                x.param.dtype,
                sharding=sharding_of(mesh, x.param.axes),
            )
            for x, parts in self._plan
            if len(parts) == 1 and not (x.takes(scheme) or x.param.get_metadata("offset", 0))
        }

    def open(self, weights: Weights) -> Update:
        """Checks names, shapes and the architecture."""
        if isinstance(weights, Decoder):
            return self._from_model(weights)
        if isinstance(weights, nnx.State):
            raise InputError("weights", "are an NNX state; pass nnx.merge(graphdef, state)")
        if isinstance(weights, Mapping):
            return self._from_mapping(dict(weights))
        if isinstance(weights, str | os.PathLike):
            tensors = _in_folder(weights, self._unloaded.config, self._options)
            return Update(self._loaders(tensors), tensors, {})
        kinds = "a model, a folder or a mapping from tensors' names to arrays"
        raise InputError("weights", f"must be {kinds}, not {type(weights).__name__}")

    def _from_model(self, model: Decoder) -> Update:
        like = self._unloaded
        _check_config(model.config, like.config)
        values = from_model.values_of(model)
        params = (x for x, _ in self._plan)
        loaders = from_model.loaders(model, values, like, params, self._options.quantization)
        sources = {path: [values[path]] for path in loaders if is_on_device(values.get(path))}
        return Update(loaders, {}, sources)

    def _from_mapping(self, arrays: Mapping[str, Any]) -> Update:
        """Quantized tensors are read as the config of the model's own checkpoint declares them."""
        config = self._unloaded.config
        folder = Path((config.origin or {}).get("model_path", os.devnull))
        declared = read_quantization_config(folder) if folder.is_dir() else QuantizationConfig()
        stored = open_arrays(arrays, None if declared.tilings else self._unloaded.device)
        tensors = FAMILIES[config.family].present(assembled(stored, declared), config)
        loaders = self._loaders(tensors)
        # A tensor may have been renamed on its way here. Any other change makes a new one.
        on_device = {id(stored[name]): x for name, x in arrays.items() if is_on_device(x)}
        sources = {}
        for unloaded, names in self._plan:
            path = unloaded.path
            parts: list[Any] = [on_device.get(id(tensors.get(name))) for name in names]
            like = self._copyable.get(path)
            if has_sources := all(x is not None for x in parts) and not unloaded.is_cache_scales:
                sources[path] = parts
            if has_sources and like and has_shards_for(parts[0], like.shape, like.sharding):
                loaders[path] = functools.partial(copied, parts[0], like.sharding, like.dtype)
            elif not (has_sources and len(parts) > 1):  # Joining arrays makes a new one.
                loaders[path] = functools.partial(_unshared, loaders[path])
        return Update(loaders, tensors, sources)

    def _loaders(self, tensors: Tensors) -> dict[str, placement.Loader]:
        model = self._unloaded
        found = model_loaders(model, self._plan, tensors, self._options.quantization, "weights")
        if model.head is None and has_own_head(tensors):
            raise InputError(HEAD, "differs from the embedding, to which the engine's head is tied")
        return found
