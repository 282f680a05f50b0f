"""transformers' assisted generation, which takes one prompt at a time.

This file needs PyTorch and transformers, and nothing of specjax.
"""

import functools
import time

import torch
import transformers

from benchmarks.speed import child


def measurements(
    model: str, assistant: str, prompts: dict[str, list[list[int]]], max_new_tokens: int
) -> child.Measurements:
    """`prompts` has token ids, by the name of their figure."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    target, helper = (
        transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16).to(device)
        for path in (model, assistant)
    )

    def answer(prompt: list[int], most: int) -> list[int]:
        ids = torch.tensor([prompt], device=device)
        output = target.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            assistant_model=helper,
            max_new_tokens=most,
            do_sample=False,
            repetition_penalty=1.0,
        )
        return output[0, len(prompt) :].tolist()

    def measure(given: list[list[int]]) -> child.Fields:
        start = time.perf_counter()
        tokens = sum(len(answer(prompt, max_new_tokens)) for prompt in given)
        return {
            "seconds": time.perf_counter() - start,
            "tokens": tokens,
            "prompts": len(given),
            "peer": f"transformers {transformers.__version__}, PyTorch {torch.__version__}",
        }

    for name, given in prompts.items():
        answer(given[0], min(16, max_new_tokens))
        yield name, functools.partial(measure, given)


if __name__ == "__main__":
    child.serve(measurements)
