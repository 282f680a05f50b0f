"""Gated DeltaNet's pass and replay, against float64 NumPy and against themselves."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels
from pallas_kernels import RaggedBatch
from pallas_kernels.common.mosaic import dependent_launch
from pallas_kernels.delta.inputs import DeltaContext, DeltaSizes, DeltaWeights
from pallas_kernels.delta.plan import plan_delta
from specjax.cache.recurrent import RecurrentState
from tests.kernels.cpu_builds import cpu_kernels
from tests.kernels.numbers import BF16_ERROR, error, normal, wide
from tests.support.attention import EMPTY, Case, chunk, tree
from tests.support.engines import for_cuda

SMALL = DeltaSizes(key_heads=1, value_heads=2, key_dim=32, value_dim=32, taps=4)
ODD = DeltaSizes(key_heads=3, value_heads=6, key_dim=20, value_dim=38, taps=3)
BRANCHES = [0, 0, 0, 1, 2, 3, 5]  # Row 6 is deeper than the convolution is long.


@functools.partial(jax.jit, static_argnums=0)
def run(kernels, inputs, weights, pools, batch, earlier=None):
    """The pools' last layer is the one to read."""
    past = pools and DeltaContext(*pools, jnp.array([len(pools[0]) - 1]), earlier)
    return kernels.delta(*inputs, weights, past, plan_delta(batch, weights.sizes.taps))


@functools.partial(jax.jit, static_argnums=(0, 1))
def commit(kernels, sizes, pools, records, batch, kept):
    pending = [jnp.stack([x] * len(pools[0])) for x in records]
    return RecurrentState(sizes).commit(pools, pending, batch, kept, kernels)


def silu(x):
    return x / (1 + np.exp(-x))


@dataclasses.dataclass
class Layer:
    sizes: DeltaSizes
    dtype: type = jnp.bfloat16

    def __post_init__(self):
        x = self.sizes
        shapes = (x.key_heads, x.taps, x.channels), (x.value_heads,), (x.value_heads,)
        conv, a_log, dt_bias, norm = (
            normal(i, *shape, dtype=jnp.float32)
            for i, shape in enumerate([*shapes, (x.value_dim,)])
        )
        self.weights = DeltaWeights(conv, a_log - 2, dt_bias, norm, eps=1e-3)

    def inputs(self, rows, real=None):
        """Rows from `real` on are NaN."""
        x = self.sizes
        projected = normal(4, rows, x.key_heads * (x.channels + x.values), dtype=self.dtype)
        both = [
            np.array(projected),
            np.array(normal(5, rows, 2 * x.value_heads, dtype=jnp.float32)),
        ]
        for array in both:
            array[real or rows :] = np.nan
        return both

    def pools(self, states, poisoned=(), layers=1):
        x = self.sizes
        state = normal(6, layers, states, x.value_heads, x.value_dim, x.key_dim, dtype=jnp.float32)
        tails = normal(7, layers, states, x.key_heads, x.taps - 1, x.channels, dtype=self.dtype)
        pools = np.array(state), np.array(tails)
        for pool in pools:
            pool[:, list(poisoned)] = np.nan
        return pools

    def exact(self, inputs, path, state, tail):
        """The last output of these rows, and the state and the tail after them."""
        x = self.sizes
        conv, a_log, dt_bias, norm = map(wide, jax.tree.leaves(self.weights))
        state, tail = wide(state), wide(tail)
        for row in path:
            new, z = np.split(wide(inputs[0][row]).reshape(x.key_heads, -1), [x.channels], axis=1)
            b, a = wide(inputs[1][row]).reshape(x.key_heads, 2, -1).swapaxes(0, 1).reshape(2, -1)
            window = np.concatenate([tail, new[:, None]], axis=1)
            tail = window[:, 1:]
            q, k, v = np.split(silu((window * conv).sum(axis=1)), [x.key_dim, 2 * x.key_dim], 1)
            q, k = (y / np.sqrt((y * y).sum(axis=1, keepdims=True) + 1e-6) for y in (q, k))
            q, k = (np.repeat(y, x.group, axis=0) for y in (q / np.sqrt(x.key_dim), k))
            state = state * np.exp(-np.exp(a_log) * np.logaddexp(a + dt_bias, 0))[:, None, None]
            missed = v.reshape(x.value_heads, -1) - np.einsum("hvk,hk->hv", state, k)
            state = state + np.einsum("h,hv,hk->hvk", 1 / (1 + np.exp(-b)), missed, k)
        out = np.einsum("hvk,hk->hv", state, q)
        out = out / np.sqrt((out * out).mean(axis=1, keepdims=True) + 1e-3) * norm
        return out.ravel() * silu(z.ravel()), state, tail


def batch_of(requests, padding=0, read=None, write=None):
    batch = Case(requests, padding=padding).batch()
    states = (None if x is None else np.int32(x) for x in (read, write))
    return dataclasses.replace(
        batch, **dict(zip(("read_state", "write_state"), states, strict=True))
    )


def check_mixed_batch(kernels, layer, tolerance):
    """One request resumes from a snapshot, one starts over a stale state, and one writes none."""
    requests = [tree(9, BRANCHES), EMPTY, chunk(0, 2), chunk(5, 4), tree(3, 1)]
    read, write = [2, 4, 0, 1, 3], [2, 4, 0, 5, -1]
    batch = batch_of(requests, 2, read, write)
    inputs = layer.inputs(16, real=14)
    pools = layer.pools(6, poisoned=[0, 4, 5], layers=2)
    kept_paths = {0: [0, 1, 3, 5], 2: [7, 8], 3: [9], 4: [13]}
    kept = np.isin(np.arange(16), np.concatenate([*kept_paths.values()]))

    def exact(r, path):
        before = (x[-1, read[r]] if requests[r].length else np.zeros(x.shape[2:]) for x in pools)
        return layer.exact(inputs, path, *before)

    out, records = run(kernels, inputs, layer.weights, pools, batch)
    for r, (request, start) in enumerate(zip(requests, batch.starts, strict=False)):
        for row, visible in enumerate(request.visible):
            assert error(out[start + row], exact(r, start + np.flatnonzero(visible))[0]) < tolerance
    states, tails = commit(kernels, layer.sizes, pools, records, batch, kept)
    for r in (0, 2, 3):
        _, state, tail = exact(r, kept_paths[r])
        assert error(states[-1, write[r]], state) < tolerance
        np.testing.assert_array_equal(wide(tails[-1, write[r]]), tail)
    for new, old in zip((states, tails), pools, strict=True):
        np.testing.assert_array_equal(wide(new)[:, [1, 3, 4]], wide(old)[:, [1, 3, 4]])
        np.testing.assert_array_equal(new[0, 0], new[-1, 0])  # From zeros, by the same records.


def test_trees_and_chunks_in_one_batch(kernels):
    check_mixed_batch(kernels, Layer(SMALL), BF16_ERROR)


@pytest.mark.parametrize("name", ["reference", "cpu"])
def test_sizes_that_fill_no_vector(name):
    kernels = cpu_kernels() if name == "cpu" else pallas_kernels.REFERENCE
    check_mixed_batch(kernels, Layer(ODD, jnp.float32), 1e-5)


@pytest.mark.slow
def test_heads_of_the_published_size_without_a_cache(kernels):
    layer = Layer(DeltaSizes(key_heads=3, value_heads=3, key_dim=128, value_dim=128, taps=4))
    inputs = layer.inputs(2)
    out, _ = run(kernels, inputs, layer.weights, None, RaggedBatch.uncached(1, 2, 2))
    zeros = (0 * x[0, 0] for x in layer.pools(1))
    assert error(out[1], layer.exact(inputs, [0, 1], *zeros)[0]) < BF16_ERROR


def test_a_path_has_the_same_bits_as_a_chunk_in_a_tree_or_resumed(kernels):
    layer = Layer(SMALL)
    inputs, pools, path = layer.inputs(7), layer.pools(1), [0, 1, 3, 5, 6]

    def step(pools, request, rows, kept):
        """All have one shape, so that they share a program."""
        batch = Case([request], padding=7 - len(rows), nodes=7, longest_chunk=7).batch()
        taken = [x[np.resize(rows, 7)] for x in inputs]
        out, records = run(kernels, taken, layer.weights, pools, batch)
        marks = np.isin(np.arange(7), kept)
        return np.asarray(out)[kept], commit(kernels, SMALL, pools, records, batch, marks)

    whole = step(pools, chunk(4, 5), path, [0, 1, 2, 3, 4])
    first, between = step(pools, tree(4, 1), path[:1], [0])
    rest, after = step(between, chunk(5, 4), path[1:], [0, 1, 2, 3])
    for other in step(pools, tree(4, BRANCHES), range(7), path), (np.vstack([first, rest]), after):
        for got, expected in zip(*map(jax.tree.leaves, (other, whole)), strict=True):
            if kernels.row_invariant:
                np.testing.assert_array_equal(got, expected)
            assert error(got, wide(expected)) < BF16_ERROR


def check_long_chunk(kernels, layer, rows, piece):
    """A chunk that follows a tree in its batch, against the same rows taken a `piece` at a time."""
    inputs, pools = layer.inputs(rows + 3), layer.pools(2)
    batch = batch_of([tree(2, [0, 0, 0]), chunk(4, rows)])
    out, records = run(kernels, inputs, layer.weights, pools, batch)
    states, _ = commit(kernels, layer.sizes, pools, records, batch, np.arange(rows + 3) != 1)
    last, state, _ = layer.exact(inputs, range(3, rows + 3), *(x[0, 1] for x in pools))
    assert error(out[-1], last) < BF16_ERROR
    assert error(states[0, 1], state) < BF16_ERROR
    pools, batch = tuple(x[:, 1:] for x in pools), batch_of([chunk(4, piece)])
    for taken in np.arange(3, rows + 3).reshape(-1, piece):
        got, records = run(kernels, [x[taken] for x in inputs], layer.weights, pools, batch)
        pools = commit(kernels, layer.sizes, pools, records, batch, np.ones(piece, bool))
        np.testing.assert_array_equal(got, np.asarray(out)[taken])
    np.testing.assert_array_equal(pools[0][0, 0], states[0, 1])


@pytest.mark.slow
def test_a_long_chunk_has_the_same_bits_as_short_ones_on_hopper(monkeypatch):
    monkeypatch.setattr("pallas_kernels.delta.hopper.recurrence._MANY_KEYS", 32)
    layer = Layer(dataclasses.replace(SMALL, value_heads=1))
    check_long_chunk(pallas_kernels.hopper(interpret=True), layer, rows=34, piece=17)


@pytest.mark.gpu
@pytest.mark.parametrize("value_heads", [32, 48])
def test_a_long_chunk_has_the_same_bits_as_single_steps_at_the_published_sizes(value_heads):
    layer = Layer(DeltaSizes(16, value_heads, 128, 128, 4))
    check_long_chunk(pallas_kernels.hopper(), layer, rows=270, piece=1)


def test_a_level_of_drafts_continues_from_the_earlier_ones(kernels):
    layer = Layer(SMALL)
    inputs, pools, parents = layer.inputs(8), layer.pools(2), [0, 0, 1, 0]
    nodes = np.arange(8).reshape(2, 2, 2)  # By request and level.

    def level(i, request, earlier):
        taken = [x[nodes[:, i].ravel()] for x in inputs]
        return run(kernels, taken, layer.weights, pools, batch_of([request] * 2), earlier)

    out, _ = level(1, tree(3, parents, earlier=2), level(0, tree(3, parents[:2]), None)[1])
    for row, path in enumerate([[0, 1, 2], [0, 3], [4, 5, 6], [4, 7]]):
        before = (x[0, row // 2] for x in pools)
        assert error(out[row], layer.exact(inputs, path, *before)[0]) < BF16_ERROR


def test_gradients_match_finite_differences():
    layer = Layer(SMALL, jnp.float32)
    (projected, logits), pools = layer.inputs(7), layer.pools(1)
    batch = batch_of([tree(4, BRANCHES)])
    direction = np.asarray(normal(8, *projected.shape, dtype=jnp.float32))

    def exact(x):
        inputs = wide(projected) + x * wide(direction), logits
        return layer.exact(inputs, [0, 1, 3, 5, 6], *(x[0, 0] for x in pools))[0].sum()

    def loss(projected):
        return run(cpu_kernels(), (projected, logits), layer.weights, pools, batch)[0][6].sum()

    slope = (jax.grad(loss)(projected) * direction).sum()
    assert slope == pytest.approx((exact(1e-5) - exact(-1e-5)) / 2e-5, rel=1e-3)


@pytest.mark.parametrize(
    ("sizes", "rows"),
    [(DeltaSizes(16, 48, 128, 128, 4), 8192), (DeltaSizes(2, 6, 128, 128, 4), 16), (SMALL, 16)],
    ids=["qwen3.5-27b", "on eight devices", "the narrowest heads"],
)
def test_it_lowers_for_cuda(sizes, rows):
    kernels = pallas_kernels.hopper()
    layer = Layer(sizes)
    inputs = [jax.ShapeDtypeStruct((rows, x.shape[1]), x.dtype) for x in layer.inputs(1)]
    pools = [jax.ShapeDtypeStruct((48, 256, *x.shape[2:]), x.dtype) for x in layer.pools(1)]
    batch = batch_of([tree(9, 8), chunk(3, 8)], rows - 16)

    def step(inputs, weights, pools, batch):
        out, records = run(kernels, inputs, weights, pools, batch)
        return out, commit(kernels, sizes, pools, records, batch, batch.is_real)

    with dependent_launch(True):
        program = for_cuda(step, inputs, layer.weights, pools, batch)
    assert program.count("@mosaic_gpu") == (5 if rows > 16 else 4)  # Long walks have their own.


def test_hopper_refuses_other_sizes_by_name():
    device = dataclasses.make_dataclass("H200", ["compute_capability"])("9.0")
    with pytest.raises(pallas_kernels.UnsupportedError, match=r"DeltaNet heads .* not 20"):
        pallas_kernels.select("hopper", device, jnp.bfloat16, 128, 64, deltas=[ODD])
