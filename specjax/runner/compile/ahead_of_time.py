"""Compiles ahead of time, in parallel, through JAX's persistent cache."""

import contextlib
import gc
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from specjax.loading.repeatable import UNTUNED
from specjax.progress import track
from specjax.runner.compile.cache_limit import default_cache_root, prune_caches


def use_persistent_cache() -> None:
    """Keeps executables in the user's cache folder, unless JAX has been given another."""
    if jax.config.jax_compilation_cache_dir is None:
        compilation_cache.set_cache_dir(str(default_cache_root()))
        compilation_cache.reset_cache()
    # On a full or read-only disk, JAX would say so for every program, and then run as usual.
    warnings.filterwarnings("ignore", "Error writing persistent compilation cache entry")
    prune_caches()


def compiler_options(platform: str) -> dict[str, Any]:
    options: dict[str, Any] = {"xla_allow_excess_precision": False}
    if platform == "gpu":
        # Outside a CUDA graph, a branch or a loop makes the host wait for its condition.
        commands = "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,CUDNN,CONDITIONAL,WHILE"
        options["xla_gpu_enable_command_buffer"] = commands
        # This fusion hands kernels views into other buffers, which Mosaic GPU refuses unless
        # aligned.
        options["xla_gpu_enable_dynamic_slice_fusion"] = False
        options |= UNTUNED  # No autotuning: its choice of algorithm could also vary by shape.
    return options


@contextlib.contextmanager
def _gc_paused() -> Iterator[None]:
    """Pauses the garbage collector, which would keep rescanning millions of traced objects."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def compile_all[K](
    lowerings: Mapping[K, Callable[[], jax.stages.Lowered]],
    platform: str,
    when_ready: Callable[[K, jax.stages.Compiled], object] | None = None,
    before_compiling: Callable[[], None] | None = None,
) -> dict[K, jax.stages.Compiled]:
    """Lowers on this thread, since lowering holds the GIL, and compiles on others meanwhile.

    Then this thread calls `when_ready` for each, while the rest still compile. With
    `before_compiling`, none compiles until all are lowered and that has returned.
    """
    steps = {}
    with ThreadPoolExecutor(os.cpu_count()) as threads, _gc_paused():
        tracked = track(lowerings.items(), len(lowerings), "Tracing")
        lowered: Iterable[tuple[K, jax.stages.Lowered]] = ((key, lower()) for key, lower in tracked)
        if before_compiling:
            lowered = list(lowered)
            before_compiling()
        keys = {threads.submit(x.compile, compiler_options(platform)): key for key, x in lowered}
        for future in track(as_completed(keys), len(keys), "Compiling"):
            steps[keys[future]] = future.result()
            if when_ready:
                when_ready(keys[future], future.result())
    if steps:
        prune_caches()
    return {key: steps[key] for key in lowerings}
