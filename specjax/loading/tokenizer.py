"""Text to token ids and back."""

import functools
import os
import re
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from specjax.errors import InputError
from specjax.loading import chat
from specjax.loading.source import locate, read_json, read_text

_NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token")


def _check_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError("prompt", f"is not valid Unicode at character {error.start}") from error
    return text


class Tokenizer:
    """A model's tokenizer.json, with its chat template if it has one."""

    def __init__(self, folder: Path) -> None:
        file = folder / "tokenizer.json"
        self.definition = read_text(file)
        try:
            self._tokenizer = self._build()
        except Exception as error:  # The library raises plain Exception.
            raise InputError(str(file), f"is not a valid tokenizer: {error}") from error
        self.vocabulary: dict[str, int] = self._tokenizer.get_vocab()
        self.size = max(self.vocabulary.values(), default=-1) + 1

        settings = read_json(folder / "tokenizer_config.json")
        self.chat_template = chat.find_template(folder, settings)
        settings = read_json(folder / "special_tokens_map.json") | settings
        named = {name: settings[name] for name in _NAMED_TOKENS if settings.get(name)}
        self._named = {k: v.get("content") if isinstance(v, dict) else v for k, v in named.items()}

        added = self._tokenizer.get_added_tokens_decoder().values()
        controls = sorted((t.content for t in added if t.special), key=len, reverse=True)
        self._controls = re.compile(f"({'|'.join(map(re.escape, controls)) or '(?!)'})")

    def _build(self) -> tokenizers.Tokenizer:
        tokenizer = tokenizers.Tokenizer.from_str(self.definition)
        tokenizer.no_truncation()  # Some files keep their training run's settings.
        tokenizer.no_padding()
        return tokenizer

    @functools.cached_property
    def _literal(self) -> tokenizers.Tokenizer:
        """Spells control tokens out like any other text."""
        tokenizer = self._build()
        tokenizer.encode_special_tokens = True
        return tokenizer

    def encode(self, text: str) -> list[int]:
        """Adds what the model expects around a prompt. Control tokens in `text` count as such."""
        return list(self._tokenizer.encode(_check_text(text)).ids)

    def encode_chat(self, messages: Sequence[chat.Message], **variables: Any) -> list[int]:
        """Applies the chat template. A control token inside a message stays plain text."""
        if not self.chat_template:
            raise InputError("messages", "this model has no chat template; pass a plain prompt")
        mark = secrets.token_hex(16)

        def hide(value: Any) -> Any:
            if isinstance(value, str):
                return self._controls.sub(lambda m: m[0][0] + mark + m[0][1:], value)
            if isinstance(value, Mapping):
                return {key: hide(item) for key, item in value.items()}
            return [hide(item) for item in value] if isinstance(value, list | tuple) else value

        text = _check_text(chat.render(self.chat_template, hide(messages), self._named | variables))
        if mark not in text:
            return list(self._tokenizer.encode(text, add_special_tokens=False).ids)
        ids: list[int] = []
        for i, piece in enumerate(self._controls.split(text)):
            if i % 2:
                ids.append(self.vocabulary[piece])
            else:
                ids += self._literal.encode(piece.replace(mark, ""), add_special_tokens=False).ids
        return ids

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        return self._tokenizer.decode(list(ids), skip_special_tokens=skip_special_tokens)


def read_tokenizer(folder: Path) -> Tokenizer | None:
    return Tokenizer(folder) if (folder / "tokenizer.json").exists() else None


def load_tokenizer(model_path: str | os.PathLike[str]) -> Tokenizer:
    """Loads the tokenizer of a model in a folder or on the Hugging Face Hub."""
    if tokenizer := read_tokenizer(locate(model_path, weights=False)):
        return tokenizer
    raise InputError("model_path", f"{model_path} has no tokenizer.json")
