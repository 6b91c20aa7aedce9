"""NIfTI reading and writing."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from isal import igzip

from renalkit.imaging.frame_times import get_header_times_s
from renalkit.imaging.geometry import DIRECTION_COSINE_TOLERANCE
from renalkit.imaging.image import Header, Image, apply_rescale
from renalkit.imaging.io.sidecar import Sidecar, read_sidecar
from renalkit.utils.errors import InputError

MM_PER_UNIT = {"meter": 1000.0, "micron": 1e-3}  # Any other unit is read as millimetres.
SECONDS_PER_UNIT = {"sec": 1.0, "msec": 1e-3, "usec": 1e-6}
DEFLATE_MAX_RATIO = 1032  # The maximum compression ratio of gzip's algorithm.
NIFTI2_HEADER_BYTES = 540
# Heuristic values, not fitted to data.
READ_CHUNK_BYTES = 2**22
VOXEL_VOLUME_TOLERANCE = 0.01  # Relative.
MIN_LATERAL_COSINE = 0.5  # Between the patient's right direction in the sform and in the qform.
REPETITION_TIME_TOLERANCE = 1e-3  # Relative, between the header's time step and the TR.
AFFINE_TOLERANCE = 1e-3  # Between the sform and the qform, in the header's spatial unit.


def read_nifti_header(path: Path) -> Header:
    """Read the header of a single NIfTI file or a .hdr/.img pair.

    A pair in the older Analyze format has no orientation, so its affine is None.
    """
    is_pair = ".hdr" in path.name[-7:].lower()
    with _open_file(path) as file:
        is_nifti2 = nibabel.Nifti2Header.may_contain_header(file.read(NIFTI2_HEADER_BYTES))
        file.seek(0)
        header = (nibabel.Nifti2Header if is_nifti2 else nibabel.Nifti1Header).from_fileobj(file, check=not is_pair)
    voxel_path = _find_voxel_file(path) if is_pair else path
    shape, dtype = (*header.get_data_shape(), 1, 1), header.get_data_dtype()
    extra_sizes = [size for size in shape[3:] if size != 1]
    if len(extra_sizes) > 1 or dtype.kind not in "iuf":
        remedy = "Pass a scalar 3D volume, or 3D plus time."
        raise InputError(f"{path}: unsupported dtype {dtype} or shape {shape[:-2]}. {remedy}")
    frame_count = extra_sizes[0] if extra_sizes else 1
    to_mm = _get_scaling_to_mm(header)
    sidecar = read_sidecar(path, frame_count)

    def load_voxels() -> np.ndarray:
        size_bytes = np.prod(shape, dtype=float) * dtype.itemsize
        if size_bytes > voxel_path.stat().st_size * (DEFLATE_MAX_RATIO if _is_gzip(voxel_path) else 1):
            raise EOFError(f"its header declares {size_bytes / 1e6:,.0f} MB, more than the file can hold")
        stored_voxels = np.empty((frame_count, *shape[2::-1]), dtype)
        with _open_file(voxel_path) as file:
            file.seek(header.get_data_offset())
            # Read in chunks, because a gzip reader allocates a temporary copy of the requested bytes.
            buffer = stored_voxels.reshape(-1).view(np.uint8)
            for start in range(0, len(buffer), READ_CHUNK_BYTES):
                if file.readinto(chunk := buffer[start : start + READ_CHUNK_BYTES]) != len(chunk):
                    raise EOFError("it ends before its last voxel")
            file.read(1)  # gzip verifies its checksum only when a read reaches the end of the stream.
        slope, intercept = header.get_slope_inter()
        voxels = stored_voxels.astype(dtype.newbyteorder("="), copy=False).transpose(0, 3, 2, 1)
        return apply_rescale(voxels if frame_count > 1 else voxels[0], slope or 1, intercept or 0)

    is_nifti = header["magic"].item().startswith(b"n")
    scale_conflict = _describe_scale_conflict(header) if is_nifti else None
    affine = _select_affine(header) if is_nifti and not scale_conflict else None
    return Header(
        "NIfTI",
        shape[:3],
        frame_count,
        tuple((header["pixdim"][1:4] * float(to_mm[0, 0])).tolist()),
        None if affine is None else to_mm @ affine,
        load_voxels,
        (path, *sidecar.files),
        _get_frame_times_s(header, frame_count, sidecar),
        sidecar.acquisition,
        viewer_transform=None if affine is None else _compute_viewer_transform(header),
        geometry_error=scale_conflict,
    )


def from_nibabel(source: Any) -> Image:
    """Convert a nibabel image to an Image, using its in-memory voxels and affine.

    A 4D series takes its frame times and acquisition parameters from its source file, if that exists and has the same
    frame count.
    """
    path = source.get_filename() and Path(source.get_filename())
    name, source = str(path or "the nibabel image"), nibabel.Nifti1Image.from_image(source)
    source.update_header()
    if (affine := _select_affine(source.header)) is None:
        raise InputError(f"{name}: its sides are unknown. Wrap it as renalkit.Image(array, affine).")
    if scale_conflict := _describe_scale_conflict(source.header):
        raise InputError(f"{name}: {scale_conflict} Wrap it as renalkit.Image(array, affine), with the right affine.")
    voxels, affine = np.asarray(source.dataobj), _get_scaling_to_mm(source.header) @ affine
    if voxels.ndim != 4 or voxels.shape[3] == 1:
        return Image(voxels[..., 0] if voxels.ndim == 4 else voxels, affine, name=name, files=(path,) if path else ())
    frame_count = voxels.shape[3]
    times_s = _get_frame_times_s(source.header, frame_count, Sidecar())
    series = Image(np.moveaxis(voxels, 3, 0), affine, times_s, name=name)
    if path and path.is_file() and (header := read_nifti_header(path)).frames == frame_count:
        return replace(series, frame_times_s=header.frame_times_s, acquisition=header.acquisition, files=header.files)
    return series


def write_nifti(path: Path, voxels: np.ndarray, affine: np.ndarray, viewer_transform: np.ndarray | None = None) -> None:
    """Write a NIfTI-1 file.

    Args:
        path: The output file, gzip-compressed if its suffix is .gz.
        voxels: (x, y, z) or (frames, x, y, z).
        affine: (4, 4), from voxel indices to RAS millimetres.
        viewer_transform: The source scan's (4, 4) `Image.viewer_transform`. If set, the file stores both of the scan's
            affines, as sform and qform, so it aligns with the scan in every viewer.
    """
    image = nibabel.Nifti1Image(np.moveaxis(voxels, 0, -1) if voxels.ndim == 4 else voxels, affine)
    # The sform preserves shear. ITK rejects a sheared sform unless it can fall back on a qform.
    image.header.set_qform(affine if viewer_transform is None else viewer_transform @ affine, "scanner")
    image.header.set_sform(affine, "scanner" if viewer_transform is None else "aligned")
    image.header.set_xyzt_units("mm")
    # Omitting the file name and timestamp from the gzip header makes the output deterministic.
    with path.open("wb") as file, igzip.IGzipFile("", "wb", 1, file, 0) if path.suffix == ".gz" else file as stream:
        image.to_stream(stream)


def _is_gzip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"


def _open_file(path: Path) -> Any:
    return igzip.open(path, "rb") if _is_gzip(path) else path.open("rb")


def _find_voxel_file(header_path: Path) -> Path:
    expected_name = header_path.name.lower().rpartition(".hdr")[0] + ".img"
    for file in header_path.parent.iterdir():
        if file.name.lower().removesuffix(".gz") == expected_name:
            return file
    raise InputError(f"{header_path}: its .img file is missing. Copy it into the same directory.")


def _get_scaling_to_mm(header: Any) -> np.ndarray:
    return np.diag([MM_PER_UNIT.get(header.get_xyzt_units()[0], 1.0)] * 3 + [1])


def _select_affine(header: Any) -> np.ndarray | None:
    """Return the sform, or else the qform. Return None if neither is set or their left-right axes disagree."""
    coded_affines = [affine for affine, code in (header.get_sform(coded=True), header.get_qform(coded=True)) if code]
    if len(coded_affines) == 2:
        sform_right, qform_right = (affine[0, :3] / np.linalg.norm(affine[:3, :3], axis=0) for affine in coded_affines)
        if sform_right @ qform_right < MIN_LATERAL_COSINE:
            return None
    return coded_affines[0] if coded_affines else None


def _describe_scale_conflict(header: Any) -> str | None:
    """Return a message if the sform and pixdim, which also scales the qform, give different voxel volumes."""
    sform, sform_code = header.get_sform(coded=True)
    pixdim = np.abs(header["pixdim"][1:4]).astype(float)
    # A writer that sets only the sform leaves pixdim at 0 or 1.
    if not sform_code or not pixdim.all() or (not header["qform_code"] and (pixdim == 1).all()):
        return None
    spacing = np.linalg.norm(sform[:3, :3], axis=0)
    # With a tilted gantry, the slice step in pixdim may be along the table or along the slice normal.
    voxel_volumes = [spacing.prod(), abs(np.linalg.det(sform[:3, :3]))]
    if np.isclose(voxel_volumes, pixdim.prod(), rtol=VOXEL_VOLUME_TOLERANCE, atol=0).any():
        return None
    sform_text, pixdim_text = (" x ".join(f"{size:.4g}" for size in sizes) for sizes in (spacing, pixdim))
    return (
        f"its voxel size is {sform_text} by its sform, but {pixdim_text} by its pixdim and qform. Registration to a "
        "template scales the sform, and volumes need the scanner's scale."
    )


def _get_frame_times_s(header: Any, frame_count: int, sidecar: Sidecar) -> np.ndarray | None:
    if sidecar.frame_times_s is not None:
        return sidecar.frame_times_s
    time_step, tr_s = float(header["pixdim"][4]), sidecar.repetition_time_s
    # If the frame step is unknown, converters write the TR to pixdim[4], in seconds or milliseconds.
    if tr_s and np.isclose([tr_s, 1000 * tr_s], time_step, rtol=REPETITION_TIME_TOLERANCE).any():
        return None
    return get_header_times_s(time_step, SECONDS_PER_UNIT.get(header.get_xyzt_units()[1], 0.0), frame_count)


def _compute_viewer_transform(header: Any) -> np.ndarray | None:
    """Return the (4, 4) transform from sform to qform coordinates, in mm, or None if ITK's affine equals the sform.

    ITK, and therefore 3D Slicer, uses the qform if the sform is sheared or is not in scanner coordinates.
    """
    (sform, sform_code), (qform, qform_code) = header.get_sform(coded=True), header.get_qform(coded=True)
    if not (sform_code and qform_code) or np.allclose(sform, qform, atol=AFFINE_TOLERANCE):
        return None
    directions = sform[:3, :3] / np.linalg.norm(sform[:3, :3], axis=0)
    if sform_code == 1 and np.allclose(directions.T @ directions, np.eye(3), atol=DIRECTION_COSINE_TOLERANCE / 10):
        return None
    to_mm = _get_scaling_to_mm(header)
    return to_mm @ qform @ np.linalg.inv(to_mm @ sform)
