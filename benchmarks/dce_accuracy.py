"""Score the DCE cascade's parts and transit times on the simulated test set.

python -m benchmarks.dce_accuracy [--model FILE] [--set dce_test]
"""

import argparse
import json
from collections import defaultdict

import numpy as np

import renalkit
from benchmarks.cohorts import WORK_DIRECTORY
from renalkit.cohort.data_list import read_data_list
from renalkit.cohort.metrics import compute_overlap_scores, extract_part_label
from renalkit.imaging.geometry import SIDE_NAMES
from renalkit.imaging.substructures import Part

# Keys of the transit times, in both the report and truth.json.
TRANSIT_FIELDS = ("calyceal_transit_s", "renal_transit_s")


def classify_transit_time(measured_s: float | None, true_s: float | None, frame_times_s: np.ndarray) -> str:
    """Return the outcome category of a measured transit time. All times are relative to the bolus arrival.

    A null measurement is correct if `true_s` is in the last frame interval, since one frame cannot confirm an arrival.
    """
    if true_s is None or true_s > frame_times_s[-1]:
        return "true negative" if measured_s is None else "false positive"
    if measured_s is None:
        return "true negative" if true_s > frame_times_s[-2] else "false negative"
    interval_s = np.diff(frame_times_s)[np.searchsorted(frame_times_s, true_s) - 1]
    return "within a frame" if abs(measured_s - true_s) <= interval_s else "error over a frame"


def evaluate_simulated_series(arguments: argparse.Namespace) -> None:
    """Print the Dice by part and kidney group, and the count of each transit time outcome."""
    dice_scores, outcomes_by_field = defaultdict(list), defaultdict(list)
    for case in read_data_list(WORK_DIRECTORY / arguments.set / "cases.csv"):
        result = renalkit.segment_dce(case.image, model=arguments.model)
        label, parts = (renalkit.read_image(case.image.with_name(f"{stem}.nii.gz")) for stem in ("label", "parts"))
        truth = json.loads(case.image.with_name("truth.json").read_text())
        mask_label_pairs = {"parenchyma": (result.mask, label)}
        for part in (Part.CORTEX, Part.MEDULLA, Part.PELVIS) if result.parts else ():
            mask_label_pairs[part.name.lower()] = (
                extract_part_label(result.mask, result.parts, part),
                extract_part_label(label, parts, part),
            )
        frame_times_s = (scan := result.segmentation.scan).frame_times_s - scan.arrival_s
        for side, group in case.groups.items():
            for name, pair in mask_label_pairs.items():
                if scores := compute_overlap_scores(*pair, side):
                    dice_scores[name, group].append(scores["dice"])
            kidney_report = result.report[SIDE_NAMES[side]] or {}
            for name in TRANSIT_FIELDS:
                outcomes_by_field[name].append(
                    classify_transit_time(kidney_report.get(name), truth[SIDE_NAMES[side]][name], frame_times_s)
                )
    for (name, group), values in sorted(dice_scores.items()):
        print(f"{name}, {group}: {len(values)} kidneys, mean Dice {np.mean(values):.3f}, lowest {min(values):.3f}")
    for name, outcomes in outcomes_by_field.items():
        print(name, {outcome: outcomes.count(outcome) for outcome in sorted(set(outcomes))})


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--model")
    parser.add_argument("--set", default="dce_test")
    evaluate_simulated_series(parser.parse_args())
