"""Other tools' box formats. Each sample file has the room of room-expected.csv."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest

from gevlm import InputError, Scene
from gevlm.data.score_filter import drop_low_scores
from gevlm.geometry.boxes import rotate_about_z
from gevlm.readers.scene_files import parse_scene_file, read_scene_file
from tests.support.archives import encode_zip, read_members
from tests.support.helpers import INPUT_DIRECTORY

EXPECTED = Scene.read(INPUT_DIRECTORY / "room-expected.csv")
IDS_BY_FILE_NAME = {
    "replica-info_semantic.json": (1, 2, 3, 4),
    "3rscan-semseg.v2.json": (1, 2, 3, 4),
    "arkitscenes_3dod_annotation.json": ("u1", "u2", "u3", "u4"),
    "labelcloud.json": (0, 1, 2, 3),
    "hydra-dsg.json": ("O1", "O2", "O3", "O4"),
    "roomplan.usdz": tuple(f"00000000-0000-4000-8000-00000000000{number}" for number in range(1, 5)),
}
USDZ_MEMBERS = read_members(INPUT_DIRECTORY / "roomplan.usdz")
CHAIR_LAYER = "assets/Mesh/Chair/Chair3.usda"


def load_sample(name):
    return json.loads((INPUT_DIRECTORY / name).read_text())


def parse_document(document, **options):
    return parse_scene_file(json.dumps(document).encode(), "upload", **options)


def parse_edited_usdz(member_name, old_bytes, new_bytes):
    members = USDZ_MEMBERS | {member_name: USDZ_MEMBERS[member_name].replace(old_bytes, new_bytes)}
    return parse_scene_file(encode_zip(members), "upload").get_scene()


def assert_expected_boxes(scene):
    for name in ("centers", "sizes", "yaws"):
        np.testing.assert_allclose(getattr(scene, name)[:4], getattr(EXPECTED, name), atol=1e-5)


@pytest.mark.parametrize("name", IDS_BY_FILE_NAME)
def test_sample_is_detected_by_content(name):
    scene = parse_scene_file((INPUT_DIRECTORY / name).read_bytes(), "table.csv").get_scene()
    assert (scene.ids, scene.labels) == (IDS_BY_FILE_NAME[name], EXPECTED.labels)
    assert_expected_boxes(scene)


@pytest.mark.parametrize("name", ["arkitscenes_3dod_annotation.json", "hydra-dsg.json", "quest-mruk.json"])
def test_letter_case_and_encoding_do_not_change_boxes(name):
    content = (INPUT_DIRECTORY / name).read_text().lower().replace("\n", "\r\n").encode("utf-16")
    assert_expected_boxes(parse_scene_file(content, name).get_scene())


def test_meta_quest_anchors_keep_unity_frame():
    scene = Scene.read(INPUT_DIRECTORY / "quest-mruk.json")
    assert scene.labels == ("table", "lamp", "lamp", "couch", "floor", "wall")
    assert_expected_boxes(scene)
    centers, sizes = scene.file_frame.convert_boxes_to_file(scene.centers, scene.sizes)
    np.testing.assert_allclose([centers[2], sizes[4], sizes[5]], [[3.2, 0.45, 2.2], [5, 0, 4.2], [5, 2.4, 0]])


def test_meta_quest_unreal_axes_give_same_room():
    document = load_sample("quest-mruk.json") | {"CoordinateSystem": "Unreal"}
    with pytest.raises(InputError, match="too small to be centimeters"):
        parse_document(document)
    del (anchors := document["Rooms"][0]["Anchors"])[4:]
    for anchor in anchors:
        (x, y, z), bounds = anchor["Transform"]["Translation"], anchor["VolumeBounds"]
        anchor["Transform"]["Translation"] = [100 * z, 100 * x, 100 * y]
        anchor["Transform"]["Rotation"][1] += 180
        low, high = 100 * np.array([bounds["Min"], bounds["Max"]])
        bounds |= {"Min": [-high[2], *low[:2]], "Max": [-low[2], *high[:2]]}
    scene = parse_document(document).get_scene()
    assert_expected_boxes(
        replace(scene, centers=rotate_about_z(scene.centers, math.pi / 2), yaws=scene.yaws + math.pi / 2)
    )


def test_mmdetection3d_needs_class_names():
    path = INPUT_DIRECTORY / "mmdet3d-pred.json"
    with pytest.raises(InputError, match=r"set labels to .* sunrgbd"):
        read_scene_file(path)
    scene = drop_low_scores(read_scene_file(path, labels="sunrgbd").get_scene()).select_objects([0, 2, 3, 1])
    assert (scene.ids, scene.labels) == ((0, 9, 10, 7), EXPECTED.labels)
    assert_expected_boxes(scene)


def test_legacy_hydra_graph_needs_class_names():
    document = load_sample("hydra-dsg.json") | {"metadata": None}
    for node in document["nodes"][:4]:
        box = node["attributes"]["bounding_box"]
        box |= {"min": [0, 0, 0], "max": box.pop("dimensions")}
    document["nodes"].append({"id": 9, "attributes": {"type": "ObjectNodeAttributes", "bounding_box": {"type": None}}})
    with pytest.raises(InputError, match="node O1: class 7 has no name; set labels"):
        parse_document(document)
    table = parse_document(document, labels={5: "chair", 7: "table", 9: "sofa"})
    assert (table.get_scene().labels, len(table.notes)) == (EXPECTED.labels, 1)
    assert_expected_boxes(table.get_scene())


def test_labelcloud_radians_need_option_or_classes_file(tmp_path):
    document = load_sample("labelcloud.json")
    for item in document["objects"]:
        item["rotations"]["z"] = math.radians(item["rotations"]["z"])
    with pytest.raises(InputError, match="may be radians"):
        parse_document(document)
    assert_expected_boxes(parse_document(document, angles="radians").get_scene())
    (tmp_path / "_classes.json").write_text('{"format": "centroid_rel"}')
    (tmp_path / "den.json").write_text(json.dumps(document))
    assert_expected_boxes(Scene.read(tmp_path / "den.json"))


def test_labelcloud_vertices_give_same_boxes():
    signs = np.array([[x, y, z] for z in (-1, 1) for x, y in ((-1, -1), (-1, 1), (1, 1), (1, -1))])
    objects = [
        {"name": label, "vertices": (rotate_about_z(signs * size / 2, yaw) + center).tolist()}
        for label, center, size, yaw in zip(
            EXPECTED.labels, EXPECTED.centers, EXPECTED.sizes, EXPECTED.yaws, strict=True
        )
    ]
    assert_expected_boxes(parse_document({"objects": objects}).get_scene())


def test_replica_background_is_skipped_and_reported():
    document = load_sample("replica-info_semantic.json")
    document["objects"].append(document["objects"][0] | {"id": 9, "class_name": "undefined"})
    table = parse_document(document)
    assert (len(table.get_scene()), table.notes) == (4, ["upload: skipped regions with a background label: 1"])


@pytest.mark.parametrize(
    ("name", "old_text", "new_text", "options", "message"),
    [
        ("quest-mruk.json", "Unity", "OpenXR", {}, "CoordinateSystem is OpenXR"),
        ("quest-mruk.json", "", "", {"up": "z"}, "has up=y; omit up='z'"),
        ("quest-mruk.json", "", "", {"columns": "x=a"}, "columns: applies to a table"),
        ("mmdet3d-pred.json", "Depth", "Camera", {}, "must be Depth or LiDAR"),
        ("3rscan-semseg.v2.json", "0.866025", "3", {}, "orientation of object 1 is not a rotation"),
        ("3rscan-semseg.v2.json", '"obb"', '"other"', {}, "has no boxes"),
        ("replica-info_semantic.json", "0.75", "null", {}, r"objects\.0\.oriented_bbox\.abb\.sizes\.2"),
    ],
)
def test_invalid_box_file_error_names_cause(name, old_text, new_text, options, message):
    content = (INPUT_DIRECTORY / name).read_text().replace(old_text, new_text).encode()
    with pytest.raises(InputError, match=message):
        parse_scene_file(content, name, **options).get_scene()


def test_parametric_usdz_gives_same_boxes():
    layer = USDZ_MEMBERS[CHAIR_LAYER].replace(b"def Mesh", b"def Cube")
    layer = layer.replace(b"point3f[]", b"double size = 1\ndouble3 xformOp:scale = (0.5, 0.9, 0.6)\nfloat3[] unused")
    layer = layer.replace(b'["xformOp:transform"]', b'["xformOp:transform", "xformOp:scale"]')
    assert_expected_boxes(parse_edited_usdz(CHAIR_LAYER, USDZ_MEMBERS[CHAIR_LAYER], layer))


def test_usdz_sections_name_rooms():
    section = 'def Xform "{}" (kind = "assembly") {{ double3 xformOp:translate = ({}, 1, -2) }}\n'
    group = f'{{ def Xform "Section_grp" {{ {section.format("kitchen0", 0)} {section.format("livingRoom0", 4)} }}'
    rooms = parse_edited_usdz("Den.usda", b"{", group.encode()).rooms
    assert rooms == ("kitchen", "kitchen", "living room", "living room")


@pytest.mark.parametrize(
    ("member_name", "old_bytes", "new_bytes", "message"),
    [
        ("Den.usda", b"./assets/Mesh/Sofa/Sofa4.usda", b"../outside.usda", "lacks the referenced layer"),
        ("Den.usda", b"assets/Mesh/Sofa/Sofa4.usda", b"Den.usda", "referenced more than once"),
        ("Den.usda", b'"Y"', b'"Z"', "upAxis = Y"),
        (CHAIR_LAYER, b"def Mesh", b"def Xform", "'Chair3' has no mesh or cube"),
        (CHAIR_LAYER, b"000000000003", b"000000000002", "is repeated"),
        (CHAIR_LAYER, b"    }\n}", b"", "not valid USD"),
    ],
)
def test_invalid_usdz_error_names_cause(member_name, old_bytes, new_bytes, message):
    with pytest.raises(InputError, match=message):
        parse_edited_usdz(member_name, old_bytes, new_bytes)
