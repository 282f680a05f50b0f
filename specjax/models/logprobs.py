"""`Decoder.logprobs`: the engine's forward pass over whole sequences, with a backward pass.

It is compiled within the caller's program, where XLA may know the inputs as constants. XLA would
then compute cosines ahead of time and multiply by reciprocals, which changes bits. So all the
inputs pass through a barrier.
"""

import itertools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from pallas_kernels import Kernels, RaggedBatch
from pallas_kernels.gradients import differentiable, with_gradient_of
from specjax.errors import InputError, check_int, check_number
from specjax.layers.attention import Attention
from specjax.layers.embedding import embed
from specjax.models.scoring import score
from specjax.models.stack import CachedAttend, run_layers
from specjax.options import DEFAULT_PAGE_SIZE
from specjax.parallel.collectives import local_kernels, on_mesh
from specjax.parallel.data_parallel import data_parallel
from specjax.sampling.params import MAX_TEMPERATURE
from specjax.sampling.state import GREEDY_BELOW

if TYPE_CHECKING:
    from specjax.models.decoder import Decoder

_HOPPER_ROWS = 65535  # Their RoPE has a thread block for each row, along an axis that ends here.
_POWER_OF_TWO = jnp.float8_e8m0fnu


def checked_logprobs(
    model: "Decoder", tokens: ArrayLike, mask: ArrayLike | None, temperature: ArrayLike
) -> jax.Array:
    """Checks all shapes, and those values that aren't traced."""
    if isinstance(model.embedding.get_value(), jax.ShapeDtypeStruct):
        raise InputError("model", "has no weights, as an engine's has none until resume_memory")
    tokens = _array("tokens", tokens)
    if tokens.ndim != 2 or not tokens.size or not jnp.issubdtype(tokens.dtype, jnp.integer):
        given = f"{tokens.dtype} {list(tokens.shape)}"
        raise InputError("tokens", f"must be integers [batch, length], not {given}")
    mask = np.ones(tokens.shape, bool) if mask is None else _array("mask", mask)
    if mask.shape != tokens.shape:
        raise InputError("mask", f"must have the shape {tokens.shape}, not {mask.shape}")
    temperature = _array("temperature", temperature)
    if temperature.shape not in ((), tokens.shape[:1]):
        problem = f"must be a number or one for each sequence, not of shape {temperature.shape}"
        raise InputError("temperature", problem)
    if isinstance(mask, np.ndarray) and not np.isin(mask, (0, 1)).all():
        raise InputError("mask", "must be true or 1 at tokens, and false or 0 at padding")
    if isinstance(tokens, np.ndarray) and isinstance(mask, np.ndarray):
        real = np.where(mask, tokens, 0)
        for token in (real.min(), real.max()):
            check_int("tokens", token.item(), 0, model.config.vocab_size - 1)
    if isinstance(temperature, np.ndarray):
        for number in temperature.ravel().tolist():
            check_number("temperature", number, 0, MAX_TEMPERATURE)
    temperature = jnp.broadcast_to(temperature.astype(np.float32), tokens.shape[:1])
    powers = [x for x in jax.tree.leaves(model) if x.dtype == _POWER_OF_TWO]
    model = jax.tree.map(
        lambda x: jax.lax.stop_gradient(x) if x.dtype == _POWER_OF_TWO else x, model
    )
    found = _on_trainers_mesh(model, tokens.astype(np.int32), mask.astype(bool), temperature)
    return _with_least_gradient(found, powers)


@jax.custom_vjp
def _with_least_gradient(result: jax.Array, powers: list[jax.Array]) -> jax.Array:
    """The type of MXFP4's scales has no zero, so JAX would fill their gradient with NaN."""
    return result


_with_least_gradient.defvjp(
    lambda result, powers: (result, powers),
    lambda powers, cotangent: (
        cotangent,
        [jnp.zeros(x.shape, jnp.uint8).view(_POWER_OF_TWO) for x in powers],
    ),
)


def _array(name: str, given: Any) -> Any:
    """A NumPy array, unless any of it is traced."""
    try:
        return np.asarray(given)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(given)
    except ValueError:
        raise InputError(name, "must be a rectangular array; pad it and pass a mask") from None


@jax.jit
def _on_trainers_mesh(model: "Decoder", *rows: jax.Array) -> jax.Array:
    return data_parallel(_logprobs, model.mesh, model, *rows)


def _logprobs(
    model: "Decoder", tokens: jax.Array, mask: jax.Array, temperature: jax.Array
) -> jax.Array:
    kernels = on_mesh(differentiable(local_kernels(model.kernels)), model.mesh)
    sequences, given_length = tokens.shape
    whole = (n for n in itertools.count(given_length) if _is_whole(kernels, sequences * n))
    length = next(whole)
    if kernels.name == "hopper" and sequences * length > _HOPPER_ROWS:
        problem = f"the hopper kernels take {_HOPPER_ROWS} in a call, not {sequences * length}"
        raise InputError("tokens", f"{problem}; split the batch")
    batch = RaggedBatch.uncached(sequences, length, sequences * length)
    inputs = model, batch, tokens, mask, temperature
    model, batch, tokens, mask, temperature = jax.lax.optimization_barrier(inputs)
    _constrain_gradients(model)

    # Each sequence moves to the start of its row. No token attends to the zeros that follow it.
    is_known = (tokens >= 0) & (tokens < model.config.vocab_size)
    positions = jnp.cumsum(mask, axis=1) - 1
    places = jnp.arange(sequences)[:, None], jnp.where(mask, positions, length)
    packed = jnp.zeros((sequences, length), jnp.int32).at[places].set(tokens, mode="drop")

    hidden = _hidden_states(model, kernels, packed.ravel(), batch)
    following = jnp.roll(packed, -1, axis=1).ravel()
    temperatures = jnp.repeat(jnp.where(temperature < GREEDY_BELOW, 0, temperature), length)
    found = score(model, kernels, hidden, following, temperatures).reshape(sequences, length)
    found = jnp.take_along_axis(found, jnp.maximum(positions - 1, 0), axis=1)
    is_valid = (is_known | ~mask).all(axis=1) & (temperature >= 0)
    return jnp.where(mask & (positions > 0), found + jnp.where(is_valid, 0, jnp.nan)[:, None], 0)


def _is_whole(kernels: Kernels, rows: int) -> bool:
    return kernels.padded_rows(rows) == rows


def _constrain_gradients(model: "Decoder") -> None:
    """Changes no value. Cache scales get no gradient, and a weight's copies all get the same."""
    for layer in model.layers:
        mixer = layer.attention
        if (scales := getattr(mixer, "cache_scales", None)) is not None:
            scales.set_value(jax.lax.stop_gradient(scales.get_value()))
        if not isinstance(mixer, Attention):
            continue
        config = mixer.config
        copies = max(1, model.mesh.size // config.kv_heads)
        if copies == 1 and not config.values_from_keys:
            continue

        def summed(x: jax.Array, config: Any = config, copies: int = copies) -> jax.Array:
            heads = x.reshape(config.kv_heads, copies, -1, config.head_dim, *x.shape[1:])
            kv = heads[:, :, -2:].sum((1, 2) if config.values_from_keys else 1, keepdims=True)
            return heads.at[:, :, -2:].set(kv).reshape(x.shape)

        for param in (mixer.qkv, mixer.qkv_bias):
            if param is not None and isinstance(value := param.get_value(), jax.Array):
                param.set_value(with_gradient_of(summed, lambda x: x)(value))


def _hidden_states(
    model: "Decoder", kernels: Kernels, tokens: jax.Array, batch: RaggedBatch
) -> jax.Array:
    config = model.config
    dtype = model.dtype
    factor = float(np.asarray(config.embedding_scale, dtype))

    def embedded(table: nnx.Param, tokens: jax.Array) -> jax.Array:
        return embed(kernels, table, tokens, factor).astype(dtype)

    def in_float32(table: nnx.Param, tokens: jax.Array) -> jax.Array:
        """In 16 bits, the sum of a common token's many gradients would stop growing."""
        return embedded(jax.tree.map(lambda x: x.astype(jnp.float32), table), tokens)

    x = with_gradient_of(in_float32, embedded)(model.embedding, tokens)
    # With a cache, though it is empty, each back end takes the path that it takes in the engine.
    # Its zeros name no device, since a trainer may have moved the weights.
    cache = jax.eval_shape(lambda: model.new_kv_cache(1, DEFAULT_PAGE_SIZE))
    cache = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), cache)
    attend = CachedAttend(kernels, config, batch, cache)
    x, residual = model.layers[0].attention_norm(kernels, x, jnp.zeros_like(x))
    return run_layers(kernels, model.layers, model.norm, x, residual, attend)[0]
