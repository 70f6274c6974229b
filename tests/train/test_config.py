import pytest

from gevlm import InputError
from gevlm.train.config import TrainConfig
from gevlm.train.recipes import RECIPES, SMOLLM2_BACKBONE


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "steps: must be greater than 0"),
        ({"learning_rate": float("inf")}, "learning_rate: must be a finite number"),
        ({"zero": 4}, "zero: must be 1, 2 or 3"),
        ({"recipe": "paper", "object_tokens": 501}, "object_tokens: must be less than or equal to 500"),
        ({"steps": 1, "minutes": 1}, "minutes or steps, not both"),
        ({"detailed": False}, "detailed requires recipe paper or chat3d-v2"),
        ({"curriculum": True}, "curriculum requires recipe paper or chat3d-v2"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        TrainConfig(store="", out="", **options)


def test_options_override_the_recipe():
    options = {"coordinates": "world", "object_tokens": 160, "datasets": ("nr3d/train",), "dace": False}
    recipe = TrainConfig(store="", out="", recipe="paper", **options).resolve_recipe()
    assert (recipe.model.coordinates, recipe.model.object_tokens) == ("world", 160)
    assert (recipe.dace_temperature, recipe.use_detailed_scanrefer) == (0, False)


def test_paper_recipe_changes_only_with_the_curriculum():
    assert TrainConfig(store="", out="", recipe="paper").resolve_recipe() == RECIPES["paper"]
    recipe = TrainConfig(store="", out="", recipe="paper", curriculum=True, learning_rate=1e-4).resolve_recipe()
    assert (recipe.curriculum, recipe.model.lora_dropout, recipe.learning_rate) == (True, 0, 1e-4)
    assert recipe.model.id_follows_object and not RECIPES["paper"].model.id_follows_object


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, "int8"), ({"curriculum": False}, None), ({"precision": "fp32"}, None), ({"backbone": "other"}, None)],
)
def test_curriculum_quantizes_only_the_measured_backbone(options, expected):
    options = {"recipe": "paper", "curriculum": True, "backbone": SMOLLM2_BACKBONE} | options
    assert TrainConfig(store="", out="", **options).resolve_recipe().model.cpu_quantization == expected
