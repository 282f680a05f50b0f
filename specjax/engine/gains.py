"""What each request gained in a launch, over all its steps, in flat lists.

Under load this is the host's largest cost. Nested lists would also set off Python's garbage
collector, which takes half a second to scan what tracing has left.
"""

import collections
from collections.abc import Iterator

import numpy as np

from specjax.engine.logprobs import TopLogprobs, alternatives_at
from specjax.sampling.logprobs import Logprobs
from specjax.step.types import Accepted


class Gains:
    def __init__(self, accepted: Accepted, logprobs: Logprobs | None, decodes: int) -> None:
        """The first `decodes` requests ran rounds, and the others chunks."""
        self._found = logprobs
        self._decodes = decodes
        self._counts = np.array(accepted.count).T  # [requests, steps], as is the next.
        self._drafted = np.asarray(accepted.drafted).T
        depths = np.arange(self._counts.max())
        request, step, depth = np.nonzero(depths < self._counts[..., None])
        self._rows = step, np.asarray(accepted.rows)[step, request, depth]  # For each token.
        self._tokens = np.asarray(accepted.tokens)[step, request, depth].tolist()
        self._logprobs = [] if logprobs is None else logprobs.chosen[self._rows].tolist()
        self._starts = [0, *self._counts.sum(axis=1).cumsum().tolist()]
        self.failed: list[bool] = accepted.failed.any(axis=0).tolist()

    def _of(self, request: int) -> slice:
        return slice(self._starts[request], self._starts[request + 1])

    def tokens(self, request: int) -> list[int]:
        return self._tokens[self._of(request)]

    def logprobs(self, request: int) -> list[float]:
        return self._logprobs[self._of(request)]

    def alternatives(self, request: int, count: int) -> list[TopLogprobs]:
        assert self._found is not None
        steps, rows = (x[self._of(request)] for x in self._rows)
        return alternatives_at(self._found, (steps, rows), count)

    def keep(self, request: int, tokens: int) -> None:
        """Ends a request's rounds after the tokens that it took."""
        if tokens < self._starts[request + 1] - self._starts[request]:
            counts = self._counts[request]
            counts[:] = np.diff(np.minimum(counts.cumsum(), tokens), prepend=0)

    def rounds(self, request: int) -> Iterator[tuple[int, int]]:
        """The step of each of the request's rounds, and the tokens that it kept from that."""
        return (x for x in enumerate(self._counts[request].tolist()) if x[1])

    def totals(self) -> Iterator[tuple[int, int, int]]:
        """For each decoding request: its rounds, their tokens and their drafts."""
        counts = self._counts[: self._decodes]
        ran = counts > 0
        sums = (x.sum(axis=1).tolist() for x in (ran, counts, ran * self._drafted[: self._decodes]))
        return zip(*sums, strict=True)

    def tally(
        self, by_length: collections.Counter[int], by_width: collections.Counter[int]
    ) -> None:
        ran = np.nonzero(self._counts[: self._decodes])
        by_length.update(self._counts[ran].tolist())
        by_width.update((self._drafted[ran] + 1).tolist())
