"""Validation of config dataclasses against the pydantic constraints in their annotations."""

import os
from dataclasses import fields
from functools import cache
from typing import Annotated, Any, get_type_hints

from pydantic import Field, TypeAdapter, ValidationError

from gevlm.errors import InputError

PositiveFiniteFloat = Annotated[float, Field(gt=0, allow_inf_nan=False)]


def validate_fields(config: Any) -> None:
    """Validate and coerce each field of the dataclass `config` in place. Call it from `__post_init__`.

    Raises:
        InputError: With `field` set to the first invalid field.
    """
    for name, adapter in _get_field_adapters(config.__class__).items():
        value = getattr(config, name)
        try:
            validated = adapter.validate_python(os.fspath(value) if isinstance(value, os.PathLike) else value)
        except ValidationError as error:
            constraint = error.errors()[0]["msg"].replace("Input should", "must")
            raise InputError(f"{constraint}, not {value!r}", field=name) from None
        object.__setattr__(config, name, validated)  # configs are frozen


@cache
def _get_field_adapters(config_class: type) -> dict[str, TypeAdapter[Any]]:
    annotations = get_type_hints(config_class, include_extras=True)
    return {field.name: TypeAdapter(annotations[field.name]) for field in fields(config_class)}
