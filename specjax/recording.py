"""Stores finished answers as token ids, for `specjax train --answers`.

A recording is a folder of JSON Lines files, each with one writer that only appends, and a manifest
that names the vocabulary. A killed writer can leave no worse than half a last line.
"""

import contextlib
import datetime
import json
import logging
import os
import queue
import secrets
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from specjax.atomic import check_place, write_file
from specjax.engine.engine import Engine
from specjax.engine.outputs import Result
from specjax.errors import InputError
from specjax.files import read_json, writing
from specjax.loading.fingerprint import digest

logger = logging.getLogger(__name__)

MANIFEST = "recording.json"
_FILES = "answers-*.jsonl"
_FILE_BYTES = 2**26
_MOST_WAITING_TOKENS = 2**22
_IDS_AT_ONCE = 1024  # Formatting more would keep the GIL from the engine's thread for too long.
_RECOUNT_SECONDS = 5.0
_CLOSING_SECONDS = 5.0

type _Waiting = tuple[Sequence[int], Sequence[int], bool]


def _manifest(engine: Engine) -> dict[str, Any]:
    """Only the vocabulary: answers from other weights are still worth training on."""
    tokenizer = engine.tokenizer
    vocabulary = sorted(tokenizer.vocabulary.items()) if tokenizer else None
    return {"format": 1, "vocabulary": digest(vocabulary or engine.info.config.vocab_size)}


def is_recording(folder: Path) -> bool:
    return (folder / MANIFEST).exists()


def check_vocabulary(folder: Path, engine: Engine) -> None:
    """Refuses a recording of other token ids. A folder that isn't a recording yet passes."""
    if not is_recording(folder):
        return
    theirs = read_json(folder / MANIFEST)
    if theirs.get("format") != 1:
        raise InputError(str(folder / MANIFEST), "is damaged, or was written by a newer specjax")
    if theirs.get("vocabulary") != _manifest(engine)["vocabulary"]:
        raise InputError(str(folder), "holds token ids of another tokenizer; name another folder")


def check_folder(folder: Path) -> None:
    """Refuses a place that can't hold a recording. A full disk isn't one, since that may pass."""
    with writing(folder):
        check_place(folder.absolute() / MANIFEST)
    if (folder / "answers.json").exists():
        raise InputError(str(folder), "holds answers that specjax train made; name another folder")


def recorded(folder: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each record with its place. A server may still be adding to the folder."""
    damaged = []
    for file in sorted(folder.glob(_FILES)):
        try:
            lines = file.read_bytes().splitlines(keepends=True)
        except OSError as error:
            raise InputError(str(file), f"can't be read: {error.strerror}") from error
        for number, line in enumerate(lines, 1):
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                record = None
            if isinstance(record, dict):
                yield f"{file}, line {number}", record
            elif line.strip() and line.endswith(b"\n"):  # Else it is being written, or never was.
                damaged.append(f"{file}, line {number}")
    if damaged:
        logger.warning("Skipped %d damaged lines, the first at %s.", len(damaged), damaged[0])


def _array(ids: Sequence[int]) -> str:
    starts = range(0, len(ids), _IDS_AT_ONCE)
    return f"[{','.join([','.join(map(str, ids[i : i + _IDS_AT_ONCE])) for i in starts])}]"


def _line(prompt: Sequence[int], answer: Sequence[int], greedy: bool) -> bytes:
    ids = f'"input_ids":{_array(prompt)},"output_ids":{_array(answer)}'
    return f'{{{ids},"greedy":{json.dumps(greedy)}}}\n'.encode()


def _append(file: Path, line: bytes) -> int:
    """Adds all of the line or none, and returns the file's size. Only its owner may read it."""
    descriptor = os.open(file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    try:
        before = os.fstat(descriptor).st_size
        written = 0
        try:
            while written < len(line):
                written += os.write(descriptor, line[written:])
        except OSError:
            with contextlib.suppress(OSError):
                os.ftruncate(descriptor, before)
            raise
        return before + written
    finally:
        os.close(descriptor)


class AnswerRecorder:
    """Writes on a thread of its own. What the disk can't take in time is dropped, and counted."""

    def __init__(self, folder: Path, engine: Engine, max_bytes: int) -> None:
        check_folder(folder)
        check_vocabulary(folder, engine)
        logger.info("Recording all prompts and answers in %s.", folder)
        self.stored = 0
        self.dropped = 0
        self._folder = folder
        self._manifest = json.dumps(_manifest(engine)).encode()
        self._max_bytes = max_bytes
        self._file = self._new_file()
        self._bytes = 0
        self._counted_at: float | None = None
        self._problem: str | None = None
        self._lock = threading.Lock()  # For the counts. It is never held across a write.
        self._waiting_tokens = 0
        self._queue = queue.SimpleQueue[_Waiting | None]()
        self._thread = threading.Thread(target=self._run, name="specjax-recorder", daemon=True)
        self._thread.start()

    def add(self, prompt: Sequence[int], result: Result, greedy: bool) -> None:
        """Returns at once. Answers that were aborted, or have nothing to draft, aren't kept."""
        if result.finish_reason == "abort" or len(result.token_ids) < 2:
            return
        with self._lock:
            if self._waiting_tokens > _MOST_WAITING_TOKENS:
                self.dropped += 1
                return
            self._waiting_tokens += len(prompt) + len(result.token_ids)
        self._queue.put((prompt, result.token_ids, greedy))

    def close(self) -> None:
        """Writes what is waiting, unless the disk hangs."""
        self._queue.put(None)
        self._thread.join(_CLOSING_SECONDS)

    def _run(self) -> None:
        with contextlib.suppress(OSError, InputError):  # The first answer tries again, and reports.
            self._begin()
        while waiting := self._queue.get():
            prompt, answer, _ = waiting
            try:
                self._write(_line(*waiting))
                problem = None
            except (OSError, InputError) as error:
                problem = str(error)
            with self._lock:
                self._waiting_tokens -= len(prompt) + len(answer)
                if problem:
                    self.dropped += 1
                else:
                    self.stored += 1
            if problem and problem != self._problem:
                logger.warning("Answers aren't recorded while this lasts: %s.", problem)
                self._problem = problem

    def _new_file(self) -> Path:
        """Names sort by time, and several servers can share the folder."""
        now = datetime.datetime.now(datetime.UTC)
        return self._folder / _FILES.replace("*", f"{now:%Y%m%d-%H%M%S}-{secrets.token_hex(4)}")

    def _begin(self) -> None:
        if not is_recording(self._folder):
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            write_file(self._folder / MANIFEST, self._manifest)
            self._counted_at = None

    def _write(self, line: bytes) -> None:
        """Holds no file open, so the folder may be moved or emptied at any time."""
        self._begin()
        if self._counted_at is None or time.monotonic() - self._counted_at >= _RECOUNT_SECONDS:
            self._bytes = sum(file.stat().st_size for file in self._folder.glob(_FILES))
            self._counted_at = time.monotonic()
        if self._bytes + len(line) > self._max_bytes:
            raise InputError(str(self._folder), f"has reached its limit of {self._max_bytes} bytes")
        if _append(self._file, line) >= _FILE_BYTES:
            self._file = self._new_file()
            self._problem = None  # So a disk that fills again is reported again.
        self._bytes += len(line)
