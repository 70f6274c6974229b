"""`gevlm caption`."""

from collections.abc import Sequence
from dataclasses import dataclass
from json import dumps
from typing import Annotated

import tyro

from gevlm.cli.common import parse_arguments, replace_unprintable
from gevlm.cli.scene_arguments import SceneArguments


@dataclass(frozen=True, kw_only=True)
class CaptionArguments(SceneArguments):
    """Describe one object of a scene."""

    object_id: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="OBJECT_ID")]
    """The object's id, exactly as in the scene file."""
    heading: float | None = None
    """The viewing direction, in degrees from +x towards +y. Only the paper's model accepts it."""


def main(arguments: Sequence[str], program: str) -> None:
    options = parse_arguments(CaptionArguments, arguments, program)
    load_scene = options.create_scene_loader()
    scene = load_scene(None)
    scene.get_object_index(options.object_id)  # rejects an unknown id before the model is loaded
    caption = options.grounder.caption(scene, options.object_id, options.heading)
    print(dumps({"text": caption}) if options.json else replace_unprintable(caption))
