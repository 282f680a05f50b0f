"""The forms that prompts come in."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from specjax.errors import InputError
from specjax.loading.chat import Message, plain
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


def characters(prompt: object) -> int:
    """Of text, or of the text in a chat."""
    if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
        return sum(len(plain(message)["content"]) for message in prompt)
    return len(prompt) if isinstance(prompt, str) else 0


def token_ids(
    prompt: object,
    tokenizer: Tokenizer | None,
    variables: Mapping[str, Any] | None = None,
    context_length: int | None = None,
) -> list[Any]:
    """`variables` go to the chat template. Text far beyond `context_length` is refused unread."""
    if (
        tokenizer
        and context_length
        and characters(prompt) > context_length * tokenizer.longest_token
    ):
        raise InputError("prompt", f"is too long for the context of {context_length} tokens")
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
