"""Quantized products beside PyTorch's, and whole quantized steps beside bf16, in one run.

    python -m benchmarks.quantized

The product is 8 rows by 24576 x 4096, timed by each framework's profiler over weights that rotate
through more memory than any cache holds. The step is qwen3-8b's with random weights, at batch 1
and 1,024 tokens of context, through `Engine`. It needs PyTorch, which specjax itself never does.
"""

import json
import subprocess
import sys

import jax
import jax.numpy as jnp

import pallas_kernels
from specjax import Engine, SamplingParams
from specjax.eval.floor import device_seconds, read_rate, step_bytes
from specjax.eval.round_cost import seconds_a_round
from specjax.loading.quantize import quantize

ROWS, N, K, COPIES = 8, 24576, 4096, 6
SCHEMES = None, "fp8", "nvfp4", "int4"


def torch_products() -> dict[str, float]:
    import torch  # Only in the process that times it.

    torch.set_default_device("cuda")
    x = torch.randn(ROWS, K, dtype=torch.bfloat16)
    x8, one = torch.randn(16, K).to(torch.float8_e4m3fn), torch.ones(())
    scales_and_zeros = torch.rand(K // 128, N, 2, dtype=torch.bfloat16)
    cases = {
        "cuBLAS bf16": (lambda: torch.randn(N, K, dtype=x.dtype), lambda w: x @ w.T),
        "_scaled_mm, 16 FP8 rows, one scale": (
            lambda: torch.randn(N, K).to(x8.dtype),
            lambda w: torch._scaled_mm(x8, w.T, one, one, out_dtype=x.dtype),
        ),
        "_weight_int4pack_mm, groups of 128": (
            lambda: torch._convert_weight_to_int4pack(
                torch.randint(256, (N, K // 2), dtype=torch.uint8), 8
            ),
            lambda w: torch._weight_int4pack_mm(x, w, 128, scales_and_zeros),
        ),
    }
    times = {}
    for name, (make, product) in cases.items():
        weights = [make() for _ in range(COPIES)] * 5
        product(weights[0])
        torch.cuda.synchronize()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for weight in weights:
                product(weight)
            torch.cuda.synchronize()
        times[name] = sum(e.self_device_time_total for e in profile.key_averages()) / len(weights)
    return times


def our_product(scheme: str | None) -> float:

    kernels = pallas_kernels.hopper()
    x, weight = (jax.random.normal(jax.random.key(n), (n, K), jnp.bfloat16) for n in (ROWS, N))
    if scheme:
        weight = kernels.prepare(quantize(weight, scheme), x.dtype)
    weights = [jax.tree.map(jnp.copy, weight) for _ in range(COPIES)]
    each = jax.jit(lambda x, weights: [kernels.matmul(x, w) for w in weights])
    return device_seconds(lambda: each(x, weights)) / COPIES * 1e6


def our_step(scheme: str | None, rate: float) -> tuple[float, float]:
    """A step and its floor, in ms."""

    options = {"speculative_algorithm": "NONE", "max_running_requests": 1}
    params = SamplingParams(max_new_tokens=None, temperature=0, ignore_eos=True)
    with Engine("qwen3-8b", load_format="dummy", quantization=scheme, **options) as engine:
        step = seconds_a_round(engine, 1024, 1, 128, params)
    return step * 1e3, step_bytes(engine.model, 1024) / rate * 1e3


def main() -> None:
    # In a process of its own, since two profilers can't share one.
    command = [sys.executable, "-m", __spec__.name, "--torch"]
    ran = subprocess.run(command, stdout=subprocess.PIPE, check=True)
    products = json.loads(ran.stdout) | {f"specjax {s or 'bf16'}": our_product(s) for s in SCHEMES}

    rate = read_rate()
    print(f"{jax.devices()[0].device_kind}, random weights, {rate / 1e9:.0f} GB/s")
    for name, time in products.items():
        print(f"{name:36} {time:5.1f} µs, {products['cuBLAS bf16'] / time:.2f} times cuBLAS bf16")
    steps = {scheme or "bf16": our_step(scheme, rate) for scheme in SCHEMES}
    for name, (time, floor) in steps.items():
        gain = steps["bf16"][0] / time
        print(f"step, {name:6} {time:.3f} ms (floor {floor:.3f}), {gain:.2f} times bf16")


if __name__ == "__main__":
    if sys.argv[1:] == ["--torch"]:
        print(json.dumps(torch_products()))
    else:
        main()
