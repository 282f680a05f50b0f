"""specjax's plain step and n-gram round beside PyTorch's step, on one GPU in one run.

    python -m benchmarks.against_torch

The shape is qwen3-8b in bfloat16 with random weights, at batch 1 and 1,024 tokens of context.
PyTorch gets its best case: fused weights, a contiguous cache, torch.compile, and one CUDA graph
replayed with no engine around it. It needs PyTorch, which specjax itself never does.
"""

import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
from torch.nn import functional

CONFIG = json.loads(
    (Path(__file__).parents[1] / "checkpoints/shapes/qwen3-8b/config.json").read_text()
)
WIDTH, INNER, SIZE = CONFIG["hidden_size"], CONFIG["intermediate_size"], CONFIG["head_dim"]
HEADS, KV_HEADS = CONFIG["num_attention_heads"], CONFIG["num_key_value_heads"]
CONTEXT = 1024


def linear(inputs: int, outputs: int) -> torch.nn.Linear:
    return torch.nn.Linear(inputs, outputs, bias=False)


def norm(width: int) -> torch.nn.RMSNorm:
    return torch.nn.RMSNorm(width, eps=CONFIG["rms_norm_eps"])


def rotate(x: torch.Tensor, turn: torch.Tensor) -> torch.Tensor:
    first, second = x.chunk(2, dim=-1)
    return (x * turn[0] + torch.cat([-second, first], dim=-1) * turn[1]).to(x.dtype)


class Layer(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = norm(WIDTH), norm(WIDTH)
        self.q_norm, self.k_norm = norm(SIZE), norm(SIZE)
        self.qkv, self.out = (
            linear(WIDTH, (HEADS + 2 * KV_HEADS) * SIZE),
            linear(HEADS * SIZE, WIDTH),
        )
        self.gate_up, self.down = linear(WIDTH, 2 * INNER), linear(INNER, WIDTH)
        self.keys = torch.nn.Buffer(torch.randn(1, KV_HEADS, CONTEXT, SIZE))
        self.values = torch.nn.Buffer(torch.randn(1, KV_HEADS, CONTEXT, SIZE))

    def forward(self, x: torch.Tensor, position: torch.Tensor, turn: torch.Tensor) -> torch.Tensor:
        heads = self.qkv(self.attention_norm(x)).view(1, -1, 1, SIZE)
        q, k, v = heads.split([HEADS, KV_HEADS, KV_HEADS], dim=1)
        self.keys[:, :, position] = rotate(self.k_norm(k), turn)
        self.values[:, :, position] = v
        q = rotate(self.q_norm(q), turn)
        mixed = functional.scaled_dot_product_attention(q, self.keys, self.values, enable_gqa=True)
        x = x + self.out(mixed.reshape(1, -1))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, dim=-1)
        return x + self.down(functional.silu(gate) * up)


@torch.no_grad()
def torch_step_ms() -> float:
    torch.set_default_device("cuda")
    torch.set_default_dtype(torch.bfloat16)
    layers = [torch.compile(Layer(), fullgraph=True) for _ in range(CONFIG["num_hidden_layers"])]
    embedding = torch.nn.Embedding(CONFIG["vocab_size"], WIDTH)
    head = torch.compile(torch.nn.Sequential(norm(WIDTH), linear(WIDTH, CONFIG["vocab_size"])))
    token, position, turn = torch.tensor([0]), torch.tensor([CONTEXT - 1]), torch.rand(2, SIZE)

    def step() -> None:
        x = embedding(token)
        for layer in layers:
            x = layer(x, position, turn)
        token.copy_(head(x).argmax(dim=-1))

    for _ in range(3):
        step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()

    def timed(steps: int = 64) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            graph.replay()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / steps * 1e3

    return statistics.median(timed() for _ in range(5))


def main() -> None:
    # In a process of its own, and first, because JAX keeps most of the card's memory.
    flags = f"--model-path qwen3-8b --load-format dummy --context {CONTEXT} --json"
    command = [sys.executable, "-m", "specjax.eval", "round-cost", *flags.split()]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    ours, theirs = report["results"][0], torch_step_ms()
    print(f"{report['device']}, random weights, {report['read_gb_per_s']:.0f} GB/s")
    print(f"floor                        {ours['floor_ms']:.3f} ms")
    print(f"torch.compile + CUDA graph   {theirs:.3f} ms (PyTorch {torch.__version__})")
    print(f"specjax, plain step          {ours['plain_ms']:.3f} ms")
    print(f"specjax, forced 8-node round {ours['round_ms']:.3f} ms ({ours['ratio']:.3f} steps)")


if __name__ == "__main__":
    main()
