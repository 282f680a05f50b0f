"""Iterators over the deltas of some requests, blocking and asyncio."""

import asyncio
import collections
import contextlib
import functools
import queue
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Self

from specjax.engine.core import EngineCore, EngineRequest
from specjax.engine.inputs import Sample
from specjax.engine.outputs import Delta
from specjax.engine.replicas import Replicas
from specjax.engine.thread import EngineThread
from specjax.errors import check_int

type _Event = Delta | Exception
type Prepared = Sequence[Sample]


def _abort(reqs: Sequence[tuple[EngineThread, EngineRequest]]) -> None:
    for loop, group in _by_loop(reqs).items():
        loop.call(functools.partial(EngineCore.abort, reqs=group))


def _by_loop(
    reqs: Sequence[tuple[EngineThread, EngineRequest]],
) -> dict[EngineThread, list[EngineRequest]]:
    found = collections.defaultdict(list)
    for loop, req in reqs:
        found[loop].append(req)
    return found


def _add(reqs: Sequence[EngineRequest], core: EngineCore) -> None:
    for req in reqs:
        core.add(req)


class _Requests:
    def __init__(
        self,
        owner: object,
        replicas: Replicas,
        prepared: Prepared,
        send: Callable[[_Event], None],
        streams: bool,
    ) -> None:
        self._owner = owner  # An engine closes once nothing refers to it.
        self._assigned = reqs = replicas.assign(
            [EngineRequest(*x, send, streams) for x in prepared]
        )
        self._open = len(reqs)
        self.prompts = [sample.request.tokens for sample in prepared]  # As token ids, by index.

        def pass_on_failure(added: Future[None]) -> None:
            if isinstance(error := added.exception(), Exception):
                send(error)

        for loop, group in _by_loop(reqs).items():
            loop.call(functools.partial(_add, group)).add_done_callback(pass_on_failure)
        # Abort the requests if the stream is garbage collected.
        weakref.finalize(self, _abort, reqs)

    def abort(self, index: int | None = None) -> None:
        """Ends one request, or all. Each still delivers its final delta."""
        if index is None:
            _abort(self._assigned)
        else:
            _abort([self._assigned[check_int("index", index, 0, len(self._assigned) - 1)]])

    def admitted_at(self, index: int) -> float | None:
        """When a request first got a slot, by `time.monotonic`."""
        return self._assigned[index][1].request.admitted_at

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.abort()

    def _deliver(self, event: _Event) -> Delta:
        if isinstance(event, Exception):
            self._open = 0
            raise event
        if event.result is not None:
            self._open -= 1
        return event


class Stream(_Requests):
    """Yields deltas until every request has ended. Leaving `with`, or dropping it, aborts them."""

    def __init__(
        self, owner: object, replicas: Replicas, prepared: Prepared, streams: bool = True
    ) -> None:
        self._events: queue.SimpleQueue[_Event] = queue.SimpleQueue()
        super().__init__(owner, replicas, prepared, self._events.put, streams)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Delta:
        if not self._open:
            raise StopIteration
        return self._deliver(self._events.get())


class _Mailbox:
    """Carries events to one event loop, and wakes it once for however many have gathered."""

    def __init__(self) -> None:
        self._pending = collections.deque[tuple[asyncio.Queue[_Event], _Event]]()
        self._woken = False

    def post(
        self, reader: asyncio.AbstractEventLoop, to: asyncio.Queue[_Event], event: _Event
    ) -> None:
        self._pending.append((to, event))
        if not self._woken:
            self._woken = True
            with contextlib.suppress(RuntimeError):  # The event loop has closed.
                reader.call_soon_threadsafe(self._dispatch)

    def _dispatch(self) -> None:
        self._woken = False
        while self._pending:
            to, event = self._pending.popleft()
            to.put_nowait(event)


_mailboxes = weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Mailbox]()


class AsyncStream(_Requests):
    """`Stream` for `async for`."""

    def __init__(
        self, owner: object, replicas: Replicas, prepared: Prepared, streams: bool = True
    ) -> None:
        events = self._events = asyncio.Queue[_Event]()
        reader = asyncio.get_running_loop()
        mailbox = _mailboxes.setdefault(reader, _Mailbox())
        super().__init__(
            owner, replicas, prepared, lambda event: mailbox.post(reader, events, event), streams
        )

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        if not self._open:
            raise StopAsyncIteration
        try:
            return self._deliver(await self._events.get())
        except asyncio.CancelledError:
            self.abort()
            raise

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.abort()

    def ready(self) -> bool:
        """Whether the next delta has arrived already."""
        return bool(self._open) and not self._events.empty()

    def fail(self, error: Exception) -> None:
        """Makes the reader raise `error`, even if the engine has stopped answering."""
        self._events.put_nowait(error)
