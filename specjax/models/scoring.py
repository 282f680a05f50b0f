"""The LM head of `Decoder.logprobs`: from hidden states to tokens' logprobs, and back.

Float32 logits exist for one tile of rows at a time. The backward pass needs their *slopes*: the
derivative of a row's logprob by each of its logits, in the activations' type. The forward pass
keeps those if they are few enough, and otherwise each tile's are computed again.
"""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec

from pallas_kernels import Kernels
from specjax.layers.embedding import head_logits
from specjax.parallel.collectives import Rank, shard_mapped
from specjax.parallel.sharding import RANKS
from specjax.sampling.logprobs import logprobs_of
from specjax.sampling.sample import scale

if TYPE_CHECKING:
    from specjax.models.decoder import Decoder

_TILE_ROWS = 2048
_CPU_TILE_ROWS = 256
_KEPT_BYTES = 3 * 2**30
_CPU_KEPT_BYTES = 2**28


class _Rows(NamedTuple):
    hidden: jax.Array
    tokens: jax.Array
    temperatures: jax.Array


class _Slopes(NamedTuple):
    """Both are still to be divided by the temperature."""

    logits: jax.Array
    temperatures: jax.Array


def _divisors(rows: _Rows) -> jax.Array:
    return jnp.where(rows.temperatures > 0, rows.temperatures, 1)


def _project(weight: nnx.Param, rank: Rank, hidden: jax.Array) -> jax.Array:
    return rank.kernels.matmul(hidden, weight.get_value())


@dataclasses.dataclass(frozen=True)
class _Head:
    kernels: Kernels
    vocab_size: int
    padded_size: int
    cap: float | None
    keeps_slopes: bool

    def scores(self, weight: nnx.Param, rows: _Rows) -> jax.Array:
        logits = head_logits(self.kernels, weight, rows.hidden, self.cap)[:, : self.vocab_size]
        return scale(logits[:, None], rows.temperatures)[:, 0]

    def forward(self, weight: nnx.Param, rows: _Rows) -> tuple[jax.Array, jax.Array]:
        """The logprobs, and the scores."""
        scores = jax.lax.optimization_barrier(self.scores(weight, rows))
        return logprobs_of(scores, rows.tokens[:, None])[:, 0], scores

    def slopes(self, rows: _Rows, scores: jax.Array, normalizers: jax.Array) -> _Slopes:
        is_token = jnp.arange(self.vocab_size) == rows.tokens[:, None]
        slopes = is_token.astype(jnp.float32) - jnp.exp(scores - normalizers[:, None])
        of_temperatures = jnp.where(rows.temperatures > 0, -(slopes * scores).sum(axis=1), 0)
        if self.cap:
            slopes *= 1 - jnp.square(scores * _divisors(rows)[:, None] / self.cap)
        padding = (0, 0), (0, self.padded_size - self.vocab_size)
        return _Slopes(jnp.pad(slopes.astype(rows.hidden.dtype), padding), of_temperatures)

    def backward(
        self, weight: nnx.Param, rows: _Rows, slopes: _Slopes, cotangents: jax.Array
    ) -> tuple[nnx.Param | None, Any]:
        """Cotangents scale the hidden states and not the slopes, which only matmuls then read."""
        factors = cotangents / _divisors(rows)
        by_vocab = PartitionSpec(None, RANKS)
        project = functools.partial(shard_mapped, self.kernels, _project, out_specs=by_vocab)

        def scaled(x: jax.Array) -> jax.Array:
            return (x * factors[:, None]).astype(x.dtype)

        (of_hidden,) = jax.vjp(lambda x: project(weight, x), rows.hidden)[1](slopes.logits)
        of_weight = None
        if isinstance(weight.get_value(), jax.Array):
            inputs = scaled(rows.hidden)
            (of_weight,) = jax.vjp(lambda x: project(x, inputs), weight)[1](slopes.logits)
        no_tokens: Any = None
        return of_weight, _Rows(scaled(of_hidden), no_tokens, factors * slopes.temperatures)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _score_tiles(head: _Head, weight: nnx.Param, tiles: _Rows) -> jax.Array:
    return jax.lax.map(lambda rows: head.forward(weight, rows)[0], tiles)


def _forward(head: _Head, weight: nnx.Param, tiles: _Rows) -> tuple[jax.Array, Any]:
    def run(rows: _Rows) -> tuple[jax.Array, jax.Array | _Slopes]:
        logprobs, scores = head.forward(weight, rows)
        chosen = jnp.take_along_axis(scores, rows.tokens[:, None], axis=1, mode="clip")[:, 0]
        normalizers = chosen - logprobs
        if head.keeps_slopes:
            return logprobs, head.slopes(rows, scores, normalizers)
        return logprobs, normalizers

    logprobs, kept = jax.lax.map(run, tiles)
    return logprobs, (weight, tiles, kept)


def _backward(head: _Head, saved: Any, cotangents: jax.Array) -> tuple[Any, Any]:
    weight, tiles, kept = saved
    if head.keeps_slopes:
        rows = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), (tiles, kept, cotangents))
        of_weight, of_rows = head.backward(weight, *rows)
        shape = cotangents.shape
        return of_weight, jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), of_rows)

    def pull_back(total: Any, inputs: Any) -> tuple[Any, Any]:
        rows, normalizers, cotangent = inputs
        slopes = head.slopes(rows, head.scores(weight, rows), normalizers)
        of_weight, of_rows = head.backward(weight, rows, slopes, cotangent)
        return jax.tree.map(jnp.add, total, of_weight), of_rows

    dense = weight if isinstance(weight.get_value(), jax.Array) else None
    zeros = jax.tree.map(lambda x: jnp.zeros_like(x, jnp.float32), dense)
    total, of_tiles = jax.lax.scan(pull_back, zeros, (tiles, kept, cotangents))
    return jax.tree.map(lambda x: x.astype(weight.dtype), total), of_tiles


_score_tiles.defvjp(_forward, _backward)


def score(model: "Decoder", kernels: Kernels, *rows: jax.Array) -> jax.Array:
    """Each row's hidden state, next token and temperature -> that token's logprob."""
    on_cpu = model.device.platform == "cpu"
    count = len(rows[0])
    tiles = -(-count // (_CPU_TILE_ROWS if on_cpu else _TILE_ROWS))
    size = kernels.padded_rows(-(-count // tiles))

    def tiled(x: jax.Array) -> jax.Array:
        padding = [(0, tiles * size - count)] + [(0, 0)] * (x.ndim - 1)
        return jnp.pad(x, padding).reshape(tiles, size, *x.shape[1:])

    config = model.config
    padded_size = len(model.embedding)  # An untied head has as many rows.
    slope_bytes = tiles * size * padded_size * model.dtype.itemsize
    keeps = slope_bytes <= (_CPU_KEPT_BYTES if on_cpu else _KEPT_BYTES)
    head = _Head(kernels, config.vocab_size, padded_size, config.logit_cap, keeps)
    weight = model.embedding if model.head is None else model.head
    return _score_tiles(head, weight, _Rows(*map(tiled, rows))).ravel()[:count]
