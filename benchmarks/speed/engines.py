"""Starts what is timed: specjax or a peer, in process or as a server, from specjax's options."""

import dataclasses
import multiprocessing
import os
import shutil
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax

from benchmarks import peers
from benchmarks.speed.setup import SHAPE, Figures, Setup
from specjax import Engine, EngineError, EngineOptions
from specjax.eval.timing import Run, run_engine
from specjax.runner.memory.dry_run import Footprint, dry_run

type Options = dict[str, Any]

# What vLLM reads from a published config, and the built-in shapes leave out.
_QWEN3 = {"dtype": "bfloat16", "hidden_act": "silu", "bos_token_id": 151643, "eos_token_id": 151645}
_DSPARK = {"markov_head_type": "vanilla", "projector_type": "dspark", "attention_mode": "gqa"}
_DSPARK_BLOCK = {"mask_token_id": 151669, "target_layer_ids": [1, 9, 17, 25, 33]}
_DECLARED = {
    "int4": {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False},
    "nvfp4": {
        "quant_method": "modelopt",
        "quant_algo": "NVFP4",
        "group_size": 16,
        "ignore": ["lm_head"],
    },
}


def footprint(options: Options) -> Footprint:
    return dry_run(EngineOptions(**options), 2**40)


class InProcess:
    """A compiled engine. Calling it times requests, as a `Generate` does."""

    def __init__(self, options: Options, setup: Setup) -> None:
        self.engine = engine = Engine(**options, mem_fraction_static=1.0)
        if engine.pool_tokens + engine.options.page_size <= options["max_total_tokens"]:
            raise EngineError(f"memory is left for only {engine.pool_tokens} tokens of KV cache")
        self.warm_up(setup)

    def warm_up(self, setup: Setup) -> None:
        self.engine.warm_up(reuse=True)

    def __call__(self, *requests: Any) -> Run:
        run = run_engine(self.engine, *requests)
        is_exact = self.engine.model.kernels.row_invariant  # Only then are outputs compared.
        return run if is_exact else dataclasses.replace(run, results=[])


def over_http(options: Options, setup: Setup) -> peers.Generate:
    flags = peers.as_flags(options | {"mem_fraction_static": 1.0, "grpc_port": 0})
    return peers.serve([sys.executable, "-m", "specjax", "serve", *flags], "/flush_cache")


def _vllm_options(options: Options, setup: Setup) -> Options:
    """The same model, drafter and capacity."""
    jax.config.update("jax_platforms", "cpu")  # Sizing must not take the memory meant for vLLM.
    cache_bytes = footprint(options).token * options["max_total_tokens"]
    capacity = options["context_length"], options["max_running_requests"], cache_bytes
    theirs = peers.vllm_options(options["model_path"], *capacity)
    theirs |= {"enable_prefix_caching": False, "skip_tokenizer_init": True}
    if options.get("load_format") == "dummy":
        scheme = options["quantization"]
        declared = {"quantization_config": _DECLARED[scheme]} if scheme in _DECLARED else {}
        model = setup.shape(SHAPE, architectures=["Qwen3ForCausalLM"], **_QWEN3, **declared)
        theirs |= {"model": model, "load_format": "dummy"}
        theirs |= {"quantization": "fp8"} if scheme == "fp8" else {}
    if options["speculative_algorithm"] == "DSPARK":
        block = _DSPARK | _DSPARK_BLOCK | {"markov_rank": 256}
        theirs["speculative_config"] = {
            "method": "dspark",
            "model": setup.shape("qwen3-8b-dspark", **_QWEN3, **_DSPARK, dflash_config=block),
            "num_speculative_tokens": options["speculative_num_draft_tokens"] - 1,
            "rejection_sample_method": "synthetic",
            "synthetic_acceptance_length": 1.0,
        }
    return theirs


def vllm(options: Options, setup: Setup) -> peers.Generate:
    return peers.Peer(setup.peer_python, "vllm", **_vllm_options(options, setup)).generate


def vllm_over_http(options: Options, setup: Setup) -> peers.Generate:
    theirs = _vllm_options(options, setup)
    command = setup.peer_python, "-m", "vllm.entrypoints.cli.main", "serve", theirs.pop("model")
    return peers.serve([*command, *peers.as_flags(theirs)])


def assisted(options: Options, setup: Setup) -> peers.Generate:
    models = {"model": setup.model, "assistant": setup.assistant}
    return peers.Peer(setup.peer_python, "assisted", **models).generate


def _seconds_to_ready(options: Options, began: float) -> float:
    """Until every step is compiled, as a server starts, but for the target's weights."""
    jax.devices()
    loading = time.time()
    plain = {"speculative_algorithm": "NONE", "speculative_draft_model_path": None}
    with Engine(**options | plain | {"max_total_tokens": 64}) as loaded:
        jax.block_until_ready(loaded.model)
    loading = time.time() - loading
    with loaded.sibling(**{key: options[key] for key in (*plain, "max_total_tokens")}) as made:
        made.warm_up(reuse=True)
        return time.time() - began - loading


def _start_cache(setup: Setup) -> Path:
    return Path(setup.scratch, "start-cache")


def start(options: Options, setup: Setup, cold: bool) -> Iterator[Figures]:
    """A new process with an empty compile cache, or with what a cold start left there."""
    cache = _start_cache(setup)
    if cold:
        shutil.rmtree(cache, ignore_errors=True)
    elif not cache.exists():
        yield from start(options, setup, cold=True)
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(cache)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        seconds = fresh.submit(_seconds_to_ready, options, time.time()).result()
    yield {"cold_start_s" if cold else "warm_start_s": seconds}


def after_start(options: Options, setup: Setup) -> InProcess:
    """Loads the steps that `start` compiled for the same options, if it has run."""
    if (cache := _start_cache(setup)).exists():
        jax.config.update("jax_compilation_cache_dir", str(cache))
    return InProcess(options, setup)
