"""Checks that speculation doesn't change the output.

Compares plain decoding with the chosen drafter, and with one that replays the plain output along
a tree's later branches, greedy and seeded.
"""

import argparse
import dataclasses
from collections.abc import Sequence
from typing import Any

from specjax import Engine, Result, SamplingParams, commands
from specjax.engine.output import accept_length
from specjax.eval import prompts as default_prompts
from specjax.eval.compare import Difference, first_difference, tolerance
from specjax.eval.replay import ReplayDrafter
from specjax.eval.report import Report, engine_facts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    own = parser.add_mutually_exclusive_group()
    own.add_argument("--prompt", action="append", help="may be repeated")
    default_prompts.add_file_flag(own, "default: built-in ones")
    parser.add_argument("--num-prompts", type=int, help="default: all in the files, or 4 built in")
    commands.add_sampling_flags(parser, max_new_tokens=64, temperature=0.8, seed=0)
    commands.add_engine_flags(parser)


def _row(results: Sequence[Result], differences: Sequence[Difference | None]) -> dict[str, Any]:
    found = [{"prompt": i, **dataclasses.asdict(d)} for i, d in enumerate(differences) if d]
    return {
        "tokens": sum(len(result.token_ids) for result in results),
        "accept_length": accept_length(results),
        "same": len(results) - len(found),
        "near_ties": sum(d["near_tie"] for d in found),
        "different": sum(not d["near_tie"] for d in found),
        "differences": found,
    }


def _notes(rows: Sequence[dict[str, Any]], allowed: float) -> list[str]:
    notes = []
    for kind, near_tie in (("Flip at a near tie", True), ("FIRST DIFFERENCE", False)):
        found = [(row, d) for row in rows for d in row["differences"] if d["near_tie"] == near_tie]
        for row, d in found[:1]:
            where = f"{row['drafter']}, {row['mode']}, prompt {d['prompt']}, token {d['position']}"
            notes.append(f"{kind}: {where}: {d['description']}.")
    if min(row["accept_length"] for row in rows[-2:]) < 3:
        notes.append(
            "A weak check: the replayed paths were short, so answers were brief or forced."
        )
    rounding = f"These kernels are exact up to rounding: logprobs were compared within {allowed}."
    return [*notes, rounding if allowed else "Tokens and logprobs were compared bit for bit."]


def measure(args: argparse.Namespace) -> Report:
    base = dataclasses.replace(commands.sampling_params(args), logprobs=True)
    read = default_prompts.spread(default_prompts.read_files(args), args.num_prompts)
    count = len(args.prompt or read) or args.num_prompts or 4
    params: list[SamplingParams] = [
        dataclasses.replace(base, temperature=base.temperature * (i >= count), seed=args.seed + i)
        for i in range(2 * count)
    ]
    with Engine(**commands.engine_options(args)) as engine:
        given = [default_prompts.encode(engine, text) for text in args.prompt or ()]
        given += [default_prompts.from_file(engine, prompt) for prompt in read]
        prompts = 2 * (given or default_prompts.built_in(engine, count))
        runs = {type(engine.drafter).__name__: engine.generate(prompts, params)}
    with engine.sibling(speculative_algorithm="NONE") as other:
        plain = other.generate(prompts, params)
    with engine.sibling(drafter=ReplayDrafter(plain), force_single_token_verify=False) as other:
        runs["ReplayDrafter"] = other.generate(prompts, params)

    allowed, rows = tolerance(engine.model), []
    for name, results in runs.items():
        runs_of_each = zip(prompts, params, plain, results, strict=True)
        differences = [first_difference(engine.model, *each) for each in runs_of_each]
        for mode, part in (("greedy", slice(count)), ("seeded", slice(count, None))):
            rows.append({"drafter": name, "mode": mode} | _row(results[part], differences[part]))
    failed = any(row["different"] for row in rows)
    return Report(
        headings={
            "drafter": "Drafter",
            "mode": "Sampling",
            "tokens": "Tokens",
            "accept_length": "Acc Length",
            "same": "Same",
            "near_ties": "Near ties",
            "different": "Different",
        },
        rows=rows,
        notes=_notes(rows, allowed),
        facts=engine_facts(engine) | {"tolerance": allowed, "passed": not failed},
        failed=failed,
    )
