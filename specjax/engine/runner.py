"""Launches steps on the device. Nothing here waits for one."""

import functools
import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from specjax.drafters import Drafter, Tree
from specjax.engine import helpers
from specjax.engine.admission import Admitter, as_arrays
from specjax.engine.compiling import compile_all
from specjax.engine.memory import Budget
from specjax.engine.packing import pack, unpack
from specjax.engine.programs import Blueprint, Preview, Program, Types, types_of
from specjax.engine.steps import Guide, Outcome
from specjax.engine.store import Store
from specjax.layers.sharding import sharding_of
from specjax.models.decoder import Decoder
from specjax.sampling.logprobs import Logprobs
from specjax.scheduler.scheduler import Stay, Step
from specjax.scheduler.shapes import Shape
from specjax.step.cache import Batch, Cache, Slots, idle_slot, new_cache
from specjax.step.score import TILE

logger = logging.getLogger(__name__)


type Pending[T] = Callable[[], T]  # On its way to the host. Calling it waits.


class Runner:
    """Only `prepare`, `fill` and `execute` touch the device, so other hosts can replay them."""

    def __init__(
        self,
        model: Decoder,
        drafter: Drafter,
        budget: Budget,
        force_single_token: bool,
        most_repeats: int,
    ) -> None:
        self.layout, self.compile_seconds = budget.layout, 0.0
        self.executables: dict[Program, jax.stages.Compiled] = {}
        self._platform, self._everywhere = model.device.platform, sharding_of(model.mesh, ())
        self._prefilled: jax.Array | None = None
        self._repeats = {n: self._placed(np.int32(n)) for n in range(1, most_repeats + 1)}
        self._unguided: dict[Shape, jax.Array] = {}
        self._results: dict[Program, Types] = {}  # Of what each program sends back.

        modules = self._placed((model, drafter))
        # Flattened once: walking the modules at every call would cost milliseconds.
        self._weights = jax.tree.leaves(modules)
        self.cache: Cache = self._placed(new_cache(model, drafter, self.layout))
        self._admit = Admitter(self.cache, idle_slot(model.config, self.layout), self._everywhere)
        (model_types, drafter_types), cache_types = types_of((modules, self.cache))
        settings = drafter.num_nodes, budget.chunk, force_single_token, most_repeats
        self.blueprint = Blueprint(model_types, drafter_types, cache_types, *settings)

    def prepare(self, programs: Iterable[Program]) -> None:
        """Compiles those of `programs` that aren't compiled yet."""
        self._compile({p: helpers.unhelped for p in programs if p not in self.executables})

    def prepare_from_store(self, programs: Sequence[Program], root: Path) -> None:
        """`prepare`, which first loads what an earlier process has kept, and keeps the rest."""
        store = Store.of(root, self.blueprint)
        wanted = [p for p in dict.fromkeys(programs) if p not in self.executables]
        with ThreadPoolExecutor() as threads:
            for program, kept in zip(wanted, threads.map(store.load, wanted), strict=True):
                if kept:
                    executable, self._results[program] = kept
                    self._add(program, executable)

            # Saving holds Python's lock for a second a step, so it begins while others compile.
            def keep(program: Program, executable: jax.stages.Compiled) -> None:
                threads.submit(store.save, program, executable, self._results[program])

            missing = [p for p in wanted if p not in self.executables]
            with helpers.exporting(self.blueprint, missing) as exports:
                self._compile(exports, keep)

    def fill(self, *arrays: np.ndarray) -> None:
        self.cache = self._admit(self.cache, *arrays)

    def execute(self, program: Program, *arrays: np.ndarray) -> jax.Array:
        """Returns its packed result."""
        run = functools.partial(self.executables[program], self._weights)
        if program == "score":
            return run(self._prefilled, *arrays)[0]
        batch = Batch(*arrays[:2])
        if isinstance(program, Preview):
            return run(self.cache, batch)[0]
        repeats, guide = self._repeats[int(arrays[2])], (*arrays, self._unguided[program])[3]
        words, self.cache, self._prefilled = run(self.cache, batch, repeats, guide)
        return words

    def admit(self, slot: int, request: Slots) -> None:
        self.fill(*as_arrays(slot, request))

    def launch(self, step: Step, guide: Guide | None) -> Pending[list[Outcome]]:
        """The outcome of each of its rounds."""
        batch, guides = self._batch(step.shape.rows, step.stays), [pack(guide)] if guide else []
        stacked = self._pending(step.shape, *batch, np.array(step.repeats), *guides)

        def outcomes() -> list[Outcome]:
            leaves, structure = jax.tree.flatten(stacked())
            return [
                jax.tree.unflatten(structure, [x[i] for x in leaves]) for i in range(step.repeats)
            ]

        return outcomes

    def preview(self, step: Step) -> Pending[Tree]:
        return self._pending(Preview(step.shape.rows), *self._batch(step.shape.rows, step.stays))

    def score(self, start: int, following: Sequence[int], top_count: int) -> Pending[Logprobs]:
        """For the rows from `start` on, of the prefill that was launched last."""
        tokens = np.pad(np.array(following, np.int32), (0, TILE - len(following)))
        return self._pending("score", pack((np.int32(start), tokens, np.int32(top_count))))

    def _compile(
        self,
        exports: Mapping[Program, helpers.Export],
        when_ready: Callable[..., None] | None = None,
    ) -> None:
        def lower(program: Program) -> jax.stages.Lowered:
            lowered = self.blueprint.lower(program, exports[program]())
            self._results[program] = lowered.result
            return lowered.step

        if jobs := {program: functools.partial(lower, program) for program in exports}:
            logger.info("Compiling %d step%s.", len(jobs), "s" * (len(jobs) > 1))
            start = time.perf_counter()
            for program, executable in compile_all(jobs, self._platform, when_ready).items():
                self._add(program, executable)
            self.compile_seconds += time.perf_counter() - start

    def _add(self, program: Program, executable: jax.stages.Compiled) -> None:
        self.executables[program] = executable
        if isinstance(program, Shape):
            self._unguided[program] = self._placed(pack(self.blueprint.blank_guide(program)))

    def _placed(self, tree: Any) -> Any:
        """Puts arrays on the mesh, but for those that lie on it already."""
        devices = self._everywhere.device_set

        def place(x: Any) -> jax.Array:
            there = getattr(x, "committed", False) and x.sharding.device_set == devices
            return x if there else jax.device_put(x, self._everywhere)

        return jax.tree.map(place, tree)

    def _batch(self, rows: int, stays: Sequence[Stay]) -> tuple[np.ndarray, np.ndarray]:
        batch = self.blueprint.blank_batch(rows)
        for row, stay in enumerate(stays):
            batch.slots[row], batch.page_table[row, : len(stay.pages)] = stay.slot, stay.pages
        return batch.slots, batch.page_table

    def _pending(self, program: Program, *arrays: np.ndarray) -> Pending[Any]:
        words = self.execute(program, *arrays)
        words.copy_to_host_async()
        return lambda: unpack(np.asarray(words), self._results[program])
