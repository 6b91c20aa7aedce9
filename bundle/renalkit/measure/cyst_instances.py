"""Each kidney cyst's label, size and position, and whether it is exophytic."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import ndimage

from renalkit.imaging.geometry import SIDE_NAMES, find_bounding_box
from renalkit.imaging.image import Image
from renalkit.imaging.substructures import Part
from renalkit.measure.cyst_separation import FACE_AREA_FACTOR, separate_cysts
from renalkit.utils.concurrency import map_in_parallel

CYST_COLUMNS = ["cyst", "side", "volume_ml", "diameter_mm", "exophytic", "right_mm", "anterior_mm", "superior_mm"]
MIN_COUNTED_DIAMETER_MM = 10  # a smaller cyst is often missed between slices
DIAMETER_BINS_MM = (0, 5, 10, 20, 40)  # lower limits
# An exophytic cyst is prominent, and has over half of its surface outside the kidney, as has a sphere whose centre lies
# outside the kidney's contour. A face against another exophytic cyst is outside.
MIN_EXOPHYTIC_DIAMETER_MM = 20
MIN_EXOPHYTIC_EXPOSURE = 0.5
RIM_MM = 3.0  # a cyst's outer wall with its partial volume, which a mask labels as tissue
MAX_CYST_COUNT = 2**15 - 1  # of one kidney, so that the labels fit in 16 bits


@dataclass(frozen=True)
class Cyst:
    side: int
    volume_ml: float
    centre_mm: tuple[float, ...]
    is_exophytic: bool
    surface_cm2: float  # of the part that lies inside the kidney

    @property
    def diameter_mm(self) -> float:
        return float(compute_diameter_mm(self.volume_ml))


@dataclass(frozen=True, eq=False)
class CystMap:
    """The cysts of a scan, by side and then by descending volume. `labels` has the value n + 1 in `cysts[n]`."""

    labels: Image
    cysts: list[Cyst]

    def select_side(self, side: int) -> list[Cyst]:
        return [cyst for cyst in self.cysts if cyst.side == side]

    def list_rows(self) -> list[dict[str, Any]]:
        """Return one row per cyst, with the keys in `CYST_COLUMNS`."""
        rows = []
        for value, cyst in enumerate(self.cysts, start=1):
            sizes = round(cyst.volume_ml, 3), round(cyst.diameter_mm, 1)
            cells = value, SIDE_NAMES[cyst.side], *sizes, "yes" if cyst.is_exophytic else "no"
            rows.append(dict(zip(CYST_COLUMNS, [*cells, *np.round(cyst.centre_mm, 1).tolist()], strict=True)))
        return rows

    def get_exophytic_mask(self) -> np.ndarray:
        return np.array([False, *(cyst.is_exophytic for cyst in self.cysts)])[self.labels.voxels]


def compute_diameter_mm(volume_ml: float | np.ndarray) -> np.ndarray:
    """Return the diameter of a sphere with this volume."""
    return np.cbrt(6000 / np.pi * np.asarray(volume_ml))


def count_by_diameter(cysts: list[Cyst]) -> dict[str, int]:
    """Return the number of `cysts` in each range of diameters in mm, such as "10-20" and "40+"."""
    counts = np.histogram([cyst.diameter_mm for cyst in cysts], [*DIAMETER_BINS_MM, np.inf])[0].tolist()
    names = [f"{low}-{high}" for low, high in pairwise(DIAMETER_BINS_MM)]
    return dict(zip([*names, f"{DIAMETER_BINS_MM[-1]}+"], counts, strict=True))


def find_cysts(scan: Image, mask: Image, parts: Image, sides: Collection[int]) -> CystMap:
    """Separate and measure the cysts of the kidneys on `sides`.

    Args:
        scan: A single volume.
        mask: Its kidney label map.
        parts: Its `Part` labels.
        sides: The sides whose cysts `parts` marks.
    """
    labels, cysts = mask.replace_voxels(np.zeros(mask.grid.shape, np.uint16, "F")), list[Cyst]()
    if not mask.voxels.max():
        return CystMap(labels, cysts)
    box = find_bounding_box(mask.voxels, 2)
    # The result must not depend on the order in which a file stores its axes.
    scan, mask, parts, label_region = (image.crop(box).to_canonical() for image in (scan, mask, parts, labels))
    find_side_cysts = partial(_find_side_cysts, scan, mask, parts)
    for side_box, side_labels, side_cysts in map_in_parallel(find_side_cysts, sorted(sides)):
        np.copyto(label_region.voxels[side_box], side_labels + len(cysts), where=side_labels > 0)
        cysts += side_cysts
    return CystMap(labels, cysts)


def _find_side_cysts(scan: Image, mask: Image, parts: Image, side: int) -> tuple[tuple, np.ndarray, list[Cyst]]:
    if not (is_cyst := (mask.voxels == side) & (parts.voxels == np.uint8(Part.CYST))).any():
        return np.s_[:0, :0, :0], np.zeros((0, 0, 0), np.uint16), []
    box = find_bounding_box(mask.voxels == side, 2)
    scan, is_cyst, kidney = (
        scan.crop(box),
        np.ascontiguousarray(is_cyst[box]),
        np.ascontiguousarray(mask.voxels[box] == side),
    )
    scan = replace(scan, voxels=np.ascontiguousarray(scan.voxels))
    tissue = scan.voxels[kidney & ~is_cyst]
    regions = separate_cysts(scan, is_cyst, float(np.median(tissue)) if len(tissue) else 0)
    sizes = np.bincount(regions[is_cyst])
    order = np.argsort(-sizes, kind="stable")[: min(np.count_nonzero(sizes), MAX_CYST_COUNT)]
    values = np.zeros(len(sizes), np.uint16)
    values[order] = np.arange(1, len(order) + 1)
    labels, volumes_ml = values[regions], sizes[order] * scan.grid.voxel_volume_ml
    sums = [np.bincount(labels[is_cyst], indices)[1:] for indices in np.nonzero(is_cyst)]
    centres_mm = scan.grid.to_world(np.transpose(sums) / sizes[order, None])
    own, other, areas_cm2 = _list_surface_faces(labels, kidney, scan)
    total_cm2, outer_cm2 = (np.bincount(own, areas_cm2 * part, len(order) + 1) for part in (True, other < 0))
    is_large = np.r_[False, compute_diameter_mm(volumes_ml) >= MIN_EXOPHYTIC_DIAMETER_MM]
    is_exophytic = np.zeros(len(order) + 1, bool)
    while True:
        exposed_cm2 = outer_cm2 + np.bincount(own, areas_cm2 * is_exophytic[other.clip(0)], len(order) + 1)
        previous, is_exophytic = is_exophytic, is_large & (exposed_cm2 > MIN_EXOPHYTIC_EXPOSURE * total_cm2)
        if np.array_equal(previous, is_exophytic):
            break
    columns = volumes_ml, centres_mm, is_exophytic[1:], (total_cm2 - outer_cm2)[1:]
    rows = zip(*(column.tolist() for column in columns), strict=True)
    return box, labels, [Cyst(side, volume_ml, tuple(centre_mm), *rest) for volume_ml, centre_mm, *rest in rows]


def _list_surface_faces(labels: np.ndarray, kidney: np.ndarray, scan: Image) -> tuple[np.ndarray, ...]:
    """Return each face of the cysts: its cyst, what lies beyond (a cyst, 0 tissue or -1 outside), and its area."""
    rim_shape = 2 * np.maximum(np.rint(RIM_MM / scan.grid.spacing_mm), 1).astype(int) + 1
    interiors = [ndimage.minimum_filter1d(kidney, size, axis, mode="constant") for axis, size in enumerate(rim_shape)]
    is_outside = ~np.all(interiors, axis=0) & (labels == 0)
    padded = np.pad(np.where(is_outside, -1, labels.astype(np.int32)), 1, constant_values=-1)
    faces = []
    for axis, step_mm in enumerate(scan.grid.spacing_mm):
        moved, area_cm2 = np.moveaxis(padded, axis, 0), FACE_AREA_FACTOR * 10 * scan.grid.voxel_volume_ml / step_mm
        for own, other in ((moved[1:], moved[:-1]), (moved[:-1], moved[1:])):
            is_face = (own > 0) & (own != other)
            faces.append((own[is_face], other[is_face], np.full(np.count_nonzero(is_face), area_cm2)))
    return tuple(map(np.concatenate, zip(*faces, strict=True)))
