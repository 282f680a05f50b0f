"""Times a plain step and a speculative round through the engine.

Rounds are forced to commit one token, so the ratio is the accept length at which speculation
breaks even. The floor is the bytes that a plain step must read, at the measured read rate.
"""

import argparse
import dataclasses
import itertools
import statistics
import time
from collections.abc import Iterator, Sequence

import numpy as np

from specjax import Engine, InputError, SamplingParams, commands
from specjax.errors import check_int
from specjax.eval import floor, prompts
from specjax.eval.report import Report, engine_facts

_WARM_ROUNDS = 24


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--context", type=int, default=1024, help="tokens in each prompt")
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=64, help="how many to time")
    prompts.add_file_flag(parser, "joined and repeated to fill --context; default: random ids")
    commands.add_sampling_flags(parser, temperature=0.0, seed=0)
    commands.add_engine_flags(parser)


def mean_gap(times: Sequence[float]) -> float:
    """The slope of a fitted line, since the rounds of one launch arrive together."""
    return statistics.linear_regression(range(len(times)), times).slope


def seconds_a_round(
    engine: Engine,
    context: int,
    batch: int,
    rounds: int,
    params: SamplingParams,
    text: Sequence[int] = (),
) -> float:
    """The mean time between a request's deltas while the whole batch is decoding."""
    given = (
        np.resize(text, (batch, context)).tolist()
        if text
        else prompts.random_prompts(engine, [context] * batch)
    )
    with engine.stream(given, params) as stream:

        def arrivals() -> Iterator[float]:
            for delta in stream:
                if delta.result:
                    problem = f"{batch} requests of {context} tokens ran out of room, or stopped"
                    raise InputError("context", f"{problem}, before {rounds} rounds were timed")
                if delta.index == batch - 1:  # The last to start.
                    yield time.perf_counter()

        times = list(itertools.islice(arrivals(), _WARM_ROUNDS, _WARM_ROUNDS + rounds + 1))
        if engine.stats().preemptions:
            raise InputError("batch_size", f"{batch} requests don't fit in the KV cache together")
    return mean_gap(times)


def measure(args: argparse.Namespace) -> Report:
    context, batch, rounds = (
        check_int(n, getattr(args, n), 1) for n in ("context", "batch_size", "rounds")
    )
    params = dataclasses.replace(
        commands.sampling_params(args), max_new_tokens=None, ignore_eos=True
    )
    options = commands.engine_options(args, max_running_requests=batch)
    options["force_single_token_verify"] = True
    check_int("max_running_requests", options["max_running_requests"], batch)
    read = prompts.read_files(args)
    rate = floor.read_rate()
    with Engine(**options) as engine:
        text = [token for prompt in read for token in prompts.from_file(engine, prompt)]
        speculative = seconds_a_round(engine, context, batch, rounds, params, text)
    with engine.sibling(speculative_algorithm="NONE") as other:
        plain = seconds_a_round(other, context, batch, rounds, params, text)

    least = floor.step_bytes(engine.model, batch * context) / rate
    row = {
        "context": context,
        "batch_size": batch,
        "plain_ms": plain * 1e3,
        "round_ms": speculative * 1e3,
        "ratio": speculative / plain,
        "floor_ms": least * 1e3,
        "share_of_floor": least / plain,
    }
    drafter = f"{type(engine.drafter).__name__}, {engine.drafter.num_nodes} nodes"
    return Report(
        headings={
            "context": "Context",
            "batch_size": "Batch",
            "plain_ms": "Plain step (ms)",
            "round_ms": "Forced round (ms)",
            "ratio": "Break-even accept length",
            "floor_ms": "Floor (ms)",
            "share_of_floor": "Share of floor",
        },
        rows=[row],
        notes=[f"Rounds: {drafter}. Memory reads at {rate / 1e9:.0f} GB/s."],
        facts=engine_facts(engine) | {"read_gb_per_s": rate / 1e9},
    )
