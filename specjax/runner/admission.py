"""Sends requests to their slots on the device."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specjax.runner.transfer import pack, unpack
from specjax.step.state import DeviceState, RequestStates, admit

# Vocabulary-sized arrays take milliseconds to send, and these are read only if `Sampling.adjusts`.
_RARELY_READ = "bias", "in_prompt", "counts"
_MOST_WORDS = 2**16  # In a transfer. A lone request pays for them all.
_MOST_REQUESTS = 16


def _with_sampling(request: RequestStates, **fields: Any) -> RequestStates:
    return dataclasses.replace(request, sampling=dataclasses.replace(request.sampling, **fields))


def _split(slot: int, request: RequestStates) -> tuple[Any, Any]:
    """Splits a request into its usual and rare parts. The usual has a bit for each of `stops`."""
    rare = {name: getattr(request.sampling, name) for name in _RARELY_READ}
    bits = np.packbits(request.sampling.stops)
    stops = np.append(bits, np.zeros(-len(bits) % 4, np.uint8)).view(np.int32)
    return (np.int32(slot), _with_sampling(request, stops=stops, **dict.fromkeys(rare))), rare


class Admitter:
    """A launch costs the host a millisecond, so it takes several requests where they are small."""

    def __init__(
        self, state: DeviceState, idle: RequestStates, replicated: jax.sharding.Sharding
    ) -> None:
        slots = state.layout.slots
        usual_like, rare_like = _split(slots, idle)  # A slot past the last is dropped.

        def fill(state: DeviceState, usual: jax.Array, rare: jax.Array) -> DeviceState:
            slots, requests = unpack(usual, usual_like)
            bits = jnp.unpackbits(requests.sampling.stops.view(np.uint8), axis=1)
            stops = bits[:, : len(idle.sampling.stops)] > 0
            return admit(
                state, slots, _with_sampling(requests, stops=stops, **unpack(rare, rare_like))
            )

        nobody = pack(usual_like)
        at_once = min(max(_MOST_WORDS // len(nobody), 1), slots, _MOST_REQUESTS)
        self._nobody = np.tile(nobody, (at_once, 1))
        self._rare_placeholder = jax.device_put(pack(rare_like), replicated)
        shardings = jax.tree.map(lambda x: x.sharding, state)
        filling = jax.jit(fill, donate_argnums=0, out_shardings=shardings)
        self._fill = filling.lower(state, self._nobody, self._rare_placeholder).compile()

    def launches(self, requests: Mapping[int, RequestStates]) -> Iterator[list[np.ndarray]]:
        """The arrays for each call that writes these requests to their slots."""

        def filled(rows: Sequence[np.ndarray]) -> np.ndarray:
            return np.concatenate([rows, self._nobody[len(rows) :]])

        plain = []
        for slot, request in requests.items():
            usual, rare = _split(slot, request)
            if request.sampling.adjusts:
                yield [filled([pack(usual)]), pack(rare)]
            else:
                plain.append(pack(usual))
        for rows in itertools.batched(plain, len(self._nobody)):
            yield [filled(rows)]

    def __call__(self, state: DeviceState, usual: Any, rare: Any = None) -> DeviceState:
        return self._fill(state, usual, self._rare_placeholder if rare is None else rare)
