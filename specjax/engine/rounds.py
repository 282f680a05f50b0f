"""A round's tree, for a request with `record_rounds`."""

import dataclasses

import numpy as np

from specjax.drafters.tree import Source
from specjax.scheduler.acceptance import LEVELS_PER_NAT
from specjax.step.types import Accepted, Drafts


@dataclasses.dataclass(frozen=True)
class RoundTree:
    """The nodes that a round verified. Node 0 is the root, and a parent precedes its children."""

    start: int  # The round gave the result's `token_ids[start : start + len(path)]`.
    tokens: list[int]
    parents: list[int]  # The root's is -1.
    sources: list[str]  # "root", "drafter", "sequence", "group", "history" or "prediction"
    chances: list[float]  # Of being accepted, as the node's source stated it.
    path: list[int]  # The root and the accepted nodes. The model's own token followed the last.


def round_tree(
    drafts: Drafts,
    accepted: Accepted,
    index: tuple[int, int],
    output: list[int],
    start: int,
    kept: int,
) -> RoundTree:
    """`index` is a launch's step and its request, which `kept` tokens of `output` from `start`."""
    step, request = index
    first_row, end_row = accepted.starts[step, request : request + 2]
    (nodes,) = np.nonzero(drafts.valid[index][: end_row - first_row])
    drafted = nodes[1:]
    chances = np.exp(-(drafts.levels[index][drafted] + 0.5) / LEVELS_PER_NAT)
    return RoundTree(
        start=start,
        tokens=[output[start - 1], *drafts.tokens[index][drafted].tolist()],
        parents=[-1, *np.searchsorted(nodes, drafts.parents[index][drafted]).tolist()],
        sources=["root", *(Source(int(x)).name.lower() for x in drafts.sources[index][drafted])],
        chances=[1.0, *chances.tolist()],
        path=np.searchsorted(nodes, accepted.rows[index][:kept] - first_row).tolist(),
    )
