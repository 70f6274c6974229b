"""The base class of every architecture's model."""

from torch import nn

from gevlm.models.config import ModelConfig
from gevlm.models.packed_backbone import PackedBackbone


class GroundingModel(PackedBackbone):
    """A pretrained backbone plus a readout. Training and serialization rely only on this interface.

    Attributes:
        config: The architecture's config.
        readout: Every parameter that is trained from scratch. It is saved as readout.safetensors.
    """

    config: ModelConfig
    readout: nn.Module

    def quantize_for_cpu(self) -> None:
        """Apply `config.cpu_quantization`. Call this once the model is on its device, and has its frozen weights."""
        if self.config.cpu_quantization:
            self.quantize_layers()
