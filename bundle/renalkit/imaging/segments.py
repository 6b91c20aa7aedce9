"""Reading of the segments in a label of any format onto a scan's grid."""

from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy import ndimage

from renalkit.imaging.geometry import Box, find_bounding_box, get_box_start, make_box
from renalkit.imaging.grid_alignment import align_to_grid, resample_matching_label, resample_nearest, stack_planes
from renalkit.imaging.image import Image
from renalkit.imaging.io import contours
from renalkit.imaging.io.archives import extract_temporarily, is_archive
from renalkit.imaging.io.nrrd_io import read_nrrd_segments
from renalkit.imaging.io.reader import get_volume_suffix, read_image
from renalkit.imaging.segment_names import TISSUE_WORDS, SegmentCategory, classify_segment_name, parse_side, split_words
from renalkit.options.groups import ReadOptions
from renalkit.utils.atomic_io import list_files
from renalkit.utils.errors import InputError, translate_read_errors

INTEGER_TOLERANCE = 0.02  # Labels stored as scaled integers are read inexactly. Heuristic.
MAX_LABEL_VALUE_COUNT = 500  # A whole-body atlas has a few hundred, and a scan has thousands.
MAX_EXHAUSTIVE_FILE_COUNT = 20  # Above it, unrecognised file names are skipped. A whole-body segmentation has over 100.


@dataclass(frozen=True, eq=False)
class Segment:
    """One segment of a label. `inside` is its boolean mask within `box` of the scan's grid."""

    box: Box
    inside: np.ndarray
    value: int | None = None
    name: str = ""
    code_meaning: str = ""  # Of its DICOM or Slicer codes.
    notes: tuple[str, ...] = ()  # Conversions applied to align the segment with the scan's grid.

    @property
    def category(self) -> SegmentCategory:
        return classify_segment_name(self.name, self.code_meaning)

    @property
    def side(self) -> int | None:
        return parse_side(self.name) or parse_side(self.code_meaning)

    @property
    def is_tissue(self) -> bool:
        """Whether the name denotes the parenchyma or a subdivision of it, and not a whole kidney."""
        return bool(split_words(self.name) & TISSUE_WORDS)

    def get_voxel_keys(self) -> np.ndarray:
        """Return one integer key per voxel. A voxel has the same key in every segment of a scan."""
        return (np.argwhere(self.inside) + get_box_start(self.box)) @ [2**42, 2**21, 1]

    @property
    def title(self) -> str:
        return repr(self.name) if self.name else f"value {self.value}"


def split_label_map(label: Image, scan: Image, names: dict[int, str] | None = None) -> list[Segment]:
    """Return one segment per non-zero value of `label`. `names` maps label values to segment names."""
    label = _resample_if_matching(_convert_to_integers(_reduce_to_one_frame(replace(label, notes=()))), scan)
    voxels = align_to_grid(label, scan)
    if not voxels.any():
        return []
    outer_box = find_bounding_box(voxels)
    is_labelled = voxels[outer_box] != 0
    values, value_indices = np.unique(voxels[outer_box][is_labelled], return_inverse=True)
    if len(values) > MAX_LABEL_VALUE_COUNT:
        cause = f"it holds {len(values)} values, like a scan; the limit is {MAX_LABEL_VALUE_COUNT}"
        raise InputError(f"{label.name}: {cause}. Give a label map.")
    sequential_labels = np.zeros(is_labelled.shape, np.uint16)
    sequential_labels[is_labelled] = value_indices + 1
    segments = []
    for index, (value, box) in enumerate(zip(values.tolist(), ndimage.find_objects(sequential_labels), strict=True)):
        inside, start = sequential_labels[box] == index + 1, get_box_start(outer_box) + get_box_start(box)
        name = (names or {}).get(value, "")
        segments.append(Segment(make_box(start, start + inside.shape), inside, value, name, notes=label.notes))
    return segments


def read_segment_file(
    path: Path, scan: Image, options: ReadOptions, names: dict[int, str] | None = None
) -> list[Segment]:
    """Read the segments in a label file or directory.

    Args:
        path: A label map, a segmentation, contours, a directory with one file per organ, or an archive of those.
        scan: The scan onto whose grid the segments are read.
        options: Read options, of which `orientation` and `kidney_values` are used.
        names: Segment name by label value, for a plain label map.
    """
    suffix, kidney_values = get_volume_suffix(path), options.kidney_values or ()
    image_options = ReadOptions(orientation=options.orientation)
    if is_archive(path):
        with extract_temporarily(path) as directory:
            return read_segment_file(directory, scan, options, names)
    files = list_files(path)
    if path.is_dir() and (organ_files := [file for file in files if get_volume_suffix(file)]):
        return list(_read_organ_files(organ_files, scan, image_options))
    if curve_files := [file for file in files if file.name.lower().endswith(contours.MARKUPS_SUFFIX)]:
        return _convert_contours(contours.read_closed_curves(curve_files, scan), scan, path, kidney_values)
    if len(files) == 1 and files[0].is_file() and suffix is None:
        from renalkit.imaging.io.dicom.planes import is_dicom
        from renalkit.imaging.io.dicom.segmentation import read_segments

        if is_dicom(file := files[0]):
            if (structures := contours.read_structure_set(file, scan)) is not None:
                return _convert_contours(structures, scan, file, kidney_values)
            return [segment for entry in read_segments(file) for segment in _convert_planes(scan, *entry)]
    label = read_image(path, image_options)
    with translate_read_errors(path, "NRRD"):
        nrrd_segments = read_nrrd_segments(path) if suffix in (".nrrd", ".nhdr") else []
        layers = label.voxels if label.frames > 1 else label.voxels[None]
        segments = []
        for value, name, code_meaning, layer in nrrd_segments:
            mask = _resample_if_matching(replace(label, voxels=layers[layer] == value, notes=()), scan)
            segments += _merge_masks([mask], scan, value, name, code_meaning, mask.notes)
    return segments if nrrd_segments else split_label_map(label, scan, names)


def _read_organ_files(files: list[Path], scan: Image, options: ReadOptions) -> Iterator[Segment]:
    for file in files:
        name = file.name[: -len(get_volume_suffix(file) or "")]
        category, segments = classify_segment_name(name), [_make_placeholder_segment(name)]
        is_unknown = category == SegmentCategory.UNKNOWN
        if category != SegmentCategory.OTHER and not (is_unknown and len(files) > MAX_EXHAUSTIVE_FILE_COUNT):
            # A file with an unrecognised name may not be a mask.
            with suppress(InputError) if is_unknown else nullcontext():
                segments = split_label_map(read_image(file, options), scan)
        yield from (replace(segment, name=name) for segment in segments)


def _convert_planes(scan: Image, value: int, name: str, code_meaning: str, planes: list[Image]) -> list[Segment]:
    try:
        return _merge_masks(planes, scan, value, name, code_meaning)
    except InputError:
        # A SEG created on another series of the same examination has the same frame of reference as the scan.
        if scan.frame_of_reference is None or planes[0].frame_of_reference != scan.frame_of_reference:
            raise
    label = stack_planes(planes)
    notes = (_format_resampling_note(label),)
    return _merge_masks([resample_nearest(label, scan)], scan, value, name, code_meaning, notes)


def _format_resampling_note(label: Image) -> str:
    return f"The label was resampled from voxels of {label.grid.format_spacing()} mm."


def _convert_contours(structures: contours.Contours, scan: Image, path: Path, values: tuple[int, ...]) -> list[Segment]:
    """Return a segment for each structure. Those with one of `values` are kidneys, whatever their names."""
    segments = []
    for value, name, polygons in structures:
        category = SegmentCategory.KIDNEY if value in values else classify_segment_name(name)
        structure_segments = [_make_placeholder_segment(name, value)]
        if category != SegmentCategory.OTHER:
            # Other structures of a treatment plan may extend beyond the scan.
            with suppress(InputError) if category == SegmentCategory.UNKNOWN else nullcontext():
                mask = Image(contours.rasterize_contours(polygons, scan, path), scan.affine)
                structure_segments = _merge_masks([mask], scan, value, name, "")
        segments += structure_segments
    return segments


def _make_placeholder_segment(name: str, value: int | None = None) -> Segment:
    """Return an empty segment that represents a structure whose voxels are not read."""
    return Segment((slice(0, 0),) * 3, np.zeros((0, 0, 0), bool), value, name)


def _reduce_to_one_frame(label: Image) -> Image:
    """Return `label` as one 3D volume. All of its non-empty frames must be equal."""
    if label.frames == 1:
        return label
    first_frame, *other_frames = [frame for frame in label.voxels if frame.any()] or [label.voxels[0]]
    if not all(np.array_equal(first_frame, frame) for frame in other_frames):
        remedy = "A label or outline is one 3D volume: save one."
        raise InputError(f"{label.name}: its {label.frames} frames differ. {remedy}")
    return replace(label, voxels=first_frame, notes=(f"The label has {label.frames} frames, and one mask among them.",))


def _resample_if_matching(label: Image, scan: Image) -> Image:
    resampled = resample_matching_label(label, scan)
    return replace(resampled, notes=(*label.notes, _format_resampling_note(label))) if resampled else label


def _merge_masks(
    masks: list[Image], scan: Image, value: int, name: str, code_meaning: str, notes: tuple[str, ...] = ()
) -> list[Segment]:
    """Return the union of `masks` as a list of one segment, or an empty list if the union is empty."""
    voxels = np.zeros(scan.grid.shape, bool, order="F")
    for mask in masks:
        align_to_grid(mask, scan, voxels)
    if not voxels.any():
        return []
    return [Segment(box := find_bounding_box(voxels), voxels[box].copy(), value, name, code_meaning, notes)]


def _convert_to_integers(label: Image) -> Image:
    if label.voxels.dtype.kind != "f":
        return label if label.voxels.dtype.kind != "b" else label.replace_voxels(label.voxels.view(np.uint8))
    integer_voxels, is_labelled = np.zeros_like(label.voxels, np.int32), np.abs(label.voxels) > INTEGER_TOLERANCE
    if is_labelled.any():
        box = find_bounding_box(is_labelled)
        values = np.where(is_labelled[box], label.voxels[box], 0)
        if not (np.abs(values - np.rint(values)) <= INTEGER_TOLERANCE).all():
            raise InputError(f"{label.name}: it holds fractions, like a scan or a probability map. Give a label map.")
        integer_voxels[box] = np.rint(values)
    return label.replace_voxels(integer_voxels)
