"""What a learned drafter's round costs, and what adaptive width saves when drafts are useless.

    python -m benchmarks.learned_drafters [rounds] [long] [adaptive]

Target and drafters are the qwen3-8b shapes in bfloat16 with random weights, so drafts are nearly
always wrong. `rounds` and `long` force each round to commit one token, after a real prefill of
1,024 and 131,072 tokens; for the second, YaRN extends both target and drafter.
"""

import sys
import time

from specjax import Engine, SamplingParams
from specjax.engine.output import accept_length
from specjax.eval.prompts import random_prompts
from specjax.eval.round_cost import mean_gap

YARN = {"rope_type": "yarn", "factor": 4.25, "original_max_position_embeddings": 32768}
DRAFTERS = {"qwen3-8b-dspark": 8, "qwen3-8b-eagle3": 4}  # With their nodes.
TOKENS = 128


def greedy(tokens: int) -> SamplingParams:
    return SamplingParams(max_new_tokens=tokens, temperature=0, ignore_eos=True)


def plain_engine(**options) -> Engine:
    return Engine("qwen3-8b", load_format="dummy", speculative_algorithm="NONE", **options)


def drafting(engine: Engine, path: str, **options) -> Engine:
    return engine.sibling(
        speculative_algorithm="AUTO", speculative_draft_model_path=path, **options
    )


def timed_rounds(engine: Engine, context: int):
    """The result, and the mean ms between its tokens after the first few."""
    with engine:
        times = []
        for delta in engine.stream(random_prompts(engine, [context]), greedy(TOKENS)):  # noqa: B007
            times.append(time.perf_counter())
    return delta.result, mean_gap(times[24:]) * 1e3


def round_costs(context: int) -> None:
    engine = plain_engine(
        max_running_requests=1,
        context_length=context + 2 * TOKENS,
        json_model_override_args={"rope_scaling": YARN} if context > 32768 else None,
    )
    plain, step = timed_rounds(engine, context)
    print(f"{engine.model.device.device_kind}, {context} tokens: a plain step takes {step:.3f} ms")
    for path, nodes in DRAFTERS.items():
        forced = {"speculative_num_draft_tokens": nodes, "force_single_token_verify": True}
        result, ms = timed_rounds(drafting(engine, path, **forced), context)
        print(
            f"  {path}, {nodes} nodes: {ms:.3f} ms, {ms / step:.3f} steps; "
            f"{result.rejected_drafts / result.rounds:.2f} drafts a round; "
            f"{TOKENS} tokens equal plain decoding: {result.token_ids == plain.token_ids}"
        )


def throughputs(engine: Engine) -> dict[int, tuple[float, float]]:
    """Tokens a second and accept length by batch size, with all that the tuner's trials cost."""
    found = {}
    with engine:
        for batch in (64, 1):
            prompts = random_prompts(engine, [100] * batch)
            engine.generate(prompts, greedy(2))  # Compiles.
            engine.flush_cache()
            start, results = time.perf_counter(), []
            for _ in range(2):
                results += engine.generate(prompts, greedy(384))
                engine.flush_cache()
            tokens = sum(len(result.token_ids) for result in results)
            found[batch] = tokens / (time.perf_counter() - start), accept_length(results)
    return found


def adaptive() -> None:
    engine = plain_engine(max_running_requests=64, context_length=512)
    plain = throughputs(engine)
    others = {
        "qwen3-8b-dspark": lambda: drafting(engine, "qwen3-8b-dspark"),
        "n-grams": lambda: engine.sibling(speculative_algorithm="NGRAM"),
    }
    for name, start in others.items():
        for batch, (speed, accepted) in throughputs(start()).items():
            print(
                f"adaptive {name}, batch {batch}: {speed:.1f} tokens/s, "
                f"{speed / plain[batch][0]:.1%} of plain decoding's {plain[batch][0]:.1f}; "
                f"accept length {accepted:.2f}"
            )


PARTS = {
    "rounds": lambda: round_costs(1024),
    "long": lambda: round_costs(131072),
    "adaptive": adaptive,
}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
