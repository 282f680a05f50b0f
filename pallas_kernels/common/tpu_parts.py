"""Helpers for all the TPU kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.matmul.tiled import dot

type Ref = Any
# True is Pallas's general interpreter. The TPU's own is far slower, but it models the pipeline's
# copies, and fills memory that nothing has written with NaN.
type Interpret = bool | pltpu.InterpretParams

LANES = 128
SUBLANES = 16  # Of a vector register, in bfloat16.
_DOT_ROWS = 128


def padded(x: jax.Array, axis: int, multiple: int) -> jax.Array:
    return jnp.pad(x, [(0, -n % multiple if i == axis else 0) for i, n in enumerate(x.shape)])


def fixed_dot(a: jax.Array, b: jax.Array, *, transposed: bool = False) -> jax.Array:
    """In a kernel: `dot`, 128 rows of `a` at a time.

    A compiler may choose its instructions by a matmul's shape, so that must not follow the batch.
    """
    rows = len(a)
    if missing := -rows % _DOT_ROWS:
        a = jnp.concatenate([a, jnp.zeros((missing, a.shape[1]), a.dtype)])
    runs = (a[first : first + _DOT_ROWS] for first in range(0, rows, _DOT_ROWS))
    return jnp.concatenate([dot(run, b, transposed=transposed) for run in runs])[:rows]


def map_kernel(
    function: Callable[..., Any],
    mapped: Sequence[Any],
    shared: Sequence[Any] = (),
    *,
    name: str,
    interpret: Interpret,
) -> Any:
    """Runs `function(*mapped, *shared)` as a kernel, once for each index of `mapped`'s first axis.

    Every run has the same shapes, so the number of runs can't change the order of a sum.
    Arguments and results are pytrees. The arrays that `function` sees have two axes or more.
    """
    count = len(jax.tree.leaves(mapped)[0])
    entries = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), mapped)
    results = jax.eval_shape(function, *entries, *shared)

    def entry(x: jax.ShapeDtypeStruct) -> pl.BlockSpec:
        return pl.BlockSpec((None, *x.shape), lambda i: (i, *[0] * x.ndim))

    def body(mapped: Any, shared: Any, *outs: Ref) -> None:
        values = function(*jax.tree.map(lambda ref: ref[...], (*mapped, *shared)))
        for out, value in zip(outs, jax.tree.leaves(values), strict=True):
            out[...] = value

    flat, structure = jax.tree.flatten(results)
    outs = pl.pallas_call(
        body,
        name=name,
        out_shape=[jax.ShapeDtypeStruct((count, *x.shape), x.dtype) for x in flat],
        grid=(count,),
        in_specs=[jax.tree.map(entry, entries), jax.tree.map(lambda _: pl.BlockSpec(), shared)],
        out_specs=[entry(x) for x in flat],
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",)),
        interpret=interpret,
    )(mapped, shared)
    return jax.tree.unflatten(structure, outs)
