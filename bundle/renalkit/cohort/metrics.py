"""Agreement metrics between a mask and its reference label, on the scan's grid."""

from typing import Any

import numpy as np
from scipy.spatial import KDTree

from renalkit.cohort.data_list import Case
from renalkit.cohort.loading import compute_scan_digest, load_case_organs, load_case_parts
from renalkit.imaging.geometry import SIDE_NAMES, find_bounding_box
from renalkit.imaging.image import Image
from renalkit.imaging.morphology import extract_surface
from renalkit.imaging.overlap import compute_dice_from_sizes, compute_mask_dice
from renalkit.imaging.substructures import STORED_PARTS, Organ, Part, assign_pelves
from renalkit.pipeline.segmentation import Segmentation

SCORED_PARTS = {f"{part.name.lower()}_dice": part for part in STORED_PARTS if part != Part.PARENCHYMA}
SCORED_ORGANS = {
    "liver_dice": [Organ.LIVER, Organ.LIVER_CYST],
    "spleen_dice": [Organ.SPLEEN],
    "liver_cyst_dice": [Organ.LIVER_CYST],
}
METRICS = ("dice", "precision", "recall", "hausdorff95_mm", "volume_error_ml", "volume_error_percent")
SCORE_COLUMNS = ["case", "subject", "side", "group", "seen_in_training", *METRICS, "volume_ml", "label_ml"]
SCORE_COLUMNS += ["confidence", *SCORED_PARTS, *SCORED_ORGANS]
SUMMARY_COLUMNS = ["group", "metric", "kidneys", "mean", "sd", "median", "min", "max"]
TRAINING_GROUP = "seen in training"


def compute_overlap_scores(mask: Image, label: Image, side: int) -> dict[str, Any] | None:
    """Return overlap, surface distance and volume metrics for `side`, or None if neither image contains it.

    A false-negative or false-positive kidney has a Dice score of 0.
    """
    predicted, reference = mask.voxels == side, label.voxels == side
    if not (union := predicted | reference).any():
        return None
    box = find_bounding_box(union, 1)
    predicted, reference, grid = predicted[box], reference[box], mask.grid
    regions = predicted & reference, predicted, reference
    intersection_ml, predicted_ml, reference_ml = (int(region.sum()) * grid.voxel_volume_ml for region in regions)
    hausdorff_mm = mean_surface_mm = None
    if predicted_ml and reference_ml:
        surfaces_mm = [grid.to_world(np.argwhere(extract_surface(region))) for region in (predicted, reference)]
        distances_mm = [KDTree(target).query(points)[0] for target, points in (surfaces_mm, surfaces_mm[::-1])]
        hausdorff_mm = float(max(np.percentile(directed_mm, 95) for directed_mm in distances_mm))
        mean_surface_mm = float(np.concatenate(distances_mm).mean())
    return {
        "dice": compute_dice_from_sizes(intersection_ml, predicted_ml, reference_ml),
        "precision": intersection_ml / predicted_ml if predicted_ml else None,
        "recall": intersection_ml / reference_ml if reference_ml else None,
        "hausdorff95_mm": hausdorff_mm,
        "mean_surface_mm": mean_surface_mm,
        "volume_error_ml": predicted_ml - reference_ml,
        "volume_error_percent": 100 * (predicted_ml / reference_ml - 1) if reference_ml else None,
        "volume_ml": predicted_ml,
        "label_ml": reference_ml,
    }


def extract_part_label(mask: Image, parts: Image, part: Part) -> Image:
    """Return an image that holds the side value in the voxels of `part`, and 0 elsewhere."""
    return mask.replace_voxels(assign_pelves(mask, parts.voxels) * (parts.voxels == part))


def score_case(case: Case, segmentation: Segmentation, label: Image) -> list[dict[str, Any]]:
    """Return one row of metrics for each kidney in `segmentation` or in its reference `label`.

    A part is scored if the case's `parts` label marks it and the model predicts parts of its kind. The case's
    first row also has the score of each organ that its `organs` label marks.
    """
    mask, parts, label_parts = segmentation.mask, segmentation.parts, load_case_parts(case, label)
    is_seen = segmentation.card is not None and compute_scan_digest(case) in segmentation.card.training_digests
    rows = []
    has_compartments, has_lesions = parts is not None and Part.CORTEX in parts.voxels, segmentation.has_lesion_labels
    marked_parts = {name: part for name, part in SCORED_PARTS.items() if parts and part in label_parts.voxels}
    for side, side_name in SIDE_NAMES.items():
        if scores := compute_overlap_scores(mask, label, side):
            row: dict[str, Any] = {"case": case.name, "subject": case.subject, "side": side_name}
            row |= {"group": case.groups.get(side), "seen_in_training": "yes" if is_seen else "no"}
            row["confidence"] = segmentation.confidence.get(side)
            for name, part in marked_parts.items():
                is_predicted = {Part.CYST: side in segmentation.cyst_labelled_sides, Part.MASS: has_lesions}
                if parts and is_predicted.get(part, has_compartments or (has_lesions and part == Part.PELVIS)):
                    predicted = extract_part_label(mask, parts, part).voxels == side
                    reference = extract_part_label(label, label_parts, part).voxels == side
                    scores[name] = compute_mask_dice(predicted, reference) if (predicted | reference).any() else None
            rows.append(row | scores)
    if rows and segmentation.organs and case.organs:
        label_organs = load_case_organs(case, label).voxels
        for name, values in SCORED_ORGANS.items():
            if (reference := np.isin(label_organs, values)).any():
                rows[0][name] = compute_mask_dice(np.isin(segmentation.organs.voxels, values), reference)
    return rows


def summarise_scores(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return summary statistics over all kidneys, each side and each group.

    Scans that the model was trained on are excluded from those, and are summarised under `TRAINING_GROUP`.
    """
    groups: dict[str, list[dict[str, Any]]] = {"all": [], "right": [], "left": []}
    for row in rows:
        is_seen = row["seen_in_training"] == "yes"
        for group in {TRAINING_GROUP} if is_seen else {"all", row["side"], row["group"] or "all"}:
            groups.setdefault(group, []).append(row)
    summary = []
    for group, members in groups.items():
        names = (*METRICS, *SCORED_PARTS, *SCORED_ORGANS)
        columns = {name: [row[name] for row in members if row.get(name) is not None] for name in names}
        columns["absolute_volume_error_percent"] = list(map(abs, columns["volume_error_percent"]))
        for metric, values in columns.items():
            if values:
                statistics = {name: float(getattr(np, name)(values)) for name in ("mean", "median", "min", "max")}
                sd = float(np.std(values, ddof=1)) if len(values) > 1 else None
                summary.append({"group": group, "metric": metric, "kidneys": len(values), "sd": sd} | statistics)
    return summary
