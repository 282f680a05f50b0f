"""Gated DeltaNet in plain JAX. This defines the answer.

Prefill, decoding, verification and the replay all take one token at a time through `_step`.
The usual chunked form for prefill would round differently.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.common.ordered import PLAIN, Arithmetic
from pallas_kernels.delta.inputs import (
    DeltaContext,
    DeltaSizes,
    DeltaWeights,
    Records,
    replay_sizes,
)
from pallas_kernels.delta.plan import DeltaPlan, ReplayPlan
from pallas_kernels.norm.reference import rms_norm

UNIT_EPS = 1e-6  # Added to the squared length of a query or a key.


def _read(pool: jax.Array, layer: Any, state: jax.Array) -> jax.Array:
    """pool[layer, state], or zeros where `state` is -1."""
    found = pool.at[layer, state].get(mode="clip")
    return jnp.where(state.reshape(state.shape + (1,) * (pool.ndim - 2)) < 0, 0, found)


def _step(
    sizes: DeltaSizes, state: jax.Array, record: Records, query: jax.Array | None = None
) -> tuple[jax.Array, jax.Array | None]:
    """States [..., value_heads, value_dim, key_dim], after one row each.

    For one state and its row's query [key_heads, key_dim], the row's output too.
    """
    state = state.reshape(*state.shape[:-3], sizes.key_heads, sizes.group, *state.shape[-2:])
    vectors = record.vectors[..., sizes.channels :].astype(jnp.float32)
    key = vectors[..., None, None, : sizes.key_dim]
    value = vectors[..., sizes.key_dim :].reshape(state.shape[:-1])
    beta, alpha = jnp.split(record.gates[..., None], 2, axis=-2)
    update = beta * (value - alpha * (state * key).sum(axis=-1))
    state = alpha[..., None] * state + update[..., None] * key
    state = state.reshape(*state.shape[:-4], sizes.value_heads, *state.shape[-2:])
    if query is None:
        return state, None
    return state, (state * jnp.repeat(query, sizes.group, axis=0)[:, None]).sum(axis=-1)


def _convolve(
    inputs: jax.Array,
    weights: DeltaWeights,
    past: DeltaContext | None,
    plan: DeltaPlan,
    arithmetic: Arithmetic,
) -> list[jax.Array]:
    """inputs [rows, key_heads, channels] -> the queries, keys and values, in the same type."""
    sizes = weights.sizes
    known = inputs
    tails: jax.Array | int = 0
    if past is not None:
        tails = _read(past.tails, past.layer[0], plan.read)
        tails = tails[plan.request[:, None], :, jnp.minimum(plan.before, -1)]
        if past.earlier is not None:
            known = jnp.concatenate([inputs, past.earlier.vectors[..., : sizes.channels]])
    before = jnp.where(plan.before[..., None, None] < 0, tails, known[plan.before])
    taps = jnp.concatenate([before, inputs[:, None]], axis=1).astype(jnp.float32)
    mixed = jax.nn.silu(arithmetic.sum(arithmetic.multiply(taps, weights.conv.swapaxes(0, 1)), 1))
    query, key, values = jnp.split(mixed, [sizes.key_dim, 2 * sizes.key_dim], axis=-1)

    def unit(x: jax.Array) -> jax.Array:
        return x * jax.lax.rsqrt(
            arithmetic.sum(arithmetic.multiply(x, x), -1)[..., None] + UNIT_EPS
        )

    return [x.astype(inputs.dtype) for x in (unit(query) * sizes.key_dim**-0.5, unit(key), values)]


def _gates(logits: jax.Array, weights: DeltaWeights) -> jax.Array:
    b, a = jnp.split(logits.reshape(len(logits), len(weights.conv), -1), 2, axis=-1)
    a_log, dt_bias = (x.reshape(a.shape[1:]) for x in (weights.a_log, weights.dt_bias))
    alpha = jnp.exp(-jnp.exp(a_log) * jax.nn.softplus(a + dt_bias))
    return jnp.concatenate([jax.nn.sigmoid(b), alpha], axis=-1)


def token_by_token(
    sizes: DeltaSizes,
    queries: jax.Array,
    records: Records,
    past: DeltaContext | None,
    plan: DeltaPlan,
    *,
    step: Callable[..., Any] = _step,
) -> jax.Array:
    """float32 [rows, value_heads, value_dim]. It takes the rows in order, for reverse mode's sake.

    A row whose parent isn't the row before it restarts, and replays its ancestors.
    `step` is a back end's kernel for one token, to use in place of this module's.
    """
    rows = len(queries)
    zeros = jnp.zeros((sizes.value_heads, sizes.value_dim, sizes.key_dim))
    if past is not None and past.earlier is not None:
        records = jax.tree.map(lambda *x: jnp.concatenate(x), records, past.earlier)
    keys, first, _ = plan.walks
    longest_path = len(keys) // rows - 1

    def record(key: jax.Array) -> Records:
        return jax.tree.map(lambda x: x[key], records)

    def advance(state: jax.Array, key: jax.Array) -> jax.Array:
        return step(sizes, state, record(key))[0]

    def restart(row: jax.Array) -> jax.Array:
        read = plan.read[plan.request[row]]
        state = zeros if past is None else _read(past.states, past.layer[0], read)
        if not longest_path:
            return state
        path = jax.lax.dynamic_slice_in_dim(keys, first[row], longest_path)
        depth = jnp.where(plan.before[row, -1] < 0, 0, jnp.argmax(path == row))

        def replay_ancestor(i: jax.Array, state: jax.Array) -> jax.Array:
            return jax.lax.cond(i < depth, advance, lambda state, _: state, state, path[i])

        return jax.lax.fori_loop(0, longest_path, replay_ancestor, state)

    def visit(state: jax.Array, row: jax.Array) -> tuple[jax.Array, jax.Array]:
        follows = (row > 0) & (plan.before[row, -1] == row - 1)
        state = jax.lax.cond(follows, lambda _: state, restart, row)
        return step(sizes, state, record(row), queries[row])

    return jax.lax.scan(visit, zeros, jnp.arange(rows))[1]


def delta(
    projected: jax.Array,
    gate_logits: jax.Array,
    weights: DeltaWeights,
    past: DeltaContext | None,
    plan: DeltaPlan,
    *,
    recur: Callable[..., jax.Array] = token_by_token,
    arithmetic: Arithmetic = PLAIN,
) -> tuple[jax.Array, Records]:
    """Everything between a layer's projections. Returns [rows, value_heads * value_dim].

    Args:
        projected: [rows, key_heads * (channels + values)]. For each key head in turn: its query,
            its key, its values, and their output gates.
        gate_logits: float32 [rows, key_heads * 2 * group]. For each key head: b, and then a.
        recur: another form of the recurrence, to use in place of this module's.
        arithmetic: for the convolution and the norms.
    """
    sizes = weights.sizes
    rows = len(projected)
    inputs, gates = jnp.split(projected.reshape(rows, sizes.key_heads, -1), [sizes.channels], -1)
    queries, keys, values = _convolve(inputs, weights, past, plan, arithmetic)
    records = Records(jnp.concatenate([inputs, keys, values], -1), _gates(gate_logits, weights))
    normed = rms_norm(
        recur(sizes, queries, records, past, plan), weights.norm, weights.eps, arithmetic
    )
    out = normed.reshape(rows, -1) * jax.nn.silu(gates.reshape(rows, -1).astype(jnp.float32))
    return out.astype(projected.dtype), records


def replay(
    records: Records, plan: ReplayPlan, states: jax.Array, *, step: Callable[..., Any] = _step
) -> jax.Array:
    """Takes every layer's `DeltaContext.states` through the kept rows, in place."""
    sizes = replay_sizes(records, states)
    keys, first, count = plan.walks
    writers = jnp.flatnonzero(count, size=len(count))

    def replay_request(i: jax.Array, states: jax.Array) -> jax.Array:
        request = writers[i]

        def advance(depth: jax.Array, state: jax.Array) -> jax.Array:
            row = keys[first[request] + depth]
            return step(sizes, state, jax.tree.map(lambda x: x[:, row], records))[0]

        state = _read(states, slice(None), plan.read[request])
        state = jax.lax.fori_loop(0, count[request], advance, state)
        return jax.lax.dynamic_update_index_in_dim(states, state, plan.write[request], axis=1)

    return jax.lax.fori_loop(0, jnp.count_nonzero(count), replay_request, states)
