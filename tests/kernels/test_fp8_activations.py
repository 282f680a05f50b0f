"""W8A8 matmuls on every back end, against float64 and ml_dtypes' cast."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import pallas_kernels
from pallas_kernels import REFERENCE, Quantized
from pallas_kernels.common import mosaic
from pallas_kernels.matmul import activations
from pallas_kernels.matmul.hopper import fp8
from tests.kernels import test_moe
from tests.kernels.numbers import BF16_ERROR, error, normal, wide
from tests.kernels.test_quantized import decoded, product, random_weight
from tests.support.engines import FIXTURES, for_cuda


def gated(gate, up):
    return gate / (1 + np.exp(-gate)) * up


def w8a8(n, k, group=128, seed=0, encoding="float32"):
    weight = random_weight("fp8", n, k, encoding, group, seed)
    return dataclasses.replace(weight, fp8_activations=True)


def uneven(rows, k, dtype=jnp.bfloat16):
    """Blocks of very different sizes, so that a scale from the wrong one shows."""
    sizes = 2 ** np.random.default_rng(0).uniform(-6, 0, (rows, -(-k // 128)))
    return jnp.asarray(wide(normal(0, rows, k)) * np.repeat(sizes, 128, axis=1)[:, :k], dtype)


def rounded(x):
    def block(x):
        scale = np.abs(x).max(axis=1, keepdims=True).clip(1e-30) / 448
        return wide((x / scale * (1 - 1e-6)).astype(ml_dtypes.float8_e4m3fn)) * scale

    return np.hstack([block(part) for part in np.split(wide(x), range(128, x.shape[1], 128), 1)])


def test_the_rounding_is_that_of_compressed_tensors():
    expected = np.load(FIXTURES / "fp8_activations.npz")
    got = jax.jit(activations.rounded)(expected["x"])
    np.testing.assert_allclose(got, expected["rounded"], rtol=1e-6)


@pytest.mark.parametrize(("rows", "dtype"), [(8, jnp.float16), (24, jnp.bfloat16)])
def test_each_number_takes_the_nearest_code_and_a_tie_the_smaller(kernels, rows, dtype):
    x = np.array(uneven(rows, 192, dtype))
    x[0, :128] = 0
    x[1, :128] = np.arange(-64, 64) * 7 / 64  # The peak is 7, so ties abound.
    x[2, 1:128] *= 2.0**-12  # Subnormal codes.
    x[3, 5] = np.nan
    x[4, 130] = np.inf
    ones = np.eye(192).astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
    identity = Quantized(
        kind="fp8", group=192, codes=ones, scales=np.ones((192, 1), "f"), fp8_activations=True
    )
    got = wide(product(kernels, x, identity))
    assert np.isnan(got[3:5]).all()
    finite = np.r_[:3, 5:rows]
    allowed = 2**-8 if kernels.name in ("triton", "tpu") else 1e-6  # They round again, to 16 bits.
    np.testing.assert_allclose(got[finite], rounded(x[finite]), rtol=allowed, atol=1e-7)


@pytest.mark.parametrize(("rows", "n", "k", "group"), [(3, 70, 576, 256), (70, 21, 100, 100)])
def test_ragged_shapes_with_bias(kernels, rows, n, k, group):
    x, weight, bias = uneven(rows, k), w8a8(n, k, group), normal(1, n) / 4
    expected = rounded(x) @ decoded(weight).T + wide(bias)
    assert error(product(kernels, x, weight, bias), expected) < BF16_ERROR


@pytest.mark.parametrize("both", [True, False], ids=["both", "gate alone"])
def test_gated_product(kernels, both):
    x = uneven(8, 256)
    gate, up = (w8a8(64, 256, seed=seed, encoding="float8_e8m0fnu") for seed in range(2))
    up = dataclasses.replace(up, fp8_activations=both)
    expected = gated(rounded(x) @ decoded(gate).T, (rounded if both else wide)(x) @ decoded(up).T)
    got = kernels.gated_matmul(x, *(kernels.prepare(w, x.dtype) for w in (gate, up)))
    assert error(got, expected) < BF16_ERROR


def checked_experts(kernels, rows, width, inner, group):
    """The first matmul is the back end's own, or a number that rounds the other way would show."""
    count = test_moe.COUNT
    x, (chosen, shares) = uneven(rows, width), test_moe.routing(rows, 2)
    shapes = (count * inner, width), (count * inner, width), (count * width, inner)
    weights = [w8a8(*shape, group, seed) for seed, shape in enumerate(shapes)]

    def one(expert):
        gate, up, down = (
            jax.tree.map(lambda array: np.split(array, count)[expert], w) for w in weights
        )
        return rounded(kernels.gated_matmul(x, gate, up)) @ decoded(down).T

    outputs = np.stack([one(expert) for expert in range(count)], axis=1)
    expected = (np.take_along_axis(outputs, chosen[..., None], 1) * shares[..., None]).sum(axis=1)

    def experts(rows):
        return test_moe.run(kernels, x[rows], chosen[rows], shares[rows], weights)

    assert error(experts(slice(None)), expected) < BF16_ERROR
    return experts


def test_experts(kernels):
    checked_experts(kernels, 8, 128, 96, 128)


@pytest.mark.gpu
@pytest.mark.parametrize(("inner", "group"), [(256, 128), (96, 2048)])
def test_a_row_of_experts_has_the_same_bits_in_any_tile(inner, group):
    experts = checked_experts(pallas_kernels.hopper(), 600, 2048, inner, group)
    for rows in (slice(5, 6), slice(5, 37)):
        np.testing.assert_array_equal(experts(rows), experts(slice(None))[rows])


def assert_same_bits(kernels, rows, n, k, group, counts):
    x, bias = uneven(rows, k), normal(1, n) / 8
    gate, up = (w8a8(n, k, group, seed) for seed in range(2))
    ready = [kernels.prepare(w, x.dtype) for w in (gate, up)]

    def both(x):
        plain = kernels.matmul(x, ready[0], bias, out_dtype=jnp.float32)
        return np.hstack([plain, wide(kernels.gated_matmul(x, *ready))])

    full = both(x)
    g, u = (rounded(x[-64:]) @ decoded(w).T for w in (gate, up))
    in_16_bits = kernels.name in ("triton", "tpu")  # They round the scaled operands once more.
    assert error(full[-64:, :n], g + wide(bias)) < (BF16_ERROR if in_16_bits else 1e-3)
    assert error(full[-64:, n:], gated(g, u)) < BF16_ERROR
    for count in counts:
        np.testing.assert_array_equal(both(x[5 : 5 + count]), full[5 : 5 + count])


def test_rows_have_the_same_bits_at_any_row_count(kernels):
    if kernels.name not in ("cpu", "triton", "tpu"):
        pytest.skip("Hopper has the next test, and the reference is exact only up to rounding")
    assert_same_bits(kernels, 80, 75, 1170, 128, [1, 2, 70])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("n", "k", "group"), [(1600, 960, 128), (4096, 2816, 128), (6144, 4096, 4096), (576, 384, 384)]
)
def test_rows_have_the_same_bits_at_any_row_count_on_hopper(n, k, group):
    assert_same_bits(pallas_kernels.hopper(), 1024, n, k, group, [1, 24, 100, 256, 700])


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [8, 64, 1024])
def test_a_stage_is_never_read_early_or_refilled_late(rows):
    kernels, x = pallas_kernels.hopper(), uneven(rows, 4096)
    weight = kernels.prepare(w8a8(6144, 4096), x.dtype)
    first = kernels.matmul(x, weight)
    assert all(jax.device_get([(kernels.matmul(x, weight) == first).all() for _ in range(1000)]))


@pytest.mark.parametrize(
    "kernels", ["interpreted", pytest.param("hopper", marks=pytest.mark.gpu)], indirect=True
)
@pytest.mark.parametrize(
    ("rows", "tiles"),
    [(192, fp8.Tiles(128, 160, 1, 2)), (16, fp8.Tiles(16, 48, 2, 2))],
    ids=["wide", "narrow"],
)
def test_thread_blocks_take_several_tiles_and_reach_past_the_matrices(
    kernels, monkeypatch, rows, tiles
):
    monkeypatch.setattr(mosaic, "multiprocessors", lambda: 2)
    monkeypatch.setattr(fp8, "choose_tiles", lambda *_: tiles)
    x, weight = uneven(rows, 256 * tiles.blocks), w8a8(192, 256 * tiles.blocks)
    got = product(kernels, x, weight)  # No other test has these shapes, so this is traced anew.
    assert error(got, rounded(x) @ decoded(weight).T) < 1e-3


def test_hoppers_tiles_fit_any_shape():
    sizes = (8, 16, 24, 64, 192, 2048), (64, 960, 4096, 18944), (128, 640, 4096), (1, 2)
    for rows, n, k, weights in itertools.product(*sizes):
        tiles = fp8.choose_tiles(rows, n, k, weights, None)
        assert k % (128 * tiles.blocks) == 0
        assert tiles.stages >= 2
        assert 4 * tiles.blocks * tiles.n % 128 == 0  # The alignment of a copy of scales.


@pytest.mark.parametrize(("rows", "group"), [(8, 128), (256, 1024)])
def test_it_lowers_for_cuda(rows, group):
    kernels = pallas_kernels.hopper()
    prepare = functools.partial(kernels.prepare, dtype=jnp.bfloat16)
    weight = jax.eval_shape(prepare, w8a8(256, 1024, group))
    text = for_cuda(kernels.gated_matmul, normal(0, rows, 1024), weight, weight)
    assert text.count("@mosaic_gpu") == 2


def test_gradients_pass_through_the_rounding():
    weight = w8a8(8, 128)
    slope = jax.jit(jax.grad(lambda x: REFERENCE.matmul(x, weight).sum()))
    assert error(slope(uneven(1, 128, jnp.float32))[0], decoded(weight).sum(axis=0)) < 1e-6
