"""Notices code that was replaced at run time, which another process would trace without."""

import importlib
import inspect
import sys
from collections.abc import Iterable, Iterator
from typing import Any

_OURS = "cache", "drafters", "layers", "models", "parallel", "sampling", "step"
_TRACED = ("pallas_kernels", *(f"specjax.{name}" for name in _OURS))

type Definitions = dict[str, dict[str, object]]  # By module and name.


def _members(owner: Any, module: str) -> Iterator[tuple[str, object]]:
    """Where each function and class was defined, and each constant's value."""
    for name, value in list(vars(owner).items()):
        if inspect.isfunction(value):
            yield name, (value.__code__.co_filename, value.__code__.co_firstlineno)
        elif isinstance(value, int | float):
            yield name, repr(value)
        elif inspect.isclass(value):
            yield name, (value.__module__, value.__qualname__)
            if inspect.ismodule(owner) and value.__module__ == module:
                yield from ((f"{name}.{key}", x) for key, x in _members(value, module))


def definitions(modules: Iterable[str] = ()) -> Definitions:
    """Of these modules, or of all the loaded ones that a step may be traced through."""
    names = modules or [name for name in list(sys.modules) if name.startswith(_TRACED)]
    return {name: dict(_members(importlib.import_module(name), name)) for name in names}


def patched(theirs: Definitions) -> list[str]:
    """The names that are defined otherwise in the process that `theirs` came from."""
    return [
        f"{module}.{name}"
        for module, ours in definitions(theirs).items()
        for name in ours
        if theirs[module].get(name) != ours[name]
    ]
