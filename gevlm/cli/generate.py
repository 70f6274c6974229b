"""`gevlm generate`."""

from collections.abc import Sequence
from pathlib import Path

from gevlm import ingest
from gevlm.cli.common import ReplaceFlag, parse_arguments, print_import_result


def run_generate(
    store: str,
    rooms: int = 500,
    descriptions: int = 24,
    seed: int = 0,
    frames: bool = True,
    export: Path | None = None,
    replace: ReplaceFlag = False,
) -> None:
    """Generate furnished rooms, and the datasets generated/train and generated/val.

    Args:
        store: A directory or URI. Previously generated rooms in it are replaced.
        rooms: The number of rooms, of which a tenth are validation rooms.
        descriptions: The number of descriptions per room.
        seed: The random seed. Equal seeds give equal rooms.
        frames: Add posed RGB-D frames and points to each room. They are rendered when they are read.
        export: Also write the rooms to this directory as ScanNet scans: meshes, segments and .sens files.
    """
    print_import_result(ingest.generate_rooms(store, rooms, descriptions, seed, frames, export, replace=replace))


def main(arguments: Sequence[str], program: str) -> None:
    parse_arguments(run_generate, arguments, program)
