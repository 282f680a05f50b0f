"""Weights name their axes. One table says which of them are spread over the mesh."""

from collections.abc import Sequence

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

MESH_AXIS = {
    "heads": "tensor",
    "mlp": "tensor",
    "vocab": "tensor",
    "embed": None,
    "head_dim": None,
    "key_value": None,
    None: None,
}


def single_device_mesh() -> Mesh:
    return Mesh(np.array(jax.local_devices()[:1]), ("tensor",))


def sharding_of(mesh: Mesh, axes: Sequence[str | None]) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(*(MESH_AXIS[axis] for axis in axes)))


def weight(dtype: DTypeLike, **axes: int) -> nnx.Param:
    """A weight still to be loaded: so far only a type, and a size for each logical axis."""
    return nnx.Param(jax.ShapeDtypeStruct(tuple(axes.values()), dtype), axes=tuple(axes))
