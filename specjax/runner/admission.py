"""Sends a request to its slot on the device."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specjax.runner.transfer import pack, unpack
from specjax.step.state import DeviceState, RequestStates, admit

# Vocabulary-sized arrays take milliseconds to send, and these are read only if `Sampling.adjusts`.
_RARELY_READ = "bias", "in_prompt", "counts"


def _with_sampling(request: RequestStates, **fields: Any) -> RequestStates:
    return dataclasses.replace(request, sampling=dataclasses.replace(request.sampling, **fields))


def _split(slot: int, request: RequestStates) -> tuple[Any, Any]:
    """Splits a request into its usual and rare parts. The usual has a bit for each of `stops`."""
    rare = {name: getattr(request.sampling, name) for name in _RARELY_READ}
    bits = np.packbits(request.sampling.stops)
    stops = np.append(bits, np.zeros(-len(bits) % 4, np.uint8)).view(np.int32)
    return (np.int32(slot), _with_sampling(request, stops=stops, **dict.fromkeys(rare))), rare


def as_arrays(slot: int, request: RequestStates) -> list[np.ndarray]:
    usual, rare = _split(slot, request)
    return [pack(usual), pack(rare)] if request.sampling.adjusts else [pack(usual)]


class Admitter:
    def __init__(
        self, state: DeviceState, idle: RequestStates, replicated: jax.sharding.Sharding
    ) -> None:
        usual_like, rare_like = _split(0, idle)

        def fill(state: DeviceState, usual: jax.Array, rare: jax.Array) -> DeviceState:
            slot, request = unpack(usual, usual_like)
            bits = jnp.unpackbits(request.sampling.stops.view(np.uint8))
            stops = bits[: len(idle.sampling.stops)] > 0
            return admit(
                state, slot, _with_sampling(request, stops=stops, **unpack(rare, rare_like))
            )

        self._rare_placeholder = jax.device_put(pack(rare_like), replicated)
        shardings = jax.tree.map(lambda x: x.sharding, state)
        filling = jax.jit(fill, donate_argnums=0, out_shardings=shardings)
        self._fill = filling.lower(state, pack(usual_like), self._rare_placeholder).compile()

    def __call__(self, state: DeviceState, usual: Any, rare: Any = None) -> DeviceState:
        """Writes a request, in the form that `as_arrays` returns, to its slot."""
        return self._fill(state, usual, self._rare_placeholder if rare is None else rare)
