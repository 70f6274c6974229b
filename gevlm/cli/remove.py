"""`gevlm remove`."""

from collections.abc import Sequence

from gevlm import ingest
from gevlm.cli.common import parse_arguments, replace_unprintable
from gevlm.progress import log_message


def run_remove(
    source: str | None = None,
    /,
    *,
    store: str,
    set: str | None = None,
    dataset: str | None = None,
    scene_id: str | None = None,
    force: bool = False,
) -> None:
    """Undo an import. A scene version that the import replaced is restored.

    Args:
        source: The imported path, which need not exist any more; or `generated`, or `upload:<scene id>`.
        store: A directory or URI.
        set: Remove only from this object set. Without a source, remove the whole set and its features.
        dataset: Remove only from this dataset, such as nr3d or nr3d/train. Without a source, remove all of it.
        scene_id: Remove only the data that was imported with this --scene-id.
        force: Proceed even if datasets or derived sets refer to the scenes. They become stale.
    """
    result = ingest.remove_imports(store, source, object_set=set, dataset=dataset, scene_id=scene_id, force=force)
    for note in result.notes:
        log_message(replace_unprintable(note))
    for partition in result.partitions:
        print(replace_unprintable(f"Removed {partition.source} from {partition.table}"))


def main(arguments: Sequence[str], program: str) -> None:
    parse_arguments(run_remove, arguments, program)
