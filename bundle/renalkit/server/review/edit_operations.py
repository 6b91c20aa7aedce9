"""Mask operations of the review tools. A kidney edit changes one side and never overwrites voxels of the other."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import ndimage

from renalkit.editing.rasterization import SliceAnnotation
from renalkit.editing.region_growing import MAX_GROWTH_RADIUS_MM, apply_stroke
from renalkit.editing.side_inference import infer_side
from renalkit.imaging.bolus import select_nephrogram_frame
from renalkit.imaging.geometry import SIDE_NAMES, Box, find_bounding_box
from renalkit.imaging.image import Image
from renalkit.imaging.slice_outline import SliceOutline
from renalkit.imaging.substructures import Organ, Part, assign_pelves, fit_parts_to_mask
from renalkit.pipeline.guidance import Guidance
from renalkit.pipeline.history import OutlineRecord
from renalkit.pipeline.model_base import Model
from renalkit.pipeline.segmentation import Segmentation
from renalkit.server.review.request_schema import Action
from renalkit.utils.errors import InputError

SELECTION_MARGIN_MM = 8.0  # A kidney this close to an annotation's bounding box is nearby. Heuristic.
# The field of `Segmentation` that stores each structure, and its values there. A drawing writes the first.
STRUCTURE_LAYERS: dict[str, tuple[str, tuple[int, ...]]] = {
    "kidney": ("mask", tuple(SIDE_NAMES)),
    "cyst": ("parts", (Part.CYST,)),
    "mass": ("parts", (Part.MASS,)),
    "pelvis": ("parts", (Part.PELVIS,)),
    "liver": ("organs", (Organ.LIVER, Organ.LIVER_CYST)),
    "aorta": ("aorta", (1,)),
}
SIDED_STRUCTURES = ("kidney", "cyst", "mass")


def select_side(segmentation: Segmentation, annotation: SliceAnnotation, request: Action) -> int:
    """Return the side that `annotation`, the rasterized drawing of `request` on the canonical grid, edits."""
    mask, scan = segmentation.mask.to_canonical(), segmentation.scan.to_canonical()
    box = annotation.get_box(mask.grid, SELECTION_MARGIN_MM)
    drawing = mask.crop(box).replace_voxels(annotation.to_voxels(box))
    return infer_side(drawing, scan, request.side, mask.voxels[box], is_outline=request.action == "outline")


def grow_stroke(segmentation: Segmentation, annotation: SliceAnnotation, side: int, *, adding: bool) -> Segmentation:
    """Return `segmentation` with a stroke grown through the mislabelled region, as delimited by image intensity.

    Args:
        segmentation: Current segmentation.
        annotation: Stroke on the canonical grid.
        side: Kidney to edit (1 right, 2 left).
        adding: True to add voxels, False to remove them.
    """
    mask = segmentation.mask.to_canonical()
    box = annotation.get_box(mask.grid, MAX_GROWTH_RADIUS_MM + SELECTION_MARGIN_MM)
    stroke, kidney = annotation.to_voxels(box), mask.voxels[box] == side
    region = select_nephrogram_frame(segmentation.scan).to_canonical().crop(box)
    kidney_voxel_count = int((mask.voxels[find_bounding_box(mask.voxels)] == side).sum()) if mask.voxels.any() else 0
    kidney = apply_stroke(region, kidney, stroke, kidney, adding=adding, kidney_voxel_count=kidney_voxel_count)
    return _replace_kidney(segmentation, side, box, kidney)


def segment_from_outlines(
    segmentation: Segmentation, records: list[OutlineRecord], model: Model, localisations: dict[int, Image] | None
) -> Segmentation:
    """Return `segmentation` with one kidney replaced by the model's prediction from outlines.

    Args:
        segmentation: Current segmentation.
        records: Outlines of the kidney to replace, each on one slice of the canonical grid.
        model: Model that segments the kidney.
        localisations: Precomputed result of `Model.locate`, by side, or None.
    """
    grid, side = segmentation.scan.to_canonical().grid, records[0].side
    polygons = [SliceAnnotation.from_polygon(grid, record.plane, np.array(record.path_mm)) for record in records]
    outlines = [SliceOutline.from_slice(polygon.inside, grid, polygon.axis, polygon.index) for polygon in polygons]
    prediction = model.segment(segmentation.scan, Guidance({side: outlines}, located=localisations))
    if not prediction.mask.voxels.any():
        raise InputError("No kidney was found in that outline. Draw on its fullest slice, or paint it with the brush.")
    mask, parts = prediction.mask.to_canonical(), prediction.parts and prediction.parts.to_canonical()
    box = find_bounding_box((parts or mask).voxels)
    cyst_labelled_sides = {*segmentation.cyst_labelled_sides} - {side} | {*prediction.cyst_labelled_sides}
    cleared = replace(remove_kidney(segmentation, side), cyst_labelled_sides=tuple(sorted(cyst_labelled_sides)))
    return _replace_kidney(cleared, side, box, mask.voxels[box] == side, parts.voxels[box] if parts else None)


def remove_kidney(segmentation: Segmentation, side: int) -> Segmentation:
    """Return `segmentation` without the kidney on `side` and its parts, including its pelvis."""
    mask, parts = _copy_sparse_mask(segmentation.mask), segmentation.parts and _copy_sparse_mask(segmentation.parts)
    if mask.voxels.any():
        box = find_bounding_box(mask.voxels if parts is None else parts.voxels)
        is_removed = (mask.voxels[box] if parts is None else assign_pelves(mask.crop(box), parts.voxels[box])) == side
        for image in filter(None, (mask, parts)):
            image.voxels[box][is_removed] = 0
    return replace(segmentation, mask=mask, parts=parts)


def extract_structure(segmentation: Segmentation, structure: str, side: int | None, box: Box) -> np.ndarray:
    """Return the boolean mask of `structure` within `box` of the canonical grid. `side` applies to a kidney's own."""
    layer_name, values = STRUCTURE_LAYERS[structure]
    labels = segmentation.mask.to_canonical().voxels[box]
    if (layer := getattr(segmentation, layer_name)) is None:
        return np.zeros(labels.shape, bool)
    inside = np.isin(layer.to_canonical().voxels[box], np.array(values, np.uint8))
    return inside & (labels == side) if structure in SIDED_STRUCTURES else inside


def replace_structure(
    segmentation: Segmentation, structure: str, side: int | None, box: Box, inside: np.ndarray
) -> Segmentation:
    """Return `segmentation` with another mask of one structure.

    A cyst or a mass is part of its kidney, and becomes parenchyma where it is erased. The pelvis replaces kidney, and
    the liver does not.

    Args:
        segmentation: Current segmentation.
        structure: A key of `STRUCTURE_LAYERS`.
        side: The kidney, for `SIDED_STRUCTURES`.
        box: Region of the canonical grid.
        inside: The structure's new boolean mask within `box`.
    """
    if structure == "kidney":
        return _replace_kidney(segmentation, side or 0, box, inside)
    previous, (layer_name, values) = extract_structure(segmentation, structure, side, box), STRUCTURE_LAYERS[structure]
    if np.array_equal(previous, inside):
        return segmentation
    mask = _copy_sparse_mask(segmentation.mask)
    if layer := getattr(segmentation, layer_name):
        layer = _copy_sparse_mask(layer)
    else:
        layer = mask.replace_voxels((mask.voxels > 0) * np.uint8(Part.PARENCHYMA if layer_name == "parts" else 0))
    labels, layer_values = mask.to_canonical().voxels[box], layer.to_canonical().voxels[box]
    is_added, cyst_sides = inside & ~previous, set(segmentation.cyst_labelled_sides)
    if structure in SIDED_STRUCTURES:
        is_added &= (labels == 0) | (labels == side)
        labels[is_added] = side
        cyst_sides |= {side or 0} if structure == "cyst" else set()
    elif structure == "pelvis":
        labels[is_added] = 0
    elif structure == "liver":
        is_added &= labels == 0
    layer_values[is_added] = values[0]
    layer_values[previous & ~inside] = Part.PARENCHYMA if structure in SIDED_STRUCTURES else 0
    layers: dict[str, Any] = {layer_name: layer if layer.voxels.max() else None}
    edited = replace(segmentation, mask=mask, cyst_labelled_sides=tuple(sorted(cyst_sides)), **layers)
    return _clear_organs(edited, box, is_added) if layer_name == "parts" else edited


def remove_islands(segmentation: Segmentation) -> Segmentation:
    """Return `segmentation` with only the largest connected piece of each kidney."""
    mask = segmentation.mask.to_canonical()
    for side in SIDE_NAMES:
        if (kidney := mask.voxels == side).any():
            components, _ = ndimage.label(kidney[box := find_bounding_box(kidney)], np.ones((3, 3, 3)))
            largest = components == np.bincount(components[components > 0]).argmax()
            segmentation = _replace_kidney(segmentation, side, box, largest)
    return segmentation


def _replace_kidney(
    segmentation: Segmentation, side: int, box: Box, kidney: np.ndarray, predicted_parts: np.ndarray | None = None
) -> Segmentation:
    """Return `segmentation` with `kidney` as the mask of `side` within `box` of the canonical grid."""
    mask, parts = _copy_sparse_mask(segmentation.mask), segmentation.parts and _copy_sparse_mask(segmentation.parts)
    region = mask.to_canonical().crop(box)
    is_writable = (region.voxels == 0) | (region.voxels == side)
    if predicted_parts is None and np.array_equal(kidney & is_writable, region.voxels == side):
        return segmentation  # Refitting the parts could change them, although no voxel of the kidney changes.
    np.copyto(region.voxels, kidney * np.uint8(side), where=is_writable)
    if parts is not None:
        region_parts = parts.to_canonical().voxels[box]
        if predicted_parts is not None:
            np.copyto(region_parts, predicted_parts, where=is_writable & (predicted_parts > 0))
        region_parts[...] = fit_parts_to_mask(region_parts, region).voxels
    edited = _clear_organs(replace(segmentation, mask=mask, parts=parts), box, kidney)
    return edited if predicted_parts is not None else edited.label_added_cysts(segmentation.parts)


def _clear_organs(segmentation: Segmentation, box: Box, is_renal: np.ndarray) -> Segmentation:
    """Return `segmentation` with no other organ at the voxels `is_renal`, within `box` of the canonical grid."""
    if segmentation.organs is None or not segmentation.organs.to_canonical().voxels[box][is_renal].any():
        return segmentation
    organs = _copy_sparse_mask(segmentation.organs)
    organs.to_canonical().voxels[box][is_renal] = 0
    return replace(segmentation, organs=organs)


def _copy_sparse_mask(image: Image) -> Image:
    """Copy a mask by writing only its bounding box. Most voxels are zero, and unwritten memory costs no time."""
    voxels = np.zeros(image.voxels.shape, np.uint8, "F" if image.voxels.flags.f_contiguous else "C")
    if image.voxels.any():
        box = find_bounding_box(image.voxels)
        voxels[box] = image.voxels[box]
    return image.replace_voxels(voxels)
