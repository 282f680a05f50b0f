"""Times each kernel beside its XLA counterpart and the floor, at a model's shapes.

The floor is the larger of bytes over the read rate and operations over the product rate. XLA's
attention is given a contiguous cache and no RoPE; ours includes paging, head norms and RoPE. XLA
always gets 16-bit weights and keys, whatever --quantization and --kv-cache-dtype give ours.
"""

import argparse
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import REFERENCE, Branches, Past, Rotary
from pallas_kernels.attention.inputs import round_to_fp8
from specjax import EngineOptions, commands
from specjax.engine.compiling import compile_all, use_persistent_cache
from specjax.errors import check_int
from specjax.eval import floor, profile
from specjax.eval.report import Report
from specjax.loading.model import empty_model
from specjax.loading.quantize import QUANTIZATIONS, quantize
from specjax.loading.source import locate
from specjax.models.decoder import Decoder

_BYTES_A_RUN = 2**28  # Inputs are rotated through this much memory, so that no cache holds them.
_MOST_COPIES = 32


@dataclasses.dataclass(frozen=True)
class _Case:
    name: str
    shapes: list[tuple[int, ...]]
    ours: Callable[..., Any]
    xla: Callable[..., Any]
    operations: int
    xla_shapes: list[tuple[int, ...]] | None = None
    held: Callable[..., list[Any]] = lambda *inputs: list(inputs)  # As the engine would hold them.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rows", type=int, default=8, help="rows or tree nodes when decoding")
    parser.add_argument("--prefill-rows", type=int, help="default: 2048, or 256 on a CPU")
    parser.add_argument("--context", type=int, nargs="+", help="default: 1024, and 32768 on a GPU")
    commands.add_engine_flags(parser)


def _row_cases(model: Decoder, rows: int, quantization: str | None) -> Iterator[_Case]:
    config, kernels = model.config, model.kernels

    def held(x: jax.Array, *weights: jax.Array) -> list[Any]:
        if quantization is None:
            return [x, *weights]
        return [
            x,
            *(kernels.prepare(quantize(w, QUANTIZATIONS[quantization]), x.dtype) for w in weights),
        ]

    width, inner = config.width, config.mlp_width
    qkv = (config.heads + 2 * config.kv_heads) * config.head_dim
    for n, k in ((qkv, width), (width, config.heads * config.head_dim), (width, inner)):
        name, shapes = f"product {n}x{k}, {rows} rows", [(rows, k), (n, k)]
        yield _Case(name, [*shapes], kernels.matmul, REFERENCE.matmul, 2 * rows * n * k, held=held)
    yield _Case(
        f"gated product 2x{inner}x{width}, {rows} rows",
        [(rows, width), (inner, width), (inner, width)],
        kernels.gated_matmul,
        REFERENCE.gated_matmul,
        4 * rows * inner * width,
        held=held,
    )
    ours, xla = (functools.partial(k.add_norm, eps=config.norm_eps) for k in (kernels, REFERENCE))
    yield _Case(
        f"sum and norm, {rows} rows", [(rows, width), (rows, width), (width,)], ours, xla, 0
    )


def _attention_case(model: Decoder, page_size: int, tokens: int, context: int) -> _Case:
    """A tree after `context` tokens or, with no context, a prefill."""
    heads, kv_heads, size = model.config.heads, model.config.kv_heads, model.config.head_dim
    pages, kernels, fp8 = context // page_size + 1, model.kernels, model.config.fp8_cache

    def held(qkv: jax.Array, pool: jax.Array, *rest: jax.Array) -> list[Any]:
        return [qkv, round_to_fp8(pool).view(jnp.uint8) if fp8 else pool, *rest]

    def ours(qkv: jax.Array, pool: jax.Array, norm: jax.Array, angle: jax.Array) -> jax.Array:
        table = np.random.default_rng(0).permutation(pages)[None]
        past = Past(pool, jnp.array([0]), jnp.array(table), jnp.array([context]))
        cos = sin = angle.astype(jnp.float32)
        rotary = Rotary(cos, sin, norm, norm, cache_scales=jnp.ones(2) if fp8 else None)
        branches = Branches(jnp.array(np.tri(tokens, dtype=bool)[None])) if context else None
        return kernels.attention(qkv, rotary, past, branches, kv_heads=kv_heads)[0]

    fused = not context and jax.default_backend() == "gpu" and model.dtype.itemsize == 2
    keys = 1, context + tokens, kv_heads, size
    return _Case(
        f"tree attention, {tokens} nodes, {context} tokens"
        if context
        else f"prefill attention, {tokens} tokens",
        [
            (tokens, (heads + 2 * kv_heads) * size),
            (1, pages, 2, kv_heads, page_size, size),
            (size,),
            (1, tokens, size // 2),
        ],
        ours,
        functools.partial(
            jax.nn.dot_product_attention,
            is_causal=not context,
            implementation="cudnn" if fused else "xla",
        ),
        4 * heads * size * tokens * (context + tokens // 2),
        xla_shapes=[(1, tokens, heads, size), keys, keys],
        held=held,
    )


@dataclasses.dataclass(frozen=True)
class _Run:
    function: Callable[..., Any]
    shapes: list[tuple[int, ...]]
    dtype: np.dtype
    held: Callable[..., list[Any]] = _Case.held

    @functools.cached_property
    def inputs(self) -> list[Any]:
        return jax.eval_shape(
            self.held, *(jax.ShapeDtypeStruct(s, self.dtype) for s in self.shapes)
        )

    @property
    def nbytes(self) -> int:
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(self.inputs))

    @property
    def copies(self) -> int:
        return max(2, min(_MOST_COPIES, _BYTES_A_RUN // self.nbytes))

    def lower(self) -> jax.stages.Lowered:
        each = jax.jit(lambda copies: [self.function(*copy) for copy in copies])
        return each.lower([self.inputs] * self.copies)

    def random_copies(self) -> list[Any]:
        # A short random run, repeated: as good for timing, and far quicker to make.
        run = np.random.default_rng(0).normal(size=65537).astype(self.dtype)
        values = self.held(*(jnp.array(np.resize(run, shape)) for shape in self.shapes))
        return [jax.tree.map(jnp.copy, values) for _ in range(self.copies)]

    def microseconds(self, compiled: jax.stages.Compiled) -> float:
        copies = self.random_copies()
        return floor.device_seconds(lambda: compiled(copies)) / len(copies) * 1e6


def unloaded_model(options: EngineOptions) -> Decoder:
    """Its shapes and its kernels, for one device."""
    return empty_model(
        locate(options.model_path, weights=False),
        None,
        dtype=options.dtype,
        kernels=options.kernels,
        overrides=options.json_model_override_args,
        page_size=options.page_size,
        kv_cache_dtype=options.kv_cache_dtype,
    )


def measure(args: argparse.Namespace) -> Report:
    options = EngineOptions(**commands.engine_options(args))
    model = unloaded_model(options)
    on_cpu, rows = jax.default_backend() == "cpu", check_int("rows", args.rows, 1, 64)
    chunk = check_int("prefill_rows", args.prefill_rows or (256 if on_cpu else 2048), 1)
    contexts = [
        check_int("context", c, 1) for c in args.context or ([1024] if on_cpu else [1024, 32768])
    ]
    cases = [
        *_row_cases(model, rows, options.quantization),
        *(_attention_case(model, options.page_size, rows, context) for context in contexts),
        *_row_cases(model, chunk, options.quantization),
        _attention_case(model, options.page_size, chunk, 0),
    ]
    runs = {}
    for i, case in enumerate(cases):
        runs[i, "ours_us"] = _Run(case.ours, case.shapes, model.dtype, case.held)
        runs[i, "xla_us"] = _Run(case.xla, case.xla_shapes or case.shapes, model.dtype)
    use_persistent_cache()
    compiled = compile_all({key: run.lower for key, run in runs.items()}, jax.default_backend())

    read_rate, flop_rate, results = floor.read_rate(), floor.flop_rate(model.dtype), []
    for i, case in enumerate(cases):
        times = {who: runs[i, who].microseconds(compiled[i, who]) for who in ("ours_us", "xla_us")}
        least = 1e6 * max(runs[i, "ours_us"].nbytes / read_rate, case.operations / flop_rate)
        results.append(
            {
                "kernel": case.name,
                **times,
                "floor_us": least,
                "share_of_floor": least / times["ours_us"],
            }
        )
    with profile.traced(args, None):  # Apart from the timing, which takes traces of its own.
        for i, case in enumerate(cases if args.profile else ()):
            copies = jax.block_until_ready(runs[i, "ours_us"].random_copies())
            with jax.profiler.TraceAnnotation(case.name):
                jax.block_until_ready(compiled[i, "ours_us"](copies))
    limits = f"Limits: {read_rate / 1e9:.0f} GB/s read, {flop_rate / 1e12:.3g} TFLOP/s."
    return Report(
        headings={
            "kernel": "Kernel",
            "ours_us": f"{model.kernels.name.title()} (µs)",
            "xla_us": "XLA (µs)",
            "floor_us": "Floor (µs)",
            "share_of_floor": "Share of floor",
        },
        rows=results,
        notes=[limits],
        facts={
            "kernels": model.kernels.name,
            "dtype": model.dtype.name,
            "random_weights": True,
            "read_gb_per_s": read_rate / 1e9,
            "tflop_per_s": flop_rate / 1e12,
        },
    )
