"""The edges of the Triton and TPU kernels' tiles, which the common suite doesn't reach."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

import pallas_kernels
from pallas_kernels import KVContext, RaggedBatch
from pallas_kernels.attention import tpu as tpu_attention
from tests.kernels import test_mla
from tests.kernels.numbers import BF16_ERROR, error, normal, wide
from tests.kernels.test_moe import COUNT, expected, routing, run
from tests.kernels.test_quantized import FORMATS, decoded, random_weight
from tests.support.attention import EMPTY, Case, assert_matches_float64, chunk, tree

on_gpu = pytest.mark.gpu("any")


@pytest.fixture(
    params=[
        pytest.param("triton", marks=on_gpu),
        pytest.param("triton-interpreted", marks=pytest.mark.slow),
        pytest.param("tpu-interpreted", marks=pytest.mark.slow),
    ]
)
def tiled(request):
    if request.param == "tpu-interpreted":
        return pallas_kernels.tpu(interpret=pltpu.InterpretParams())
    return pallas_kernels.triton(interpret=request.param == "triton-interpreted")


def assert_gated_product(kernels, x, gate, up):
    g, u = wide(x) @ decoded(gate).T, wide(x) @ decoded(up).T
    got = kernels.gated_matmul(x, *(kernels.prepare(w, x.dtype) for w in (gate, up)))
    assert error(got, g / (1 + np.exp(-g)) * u) < BF16_ERROR


def mean_with_zeros(kernels, pool, page):
    """MLA's output for a query and a key of zeros, after the first token in `page`."""
    batch = RaggedBatch.uniform(jnp.array([1]), jnp.reshape(page, (1, 1)), 1, 1)
    zeros = jnp.zeros((1, 1, 256), jnp.bfloat16)
    past = KVContext(pool, jnp.array([0]))
    return kernels.latent_attention(zeros, zeros[0], past, batch, scale=1.0, value_width=256)


def test_several_tiles_along_every_axis(tiled):
    gate, up = (random_weight("fp4", 530, 1280, "float8_e4m3fn", seed=i) for i in range(2))
    assert_gated_product(tiled, normal(0, 260, 1280) / 8, gate, up)


def test_whole_rows_with_zeros_beside_reordered_columns(tiled):
    gate, up = random_weight("int4", 40, 200, group=200), random_weight("int4", 40, 200, group=48)
    up = dataclasses.replace(up, columns=np.random.default_rng(0).permutation(200))
    assert_gated_product(tiled, normal(0, 3, 200) / 4, gate, up)


def test_experts_that_fill_several_tiles_and_end_inside_one(tiled):
    x, (chosen, shares) = normal(9, 100, 136) / 4, routing(100, 3)
    weights = [
        random_weight("fp8", COUNT * 24, 136),
        normal(0, COUNT * 24, 136) / 12,
        random_weight("int4", COUNT * 136, 24, group=16),
    ]
    got = run(tiled, x, chosen, shares, weights)
    assert error(got, expected(x, chosen, shares, weights)) < 1.5 * BF16_ERROR  # Two matmuls.


def test_odd_heads_and_pages_in_a_long_run(tiled):
    if tiled.name == "tpu":  # Its own interpreter takes a minute to copy such pages key by key.
        tiled = pallas_kernels.tpu(interpret=True)
    case = Case([chunk(0, 270), chunk(75, 270)], head_dim=24, group=2, kv_heads=2, page_size=37)
    assert_matches_float64(tiled, case)


def test_a_window_that_leaves_whole_blocks_of_a_chunk_behind(tiled):
    assert_matches_float64(tiled, Case([tree(700, 3), chunk(600, 600)], head_dim=16, window=9))


def test_more_heads_and_requests_than_one_call_takes(tiled, monkeypatch):
    monkeypatch.setattr(tpu_attention, "_TABLE_ENTRIES", 4)
    requests = [tree(3, 2), EMPTY, EMPTY, EMPTY, tree(70, 2)]
    assert_matches_float64(tiled, Case(requests, group=1, kv_heads=10, page_size=128))


def test_an_fp8_pool_is_read_as_e4m3fn_and_never_as_e4m3fnuz(tiled):
    """There 0x80 would be NaN, and every other code half as large."""
    codes = np.arange(256, dtype=np.uint8)
    codes[codes & 0x7F == 0x7F] = 0  # Those are NaN.
    pool = jnp.zeros((1, 1, 1, 1, 16, 256), jnp.uint8).at[..., 0, :].set(codes)
    mean = mean_with_zeros(tiled, pool, 0)
    np.testing.assert_array_equal(2 * wide(mean).ravel(), wide(codes.view(jnp.float8_e4m3fn)))


@pytest.mark.slow
def test_the_references_read_a_pool_whose_rows_are_padded_as_on_a_tpu():
    def padded(past):
        return dataclasses.replace(past, pool=jnp.pad(past.pool, [(0, 0)] * 5 + [(0, 64)]))

    kernels = pallas_kernels.REFERENCE
    grouped = Case([tree(70, 2)])
    qkv, rotary, past, *rest = grouped.arguments()
    out, _ = grouped.run_on(kernels, qkv, rotary, padded(past), *rest)
    assert error(out, grouped.expected()[0]) < BF16_ERROR

    case = test_mla.Case([(70, test_mla.TREE)])
    keys, past, batch = case.arguments()
    case.arguments = lambda: (keys, padded(past), batch)
    selected = case.select(kernels, 8)
    np.testing.assert_array_equal(selected, case.selection(8))
    assert error(case.attend(kernels, selected), case.attention(selected)) < BF16_ERROR
    assert error(case.attend(kernels), case.attention()) < BF16_ERROR


@on_gpu
@pytest.mark.parametrize(("kind", "encoding", "group"), FORMATS)
@pytest.mark.parametrize("rows", [1, 32, 300])
def test_triton_products_at_real_widths(rows, kind, encoding, group):
    gate, up = (random_weight(kind, 2560, 4096, encoding, group, seed) for seed in range(2))
    assert_gated_product(pallas_kernels.triton(), normal(0, rows, 4096) / 8, gate, up)


@on_gpu
@pytest.mark.parametrize("scales", [None, (0.0051, 0.37)])
@pytest.mark.parametrize(("lengths", "tokens"), [([32768], 4), ([0, 63, 1000], 64), ([700], 300)])
def test_triton_attention_at_real_widths(lengths, tokens, scales):
    requests = [(tree if tokens <= 64 else chunk)(length, tokens) for length in lengths]
    case = Case(requests, head_dim=128, group=4, kv_heads=8, scales=scales)
    assert_matches_float64(pallas_kernels.triton(), case)


@on_gpu
@pytest.mark.parametrize("fp8", [False, True])
def test_triton_latent_attention_at_real_widths(fp8):
    case = test_mla.Case([(0, test_mla.TREE), (5000, test_mla.TREE)], heads=128, fp8=fp8)
    assert error(case.attend(pallas_kernels.triton()), case.attention()) < BF16_ERROR


@on_gpu
def test_triton_reads_the_end_of_an_fp8_pool_of_three_gigabytes():
    """Pallas would give such an array of bytes 32-bit offsets, which are signed."""
    pages = 3 * 2**30 // (64 * 256)

    @jax.jit
    def attend(page):
        pool = jnp.zeros((1, pages, 1, 1, 64, 256), jnp.uint8).at[0, page].set(0x40)  # 2.0
        return mean_with_zeros(pallas_kernels.triton(), pool, page)

    np.testing.assert_array_equal(wide(attend(jnp.array(pages - 1))), 1)
