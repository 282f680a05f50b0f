"""What a request gives back, and the one place that decides where it ends."""

import dataclasses
from collections.abc import Sequence
from typing import Literal

from specjax.engine.text import TextBuilder
from specjax.loading.tokenizer import Tokenizer
from specjax.sampling.params import SamplingParams
from specjax.sampling.state import stop_ids

type FinishReason = Literal["stop", "length", "abort"]
type TopLogprobs = dict[int, float]  # Token id to logprob, likeliest first.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
    """A finished request. docs/api.md describes each field."""

    text: str
    token_ids: list[int]
    logprobs: list[float] | None
    top_logprobs: list[TopLogprobs] | None
    finish_reason: FinishReason
    seed: int
    prompt_tokens: int
    cached_tokens: int
    rounds: int
    accept_length: float
    error: str | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Delta:
    """What one request has gained since its last delta. Its final delta carries the result."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[float] | None
    top_logprobs: list[TopLogprobs] | None
    result: Result | None = None

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.result.finish_reason if self.result else None


class Output:
    """Collects one request's tokens. Text, logprobs and the finish reason all follow from them."""

    def __init__(
        self,
        index: int,
        prompt: Sequence[int],
        params: SamplingParams,
        limit: int,
        tokenizer: Tokenizer | None,
        eos_token_ids: Sequence[int],
    ) -> None:
        self.index, self.params, self.prompt_length = index, params, len(prompt)
        self.finish_reason: FinishReason | None = None
        self._error: str | None = None
        self._room, self._stop_ids = limit - len(prompt), stop_ids(params, eos_token_ids)
        self._builder = TextBuilder(tokenizer, prompt, params.stop) if tokenizer else None
        self._texts: list[str] = []
        self._tokens: list[int] = []
        self._logprobs: list[float] = []
        self._top: list[TopLogprobs] = []
        self._sent = self._rounds = self._round_tokens = 0

    def extend(
        self, tokens: list[int], logprobs: list[float], top: list[TopLogprobs], *, in_round: bool
    ) -> list[int]:
        """Takes one step's tokens up to the first that ends the request, and returns those."""
        before = len(self._tokens)
        for token in tokens:
            self._tokens.append(token)
            may_stop = len(self._tokens) > self.params.min_new_tokens
            if token in self._stop_ids or (self._builder and self._builder.push(token, may_stop)):
                self.finish_reason = "stop"
            elif len(self._tokens) == self._room:
                self.finish_reason = "length"
            if self.finish_reason:
                break
        kept = self._tokens[before:]
        self._logprobs += logprobs[: len(kept)]
        self._top += top[: len(kept)]
        self._rounds += in_round
        self._round_tokens += in_round * len(kept)
        return kept

    def abort(self, error: str | None = None) -> None:
        if self.finish_reason is None:
            self.finish_reason, self._error = "abort", error

    def take_delta(self, cached_tokens: int) -> Delta:
        start, self._sent = self._sent, len(self._tokens)
        self._texts.append(self._builder.take(bool(self.finish_reason)) if self._builder else "")
        logprobs, top = self._logprobs_from(start)
        return Delta(
            index=self.index,
            text=self._texts[-1],
            token_ids=self._tokens[start:],
            logprobs=logprobs,
            top_logprobs=top,
            result=self._result(self.finish_reason, cached_tokens) if self.finish_reason else None,
        )

    def _logprobs_from(self, start: int) -> tuple[list[float] | None, list[TopLogprobs] | None]:
        wants_top = self.params.top_logprobs > 0
        return (
            self._logprobs[start:] if self.params.logprobs or wants_top else None,
            self._top[start:] if wants_top else None,
        )

    def _result(self, reason: FinishReason, cached_tokens: int) -> Result:
        logprobs, top = self._logprobs_from(0)
        return Result(
            text="".join(self._texts),
            token_ids=self._tokens,
            logprobs=logprobs,
            top_logprobs=top,
            finish_reason=reason,
            seed=self.params.seed or 0,
            prompt_tokens=self.prompt_length,
            cached_tokens=cached_tokens,
            rounds=self._rounds,
            accept_length=self._round_tokens / self._rounds if self._rounds else 1.0,
            error=self._error,
        )
