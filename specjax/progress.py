"""Progress bars on standard error, for work that takes seconds."""

from collections.abc import Iterable, Iterator

from rich.console import Console
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn


def track[T](items: Iterable[T], total: int, what: str) -> Iterator[T]:
    """Yields `items` under a bar that vanishes at the end. Without a terminal it shows nothing."""
    console = Console(stderr=True)
    columns = *Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(
        *columns,
        console=console,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
        disable=not console.is_terminal,
    ) as bar:
        yield from bar.track(items, total=total, description=escape(what))
