"""Launches steps on the device. Nothing here waits for one."""

import functools
import time
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from specjax.drafters import CacheLayout, Drafter
from specjax.engine.compiling import compile_all
from specjax.layers.sharding import sharding_of
from specjax.models.decoder import Decoder
from specjax.scheduler.scheduler import Stay
from specjax.scheduler.shapes import Shape
from specjax.step.cache import Batch, Cache, Slots, admit, idle_slot, new_cache
from specjax.step.commit import Accepted
from specjax.step.prefill import prefill_chunk
from specjax.step.round import propose, verify


class Runner:
    def __init__(
        self, model: Decoder, drafter: Drafter, layout: CacheLayout, force_single_token: bool
    ) -> None:
        self.layout, self.compile_seconds = layout, 0.0
        self.executables: dict[Shape, jax.stages.Compiled] = {}
        self._force_single_token = force_single_token
        self._platform = model.mesh.devices.flat[0].platform
        everywhere = sharding_of(model.mesh, ())

        def placed(tree: Any) -> Any:
            """Puts arrays on the mesh, but for those that already say where they live."""
            return jax.tree.map(
                lambda x: x if getattr(x, "committed", False) else jax.device_put(x, everywhere),
                tree,
            )

        # Flattened once: walking the modules at every call would cost milliseconds.
        self._weights, self._structure = jax.tree.flatten(placed((model, drafter)))
        self.cache: Cache = placed(new_cache(model, drafter, layout))
        self._shardings = jax.tree.map(lambda x: x.sharding, self.cache)
        filling = jax.jit(admit, donate_argnums=0, out_shardings=self._shardings)
        self._admit = filling.lower(
            self.cache, np.int32(0), idle_slot(model.config, layout)
        ).compile()

    def prepare(self, shapes: Iterable[Shape]) -> None:
        """Compiles those of `shapes` that aren't compiled yet."""
        jobs = {s: functools.partial(self._lower, s) for s in shapes if s not in self.executables}
        if jobs:
            start = time.perf_counter()
            self.executables |= compile_all(jobs, self._platform)
            self.compile_seconds += time.perf_counter() - start

    def admit(self, slot: int, request: Slots) -> None:
        self.cache = self._admit(self.cache, np.int32(slot), request)

    def launch(self, shape: Shape, stays: Sequence[Stay]) -> Accepted:
        """Returns arrays that are on their way to the host."""
        batch = self._batch(shape, stays)
        self.cache, accepted = self.executables[shape](self._weights, self.cache, batch)
        return jax.copy_to_host_async(accepted)

    def _batch(self, shape: Shape, stays: Sequence[Stay]) -> Batch:
        slots = np.full(shape.rows, self.layout.slots, np.int32)
        page_table = np.zeros((shape.rows, self.layout.pages_a_request), np.int32)
        for row, stay in enumerate(stays):
            slots[row], page_table[row, : len(stay.pages)] = stay.slot, stay.pages
        return Batch(slots, page_table)

    def _lower(self, shape: Shape) -> jax.stages.Lowered:
        structure, force = self._structure, self._force_single_token

        def step(weights: list[jax.Array], cache: Cache, batch: Batch) -> tuple[Cache, Accepted]:
            model, drafter = jax.tree.unflatten(structure, weights)
            if shape.prefill_width:
                return prefill_chunk(model, drafter, cache, batch, width=shape.prefill_width)
            tree = propose(drafter, cache, batch)
            return verify(model, drafter, cache, tree, batch, force_single_token=force)

        jitted = jax.jit(step, donate_argnums=1, out_shardings=(self._shardings, None))
        return jitted.lower(self._weights, self.cache, self._batch(shape, []))
