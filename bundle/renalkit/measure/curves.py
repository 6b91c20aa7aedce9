"""Signal curves of the aorta and kidneys, and their table input and output."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from renalkit.imaging.frame_times import validate_frame_times_s
from renalkit.imaging.geometry import SIDE_NAMES
from renalkit.imaging.image import Acquisition
from renalkit.tables.table import Row, read_table, write_table
from renalkit.utils.atomic_io import PathLike
from renalkit.utils.errors import InputError

PER_SIDE_COLUMNS = [f"{name}_{column}" for name in SIDE_NAMES.values() for column in ("volume_ml", "t1_s")]
# Each of these columns affects the GFR, so a header that nearly matches one is rejected.
ASSUMED_COLUMNS = (*PER_SIDE_COLUMNS, "tr_s", "flip_deg", "field_t", "blood_t1_s", "haematocrit")
KIDNEY_COLUMNS = [f"{name}_kidney" for name in SIDE_NAMES.values()]


@dataclass(frozen=True, eq=False)
class Curves:
    """Raw mean signal curves, (frames,). `kidneys`, parenchymal `volumes_ml` and measured T1 are keyed by side."""

    times_s: np.ndarray
    aorta: np.ndarray
    kidneys: dict[int, np.ndarray]
    volumes_ml: dict[int, float]
    acquisition: Acquisition
    kidney_t1_s: dict[int, float] = field(default_factory=dict)


def read_cases(path: PathLike) -> list[Row]:
    rows = read_table(path, ("case", "curves"), (*ASSUMED_COLUMNS, "age_years", "agent"), strict=ASSUMED_COLUMNS)
    if not rows:
        raise InputError(f"{path}: it lists no cases. Add a row for each.")
    return rows


def write_curves(path: Path, columns: dict[str, np.ndarray]) -> None:
    rows = [dict(zip(columns, row.tolist(), strict=True)) for row in np.transpose(list(columns.values()))]
    write_table(path, list(columns), rows)


def read_curves(case: Row, base_directory: Path) -> Curves:
    """Read the curve table of `case`, whose path is relative to `base_directory`."""
    if (relative_path := case.get_text("curves")) is None:
        raise InputError(f"{case.location}: curves is empty. Give the path of the case's curve table.")
    path = base_directory / relative_path.replace("\\", "/")
    rows = read_table(path, ("time_s", "aorta"), KIDNEY_COLUMNS, strict=KIDNEY_COLUMNS)

    def read_column(name: str) -> np.ndarray:
        return np.array([row.require_number(name) for row in rows])

    sides = {side: name for side, name in SIDE_NAMES.items() if any(row.get_number(f"{name}_kidney") for row in rows)}
    if not sides:
        raise InputError(f"{path}: it has no right_kidney or left_kidney values. Add a column for each kidney.")
    for side, name in SIDE_NAMES.items():
        if side not in sides and case.get_number(f"{name}_volume_ml"):
            raise InputError(
                f"{path}: it has no {name}_kidney values, though the case gives that kidney a volume. Head its column "
                f"{name}_kidney, or empty {name}_volume_ml."
            )
    volumes_ml = {side: case.require_number(f"{name}_volume_ml") for side, name in sides.items()}
    t1_s = {side: value for side, name in sides.items() if (value := case.get_number(f"{name}_t1_s")) is not None}
    if not all(1 <= volume <= 10_000 for volume in volumes_ml.values()):
        raise InputError(f"{case.location}: a kidney's volume is outside 1-10,000 mL. Give millilitres.")
    if not all(0.1 <= value <= 5 for value in t1_s.values()):
        raise InputError(f"{case.location}: a kidney's T1 is outside 0.1-5 s. Give seconds, or leave it empty.")
    times_s, aorta = validate_frame_times_s(read_column("time_s"), len(rows), path), read_column("aorta")
    kidneys = {side: read_column(f"{name}_kidney") for side, name in sides.items()}
    tr_s, flip_deg, field_t = map(case.get_number, ("tr_s", "flip_deg", "field_t"))
    acquisition = Acquisition("MR", tr_s, flip_deg, field_t, case.get_text("agent"))
    return Curves(times_s, aorta, kidneys, volumes_ml, acquisition, t1_s)
