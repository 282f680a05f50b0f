"""What an engine keeps on one node's devices, and the changes that every node makes to it.

`Control` calls these methods while no step runs. On several hosts each node has a `Residence`, and
gets the same calls in the same order.
"""

import contextlib
import functools
import os
import threading
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from specjax.drafters import Drafter
from specjax.engine.core import EngineCore
from specjax.engine.replicas import Replicas
from specjax.errors import EngineError, InputError
from specjax.loading.capacity import free_bytes_per_device
from specjax.loading.drafters import update as drafter_update
from specjax.loading.fingerprint import fingerprint
from specjax.loading.hub import locate
from specjax.loading.placement import Loader
from specjax.loading.unloaded import params_of
from specjax.loading.update import Update, Updates, Weights
from specjax.models.decoder import Decoder
from specjax.options import EngineOptions
from specjax.parallel.device_memory import device_bytes
from specjax.runner.live_weights import HostCopy, LiveWeights
from specjax.text.tokenizer import Tokenizer


class SharedWeights:
    """Each replica's model, which an engine shares with its siblings."""

    def __init__(self, models: Sequence[Decoder], path: str) -> None:
        self.models = models
        self.live = [LiveWeights(model) for model in models]
        self.version = "0"
        self.path = path  # Empty if they came from memory.
        self.updates = 0
        self.is_exposed = False  # Until other code has had the models, none can have changed them.
        self.is_fingerprinted = False  # Once it is, each update renews the fingerprint.
        self.fingerprint: str | None = None
        self.absence: str | None = None  # Why no step can run on them, if none can.
        self.lock = threading.RLock()  # Held through every change.
        self.users = weakref.WeakSet[Residence]()

    @property
    def open_users(self) -> list["Residence"]:
        return [user for user in self.users if user.replicas.is_open]

    def check_intact(self) -> None:
        if self.is_exposed and not all(live.is_intact() for live in self.live):
            advice = "train a copy, and hand it to engine.update_weights"
            raise InputError("model", f"engine.model was changed in place or donated; {advice}")

    def check_on_devices(self) -> None:
        if absence := self.absence:
            raise EngineError(absence)

    @contextlib.contextmanager
    def for_another_engine(self) -> Iterator[None]:
        with self.lock:
            self.check_on_devices()
            if not self.open_users:  # With no engine on it, the model was free to change.
                self.live = [LiveWeights(model) for model in self.models]
            self.check_intact()
            yield


class Residence:
    def __init__(
        self,
        shared: SharedWeights,
        options: EngineOptions,
        tokenizer: Tokenizer | None,
        drafters: Sequence[Drafter],
        replicas: Replicas,
        built_drafter: bool,
    ) -> None:
        self.shared = shared
        self.drafters = drafters
        self.replicas = replicas
        self.built_drafter = built_drafter  # From the options. Otherwise it is the user's own.
        self.has_cache = True
        self._options = options
        self._openers = [Updates(model, options) for model in shared.models]
        self._tokenizer = tokenizer
        self._drafters_on_host: HostCopy | None = None
        # These three hold an update between its checks and its commit.
        self._updates: list[Update] = []
        self._checked: list[dict[str, Loader]] = []
        self._next_drafters: Sequence[Drafter] | None = None
        shared.users.add(self)
        shared.is_exposed |= options.names_own_drafter or not built_drafter
        self._set_version()

    def check_update(self, weights: Weights) -> int:
        """Needs no other node. Returns a checksum of the last norm, for the nodes to compare."""

        def reserved(core: EngineCore) -> int:
            """A weight in the place of a released cache could leave no gap large enough for it."""
            cache = 0 if self.has_cache else device_bytes(core.runner.signature.state)
            return core.runner.workspace + cache

        taken = max(self.replicas.on_each(reserved))
        for live, updates in zip(self.shared.live, self._openers, strict=True):
            self._updates.append(update := updates.open(weights))
            # The other half is for the buffers that fusing and quantizing need.
            room = (free_bytes_per_device(live.model.mesh, 1.0) - taken) // 2
            self._checked.append(live.checked(update, room))
        return zlib.crc32(np.asarray(self._checked[0]["norm.scale"]()).tobytes())

    def check_heads(self) -> None:
        """Loads the update's MTP head, for each engine that drafts with the model's own."""
        for user in self.shared.open_users:
            if user.built_drafter and not user._options.speculative_draft_model_path:
                each = zip(user.drafters, self._updates, self.shared.models, strict=True)
                user._next_drafters = [
                    drafter_update.with_new_head(drafter, update.tensors, model)
                    for drafter, update, model in each
                ]

    def commit_update(self, version: str, path: str) -> None:
        users = self.shared.open_users
        for user in users:
            user.replicas.on_each(EngineCore.drop_cache)
            user.replicas.on_each(lambda core: core.runner.unbind())
        for live, loaders in zip(self.shared.live, self._checked, strict=True):
            live.replace(loaders)
        self.shared.version = version
        self.shared.path = path
        if self.shared.is_fingerprinted:
            self.take_fingerprint()
        for user in users:
            user._set_version()
            user.commit_drafter()

    def take_fingerprint(self) -> None:
        self.shared.fingerprint = fingerprint(self.shared.models[0], self._tokenizer)
        self.shared.is_fingerprinted = True

    def forget_update(self) -> None:
        self._updates, self._checked = [], []
        for user in self.shared.users:
            user._next_drafters = None

    def find_drafter(self, path: str) -> None:
        """Needs no other node, unlike loading it."""
        if not self._options.names_own_drafter:  # The user's class reads whatever it likes.
            locate(path, weights=True, field="weights", pickles=True)

    def check_drafter(self, weights: drafter_update.DrafterWeights) -> None:
        models = self.shared.models
        if isinstance(weights, str | os.PathLike):
            self._next_drafters = [
                drafter_update.from_folder(x, str(weights), self._options, model, self._tokenizer)
                for x, model in zip(self.drafters, models, strict=True)
            ]
        else:
            changed = (drafter_update.with_weights(x, weights, models) for x in self.drafters)
            self._next_drafters = list(changed)

    def commit_drafter(self) -> None:
        """Cached pages hold the old drafter's keys, from which the new one would guess poorly."""
        self._restore_drafters()
        self.drafters = self._next_drafters or self.drafters
        self.replicas.on_each(lambda core: core.scheduler.flush_cache())
        self._bind()

    def release(self, cache: bool, weights: bool) -> None:
        if cache and self.has_cache:
            self.replicas.on_each(EngineCore.drop_cache)
            self.has_cache = False
            self.replicas.on_each(lambda core: core.runner.release_state())
        if weights:
            if self.built_drafter and not self._drafters_on_host:
                borrowed = {id(x) for m in self.shared.models for x in params_of(m).values()}
                params = (x for drafter in self.drafters for x in params_of(drafter).values())
                self._drafters_on_host = HostCopy(x for x in params if id(x) not in borrowed)
            for live in self.shared.live:
                live.to_host()
            self.replicas.on_each(lambda core: core.runner.unbind())

    def resume(self, cache: bool, weights: bool) -> None:
        if weights:
            for live in self.shared.live:
                live.to_devices()
            self._restore_drafters()
            self._bind()
        if cache and not self.has_cache:

            def allocate(model: Decoder, drafter: Drafter, core: EngineCore) -> None:
                core.runner.allocate_state(model, drafter)
                jax.block_until_ready(core.runner.state)

            self._with_modules(allocate)
            self.has_cache = True

    def _restore_drafters(self) -> None:
        if self._drafters_on_host:
            self._drafters_on_host.restore()
            self._drafters_on_host = None

    def _bind(self) -> None:
        self._with_modules(lambda model, drafter, core: core.runner.bind(model, drafter))

    def _set_version(self) -> None:
        self.replicas.on_each(lambda core: setattr(core, "weight_version", self.shared.version))

    def _with_modules(self, command: Callable[[Decoder, Drafter, EngineCore], None]) -> None:
        each = zip(self.replicas.threads, self.shared.models, self.drafters, strict=True)
        calls = [thread.call(functools.partial(command, m, d)) for thread, m, d in each]
        for future in calls:
            future.result()
