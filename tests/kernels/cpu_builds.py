"""The builds of the C++ kernels that this processor can run. Only CI runs the narrower ones."""

import jax
import pytest

import pallas_kernels
from pallas_kernels.native import build, call

CPU_BUILDS = [
    pytest.param(f"cpu-{name}", marks=[pytest.mark.slow] * (rank > 0))
    for rank, name in enumerate(build.instruction_sets())
]


def cpu_kernels(name="cpu"):
    if jax.default_backend() != "cpu":
        pytest.skip("the default device is not a CPU")
    if problem := call.obstacle():
        # Only a missing compiler excuses it: source that doesn't compile must fail.
        (pytest.fail if "failed" in problem else pytest.skip)(problem)
    return pallas_kernels.cpu(name.partition("-")[2] or None)
