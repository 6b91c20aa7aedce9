"""Read a label or an outline onto a scan's grid, as 1 right and 2 left. Segments are selected by category."""

from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path

import numpy as np
from scipy import ndimage

from renalkit.imaging.geometry import SIDE_NAMES, find_bounding_box, pad_mask
from renalkit.imaging.image import Image
from renalkit.imaging.io.adapters import as_image
from renalkit.imaging.laterality import assign_sides
from renalkit.imaging.segment_names import SegmentCategory
from renalkit.imaging.segments import Segment, read_segment_file, split_label_map
from renalkit.imaging.substructures import Part
from renalkit.options.groups import ReadOptions
from renalkit.utils.atomic_io import PathLike
from renalkit.utils.errors import InputError

MIN_EMBEDDED_CONTACT_FRACTION = 0.15  # Of a structure's surface, with a kidney. For liver and spleen it is below 0.1.
FULL_CONNECTIVITY = np.ones((3, 3, 3), bool)
# Heuristic thresholds, not fitted to data.
NEIGHBOURHOOD_MM = 60.0  # Margin around the kidneys within which other structures are examined.
CYST_WALL_MM = 3.5  # Maximum gap between a kidney and a cyst that is drawn inside its wall.
DUPLICATE_OVERLAP_FRACTION = 0.5  # Of the larger segment. Above it, two segments are versions of one kidney.


@dataclass(frozen=True, eq=False)
class ParsedLabel:
    mask: Image
    parts: Image | None  # Substructure map, if the label marks cysts.
    embedded_segments: tuple[tuple[str, float], ...]  # Title and mL of excluded, possibly renal segments in a kidney.
    candidate_segments: tuple[str, ...]  # If only one kidney is named, titles of segments that could be the other.
    is_parenchyma_only: bool  # According to the segment names, such as "left cortex".


def read_kidneys(source: PathLike | Image | np.ndarray, scan: Image, options: ReadOptions | None = None) -> Image:
    return read_label(source, scan, options).mask


def read_label(
    source: PathLike | Image | np.ndarray,
    scan: Image,
    options: ReadOptions | None = None,
    names: dict[int, str] | None = None,
) -> ParsedLabel:
    """Read a label onto the grid of `scan` and select its kidney and cyst segments.

    Args:
        source: A path, an image, or an array of shape `scan.grid.shape`, which is assumed to be on that grid.
        scan: The scan that the label belongs to.
        options: Read options, including `kidney_values`.
        names: Segment name by label value, for a plain label map.
    """
    options, source = options or ReadOptions(), as_image(source)
    if isinstance(source, Image) and source.voxels.shape[:-3] == (1,):
        source = source.replace_voxels(source.voxels[0])
    if isinstance(source, np.ndarray):
        if source.shape != (shape := scan.grid.shape):
            raise InputError(f"The label's shape is {source.shape} and the scan's is {shape}. Make them equal.")
        source = Image(source, scan.affine, name="the label")
    if isinstance(source, Image):
        segments, name, files = split_label_map(source, scan, names), source.name, source.files
    else:
        segments, name, files = read_segment_file(Path(source), scan, options, names), str(source), (Path(source),)
    kidneys = _select_kidney_segments(segments, options.kidney_values, name)
    mask = assign_sides(kidneys, scan, name, options.kidney_values)
    cysts = [segment for segment in segments if segment.category == SegmentCategory.CYST]
    parts = _merge_cysts(cysts, mask) if cysts else None
    merged_cysts = [cyst for cyst in cysts if mask.voxels[cyst.box][cyst.inside].all()]
    excluded = [segment for segment in segments if segment not in kidneys and segment not in merged_cysts]
    notes = (*dict.fromkeys(note for segment in kidneys for note in segment.notes), *mask.notes)
    if excluded:
        notes += (f"Not counted as kidney: {_format_titles(excluded)}.",)
    uncertain = [segment for segment in excluded if segment.category != SegmentCategory.OTHER and segment.inside.size]
    embedded_volumes_ml = [(segment.title, _measure_embedded_volume_ml(segment, mask)) for segment in uncertain]
    embedded = tuple((title, volume_ml) for title, volume_ml in embedded_volumes_ml if volume_ml)
    candidates: tuple[str, ...] = ()
    if kidneys and not options.kidney_values and len(np.unique(mask.voxels[find_bounding_box(mask.voxels)])) < 3:
        unidentified = (SegmentCategory.UNNAMED, SegmentCategory.UNKNOWN)
        candidates = tuple(segment.title for segment in uncertain if segment.category in unidentified)
    is_parenchyma_only = bool(kidneys and not cysts and all(segment.is_tissue for segment in kidneys))
    mask = replace(mask, name=name, files=files, notes=notes)
    return ParsedLabel(mask, parts, embedded, candidates, is_parenchyma_only)


def _select_kidney_segments(segments: list[Segment], kidney_values: tuple[int, ...] | None, name: str) -> list[Segment]:
    if kidney_values:
        kidneys = [segment for segment in segments if segment.value in kidney_values]
        if segments and not kidneys:
            raise InputError(f"{name}: no voxel has the values {kidney_values}. Check --kidney-values.")
        return kidneys
    kidneys = [segment for segment in segments if segment.category == SegmentCategory.KIDNEY]
    unnamed = [segment for segment in segments if segment.category == SegmentCategory.UNNAMED]
    if kidneys or not segments:
        _reject_duplicate_kidneys(kidneys, name)
        return kidneys
    if not unnamed:
        remedy = f"Name the kidneys 'right kidney' and 'left kidney'{_format_kidney_values_hint(segments)}."
        raise InputError(f"{name}: it names no kidney, only {_format_titles(segments)}. {remedy}")
    if len(unnamed) > 2:
        remedy = "Specify the kidneys with --kidney-values RIGHT,LEFT, followed by those of any cysts."
        raise InputError(f"{name}: it holds {len(unnamed)} label values ({_format_titles(unnamed)}). {remedy}")
    return unnamed


def _reject_duplicate_kidneys(kidneys: list[Segment], label_name: str) -> None:
    """Raise InputError if two segments are different versions of one kidney, such as from two readers or drafts.

    Their union would be larger than either version.
    """
    whole_kidneys = [segment for segment in kidneys if segment.side and not segment.is_tissue]
    for first, second in (pair for pair in combinations(whole_kidneys, 2) if pair[0].side == pair[1].side):
        first_keys, second_keys = first.get_voxel_keys(), second.get_voxel_keys()
        overlap_count = len(np.intersect1d(first_keys, second_keys, assume_unique=True))
        if DUPLICATE_OVERLAP_FRACTION < overlap_count / max(len(first_keys), len(second_keys)) < 1:
            remedy = f"Remove one{_format_kidney_values_hint(kidneys)}."
            raise InputError(f"{label_name}: {first.title} and {second.title} are two versions of one kidney. {remedy}")


def _format_kidney_values_hint(segments: list[Segment]) -> str:
    named_segments = [segment for segment in segments if segment.value is not None and segment.name]
    hints = ", ".join(f"{segment.value} for {segment.title}" for segment in named_segments)
    has_distinct_values = len({segment.value for segment in segments}) == len(segments)
    return f", or pick the kidneys with --kidney-values ({hints})" if hints and has_distinct_values else ""


def _merge_cysts(cysts: list[Segment], mask: Image) -> Image:
    """Add to `mask`, in place, each cluster of cysts within `CYST_WALL_MM` of a kidney. Return the substructure map."""
    cyst_mask = np.zeros_like(mask.voxels, bool)
    for cyst in cysts:
        cyst_mask[cyst.box] |= cyst.inside
    radius_voxels = np.ceil(CYST_WALL_MM / mask.grid.spacing_mm).astype(int)
    box = find_bounding_box(cyst_mask, radius_voxels)
    region, (components, component_count) = mask.voxels[box], ndimage.label(cyst_mask[box], FULL_CONNECTIVITY)
    contact_counts = np.zeros((len(SIDE_NAMES) + 1, component_count + 1))
    for side in SIDE_NAMES:
        is_near_kidney = ndimage.maximum_filter(region == side, 2 * radius_voxels + 1)
        contact_counts[side] = np.bincount(components[is_near_kidney], minlength=component_count + 1)
    np.copyto(region, contact_counts.argmax(axis=0).astype(np.uint8)[components], where=cyst_mask[box] & (region == 0))
    parts = (mask.voxels > 0) * np.uint8(Part.PARENCHYMA)
    parts[box][cyst_mask[box] & (region > 0)] = Part.CYST
    return mask.replace_voxels(parts)


def _measure_embedded_volume_ml(segment: Segment, mask: Image) -> float:
    """Return the total volume of the connected components of `segment` that are embedded in a kidney."""
    box, segment_mask = pad_mask(segment.inside, segment.box, 1, mask.grid)
    if not mask.voxels[box].any():
        return 0.0
    neighbourhood_box = find_bounding_box(mask.voxels[box], np.ceil(NEIGHBOURHOOD_MM / mask.grid.spacing_mm))
    kidney = mask.voxels[box][neighbourhood_box] > 0
    components, component_count = ndimage.label(segment_mask[neighbourhood_box] & ~kidney, FULL_CONNECTIVITY)
    surface_labels = components * ~ndimage.binary_erosion(components)
    voxel_counts, surface_counts, contact_counts = (
        np.bincount(labels.ravel(), minlength=component_count + 1)[1:]
        for labels in (components, surface_labels, surface_labels[ndimage.binary_dilation(kidney)])
    )
    is_embedded = contact_counts >= MIN_EMBEDDED_CONTACT_FRACTION * surface_counts
    return float(voxel_counts[is_embedded].sum() * mask.grid.voxel_volume_ml)


def _format_titles(segments: list[Segment]) -> str:
    return ", ".join(dict.fromkeys(segment.title for segment in segments))
