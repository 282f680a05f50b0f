"""GRPO on a small checkable task, with an importance ratio of exactly 1. See docs/rl.md.

python examples/grpo.py [--steps 40] [--prompts 32] [--samples 8]
"""

import argparse
import functools
import re
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import specjax

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model-path", default="HuggingFaceTB/SmolLM2-360M-Instruct")
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--prompts", type=int, default=32, help="in a step")
parser.add_argument("--samples", type=int, default=8, help="for each prompt")
parser.add_argument("--updates", type=int, default=2, help="on each step's rollouts")
parser.add_argument("--new-tokens", type=int, default=12)
parser.add_argument("--learning-rate", type=float, default=1e-5)
args = parser.parse_args()
TEMPERATURE = 0.9
CLIP = 0.2
# On a GPU, the autotuner's choices could change bits, and trying Triton's matmuls takes long.
UNTUNED = {"xla_gpu_experimental_enable_fusion_autotuner": False}
UNTUNED |= {"xla_gpu_enable_triton_gemm": False}


def question(a, b):
    return f"The sum of {a} and {b} is"


def reward(a, b, answer):
    """1 if the answer's last number is the sum, less a little for each character."""
    return (re.findall(r"\d+", answer)[-1:] == [str(a + b)]) - 0.005 * len(answer)


def as_arrays(prompts, results, length):
    """Tokens, which of them are real, which were sampled, and the logprobs of those."""
    tokens = np.zeros((len(results), length), np.int32)
    real, sampled = np.zeros((2, *tokens.shape), bool)
    logprobs = np.zeros(tokens.shape, np.float32)
    for row, result in enumerate(results):
        sequence = prompts[row // args.samples] + result.token_ids
        answer = slice(result.prompt_tokens, len(sequence))
        tokens[row, : len(sequence)] = sequence
        real[row, : len(sequence)] = True
        sampled[row, answer] = True
        logprobs[row, answer] = result.logprobs
    return tokens, real, sampled, logprobs


def loss(weights, tokens, real, sampled, old_logprobs, advantages):
    # The engine rounds the float32 weights to its own types, so the trainer does too.
    policy = jax.tree.map(jnp.astype, weights, dtypes)
    log_ratio = jnp.where(sampled, policy.logprobs(tokens, real, TEMPERATURE) - old_logprobs, 0)
    ratio = jnp.exp(log_ratio)
    gain = jnp.minimum(ratio * advantages, ratio.clip(1 - CLIP, 1 + CLIP) * advantages)
    return -gain.mean(where=sampled), jnp.abs(log_ratio).max()


@functools.partial(jax.jit, donate_argnums=(0, 1), compiler_options=UNTUNED)
def update(weights, state, *batch):
    gradient, mismatch = jax.grad(loss, has_aux=True)(weights, *batch)
    changes, state = optimizer.update(gradient, state)
    return optax.apply_updates(weights, changes), state, mismatch


model = specjax.load_model(args.model_path)
rollouts = args.prompts * args.samples
# The engine has its own copy of the weights, and a small cache leaves the trainer its memory.
# Answers this short don't repay the time that a drafter's steps take to compile.
engine = specjax.Engine(
    model, max_running_requests=rollouts, context_length=128, speculative_algorithm="NONE"
)
engine.warm_up(reuse=True)
dtypes = jax.tree.map(lambda x: x.dtype, model)
weights = jax.tree.map(lambda x: x.astype(jnp.float32), model)
optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(args.learning_rate))
# Placed as `update` returns them, or it would be compiled a second time.
replicated = jax.NamedSharding(model.mesh, jax.P())
weights, state = jax.device_put((weights, optimizer.init(weights)), replicated)
length = len(engine.tokenizer.encode(question(99, 99))) + args.new_tokens
rng = np.random.default_rng(0)

with engine:
    for step in range(args.steps):
        start = time.perf_counter()
        problems = rng.integers(1, 20, (args.prompts, 2)).tolist()
        prompts = [engine.tokenizer.encode(question(*problem)) for problem in problems]
        common = {"max_new_tokens": args.new_tokens, "temperature": TEMPERATURE, "n": args.samples}
        common |= {"logprobs": True, "logprobs_mode": "processed"}
        # A prompt's samples take consecutive seeds.
        seeds = range(step * rollouts, (step + 1) * rollouts, args.samples)
        results = engine.generate(
            prompts, [specjax.SamplingParams(seed=x, **common) for x in seeds]
        )

        rewards = [reward(*problems[i // args.samples], x.text) for i, x in enumerate(results)]
        groups = np.reshape(rewards, (args.prompts, args.samples))
        advantages = (groups - groups.mean(1, keepdims=True)) / (
            groups.std(1, keepdims=True) + 1e-4
        )
        batch = *as_arrays(prompts, results, length), advantages.reshape(-1, 1).astype(np.float32)
        mismatches = []
        for _ in range(args.updates):
            weights, state, mismatch = update(weights, state, *batch)
            mismatches.append(f"{mismatch:.3g}")
        engine.update_weights(weights)
        print(
            f"step {step}: reward {groups.mean():.3f}, correct {np.mean(groups > 0.5):.0%}, "
            f"largest |log ratio| by update {' '.join(mismatches)}, "
            f"{time.perf_counter() - start:.1f} s",
            flush=True,
        )
