"""In-memory reading of untrusted ZIP archives."""

import io
import zipfile
import zlib

from gevlm.errors import InputError

MAX_ARCHIVE_MEMBERS = 20_000
MAX_UNPACKED_BYTES = 256 << 20
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, OverflowError, RuntimeError, ValueError)
_CENTRAL_HEADER_SIGNATURE = b"PK\x01\x02"


class ZipArchive:
    """A ZIP archive, whose members are never written to disk. `source` is its name in error messages."""

    def __init__(self, content: bytes, source: str) -> None:
        self._source = source
        if content.count(_CENTRAL_HEADER_SIGNATURE) > MAX_ARCHIVE_MEMBERS:  # before `ZipFile` parses each header
            raise InputError(f"{source}: the archive has more members than the limit of {MAX_ARCHIVE_MEMBERS:,}")
        try:
            self._file = zipfile.ZipFile(io.BytesIO(content))
        except _ZIP_ERRORS:
            raise InputError(f"{source}: a damaged ZIP archive", hint="the file may be cut off") from None
        self.names = self._file.namelist()

    def validate_size(self, names: list[str], max_bytes: float) -> None:
        """Raise `InputError` if the members `names` total more than `max_bytes` or `MAX_UNPACKED_BYTES`."""
        max_bytes = min(max_bytes, MAX_UNPACKED_BYTES)
        if sum(self._file.getinfo(name).file_size for name in names) > max_bytes:
            raise InputError(f"{self._source}: the file unpacks to more than the limit of {max_bytes:,} bytes")

    def read_member(self, name: str) -> bytes:
        """Return at most the declared size of the member `name`."""
        member = self._file.getinfo(name)
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # the others have no output limit
            raise InputError(f"{self._source}: {name!r:.80} is compressed with a method other than Deflate")
        try:
            with self._file.open(member) as file:
                return file.read(member.file_size)
        except _ZIP_ERRORS:
            raise InputError(f"{self._source}: {name!r:.80} is damaged or encrypted") from None
