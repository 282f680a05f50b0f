"""Gated DeltaNet on Triton. A thread block keeps some rows of one head's state in registers, and
takes them through one walk. The pass and the replay have the same tile, and the same step.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from pallas_kernels.common import triton_parts as triton
from pallas_kernels.common.ordered import ORDERED
from pallas_kernels.common.triton_parts import Ref
from pallas_kernels.delta import reference
from pallas_kernels.delta.inputs import DeltaContext, DeltaSizes, Records, replay_sizes
from pallas_kernels.delta.plan import DeltaPlan, ReplayPlan, Walks

_ROWS = 32  # Of a state, in a thread block.


def _load(ref: Ref, row: jax.Array, columns: jax.Array, live: jax.Array) -> jax.Array:
    found = pltriton.load(ref.at[row, columns], mask=live, other=jnp.zeros((), ref.dtype))
    return found.astype(jnp.float32)


def _as_rows(x: jax.Array) -> jax.Array:
    return x.reshape(-1, x.shape[-1])


class _Block:
    """In a kernel. The grid's axes are the walks, a state's tiles of rows, and the layers."""

    def __init__(self, sizes: DeltaSizes) -> None:
        self.sizes = sizes
        tiles = pl.cdiv(sizes.value_dim, _ROWS)
        self.head = pl.program_id(1) // tiles
        self.rows = pl.program_id(1) % tiles * _ROWS + jnp.arange(_ROWS)
        self.live = self.rows < sizes.value_dim
        self.columns = jnp.arange(triton.tile_size(sizes.key_dim))

    def rows_of(self, index: jax.Array) -> jax.Array:
        """In an array [..., value_heads, value_dim], flattened."""
        return (index * self.sizes.value_heads + self.head) * self.sizes.value_dim + self.rows

    def state(self, states: Ref, index: jax.Array, is_zero: jax.Array) -> jax.Array:
        return triton.read(states, self.rows_of(index), self.live & ~is_zero, 0, len(self.columns))

    def key_vector(self, ref: Ref, token: jax.Array, start: int) -> jax.Array:
        """[1, key_dim] of this head's key head."""
        row = token * self.sizes.key_heads + self.head // self.sizes.group
        return _load(ref, row, start + self.columns, self.columns < self.sizes.key_dim)[None]

    def advance(self, state: jax.Array, records: Records, token: jax.Array) -> jax.Array:
        sizes = self.sizes
        row = token * sizes.key_heads + self.head // sizes.group
        member = self.head % sizes.group
        key = self.key_vector(records.vectors, token, sizes.channels)
        first_value = sizes.channels + sizes.key_dim + member * sizes.value_dim
        value = _load(records.vectors, row, first_value + self.rows, self.live)
        beta, alpha = records.gates[row, member], records.gates[row, sizes.group + member]
        update = beta * (value - alpha * (state * key).sum(axis=1))
        return alpha * state + update[:, None] * key


def _launch(
    body: Callable[..., None], sizes: DeltaSizes, walks: Walks, layers: int, **options: Any
) -> Callable[..., Any]:
    grid = len(walks.steps), sizes.value_heads * pl.cdiv(sizes.value_dim, _ROWS), layers
    return triton.launch(body, grid=grid, warps=2, large=False, **options)


def _recur(
    sizes: DeltaSizes,
    queries: jax.Array,
    records: Records,
    past: DeltaContext | None,
    plan: DeltaPlan,
    *,
    interpret: bool,
) -> jax.Array:
    """See `reference.token_by_token`."""
    rows = len(queries)
    read = plan.read[plan.request]
    if past is None:
        states, index, read = jnp.zeros((1, sizes.key_dim)), jnp.zeros_like(read), read * 0 - 1
    else:
        states, index = past.states, past.layer[0] * past.states.shape[1] + read
        if past.earlier is not None:
            records = jax.tree.map(lambda *x: jnp.concatenate(x), records, past.earlier)

    def body(
        walks: Any, read: Ref, index: Ref, queries: Ref, records: Any, states: Ref, _: Ref, out: Ref
    ) -> None:
        walk = pl.program_id(0)
        block = _Block(sizes)
        first, steps = walks.first[walk], walks.steps[walk]

        def visit(step: jax.Array, state: jax.Array) -> jax.Array:
            token = walks.keys[first + step]
            state = block.advance(state, records, token)
            row = jnp.minimum(token, rows - 1)  # An earlier node has no query, and no output.
            result = (state * block.key_vector(queries, row, 0)).sum(axis=1, keepdims=True)
            triton.write(out, block.rows_of(row), block.live & (token < rows), 0, result)
            return state

        state = block.state(states, index[walk], (read[walk] < 0) | (steps == 0))
        jax.lax.fori_loop(0, steps, visit, state)

    zeros = jnp.zeros((rows * sizes.value_heads * sizes.value_dim, 1))
    arrays = jax.tree.map(_as_rows, (queries, records, states))
    run = _launch(body, sizes, plan.walks, 1, name="delta", out=None, interpret=interpret)
    return run(plan.walks, read, index, *arrays, zeros).reshape(rows, sizes.value_heads, -1)


def delta(*arguments: Any, interpret: bool) -> tuple[jax.Array, Records]:
    """See `reference.delta`."""
    recur = functools.partial(_recur, interpret=interpret)
    return reference.delta(*arguments, recur=recur, arithmetic=ORDERED)


def replay(records: Records, plan: ReplayPlan, states: jax.Array, *, interpret: bool) -> jax.Array:
    """See `reference.replay`."""
    sizes = replay_sizes(records, states)
    layers, count = states.shape[:2]
    rows = records.gates.shape[1]

    def body(plan: Any, records: Any, _: Ref, states: Ref) -> None:
        request = pl.program_id(0)
        layer = pl.program_id(2)
        block = _Block(sizes)
        first, steps = plan.walks.first[request], plan.walks.steps[request]

        def advance(step: jax.Array, state: jax.Array) -> jax.Array:
            return block.advance(state, records, layer * rows + plan.walks.keys[first + step])

        read = plan.read[request]
        state = block.state(states, layer * count + read, (read < 0) | (steps == 0))
        state = jax.lax.fori_loop(0, steps, advance, state)
        written = block.rows_of(layer * count + plan.write[request])
        triton.write(states, written, block.live & (steps > 0), 0, state)

    run = _launch(body, sizes, plan.walks, layers, name="replay", out=None, interpret=interpret)
    return run(plan, *jax.tree.map(_as_rows, (records, states))).reshape(states.shape)
