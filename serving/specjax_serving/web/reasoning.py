"""Tells a thinking model's reasoning from its answer, as the text streams."""

from specjax.loading.tokenizer import THINKING_MARKS

_OPEN, _CLOSE = THINKING_MARKS


class ReasoningSplitter:
    """Only a `<think>` at the very start opens a thought, and the first `</think>` closes it."""

    def __init__(self, opened_by_prompt: bool) -> None:
        self._state = "thinking" if opened_by_prompt else "undecided"
        self._held = ""
        self._strip = True  # The line breaks after a mark belong to neither part.

    def push(self, text: str, last: bool) -> tuple[str, str]:
        """The new reasoning and the new answer."""
        text, self._held, reasoning = self._held + text, "", ""
        if self._state == "undecided":
            if text.lstrip().startswith(_OPEN):
                self._state, text = "thinking", text.lstrip().removeprefix(_OPEN)
            elif _OPEN.startswith(text.lstrip()) and not last:
                self._held = text
                return "", ""
            else:
                self._state, self._strip = "answering", False
        if self._state == "thinking":
            reasoning, closed, text = self._stripped(text).partition(_CLOSE)
            if not closed:
                sizes = (n for n in range(1, len(_CLOSE)) if reasoning.endswith(_CLOSE[:n]))
                cut = len(reasoning) - (0 if last else max(sizes, default=0))
                self._held = reasoning[cut:]
                return reasoning[:cut], ""
            self._state, self._strip = "answering", True
        return reasoning, self._stripped(text)

    def _stripped(self, text: str) -> str:
        if self._strip:
            text = text.lstrip("\n")
            self._strip = not text
        return text
