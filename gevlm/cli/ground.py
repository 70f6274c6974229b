"""`gevlm ground`."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from gevlm.cli.common import parse_arguments, print_notes, print_table, replace_unprintable
from gevlm.cli.scene_arguments import SceneLoader, SpeakerArguments
from gevlm.data.queries import DEFAULT_TOP, Answer, FoundObject
from gevlm.data.scene import ObjectId, Scene
from gevlm.errors import InputError
from gevlm.inference.batch_file import answer_queries, read_queries, serialize_json_lines
from gevlm.io.filesystem import write_file


@dataclass(frozen=True, kw_only=True)
class GroundArguments(SpeakerArguments):
    """Find the objects that a sentence describes."""

    text: Annotated[str | None, tyro.conf.Positional, tyro.conf.arg(metavar="TEXT")] = None
    """The description. Omit it with --queries."""
    top: int = DEFAULT_TOP
    """The number of candidates to list."""
    picture: Path | None = None
    """Save a floor plan with the answer highlighted to this image file."""
    queries: Path | None = None
    """A JSON Lines file of queries, each with text and optionally scene_id, heading and position."""
    out: Path | None = None
    """The output file for the answers to --queries. The default is standard output."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.text is None) == (self.queries is None):
            raise InputError("pass either a description or --queries")
        if self.out and not self.queries:
            raise InputError("--out requires --queries")
        if self.picture and self.queries:
            raise InputError("--picture cannot be combined with --queries")
        if self.queries and (self.heading is not None or self.position):
            raise InputError("with --queries, set the heading and position on each line of the file")
        if self.out and self.queries and self.out.resolve() in (Path(self.scene).resolve(), self.queries.resolve()):
            raise InputError(f"--out {self.out} would overwrite an input")
        if self.top < 1:
            raise InputError(f"--top must be at least 1, not {self.top}")


def main(arguments: Sequence[str], program: str) -> None:
    options = parse_arguments(GroundArguments, arguments, program)
    load_scene = options.create_scene_loader()
    if options.queries:
        _answer_query_file(options, options.queries, load_scene)
        return
    scene, query = load_scene(None), options.build_query(text=options.text)
    if options.picture:
        from gevlm.inference import visualization  # imports matplotlib

        visualization.get_image_format(options.picture)  # rejects an unknown suffix before inference
    (answer,) = options.grounder.ground_many(scene, [query], options.top)
    if options.picture:
        visualization.save_floor_plan(scene, query, answer, options.picture)
    if options.json:
        print(answer.model_dump_json())
    else:
        _print_answer(scene, answer)


def _answer_query_file(options: GroundArguments, path: Path, load_scene: SceneLoader) -> None:
    """Write one answer or error per query in `path`, then raise InputError if any query failed."""
    lines, notes = read_queries(path)
    results = answer_queries(options.grounder, lines, load_scene, options.top, path)
    if options.out:
        write_file(options.out, serialize_json_lines(results))
    else:
        sys.stdout.write(serialize_json_lines(results).decode())
    if errors := [result for result in results if isinstance(result, InputError)]:
        raise errors[0].add_context(f"{len(errors):,} of {len(results):,} queries failed; first error")
    print_notes(notes)


def _print_answer(scene: Scene, answer: Answer) -> None:
    match_ids = ", ".join(map(str, answer.matches))
    if answer.status == "none":
        print("None: nothing in the scene fits")
    elif answer.status == "ambiguous":
        print(replace_unprintable(f"Ambiguous: {'ids' if len(answer.matches) > 1 else 'id'} {match_ids}"))
    elif len(answer.matches) == 1:
        print(replace_unprintable(f"Found: {_format_object(scene, answer.matches[0])}"))
    else:
        print(replace_unprintable(f"Found {len(answer.matches)}: ids {match_ids}"))
    if answer.reason:
        print(replace_unprintable(f"Reason: {answer.reason}"))
    if answer.landmarks:
        landmarks = ", ".join(_format_object(scene, landmark.id) for landmark in answer.landmarks)
        print(replace_unprintable(f"Landmarks: {landmarks}"))
    if answer.frame == "aligned":
        print("Frame: ScanNet's aligned frame; --frame mesh gives coordinates on the mesh")
    elif answer.frame == "mesh":
        print("Frame: the mesh's, before ScanNet's axisAlignment")
    print()
    has_rooms = scene.rooms is not None
    text_headers = ["id", "label", "room"] if has_rooms else ["id", "label"]
    rows = (_format_candidate(candidate, has_rooms) for candidate in answer.objects)
    pose_headers = [name for name in ("distance", "bearing") if getattr(answer.objects[0], name) is not None]
    headers = [*text_headers, "probability", "center", "size", *pose_headers]
    print_table(headers, rows, text_column_count=len(text_headers))


def _format_object(scene: Scene, object_id: ObjectId) -> str:
    index = scene.get_object_index(object_id)
    room_suffix = f", {room}" if (room := scene.get_room(index)) else ""
    return f"{scene.labels[index]} (id {object_id}{room_suffix})"


def _format_candidate(candidate: FoundObject, has_rooms: bool) -> list[object]:
    center, size = (", ".join(f"{value:.2f}" for value in vector) for vector in (candidate.center, candidate.size))
    room_cells = [candidate.room or ""] if has_rooms else []
    pose_cells = [f"{value:.2f}" for value in (candidate.distance, candidate.bearing) if value is not None]
    return [candidate.id, candidate.label, *room_cells, f"{candidate.probability:.1%}", center, size, *pose_cells]
