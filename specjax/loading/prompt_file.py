"""Reads prompts from plain text, JSON, JSON Lines or CSV, as people really save them."""

import csv
import dataclasses
import io
import json
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from specjax.errors import InputError
from specjax.loading import chat

logger = logging.getLogger(__name__)

_KEYS = ("messages", "conversations", "turns", "prompt", "question", "instruction", "text")
_LISTED_KEYS = ", ".join(_KEYS)
_JSON = (".json", ".jsonl", ".ndjson")
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_COLUMN_NAME = re.compile(r"([^\W\d][\w.#-]*( [\w.#-]+){0,2})?")
_SPACE = re.compile(r"[\s\ufeff]*")  # Joining files leaves their byte-order marks inside.

type _Entries = Iterator[tuple[str, Any]]  # Where in the file, and what stands there.


@dataclasses.dataclass(frozen=True)
class FilePrompt:
    content: str | list[dict[str, Any]]  # Text, or a conversation that awaits the assistant.
    category: str | None
    place: str = dataclasses.field(compare=False)  # Such as "prompts.csv, line 3".


def _text(file: Path) -> str:
    try:
        data = file.read_bytes()
    except OSError as error:
        raise InputError(str(file), f"can't be read: {error.strerror}") from error
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        text = data.decode("cp1252", "replace")
        partly_unicode = encoding != "utf-8" or not data.decode(errors="ignore").isascii()
        if partly_unicode or "\ufffd" in text or "\0" in text:
            line = data[: error.start].decode(encoding, "ignore").count("\n") + 1
            raise InputError(f"{file}, line {line}", "is not Unicode text") from error
        logger.warning("%s is not Unicode, so it is read as Windows-1252.", file)
    if "\0" in text:
        raise InputError(str(file), "is not a text file")
    return re.sub("\r*\n|\r", "\n", text).removesuffix("\x1a")


def _json_values(file: Path, text: str) -> _Entries:
    """One value or many, whether or not each keeps to a line."""
    decoder, line, counted, end = json.JSONDecoder(), 1, 0, 0
    while (space := _SPACE.match(text, end)) and (start := space.end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # A line that was cut short shows its fault only on the next.
            spread = text[start:].split("\n", 1)[0].strip() in ("{", "[") or (
                line == 1 and file.suffix.lower() == ".json" and text[start] == "["
            )
            place = f"{file}, line {error.lineno if spread else line}"
            raise InputError(place, f"is not valid JSON: {error.msg}") from error
        except (ValueError, RecursionError) as error:
            raise InputError(f"{file}, line {line}", f"is not valid JSON: {error}") from error
        yield f"{file}, line {line}", value


def _rows(file: Path, whole: dict[str, Any]) -> list[dict[str, Any]] | None:
    """From columns, as in {"question": [...], "answer": [...]}. None if this is one record."""
    fields = _fields(whole)
    key = next(key for key in _KEYS if key in fields)
    first = fields[key][0] if isinstance(fields[key], list) and fields[key] else None
    if not isinstance(first, list if key in _KEYS[:3] else str | list):
        return None
    count = len(fields[key])
    columns = {name: x if isinstance(x, list) else [x] * count for name, x in fields.items()}
    for name in ("category", "input", "answer"):
        if len(columns.get(name, fields[key])) != count:
            raise InputError(str(file), f"has {count} of {key} but {len(columns[name])} of {name}")
    columns = {name: x for name, x in columns.items() if len(x) == count}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _json_entries(file: Path, text: str) -> _Entries:
    values = list(_json_values(file, text))
    whole = values[0][1] if len(values) == 1 else None
    if isinstance(whole, dict) and not _fields(whole).keys() & _KEYS:  # As in {"prompts": [...]}.
        lists = [value for value in whole.values() if isinstance(value, list)]
        whole = lists[0] if len(lists) == 1 else None
    elif isinstance(whole, dict) and file.suffix.lower() not in _JSON[1:]:
        whole = _rows(file, whole)
    if isinstance(whole, list) and not (whole and _is_message(whole[0])):
        values = [(f"{file}, entry {i}", value) for i, value in enumerate(whole, 1)]
    yield from values


def _names(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip().lower() for cell in cells]


def _header(lines: list[str]) -> tuple[int, str, list[str]] | None:
    """The line that names the columns, which may follow a title; its delimiter; and the names."""
    for number, line in enumerate(lines[:50]):
        for delimiter in sorted(",;\t|", key=line.count, reverse=True):
            if not set(names := _names(line, delimiter)) & set(_KEYS):
                continue
            # Under a line as full as itself it may be data, with a cell that reads "question".
            filled = (sum(map(bool, _names(x, delimiter))) for x in lines[:number])
            in_a_table = max(filled, default=0) >= max(2, sum(map(bool, names)))
            if not in_a_table or all(map(_COLUMN_NAME.fullmatch, names)):
                # In a single column, an unquoted comma is part of the prompt.
                return number, delimiter if len(names) > 1 else "\0", names
    return None


def _unpadded(lines: list[str]) -> Iterator[str]:
    """The strict reader takes spaces after a closing quote for a fault."""
    quotes = 0
    for line in lines:
        quotes += line.count('"')
        yield line if quotes % 2 else line.rstrip(" \n") + "\n"


def _csv_entries(file: Path, text: str) -> _Entries:
    lines = io.StringIO(text).readlines()
    if not (header := _header(lines)):
        raise InputError(str(file), f"needs a header with one of these columns: {_LISTED_KEYS}")
    above, delimiter, names = header
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    rows = csv.reader(
        _unpadded(lines[above:]), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    while True:
        place = f"{file}, line {above + rows.line_num + 1}"
        try:
            cells = [cell.strip() for cell in next(rows)]
        except StopIteration:
            return
        except csv.Error as error:
            raise InputError(place, f"has a stray or unclosed quote: {error}") from error
        if any(cells[len(names) :]):
            problem = f"has {len(cells)} cells under {len(names)} columns"
            raise InputError(place, f"{problem}; quote a prompt that holds {delimiter!r}")
        if any(cells) and [cell.lower() for cell in cells] != names:
            record = dict(zip(names, cells, strict=False))
            yield place, {name: _cell(name, cell) for name, cell in record.items()}


def _cell(name: str, cell: str) -> Any:
    """A spreadsheet holds a list as JSON."""
    try:
        return json.loads(cell) if name in _KEYS[:3] and cell.startswith("[") else cell
    except (ValueError, RecursionError):
        return {}  # Refused as no prompt, with its line.


def _guess_suffix(line: str) -> str:
    """From the first line. Prose may start with a bracket too, or have "text" between commas."""
    if line in ("[", "{") or re.fullmatch(r'\{\s*".*|\[\s*[\[{"].*[\],}]', line):
        return ".json"
    if not (header := _header([line])):
        return ".txt"
    _, delimiter, names = header
    prose = f"{delimiter} " in line and not all(re.fullmatch(r"[\w.#-]*", x) for x in names)
    return ".txt" if prose else ".csv"


def _entries(file: Path, text: str) -> _Entries:
    suffix, lines = file.suffix.lower(), text.split("\n")
    if suffix not in (*_JSON, ".csv", ".tsv"):
        suffix = _guess_suffix(text.lstrip().partition("\n")[0].strip())
    if suffix in _JSON:
        return _json_entries(file, text)
    if suffix != ".txt":
        return _csv_entries(file, text)
    stripped = (line.lstrip("\ufeff").strip() for line in lines)
    return ((f"{file}, line {i}", line) for i, line in enumerate(stripped, 1) if line)


def _fields(record: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in record.items() if value not in (None, "")}


def _is_message(value: object) -> bool:
    keys = {key.strip().lower() for key in value} if isinstance(value, dict) else set()
    return keys >= {"role", "content"} or keys >= {"from", "value"}


def _conversation(place: str, given: list[Any]) -> list[dict[str, Any]]:
    """The messages before the assistant's last answer."""
    messages = []
    for message in given:
        fields = _fields(message) if isinstance(message, dict) else {}
        role, content = fields.pop("from", None), fields.pop("value", "")
        fields = {"role": role, "content": content} | fields
        if isinstance(role := fields["role"], str):
            fields["role"] = _ROLES.get(role.strip().lower(), role.strip().lower())
        try:
            messages.append(chat.plain(fields))
        except InputError as error:
            raise InputError(place, error.args[1]) from error
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not any(message["role"] == "user" for message in messages):
        raise InputError(place, "has no message from the user")
    return messages


def _prompt(place: str, entry: Any) -> FilePrompt:
    fields = _fields(entry) if isinstance(entry, dict) else {"prompt": entry}
    key = next((key for key in _KEYS if fields.get(key, []) != []), None)
    if key is None:
        raise InputError(place, f"has no prompt under any of: {_LISTED_KEYS}")
    content = fields[key]
    if isinstance(content, list):  # Later turns would need the answers before them.
        content = content[0] if isinstance(content[0], str) else _conversation(place, content)
    elif not isinstance(content, str):
        raise InputError(place, f"{key} must be text or a list of messages")
    if isinstance(content, str) and not content.strip():
        raise InputError(place, f"{key} is empty")
    if key == "instruction" and isinstance(content, str) and "input" in fields:
        content += f"\n\n{fields['input']}"
    return FilePrompt(content, str(fields.get("category", "")).strip() or None, place)


def read_records(file: Path) -> list[tuple[str, dict[str, Any]]]:
    """Where each record stands, and its fields under lower-case names."""
    entries = _entries(file, _text(file))
    return [(place, _fields(x) if isinstance(x, dict) else {}) for place, x in entries]


def read_prompts(path: str | os.PathLike[str]) -> list[FilePrompt]:
    """Every prompt in a file. docs/training.md describes the formats."""
    file = Path(path).expanduser()
    prompts = [_prompt(place, entry) for place, entry in _entries(file, _text(file))]
    if not prompts:
        raise InputError(str(file), "has no prompts")
    return prompts
