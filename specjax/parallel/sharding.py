"""Each weight names its logical axes, and one table maps those to the mesh's axes."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

# The mesh's axes. MoE layers are expert-parallel over the first and tensor-parallel over the
# second. All other sharded weights are tensor-parallel over both.
RANKS = "expert", "tensor"

MESH_AXES: Mapping[str | None, tuple[str, ...]] = {
    "heads": RANKS,
    "mlp": RANKS,
    "vocab": RANKS,
    "experts": ("expert",),
    "expert_mlp": ("tensor",),
    "tokens": (),  # The vocabulary, in a table that is too narrow to be worth sharding.
    "scores": (),  # Router and indexer scores feed a top-k, so their matrix is never quantized.
    "decays": RANKS,  # By head. They compound over a sequence, so their matrix is never quantized.
    "all_heads": (),  # For attention in data parallel, in which a device needs others' heads too.
    "taps": (),
    "embed": (),
    "latent": (),
    "head_dim": (),
    "key_value": (),
    None: (),
}
PADDED_AXES = "mlp", "expert_mlp"  # A feature whose weights are zeros adds nothing.


def mesh_of(devices: Sequence[Any], expert_ranks: int = 1) -> Mesh:
    return Mesh(np.array(devices).reshape(expert_ranks, -1), RANKS)


def single_device_mesh() -> Mesh:
    return mesh_of(jax.local_devices()[:1])


@contextlib.contextmanager
def outside_callers_mesh() -> Iterator[None]:
    """Under a trainer's `jax.set_mesh`, JAX would refuse to compute on any other devices."""
    is_set = not jax.sharding.get_abstract_mesh().empty
    with jax.set_mesh(None) if is_set else contextlib.nullcontext():
        yield


def device_of(mesh: Mesh) -> Any:
    """One of this process's devices, or the description that an abstract mesh has instead."""
    return mesh.local_devices[0] if isinstance(mesh, Mesh) else mesh.abstract_device


def spec_of(axes: Sequence[str | None]) -> PartitionSpec:
    return PartitionSpec(*(MESH_AXES[axis] or None for axis in axes))


def sharding_of(mesh: Mesh, axes: Sequence[str | None]) -> NamedSharding:
    return NamedSharding(mesh, spec_of(axes))


def sharded_zeros(like: jax.ShapeDtypeStruct) -> jax.Array:
    # With `device=`, JAX would make it on the first device and then copy it.
    make = jax.jit(jnp.zeros, static_argnums=(0, 1), out_shardings=like.sharding)
    return make(like.shape, like.dtype)


def parts_along(mesh_shape: Mapping[str, int], axis: str | None) -> int:
    return math.prod(mesh_shape[name] for name in MESH_AXES[axis])


def padded_size(size: int, parts: int, grain: int) -> int:
    """A sharded axis's size, with the zeros that make each part a multiple of a `grain` above 1."""
    return size if parts == 1 or grain == 1 else size + -size % (parts * grain)


def packed_spec(axes: Sequence[str | None]) -> PartitionSpec:
    """For the arrays of a quantized weight, whose layout only the kernels know.

    Each device's shard is a complete quantized matrix, and the shards are stacked along axis 0.
    """
    return PartitionSpec(RANKS) if any(MESH_AXES[axis] for axis in axes) else PartitionSpec()


def weight(dtype: DTypeLike, grain: int = 1, /, **axes: int) -> nnx.Param:
    """An unloaded parameter: so far only a dtype, and a size for each logical axis.

    `grain` is for `padded_size`, along an axis in `PADDED_AXES`.
    """
    shape = jax.ShapeDtypeStruct(tuple(axes.values()), dtype)
    padding: dict[str, Any] = {"grain": grain} if grain > 1 else {}
    return nnx.Param(shape, axes=tuple(axes), **padding)
