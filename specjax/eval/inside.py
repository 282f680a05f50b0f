"""The few looks inside an engine that diagnosis needs."""

from collections.abc import Callable

from specjax import Engine
from specjax.engine.runner import Runner


def on_runner[T](engine: Engine, function: Callable[[Runner], T]) -> T:
    """Calls `function` on the engine's thread, between two steps."""
    return engine._loop.call(lambda core: function(core.runner)).result()


def program_texts(engine: Engine) -> list[str]:
    """The optimized HLO of each step that has been compiled."""
    steps = on_runner(engine, lambda runner: list(runner.executables.values()))
    return [step.as_text() or "" for step in steps]
