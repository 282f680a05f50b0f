"""Tensor and expert parallelism, on eight virtual devices."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import REFERENCE
from specjax import Engine, InputError, SamplingParams, load_model
from specjax.loading.formats import tensors
from specjax.loading.mesh import make_mesh
from specjax.parallel.collectives import Rank, broadcast_from_rank0, on_devices
from specjax.parallel.sharding import RANKS
from tests.support.deepseek import published
from tests.support.engines import (
    FIXTURES,
    TINY,
    assert_idle,
    assert_same_output,
    random_prompt,
    tiny_engine,
)
from tests.support.programs import buckets_chosen_by, only

pytestmark = pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")
slow = pytest.mark.slow
forward = jax.jit(lambda model, tokens: model(tokens))


@pytest.mark.parametrize(
    ("name", "tp_size", "ep_size"),
    [
        ("llama3", 4, 1),  # Biases, a tied head, and copied KV heads.
        ("deepseek_v32", 8, 2),
        pytest.param("deepseek_v3", 8, 1, marks=slow),
        pytest.param("deepseek_v3", 8, 8, marks=slow),
        pytest.param("qwen3_moe", 8, 1, marks=slow),
        pytest.param("qwen3_moe", 2, 2, marks=slow),
    ],
)
def test_logits_match_transformers_on_a_mesh(name, tp_size, ep_size):
    expected = np.load(FIXTURES / f"{name}.npz")
    model = load_model(FIXTURES / name, dtype="float32", tp_size=tp_size, ep_size=ep_size)
    logits = forward(model, np.concatenate([expected["prompt"], expected["greedy"]])[None])
    np.testing.assert_allclose(logits[0][:, expected["columns"]], expected["logits"], atol=3e-4)
    for param in (model.embedding, model.layers[0].attention.out):
        assert param[...].addressable_data(0).size == param[...].size // tp_size


@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("version1", {"tp_size": 2}),
        pytest.param("nvfp4", {"tp_size": 8, "ep_size": 4}, marks=slow),
        pytest.param("fp8", {"tp_size": 8}, marks=slow),
        pytest.param("qwen3", {"tp_size": 2, "quantization": "int4"}, marks=slow),
        pytest.param("qwen3_moe", {"tp_size": 4, "ep_size": 2, "load_format": "dummy"}, marks=slow),
    ],
)
def test_quantized_and_random_weights_are_those_of_one_device(source, options, tmp_path):
    is_layout = source in ("nvfp4", "fp8")
    folder = published("deepseek_v3", source, tmp_path) if is_layout else FIXTURES / source
    spread, tokens = load_model(folder, dtype="float32", **options), np.arange(3, 12)[None]
    whole = load_model(folder, dtype="float32", **options | {"tp_size": 1, "ep_size": 1})
    np.testing.assert_allclose(forward(spread, tokens), forward(whole, tokens), atol=1e-4)
    for array in jax.tree.leaves(spread.layers[-1].attention.out):
        assert array.addressable_data(0).size == array.size // options["tp_size"]


def test_a_sum_across_devices_has_the_same_bits_at_any_size():
    parts = np.random.default_rng(0).standard_normal((8, 70, 16), np.float32) * 1e3
    total = on_devices(make_mesh(8, 2), lambda x: Rank(REFERENCE, 8).all_reduce(x[0]), jax.P(RANKS))
    in_order = np.add.accumulate(parts)[-1]
    assert (in_order != np.add.accumulate(parts[::-1])[-1]).any()
    for rows in (1, 64, 70):
        np.testing.assert_array_equal(jax.jit(total)(parts[:, :rows]), in_order[:rows])


def test_devices_that_disagree_follow_the_first():
    mesh = make_mesh(4, 2)
    copies = [jax.device_put(np.int32([7 + i]), x) for i, x in enumerate(mesh.devices.flat)]
    differing = jax.make_array_from_single_device_arrays(
        (1,), jax.NamedSharding(mesh, jax.P()), copies
    )
    token, flag = jax.jit(lambda x: broadcast_from_rank0(mesh, (x, x == 7)))(differing)
    assert [shard.data.item() for shard in token.addressable_shards] == [7] * 4
    assert flag.dtype == jnp.bool
    assert all(shard.data.item() for shard in flag.addressable_shards)


@slow
def test_a_trained_head_keeps_its_accept_length_when_quantized_and_spread(tmp_path):
    """Prompts lie on both sides of a page, a chunk and 128 keys, and steps of 64 rows."""
    sentences = np.load(FIXTURES / "deepseek_v3.npz")["sentences"]
    edges = (15, 17), (63, 64, 65), (127, 129)
    prompts = [sentences[i, : x[i % len(x)]].tolist() for x in edges for i in range(16)]
    params = [SamplingParams(max_new_tokens=100, seed=seed) for seed in range(len(prompts))]
    options = {"dtype": "bfloat16", "context_length": 256, "max_running_requests": 32}
    options |= {"chunked_prefill_size": 64, "speculative_num_steps": 3, "speculative_eagle_topk": 1}

    def accept_lengths(engine, count=None):
        return [x.accept_length for x in engine.generate(prompts[:count], params[:count])]

    with (
        buckets_chosen_by(lambda buckets: only(buckets, [])),
        tiny_engine(FIXTURES / "deepseek_v3", **options) as engine,
    ):
        whole = accept_lengths(engine)
    folder = published("deepseek_v3", "nvfp4", tmp_path)
    with (
        buckets_chosen_by(lambda buckets: only(buckets, [8])),
        tiny_engine(folder, tp_size=8, kv_cache_dtype="fp8_e4m3", **options) as engine,
    ):
        spread = accept_lengths(engine)
        for batch in (1, 2):
            assert accept_lengths(engine, batch) == spread[:batch]
    whole, spread = np.reshape([whole, spread], (2, len(edges), -1)).mean(axis=2)
    assert whole.min() > 2.5
    np.testing.assert_allclose(spread, whole, rtol=0.03)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("qwen3", {"tp_size": 16}, "tp_size: needs 16 devices, and there are 8"),
        ("qwen3", {"tp_size": 3}, "4 attention heads don't divide among 3 .* work: 1, 2, 4$"),
        ("qwen3", {"tp_size": 2, "ep_size": 2}, "ep_size: .* no experts"),
        ("qwen3_moe", {"tp_size": 4, "ep_size": 3}, "ep_size: 3 doesn't divide .* use 1, 2, 4"),
        (
            "deepseek_v3",
            {"tp_size": 8, "quantization": "int4"},
            "leave 16 for each, which cuts a quantization block of 32; .* work: 1, 2, 4$",
        ),
    ],
)
def test_a_mesh_that_does_not_fit_is_refused_before_any_read(name, options, message, monkeypatch):
    monkeypatch.setattr(tensors, "_read", lambda *_: pytest.fail("a weight was read"))
    with pytest.raises(InputError, match=message):
        load_model(FIXTURES / name, **options)


def test_the_refusal_says_which_ep_size_keeps_blocks_whole():
    with pytest.raises(InputError, match=r"leave 96 .* work: 1, 2, 4 with ep_size 2 or 4, 8 with"):
        load_model("qwen3-30b-a3b", load_format="dummy", quantization="fp8_w8a16", tp_size=8)


def test_replicas_share_out_requests_and_give_one_answer():
    prompts = [random_prompt(n, 20) for n in range(3)]
    params = SamplingParams(max_new_tokens=12, seed=1, logprobs=True, ignore_eos=True)
    with tiny_engine(dp_size=2, max_running_requests=1) as engine:
        assert len({model.device for model in engine._residence.shared.models}) == 2
        results = engine.generate(prompts + prompts, params)
        assert_same_output(engine, results[:3], results[3:])
        assert all(engine._on_each(lambda core: core.rounds_by_length))
        assert engine.stats().pages == 2 * engine.pool_tokens // 16

        engine.flush_cache()
        again = [engine.generate([prompt], params)[0] for prompt in prompts + prompts]
        assert [result.cached_tokens for result in again] == [0] * 3 + [16] * 3
        with engine.stream(prompts, SamplingParams(max_new_tokens=100, ignore_eos=True)) as stream:
            stream.abort()
            assert sum(delta.result is not None for delta in stream) == 3
        assert_idle(engine)
        assert engine._replicas._open == [0, 0]
    with pytest.raises(InputError, match="dp_size: needs 12 devices, and there are 8"):
        Engine(TINY, tp_size=4, dp_size=3)


@pytest.mark.parametrize(("prompts", "replicas"), [(4, [1, 1, 1, 1]), (3, [1, 1, 2]), (1, [2])])
def test_a_prompts_samples_stay_on_one_replica_unless_another_would_idle(prompts, replicas):
    with tiny_engine(dp_size=2) as engine:
        engine.pause()
        stream = engine.stream([random_prompt(i, 20) for i in range(prompts)], SamplingParams(n=4))
        groups = itertools.batched((thread for thread, _ in stream._assigned), 4)
        assert [len(set(group)) for group in groups] == replicas
        assert engine._replicas._open == [2 * prompts] * 2


def test_a_drafter_that_does_not_divide_is_named_before_any_read(monkeypatch):
    monkeypatch.setattr(tensors, "_read", lambda *_: pytest.fail("a weight was read"))
    with pytest.raises(InputError, match="tp_size: in the drafter, 4 attention heads"):
        Engine(FIXTURES / "qwen3_moe", speculative_draft_model_path=TINY, tp_size=8)
