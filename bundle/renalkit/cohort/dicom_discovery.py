"""Data list rows for the DICOM series in a PACS export."""

import os
import re
from collections import Counter, defaultdict
from pathlib import Path

import pydicom

from renalkit.imaging.io.dicom.planes import is_dicom, read_planes
from renalkit.imaging.io.dicom.series import extract_acquisition
from renalkit.imaging.io.dicom.series_selection import DicomSeries, group_into_series
from renalkit.utils.atomic_io import list_files
from renalkit.utils.errors import InputError, print_warning, translate_read_errors

IDENTITY_TAGS = ["PatientID", "IssuerOfPatientID", "PatientName", "PatientBirthDate"]
# Placeholder IDs that anonymisers assign to every patient.
PLACEHOLDER_ID_PATTERN = re.compile(
    r"(anon[a-z]*+|de.?id[a-z]*+|unknown|none|n/?a|removed|patient|id|x|0|[\W_])*", re.IGNORECASE
)
MAX_ID_LENGTH = 64  # Only this prefix of a PatientID is matched against the pattern.


def expand_dicom_rows(directory: Path, rows: list[dict[str, str]]) -> list[dict[str, str]]:
    """Replace each row whose image is a DICOM directory with one row per series, including its subject and date.

    A subject is named after its first directory, or is numbered, so that the data list contains no patient ID.
    """
    subjects: dict[tuple[str, ...], str] = {}
    expanded_rows, name_counts = [], Counter[str]()
    for row in rows:
        row_series = _find_usable_series(directory, row)
        patient_keys = [_read_patient_key(series, row["image"]) for series, _ in row_series]
        has_own_directory = row.get("image") != "."
        for key in dict.fromkeys(patient_keys):
            if key in subjects:
                note = f"has the patient ID of {subjects[key]}, so they are listed as one subject"
                print_warning(f"{row['image']} {note}.")
            use_case_name = len(set(patient_keys)) == 1 and has_own_directory
            subjects.setdefault(key, row["case"] if use_case_name else f"subject_{len(subjects) + 1:03d}")
        expanded_rows += [] if row_series else [row]
        for key, (series, cells) in zip(patient_keys, row_series, strict=True):
            subject, date = subjects[key], extract_acquisition(series.planes[0]).date or ""
            name_parts = [subject, date, f"{series.planes[0]['SeriesNumber'] or ''}{series.letter}"]
            name = row["case"] if len(row_series) == 1 and has_own_directory else "_".join(filter(None, name_parts))
            name_counts[name] += 1
            name = name if name_counts[name] == 1 else f"{name}_{name_counts[name]}"
            expanded_rows.append(row | cells | {"case": name, "subject": subject, "date": date})
    return expanded_rows


def _find_usable_series(directory: Path, row: dict[str, str]) -> list[tuple[DicomSeries, dict[str, str]]]:
    """Return (series, data list cells) for each usable series in the row's image directory.

    Return an empty list if the row's label or outline could belong to several series, which only the user can resolve.
    """
    if "image" not in row or not (image_directory := directory / row["image"]).is_dir():
        return []
    files = [file for file in list_files(image_directory) if is_dicom(file)]
    try:
        all_series = group_into_series([plane for file in files for plane in read_planes(file)])
    except InputError:
        return []  # The row is left unchanged, and its validation reports the error.
    usable_series = [series for series in all_series if series.is_usable and series.is_default]
    if len(usable_series) > 1 and {"label", "outline"} & row.keys():
        return []
    series_by_directory = defaultdict(list)
    for series in all_series if usable_series else ():
        if series not in usable_series:
            selector = series.get_selector(all_series)
            print_warning(f"{image_directory}: series {selector} is left out: {series.format_summary()}.")
        plane_directories = {plane.path.parent for plane in series.planes}
        for parent in plane_directories.union(*(path.parents for path in plane_directories)):
            series_by_directory[parent].append(series)
    series_with_cells = []
    for series in usable_series:
        series_directory = Path(os.path.commonpath({plane.path.parent for plane in series.planes}))
        siblings = series_by_directory[series_directory]
        selector = series.get_selector(siblings) if len(siblings) > 1 else ""
        cells = {"image": series_directory.relative_to(directory).as_posix(), "series": selector}
        series_with_cells.append((series, cells if len(all_series) > 1 else {}))
    return series_with_cells


def _read_patient_key(series: DicomSeries, directory_name: str) -> tuple[str, ...]:
    """Return the identity tag values or, for a placeholder ID, the directory name (the study UID at the root)."""
    first_plane = series.planes[0]
    with translate_read_errors(first_plane.path, "DICOM"):
        dataset = pydicom.dcmread(first_plane.path, force=True, specific_tags=IDENTITY_TAGS)
        identity = tuple(str(dataset.get(keyword) or "") for keyword in IDENTITY_TAGS)
    if PLACEHOLDER_ID_PATTERN.fullmatch(identity[0][:MAX_ID_LENGTH]):
        return (first_plane["StudyInstanceUID"] if directory_name == "." else directory_name,)
    return identity
