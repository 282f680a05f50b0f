"""Turns tokens into text, in such a way that their grouping into steps can't matter."""

import codecs
from collections.abc import Sequence

from specjax.text.stop_strings import StopStrings
from specjax.text.tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"
_REPLACE_EACH_BYTE = "specjax.replace_each_byte"  # As SentencePiece does with a broken character.
codecs.register_error(_REPLACE_EACH_BYTE, lambda error: (_REPLACEMENT, error.start + 1))


class TokenDecoder:
    """Feeds each token's bytes to a UTF-8 decoder, which holds back at most three of them."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], keep_controls: bool) -> None:
        self._tokenizer = tokenizer
        self._skipped = frozenset() if keep_controls else tokenizer.control_ids
        self._at_start = self._skipped.issuperset(prompt)
        errors = _REPLACE_EACH_BYTE if tokenizer.byte_fallback else "replace"
        self.utf8 = codecs.getincrementaldecoder("utf-8")(errors)

    def next_bytes(self, token: int) -> bytes:
        if token in self._skipped:
            return b""
        data = self._tokenizer.token_bytes(token)
        if self._at_start and data:
            self._at_start = False
            # SentencePiece drops the space before a text's first word.
            if data[:1] == b" ":
                first = self._tokenizer.decode([token], skip_special_tokens=False)
                return data if _REPLACEMENT in first else first.encode()
        return data

    def push(self, token: int) -> str:
        """The characters that `token` completes."""
        return self.utf8.decode(self.next_bytes(token))

    def flush(self) -> str:
        """U+FFFD for an unfinished character."""
        return self.utf8.decode(b"", final=True)


class Detokenizer:
    """Holds back half a character, and anything that may turn out to begin a stop string."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        stop: Sequence[str],
        keep_controls: bool = False,
    ) -> None:
        self._decoder = TokenDecoder(tokenizer, prompt, keep_controls)
        self._text = StopStrings(stop)
        # Without stop strings, tokens are decoded only when their text is taken, all in one go.
        self._undecoded: list[int] | None = None if stop else []

    def push(self, token: int, may_stop: bool) -> str | None:
        """Adds a token. If that completes a stop string, cuts the text there and returns it."""
        if self._undecoded is not None:
            self._undecoded.append(token)
            return None
        if stop := self._text.add(self._decoder.push(token), may_stop):
            self._decoder.flush()
        return stop

    def take(self, last: bool) -> str:
        """The text that has become final since the last call."""
        if self._undecoded is not None:
            data = b"".join(map(self._decoder.next_bytes, self._undecoded))
            self._undecoded.clear()
            return self._decoder.utf8.decode(data, final=last)
        return self._text.take(last) + (self._decoder.flush() if last else "")


class Offsets:
    """Where each token after `prompt` starts, if their text starts at character `start`."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], start: int, keep_controls: bool = False
    ) -> None:
        self._detokenizer = TokenDecoder(tokenizer, prompt, keep_controls)
        self._length = start

    def advance(self, token: int) -> int:
        """The offset of the character that holds the token's first byte."""
        data = self._detokenizer.next_bytes(token)
        if not data:
            return self._length
        utf8 = self._detokenizer.utf8
        self._length += len(utf8.decode(data[:1]))
        unfinished, _ = utf8.getstate()
        offset = self._length if unfinished else self._length - 1
        self._length += len(utf8.decode(data[1:]))
        return offset


def prompt_text(tokenizer: Tokenizer, given: object, ids: Sequence[int]) -> str:
    """A prompt as text: as it was given, or else what its ids spell, control tokens included."""
    if isinstance(given, str):
        return given
    detokenizer = TokenDecoder(tokenizer, [], keep_controls=True)
    return "".join(map(detokenizer.push, ids)) + detokenizer.flush()


def prompt_offsets(tokenizer: Tokenizer, given: object, ids: Sequence[int]) -> list[int]:
    """Where each of a prompt's tokens starts in `prompt_text`."""
    if isinstance(given, str):
        return tokenizer.offsets(given)
    return list(map(Offsets(tokenizer, [], 0, keep_controls=True).advance, ids))
