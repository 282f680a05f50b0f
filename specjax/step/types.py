"""What goes into a step, between its stages, and out of it."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import RaggedBatch
from specjax.cache.kv_cache import StateWrites
from specjax.drafters import CacheLayout
from specjax.drafters.node_sets import singletons
from specjax.drafters.passages import Passages
from specjax.models.decoder import Activations
from specjax.sampling.logprobs import Logprobs
from specjax.scheduler.acceptance import LEVELS
from specjax.scheduler.states import MOST_WRITES

type Array = jax.Array | np.ndarray  # NumPy on the host, JAX on the device.


@dataclasses.dataclass(frozen=True)
class StepConfig:
    """What is fixed when a step is compiled."""

    rows: int = 0
    longest_chunk: int = 0  # The most prompt tokens in the step.
    adaptive: bool = False  # Whether a budget cuts the trees. Otherwise they are verified whole.
    force_single_token: bool = False  # All the work is done, but no draft is accepted.
    drafts: bool = False  # Whether it is known that the drafter runs, and so observes the step.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    """The requests of a step, each at most once. A slot past the last is padding."""

    page_table: Array  # int32 [requests, pages a request]
    slots: Array  # int32 [requests]
    chunks: Array  # int32 [requests]: the prompt tokens to run, or 0 to decode
    scored: Array  # bool [requests]: whether the chunk's own tokens get logprobs
    drafted: Array  # bool [requests]: whether the drafter proposes for it
    handicaps: Array  # int32 [requests]: the levels by which its drafts count for less
    tree_rows: Array  # int32: the rows that the chunks leave for trees
    observes: Array  # bool: whether the drafter observes this step
    repeats: Array  # int32: how often a looping launch runs the step
    window_table: Array | None  # Like `page_table`, if the layout has window pages.
    # These exist if the layout has recurrent states.
    read_state: Array | None  # int32 [requests]
    writes: StateWrites | None
    passages: Passages | None = None  # Only for a program that drafts.

    @staticmethod
    def padding(layout: CacheLayout, requests: int) -> "Batch":
        """An empty batch on the host, to be filled in place."""
        table = requests, layout.pages_per_request
        no_states = np.full((requests, MOST_WRITES), -1, np.int32)
        return Batch(
            page_table=np.zeros(table, np.int32),
            slots=np.full(requests, layout.slots, np.int32),
            chunks=np.zeros(requests, np.int32),
            scored=np.zeros(requests, bool),
            drafted=np.zeros(requests, bool),
            handicaps=np.zeros(requests, np.int32),
            tree_rows=np.zeros((), np.int32),
            observes=np.ones((), bool),
            repeats=np.ones((), np.int32),
            window_table=np.zeros(table, np.int32) if layout.window_pages else None,
            read_state=np.full(requests, -1, np.int32) if layout.states else None,
            writes=StateWrites(no_states, np.zeros_like(no_states)) if layout.states else None,
        )

    @staticmethod
    def whole(layout: CacheLayout) -> "Batch":
        """Every slot, each with its own contiguous pages, on the device."""
        batch = Batch.padding(layout, layout.slots)
        batch.slots[:] = range(layout.slots)
        batch.drafted[:] = True
        batch.page_table[:] = np.arange(batch.page_table.size).reshape(layout.slots, -1)
        return jax.tree.map(jnp.asarray, batch)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Drafts:
    """A well-formed tree for each request. An invalid node hangs off the root."""

    tokens: Array  # int32 [requests, nodes]; the root's is not used
    parents: Array  # int32 [requests, nodes]
    valid: Array  # bool [requests, nodes]
    ancestors: Array  # uint32 [requests, nodes, words]: with the node itself, as in `node_sets`
    levels: Array  # int32 [requests, nodes]: its score, as `scheduler.acceptance` grades it
    sources: Array  # int32 [requests, nodes], as in `Tree`
    sizes: Array  # int32 [requests]: how many of the first nodes are verified

    @staticmethod
    def roots(requests: int, nodes: int) -> "Drafts":
        """Plain decoding."""
        zeros = np.zeros((requests, nodes), np.int32)
        is_root = np.arange(nodes) == zeros
        alone = singletons(nodes)
        ancestors = np.tile(alone | alone[0], (requests, 1, 1))
        sizes = np.ones(requests, np.int32)
        return Drafts(zeros, zeros, is_root, ancestors, zeros + LEVELS, zeros, sizes)

    def resized(self, requests: int, nodes: int) -> "Drafts":
        """The first so many trees, or these and then roots. Likewise the nodes of each."""

        def over(ours: Array, blank: Array) -> jax.Array:
            shared = tuple(slice(min(x)) for x in zip(ours.shape, blank.shape, strict=True))
            return jax.lax.dynamic_update_slice(blank, ours[shared], [0] * blank.ndim)

        found = jax.tree.map(over, self, Drafts.roots(requests, nodes))
        return dataclasses.replace(found, sizes=jnp.minimum(found.sizes, nodes))

    def within(self, rows: int) -> "Drafts":
        """Without the nodes that so many rows can't hold. All `levels` stay, for the policy."""
        requests, nodes = self.tokens.shape
        return dataclasses.replace(self.resized(requests, min(nodes, rows)), levels=self.levels)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Forwarded:
    batch: Batch
    drafts: Drafts
    rows: RaggedBatch
    activations: Activations


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GrammarMask:
    """An entry for each node of the constrained requests' trees, or for a prompt's last token."""

    allowed: Array  # uint32 [entries, vocab / 32]: a bit for each token that may follow
    valid: Array  # bool [entries]: whether the grammar could follow the tree to this node
    starts: Array  # int32 [requests]: its first entry, or -1 without a grammar

    @staticmethod
    def empty(requests: int, entries: int, vocab_size: int) -> "GrammarMask":
        allowed = np.zeros((entries, -(-vocab_size // 32)), np.uint32)
        return GrammarMask(allowed, np.ones(entries, bool), np.full(requests, -1, np.int32))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Accepted:
    """The new tokens of each request in a step."""

    tokens: Array  # int32 [requests, depth + 1]; the first `count` are real
    count: Array  # int32 [requests]
    done: Array  # bool [requests]
    failed: Array  # bool [requests]: the logits after these tokens were not finite
    rows: Array  # int32 [requests, depth + 1]: the row after which each token was sampled
    starts: Array  # int32 [requests + 1], as in `RaggedBatch`
    drafted: Array  # int32 [requests]: the valid draft nodes that were verified
    levels: Array  # int32 [requests, nodes], as in `Drafts`
    predicted: Array  # int32 [requests]: those of `drafted` that came from the prediction
    from_prediction: Array  # bool [requests, depth + 1]: whether a token was one of those


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Details:
    """What the host fetches only if a request asked for it."""

    logprobs: Logprobs  # [rows]: of the token after each row, for the requests that asked
    drafts: Drafts


class StepOutput(NamedTuple):
    accepted: Accepted
    details: Details
