import jax.numpy as jnp
import numpy as np

BF16_ERROR = 6e-3  # One rounding to bfloat16 costs about 1.7e-3.


def normal(seed, *shape, dtype=jnp.bfloat16):
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32), dtype)


def wide(x):
    return np.asarray(x).astype(np.float64)


def error(got, expected):
    assert got.shape == expected.shape
    return np.linalg.norm(wide(got) - expected) / np.linalg.norm(expected)
