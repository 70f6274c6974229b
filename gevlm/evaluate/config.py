"""The options of an evaluation."""

from dataclasses import dataclass
from typing import Annotated

import tyro
from pydantic import Field

from gevlm.config_validation import validate_fields


@dataclass(frozen=True, kw_only=True)
class EvaluateConfig:
    """Evaluate a model on a dataset by its official protocol."""

    model: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="MODEL")]
    """A model directory such as RUN/model, or `builtin`."""
    store: str
    """The store that contains the dataset."""
    dataset: str
    """Such as scanrefer/val, nr3d/test, scan2cap/val, scanqa/val or sqa3d/test; or the path of a table of sentences."""
    objects: str = "annotated"
    """The object set that the model chooses from, such as detected."""
    heading: bool = False
    """Also evaluate with the camera's heading, and with the control conditions that measure leakage."""
    control: bool = False
    """For question answering, also evaluate with the objects of a different scene."""
    position: bool = False
    """For situated questions such as SQA3D's, also evaluate with the speaker's recorded position."""
    limit: Annotated[int, Field(ge=1)] | None = None
    """Evaluate only this many evenly spaced examples."""
    workers: Annotated[int, Field(ge=1)] | None = None
    """The number of Ray workers. The default is all of a cluster's, or no Ray without a cluster."""
    out: str | None = None
    """For predictions and the report. The default is `evaluations` beside the model, or ./evaluations for `builtin`."""

    def __post_init__(self) -> None:
        validate_fields(self)
