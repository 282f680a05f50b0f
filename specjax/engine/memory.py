"""Sizes the KV pool from the memory left by the models, the slots and the largest step."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import jax
import psutil
from flax import nnx

from pallas_kernels import Quantized
from specjax.drafters import CacheLayout, Drafter
from specjax.errors import InputError
from specjax.loading.options import EngineOptions
from specjax.models.decoder import Decoder
from specjax.step.cache import new_cache
from specjax.step.score import TILE

_MIB = 2**20


@dataclasses.dataclass(frozen=True)
class Budget:
    layout: CacheLayout
    chunk: int
    workspace: int  # The bytes kept free for the largest step.


def _bytes(tree: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _host_memory_left() -> int:
    left = psutil.virtual_memory().available
    try:  # In a container, the limit that counts is the control group's.
        group = Path("/sys/fs/cgroup")
        own = psutil.Process().memory_info().rss
        return min(left, int((group / "memory.max").read_text()) - own)
    except (OSError, ValueError):
        return left


def free_bytes(device: Any, fraction: float | None) -> int:
    """What the engine may still allocate, with the weights already loaded."""
    stats = device.memory_stats() or {}
    if device.platform != "cpu" and "bytes_limit" in stats:
        return int(stats["bytes_limit"] * (fraction or 0.9)) - stats["bytes_in_use"]
    return int(_host_memory_left() * (fraction or 0.25))  # A CPU's memory has other users.


def _workspace(model: Decoder, layout: CacheLayout, nodes: int, chunk: int) -> int:
    """A bound on one model's temporary buffers. A test compares it with the compiler's figure."""
    config, size = model.config, model.dtype.itemsize
    kv = 2 * config.layers * config.kv_heads * config.head_dim * size
    row = 3 * kv + 4 * (
        8 * config.width + 3 * config.mlp_width + 8 * config.heads * config.head_dim
    )
    vocab = 4 * config.vocab_size
    if model.kernels.row_invariant:  # Partial results for up to 112 splits and the tail.
        round_attention = (
            113 * 4 * config.head_dim * (2 * nodes * config.heads + 8 * config.kv_heads)
        )
        prefill_attention = 0
    else:  # Scores, and a step's keys in float32.
        keys = 4 * 4 * max(128, layout.page_size) * 2 * config.kv_heads * config.head_dim
        round_attention = keys + 4 * 4 * config.heads * nodes * max(128, layout.page_size)
        prefill_attention = 16 * keys + 4 * 4 * config.heads * chunk * max(
            chunk, 128, layout.page_size
        )
    per_slot = nodes * (row + 12 * vocab) + round_attention + 4 * vocab + 32 * layout.context_length
    prefill = chunk * row + prefill_attention + min(layout.slots, 16) * 12 * vocab
    return max(layout.slots * per_slot, prefill, TILE * 4 * vocab) + _MIB


def _unpacked(*modules: Any) -> int:
    """The reference kernels dequantize whole matrices, two at once for a gated product."""
    leaves = jax.tree.leaves(modules, is_leaf=lambda x: isinstance(x, Quantized))
    return 2 * 4 * max((math.prod(x.shape) for x in leaves if isinstance(x, Quantized)), default=0)


def plan_memory(options: EngineOptions, model: Decoder, drafter: Drafter) -> Budget:
    device, config = model.device, model.config
    on_cpu, page_size = device.platform == "cpu", options.page_size
    context = options.context_length or config.max_positions
    if context > config.max_positions:
        problem = f"{context} is more than the model's {config.max_positions} positions"
        raise InputError("context_length", f"{problem}; extend them with json_model_override_args")
    slots = options.max_running_requests or (8 if on_cpu else 64)
    chunk = min(options.chunked_prefill_size or (256 if on_cpu else 2048), context)
    chunk = min(chunk, options.max_prefill_tokens or chunk)
    layout = CacheLayout(slots, context, 1, page_size)

    def cache_bytes(pages: int) -> int:
        sized = dataclasses.replace(layout, pages=pages)
        return _bytes(jax.eval_shape(lambda: new_cache(model, drafter, sized)))

    page_bytes = cache_bytes(2) - cache_bytes(1)
    models = [model, *(m for _, m in nnx.iter_modules(drafter) if isinstance(m, Decoder))]
    workspace = sum(_workspace(m, layout, drafter.num_nodes, chunk) for m in models)
    workspace += _unpacked(model, drafter)
    room = free_bytes(device, options.mem_fraction_static) - workspace - cache_bytes(1)
    if room < 0:
        problem = f"the KV cache is short of {-room // _MIB + 1} MiB for its first page"
        advice = "raise it, or lower max_running_requests or chunked_prefill_size"
        raise InputError("mem_fraction_static", f"{problem}; {advice}")
    if (options.max_total_tokens or page_size) < page_size:
        raise InputError("max_total_tokens", f"is less than one page of {page_size} tokens")
    wanted = slots * layout.pages_a_request
    if options.max_total_tokens:
        wanted = options.max_total_tokens // page_size
    elif on_cpu:  # Filling pages with zeros takes seconds there.
        wanted = min(wanted, max(layout.pages_a_request, 16384 // page_size))
    pages = min(wanted, 1 + room // page_bytes)
    return Budget(dataclasses.replace(layout, pages=pages), chunk, workspace)
