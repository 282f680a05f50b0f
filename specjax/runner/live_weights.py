"""The weights of a model that engines run on: replacing them, and moving them to the host."""

import collections
import dataclasses
import functools
import itertools
import operator
import re
import threading
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from specjax.errors import InputError
from specjax.loading.placement import Loader, Weight
from specjax.loading.unloaded import params_of
from specjax.loading.update import Update
from specjax.models.decoder import Decoder
from specjax.parallel.device_memory import device_bytes
from specjax.parallel.sharding import outside_callers_mesh
from specjax.runner.signature import Types, types_of

_CHECKED_AT_ONCE = 12  # Arrays in one launch. More would take longer to compile.
_LAYER = re.compile(r"^layers\.\d+")


def _shards(array: jax.Array) -> list[jax.Array]:
    """Working on these needs no collective, and so no other host."""
    if len(array.sharding.device_set) == 1:
        return [array]
    return [shard.data for shard in array.addressable_shards]


class _Seal:
    """Notices when a model's modules or values are no longer the same objects."""

    def __init__(self, model: Decoder, nodes: Sequence[object]) -> None:
        self._model = model
        self._modules = [(vars(x), dict(vars(x))) for x in nodes if isinstance(x, nnx.Module)]
        self._params = [(x, x.get_raw_value()) for x in nodes if isinstance(x, nnx.Param)]
        self._arrays, structure = jax.tree.flatten(model)
        self._structure: object = structure

    def is_intact(self) -> bool:
        if any(array.is_deleted() for array in self._arrays):
            return False
        if all(x.get_raw_value() is value for x, value in self._params) and all(
            all(map(operator.is_, now.values(), before.values())) for now, before in self._modules
        ):
            return True
        # `nnx.jit` gives its arguments new arrays, even if it only reads them.
        arrays, structure = jax.tree.flatten(self._model)
        with outside_callers_mesh():
            if self._structure != structure or not all(map(_equal, arrays, self._arrays)):
                return False
        self.restore()
        return True

    def restore(self) -> None:
        for now, before in self._modules:
            now.update(before)
            for name in now.keys() - before.keys():
                del now[name]
        for param, value in self._params:
            param.set_raw_value(value)


def _equal(new: Any, old: jax.Array) -> bool:
    if new is old:
        return True
    if not isinstance(new, jax.Array) or new.is_deleted() or new.dtype != old.dtype:
        return False
    if not new.sharding.is_equivalent_to(old.sharding, old.ndim):
        return False
    pairs = zip(_shards(new), _shards(old), strict=True)
    return all(jnp.array_equal(a, b, equal_nan=True) for a, b in pairs)


@dataclasses.dataclass(frozen=True)
class _OnHost:
    """One array. Replicated shards are kept once."""

    like: jax.ShapeDtypeStruct
    shards: Mapping[str, np.ndarray]  # By their index, as text.

    @staticmethod
    def of(array: jax.Array) -> "_OnHost":
        unique = {str(shard.index): shard.data for shard in array.addressable_shards}
        return _OnHost(types_of(array), jax.device_get(unique))

    def on_devices(self) -> jax.Array:
        shape, sharding = self.like.shape, self.like.sharding
        indices = sharding.addressable_devices_indices_map(shape)
        parts = [jax.device_put(self.shards[str(x)], device) for device, x in indices.items()]
        return jax.make_array_from_single_device_arrays(shape, sharding, parts)


class HostCopy:
    """Parameters whose values lie on the host. Meanwhile they hold only their types."""

    def __init__(self, params: Iterable[nnx.Param]) -> None:
        self._held = [(x, jax.tree.map(_OnHost.of, x.get_value())) for x in params]
        for param, _ in self._held:
            param.set_value(types_of(param.get_value()))

    def restore(self) -> None:
        """If memory runs out, nothing has changed and it can be called again."""
        values = jax.tree.map(_OnHost.on_devices, [value for _, value in self._held])
        for (param, _), value in zip(self._held, jax.block_until_ready(values), strict=True):
            param.set_value(value)


def _layout(types: Types) -> Hashable:
    arrays, structure = jax.tree.flatten(types)
    return structure, *((x.shape, x.dtype) for x in arrays)


@functools.partial(jax.jit, static_argnames="most")
def _are_within(arrays: Sequence[jax.Array], most: float) -> jax.Array:
    return jnp.stack([(jnp.abs(x.astype(jnp.float32)) <= most).all() for x in arrays])


def _check_finite(arrays: Iterable[tuple[str, jax.Array, np.dtype]]) -> None:
    """Each comes with its weight's path, and the type that it must be finite in."""
    alike = collections.defaultdict[tuple[Any, ...], list[tuple[str, jax.Array]]](list)
    for path, array, dtype in arrays:
        for shard in _shards(array) if jnp.issubdtype(dtype, jnp.floating) else ():
            alike[dtype, shard.shape, shard.dtype, shard.sharding].append((path, shard))
    launched = []
    for (dtype, *_), shards in alike.items():
        most = float(jnp.finfo(dtype).max)
        for batch in itertools.batched(shards, _CHECKED_AT_ONCE):
            paths, values = zip(*batch, strict=True)
            launched.append((paths, _are_within(values, most)))
    for paths, flags in launched:
        for path in itertools.compress(paths, ~np.asarray(flags)):
            raise InputError(path, "holds NaN or infinity")


def _form(value: Weight) -> str:
    return str(value.dtype) if hasattr(value, "sharding") else "quantized"


class LiveWeights:
    """Apart from `is_intact`, one thread at a time may call it, while no step runs."""

    def __init__(self, model: Decoder) -> None:
        self.model = model
        self._params = params_of(model)
        self._types = {path: types_of(x.get_value()) for path, x in self._params.items()}
        self._layouts = {path: _layout(types) for path, types in self._types.items()}
        self._dtypes = {path: getattr(x, "dtype", model.dtype) for path, x in self._types.items()}
        self._on_host: HostCopy | None = None
        self._nodes = [x for _, x in nnx.iter_graph(model) if isinstance(x, nnx.Module | nnx.Param)]
        self._seal: _Seal | None = _Seal(model, self._nodes)
        self._seal_lock = threading.Lock()

    def is_intact(self) -> bool:
        """False if someone has changed the model, which the compiled steps wouldn't notice."""
        with self._seal_lock:
            return self._seal is None or self._seal.is_intact()

    def checked(self, update: Update, room: int) -> dict[str, Loader]:
        """Checks every weight, and returns what makes each.

        Of those with like sources on the device, one is made as a trial. All others are made, and
        kept if they fit in `room` bytes.
        """
        each = update.sources.items()
        _check_finite((path, x, self._dtypes[path]) for path, parts in each for x in parts)
        found = dict(update.loaders)
        tried = set()
        for path, load in update.loaders.items():
            if parts := update.sources.get(path):
                forms = frozenset((x.shape, x.dtype, x.sharding) for x in parts)
                kind = _LAYER.sub("", path), self._layouts[path], forms
                if kind not in tried:
                    tried.add(kind)
                    self._check_layout(path, jax.block_until_ready(load()))
                continue
            self._check_layout(path, value := load())
            if isinstance(value, jax.Array):
                _check_finite([(path, value, value.dtype)])
            if (size := device_bytes(value)) <= room:
                room -= size
                found[path] = functools.partial(lambda kept: kept, value)
            del value
        return found

    def _check_layout(self, path: str, value: Weight) -> None:
        held = self._types[path]
        if _layout(value) != self._layouts[path]:
            forms = _form(value), _form(held)
            problem = "is {}, and the engine's is {}".format(*forms)
            problem = "is quantized in another way" if forms[0] == forms[1] else problem
            advice = "an engine quantizes updates if it is started on unquantized weights"
            raise InputError(path, f"{problem}; {advice} with `quantization`")

    def replace(self, loaders: dict[str, Loader]) -> None:
        """Each old weight is freed before its successor is made. It empties `loaders`."""
        self._unseal()
        self._on_host = None
        for path, param in self._params.items():
            param.set_raw_value(self._types[path])
            param.set_raw_value(loaders.pop(path)())
        jax.block_until_ready([param.get_raw_value() for param in self._params.values()])
        self._seal = _Seal(self.model, self._nodes)

    def to_host(self) -> None:
        if not self._on_host:
            self._unseal()
            self._on_host = HostCopy(self._params.values())

    def to_devices(self) -> None:
        if self._on_host:
            self._on_host.restore()
            self._on_host = None
        self._seal = self._seal or _Seal(self.model, self._nodes)

    def _unseal(self) -> None:
        with self._seal_lock:
            if self._seal:
                self._seal.restore()
            self._seal = None
