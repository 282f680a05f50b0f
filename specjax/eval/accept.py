"""Measures accept length, acceptance by depth and speed-up, for each category of prompts.

A prompt without a category goes by its file's name. Times include prefill, and not compilation.
"""

import argparse
import dataclasses
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from specjax import Engine, EngineError, Result, SamplingParams, commands
from specjax.engine.output import accept_length
from specjax.errors import check_int
from specjax.eval import plot, prompts
from specjax.eval.compare import first_difference
from specjax.eval.report import Report, engine_facts
from specjax.loading.prompt_file import FilePrompt, read_prompts
from specjax.progress import track

_DEPTHS_SHOWN = 8

type _Group = tuple[str, str | None]  # A file, and a category in it.


@dataclasses.dataclass(frozen=True)
class _Run:
    results: list[Result]
    seconds: float
    rounds_by_length: Counter[int]
    rounds_by_width: Counter[int]  # Empty at a fixed width.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    prompts.add_file_flag(parser, "default: a few built-in ones")
    parser.add_argument("--num-prompts", type=int, help="from each file, evenly spaced")
    parser.add_argument("--concurrency", type=int, default=1, help="within a category")
    parser.add_argument("--plot", metavar="FILE", help="save a chart, as .png, .svg or .pdf")
    commands.add_sampling_flags(parser, max_new_tokens=256, temperature=0.0, seed=0)
    commands.add_engine_flags(parser)


def _groups(args: argparse.Namespace) -> dict[_Group, list[FilePrompt]]:
    files = list(dict.fromkeys(args.prompts or ()))
    stems, groups = [Path(file).stem for file in files], defaultdict(list)
    for file, stem in zip(files, stems, strict=True):
        for prompt in prompts.spread(read_prompts(file), args.num_prompts):
            groups[stem if stems.count(stem) == 1 else file, prompt.category].append(prompt)
    return groups


def _run(
    engine: Engine, groups: dict[_Group, list[list[int]]], params: SamplingParams, what: str
) -> dict[_Group, _Run]:
    # One short answer for each size of prompt compiles, and pays the device's one-time costs.
    sizes = {len(ids).bit_length(): ids for group in groups.values() for ids in group}
    brief = dataclasses.replace(params, max_new_tokens=4, min_new_tokens=0)
    if engine.max_running_requests > 1:
        engine.warm_up()
    engine.generate(list(sizes.values()), brief)
    runs = {}
    for group, ids in track(groups.items(), len(groups), what):
        engine.flush_cache()
        seeds = [(params.seed or 0) + i for i in range(len(ids))]
        each = [dataclasses.replace(params, seed=seed) for seed in seeds]
        before, start = engine.stats(), time.perf_counter()
        results = engine.generate(ids, each)
        seconds, after = time.perf_counter() - start, engine.stats()
        for result in results:
            if result.error:
                raise EngineError(result.error)
        runs[group] = _Run(
            results,
            seconds - after.compile_seconds + before.compile_seconds,
            Counter(after.rounds_by_length) - Counter(before.rounds_by_length),
            Counter(after.rounds_by_width) - Counter(before.rounds_by_width),
        )
    return runs


def _row(name: str, speculative: Sequence[_Run], plain: Sequence[_Run]) -> dict[str, Any]:
    def tokens(runs: Sequence[_Run]) -> int:
        return sum(len(result.token_ids) for run in runs for result in run.results)

    results = [result for run in speculative for result in run.results]
    speed, plain_speed = (tokens(x) / sum(run.seconds for run in x) for x in (speculative, plain))
    rounds = sum((run.rounds_by_length for run in speculative), Counter[int]())
    reached = [
        sum(count for length, count in rounds.items() if length > depth)
        for depth in range(max(rounds, default=0))
    ]
    by_depth = [count / reached[0] for count in reached[1:]]
    return {
        "category": name,
        "prompts": len(results),
        "tokens": tokens(speculative),
        "accept_length": accept_length(results),
        "plain_tokens_per_s": plain_speed,
        "tokens_per_s": speed,
        "speed_up": speed / plain_speed,
        "acceptance_by_depth": by_depth,
        "rounds_by_width": dict(_widths(speculative)),
    }


def _widths(runs: Iterable[_Run]) -> Counter[int]:
    return sum((run.rounds_by_width for run in runs), Counter[int]())


def _width_note(nodes: int, widths: Counter[int]) -> str:
    if not widths:
        return f"Up to {nodes} nodes a round."
    shares = (f"{w} in {n / widths.total():.0%}" for w, n in sorted(widths.items(), reverse=True))
    return (
        f"Nodes a round: {', '.join(shares)} of rounds. The accept length counts them all; "
        "for the drafter's own, pass --disable-adaptive-width."
    )


def _rows(speculative: dict[_Group, _Run], plain: dict[_Group, _Run]) -> list[dict[str, Any]]:
    """Each file's categories, and then the file as a whole."""
    rows = []
    for file in dict.fromkeys(file for file, _ in plain):
        own = [group for group in plain if group[0] == file]
        parts = {f"{file}/{group[1] or 'other'}": [group] for group in own}
        for name, groups in ((parts if any(c for _, c in own) else {}) | {file: own}).items():
            rows.append(_row(name, [speculative[g] for g in groups], [plain[g] for g in groups]))
    return rows


def measure(args: argparse.Namespace) -> Report:
    params, concurrency = commands.sampling_params(args), args.concurrency
    check_int("concurrency", concurrency, 1)
    if args.plot:
        plot.check(args.plot)
    given = _groups(args)
    with Engine(**commands.engine_options(args, max_running_requests=concurrency)) as engine:
        groups = {key: [prompts.from_file(engine, x) for x in own] for key, own in given.items()}
        if not groups:
            count = len(prompts.VARIED) if args.num_prompts is None else args.num_prompts
            groups["built-in", None] = prompts.built_in(engine, check_int("num_prompts", count, 1))
        speculative = _run(engine, groups, params, "Speculative decoding")
    with engine.sibling(speculative_algorithm="NONE") as other:
        plain = _run(other, groups, params, "Plain decoding")

    differences: list[dict[str, Any]] = []
    for group, ids in groups.items():
        for i, pair in enumerate(
            zip(plain[group].results, speculative[group].results, strict=True)
        ):
            if found := first_difference(engine.model, ids[i], params, *pair):
                place = given[group][i].place if given else f"prompt {i}"
                differences.append({"prompt": place} | dataclasses.asdict(found))
    faults = [found for found in differences if not found["near_tie"]]
    verdict = f"no, rounding flipped a near tie in {len(differences)}" if differences else "yes"
    if faults:
        verdict = "no, a fault: {prompt}, token {position}: {description}".format(**faults[0])

    rows = _rows(speculative, plain)
    for row in () if args.json else rows:
        shares = row["acceptance_by_depth"][:_DEPTHS_SHOWN]
        row["depths"] = " ".join(f"{100 * share:.0f}" for share in shares)
    return Report(
        headings={
            "category": "Category",
            "prompts": "Prompts",
            "accept_length": "Acc Length",
            "plain_tokens_per_s": "Plain (token/s)",
            "tokens_per_s": "Speculative",
            "speed_up": "Speed-up",
            "depths": "% accepted at depth 1, 2, ...",
        },
        rows=rows,
        notes=[
            _width_note(engine.drafter.num_nodes, _widths(speculative.values())),
            f"Outputs identical: {verdict}.",
        ],
        facts=engine_facts(engine) | {"identical": not differences, "differences": differences},
        failed=bool(faults),
    )


def afterwards(args: argparse.Namespace, report: Report) -> None:
    """Runs once the figures are printed, so that a chart that fails can't lose them."""
    if args.plot:
        plot.save(args.plot, report.rows)
