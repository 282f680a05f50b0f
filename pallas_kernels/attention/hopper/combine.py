"""Merges the parts of a tree's attention, first to last."""

import jax
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels import mosaic
from pallas_kernels.attention.hopper import order
from pallas_kernels.attention.hopper.order import Part
from pallas_kernels.attention.hopper.tree import Parts
from pallas_kernels.mosaic import Ref

_LOADS_IN_FLIGHT = 8


def combine(
    parts: Parts,
    cache_scales: jax.Array | None,
    group: int,
    rows: int,
    dtype: DTypeLike,
    interpret: bool,
) -> jax.Array:
    """Returns [rows, heads * head_dim]. Rows past batch * nodes are left unwritten."""
    batch, kv_heads, nodes, _, head_dim = parts.tail.out.shape
    last_split = parts.body.out.shape[2] - 1
    layout = mosaic.vector_layout(head_dim)

    def kernel(parts_ref: Ref, scales_ref: Ref, out_ref: Ref) -> None:
        request, node, head, g = map(jax.lax.axis_index, ("request", "node", "head", "g"))
        splits = parts_ref.splits[request]

        def read(ref: Ref, index: jax.Array, row: jax.Array) -> Part:
            at = request, head, index, row
            return Part(ref.top[at], ref.total[at], mosaic.load(ref.out.at[at], layout))

        zeros = plgpu.layout_cast(jnp.zeros(head_dim, jnp.float32), layout)
        nothing = Part(jnp.float32(order.NOTHING), jnp.float32(0), zeros)

        def merge_several(step: jax.Array, merged: Part) -> Part:
            indices = [step * _LOADS_IN_FLIGHT + i for i in range(_LOADS_IN_FLIGHT)]
            loaded = [
                read(parts_ref.body, jnp.minimum(i, last_split), node * group + g) for i in indices
            ]
            for index, part in zip(indices, loaded, strict=True):
                live = Part(
                    *(jnp.where(index < splits, a, b) for a, b in zip(part, nothing, strict=True))
                )
                merged = order.merge(merged, live)
            return merged

        tail = read(parts_ref.tail, node, jax.lax.rem(node * group, 8) + g)
        steps = jax.lax.div(splits + _LOADS_IN_FLIGHT - 1, _LOADS_IN_FLIGHT)
        body = jax.lax.fori_loop(0, steps, merge_several, nothing)
        out = order.normalize(order.merge(body, tail), scales_ref)
        out_ref[request * nodes + node, head, g] = out.astype(dtype)

    return mosaic.launch(
        kernel,
        name="combine",
        grid={"request": batch, "node": nodes, "head": kv_heads, "g": group},
        out=jax.ShapeDtypeStruct((rows, kv_heads, group, head_dim), dtype),
        interpret=interpret,
    )(parts, cache_scales).reshape(rows, -1)
