"""Alignment of a label to a scan's grid, using their affines."""

from contextlib import suppress
from dataclasses import replace
from itertools import product

import numpy as np
from scipy import ndimage

from renalkit.imaging.geometry import LATTICE_TOLERANCE_VOXELS, find_bounding_box, make_box
from renalkit.imaging.image import Image
from renalkit.utils.errors import InputError

MAX_STACKED_SLICES = 10_000  # Heuristic.
SPACING_RELATIVE_TOLERANCE = 0.01  # Heuristic.


def align_to_grid(label: Image, scan: Image, target: np.ndarray | None = None) -> np.ndarray:
    """Copy the non-zero voxels of `label` onto the grid of `scan`, into `target` if it is not None.

    Any axis order or crop is accepted. A shifted or resampled label raises InputError.
    """
    if scan.viewer_transform is not None:
        # A label saved by 3D Slicer uses the geometry in which Slicer displayed the scan.
        with suppress(InputError):
            viewer_label = replace(label, affine=np.linalg.solve(scan.viewer_transform, label.affine))
            return _copy_to_grid(viewer_label, scan, target)
    return _copy_to_grid(label, scan, target)


def resample_matching_label(label: Image, scan: Image) -> Image | None:
    """Resample a label of a different voxel size to the grid of `scan`, by nearest neighbour.

    Return None unless the label was evidently created on this scan: it has the scan's field of view, or it lies within
    that field of view and its voxels subdivide the scan's.
    """
    if np.allclose(np.sort(label.grid.spacing_mm), np.sort(scan.grid.spacing_mm), rtol=SPACING_RELATIVE_TOLERANCE):
        return None
    tolerance_mm = np.maximum(*(np.abs(image.affine[:3, :3]).sum(axis=1) for image in (label, scan)))
    overhang_mm = (label.grid.get_bounds_mm() - scan.grid.get_bounds_mm()) * [[-1], [1]]
    scan_to_label = label.grid.get_index_map_from(scan.grid)
    voxel_edges = np.column_stack([scan_to_label[:3, :3], (scan_to_label @ [-0.5, -0.5, -0.5, 1])[:3] + 0.5])
    is_subdivision = np.abs(voxel_edges - np.rint(voxel_edges)).max() < LATTICE_TOLERANCE_VOXELS / 10
    matches_field_of_view = ((overhang_mm if is_subdivision else np.abs(overhang_mm)) <= tolerance_mm).all()
    return resample_nearest(label, scan) if matches_field_of_view else None


def stack_planes(planes: list[Image]) -> Image:
    """Stack parallel single-slice images into one volume."""
    slice_indices = np.rint([planes[0].grid.get_index_map_from(plane.grid)[2, 3] for plane in planes]).astype(int)
    first_plane = planes[slice_indices.argmin()]
    if np.ptp(slice_indices) > MAX_STACKED_SLICES:
        raise InputError(f"{first_plane.name}: its planes lie too far apart for their thickness. Export it again.")
    shape = (*first_plane.grid.shape[:2], np.ptp(slice_indices) + 1)
    volume = first_plane.replace_voxels(np.zeros(shape, first_plane.voxels.dtype))
    for plane in planes:
        align_to_grid(plane, volume, volume.voxels)
    return volume


def resample_nearest(label: Image, scan: Image) -> Image:
    """Resample `label` to the grid of `scan` by nearest neighbour, preserving values on thin slices."""
    voxels = np.zeros(scan.grid.shape, label.voxels.dtype, order="F")
    if label.voxels.any():
        source = label.crop(find_bounding_box(label.voxels, 1))
        box = scan.grid.find_covering_box(source.grid)
        region = scan.grid.crop(box)
        index_map = source.grid.get_index_map_from(region).round(6)
        voxels[box] = ndimage.affine_transform(source.voxels, index_map, 0, region.shape, order=0, mode="grid-constant")
        # Restore any value that was lost because its thin slice lies between the scan's slices.
        for value in np.setdiff1d(source.voxels[source.voxels != 0], voxels[box]):
            indices = np.rint(scan.grid.to_index(source.grid.to_world(np.argwhere(source.voxels == value)))).astype(int)
            voxels[tuple(indices[((indices >= 0) & (indices < scan.grid.shape)).all(axis=1)].T)] = value
    return replace(label, voxels=voxels, affine=scan.affine)


def _copy_to_grid(label: Image, scan: Image, target: np.ndarray | None) -> np.ndarray:
    scan_shape = np.array(scan.grid.shape)
    if target is None:
        target = np.zeros_like(scan.voxels[0] if scan.voxels.ndim == 4 else scan.voxels, label.voxels.dtype)
    index_map = scan.grid.get_index_map_from(label.grid)
    rounded_map = np.rint(index_map)
    label_shape = np.array(label.grid.shape)
    steps = rounded_map[:3, :3] * (label_shape > 1)
    is_axis_aligned = (np.abs(steps).sum(axis=0) == (label_shape > 1)).all() and (np.abs(steps).sum(axis=1) <= 1).all()
    corners = np.array([[*corner, 1] for corner in product(*[(0, size - 1) for size in label_shape])]).T
    if not is_axis_aligned or np.abs((index_map - rounded_map)[:3, :3] @ corners[:3]).max() > LATTICE_TOLERANCE_VOXELS:
        spacings = f"{label.grid.format_spacing()} mm versus {scan.grid.format_spacing()} mm"
        raise _make_mismatch_error(label, scan, f"voxels of {spacings}, or a different rotation")
    low, high = (rounded_map @ corners)[:3].min(axis=1), (rounded_map @ corners)[:3].max(axis=1)
    is_shifted_copy = (high - low + 1 == scan_shape).all() and low.any()
    shift_voxels = (index_map - rounded_map)[:3, 3]
    if is_shifted_copy or np.abs(shift_voxels).max() > LATTICE_TOLERANCE_VOXELS:
        shift_mm = np.linalg.norm(scan.affine[:3, :3] @ (shift_voxels + (low if is_shifted_copy else 0)))
        raise _make_mismatch_error(label, scan, f"its origin is {shift_mm:.1f} mm off")
    if not label.voxels.any():
        return target

    box = find_bounding_box(label.voxels)
    box_corners = rounded_map[:3] @ [*((axis_slice.start, axis_slice.stop - 1) for axis_slice in box), (1, 1)]
    low, high = box_corners.min(axis=1).astype(int), box_corners.max(axis=1).astype(int)
    if (low < 0).any() or (high >= scan_shape).any():
        raise _make_mismatch_error(label, scan, "some of it lies outside the scan")
    voxels = np.flip(label.voxels[box], tuple(np.flatnonzero(steps.sum(axis=0) < 0)))
    axis_order = np.argsort(np.where(label_shape > 1, np.abs(steps).argmax(axis=0), 3))
    voxels = voxels.transpose(axis_order).reshape(high - low + 1)
    np.copyto(target[make_box(low, high + 1)], voxels, where=voxels != 0)
    return target


def _make_mismatch_error(label: Image, scan: Image, difference: str) -> InputError:
    remedy = "Check that they belong together, and export the label with the scan as its reference."
    return InputError(f"{label.name} is not on the grid of {scan.name}: {difference}. {remedy}")
