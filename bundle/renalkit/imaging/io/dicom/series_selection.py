"""Group the planes of a DICOM study into series, and select one."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from string import ascii_lowercase
from typing import Any

import numpy as np

from renalkit.imaging.geometry import DIRECTION_COSINE_TOLERANCE, PLANE_NAMES, POSITION_TOLERANCE_MM
from renalkit.imaging.image import MIN_FRAMES, MIN_SLICES
from renalkit.imaging.io.dicom.planes import Plane
from renalkit.imaging.io.dicom.temporal_order import parse_time_of_day_s
from renalkit.utils.errors import InputError

MIN_SERIES_AS_FRAMES = 3  # Two series with the same slices are a before-and-after pair, not one dynamic run.
MAX_PHASES = 6  # More acquisitions are the frames of a dynamic series. Heuristic.
MIN_PHASE_GAP_S = 10  # Between two CT phases, the table returns and the patient breathes. Heuristic.
MAX_OUTLIER_IMAGES = 2  # A group this small is excluded from a series that has a larger group. Heuristic.
# Images at one position that differ in one of these attributes are different contrasts, not different frames.
CONTRAST_LABEL_FORMATS = {
    "EchoTime": "TE {} ms",
    "EffectiveEchoTime": "TE {} ms",
    "DiffusionBValue": "b {}",
    "FlipAngle": "flip {}",
    "ConvolutionKernel": "kernel {}",
    "ImageType": "{}",
    "FrameType": "{}",
    "ComplexImageComponent": "{}",
}
WATER_IMAGE_TYPES = {"W", "WATER"}
COMPLEX_IMAGE_TYPES = {"P", "PHASE", "R", "REAL", "I", "IMAGINARY"}  # Some scanners store these with the magnitude.


@dataclass(frozen=True, eq=False)
class DicomSeries:
    """The planes of one volume or one dynamic series.

    A DICOM series that contains several is split into subseries, each identified by a `letter`.
    """

    planes: list[Plane]
    letter: str = ""
    labels: tuple[str, ...] = ()  # These distinguish this subseries from the others of its DICOM series.
    excluded_planes: tuple[Plane, ...] = ()  # Those in groups of at most MAX_OUTLIER_IMAGES images.
    is_default: bool = True  # Whether a selector without a letter selects this subseries.

    @property
    def slices(self) -> int:
        return len(group_by_position(self.planes))

    @property
    def is_usable(self) -> bool:
        return self.planes[0]["Modality"] in ("CT", "MR") and self.slices >= MIN_SLICES

    @property
    def notes(self) -> tuple[str, ...]:
        notes = [f"Of the series' kinds of image, {', '.join(self.labels)} was read."] if self.labels else []
        if self.excluded_planes:
            notes.append(f"Left out as stray pictures: {', '.join(plane.path.name for plane in self.excluded_planes)}.")
        return tuple(notes)

    def get_selector(self, all_series: list["DicomSeries"]) -> str:
        """Return the `series` option for this series: its number, or its UID if the number is ambiguous or absent."""
        number, uid = self.planes[0]["SeriesNumber"], self.planes[0]["SeriesInstanceUID"]
        uids = {series.planes[0]["SeriesInstanceUID"] for series in all_series if series.matches_selector(str(number))}
        return f"{uid if uid and (len(uids) > 1 or number is None) else number}{self.letter}"

    def matches_selector(self, selector: str) -> bool:
        identifiers = {str(plane[name]) for plane in self.planes for name in ("SeriesNumber", "SeriesInstanceUID")}
        lettered_identifiers = {f"{identifier}{self.letter}".lower() for identifier in identifiers}
        return selector in identifiers or selector.lower() in lettered_identifiers

    def format_summary(self) -> str:
        first_plane, frame_count = self.planes[0], round(len(self.planes) / self.slices)
        measurements = "volumes and GFR" if first_plane["Modality"] == "MR" and frame_count >= MIN_FRAMES else "volumes"
        description = " ".join(filter(None, [first_plane["Modality"], first_plane["SeriesDescription"], *self.labels]))
        size_text = f"{self.slices} slices" + (f" by {frame_count} frames" if frame_count > 1 else "")
        return f"{description}, {size_text}: {measurements if self.is_usable else 'nothing to measure'}"


def select_series(planes: list[Plane], selector: str | None, source: Path) -> DicomSeries:
    """Return the one series that matches `selector`, or raise an InputError that lists the available series."""
    all_series = group_into_series(planes)
    if not all_series:
        raise InputError(f"{source}: it contains no DICOM image with a patient position. Pass a CT or MR series.")
    candidates = [series for series in all_series if selector is None or series.matches_selector(selector)]
    if len({series.planes[0]["SeriesInstanceUID"] for series in candidates}) == 1:
        candidates = [series for series in candidates if series.is_default] or candidates
    if len(candidates) != 1:
        listing = "".join(f"\n  {series.get_selector(all_series)}: {series.format_summary()}" for series in all_series)
        cause = "it contains several series" if candidates else f"it has no series {selector}"
        raise InputError(f"{source}: {cause}. Select one with --series, or a series column:{listing}")
    return candidates[0]


def group_into_series(planes: list[Plane]) -> list[DicomSeries]:
    """Group `planes` into volumes and dynamic series, sorted by SeriesNumber."""
    images = [plane for plane in planes if plane["Modality"] not in ("SEG", "RTDOSE")]
    images = [plane for plane in images if "LOCALIZER" not in (plane["ImageType"] or ())] or images
    runs = defaultdict(list)
    planes_by_uid = _group_by_key(images, lambda plane: plane["SeriesInstanceUID"] or plane["SeriesNumber"])
    for uid, members in planes_by_uid.items():
        runs[_compute_run_key(members) or uid].append(members)
    series_planes = []
    for run in runs.values():
        series_planes += [[plane for members in run for plane in members]] if len(run) >= MIN_SERIES_AS_FRAMES else run
    series_planes.sort(key=lambda members: members[0]["SeriesNumber"] or 0)
    return [subseries for members in series_planes for subseries in _split_series(members)]


def compute_slice_positions_mm(planes: list[Plane]) -> np.ndarray:
    """Return the position of each plane along the normal of the first plane, in mm."""
    normal = np.cross(*np.reshape(planes[0]["ImageOrientationPatient"], (2, 3)))
    return np.array([plane["ImagePositionPatient"] for plane in planes]) @ normal / np.linalg.norm(normal)


def group_by_position(planes: list[Plane]) -> list[list[Plane]]:
    """Group `planes` by slice position, in increasing order along the normal."""
    positions_mm = compute_slice_positions_mm(planes)
    order = np.argsort(positions_mm, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(positions_mm[order]) > POSITION_TOLERANCE_MM) + 1)
    return [[planes[index] for index in group] for group in groups]


def _split_series(planes: list[Plane]) -> list[DicomSeries]:
    """Split the planes of one DICOM series into subseries by layout, contrast and phase."""
    layouts, groups = _group_by_layout(planes), []
    for layout_planes in layouts:
        first_plane = layout_planes[0]
        orientation = PLANE_NAMES[np.abs(first_plane.get_affine_lps()[:3, 2]).argmax()]
        layout_labels = [f"{orientation} {first_plane['Columns']} x {first_plane['Rows']}"] if len(layouts) > 1 else []
        for contrast_labels, contrast_planes in _group_by_contrast(layout_planes).items():
            for phase_labels, members in _group_by_phase(contrast_planes).items():
                groups.append(((*layout_labels, *contrast_labels, *phase_labels), members))
    retained = [(labels, members) for labels, members in groups if len(members) > MAX_OUTLIER_IMAGES] or groups
    excluded = tuple(plane for labels, members in groups if (labels, members) not in retained for plane in members)
    if len(retained) == 1:
        return [DicomSeries(retained[0][1], excluded_planes=excluded)]
    common_labels = set.intersection(*(set(labels) for labels, _ in retained))
    subseries, ranks = [], []
    for index, (labels, members) in enumerate(sorted(retained, key=lambda group: group[0])):
        distinct_labels = tuple(dict.fromkeys(label for label in labels if label not in common_labels))
        letter = "z" * (index // 26) + ascii_lowercase[index % 26]
        subseries.append(DicomSeries(members, letter, distinct_labels, excluded))
        ranks.append(bool(WATER_IMAGE_TYPES & {*distinct_labels}) - 2 * bool(COMPLEX_IMAGE_TYPES & {*distinct_labels}))
    return [replace(series, is_default=rank == max(ranks)) for series, rank in zip(subseries, ranks, strict=True)]


def _group_by_key(planes: list[Plane], key: Callable[[Plane], Any]) -> dict[Any, list[Plane]]:
    groups = defaultdict(list)
    for plane in planes:
        groups[key(plane)].append(plane)
    return groups


def _group_by_layout(planes: list[Plane]) -> list[list[Plane]]:
    """Group `planes` by matrix size, pixel spacing and orientation, within a tolerance."""

    def get_layout(plane: Plane) -> tuple[float, ...]:
        return plane["Rows"], plane["Columns"], *plane["PixelSpacing"], *plane["ImageOrientationPatient"]

    groups: list[tuple[np.ndarray, list[Plane]]] = []
    for layout, members in _group_by_key(planes, get_layout).items():
        for group_layout, group in groups:
            if np.abs(group_layout - layout).max() <= DIRECTION_COSINE_TOLERANCE:
                group.extend(members)
                break
        else:
            groups.append((np.array(layout, float), members))
    return [members for _, members in groups]


def _group_by_contrast(planes: list[Plane]) -> dict[tuple[str, ...], list[Plane]]:
    """Group `planes` by contrast, ignoring attributes that vary only between positions, as FlipAngle may."""
    keywords = [keyword for keyword in CONTRAST_LABEL_FORMATS if _is_varying(planes, keyword)]
    stacks = group_by_position(planes) if keywords else []
    keywords = [keyword for keyword in keywords if any(_is_varying(stack, keyword) for stack in stacks)]

    def get_labels(plane: Plane) -> tuple[str, ...]:
        values = [(keyword, value) for keyword in keywords for value in np.atleast_1d(plane[keyword])]
        return tuple(CONTRAST_LABEL_FORMATS[keyword].format(value) for keyword, value in values)

    return _group_by_key(planes, get_labels)


def _is_varying(planes: list[Plane], keyword: str) -> bool:
    return len({plane[keyword] for plane in planes}) > 1


def _group_by_phase(planes: list[Plane]) -> dict[tuple[str, ...], list[Plane]]:
    """Split acquisitions that overlap but cover different slices. Acquisitions of identical slices are frames."""
    acquisitions = _group_by_key(planes, lambda plane: (f"acquisition {plane['AcquisitionNumber']}",))
    if len(acquisitions) == 1 and planes[0]["Modality"] == "CT":
        acquisitions = _group_by_time_gap(planes)
    if not 1 < len(acquisitions) <= MAX_PHASES:
        return {(): planes}
    stack_sizes = {len(stack) for stack in group_by_position(planes)}
    if planes[0]["Modality"] == "CT":
        spans_mm = [compute_slice_positions_mm([planes[0], *members])[1:] for members in acquisitions.values()]
        has_overlap = any(min(a.max(), b.max()) > max(a.min(), b.min()) for a, b in combinations(spans_mm, 2))
    else:
        has_overlap = max(stack_sizes) > 1  # The breath-holds of one MRI volume may interleave.
    return acquisitions if has_overlap and stack_sizes != {len(acquisitions)} else {(): planes}


def _group_by_time_gap(planes: list[Plane]) -> dict[tuple[str, ...], list[Plane]]:
    """Split `planes` wherever consecutive acquisition times differ by more than `MIN_PHASE_GAP_S`."""
    times_s = {plane: parse_time_of_day_s(plane["AcquisitionTime"]) for plane in planes}
    if None in times_s.values():
        return {(): planes}
    unique_times_s = np.unique(np.array(list(times_s.values()), float))
    start_times_s = unique_times_s[1:][np.diff(unique_times_s) > MIN_PHASE_GAP_S]
    return _group_by_key(planes, lambda plane: (f"pass {np.sum(start_times_s <= times_s[plane]) + 1}",))


def _compute_run_key(members: list[Plane]) -> tuple | None:
    """Return a key common to all series that each store one frame of a dynamic run.

    Return None if `members`, the planes of one series, cannot be a single frame.
    """
    first_plane = members[0]
    positions = [tuple(np.round(plane["ImagePositionPatient"], 1)) for plane in members]
    contrasts = [tuple(plane[keyword] for keyword in CONTRAST_LABEL_FORMATS) for plane in members]
    if first_plane["Modality"] != "MR" or len(set(zip(positions, contrasts, strict=True))) < len(members):
        return None
    # Siemens writes the frame number or frame time in SeriesDescription.
    description = re.sub(r"[\d.\s]+", "", first_plane["SeriesDescription"] or "")
    orientation = tuple(np.round(first_plane["ImageOrientationPatient"], 2))
    values = [first_plane[name] for name in ("StudyInstanceUID", "Rows", "Columns", "PixelSpacing", "RepetitionTime")]
    value_sets = [frozenset(plane[keyword] for plane in members) for keyword in ("EchoTime", "FlipAngle", "ImageType")]
    return description, orientation, *values, *value_sets, frozenset(positions)
