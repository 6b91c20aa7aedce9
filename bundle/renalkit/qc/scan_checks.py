"""Check a scan's geometry, modality and patient against the kidneys that were found in it."""

from collections.abc import Mapping
from typing import Literal

import numpy as np
from scipy import ndimage

from renalkit.imaging.geometry import LEFT, RIGHT, Grid
from renalkit.imaging.image import Image
from renalkit.imaging.midline import Trunk
from renalkit.imaging.modality import is_ct
from renalkit.imaging.resample import resample
from renalkit.measure.frame_selection import FrameSelection
from renalkit.measure.gfr_parameters import CHILD_HAEMATOCRIT
from renalkit.measure.volumes import KidneySize
from renalkit.qc.flags import Flag

NEIGHBOURHOOD_MM = (201.0, 201.0, 100.0)  # of an adult's spine, as (right, anterior, superior)
NEIGHBOURHOOD_SHAPE = (67, 67, 20)
VERTEBRA_SHAPE = (11, 17)  # cross-section with its arch, in samples
VERTEBRA_SEARCH_BOX = (slice(27, 40), slice(13, 41))  # possible positions of the vertebra's centre, in samples
BRIGHT_TISSUE_PERCENTILE = 80  # bone on CT is brighter than this percentile of the non-kidney tissue
BRIGHT_KIDNEY_PERCENTILE = 25  # and than this percentile of the kidneys
DARK_TISSUE_PERCENTILE = 35  # bone on CT is never darker than this percentile of the non-kidney tissue
MIN_BONE_SCORE = 0.38  # midway between the lowest score of 30 real CTs, 0.51, and the highest of 35 real MRIs, 0.26
MAX_CHILD_KIDNEY_DISTANCE_MM = 100.0  # between centres; real adults exceed 105 mm, unless both kidneys are atrophic
MAX_CHILD_TRUNK_WIDTH_MM = 220.0  # real adults exceed 270 mm
MIN_LONG_AXIS_COSINE = 0.7  # a kidney's long axis is at most 45 degrees from the body's

PLACEHOLDER_GEOMETRY = Flag(
    "placeholder_geometry",
    "The scan's affine is the default for an array with no geometry: 1 mm voxels and no real origin. Its volumes and "
    "sides are probably wrong. Export it again with its voxel size, orientation and origin.",
)
MAX_EXCLUDED_FRACTION = 0.25  # of a series' frames. Heuristic.
UNKNOWN_MODALITY = Flag(
    "unknown_modality",
    "The spine is as bright as on CT, but the values are not Hounsfield units, so volumes may be 15% off. Give the CT "
    'in Hounsfield units. If it is an MRI, put {"Modality": "MR"} in a JSON file of the same name as the NIfTI.',
)
AGE_UNKNOWN = Flag(
    "age_unknown",
    f"The body is a child's, and no age is given, so a haematocrit of {CHILD_HAEMATOCRIT} was assumed. Give "
    "the age or the haematocrit.",
)


def check_patient_motion(selection: FrameSelection | None, fit_s: float) -> list[Flag]:
    """Flag a series that lost too many frames, of all or of those within `fit_s` of the bolus."""
    if selection is None:
        return []
    elapsed_s, is_excluded = selection.times_s - selection.arrival_s, ~selection.is_usable
    is_fitted = (elapsed_s >= 0) & (elapsed_s <= fit_s)
    if max(is_excluded.mean(), is_excluded[is_fitted].sum() / max(is_fitted.sum(), 1)) <= MAX_EXCLUDED_FRACTION:
        return []
    finding = f"{is_excluded.sum()} of {len(is_excluded)} frames are distorted by movement, or lack part of a kidney."
    return [Flag("patient_motion", f"{finding} Too few remain to measure function. The volumes are still given.")]


def has_placeholder_geometry(scan: Image, sizes: Mapping[int, KidneySize], trunk: Trunk) -> bool:
    """Return whether the affine is the library default for an array: 1 mm voxels, no rotation and a zero origin.

    Cropping or centring such an array shifts its origin by a multiple of half a voxel. Such an origin also counts if
    the body is too small for an adult or a kidney is flattened.
    """
    sorted_steps_mm, origin_mm = np.sort(np.abs(scan.affine[:3, :3]), axis=0), scan.affine[:3, 3]
    if not (sorted_steps_mm == [[0], [0], [1]]).all() or (origin_mm % 0.5).any():
        return False
    is_flattened = any(size.long_axis[2] < MIN_LONG_AXIS_COSINE for size in sizes.values())
    return not origin_mm.any() or is_flattened or is_child_sized(sizes, trunk)


def identify_modality(
    scan: Image, mask: Image, sizes: Mapping[int, KidneySize], trunk: Trunk
) -> Literal["CT", "MR"] | None:
    """Return the modality, or None if neither the metadata nor the intensities determine it.

    A volume that is not in Hounsfield units is classified as MRI, unless its spine is as bright as bone on CT. That
    test compares ranks, so it is invariant to window, offset and scale.

    Args:
        scan: A volume or a series.
        mask: The kidney label map, on the grid of `scan`.
        sizes: The measurements of each kidney, by side.
        trunk: The body's position in the scan.
    """
    if is_ct(scan):
        return "CT"
    if scan.acquisition.modality or scan.frames > 1:
        return "MR"
    if not sizes:
        return None
    centre_mm = np.mean([size.centre_mm for size in sizes.values()], axis=0)
    if len(sizes) == 1 and trunk.midline_mm is not None:
        centre_mm[0] = trunk.midline_mm
    return None if compute_bone_score(scan, mask, centre_mm) >= MIN_BONE_SCORE else "MR"


def compute_bone_score(scan: Image, mask: Image, centre_mm: np.ndarray) -> float:
    """Return the maximum, over vertebra-sized columns, of the bright voxel fraction minus the dark voxel fraction.

    Args:
        scan: A 3D scan.
        mask: The kidney label map, on the grid of `scan`.
        centre_mm: The world point midway between the kidneys, (3,).
    """
    grid = Grid.from_box(centre_mm, NEIGHBOURHOOD_MM, NEIGHBOURHOOD_SHAPE)
    box = scan.grid.find_covering_box(grid)
    intensities = resample(scan.crop(box), grid, outside=np.nan)
    is_kidney = resample(mask.crop(box).replace_voxels(mask.voxels[box] > 0), grid, outside=0) > 0.5
    is_tissue = np.isfinite(intensities) & ~is_kidney
    if not (is_kidney.any() and is_tissue.any()):
        return 0.0
    dark_level, bright_level = np.percentile(intensities[is_tissue], [DARK_TISSUE_PERCENTILE, BRIGHT_TISSUE_PERCENTILE])
    bright_level = max(bright_level, np.nanpercentile(intensities[is_kidney], BRIGHT_KIDNEY_PERCENTILE))
    votes = is_tissue * np.select([intensities <= dark_level, intensities >= bright_level], [-1, 1])
    column_scores = votes.sum(axis=2) / np.maximum(is_tissue.sum(axis=2), 1)
    return float(ndimage.uniform_filter(column_scores, VERTEBRA_SHAPE, mode="constant")[VERTEBRA_SEARCH_BOX].max())


def is_child_sized(sizes: Mapping[int, KidneySize], trunk: Trunk) -> bool:
    """Return whether the body is child-sized. Kidney size is not used, because disease can raise or lower it."""
    flanks_mm = dict(trunk.flanks_mm)
    if len(flanks_mm) == 2 and flanks_mm[RIGHT] - flanks_mm[LEFT] < MAX_CHILD_TRUNK_WIDTH_MM:
        return True
    return len(sizes) == 2 and sizes[RIGHT].centre_mm[0] - sizes[LEFT].centre_mm[0] < MAX_CHILD_KIDNEY_DISTANCE_MM
