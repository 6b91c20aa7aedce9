"""Another visit of a subject, resampled to a case's viewer so that each kidney is aligned."""

from dataclasses import replace
from typing import Any

import numpy as np

from renalkit.imaging.geometry import LEFT, RIGHT, SIDE_NAMES
from renalkit.imaging.resample import sample_points
from renalkit.pipeline.case_directory import CaseDirectory
from renalkit.pipeline.provenance import load_recorded_scan
from renalkit.pipeline.scan_comparison import compare_scans
from renalkit.report.display_labels import format_growth
from renalkit.report.viewer_data import ViewerVolume
from renalkit.utils.errors import InputError

BLEND_WIDTH_MM = 30.0  # Midway between the kidneys, over which one kidney's alignment changes to the other's.


def encode_aligned_visit(
    directory: CaseDirectory, other: CaseDirectory, volume: ViewerVolume, quality: int
) -> dict[str, Any]:
    """Return the `stack`, `layers` and `caption` of another visit. The alignment is rigid, so growth stays visible.

    Args:
        directory: The displayed case.
        other: The other visit.
        volume: The displayed case's viewer volume.
        quality: JPEG quality.
    """
    report, other_report = directory.report, other.report
    if not (report and other_report and report.kidneys.keys() & other_report.kidneys.keys()):
        raise InputError("These visits have no kidney in common, so they cannot be aligned.")
    if max(report.scan.frames, other_report.scan.frames) > 1:
        raise InputError("A dynamic series cannot be shown beside another visit.")
    is_later = (other_report.patient.date or "") > (report.patient.date or "")
    comparison = compare_scans(*((directory, other) if is_later else (other, directory)))
    points_mm = volume.grid.get_points_mm()
    mapped_mm = {}
    for side, matrix in comparison.rigid_maps.items():
        to_other = (np.array(matrix) if is_later else np.linalg.inv(matrix)).astype(np.float32)
        mapped_mm[side] = np.tensordot(to_other[:3, :3], points_mm, 1) + to_other[:3, 3, None, None, None]
    other_points_mm = mapped_mm[min(mapped_mm)]
    if len(mapped_mm) == len(SIDE_NAMES):
        middle_mm = np.mean([(kidney.centre_mm or [0])[0] for kidney in report.kidneys.values()], dtype=np.float32)
        left_weights = np.clip(0.5 + (middle_mm - points_mm[0]) / BLEND_WIDTH_MM, 0, 1)
        other_points_mm = mapped_mm[RIGHT] + left_weights * (mapped_mm[LEFT] - mapped_mm[RIGHT])
    scan = load_recorded_scan(other.state.inputs, other.path)
    layers = other.load_layers(other.state.step.snapshot, scan)
    aligned = replace(scan, voxels=sample_points(scan, other_points_mm, 1, "constant"), affine=volume.grid.affine)
    aligned_layers = {
        name: aligned.replace_voxels(sample_points(layer, other_points_mm, 0, "grid-constant"))
        for name in ("mask", "parts")
        if (layer := layers.get(name))
    }
    aligned_volume = ViewerVolume.from_scan(aligned, None, aligned.voxels.size)
    caption = f"{other_report.patient.date}: {other_report.total_volume_ml or 0:,.0f} mL"
    visits = {visit.date: visit for visit in report.growth.visits} if report.growth else {}
    if all(entry.patient.date in visits for entry in (report, other_report)) and report.growth:
        caption += f". {format_growth(report.growth)}" + (f" over {len(visits)} visits" if len(visits) > 2 else "")
    return {
        "stack": aligned_volume.encode_slices(quality),
        "layers": aligned_volume.encode_labels(aligned_layers["mask"], aligned_layers.get("parts"), None, None),
        "caption": caption,
    }
