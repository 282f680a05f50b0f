"""Merges the parts of a tree's attention, first to last."""

from collections.abc import Callable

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


def merge_parts(
    read: Callable[[jax.Array], Part], count: jax.Array, held: int, nothing: Part, at_once: int
) -> Part:
    """In a kernel: merges the first `count` parts, of the `held` that `read` can fetch."""

    def merge_several(step: jax.Array, merged: Part) -> Part:
        indices = [step * at_once + i for i in range(at_once)]
        loaded = [read(jnp.minimum(i, held - 1)) for i in indices]
        for index, part in zip(indices, loaded, strict=True):
            live = (jnp.where(index < count, a, b) for a, b in zip(part, nothing, strict=True))
            merged = order.merge(merged, Part(*live))
        return merged

    steps = jax.lax.div(count + at_once - 1, at_once)
    return jax.lax.fori_loop(0, steps, merge_several, nothing)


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
    held, layout = parts.body.out.shape[2], mosaic.vector_layout(head_dim)

    def kernel(parts_ref: Ref, scales_ref: Ref, out_ref: Ref) -> None:
        request, node, head, g = map(jax.lax.axis_index, ("request", "node", "head", "g"))
        splits = parts_ref.splits[request]

        def read(ref: Ref, index: jax.Array, row: jax.Array) -> Part:
            at = request, head, index, row
            return Part(ref.top[at], ref.total[at], mosaic.load(ref.out.at[at], layout))

        def read_body(index: jax.Array) -> Part:
            return read(parts_ref.body, index, node * group + g)

        zeros = plgpu.layout_cast(jnp.zeros(head_dim, jnp.float32), layout)
        nothing = Part(jnp.float32(order.NOTHING), jnp.float32(0), zeros)
        tail = read(parts_ref.tail, node, jax.lax.rem(node * group, 8) + g)
        body = merge_parts(read_body, splits, held, nothing, _LOADS_IN_FLIGHT)
        out = order.normalize(order.merge(body, tail), scales_ref)
        out_ref[request * nodes + node, head, g] = out.astype(dtype)

    return mosaic.launch(
        kernel,
        name="combine",
        grid={"request": batch, "node": nodes, "head": kv_heads, "g": group},
        out=jax.ShapeDtypeStruct((rows, kv_heads, group, head_dim), dtype),
        interpret=interpret,
    )(parts, cache_scales).reshape(rows, -1)
