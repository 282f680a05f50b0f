"""The forms that prompts come in."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from specjax.errors import InputError
from specjax.loading.chat import Message
from specjax.loading.tokenizer import Tokenizer

type Prompt = str | Sequence[int] | Sequence[Message]


def _as_list(value: Any, field: str, expected: str) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, list | tuple | range):
        raise InputError(field, f"must be {expected}, not {type(value).__name__}")
    return list(value)


def each_prompt(prompts: object) -> list[object]:
    """A list of prompts. A lone prompt counts as a list of one."""
    if isinstance(prompts, str):
        return [prompts]
    items = _as_list(prompts, "prompts", "a list of prompts")
    return [items] if items and isinstance(items[0], numbers.Number | Mapping) else items


def token_ids(
    prompt: object, tokenizer: Tokenizer | None, variables: Mapping[str, Any] | None = None
) -> list[Any]:
    """`variables` go to the chat template."""
    if isinstance(prompt, str):
        return _needed(tokenizer).encode(prompt) if prompt else []
    items = _as_list(prompt, "prompt", "text, a list of token ids or a list of chat messages")
    return (
        _needed(tokenizer).encode_chat(items, **variables or {})
        if items and isinstance(items[0], Mapping)
        else items
    )


def _needed(tokenizer: Tokenizer | None) -> Tokenizer:
    if tokenizer is None:
        raise InputError("prompt", "this model has no tokenizer.json, so it takes only token ids")
    return tokenizer
