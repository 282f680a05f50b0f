"""What the TPU kernels promise beyond the common suite, and the kernels that no step test lowers.

Results are float32 where they can be, so that no rounding hides another order of sums.
"""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels
from pallas_kernels.delta.inputs import DeltaSizes
from tests.kernels import test_delta
from tests.kernels.numbers import normal
from tests.kernels.test_backends import pretending
from tests.kernels.test_norm import sandwich_arguments
from tests.kernels.test_quantized import random_weight
from tests.support.attention import (
    Case,
    assert_matches_float64,
    assert_same_bits_in_any_form,
    chunk,
    tree,
)

INTERPRETED = pallas_kernels.tpu(interpret=True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bfloat16", "int4"])
def test_a_row_of_a_matmul_has_the_same_bits_in_any_tile(kind):
    n, k = 50, 1500  # Two tiles of K, and the second ends early.
    weight = normal(1, n, k) if kind == "bfloat16" else random_weight(kind, n, k)
    x = normal(0, 270, k)
    whole, part = (INTERPRETED.matmul(y, weight, out_dtype=jnp.float32) for y in (x, x[254:257]))
    assert np.isfinite(whole).all()
    np.testing.assert_array_equal(part, whole[254:257])


def test_a_row_of_a_norm_has_the_same_bits_in_any_tile():
    x, residual = (normal(i, 35, 200, dtype=jnp.float32) for i in range(2))
    gains = sandwich_arguments(200)[2:]
    whole = INTERPRETED.add_norm(x, residual, *gains, eps=0.5)
    part = INTERPRETED.add_norm(x[31:33], residual[31:33], *gains, eps=0.5)
    np.testing.assert_array_equal(part, np.array(whole)[:, 31:33])


@pytest.mark.slow
def test_attention_has_the_same_bits_in_any_form_and_with_any_pages():
    """The second tree lies in two blocks of positions, two of uncommitted keys, and two tiles."""
    comb = [0, *(max(node - 2, 0) for node in range(1, 80))]
    requests = [tree(length, comb) for length in (3, 370)]
    case = Case(requests, head_dim=16, group=2, window=300, sinks=True, dtype=jnp.float32)
    assert_matches_float64(INTERPRETED, case, 1e-6)
    assert_same_bits_in_any_form(INTERPRETED, case)
    other_pages = dataclasses.replace(case, page_size=96)
    np.testing.assert_array_equal(other_pages.run(INTERPRETED)[0], case.run(INTERPRETED)[0])


def test_no_dot_has_a_shape_that_follows_the_batch():
    """No interpreter can show this, but a compiler may sum in another order for another shape."""

    def dots(request):
        case = Case([request], nodes=1)
        qkv, *rest = case.arguments()
        weight = normal(0, 200, 192)

        def layer(qkv):
            return INTERPRETED.matmul(case.run_on(INTERPRETED, qkv, *rest)[0], weight)

        return set(re.findall(r"(f32\[\S+) = dot_general", str(jax.make_jaxpr(layer)(qkv))))

    assert dots(tree(9, 1)) == dots(chunk(200, 300)) != set()


def lowered_kernels(function, *arguments):
    with pretending("v5e"):
        text = jax.jit(function).trace(*arguments).lower(lowering_platforms=("tpu",)).as_text()
    assert "stablehlo.dot_general" not in text
    return text.count("@tpu_custom_call")


def test_windows_sinks_and_gemmas_norms_lower():
    kernels = pallas_kernels.tpu()
    case = Case([tree(200, 4), chunk(70, 20)], 256, 2, 16, window=128, sinks=True)
    assert lowered_kernels(lambda *x: case.run_on(kernels, *x), *case.arguments()) == 1
    assert lowered_kernels(lambda *x: kernels.add_norm(*x, eps=0.5), *sandwich_arguments(5376)) == 1


def test_the_recurrence_lowers_at_the_published_size():
    kernels = pallas_kernels.tpu()
    layer = test_delta.Layer(DeltaSizes(16, 48, 128, 128, 4))
    batch = test_delta.batch_of([tree(9, 8), chunk(3, 8)])

    def step(inputs, weights, pools):
        out, records = test_delta.run(kernels, inputs, weights, pools, batch)
        return out, test_delta.commit(kernels, layer.sizes, pools, records, batch, batch.is_real)

    # A row's own step, its ancestors', and the replay's.
    assert lowered_kernels(step, layer.inputs(16), layer.weights, layer.pools(2)) == 3
