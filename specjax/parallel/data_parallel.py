"""Runs a one-device model on a trainer's mesh, with a part of the batch on each device.

XLA can't partition the kernels. Under `shard_map` each device runs them on whole weights, so a
sequence gets the bits that it gets on a single device.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from specjax.errors import InputError


def _trainers_mesh(own: Mesh, arrays: object) -> AbstractMesh | None:
    """That of `jax.set_mesh`, or else of the arrays. Inside a `shard_map` there is none."""
    meshes = (
        jax.sharding.get_abstract_mesh(),
        *(jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arrays)),
    )
    mesh = next((x for x in meshes if not x.empty and x.shape != own.shape), None)
    return None if mesh is None or mesh.manual_axes else mesh


def data_parallel[W](
    function: Callable[..., jax.Array], own: Mesh, weights: W, *rows: jax.Array
) -> jax.Array:
    """`function(weights, *rows)` under `jit`, for weights that were loaded on the mesh `own`.

    The result is like the first of `rows`, and zeros must be valid rows.
    """
    if (mesh := _trainers_mesh(own, (rows, weights))) is None:
        return function(weights, *rows)
    if own.size > 1:
        problem = f"has tp_size {own.size}, so it runs only on model.mesh"
        raise InputError("model", f"{problem}, not on {dict(mesh.shape)}")
    count = len(rows[0])
    split = PartitionSpec(mesh.axis_names)
    specs = PartitionSpec(), *[split] * len(rows)

    def run(weights: W, *rows: jax.Array) -> jax.Array:
        padded = (jnp.pad(x, [(0, -count % mesh.size)] + [(0, 0)] * (x.ndim - 1)) for x in rows)
        on_each = jax.shard_map(function, in_specs=specs, out_specs=split, check_vma=False)
        return on_each(weights, *padded)[:count]

    with jax.sharding.use_abstract_mesh(mesh):
        if mesh.explicit_axes:
            like = jax.typeof(rows[0]).sharding.spec
            return jax.sharding.auto_axes(run, out_sharding=like)(weights, *rows)
        return run(weights, *rows)
