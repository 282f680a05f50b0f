"""What adaptive width saves when drafts are useless.

    python -m benchmarks.adaptive_width

Target and drafter are the qwen3-8b shapes in bfloat16 with random weights, so drafts are nearly
always wrong.
"""

import time

from benchmarks.speed import cores, timing
from specjax import Engine, SamplingParams
from specjax.engine.core import Core
from specjax.engine.output import accept_length
from specjax.eval.prompts import random_prompts
from specjax.scheduler.shapes import Shape


def greedy(tokens: int) -> SamplingParams:
    return SamplingParams(max_new_tokens=tokens, temperature=0, ignore_eos=True)


def compile_few_shapes(core: Core) -> None:
    """Rounds of one request and of all; prefills for catching up and for the prompts."""
    scheduler = core.scheduler
    scheduler.round_shapes = [scheduler.round_shapes[0], scheduler.round_shapes[-1]]
    scheduler.prefill_shapes = [scheduler.prefill_shapes[0], Shape(4, 128)]
    cores.run_every_shape(core)


def throughputs(engine: Engine) -> dict[int, tuple[float, float]]:
    """Tokens a second and accept length by batch size, with all that the tuner's trials cost."""
    found = {}
    with engine:
        cores.on_core(engine, compile_few_shapes)
        for batch in (64, 1):
            prompts = random_prompts(engine, [100] * batch)
            engine.generate(prompts, greedy(2))  # Loads what admits a request.
            engine.flush_cache()
            with timing.stretch("adaptive"):
                start, results = time.perf_counter(), []
                for _ in range(2):
                    results += engine.generate(prompts, greedy(384))
                    engine.flush_cache()
                seconds = time.perf_counter() - start
            tokens = sum(len(result.token_ids) for result in results)
            found[batch] = tokens / seconds, accept_length(results)
    return found


def main() -> None:
    sizes = {"max_running_requests": 64, "context_length": 512, "chunked_prefill_size": 512}
    engine = Engine("qwen3-8b", load_format="dummy", speculative_algorithm="NONE", **sizes)
    plain = throughputs(engine)
    others = {"qwen3-8b-dspark": ("DSPARK", "qwen3-8b-dspark"), "n-grams": ("NGRAM", None)}
    for name, (algorithm, path) in others.items():
        other = engine.sibling(speculative_algorithm=algorithm, speculative_draft_model_path=path)
        for batch, (speed, accepted) in throughputs(other).items():
            print(
                f"adaptive {name}, batch {batch}: {speed:.1f} tokens/s, "
                f"{speed / plain[batch][0]:.1%} of plain decoding's {plain[batch][0]:.1f}; "
                f"accept length {accepted:.2f}"
            )


if __name__ == "__main__":
    main()
