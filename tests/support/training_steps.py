"""Forward and backward passes of any architecture, without a trainer."""

from gevlm.models.registry import get_model_spec
from tests.support.operators import OperatorRecorder


def compute_loss_and_gradients(model, micro_batches, dace_temperature=0.5):
    """Return the loss fields summed over `micro_batches`, and the gradient of each trainable parameter."""
    spec = get_model_spec(model.config)
    model.zero_grad()
    losses = [spec.compute_loss(model, micro_batch.to("cpu"), dace_temperature) for micro_batch in micro_batches]
    sums = {name: sum(getattr(loss, name) for loss in losses) for name in vars(losses[0])}
    sums["total"].backward()
    return sums, {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}


def record_step(model, packs):
    """Return an `OperatorRecorder` of both passes over one micro-batch of `packs`."""
    spec = get_model_spec(model.config)
    micro_batch = spec.collate_packs(model.config, packs).to("cpu")
    model.zero_grad()
    with OperatorRecorder() as recorder:
        spec.compute_loss(model, micro_batch, 0.03).total.backward()
    return recorder
