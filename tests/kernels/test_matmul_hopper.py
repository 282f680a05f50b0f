"""The paths of Hopper's persistent matmuls that the common suite's sizes don't reach."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels
from pallas_kernels.common import mosaic
from pallas_kernels.matmul.hopper import dense, pipeline, quantized_many_rows
from pallas_kernels.matmul.hopper.splits import Splits
from pallas_kernels.matmul.hopper.windows import Windows
from tests.kernels.numbers import BF16_ERROR, error, normal, wide
from tests.kernels.test_mla_hopper import ONLY_HOPPER
from tests.kernels.test_quantized import FORMATS, decoded, random_weight
from tests.support.engines import for_cuda

ARRANGEMENTS = list(quantized_many_rows._COSTS)


@pytest.fixture
def small_card(monkeypatch):
    """Two multiprocessors, so that a thread block takes several tiles."""
    monkeypatch.setattr(mosaic, "multiprocessors", lambda: 2)


def untraced(operation):
    """The operation without its `jax.jit`, which would remember the tiles of another test."""
    inner = functools.partial(operation.func.__wrapped__, **operation.keywords)
    return lambda *args, **named: jax.jit(functools.partial(inner, **named))(*args)


def gated(gate, up):
    return gate / (1 + np.exp(-gate)) * up


@ONLY_HOPPER
def test_tiles_that_reach_past_the_matrices(kernels, small_card, monkeypatch):
    tiles = dense.Tiles(rows=128, n=48, k=64, stages=2, consumers=2)
    monkeypatch.setattr(dense, "choose_tiles", lambda *_: tiles)
    x, w, bias = normal(0, 192, 192), normal(1, 80, 192), normal(2, 80) * 10
    got = untraced(kernels.matmul)(x, w, bias, out_dtype=jnp.float32)
    assert error(got, wide(x) @ wide(w).T + wide(bias)) < 1e-5


@ONLY_HOPPER
@pytest.mark.parametrize("tiles", ARRANGEMENTS, ids=lambda t: f"{t.rows}-{t.consumers}-{t.blocks}")
def test_consumers_share_a_quantized_tile_in_any_way(kernels, small_card, monkeypatch, tiles):
    tiles = dataclasses.replace(tiles, stages=tiles.consumers)
    monkeypatch.setattr(quantized_many_rows, "choose_tiles", lambda *_: tiles)
    x = normal(0, 128, 576) / 8  # Five units in four splits, the last of them half empty.
    weights = [random_weight("fp4", 130, 576, "float8_e4m3fn", seed=seed) for seed in range(2)]
    ready = [kernels.prepare(w, x.dtype) for w in weights]
    got = untraced(kernels.gated_matmul)(x, *ready)
    assert error(got, gated(*(wide(x) @ decoded(w).T for w in weights))) < BF16_ERROR
    if not kernels.matmul.keywords["interpret"]:
        np.testing.assert_array_equal(wide(got[:8]), wide(kernels.gated_matmul(x[:8], *ready)))


@ONLY_HOPPER
@pytest.mark.parametrize("quantized", [False, True])
def test_a_block_passes_over_idle_windows(kernels, small_card, quantized):
    x, starts = normal(0, 5 * 64, 256), [128, -1, -1, 0, 64]
    weight = random_weight("int4", 192, 256) if quantized else normal(1, 192, 256)
    plain = decoded(weight) if quantized else wide(weight)
    got = untraced(kernels.matmul)(x, weight, windows=Windows(jnp.array(starts), 64, 1))
    for tile, start in enumerate(starts):
        rows = slice(64 * tile, 64 * tile + 64)
        if start >= 0:
            assert error(got[rows], wide(x[rows]) @ plain[start : start + 64].T) < BF16_ERROR


@pytest.mark.gpu
def test_a_consumer_past_the_last_column_writes_nothing():
    kernels, x = pallas_kernels.hopper(), normal(0, 256, 128)
    weight = random_weight("fp8", 64, 128)
    assert error(kernels.matmul(x, weight), wide(x) @ decoded(weight).T) < BF16_ERROR


def test_dense_tiles_fit_in_shared_memory_and_registers():
    sizes = (8, 24, 64, 128, 192, 2048), (16, 960, 4096, 6144, 18944), (64, 576, 4096), (1, 2)
    for rows, n, k, weights in itertools.product(*sizes):
        tiles = dense.choose_tiles(rows, n, k, weights)
        assert k % tiles.k == 0
        assert weights * tiles.n <= 256
        assert tiles.stages >= 2  # A stage is released one step after its use.
        held = tiles.stages * (tiles.rows + weights * tiles.n) + max(64 - tiles.rows, 0)
        assert 2 * held * tiles.k + tiles.consumers * 16 * 1024 <= pipeline.SHARED_BYTES


@pytest.mark.parametrize("count", [114, 132])
def test_grids_follow_the_card_and_splits_do_not(monkeypatch, count):
    monkeypatch.setattr(mosaic, "multiprocessors", lambda: count)
    assert pipeline.Schedule(row_tiles=16, n_tiles=96, steps=1).blocks == count
    prepare = functools.partial(pallas_kernels.hopper().prepare, dtype=jnp.bfloat16)
    weight = jax.eval_shape(prepare, random_weight("fp8", 4096, 2048))
    assert Splits.of(weight, None).count == 8


@pytest.mark.parametrize(("kind", "encoding", "group"), FORMATS)
def test_each_arrangement_lowers_for_cuda(monkeypatch, kind, encoding, group):
    kernels = pallas_kernels.hopper()
    prepare = functools.partial(kernels.prepare, dtype=jnp.bfloat16)
    weight = jax.eval_shape(prepare, random_weight(kind, 256, 1024, encoding, group))
    for tiles in ARRANGEMENTS[1], ARRANGEMENTS[-1]:
        tiles = dataclasses.replace(tiles, stages=tiles.consumers)
        monkeypatch.setattr(quantized_many_rows, "choose_tiles", lambda *_, tiles=tiles: tiles)
        assert "mosaic_gpu" in for_cuda(untraced(kernels.matmul), normal(0, 128, 1024), weight)


@pytest.mark.gpu
@pytest.mark.parametrize(("quantized", "rows"), [(False, 1024), (True, 64), (True, 1024)])
def test_a_stage_is_never_refilled_while_it_is_read(quantized, rows):
    kernels, x = pallas_kernels.hopper(), normal(0, rows, 2048)
    weight = normal(1, 6144, 2048)
    if quantized:
        weight = kernels.prepare(random_weight("fp4", 6144, 2048, "float8_e4m3fn"), x.dtype)
    first = kernels.matmul(x, weight)
    assert all(jax.device_get([(kernels.matmul(x, weight) == first).all() for _ in range(1000)]))
