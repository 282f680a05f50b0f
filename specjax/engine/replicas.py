"""Routes requests among an engine's data-parallel replicas, each with its own thread."""

import dataclasses
import functools
import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from specjax.engine.core import EngineCore, EngineRequest
from specjax.engine.outputs import Delta
from specjax.engine.thread import EngineThread
from specjax.scheduler.scheduler import Request

# Prompts that agree on this many first tokens are likely to share cached pages.
_AFFINITY_TOKENS = 64
_UNEVENNESS = 1.125  # To keep a group together, a replica takes up to so many times the mean.


class Replicas:
    def __init__(self, cores: Sequence[EngineCore]) -> None:
        self.threads = [EngineThread(core) for core in cores]
        self._open = [0] * len(cores)
        self._lock = threading.RLock()

    def assign(self, reqs: Sequence[EngineRequest]) -> list[tuple[EngineThread, EngineRequest]]:
        """Gives each the replica with the fewest open requests. A hash of the prefix breaks ties.

        A group shares pages and drafts only within a replica. So it stays together, unless that
        replica would get more than its share.
        """
        if (count := len(self.threads)) == 1:
            return [(self.threads[0], req) for req in reqs]
        assigned = []
        by_group: dict[int, int] = {}
        with self._lock:
            share = math.floor(_UNEVENNESS * math.ceil((sum(self._open) + len(reqs)) / count))
            for req in reqs:
                group = req.request.group
                chosen = by_group.get(group) if group else None
                if chosen is None or self._open[chosen] >= share:
                    chosen = by_group[group] = self._least_busy(req.request)
                self._open[chosen] += 1
                send = functools.partial(self._send, chosen, req)
                assigned.append((self.threads[chosen], dataclasses.replace(req, send=send)))
        return assigned

    def _least_busy(self, request: Request) -> int:
        count = len(self.threads)
        prefix_hash = hash((request.cache_salt or 0, *request.tokens[:_AFFINITY_TOKENS]))
        return min(range(count), key=lambda i: (self._open[i], (i - prefix_hash) % count))

    def _send(self, replica: int, req: EngineRequest, event: Delta | Exception) -> None:
        if isinstance(event, Exception) or event.result:
            with self._lock:
                self._open[replica] -= 1
        req.send(event)

    def call[T](self, command: Callable[[EngineCore], T]) -> list[Future[T]]:
        return [thread.call(command) for thread in self.threads]

    def on_each[T](self, command: Callable[[EngineCore], T]) -> list[T]:
        return [future.result() for future in self.call(command)]

    @property
    def is_open(self) -> bool:
        return not any(thread.ended for thread in self.threads)

    def close(self) -> None:
        for thread in self.threads:
            thread.close()
