"""Loading of edited or external masks, with the validation that model output does not need."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from renalkit.editing.cyst_labelling import label_added_cysts
from renalkit.imaging.bolus import attach_bolus_arrival, select_nephrogram_frame
from renalkit.imaging.geometry import LEFT, RIGHT, SIDE_NAMES, find_bounding_box
from renalkit.imaging.grid_alignment import align_to_grid
from renalkit.imaging.image import Image
from renalkit.imaging.io.reader import read_image
from renalkit.imaging.labels import read_label
from renalkit.imaging.substructures import Part, fit_parts_to_mask
from renalkit.options.case import Options
from renalkit.pipeline.case_directory import CaseDirectory
from renalkit.pipeline.model_registry import open_default_model
from renalkit.pipeline.result import Result
from renalkit.pipeline.result_files import AORTA_NAME, MASK_FILES, PARTS_NAME
from renalkit.pipeline.scan_loading import load_scan
from renalkit.pipeline.segmentation import Segmentation, require_volume_of
from renalkit.pipeline.series_alignment import align_series
from renalkit.pipeline.snapshots import align_layer
from renalkit.qc.flags import Flag
from renalkit.qc.mask_validation import validate_mask
from renalkit.report.schema import Report
from renalkit.utils.atomic_io import PathLike
from renalkit.utils.errors import InputError

MIN_PREDICTED_FRACTION = 0.3  # of a supplied kidney that the model must find, to label its cysts. Heuristic.
MAX_EXOPHYTIC_FRACTION = 0.1  # of a supplied kidney, for exophytic cysts to count as left out. Heuristic.


def load_external_segmentation(
    image: PathLike | Image,
    mask: PathLike | Image | np.ndarray | Result,
    options: Options,
    volume_of: str | None = None,
    names: dict[int, str] | None = None,
) -> Segmentation:
    """Load a scan and an edited or external mask, and validate the mask.

    Args:
        image: Scan, as a path or an image.
        mask: Kidney mask, as a path, an image, an array or a prior `Result`.
        options: Case options. Only `options.read` is used.
        volume_of: "parenchyma" or "whole_kidney". Defaults to the value in the mask's report, if it has one; otherwise
            to "parenchyma" for a series or a parenchyma-only label, and "whole_kidney" for a single volume.
        names: Segment names, keyed by label value.
    """
    scan = attach_bolus_arrival(load_scan(image, "any", options.read))
    return read_external_mask(scan, mask, options, volume_of, names)


def read_external_mask(
    scan: Image,
    mask: PathLike | Image | np.ndarray | Result,
    options: Options,
    volume_of: str | None = None,
    names: dict[int, str] | None = None,
) -> Segmentation:
    """Read and validate a mask of the loaded `scan`. The arguments are those of `load_external_segmentation`."""
    label = read_label(mask.mask if isinstance(mask, Result) else mask, scan, options.read, names)
    scan = align_series(scan, label.mask)
    # What is known of the result that the mask came from, if any.
    report, prior_parts, aorta = None, None, None
    if isinstance(mask, Result):
        report, prior_parts, aorta = mask.findings, mask.parts, mask.segmentation.aorta
    elif isinstance(mask, str | Path) and Path(mask).name in MASK_FILES:
        directory = CaseDirectory(Path(mask).parent)
        report = directory.report
        if directory.holds_scan(scan):
            with suppress(InputError):
                prior_parts = read_image(directory.path / PARTS_NAME) if label.parts is None else None
            aorta = align_layer(read_image(path), scan) if (path := directory.path / AORTA_NAME).is_file() else None
    default_volume_of = "parenchyma" if scan.frames > 1 or label.is_parenchyma_only else "whole_kidney"
    volume_of = volume_of or (report.volume_of if report else default_volume_of)
    require_volume_of(volume_of)
    kidney_mask, parts, cyst_labelled_sides = replace(label.mask, files=()), label.parts, tuple(SIDE_NAMES)
    if parts is not None and volume_of == "parenchyma":
        kidney_mask, parts = kidney_mask.replace_voxels(kidney_mask.voxels * (parts.voxels != Part.CYST)), None
    elif parts is None and report:
        cyst_labelled_sides = _get_cyst_labelled_sides(report)
        parts = _transfer_parts(prior_parts, kidney_mask, scan, cyst_labelled_sides)
    if parts is None and scan.frames == 1 and volume_of == "whole_kidney" and kidney_mask.voxels.any():
        prediction = open_default_model(scan).segment(scan)
        cyst_labelled_sides = _select_overlapping_sides(prediction, kidney_mask)
        parts = (
            _transfer_parts(prediction.parts, kidney_mask, scan, cyst_labelled_sides) if cyst_labelled_sides else None
        )
    if parts is None and scan.frames > 1 and scan.frame_times_s is not None and volume_of == "parenchyma":
        parts, cyst_labelled_sides = (
            _transfer_parts(open_default_model(scan).segment(scan).parts, kidney_mask, scan),
            (),
        )
    flags = validate_external_mask(scan, kidney_mask, volume_of)
    for segment_name, volume_ml in label.embedded_segments if volume_of == "whole_kidney" else ():
        cause = f"{volume_ml:.0f} mL of {segment_name} lies in or on a kidney, and was left out."
        remedy = "If it is kidney, as a cyst is, add its value to --kidney-values. If not, remove it from the mask."
        flags.append(Flag("left_out", f"{cause} {remedy}"))
    if label.candidate_segments:
        side = LEFT if (kidney_mask.voxels == RIGHT).any() else RIGHT
        cause = f"There is no {SIDE_NAMES[side]} kidney, and {', '.join(label.candidate_segments)} was left out."
        flags.append(Flag("left_out", f"{cause} If that is the kidney, name it '{SIDE_NAMES[side]} kidney'.", side))
    return Segmentation(
        scan,
        kidney_mask,
        str(volume_of),
        flags=tuple(flags),
        notes=kidney_mask.notes,
        inputs=label.mask.files,
        parts=parts,
        cyst_labelled_sides=cyst_labelled_sides if parts else (),
        aorta=aorta,
    )


def _select_overlapping_sides(prediction: Segmentation, mask: Image) -> tuple[int, ...]:
    """Return the sides whose cysts `prediction` labels, in a kidney that is mostly the one in `mask`."""
    box = find_bounding_box(mask.voxels)
    labels, predicted = mask.voxels[box], prediction.mask.voxels[box]
    sides = [side for side in prediction.cyst_labelled_sides if (labels == side).any()]
    return tuple(side for side in sides if (predicted[labels == side] == side).mean() > MIN_PREDICTED_FRACTION)


def _get_cyst_labelled_sides(report: Report) -> tuple[int, ...]:
    side_names = [name for name, kidney in report.kidneys.items() if kidney.cyst_volume_ml is not None]
    return tuple(side for side, name in SIDE_NAMES.items() if name in side_names)


def validate_external_mask(
    scan: Image, mask: Image, volume_of: str, coarse_probabilities: dict[int, Image] | None = None
) -> list[Flag]:
    """Return the quality-control flags for an edited or external mask.

    Args:
        scan: Single volume, or a series, of which the nephrogram frame is used.
        mask: Side labels on the grid of `scan`.
        volume_of: "parenchyma" or "whole_kidney".
        coarse_probabilities: Cached output of `Model.locate`. If None, the bundled abdomen model computes it.
    """
    frame = select_nephrogram_frame(scan)
    if coarse_probabilities is None:
        coarse_probabilities = open_default_model(frame).locate(frame)
    flags = validate_mask(mask, volume_of, frame, coarse_probabilities)
    if scan.frames > 1 or not any(flag.code == "off_kidney" and flag.side in coarse_probabilities for flag in flags):
        return flags
    completed_mask = _add_exophytic_cysts(mask, open_default_model(scan).segment(scan))
    flagged_sides = {flag.side for flag in validate_mask(completed_mask, volume_of, frame, coarse_probabilities)}
    return [flag for flag in flags if flag.code != "off_kidney" or flag.side in flagged_sides]


def _add_exophytic_cysts(mask: Image, prediction: Segmentation) -> Image:
    """Return `mask` with the exophytic cysts that a reader left out, which can be most of what a localiser finds."""
    if prediction.cysts is None:
        return mask
    voxels, is_exophytic = mask.voxels.copy("K"), prediction.cysts.get_exophytic_mask()
    for side in _select_overlapping_sides(prediction, mask):
        if is_exophytic[mask.voxels == side].mean() < MAX_EXOPHYTIC_FRACTION:
            voxels[is_exophytic & (prediction.mask.voxels == side)] = side
    return mask.replace_voxels(voxels)


def _transfer_parts(parts: Image | None, mask: Image, scan: Image, cyst_sides: tuple[int, ...] = ()) -> Image | None:
    """Fit model-predicted `parts` to a manual `mask`. Return None if they are absent or on another grid."""
    with suppress(InputError):
        if parts:
            previous_parts = mask.replace_voxels(align_to_grid(parts, mask))
            parts = fit_parts_to_mask(previous_parts.voxels, mask)
            label_added_cysts(scan, mask, parts, previous_parts, cyst_sides if scan.frames == 1 else ())
        return parts
    return None
