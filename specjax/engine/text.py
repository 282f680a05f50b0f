"""Turns tokens into text as they come, one at a time, so that their grouping can't matter."""

import itertools
from collections.abc import Sequence

from specjax.loading.tokenizer import Tokenizer

_PARTIAL = "\ufffd"  # What the first bytes of a character decode to.


def _whole_characters(tokenizer: Tokenizer, prompt: Sequence[int]) -> list[int]:
    """The prompt's last few tokens, cut between characters."""
    for end, size in itertools.product(range(len(prompt), len(prompt) - 4, -1), range(4, 8)):
        tokens = list(prompt[max(end - size, 0) : max(end, 0)])
        if _PARTIAL not in tokenizer.decode(tokens):
            return tokens
    return []


class TextBuilder:
    """Holds back half a character, and anything that may turn out to begin a stop string."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stop: Sequence[str]) -> None:
        self._tokenizer, self._stop = tokenizer, stop
        self._longest_stop = max(map(len, stop), default=0)
        # A token's text can depend on those before it, so a few are decoded again each time.
        self._settled, self._open = _whole_characters(tokenizer, prompt), list[int]()
        self._held = ""  # Whole characters that `take` hasn't returned.
        self._partial = ""  # The text of the open tokens.

    def push(self, token: int, may_stop: bool) -> str | None:
        """Adds a token. If that completes a stop string, cuts the text there and returns it."""
        self._open.append(token)
        before = self._tokenizer.decode(self._settled)
        both = self._tokenizer.decode(self._settled + self._open)
        # Some decoders give up on a whole run of bytes when its end is unfinished.
        added = (
            both[len(before) :] if both.startswith(before) else self._tokenizer.decode(self._open)
        )
        known = len(self._held) + len(self._partial.rstrip(_PARTIAL))
        text = self._held + added.rstrip(_PARTIAL)
        if added.endswith(_PARTIAL):
            self._partial = added
        else:
            self._settled = self._open if added else self._settled
            self._held, self._partial, self._open = text, "", []

        # Only a stop string that ends in the new text counts.
        found = [(text.find(stop, max(0, known - len(stop) + 1)), stop) for stop in self._stop]
        if not may_stop or not (found := [pair for pair in found if pair[0] >= 0]):
            return None
        start, stop = min(found)
        self._held, self._partial = text[:start], ""
        return stop

    def take(self, last: bool) -> str:
        """The text that has become final since the last call."""
        held = self._held
        if last:
            return held + self._partial
        places = range(max(0, len(held) - self._longest_stop), len(held))
        risky = (i for i in places if any(stop.startswith(held[i:]) for stop in self._stop))
        cut = next(risky, len(held))
        self._held = held[cut:]
        return held[:cut]
