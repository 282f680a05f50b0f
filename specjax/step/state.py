"""Everything that stays on the device between steps."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from specjax.cache.kv_cache import KVCache
from specjax.drafters import CacheLayout, Context, Drafter
from specjax.drafters.groups import Groups
from specjax.errors import InputError, check_int
from specjax.models.config import ModelConfig
from specjax.models.decoder import Decoder
from specjax.options import MAX_NODES
from specjax.sampling.params import SamplingParams
from specjax.sampling.state import Sampling, request_sampling
from specjax.step.types import Array, Batch


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RequestStates:
    """One request's fields have the shapes below. `DeviceState` adds a leading axis of slots."""

    tokens: jax.Array  # int32 [context_length]: the prompt and the output
    length: jax.Array  # The tokens in the KV cache. While decoding, the newest token comes next.
    num_prefill_tokens: jax.Array  # The tokens that prefill must run before it samples.
    limit: jax.Array  # The most tokens that the sequence may have.
    done: jax.Array
    group: jax.Array  # uint32 [2]: the scheduler's `Request.group`, in two words.
    sampling: Sampling


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DeviceState:
    kv: KVCache
    slots: RequestStates
    drafter: Any
    layout: CacheLayout = dataclasses.field(metadata={"static": True})


def new_slot(
    config: ModelConfig,
    layout: CacheLayout,
    params: SamplingParams,
    tokens: Sequence[int],
    *,
    prompt_length: int,
    limit: int,
    cached: int = 0,
    group: int = 0,
) -> RequestStates:
    """A request's state on the host, for `admit`. Its first `cached` tokens already have KV."""
    known = np.array(tokens, np.int32)
    row = np.zeros(layout.context_length, np.int32)
    row[: len(known)] = known
    sampling = request_sampling(
        params, known, prompt_length, config.vocab_size, config.eos_token_ids
    )
    on_host: dict[str, Any] = {
        "tokens": row,
        "length": np.int32(cached),
        "num_prefill_tokens": np.int32(len(known)),
        "limit": np.int32(limit),
        "done": np.bool(len(known) >= limit),
        "group": np.array(divmod(group, 2**32), np.uint32),
    }
    return RequestStates(**on_host, sampling=sampling)


def idle_slot(config: ModelConfig, layout: CacheLayout) -> RequestStates:
    return new_slot(config, layout, SamplingParams(temperature=0), [], prompt_length=0, limit=0)


def check_drafter(drafter: object, config: ModelConfig) -> None:
    if not isinstance(drafter, Drafter):
        raise InputError("drafter", f"must be an instance of specjax.Drafter, not {drafter!r}")
    check_int("drafter.num_nodes", drafter.num_nodes, 1, MAX_NODES)
    if drafter.max_depth is not None:
        check_int("drafter.max_depth", drafter.max_depth, 0)
    for layer in drafter.feature_layers:
        check_int("drafter.feature_layers", layer, 0, config.layers + 1)


def new_cache(model: Decoder, drafter: Drafter, layout: CacheLayout) -> DeviceState:
    idle = idle_slot(model.config, layout)
    slots = jax.tree.map(lambda x: jnp.full((layout.slots, *x.shape), x.flat[0], x.dtype), idle)
    counts = {"window_pages": layout.window_pages, "states": layout.states or layout.slots}
    kv = model.new_kv_cache(layout.pages, layout.page_size, **counts)
    return DeviceState(kv, slots, drafter.init_state(layout), layout)


def admit(state: DeviceState, slot: ArrayLike, request: RequestStates) -> DeviceState:
    """Or several requests, each to its slot."""
    slots = jax.tree.map(
        lambda rows, row: rows.at[slot].set(row, mode="drop"), state.slots, request
    )
    return dataclasses.replace(state, slots=slots)


def gather(state: DeviceState, slots: Array) -> RequestStates:
    """The requests in these slots. One that is done or padding costs no attention or sampling."""
    requests = jax.tree.map(lambda x: jnp.take(x, slots, axis=0, mode="clip"), state.slots)
    done = requests.done | (slots >= state.layout.slots)
    sampling = state.slots.sampling.of(jnp.where(done, state.layout.slots, slots))
    length = jnp.where(done, 0, requests.length)
    return dataclasses.replace(requests, length=length, done=done, sampling=sampling)


def context_of(requests: RequestStates, batch: Batch) -> Context:
    slots, table, windows = jax.tree.map(
        jnp.asarray, (batch.slots, batch.page_table, batch.window_table)
    )
    return Context(slots, table, requests.tokens, requests.length, requests.sampling, windows)


def groups_of(state: DeviceState, requests: RequestStates, slots: Array) -> Groups:
    """The peers of the `requests` in these slots."""
    every = state.slots
    has_group = requests.group.any(axis=-1) & ~requests.done
    same_group = (requests.group[:, None] == every.group).all(axis=-1)
    is_other = slots[:, None] != jnp.arange(state.layout.slots)
    return Groups(every.tokens, every.length, has_group[:, None] & same_group & is_other)
