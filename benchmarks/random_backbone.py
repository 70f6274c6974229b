"""Writes a backbone with random weights and a tokenizer, for benchmarks on a machine without a network."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gevlm.models.tokenizer import TOKENIZER_FILE

_WEIGHT_STD = 0.02


def write_random_backbone(directory: Path, shape: dict[str, Any], texts: Iterable[str]) -> Path:
    """Write a Llama with the config fields `shape`, and a BPE tokenizer that is trained on `texts`."""
    import torch
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import AutoModelForCausalLM, LlamaConfig
    from transformers.utils import logging

    with torch.device("meta"):
        llm = AutoModelForCausalLM.from_config(LlamaConfig(**shape), dtype=torch.bfloat16)
    llm.to_empty(device="cpu").tie_weights()
    # All matrices copy one sample, because sampling 7 billion values on one core takes minutes.
    values = _WEIGHT_STD * torch.randn(max(parameter.numel() for parameter in llm.parameters()))
    for parameter in llm.requires_grad_(False).parameters():
        parameter.copy_(values[: parameter.numel()].view_as(parameter) if parameter.ndim > 1 else 1)
    logging.disable_progress_bar()
    llm.save_pretrained(directory)

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=shape["vocab_size"],
        special_tokens=["<unk>", "<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator((f" {text}" for text in texts), trainer)
    tokenizer.save(str(directory / TOKENIZER_FILE))
    return directory
