"""Detection of tables by content, column aliases, class names, workbooks and unsupported files."""

import gzip
import json
import pickle
from io import BytesIO

import numpy as np
import pytest

from gevlm import InputError, Scene
from gevlm.io import archives
from gevlm.readers.class_names import read_class_names
from gevlm.readers.object_table import convert_scene_to_rows
from gevlm.readers.scene_files import parse_scene_file, read_scene_file
from tests.support.archives import encode_workbook, encode_zip, read_members
from tests.support.helpers import INPUT_DIRECTORY, assert_same_scene

ROOM = Scene.read(INPUT_DIRECTORY / "room.csv")
RECORDS = convert_scene_to_rows(ROOM)
SHEET = [list(RECORDS[0]), *(list(record.values()) for record in RECORDS)]
CHAIR_CELLS = "chair,1,2,0.45,0.5,0.6,0.9"
CHAIR_BOX = [1, 2, 0.45, 0.5, 0.6, 0.9]


def parse_table(content, **options):
    return parse_scene_file(content.encode() if isinstance(content, str) else content, "upload", **options)


def parse_first_box(content, **options):
    row = convert_scene_to_rows(parse_table(content, **options).get_scene())[0]
    return [row[column] for column in ("x", "y", "z", "size_x", "size_y", "size_z")]


@pytest.mark.parametrize("file_name", ["table.csv", "a.json"])
@pytest.mark.parametrize(
    "name",
    ["room.xlsx", "utf16.txt", "from-get.json", "class-cx-dx.csv", "name-center-width.csv", "units-in-header.csv"],
)
def test_sample_table_gives_same_scene_under_any_name(name, file_name):
    table = parse_scene_file((INPUT_DIRECTORY / name).read_bytes(), file_name)
    assert (table.get_scene().digest(), table.notes) == (ROOM.digest(), [])


def test_corner_pairs_give_exact_centers_and_sizes():
    scene = Scene.read(INPUT_DIRECTORY / "min-max.csv")
    assert (scene.centers.tolist(), scene.sizes.tolist()) == (ROOM.centers.tolist(), ROOM.sizes.tolist())


def test_json_lines_are_detected_by_content():
    assert_same_scene(parse_table("\r\n".join(map(json.dumps, RECORDS))).get_scene(), ROOM)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (f"Category,PosX,PosY,PosZ,L,W,H\n{CHAIR_CELLS}", {}),
        (f"[draft]\nTYPE,X_CENTRE,Y_CENTRE,Z_CENTRE,DIM X,DIM Y,DIM Z\n{CHAIR_CELLS}", {}),
        (f"name,x,y,z,width,height,depth\n{CHAIR_CELLS}", {"up": "y"}),
        ("label,xmin,xmax,ymin,ymax,zmin,zmax\nchair,0.75,1.25,1.7,2.3,0,0.9", {}),
        ("label,x1,y1,z1,x2,y2,z2\nchair,0.75,1.7,0,1.25,2.3,0.9", {}),
        ("label,x [m],y [m],z [m],Width (cm),Depth (cm),Height in mm\nchair,1,2,0.45,50,60,900", {}),
        ('[{"class": "chair", "center": [1, 2, 0.45], "size": {"x": 0.5, "y": 0.6, "z": 0.9}}]', {}),
        (f"Art,Ost,Nord,z,width,depth,Höhe (m)\n{CHAIR_CELLS}", {"columns": "label=Art, x=ost,y=Nord,height=Höhe"}),
        (f"label,y,x,z,size_x,size_y,size_z\n{CHAIR_CELLS}", {"columns": {"x": "y", "y": "x"}}),
    ],
)
def test_alternative_headings_give_same_box(content, options):
    assert parse_first_box(content, **options) == CHAIR_BOX


def test_heading_units_set_file_frame():
    header = "label,x_mm,y_mm,z_mm,dx_mm,dy_mm,dz_mm,yaw (rad)"
    scene = parse_table(f"{header}\nchair,1000,2000,450,500,600,900,0.5").get_scene()
    assert (scene.file_frame.units, scene.centers.tolist(), scene.yaws[0]) == ("mm", [[1, 2, 0.45]], 0.5)


@pytest.mark.parametrize(
    ("content", "unread_columns"),
    [
        (f"label,x,y,z,size_x,size_y,size_z,class,width,uuid\n{CHAIR_CELLS},seat,7,a", "class, width, uuid"),
        (f"class,cx,cy,cz,dx,dy,dz,confidence\n{CHAIR_CELLS},high", "confidence"),
        ("label,x1,y1,z1,x2,y2,z2,yaw\nchair,0.75,1.7,0,1.25,2.3,0.9,45", "yaw (overridden)"),
    ],
)
def test_inapplicable_columns_are_reported(content, unread_columns):
    table = parse_table(content)
    assert table.notes == [f"upload: columns that were not read: {unread_columns}"]
    assert (table.get_scene().ids, table.get_scene().labels, table.get_scene().yaws[0]) == ((0,), ("chair",), 0)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (f"label,x,y,z,extent_x,extent_y,extent_z\n{CHAIR_CELLS}", {}, "extent_x.*columns='size_x=HEADING"),
        (f"class,cx,cy,cz,dx,dy,dz\n{CHAIR_CELLS}", {"columns": "yaw=Turn"}, "columns: upload has no column 'Turn'"),
        (f"class,cx,cy,cz,dx,dy,dz\n{CHAIR_CELLS}", {"columns": "Art=label"}, "is not COLUMN=HEADING"),
        ("class,cx,cy,cz,dx,dy,dz\nchair,1,,1,1,1,1", {}, "row 2: column cy is empty"),
        ("label,x1,y1,z1,x2,y2,z2\nchair,2,0,0,1,1,1", {}, "row 2: column x1 exceeds column x2"),
        (f"label,x,y,z,dx_cm,dy_cm,dz_cm\n{CHAIR_CELLS}", {}, "only some headings have a unit; set units"),
        (f"label,x_m,y_m,z_m,dx_m,dy_m,dz_m\n{CHAIR_CELLS}", {"units": "mm"}, "has units=m; omit units='mm'"),
        ("class,cx,cy,cz,dx,dy,dz\n3,1,2,0.45,0.5,0.6,0.9", {}, "class numbers and not names; set labels"),
        ("class,cx,cy,cz,dx,dy,dz\n3,1,2,0.45,0.5,0.6,0.9", {"labels": "a,b"}, "row 2: class 3 has no name"),
        (json.dumps({"objects": RECORDS, "up": "z"}), {"up": "y"}, "has up=z; omit up='y'"),
        (json.dumps({"objects": RECORDS, "units": "yards"}), {}, "upload: units must be one of"),
    ],
)
def test_ambiguous_or_invalid_table_error_names_cause(content, options, message):
    with pytest.raises(InputError, match=message):
        parse_table(content, **options).get_scene()


@pytest.mark.parametrize(
    "content",
    [
        "bed\r\ncoffee table\r\n",
        "0 bed\n1 coffee table",
        "1: coffee table\n0: bed",
        "Name;Class ID\ncoffee table;1\nbed;0",
        '["bed", "coffee table"]',
        '{"bed": 0, "coffee table": 1}',
        '{"classes": [{"id": 1, "name": "coffee table"}, {"id": 0, "name": "bed"}]}',
        "label_names:\n  - {label: 0, name: bed}\n  - {label: 1, name: coffee table}\n",
    ],
)
def test_class_name_files_give_same_names(tmp_path, content):
    (tmp_path / "names").write_text(content)
    assert read_class_names(str(tmp_path / "names")) == {0: "bed", 1: "coffee table"}


def test_uploaded_labels_option_is_not_opened_as_path(tmp_path):
    (path := tmp_path / "names").write_text("chair")
    content = "class,cx,cy,cz,dx,dy,dz\n0,1,2,0.45,0.5,0.6,0.9"
    assert parse_table(content, labels=str(path)).get_scene().labels == (str(path),)


def test_command_applies_columns_and_labels(tmp_path, run_command, run_failing_command):
    (path := tmp_path / "a.csv").write_text("Art,x,y,z,dx,dy,dz\n3,1,2,0.45,0.5,0.6,0.9")
    assert "--columns label=HEADING" in run_failing_command("export", path)
    assert "set --labels to" in run_failing_command("export", path, "--columns", "label=Art")
    assert '"chair"' in run_command("export", path, "--columns", "label=Art", "--labels", "3=chair")


def test_workbook_table_may_follow_notes_and_titles():
    text_rows = [[None, *(str(cell).replace(".", ",") for cell in row)] for row in SHEET]
    content = encode_workbook({"Notes": [["Surveyed in May"]], "Boxes": [["Den"], [], *text_rows]})
    assert_same_scene(parse_table(content).get_scene(), ROOM)


def test_opendocument_spreadsheet_gives_same_box():
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    rows = ["".join(map(cell.format, line.split(","))) for line in ("label,x,y,z,dx,dy,dz", CHAIR_CELLS)]
    table = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
    members = {
        "mimetype": "application/vnd.oasis.opendocument.spreadsheet",
        "META-INF/manifest.xml": "<manifest/>",
        "content.xml": f'<table:table table:name="a">{table}</table:table>',
    }
    assert parse_first_box(encode_zip(members)) == CHAIR_BOX


def test_each_sheet_with_table_is_scene():
    table = parse_table(encode_workbook({"den": SHEET, "hall": [*SHEET[:2], [9, "desk", "left"]]}))
    assert_same_scene(table.get_scene("den"), ROOM)
    with pytest.raises(InputError, match="sheet hall, row 3: column x holds 'left'"):
        table.get_scene("hall")


def test_merged_cell_applies_to_each_of_its_rows():
    content = encode_workbook({"a": [[*SHEET[0], "room"], [*SHEET[1], "den"], *SHEET[2:4]]})
    merge = b'</sheetData><mergeCells count="1"><mergeCell ref="M2:M3"/></mergeCells>'
    members = {name: member.replace(b"</sheetData>", merge) for name, member in read_members(BytesIO(content)).items()}
    assert parse_table(encode_zip(members)).get_scene().rooms == ("den", "den", None)


def test_workbook_with_distant_cell_is_rejected():
    members = read_members(INPUT_DIRECTORY / "room.xlsx")
    distant_row = b'<row r="1048576"><c r="XFD1048576"><v>1</v></c></row></sheetData>'
    content = encode_zip({name: member.replace(b"</sheetData>", distant_row) for name, member in members.items()})
    with pytest.raises(InputError, match="exceeds the limit of 5,000,000 cells"):
        parse_table(content)


@pytest.mark.parametrize("name", ["room.xlsx", "roomplan.usdz"])
def test_archive_limits_are_enforced(name, monkeypatch):
    content = (INPUT_DIRECTORY / name).read_bytes()
    with pytest.raises(InputError, match="unpacks to more than the limit of 1,000 bytes"):
        parse_table(content, max_uncompressed_bytes=1000)
    with pytest.raises(InputError, match="cut off"):
        parse_table(content[:-100])
    monkeypatch.setattr(archives, "MAX_ARCHIVE_MEMBERS", 3)
    with pytest.raises(InputError, match="more members than the limit of 3"):
        parse_table(content)


@pytest.mark.parametrize(
    ("content", "description"),
    [
        (b"\x89PNG\r\n\x1a\n\0\0", "a PNG image"),
        (b"glTF\x02\0\0\0", "a glTF model"),
        (b"ply\nformat ascii 1.0\n", "a PLY point cloud"),
        (b"# mesh\nv 0 0 0\nv 1 0 0\n", "an OBJ mesh"),
        (gzip.compress(b"label,x", mtime=0), "a compressed file"),
        (pickle.dumps(RECORDS), "a Python pickle"),
        (encode_zip({"a.csv": "label"}), "a ZIP archive of a.csv"),
        (encode_zip({"a.usdc": "PXR-USDC"}), "a USDZ model"),
        (np.arange(50.0).tobytes(), "binary data"),
        (np.random.default_rng(0).bytes(500), "binary data"),
        (b'{"asset": {}, "scene": 0}', "JSON with the keys asset, scene"),
        (b"hello\n", "text with no table header"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsupported_file_error_names_its_type_and_supported_formats(tmp_path, content, description):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(InputError, match=f"looks like {description}.*supported formats are.*Excel") as error:
        read_scene_file(tmp_path / "a.csv")
    assert "UTF-8" not in str(error.value)
