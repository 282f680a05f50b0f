"""The families with windows or recurrent layers, each against what the device allows."""

import functools
from collections.abc import Iterator

import jax

from benchmarks.speed import engines, workloads
from benchmarks.speed.engines import InProcess
from benchmarks.speed.setup import Figures, Setup
from specjax import Engine, SamplingParams
from specjax.eval import roofline
from specjax.eval.prompts import random_prompts
from specjax.eval.round_cost import FreeDrafts
from specjax.eval.timing import run_engine
from specjax.layers.mlp import GatedMlp
from specjax.models.decoder import Decoder
from specjax.models.stack import Layer

SHAPES = "qwen3.5-27b", "qwen3.5-35b-a3b", "gpt-oss-20b", "gemma-4-31b"
BATCHES = 1, 32
PROMPT = 8192
_NODES = 16
_DEPTHS = {"chain": 15, "tree": 7}
_MEAN_CONTEXT = 1024  # Over the steps that `workloads.rounds` times.
_CHUNK = 2048  # An engine's, on a GPU.
_LONG_REQUEST = 65_536


class Family(InProcess):
    """It compiles only the steps that the workloads take, since deep models compile slowly."""

    def warm_up(self, setup: Setup) -> None:
        for batch in setup.sizes(*BATCHES):
            _prime(self.engine, setup.size(workloads.ROUND_PROMPT), batch)
        _prime(self.engine, setup.size(PROMPT), 1)


class WithTrees(Family):
    """It also has engines whose rounds verify a tree that is free to draft, and commit a token."""

    def warm_up(self, setup: Setup) -> None:
        super().warm_up(setup)
        context = setup.size(workloads.ROUND_PROMPT) + 256
        forced = {"force_single_token_verify": True, "max_running_requests": 1}
        forced |= {"max_total_tokens": context, "context_length": context}
        self.drafting = {
            name: self.engine.sibling(drafter=FreeDrafts(_NODES, depth), **forced)
            for name, depth in _DEPTHS.items()
        }
        for engine in self.drafting.values():
            _prime(engine, setup.size(workloads.ROUND_PROMPT), 1)


def _prime(engine: Engine, length: int, batch: int) -> None:
    """The first request still decodes when the last begins, as in the timed runs."""
    params = SamplingParams(max_new_tokens=batch + 1, temperature=0, ignore_eos=True)
    engine.generate(random_prompts(engine, [length] * batch), params)


def trees(timed: WithTrees, setup: Setup) -> Iterator[Figures]:
    def round_ms(engine: Engine) -> float:
        (figures,) = workloads.rounds(functools.partial(run_engine, engine), setup, [1])
        return figures["round_ms_1"]

    plain = round_ms(timed.engine)
    for name, engine in timed.drafting.items():
        forced = round_ms(engine)
        yield {f"round_ms_{name}": forced, f"cost_of_{name}": forced / plain}


def steps(timed: InProcess, setup: Setup) -> Iterator[Figures]:
    rate = roofline.read_rate()
    measured = workloads.rounds(timed, setup, BATCHES)
    for batch, figures in zip(setup.sizes(*BATCHES), measured, strict=True):
        moved = roofline.step_bytes(timed.engine.model, setup.size(_MEAN_CONTEXT), batch)
        share = 1e3 * moved / rate / figures[f"round_ms_{batch}"]
        yield figures | {f"share_of_floor_{batch}": share}


def matmul_seconds(model: Decoder, rows: int) -> float:
    """For the matmuls of a dense model's layers, on its own weights and kernels."""
    kernels = model.kernels
    rows = kernels.padded_rows(rows)

    def matrices(layer: Layer) -> list[jax.Array]:
        assert isinstance(layer.mlp, GatedMlp)
        mixer = [x for x in jax.tree.leaves(layer.attention) if x.ndim == 2]
        return [layer.mlp.gate[...], layer.mlp.up[...], layer.mlp.down[...], *mixer]

    @jax.jit
    def one_layer(inputs: dict[int, jax.Array], weights: list[jax.Array]) -> list[jax.Array]:
        gate, up, *others = weights
        gated = kernels.gated_matmul(inputs[gate.shape[1]], gate, up)
        return [gated, *(kernels.matmul(inputs[w.shape[1]], w) for w in others)]

    def every_layer() -> list[jax.Array]:
        for weights in layers:
            products = one_layer(inputs, weights)
        return products

    layers = list(map(matrices, model.layers))
    widths = {w.shape[1] for weights in layers for w in weights}
    inputs = {k: jax.random.normal(jax.random.key(k), (rows, k), model.dtype) for k in widths}
    return roofline.seconds_per_call(every_layer)


def prefill(timed: InProcess, setup: Setup) -> Iterator[Figures]:
    length = setup.size(PROMPT)
    chunk = setup.chunk or _CHUNK
    (figures,) = workloads.first_token(timed, setup, [PROMPT])
    matmuls_ms = 1e3 * matmul_seconds(timed.engine.model, chunk) * length / chunk
    cost = figures[f"first_token_ms_{length}"] / matmuls_ms
    yield figures | {f"matmuls_ms_{length}": matmuls_ms, "prefill_over_matmuls": cost}


def cache(timed: InProcess, setup: Setup) -> Iterator[Figures]:
    """The most that one long request holds, as `--dry-run` reckons it."""
    length = setup.size(_LONG_REQUEST)
    model = {"model_path": timed.engine.options.model_path, "speculative_algorithm": "NONE"}
    sizes = {"context_length": length, "chunked_prefill_size": setup.chunk or _CHUNK}
    yield {f"cache_gb_{length}": engines.footprint(model | sizes).request / 1e9}
