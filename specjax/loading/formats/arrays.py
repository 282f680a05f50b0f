"""Presents arrays in memory as a checkpoint's tensors. JAX arrays never go to the host."""

import functools
import math
import threading
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specjax.errors import InputError
from specjax.loading.formats.lazy_tensor import LazyTensor, Tensors

_paste = jax.jit(jax.lax.dynamic_update_slice, donate_argnums=0)


@functools.partial(jax.jit, static_argnames="shape")
def _span(stack: jax.Array, index: int, first: int, shape: tuple[int, ...]) -> jax.Array:
    """Elements of `stack[index]`. An index into all of a layer's experts might overflow int32."""
    return jax.lax.dynamic_slice(stack[index].ravel(), [first], [math.prod(shape)]).reshape(shape)


def check_array(name: str, array: object) -> None:
    if isinstance(array, jax.core.Tracer):
        raise InputError(name, "is being traced; hand weights over outside jit and grad")
    if isinstance(array, jax.ShapeDtypeStruct):
        raise InputError(name, "has no values, as an engine's have none until resume_memory")
    if not isinstance(array, jax.Array | np.ndarray | np.generic):
        raise InputError(name, f"must be a JAX or NumPy array, not {type(array).__name__}")
    if isinstance(array, jax.Array) and array.is_deleted():
        raise InputError(name, "has been deleted, as happens to an array that is donated")


def gathered(name: str, array: Any, device: jax.Device) -> Any:
    """A JAX array whole on one device, whatever its sharding. NumPy arrays stay as they are."""
    if not isinstance(array, jax.Array):
        return np.asarray(array)
    if array.sharding.device_set == {device} and array.sharding.memory_kind == "device":
        return array.addressable_data(0)
    here = jax.sharding.make_single_device_sharding(device, memory_kind="device")
    by_start = {
        tuple(part.start or 0 for part in shard.index): shard.data
        for shard in sorted(array.addressable_shards, key=lambda x: x.device == device)
    }
    if sum(data.size for data in by_start.values()) < array.size:
        raise InputError(name, "lies partly on other hosts; gather it first")
    if len(by_start) == 1:
        return jax.device_put(next(iter(by_start.values())), here)
    # `device_put` would join the shards on the host.
    whole = jnp.zeros(array.shape, array.dtype, device=here)
    for start, data in by_start.items():
        whole = _paste(whole, jax.device_put(data, here), start)
    return whole


def open_arrays(arrays: Mapping[str, Any], device: jax.Device | None) -> Tensors:
    """They are read onto `device`, or without one onto the host."""
    lock = threading.Lock()  # Experts are read on several threads.

    def read(name: str) -> Any:
        return np.asarray(arrays[name]) if device is None else gathered(name, arrays[name], device)

    read_stack = functools.lru_cache(1)(read)

    def read_span(name: str, first: int, shape: tuple[int, ...]) -> Any:
        with lock:
            stack = read_stack(name)
        size = math.prod(shape)
        index, within = divmod(first, each := math.prod(stack.shape[1:]))
        if isinstance(stack, jax.Array) and stack.ndim and within + size <= each:
            return _span(stack, index, within, shape)
        return stack.reshape(-1)[first : first + size].reshape(shape)

    tensors = {}
    for name, array in arrays.items():
        if not isinstance(name, str):
            raise InputError("weights", f"must have tensors' names as its keys, not {name!r}")
        check_array(name, array)
        whole, span = functools.partial(read, name), functools.partial(read_span, name)
        tensors[name] = LazyTensor(array.shape, array.dtype.name, whole, read_span=span)
    return tensors


def is_on_device(array: object) -> bool:
    return isinstance(array, jax.Array) and array.sharding.memory_kind == "device"


@functools.cache
def _copier(sharding: jax.sharding.Sharding, dtype: np.dtype) -> Callable[[jax.Array], jax.Array]:
    """A launch takes the host a fraction of the time that `device_put` does."""
    return jax.jit(lambda array: jnp.copy(array).astype(dtype), out_shardings=sharding)


def has_shards_for(array: Any, shape: tuple[int, ...], sharding: jax.sharding.Sharding) -> bool:
    if not isinstance(array, jax.Array) or array.shape != shape or not array.is_fully_addressable:
        return False
    return array.sharding.shard_shape(shape) == sharding.shard_shape(shape)


def copied(array: jax.Array, sharding: jax.sharding.Sharding, dtype: np.dtype) -> jax.Array:
    """It shares no memory with `array`, which its owner may donate or change."""
    own = array.sharding
    if own == sharding or (len(own.device_set) == 1 and own.is_equivalent_to(sharding, array.ndim)):
        return _copier(sharding, dtype)(array)
    # Waiting keeps the transfers of many weights from piling up.
    return jax.block_until_ready(_copier(sharding, dtype)(jax.device_put(array, sharding)))


def unshared[T](tree: T) -> T:
    return jax.tree.map(lambda x: copied(x, x.sharding, x.dtype), tree)
