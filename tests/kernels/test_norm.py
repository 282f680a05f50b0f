import numpy as np
import pytest

from tests.kernels.numbers import BF16_ERROR, error, normal, wide


@pytest.mark.parametrize("width", [40, 576, 1536, 4096])
def test_sum_and_norm(kernels, width):
    x, residual, weight = normal(0, 3, width), normal(1, 3, width), normal(2, width)
    normed, total = kernels.add_norm(x, residual, weight, eps=0.5)
    exact = wide(x) + wide(residual)
    rms = np.sqrt((exact**2).mean(-1, keepdims=True) + 0.5)
    assert error(total, exact) < BF16_ERROR
    assert error(normed, exact / rms * wide(weight)) < BF16_ERROR
