"""The prompts that commands use when given none."""

from collections.abc import Sequence

import numpy as np

from specjax import Engine
from specjax.commands import as_prompt
from specjax.engine.prompts import Prompt, token_ids

EDITING = '''Rename the variable `xs` to `values` in this code, and show the whole result.

def summary(xs):
    """Returns the smallest, the largest and the mean of a list of numbers."""
    if not xs:
        raise ValueError("summary needs at least one number")
    smallest = min(xs)
    largest = max(xs)
    mean = sum(xs) / len(xs)
    return {"smallest": smallest, "largest": largest, "mean": mean}'''

VARIED = (
    EDITING,
    "Why is the sky blue?",
    "Write a short story about a lighthouse keeper who collects maps.",
    "A crate holds 24 jars. How many jars are in 7 crates, if 5 of them break? Show your steps.",
    "List the days of the week in English, French and Japanese.",
    "Write a Python function that checks whether a word is a palindrome.",
    "Correct the spelling: The commitee recieved the report on Wendesday and will publish it soon.",
    "Give me three tips for baking bread at home.",
)


def random_prompts(engine: Engine, lengths: Sequence[int]) -> list[Prompt]:
    generator = np.random.default_rng(0)
    return [generator.integers(engine.model.config.token_count, size=n).tolist() for n in lengths]


def built_in(engine: Engine, count: int) -> list[Prompt]:
    """Those of `VARIED` that fit, over and over. Failing that, random ids of varied lengths."""
    if engine.tokenizer:
        encoded = [token_ids(as_prompt(engine, text), engine.tokenizer) for text in VARIED]
        if fitting := [ids for ids in encoded if len(ids) <= engine.context_length // 2]:
            return [fitting[i % len(fitting)] for i in range(count)]
    longest = min(300, engine.context_length // 2)
    return random_prompts(engine, [1 + (50 + 37 * i) % longest for i in range(count)])
