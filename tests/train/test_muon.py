import pytest
import torch

from gevlm.train.muon import orthogonalize_matrix


@pytest.mark.parametrize("shape", [(24, 64), (64, 24)])
def test_orthogonalization_keeps_singular_vectors_and_equalizes_singular_values(shape):
    torch.manual_seed(0)
    gradient = torch.randn(shape) * torch.logspace(-1, 0, shape[1])
    left_vectors, _, right_vectors = torch.linalg.svd(gradient, full_matrices=False)
    projected = left_vectors.T @ orthogonalize_matrix(gradient, torch.float32) @ right_vectors.T
    singular_values = projected.diag()
    torch.testing.assert_close(projected, singular_values.diag(), atol=1e-3, rtol=0)
    assert 0.6 < singular_values.min() <= singular_values.max() < 1.25
