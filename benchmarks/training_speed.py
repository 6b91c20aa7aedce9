"""Time the forest's inference, and its training to the Dice of the baseline forest."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks.cohorts import WORK_DIRECTORY
from benchmarks.inputs import load_real_ct
from benchmarks.timing import measure_median_s, print_comparison, time_call
from renalkit.cohort.data_list import read_data_list
from renalkit.cohort.folds import split_fold
from renalkit.cohort.metrics import compute_overlap_scores
from renalkit.forest.config import ForestConfig
from renalkit.forest.training import extract_examples, train_forests
from renalkit.forest.trees import Forest
from renalkit.imaging.image import Image
from renalkit.imaging.slice_outline import Outlines
from renalkit.pipeline.forest_model import serialize_forests
from renalkit.pipeline.guidance import Guidance
from renalkit.pipeline.model_base import Model
from renalkit.pipeline.model_registry import open_model

# Number of folds into which the real CTs are split. Fold 0 is the test set.
FOLD_COUNT = 5
# (trees, samples per tree) settings, tried in order until the forest reaches the baseline's Dice. Heuristic.
TRAINING_SIZES = ((4, 10_000), (4, 20_000), (8, 40_000))


def compute_mean_dice(mask_label_pairs: Iterable[tuple[Image, Image]]) -> float:
    """Return the mean Dice over both kidneys of every (mask, label) pair."""
    return float(
        np.mean(
            [
                scores["dice"]
                for mask, label in mask_label_pairs
                for side in (1, 2)
                if (scores := compute_overlap_scores(mask, label, side))
            ]
        )
    )


def time_forest() -> None:
    """Compare the forest with the baseline. Both train on the same preloaded real scans, and are scored on fold 0."""
    from benchmarks.peers import BaselineForest

    training_cases, test_cases = (
        [load_real_ct(case.name) for case in cases]
        for cases in split_fold(read_data_list(WORK_DIRECTORY / "ct.csv"), 0, FOLD_COUNT)
    )
    bundled_model = open_model("forest")

    def predict_mask(model: Model, scan: Image, outlines: Outlines) -> Image:
        return model.segment(scan, Guidance(outlines)).mask

    # Warm up both on one scan, so that the timings exclude loading and compilation.
    BaselineForest(bundled_model.recipe).fit(training_cases[:1])
    warm_up_config = replace(
        bundled_model.recipe, stages=tuple(replace(stage, trees=1) for stage in bundled_model.recipe.stages)
    )
    train_forests(warm_up_config, extract_examples(warm_up_config, *training_cases[0], "0"))
    baseline_training_s, baseline = time_call(lambda: BaselineForest(bundled_model.recipe).fit(training_cases))
    target_dice = compute_mean_dice((baseline.segment(scan, outlines), label) for scan, label, outlines in test_cases)
    scan, _, outlines = load_real_ct("btcv0040")
    baseline_inference_s = measure_median_s(lambda: baseline.segment(scan, outlines))
    for model_name, model in (("forest", bundled_model), ("abdomen model", open_model("abdomen"))):
        renalkit_s = measure_median_s(partial(predict_mask, model, scan, outlines))
        print_comparison(
            f"CT from outlines, btcv0040, in memory: the {model_name}", renalkit_s, "stock forest", baseline_inference_s
        )
    for tree_count, sample_count in TRAINING_SIZES:
        config = replace(
            bundled_model.recipe,
            stages=tuple(
                replace(stage, trees=tree_count, samples_per_tree=sample_count) for stage in bundled_model.recipe.stages
            ),
        )

        def run_training(config: ForestConfig = config) -> list[Forest]:
            return train_forests(
                config,
                [
                    example
                    for index, case in enumerate(training_cases)
                    for example in extract_examples(config, *case, str(index))
                ],
            )

        renalkit_s, forests = time_call(run_training)
        if (
            achieved_dice := compute_mean_dice(
                (
                    predict_mask(
                        replace(bundled_model, recipe=config, arrays=serialize_forests(forests), networks={}),
                        scan,
                        outlines,
                    ),
                    label,
                )
                for scan, label, outlines in test_cases
            )
        ) >= target_dice:
            break
    print_comparison(
        f"Forest training, {len(training_cases)} scans (Dice {achieved_dice:.3f})",
        renalkit_s,
        f"stock forest (Dice {target_dice:.3f})",
        baseline_training_s,
    )
