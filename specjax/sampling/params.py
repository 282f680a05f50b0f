"""A request's options."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any, Self

from specjax.errors import InputError, check_bool, check_int, check_number

MAX_TOP_LOGPROBS = 20
_INT32_MAX = 2**31 - 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to generate for one prompt. docs/api.md describes each field."""

    max_new_tokens: int | None = 128
    min_new_tokens: int = 0
    temperature: float = 1.0
    top_k: int = -1
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = dataclasses.field(default_factory=dict)
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    seed: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    prompt_logprobs: bool = False
    n: int = 1
    json_schema: str | Mapping[str, Any] | None = None
    regex: str | None = None
    allow_thinking: bool = False

    def __new__(cls, **fields: Any) -> Self:
        for name in fields.keys() - cls.__dataclass_fields__.keys():
            raise InputError(name, "is not a field of SamplingParams")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        if self.max_new_tokens is not None:
            check_int("max_new_tokens", self.max_new_tokens, 1)
        most = min(self.max_new_tokens or _INT32_MAX, _INT32_MAX)
        check_int("min_new_tokens", self.min_new_tokens, 0, most)
        check_number("temperature", self.temperature, 0, 1e6)
        check_int("top_k", self.top_k, -1, _INT32_MAX)
        check_number("top_p", self.top_p, 0, 1, above=True)
        check_number("min_p", self.min_p, 0, 1)
        check_number("repetition_penalty", self.repetition_penalty, 1e-3, 1e3)
        check_number("frequency_penalty", self.frequency_penalty, -2, 2)
        check_number("presence_penalty", self.presence_penalty, -2, 2)
        check_int("n", self.n, 1, 2**16)
        for name in ("ignore_eos", "logprobs", "prompt_logprobs", "allow_thinking"):
            check_bool(name, getattr(self, name))
        self._check_constraint()
        check_int("top_logprobs", self.top_logprobs, 0, MAX_TOP_LOGPROBS)
        # Copies, so that the caller's later changes can't reach a running request.
        clean = {
            "seed": None
            if self.seed is None
            else check_int("seed", self.seed, -(2**63), 2**64 - 1),
            "logit_bias": _logit_bias(self.logit_bias),
            "stop": _stop_strings(self.stop),
            "stop_token_ids": _token_ids(self.stop_token_ids),
            "json_schema": _schema_text(self.json_schema),
        }
        for name, value in clean.items():
            object.__setattr__(self, name, value)

    @property
    def constrained(self) -> bool:
        return self.json_schema is not None or self.regex is not None

    def _check_constraint(self) -> None:
        if not isinstance(self.regex, str | None):
            raise InputError("regex", f"must be a string, not {self.regex!r}")
        if self.regex is not None and self.json_schema is not None:
            raise InputError("regex", "can't be combined with json_schema")
        for name in ("ignore_eos", "min_new_tokens"):
            if self.constrained and getattr(self, name):
                raise InputError(name, "can't be combined with a grammar, which decides the end")

    def check_vocabulary(self, size: int) -> None:
        for field in ("logit_bias", "stop_token_ids"):
            for token in getattr(self, field):
                if token >= size:
                    raise InputError(field, f"token id {token} is outside 0 to {size - 1}")


def _schema_text(given: object) -> str | None:
    if given is None or isinstance(given, str):
        return given
    try:
        if isinstance(given, Mapping):
            return json.dumps(dict(given))
    except (TypeError, ValueError):
        pass
    raise InputError("json_schema", "must be a JSON object, as a dict or as text")


def _logit_bias(given: object) -> dict[int, float]:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise InputError("logit_bias", f"must map token ids to numbers, not {given!r}")
    # JSON has only strings for keys.
    ids = (
        int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key
        for key in given
    )
    return {
        check_int("logit_bias", token, 0): check_number("logit_bias", bias, -1e9, 1e9)
        for token, bias in zip(ids, given.values(), strict=True)
    }


def _stop_strings(given: object) -> tuple[str, ...]:
    strings = () if given is None else [given] if isinstance(given, str) else given
    if not isinstance(strings, list | tuple | set) or not all(
        s and isinstance(s, str) for s in strings
    ):
        raise InputError(
            "stop", f"must be a string or a list of strings, none empty, not {given!r}"
        )
    return tuple(strings)


def _token_ids(given: object) -> tuple[int, ...]:
    if not isinstance(given, list | tuple | set | range | None):
        raise InputError("stop_token_ids", f"must be a list of token ids, not {given!r}")
    return tuple(check_int("stop_token_ids", token, 0) for token in given or ())
