"""RMS norm in plain JAX. This defines the answer."""

import jax
import jax.numpy as jnp


def rms_norm(x: jax.Array, weight: jax.Array, eps: float) -> jax.Array:
    """Normalizes the last axis. The result is float32."""
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps) * weight


def add_norm(
    x: jax.Array, residual: jax.Array, weight: jax.Array, *, eps: float
) -> tuple[jax.Array, jax.Array]:
    """(rms_norm(x + residual), x + residual), all [rows, width]."""
    total = x + residual
    return rms_norm(total, weight, eps).astype(x.dtype), total
