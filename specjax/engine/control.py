"""Holds an engine's requests back while its weights or its memory change, on every node."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from flax import nnx

from specjax.engine.core import EngineCore
from specjax.engine.multihost import on_every_node
from specjax.engine.residence import Residence
from specjax.errors import EngineError, InputError, check_bool, check_choice
from specjax.loading.drafters.update import DrafterWeights
from specjax.loading.hub import locate
from specjax.loading.update import Weights
from specjax.parallel.sharding import outside_callers_mesh
from specjax.runner.channel import Channel

UPDATE_MODES = "finish", "continue", "abort"  # What the running requests do.
_LONGEST_VERSION = 256
_WEIGHTS_RELEASED = "the weights are released; call resume_memory"
_CACHE_RELEASED = "the KV cache is released; call resume_memory"
_TORN = "an update of the weights failed half way; call update_weights again"


def _on_cores[T](users: Sequence[Residence], command: Callable[[EngineCore], T]) -> list[T]:
    return [result for user in users for result in user.replicas.on_each(command)]


def _drain(users: Sequence[Residence]) -> None:
    for drained in _on_cores(users, EngineCore.drain):
        drained.result()


class Control:
    """Its changes run on the caller's thread, so the engine's threads still answer meanwhile."""

    def __init__(self, residence: Residence, channel: Channel | None) -> None:
        self.is_paused = False
        self._residence = residence
        self._shared = residence.shared
        self._channel = channel
        self._cache_is_absent = False

    def check_ready(self) -> None:
        """Refuses a request that would run on other weights than it seems to, or wait for ever."""
        if self._residence.replicas.is_open:
            self._shared.check_intact()
            if not self.is_paused:
                self._check_resident()

    @contextlib.contextmanager
    def resident(self) -> Iterator[None]:
        """The weights and the cache are on the devices, and stay there meanwhile."""
        with self._shared.lock:
            self._check_resident()
            yield

    def fingerprint(self) -> str | None:
        """Only the first call computes it, and can wait for a change."""
        if not self._shared.is_fingerprinted:
            with self._shared.lock, outside_callers_mesh():
                self._shared.check_on_devices()
                self._shared.check_intact()
                self._residence.take_fingerprint()
        return self._shared.fingerprint

    def update_weights(self, weights: Weights, version: str | None, running: str) -> str:
        running = check_choice("running", running, UPDATE_MODES)
        if version is not None and not (
            isinstance(version, str) and 0 < len(version) <= _LONGEST_VERSION
        ):
            raise InputError("version", f"must be a string of 1 to {_LONGEST_VERSION} characters")
        weights = self._for_all_nodes(weights)
        if path := weights if isinstance(weights, str) else "":
            # Requests go on while this node downloads. Other nodes look the path up themselves.
            folder = locate(path, weights=True, field="weights")
            weights = path if self._channel else str(folder)
        residence, shared = self._residence, self._shared
        with self._held(with_siblings=True) as users, self._updating():
            if running == "finish" and any(_on_cores(users, _has_stalled_requests)):
                problem = "requests can't finish while the engine is paused or released"
                raise InputError("running", f'{problem}; pass "continue" or "abort"')
            self._everywhere(residence.check_update, weights)
            self._everywhere(residence.check_heads)
            if running == "finish":
                _drain(users)
            elif running == "abort":
                _on_cores(users, lambda core: core.abort_all(parked=False))
            version = version or str(shared.updates + 1)
            _on_cores(users, lambda core: core.hold("weights"))
            try:
                self._everywhere(residence.commit_update, version, path)
            except BaseException:
                shared.absence = _TORN
                raise
            shared.updates += 1
            shared.absence = None
            _on_cores(users, lambda core: core.lift("weights"))
        return version

    def update_drafter(self, weights: DrafterWeights) -> None:
        if not isinstance(weights := self._for_all_nodes(weights), str | nnx.Module):
            kinds = "a drafter, its network or a folder"
            raise InputError("weights", f"must be {kinds}, not {type(weights).__name__}")
        with self._held(), self._updating():
            self._shared.check_on_devices()
            self._shared.check_intact()
            if isinstance(weights, str):
                self._everywhere(self._residence.find_drafter, weights)
            self._everywhere(self._residence.check_drafter, weights)
            self._everywhere(self._residence.commit_drafter)

    def pause(self, running: str) -> None:
        running = check_choice("running", running, ("keep", "finish", "abort"))
        with self._held() as users:
            if running == "abort":
                _on_cores(users, EngineCore.abort_all)
            elif running == "finish" and any(_on_cores(users, lambda core: core.has_requests)):
                self._check_resident()
                _drain(users)
            _on_cores(users, lambda core: core.hold("pause"))
            self.is_paused = True

    def resume(self) -> None:
        with self._shared.lock:
            self._residence.replicas.on_each(lambda core: core.lift("pause"))
            self.is_paused = False

    def release_memory(self, cache: bool, weights: bool) -> None:
        cache, weights = check_bool("cache", cache), check_bool("weights", weights)
        with self._held() as users:
            if weights := weights and self._shared.absence != _TORN:
                if len(self._shared.open_users) > 1:
                    raise InputError("weights", "can't be released while a sibling runs on them")
                self._shared.check_intact()
                self._shared.absence = _WEIGHTS_RELEASED
                _on_cores(users, lambda core: core.hold("weights"))
            if cache:
                self._cache_is_absent = True
                _on_cores(users, lambda core: core.hold("cache"))
            self._everywhere(self._residence.release, cache, weights)

    def resume_memory(self, cache: bool, weights: bool) -> None:
        cache, weights = check_bool("cache", cache), check_bool("weights", weights)
        with self._held() as users:
            if weights and self._shared.absence == _TORN:
                raise EngineError(_TORN)
            weights = weights and self._shared.absence is not None
            self._everywhere(self._residence.resume, cache, weights)
            if weights:
                self._shared.absence = None
                _on_cores(users, lambda core: core.lift("weights"))
            if cache:
                self._cache_is_absent = False
                _on_cores(users, lambda core: core.lift("cache"))

    def _check_resident(self) -> None:
        self._shared.check_on_devices()
        if self._cache_is_absent:
            raise EngineError(_CACHE_RELEASED)

    @contextlib.contextmanager
    def _held(self, with_siblings: bool = False) -> Iterator[list[Residence]]:
        with self._shared.lock, outside_callers_mesh(), contextlib.ExitStack() as lifts:
            siblings = self._shared.open_users if with_siblings else []
            users = list(dict.fromkeys([self._residence, *siblings]))
            for user in users:
                lifts.callback(user.replicas.call, lambda core: core.lift("change"))
            _on_cores(users, lambda core: core.hold("change"))
            yield users

    @contextlib.contextmanager
    def _updating(self) -> Iterator[None]:
        try:
            yield
        finally:
            if self._residence.replicas.is_open:
                # An interrupted drain would still be sending steps to the other nodes.
                _on_cores([self._residence], lambda core: core.hold("change"))
                self._everywhere(self._residence.forget_update)

    def _for_all_nodes(self, weights: Any) -> Any:
        if isinstance(weights, str | os.PathLike):
            return os.fspath(weights)
        if self._channel:
            raise InputError("weights", "must be a folder that every node can read")
        return weights

    def _everywhere(self, method: Callable[..., object], *args: Any) -> None:
        if self._channel:
            on_every_node(self._channel, method, *args)
        else:
            method(*args)


def _has_stalled_requests(core: EngineCore) -> bool:
    return core.has_requests and core.holds != {"change"}
