"""Iterators over the deltas of some requests, blocking and asyncio."""

import asyncio
import contextlib
import queue
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Self

from specjax.engine.core import Core, Job
from specjax.engine.loop import Loop
from specjax.engine.output import Delta, Output
from specjax.errors import check_int
from specjax.scheduler.scheduler import Request

type _Event = Delta | Exception
type Prepared = Sequence[tuple[Request, Output]]


def _abort(loop: Loop, jobs: Sequence[Job]) -> None:
    loop.call(lambda core: core.abort(jobs))


class _Requests:
    def __init__(
        self, owner: object, loop: Loop, prepared: Prepared, send: Callable[[_Event], None]
    ) -> None:
        self._owner, self._loop = owner, loop  # An engine closes once nothing refers to it.
        self._jobs = jobs = [Job(request, output, send) for request, output in prepared]
        self._open = len(jobs)

        def add(core: Core) -> None:
            for job in jobs:
                core.add(job)

        def pass_on_failure(added: Future[None]) -> None:
            if isinstance(error := added.exception(), Exception):
                send(error)

        loop.call(add).add_done_callback(pass_on_failure)
        weakref.finalize(self, _abort, loop, jobs)  # Nobody is left to read them.

    def abort(self, index: int | None = None) -> None:
        """Ends one request, or all. Each still delivers its final delta."""
        if index is None:
            _abort(self._loop, self._jobs)
        else:
            _abort(self._loop, [self._jobs[check_int("index", index, 0, len(self._jobs) - 1)]])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.abort()

    def _deliver(self, event: _Event) -> Delta:
        if isinstance(event, Exception):
            self._open = 0
            raise event
        self._open -= event.result is not None
        return event


class Stream(_Requests):
    """Yields deltas until every request has ended. Leaving `with`, or dropping it, aborts them."""

    def __init__(self, owner: object, loop: Loop, prepared: Prepared) -> None:
        self._events: queue.SimpleQueue[_Event] = queue.SimpleQueue()
        super().__init__(owner, loop, prepared, self._events.put)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Delta:
        if not self._open:
            raise StopIteration
        return self._deliver(self._events.get())


class AsyncStream(_Requests):
    """`Stream` for `async for`."""

    def __init__(self, owner: object, loop: Loop, prepared: Prepared) -> None:
        events = self._events = asyncio.Queue[_Event]()
        reader = asyncio.get_running_loop()

        def send(event: _Event) -> None:
            with contextlib.suppress(RuntimeError):  # The reader's event loop has closed.
                reader.call_soon_threadsafe(events.put_nowait, event)

        super().__init__(owner, loop, prepared, send)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        if not self._open:
            raise StopAsyncIteration
        return self._deliver(await self._events.get())
