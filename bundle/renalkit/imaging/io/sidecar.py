"""The JSON sidecar of a NIfTI file, written by renalkit or dcm2niix."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from renalkit.imaging.frame_times import MIN_FRAME_STEP_S, make_uniform_times_s, validate_frame_times_s
from renalkit.imaging.image import Acquisition, Image
from renalkit.imaging.io.acquisition_metadata import describe_preparation, parse_patient_attributes
from renalkit.tables.column_aliases import normalize_column_name
from renalkit.tables.number_parsing import parse_number
from renalkit.utils.errors import InputError
from renalkit.utils.text_io import read_json


@dataclass(frozen=True, eq=False)
class Sidecar:
    files: tuple[Path, ...] = ()
    frame_times_s: np.ndarray | None = None
    acquisition: Acquisition = field(default_factory=Acquisition)
    acquisition_time: str | None = None  # dcm2niix's AcquisitionTime, as HH:MM:SS.
    repetition_time_s: float | None = None  # The TR, even if it is too long for a spoiled gradient echo sequence.


def get_sidecar_path(image_path: Path) -> Path:
    return (image_path.with_suffix("") if image_path.suffix.lower() == ".gz" else image_path).with_suffix(".json")


def read_sidecar(image_path: Path, frame_count: int) -> Sidecar:
    """Read the sidecar of `image_path`, an image of `frame_count` frames. Return an empty Sidecar if there is none."""
    path = get_sidecar_path(image_path)
    if not path.is_file():
        return Sidecar()
    content = read_json(path)
    if not isinstance(content, dict):
        raise InputError(f'{path}: it must contain one JSON object, such as {{"frame_times_s": [0, 3.3, 6.6]}}.')
    fields = {normalize_column_name(key): value for key, value in content.items() if value not in (None, "")}

    def get_field(*keys: str) -> Any:
        return next((fields[key] for key in keys if key in fields), None)

    def get_number(*keys: str) -> float | None:
        return None if get_field(*keys) is None else parse_number(str(get_field(*keys)), f"{path}, {keys[0]}")

    # dcm2niix's RepetitionTime is the DICOM TR, unless it has measured the frame step and moved the TR to
    # RepetitionTimeExcitation. Only an echo-planar sequence acquires a whole frame in one TR.
    repetition_s, excitation_s = get_number("repetitiontime") or 0.0, get_number("tr_s", "repetitiontimeexcitation")
    is_echo_planar = "EP" in re.findall(r"[A-Z]+", str(get_field("scanningsequence")))
    frame_step_s = repetition_s if is_echo_planar or excitation_s not in (None, repetition_s) else 0.0
    listed_times_s = get_field("frame_times_s", "volumetiming", "frametimesstart") if frame_count > 1 else None
    agent, modality = get_field("agent", "contrastbolusingredient", "contrastbolusagent"), get_field("modality")
    acquisition = Acquisition(
        modality and str(modality),
        excitation_s or (repetition_s if 0 < repetition_s < MIN_FRAME_STEP_S else None),
        get_number("flip_deg", "flipangle"),
        get_number("field_t", "magneticfieldstrength"),
        agent and str(agent),
        describe_preparation(lambda keyword: get_field(keyword.lower()), 1000 * (get_number("inversiontime") or 0)),
        **parse_patient_attributes(lambda keyword: get_field(keyword.lower())),
    )
    times_s = make_uniform_times_s(frame_step_s, frame_count)
    if listed_times_s is not None:
        times_s = validate_frame_times_s(listed_times_s, frame_count, path)
    return Sidecar((path,), times_s, acquisition, get_field("acquisitiontime"), excitation_s or repetition_s or None)


def build_sidecar_content(series: Image) -> dict[str, Any]:
    """Return the frame times and acquisition parameters of `series` as sidecar JSON values."""
    acquisition = series.acquisition
    times_s = None if series.frame_times_s is None else series.frame_times_s.round(4).tolist()
    parameters = {"TR_s": acquisition.tr_s, "flip_deg": acquisition.flip_deg, "field_T": acquisition.field_t}
    return {"frame_times_s": times_s, **parameters, "agent": acquisition.agent}
