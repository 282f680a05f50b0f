"""Loads a model from another in memory, whose mesh, type and quantization may differ."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from specjax.errors import InputError
from specjax.layers.attention import GQAConfig
from specjax.loading import dummy, placement, weights
from specjax.loading.capacity import check_fits
from specjax.loading.formats.arrays import check_array, copied, gathered, has_shards_for
from specjax.loading.formats.lazy_tensor import LazyTensor, listed
from specjax.loading.mesh import blocks_of, check_divides
from specjax.loading.model import new_decoder
from specjax.loading.quantization.cache_scales import StoredLayer
from specjax.loading.quantization.quantize import GROUPS, quantize_checked, still_to_apply
from specjax.loading.unloaded import UnloadedParam, params_of, unloaded_params
from specjax.models.decoder import Decoder
from specjax.options import EngineOptions
from specjax.parallel.collectives import local_kernels
from specjax.parallel.sharding import packed_spec, sharding_of


def _is_packed(value: placement.Weight) -> bool:
    """A quantized weight is a tree of arrays, in a layout that only its kernels know."""
    return not jax.tree_util.all_leaves([value])


def is_quantized(model: Decoder) -> bool:
    return any(map(_is_packed, values_of(model).values()))


@dataclasses.dataclass(frozen=True)
class _Transfer:
    values: Mapping[str, placement.Weight]  # The source's, by path.
    mesh: Mesh  # The source's.
    unloaded: Mapping[str, UnloadedParam]
    like: Decoder
    scheme: str | None

    def check(self, path: str) -> None:
        value = self.values[path]
        param = self.unloaded[path].param
        for array in jax.tree.leaves(value):
            check_array(path, array)
        if _is_packed(value):
            return
        if value.shape != (needed := placement.global_shape(param, self.mesh)):
            raise InputError(path, f"has shape {value.shape}, but the config needs {needed}")
        if jnp.issubdtype(value.dtype, jnp.floating) != self.unloaded[path].is_float:
            raise InputError(path, f"has type {value.dtype}, and can't become {param.dtype}")

    def load(self, path: str) -> placement.Weight:
        unloaded = self.unloaded[path]
        param = unloaded.param
        mesh = self.like.mesh
        if (value := self.values.get(path)) is None:
            return placement.placed(path, lambda _: self._cache_scales(unloaded), param, self.like)
        if _is_packed(value):
            stacked = NamedSharding(mesh, packed_spec(param.axes))
            return jax.tree.map(lambda x: copied(jnp.asarray(x), stacked, x.dtype), value)
        sharding = sharding_of(mesh, param.axes)
        scheme = self.scheme if unloaded.takes(self.scheme) else None
        if not scheme and has_shards_for(value, placement.global_shape(param, mesh), sharding):
            return copied(value, sharding, param.dtype)
        whole = self._whole(path)

        def read(expert: int) -> placement.Weight:
            matrix = whole[expert] if unloaded.is_experts else whole
            if scheme:
                return quantize_checked(path, jax.device_put(matrix, self.like.device), scheme)
            return placement.numpy_of(matrix).copy(matrix)

        return placement.placed(path, read, param, self.like)

    def _whole(self, path: str) -> Any:
        array = gathered(path, self.values[path], self.like.device)
        return placement.unplaced(array, self.unloaded[path].param, self.mesh)

    def _cache_scales(self, unloaded: UnloadedParam) -> np.ndarray:
        """What a checkpoint without scales would give."""
        layer = unloaded.path.removesuffix("attention.cache_scales")
        mixer = unloaded.mixer
        assert mixer

        def read(path: str, letter: str) -> Any:
            whole = self._whole(path)
            if not letter:
                return whole
            by_head = whole.reshape(mixer.kv_heads, -1, mixer.head_dim, *whole.shape[1:])
            return by_head[:, "kv".index(letter) - 2].reshape(-1, *whole.shape[1:])

        paths = [path for path in self.unloaded if path.startswith(layer)]
        tensors = {
            path + letter: LazyTensor((), "float32", functools.partial(read, path, letter))
            for path in paths
            for letter in ("kv" if isinstance(mixer, GQAConfig) and ".qkv" in path else [""])
            if path in self.values
        }
        names = {path: path + "{}" for path in paths}
        # A model's gains have their offset already.
        norm = dataclasses.replace(self.like.config.norm, zero_centred=False)
        stored = StoredLayer(layer, names, tensors, mixer, norm, self.scheme, self.like.device)
        return stored.cache_scales()


def values_of(model: Decoder) -> dict[str, placement.Weight]:
    return {path: param.get_value() for path, param in params_of(model).items()}


def loaders(
    source: Decoder,
    values: Mapping[str, placement.Weight],
    like: Decoder,
    params: Iterable[UnloadedParam],
    quantization: str | None,
) -> dict[str, placement.Loader]:
    """As `weights.loaders`, from the source's `values` to copies for the `params` of `like`.

    The scales of an FP8 cache are the source's, since its `logprobs` rounds by those. If it has
    none, they follow from its weights.
    """
    unloaded = {x.path: x for x in params}
    scales = {path for path in (*values, *unloaded) if path.endswith(".cache_scales")}
    if differing := (values.keys() ^ unloaded.keys()) - scales:
        raise InputError("weights", f"only one of the two models has {listed(differing)}")
    if packed := any(map(_is_packed, values.values())):
        theirs, ours = (
            (dict(x.mesh.shape), x.dtype, local_kernels(x.kernels).name) for x in (source, like)
        )
        if theirs != ours or scales - values.keys():
            shared = "tp_size, ep_size, dtype, kernels and kv_cache_dtype"
            raise InputError("weights", f"a quantized model needs the engine's {shared}")
    scheme = None if packed else still_to_apply(quantization, ())
    quantized = (x for x in unloaded.values() if x.takes(scheme))
    groups = [GROUPS[scheme]] if scheme else []
    check_divides(like.config, like.mesh, {b for x in quantized for b in blocks_of(x, groups)})
    transfer = _Transfer(values, source.mesh, unloaded, like, scheme)
    for path in filter(values.__contains__, unloaded):
        transfer.check(path)
    return {path: functools.partial(transfer.load, path) for path in unloaded}


def copy_model(source: Decoder, options: EngineOptions, mesh: Mesh) -> Decoder:
    """It keeps the source's kernels, unless the options name others or another dtype."""
    config = source.config.with_mixers(fp8_cache=False)
    if not options.model_path:  # An MTP head's weights are in the model's folder.
        config = dataclasses.replace(config, mtp_specs=())
    keeps_kernels = options.kernels == "auto" and options.dtype == source.dtype.name
    model = new_decoder(
        config,
        dtype=options.dtype,
        kernels=local_kernels(source.kernels) if keeps_kernels else options.kernels,
        page_size=options.page_size,
        kv_cache_dtype=options.kv_cache_dtype,
        mesh=mesh,
        dp_size=options.attention_dp_size,
    )
    found = loaders(source, values_of(source), model, unloaded_params(model), options.quantization)
    if not is_quantized(source):
        schemes = dummy.stored_schemes({}, options.quantization)
        check_fits(model, schemes, options.mem_fraction_static)
    weights.load_into(model, found)
    return model
