"""A sorted key-value map in immutable JSON pages: a copy-on-write B+ tree of height two."""

import json
import uuid
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from operator import attrgetter, itemgetter
from typing import Any

from gevlm.io.filesystem import Directory
from gevlm.store.errors import UnreadableFileError

CATALOG_DIRECTORY = "catalog"
MAX_PAGE_ENTRIES = 256

type Key = list[str]
type PageIndex = list[tuple[Key, str]]  # the lowest key and the path of each page


@dataclass
class _Page:
    first_key: Key
    path: str | None  # None until the page is serialized
    entries: list[tuple[Key, Any]] | None  # None until the page is read


class Catalog:
    """Pages are read on demand. Values are JSON values other than None, and must not be mutated."""

    def __init__(self, root: Directory, page_index: Iterable[tuple[Key, str]] = ()) -> None:
        self._root = root
        self._pages = [_Page(key, path, None) for key, path in page_index] or [_Page([], None, [])]
        self.obsolete_paths: list[str] = []
        self.is_modified = False

    def copy(self) -> Catalog:
        """Return a catalog that can be modified without affecting this one."""
        duplicate = Catalog(self._root)
        duplicate._pages = [
            replace(page, entries=None if page.entries is None else list(page.entries)) for page in self._pages
        ]
        return duplicate

    def reuse_pages(self, previous: Catalog) -> None:
        """Adopt the pages that `previous` has already loaded, so that they are not read again."""
        loaded_entries = {page.path: page.entries for page in previous._pages if page.path}
        for page in self._pages:
            if page.path in loaded_entries:
                page.entries = loaded_entries[page.path]

    def load_all_pages(self) -> None:
        for page in self._pages:
            self._load_entries(page)

    def get(self, *key: str) -> Any:
        """Return the value of `key`, or None."""
        page_index, entry_index = self._locate(list(key))
        entries = self._load_entries(self._pages[page_index])
        return entries[entry_index][1] if entry_index < len(entries) and entries[entry_index][0] == list(key) else None

    def scan(self, *prefix: str) -> Iterator[tuple[Key, Any]]:
        """Yield the remainder and the value of each key that starts with `prefix`, in key order."""
        start = list(prefix)
        page_index, entry_index = self._locate(start)
        for index in range(page_index, len(self._pages)):
            for key, value in self._load_entries(self._pages[index])[entry_index:]:
                if key[: len(start)] != start:
                    return
                yield key[len(start) :], value
            entry_index = 0

    def set(self, *key: str, value: Any) -> None:
        """Set the value of `key`. None deletes it."""
        if (previous := self.get(*key)) == value:
            return
        page_index, entry_index = self._locate(list(key))
        page = self._pages[page_index]
        entries = self._load_entries(page)
        if page.path:
            self.obsolete_paths.append(page.path)
            page.path = None
        entries[entry_index : entry_index + (previous is not None)] = [] if value is None else [(list(key), value)]
        if len(entries) > MAX_PAGE_ENTRIES:
            middle = len(entries) // 2
            self._pages.insert(page_index + 1, _Page(entries[middle][0], None, entries[middle:]))
            del entries[middle:]
        self.is_modified = True

    def serialize(self) -> tuple[PageIndex, dict[str, bytes]]:
        """Return the page index, and the content of each new page by its path."""
        page_index: PageIndex = []
        files = {}
        for page in self._pages:
            if page.path:
                page_index.append((page.first_key, page.path))
            elif page.entries:
                path = f"{CATALOG_DIRECTORY}/{uuid.uuid4().hex}.json"
                files[path] = json.dumps(page.entries, separators=(",", ":")).encode()
                page_index.append((page.entries[0][0], path))
        return page_index, files

    def _locate(self, key: Key) -> tuple[int, int]:
        # The first page also holds the keys below its first_key.
        page_index = bisect_right(self._pages, key, lo=1, key=attrgetter("first_key")) - 1
        return page_index, bisect_left(self._load_entries(self._pages[page_index]), key, key=itemgetter(0))

    def _load_entries(self, page: _Page) -> list[tuple[Key, Any]]:
        if page.entries is None:
            try:
                page.entries = json.loads(self._root.read(page.path or ""))
            except FileNotFoundError, ValueError:
                raise UnreadableFileError(
                    f"{self._root.path}/{page.path}: this catalog page is missing or damaged; restore it from a backup"
                ) from None
        return page.entries
