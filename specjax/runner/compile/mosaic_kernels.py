"""Compiles Mosaic GPU kernels ahead of the programs that call them.

Mosaic and XLA give LLVM different options, which are global, so in one process only one of the two
can generate code at a time. Programs that each needed both by turns would mostly wait for each
other. But Mosaic keeps what it has compiled, so the kernels can all go first, side by side.
"""

import re
from collections.abc import Iterator
from concurrent.futures import Executor, Future, wait
from typing import Any

import jax
from jax.extend import core

type Modules = dict[str, bytearray]  # Serialized exports, by Mosaic's hash of their kernel.

_HASH = re.compile(r'kernel_hash = "((?:[^"\\]|\\.)*)"')


def _lowered_kernels(jaxpr: Any) -> Iterator[jax.export.Exported]:
    """Those of `lowered_once` that the program turned out to need."""
    left = [jaxpr]
    seen = set[Any]()
    while left:
        for equation in left.pop().eqns:
            if equation.primitive.name == "lowered_once":
                yield from filter(None, [vars(equation.params["kernel"]).get("exported")])
            inner = set(core.jaxprs_in_params(equation.params)) - seen
            seen |= inner
            left += inner


def modules_of(lowered: jax.stages.Traced) -> Modules:
    """The kernels of a program that has been lowered."""
    return {
        found[1]: kernel.serialize()
        for kernel in _lowered_kernels(lowered.jaxpr)
        if (found := _HASH.search(kernel.mlir_module()))
    }


class KernelCompiler:
    """A kernel that fails here is no error: the program that calls it compiles it again."""

    def __init__(self, threads: Executor, device: Any, options: dict[str, Any]) -> None:
        self._threads = threads
        self._sharding = jax.sharding.make_single_device_sharding(device)
        self._options = options
        self.started: dict[str, Future[None]] = {}

    def start(self, modules: Modules) -> None:
        for key in modules.keys() - self.started.keys():
            self.started[key] = self._threads.submit(self._compile, modules[key])

    def wait(self) -> None:
        wait(self.started.values())

    def _compile(self, module: bytearray) -> None:
        kernel = jax.export.deserialize(module)
        types = (
            jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self._sharding) for x in kernel.in_avals
        )
        jax.jit(kernel.call).lower(*types).compile(self._options)
