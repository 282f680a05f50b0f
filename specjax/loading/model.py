"""Puts a model together from its config, its weights and the kernels for this device."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pallas_kernels
from specjax.errors import InputError, check_choice
from specjax.layers.sharding import single_device_mesh
from specjax.loading import weights
from specjax.loading.config import read_config
from specjax.loading.source import locate, parse_object
from specjax.loading.tokenizer import Tokenizer, read_tokenizer
from specjax.models.decoder import Decoder

logger = logging.getLogger(__name__)

DTYPES = ("auto", "bfloat16", "float16", "float32")
LOAD_FORMATS = ("auto", "safetensors", "dummy")
DEFAULT_PAGE_SIZE = 64


def empty_model(
    folder: Path,
    tokenizer: Tokenizer | None,
    *,
    dtype: str,
    kernels: str | pallas_kernels.Kernels,
    overrides: str | Mapping[str, Any] | None = None,
    page_size: int = DEFAULT_PAGE_SIZE,
) -> Decoder:
    """The model, before its weights are loaded."""
    if isinstance(overrides, str):
        overrides = parse_object("json_model_override_args", overrides)
    config = read_config(folder, overrides or {}, tokenizer.size if tokenizer else None)
    mesh = single_device_mesh()
    device = mesh.devices.flat[0]
    if dtype == "auto":  # Only float32 keeps XLA's CPU rounding too small to change tokens.
        dtype = "float32" if device.platform == "cpu" else "bfloat16"
    if isinstance(kernels, str):
        try:
            kernels = pallas_kernels.select(kernels, device, dtype, config.head_dim, page_size)
        except pallas_kernels.UnsupportedError as error:
            raise InputError("kernels", str(error)) from error
    logger.info(
        "Running in %s on %s, with the %s kernels.", dtype, device.device_kind, kernels.name
    )
    return Decoder(config, dtype, kernels, mesh)


def build_model(
    folder: Path, tokenizer: Tokenizer | None, *, load_format: str, **settings: Any
) -> Decoder:
    """`empty_model`, filled."""
    model = empty_model(folder, tokenizer, **settings)
    if load_format == "dummy":
        weights.load_random(model)
    else:
        weights.load_safetensors(model, folder)
    return model


def load_model(
    model_path: str | os.PathLike[str],
    *,
    dtype: str = "auto",
    load_format: str = "auto",
    kernels: str | pallas_kernels.Kernels = "auto",
    json_model_override_args: str | Mapping[str, Any] | None = None,
) -> Decoder:
    """Loads a model from a folder or the Hugging Face Hub. The options are those of `Engine`."""
    dtype = check_choice("dtype", dtype, DTYPES)
    load_format = check_choice("load_format", load_format, LOAD_FORMATS)
    folder = locate(model_path, weights=load_format != "dummy")
    return build_model(
        folder,
        read_tokenizer(folder),
        dtype=dtype,
        load_format=load_format,
        kernels=kernels,
        overrides=json_model_override_args,
    )
