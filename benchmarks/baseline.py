"""Training baselines: the authors' recipe in stock transformers and peft, and gevlm's models in a plain loop."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Self

import torch
from jaxtyping import Float
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from transformers import AutoModelForCausalLM
from transformers.utils import logging

from gevlm.models.base import GroundingModel
from gevlm.models.config import ModelConfig
from gevlm.models.layers import build_mlp
from gevlm.models.object_token.config import ObjectTokenConfig
from gevlm.models.object_token.inputs import (
    BOS_PLACEHOLDER,
    EOS_PLACEHOLDER,
    ID_TOKEN_OFFSET,
    OBJECT_PLACEHOLDER,
    ObjectTokenInputs,
)
from gevlm.models.object_token.model import VCPE_DROPOUT, VCPE_FREQUENCY_COUNT, VCPE_HEADS, VCPE_HIDDEN_SIZE
from gevlm.models.packs import TrainingPack
from gevlm.models.registry import get_model_spec
from gevlm.models.vcpe import VCPE
from gevlm.train.recipes import Recipe

MEASUREMENT_SECONDS = 10
_LORA_TARGET_MODULES = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]

type PackFactories = Sequence[Callable[[], TrainingPack]]  # called inside the timed region


class ReferenceModel(nn.Module):
    """The paper's model as its authors train it.

    Each example is one padded sequence, logits are computed at every position, and the whole embedding table and LM
    head are trained in float32. `tuned` disables activation checkpointing.
    """

    def __init__(self, llm: Any, config: ModelConfig, tuned: bool) -> None:
        super().__init__()
        assert isinstance(config, ObjectTokenConfig)
        self.dtype, self.id_token_offset, hidden_size = llm.dtype, llm.config.vocab_size, llm.config.hidden_size
        llm.resize_token_embeddings(self.id_token_offset + config.object_tokens, mean_resizing=False)
        if not tuned:
            llm.activation_checkpointing_enable()
        lora_config = LoraConfig(
            r=config.lora_rank,
            lora_alpha=config.lora_alpha,
            lora_dropout=config.lora_dropout,
            target_modules=_LORA_TARGET_MODULES,
        )
        self.llm: Any = get_peft_model(llm, lora_config)
        for embedding in (llm.get_input_embeddings(), llm.get_output_embeddings()):
            embedding.float().requires_grad_()
        self.vcpe = VCPE(VCPE_FREQUENCY_COUNT, VCPE_HIDDEN_SIZE, VCPE_HEADS, dropout=VCPE_DROPOUT)
        self.object_projector = build_mlp(config.feature_dim + VCPE_HIDDEN_SIZE, hidden_size, hidden_size)

    @classmethod
    def load(cls, backbone_directory: Path, config: ModelConfig, dtype: torch.dtype, tuned: bool) -> Self:
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        llm = AutoModelForCausalLM.from_pretrained(backbone_directory, num_hidden_layers=config.layers, dtype=dtype)
        return cls(llm, config, tuned)

    def forward(self, packs: Sequence[TrainingPack], dace_temperature: float) -> Float[Tensor, ""]:
        """Return the mean loss per answer token. Each pack must hold one example, on the model's device."""
        with torch.autocast(self.llm.device.type, self.dtype, enabled=self.dtype != torch.float32):
            sequences = [self.embed_sequence(pack.inputs) for pack in packs]
            embeddings = nn.utils.rnn.pad_sequence(sequences, batch_first=True).to(self.dtype)
            lengths = torch.tensor(list(map(len, sequences)))
            attention_mask = (torch.arange(embeddings.shape[1]) < lengths[:, None]).to(embeddings.device)
            logits = self.llm(inputs_embeds=embeddings, attention_mask=attention_mask, use_cache=False).logits
        batch_indices = torch.cat([torch.full_like(pack.inputs.output_indices, row) for row, pack in enumerate(packs)])
        token_indices = torch.cat([pack.inputs.output_indices for pack in packs])
        log_probs = logits.float().log_softmax(-1)[batch_indices, token_indices]

        soft_labels = torch.zeros_like(log_probs)
        targets = (
            target
            for pack in packs
            for target in zip(pack.targets.token_ids.tolist(), pack.targets.distances, strict=True)
        )
        for soft_label, (token_id, distances) in zip(soft_labels, targets, strict=True):
            if token_id >= ID_TOKEN_OFFSET:
                id_probabilities = (-distances / dace_temperature).softmax(0)
                soft_label[self.id_token_offset :][: len(distances)] = id_probabilities
            else:
                soft_label[self.llm.config.eos_token_id if token_id == EOS_PLACEHOLDER else token_id] = 1
        return -(soft_labels * log_probs).sum(-1).mean()

    def embed_sequence(self, inputs: ObjectTokenInputs[Tensor]) -> Float[Tensor, "tokens hidden"]:
        """Embed a pack of one example. Of the embedding table, only the id tokens' rows receive gradients."""
        is_id_token = inputs.token_ids >= ID_TOKEN_OFFSET
        shifted_ids = inputs.token_ids - ID_TOKEN_OFFSET + self.id_token_offset
        token_ids = torch.where(is_id_token, shifted_ids, inputs.token_ids.clamp(min=0))
        token_ids = token_ids.masked_fill(inputs.token_ids == BOS_PLACEHOLDER, self.llm.config.bos_token_id)
        embeddings = self.llm.get_input_embeddings()(token_ids)
        embeddings = embeddings.where(is_id_token[:, None], embeddings.detach())
        object_features = [
            nn.functional.normalize(inputs.object_features, dim=-1),
            self.vcpe.encode(inputs.view_centers),
        ]
        object_embeddings = self.object_projector(torch.cat(object_features, -1))[0, inputs.object_token_indices]
        return torch.where((inputs.token_ids == OBJECT_PLACEHOLDER)[:, None], object_embeddings.float(), embeddings)


def measure_reference_throughput(
    model: ReferenceModel, recipe: Recipe, pack_factories: PackFactories, batch_size: int
) -> float:
    """Return the training examples per second. Each pack must hold one example."""

    def run_backward(packs: list[TrainingPack]) -> None:
        model([pack.to(model.llm.device) for pack in packs], recipe.dace_temperature).backward()

    return _measure_throughput(model, run_backward, pack_factories, batch_size)


def measure_model_throughput(
    model: GroundingModel, recipe: Recipe, pack_factories: PackFactories, batch_size: int
) -> float:
    """Return the training examples per second of gevlm's `model`, without Ray or DeepSpeed."""
    return _measure_throughput(model, partial(accumulate_gradients, model, recipe), pack_factories, batch_size)


def accumulate_gradients(model: GroundingModel, recipe: Recipe, packs: list[TrainingPack]) -> None:
    spec = get_model_spec(model.config)
    for pack in packs:
        micro_batch = spec.collate_packs(model.config, [pack]).to(model.device)
        spec.compute_loss(model, micro_batch, recipe.dace_temperature).total.backward()


def _measure_throughput(
    model: nn.Module, run_backward: Callable[[list[TrainingPack]], None], pack_factories: PackFactories, batch_size: int
) -> float:
    """Return the examples per second over `MEASUREMENT_SECONDS`, or until `pack_factories` is exhausted.

    One small warmup step is not timed.
    """
    parameters = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, weight_decay=0.02)
    factories = iter(pack_factories)

    def run_step(pack_count: int) -> int:
        packs = [build_pack() for build_pack in islice(factories, pack_count)]
        run_backward(packs)
        optimizer.step()
        optimizer.zero_grad()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return sum(pack.targets.query_count for pack in packs)

    warmup_pack_count = min(batch_size, 2)
    run_step(warmup_pack_count)
    start_time, example_count = time.perf_counter(), 0
    for _ in range(warmup_pack_count, len(pack_factories), batch_size):
        example_count += run_step(batch_size)
        if time.perf_counter() - start_time >= MEASUREMENT_SECONDS:
            break
    return example_count / (time.perf_counter() - start_time)
