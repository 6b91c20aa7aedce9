"""Apply 3D Slicer's scribbles to one kidney: outlines guide the model; strokes and manual edits correct its mask."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from cachetools import LRUCache

from renalkit.editing.region_growing import apply_stroke
from renalkit.editing.scribble_parsing import parse_scribbles
from renalkit.editing.side_inference import infer_side
from renalkit.imaging.geometry import find_bounding_box
from renalkit.imaging.grid_alignment import align_to_grid
from renalkit.imaging.image import Image
from renalkit.imaging.io.reader import read_image
from renalkit.imaging.outline_extraction import MAX_GAP_MM
from renalkit.imaging.segment_names import parse_side
from renalkit.imaging.slice_outline import SliceOutline
from renalkit.pipeline.guidance import Guidance
from renalkit.pipeline.model_base import Model
from renalkit.pipeline.scan_loading import compute_scan_fingerprint
from renalkit.pipeline.segmentation import Segmentation
from renalkit.utils.errors import InputError

FOREGROUND = "foreground_scribbles"  # Slicer's segment for strokes that add voxels.
BACKGROUND = "background_scribbles"  # Slicer's segment for strokes that remove voxels.
MAX_DRAWING_THICKNESS_MM = 16.0  # A thicker segment is a previous result, not a drawing on one slice. Heuristic.
CACHED_SCAN_COUNT = 2  # Each scan has one cache entry per kidney.


class ScribbleHandler:
    """Applies scribbles. Slicer sends the current segment; its difference from the last prediction is a manual edit."""

    def __init__(self) -> None:
        self._prediction_cache: LRUCache = LRUCache(2 * CACHED_SCAN_COUNT)

    def cache_segmentation(self, prediction: Segmentation, outline_key: bytes = b"") -> None:
        """Cache `prediction` for each of its kidneys. `outline_key` identifies the outlines it was predicted from."""
        fingerprint = compute_scan_fingerprint(prediction.scan)
        for side in prediction.confidence:
            self._prediction_cache[fingerprint, side] = (prediction, outline_key)

    def apply_scribbles(
        self, model: Model, scan: Image, label_path: Path, segment_values: dict[str, int], selected_name: str
    ) -> Segmentation:
        """Return the segmentation of the selected kidney after applying its outlines, manual edits and strokes.

        Args:
            model: Model that segments the kidney.
            scan: Image that the scribbles were drawn on.
            label_path: 3D label map of the selected segment and the foreground and background scribbles.
            segment_values: Label value of each segment, by name.
            selected_name: Name of the segment that is selected in Slicer.
        """
        label = read_image(label_path)
        if label.frames > 1 or not label.voxels.any():
            raise InputError("The scribbles are empty, or not one label map. Outline the kidney on its middle slice.")
        label = Image(align_to_grid(label, scan), scan.affine, name="the scribbles")
        label = label.crop(box := find_bounding_box(label.voxels, 1))
        names = selected_name, FOREGROUND, BACKGROUND
        segment, foreground, background = (label.voxels == segment_values.get(name, -1) for name in names)
        segment_size_mm = segment[find_bounding_box(segment)].shape * scan.grid.spacing_mm if segment.any() else 0
        if np.min(segment_size_mm) <= MAX_DRAWING_THICKNESS_MM:
            segment, foreground = np.zeros_like(segment), foreground | segment
        # The segment's name may be wrong, so the segment is checked by its position too, as part of the drawing.
        side = infer_side(label.replace_voxels(segment | foreground), scan, parse_side(selected_name), is_outline=True)
        outlines, strokes = parse_scribbles(label.replace_voxels(foreground), segment)
        previous, prediction = self._get_predictions(model, scan, side, outlines, is_edited=bool(segment.any()))
        predicted_mask = prediction.mask.voxels == side
        if not (predicted_mask.any() or segment.any() or outlines):
            remedy = f"Paint round the kidney on one slice, with no gap over {MAX_GAP_MM:g} mm."
            raise InputError(f"No outline was found. {remedy}")

        def pad_to_scan(voxels: np.ndarray) -> np.ndarray:
            padded = np.zeros_like(predicted_mask)
            padded[box] = voxels
            return padded

        mask = predicted_mask.copy()
        if segment.any():
            # Scribbles overwrite the segment in Slicer's label map, so the predicted mask is retained under them.
            submitted_mask, is_scribbled = pad_to_scan(segment), pad_to_scan(foreground | background)
            np.copyto(mask, submitted_mask, where=(submitted_mask != (previous.mask.voxels == side)) & ~is_scribbled)
        mask = apply_stroke(prediction.scan, mask, pad_to_scan(strokes), predicted_mask, adding=True)
        mask = apply_stroke(prediction.scan, mask, pad_to_scan(background), predicted_mask, adding=False)
        note = None if np.array_equal(mask, predicted_mask) else "The model's mask was corrected by hand."
        confidence = {side: prediction.confidence.get(side, 0.0)}
        flags = tuple(flag for flag in prediction.flags if flag.side == side)
        return replace(prediction.replace_mask(mask * np.uint8(side), note), confidence=confidence, flags=flags)

    def _get_predictions(
        self, model: Model, scan: Image, side: int, outlines: list[SliceOutline], *, is_edited: bool
    ) -> tuple[Segmentation, Segmentation]:
        """Return the prediction that the segment was edited from, and the prediction for the current `outlines`."""
        outline_key = b"".join(outline.points_mm.tobytes() for outline in outlines)
        previous, previous_outline_key = self._prediction_cache.get((compute_scan_fingerprint(scan), side), (None, b""))
        if previous is None and (is_edited or not outlines):
            previous = model.segment(scan)
        is_current = previous is not None and outline_key == previous_outline_key and previous.card == model.card
        prediction = previous if is_current or not outlines else model.segment(scan, Guidance({side: outlines}))
        self.cache_segmentation(prediction, outline_key if outlines else previous_outline_key)
        return previous or prediction, prediction
