import json
import shutil
import sys
from typing import Literal

import pytest
from pydantic import ValidationError

from gevlm import Grounder, InputError
from gevlm.io.filesystem import Directory
from gevlm.models.lora import merge_lora_weights
from gevlm.models.metadata import ModelMetadata, read_metadata
from gevlm.models.object_token.config import ObjectTokenConfig
from gevlm.models.object_token.spec import ObjectTokenSpec
from gevlm.models.registry import MODEL_SPECS
from gevlm.models.serialization import ModelBundle, save_model
from tests.support.helpers import run_process


@pytest.mark.parametrize("architecture", MODEL_SPECS)
def test_config_round_trips_through_metadata(architecture):
    config = MODEL_SPECS[architecture].config_class(backbone="owner/name")
    assert config.architecture == architecture
    metadata_json = ModelMetadata(recipe="small", model=config, training={}).model_dump_json()
    assert json.loads(metadata_json)["model"].keys() == type(config).model_fields.keys()
    assert ModelMetadata.model_validate_json(metadata_json).model == config


def test_config_rejects_field_of_another_architecture():
    with pytest.raises(ValidationError, match="text_hidden_size"):
        ObjectTokenConfig(backbone="owner/name").with_changes(text_hidden_size=8)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architecture": "unknown"}, "model: architecture must be one of pointer, object_token, not 'unknown'"),
        ({"object_tokens": 100}, "model.object_tokens: Extra inputs are not permitted"),
    ],
)
def test_invalid_stored_config_is_rejected(tmp_path, model_directory, changes, message):
    fields = json.loads((model_directory / "gevlm.json").read_text())
    directory = shutil.copytree(model_directory, tmp_path / "model")
    (directory / "gevlm.json").write_text(json.dumps(fields | {"model": fields["model"] | changes}))
    with pytest.raises(InputError, match=message):
        read_metadata(directory)


def test_reading_metadata_does_not_import_torch(model_directory):
    script = (
        "import sys; from gevlm.models.metadata import read_metadata; "
        "read_metadata(sys.argv[1]).get_capabilities(); assert 'torch' not in sys.modules"
    )
    run_process(sys.executable, "-c", script, model_directory)


def test_new_architecture_needs_only_a_registry_entry(monkeypatch, create_model, tokenizer, office_scene, tmp_path):
    class CustomConfig(ObjectTokenConfig):
        architecture: Literal["custom"] = "custom"
        custom_size: int = 1

    class CustomSpec(ObjectTokenSpec):
        config_class = CustomConfig

    monkeypatch.setitem(MODEL_SPECS, "custom", CustomSpec())
    model = merge_lora_weights(create_model(architecture="custom", custom_size=2))
    bundle = ModelBundle(model, tokenizer, ModelMetadata(recipe="paper", model=model.config, training={}))
    save_model(bundle, Directory.from_location(tmp_path))
    loaded = Grounder.load(tmp_path)
    assert loaded.metadata.model.custom_size == 2
    assert loaded.ground(office_scene, "the chair") == Grounder(bundle).ground(office_scene, "the chair")
