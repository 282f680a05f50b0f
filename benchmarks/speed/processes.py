"""Runs each part in a process of its own. Those that fit on the device together start together."""

import contextlib
import gc
import logging
import multiprocessing
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent import futures

import psutil

from benchmarks.speed import engines
from benchmarks.speed.parts import PARTS
from benchmarks.speed.setup import Figures, Setup
from specjax import EngineError

_SLACK = 9e9  # In JAX's pool: for loading weights, timing the read rate, and gaps between arrays.
_OUTSIDE_THE_POOL = 1.5e9  # A process's CUDA context, kernels and graphs.

_figures: Iterator[Figures]  # In a child: what is still to be measured.


def pool_bytes(name: str, setup: Setup, capacity: float) -> float:
    part = PARTS[name]
    if part.gigabytes:
        wanted = part.gigabytes * 1e9
    else:
        need = engines.footprint(part.options(setup))
        cache = need.costs.total(need.layout)
        wanted = need.weights + need.slots + need.workspace + cache + _SLACK
    return min(wanted, capacity - _OUTSIDE_THE_POOL)


def waves(pools: Mapping[str, float], capacity: float, at_once: int) -> list[list[str]]:
    """Puts each part into the first wave that has room for it."""
    found: list[list[str]] = []
    for name in pools:
        for wave in found:
            together = sum(pools[x] + _OUTSIDE_THE_POOL for x in (*wave, name))
            if len(wave) < at_once and together <= capacity:
                wave.append(name)
                break
        else:
            found.append([name])
    return found


def _start(name: str, chosen: Sequence[str], setup: Setup, share: float) -> None:
    global _figures
    # A pool that grows on demand doubles its size, and would crowd the other processes out.
    os.environ.pop("XLA_CLIENT_MEM_FRACTION", None)
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(share)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "true"
    logging.basicConfig(format=f"{name}: %(message)s")
    part = PARTS[name]
    timed = part.start(part.options(setup), setup)
    _figures = (x for key in [*chosen] * setup.repeats for x in part.workloads[key](timed, setup))
    gc.collect()
    gc.freeze()  # Scanning the objects left by tracing would hold the GIL for many rounds.


def _measure() -> Figures | None:
    return next(_figures, None)


class Child:
    """A part's process, which takes `share` of a GPU's memory."""

    def __init__(self, name: str, chosen: Sequence[str], setup: Setup, share: float) -> None:
        self._pool = futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._pid = self._pool.submit(os.getpid)
        self._ready = self._pool.submit(_start, name, chosen, setup, share)
        self._late = False

    def wait(self, deadline: float) -> None:
        """Ends the child if it isn't ready by then, so that it disturbs no timing."""
        if futures.wait([self._ready], deadline - time.monotonic()).not_done:
            self._late = True
            self.close()

    def measure(self) -> Figures | None:
        """The part's next figures, or None after its last."""
        if self._late:
            raise EngineError("it wasn't ready within --start-timeout")
        self._ready.result()
        return self._pool.submit(_measure).result()

    def close(self) -> None:
        """Ends the child, and the servers and peers that it started, and frees their memory."""
        if self._pid is None:
            return
        with contextlib.suppress(futures.BrokenExecutor, psutil.NoSuchProcess):
            child = psutil.Process(self._pid.result())
            descendants = child.children(recursive=True)
            for process in [*descendants, child]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(descendants, timeout=3)
        self._pid = None
        self._pool.shutdown()
