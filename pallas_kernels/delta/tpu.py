"""Gated DeltaNet on a TPU. XLA walks the tokens as in the reference, and a kernel takes each step.

The pass and the replay launch the same kernel, which takes one key head's states at a time.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.common.ordered import ORDERED
from pallas_kernels.common.tpu_parts import Interpret, map_kernel
from pallas_kernels.delta import reference
from pallas_kernels.delta.inputs import DeltaSizes, Records
from pallas_kernels.delta.plan import ReplayPlan


def _step_key_head(
    states: jax.Array, key: jax.Array, query: jax.Array, columns: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """In the kernel: the new states [group, value_dim, key_dim], and results [value_dim, group].

    The key and the query are [1, key_dim]. `columns` [value_dim, 3 * group] holds each value
    head's value, then each one's beta, and then each one's alpha.
    """
    group = len(states)
    advanced = []
    for head in range(group):
        value, beta, alpha = (columns[:, i : i + 1] for i in range(head, 3 * group, group))
        update = beta * (value - alpha * (states[head] * key).sum(axis=1, keepdims=True))
        advanced.append(alpha * states[head] + update * key)
    results = [(state * query).sum(axis=1, keepdims=True) for state in advanced]
    return jnp.stack(advanced), jnp.concatenate(results, axis=1)


def _step(
    sizes: DeltaSizes,
    state: jax.Array,
    record: Records,
    query: jax.Array | None = None,
    *,
    interpret: Interpret,
) -> tuple[jax.Array, jax.Array]:
    """See `reference._step`."""
    vectors = record.vectors.reshape(-1, 1, sizes.recorded)[..., sizes.channels :]
    key, values = jnp.split(vectors.astype(jnp.float32), [sizes.key_dim], axis=2)
    gates = record.gates.reshape(len(key), -1, 1).repeat(sizes.value_dim, axis=2)
    columns = jnp.concatenate([values.reshape(len(key), sizes.group, -1), gates], axis=1)
    heads = (
        state.reshape(len(key), sizes.group, *state.shape[-2:]),
        key,
        key if query is None else query.astype(jnp.float32)[:, None],
        columns.swapaxes(1, 2),
    )
    advanced, results = map_kernel(_step_key_head, heads, name="delta", interpret=interpret)
    return advanced.reshape(state.shape), results.swapaxes(1, 2).reshape(state.shape[:-1])


def delta(*arguments: Any, interpret: Interpret) -> tuple[jax.Array, Records]:
    """See `reference.delta`."""
    step = functools.partial(_step, interpret=interpret)
    recur = functools.partial(reference.token_by_token, step=step)
    return reference.delta(*arguments, recur=recur, arithmetic=ORDERED)


def replay(
    records: Records, plan: ReplayPlan, states: jax.Array, *, interpret: Interpret
) -> jax.Array:
    """See `reference.replay`."""
    step = functools.partial(_step, interpret=interpret)
    return reference.replay(records, plan, states, step=step)
