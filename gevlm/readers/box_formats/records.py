"""Validation of JSON documents, whose keys are matched regardless of letter case and separators."""

from functools import lru_cache
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError, model_validator

from gevlm.data.scene import MAX_COORDINATE
from gevlm.errors import InputError, format_validation_error
from gevlm.readers.scene_format import SceneFile

Number = Annotated[float, Field(ge=-MAX_COORDINATE, le=MAX_COORDINATE, allow_inf_nan=False)]
Length = Annotated[Number, Field(ge=0)]
Vector = tuple[Number, Number, Number]
Size = tuple[Length, Length, Length]
Identifier = StrictInt | str
type Items[Item] = Annotated[list[Item], Field(fail_fast=True)]


@lru_cache(maxsize=256)
def fold_key(key: str) -> str:
    return "".join(filter(str.isalnum, key)).lower()


class Record(BaseModel):
    """A JSON object. Keys that are not fields are ignored."""

    model_config = ConfigDict(alias_generator=fold_key, loc_by_alias=False, defer_build=True, str_strip_whitespace=True)

    @model_validator(mode="before")
    @classmethod
    def _fold_keys(cls, value: Any) -> Any:
        return {fold_key(key): item for key, item in value.items()} if isinstance(value, dict) else value

    @classmethod
    def parse_value(cls, value: Any, location: str) -> Self:
        """Validate `value`. `location` starts the error message."""
        try:
            return cls.model_validate(value)
        except ValidationError as error:
            raise InputError(f"{location}: {format_validation_error(error)}") from None


def get_member(value: Any, key: str) -> Any:
    """Return the member `key` of a JSON object, or None if it has none or `value` is of another type."""
    members = value.items() if isinstance(value, dict) else ()
    return next((member for name, member in members if fold_key(name) == fold_key(key)), None)


def has_item_member(file: SceneFile, list_key: str, *member_keys: str) -> bool:
    """Return whether an item of the document's top-level list `list_key` has all of `member_keys`."""
    items = get_member(file.json, list_key)
    return isinstance(items, list) and any(
        all(get_member(item, key) is not None for key in member_keys) for item in items
    )
