"""GSM8K in full: plain against speculative decoding, and both beside the card and transformers.

    python -m benchmarks.gsm8k --output DIR [--torch-python PYTHON] [engine flags]

8-shot runs are in bfloat16, and in FP8 with the FP8 cache. 5-shot runs are in bfloat16, as text and
as a chat, since a model's card may have used either. With --torch-python, an interpreter that has
PyTorch and transformers, those answer the 5-shot prompts too. Repeat the command to resume.

The width is fixed and the shapes are few, so each of the four engines compiles nine steps at most.
"""

import argparse
import asyncio
import json
import subprocess
import sys
from pathlib import Path

from specjax import Engine, SamplingParams, commands
from specjax.eval import targets
from specjax.eval.gsm8k import data
from specjax.eval.gsm8k.journal import Journal, Record
from specjax.eval.gsm8k.scoring import Exam, sit, summary
from specjax.eval.report import Report, engine_facts, show
from specjax.loading.source import locate

CARDS = {"SmolLM2-1.7B-Instruct": 48.2, "SmolLM2-360M-Instruct": 7.43}  # 5-shot, in percent.
SETUPS = {"bf16": {}, "fp8": {"quantization": "fp8", "kv_cache_dtype": "fp8_e4m3"}}
USUAL = {
    "dtype": "bfloat16",
    "context_length": 4096,
    "max_running_requests": 32,
    "chunked_prefill_size": 256,
}
HEADINGS = {
    "run": "Run",
    "percent": "Accuracy, %",
    "percents": "95% interval",
    "differ": "Answers that differ",
    "failed": "Failed",
    "accept_length": "Acc Length",
    "tokens_per_s": "Tokens/s",
}


def by_transformers(args: argparse.Namespace, name: str, exam: Exam, stamp: dict) -> list[Record]:
    """In a process of its own."""
    count, params = len(exam.problems), exam.params(0)
    journal = Journal(args.output / f"transformers, {name}.jsonl", stamp, restart=False)
    if missing := journal.missing("transformers", count):
        job = {
            "model": str(locate(args.model_path, weights=True)),
            "prompts": [exam.prompt(index) for index in missing],
            "stop": params.stop,
            "max_new_tokens": params.max_new_tokens,
        }
        command = args.torch_python, Path(__file__).with_name("transformers_answers.py")
        done = subprocess.run(
            command, input=json.dumps(job), stdout=subprocess.PIPE, text=True, check=True
        )
        for index, text in zip(missing, json.loads(done.stdout), strict=True):
            ours, right = data.number_in(text), exam.problems[index].number
            found = {"expected": right, "predicted": ours, "correct": ours == right, "text": text}
            journal.add(Record(decoding="transformers", index=index, **found))
    return [journal.records["transformers", index] for index in range(count)]


def row_of(name: str, records: list[Record], like: list[Record] | None) -> dict:
    row = {"run": name} | summary(records)
    row["tokens_per_s"] = row["tokens_per_s"] or None
    if row["answered"]:
        row["percent"] = 100 * row["accuracy"]
        row["percents"] = "{:.1%} to {:.1%}".format(*row["interval"])
    if like:
        pairs = zip(records, like, strict=True)
        row["differing"] = [
            a.index for a, b in pairs if a.text != b.text or a.token_ids not in ([], b.token_ids)
        ]
        row["differ"] = len(row["differing"])
    return row


def measure(args: argparse.Namespace) -> int:
    problems, shots = (data.read(args.data_path, split) for split in ("test", "train"))
    greedy = SamplingParams(max_new_tokens=args.max_new_tokens, temperature=0)
    eight, *fives = (
        Exam(problems[: args.num_questions], shots[:count], chat, greedy)
        for count, chat in ((8, False), (5, False), (5, True))
    )
    five_shot = dict(zip(("5-shot text", "5-shot chat"), fives, strict=True))
    options = commands.engine_options(args, **USUAL) | {"disable_adaptive_width": True}
    stamp = options | {"max_new_tokens": args.max_new_tokens}

    def run(engine: Engine, name: str, exam: Exam) -> list[Record]:
        engine.flush_cache()
        journal = Journal(args.output / f"{name}.jsonl", stamp, restart=False)
        clients = 2 * engine.max_running_requests
        return asyncio.run(sit(targets.of_engine(engine), exam, journal, name, clients))

    # First, because JAX keeps most of the card's memory.
    peers = {
        k: by_transformers(args, k, x, stamp) for k, x in five_shot.items() if args.torch_python
    }
    rows, beside_card, promise_broken = [], [], False
    for setup, changes in SETUPS.items():
        with Engine(**options | changes) as engine:
            for name, exam in five_shot.items() if setup == "bf16" else ():
                ours = run(engine, f"{setup}, {name}", exam)
                beside_card.append(row_of(f"{setup}, {name}", ours, None))
                if name in peers:
                    beside_card.append(row_of(f"transformers, {name}", peers[name], ours))
            speculative = run(engine, f"{setup}, 8-shot, speculative", eight)
        with engine.sibling(speculative_algorithm="NONE") as other:
            plain = run(other, f"{setup}, 8-shot, plain", eight)
        rows.append(row_of(f"{setup}, 8-shot, plain", plain, None))
        rows.append(row_of(f"{setup}, 8-shot, speculative", speculative, plain))
        promise_broken |= engine.model.kernels.row_invariant and bool(rows[-1]["differ"])

    facts = {
        k: v for k, v in engine_facts(engine).items() if k not in ("quantization", "fp8_cache")
    }
    facts["card"] = CARDS.get(Path(args.model_path).name)
    notes = [
        f"{len(eight.problems)} questions; {facts['drafter']}, {facts['kernels']} kernels.",
        "Speculative answers are compared with plain ones, and those of transformers with ours.",
        f"The model's card gives {facts['card'] or 'an unknown figure'} for 5 shots.",
    ]
    rows, args.output = rows + beside_card, str(args.output)
    show(Report(headings=HEADINGS, rows=rows, notes=notes, facts=facts), args)
    return int(promise_broken or any(row["failed"] for row in rows))


if __name__ == "__main__":
    parser = commands.Parser(description=__doc__)
    parser.add_argument("--output", type=Path, required=True, metavar="DIR")
    parser.add_argument("--data-path")
    parser.add_argument("--torch-python", metavar="PYTHON")
    parser.add_argument("--num-questions", type=int, default=1319)
    parser.add_argument("--max-new-tokens", type=int, default=512)
    parser.add_argument("--json", action="store_true")
    commands.add_engine_flags(parser, model="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.set_defaults(run=measure)
    sys.exit(commands.run(parser, None))
