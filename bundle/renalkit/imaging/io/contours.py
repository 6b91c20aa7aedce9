"""Reading and rasterization of closed contours from DICOM RT structure sets and 3D Slicer markups."""

import re
from collections import defaultdict
from pathlib import Path

import numpy as np

from renalkit.imaging.geometry import LPS_TO_RAS
from renalkit.imaging.image import Image
from renalkit.utils.errors import InputError, translate_read_errors
from renalkit.utils.text_io import read_json

MARKUPS_SUFFIX = ".mrk.json"
DEFAULT_CURVE_NAME_PATTERN = re.compile(r"(CC|C|MarkupsClosedCurve)(_\d+)?")  # As 3D Slicer assigns them.
POINTS_PER_SPAN = 10  # Spline samples between two control points. Heuristic.
COPLANAR_TOLERANCE_SLICES = 0.05  # Heuristic.
PIXEL_CENTRE_TOLERANCE = 0.11  # In pixels. Covers coordinates rounded to 0.1 mm at a pixel size of 0.5 mm.

# One (number, name, contours) tuple per structure. Each contour is (points, 3), in RAS millimetres.
Contours = list[tuple[int, str, list[np.ndarray]]]


def read_structure_set(path: Path, scan: Image) -> Contours | None:
    """Read the closed contours of an RT structure set. Return None if the DICOM file's Modality is not RTSTRUCT."""
    import pydicom

    with translate_read_errors(path, "an RT structure set"):
        dataset = pydicom.dcmread(path, stop_before_pixels=True, force=True)
        if dataset.get("Modality") != "RTSTRUCT":
            return None
        reference_uids = {roi.get("ReferencedFrameOfReferenceUID") for roi in dataset.StructureSetROISequence}
        if any(reference_uids) and scan.frame_of_reference and scan.frame_of_reference not in reference_uids:
            remedy = "Pass the scan that it references."
            raise InputError(f"{path}: it was drawn on another study than {scan.name}. {remedy}")
        names = {roi.ROINumber: str(roi.get("ROIName") or "") for roi in dataset.StructureSetROISequence}
        structures = []
        for roi in dataset.ROIContourSequence:
            closed = [item for item in roi.get("ContourSequence", []) if item.ContourGeometricType.startswith("CLOSED")]
            contours = [np.array(item.ContourData, float).reshape(-1, 3) @ LPS_TO_RAS[:3, :3] for item in closed]
            structures.append((int(roi.ReferencedROINumber), names[roi.ReferencedROINumber], contours))
        return structures


def read_closed_curves(files: list[Path], scan: Image) -> Contours:
    """Read 3D Slicer closed curves, grouped into one structure per name. All unnamed curves form one structure."""
    curves_by_name: dict[str, list[np.ndarray]] = defaultdict(list)
    for name, points_mm in (curve for file in files for curve in _read_markups_file(file, scan)):
        curves_by_name["" if DEFAULT_CURVE_NAME_PATTERN.fullmatch(name) else name].append(points_mm)
    return [(number, name, curves) for number, (name, curves) in enumerate(curves_by_name.items(), start=1)]


def _read_markups_file(path: Path, scan: Image) -> list[tuple[str, np.ndarray]]:
    from scipy.interpolate import CubicSpline

    content, curves = read_json(path), []
    to_scan = np.eye(4) if scan.viewer_transform is None else np.linalg.inv(scan.viewer_transform)
    with translate_read_errors(path, "Slicer's markups"):
        for markup in content["markups"]:
            all_points = markup.get("controlPoints", [])
            control_points = [point for point in all_points if point.get("positionStatus", "defined") == "defined"]
            if markup["type"] != "ClosedCurve" or len(control_points) < 3:
                remedy = "Draw one around each kidney."
                raise InputError(f"{path}: a markup is not a closed curve with at least 3 control points. {remedy}")
            # Slicer stores only the control points, and displays a spline through them.
            closed_points_mm = np.array([point["position"] for point in (*control_points, control_points[0])], float)
            spline = CubicSpline(range(len(closed_points_mm)), closed_points_mm, bc_type="periodic")
            points_mm = spline(np.arange(0, len(control_points), 1 / POINTS_PER_SPAN))
            to_ras = to_scan @ (LPS_TO_RAS if markup.get("coordinateSystem", "LPS") == "LPS" else np.eye(4))
            name = str(markup.get("name") or path.name[: -len(MARKUPS_SUFFIX)])
            curves.append((name, points_mm @ to_ras[:3, :3].T + to_ras[:3, 3]))
    return curves


def rasterize_contours(contours: list[np.ndarray], scan: Image, source: object) -> np.ndarray:
    """Return a boolean mask on the grid of `scan`. A contour nested in a coplanar contour is a hole.

    Args:
        contours: Each is (points, 3), in RAS millimetres.
        scan: The image on whose slices the contours were drawn.
        source: The name of the contours' file, for error messages.
    """
    shape, contours_by_slice = np.array(scan.grid.shape), defaultdict(list)
    for points in map(scan.grid.to_index, contours):
        axis = int((np.ptp(points, axis=0) * scan.grid.spacing_mm).argmin())
        if not ((points > -1).all() and (points < shape).all()) or np.ptp(points[:, axis]) > 1:
            remedy = "Check that they belong together, and draw on the scan's own slices."
            raise InputError(f"{source}: a contour lies outside {scan.name}, or across its slices. {remedy}")
        slice_coordinate = points[:, axis].mean()
        slice_index = int(np.clip(round(slice_coordinate), 0, shape[axis] - 1))
        contours_by_slice[axis, slice_index].append((slice_coordinate - slice_index, np.delete(points, axis, axis=1)))
    mask = np.zeros(scan.grid.shape, bool, order="F")
    for (axis, slice_index), layers in contours_by_slice.items():
        nearest_offset = min((offset for offset, _ in layers), key=abs)
        polygons = [points for offset, points in layers if abs(offset - nearest_offset) < COPLANAR_TOLERANCE_SLICES]
        np.moveaxis(mask, axis, 0)[slice_index] |= rasterize_polygons(polygons, np.delete(shape, axis))
    return mask


def rasterize_polygons(polygons: list[np.ndarray], shape: np.ndarray) -> np.ndarray:
    """Return the 2D mask of pixels whose centres are inside an odd number of `polygons`, or on the path of one.

    A contour traced through the centres of a mask's boundary pixels, around the mask or around a hole in it, therefore
    reproduces that mask.

    Args:
        polygons: Each is (vertices, 2), in pixel indices.
        shape: The mask's two dimensions.
    """
    from skimage.draw import polygon

    interior, on_path = np.zeros((2, *shape), bool)
    for vertices in polygons:
        centres = np.rint(vertices).astype(int)
        if np.abs(vertices - centres).max() < PIXEL_CENTRE_TOLERANCE:
            vertices = centres
            for start, step in zip(centres, np.roll(centres, -1, axis=0) - centres, strict=True):
                pixel_count = max(np.gcd(*step), 1)  # Pixel centres on the edge, excluding its end point.
                path = start + np.outer(np.arange(pixel_count), step // pixel_count)
                on_path[tuple(path[((path >= 0) & (path < shape)).all(axis=1)].T)] = True
        interior[polygon(*vertices.T, interior.shape)] ^= True
    return interior | on_path
