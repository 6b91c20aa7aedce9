"""Read any supported file or directory as an Image."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from nibabel.orientations import axcodes2ornt

from renalkit.imaging.frame_times import parse_frame_times_s, unwrap_midnight, validate_frame_times_s
from renalkit.imaging.geometry import LATTICE_TOLERANCE_VOXELS
from renalkit.imaging.image import Header, Image, validate_affine
from renalkit.imaging.io.archives import extract_temporarily
from renalkit.imaging.io.metaimage import read_metaimage_header
from renalkit.imaging.io.nifti import read_nifti_header
from renalkit.imaging.io.nrrd_io import read_nrrd_header
from renalkit.imaging.io.parrec import read_parrec_header
from renalkit.imaging.io.sidecar import get_sidecar_path, read_sidecar
from renalkit.options.groups import ReadOptions
from renalkit.utils.atomic_io import PathLike, list_files
from renalkit.utils.concurrency import run_concurrently
from renalkit.utils.errors import InputError, require, translate_memory_error, translate_read_errors

HEADER_READERS = {
    **dict.fromkeys((".nii", ".nii.gz", ".hdr", ".hdr.gz"), read_nifti_header),
    **dict.fromkeys((".nrrd", ".nhdr"), read_nrrd_header),
    **dict.fromkeys((".mha", ".mhd"), read_metaimage_header),
    ".par": read_parrec_header,
}
# Suffix of the header file for each suffix of a detached voxel file.
HEADER_SUFFIXES = {".img": ".hdr", ".img.gz": ".hdr.gz", ".rec": ".par", ".raw": ".mhd", ".zraw": ".mhd"}
DETACHED_SUFFIXES = (".nhdr", *HEADER_SUFFIXES.values())
FRAME_TIMES_FILE_NAME = "frame_times.txt"  # In a directory of 3D frames.
# Heuristic limits.
MAX_VOLUME_VOXELS = 2**31
MAX_SERIES_VOXELS = 2**33
MAX_FRAMES = 2000
MAX_FILES = 200_000
MAX_FIELD_OF_VIEW_MM = 5000  # A larger extent along any axis implies a wrong voxel size.


def get_volume_suffix(path: Path) -> str | None:
    return next((suffix for suffix in HEADER_READERS if path.name.lower().endswith(suffix)), None)


def list_associated_files(path: Path) -> list[Path]:
    """Return the image's entry path, followed by the sibling files that can affect how it is read."""
    path = _resolve_entry_path(path)
    siblings = [get_sidecar_path(path)] if (suffix := get_volume_suffix(path)) else []
    if suffix in DETACHED_SUFFIXES:
        stem = path.name[: 1 - len(suffix)]
        siblings += [file for file in path.parent.iterdir() if file.name.startswith(stem) and file != path]
    return [path, *sorted(file for file in siblings if file.is_file())]


def read_header(path: PathLike, options: ReadOptions | None = None) -> Header:
    """Read and validate an image's header without loading its voxels.

    For a zip archive, the returned `Header.load` is unusable: call `read_image` instead.
    """
    with extract_temporarily(Path(path)) as extracted_path:
        return _read_validated_header(extracted_path, options or ReadOptions())


def read_image(
    path: PathLike, options: ReadOptions | None = None, *, concurrent_task: Callable[[], object] | None = None
) -> Image:
    """Read an image from a file, directory or zip archive.

    Args:
        path: The input path.
        options: Values that the files do not specify.
        concurrent_task: Called while another thread decodes the voxels.
    """
    path, options = Path(path), options or ReadOptions()
    with extract_temporarily(path) as extracted_path:
        header = _read_validated_header(extracted_path, options)
        if header.affine is None and header.geometry_error:
            remedy = "Correct the header, or give --orientation (such as LPS) to use the voxel size in pixdim."
            raise InputError(f"{path}: {header.geometry_error} {remedy}")
        if header.affine is None:
            raise InputError(
                f"{path}: its sides are unknown: it has no orientation, or its qform and sform disagree. Specify the "
                "directions of its three axes with --orientation (such as LPS), or export it again."
            )
        load_voxels = translate_memory_error(path)(translate_read_errors(path, header.format)(header.load))
        voxels = run_concurrently(load_voxels, concurrent_task) if concurrent_task else load_voxels()
    files = header.files
    if extracted_path != path:
        files = tuple(path / file.relative_to(extracted_path) for file in files)
    image = Image(voxels, header.affine, header.frame_times_s, header.acquisition, str(path), files, header.notes)
    image = replace(image, viewer_transform=header.viewer_transform, frame_of_reference=header.frame_of_reference)
    return select_frame(image, options.frame)


def select_frame(image: Image, frame: int | None) -> Image:
    """Return the one-based `frame` of `image` as a 3D image, or `image` itself if `frame` is None."""
    if frame is not None and frame > image.frames:
        raise InputError(f"{image.name}: it has {image.frames} frame(s). Pass --frame from 1 to {image.frames}.")
    if frame is None or image.frames == 1:
        return image
    note = f"Frame {frame} of {image.frames} was read."
    image = replace(image, motion=None, source_fingerprint=None)
    return replace(image, voxels=image.voxels[frame - 1].copy("K"), frame_times_s=None, notes=(*image.notes, note))


def _resolve_entry_path(path: Path) -> Path:
    """Map a DICOMDIR to its directory and a detached voxel file to its header. Return other paths unchanged."""
    for suffix, header_suffix in HEADER_SUFFIXES.items():
        if path.name.lower().endswith(suffix) and path.is_file():
            header_name = path.name[: -len(suffix)] + header_suffix
            return next((file for file in path.parent.iterdir() if file.name.lower() == header_name.lower()), path)
    return path.parent if path.name.upper() == "DICOMDIR" and path.is_file() else path


def _read_validated_header(path: Path, options: ReadOptions) -> Header:
    if not path.exists():
        raise InputError(f"{path}: no such file or directory. Check the path.")
    with translate_read_errors(path, "an image"):
        header = _dispatch_header_reader(_resolve_entry_path(path), options)
    voxel_count = math.prod(header.shape)
    if voxel_count > MAX_VOLUME_VOXELS or voxel_count * header.frames > MAX_SERIES_VOXELS or header.frames > MAX_FRAMES:
        raise InputError(
            f"{path}: {header.shape} voxels by {header.frames} frames is past the limit of "
            f"{MAX_VOLUME_VOXELS:,} voxels per volume, {MAX_SERIES_VOXELS:,} in total and {MAX_FRAMES} frames. "
            "Crop it, or check for a corrupted header."
        )
    if min(*header.shape, header.frames) < 1:
        raise InputError(f"{path}: it contains no voxels. Export it again.")
    if header.affine is None and options.orientation:
        affine = _build_affine_from_orientation(options.orientation, header.spacing_mm)
        header = replace(header, affine=affine, notes=(f"Orientation {options.orientation} was stated by the user.",))
    if header.affine is not None:
        spacing_mm = np.linalg.norm(validate_affine(header.affine, str(path))[:3, :3], axis=0)
        if (spacing_mm * header.shape).max() > MAX_FIELD_OF_VIEW_MM:
            cause = f"it spans over {MAX_FIELD_OF_VIEW_MM} mm, so its voxel size is wrong"
            raise InputError(f"{path}: {cause}. Correct its header.")
        header = replace(header, spacing_mm=tuple(spacing_mm.tolist()))
    if options.frame_times is not None and header.frames > 1:
        header = replace(header, frame_times_s=parse_frame_times_s(options.frame_times, header.frames))
    return header


def _dispatch_header_reader(path: Path, options: ReadOptions) -> Header:
    if path.is_file() and (suffix := get_volume_suffix(path)):
        return HEADER_READERS[suffix](path)
    from renalkit.imaging.io.dicom.planes import is_dicom
    from renalkit.imaging.io.dicom.series import read_dicom_header

    files = list_files(path)
    if len(files) > MAX_FILES:
        raise InputError(f"{path}: it contains over {MAX_FILES:,} files. Pass the directory of one study.")
    dicom_files, volume_files = [], []
    for file in files:
        if get_volume_suffix(file):
            volume_files.append(file)
        elif is_dicom(file):
            dicom_files.append(file)
        elif file.suffix.lower() in (".dcm", ".ima"):
            raise InputError(f"{file}: it is empty or is not DICOM. Copy or export it again.")
    if dicom_files:
        return read_dicom_header(path, dicom_files, None if options.series is None else str(options.series))
    if not volume_files:
        remedy = "Pass NIfTI, NRRD, MetaImage or PAR/REC, or a directory or zip of DICOM files."
        raise InputError(f"{path}: no image found. {remedy}")
    if len(volume_files) == 1:
        return _dispatch_header_reader(volume_files[0], options)
    return _read_frame_directory_header(path, volume_files, options)


def _read_frame_directory_header(directory: Path, files: list[Path], options: ReadOptions) -> Header:
    """Return one 4D header for a directory of 3D frames whose file names differ only in their digits."""
    if len({re.sub(r"\d+", "", file.name) for file in files}) > 1:
        names = ", ".join(file.name for file in files[:4])
        cause = f"it contains several images ({names}) that are not numbered frames"
        raise InputError(f"{directory}: {cause}. Pass one file.")
    files = sorted(files, key=lambda file: list(map(int, re.findall(r"\d+", str(file.relative_to(directory))))))
    headers = [read_header(file, options) for file in files]
    affines = [np.zeros((4, 4)) if header.affine is None else header.affine for header in headers]
    first_header, tolerance_mm = headers[0], LATTICE_TOLERANCE_VOXELS * min(headers[0].spacing_mm)
    for file, header, affine in zip(files, headers, affines, strict=True):
        is_same_grid = header.shape == first_header.shape and np.allclose(affines[0], affine, rtol=0, atol=tolerance_mm)
        if header.frames > 1 or not is_same_grid:
            remedy = "Keep one series per directory."
            raise InputError(f"{file}: it is not a 3D frame on the grid of {files[0].name}. {remedy}")
    acquisition_times, times_s = [read_sidecar(file, 1).acquisition_time for file in files], None
    if (directory / FRAME_TIMES_FILE_NAME).is_file():
        times_s = parse_frame_times_s(directory / FRAME_TIMES_FILE_NAME, len(files))
    elif options.frame_times is None and all(acquisition_times) and len(set(acquisition_times)) > 1:
        times_of_day_s = np.array([str(time_text).split(":") for time_text in acquisition_times], float) @ [3600, 60, 1]
        times_s = validate_frame_times_s(unwrap_midnight(times_of_day_s), len(files), directory)

    def load_voxels() -> np.ndarray:
        voxels = np.empty((len(files), *first_header.shape[::-1]), np.float32).transpose(0, 3, 2, 1)
        for frame, file, header in zip(voxels, files, headers, strict=True):
            with translate_read_errors(file, header.format):
                frame[...] = header.load()
        return voxels

    return replace(first_header, frames=len(files), load=load_voxels, files=tuple(files), frame_times_s=times_s)


def _build_affine_from_orientation(orientation: str, spacing_mm: tuple[float, ...]) -> np.ndarray:
    """Return the (4, 4) RAS affine, with zero origin, for axis codes such as "LPS" and a voxel spacing."""
    codes = str(orientation).upper()
    is_valid = len(codes) == 3 and all(sum(code in pair for code in codes) == 1 for pair in ("LR", "AP", "SI"))
    require(is_valid, "orientation", orientation, "three letters, one each of L/R, A/P and S/I, such as LPS")
    affine = np.diag([0.0, 0, 0, 1])
    for axis, (world_axis, direction) in enumerate(axcodes2ornt(tuple(codes))):
        affine[int(world_axis), axis] = direction * abs(spacing_mm[axis])
    return affine
