"""Request schema of the review API."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

MAX_PATH_POINTS = 10_000

Structure = Literal["kidney", "cyst", "mass", "pelvis", "liver", "aorta"]


class Action(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, str_strip_whitespace=True)

    action: Literal[
        "outline", "add", "remove", "paint", "erase", "fill", "cut", "interpolate", "islands", "clear", "aorta",
        "undo", "redo", "patient", "accept", "reject",
    ]  # fmt: skip
    by: str = Field(min_length=1, max_length=100)
    version: str  # Version of the case that was displayed to the reader.
    side: Literal[1, 2] | None = None  # 1 right, 2 left, or None to infer the side from the position of `path_mm`.
    plane: Literal[0, 1, 2] = 2  # Patient axis normal to the slice: 0 sagittal, 1 coronal, 2 axial.
    path_mm: list[tuple[float, float, float]] = Field([], max_length=MAX_PATH_POINTS)
    radius_mm: float = Field(3, gt=0, le=50)
    reason: str = Field("", max_length=1000)
    structure: Structure = "kidney"  # What a brush or a polygon edits.
    is_confirmed: bool = False  # Whether the reader has agreed to lose manual edits.
    patient: dict[Literal["age_years", "height_m", "typical"], str] = {}  # An empty value is unknown.


class UnconfirmedError(Exception):
    """Raised when an action would discard manual edits, and the reader has not confirmed it."""


class OutOfDateError(Exception):
    """Raised when a decision or an undo is based on an outdated view of the case."""
