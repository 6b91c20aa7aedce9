"""Comparison of a fine-tuned cascade with the model that it started from."""

from dataclasses import replace
from typing import Any

import numpy as np

from renalkit.cohort.data_list import Case
from renalkit.cohort.loading import load_case_label, load_case_scan
from renalkit.imaging.geometry import SIDE_NAMES
from renalkit.imaging.overlap import compute_mask_dice
from renalkit.imaging.substructures import Part
from renalkit.pipeline.model_base import Model
from renalkit.workflow.datasets import StageDataset
from renalkit.workflow.tracking import Tracker

DRIFT_SAMPLE_COUNT = 8


def select_better_model(
    earlier: Model, model: Model, cases: list[Case], dataset: StageDataset, tracker: Tracker
) -> Model:
    """Score both whole models, log and print the scores, and return `model` unless `earlier` has the higher Dice.

    Args:
        earlier: The model that training started from.
        model: The fine-tuned model.
        cases: The validation cases.
        dataset: The segmenter's training samples.
        tracker: The MLflow tracker.
    """
    scores = []
    for case in cases:
        scan = load_case_scan(case, model.card.scan_kind)
        label = load_case_label(case, scan).voxels
        masks = [entry.segment(scan).mask.voxels for entry in (earlier, model)]
        sides = [side for side in SIDE_NAMES if any((voxels == side).any() for voxels in (label, *masks))]
        scores += [[compute_mask_dice(mask == side, label == side) for mask in masks] for side in sides]
    before, after = np.mean(scores, axis=0).tolist()
    metrics = {"validation_dice_before": before, "validation_dice_after": after}
    print(f"Validation Dice over {len(scores)} kidneys: {before:.3f} before fine-tuning, and {after:.3f} after.")
    if dataset.simulated_share:
        for part, percent in _measure_drift_percent(earlier, model, dataset).items():
            metrics[f"simulated_{part.name.lower()}_volume_change_percent"] = percent
            print(f"On simulated scans, the {part.name.lower()} volume changed by {percent:+.1f}%.")
    tracker.log_metrics(metrics)
    if after < before:
        print("Fine-tuning made the model worse, so the starting model is saved unchanged.")
    return earlier if after < before else model


def _measure_drift_percent(earlier: Model, model: Model, dataset: StageDataset) -> dict[Part, float]:
    """Return the change in each part's predicted volume on fixed simulated samples, which no label covers."""
    samples: Any = replace(dataset, source=None, is_held_out=True)
    images = [np.ascontiguousarray(samples[index]["image"]) for index in range(DRIFT_SAMPLE_COUNT)]
    runners = [entry.get_runner("segmenter") for entry in (earlier, model)]
    before, after = (np.sum([run(image)[1:].sum(axis=(1, 2, 3)) for image in images], axis=0) for run in runners)
    parts = [Part.CYST if part == Part.CYST_WALL else part for part in model.recipe.parts]
    is_part = {part: np.equal(parts, part) for part in parts if part != Part.MASS}  # Too few samples have a mass.
    return {part: float(100 * (after[rows].sum() / before[rows].sum() - 1)) for part, rows in is_part.items()}
