"""What a model's weights take on each device, and what a device has free."""

import math
import os
import re
from pathlib import Path
from typing import Any

import jax
import psutil
from flax import nnx

from specjax.errors import InputError

# JAX allocates from a pool, which is a share of a GPU's memory that is fixed when it starts.
_POOL_VARIABLES = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
_JAX_POOL_SHARE = 0.75
SERVER_POOL_SHARE = 0.95
_UNITS = {"": 1e9, "g": 1e9, "gb": 1e9, "gib": 2**30, "mb": 1e6, "mib": 2**20}


def parse_size(field: str, text: str) -> int:
    """In bytes. A bare number counts gigabytes."""
    match = re.fullmatch(r"\s*(\d{1,9}(?:\.\d+)?)\s*([a-z]*)\s*", text.lower())
    if not match or match[2] not in _UNITS:
        raise InputError(field, f"{text!r} is not a size like 141GB or 80GiB")
    return int(float(match[1]) * _UNITS[match[2]])


def pool_share() -> float | None:
    """The fraction of GPU memory that the environment gives JAX's pool, if it sets one."""
    return next((float(x) for name in _POOL_VARIABLES if (x := os.environ.get(name))), None)


def claim_the_gpus() -> None:
    """Enlarges JAX's pool, for a process with the GPUs to itself. Call it before JAX starts."""
    if pool_share() is None:
        os.environ[_POOL_VARIABLES[1]] = str(SERVER_POOL_SHARE)


def total_memory(device: Any) -> tuple[int, float] | None:
    """An accelerator's bytes, and the share of them in JAX's pool, if its allocator has one."""
    if device.platform == "cpu" or not (stats := device.memory_stats() or {}).get("bytes_limit"):
        return None
    share = (pool_share() or _JAX_POOL_SHARE) if device.platform == "gpu" else 1.0
    return int(stats["bytes_limit"] / share), share


def usable_bytes(memory: int, share: float, fraction: float | None) -> int:
    """`fraction` of a device's memory, as far as the pool's `share` allows."""
    return int(memory * min(fraction or 0.9 * share, 0.97 * share))


def _host_memory_left() -> int:
    left = psutil.virtual_memory().available
    try:  # In a container, the limit that counts is the control group's.
        group = Path("/sys/fs/cgroup")
        own = psutil.Process().memory_info().rss
        return min(left, int((group / "memory.max").read_text()) - own)
    except (OSError, ValueError):
        return left


def free_bytes(device: Any, fraction: float | None) -> int:
    """What the engine may still allocate."""
    if found := total_memory(device):
        return usable_bytes(*found, fraction) - device.memory_stats()["bytes_in_use"]
    return int(_host_memory_left() * (fraction or 0.25))  # A CPU's memory has other users.


def devices_sharing_memory(mesh: jax.sharding.Mesh) -> int:
    """How many of the mesh's devices share one memory. Only virtual CPU devices do."""
    return len(mesh.local_devices) if mesh.local_devices[0].platform == "cpu" else 1


def device_bytes(tree: Any) -> int:
    """The bytes that the arrays in `tree` take on one device."""
    arrays = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in arrays)


def weight_bytes(*modules: nnx.Module) -> int:
    """The bytes on one device. A weight that several of `modules` share counts once."""
    params = {id(x): x for m in modules for _, x in nnx.iter_graph(m) if isinstance(x, nnx.Param)}
    return device_bytes(list(params.values()))


def gigabytes(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if abs(count) >= 1e8 else f"{count / 1e6:.1f} MB"
