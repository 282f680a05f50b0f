"""The gradients of `model.logprobs`. tests/exactness/test_trainer.py holds its values."""

import functools
import json
import math
import re
import runpy
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend import core
from jax.sharding import AxisType

import pallas_kernels
from pallas_kernels import Quantized, RaggedBatch
from pallas_kernels.attention import reference
from pallas_kernels.gradients import attention, differentiable
from specjax import InputError, load_model
from specjax.models import scoring
from specjax.sampling.logprobs import logprobs_of
from tests.kernels.numbers import error, normal, wide
from tests.support import gradients
from tests.support.engines import FIXTURES, TINY, for_cuda

BY_HAND = pytest.mark.large  # Too slow for CI.
TOKENS, MASK, WEIGHTS = gradients.batch()
TEMPERATURES = np.float32(gradients.TEMPERATURES)


def _loss(model):
    return (model.logprobs(TOKENS, MASK, TEMPERATURES) * WEIGHTS).sum()


def _plain_loss(model):
    """Through `model(tokens)`, which takes padding only on the right."""
    order = np.argsort(~MASK, axis=1, stable=True)
    tokens, weights = (np.take_along_axis(x, order, axis=1) for x in (TOKENS, WEIGHTS * MASK))
    logprobs = jax.nn.log_softmax(model(tokens)[:, :-1] / TEMPERATURES[:, None, None])
    return (
        jnp.take_along_axis(logprobs, tokens[:, 1:, None], axis=2)[..., 0] * weights[:, 1:]
    ).sum()


def _by_name(tree):
    return {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(tree)}


@functools.cache
def _gradient(family, loss=_loss, dtype="float32", **options):
    model = load_model(FIXTURES / family, dtype=dtype, **options)
    value, gradient = jax.jit(jax.value_and_grad(loss, allow_int=True))(model)
    return model, value, gradient


def _assert_close(found, expected, tolerance, skipped=()):
    found = _by_name(found)
    for name, x in _by_name(expected).items():
        if not any(part in name for part in skipped):
            assert error(found[name], wide(x)) < tolerance if x.any() else not found[name].any(), (
                name
            )


@pytest.mark.parametrize(
    "family",
    [
        "qwen3",
        pytest.param("glm5", marks=pytest.mark.slow),
        pytest.param("qwen3_5_moe", marks=pytest.mark.slow),
        pytest.param("gpt_oss", marks=BY_HAND),
        pytest.param("gemma4_moe", marks=BY_HAND),
    ],
)
def test_gradients_match_pytorch(family, tmp_path):
    expected = json.loads((FIXTURES / "gradients.json").read_text())[family]
    model, loss, gradient = _gradient(family)
    assert loss == pytest.approx(expected["loss"], abs=2e-3)
    for seed, slope in zip(gradients.SEEDS, expected["slopes"], strict=True):
        moved = load_model(gradients.moved_copy(family, seed, tmp_path), dtype="float32")
        step = jax.tree.map(lambda a, b: wide(a) - wide(b), moved, model)
        for layer in step.layers:  # Keys and values that share a matrix each hold its gradient.
            config = layer.attention.config
            if getattr(config, "values_from_keys", False):
                rows = layer.attention.qkv.get_value()
                rows.reshape(config.kv_heads, -1, config.head_dim, rows.shape[1])[:, -2] = 0
        terms = list(map(np.vdot, jax.tree.leaves(gradient), jax.tree.leaves(step)))
        assert sum(terms) == pytest.approx(slope, abs=1e-4 * np.linalg.norm(terms))


@pytest.mark.parametrize("family", ["qwen3", pytest.param("qwen3_5_moe", marks=BY_HAND)])
def test_each_weights_gradient_matches_plain_autodiff(family):
    expected = _gradient(family, _plain_loss, kernels="reference")[2]
    _assert_close(_gradient(family)[2], expected, 1e-4)


@pytest.mark.slow
def test_gradients_pass_through_bfloat16_and_an_fp8_cache():
    found = _gradient("qwen3", dtype="bfloat16", kv_cache_dtype="fp8_e4m3")[2]
    _assert_close(found, _gradient("qwen3")[2], 0.2)
    assert not any(layer.attention.cache_scales[...].any() for layer in found.layers)


@pytest.mark.slow
def test_on_a_mesh_each_copy_of_a_kv_head_gets_the_whole_gradient():
    found, expected = _gradient("qwen3", tp_size=4)[2], _gradient("qwen3")[2]
    _assert_close(found, expected, 1e-4, skipped=["qkv", "embedding", "head"])
    heads = np.reshape(expected.layers[0].attention.qkv[...], (2, 4, 64, 64))
    rows = [heads[head, [query, 2, 3]] for head in (0, 1) for query in (0, 1)]
    assert error(found.layers[0].attention.qkv[...], np.reshape(rows, (-1, 64))) < 1e-4
    assert error(found.head[:300], wide(expected.head[:300])) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=str)
def test_a_trainers_own_mesh_shares_out_the_batch(kind):
    model, _, expected = _gradient("qwen3")
    mesh = jax.make_mesh((4,), ("fsdp",), (kind,), devices=jax.devices()[-4:])
    with jax.set_mesh(mesh):
        found = jax.jit(jax.grad(_loss))(jax.device_put(model, jax.P("fsdp")))
        with pytest.raises(InputError, match="has tp_size 2, so it runs only on model"):
            load_model(TINY, tp_size=2).logprobs(TOKENS)
    _assert_close(found, expected, 1e-4)


@pytest.mark.slow
def test_quantized_matrices_are_constants():
    model, _, gradient = _gradient("qwen3", quantization="mxfp4")
    assert wide(gradient.layers[0].mlp.up.get_value().scales).max() == 2.0**-127
    dense = jax.tree.map(
        lambda x: x.dequantize() if isinstance(x, Quantized) else x,
        model,
        is_leaf=lambda x: isinstance(x, Quantized),
    )
    expected = jax.jit(jax.value_and_grad(_loss))(dense)[1]
    assert error(gradient.embedding[...], wide(expected.embedding[...])) < 1e-4


def test_long_attention_with_a_window_and_sinks_has_the_references_gradient():
    length = 5 * 128 + 7
    batch = RaggedBatch.uncached(1, length, length)
    batch = RaggedBatch(**vars(batch) | {"oldest": jnp.maximum(batch.positions - 300, 0)})
    shapes = (length, 1, 2, 8), (length, 2, 1, 8), (2,), (length, 1, 2, 8)
    *inputs, direction = (normal(i, *x, dtype=jnp.float32) for i, x in enumerate(shapes))

    def gradient(attend):
        def loss(q, kv, sinks):
            return (attend(q, kv, None, batch, sinks, 0.4, 8) * direction).sum()

        return jax.jit(jax.grad(loss, (0, 1, 2)))(*inputs)

    found = gradient(functools.partial(attention.attend, dtype=jnp.float32))
    _assert_close(found, gradient(reference.attend), 1e-4)


@pytest.mark.parametrize("scale", [0.2, jnp.float32(0.2)], ids=["constant", "array"])
def test_cudnn_is_asked_for_the_same_attention(scale, monkeypatch):
    """XLA's implementation stands in for it."""

    def stand_in(*arguments, implementation, **options):
        asked.append(implementation)
        return real(*(x.astype(jnp.float32) for x in arguments), **options)

    def gradient(attend):
        def loss(q, kv):
            out = attend(q, kv, None, batch, None, scale, 16, dtype=jnp.bfloat16)
            return (out * normal(2, *q.shape)).sum()

        return jax.jit(jax.grad(loss, (0, 1)))(normal(0, 300, 2, 3, 16), normal(1, 300, 2, 2, 16))

    asked, real = [], jax.nn.dot_product_attention
    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    batch = RaggedBatch.uncached(2, 150, 300)
    _assert_close(gradient(attention.attend_with_cudnn), gradient(attention.attend), 0.02)
    assert asked == ["cudnn"]


@pytest.mark.gpu
@pytest.mark.parametrize("cache", ["auto", "fp8_e4m3"])
def test_on_hopper_cudnn_gives_attentions_gradient(cache):
    model, _, found = _gradient("qwen3", dtype="bfloat16", kernels="hopper", kv_cache_dtype=cache)
    assert "cudnn" in jax.jit(jax.grad(_loss)).lower(model).as_text()
    _assert_close(found, _gradient("qwen3", _plain_loss, kernels="reference")[2], 0.2)


@pytest.mark.parametrize("kept_bytes", [0, 2**30], ids=["computed again", "kept"])
def test_the_heads_gradient_over_several_tiles_matches_plain_autodiff(kept_bytes, monkeypatch):
    monkeypatch.setattr(scoring, "_CPU_TILE_ROWS", 16)
    monkeypatch.setattr(scoring, "_CPU_KEPT_BYTES", kept_bytes)
    model = load_model(FIXTURES / "gemma4", dtype="float32")  # It caps its logits.
    tokens, weights = TOKENS[0, :40], WEIGHTS[0, :40]
    inputs = model, normal(0, 40, model.config.width, dtype="float32"), jnp.linspace(0.5, 2, 40)

    def ours(model, hidden, temperatures):
        kernels = differentiable(model.kernels)
        return scoring.score(model, kernels, hidden, tokens, temperatures) @ weights

    def plain(model, hidden, temperatures):
        logits = 4 * jnp.tanh(hidden @ model.embedding[:300].T / 4) / temperatures[:, None]
        return jax.nn.log_softmax(logits)[np.arange(40), tokens] @ weights

    _assert_close(*(jax.jit(jax.grad(x, (0, 1, 2)))(*inputs) for x in (ours, plain)), 1e-4)


def _largest_array(jaxpr):
    sizes = [math.prod(x.aval.shape) for equation in jaxpr.eqns for x in equation.outvars]
    return max([0, *sizes, *map(_largest_array, core.subjaxprs(jaxpr))])


@pytest.mark.parametrize("family", ["gpt_oss", "glm5", "qwen3_5"])
def test_no_array_holds_all_scores_or_all_logits(family):
    length = vocab_size = 2**14
    settings = json.loads((FIXTURES / family / "config.json").read_text())
    sizes = {"vocab_size": vocab_size}
    sizes = {"text_config": settings["text_config"] | sizes} if "text_config" in settings else sizes
    model = load_model(FIXTURES / family, load_format="dummy", json_model_override_args=sizes)
    tokens = jax.ShapeDtypeStruct((1, length), jnp.int32)
    traced = jax.make_jaxpr(jax.grad(lambda model, x: model.logprobs(x).sum()))(model, tokens)
    assert length * 64 <= _largest_array(traced.jaxpr) <= length**2 / 8


def test_bad_input_is_named_or_under_jit_gives_nan():
    model = _gradient("qwen3")[0]
    for arguments, problem in [
        (([1, 2],), r"tokens: must be integers \[batch, length\]"),
        (([[1.0]],), "tokens: must be integers"),
        (([[1, 2], [3]],), "tokens: must be a rectangular"),
        (([[1, 300]],), "tokens: must be from 0 to 299"),
        (([[1, 2]], [1, 1]), "mask: must have the shape"),
        (([[1, 2]], [[0, -np.inf]]), "mask: must be true or 1"),
        (([[1, 2]], None, -1), "temperature: must be from 0"),
        (([[1, 2]], None, [1, 1]), "temperature: must be a number or one for each"),
    ]:
        with pytest.raises(InputError, match=problem):
            model.logprobs(*arguments)
    tokens = np.array([[5, 6, 7], [5, 300, 7], [5, 6, 7], [5, 300, 6], [9, 9, 9]])
    mask = np.array([[1, 1, 1]] * 3 + [[1, 0, 1], [0, 0, 0]])
    found = jax.jit(type(model).logprobs)(model, tokens, mask, np.float32([1, 1, -1, 1, 1]))
    assert np.isnan(found[1:3, 1:]).all()
    assert (found[0, 1:] < 0).all()
    np.testing.assert_array_equal(found[3:], [[0, 0, found[0, 1]], [0, 0, 0]])


@BY_HAND
def test_on_interpreted_hopper_kernels_it_has_the_bits_of_decoding():
    options = {"json_model_override_args": {"num_hidden_layers": 1, "layer_types": None}}
    options |= {"dtype": "bfloat16", "kv_cache_dtype": "fp8_e4m3", "load_format": "dummy"}
    model = load_model(TINY, kernels=pallas_kernels.hopper(interpret=True), **options)
    tokens = TOKENS[0, :16]

    @jax.jit
    def decode(model):
        """Eight tokens go into the cache, and eight more follow as a tree."""
        cache, found = model.new_kv_cache(2, 8), []
        for start, visible in ((0, None), (8, jnp.tri(8, dtype=bool)[None])):
            batch = RaggedBatch.uniform(jnp.array([start]), jnp.array([[1, 0]]), 8, 8, visible)
            out = model.run(tokens[start : start + 8], batch, cache)
            cache = cache.commit(out.kv, batch, batch.is_real, out.hidden, model.kernels)
            found.append(out.hidden)
        return logprobs_of(model.logits(jnp.concatenate(found))[:-1], tokens[1:, None])[:, 0]

    def loss(model):
        logprobs = model.logprobs(tokens[None])[0, 1:]
        return logprobs.sum(), logprobs

    gradient, found = jax.jit(jax.grad(loss, has_aux=True))(model)
    np.testing.assert_array_equal(found, decode(model))
    _assert_close(gradient, jax.grad(lambda x: loss(x)[0])(load_model(TINY, **options)), 0.1)


@pytest.mark.slow
def test_both_passes_lower_for_hopper():
    model = load_model(TINY, dtype="bfloat16", kernels=pallas_kernels.hopper())
    assert "mosaic_gpu" in for_cuda(jax.value_and_grad(_loss), model)
    with pytest.raises(InputError, match="split the batch"):
        model.logprobs(np.zeros((64, 1024), int))


@pytest.mark.slow
def test_the_benchmarks_two_passes_compute_the_same(capsys, monkeypatch):
    flags = f"--model {TINY} --layers 2 --dtype float32 --batch-size 1 --length 8 --repeats 1"
    monkeypatch.setattr(sys, "argv", ["logprobs", *flags.split()])
    runpy.run_module("benchmarks.logprobs", run_name="__main__")
    exact, plain = map(float, re.findall(r"mean logprob (.*)", capsys.readouterr().out))
    assert exact == pytest.approx(plain, abs=2e-3)
