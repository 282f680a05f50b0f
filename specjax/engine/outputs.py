"""A request's output processing: stop conditions, deltas and the final result."""

import dataclasses
from collections.abc import Container, Sequence
from typing import Literal

from specjax.engine.logprobs import PromptScorer, PromptScores, Scores, TopLogprobs
from specjax.engine.rounds import RoundTree
from specjax.sampling.params import SamplingParams
from specjax.text.detokenizer import Detokenizer
from specjax.text.events import Event, Reasoning, Text, ToolCall, merged, tool_calls
from specjax.text.grammar.masks import GrammarFailure
from specjax.text.reply.parser import ReplyParser

type FinishReason = Literal["stop", "length", "tool_calls", "abort"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
    """A finished request. docs/api.md describes each field."""

    text: str
    reasoning: str | None = None
    tool_calls: list[ToolCall] = dataclasses.field(default_factory=list)
    token_ids: list[int]
    logprobs: list[float] | None
    top_logprobs: list[TopLogprobs] | None
    prompt_logprobs: PromptScores | None
    finish_reason: FinishReason
    matched_stop: int | str | None
    seed: int
    prompt_tokens: int
    cached_tokens: int
    reasoning_tokens: int = 0
    rounds: int
    accepted_drafts: int
    rejected_drafts: int
    accepted_prediction_tokens: int | None = None
    rejected_prediction_tokens: int | None = None
    round_trees: list[RoundTree] | None = None
    error: str | None
    grammar_failure: GrammarFailure | None = None  # Set where that is the error.
    accept_length: float
    weight_versions: tuple[str, ...] = ()
    weight_version_starts: tuple[int, ...] = ()


def accept_length(results: Sequence[Result]) -> float:
    """The mean accept length over all the rounds of several requests."""
    return 1 + sum(r.accepted_drafts for r in results) / max(sum(r.rounds for r in results), 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Delta:
    """What one request has gained since its last delta. Its final delta carries the result."""

    index: int
    text: str
    reasoning: str | None = None
    events: list[Event] | None = None  # For a `ChatRequest`.
    token_ids: list[int]
    logprobs: list[float] | None
    top_logprobs: list[TopLogprobs] | None
    prompt_logprobs: PromptScores | None  # In the first delta only.
    result: Result | None
    weight_version: str | None = None

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.result.finish_reason if self.result else None


class OutputProcessor:
    """Collects one request's tokens. Text, logprobs and the finish reason all follow from them."""

    def __init__(
        self,
        index: int,
        prompt_length: int,
        params: SamplingParams,
        limit: int,
        stop_ids: Container[int],
        detokenizer: Detokenizer | ReplyParser | None,
        scorer: PromptScorer | None,
    ) -> None:
        self.index = index
        self.params = params
        self.prompt_length = prompt_length
        self.scorer = scorer
        self.finish_reason: FinishReason | None = None
        self._matched_stop: int | str | None = None
        self._error: str | GrammarFailure | None = None
        self._max_new_tokens = limit - prompt_length
        self._stop_ids = stop_ids
        self._detokenizer = detokenizer
        self._parser = detokenizer if isinstance(detokenizer, ReplyParser) else None
        self._texts: list[str] = []
        self._events: list[Event] = []
        self._tokens: list[int] = []
        self._scores = Scores()
        self._prompt_scores: PromptScores | None = None
        self._versions: list[tuple[str, int]] = []  # Each with its first token's index.
        self._sent = self.rounds = self._accepted = self._drafted = 0
        self._accepted_predicted = self._predicted = 0
        self.round_trees: list[RoundTree] | None = [] if params.record_rounds else None

    @property
    def token_ids(self) -> list[int]:
        return self._tokens

    def extend(
        self, tokens: list[int], logprobs: Sequence[float] = (), top: Sequence[TopLogprobs] = ()
    ) -> list[int]:
        """Takes a launch's tokens up to the first that ends the request, and returns those."""
        if tokens and self.params.max_new_tokens == 0:
            self.finish_reason = "length"
            return []
        before = len(self._tokens)
        for token in tokens:
            self._tokens.append(token)
            if token in self._stop_ids:
                self._matched_stop = token
            elif self._detokenizer:
                may_stop = len(self._tokens) > self.params.min_new_tokens
                self._matched_stop = self._detokenizer.push(token, may_stop)
            if self._matched_stop is not None or len(self._tokens) == self._max_new_tokens:
                self.finish_reason = "length" if self._matched_stop is None else "stop"
                break
        kept = self._tokens[before:]
        self._scores.logprobs.extend(logprobs[: len(kept)])
        self._scores.top_logprobs.extend(top[: len(kept)])
        return kept

    def runs_under(self, version: str) -> None:
        """Notes the version of the weights that the next tokens come from."""
        if not self._versions or self._versions[-1][0] != version:
            self._versions.append((version, len(self._tokens)))

    def count_rounds(self, rounds: int, tokens: int, drafted: int) -> None:
        self.rounds += rounds
        self._accepted += tokens - rounds
        self._drafted += drafted

    def count_prediction(self, accepted: int, verified: int) -> None:
        self._accepted_predicted += accepted
        self._predicted += verified

    def abort(self, error: str | GrammarFailure | None = None) -> None:
        if self.finish_reason is None:
            self.finish_reason = "abort"
            self._error = error

    def take_delta(self, cached_tokens: int) -> Delta:
        start = self._sent
        self._sent = len(self._tokens)
        first = not self._texts
        last = self.finish_reason is not None
        events = self._take_events(self._parser, last) if self._parser else []
        if isinstance(self._detokenizer, Detokenizer):
            self._texts.append(self._detokenizer.take(last))
        else:
            self._texts.append(_joined(events, Text))
        if first and self.scorer:
            self._prompt_scores = self.scorer.scores()
        logprobs, top = self._logprobs_from(start)
        return Delta(
            index=self.index,
            text=self._texts[-1],
            reasoning=self._reasoning(events),
            events=events if self._parser and self._parser.options.events else None,
            token_ids=self._tokens[start:],
            logprobs=logprobs,
            top_logprobs=top,
            prompt_logprobs=self._prompt_scores if first else None,
            result=self._result(self.finish_reason, cached_tokens) if self.finish_reason else None,
            weight_version=self._versions[-1][0] if self._versions else None,
        )

    def _take_events(self, parser: ReplyParser, last: bool) -> list[Event]:
        if last and (stop := parser.finish(is_cut=self.finish_reason != "stop")):
            self._matched_stop = stop
            self.finish_reason = "abort" if self.finish_reason == "abort" else "stop"
        events = merged(parser.take())
        self._events += events
        return events

    def _reasoning(self, events: Sequence[Event]) -> str | None:
        is_separate = self._parser and self._parser.options.separate_reasoning
        return _joined(events, Reasoning) if is_separate else None

    def _logprobs_from(self, start: int) -> tuple[list[float] | None, list[TopLogprobs] | None]:
        wants_top = self.params.top_logprobs > 0
        return (
            self._scores.logprobs[start:] if self.params.logprobs or wants_top else None,
            self._scores.top_logprobs[start:] if wants_top else None,
        )

    def _result(self, reason: FinishReason, cached_tokens: int) -> Result:
        logprobs, top = self._logprobs_from(0)
        calls = tool_calls(self._events)
        if calls and reason == "stop":
            reason = "tool_calls" if calls[-1].complete else "length"
        has_prediction = self.params.prediction is not None
        rejected = self._predicted - self._accepted_predicted
        return Result(
            text="".join(self._texts),
            reasoning=self._reasoning(self._events),
            tool_calls=calls,
            token_ids=self._tokens,
            logprobs=logprobs,
            top_logprobs=top,
            prompt_logprobs=self._prompt_scores,
            finish_reason=reason,
            matched_stop=None if reason == "length" else self._matched_stop,
            seed=self.params.seed or 0,
            prompt_tokens=self.prompt_length,
            cached_tokens=cached_tokens,
            reasoning_tokens=self._parser.reasoning_tokens if self._parser else 0,
            rounds=self.rounds,
            accepted_drafts=self._accepted,
            rejected_drafts=self._drafted - self._accepted,
            accepted_prediction_tokens=self._accepted_predicted if has_prediction else None,
            rejected_prediction_tokens=rejected if has_prediction else None,
            round_trees=self.round_trees,
            error=str(self._error) if self._error else None,
            grammar_failure=self._error if isinstance(self._error, GrammarFailure) else None,
            accept_length=1 + self._accepted / max(self.rounds, 1),
            weight_versions=tuple(version for version, _ in self._versions),
            weight_version_starts=tuple(start for _, start in self._versions),
        )


def _joined(events: Sequence[Event], kind: type[Text | Reasoning]) -> str:
    return "".join([event.text for event in events if isinstance(event, kind)])
