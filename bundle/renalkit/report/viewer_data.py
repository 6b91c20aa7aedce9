"""Encode the native voxels around the kidneys for the JavaScript viewer."""

import base64
import io
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from isal import isal_zlib
from nibabel.orientations import io_orientation
from PIL import Image as Picture

from renalkit.imaging.bolus import NEPHROGRAM_S, find_bolus_arrival_s
from renalkit.imaging.geometry import AXIAL, SIDE_COLOURS, SIDE_NAMES, Box, Grid, find_bounding_box
from renalkit.imaging.image import Image
from renalkit.imaging.midline import locate_trunk
from renalkit.imaging.modality import is_hounsfield
from renalkit.imaging.resample import shrink
from renalkit.imaging.substructures import Organ
from renalkit.report.slice_rendering import CT_WINDOW_HU, MAP_COLOURS, PART_COLOURS

CT_RANGE_HU = (-220.0, 480.0)  # the range that is encoded
MAX_SHEET_ROWS = 4096  # of one JPEG sprite sheet; browsers limit the height of a canvas
PART_SHIFT = 2  # bit offset of the part in a packed label byte; the bits below it hold the side
AORTA_BIT = 32
ORGAN_SHIFT = 6
AORTA_COLOUR = (255, 0, 0)
ORGAN_COLOURS = {Organ.LIVER: (200, 110, 70), Organ.SPLEEN: (150, 120, 255), Organ.LIVER_CYST: (255, 200, 170)}
MIN_SLICE_SPACING_RATIO = 1.05  # to the pixel size, for the coarsest axis to be the one that slices were acquired along

# Heuristic values.
MARGIN_MM = 30.0
MIN_MARGIN_SLICES = 3  # along the axial axis
MISSING_KIDNEY_MARGIN_MM = 30.0  # additional, coronal and axial, since that renal bed may be offset from the other
RANGE_HIGH_PERCENTILE = 99.97  # upper end of the encoded range for modalities other than CT
WINDOW_HIGH_PERCENTILE = 99.7  # upper end of their initial display window
FRAME_TIMES_S = (-7, 4, 9, 15, 25, NEPHROGRAM_S, 70, 110, 170, 250, 400, 600)  # displayed, relative to bolus arrival
UNTIMED_FRAME_COUNT = 8  # displayed if the frame times or the bolus arrival are unknown
CANDIDATE_FRAME_COUNT = 5  # for each target time
CANDIDATE_TIME_FRACTION = 0.2  # maximum offset of a candidate frame, relative to the target time
MOTION_SAMPLES_PER_AXIS = 32


@dataclass(frozen=True, eq=False)
class ViewerVolume:
    """The region and frames of a scan that the viewer displays.

    Attributes:
        scan: Volume or time series.
        box: Crop of the canonical grid. Every slice in it is retained.
        downsampling: Integer in-plane downsampling factor.
        frames: Indices of the displayed frames.
    """

    scan: Image
    box: Box
    downsampling: int
    frames: list[int]

    @classmethod
    def from_scan(cls, scan: Image, mask: Image | None, max_voxels: float) -> "ViewerVolume":
        """Select the region around both renal beds, or the whole scan if `mask` is None or empty.

        The downsampling factor reduces the voxel count, summed over frames, to about `max_voxels` or fewer.
        """
        box, frames = _find_renal_box(scan.to_canonical(), mask), _select_frames(scan)
        voxel_count = np.prod(scan.to_canonical().grid.crop(box).shape) * len(frames)
        return cls(scan, box, int(np.ceil(np.sqrt(voxel_count / max_voxels))), frames)

    @cached_property
    def grid(self) -> Grid:
        """The viewer's grid. Its axes point left, posterior and inferior, to match screen columns and rows."""
        placeholder = self.scan.replace_voxels(np.broadcast_to(np.uint8(0), self.scan.grid.shape))
        return self._crop_and_downsample(placeholder, average=False).grid

    def contains(self, mask: Image) -> bool:
        """Return whether all nonzero voxels of `mask` are inside `box`."""
        voxels = mask.to_canonical().voxels
        return np.count_nonzero(voxels[self.box]) == np.count_nonzero(voxels)

    def encode_slices(self, quality: int) -> dict[str, Any]:
        """Return the slices as 8-bit JPEG sprite sheets at `quality`, with their geometry and display metadata.

        MRI intensities are square-root encoded, which preserves contrast between dark tissues.
        """
        scan, frames = self.scan, self.scan.voxels if self.scan.voxels.ndim == 4 else self.scan.voxels[None]
        volumes = [self._crop_and_downsample(scan.replace_voxels(frames[index])) for index in self.frames]
        times_s, initial_frame = _get_times_since_bolus_s(scan), len(volumes) // 2
        if times_s is not None:
            initial_frame = int(np.abs(times_s[self.frames] - NEPHROGRAM_S).argmin())
        if is_hounsfield(scan):
            (low, high), power, window = CT_RANGE_HU, 1, CT_WINDOW_HU
        else:
            samples = np.stack([volume.voxels[::3, ::3, ::3] for volume in volumes])
            low, power = float(samples.min()), 2
            high = max(float(np.percentile(samples, RANGE_HIGH_PERCENTILE, axis=(1, 2, 3)).max()), low + 1e-6)
            window_high = float(np.percentile(samples[initial_frame], WINDOW_HIGH_PERCENTILE))
            window = (low, max(window_high, low + (high - low) / 100))
        frame_rows = [self._flatten_to_rows(_quantise_to_uint8(volume.voxels, low, high, power)) for volume in volumes]
        index_map = scan.grid.get_index_map_from(self.grid)
        return {
            "shape": self.grid.shape,
            "affine": self.grid.affine.tolist(),
            "order": self._axis_order,
            "numbers": [
                {"first": index_map[axis, 3] + 1, "step": index_map[axis, viewer_axis], "count": scan.grid.shape[axis]}
                for viewer_axis, axis in enumerate(np.abs(index_map[:3, :3]).argmax(axis=0))
            ],
            "frames": [
                {"number": index + 1, "since_s": None if times_s is None else times_s[index]} for index in self.frames
            ],
            "first_frame": initial_frame,
            "values": (low + (high - low) * np.linspace(0, 1, 256) ** power).tolist(),
            "window": window,
            "unit": "HU" if power == 1 else "",
            "downsampling": self.downsampling,
            "sheets": [
                encode_jpeg(Picture.fromarray(rows[start_row : start_row + MAX_SHEET_ROWS]), quality=quality)
                for rows in frame_rows
                for start_row in range(0, len(rows), MAX_SHEET_ROWS)
            ],
            "colours": {
                "sides": SIDE_COLOURS,
                "parts": PART_COLOURS,
                "organs": ORGAN_COLOURS,
                "aorta": AORTA_COLOUR,
                "map": MAP_COLOURS.tolist(),
            },
        }

    def encode_labels(
        self, mask: Image, parts: Image | None, organs: Image | None, aorta_mm: np.ndarray | None
    ) -> dict[str, Any]:
        """Return `labels`, with one packed byte per voxel of `grid`, deflated and base64-encoded, and their `legend`.

        Args:
            mask: Side labels (1 right, 2 left) on the scan's grid.
            parts: `Part` labels on the scan's grid, or None.
            organs: `Organ` labels on the scan's grid, or None.
            aorta_mm: World coordinates of the aortic voxels, (n, 3), or None.
        """
        packed_labels = self._crop_and_downsample(mask, average=False).voxels.copy("K")
        legend = [(f"{name.title()} kidney", SIDE_COLOURS[side]) for side, name in SIDE_NAMES.items()]
        layers: list[tuple[Image | None, int, dict]] = [
            (parts, PART_SHIFT, PART_COLOURS),
            (organs, ORGAN_SHIFT, ORGAN_COLOURS),
        ]
        for layer, shift, colours in layers:
            if layer is not None:
                values = self._crop_and_downsample(layer, average=False).voxels.copy("K")
                legend += [
                    (value.name.replace("_", " ").capitalize(), colour)
                    for value, colour in colours.items()
                    if (values == np.uint8(value)).any()
                ]
                packed_labels |= values * np.uint8(1 << shift)
        if aorta_mm is not None:
            indices = np.rint(self.grid.to_index(aorta_mm)).astype(int)
            packed_labels[tuple(indices[((indices >= 0) & (indices < packed_labels.shape)).all(axis=1)].T)] |= AORTA_BIT
            legend.append(("Aortic region", AORTA_COLOUR))
        return {"labels": _encode_deflate(self._flatten_to_rows(packed_labels)), "legend": legend}

    def encode_overlay(self, overlay: Image) -> str:
        """Encode `overlay` values from 0 to 1 as bytes from 1 to 255. NaN is encoded as 0, which is not drawn."""
        values = self._crop_and_downsample(overlay, average=False).voxels
        return _encode_deflate(self._flatten_to_rows(np.nan_to_num(1 + 254 * values.clip(0, 1)).astype(np.uint8)))

    @cached_property
    def _axis_order(self) -> list[int]:
        """The axes in memory order, outermost first. The outermost is the scan's slice axis."""
        slice_axis = find_acquired_plane(self.scan)
        return [slice_axis, *(axis for axis in (2, 1, 0) if axis != slice_axis)]

    def _crop_and_downsample(self, image: Image, *, average: bool = True) -> Image:
        """Return `image` on the viewer's grid, by block averaging if `average` and by subsampling otherwise."""
        image = image.to_canonical().crop(self.box).crop((slice(None, None, -1),) * 3)
        factors = np.minimum(np.where(np.arange(3) == self._axis_order[0], 1, self.downsampling), image.grid.shape)
        if average:
            return shrink(image, factors * image.grid.spacing_mm)
        stops = np.array(image.grid.shape) // factors * factors
        subsampled = image.crop(tuple(map(slice, ((factors - 1) // 2).tolist(), stops.tolist(), factors.tolist())))
        affine = subsampled.affine.copy()
        affine[:3, 3] = image.grid.to_world((factors - 1) / 2)
        return Image(subsampled.voxels, affine)

    def _flatten_to_rows(self, volume: np.ndarray) -> np.ndarray:
        """Return `volume` as a 2D array with its slices stacked vertically."""
        transposed = np.ascontiguousarray(volume.transpose(self._axis_order))
        return transposed.reshape(-1, transposed.shape[-1])


def find_acquired_plane(scan: Image) -> int:
    """Return the patient axis normal to the acquired slices: the coarsest, or the file's last if they are isotropic."""
    spacing_mm = scan.grid.spacing_mm
    is_anisotropic = spacing_mm.max() > MIN_SLICE_SPACING_RATIO * np.median(spacing_mm)
    return int(io_orientation(scan.affine)[spacing_mm.argmax() if is_anisotropic else -1, 0])


def _find_renal_box(scan: Image, mask: Image | None) -> Box:
    """Return the box of `scan` that covers both renal beds, or the whole scan if `mask` is None or empty.

    If one kidney is missing, the box is mirrored about the midline, or spans the scan's width if that is unknown.
    """
    if mask is None or not mask.voxels.any():
        return tuple(slice(0, size) for size in scan.grid.shape)
    cropped_mask = mask.crop(find_bounding_box(mask.voxels))
    bounds_mm = cropped_mask.grid.get_bounds_mm() + np.array([[-MARGIN_MM], [MARGIN_MM]])
    if not all((cropped_mask.voxels == side).any() for side in SIDE_NAMES):
        bounds_mm[:, 1:] += np.array([[-MISSING_KIDNEY_MARGIN_MM], [MISSING_KIDNEY_MARGIN_MM]])
        midline_mm = locate_trunk(scan).midline_mm
        x_extent_mm = scan.grid.get_bounds_mm()[:, 0] if midline_mm is None else 2 * midline_mm - bounds_mm[:, 0]
        bounds_mm[:, 0] = min(bounds_mm[0, 0], *x_extent_mm), max(bounds_mm[1, 0], *x_extent_mm)
    bounds_mm[:, AXIAL] += np.array([-1, 1]) * max(MIN_MARGIN_SLICES * scan.grid.spacing_mm[AXIAL] - MARGIN_MM, 0)
    return scan.grid.find_covering_box(Grid.from_box(bounds_mm.mean(axis=0), np.ptp(bounds_mm, axis=0), (1, 1, 1)))


def _get_times_since_bolus_s(scan: Image) -> np.ndarray | None:
    """Return the frame times relative to bolus arrival, or None if they are unknown or `scan` has one frame."""
    if scan.frames == 1 or scan.frame_times_s is None or (arrival_s := find_bolus_arrival_s(scan)) is None:
        return None
    return scan.frame_times_s - arrival_s


def _select_frames(scan: Image) -> list[int]:
    if (times_s := _get_times_since_bolus_s(scan)) is None:
        return np.unique(np.linspace(0, scan.frames - 1, UNTIMED_FRAME_COUNT).round().astype(int)).tolist()
    return sorted({*(_select_low_motion_frame(scan, times_s, target_s) for target_s in FRAME_TIMES_S), scan.frames - 1})


def _select_low_motion_frame(series: Image, times_s: np.ndarray, target_s: float) -> int:
    """Return the index of the frame near `target_s` with the smallest L1 distance to the candidates' median.

    The mask corresponds to the kidneys at rest, so the frame with the least motion matches it best.
    """
    candidates = np.argsort(np.abs(times_s - target_s))[:CANDIDATE_FRAME_COUNT]
    close_count = (np.abs(times_s[candidates] - target_s) < CANDIDATE_TIME_FRACTION * target_s).sum()
    candidates = candidates[: max(close_count, 1)]
    strides = [size // MOTION_SAMPLES_PER_AXIS + 1 for size in series.grid.shape]
    subsampled = series.crop(tuple(slice(None, None, stride) for stride in strides))
    samples = subsampled.voxels[candidates].reshape(len(candidates), -1).astype(np.float32)
    return int(candidates[np.abs(samples - np.median(samples, axis=0)).sum(axis=1).argmin()])


def _quantise_to_uint8(voxels: np.ndarray, low: float, high: float, power: int) -> np.ndarray:
    """Return `255 * ((voxels - low) / (high - low)) ** (1 / power)`, clipped, as uint8. `power` is 1 or 2."""
    scaled = np.subtract(voxels, np.float32(low), dtype=np.float32)
    scaled *= np.float32(255**power / (high - low))
    np.clip(scaled, 0, 255**power, out=scaled)
    return np.rint(np.sqrt(scaled, out=scaled) if power == 2 else scaled, out=scaled).astype(np.uint8)


def encode_jpeg(image: Picture.Image, **options: Any) -> str:
    """Return `image` as a base64-encoded JPEG, saved with Pillow's `options`."""
    image.save(buffer := io.BytesIO(), "JPEG", **options)
    return base64.b64encode(buffer.getvalue()).decode()


def _encode_deflate(rows: np.ndarray) -> str:
    return base64.b64encode(isal_zlib.compress(rows.data, 1)).decode()
