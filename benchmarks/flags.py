"""Count the flags on failed and on accurate masks, for artificially degraded held-out scans.

python -m benchmarks.flags [forest] [dce] [--seed N]
"""

import argparse
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
from scipy import ndimage

from benchmarks.abdomen_accuracy import FAILED_DICE_THRESHOLD, format_flag_counts, read_labelled_scans
from benchmarks.cohorts import WORK_DIRECTORY
from renalkit.cohort.data_list import read_data_list
from renalkit.cohort.loading import load_case_label, load_case_scan
from renalkit.cohort.metrics import compute_overlap_scores
from renalkit.imaging.geometry import find_bounding_box
from renalkit.imaging.image import Image
from renalkit.imaging.outline_extraction import extract_slice_outline
from renalkit.imaging.outline_perturbation import perturb_outline
from renalkit.pipeline.guidance import Guidance
from renalkit.pipeline.model_registry import open_model
from renalkit.pipeline.report_builder import build_result
from renalkit.pipeline.scan_loading import load_scan
from renalkit.pipeline.segmentation import Segmentation
from renalkit.qc.flags import NEEDS_REVIEW_CODES

# Margin around the labelled kidneys to which each CT is cropped, in mm. Heuristic.
CROP_MARGIN_MM = 70

# The name of a degradation condition, the segmentation under that condition, and the reference label.
Trial = tuple[str, Segmentation, Image]


def run_forest_trials(rng: np.random.Generator) -> Iterator[Trial]:
    """Run the bundled forest on the CTs outside its training set, under each degradation of the scan or outlines."""
    for _, scan, label in read_labelled_scans("ct_more/*"):
        box = find_bounding_box(label.voxels, np.ceil(CROP_MARGIN_MM / label.grid.spacing_mm))
        scan, label = scan.crop(box).to_canonical(), label.crop(box).to_canonical()
        hu, spacing_mm = scan.voxels, scan.grid.spacing_mm
        kidneys = {side: label.replace_voxels(label.voxels == side) for side in (1, 2)}

        def draw_guidance(
            position: float = 0.5, error_mm: float = 0.0, shift_mm: float = 0.0, kidneys: dict[int, Image] = kidneys
        ) -> Guidance:
            translation = np.eye(4)
            translation[1, 3] = shift_mm
            return Guidance(
                {
                    side: [
                        perturb_outline(extract_slice_outline(kidney, 2, position), error_mm, rng).transform(
                            translation
                        )
                    ]
                    for side, kidney in kidneys.items()
                }
            )

        inputs_by_condition = {
            "clean": (hu, draw_guidance()),
            "noise": (hu + rng.standard_normal(hu.shape, np.float32) * rng.uniform(30, 400), draw_guidance()),
            "blur": (ndimage.uniform_filter(hu, np.ceil(rng.uniform(4, 22) / spacing_mm).astype(int)), draw_guidance()),
            "low contrast": (30 + (hu - 30) * np.float32(rng.uniform(0.1, 0.5)), draw_guidance()),
            "outline at a pole": (hu, draw_guidance(position=rng.choice([0.04, 0.1, 0.9, 0.96]))),
            "perturbed outline": (hu, draw_guidance(error_mm=rng.uniform(3, 10))),
            "shifted outline": (hu, draw_guidance(shift_mm=rng.choice([-1, 1]) * rng.uniform(8, 40))),
        }
        for condition, (voxels, guidance) in inputs_by_condition.items():
            yield condition, open_model("forest").segment(scan.replace_voxels(voxels), guidance), label


def degrade_series(series: Image, condition: str, rng: np.random.Generator) -> Image:
    """Return `series` with "noise", "blur" or "motion" applied. Any other `condition` drops the late frames."""
    voxels = series.voxels.astype(np.float32)
    if condition == "noise":
        voxels = np.abs(voxels + rng.standard_normal(voxels.shape, np.float32) * rng.uniform(100, 900))
    elif condition == "blur":
        voxels = ndimage.uniform_filter(voxels, [1, *np.ceil(rng.uniform(4, 14) / series.grid.spacing_mm).astype(int)])
    elif condition == "motion":
        axis, shift_sd_mm = int(np.abs(series.affine[2, :3]).argmax()), rng.uniform(8, 30)
        shifts_voxels = np.rint(rng.normal(0, shift_sd_mm, series.frames) / series.grid.spacing_mm[axis]).astype(int)
        voxels = np.stack([np.roll(frame, shift, axis) for frame, shift in zip(voxels, shifts_voxels, strict=True)])
    else:
        assert series.frame_times_s is not None
        is_early_frame = series.frame_times_s < rng.uniform(35, 70)
        voxels, series = voxels[is_early_frame], replace(series, frame_times_s=series.frame_times_s[is_early_frame])
    return load_scan(series.replace_voxels(voxels), "dce")


def run_dce_trials(rng: np.random.Generator) -> Iterator[Trial]:
    """Run the bundled DCE cascade on each simulated test series, unmodified and with one degradation."""
    for case_index, case in enumerate(read_data_list(WORK_DIRECTORY / "dce_test" / "cases.csv")):
        series, condition = load_case_scan(case, "dce"), ("noise", "motion", "blur", "motion", "short")[case_index % 5]
        label = load_case_label(case, series)
        yield "clean", open_model("cascade").segment(series), label
        yield condition, open_model("cascade").segment(degrade_series(series, condition, rng)), label


def score_trials(trials: Iterable[Trial]) -> Iterator[tuple[str, float, float, bool]]:
    """Yield (condition, Dice, confidence, is_flagged) for each labelled kidney."""
    for condition, segmentation, label in trials:
        flags = build_result(segmentation, complete=False).report["flag_details"]
        for side, side_name in ((1, "right"), (2, "left")):
            if (label.voxels == side).any():
                flag_codes = {flag["code"] for flag in flags if flag["side"] in (side_name, None)}
                # "truncated" describes the field of view, not the accuracy of the mask.
                is_flagged = bool(flag_codes & (NEEDS_REVIEW_CODES - {"truncated"} | {"one_kidney"}))
                scores = compute_overlap_scores(segmentation.mask, label, side)
                assert scores is not None
                yield condition, scores["dice"], segmentation.confidence.get(side, 0), is_flagged


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", default=["forest", "dce"])
    parser.add_argument("--seed", type=int, default=2)
    arguments = parser.parse_args()
    for benchmark_name in arguments.parts:
        rows = list(
            score_trials(
                {"forest": run_forest_trials, "dce": run_dce_trials}[benchmark_name](
                    np.random.default_rng(arguments.seed)
                )
            )
        )
        print(f"{benchmark_name}: {format_flag_counts([(row[1], row[3]) for row in rows])}")
        print(
            "  missed:",
            [
                (condition, round(dice, 2), round(confidence, 2))
                for condition, dice, confidence, is_flagged in rows
                if dice < FAILED_DICE_THRESHOLD and not is_flagged
            ],
        )


if __name__ == "__main__":
    main()
