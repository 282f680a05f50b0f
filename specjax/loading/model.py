"""Puts a model together from its config, its weights and the kernels for this device."""

import dataclasses
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flax import nnx
from jax.sharding import Mesh

import pallas_kernels
from specjax.errors import InputError, check_choice, check_int
from specjax.files import parse_object
from specjax.layers.mla import MLAConfig
from specjax.loading import dummy, placement, weights
from specjax.loading.capacity import check_fits
from specjax.loading.families.config import read_config
from specjax.loading.families.tensor_names import (
    EMBEDDING,
    HEAD,
    decoder_names,
    open_model_tensors,
    spare_tensors,
)
from specjax.loading.formats.lazy_tensor import Tensors
from specjax.loading.hub import locate
from specjax.loading.mesh import make_mesh
from specjax.loading.tokenizer import read_tokenizer
from specjax.models.config import ModelConfig
from specjax.models.decoder import Decoder
from specjax.options import DEFAULT_PAGE_SIZE, DTYPES, KV_CACHE_DTYPES, LOAD_FORMATS, QUANTIZATIONS
from specjax.parallel.sharding import device_of, outside_callers_mesh, single_device_mesh, weight
from specjax.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


def _select_kernels(
    name: str, config: ModelConfig, mesh: Mesh, dtype: str, page_size: int
) -> pallas_kernels.Kernels:
    """Kernels that can run every layer."""
    found = []
    for mixer in config.mixers:
        latent = mixer.kernel_sizes if isinstance(mixer, MLAConfig) else None
        sizes = mixer.head_dim, page_size, latent, config.deltas
        try:
            found.append(pallas_kernels.select(name, device_of(mesh), dtype, *sizes))
        except pallas_kernels.UnsupportedError as error:
            raise InputError("kernels", str(error)) from error
    return found[0] if len({x.name for x in found}) == 1 else pallas_kernels.REFERENCE


def empty_model(
    folder: Path,
    tokenizer: Tokenizer | None,
    *,
    overrides: str | Mapping[str, Any] | None = None,
    **settings: Any,
) -> Decoder:
    """The model, before its weights are loaded. The `settings` are those of `new_decoder`."""
    if isinstance(overrides, str):
        overrides = parse_object("json_model_override_args", overrides)
    config = read_config(folder, overrides or {}, tokenizer.size if tokenizer else None)
    if tokenizer and tokenizer.eos_id is not None and tokenizer.eos_id < config.vocab_size:
        # A fine-tune may name its end of turn only in tokenizer_config.json.
        ids = tuple(sorted({*config.eos_token_ids, tokenizer.eos_id}))
        config = dataclasses.replace(config, eos_token_ids=ids)
    return new_decoder(config, **settings)


def new_decoder(
    config: ModelConfig,
    *,
    dtype: str,
    kernels: str | pallas_kernels.Kernels,
    page_size: int = DEFAULT_PAGE_SIZE,
    kv_cache_dtype: str = "auto",
    mesh: Mesh | None = None,
    dp_size: int = 1,
    is_draft: bool = False,
) -> Decoder:
    """`dp_size` counts the DP ranks that attention is dealt to, within the mesh."""
    mesh = mesh or single_device_mesh()
    if config.dp_size != dp_size:
        config = config.with_dp_attention(dp_size)
    if config.dp_size != dp_size and not is_draft:
        problem = "needs a model with MLA, such as DeepSeek; this one's KV cache is sharded by head"
        raise InputError("enable_dp_attention", f"{problem}, so leave out this option and dp_size")
    if mesh.shape["expert"] > 1 and not (config.moes or is_draft):
        raise InputError("ep_size", "must be 1, since this model has no experts")
    device = device_of(mesh)
    preferred_dtype = "bfloat16" if dtype == "auto" else dtype
    if isinstance(kernels, str):
        kernels = _select_kernels(kernels, config, mesh, preferred_dtype, page_size)
    if dtype == "auto":  # Only float32 keeps XLA's CPU rounding too small to change tokens.
        dtype = (
            "float32" if device.platform == "cpu" and not kernels.row_invariant else preferred_dtype
        )
    if kv_cache_dtype.startswith("fp8"):
        config = config.with_mixers(fp8_cache=True)
    elif kv_cache_dtype != "auto" and dtype != "bfloat16":
        raise InputError("kv_cache_dtype", f"{kv_cache_dtype} needs dtype bfloat16, not {dtype}")
    return Decoder(config, dtype, kernels, mesh)


def has_own_head(tensors: Tensors) -> bool:
    if HEAD not in tensors or EMBEDDING not in tensors:
        return False
    head = tensors[HEAD]
    embedding = tensors[EMBEDDING]
    if head.is_quantized or embedding.is_quantized:
        return True
    both = head.read(), embedding.read()
    return not placement.numpy_of(*both).array_equal(*both)


def settle_head(model: Decoder, tensors: Tensors) -> None:
    """Unties a tied model's LM head, if the checkpoint's differs from its embedding."""
    if model.head is None and has_own_head(tensors):
        logger.warning("The config ties the head to the embedding, but they differ. Using both.")
        model.config = dataclasses.replace(model.config, tied_embeddings=False)
        model.head = nnx.data(
            weight(model.dtype, vocab=model.embedding.shape[0], embed=model.config.width)
        )


def model_plan(model: Decoder) -> weights.Plan:
    return weights.plan_of(model, decoder_names(model.config), model.config, {})


def model_loaders(
    model: Decoder, plan: weights.Plan, tensors: Tensors, quantization: str | None, where: str
) -> dict[str, placement.Loader]:
    """As `weights.loaders`, for a whole model that is still unloaded."""
    return weights.loaders(
        plan,
        tensors,
        decoder_names(model.config),
        config=model.config,
        like=model,
        where=where,
        spare=spare_tensors(model.config),
        quantization=quantization,
    )


def build_model(
    folder: Path,
    tokenizer: Tokenizer | None,
    *,
    load_format: str,
    quantization: str | None = None,
    memory_fraction: float | None = None,
    **settings: Any,
) -> Decoder:
    """Makes an `empty_model` with these `settings`, and loads its weights."""
    model = empty_model(folder, tokenizer, **settings)
    origin = {
        "model_path": str(folder.absolute()),
        "load_format": load_format,
        "json_model_override_args": settings.get("overrides"),
        "quantization": quantization,
    }
    model.config = dataclasses.replace(model.config, origin=origin)
    if isinstance(mesh := model.mesh, Mesh):
        device_kind = model.device.device_kind
        where = f"{mesh.size} x {device_kind}" if mesh.size > 1 else device_kind
        line = "Running in %s on %s, with the %s kernels."
        logger.info(line, model.dtype.name, where, model.kernels.name)
    if load_format == "dummy":
        schemes = dummy.declared_schemes(folder, quantization)
        check_fits(model, schemes, memory_fraction)
        names = decoder_names(model.config)
        dummy.fill(model, names, config=model.config, like=model, schemes=schemes)
        return model
    tensors = open_model_tensors(folder, model.config)
    check_fits(model, dummy.stored_schemes(tensors, quantization), memory_fraction)
    settle_head(model, tensors)
    found = model_loaders(model, model_plan(model), tensors, quantization, str(folder))
    weights.load_into(model, found)
    return model


@outside_callers_mesh()
def load_model(
    model_path: str | os.PathLike[str],
    *,
    revision: str | None = None,
    dtype: str = "auto",
    load_format: str = "auto",
    kernels: str | pallas_kernels.Kernels = "auto",
    json_model_override_args: str | Mapping[str, Any] | None = None,
    quantization: str | None = None,
    kv_cache_dtype: str = "auto",
    tp_size: int = 1,
    ep_size: int = 1,
) -> Decoder:
    """Loads a model from a folder or the Hugging Face Hub. The options are those of `Engine`."""
    dtype = check_choice("dtype", dtype, DTYPES)
    load_format = check_choice("load_format", load_format, LOAD_FORMATS)
    kv_cache_dtype = check_choice("kv_cache_dtype", kv_cache_dtype, KV_CACHE_DTYPES)
    if quantization is not None:
        quantization = check_choice("quantization", quantization, QUANTIZATIONS)
    mesh = make_mesh(check_int("tp_size", tp_size, 1), check_int("ep_size", ep_size, 1))
    folder = locate(model_path, weights=load_format != "dummy", revision=revision)
    return build_model(
        folder,
        read_tokenizer(folder),
        dtype=dtype,
        load_format=load_format,
        kernels=kernels,
        overrides=json_model_override_args,
        quantization=quantization,
        kv_cache_dtype=kv_cache_dtype,
        mesh=mesh,
    )
