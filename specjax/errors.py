"""The errors that users meet, and the checks that raise them."""

import math
import numbers
from collections.abc import Collection


class InputError(ValueError):
    """A bad argument or file. The message is one line and starts with the field at fault."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(field, " ".join(problem.split()))
        self.field = field

    def __str__(self) -> str:
        return ": ".join(self.args)


class TooLargeError(InputError):
    """A model doesn't fit on its devices."""


class EngineError(RuntimeError):
    """The engine is closed, or its loop has failed."""


def check_int(field: str, value: object, low: float = -math.inf, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise InputError(field, f"must be an integer, not {value!r}")
    if not low <= int(value) <= high:
        bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise InputError(field, f"must be {bounds}, not {value}")
    return int(value)


def check_number(
    field: str, value: object, low: float, high: float, *, above: bool = False
) -> float:
    """`above` excludes `low` itself. NaN is never in range."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise InputError(field, f"must be a number, not {value!r}")
    if value < low or not value <= high or (above and value == low):
        bounds = f"above {low:g} and at most {high:g}" if above else f"from {low:g} to {high:g}"
        raise InputError(field, f"must be {bounds}, not {value}")
    return float(value)


def check_bool(field: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InputError(field, f"must be true or false, not {value!r}")
    return value


def check_choice(field: str, value: object, choices: Collection[str]) -> str:
    """Returns the choice that `value` spells, in any letter case."""
    for choice in choices:
        if isinstance(value, str) and value.lower() == choice.lower():
            return choice
    raise InputError(field, f"must be one of {', '.join(choices)}, not {value!r}")
