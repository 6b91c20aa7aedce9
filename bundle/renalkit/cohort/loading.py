"""Loading of a case's files, and validation of a whole cohort before a long-running job."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import numpy as np
from tqdm import tqdm

from renalkit.cohort.data_list import Case
from renalkit.cohort.failures import format_failure_list
from renalkit.imaging.grid_alignment import align_to_grid
from renalkit.imaging.image import Image
from renalkit.imaging.io.reader import read_image
from renalkit.imaging.labels import read_label
from renalkit.imaging.substructures import ORGAN_NAMES_FILE, STORED_PARTS, Organ
from renalkit.pipeline.guidance import Guidance, load_guidance
from renalkit.pipeline.scan_loading import ScanType, load_scan
from renalkit.utils.atomic_io import compute_content_digest
from renalkit.utils.concurrency import map_in_parallel
from renalkit.utils.errors import InputError, print_warning, translate_read_errors
from renalkit.utils.text_io import read_json

SCAN_DIGEST_LENGTH = 12  # hexadecimal characters

LoadedT = TypeVar("LoadedT")


def load_case_scan(case: Case, scan_type: ScanType) -> Image:
    case.require_valid()
    return load_scan(case.image, scan_type, case.options)


def load_case_label(case: Case, scan: Image) -> Image:
    if case.label is None:
        raise InputError(f"{case.image}: it has no label. Give one in the data list, or take the row out.")
    parsed_label = read_label(case.label, scan, case.options)
    for segment_name, volume_ml in parsed_label.embedded_segments:
        cause = f"{volume_ml:.0f} mL of {segment_name} lies in or on a kidney, and is not in its kidney_values"
        print_warning(f"{case.label}: {cause}.")
    label = parsed_label.mask
    if not label.voxels.any():
        raise InputError(f"{case.label}: no kidney is labelled. Say which values are kidneys with --kidney-values.")
    return label


def load_case_parts(case: Case, label: Image) -> Image:
    """Return the case's `Part` label on the grid of its kidney `label`. It is all zeros if the case has none."""
    if case.parts is None:
        return label.replace_voxels(np.zeros_like(label.voxels))
    parts = read_image(case.parts)
    if parts.frames > 1 or not np.isin(parts.voxels, [0, *STORED_PARTS]).all():
        meanings = ", ".join(f"{part.value} {part.name.lower()}" for part in STORED_PARTS)
        raise InputError(f"{case.parts}: a parts label is one volume with only the values {meanings}. Correct it.")
    return label.replace_voxels(align_to_grid(parts, label))


def read_organ_names(case: Case) -> dict[int, str] | None:
    """Return the name of each value of the case's `organs` label, or None if no file beside it names them."""
    if case.organs is None or not (path := case.organs.with_name(ORGAN_NAMES_FILE)).is_file():
        return None
    with translate_read_errors(path, 'the names of values, as in {"44": "liver"}'):
        return {int(value): str(name) for value, name in read_json(path).items()}


def load_case_organs(case: Case, label: Image) -> Image:
    """Return the case's `Organ` label on the grid of its kidney `label`. It is all zeros if its values are unnamed."""
    organs = np.zeros_like(label.voxels, np.uint8)
    if case.organs and (names := read_organ_names(case)):
        values = align_to_grid(read_image(case.organs), label)
        for value, name in names.items():
            if organ := Organ.__members__.get("_".join(name.upper().split())):
                organs[values == value] = organ
    return label.replace_voxels(organs)


def load_case_outline(case: Case, scan: Image) -> Guidance | None:
    # `kidney_values` applies to the label. An outline contains only kidneys.
    return load_guidance(case.outline, scan, replace(case.options, kidney_values=None)) if case.outline else None


def compute_scan_digest(case: Case) -> str:
    return compute_content_digest([case.image])[:SCAN_DIGEST_LENGTH]


def load_all(cases: list[Case], load_case: Callable[[Case], LoadedT], description: str) -> list[LoadedT]:
    """Apply `load_case` to every case in parallel. If any case fails, raise one InputError that lists all failures."""
    with tqdm(total=len(cases), desc=description, unit="case", mininterval=1) as progress:

        def try_load_case(case: Case) -> LoadedT | InputError:
            try:
                case.require_valid()
                return load_case(case)
            except InputError as error:
                # Return a new exception, because the original's traceback would keep the scan in memory.
                return InputError(str(error))
            finally:
                progress.update()

        outcomes = map_in_parallel(try_load_case, cases)
    pairs = zip(cases, outcomes, strict=True)
    failures = {case.name: str(outcome) for case, outcome in pairs if isinstance(outcome, InputError)}
    if failures:
        raise InputError(f"{len(failures)} of {len(cases)} cases cannot be used:{format_failure_list(failures)}")
    return [outcome for outcome in outcomes if not isinstance(outcome, InputError)]
