"""The review page's tools: each turns a request into an edited segmentation."""

from collections.abc import Callable
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from renalkit.editing.interpolation import interpolate_edits
from renalkit.editing.rasterization import SliceAnnotation
from renalkit.imaging.geometry import SIDE_NAMES, find_bounding_box
from renalkit.imaging.image import Image
from renalkit.imaging.substructures import MAX_PROPAGATION_DISTANCE_MM
from renalkit.pipeline.case_derivation import LoadedScan
from renalkit.pipeline.case_directory import CaseDirectory
from renalkit.pipeline.case_state import Step
from renalkit.pipeline.history import OutlineRecord
from renalkit.pipeline.model_base import Model
from renalkit.pipeline.provenance import SIDE_BY_NAME
from renalkit.pipeline.segmentation import Segmentation
from renalkit.server.review import edit_operations
from renalkit.server.review.request_schema import Action, UnconfirmedError
from renalkit.utils.errors import InputError

OutlineModelLoader = Callable[[], tuple[Model, dict[int, Image] | None]]


class Edit(NamedTuple):
    """A tool's result. `drawn_slice` is the patient axis and the index of an edit that changed only that slice."""

    segmentation: Segmentation
    outlines: list[OutlineRecord]
    structure: str = "kidney"
    side: int | None = None
    drawn_slice: tuple[int, int] | None = None


def list_structures(segmentation: Segmentation) -> list[str]:
    """Return the structures that a reader can edit in `segmentation`."""
    if segmentation.scan.frames > 1:
        return ["kidney", "pelvis", "aorta"]
    return ["kidney", *(("cyst", "mass") if segmentation.volume_of == "whole_kidney" else ()), "pelvis", "liver"]


def apply_tool(
    request: Action, directory: CaseDirectory, loaded: LoadedScan, load_outline_model: OutlineModelLoader
) -> Edit:
    """Apply a tool to a case's current mask.

    Args:
        request: The tool and what was drawn with it.
        directory: The case's locked directory.
        loaded: Its scan.
        load_outline_model: Returns the model that segments from outlines, and its localisation of the kidneys.

    Raises:
        UnconfirmedError: If an outline would replace a kidney that a person drew or edited.
        InputError: If the tool cannot be applied.
    """
    step, segmentation, tool = (
        directory.state.step,
        loaded.derive_segmentation(directory, validate=False),
        request.action,
    )
    if tool == "islands":
        return Edit(edit_operations.remove_islands(segmentation), step.snapshot.outlines)
    if tool == "interpolate":
        return _interpolate_last_edits(segmentation, directory)
    if not request.path_mm:
        raise InputError("Nothing was drawn.")
    if tool == "clear":
        return _delete_kidney(segmentation, request, step)
    if tool == "outline":
        return _apply_outline(segmentation, request, step, load_outline_model)
    grid, path_mm = segmentation.scan.to_canonical().grid, np.array(request.path_mm)
    structure = "aorta" if tool == "aorta" else "kidney" if tool in ("add", "remove") else request.structure
    if structure not in list_structures(segmentation):
        raise InputError(
            f"This scan has no {structure} to edit. Choose among {', '.join(list_structures(segmentation))}."
        )
    if structure == "aorta" and tool in ("erase", "cut") and segmentation.aorta is None:
        raise InputError("The detected aortic region cannot be erased. Paint a region, which replaces it.")
    if tool in ("fill", "cut"):
        annotation = SliceAnnotation.from_literal_polygon(grid, request.plane, path_mm)
    else:
        annotation = SliceAnnotation.from_stroke(grid, request.plane, path_mm, request.radius_mm)
    is_sided = structure in edit_operations.SIDED_STRUCTURES
    side = edit_operations.select_side(segmentation, annotation, request) if is_sided else None
    if side and tool in ("add", "remove"):
        segmentation = edit_operations.grow_stroke(segmentation, annotation, side, adding=tool == "add")
        return Edit(segmentation, step.snapshot.outlines, side=side)
    box = annotation.get_box(grid, MAX_PROPAGATION_DISTANCE_MM)
    inside, drawing = edit_operations.extract_structure(segmentation, structure, side, box), annotation.to_voxels(box)
    inside = inside & ~drawing if tool in ("erase", "cut") else inside | drawing
    segmentation = edit_operations.replace_structure(segmentation, structure, side, box, inside)
    drawn_slice = None if structure == "aorta" else (annotation.axis, annotation.index)
    return Edit(segmentation, step.snapshot.outlines, structure, side, drawn_slice)


def _delete_kidney(segmentation: Segmentation, request: Action, step: Step) -> Edit:
    mask = segmentation.mask
    index = np.rint(mask.grid.to_index(request.path_mm[0])).astype(int)
    if not (((index >= 0) & (index < mask.grid.shape)).all() and (side := int(mask.voxels[tuple(index)]))):
        raise InputError("There is no kidney at that point. Click inside the kidney to delete.")
    outlines = [outline for outline in step.snapshot.outlines if outline.side != side]
    return Edit(edit_operations.remove_kidney(segmentation, side), outlines, side=side)


def _apply_outline(segmentation: Segmentation, request: Action, step: Step, load_model: OutlineModelLoader) -> Edit:
    path_mm, plane = np.array(request.path_mm), request.plane
    annotation = SliceAnnotation.from_polygon(segmentation.scan.to_canonical().grid, plane, path_mm)
    side = edit_operations.select_side(segmentation, annotation, request)
    actions = [
        event.action
        for event in step.edits
        if event.side == SIDE_NAMES[side] or event.structure == "pelvis" or event.action == "islands"
    ]
    is_manual = actions[-1] != "outline" if actions else step.origin.source != "model"
    if is_manual and not request.is_confirmed and step.snapshot.digests.get(SIDE_NAMES[side]) != "empty":
        finding = f"The {SIDE_NAMES[side]} kidney was drawn or edited by hand."
        raise UnconfirmedError(f"{finding} An outline replaces all of it with the model's result.")
    # An outline replaces the kidney's previous one on the same slice.
    key = side, plane, annotation.index
    outlines = [outline for outline in step.snapshot.outlines if (outline.side, outline.plane, outline.index) != key]
    # The path is stored unrounded, so that it covers the same pixels whenever it is rasterized.
    outlines.append(OutlineRecord(side=side, plane=plane, index=annotation.index, path_mm=path_mm.tolist()))
    side_outlines = [outline for outline in outlines if outline.side == side]
    return Edit(edit_operations.segment_from_outlines(segmentation, side_outlines, *load_model()), outlines, side=side)


def _interpolate_last_edits(segmentation: Segmentation, directory: CaseDirectory) -> Edit:
    """Interpolate the latest consecutive single-slice edits that share a structure, a side and a plane."""
    step = directory.state.step
    keys = [event.drawn_slice and (event.structure, event.side, event.drawn_slice[0]) for event in step.edits]
    start = len(keys) - len(list(takewhile(lambda key: key and key == keys[-1], reversed(keys))))
    slices = sorted({event.drawn_slice for event in step.edits[start:] if event.drawn_slice})
    if not slices or slices[-1][1] - slices[0][1] < len(slices):
        raise InputError("There is nothing to interpolate. Paint or erase one structure on two slices that are apart.")
    structure, side = step.edits[-1].structure or "kidney", SIDE_BY_NAME.get(step.edits[-1].side or "")
    snapshots = (earlier.snapshot for earlier in reversed(directory.state.steps) if earlier.edits == step.edits[:start])
    earlier = replace(segmentation, **directory.load_layers(next(snapshots, step.origin_snapshot), segmentation.scan))
    axis, indices = slices[0][0], [index for _, index in slices]
    grid, slab = segmentation.scan.to_canonical().grid, [slice(None)] * 3
    slab[axis] = slice(indices[0], indices[-1] + 1)
    before, after = (
        edit_operations.extract_structure(entry, structure, side, tuple(slab)) for entry in (earlier, segmentation)
    )
    if not (before | after).any():
        return Edit(segmentation, step.snapshot.outlines)
    inner_box = list(find_bounding_box(before | after, 2))
    inner_box[axis] = slice(None)
    before, after = (np.moveaxis(mask[tuple(inner_box)], axis, 0) for mask in (before, after))
    inside = interpolate_edits(
        before, after, np.subtract(indices, indices[0]).tolist(), np.delete(grid.spacing_mm, axis)
    )
    box = tuple(slab[axis] if index == axis else extent for index, extent in enumerate(inner_box))
    segmentation = edit_operations.replace_structure(segmentation, structure, side, box, np.moveaxis(inside, 0, axis))
    return Edit(segmentation, step.snapshot.outlines, structure, side)
