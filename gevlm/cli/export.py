"""`gevlm export`."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from gevlm.cli.common import parse_arguments, print_notes, replace_unprintable
from gevlm.cli.scene_arguments import SceneSourceArguments
from gevlm.data.scene import Scene
from gevlm.errors import InputError, Option
from gevlm.io.filesystem import write_file
from gevlm.readers.class_names import find_labels_path
from gevlm.readers.table_export import encode_scenes
from gevlm.store import Store


@dataclass(frozen=True, kw_only=True)
class ExportArguments(SceneSourceArguments):
    """Write a scene as a table that reads back to the same scene, with no flags."""

    out: Annotated[Path | None, tyro.conf.arg(metavar="FILE")] = None
    """A .csv, .tsv, .xlsx, .json or .parquet file. By default CSV is printed."""
    replace: bool = False
    """Overwrite --out if it exists. An input is never overwritten."""


def run_export(arguments: ExportArguments) -> None:
    output_path = arguments.out and arguments.out.expanduser()
    if output_path:
        _validate_output_path(output_path, arguments)
    scenes = _load_scenes(arguments)
    content = encode_scenes(scenes, str(output_path or "output.csv"))
    if output_path is None:
        text = content.decode("utf-8-sig")
        sys.stdout.write("\n".join(map(replace_unprintable, text.split("\n"))) if sys.stdout.isatty() else text)
    else:
        write_file(output_path, content)
        print(replace_unprintable(f"Wrote {sum(map(len, scenes)):,} objects to {output_path}"))


def main(arguments: Sequence[str], program: str) -> None:
    run_export(parse_arguments(ExportArguments, arguments, program))


def _load_scenes(arguments: ExportArguments) -> list[Scene]:
    if arguments.store:
        return [Store(arguments.store).scene(arguments.scene, arguments.objects)]
    collection = arguments.read_file()
    scenes = [collection.get_scene(arguments.scene_id)] if arguments.scene_id else collection.get_scenes()
    print_notes(collection.notes)
    return scenes


def _validate_output_path(path: Path, arguments: ExportArguments) -> None:
    if path.parts[:1] and path.parts[0].endswith(":"):
        raise InputError("must be a local file, not a URI", field="out")
    if arguments.store and path.resolve().is_relative_to(Path(arguments.store).expanduser().resolve()):
        raise InputError(f"{path} is inside the store", field="out")
    if not path.exists():
        return
    input_paths = () if arguments.store else (Path(arguments.scene), find_labels_path(arguments.labels))
    if any(input_path and input_path.exists() and path.samefile(input_path) for input_path in input_paths):
        raise InputError(f"{path} is an input of this command", field="out", hint="choose another file")
    if not arguments.replace:
        raise InputError(f"{path} exists", hint=["pass ", Option("replace", True), " to overwrite it"])
