"""Launches steps on the device. Nothing here waits for one."""

import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np

from specjax.drafters import Drafter, Tree
from specjax.engine import steps
from specjax.engine.admission import Admitter, as_arrays
from specjax.engine.compiling import compile_all
from specjax.engine.memory import Budget
from specjax.engine.packing import pack, unpack
from specjax.engine.steps import Guide, Outcome
from specjax.engine.store import Store
from specjax.layers.sharding import sharding_of
from specjax.models.decoder import Decoder
from specjax.sampling.logprobs import Logprobs
from specjax.scheduler.scheduler import Stay, Step
from specjax.scheduler.shapes import Shape
from specjax.step.cache import Batch, Cache, Slots, idle_slot, new_cache
from specjax.step.round import propose
from specjax.step.score import TILE, score

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Preview:
    """A round's proposal alone, which the host needs to see in order to apply a grammar."""

    rows: int


type Pending[T] = Callable[[], T]  # On its way to the host. Calling it waits.
type Program = Shape | Preview | Literal["score"]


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
        self._force_single_token, self._nodes = force_single_token, drafter.num_nodes
        self._platform, self._vocab_size = model.device.platform, model.config.vocab_size
        self._everywhere = sharding_of(model.mesh, ())
        # Every prefill returns its hidden states in this one shape, so one program scores them.
        hidden = budget.chunk, model.config.width
        self._hidden = jax.ShapeDtypeStruct(hidden, model.dtype, sharding=self._everywhere)
        self._prefilled: jax.Array | None = None
        self._repeats = {n: self._placed(np.int32(n)) for n in range(1, most_repeats + 1)}
        self._unguided: dict[Shape, jax.Array] = {}
        self._results: dict[Program, Any] = {}  # The shapes of what each program sends back.

        # Flattened once: walking the modules at every call would cost milliseconds.
        self._weights, self._structure = jax.tree.flatten(self._placed((model, drafter)))
        self.cache: Cache = self._placed(new_cache(model, drafter, self.layout))
        self._shardings = jax.tree.map(lambda x: x.sharding, self.cache)
        self._admit = Admitter(self.cache, idle_slot(model.config, self.layout), self._everywhere)

    def prepare(self, programs: Iterable[Program]) -> None:
        """Compiles those of `programs` that aren't compiled yet."""
        jobs = {p: functools.partial(self._lower, p) for p in programs if p not in self.executables}
        if jobs:
            logger.info("Compiling %d step%s.", len(jobs), "s" * (len(jobs) > 1))
            start = time.perf_counter()
            for program, executable in compile_all(jobs, self._platform).items():
                self._add(program, executable)
            self.compile_seconds += time.perf_counter() - start

    def prepare_from_store(self, programs: Sequence[Program], root: Path) -> None:
        """`prepare`, which first loads what an earlier process has kept, and keeps the rest."""
        model, drafter = jax.tree.unflatten(self._structure, self._weights)
        settings = self._force_single_token, len(self._repeats), self._hidden.shape
        store = Store.of(root, model.mesh, (model, drafter, self.cache), settings)
        missing = [p for p in dict.fromkeys(programs) if p not in self.executables]
        with ThreadPoolExecutor() as threads:
            found = dict(zip(missing, threads.map(store.load, missing), strict=True))
            for program, kept in found.items():
                if kept:
                    executable, self._results[program] = kept
                    self._add(program, executable)
            self.prepare(programs)
            for program in (program for program, kept in found.items() if not kept):
                threads.submit(
                    store.save, program, self.executables[program], self._results[program]
                )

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

    def blank_guide(self, shape: Shape) -> Guide:
        """One that allows everything, on the host."""
        size = shape.rows, 1 if shape.prefill_width else self._nodes
        tree = Tree(*(np.zeros(size, dtype) for dtype in (np.int32, np.int32, bool, np.float32)))  # type: ignore[arg-type]
        allowed = np.full((*size, -(-self._vocab_size // 32)), 2**32 - 1, np.uint32)
        return Guide(np.zeros(shape.rows, bool), tree, allowed)

    def _add(self, program: Program, executable: jax.stages.Compiled) -> None:
        self.executables[program] = executable
        if isinstance(program, Shape):
            self._unguided[program] = self._placed(pack(self.blank_guide(program)))

    def _placed(self, tree: Any) -> Any:
        """Puts arrays on the mesh, but for those that lie on it already."""
        devices = self._everywhere.device_set

        def place(x: Any) -> jax.Array:
            there = getattr(x, "committed", False) and x.sharding.device_set == devices
            return x if there else jax.device_put(x, self._everywhere)

        return jax.tree.map(place, tree)

    def _batch(self, rows: int, stays: Sequence[Stay]) -> tuple[np.ndarray, np.ndarray]:
        slots = np.full(rows, self.layout.slots, np.int32)
        page_table = np.zeros((rows, self.layout.pages_a_request), np.int32)
        for row, stay in enumerate(stays):
            slots[row], page_table[row, : len(stay.pages)] = stay.slot, stay.pages
        return slots, page_table

    def _pending(self, program: Program, *arrays: np.ndarray) -> Pending[Any]:
        words = self.execute(program, *arrays)
        words.copy_to_host_async()
        return lambda: unpack(np.asarray(words), self._results[program])

    def _lower(self, program: Program) -> jax.stages.Lowered:
        def lower(
            function: Callable[..., Any], held: list[Any], *sent: Any, **options: Any
        ) -> jax.stages.Lowered:
            """The arguments in `held` go as they are; those `sent`, and the result, packed."""

            def step(weights: list[jax.Array], *args: Any) -> Any:
                model, drafter = jax.tree.unflatten(structure, weights)
                unpacked = map(unpack, args[len(held) :], sent)
                result, *kept = function(model, drafter, *args[: len(held)], *unpacked)
                results[program] = jax.eval_shape(lambda: result)
                return pack(result), *kept

            return jax.jit(step, **options).lower(self._weights, *held, *map(pack, sent))

        structure, results = self._structure, self._results
        if program == "score":
            arguments = np.int32(0), np.zeros(TILE, np.int32), np.int32(0)
            return lower(
                lambda model, _, hidden, args: [score(model, hidden, *args)],
                [self._hidden],
                arguments,
            )
        batch = Batch(*self._batch(program.rows, []))
        if isinstance(program, Preview):
            return lower(lambda _, *args: [propose(*args)], [self.cache, batch])
        guide = self.blank_guide(program)
        function: Callable[..., Any] = functools.partial(
            steps.rounds,
            force=self._force_single_token,
            nodes=program.nodes,
            most=len(self._repeats),
        )
        if program.prefill_width:
            function = functools.partial(
                steps.prefill, width=program.prefill_width, rows=self._hidden.shape[0]
            )
        held = [self.cache, batch, self._repeats[1]]
        shardings = self._everywhere, self._shardings, self._everywhere
        return lower(function, held, guide, donate_argnums=1, out_shardings=shardings)
