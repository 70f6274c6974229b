"""The PLY codec, against files that are assembled by hand."""

import struct

import numpy as np
import pytest

from gevlm import InputError
from gevlm.io.ply import read_ply_elements, write_ply_elements

ENCODINGS = ["ascii", "binary_little_endian", "binary_big_endian"]
MESH_HEADER = [
    "comment écrit à la main",
    "element vertex 2",
    "property float32 x",
    "property double y",
    "property short id",
    "element edge 0",
    "property list uchar int ends",
    "element face 3",
    "property uchar flags",
    "property list ushort int vertex_indices",
    "property list uchar float weights",
    "property uint object_id",
]


def encode_file(encoding, header_lines, rows, newline="\n"):
    """Each of `rows` is a `struct` format and its values."""
    header = newline.join(["ply", f"format {encoding} 1.0", *header_lines, "end_header", ""]).encode()
    if encoding == "ascii":
        return header + "".join(" ".join(map(str, values)) + newline for _, *values in rows).encode()
    byte_order = ">" if "big" in encoding else "<"
    return header + b"".join(struct.pack(byte_order + row_format, *values) for row_format, *values in rows)


def encode_mesh(encoding, face_sizes, newline="\n"):
    faces = [(f"BH{size}iBfI", 7, size, *range(size), 1, 0.5, 2**31 + size) for size in face_sizes]
    return encode_file(encoding, MESH_HEADER, [("fdh", 1.5, 0.1, -3), ("fdh", np.nan, 1e300, 300), *faces], newline)


@pytest.fixture
def read_content(tmp_path):
    def read(content):
        (tmp_path / "mesh.ply").write_bytes(content)
        return read_ply_elements(tmp_path / "mesh.ply")

    return read


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("face_sizes", [(3, 3, 3), (4, 3, 5), (3, 0, 4), (5, 3, 3)])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_properties_are_read_with_their_types(read_content, encoding, face_sizes, newline):
    vertices, edges, faces = read_content(encode_mesh(encoding, face_sizes, newline) + b"\n").values()
    assert [column.dtype.name for column in vertices.values()] == ["float32", "float64", "int16"]
    np.testing.assert_array_equal(list(vertices.values()), [[1.5, np.nan], [0.1, 1e300], [-3, 300]])
    assert edges["ends"].lengths.size == edges["ends"].values.size == 0
    assert faces["flags"].tolist() == [7] * 3
    assert faces["vertex_indices"].lengths.tolist() == list(face_sizes)
    assert faces["vertex_indices"].values.ravel().tolist() == [index for size in face_sizes for index in range(size)]
    assert faces["weights"].values.ravel().tolist() == [0.5] * 3
    assert faces["object_id"].tolist() == [2**31 + size for size in face_sizes]


@pytest.mark.parametrize("encoding", ENCODINGS[1:])
@pytest.mark.parametrize("face_sizes", [(3, 3, 3), (4, 3, 5)])
def test_binary_file_truncated_at_any_byte_is_rejected(read_content, encoding, face_sizes):
    content = encode_mesh(encoding, face_sizes)
    for byte_count in range(content.index(b"end_header"), len(content)):
        with pytest.raises(InputError, match="cut off"):
            read_content(content[:byte_count])


@pytest.mark.parametrize(
    ("original", "replacement", "message"),
    [
        (b"ply", b"obj", "line 1: expected 'ply'"),
        (b"ascii", b"utf8", "line 2: expected 'format"),
        (b"vertex 2", b"vertex -2", "line 4: the count of element 'vertex'"),
        (b"vertex 2", b"vertex 999999999", "the limit is 100,000,000"),
        (b"vertex 2", b"vertex 99999", "declares 100,002 vertices and faces"),
        (b"element vertex 2\n", b"", "line 4: expected 'element NAME COUNT'"),
        (b"edge", b"vertex", "element 'vertex' is repeated"),
        (b"double y", b"double x", "property 'x' is repeated"),
        (b"double y", b"quad y", "type 'quad' is not one of char"),
        (b"double y", b"double", "expected 'property TYPE NAME'"),
        (b"list ushort", b"list float", "must have an integer type"),
        (b" 300\n", b" abc\n", "element 'vertex', row 1: 'abc' is not a number"),
        (b" 300\n", b" 2.5\n", "row 1, property 'id': 2.5 is not a valid int16"),
        (b" 300\n", b" 40000\n", "40000 is not a valid int16"),
        (b" 300\n", b"\n", "row 1, property 'id': early end of line"),
        (b" 300\n", b" 300 1\n", "row 1: more values than properties"),
        (b"face 3", b"face 4", "element 'face', row 3: early end of file"),
    ],
)
def test_malformed_file_is_rejected_with_location(read_content, original, replacement, message):
    with pytest.raises(InputError, match=rf"mesh\.ply: .*{message}"):
        read_content(encode_mesh("ascii", (3, 3, 3)).replace(original, replacement, 1))


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize(("length", "message"), [(-1, "negative list length"), (2**31 - 1, "early end")])
def test_invalid_list_length_is_rejected(read_content, encoding, length, message):
    header_lines = ["element face 2", "property list int int vertex_indices"]
    with pytest.raises(InputError, match=f"row 1.*{message}"):
        read_content(encode_file(encoding, header_lines, [("2i", 1, 0), ("2i", length, 0)]))


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_writer_encodes_scalars_and_lists(tmp_path, encoding):
    faces = np.array([([0, 1, 2], 0.5), ([2, 1, 70000], -2)], [("vertex_indices", "i4", 3), ("area", "f4")])
    write_ply_elements(tmp_path / "mesh.ply", {"face": faces}, encoding)
    header_lines = ["element face 2", "property list uchar int vertex_indices", "property float area"]
    rows = [("B3if", 3, 0, 1, 2, 0.5), ("B3if", 3, 2, 1, 70000, -2)]
    assert (tmp_path / "mesh.ply").read_bytes() == encode_file(encoding, header_lines, rows)
