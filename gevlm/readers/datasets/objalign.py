"""ObjAlign, Chat-Scene's task of naming the class of each object in ScanRefer's scenes."""

from gevlm.data.example import Example
from gevlm.readers.datasets.spec import DatasetSpec, LoadScenes
from gevlm.text.labels import STRUCTURAL_LABELS, normalize_label


def derive_naming_examples(examples: list[Example], load_scenes: LoadScenes) -> list[Example]:
    """Return one example per non-structural object in the scenes of `examples`."""
    return [
        Example(key=f"{scene_id}-{object_id}", scene_id=scene_id, text=label, target=str(object_id), task="name")
        for scene_id, scene in load_scenes({example.scene_id for example in examples}).items()
        for object_id, label in zip(scene.ids, map(normalize_label, scene.labels), strict=True)
        if label not in STRUCTURAL_LABELS
    ]


OBJALIGN_SPEC = DatasetSpec(name="objalign", source_dataset="scanrefer", derive_examples=derive_naming_examples)
