"""`model.logprobs` gives a rollout's logprobs bit for bit, compiled as a trainer compiles it."""

import re

import jax
import numpy as np
import pytest

from specjax import SamplingParams
from tests.support.engines import FIXTURES, random_prompt, tiny_engine

FP8_CACHE = {"kv_cache_dtype": "fp8_e4m3"}
TEMPERATURES = np.float32([0.7, 1, 0])
WIDTH = 70
BY_HAND = (pytest.mark.large,)  # Too slow to compile in CI. Run them with empty XLA_FLAGS.


def _case(family, dtype, *marks, **options):
    marks = marks or (pytest.mark.slow, pytest.mark.optimized)
    name = " ".join(map(str, [family, dtype, *options.values()]))
    return pytest.param(FIXTURES / family, {"dtype": dtype} | options, id=name, marks=marks)


def _rollouts(engine):
    """Tokens, mask and logprobs, padded on the left, on the right and on both sides."""
    prompts = [random_prompt(seed, length) for seed, length in enumerate((37, 5, 18))]
    params = [
        SamplingParams(
            max_new_tokens=24,
            ignore_eos=True,
            seed=5,
            temperature=temperature,
            logprobs=True,
            logprobs_mode="raw" if temperature == 1 else "processed",
            prompt_logprobs=bool(temperature == 1),
        )
        for temperature in TEMPERATURES
    ]
    tokens = np.full((len(prompts), WIDTH), -100)
    logprobs = np.zeros(tokens.shape, np.float32)
    results = engine.generate(prompts, params)
    for i, start in enumerate((WIDTH - 61, 0, 11)):
        reply = start + len(prompts[i])
        tokens[i, start : reply + 24] = prompts[i] + results[i].token_ids
        logprobs[i, reply : reply + 24] = results[i].logprobs
        scores = results[i].prompt_logprobs
        logprobs[i, start + 1 : reply] = scores.logprobs if scores else np.nan
    return tokens, tokens >= 0, logprobs


@pytest.mark.parametrize(
    ("path", "options"),
    [
        _case("qwen3", "bfloat16", **FP8_CACHE),
        _case("gemma4", "bfloat16"),
        _case("ministral3", "bfloat16", *BY_HAND),
        _case("gpt_oss_mxfp4", "bfloat16", *BY_HAND),
        _case("qwen2", "float16", *BY_HAND, quantization="fp8"),
        _case("gemma4_moe", "float32", *BY_HAND),
        _case("deepseek_v32", "bfloat16", *BY_HAND, **FP8_CACHE),
        _case("qwen3_5_moe", "bfloat16", *BY_HAND, tp_size=2),
        _case("qwen3", "bfloat16", pytest.mark.gpu, kernels="hopper"),
        _case("qwen3", "bfloat16", pytest.mark.gpu, kernels="hopper", **FP8_CACHE),
    ],
)
def test_a_trainer_gets_the_rollouts_logprobs(path, options):
    with tiny_engine(path, **options) as engine:
        tokens, mask, expected = _rollouts(engine)
    known = ~np.isnan(expected)

    def loss(model):  # It closes over the tokens, which XLA thus knows as constants.
        logprobs = model.logprobs(tokens, mask, TEMPERATURES)
        return logprobs.sum(), logprobs

    gradient, found = jax.jit(jax.grad(loss, has_aux=True, allow_int=True))(engine.model)
    np.testing.assert_array_equal(found[known], expected[known])
    floats = [x for x in jax.tree.leaves(gradient) if x.dtype != jax.dtypes.float0]
    assert all(np.isfinite(np.float32(x)).all() for x in floats)


@pytest.mark.slow
@pytest.mark.optimized
def test_so_do_a_plain_call_a_program_of_constants_and_other_devices():
    with tiny_engine(dtype="bfloat16", **FP8_CACHE) as engine:
        tokens, mask, expected = _rollouts(engine)
    found = engine.model.logprobs(tokens, mask, TEMPERATURES)
    known = ~np.isnan(expected)
    np.testing.assert_array_equal(found[known], expected[known])
    alone = jax.jit(lambda: engine.model.logprobs(tokens[:1, mask[0]], temperature=0.7))()
    np.testing.assert_array_equal(alone[0], found[0, mask[0]])
    mesh = jax.make_mesh((2,), ("data",), devices=jax.devices()[-2:])
    moved = jax.device_put(engine.model, jax.NamedSharding(mesh, jax.P()))
    np.testing.assert_array_equal(moved.logprobs(tokens, mask, TEMPERATURES), found)


def test_the_example_in_the_guide(engine):
    page = (FIXTURES.parents[1] / "docs/research.md").read_text()
    names = {"engine": engine, "prompt": [5, 6, 7], "jax": jax, "np": np}
    names["SamplingParams"] = SamplingParams
    exec(re.search(r"for training.*?```python(.*?)```", page, re.DOTALL)[1], names)
    assert names["logprobs"].tolist() == names["result"].logprobs != []
