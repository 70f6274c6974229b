"""`LoraLinear` equals peft's layer, and its dropout has the same distribution."""

import pytest
import torch
from peft.tuners import lora
from torch.testing import assert_close

from gevlm.models.lora_linear import LoraLinear, zero_random_elements


@pytest.mark.parametrize("is_training", [False, True])
def test_output_and_gradients_equal_those_of_peft(create_model, monkeypatch, is_training):
    layer = create_model(lora_dropout=0.25).backbone.layers[-1].mlp.up_proj.train(is_training)
    assert isinstance(layer, LoraLinear)
    inputs = torch.randn(2, 5, layer.in_features, requires_grad=True)

    def compute_output_and_gradients(forward):
        torch.manual_seed(0)
        output = forward(layer, inputs)
        differentiated = [inputs, layer.lora_A["default"].weight, layer.lora_B["default"].weight]
        return output, torch.autograd.grad(output.square().mean(), differentiated)

    actual = compute_output_and_gradients(LoraLinear.forward)
    if is_training:  # give peft the same mask
        monkeypatch.setattr(layer.lora_dropout["default"], "forward", lambda x: zero_random_elements(x, 0.25) / 0.75)
    assert_close(actual, compute_output_and_gradients(lora.Linear.forward))


def test_elements_are_zeroed_independently_with_the_given_probability():
    torch.manual_seed(0)
    is_zero = torch.stack([zero_random_elements(torch.ones(2, 2), 0.3).flatten() == 0 for _ in range(5000)]).float()
    assert_close(is_zero.mean(0), torch.full((4,), 0.3), atol=0.02, rtol=0)
    assert_close(is_zero.T.corrcoef(), torch.eye(4), atol=0.05, rtol=0)
