"""Migration of stored config keys and tensor names to the current ones. Does not import torch.

The model format version covers the keys of gevlm.json and run.json, and the tensor names in readout.safetensors and
in checkpoints. It also covers the inputs that a model directory does not store: the label synonyms, the object-token
prompts, and the order of feature columns and of the tagger's classes. tests/models/test_format_version.py pins them.

To change one, increment `MODEL_FORMAT_VERSION` and add a step here that converts the previous version.
"""

from collections.abc import Mapping
from typing import Any

from gevlm.errors import InputError

# Version 3 adds `cpu_quantization`, version 4 `interpreter`, version 5 `licenses` and `answer_vocabulary`,
# version 6 `id_follows_object` and `label_noise_probability`, and version 7 `compact_prompt` and `relative_attributes`.
# Each default is the behavior of the version before.
MODEL_FORMAT_VERSION = 7
SUPPORTED_FORMAT_VERSIONS = (1, 2, 3, 4, 5, 6, 7)

INTERPRETER_ENCODER_V4 = "sentence-transformers/all-MiniLM-L6-v2"  # version 4 does not store this name

# Version 1 had one config class, with the fields of both architectures.
_ARCHITECTURES_V1 = {"pointer": "pointer", "tokens": "object_token"}
_CONFIG_RENAMES_V1 = {
    "feature_width": "feature_dim",
    "text_width": "text_hidden_size",
    "object_width": "object_hidden_size",
    "pair_width": "pair_hidden_size",
}
_POINTER_FLAGS_V1 = ("counts", "speaks", "places_speaker", "light_objects")
_UNUSED_FIELDS_V1 = {
    "pointer": ("object_tokens", "coordinates"),
    "object_token": ("text_width", "object_width", "pair_width", "dropout"),
}
_RECIPE_RENAMES_V1 = {
    "readout_speed": "muon_lr_multiplier",
    "betas": "adam_betas",
    "clipping": "max_grad_norm",
    "decays_vectors": "decay_1d_parameters",
    "mix": "default_datasets",
    "detailed": "use_detailed_scanrefer",
    "adapts": "is_fine_tuning",
}

# Dotted prefixes, relative to `readout`.
_POINTER_TENSOR_RENAMES_V1 = {
    "mean_word": "mean_token_embedding",
    "attributes": "attribute_projection",
    "features": "feature_projection",
    "slots.enter": "slot_encoder.input_projection",
    "slots.attention_in": "slot_encoder.qkv_projection",
    "slots.attention_out": "slot_encoder.attention_output",
    "slots.mix": "slot_encoder.feed_forward",
    "slots.norm": "slot_encoder.output_norm",
    "slots.pick": "slot_encoder.pooling_projection",
    "slots.target": "slot_encoder.target_mlp",
    "slots.landmark": "slot_encoder.landmark_mlp",
    "slots.which_landmark": "slot_encoder.landmark_slot_embeddings",
    "pointer.from_state": "relation_scorer.state_projection",
    "pointer.from_label": "relation_scorer.label_projection",
    "pointer.from_attributes": "relation_scorer.attribute_projection",
    "pointer.key": "relation_scorer.key_projection",
    "pointer.log_name_weight": "relation_scorer.log_name_scale",
    "pointer.score_weight": "relation_scorer.detector_score_weight",
    "pointer.vcpe": "relation_scorer.vcpe",
    "pointer.context": "relation_scorer.neighbor_projection",
    "pointer.seen": "relation_scorer.view_object_mlp",
    "pointer.view_prior": "relation_scorer.view_prior",
    "pointer.pair_fixed": "relation_scorer.invariant_pair_projection",
    "pointer.pair_seen": "relation_scorer.view_pair_projection",
    "pointer.pair_ends": "relation_scorer.endpoint_projection",
    "pointer.pair_out": "relation_scorer.pair_output",
    "pointer.compare_in": "relation_scorer.comparison_input",
    "pointer.compare_out": "relation_scorer.comparison_output",
    "pointer.verdict.steer": "relation_scorer.cardinality_head.film_generator",
    "pointer.verdict.signs": "relation_scorer.cardinality_head.feature_projection",
    "pointer.verdict.mix": "relation_scorer.cardinality_head.hidden_projection",
    "pointer.verdict.count": "relation_scorer.cardinality_head.classifier",
    "pointer.from_speaker.steer": "relation_scorer.speaker_position_head.weight_generator",
    "pointer.from_speaker.mix": "relation_scorer.speaker_position_head.feature_mlp",
    "speech.evidence": "generation_head.evidence_projection",
    "speech.from_state": "generation_head.film_generator",
    "speech.from_evidence": "generation_head.evidence_encoder",
    "speech.mix": "generation_head.residual_mlp",
    "speech.out": "generation_head.output_projection",
    "speech.copy": "generation_head.copy_projection",
    "speech.own_say": "generation_head.backbone_state_weight",
}
_OBJECT_TOKEN_TENSOR_RENAMES_V1 = {
    "id_head": "id_lm_head",
    "project": "object_projection",
}
_TENSOR_RENAMES_V1 = {"pointer": _POINTER_TENSOR_RENAMES_V1, "object_token": _OBJECT_TOKEN_TENSOR_RENAMES_V1}
_VCPE_RENAMES_V1 = {".vcpe.project.": ".vcpe.projection.", ".vcpe.attend.": ".vcpe.self_attention."}


def migrate_model_config(fields: Mapping[str, Any], format_version: int) -> dict[str, Any]:
    """Convert a stored model config to the current keys, for `parse_model_config`.

    Raises:
        InputError: If the config describes a model that is no longer supported.
    """
    return _migrate_config_v1(fields) if format_version == 1 else dict(fields)


def migrate_run_record(fields: Mapping[str, Any], format_version: int) -> dict[str, Any]:
    """Convert the contents of a run.json to the current keys. Unknown keys are kept, for the parser to reject."""
    migrated = _migrate_run_record_v1(fields) if format_version == 1 else dict(fields)
    return {"packs_per_micro_batch": 1} | migrated  # before version 3, a micro-batch was one pack


def migrate_tensor_names[T](tensors: Mapping[str, T], architecture: str, format_version: int) -> dict[str, T]:
    """Convert the keys of `tensors`, which are names in a model's `state_dict`, to the current names."""
    if format_version == 1:
        return {_migrate_tensor_name_v1(name, architecture): tensor for name, tensor in tensors.items()}
    return dict(tensors)


def _migrate_config_v1(fields: Mapping[str, Any]) -> dict[str, Any]:
    design = fields.get("design", "pointer")
    if (architecture := _ARCHITECTURES_V1.get(str(design))) is None:
        raise InputError(f"design must be {' or '.join(map(repr, _ARCHITECTURES_V1))}, not {design!r}")
    if architecture == "pointer" and (disabled_flags := [flag for flag in _POINTER_FLAGS_V1 if not fields.get(flag)]):
        raise InputError(
            f"this pointer model was trained without {', '.join(disabled_flags)}, which is no longer supported",
            hint="train a new model",
        )
    removed_keys = {"design", *_POINTER_FLAGS_V1, *_UNUSED_FIELDS_V1[architecture]}
    migrated = {_CONFIG_RENAMES_V1.get(key, key): value for key, value in fields.items() if key not in removed_keys}
    return migrated | {"architecture": architecture}


def _migrate_run_record_v1(fields: Mapping[str, Any]) -> dict[str, Any]:
    recipe = {_RECIPE_RENAMES_V1.get(key, key): value for key, value in fields["recipe"].items()}
    recipe["model"] = _migrate_config_v1(recipe["model"])
    recipe["pack_size"] = recipe.pop("pack_tokens") + recipe.pop("pack_rows")  # the other architecture's is 0
    recipe["lr_schedule"] = "cosine" if recipe["epochs"] else "warmup_stable_decay"
    return {"config" if key == "asked" else key: value for key, value in fields.items()} | {"recipe": recipe}


def _migrate_tensor_name_v1(name: str, architecture: str) -> str:
    for old_prefix, new_prefix in _TENSOR_RENAMES_V1[architecture].items():
        if f"{name}.".startswith(f"readout.{old_prefix}."):
            name = f"readout.{new_prefix}{name.removeprefix(f'readout.{old_prefix}')}"
            break
    for old_infix, new_infix in _VCPE_RENAMES_V1.items():
        name = name.replace(old_infix, new_infix)
    return name
