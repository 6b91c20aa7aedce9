"""Acquisition model of CT and structural MRI. The random ranges are heuristic, not fitted to data."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from renalkit.imaging.geometry import AXIAL, CORONAL, Grid
from renalkit.imaging.image import Acquisition, Image
from renalkit.imaging.random_fields import draw_log_uniform, draw_random_field, draw_white_noise
from renalkit.imaging.resample import apply_along_axes
from renalkit.simulate.sampling import make_sampling_matrices
from renalkit.simulate.shading import Contrast
from renalkit.simulate.tissues import Tissue

MIN_KIDNEY_SLICE_FRACTION = 0.4  # that kidney must fill for an MRI rater to label the voxel
AXIAL_CT_PROBABILITY = 0.93
INTERLEAVED_PROBABILITY = 0.4  # that two breath-holds acquire alternate slices, not contiguous blocks
SUPPRESSION_FAILURE_PROBABILITY = 0.35
SUPPRESSION_FAILURE_SCALE_MM = 110
MILD_BIAS_PROBABILITY = 0.8
SLICE_GAIN_PROBABILITY = 0.25
GHOSTING_PROBABILITY = 0.25
MRI_SHARPENING_PROBABILITY = 0.3
TRUNK_CENTRE_MM = (0, 35)  # along x and y, relative to the kidneys
TRUNK_RADII_MM = (165, 110)


@dataclass(frozen=True)
class AcquisitionProtocol:
    axis: int  # the patient axis normal to the slices
    pixel_mm: float
    slice_step_mm: float
    thickness_mm: float
    blur_mm: float  # standard deviation of the in-plane blur


def draw_protocol(is_ct: bool, random: np.random.Generator) -> AcquisitionProtocol:
    if is_ct:
        step_mm = random.choice([1.0, 2.5, random.uniform(3, 6)], p=[0.55, 0.2, 0.25])
        axis, pixel_mm = AXIAL if random.random() < AXIAL_CT_PROBABILITY else CORONAL, random.uniform(0.7, 1.6)
        return AcquisitionProtocol(axis, pixel_mm, step_mm, step_mm * random.uniform(0.5, 1), random.uniform(0, 0.6))
    axis = int(random.choice(3, p=[0.04, 0.6, 0.36]))
    step_mm, pixel_mm = random.uniform(1.5, 9.5 if axis == AXIAL else 7), draw_log_uniform(0.9, 2.7, random)
    thickness_mm, blur_mm = step_mm * random.uniform(0.8, 1.25), pixel_mm * random.uniform(0.15, 0.7)
    return AcquisitionProtocol(axis, pixel_mm, step_mm, thickness_mm, blur_mm)


def apply_breath_holds(
    volumes: list[np.ndarray], grid: Grid, protocol: AcquisitionProtocol, random: np.random.Generator
) -> None:
    """Shift a subset of coronal or sagittal slices along z, in place, to model a second breath-hold.

    Args:
        volumes: The signals and the ground truth, each (x, y, z).
        grid: Their grid.
        protocol: The slice axis and spacing.
        random: Random number generator.
    """
    slices = np.arange(grid.shape[protocol.axis]) * grid.spacing_mm[protocol.axis] // protocol.slice_step_mm
    is_interleaved = random.random() < INTERLEAVED_PROBABILITY
    in_second_hold = slices % 2 == 1 if is_interleaved else slices > random.integers(int(slices[-1]) + 1)
    z_indices = _shift_z_indices(grid, random.normal(0, 2.5 if is_interleaved else 6))
    for volume in volumes:
        planes = np.moveaxis(volume, protocol.axis, 0)
        planes[in_second_hold] = planes[in_second_hold].take(z_indices, axis=-1)


def apply_rater_convention(kidney: np.ndarray, grid: Grid, protocol: AcquisitionProtocol) -> None:
    """Dilate the `kidney` fraction along the slice axis, in place, to include partial volume as an MRI rater does."""
    radius_voxels = (0.5 - MIN_KIDNEY_SLICE_FRACTION) * protocol.thickness_mm / grid.spacing_mm[protocol.axis]
    planes = np.moveaxis(kidney, protocol.axis, 0)
    increase = np.maximum(planes[:-2], planes[2:]) - planes[1:-1]
    planes[1:-1] += np.float32(min(radius_voxels, 1)) * np.maximum(increase, 0, out=increase)


def acquire_scan(
    signals: Image,
    contrast: Contrast,
    protocol: AcquisitionProtocol,
    min_spacing_mm: ArrayLike,
    random: np.random.Generator,
) -> Image:
    """Simulate a scan that covers the bounds of `signals`, with slice profile, bias field, ghosting and noise.

    Args:
        signals: The result of `shade_phantom`.
        contrast: Modality and fat signal.
        protocol: Slice axis and resolution.
        min_spacing_mm: Lower limit of the voxel spacing, scalar or per axis.
        random: Random number generator.
    """
    (water, fat), is_slice_axis = signals.voxels, np.arange(3) == protocol.axis
    step_mm = np.where(is_slice_axis, protocol.slice_step_mm, protocol.pixel_mm).clip(min_spacing_mm)
    width_mm = np.where(is_slice_axis, protocol.thickness_mm, protocol.pixel_mm).clip(min_spacing_mm)
    # An MR slice profile has blurred edges, and resampling blurs them further.
    slice_blur_mm = protocol.thickness_mm * (0.05 if contrast.is_ct else max(random.uniform(-0.2, 0.38), 0.15))
    centre_mm, size_mm = signals.grid.get_bounds_mm().mean(axis=0), signals.grid.spacing_mm * water.shape
    grid = Grid.from_box(centre_mm, size_mm, np.maximum(np.rint(size_mm / step_mm), 3))
    blur_mm = np.where(is_slice_axis, slice_blur_mm, protocol.blur_mm)
    matrices = make_sampling_matrices(signals.grid, grid.shape, width_mm, blur_mm)
    # Sharpening models reconstruction kernels, and compensates for the interpolation of a source CT.
    sharpening = random.uniform(0, 1.3) * (contrast.is_ct or random.random() < MRI_SHARPENING_PROBABILITY)
    for axis in np.flatnonzero(~is_slice_axis):
        matrices[axis] += sharpening * (matrices[axis] - ndimage.uniform_filter1d(matrices[axis], 3, axis=0))
    if contrast.is_ct:
        noise_hu = draw_log_uniform(2, 28, random) / max(signals.grid.spacing_mm.mean() / 1.3, 1)
        water += draw_white_noise(water.shape, random, noise_hu) + np.float32(random.normal(0, 4))
        matrices[0] *= random.normal(1, 0.04)
        return Image(apply_along_axes(water, matrices), grid.affine, acquisition=Acquisition("CT"))
    water, readout_axis = apply_along_axes(water, matrices), random.choice(np.flatnonzero(~is_slice_axis))
    # Chemical shift displaces fat along the readout axis.
    shift_voxels = random.normal(0, 0.6) * protocol.pixel_mm / signals.grid.spacing_mm[readout_axis]
    matrices[readout_axis] = ndimage.shift(matrices[readout_axis], (0, shift_voxels), order=1, mode="reflect")
    voxels = _add_mri_artefacts(water, apply_along_axes(fat, matrices), grid, contrast, protocol, random)
    return Image(voxels, grid.affine, acquisition=Acquisition("MR"))


def apply_surface_coils(signals: np.ndarray, grid: Grid, scale: float, random: np.random.Generator) -> None:
    """Brighten the periphery of the trunk, in place, as an uncorrected array of surface coils does.

    Args:
        signals: The result of `shade_phantom`.
        grid: Its grid.
        scale: Linear body scale, where 1 is an adult.
        random: Random number generator.
    """
    centre_mm, radii_mm = scale * random.normal(TRUNK_CENTRE_MM, 18), scale * np.array(TRUNK_RADII_MM)
    x_mm, y_mm, _ = grid.get_coordinates_mm()
    radius = np.hypot((x_mm - centre_mm[0]) / radii_mm[0] * random.uniform(0.5, 1), (y_mm - centre_mm[1]) / radii_mm[1])
    signals *= np.exp(random.uniform(0.2, 1.3) * (np.minimum(radius, 1.15) ** 2 - 0.4), dtype=np.float32)


def add_metal(scan: Image, is_ct: bool, random: np.random.Generator) -> Image:
    """Add an implant near the spine, with its streaks on CT or its signal void on MRI."""
    centre_mm = random.normal([0, -10, 0], [35, 25, 45])
    x_mm, y_mm, z_mm = (
        np.float32(axis_mm - mean_mm)
        for axis_mm, mean_mm in zip(scan.grid.get_coordinates_mm(), centre_mm, strict=True)
    )
    radius_mm, size_mm = np.hypot(x_mm, y_mm), random.uniform(4, 14)
    if not is_ct:
        distance = np.hypot(radius_mm, z_mm / 1.5) / (2 * size_mm)
        gain = (1 - np.exp(-(distance**4))) * (1 + (z_mm > 0) * np.exp(-20 * (distance - 1.2) ** 2))
        return scan.replace_voxels(scan.voxels * gain)
    angles = np.linspace(0, np.pi, 48)
    streaks = np.interp(np.arctan2(y_mm, x_mm), angles, random.standard_t(3, len(angles)), period=np.pi)
    streaks_hu = random.uniform(60, 250) * streaks * size_mm / (radius_mm + size_mm) + 2000 * (radius_mm < size_mm / 2)
    return scan.replace_voxels(scan.voxels + streaks_hu.astype(np.float32) * (abs(z_mm) < random.uniform(4, 30)))


def convert_to_grey_levels(scan: Image, random: np.random.Generator) -> Image:
    """Apply a display window to a CT, as an export to 8 bits does."""
    width_hu = random.uniform(250, 550)
    return scan.replace_voxels(np.clip(scan.voxels + np.float32(width_hu / 2 - random.uniform(20, 70)), 0, width_hu))


def degrade_scan(scan: Image, is_ct: bool, random: np.random.Generator) -> Image:
    """Apply severe noise, blur or a double image, so that a network learns to be uncertain on corrupted scans."""
    voxels = scan.voxels
    match random.integers(3):
        case 0:
            std = draw_log_uniform(25, 250, random) if is_ct else voxels.mean() * draw_log_uniform(0.15, 1.5, random)
            voxels = voxels + draw_white_noise(voxels.shape, random, std)
        case 1:
            voxels = apply_along_axes(voxels, make_sampling_matrices(scan.grid, voxels.shape, 0, random.uniform(2, 9)))
        case _:
            z_indices = _shift_z_indices(scan.grid, random.choice([-1, 1]) * random.uniform(6, 40))
            voxels = voxels + np.float32(random.uniform(0.25, 0.6)) * (voxels[..., z_indices] - voxels)
    return scan.replace_voxels(voxels)


def _shift_z_indices(grid: Grid, shift_mm: float) -> np.ndarray:
    return np.clip(np.arange(grid.shape[AXIAL]) + round(shift_mm / grid.spacing_mm[AXIAL]), 0, grid.shape[AXIAL] - 1)


def _add_mri_artefacts(
    water: np.ndarray,
    fat: np.ndarray,
    grid: Grid,
    contrast: Contrast,
    protocol: AcquisitionProtocol,
    random: np.random.Generator,
) -> np.ndarray:
    fat_signal, is_slice_axis = np.float32(abs(contrast.fat_signal)), np.arange(3) == protocol.axis
    if random.random() < SUPPRESSION_FAILURE_PROBABILITY:
        # Fat suppression fails in off-resonance regions.
        failure = draw_random_field(grid, SUPPRESSION_FAILURE_SCALE_MM, random) - random.uniform(0.7, 1.8)
        fat_signal += failure.clip(0, 1) * (contrast.signals[Tissue.FAT] - fat_signal)
    voxels = np.abs(water + fat * (fat_signal if contrast.fat_signal > 0 else -fat_signal))
    bias_log_std = random.uniform(0.03, 0.33 if random.random() < MILD_BIAS_PROBABILITY else 0.6)
    voxels *= np.exp(bias_log_std * draw_random_field(grid, draw_log_uniform(90, 250, random), random))
    if random.random() < SLICE_GAIN_PROBABILITY:
        voxels *= random.lognormal(0, random.uniform(0, 0.12), np.where(is_slice_axis, grid.shape, 1)).astype("f4")
    if random.random() < GHOSTING_PROBABILITY:
        axis = random.choice(np.flatnonzero(~is_slice_axis))
        ghost = np.roll(voxels, int(random.uniform(4, 60) / grid.spacing_mm[axis]), axis)
        voxels += random.uniform(-0.08, 0.13) * ghost
    noise_std = draw_log_uniform(0.004, 0.05, random) / max(float(grid.spacing_mm.min()) / 2, 1)
    noise_scale_mm = np.where(is_slice_axis, 0.1, protocol.pixel_mm * random.uniform(0.8, 1.5))
    voxels += noise_std * draw_random_field(grid, noise_scale_mm, random)
    # The magnitude of a complex signal has a noise floor in regions without signal.
    return np.sqrt(voxels * voxels + (noise_std * random.uniform(0, 2)) ** 2)
