"""Whether steady decoding compiles anything, or waits for the step that it has just launched."""

import collections
import contextlib
import dataclasses
import re
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from specjax import Engine, SamplingParams
from specjax.eval import inside
from specjax.eval.doctor.finding import Finding
from specjax.eval.doctor.setup import Setup, filler
from specjax.eval.prompts import longest_request
from specjax.runner.model_runner import ModelRunner
from specjax.runner.signature import Program

EVERY_OPTION = SamplingParams(
    max_new_tokens=16,
    min_new_tokens=2,
    top_k=40,
    top_p=0.9,
    min_p=0.01,
    repetition_penalty=1.2,
    frequency_penalty=0.2,
    presence_penalty=0.2,
    logit_bias={4: 1},
    top_logprobs=5,
    ignore_eos=True,
    seed=0,
)
_NON_BLOCKING_ATTRIBUTES = (
    "copy_to_host_async",
    "shape",
    "dtype",
    "size",
    "ndim",
    "nbytes",
    "sharding",
)


class _WatchedArray(np.lib.mixins.NDArrayOperatorsMixin):
    """Wraps a step's output array, and calls `on_read` when the host reads its value."""

    def __init__(self, value: jax.Array, on_read: Callable[[], None]) -> None:
        self.value = value
        self._on_read = on_read

    def __getattr__(self, name: str) -> Any:
        if name not in _NON_BLOCKING_ATTRIBUTES and not name.startswith("_"):
            self._on_read()
        return getattr(self.value, name)

    def __array__(self, *args: Any, **options: Any) -> np.ndarray:
        self._on_read()
        return self.value.__array__(*args, **options)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return getattr(ufunc, method)(*map(np.asarray, inputs), **options)

    def __getitem__(self, index: Any) -> Any:
        return np.asarray(self)[index]

    def __len__(self) -> int:
        return len(self.value)


def _unwrap(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.value if isinstance(x, _WatchedArray) else x, tree)


def _caller() -> str:
    ours = __file__, *(str(Path(module.__file__ or "").parent) for module in (jax, np))
    frame = next(x for x in traceback.extract_stack()[::-1] if not x.filename.startswith(ours))
    return f"{'/'.join(Path(frame.filename).parts[-2:])}:{frame.lineno}, in {frame.name}"


@dataclasses.dataclass
class Watch:
    launches: int = 0
    # The steps whose outputs the host has read, counted from 1.
    opened: set[int] = dataclasses.field(default_factory=set)
    # The steps that were read before the next launch, each with the reader's source location.
    early: dict[int, str] = dataclasses.field(default_factory=dict)

    @property
    def waits(self) -> list[str]:
        """Nothing follows the last step, so the host has to wait for that one."""
        return [where for step, where in self.early.items() if step < self.launches]

    def wrap(self, program: Program, executable: Callable[..., Any]) -> Callable[..., Any]:
        def launch(*args: Any) -> Any:
            def on_read() -> None:
                self.opened.add(step)
                if step >= self.launches:
                    self.early.setdefault(step, _caller())

            step = self.launches + 1
            if program.stage not in ("draft", "forward"):  # Those only begin a step.
                self.launches = step
            return jax.tree.map(lambda x: _WatchedArray(x, on_read), executable(*_unwrap(args)))

        return launch


@contextlib.contextmanager
def watched(engine: Engine) -> Iterator[Watch]:
    """Detects host syncs by the order of reads and launches. Send one batch, already compiled."""

    def begin(runner: Any) -> tuple[Any, Any]:
        executables = runner.executables
        admit = runner._admit._fill
        runner.executables = {k: watch.wrap(k, x) for k, x in executables.items()}
        runner._admit._fill = lambda *args: admit(*_unwrap(args))
        return executables, admit

    def end(runner: ModelRunner) -> None:
        runner.executables, runner._admit._fill = real
        runner.state = _unwrap(runner.state)

    watch = Watch()
    real = inside.on_runner(engine, begin)
    yield watch
    inside.on_runner(engine, end)


def _compiles(setup: Setup) -> Finding:
    def listen(event: str, duration_secs: float, **more: Any) -> None:
        if event.endswith("/compile/backend_compile_duration"):
            compiled.append(str(more.get("fun_name", "a function")))

    engine = setup.engine
    compiled = list[str]()
    longest = min(longest_request(engine) // 2, 300)
    lengths = [1 + 97 * i % longest for i in range(min(engine.max_running_requests, 8) + 1)]
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        engine.generate(setup.prompts[:1], SamplingParams(max_new_tokens=4, temperature=0))
        engine.generate([filler(engine.tokenizer, n) for n in lengths], EVERY_OPTION)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    if not compiled:
        return Finding(
            "compiles", "ok", "none after warm-up, over new lengths, batches and options"
        )
    return Finding(
        "compiles",
        "fault",
        f"{len(compiled)} after warm-up: {', '.join(list(dict.fromkeys(compiled))[:5])}",
        "a shape or a request's option reaches jit as a constant, or JAX runs outside a step",
        "set JAX_EXPLAIN_CACHE_MISSES=1 to see which",
    )


def _waits(setup: Setup) -> Finding:
    engine = setup.engine
    check = "host waits"
    if any(
        re.search(r'custom_call_target="[^"]*callback', x) for x in inside.program_texts(engine)
    ):
        cause = "a host wait in the round: a callback or a debug print stops the device for Python"
        return Finding(check, "fault", "a step calls back to the host", cause, "take it out")
    if engine.options.disable_overlap_schedule:
        cause = "disable_overlap_schedule asks for that"
        advice = "leave it out"
        return Finding(check, "warning", "the host waits for every step", cause, advice)
    with watched(engine) as watch:
        engine.generate(setup.prompts[:1], dataclasses.replace(EVERY_OPTION, max_new_tokens=48))
    if not watch.waits:
        return Finding(check, "ok", f"none in {watch.launches} steps")
    ((where, _),) = collections.Counter(watch.waits).most_common(1)
    return Finding(
        check,
        "fault",
        f"the host read {len(watch.waits)} of {watch.launches} steps before launching the next",
        f"a host wait in the round, at {where}",
        "keep that value on the device, or read it after the next launch",
    )


def probe(setup: Setup) -> Iterator[Finding]:
    setup.engine.warm_up()
    yield _compiles(setup)
    yield _waits(setup)
