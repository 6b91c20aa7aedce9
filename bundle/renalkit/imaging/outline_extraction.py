"""Extraction of filled slice outlines from a user drawing or a 3D label."""

import numpy as np
from scipy import ndimage

from renalkit.imaging.geometry import IN_PLANE_AXES, PLANE_NAMES, SIDE_NAMES, find_bounding_box, find_nonzero_indices
from renalkit.imaging.image import Image
from renalkit.imaging.morphology import close_and_fill_mask, dilate_mask
from renalkit.imaging.slice_outline import Outlines, SliceOutline
from renalkit.utils.errors import InputError

# Heuristic thresholds, not fitted to data.
MAX_GAP_MM = 8.0  # A smaller gap in a drawn outline is closed automatically.
MAX_OUTLINED_SLICES = 24  # Per kidney. A drawing with more is taken to be a 3D mask.
MAX_STRAY_MARK_MM = 5.0  # A shorter mark is ignored as an accidental brush stroke.
LINE_WIDTH_PER_LENGTH = 0.18  # Below it, a shape is a line and not an area.
MAX_THIN_KIDNEY_LENGTH_MM = 42.0  # A shorter line-like shape is accepted as an atrophic kidney.
MAX_STROKE_WIDTH_PIXELS = 2.5


def extract_drawn_outlines(drawing: Image) -> Outlines:
    """Extract the outlines from a label map (1 right, 2 left), drawn hollow or filled on any slices."""
    outlines: Outlines = {}
    for side, side_name in SIDE_NAMES.items():
        indices = find_nonzero_indices(drawing.voxels == side)
        for axis, index in _find_drawn_slices(indices, drawing):
            marks = np.zeros(np.take(drawing.grid.shape, IN_PLANE_AXES[axis]), bool)
            marks[tuple(indices[indices[:, axis] == index][:, IN_PLANE_AXES[axis]].T)] = True
            if (filled := fill_enclosed_area(marks, drawing.grid.spacing_mm[IN_PLANE_AXES[axis]])) is None:
                plane_name = PLANE_NAMES[np.abs(drawing.affine[:3, axis]).argmax()]
                raise InputError(
                    f"{drawing.name}: the {side_name} kidney's outline on {plane_name} slice {index} (counted from 0 "
                    f"along the scan's axis {axis}) encloses no area, or has a gap over {MAX_GAP_MM:g} mm. Close it or "
                    "fill it."
                )
            if filled.any():
                outlines.setdefault(side, []).append(SliceOutline.from_slice(filled, drawing.grid, axis, index))
    if not outlines:
        raise InputError(
            f"{drawing.name}: the outline is empty on every slice, or has only marks of up to {MAX_STRAY_MARK_MM:g} "
            "mm. Draw round each kidney on its middle slice, with 1 for the patient's right and 2 for the left."
        )
    return outlines


def extract_mid_slice_outlines(label: Image) -> Outlines:
    """Return the outline of each labelled kidney on its middle axial slice, as in the paper."""
    label = label.to_canonical()
    kidneys = {side: label.replace_voxels(label.voxels == side) for side in SIDE_NAMES}
    return {side: [extract_slice_outline(kidney)] for side, kidney in kidneys.items() if kidney.voxels.any()}


def extract_slice_outline(kidney: Image, axis: int = 2, position: float = 0.5) -> SliceOutline:
    """Return the outline of `kidney` at relative `position` (0 to 1) among its non-empty slices along `axis`."""
    slice_indices = np.flatnonzero(kidney.voxels.any(axis=tuple(IN_PLANE_AXES[axis])))
    index = int(slice_indices[min(int(position * len(slice_indices)), len(slice_indices) - 1)])
    slice_mask = np.moveaxis(kidney.voxels, axis, 0)[index]
    return SliceOutline.from_slice(ndimage.binary_fill_holes(slice_mask), kidney.grid, axis, index)


def _find_drawn_slices(marked_indices: np.ndarray, drawing: Image) -> list[tuple[int, int]]:
    """Return the (axis, index) of slices that cover `marked_indices`, chosen greedily by number of marks."""
    slices: list[tuple[int, int]] = []
    while len(marked_indices):
        counts = [np.bincount(marked_indices[:, axis]) for axis in range(3)]
        axis = max(range(3), key=lambda axis: counts[axis].max())
        index = int(counts[axis].argmax())
        slices.append((axis, index))
        marked_indices = marked_indices[marked_indices[:, axis] != index]
        if len(slices) > MAX_OUTLINED_SLICES:
            cause = f"a kidney is drawn on more than {MAX_OUTLINED_SLICES} slices, so this looks like a whole mask"
            remedy = "Outline one slice or a few, or measure the mask with `renalkit measure`."
            raise InputError(f"{drawing.name}: {cause}. {remedy}")
    return slices


def fill_enclosed_area(marks: np.ndarray, pixel_mm: np.ndarray) -> np.ndarray | None:
    """Return the area enclosed by the 2D mask `marks`, without stray marks, or None if the main shape is open."""
    box = find_bounding_box(marks)
    margin = np.ceil(MAX_GAP_MM / pixel_mm).astype(int) + 1
    padded = np.pad(marks[box], [(width, width) for width in margin])
    enclosed = np.zeros_like(padded)
    closing_radius_mm = (MAX_GAP_MM + pixel_mm.max()) / 2
    groups, group_count = ndimage.label(dilate_mask(padded, pixel_mm, closing_radius_mm))
    for group_label in range(1, group_count + 1):
        shape_mask = ndimage.binary_fill_holes(group_marks := padded & (groups == group_label))
        if _measure_length_mm(shape_mask, pixel_mm) <= MAX_STRAY_MARK_MM:
            continue
        if _is_line(shape_mask, pixel_mm):
            shape_mask |= close_and_fill_mask(group_marks, pixel_mm, closing_radius_mm)
            shape_mask = ndimage.binary_fill_holes(shape_mask)
        if not _is_line(shape_mask, pixel_mm) or _is_thin_kidney(shape_mask, pixel_mm):
            enclosed |= shape_mask
        elif shape_mask.sum() * 2 > padded.sum():
            return None
    result = np.zeros_like(marks)
    result[box] = enclosed[margin[0] : -margin[0], margin[1] : -margin[1]]
    return result


def _measure_length_mm(shape_mask: np.ndarray, pixel_mm: np.ndarray) -> float:
    return float(max(np.multiply(shape_mask[find_bounding_box(shape_mask)].shape, pixel_mm)))


def _is_line(shape_mask: np.ndarray, pixel_mm: np.ndarray) -> bool:
    width_mm = 2 * ndimage.distance_transform_edt(shape_mask, pixel_mm).max() - pixel_mm.min()
    return width_mm < LINE_WIDTH_PER_LENGTH * _measure_length_mm(shape_mask, pixel_mm)


def _is_thin_kidney(shape_mask: np.ndarray, pixel_mm: np.ndarray) -> bool:
    """Return whether `shape_mask` may be an atrophic kidney, which appears as a curved band.

    Such a band is shorter than any open outline of a normal kidney, and wider than a pen stroke.
    """
    width_mm = 2 * ndimage.distance_transform_edt(shape_mask, pixel_mm).max()
    is_short = _measure_length_mm(shape_mask, pixel_mm) <= MAX_THIN_KIDNEY_LENGTH_MM
    return is_short and width_mm > MAX_STROKE_WIDTH_PIXELS * pixel_mm.min()
