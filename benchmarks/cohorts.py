"""Write the data lists and seeded simulated cohorts used for the bundled models and the published figures.

    python -m benchmarks.cohorts

Real data is read from RENALKIT_DATA, and all output is written under RENALKIT_WORK (default runs/benchmarks).
"""

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Concatenate, ParamSpec, TypedDict, cast

from renalkit.cohort.data_list import Case, read_data_list
from renalkit.cohort.folds import split_fold
from renalkit.cohort.loading import compute_scan_digest
from renalkit.cohort.synthetic_dataset import (
    COLUMNS,
    IMAGE_STEMS,
    LIST_NAME,
    write_abdomen_cohort,
    write_ct_cohort,
    write_dce_cohort,
)
from renalkit.imaging.io.reader import read_image
from renalkit.measure.curves import Curves, read_cases, read_curves
from renalkit.pipeline.model_registry import open_model
from renalkit.tables.table import Row, read_table, write_table

# Root directory of the real data.
DATA_DIRECTORY = Path(os.environ.get("RENALKIT_DATA", "../shared/data")).resolve()
CURVES_DIRECTORY = DATA_DIRECTORY / "renography"
# Root directory of all benchmark output.
WORK_DIRECTORY = Path(os.environ.get("RENALKIT_WORK", "runs/benchmarks")).resolve()
# Case name suffixes of the axial T2 scans in the test split.
T2_TEST_SUFFIXES = ("08", "21", "33", "39")
# Base random seed of simulated test data.
TEST_SEED = 900
# A kidney whose cross-section at the end of its map is larger than this would have a flat pole in a simulated body.
MAX_CUT_AREA_MM2 = 300
# Case name of the CT with atrophic kidneys, which is excluded from the DCE training anatomies.
ATROPHIC_CASE = "btcv0008"
# Number of cross-validation folds of the abdomen model.
ABDOMEN_FOLD_COUNT = 3
# One in this many BTCV scans is held out from the shipped abdomen model.
ABDOMEN_HOLDOUT_STRIDE = 5
# One in this many CTs, and one in this many subjects with measured curves, is held out for DCE tests.
DCE_HOLDOUT_STRIDE = 4

WriterParams = ParamSpec("WriterParams")


class DceSources(TypedDict):
    """Real inputs of the DCE simulator, keyed by the parameter names of `write_dce_cohort`."""

    anatomy: list[Case]
    curves: list[Curves]


def write_real_data_list(
    dataset_name: str, list_name: str, get_split: Callable[[str], str | None] = lambda case_name: None
) -> list[Case]:
    """Write the data list `list_name` for the labelled scans in subdirectory `dataset_name`, and return its cases."""
    rows = []
    for label_path in sorted((DATA_DIRECTORY / dataset_name).glob("*_label.nii.gz")):
        case_name = label_path.name.removesuffix("_label.nii.gz")
        (image_path,) = [
            path
            for path in label_path.parent.glob(f"{case_name}*")
            if "label" not in path.name and "organs" not in path.name
        ]
        organs_path = label_path.with_name(f"{case_name}_organs.nii.gz")
        groups = {"right_group": "real", "left_group": "real"}
        rows.append(
            {
                "case": case_name,
                "subject": case_name,
                "image": image_path,
                "label": label_path,
                "organs": organs_path,
                "split": get_split(case_name),
            }
            | groups
        )
    write_table(WORK_DIRECTORY / list_name, list(rows[0]), rows)
    return read_data_list(WORK_DIRECTORY / list_name)


def write_anatomy_list() -> list[Case]:
    """Write anatomy.csv with every CT and label map whose kidneys are complete, and return its cases."""
    rows = []
    for dataset_name in ("ct", "ct_more", "anatomy", "anatomy_flare"):
        for label_path in sorted((DATA_DIRECTORY / dataset_name).glob("*_label.nii.gz")):
            name, label = label_path.name.removesuffix("_label.nii.gz"), read_image(label_path).to_canonical()
            image_path, organs_path = (label_path.with_name(f"{name}_{part}.nii.gz") for part in ("image", "organs"))
            cut_mm2 = (label.voxels[..., [0, -1]] > 0).sum(axis=(0, 1)).max() * label.grid.spacing_mm[:2].prod()
            if cut_mm2 < MAX_CUT_AREA_MM2:
                image_path = image_path if image_path.exists() else organs_path
                rows.append({"case": name, "image": image_path, "label": label_path, "organs": organs_path})
    write_table(WORK_DIRECTORY / "anatomy.csv", list(rows[0]), rows)
    return read_data_list(WORK_DIRECTORY / "anatomy.csv")


def group_ct_folds() -> list[list[Case]]:
    """Return the BTCV scans that each fold of `pretrain_abdomen.yaml` holds out."""
    cases = write_anatomy_list()
    folds = [split_fold(cases, fold, ABDOMEN_FOLD_COUNT)[1] for fold in range(ABDOMEN_FOLD_COUNT)]
    return [[case for case in fold if case.name.startswith("btcv")] for fold in folds]


def write_abdomen_training_list() -> None:
    """Write abdomen_anatomy.csv, without the CTs on which the shipped abdomen model is tested."""
    rows = [row.cells for row in read_table(WORK_DIRECTORY / "anatomy.csv", ["case"])]
    test_names = sorted(row["case"] for row in rows if row["case"].startswith("btcv"))[2::ABDOMEN_HOLDOUT_STRIDE]
    training_rows = [row for row in rows if row["case"] not in test_names]
    write_table(WORK_DIRECTORY / "abdomen_anatomy.csv", list(rows[0]), training_rows)


def write_dce_training_lists() -> None:
    """Write dce_anatomy.csv and dce_curves.csv, without the anatomies and curves that the DCE test set uses."""
    excluded_names = {case.name for case in select_dce_test_sources()["anatomy"]} | {ATROPHIC_CASE}
    rows = [row.cells for row in read_table(WORK_DIRECTORY / "anatomy.csv", ["case"])]
    write_table(
        WORK_DIRECTORY / "dce_anatomy.csv", list(rows[0]), [row for row in rows if row["case"] not in excluded_names]
    )
    rows = [row.cells for row in _split_curve_rows()[0]]
    write_table(WORK_DIRECTORY / "dce_curves.csv", list(rows[0]), rows)
    shutil.copytree(CURVES_DIRECTORY / "curves", WORK_DIRECTORY / "curves", dirs_exist_ok=True)


def select_dce_test_sources() -> DceSources:
    """Return three of the real CTs, and the measured curves of a quarter of the subjects."""
    cases = write_real_data_list("ct", "ct.csv")[2::DCE_HOLDOUT_STRIDE]
    return {"anatomy": cases, "curves": [read_curves(row, CURVES_DIRECTORY) for row in _split_curve_rows()[1]]}


def _split_curve_rows() -> tuple[list[Row], list[Row]]:
    rows = read_cases(CURVES_DIRECTORY / "cases.csv")
    test_subjects = set(sorted({cast(str, row.get_text("subject")) for row in rows})[::DCE_HOLDOUT_STRIDE])
    test_rows = [row for row in rows if row.get_text("subject") in test_subjects]
    return [row for row in rows if row not in test_rows], test_rows


def merge_data_lists(output_name: str, *list_paths: Path) -> None:
    """Concatenate data lists into `output_name`, resolving each file path against the directory of its list."""
    rows = []
    for list_path in list_paths:
        for row in read_table(list_path, ["image"]):
            file_paths = {
                column: list_path.parent / row.cells[column] for column in IMAGE_STEMS if row.get_text(column)
            }
            rows.append({**row.cells, **file_paths})
    write_table(WORK_DIRECTORY / output_name, COLUMNS, rows)


def ensure_cohort(
    write_cohort: Callable[Concatenate[Path, WriterParams], Path],
    cohort_name: str,
    *args: WriterParams.args,
    **kwargs: WriterParams.kwargs,
) -> Path:
    """Write a simulated cohort unless its data list exists, and return the path of the list.

    Args:
        write_cohort: Cohort writer whose first parameter is the output directory.
        cohort_name: Name of the output directory, under `WORK_DIRECTORY`.
        *args: Remaining positional arguments of `write_cohort`.
        **kwargs: Keyword arguments of `write_cohort`.
    """
    list_path = WORK_DIRECTORY / cohort_name / LIST_NAME
    return list_path if list_path.exists() else write_cohort(WORK_DIRECTORY / cohort_name, *args, **kwargs)


def main() -> None:
    ct_cases = write_real_data_list("ct", "ct.csv")
    write_anatomy_list()
    write_abdomen_training_list()
    write_dce_training_lists()
    write_real_data_list(
        "mr_t2", "t2.csv", lambda case_name: "test" if case_name.endswith(T2_TEST_SUFFIXES) else "training"
    )

    ensure_cohort(write_dce_cohort, "dce_test", 36, TEST_SEED, **select_dce_test_sources(), measured_probability=0.5)

    polycystic_lists = [
        ensure_cohort(write_ct_cohort, "polycystic_train", 24, 1, kidney_ml=(200, 3000), anatomy=ct_cases),
        # This cohort includes lean subjects, whose spleen and liver are in contact with the kidneys.
        ensure_cohort(
            write_abdomen_cohort, "polycystic_lean", 24, 3, contrast="ct", kidney_ml=(200, 3000), anatomy=ct_cases
        ),
        ensure_cohort(write_ct_cohort, "ct_procedural", 12, 2, kidney_ml=(300, 2500), normal_probability=0.17),
    ]
    merge_data_lists("ct_shipped.csv", WORK_DIRECTORY / "ct.csv", *polycystic_lists)
    digests = open_model("abdomen").card.training_digests
    matching_digests = set(map(compute_scan_digest, read_data_list(WORK_DIRECTORY / "anatomy.csv"))) & set(digests)
    print(f"anatomy.csv has {len(matching_digests)} of the abdomen model's {len(set(digests))} training scans")


if __name__ == "__main__":
    main()
