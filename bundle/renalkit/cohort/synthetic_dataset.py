"""Generation of simulated cohorts and their data lists."""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from renalkit.cohort.anatomies import load_case_anatomy
from renalkit.cohort.data_list import Case
from renalkit.imaging.geometry import SIDE_NAMES
from renalkit.imaging.image import Image
from renalkit.imaging.io.nifti import write_nifti
from renalkit.imaging.io.sidecar import build_sidecar_content
from renalkit.imaging.random_fields import draw_log_uniform
from renalkit.measure.curves import Curves
from renalkit.simulate.anatomy import Anatomy
from renalkit.simulate.dce.protocol import DceProtocol, draw_dce_protocol
from renalkit.simulate.dce.series import simulate_dce
from renalkit.simulate.structural.scans import KIDNEY_ML_RANGE, SimulatedScan, simulate_abdomen, simulate_ct
from renalkit.tables.table import read_table, write_table
from renalkit.utils.atomic_io import PathLike, write_directory_atomically, write_json
from renalkit.utils.concurrency import map_in_parallel
from renalkit.utils.errors import InputError, require_between

LIST_NAME = "cases.csv"
IMAGE_STEMS = ("image", "label", "outline", "parts")
COLUMNS = ["case", "subject", *IMAGE_STEMS, "right_group", "left_group", "simulated"]
MAX_CASE_COUNT = 10_000  # also the multiplier of the cohort's seed, so that the seeds of cases never collide
ANATOMY_CACHE_SIZE = 3

# (images by file stem, JSON documents by file stem, group by side) of one case.
SimulatedCase = tuple[dict[str, Image], dict[str, Any], dict[int, str]]


def write_ct_cohort(
    output_directory: PathLike,
    count: int = 1,
    seed: int = 0,
    *,
    kidney_ml: tuple[float, float] | None = None,
    normal_probability: float = 0.0,
    anatomy: list[Case] | None = None,
    spacing_mm: float = 1.5,
) -> Path:
    """Write simulated CT cases, and return the path of their data list.

    Args:
        output_directory: Directory for the cases and the data list.
        count: Number of cases.
        seed: Random seed of the cohort.
        kidney_ml: (minimum, maximum) volume in mL of polycystic kidneys. If None, all kidneys are normal.
        normal_probability: Fraction of the cases that have normal kidneys although `kidney_ml` is set.
        anatomy: Labelled real cases that supply the anatomy.
        spacing_mm: Voxel spacing in mm.
    """

    def simulate_case(index: int, case_seed: int, source: Anatomy | None) -> SimulatedCase:
        is_normal = int((index + 1) * normal_probability) > int(index * normal_probability)
        size_ml = None if is_normal else _draw_kidney_ml(kidney_ml, case_seed)
        return _describe_scan(simulate_ct(case_seed, kidney_ml=size_ml, anatomy=source, spacing_mm=spacing_mm), size_ml)

    return _write_cohort(Path(output_directory), "ct", count, seed, anatomy, simulate_case)


def write_abdomen_cohort(
    output_directory: PathLike,
    count: int = 1,
    seed: int = 0,
    *,
    contrast: str = "t2",
    kidney_ml: tuple[float, float] | None = None,
    anatomy: list[Case] | None = None,
    growth_percent: float | None = None,
) -> Path:
    """Write simulated MRI or CT cases of any contrast, and return the path of their data list.

    Args:
        output_directory: Directory for the cases and the data list.
        count: Number of cases.
        seed: Random seed of the cohort.
        contrast: Image contrast, such as "t2" or "ct".
        kidney_ml: (minimum, maximum) volume in mL of polycystic kidneys. If None, all kidneys are normal.
        anatomy: Labelled real cases that supply the anatomy.
        growth_percent: If given, each case is a follow-up of the same seed's, with kidneys larger by this much.
    """

    def simulate_case(index: int, case_seed: int, source: Anatomy | None) -> SimulatedCase:
        size_ml = _draw_kidney_ml(kidney_ml, case_seed)
        case = simulate_abdomen(case_seed, contrast, kidney_ml=size_ml, anatomy=source, growth_percent=growth_percent)
        return _describe_scan(case, size_ml)

    return _write_cohort(Path(output_directory), contrast, count, seed, anatomy, simulate_case)


def write_dce_cohort(
    output_directory: PathLike,
    count: int = 1,
    seed: int = 0,
    *,
    protocol: DceProtocol | None = None,
    wide: bool = False,
    anatomy: list[Case] | None = None,
    curves: list[Curves] | None = None,
    measured_probability: float = 1.0,
) -> Path:
    """Write simulated DCE-MRI series, and return the path of their data list.

    Args:
        output_directory: Directory for the cases and the data list.
        count: Number of cases.
        seed: Random seed of the cohort.
        protocol: Acquisition protocol of every case. If None, each case has a random protocol.
        wide: Whether random protocols extend beyond the clinical range, for training.
        anatomy: Labelled real cases that supply the anatomy.
        curves: Measured curves to sample from.
        measured_probability: Probability that a case follows one of `curves`.
    """

    def simulate_case(index: int, case_seed: int, source: Anatomy | None) -> SimulatedCase:
        random = np.random.default_rng(case_seed)
        case_protocol = protocol or draw_dce_protocol(random, wide=wide)
        measured = curves[random.integers(len(curves))] if curves and random.random() < measured_probability else None
        case = simulate_dce(case_seed, case_protocol, anatomy=source, curves=measured)
        times_s = {"calyceal_transit_s": case.calyceal_transit_s, "renal_transit_s": case.renal_transit_s}
        truth = _build_ground_truth(case.label, gfr_ml_min=case.gfr_ml_min, **times_s)
        documents = {"image": build_sidecar_content(case.series), "truth": truth | {"protocol": asdict(case_protocol)}}
        return {"image": case.series, "label": case.label, "parts": case.parts}, documents, case.groups

    return _write_cohort(Path(output_directory), "dce", count, seed, anatomy, simulate_case)


def _draw_kidney_ml(range_ml: tuple[float, float] | None, seed: int) -> float | None:
    for limit_ml in range_ml or ():
        require_between("kidney_ml", limit_ml, *KIDNEY_ML_RANGE)
    return range_ml and float(np.clip(draw_log_uniform(*range_ml, np.random.default_rng(seed)), *range_ml))


def _describe_scan(case: SimulatedScan, polycystic_ml: float | None) -> SimulatedCase:
    images = dict(zip(IMAGE_STEMS, (case.scan, case.label, case.outline, case.parts), strict=True))
    truth = _build_ground_truth(case.label, gfr_ml_min={}, cyst_volume_ml=case.cyst_ml)
    return images, {"truth": truth}, dict.fromkeys(SIDE_NAMES, "polycystic" if polycystic_ml else "simulated normal")


def _write_cohort(
    output_directory: Path,
    prefix: str,
    count: int,
    seed: int,
    anatomy: list[Case] | None,
    simulate_case: Callable[[int, int, Anatomy | None], SimulatedCase],
) -> Path:
    require_between("count", count, 1, MAX_CASE_COUNT, is_integer=True)
    require_between("seed", seed, 0, 2**31, is_integer=True)
    _reject_non_simulated_files(output_directory)
    load_anatomy = lru_cache(ANATOMY_CACHE_SIZE)(lambda index: load_case_anatomy(anatomy[index]) if anatomy else None)

    def write_case(index: int) -> dict[str, str]:
        name, source_index = f"{prefix}_{seed}_{index:03d}", index * len(anatomy or []) // count
        images, documents, groups = simulate_case(index, seed * MAX_CASE_COUNT + index, load_anatomy(source_index))
        subdirectory = Path(name if count > 1 else ".")
        with write_directory_atomically(output_directory / subdirectory) as staging_directory:
            for stem, image in images.items():
                write_nifti(staging_directory / f"{stem}.nii.gz", image.voxels, image.affine)
            for stem, document in documents.items():
                write_json(staging_directory / f"{stem}.json", document)
        progress.update()
        row = {"case": name, "subject": anatomy[source_index].subject if anatomy else name, "simulated": "yes"}
        row |= {stem: (subdirectory / f"{stem}.nii.gz").as_posix() for stem in images}
        return row | {f"{SIDE_NAMES[side]}_group": group for side, group in groups.items()}

    with tqdm(total=count, desc="simulating", unit="case", mininterval=1, disable=count == 1) as progress:
        write_table(output_directory / LIST_NAME, COLUMNS, map_in_parallel(write_case, range(count)))
    return output_directory / LIST_NAME


def _reject_non_simulated_files(output_directory: Path) -> None:
    """Raise InputError if a file to be overwritten is not simulated. Real data can have the same file names."""
    list_path = output_directory / LIST_NAME
    if list_path.is_file() and all(row.get_text("simulated") == "yes" for row in read_table(list_path, ["case"])):
        return
    for path in filter(Path.exists, (list_path, *(output_directory / f"{stem}.nii.gz" for stem in IMAGE_STEMS))):
        raise InputError(f"{path} is not from a simulation and would be overwritten. Write elsewhere.")


def _build_ground_truth(label: Image, **values_by_side: Mapping[int, float | None]) -> dict[str, Any]:
    """Return each kidney's volume and other values by side name, or None for an absent kidney."""
    truth: dict[str, Any] = dict.fromkeys(SIDE_NAMES.values())
    for side, name in SIDE_NAMES.items():
        if volume_ml := np.count_nonzero(label.voxels == side) * label.grid.voxel_volume_ml:
            truth[name] = {"volume_ml": volume_ml} | {key: values.get(side) for key, values in values_by_side.items()}
    return truth
