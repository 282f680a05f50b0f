"""Lowers steps in worker processes, because tracing Hopper's kernels holds the GIL for minutes.

A worker is this module, run as a program. It gets only a `StepSignature`, and never touches a
device. `multiprocessing` won't do: it would fork JAX's threads, or run the user's script again.
"""

import contextlib
import copy
import functools
import gc
import io
import itertools
import logging
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
from flax import nnx
from jax.sharding import Mesh

import pallas_kernels
from specjax.errors import EngineError
from specjax.parallel.collectives import MeshKernels, on_mesh
from specjax.runner.compile import patches
from specjax.runner.signature import Exported, Program, StepSignature

logger = logging.getLogger(__name__)

type Export = Callable[[], Exported | None]  # Calling it waits. None leaves the work to the caller.

# By kernel back end. The others lower about as fast as a worker starts.
_PLATFORMS = {"hopper": "cuda"}
_FEWEST_CORES = 4
_LEAST_EFFORT = 12  # Less is done before a worker could start and finish its share.


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1


_REPLICAS_AT_ONCE = threading.Semaphore(max(1, _cores() // 16))  # Each starts about 16 workers.


def _effort(programs: Sequence[Program]) -> int:
    """Roughly the seconds that one process takes to lower them. It lowers each kernel once."""
    layers = {x.rows for x in programs if x.stage in ("forward", "loop")}
    sampling = {x.rows for x in programs if x.stage in ("accept", "loop")}
    drafting = {x.drafted for x in programs if x.drafted}
    return len(programs) + 3 * len(layers) + 2 * len(sampling) + 4 * len(drafting)


def _shares(programs: Sequence[Program], most: int) -> list[list[Program]]:
    """Even shares, each with its slowest program first, so that no core is left to finish alone."""
    shares: list[list[Program]] = [[] for _ in programs[:most]]
    for program in sorted(programs, key=lambda x: _effort([x]), reverse=True):
        # The new total counts, and so does what the program adds to it.
        min(shares, key=lambda x: 3 * _effort([*x, program]) - _effort(x)).append(program)
    return [share for share in shares if share]


def _kernels(name: str) -> pallas_kernels.Kernels:
    return pallas_kernels.hopper() if name == "hopper" else pallas_kernels.REFERENCE


class _NotBuiltInError(Exception):
    """The steps run a user's own code, which a worker may lack."""


class _Pickler(pickle.Pickler):
    """Devices and kernels can't be pickled, so this pickles how to rebuild them."""

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, Mesh):
            return copy.copy, (thing.abstract_mesh,)
        if isinstance(thing, MeshKernels):
            return on_mesh, (thing.local, thing.mesh)
        if isinstance(thing, pallas_kernels.Kernels):
            if thing is not _kernels(thing.name):
                raise _NotBuiltInError
            return _kernels, (thing.name,)
        is_own = not type(thing).__module__.startswith(("specjax.", "flax."))
        if isinstance(thing, nnx.Module) and is_own:
            raise _NotBuiltInError
        return NotImplemented


def _environment() -> dict[str, str]:
    from pallas_kernels.common import mosaic

    return {
        "JAX_PLATFORMS": "cpu",
        "PYTHONPATH": os.pathsep.join(sys.path),
        mosaic.MULTIPROCESSORS_VARIABLE: str(mosaic.multiprocessors()),
    }


class _Worker:
    """A worker process. It writes each export to `folder`, then prints a line to signal it."""

    def __init__(
        self, folder: Path, job: bytes, share: Sequence[Program], warn: Callable[..., None]
    ) -> None:
        self._folder = folder
        self._warn = warn
        (folder / "job").write_bytes(job)
        (folder / "share").write_bytes(pickle.dumps(share))
        with (folder / "log").open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, folder],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                env=os.environ | _environment(),
            )

    def exported(self, index: int) -> Exported | None:
        file = self._folder / str(index)
        assert self._process.stdout
        while not file.exists() and self._process.stdout.readline():
            pass
        if file.exists():
            return pickle.loads(file.read_bytes())
        if (status := self._process.wait()) == -signal.SIGINT:  # Ctrl-C reaches workers too.
            raise EngineError("compiling was interrupted")
        log_tail = (self._folder / "log").read_text(errors="replace")[-1000:]
        self._warn("A helper ended with status %d, so this takes longer:\n%s", status, log_tail)
        return None

    def close(self) -> None:
        with self._process:
            self._process.kill()


def _start(
    stack: contextlib.ExitStack, signature: StepSignature, programs: Sequence[Program]
) -> dict[Program, Export]:
    job = io.BytesIO()
    platform = _PLATFORMS[signature.model.kernels.name]
    _Pickler(job).dump((jax.config.values, patches.definitions(), signature, platform))
    warn_once = functools.cache(logger.warning)
    stack.enter_context(_REPLICAS_AT_ONCE)
    started = []
    for share in _shares(programs, _cores()):
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="specjax-")))
        worker = _Worker(folder, job.getvalue(), share, warn_once)
        stack.callback(worker.close)
        started.append([(x, functools.partial(worker.exported, i)) for i, x in enumerate(share)])
    return dict(filter(None, itertools.chain(*itertools.zip_longest(*started))))


@contextlib.contextmanager
def exporting(
    signature: StepSignature, programs: Sequence[Program]
) -> Iterator[dict[Program, Export]]:
    """Yields the programs' exports, roughly in order of readiness, or none if workers don't pay.

    A failed worker only warns.
    """
    exports: dict[Program, Export] = {}
    slow = signature.model.kernels.name in _PLATFORMS and _effort(programs) > _LEAST_EFFORT
    with contextlib.ExitStack() as stack:
        if slow and _cores() >= _FEWEST_CORES and jax.process_count() == 1:
            try:
                exports = _start(stack, signature, programs)
            except _NotBuiltInError:
                pass
            except Exception as error:
                logger.warning("A helper can't start, so this takes longer: %s", error)
        yield exports


def _main(folder: Path) -> None:
    gc.disable()  # As `compile_all` does.
    settings, definitions, signature, platform = pickle.loads((folder / "job").read_bytes())
    if names := patches.patched(definitions):
        sys.exit(f"only the engine's own process has the patch to {', '.join(names)}")
    for name, value in jax.config.values.items():
        if not name.startswith("jax_platform") and settings.get(name, value) != value:
            jax.config.update(name, settings[name])
    for index, program in enumerate(pickle.loads((folder / "share").read_bytes())):
        (folder / "next").write_bytes(pickle.dumps(signature.export(program, platform)))
        (folder / "next").replace(folder / str(index))
        print(flush=True)


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
