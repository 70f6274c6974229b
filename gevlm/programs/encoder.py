"""A pretrained sentence encoder with LoRA adapters, which the tagger and the label matcher each extend."""

from collections.abc import Sequence
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tokenizers import Encoding, Tokenizer
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import BertModel
from transformers.utils import logging

from gevlm.errors import InputError, Option
from gevlm.models.backbone import fetch_backbone
from gevlm.models.interpreter_files import ENCODER_NAME, ENCODER_REVISION
from gevlm.models.layers import to_additive_mask
from gevlm.models.quantization import can_quantize, quantize_linear_layers
from gevlm.models.tokenizer import TOKENIZER_FILE

ENCODER_LAYER_COUNT = 6
_LORA_RANK = 32
_LORA_SCALE = 2
_PACK_TOKENS = 192  # approximate; attention is quadratic in it


def fetch_encoder() -> Path:
    """Return the local directory of the pretrained encoder, downloading it if necessary."""
    try:
        return fetch_backbone(ENCODER_NAME, ENCODER_REVISION)[0]
    except InputError:
        hint: list[str | Option] = ["cache it with `hf download`, or set ", Option("interpreter", False)]
        raise InputError(f"the interpreter needs {ENCODER_NAME}, and the Hub download failed", hint=hint) from None


class TextEncoder(nn.Module):
    """The first `layer_count` layers of the encoder in `directory`.

    The backbone may be on any device. Its output is on the CPU, where the heads and the decoding run.
    """

    def __init__(self, directory: Path, layer_count: int = ENCODER_LAYER_COUNT) -> None:
        super().__init__()
        self._tokenizer = Tokenizer.from_file(str(directory / TOKENIZER_FILE))
        self._tokenizer.no_padding()
        logging.set_verbosity_error()  # suppresses the warning about unused weights
        logging.disable_progress_bar()
        self.backbone: Any = BertModel.from_pretrained(
            directory, add_pooling_layer=False, num_hidden_layers=layer_count
        ).requires_grad_(False)
        self.hidden_size: int = self.backbone.config.hidden_size
        self._tokenizer.enable_truncation(self.backbone.config.max_position_embeddings)

    def add_adapters(self) -> None:
        """Prepare for training. The backbone stays in evaluation mode, without dropout."""
        from peft import LoraConfig, inject_adapter_in_model

        config = LoraConfig(r=_LORA_RANK, lora_alpha=_LORA_SCALE * _LORA_RANK, target_modules="all-linear")
        inject_adapter_in_model(config, self.backbone)
        self.move_backbone("cpu")

    def move_backbone(self, device: torch.device | str) -> None:
        """Move the backbone to `device`, and quantize it if that is an x86 CPU."""
        self.backbone.to(device)
        if can_quantize(next(self.parameters())):
            quantize_linear_layers(self)

    def tokenize(self, texts: Sequence[str]) -> list[Encoding]:
        return list(map(self._tokenizer.encode, texts))

    def forward(self, encodings: Sequence[Encoding]) -> Float[Tensor, "texts tokens hidden"]:
        """Return the last hidden states, which are 0 at padding."""
        token_ids = pad_sequence([torch.tensor(encoding.ids) for encoding in encodings], batch_first=True)
        mask = torch.arange(token_ids.shape[1]) < torch.tensor(list(map(len, encodings)))[:, None]
        device = self.backbone.device
        states = self.backbone(input_ids=token_ids.to(device), attention_mask=mask.to(device)).last_hidden_state
        return states.cpu() * mask[..., None]

    def encode_packed(self, encodings: Sequence[Encoding]) -> list[Float[Tensor, "tokens hidden"]]:
        """Return what `forward` does, without padding. Several texts share a sequence, each attending to itself."""
        states = list[Tensor]()
        for _, pack in groupby(
            zip(encodings, accumulate(map(len, encodings)), strict=True), lambda item: item[1] // _PACK_TOKENS
        ):
            states += self._encode_pack([encoding for encoding, _ in pack])
        return states

    def _encode_pack(self, encodings: Sequence[Encoding]) -> Sequence[Float[Tensor, "tokens hidden"]]:
        rows = [(token, position, row) for row, item in enumerate(encodings) for position, token in enumerate(item.ids)]
        token_ids, positions, text_indices = torch.tensor(rows, device=self.backbone.device).T[:, None]
        states = self.backbone.embeddings(token_ids, torch.zeros_like(token_ids), positions)
        mask = to_additive_mask(text_indices == text_indices.T, states.dtype)[None, None]
        for layer in self.backbone.encoder.layer:
            states = layer(states, mask)
        return states[0].cpu().split(list(map(len, encodings)))


def save_trained_weights(model: nn.Module, path: Path) -> None:
    """Save the adapters and heads of `model`, without the pretrained weights."""
    save_file({name: weight.detach().half() for name, weight in model.named_parameters() if weight.requires_grad}, path)


def count_trained_layers(path: Path) -> int:
    """Return the number of encoder layers that have adapters in the file that `save_trained_weights` wrote."""
    with safe_open(path, "pt") as weights:
        return sum(name.endswith(".query.lora_A.default.weight") for name in weights.keys())  # noqa: SIM118


def load_trained_weights(model: nn.Module, path: Path) -> None:
    """Load what `save_trained_weights` saved into a model without adapters, merging those into its weights."""
    trained = {name: weight.float() for name, weight in load_file(path).items()}
    weights = {name: weight.data for name, weight in model.named_parameters() if not weight.requires_grad}
    for name in [name for name in trained if ".lora_A." in name]:
        update = trained.pop(name.replace(".lora_A.", ".lora_B.")) @ trained.pop(name)
        base_name = f"{name.partition('.lora_A.')[0]}.weight"
        weights[base_name] = weights[base_name] + _LORA_SCALE * update
    model.load_state_dict(weights | trained, assign=True)
    model.eval()
