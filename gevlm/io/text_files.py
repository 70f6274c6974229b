"""Reading of user-supplied text and JSON files, with a size limit and errors that name the row."""

import json
from pathlib import Path
from typing import Any

from gevlm.errors import InputError
from gevlm.io.content_types import open_text, reject_foreign_content

MAX_FILE_BYTES = 128 << 20


def read_bytes(path: Path) -> bytes:
    """Read `path`, which must exist and be at most `MAX_FILE_BYTES` long."""
    if not path.exists() or path.is_dir():
        raise InputError(f"{path}: no such file")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path}: larger than the limit of {MAX_FILE_BYTES >> 20} MiB", hint="split the file")
    return path.read_bytes()


def read_text(path: Path) -> str:
    return decode_text(read_bytes(path), str(path))


def read_json(path: Path) -> Any:
    return parse_json(read_bytes(path), str(path))


def decode_text(content: bytes, source: str) -> str:
    """Decode `content`, removing a byte order mark and normalizing line endings."""
    try:
        return open_text(content).read()
    except UnicodeDecodeError as error:
        reject_foreign_content(content, source)
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{source}, row {line_number}: not {error.encoding[:6].upper()} text", hint="save the file as UTF-8"
        ) from None


def parse_json(content: bytes, source: str) -> Any:
    try:
        return json.loads(decode_text(content, source))
    except json.JSONDecodeError as error:
        document = error.doc.rstrip()
        is_error_at_end = error.pos >= len(document) - 8 or error.msg.startswith("Unterminated")
        hint = "the file seems to be cut off" if is_error_at_end and not document.endswith(("}", "]")) else None
        raise InputError(f"{source}, line {error.lineno}: not valid JSON ({error.msg})", hint=hint) from None
    except RecursionError, ValueError:
        raise InputError(f"{source}: the JSON is nested too deeply, or has a number with too many digits") from None
