"""Mutation fuzzer for the file readers, with memory and CPU limits.

Usage: fuzz.py DIRECTORY ITERATIONS [TARGET...]
"""

import json
import logging
import random
import re
import resource
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gevlm import InputError, Scene
from gevlm.data.coordinate_frame import FileFrame
from gevlm.errors import GevlmError
from gevlm.inference.batch_file import read_queries
from gevlm.perception.rgbd.posed_frames import read_depth_frame
from gevlm.perception.rgbd.vocabulary import read_vocabulary
from gevlm.programs.compiler import compile_program
from gevlm.programs.spans import parse_markup
from gevlm.readers.class_names import read_class_names
from gevlm.readers.datasets.phraserefer import read_phraserefer
from gevlm.readers.datasets.sentences import read_sentences
from gevlm.readers.instance_labels import read_instance_labels
from gevlm.readers.object_table import convert_scene_to_rows
from gevlm.readers.recordings.layouts import open_rgbd_recording
from gevlm.readers.scene_files import read_scene_file
from gevlm.readers.table_export import encode_scenes
from tests.support.archives import encode_zip, read_members
from tests.support.helpers import (
    INPUT_DIRECTORY,
    OFFICE_CSV,
    SPATIALLM_LAYOUT,
    build_roomplan_capture,
    write_ply,
    write_table,
)
from tests.support.recordings import write_nerfstudio, write_seven_scenes, write_tum

REPLACEMENTS = [
    b"", b"-1", b"0", b"1e308", b"1e999", b"nan", b"9" * 12, b"9" * 400, b"null", b"[]", b"{}", b'"', b'"x"', b"true",
    b"[[1]]", b'{"a":[]}', b"\n", b",", b"\0", b"\xff", b"list uchar int", b"(", "é".encode(),
]  # fmt: skip
TOKEN_PATTERNS = [rb"[\w.+-]+", rb'"[^"]*"|\[[^][]*\]|{[^{}]*}', rb".*\n"]  # a word, a JSON value, a line
SAMPLE_NAMES = [
    "3rscan-semseg.v2.json", "arkitscenes_3dod_annotation.json", "from-get.json", "hydra-dsg.json", "labelcloud.json",
    "min-max.csv", "quest-mruk.json", "replica-info_semantic.json", "units-in-header.csv", "utf16.txt",
]  # fmt: skip
PHRASE_LINK = {"scene_id": "office", "object_id": "3", "ann_id": "0", "description": "the desk", "is_sure": 1}
PHRASE_LINK |= {"position_start": "4", "position_end": "7", "labeled_id": "3", "labeled_phrase": "desk"}
TILTED_FRAME = FileFrame(up_vector=(0, 0.6, 0.8))
MARKUP = "command: the [2nd|ordinal] [tallest|tallest] [box|target] within [1 1/2 m|gap less >near] of the [door|near]"


class FuzzTarget(NamedTuple):
    valid_content: bytes
    read_file: Callable[[Path], object]
    encode_file: Callable[[bytes], bytes] = bytes  # wraps the mutated content, for a member of an archive
    iteration_fraction: float = 1  # of the run's iteration count


def mutate_content(content, rng):
    """Replace up to 4 tokens or random byte ranges of `content`."""
    for _ in range(rng.choice([1, 1, 2, 4])):
        tokens = list(re.finditer(rng.choice(TOKEN_PATTERNS), content[:3000]))
        start = rng.randrange(len(content) + 1)
        if tokens and rng.random() < 0.8:
            start, end = rng.choice(tokens).span()
        else:
            end = start + 2 ** rng.randrange(14)
        replacement = rng.choice([*REPLACEMENTS, rng.randbytes(4), 2 * content[start:end]])
        content = content[:start] + replacement + content[end:]
    return content


def compile_markup(path):
    try:
        return compile_program(parse_markup(path.read_text(errors="replace")))
    except GevlmError as error:
        raise InputError(f"{path}: {error}") from None


def build_member_target(archive_name, member_name, iteration_fraction):
    """Return a target that mutates one member of an archive, since a mutated archive rarely passes its checksums."""
    members = read_members(INPUT_DIRECTORY / archive_name)

    def encode_archive(content):
        return encode_zip(members | {member_name: content})

    return FuzzTarget(members[member_name], Scene.read, encode_archive, iteration_fraction)


def build_format_targets(scene):
    """Return the targets for other tools' formats and for exports."""

    def build_target(content, read_file=Scene.read):
        return FuzzTarget(content, read_file, iteration_fraction=0.4)

    def read_predictions(path):
        return read_scene_file(path, labels="sunrgbd").get_scene()

    return {name: build_target((INPUT_DIRECTORY / name).read_bytes()) for name in SAMPLE_NAMES} | {
        "mmdet3d.json": build_target((INPUT_DIRECTORY / "mmdet3d-pred.json").read_bytes(), read_predictions),
        "export.csv": build_target(encode_scenes([scene], "a.csv")),
        "tilted.csv": build_target(encode_scenes([replace(scene, file_frame=TILTED_FRAME)], "a.csv")),
        "classes.txt": build_target(b"0 bed\n1: table\n2,sofa\n", read_class_names),
        "vocabulary.txt": build_target(b"mug\ndrill, pallet jack\n", lambda path: read_vocabulary(str(path))),
        "classes.json": build_target(b'{"classes": [{"id": 0, "name": "bed"}], "default": 0}', read_class_names),
        # A mutation of the padding is accepted.
        "archive.usdz": build_target((INPUT_DIRECTORY / "roomplan.usdz").read_bytes() + bytes(1000)),
        "root.usdz": build_member_target("roomplan.usdz", "Den.usda", 0.4),
        "item.usdz": build_member_target("roomplan.usdz", "assets/Mesh/Chair/Chair3.usda", 0.4),
        "sheet.xlsx": build_member_target("room.xlsx", "xl/worksheets/sheet1.xml", 0.04),  # each starts a process
    }


def build_recording_targets(directory):
    """Return targets that each replace one file of a recording, and then read its first frame."""

    def build_target(write_recording, member_name):
        recording = write_recording(Path(tempfile.mkdtemp(dir=directory)) / "recording")
        if member_name.endswith(".npy"):
            np.save(recording / member_name, np.ones((3, 4), "f4"))
            index_path = recording / "transforms.json"
            index_path.write_text(index_path.read_text().replace("depth/0.png", member_name))

        def read_recording(path):
            path.copy(recording / member_name)
            frames = open_rgbd_recording(recording)
            assert np.isfinite(frames.poses[frames.get_tracked_indices()]).all()
            if frame := read_depth_frame(frames, 0):
                assert np.isfinite(frame.points_in_camera).all()
            if 0 not in frames.get_tracked_indices():
                raise InputError(f"{recording}: frame 0 has no pose")
            frames.read_color(0)

        padding = b" " * 1000  # a mutation that truncates it is accepted
        return FuzzTarget((recording / member_name).read_bytes() + padding, read_recording, iteration_fraction=0.2)

    member_names_by_writer = {
        write_seven_scenes: ["camera-intrinsics.txt", "frame-000000.pose.txt"],
        write_tum: ["rgb.txt", "depth.txt", "groundtruth.txt"],
        write_nerfstudio: ["transforms.json", "depth.npy"],
    }
    return {name: build_target(writer, name) for writer, names in member_names_by_writer.items() for name in names}


def build_targets(directory):
    """Return a `FuzzTarget` for each file name."""
    scene = Scene.read(OFFICE_CSV).select_objects(range(5))
    labels_path = write_table(directory / "names.csv", [["id", "label"], *zip(scene.ids, scene.labels, strict=True)])
    ply_path = write_ply(directory / "valid.ply", scene)
    segment_groups = {"segGroups": [{"objectId": 1, "label": "desk", "segments": [0, 5, 9]}]}
    sentence = {"text": "the desk", "target": 3, "heading": 90, "position": [1, 2]}
    alias_rows = [
        ["instance_id", "label", *"xyz", "size_x", "size_y", "size_z", *"rgb", "rotation", "qx", "qy", "qz", "qw"],
        *([n, "chair", n, 0, 0.4, 0.5, 0.5, 0.8, 9, 9, 9, n % 2 * 90 or "", 0, 0, 0.6, 0.8] for n in range(4)),
    ]

    def read_mutated_ply(path):
        return read_scene_file(path, labels_path=labels_path).get_scene()

    def read_mutated_labels(path):
        return read_scene_file(ply_path, labels_path=path).get_scene()

    def encode_ply(scene, **options):
        return write_ply(directory / "a.ply", scene, **options).read_bytes()

    return (
        build_format_targets(scene)
        | build_recording_targets(directory)
        | {
            "table.csv": FuzzTarget(OFFICE_CSV.read_bytes(), Scene.read),
            "aliases.csv": FuzzTarget(write_table(directory / "a.csv", alias_rows).read_bytes(), Scene.read),
            "queries.jsonl": FuzzTarget(json.dumps(sentence | {"scene_id": "office"}).encode(), read_queries),
            "table.json": FuzzTarget(json.dumps(convert_scene_to_rows(scene)).encode(), Scene.read),
            "roomplan.json": FuzzTarget(json.dumps(build_roomplan_capture()).encode(), Scene.read),
            "layout.txt": FuzzTarget(SPATIALLM_LAYOUT.encode(), Scene.read),
            "binary.ply": FuzzTarget(encode_ply(scene), read_mutated_ply),
            "faces.ply": FuzzTarget(encode_ply(scene, corners=4), read_mutated_ply),
            "text.ply": FuzzTarget(encode_ply(scene.select_objects([1]), corners=3, text=True), read_mutated_ply),
            "labels.csv": FuzzTarget(labels_path.read_bytes(), read_instance_labels),
            "segments_anno.json": FuzzTarget(json.dumps(segment_groups).encode(), read_mutated_labels),
            "markup.txt": FuzzTarget(MARKUP.encode(), compile_markup),
            "sentences.json": FuzzTarget(
                json.dumps([sentence]).encode(), lambda path: read_sentences(path, ["office"])
            ),
            "phraserefer.json": FuzzTarget(json.dumps([PHRASE_LINK]).encode(), read_phraserefer),
        }
    )


def run_fuzzer(directory, iteration_count, target_names):
    """Return how many mutations of each file were accepted and rejected. Any error but `InputError` propagates."""
    outcome_counts = Counter()
    for name, target in build_targets(directory).items():
        if target_names and name not in target_names:
            continue
        for iteration in range(round(iteration_count * target.iteration_fraction)):
            content = mutate_content(target.valid_content, random.Random(f"{name} {iteration}"))
            (directory / name).write_bytes(target.encode_file(content))
            try:
                result = target.read_file(directory / name)
            except InputError as error:
                assert str(directory) in str(error), error
                outcome_counts[f"{name} rejected"] += 1
            else:
                outcome_counts[f"{name} accepted"] += 1
                if isinstance(result, Scene):
                    arrays = [result.centers, result.sizes, result.room_frame.centers]
                    assert np.isfinite(arrays).all(), (name, iteration)
    return outcome_counts


if __name__ == "__main__":
    logging.disable()
    warnings.simplefilter("error")
    resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
    resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
    print(json.dumps(run_fuzzer(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])))
