"""Identification of a file by its leading bytes."""

import io
import json
import re

from gevlm.errors import InputError

ZIP_SIGNATURE = b"PK\x03\x04"
OLE_SIGNATURE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"  # the container of .xls and of encrypted .xlsx
PARQUET_SIGNATURE = b"PAR1"
_PREFIX_BYTES = 4096
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x19\x1c-\x1f]")
_DESCRIPTION_BY_PATTERN = {
    rb"ply\r?\n": "a PLY point cloud or mesh, which `gevlm import ply` reads",
    rb"PK(\x03\x04|\x05\x06)": "a ZIP archive",
    rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!\x1a|.{257}ustar": "a compressed file or archive",
    rb"\x89PNG": "a PNG image",
    rb"\xff\xd8\xff": "a JPEG image",
    rb"GIF8[79]a|II\*\0|MM\0\*|RIFF|\0...ftyp": "an image, audio or video file",
    rb"%PDF": "a PDF document",
    rb"glTF": "a glTF model",
    rb"LASF": "a LAS point cloud",
    rb"ASTM-E57": "an E57 point cloud",
    rb"# \.PCD|VERSION 0?\.\d\s+FIELDS": "a PCD point cloud",
    rb"Kaydara FBX": "an FBX model",
    rb"PXR-USDC|#usda ": "a single USD layer",
    rb"ISO-10303-21": "an IFC or STEP model",
    rb"solid\b.*facet normal": "an STL mesh",
    rb"(.*\n)?v( +[-+.\de]+){3,7} *\r?\nv": "an OBJ mesh",
    rb"\x93NUMPY": "a NumPy array",
    rb"\x80[\x02-\x05]": "a Python pickle, which is never loaded because it can execute code",
    rb"\x89HDF": "an HDF5 file",
    rb"SQLite format 3": "an SQLite database",
    rb"#ROSBAG|\x89MCAP": "a ROS recording",
    rb".{0,16}SPARK_DSG": "a binary Hydra scene graph, which spark_dsg can save as JSON",
    rb"\s*((//|/\*|```)[^\n]*\n\s*)+[\[{]": "JSON after a comment or code fence, which must be removed",
    rb"version https://git-lfs": "a Git LFS pointer, whose content was not downloaded",
    rb"(\xef\xbb\xbf)?\s*<(\?xml|(?i:!doctype|html))": "an XML or HTML document",
}


class UnknownFormatError(InputError):
    """A file is in no format that its reader supports. A caller may set `hint` to the formats that it does support."""

    @classmethod
    def from_description(cls, source: str, description: str) -> UnknownFormatError:
        return cls(f"{source}: the file looks like {description}")


def open_text(content: bytes, errors: str = "strict") -> io.TextIOWrapper:
    """Open UTF-8, UTF-16 or UTF-32 `content`, without its byte order mark and with normalized line endings."""
    return io.TextIOWrapper(io.BytesIO(content), encoding=json.detect_encoding(content), errors=errors)


def decode_prefix(content: bytes) -> str:
    """Decode the start of `content`, replacing invalid bytes."""
    return open_text(content[:_PREFIX_BYTES], errors="replace").read()


def reject_foreign_content(content: bytes, source: str) -> None:
    """Raise `UnknownFormatError` if `content`, which failed to parse, has a known signature or is binary."""
    for pattern, description in _DESCRIPTION_BY_PATTERN.items():
        if re.match(pattern, content[:_PREFIX_BYTES], re.DOTALL):
            raise UnknownFormatError.from_description(source, description)
    prefix = decode_prefix(content)
    has_implicit_wide_encoding = json.detect_encoding(content).endswith(("-le", "-be"))  # inferred from NUL bytes
    if _CONTROL_CHARACTER.search(prefix) or (has_implicit_wide_encoding and not prefix[:8].isascii()):
        raise UnknownFormatError.from_description(source, "binary data of an unknown format")
