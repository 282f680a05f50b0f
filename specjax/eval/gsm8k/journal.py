"""The file of answers: a line of settings, then a line for each answer as it arrives."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from specjax import InputError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Record:
    decoding: str  # Which of a run's targets answered.
    index: int
    expected: str
    error: str | None = None  # If the request failed, which leaves the rest empty.
    predicted: str | None = None
    correct: bool | None = None
    text: str = ""
    finish_reason: str | None = None
    tokens: int = 0
    accept_length: float | None = None
    seconds: float = 0.0  # Since the answer before, so that a resumed run's add up too.
    token_ids: list[int] = dataclasses.field(default_factory=list)


class Journal:
    """Goes on with the file if it was begun under the same settings. A later line prevails."""

    def __init__(self, file: Path, settings: dict[str, Any], restart: bool) -> None:
        self.file, self._settings = file, json.loads(json.dumps(settings))
        self.records: dict[tuple[str, int], Record] = {}
        with self._access():
            data = file.read_bytes() if file.exists() else b""
            if data.strip():
                self._read(data, restart)
            if restart or not data.strip():
                self.clear()
            elif not data.endswith(b"\n"):
                self._write("a", "")

    def clear(self) -> None:
        self.records.clear()
        self._write("w", json.dumps({"gsm8k": self._settings}))

    def add(self, record: Record) -> None:
        self.records[record.decoding, record.index] = record
        self._write("a", json.dumps(vars(record)))

    def missing(self, decoding: str, count: int) -> list[int]:
        """Those of the first `count` questions that were never asked, or that failed."""
        found = (self.records.get((decoding, index)) for index in range(count))
        return [index for index, record in enumerate(found) if record is None or record.error]

    def _read(self, data: bytes, restart: bool) -> None:
        try:
            head, *lines = data.decode("utf-8-sig").splitlines()
            theirs = dict(json.loads(head)["gsm8k"])
        except (ValueError, TypeError, KeyError):
            raise InputError("output", f"{self.file} exists, and isn't a file of answers") from None
        ours = self._settings
        changed = [k for k in {**ours, **theirs} if ours.get(k) != theirs.get(k)]
        if changed and not restart:
            problem = f"{self.file} holds answers with another {' and '.join(changed)}"
            raise InputError("output", f"{problem}; name another file, or pass --restart")
        for line in lines:
            with contextlib.suppress(ValueError, TypeError):  # Cut short, so it is asked again.
                record = Record(**json.loads(line))
                self.records[record.decoding, record.index] = record

    def _write(self, mode: str, line: str) -> None:
        with self._access():
            self.file.parent.mkdir(parents=True, exist_ok=True)
            with self.file.open(mode) as stream:
                stream.write(line + "\n")

    @contextlib.contextmanager
    def _access(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError("output", f"{self.file} can't be used: {error.strerror}") from error
