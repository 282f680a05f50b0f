"""What the Triton kernels promise beyond the common suite: the same bits however work is split."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels
from pallas_kernels.attention.triton import bodies
from tests.kernels.numbers import BF16_ERROR, error, normal, wide
from tests.kernels.test_quantized import decoded, random_weight
from tests.support.attention import (
    Case,
    assert_matches_float64,
    assert_same_bits_in_any_form,
    tree,
)


@pytest.fixture(
    params=[
        pytest.param(False, marks=pytest.mark.gpu("any"), id="triton"),
        pytest.param(True, marks=pytest.mark.slow, id="triton-interpreted"),
    ]
)
def interpret(request):
    return request.param


def launches(function, *arguments):
    return str(jax.make_jaxpr(function)(*arguments)).count("pallas_call")


@pytest.mark.parametrize("kind", ["bfloat16", "int4"])
def test_splits_side_by_side_have_the_bits_of_splits_in_turn(interpret, kind, monkeypatch):
    """With room for eight thread blocks, one tile's three splits get one each, and more don't."""
    monkeypatch.setattr("pallas_kernels.common.triton_parts.BLOCKS", 4)
    kernels = pallas_kernels.triton.__wrapped__(interpret)
    n, k = 50, 1400
    weights = [
        normal(i, n, k) / 16 if kind == "bfloat16" else random_weight(kind, n, k, seed=i)
        for i in (1, 2)
    ]
    x, bias = normal(0, 130, k) / 4, normal(3, n)

    def both(x):
        plain = kernels.matmul(x, weights[0], bias, out_dtype=jnp.float32)
        return jnp.hstack([plain, kernels.gated_matmul(x, *weights)])

    assert (launches(both, x[:3]), launches(both, x)) == (4, 2)
    full = both(x)
    values = wide(weights[0]) if kind == "bfloat16" else decoded(weights[0])
    assert error(full[:, :n], wide(x) @ values.T + wide(bias)) < BF16_ERROR
    np.testing.assert_array_equal(both(x[70:73]), full[70:73])


@pytest.mark.parametrize("window", [None, 400])
def test_kv_splits_side_by_side_have_the_bits_of_splits_in_turn(interpret, window, monkeypatch):
    """In float32 where that runs, so that no rounding hides a difference."""
    dtype = jnp.float32 if interpret else jnp.bfloat16
    comb = [0, *(max(node - 2, 0) for node in range(1, 40))]
    requests = [tree(length, comb) for length in (50, 820)]
    case = Case(requests, head_dim=16, group=2, window=window, sinks=True, dtype=dtype)
    side_by_side = pallas_kernels.triton(interpret)
    assert_matches_float64(side_by_side, case, 1e-6 if interpret else BF16_ERROR)
    assert_same_bits_in_any_form(side_by_side, case)
    expected, _ = case.run(side_by_side)

    monkeypatch.setattr(bodies, "_MOST_BLOCKS", 1)
    in_turn, _ = case.run(pallas_kernels.triton.__wrapped__(interpret))
    np.testing.assert_array_equal(in_turn, expected)


@pytest.mark.gpu("any")
@pytest.mark.parametrize("scales", [None, (0.5, 2.0)])
def test_small_and_large_tiles_of_queries_have_the_same_bits(scales):
    """On Hopper and Blackwell, Triton gives them different matmul instructions."""
    small = Case([tree(700 + i, 1) for i in range(32)], 128, 8, kv_heads=4, scales=scales)
    large = dataclasses.replace(small, padding=64, longest_chunk=64)
    ours, theirs = (case.run(pallas_kernels.triton())[0][:32] for case in (small, large))
    np.testing.assert_array_equal(ours, theirs)
