"""Extract one kidney's motion-corrected signal from a dynamic series."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from renalkit.imaging.bolus import require_frame_times_s, select_baseline_frames
from renalkit.imaging.geometry import AXIAL, RIGHT, Box, Grid, find_bounding_box, find_nonzero_indices
from renalkit.imaging.image import Image
from renalkit.imaging.morphology import close_mask
from renalkit.imaging.substructures import Part
from renalkit.imaging.trilinear import interpolate
from renalkit.measure.motion import estimate_kidney_motion

# Heuristic values.
MARGIN_MM = 18.0  # around the kidney, for motion estimation
SINUS_RADIUS_MM = 15.0  # of the closing that fills the sinus of an adult kidney
# Corners of the right ureter's search box, in kidney lengths from the kidney's centre (x, y) and lower pole (z).
URETER_BOUNDS = np.array([[-0.55, -0.15, -0.2], [0.05, 0.45, 0]])
URETER_CLEARANCE_VOXELS = 2  # from a kidney or pelvis
MIN_SUBDIVIDED_FRACTION = 0.9  # of the kidney that is labelled cortex or medulla
MIN_SEPARATED_PELVIS_FRACTION = 0.5  # all voxels of a narrower pelvis are used
MAX_UNDILATED_PELVIS_FRACTION = 0.15  # of the parenchyma's volume
MIN_CORE_FRACTION = 0.1  # of the kidney, for the eroded core to provide the baseline


@dataclass(frozen=True, eq=False)
class KidneySignals:
    """Signals of one kidney.

    Voxel arrays are (frames, voxels). `voxels` are selected by the mask `inside`, within `box` of the series' grid.
    """

    box: Box
    inside: np.ndarray
    voxels: np.ndarray
    voxel_ml: float
    curve: np.ndarray
    baseline: np.ndarray  # indices of the frames before the bolus
    part_volumes_ml: dict[Part, float]
    part_curves: dict[Part, np.ndarray]
    pelvis_voxels: np.ndarray
    sinus_voxels: np.ndarray  # the remainder of the renal sinus, which would contain a pelvis that the model missed
    calyx_voxels: np.ndarray  # the whole sinus, up to the papillae, or no voxels if the pelvis is dilated
    ureter_voxels: np.ndarray  # the region of the ureter below the lower pole

    @property
    def volume_ml(self) -> float:
        return self.voxels.shape[1] * self.voxel_ml


def sample_kidney(
    series: Image,
    arrival_s: float,
    side: int,
    side_labels: np.ndarray,
    sides_with_pelves: np.ndarray,
    part_labels: np.ndarray,
    correct_motion: bool,
) -> KidneySignals:
    """Sample the signals of one kidney, its pelvis, its sinus and its ureter. All inputs must be canonical.

    Args:
        series: (frames, x, y, z) raw signal.
        arrival_s: Bolus arrival time.
        side: The kidney to sample.
        side_labels: (x, y, z) kidney mask whose values are the sides.
        sides_with_pelves: The same mask, including each kidney's pelvis.
        part_labels: (x, y, z) `Part` labels.
        correct_motion: Whether to correct respiratory motion.
    """
    grid, kidney = series.grid, side_labels == side
    baseline = select_baseline_frames(require_frame_times_s(series), arrival_s)
    motion = np.tile(np.eye(4), (series.frames, 1, 1))
    if correct_motion:
        motion_box = find_bounding_box(kidney, np.ceil(MARGIN_MM / grid.spacing_mm))
        motion = estimate_kidney_motion(series.crop(motion_box), kidney[motion_box])
    box = find_bounding_box(sides_with_pelves == side, 2)
    inside, kidney_parts = kidney[box], part_labels[box] * (sides_with_pelves[box] == side)
    dilated = ndimage.binary_dilation(inside)
    inner_shell, outer_shell = dilated & ~inside, ndimage.binary_dilation(dilated) & ~dilated
    pelvis_mask = kidney_parts == Part.PELVIS
    whole_sinus = close_mask(inside, grid.spacing_mm, SINUS_RADIUS_MM) & ~inside | pelvis_mask
    sinus = whole_sinus & ~dilated & ~pelvis_mask
    calyx_region = whole_sinus & (pelvis_mask.sum() < MAX_UNDILATED_PELVIS_FRACTION * inside.sum())
    voxels, inner_shell_voxels, outer_shell_voxels, pelvis_voxels, sinus_voxels, calyx_voxels = _sample_aligned_voxels(
        series, motion, box, inside, inner_shell, outer_shell, pelvis_mask, sinus, calyx_region
    )
    part_masks = {part: kidney_parts[inside] == part for part in (Part.CORTEX, Part.MEDULLA)}
    voxels_by_part = {}
    if sum(mask.mean() for mask in part_masks.values()) >= MIN_SUBDIVIDED_FRACTION:
        voxels_by_part = {part: voxels[:, mask] for part, mask in part_masks.items()} | {Part.PELVIS: pelvis_voxels}
    # Exclude pelvis voxels adjacent to the parenchyma: beside a thin rim, late medullary enhancement resembles urine.
    is_separated = ~dilated[pelvis_mask]
    if is_separated.sum() > MIN_SEPARATED_PELVIS_FRACTION * len(is_separated):
        pelvis_voxels = pelvis_voxels[:, is_separated]
    core = ndimage.binary_erosion(inside)[inside]
    return KidneySignals(
        box,
        inside,
        voxels,
        grid.voxel_volume_ml,
        _compute_mean_curve(voxels, inner_shell_voxels, outer_shell_voxels, core, baseline),
        baseline,
        {part: values.shape[1] * grid.voxel_volume_ml for part, values in voxels_by_part.items()},
        {part: values.mean(axis=1, dtype=float) for part, values in voxels_by_part.items() if values.size},
        pelvis_voxels,
        sinus_voxels,
        calyx_voxels,
        _sample_aligned_voxels(series, motion, *_find_ureter_region(grid, kidney, side, sides_with_pelves))[0],
    )


def _find_ureter_region(grid: Grid, kidney: np.ndarray, side: int, side_labels: np.ndarray) -> tuple[Box, np.ndarray]:
    """Return the ureter's search box, and the mask of its voxels below `kidney` and clear of `side_labels`."""
    bounds_mm = grid.crop(find_bounding_box(kidney)).get_bounds_mm()
    origin_mm = np.append(bounds_mm[:, :AXIAL].mean(axis=0), bounds_mm[0, AXIAL])
    offsets_mm = URETER_BOUNDS * np.ptp(bounds_mm[:, AXIAL]) * [1 if side == RIGHT else -1, 1, 1]
    search_grid = Grid.from_box(origin_mm + offsets_mm.mean(axis=0), np.ptp(offsets_mm, axis=0), (1, 1, 1))
    box = grid.find_covering_box(search_grid, 0)
    is_below = grid.crop(box).get_coordinates_mm()[AXIAL] < grid.to_world(find_nonzero_indices(kidney))[:, AXIAL].min()
    return box, is_below & ~ndimage.binary_dilation(side_labels[box] > 0, iterations=URETER_CLEARANCE_VOXELS)


def _sample_aligned_voxels(series: Image, motion: np.ndarray, box: Box, *masks: np.ndarray) -> list[np.ndarray]:
    """Return the motion-corrected (frames, voxels) signal of each mask within `box`."""
    grid, mask_indices = series.grid.crop(box), [np.flatnonzero(mask) for mask in masks]
    samples = [np.empty((series.frames, len(flat_indices)), np.float32) for flat_indices in mask_indices]
    for frame, transform in enumerate(motion):
        moved_grid = Grid(grid.shape, transform @ grid.affine)
        source_box = series.grid.find_covering_box(moved_grid)
        source = Image(series.voxels[frame][source_box], series.grid.crop(source_box).affine)
        values = interpolate(source, moved_grid).ravel()
        for voxels, flat_indices in zip(samples, mask_indices, strict=True):
            voxels[frame] = values[flat_indices]
    return samples


def _compute_mean_curve(
    voxels: np.ndarray, inner_shell: np.ndarray, outer_shell: np.ndarray, core: np.ndarray, baseline_frames: np.ndarray
) -> np.ndarray:
    """Return the kidney's mean curve, corrected for signal that blurring moves across its boundary.

    A thin rim loses a fifth of its signal. The loss is estimated as the difference between the first and second shell
    of voxels outside the kidney, and added back. The baseline is taken from `core`, which excludes fat.
    """
    curve, voxel_baselines = voxels.mean(axis=1, dtype=float), voxels[baseline_frames].mean(axis=0)
    if outer_shell.size:
        curve += (inner_shell.mean(axis=1) - outer_shell.mean(axis=1)) * inner_shell.shape[1] / voxels.shape[1]
    baseline_signal = voxel_baselines[core].mean() if core.mean() > MIN_CORE_FRACTION else np.median(voxel_baselines)
    return curve - curve[baseline_frames].mean() + baseline_signal
