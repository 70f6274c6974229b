"""The persistent cache of API responses."""

import re
from dataclasses import dataclass
from typing import NamedTuple, Self

from pydantic import ValidationError

from gevlm.annotate.vlm import legacy_cache_key
from gevlm.annotate.vlm.completions import Completion, CompletionRequest, CompletionResponse
from gevlm.io.filesystem import Directory

_RESPONSES_PREFIX, _UNUSABLE_PREFIX, _LEGACY_PREFIX = "v2/", "v2/unusable/", ""


class _CacheEntry(NamedTuple):
    completion: Completion
    response_body: bytes


@dataclass(frozen=True)
class ResponseCache:
    directory: Directory
    has_legacy_entries: bool  # if so, each request needs `MarkedFrame.legacy_jpeg`

    @classmethod
    def open(cls, directory: Directory) -> Self:
        return cls(directory, any(re.fullmatch("[0-9a-f]{2}", name) for name in directory.list_names()))

    def get(self, request: CompletionRequest, migrate: bool = True) -> Completion | None:
        """Return the cached completion. With `migrate`, a format 1 entry is copied to its current key."""
        if entry := self._read_entry(_get_path(_RESPONSES_PREFIX, request.cache_key), request):
            return entry.completion
        if not self.has_legacy_entries:
            return None
        schema_name, jpeg = request.typical_output.schema_name, request.marked_frame.legacy_jpeg
        legacy_key = legacy_cache_key.compute_key(
            request.base_url, request.model, request.prompt, request.text, schema_name, jpeg
        )
        if (entry := self._read_entry(_get_path(_LEGACY_PREFIX, legacy_key), request)) is None:
            return None
        if migrate:
            self.put(request, entry.response_body)
        return entry.completion

    def put(self, request: CompletionRequest, response_body: bytes) -> None:
        self.directory.write(_get_path(_RESPONSES_PREFIX, request.cache_key), response_body)

    def record_unusable(self, request: CompletionRequest, response_body: bytes) -> None:
        """Store a response that `get` never returns, so that a later run can recognize a repeated failure."""
        self.directory.write(_get_path(_UNUSABLE_PREFIX, request.cache_key), response_body)

    def was_unusable(self, request: CompletionRequest) -> bool:
        return self.directory.contains(_get_path(_UNUSABLE_PREFIX, request.cache_key))

    def check_writable(self) -> None:
        """Raise if the directory is not writable. Call this before any request is sent."""
        self.directory.write("README.txt", b"Responses that were paid for, each named by a hash of its request.\n")

    def _read_entry(self, path: str, request: CompletionRequest) -> _CacheEntry | None:
        try:
            response_body = self.directory.read(path)
            completion = Completion.model_validate_json(response_body)
        except FileNotFoundError, ValidationError:
            return None
        return _CacheEntry(completion, response_body) if completion.is_cacheable(request) else None


@dataclass(frozen=True)
class DryRunClient:
    """Returns the cached completion, or else the request's `typical_output`. It sends and writes nothing."""

    cache: ResponseCache

    async def send_request(self, request: CompletionRequest) -> CompletionResponse:
        if completion := self.cache.get(request, migrate=False):
            return CompletionResponse(completion=completion, was_cached=True)
        placeholder = Completion.from_content(request.typical_output.model_dump_json())
        return CompletionResponse(completion=placeholder, was_cached=False)


def _get_path(prefix: str, key: str) -> str:
    return f"{prefix}{key[:2]}/{key}.json"
