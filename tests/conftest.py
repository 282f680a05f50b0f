import os

import jax
import pytest

# Several test processes share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def pytest_runtest_setup(item):
    hopper = getattr(jax.devices()[0], "compute_capability", None) == "9.0"
    if item.get_closest_marker("gpu") and not hopper:
        pytest.skip("needs an H100 or H200")
