"""The Triton and TPU back ends: when they are chosen, and whole steps, lowered or interpreted."""

import contextlib
import logging
import math
import re
import sys
import types

import jax
import pytest
from jax._src.pallas.triton import lowering as triton_lowering
from jax.sharding import AbstractDevice, AbstractMesh

import pallas_kernels
from pallas_kernels import GEGLU, UnsupportedError, backends, select
from specjax import CacheLayout, Engine, NgramDrafter, SamplingParams
from specjax.cache import paged
from specjax.loading.families.config import read_config
from specjax.loading.hub import locate
from specjax.loading.model import empty_model
from specjax.loading.quantization.quantize import quantize
from specjax.loading.unloaded import unloaded_params
from specjax.step.state import new_cache
from specjax.step.step import accept, draft, forward
from specjax.step.types import Batch, StepConfig
from tests.kernels.numbers import CLAMPED, error, normal, wide
from tests.kernels.test_moe import routing
from tests.support.deepseek import published
from tests.support.engines import (
    FIXTURES,
    fill_pools_with_nan,
    random_prompt,
    tiny_engine,
)
from tests.support.scripted import PERFECT, RANDOM, ScriptedDrafter, load_scripts

slow = pytest.mark.slow
SPARSE = "score", "sparse"
FORMATS = {  # The weights' scheme and the cache's type.
    "qwen3-8b": ("nvfp4", "fp8_e4m3"),
    "deepseek-r1": ("fp8", "auto"),
    "deepseek-v3.2": (None, "auto"),
}

# What JAX calls each device, its platform, and its compute capability.
DEVICES = {
    "gfx942": ("gfx942", "rocm", "gfx942"),
    "gfx950": ("gfx950", "rocm", "gfx950"),
    "gfx906": ("gfx906", "rocm", "gfx906"),
    "sm_75": ("Tesla T4", "cuda", "7.5"),
    "sm_80": ("NVIDIA A100", "cuda", "8.0"),
    "sm_90": ("NVIDIA H100", "cuda", "9.0"),
    "sm_100": ("NVIDIA B200", "cuda", "10.0"),
    "v3": ("TPU v3", "tpu", None),
    "v5e": ("TPU v5 lite", "tpu", None),
}


@contextlib.contextmanager
def pretending(name):
    kind, platform, capability = DEVICES[name]
    device = types.SimpleNamespace(device_kind=kind, platform="gpu" if capability else "tpu")
    if capability:
        device.compute_capability = capability
    backends._warn_once.cache_clear()
    mesh = AbstractMesh((), (), abstract_device=AbstractDevice(kind, 1, platform))
    with jax.sharding.use_abstract_mesh(mesh):
        yield device


@pytest.mark.parametrize(
    ("name", "dtype", "head_dim", "chosen", "reason"),
    [
        ("gfx942", "bfloat16", 128, "triton", "not an H100"),
        ("sm_80", "float16", 96, "triton", "not an H100"),
        ("sm_90", "bfloat16", 128, "hopper", None),
        ("sm_90", "bfloat16", 96, "triton", "heads of size 64, 128, 256 or 512"),
        ("sm_100", "float32", 128, "reference", "not float32"),
        ("sm_75", "float16", 128, "reference", "matrix cores"),
        ("gfx906", "float16", 128, "reference", "matrix cores"),
        ("v5e", "bfloat16", 128, "tpu", None),
        ("v5e", "float16", 128, "reference", "not float16"),
        ("v3", "bfloat16", 128, "reference", "from v4 on"),
    ],
)
def test_auto_says_why_it_passes_over_a_back_end(name, dtype, head_dim, chosen, reason, caplog):
    with pretending(name) as device, caplog.at_level(logging.WARNING):
        assert select("auto", device, dtype, head_dim, 64).name == chosen
    assert reason in caplog.text if reason else not caplog.text


def test_latent_sizes_that_hopper_lacks_are_passed_on(caplog):
    latent = read_config(locate("deepseek-v3.2", weights=False), {}, None).mixers[0].kernel_sizes
    with pretending("sm_90") as device:
        assert select("auto", device, "bfloat16", 64, 64, latent).name == "hopper"
        assert select("auto", device, "bfloat16", 64, 64, latent | {"top_k": 8192}).name == "triton"
    assert "select up to 4096 keys" in caplog.text


@pytest.mark.parametrize("name", ["triton", "tpu"])
def test_a_back_end_that_is_named_never_falls_back(name):
    with pytest.raises(UnsupportedError, match=f"the {name} kernels can't run: the device is cpu"):
        select(name, jax.devices("cpu")[0], "bfloat16", 128, 64)


@pytest.mark.parametrize("gone", ["module", "lowering"])
def test_without_triton_in_jax_the_reference_runs_with_a_notice(gone, monkeypatch, caplog):
    if gone == "module":
        monkeypatch.delitem(sys.modules, "pallas_kernels.common.triton_parts", raising=False)
        monkeypatch.delattr("jax.experimental.pallas.triton")
        monkeypatch.setitem(sys.modules, "jax.experimental.pallas.triton", None)
    else:
        monkeypatch.delattr(triton_lowering, "lower_jaxpr_to_triton_module")
    with pretending("gfx942") as device, caplog.at_level(logging.WARNING):
        assert select("auto", device, "bfloat16", 128, 64) is pallas_kernels.REFERENCE
        assert "has no Triton back end" in caplog.text
        with pytest.raises(UnsupportedError, match="has no Triton back end"):
            select("triton", device, "bfloat16", 128, 64)


@pytest.mark.parametrize("name", ["v5e", "gfx942"])
@pytest.mark.parametrize("activation", [GEGLU, CLAMPED], ids=lambda x: x.kind)
def test_other_activations_and_experts_biases_lower(name, activation):
    kernels = pallas_kernels.tpu() if name == "v5e" else pallas_kernels.triton()
    rows, count, width = 256, 4, 2880
    plain = jax.ShapeDtypeStruct((count * width, width), "bfloat16")
    bias = jax.ShapeDtypeStruct(plain.shape[:1], plain.dtype)
    packed = jax.eval_shape(lambda x: kernels.prepare(quantize(x, "mxfp4"), x.dtype), plain)
    inputs = normal(0, rows, width), *routing(rows, 2), packed, packed, plain, (bias,) * 3
    run = jax.jit(lambda *inputs: kernels.experts(*inputs, count=count, activation=activation))
    with pretending(name):
        lowered = run.trace(*inputs).lower(lowering_platforms=(DEVICES[name][1],))
    assert lowered.as_text().count("custom_call @") >= 2
    assert "stablehlo.dot_general" not in lowered.as_text()


def abstract_steps(kernels, shape, scheme, kv_cache_dtype):
    """A mixed step and a decoding step of two layers at real widths, and abstract arguments."""
    overrides = {"num_hidden_layers": 2} | ({"first_k_dense_replace": 1} if "deep" in shape else {})
    model = empty_model(
        locate(shape, weights=False),
        None,
        dtype="bfloat16",
        kernels=kernels,
        overrides=overrides,
        kv_cache_dtype=kv_cache_dtype,
    )
    pack = jax.jit(lambda matrix: kernels.prepare(quantize(matrix, scheme), model.dtype))
    for blank in filter(lambda blank: blank.takes(scheme), unloaded_params(model)):
        *rows, columns = blank.param.shape
        matrix = jax.ShapeDtypeStruct((math.prod(rows), columns), model.dtype)
        blank.param.set_value(jax.eval_shape(pack, matrix))
    drafter, layout = NgramDrafter(8), CacheLayout(3, 32768, 4096, 64)
    cache = jax.eval_shape(lambda: new_cache(model, drafter, layout))
    batch = Batch.padding(layout, 3)

    def steps(model, drafter, cache, batch):
        for config in (StepConfig(128, longest_chunk=100), StepConfig(24)):
            drafts = draft(model, drafter, cache, batch, config)
            forwarded = forward(model, drafter, cache, batch, drafts, config)
            cache, output = accept(model, drafter, cache, forwarded, None, config)
        return cache, output

    return steps, model, drafter, cache, batch


@pytest.mark.parametrize(
    ("shape", "name"),
    [
        ("qwen3-8b", "v5e"),
        ("qwen3-8b", "gfx942"),
        pytest.param("qwen3-8b", "sm_80", marks=slow),
        pytest.param("deepseek-r1", "v5e", marks=slow),
        pytest.param("deepseek-r1", "gfx950", marks=slow),
        pytest.param("deepseek-r1", "sm_100", marks=slow),
        pytest.param("deepseek-v3.2", "v5e", marks=slow),
        pytest.param("deepseek-v3.2", "gfx942", marks=slow),
    ],
)
def test_steps_lower(shape, name, monkeypatch):
    modules, lower = [], triton_lowering.lower_jaxpr_to_triton_module

    def verified(*args, **keywords):
        """JAX leaves this check to the device's compiler."""
        result = lower(*args, **keywords)
        result.module.operation.verify()
        modules.append(str(result.module))
        return result

    monkeypatch.setattr(triton_lowering, "lower_jaxpr_to_triton_module", verified)
    on_tpu = name == "v5e"
    kernels = pallas_kernels.tpu() if on_tpu else pallas_kernels.triton()
    steps, *args = abstract_steps(kernels, shape, *FORMATS[shape])
    with pretending(name):
        text = jax.jit(steps).trace(*args).lower(lowering_platforms=(DEVICES[name][1],)).as_text()
    expected = {"product", "add_norm", *(SPARSE if shape == "deepseek-v3.2" else ["attend"])}
    if not on_tpu:
        expected |= {"merge", "tails"} if "attend" in expected else {"merge"}
    assert "stablehlo.dot_general" not in text  # XLA would choose the order of its sums.
    pattern = r'tpu_custom_call.*kernel_name = "(\w+)"' if on_tpu else r"tt.func public @(\w+)"
    assert set(re.findall(pattern, "".join(modules) or text)) == expected
    assert not any("f8E" in module for module in modules)  # Not every card has e4m3fn.


@slow
@pytest.mark.parametrize(
    ("name", "source", "options"),
    [
        ("tpu", "qwen3", {"quantization": "nvfp4"}),
        ("triton", "deepseek_v3", {"tp_size": 2, "ep_size": 2}),
    ],
)
def test_an_engine_runs_on_the_interpreted_kernels(name, source, options, tmp_path, monkeypatch):
    folder = published(source, "nvfp4", tmp_path) if name == "triton" else FIXTURES / source
    options = options | {"max_running_requests": 1, "context_length": 32}
    prompts = [random_prompt(0, 14)]
    params = SamplingParams(max_new_tokens=7, seed=0, logprobs=True, ignore_eos=True)
    with tiny_engine(folder, speculative_algorithm="NONE", **options) as plain:
        expected = plain.generate(prompts, params)
    if name == "tpu":
        monkeypatch.setitem(paged._LANES, "cpu", 128)
    kernels = getattr(pallas_kernels, name)(interpret=True)
    with tiny_engine(folder, kernels=kernels, drafter=ScriptedDrafter(4), **options) as engine:
        load_scripts(engine, {0: (expected[0].token_ids, PERFECT)})
        fill_pools_with_nan(engine)
        results = engine.generate(prompts, params)
    assert results[0].token_ids == expected[0].token_ids
    assert results[0].logprobs == pytest.approx(expected[0].logprobs, abs=1e-4)  # Two back ends.
    assert results[0].accept_length > 2


@pytest.mark.gpu("any")
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ("qwen3-8b", {"quantization": "nvfp4"}),
        ("qwen3-8b", {"quantization": "int4", "kv_cache_dtype": "fp8_e4m3"}),
        ("deepseek-r1", {"quantization": "fp8"}),
    ],
)
def test_an_engine_on_triton_scores_its_own_output_as_the_reference_does(shape, options):
    smaller = {"num_hidden_layers": 2, "vocab_size": 8192, "eos_token_id": 2}
    if shape == "deepseek-r1":  # Every token takes every expert, so rounding changes no choice.
        smaller |= {"first_k_dense_replace": 1, "n_routed_experts": 8, "n_group": 1}
        smaller |= {"topk_group": 1, "num_nextn_predict_layers": 0}
    options = options | {"load_format": "dummy", "json_model_override_args": smaller}
    options |= {"max_running_requests": 1, "context_length": 2048, "chunked_prefill_size": 512}
    prompt = random_prompt(0, 1100)
    params = SamplingParams(max_new_tokens=64, seed=0, logprobs=True, ignore_eos=True)
    with Engine(shape, kernels="triton", drafter=ScriptedDrafter(8), **options) as engine:
        load_scripts(engine, {0: ([], RANDOM)})
        fill_pools_with_nan(engine)
        (result,) = engine.generate([prompt], params)
    scoring = SamplingParams(max_new_tokens=1, prompt_logprobs=True)
    with Engine(shape, kernels="reference", speculative_algorithm="NONE", **options) as engine:
        (scored,) = engine.generate([prompt + result.token_ids], scoring)
    ours, theirs = wide(result.logprobs), wide(scored.prompt_logprobs.logprobs[-64:])
    assert error(ours - theirs.mean(), theirs - theirs.mean()) < 0.1
