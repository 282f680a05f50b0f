"""Makes the mesh, and refuses one that doesn't divide a model."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from specjax.errors import InputError
from specjax.layers.sharding import mesh_of, parts_along
from specjax.models.config import ModelConfig

_MOST_SUGGESTED = 64


def make_mesh(tp_size: int, ep_size: int, devices: Sequence[Any] | None = None) -> Mesh:
    """`tp_size` devices in all, in `ep_size` groups that share out the experts."""
    devices = jax.devices() if devices is None else devices
    if tp_size % ep_size:
        sizes = ", ".join(str(n) for n in range(1, tp_size + 1) if tp_size % n == 0)
        raise InputError("ep_size", f"{ep_size} doesn't divide tp_size {tp_size}; use {sizes}")
    if tp_size > len(devices):
        problem = (
            f"needs {tp_size} devices, and there are {len(devices)} ({devices[0].device_kind})"
        )
        hint = f"; JAX_NUM_CPU_DEVICES={tp_size} makes virtual ones" * (
            devices[0].platform == "cpu"
        )
        raise InputError("tp_size", problem + hint)
    return mesh_of(devices[:tp_size], ep_size)


@dataclasses.dataclass(frozen=True, order=True)
class Block:
    """A quantized matrix's columns that share a scale, along an axis that the mesh may cut."""

    axis: str
    columns: int  # Of the whole matrix.
    size: int


def _sizes(config: ModelConfig) -> Iterator[tuple[str, int, str]]:
    """Each logical axis that is cut, its size, and what people call that."""
    yield "heads", config.heads, "attention heads"
    if config.experts is None or config.experts.dense_layers:
        yield "mlp", config.mlp_width, "features of the MLP"
    if experts := config.experts:
        yield "experts", experts.count, "experts"
        yield "expert_mlp", experts.width, "features of an expert"
        yield "mlp", experts.shared_width, "features of the shared expert"


def _obstacle(config: ModelConfig, blocks: Sequence[Block], tp: int, ep: int) -> str | None:
    shape = {"expert": ep, "tensor": tp // ep}
    for axis, size, what in _sizes(config):
        if size % (parts := parts_along(shape, axis)):
            return f"{size} {what} don't divide among {parts} devices"
    if config.kv_heads % tp and tp % config.kv_heads:
        return f"{config.kv_heads} KV heads can be neither divided nor copied among {tp} devices"
    for block in blocks:
        if (parts := parts_along(shape, block.axis)) > 1 and block.columns // parts % block.size:
            share = f"{block.columns} columns over {parts} devices leave {block.columns // parts}"
            return f"{share} for each, which cuts a quantization block of {block.size}"
    return None


def working_sizes(config: ModelConfig, blocks: Sequence[Block] = ()) -> dict[int, list[int]]:
    """For each `tp_size` that divides the model, the `ep_size`s that go with it."""
    found = {}
    for tp in range(1, _MOST_SUGGESTED + 1):
        divisors = (ep for ep in range(1, (tp if config.experts else 1) + 1) if tp % ep == 0)
        if fitting := [ep for ep in divisors if not _obstacle(config, blocks, tp, ep)]:
            found[tp] = fitting
    return found


def check_divides(config: ModelConfig, mesh: Mesh, blocks: Sequence[Block] = ()) -> None:
    if problem := _obstacle(config, blocks, mesh.size, mesh.shape["expert"]):
        choices = (
            str(tp) if eps[0] == 1 else f"{tp} with ep_size {' or '.join(map(str, eps))}"
            for tp, eps in working_sizes(config, blocks).items()
        )
        raise InputError("tp_size", f"{problem}; these sizes work: {', '.join(choices)}")
