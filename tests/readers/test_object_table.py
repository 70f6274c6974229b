import contextlib
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gevlm import InputError, Scene
from gevlm.data.scene import MAX_OBJECTS
from gevlm.readers.scene_files import parse_scene_records
from tests.support.helpers import OFFICE_CSV, assert_same_scene, read_office_rows, write_table

HEADER, *ROWS = read_office_rows()
RECORDS = [
    {name: cell if name == "label" else json.loads(cell) for name, cell in zip(HEADER, row, strict=True)}
    for row in ROWS
]
DECIMAL_COMMA_ROWS = [HEADER, *([cell.replace(".", ",") for cell in row] for row in ROWS)]
CSV_DIALECTS = {
    "tabs": ([HEADER, *ROWS], "\t"),
    "semicolons and decimal commas": (DECIMAL_COMMA_ROWS, ";"),
    "quoted decimal commas": (DECIMAL_COMMA_ROWS, ","),
    "titles and empty rows": ([["Office, x and y"], [], HEADER, *ROWS[:3], [""] * 11, *ROWS[3:], []], ","),
    "spaced capitals": ([[name.replace("_", " ").title() for name in HEADER], *ROWS], ","),
    "camel case": ([[name.replace("_x", "X").replace("_id", "Id") for name in HEADER], *ROWS], ","),
    "reversed and extra columns": ([[*row[::-1], "note"] for row in [HEADER, *ROWS]], ","),
    "padded cells": ([[f" {cell} " for cell in row] for row in [HEADER, *ROWS]], ","),
    "ids saved as decimals": ([HEADER, *([f"{row[0]}.0", *row[1:]] for row in ROWS)], ","),
    "a repeated header": ([HEADER, *ROWS[:5], HEADER, *ROWS[5:]], ","),
}


def replace_cell(row_number, column, value):
    """Return the office table with one cell replaced. `row_number` is 1-based, and the header is row 1."""
    rows = read_office_rows()
    rows[row_number - 1][HEADER.index(column)] = value
    return rows


def test_csv_values_are_parsed(office_scene):
    assert (office_scene.name, office_scene.ids[2], office_scene.labels[2]) == ("office", 3, "desk")
    assert [*office_scene.centers[2], *office_scene.sizes[2], *office_scene.colors[2]] == [
        1.3,
        3.85,
        0.37,
        1.5,
        0.7,
        0.74,
        125,
        88,
        56,
    ]
    assert np.isnan(office_scene.scores).all()


@pytest.mark.parametrize("dialect", CSV_DIALECTS)
def test_csv_dialects_give_same_scene(tmp_path, office_scene, dialect):
    assert_same_scene(Scene.read(write_table(tmp_path / "a.CSV", *CSV_DIALECTS[dialect], "utf-8-sig")), office_scene)


def test_json_parquet_and_records_give_same_scene(tmp_path, office_scene):
    (tmp_path / "a.json").write_text(json.dumps(RECORDS))
    pq.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "a.parquet")
    for scene in (Scene.read(tmp_path / "a.json"), Scene.read(tmp_path / "a.parquet"), Scene.from_rows(RECORDS)):
        assert_same_scene(scene, office_scene)


def test_ids_are_preserved_as_written(tmp_path):
    assert Scene.read(write_table(tmp_path / "a.csv", replace_cell(2, "object_id", "0042"))).ids[:2] == ("0042", "2")
    assert Scene.from_rows([RECORDS[0] | {"object_id": "7"}]).ids == ("7",)
    assert Scene.read(write_table(tmp_path / "a.csv", [row[1:] for row in read_office_rows()])).ids[:2] == (0, 1)


def test_colors_may_be_missing_or_in_unit_range():
    blank, fractions = dict.fromkeys(["red", "green", "blue"]), {"red": 1, "green": 0.2, "blue": 0}
    colors = Scene.from_rows([RECORDS[0] | blank, RECORDS[1] | fractions]).colors
    np.testing.assert_array_equal(colors, [[np.nan] * 3, [255, 51, 0]])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (replace_cell(4, "y", ""), "row 4: column y is empty"),
        (replace_cell(4, "x", "nan"), "row 4: column x holds 'nan', which is not a finite number"),
        (replace_cell(4, "x", "1e999"), "row 4: column x holds '1e999'"),
        (replace_cell(4, "z", "tall"), "row 4: column z holds 'tall'"),
        (replace_cell(4, "x", "1,300"), "row 4: column x holds '1,300', which may be thousands or a decimal"),
        (replace_cell(4, "size_x", "-1"), "row 4: column size_x is -1, which is negative"),
        (replace_cell(4, "red", "300"), "row 4: column red is 300, and can be at most 255"),
        (replace_cell(4, "green", ""), "row 4: column green is empty"),
        (replace_cell(4, "label", ""), "row 4: column label is empty"),
        (replace_cell(4, "label", "a" * 201), "row 4: the label has 201 characters"),
        (replace_cell(9, "object_id", "3"), "rows 4 and 9: id 3 is repeated"),
        (replace_cell(9, "object_id", ""), "row 9: column object_id is empty"),
        (replace_cell(1, "size_z", "tallness"), "no column size_z"),
        (replace_cell(1, "red", "X"), "two columns are named x"),
        ([HEADER, [*ROWS[0], "7"]], "row 2: 12 cells under 11 columns"),
        ([HEADER], "the table has no rows"),
        ([HEADER, *([index, *ROWS[0][1:]] for index in range(MAX_OBJECTS + 1))], f"the limit is {MAX_OBJECTS:,}"),
    ],
)
def test_invalid_table_error_has_file_row_and_cause(tmp_path, rows, message):
    with pytest.raises(InputError, match=rf"invalid\.csv.*{message}"):
        Scene.read(write_table(tmp_path / "invalid.csv", rows))


def test_unpaired_surrogate_is_rejected():
    with pytest.raises(InputError, match="row 1: column label is not valid Unicode"):
        Scene.from_rows([RECORDS[0] | {"label": "chair \ud83e"}])


def test_ambiguous_thousands_separator_is_rejected(tmp_path):
    rows = [HEADER[:8], [1, "desk", "1.000", "4.500", 380, "1.600", 700, 760]]
    with pytest.raises(InputError, match=r"row 2: column x holds '1\.000', which may be thousands"):
        Scene.read(write_table(tmp_path / "a.csv", rows, ";"), units="mm")


def test_millimeters_are_rejected_unless_declared(office_scene):
    length_columns = HEADER[2:8]
    records = [record | {name: 1000 * record[name] for name in length_columns} for record in RECORDS]
    with pytest.raises(InputError, match="wrong scale; set units"):
        Scene.from_rows(records)
    with pytest.raises(InputError, match="wrong scale; set units"):
        Scene.from_rows(RECORDS, units="mm")
    assert_same_scene(Scene.from_rows(records, units="mm"), office_scene)


def test_y_up_is_rejected_unless_declared(office_scene):
    records = [
        record | {"y": record["z"], "z": -record["y"], "size_y": record["size_z"], "size_z": record["size_y"]}
        for record in RECORDS
    ]
    with pytest.raises(InputError, match="up='y'"):
        Scene.from_rows(records)
    scene = Scene.from_rows(records, up="y")
    assert_same_scene(scene, office_scene)
    center, size = scene.file_frame.convert_boxes_to_file(scene.centers[2], scene.sizes[2])
    assert [*center, *size] == [records[2][name] for name in HEADER[2:8]]


def test_object_ids_are_scoped_to_scene():
    table = parse_scene_records([record | {"scene_id": name} for name in "ab" for record in RECORDS])
    assert [(scene.name, len(scene)) for scene in table.get_scenes()] == [("a", 15), ("b", 15)]
    with pytest.raises(InputError, match="holds 2 scenes"):
        table.get_scene()
    with pytest.raises(InputError, match="no scene 'c'"):
        table.get_scene("c")


@given(
    st.integers(0, 700),
    st.integers(0, 30),
    st.binary(max_size=12) | st.text('",;\n\t-.e0', max_size=12).map(str.encode),
)
def test_corrupt_file_gives_finite_boxes_or_input_error(tmp_path_factory, offset, removed_length, inserted_bytes):
    content, path = OFFICE_CSV.read_bytes(), tmp_path_factory.getbasetemp() / "corrupt.csv"
    path.write_bytes(content[:offset] + inserted_bytes + content[offset + removed_length :])
    with contextlib.suppress(InputError):
        scene = Scene.read(path)
        assert np.isfinite(scene.centers).all()
        assert (scene.sizes >= 0).all()
