"""Products in which each tile of rows takes only a window of the weight's rows."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.experimental.pallas as pl

from pallas_kernels.mosaic import Ref


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Windows:
    """The result is [rows, size]. Starts and size are multiples of the kernel's `GRAIN`."""

    starts: jax.Array  # int32 [tiles]. A tile with a negative start is neither read nor written.
    size: int = dataclasses.field(metadata={"static": True})


def grid(n: int, rows: int, windows: Windows | None) -> dict[str, int]:
    """Blocks that run together share the weight if they can, and otherwise their rows."""
    return {"n": n, "rows": rows} if windows is None else {"rows": rows, "n": n}


def in_window(kernel: Callable[..., None]) -> Callable[..., None]:
    """Takes a kernel's first argument from `Windows` to its tile's start. None stays None."""

    def run(windows_ref: Ref, *refs: Ref, **scratch: Ref) -> None:
        if windows_ref is None:
            return kernel(None, *refs, **scratch)
        start = windows_ref.starts[jax.lax.axis_index("rows")]
        pl.when(start >= 0)(functools.partial(kernel, start, *refs, **scratch))

    return run
