"""GSM8K in full: plain against speculative decoding, beside the model card and transformers.

    python -m benchmarks.gsm8k [RUN ...] --output DIR [--torch-python PYTHON] [engine flags]

8-shot runs are in bfloat16, and in FP8 with the FP8 cache. They are chats, because a chat-tuned
model may end a text at once, and empty answers compare nothing. 5-shot runs are in bfloat16, as
text and as a chat, since a model's card may have used either. With --torch-python, an interpreter
that has PyTorch and transformers, those answer the 5-shot prompts too.

Each run keeps a file in DIR, so runs may go side by side, and a repeated command resumes if the
model's files and the questions are the same. The table has every run that is complete there.
Nothing is timed.
"""

import argparse
import asyncio
import dataclasses
import hashlib
import itertools
import sys
from contextlib import closing
from pathlib import Path

from benchmarks.peers import Peer
from specjax import Engine, SamplingParams, __version__, flags
from specjax.errors import check_choice
from specjax.eval import targets
from specjax.eval.gsm8k import data
from specjax.eval.gsm8k.journal import Journal, Record
from specjax.eval.gsm8k.numbers import number_in
from specjax.eval.gsm8k.scoring import Exam, run_exam, summary
from specjax.eval.report import Report, show
from specjax.loading.fingerprint import digest
from specjax.loading.hub import locate

# 5-shot, in percent. SmolLM3-3B's card has a figure only for its base model.
CARDS = {"SmolLM2-1.7B-Instruct": 48.2, "SmolLM2-360M-Instruct": 7.43, "SmolLM3-3B": 67.63}
USUAL = {
    "dtype": "bfloat16",
    "context_length": 4096,
    "max_running_requests": 128,
    "chunked_prefill_size": 1024,
}
HEADINGS = {
    "run": "Run",
    "percent": "Accuracy, %",
    "percents": "95% interval",
    "tokens": "Tokens",
    "empty": "Empty",
    "differ": "Answers that differ",
    "failed": "Failed",
    "accept_length": "Acc Length",
}


@dataclasses.dataclass(frozen=True)
class Run:
    shots: int
    chat: bool = True
    options: dict | None = None  # The engine's. Without them, transformers answers.
    like: str | None = None  # The run that it is compared with.


_PLAIN = {"speculative_algorithm": "NONE"}
_FP8 = {"quantization": "fp8", "kv_cache_dtype": "fp8_e4m3"}
RUNS = {
    "bf16-plain": Run(8, options=_PLAIN),
    "bf16-speculative": Run(8, options={}, like="bf16-plain"),
    "fp8-plain": Run(8, options=_FP8 | _PLAIN),
    "fp8-speculative": Run(8, options=_FP8, like="fp8-plain"),
    "5-shot-text": Run(5, chat=False, options=_PLAIN),
    "5-shot-chat": Run(5, options=_PLAIN),
    "transformers-text": Run(5, chat=False, like="5-shot-text"),
    "transformers-chat": Run(5, like="5-shot-chat"),
}


def model_folder(args: argparse.Namespace) -> Path:
    return locate(args.model_path, weights=args.load_format != "dummy", revision=args.revision)


def model_checksums(args: argparse.Namespace) -> list[str]:
    """Hashes the files, since transformers needs the GPU before any engine has loaded."""
    files = list(model_folder(args).iterdir())
    if args.tokenizer_path:
        files += locate(args.tokenizer_path, weights=False, needs=["tokenizer.json"]).glob("*.j*")
    if args.chat_template:
        files.append(Path(args.chat_template).expanduser())
    checksums = []
    for file in sorted(filter(Path.is_file, files)):  # Our own manifest stands for its folders.
        with file.open("rb") as stream:
            checksums.append(hashlib.file_digest(stream, "sha256").hexdigest())
    return checksums


def by_engine(name: str, options: dict, exam: Exam, journal: Journal) -> None:
    with Engine(**options) as engine:
        engine.warm_up(reuse=True)
        clients = 2 * engine.max_running_requests
        asyncio.run(run_exam(targets.of_engine(engine), exam, journal, name, clients))


def by_transformers(name: str, args: argparse.Namespace, exam: Exam, journal: Journal) -> None:
    missing = journal.missing(name, len(exam.problems))
    settings = {"stop": exam.params(0).stop, "max_new_tokens": args.max_new_tokens}
    with closing(Peer(args.torch_python, "answers", model=str(model_folder(args)))) as peer:
        for batch in itertools.batched(missing, USUAL["max_running_requests"]):
            _, texts = peer.call(prompts=list(map(exam.prompt, batch)), **settings)
            for index, text in zip(batch, texts, strict=True):
                ours = number_in(text)
                right = exam.problems[index].number
                found = {"expected": right, "predicted": ours, "correct": ours == right}
                journal.add(Record(decoding=name, index=index, text=text, **found))


def row_of(name: str, records: list[Record], like: list[Record] | None) -> dict:
    row = {"run": name} | summary(records)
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
    possible = [name for name, run in RUNS.items() if run.options is not None or args.torch_python]
    asked = [check_choice("run", name, possible) for name in args.runs or possible]
    problems, shots = (data.read(args.data_path, split) for split in ("test", "train"))
    model = digest([model_checksums(args), problems, shots, __version__])
    problems = problems[: args.num_questions]
    greedy = SamplingParams(max_new_tokens=args.max_new_tokens, temperature=0)
    options = flags.engine_options(args, **USUAL) | {"disable_adaptive_width": True}
    stamp = options | {"max_new_tokens": args.max_new_tokens}

    def journal_of(name: str) -> Journal:
        settings = stamp | {"num_shots": RUNS[name].shots, "chat": RUNS[name].chat}
        journal = Journal(args.output / f"{name}.jsonl", settings, {name: model}, restart=False)
        if not args.resume:
            journal.refuse_if_in_doubt("name another folder")
        return journal

    # transformers goes first, because JAX keeps most of the GPU's memory.
    for name in sorted(asked, key=lambda name: RUNS[name].options is not None):
        run = RUNS[name]
        journal = journal_of(name)
        exam = Exam(problems, shots[: run.shots], run.chat, greedy)
        if not journal.missing(name, len(problems)):
            continue
        if run.options is None:
            by_transformers(name, args, exam, journal)
        else:
            by_engine(name, options | run.options, exam, journal)

    complete = {}
    for name in (name for name in RUNS if (args.output / f"{name}.jsonl").exists()):
        saved = journal_of(name).records
        if all(records := [saved.get((name, index)) for index in range(len(problems))]):
            complete[name] = records
    rows = [row_of(name, x, complete.get(RUNS[name].like)) for name, x in complete.items()]
    card = CARDS.get(Path(args.model_path).name)
    notes = [
        f"{len(problems)} questions.",
        "Speculative answers are compared with plain ones, and those of transformers with ours.",
        f"The model's card gives {card or 'an unknown figure'} for 5 shots.",
    ]
    args.output = str(args.output)
    show(Report(headings=HEADINGS, rows=rows, notes=notes, facts={"card": card}), args)
    ours = [row for row in rows if RUNS[row["run"]].options is not None]
    return int(any(row["failed"] or row.get("differ") for row in ours))


def main(argv: list[str] | None = None) -> int:
    parser = flags.Parser(description=__doc__)
    parser.add_argument("runs", nargs="*", metavar="RUN", help=f"default: {' '.join(RUNS)}")
    parser.add_argument("--output", type=Path, required=True, metavar="DIR")
    parser.add_argument("--data-path")
    parser.add_argument("--torch-python", metavar="PYTHON")
    parser.add_argument("--num-questions", type=int, default=1319)
    parser.add_argument("--max-new-tokens", type=int, default=512)
    parser.add_argument("--resume", action="store_true", help="count any model's saved answers")
    parser.add_argument("--json", action="store_true")
    flags.add_engine_flags(parser, model="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.set_defaults(run=measure)
    return flags.run(parser, argv)


if __name__ == "__main__":
    sys.exit(main())
