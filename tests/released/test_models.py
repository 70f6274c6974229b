"""A format version 1 model of each architecture gives the answers that its release gave."""

import json

import pytest
import torch
from torch.testing import assert_close

from gevlm import Grounder, InputError, Scene
from gevlm.io.filesystem import Directory
from gevlm.models.lora import build_trainable_model
from gevlm.models.migrations import MODEL_FORMAT_VERSION
from gevlm.models.serialization import load_model, save_model
from tests.support.helpers import assert_same_answer


def assert_released_answers(grounder, answers):
    scene = Scene.read("office.csv")
    for case in answers["ground"]:
        newer_fields = {name: {"__all__": {"distance", "bearing"}} for name in ("objects", "landmarks")}
        answer = grounder.ground(scene, **case["query"]).model_dump(mode="json", exclude=newer_fields)
        assert_same_answer(answer, case["answer"])
    assert {text: grounder.ask(scene, text) for text in answers["ask"]} == answers["ask"]
    assert {object_id: grounder.caption(scene, object_id) for object_id in answers["caption"]} == answers["caption"]


@pytest.mark.parametrize("recipe", ["small", "paper"])
def test_model_gives_its_released_answers(released, expected, recipe):
    assert_released_answers(Grounder.load(f"models/{recipe}"), expected["models"][recipe])


@pytest.mark.parametrize("recipe", ["small", "paper"])
def test_model_saved_again_in_current_format_gives_its_released_answers(released, expected, recipe):
    save_model(load_model(f"models/{recipe}"), Directory.from_location(released / "converted"))
    grounder = Grounder.load("converted")
    assert grounder.metadata.format_version == MODEL_FORMAT_VERSION
    assert_released_answers(grounder, expected["models"][recipe])


@pytest.mark.parametrize("recipe", ["small", "paper"])
def test_fine_tuning_starts_from_released_readout(released, recipe):
    released_model = load_model(f"models/{recipe}").model
    config = released_model.config.with_changes(backbone=f"models/{recipe}", revision=None)
    model = build_trainable_model(config, torch.float32, seed=0, from_trained_model=True)
    assert_close(model.readout.state_dict(), released_model.readout.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("flag", ["counts", "speaks", "places_speaker", "light_objects"])
@pytest.mark.parametrize("is_key_absent", [False, True])
def test_pointer_model_without_required_head_is_rejected(released, flag, is_key_absent):
    path = released / "models/small/gevlm.json"
    fields = json.loads(path.read_text())
    assert fields["model"].pop(flag) is True
    if not is_key_absent:
        fields["model"][flag] = False
    path.write_text(json.dumps(fields))
    with pytest.raises(InputError, match=rf"gevlm\.json: .* trained without {flag}, .*; train a new model"):
        Grounder.load("models/small")


@pytest.mark.parametrize("recipe", ["small", "paper"])
def test_info_infers_terms_of_model_that_records_none(released, run_command, recipe):
    summary = json.loads(run_command("info", f"models/{recipe}", "--json"))
    categories = {row["component"]: row["category"] for row in summary["licenses"]}
    assert (summary["licenses_recorded"], categories["backbone"], categories["scenes"]) == (False, "unknown", "unknown")
