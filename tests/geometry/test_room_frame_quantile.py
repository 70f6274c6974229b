import numpy as np
import pytest

from gevlm.geometry.room_frame import _compute_quantile


@pytest.mark.parametrize("row_count", [1, 2, 7, 48])
@pytest.mark.parametrize("fraction", [0.5, 0.75])
def test_quantile_equals_numpys(row_count, fraction):
    values = np.random.default_rng(0).normal(size=(row_count, 3))
    np.testing.assert_allclose(_compute_quantile(values, fraction), np.quantile(values, fraction, axis=0))
