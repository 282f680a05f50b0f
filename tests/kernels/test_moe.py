import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import REFERENCE, SWIGLU
from pallas_kernels.common.ordered import ordered_sum
from pallas_kernels.moe.routing import RoutingRule
from pallas_kernels.moe.tiles import into_tiles
from tests.kernels.numbers import BF16_ERROR, CLAMPED, activated, error, normal, wide
from tests.kernels.test_quantized import decoded, random_weight

COUNT, WIDTH, INNER = 4, 128, 128


def routing(rows, top, among=COUNT):
    generator = np.random.default_rng(rows)
    chosen = np.argsort(generator.random((rows, among)))[:, :top]
    return chosen.astype(np.int32), generator.random((rows, top), np.float32)


def matrices(kind):
    shapes = (COUNT * INNER, WIDTH), (COUNT * INNER, WIDTH), (COUNT * WIDTH, INNER)
    if kind == "bfloat16":
        return [normal(i, *shape) / 12 for i, shape in enumerate(shapes)]
    encoding = "float8_e4m3fn" if kind == "fp4" else "float32"
    return [random_weight(kind, *shape, encoding, seed=i) for i, shape in enumerate(shapes)]


def run(kernels, x, chosen, shares, weights, biases=None, activation=SWIGLU):
    ready = [w if isinstance(w, jax.Array) else kernels.prepare(w, x.dtype) for w in weights]
    routed = jnp.asarray(chosen), jnp.asarray(shares)
    return kernels.experts(x, *routed, *ready, biases, count=COUNT, activation=activation)


def expected(x, chosen, shares, weights, biases=None, activation=SWIGLU):
    plain = (wide(w) if isinstance(w, jax.Array) else decoded(w) for w in weights)
    gate, up, down = (w.reshape(COUNT, -1, w.shape[1]) for w in plain)
    offsets = [wide(b).reshape(COUNT, -1) for b in biases or np.zeros((3, COUNT))]
    result = np.zeros(x.shape)
    for (row, slot), expert in np.ndenumerate(chosen):
        if 0 <= expert < COUNT:
            g, u = gate[expert] @ wide(x[row]), up[expert] @ wide(x[row])
            inner = activated(activation, g + offsets[0][expert], u + offsets[1][expert])
            result[row] += shares[row, slot] * (down[expert] @ inner + offsets[2][expert])
    return result


def routed(logits, bias, rule):
    scores = np.exp(wide(logits) * rule.logit_scale)
    scores /= 1 + scores if rule.sigmoid else scores.sum(axis=1, keepdims=True)
    grouped = (scores + bias).reshape(len(scores), rule.groups, -1)
    worst_first = np.argsort(np.sort(grouped)[..., -2:].sum(axis=2))
    np.put_along_axis(grouped, worst_first[:, : -rule.top_groups, None], -np.inf, axis=1)
    chosen = np.argsort(-grouped.reshape(scores.shape), kind="stable")[:, : rule.top]
    shares = np.take_along_axis(scores, chosen, axis=1)
    total = shares.sum(axis=1, keepdims=True) if rule.normalized else 1
    return rule.scale * shares / total, chosen


@pytest.mark.parametrize(
    ("count", "rule"),
    [
        (32, RoutingRule(top=4)),
        (10, RoutingRule(top=3, normalized=False, logit_scale=0.5)),
        (256, RoutingRule(top=8, sigmoid=True, groups=8, top_groups=4, scale=2.5)),
        (12, RoutingRule(top=2, sigmoid=True, groups=3, top_groups=1)),
        (8, RoutingRule(top=2, sigmoid=True, groups=8, top_groups=4)),
    ],
)
def test_routing(kernels, count, rule):
    """The bias makes scores negative, and a group that is left out loses even to those."""
    generator = np.random.default_rng(count)
    logits = generator.standard_normal((5, count), np.float32)
    bias = generator.standard_normal(count, np.float32) / 4 - 2 if rule.sigmoid else None
    logits[1, 2:] = logits[1, 1]
    wanted_shares, wanted = routed(logits, 0 if bias is None else bias, rule)
    logits[3] = np.nan
    shares, chosen = map(np.asarray, kernels.route(logits, bias, 4, rule=rule))
    np.testing.assert_array_equal(chosen[:3], wanted[:3])
    np.testing.assert_allclose(shares[:3], wanted_shares[:3], rtol=2e-6)
    assert chosen[3:].tolist() == [list(range(rule.top)), [-1] * rule.top]
    np.testing.assert_array_equal(kernels.route(logits[2:3], bias, 1, rule=rule)[0], shares[2:3])


@pytest.mark.parametrize(("first", "second"), [("fp8", "int4"), ("fp4", "bfloat16")])
def test_experts(kernels, first, second):
    x, (chosen, shares) = normal(9, 8, WIDTH), routing(8, 2)
    weights = [*matrices(first)[:2], matrices(second)[2]]
    got = run(kernels, x, chosen, shares, weights)
    assert got.dtype == jnp.float32
    assert error(got, expected(x, chosen, shares, weights)) < 1.5 * BF16_ERROR  # Two matmuls.


@pytest.mark.parametrize(("first", "second"), [("fp4", "bfloat16"), ("bfloat16", "fp4")])
def test_clamped_experts_with_biases(kernels, first, second):
    weights = [*matrices(first)[:2], matrices(second)[2]]
    biases = tuple(normal(i, w.shape[0]) for i, w in enumerate(weights))
    arguments = normal(9, 4, WIDTH), *routing(4, 2), weights, biases, CLAMPED
    assert error(run(kernels, *arguments), expected(*arguments)) < 1.5 * BF16_ERROR


def test_no_token_is_dropped_and_idle_experts_are_never_read(kernels):
    x, (_, shares) = normal(9, 24, WIDTH), routing(24, 2)
    chosen = np.tile(np.int32([2, -1]), (24, 1))
    chosen[::2, 1], chosen[5] = COUNT, (-1, COUNT + 1)
    weights = [w.at[: len(w) // 2].set(jnp.nan) for w in matrices("bfloat16")]
    got = run(kernels, x, chosen, shares, weights)
    assert error(got, expected(x, chosen, shares, weights)) < BF16_ERROR
    assert not got[5].any()


def test_a_row_of_experts_has_the_same_bits_beside_any_others(kernels):
    if not kernels.row_invariant:
        pytest.skip("this back end promises that only up to rounding")
    if kernels.experts is REFERENCE.experts:
        pytest.skip("this back end has no MoE matmul of its own")
    x, weights, (chosen, shares) = normal(9, 24, WIDTH), matrices("bfloat16"), routing(24, 2)
    whole = run(kernels, x.at[0].set(jnp.nan), chosen, shares, weights)
    part = run(kernels, x[9:17], chosen[9:17], shares[9:17], weights)
    np.testing.assert_array_equal(part, whole[9:17])


def test_head_matmul(kernels):
    x, weight = normal(0, 8, 3, 128), normal(1, 3, 64, 128)
    got = kernels.head_matmul(x, weight)
    assert error(got, np.einsum("thk,hnk->thn", wide(x), wide(weight))) < BF16_ERROR


@pytest.mark.parametrize(
    ("rows", "top", "count", "size"), [(1, 3, 8, 1), (37, 2, 5, 8), (1100, 2, 5, 64)]
)
def test_every_choice_has_a_place_in_a_tile_of_its_expert(rows, top, count, size):
    chosen, _ = routing(rows, top, count + 1)
    experts, held, places = jax.jit(lambda x: dataclasses.astuple(into_tiles(x, count, size)))(
        chosen
    )
    inside = chosen < count
    assert (places[~inside] == -1).all()
    assert len(set(places[inside].tolist())) == inside.sum()
    np.testing.assert_array_equal(experts[places[inside] // size], chosen[inside])
    np.testing.assert_array_equal(held.ravel()[places[inside]], np.nonzero(inside)[0])
    assert (experts >= 0).sum() == np.ceil(np.bincount(chosen[inside]) / size).sum()


@pytest.mark.parametrize("count", [1, 6, 7])
def test_an_ordered_sum_takes_every_term(count):
    assert jax.jit(ordered_sum)(2.0 ** np.arange(count)) == 2**count - 1
