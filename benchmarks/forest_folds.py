"""Cross-validate the forest, with its default settings, on the abdomen model's folds of the real CTs.

    python -m benchmarks.forest_folds

A fold whose model file exists is scored without retraining.
"""

from pathlib import Path

import monai.bundle
import numpy as np

from benchmarks.abdomen_accuracy import iter_held_out_cts, score_cts
from benchmarks.cohorts import WORK_DIRECTORY, group_ct_folds
from renalkit.tables.table import write_table
from renalkit.utils.bundle_paths import get_bundle_root


def ensure_fold_model(fold: int) -> Path:
    """Train a forest on every fold except `fold`, unless its model file exists, and return the file's path."""
    output_directory = WORK_DIRECTORY / "forest_folds" / str(fold)
    if not (output_directory / "forest.safetensors").exists():
        training_groups = [group for index, group in enumerate(group_ct_folds()) if index != fold]
        rows = [
            {"case": case.name, "image": case.image, "label": case.label} for group in training_groups for case in group
        ]
        write_table(output_directory / "cases.csv", list(rows[0]), rows)
        config_path = str(get_bundle_root() / "configs" / "train_forest.yaml")
        monai.bundle.run(
            "training", config_file=config_path, data_list=output_directory / "cases.csv", output_dir=output_directory
        )
    return output_directory / "forest.safetensors"


if __name__ == "__main__":
    score_cts((entry[1:] for entry in iter_held_out_cts(ensure_fold_model)), np.random.default_rng(0))
