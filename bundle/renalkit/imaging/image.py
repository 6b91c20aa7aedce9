"""An image with its position in patient space and, for a series, its frame times."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from nibabel.orientations import io_orientation

from renalkit.imaging.geometry import AXIAL, Box, Grid
from renalkit.utils.errors import InputError

MIN_SLICES = 3
MIN_FRAMES = 3
THICK_SLICE_RATIO = 1.5  # Thickness over pixel size, above which users draw on the acquired slices. Heuristic.
MIN_AFFINE_DETERMINANT = 1e-12


@dataclass(frozen=True)
class Acquisition:
    """Acquisition metadata read from the files. Unknown values are None."""

    modality: str | None = None
    tr_s: float | None = None
    flip_deg: float | None = None
    field_t: float | None = None
    agent: str | None = None
    preparation: str | None = None  # The evidence that each readout follows an inversion or saturation pulse.
    age_years: float | None = None
    height_m: float | None = None
    weight_kg: float | None = None
    date: str | None = None  # YYYY-MM-DD.
    contrast_ml: float | None = None

    def __post_init__(self) -> None:
        # A hand-written sidecar may use "ct" or "MRI" for the DICOM values CT and MR.
        modality = str(self.modality or "").strip().upper()
        object.__setattr__(self, "modality", "MR" if modality == "MRI" else modality or None)


@dataclass(frozen=True, eq=False)
class PatientMotion:
    """The rigid motion that was removed from a series."""

    transforms: np.ndarray  # (frames, 4, 4), from the aligned position in RAS mm to the acquired one.
    is_registered: np.ndarray  # (frames,), whether each frame matches the others once it is aligned.

    def move_points(self, points_mm: np.ndarray) -> np.ndarray:
        """Return the (frames, n, 3) positions at which the aligned `points_mm`, (n, 3), were acquired."""
        return points_mm @ self.transforms[:, :3, :3].transpose(0, 2, 1) + self.transforms[:, None, :3, 3]


@dataclass(frozen=True, eq=False)
class Image:
    """A volume or a series with its geometry.

    `voxels` has shape (x, y, z) or (frames, x, y, z). `affine` maps voxel indices to RAS millimetres.
    """

    voxels: np.ndarray
    affine: np.ndarray
    frame_times_s: np.ndarray | None = None
    acquisition: Acquisition = field(default_factory=Acquisition)
    name: str = "the image"
    files: tuple[Path, ...] = ()  # For DICOM, those of the first frame.
    notes: tuple[str, ...] = ()  # Decisions made by the reader, for the report.
    viewer_transform: np.ndarray | None = None  # From RAS mm to the coordinates in 3D Slicer and ITK, if different.
    arrival_s: float | None = None  # Cached bolus arrival time of a series.
    frame_of_reference: str | None = None
    source_fingerprint: str | None = None  # Hash of the stored voxels, if loading changed them.
    motion: PatientMotion | None = None  # Set once a series has been aligned.

    def __post_init__(self) -> None:
        if self.voxels.ndim not in (3, 4):
            raise InputError(f"{self.name}: its shape is {self.voxels.shape}; give (x, y, z) or (frames, x, y, z).")
        object.__setattr__(self, "affine", validate_affine(self.affine, self.name))

    @property
    def grid(self) -> Grid:
        return Grid(self.voxels.shape[-3:], self.affine)

    @property
    def frames(self) -> int:
        return len(self.voxels) if self.voxels.ndim == 4 else 1

    def replace_voxels(self, voxels: np.ndarray) -> "Image":
        return replace(self, voxels=voxels)

    def crop(self, box: Box) -> "Image":
        return replace(self, voxels=self.voxels[..., box[0], box[1], box[2]], affine=self.grid.crop(box).affine)

    def subsample(self, samples_per_axis: int | tuple[int, ...]) -> "Image":
        """Return a strided view with at least `samples_per_axis` voxels along each axis that has that many."""
        strides = np.maximum(np.floor_divide(self.grid.shape, samples_per_axis), 1)
        return self.crop(tuple(slice(None, None, stride) for stride in strides.tolist()))

    def to_canonical(self) -> "Image":
        """Return a view whose axes are permuted and flipped to the orientation closest to RAS."""
        orientation = io_orientation(self.affine).astype(int)
        flipped = self.crop(tuple(slice(None, None, int(direction)) for direction in orientation[:, 1]))
        axis_order = np.argsort(orientation[:, 0])
        leading_axis_count = self.voxels.ndim - 3
        voxels = flipped.voxels.transpose(*range(leading_axis_count), *(axis_order + leading_axis_count))
        return replace(self, voxels=voxels, affine=flipped.affine[:, [*axis_order, 3]])

    def replace_non_finite(self) -> "Image":
        """Return the image with NaN and infinite voxels set to its minimum finite value."""
        # A sum detects non-finite values without allocating a full-size mask.
        with np.errstate(all="ignore"):
            if self.voxels.dtype.kind != "f" or np.isfinite(self.voxels.sum()):
                return self
        is_finite = np.isfinite(self.voxels)
        if not is_finite.any():
            raise InputError(f"{self.name}: every voxel is NaN or infinite. Export the scan again.")
        return self.replace_voxels(np.where(is_finite, self.voxels, self.voxels.min(where=is_finite, initial=np.inf)))


@dataclass(frozen=True, eq=False)
class Header:
    """Metadata that a reader has before it loads the voxels. `affine` is None if the laterality is unknown."""

    format: str
    shape: tuple[int, ...]
    frames: int
    spacing_mm: tuple[float, ...]
    affine: np.ndarray | None
    load: Callable[[], np.ndarray]
    files: tuple[Path, ...]
    frame_times_s: np.ndarray | None = None
    acquisition: Acquisition = field(default_factory=Acquisition)
    notes: tuple[str, ...] = ()
    viewer_transform: np.ndarray | None = None
    frame_of_reference: str | None = None
    geometry_error: str | None = None  # Why `affine` is None, unless the orientation is missing or contradictory.


def find_slice_axis(scan: Image) -> int:
    """Return the array axis along which slices are stacked, or the axial axis if `scan` has no thick slices."""
    spacing_mm = scan.grid.spacing_mm
    if spacing_mm.max() > THICK_SLICE_RATIO * spacing_mm.min():
        return int(spacing_mm.argmax())
    return int(np.abs(scan.affine[AXIAL, :3] / spacing_mm).argmax())


def validate_affine(affine: np.ndarray, name: str) -> np.ndarray:
    affine = np.asarray(affine, float)
    is_well_formed = affine.shape == (4, 4) and np.isfinite(affine).all()
    if not is_well_formed or abs(np.linalg.det(affine[:3, :3])) < MIN_AFFINE_DETERMINANT:
        raise InputError(f"{name}: its affine is not an invertible 4 x 4 matrix. Export it again with its geometry.")
    return affine


def apply_rescale(stored_values: np.ndarray, slope: float, intercept: float) -> np.ndarray:
    """Return `stored_values * slope + intercept` as float32, or `stored_values` itself for an identity rescale."""
    if slope == 1 and intercept == 0:
        return stored_values
    values = np.multiply(stored_values, np.float32(slope), dtype=np.float32)
    values += np.float32(intercept)
    return values
