"""Takes a weight, dense or quantized, from the rows of a checkpoint to the devices."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from pallas_kernels import Quantized
from specjax.layers.sharding import MESH_AXIS, sharding_of

logger = logging.getLogger(__name__)

type Weight = Any  # An array or a `Quantized`.


def dense(weight: Weight) -> np.ndarray:
    return np.asarray(weight.dequantize()) if isinstance(weight, Quantized) else weight


def _by_rows(function: Callable[..., Any], *weights: Weight) -> Weight:
    """Applies `function` to the weights' arrays that have a row for each of the matrix's."""
    if not isinstance(first := weights[0], Quantized):
        return function(*weights)
    bare = (dataclasses.replace(weight, columns=None) for weight in weights)
    return dataclasses.replace(jax.tree.map(function, *bare), columns=first.columns)


def _alike(parts: Sequence[Weight]) -> bool:
    def layout(part: Weight) -> Any:
        if not isinstance(part, Quantized):
            return None
        columns = None if part.columns is None else part.columns.tobytes()
        return jax.tree.structure(part), part.scales.dtype, columns

    return all(layout(part) == layout(parts[0]) for part in parts)


def interleave(name: str, parts: Sequence[Weight], groups: int) -> Weight:
    """Cuts each part's rows into `groups`, and joins every first group, every second, and so on."""

    def join(*arrays: np.ndarray) -> np.ndarray:
        common = np.float32 if len({array.dtype for array in arrays}) > 1 else None
        cut = [array.reshape(groups, -1) for array in arrays]
        return np.concatenate(cut, axis=1, dtype=common).reshape(-1, *arrays[0].shape[1:])

    if len(parts) == 1:
        return parts[0]
    if not _alike(parts):
        logger.warning("%s: the parts are quantized differently, so they are held unpacked.", name)
        parts = [dense(part) for part in parts]
    return _by_rows(join, *parts)


def pad_rows(weight: Weight, rows: int) -> Weight:
    if not (extra := rows - weight.shape[0]):
        return weight

    def pad(array: np.ndarray) -> np.ndarray:
        return np.concatenate([array, np.zeros((extra, *array.shape[1:]), array.dtype)])

    return _by_rows(pad, weight)


def put(weight: Weight, axes: Sequence[str], mesh: Mesh) -> Weight:
    """Sends each device its own part, and waits, so that no copies queue up on the host."""

    def put_array(array: Any, names: Sequence[str | None]) -> jax.Array:
        # A row may have fewer scales than there are devices. Then each device gets them all.
        spread = [
            name if (axis := MESH_AXIS[name]) and size % mesh.shape[axis] == 0 else None
            for name, size in zip(names, array.shape, strict=False)
        ]
        return jax.device_put(array, sharding_of(mesh, spread))

    if not isinstance(weight, Quantized):
        return jax.block_until_ready(jax.device_put(weight, sharding_of(mesh, axes)))
    placed = _by_rows(lambda array: put_array(array, axes), weight)
    if weight.columns is not None:
        placed = dataclasses.replace(placed, columns=put_array(weight.columns, [None]))
    return jax.block_until_ready(placed)
