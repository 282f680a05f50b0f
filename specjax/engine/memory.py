"""Sizes the KV pool from the memory left by the models, the slots and the largest step."""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import psutil

from specjax.drafters import CacheLayout, Drafter
from specjax.engine.workspace import workspace_bytes
from specjax.errors import InputError
from specjax.layers.paged import pool_spec
from specjax.loading.options import EngineOptions
from specjax.models.decoder import Decoder
from specjax.step.cache import new_cache

_MIB = 2**20


@dataclasses.dataclass(frozen=True)
class Budget:
    layout: CacheLayout
    chunk: int
    workspace: int  # The bytes kept free for the largest step.


def _bytes(cache: Any, devices: int) -> int:
    """On one device. Only pools are spread."""
    return sum(
        x.size * x.dtype.itemsize // (devices if x.ndim == 6 and pool_spec(x.shape) else 1)
        for x in jax.tree.leaves(cache)
    )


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
    devices = model.mesh.size
    layout = CacheLayout(slots, context, 1, page_size)

    def cache_bytes(pages: int) -> int:
        sized = dataclasses.replace(layout, pages=pages)
        return _bytes(jax.eval_shape(lambda: new_cache(model, drafter, sized)), devices)

    page_bytes = cache_bytes(2) - cache_bytes(1)
    workspace = workspace_bytes(model, drafter, layout, chunk)
    free = min(free_bytes(each, options.mem_fraction_static) for each in model.mesh.local_devices)
    if on_cpu:  # Virtual devices share one memory.
        free //= len(model.mesh.local_devices)
    room = free - workspace - cache_bytes(1)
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
