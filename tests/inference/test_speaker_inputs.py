"""A missing or unused position, heading or situation raises an error that names the field."""

import pytest

from gevlm import Grounder, InputError, Query
from gevlm.data.queries import Viewpoint
from gevlm.models.object_token.predictor import ObjectTokenPredictor
from gevlm.models.speaker_requirements import find_required_inputs

POSITION_AND_HEADING = ("position", "heading")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("the chair nearest me", ("position",)),
        ("The lamp that is furthest away from where I am standing.", ("position",)),
        ("a table within 2 m of us", ("position",)),
        ("take me to the closest exit", ("position",)),
        ("the chair facing me", ("position",)),
        ("I am looking for the bin next to me", ("position",)),
        ("can you find the chair closest to me when you have time", ("position",)),
        ("the door behind me", POSITION_AND_HEADING),
        ("the shelf on my far left", POSITION_AND_HEADING),
        ("the box at my 3 o'clock", POSITION_AND_HEADING),
        ("the chair I'm facing", POSITION_AND_HEADING),
        ("bring me the cup on the left", ()),
        ("the nearest chair to the door", ()),
        ("the chair nearest the window", ()),
        ("backpack nearest window", ()),
        ("With the door on your right, the monitor nearest the wall", ()),
        ("from the door, the nearest chair", ()),
        ("the lamp next to my desk", ()),
        ("the lamp next to your bed", ()),
        ("Facing the window, the chair on my left", ()),
        ("when you walk in it is on your right", ()),
        ("I am sitting on the couch. Find the lamp nearest me", ()),
        ("A steel rack is straight ahead. It has a crate on top.", ()),
        ("There are two racks. Use the one nearest me.", ("position",)),
    ],
)
def test_required_inputs_of_description(text, expected):
    assert find_required_inputs(text) == expected


@pytest.mark.parametrize(
    ("method", "argument", "options", "field"),
    [
        ("ground", "the chair nearest me", {"heading": 0}, "position"),
        ("ground", "the chair behind me", {"position": (1, 2)}, "heading"),
        ("ground", "the chair behind me", {}, "position and heading"),
        ("ask", "what is behind me?", {"position": (1, 2)}, "heading"),
        ("ask", "I am at the desk. Which way is the door?", {}, "heading"),
        ("ask", "what is on the desk?", {"situation": "I am on the couch."}, "heading"),
        ("ask", "what is next to me?", {}, "position"),
        ("caption", 5, {"heading": 0}, "heading"),
    ],
)
def test_error_names_missing_or_unused_input(grounder, office_scene, method, argument, options, field):
    with pytest.raises(InputError, match=f"^{field}: "):
        getattr(grounder, method)(office_scene, argument, **options)


@pytest.mark.parametrize(
    ("task", "query", "field"),
    [
        ("ask", Query(text="what is on the desk?", heading=0), "heading"),
        ("ask", Query(text="what is on the desk?", position=(1, 2)), "position"),
        ("ground", Query(text="the chair nearest me"), "position"),
    ],
)
def test_object_token_predictor_rejects_unsupported_input(task, query, field):
    with pytest.raises(InputError, match=f"^{field}: "):
        ObjectTokenPredictor(None, None, None, None, supports_multi_target=False).validate_query(task, query)


@pytest.mark.parametrize("config_fields", [{"vcpe": False}, {"coordinates": "world"}])
def test_object_token_model_without_rotation_rejects_heading(config_fields, create_model, model_bundle, office_scene):
    model = create_model(architecture="object_token", **config_fields)
    metadata = model_bundle.metadata.model_copy(update={"model": model.config})
    grounder = Grounder(model_bundle._replace(model=model, metadata=metadata))
    assert metadata.get_capabilities().heading_tasks == ()
    with pytest.raises(InputError, match=r"^heading: "):
        grounder.ground(office_scene, "the chair on the left", heading=90)
    with pytest.raises(InputError, match=r"^heading: "):
        grounder.caption(office_scene, 5, heading=90)


def test_evaluation_methods_skip_input_validation(grounder, office_scene):
    query = Query(text="the chair nearest me")
    (answer,) = grounder.ground_many(office_scene, [query], strict=False)
    assert grounder.ground_best_many(office_scene, [query]) == answer.objects[:1]
    viewpoint = Viewpoint(heading=0, camera_rotation=(1, 0, 0, 0, 1, 0, 0, 0, 1))
    assert grounder.caption_many(office_scene, [5], [viewpoint]) == [grounder.caption(office_scene, 5)]
