"""Quantizes a matrix, on the device that holds it.

Each row is quantized alone, so rows may be joined, padded or sharded before or after.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import Quantized
from specjax.errors import InputError
from specjax.loading.repeatable import repeatable_jit
from specjax.options import QUANTIZATIONS

WHOLE_ROW = 2**31
W8A16 = "fp8_w8a16"  # Unlike the other FP8 schemes, it has no FP8 activations.
# The columns that share a scale. A W8A8 matmul is fastest with one scale a row, and "fp8_block" is
# for dummy weights in the published form.
GROUPS = {"fp8": WHOLE_ROW, "fp8_block": 128, W8A16: 128, "nvfp4": 16, "mxfp4": 32, "int4": 32}

_E4M3_MAX = 448.0
_E2M1_MAX = 6.0
_TINY = 2.0**-100  # The least scale, which keeps a group of zeros from dividing by zero.

type _Parts = tuple[jax.Array, ...]


def pack(codes: Any) -> Any:
    """Four-bit codes [N, K] -> [N, K / 2], as `Quantized` holds them."""
    return codes[:, 0::2] | codes[:, 1::2] << 4


def _groups(matrix: jax.Array, group: int) -> jax.Array:
    """[N, K] -> float32 [N, ceil(K / group), group], the last filled with zeros."""
    padded = jnp.pad(matrix.astype(jnp.float32), ((0, 0), (0, -matrix.shape[1] % group)))
    return padded.reshape(len(matrix), -1, group)


def _columns(codes: jax.Array, like: jax.Array) -> jax.Array:
    return codes.reshape(len(like), -1)[:, : like.shape[1]].astype(jnp.uint8)


def _peak(x: jax.Array) -> jax.Array:
    return jnp.abs(x).max(axis=-1, keepdims=True)


def _power_of_two(exponent: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(exponent + 127 << 23, jnp.float32)


def _round_float(x: jax.Array, mantissa_bits: int, least: int, most: float) -> _Parts:
    """The nearest small float, ties to even: its code without the sign, and its value.

    `least` is the exponent of the least normal number. Casts won't do: some devices lack them,
    they overflow to NaN, and XLA may drop a cast that is undone at once.
    """
    size = jnp.minimum(jnp.abs(x), most)
    exponent = jnp.maximum((jax.lax.bitcast_convert_type(size, jnp.int32) >> 23) - 127, least)
    steps = jnp.round(size * _power_of_two(mantissa_bits - exponent))
    code = (exponent - least << mantissa_bits) + steps.astype(jnp.int32)
    return code, jnp.copysign(steps * _power_of_two(exponent - mantissa_bits), x)


_round_e4m3 = functools.partial(_round_float, mantissa_bits=3, least=-6, most=_E4M3_MAX)
_round_e2m1 = functools.partial(_round_float, mantissa_bits=1, least=0, most=_E2M1_MAX)


def _best_fit(x: jax.Array, attempt: Callable[[jax.Array], _Parts], factors: np.ndarray) -> _Parts:
    """`attempt(factor)`, whose first result approximates x, at each group's best factor."""

    def error(factor: jax.Array) -> jax.Array:
        return jnp.square(attempt(factor)[0] - x).sum(axis=-1, keepdims=True)

    choices = jnp.asarray(factors, jnp.float32)
    return attempt(choices[jax.lax.map(error, choices).argmin(axis=0)])


def _fp8(matrix: jax.Array, scheme: str) -> Quantized:
    x = _groups(matrix, matrix.shape[1] if GROUPS[scheme] == WHOLE_ROW else GROUPS[scheme])
    scales = jnp.maximum(_peak(x) / _E4M3_MAX, _TINY)
    codes = _round_e4m3(x / scales)[0] + 128 * (x < 0)
    return Quantized(
        kind="fp8",
        group=x.shape[2],
        codes=_columns(codes, matrix),
        scales=scales[..., 0],
        fp8_activations=scheme != W8A16,
    )


def _nvfp4(matrix: jax.Array) -> Quantized:
    x = _groups(matrix, GROUPS["nvfp4"])
    factors = np.array([1, 0.86, 0.93, 1.08, 1.17, 1.38, 1.5, 1.62])
    peaks = _peak(x)
    gains = jnp.maximum(peaks.max(axis=1, keepdims=True) * 2 / (_E2M1_MAX * _E4M3_MAX), _TINY)

    def attempt(factor: jax.Array) -> _Parts:
        scale_codes, scales = _round_e4m3(jnp.maximum(factor * peaks / _E2M1_MAX / gains, 2**-9))
        codes, values = _round_e2m1(x / (scales * gains))
        return values * scales * gains, codes + 8 * (x < 0), scale_codes

    _, codes, scale_codes = _best_fit(x, attempt, factors)
    return Quantized(
        kind="fp4",
        group=x.shape[2],
        codes=pack(_columns(codes, matrix)),
        scales=scale_codes[..., 0].astype(jnp.uint8).view(jnp.float8_e4m3fn),
        gains=gains[:, 0, 0],
    )


def _ceil_exponent(x: jax.Array) -> jax.Array:
    """The biased exponent of the least power of two that is at least x: its E8M0 code."""
    return jax.lax.bitcast_convert_type(jnp.maximum(x, _TINY), jnp.int32) + (2**23 - 1) >> 23


def _mxfp4(matrix: jax.Array) -> Quantized:
    x = _groups(matrix, GROUPS["mxfp4"])

    def attempt(factor: jax.Array) -> _Parts:
        biased = _ceil_exponent(factor * _peak(x) / _E2M1_MAX)
        codes, values = _round_e2m1(x * _power_of_two(127 - biased))
        return values * _power_of_two(biased - 127), codes + 8 * (x < 0), biased

    _, codes, biased = _best_fit(x, attempt, np.array([1, 0.5]))
    return Quantized(
        kind="fp4",
        group=x.shape[2],
        codes=pack(_columns(codes, matrix)),
        scales=biased[..., 0].astype(jnp.uint8).view(jnp.float8_e8m0fnu),
    )


def _int4(matrix: jax.Array) -> Quantized:
    x = _groups(matrix, GROUPS["int4"])
    low = jnp.minimum(x.min(axis=-1, keepdims=True), 0)
    high = jnp.maximum(x.max(axis=-1, keepdims=True), 0)

    def attempt(factor: jax.Array) -> _Parts:
        step = jnp.maximum(factor * (high - low) / 15, _TINY)
        scales = jax.lax.reduce_precision(step, exponent_bits=8, mantissa_bits=7)
        zeros = jnp.clip(jnp.round(7.5 - (low + high) / 2 / scales), 0, 15)
        codes = jnp.clip(jnp.round(x / scales) + zeros, 0, 15)
        return (codes - zeros) * scales, codes, scales, zeros

    _, codes, scales, zeros = _best_fit(x, attempt, np.linspace(1.04, 0.9, 8))
    return Quantized(
        kind="int4",
        group=x.shape[2],
        codes=pack(_columns(codes, matrix)),
        scales=scales[..., 0].astype(jnp.bfloat16),
        zeros=zeros[..., 0].astype(jnp.uint8),
    )


@functools.partial(repeatable_jit, static_argnames="scheme")
def quantize(matrix: jax.Array, scheme: str) -> Quantized:
    """A finite matrix [N, K] in one of the schemes in `GROUPS`. Four bits need an even K."""
    if stored_as(scheme) == "fp8":
        return _fp8(matrix, scheme)
    return {"nvfp4": _nvfp4, "mxfp4": _mxfp4, "int4": _int4}[scheme](matrix)


@repeatable_jit
def requantize_to_ue8m0(weight: Quantized) -> Quantized:
    """An FP8 weight with scales that are powers of two, and the codes rounded afresh to suit.

    Rounding the scales alone would multiply each group by a factor of its own.
    """
    matrix = weight.dequantize()
    x = _groups(matrix, weight.group)
    biased = _ceil_exponent(_peak(x) / _E4M3_MAX)
    codes = _round_e4m3(x * _power_of_two(127 - biased))[0] + 128 * (x < 0)
    scales = biased[..., 0].astype(jnp.uint8).view(jnp.float8_e8m0fnu)
    return dataclasses.replace(weight, codes=_columns(codes, matrix), scales=scales, gains=None)


def stored_as(scheme: str) -> str:
    """The scheme that a checkpoint names such weights by, whatever their groups and activations."""
    return scheme.partition("_")[0]


def as_asked[T](weight: T, quantization: str | None) -> T | Quantized:
    """A checkpoint's weight. `--quantization fp8_w8a16` turns its FP8 activations off."""
    if quantization == W8A16 and isinstance(weight, Quantized):
        return dataclasses.replace(weight, fp8_activations=False)
    return weight


def can_quantize(shape: tuple[int, ...], scheme: str) -> bool:
    return len(shape) == 2 and (stored_as(scheme) == "fp8" or shape[1] % 2 == 0)


_is_finite = jax.jit(lambda matrix: jnp.isfinite(matrix).all())


def quantize_checked(name: str, matrix: jax.Array, scheme: str) -> Quantized:
    if not _is_finite(matrix):
        raise InputError(name, "holds NaN or infinity, so it can't be quantized")
    return quantize(matrix, scheme)


def still_to_apply(quantization: str | None, present: Iterable[str]) -> str | None:
    """The scheme that `--quantization` asks for, or None if a checkpoint has it already.

    `present` holds the checkpoint's schemes.
    """
    if quantization is None:
        return None
    scheme = QUANTIZATIONS[quantization]
    found = sorted(set(present))
    if found and stored_as(scheme) not in found:
        problem = f"{quantization} contradicts the checkpoint, which is {' and '.join(found)}"
        raise InputError("quantization", f"{problem}; leave the option out")
    return None if found else scheme
