"""The questions, the prompts that they make, and the number in an answer."""

import dataclasses
import hashlib
import http.client
import logging
import os
import re
import urllib.request
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path

from specjax import InputError
from specjax.engine.compiling import cache_folder
from specjax.engine.prompts import Prompt
from specjax.eval.targets import Completion
from specjax.loading.prompt_file import read_records

logger = logging.getLogger(__name__)

URL = "https://raw.githubusercontent.com/openai/grade-school-math/master/grade_school_math/data"
SHA256 = {
    "test": "3730d312f6e3440559ace48831e51066acaca737f6eabec99bccb9e4b3c39d14",
    "train": "17f347dc51477c50d4efb83959dbb7c56297aba886e5544ee2aaed3024813465",
}
STOPS = ("Question", "Assistant:")  # A completion would go on to invent the next problem.

# A hyphen after a word or a bracket is a dash or a subtraction, not a sign.
_NUMBER = re.compile(r"(?:(?<![\w)])-)?\$?(?:\d+(?:,\d{3}(?!\d))*(?:\.\d+)?|(?<![\w.])\.\d+)")
# "#### 2. Add them up" is a heading in Markdown, not an answer.
_MARK = re.compile(r"####[ \t]*(?!\d+[.):][ \t]+\S)(?=\\?-?\$?\.?\d)|\\boxed\{")


@dataclasses.dataclass(frozen=True)
class Problem:
    question: str
    solution: str
    number: str


def number_in(text: str) -> str | None:
    """The number after the last `####` or `\\boxed`, or else the last of all, in its plain form."""
    text = text.replace("\N{MINUS SIGN}", "-").replace("{,}", ",").replace("\\$", "$")
    lines = (after.partition("\n")[0] for after in _MARK.split(text)[1:])
    marked = [found for line in lines if (found := _NUMBER.findall(line))]
    if not (numbers := marked[-1][:1] if marked else _NUMBER.findall(text)):
        return None
    plain = f"{Decimal(re.sub('[$,]', '', numbers[-1])):f}"
    plain = plain.rstrip("0").rstrip(".") if "." in plain else plain
    return "0" if plain == "-0" else plain


def _download(split: str) -> Path:
    file, url = cache_folder() / "gsm8k" / f"{split}.jsonl", f"{URL}/{split}.jsonl"
    advice = "pass a folder that holds test.jsonl and train.jsonl"
    try:
        if file.is_file() and hashlib.sha256(file.read_bytes()).hexdigest() == SHA256[split]:
            return file
        logger.info("Downloading %s to %s.", url, file.parent)
        with urllib.request.urlopen(url, timeout=60) as response:
            data = response.read()
        if hashlib.sha256(data).hexdigest() != SHA256[split]:
            raise InputError("data_path", f"{url} sent something other than GSM8K; {advice}")
        file.parent.mkdir(parents=True, exist_ok=True)
        partial = file.with_suffix(f".{os.getpid()}.partial")
        partial.write_bytes(data)
        return partial.replace(file)
    except (OSError, http.client.HTTPException) as error:
        raise InputError("data_path", f"{url} can't be downloaded: {error}; {advice}") from error


def _locate(data_path: str | None, split: str) -> Path:
    if data_path is None:
        return _download(split)
    given = Path(data_path).expanduser()
    if not given.exists():
        raise InputError("data_path", f"{given} doesn't exist")
    if split == "test" and not given.is_dir():
        return given
    file = (given if given.is_dir() else given.parent) / f"{split}.jsonl"
    if not file.exists():
        use = "the questions come" if split == "test" else "unless --num-shots is 0, shots come"
        raise InputError("data_path", f"there is no {file}, and {use} from it")
    return file


def read(data_path: str | None, split: str) -> list[Problem]:
    """`data_path` is a folder with both splits, or the test file with train.jsonl beside it."""
    file, problems = _locate(data_path, split), []
    for place, fields in read_records(file):
        question, solution = fields.get("question"), str(fields.get("answer", ""))
        if not isinstance(question, str) or (number := number_in(solution)) is None:
            raise InputError(place, "needs a question, and an answer that ends in a number")
        problems.append(Problem(question.strip(), solution.strip(), number))
    if not problems:
        raise InputError(str(file), "has no questions")
    return problems


def prompt(shots: Sequence[Problem], question: str, chat: bool) -> Prompt:
    """In a chat, each shot is an earlier exchange."""
    if not chat:
        solved = "".join(f"Question: {x.question}\nAnswer: {x.solution}\n\n" for x in shots)
        return Completion(f"{solved}Question: {question}\nAnswer:")
    texts = [*(text for x in shots for text in (x.question, x.solution)), question]
    return [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(texts)]
