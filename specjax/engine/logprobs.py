"""Logprobs on the host: an output's as lists, and a prompt's as arrays that its samples share."""

import dataclasses
import functools
import math
import threading
from collections.abc import Iterator

import numpy as np

from specjax.sampling.logprobs import Logprobs
from specjax.scheduler.scheduler import Scoring

type TopLogprobs = dict[int, float]  # Token id to logprob, likeliest first.


@dataclasses.dataclass(frozen=True)
class Scores:
    """For each of some tokens, its logprob and, if they were asked for, the likeliest tokens."""

    logprobs: list[float] = dataclasses.field(default_factory=list)
    top_logprobs: list[TopLogprobs] = dataclasses.field(default_factory=list)


def _alternatives(ids: np.ndarray, logprobs: np.ndarray) -> TopLogprobs:
    """Processed logprobs may leave fewer possible tokens than were asked for."""
    pairs = zip(ids.tolist(), logprobs.tolist(), strict=True)
    return {token: logprob for token, logprob in pairs if logprob != -math.inf}


def alternatives_at(
    found: Logprobs, index: tuple[np.ndarray, np.ndarray], count: int
) -> list[TopLogprobs]:
    """The likeliest tokens after some of a launch's rows, given by step and row."""
    ids, values = (np.asarray(x[index][:, :count]) for x in (found.top_ids, found.top))
    return list(map(_alternatives, ids, values))


class PromptScores(Scores):
    """`Scores` held as arrays. Its lists, about ten times as large, are built when first read."""

    def __init__(self, chosen: np.ndarray, top_ids: np.ndarray, top: np.ndarray) -> None:
        self._chosen = chosen
        self._top_ids = top_ids
        self._top = top

    @functools.cached_property
    def logprobs(self) -> list[float]:
        return self._chosen.tolist()

    @functools.cached_property
    def top_logprobs(self) -> list[TopLogprobs]:
        return [top for _, top in self.rows()] if self._top.size else []

    def rows(self, start: int = 0) -> Iterator[tuple[float, TopLogprobs]]:
        """Each token's logprob and alternatives, from row `start` on, without keeping them."""
        alternatives = map(_alternatives, self._top_ids[start:], self._top[start:])
        return zip(map(float, self._chosen[start:]), alternatives, strict=True)


class PromptScorer(Scoring):
    """Gathers the logprobs of a prompt's tokens after the first, once for all of its samples."""

    def __init__(self, prompt_length: int, top_count: int) -> None:
        super().__init__(total=prompt_length - 1)
        self._chosen = np.empty(self.total, np.float32)
        self._top_ids = np.empty((self.total, top_count), np.int32)
        self._top = np.empty((self.total, top_count), np.float32)
        self._whole = PromptScores(self._chosen, self._top_ids, self._top)
        self._lock = threading.Lock()  # The samples may run on several replicas.

    def add(self, first: int, last: int, found: Logprobs) -> None:
        """Stores the logprobs of tokens `first` to `last`, exclusive, that aren't known yet."""
        top_count = self._top.shape[1]
        with self._lock:
            if self.done >= last - 1:
                return
            target = slice(self.done, last - 1)
            source = slice(self.done + 1 - first, last - first)
            self._chosen[target] = found.chosen[source]
            self._top_ids[target] = found.top_ids[source, :top_count]
            self._top[target] = found.top[source, :top_count]
            self.done = last - 1

    def scores(self) -> PromptScores:
        """The prompt's logprobs, which are partial if the request was aborted during prefill."""
        if self.complete:
            return self._whole
        known = slice(self.done)
        return PromptScores(self._chosen[known], self._top_ids[known], self._top[known])
