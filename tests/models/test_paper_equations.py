"""DACE and VCPE match the equations of the GeVLM paper."""

import math

import numpy as np
import pytest
import torch

from gevlm.geometry.cameras import make_level_rotation
from gevlm.models.dace import compute_dace_loss
from gevlm.models.vcpe import VCPE

DISTANCES = torch.tensor([[0, 0.03, 1], [0.03, 0, 1], [1, 1, 0]])


def test_dace_matches_equations_4_and_5():
    # At T = 0.03 the weights are proportional to 1, 1/e and about 0. The softmax covers more than the three objects.
    log_probabilities = torch.tensor([[0.5, 0.25, 0.125]] * 2).log()
    neighbor_weight = 1 / (1 + math.e)
    expected = [(1 - neighbor_weight) * math.log(2) + neighbor_weight * math.log(4), math.log(8)]
    assert compute_dace_loss(log_probabilities, DISTANCES, torch.tensor([0, 2]), 0.03).tolist() == pytest.approx(
        expected
    )


def test_dace_at_zero_temperature_is_cross_entropy():
    logits, targets = torch.randn(4, 3), torch.tensor([0, 1, 2, 0])
    expected = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
    torch.testing.assert_close(compute_dace_loss(logits.log_softmax(-1), DISTANCES, targets, 0), expected)


def test_vcpe_matches_equations_1_to_3():
    torch.manual_seed(0)
    vcpe = VCPE(frequency_count=5, hidden_size=6, head_count=2).double()
    torch.nn.init.normal_(vcpe.self_attention.in_proj_bias)
    centers = np.random.default_rng(0).normal(size=(4, 3))
    pitch = np.array([[1, 0, 0], [0, math.cos(0.4), -math.sin(0.4)], [0, math.sin(0.4), math.cos(0.4)]])
    rotation = pitch @ make_level_rotation(1.0)
    parameters = {name: tensor.numpy() for name, tensor in vcpe.state_dict().items()}

    def apply_linear(prefix, inputs):
        return inputs @ parameters[f"{prefix}weight"].T + parameters[f"{prefix}bias"]

    phases = np.array([2 * math.pi * parameters["frequencies"].T @ (rotation @ center) for center in centers])
    linear = apply_linear("projection.", np.hstack([np.sin(phases), np.cos(phases)]))
    projected = linear * (1 + np.vectorize(math.erf)(linear / math.sqrt(2))) / 2
    query, key, value = np.split(apply_linear("self_attention.in_proj_", projected), 3, axis=1)
    head_outputs = []
    for head in (slice(0, 3), slice(3, 6)):
        weights = np.exp(query[:, head] @ key[:, head].T / math.sqrt(3))
        head_outputs.append(weights / weights.sum(1, keepdims=True) @ value[:, head])
    expected = apply_linear("self_attention.out_proj.", np.hstack(head_outputs))

    np.testing.assert_allclose(vcpe(torch.tensor(centers), torch.tensor(rotation)[None])[0].detach(), expected)
