"""The arguments that select a model and a scene, shared by `ground`, `ask`, `caption` and `export`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import tyro

from gevlm.cli.common import print_notes
from gevlm.cli.startup import import_without_collection
from gevlm.data.coordinate_frame import AngleUnits, Handedness, ScanFrame, Units, UpAxis
from gevlm.data.queries import Query
from gevlm.data.scene import Scene
from gevlm.errors import InputError
from gevlm.io.table_rows import is_valid_unicode
from gevlm.readers.scene_files import read_scene_file
from gevlm.readers.scene_format import SceneCollection
from gevlm.store import GROUND_TRUTH_OBJECT_SET, Store

if TYPE_CHECKING:
    from gevlm.inference.grounder import Grounder

type SceneLoader = Callable[[str | None], Scene]


@dataclass(frozen=True, kw_only=True)
class SceneSourceArguments:
    scene: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="SCENE")]
    """A scene file (a table, or another tool's boxes), or a scene id with --store."""
    store: str | None = None
    """The store that contains SCENE."""
    objects: str = GROUND_TRUTH_OBJECT_SET
    """With --store, the object set."""
    scene_id: str | None = None
    """The scene to use, if the file contains several."""
    units: Units | None = None
    """The file's length unit. The default is meters."""
    up: UpAxis | None = None
    """The file's up axis. The default is z."""
    handedness: Handedness | None = None
    """The handedness of the file's axes. The default is right; Unity and Unreal are left-handed."""
    angles: AngleUnits | None = None
    """The unit of the file's yaws. The default is degrees. Headings and answers are always in degrees."""
    columns: Annotated[str | None, tyro.conf.arg(metavar="COLUMN=HEADING,...")] = None
    """A table's own headings for the standard columns, such as label=Type,x=East."""
    labels: Annotated[str | None, tyro.conf.arg(metavar="NAMES")] = None
    """The names of numeric classes: a file, a list such as 0=bed,1=table, or sunrgbd, scannet or s3dis."""

    def __post_init__(self) -> None:
        if self.store and (self.units or self.up or self.handedness or self.angles or self.scene_id):
            raise InputError("--units, --up, --handedness, --angles and --scene-id apply to a file, not to --store")
        if self.store and (self.columns or self.labels):
            raise InputError("--columns and --labels apply to a file, not to --store")
        if self.store and not is_valid_unicode(self.scene):
            raise InputError(f"the scene id {self.scene} is not valid Unicode")
        if self.objects != GROUND_TRUTH_OBJECT_SET and not self.store:
            raise InputError("--objects requires --store")

    def read_file(self) -> SceneCollection:
        return read_scene_file(
            Path(self.scene),
            columns=self.columns,
            labels=self.labels,
            units=self.units,
            up=self.up,
            handedness=self.handedness,
            angles=self.angles,
        )


@dataclass(frozen=True, kw_only=True)
class _ModelArgument:
    model: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="MODEL")]
    """A model's directory or s3:// URI, such as RUN/model; or `builtin`, the model in the package."""


@dataclass(frozen=True, kw_only=True)
class SceneArguments(SceneSourceArguments, _ModelArgument):  # the fields of the last base come first
    heading: float | None = None
    """The speaker's heading, in degrees from +x towards +y."""
    json: bool = False
    """Print JSON."""
    frame: ScanFrame | None = None
    """For a ScanNet scan in --store, the frame of positions, headings and answers. The default is aligned."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.frame and not self.store:
            raise InputError("--frame requires --store")

    @cached_property
    def grounder(self) -> Grounder:
        import_without_collection("gevlm.inference.grounder")  # imports torch
        from gevlm.inference.grounder import Grounder

        return Grounder.load(self.model)

    def create_scene_loader(self) -> SceneLoader:
        """Return a function that loads a scene by id. For None it loads the scene that these arguments select."""
        if self.store:
            store = Store(self.store)

            def load_stored_scene(scene_id: str | None) -> Scene:
                scene = store.scene(scene_id or self.scene, self.objects, self.frame)
                return self.grounder.metadata.attach_features(store, self.objects, {scene.name: scene})[scene.name]

            return load_stored_scene
        collection = self.read_file()
        if len(collection) == 1 or self.scene_id:
            collection.get_scene(self.scene_id)  # an invalid scene fails the command, not each query
        print_notes(collection.notes)
        return lambda scene_id: collection.get_scene(scene_id or self.scene_id)


@dataclass(frozen=True, kw_only=True)
class SpeakerArguments(SceneArguments):
    position: Annotated[tuple[str, ...], tyro.conf.arg(metavar="X Y [Z]")] = ()
    """The speaker's position, in the file's units and axes. Two numbers are the horizontal coordinates."""

    def build_query(self, **fields: str | None) -> Query:
        """Return a validated query with `fields` and the speaker's heading and position."""
        position = " ".join(self.position).replace(",", " ").split() or None
        return Query.parse({"heading": self.heading, "position": position} | fields)
