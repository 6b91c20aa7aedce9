"""Score the bundled abdomen model on real MRI, and its cross-validation folds on held-out real CT.

python -m benchmarks.abdomen_accuracy [mri] [repeat] [ct] [forest] [raters] [cut] [cysts] [sound]
                                      [mri_flags] [ct_flags] [fold_flags] [slice_order]

`ct`, `cut` and `fold_flags` require a model in RENALKIT_WORK/fold_K from `pretrain_abdomen.yaml --fold K`, for K from 0
to 2. RENALKIT_MODEL names a model to score in place of the bundled one.
"""

import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from scipy import ndimage

import renalkit
from benchmarks.cohorts import DATA_DIRECTORY, TEST_SEED, WORK_DIRECTORY, group_ct_folds
from renalkit.cohort.anatomies import load_case_anatomy
from renalkit.cohort.data_list import Case
from renalkit.cohort.metrics import compute_overlap_scores
from renalkit.imaging.geometry import SIDE_NAMES, Grid, find_bounding_box, make_centred_affine, make_rotation_matrix
from renalkit.imaging.image import Image, find_slice_axis
from renalkit.imaging.modality import is_ct
from renalkit.imaging.outline_extraction import extract_slice_outline
from renalkit.imaging.outline_perturbation import perturb_outline
from renalkit.imaging.resample import resample
from renalkit.imaging.slice_outline import SliceOutline
from renalkit.pipeline.guidance import Guidance
from renalkit.pipeline.model_base import Model
from renalkit.pipeline.model_registry import open_model
from renalkit.pipeline.report_builder import build_result
from renalkit.pipeline.result import Result
from renalkit.qc.anatomy import check_slice_order
from renalkit.simulate.anatomy import KIDNEY_SPACING_MM, compute_signed_distance_mm, smooth_kidneys
from renalkit.simulate.label_bias import measure_label_bias_mm
from renalkit.simulate.structural.scans import draw_mid_slice_outlines

MODEL = os.environ.get("RENALKIT_MODEL", "abdomen")
# Glob pattern of each MRI data set under DATA_DIRECTORY, keyed by its table row name.
MRI_PATTERNS = {
    "Polycystic T2": "adpkd_t2/*",
    "Polycystic T2, axial": "adpkd_axial/*",
    "Normal T2, axial": "mr_t2/*",
    "Normal T2, coronal": "mr_coronal/*_t2",
    "Normal T1": "mr_coronal/*_t1",
    "Normal MPRAGE": "mr_coronal/*_mprage",
}
# Volume below which a kidney counts as atrophic, in mL. Heuristic.
MIN_KIDNEY_ML = 50
# Range of an imperfect outline's slice position, as a fraction of the kidney's extent. Heuristic.
OUTLINE_POSITION_RANGE = (0.35, 0.65)
# Contour error of an imperfect outline, in mm. Heuristic.
OUTLINE_ERROR_MM = 2
# Factor by which the repeatability benchmark upsamples each axis. Heuristic.
UPSAMPLING_FACTOR = 1.3
# Range of the fraction of a kidney's length that the truncation benchmark removes. Heuristic.
TRUNCATION_FRACTION_RANGE = (0.05, 0.4)
# Dice below which a mask counts as failed. Heuristic.
FAILED_DICE_THRESHOLD = 0.8
# Dice above which a mask counts as accurate. Heuristic.
ACCURATE_DICE_THRESHOLD = 0.9
# Range of the added noise's SD, as a multiple of the kidney-to-background contrast. Heuristic.
NOISE_FACTOR_RANGE = (0.5, 2)
# Range of the Gaussian blur's sigma, in mm. Heuristic.
BLUR_SIGMA_RANGE_MM = (4, 9)
# Range of the double image's shift along the z axis, in mm. Heuristic.
GHOST_SHIFT_RANGE_MM = (15, 40)

# One kidney's result from `compute_overlap_scores`, with the added keys "flags" and "is_flagged".
KidneyScores = dict[str, Any]
# A model, a scan and the scan's label.
EvaluationCase = tuple[Model, Image, Image]


def read_labelled_scans(pattern: str) -> Iterator[tuple[str, Image, Image]]:
    """Yield (case name, scan, label), in canonical orientation, for each case that matches the glob `pattern`."""
    for image_path in sorted(DATA_DIRECTORY.glob(f"{pattern}_image.nii.gz")):
        if not (label_path := image_path.with_name(image_path.name.replace("_image", "_label"))).exists():
            continue
        scan, label = (
            renalkit.read_image(str(label_path).replace("_label", suffix)).to_canonical()
            for suffix in ("_image", "_label")
        )
        yield label_path.name.removesuffix("_label.nii.gz"), scan, label


def iter_held_out_cts(
    get_model_path: Callable[[int], Path] = lambda fold: WORK_DIRECTORY / f"fold_{fold}" / "abdomen.safetensors",
) -> Iterator[tuple[Case, Model, Image, Image]]:
    """Yield (case, model, scan, label) for each real CT, with the model of the fold that holds it out."""
    for fold, cases in enumerate(group_ct_folds()):
        model = open_model(get_model_path(fold))
        for case in cases:
            yield case, model, *next(read_labelled_scans(f"ct*/{case.name}"))[1:]


def build_guidance(label: Image, make_outline: Callable[[Image, int], SliceOutline]) -> Guidance:
    """Return one outline per labelled kidney on a native slice, from `make_outline(kidney_mask, slice_axis)`."""
    kidneys = {side: label.replace_voxels(label.voxels == side) for side in SIDE_NAMES}
    return Guidance(
        {
            side: [make_outline(kidney, find_slice_axis(label))]
            for side, kidney in kidneys.items()
            if kidney.voxels.any()
        }
    )


def draw_imperfect_guidance(label: Image, rng: np.random.Generator) -> Guidance:
    """Return outlines up to 15% of the kidney's extent from its middle slice, with a contour error of 2 mm."""
    return build_guidance(
        label,
        lambda kidney, axis: perturb_outline(
            extract_slice_outline(kidney, axis, rng.uniform(*OUTLINE_POSITION_RANGE)), OUTLINE_ERROR_MM, rng
        ),
    )


def build_offset_guidance(label: Image, offset_pixels: int) -> Guidance:
    """Return middle-slice outlines whose contours are offset by `offset_pixels`."""

    def offset_outline(kidney: Image, axis: int) -> SliceOutline:
        plane = extract_slice_outline(kidney, axis).plane
        return SliceOutline(plane.replace_voxels(plane.voxels - np.float32(offset_pixels * plane.grid.spacing_mm[0])))

    return build_guidance(label, offset_outline)


def segment_and_score(model: Model, scan: Image, label: Image, guidance: Guidance | None = None) -> list[KidneyScores]:
    """Segment a scan and return the scores of each kidney.

    Args:
        model: Model to evaluate.
        scan: Scan of shape (x, y, z).
        label: Reference label on the grid of `scan`.
        guidance: Outlines for the model, or None to segment without outlines.
    """
    return score_result(build_result(model.segment(scan, guidance)), label)


def score_result(result: Result, label: Image) -> list[KidneyScores]:
    """Return each kidney's overlap scores, flag codes, and whether it is flagged for confidence, absence or size."""
    scores_by_side = {side: compute_overlap_scores(result.mask, label, side) for side in SIDE_NAMES}
    flags = result.report["flag_details"]
    for side, scores in scores_by_side.items():
        flag_codes = [flag["code"] for flag in flags if flag["side"] in (None, SIDE_NAMES[side])]
        scores_by_side[side] = scores and scores | {
            "flags": flag_codes,
            "is_flagged": bool({"low_confidence", "one_kidney", "no_kidneys", "unusual_size"} & set(flag_codes)),
        }
    return [scores for scores in scores_by_side.values() if scores]


def print_score_table(scores_by_group: Mapping[str, list[list[KidneyScores]]]) -> None:
    """Print a Markdown table with one row per group. A group holds one list of kidney scores per case."""
    print(
        "| Scans | Kidneys | Mean Dice | Lowest | Volume error, % | TKV error, % | TKV bias, % | Doubted |\n"
        + "|---" * 8
        + "|"
    )
    for group_name, cases in scores_by_group.items():
        kidneys = [kidney for case in cases for kidney in case]
        dice_scores, errors_percent = (
            np.array([kidney[key] or 0 for kidney in kidneys]) for key in ("dice", "volume_error_percent")
        )
        tkv_errors_percent = np.array(
            [
                100 * (sum(kidney["volume_ml"] for kidney in case) / sum(kidney["label_ml"] for kidney in case) - 1)
                for case in cases
            ]
        )
        error_cells = (
            f"{np.abs(errors_percent).mean():.1f} | {np.abs(tkv_errors_percent).mean():.1f} | "
            f"{tkv_errors_percent.mean():+.1f}"
        )
        score_cells = f"{dice_scores.mean():.3f} | {dice_scores.min():.3f} | {error_cells}"
        print(
            f"| {group_name} | {len(kidneys)} | {score_cells} | {sum(kidney['is_flagged'] for kidney in kidneys)} |",
            flush=True,
        )


def format_mean_and_max(values_percent: Sequence[float] | np.ndarray) -> str:
    return f"{np.mean(values_percent):.1f}% on average, and {max(values_percent):.1f}% at most"


def format_error_summary(errors_percent: Sequence[float] | np.ndarray) -> str:
    return (
        f"{sum(error <= 10 for error in errors_percent)} within 10%; the error is {format_mean_and_max(errors_percent)}"
    )


def evaluate_mri(rng: np.random.Generator) -> None:
    """Score the bundled abdomen model on each real MRI data set, with and without outlines."""
    model, scores_by_group = open_model(MODEL), defaultdict(list)
    for dataset_name, pattern in MRI_PATTERNS.items():
        for _, scan, label in read_labelled_scans(pattern):
            scores_by_group[f"{dataset_name}, no outline"].append(segment_and_score(model, scan, label))
            scores_by_group[f"{dataset_name}, imperfect outlines"].append(
                segment_and_score(model, scan, label, draw_imperfect_guidance(label, rng))
            )
    print_score_table(scores_by_group)


def evaluate_repeatability(rng: np.random.Generator) -> None:
    """Print the change in TKV between one subject's two visits, and after shifting, tilting or resampling a scan."""

    def measure_tkv_ml(scan: Image) -> float:
        return renalkit.segment(scan, model=MODEL).report["total_volume_ml"]

    visit_volumes_ml = [measure_tkv_ml(scan) for _, scan, _ in read_labelled_scans("mr_coronal/S01*_t2")]
    print(
        f"S01's two visits: {visit_volumes_ml[0]:.0f} and {visit_volumes_ml[1]:.0f} mL, "
        f"{100 * np.ptp(visit_volumes_ml) / np.mean(visit_volumes_ml):.1f}% apart"
    )
    changes_by_variant = defaultdict(list)
    for _, scan, _ in [*read_labelled_scans("adpkd_t2/*"), *read_labelled_scans("mr_coronal/*_t2")]:
        baseline_ml, centre_mm = measure_tkv_ml(scan), scan.grid.get_bounds_mm().mean(axis=0)
        shifted_grid = Grid(
            scan.grid.shape, scan.affine + np.pad(scan.affine[:3, :3] @ [[3.4], [0], [-5.7]], ((0, 1), (3, 0)))
        )
        upsampled_grid = Grid(
            tuple(int(size * UPSAMPLING_FACTOR) for size in scan.grid.shape),
            scan.affine @ make_centred_affine([-0.5] * 3, np.eye(3) / UPSAMPLING_FACTOR),
        )
        variants = {
            "shifted": replace(scan, voxels=resample(scan, shifted_grid), affine=shifted_grid.affine),
            "tilted": replace(
                scan, affine=make_centred_affine(centre_mm, make_rotation_matrix([6, 4, -5])) @ scan.affine
            ),
            "resampled": replace(scan, voxels=resample(scan, upsampled_grid), affine=upsampled_grid.affine),
        }
        for variant_name, variant in variants.items():
            changes_by_variant[variant_name].append(abs(100 * (measure_tkv_ml(variant) / baseline_ml - 1)))
    for variant_name, changes_percent in changes_by_variant.items():
        print(
            f"TKV of {len(changes_percent)} T2 scans, {variant_name}: changes by {format_mean_and_max(changes_percent)}"
        )


def evaluate_ct_folds(rng: np.random.Generator) -> None:
    """Score each fold of the abdomen model on its held-out CTs."""
    score_cts((entry[1:] for entry in iter_held_out_cts()), rng)


def evaluate_forest(rng: np.random.Generator) -> None:
    """Score the bundled forest on the CTs outside its training set."""
    model = open_model("forest")
    score_cts(((model, *entry[1:]) for entry in read_labelled_scans("ct_more/*")), rng)


def score_cts(cases: Iterable[EvaluationCase], rng: np.random.Generator) -> None:
    """Print the scores with and without outlines, and the sensitivity of TKV to a one-pixel outline offset."""
    scores_by_group, tkv_ranges_percent = defaultdict(list), []
    for model, scan, label in cases:
        is_atrophic = np.count_nonzero(label.voxels) * label.grid.voxel_volume_ml < 2 * MIN_KIDNEY_ML
        for condition, guidance in (("imperfect outlines", draw_imperfect_guidance(label, rng)), ("no outline", None)):
            scores_by_group[f"{'Atrophic' if is_atrophic else 'CT'}, {condition}"].append(
                segment_and_score(model, scan, label, guidance)
            )
        if not is_atrophic:
            voxel_counts = [
                np.count_nonzero(model.segment(scan, build_offset_guidance(label, offset_pixels)).mask.voxels)
                for offset_pixels in (-1, 1)
            ]
            tkv_ranges_percent.append(float(100 * np.ptp(voxel_counts) / np.mean(voxel_counts)))
    print_score_table(scores_by_group)
    print(f"Outlines a pixel tighter and a pixel looser: TKV differs by {format_mean_and_max(tkv_ranges_percent)}")


def evaluate_truncation(rng: np.random.Generator) -> None:
    """Score held-out CTs that are cropped to remove 5 to 40% of one kidney's length, once at each pole."""
    errors_percent, truncation_flags = [], []
    for _, model, scan, label in iter_held_out_cts():
        for pole in (0, 1):
            side = int(rng.choice(list(SIDE_NAMES)))
            z_extent = find_bounding_box(label.voxels == side)[2]
            removed_slices = max(round(rng.uniform(*TRUNCATION_FRACTION_RANGE) * (z_extent.stop - z_extent.start)), 1)
            box = (
                slice(None),
                slice(None),
                slice(None, z_extent.stop - removed_slices) if pole else slice(z_extent.start + removed_slices, None),
            )
            if np.count_nonzero(label.voxels == side) * label.grid.voxel_volume_ml > MIN_KIDNEY_ML:
                result = build_result(model.segment(scan.crop(box)))
                scores = compute_overlap_scores(result.mask, label.crop(box), side)
                assert scores is not None
                errors_percent.append(abs(scores["volume_error_percent"]))
                truncation_flags.append(bool((result.report[SIDE_NAMES[side]] or {}).get("truncated")))
    print(
        f"{len(errors_percent)} truncated kidneys: {sum(truncation_flags)} flagged, "
        f"{format_error_summary(errors_percent)}"
    )


def evaluate_cysts(rng: np.random.Generator) -> None:
    """Score masks and cyst volumes on simulated polycystic scans, from seeds that were not used for tuning.

    The bundled model was trained on these anatomies, but not on these cysts.
    """
    model, scores_by_contrast, errors_by_contrast = open_model(MODEL), defaultdict(list), defaultdict(list)
    for case_index, case in enumerate(chain(*group_ct_folds())):
        anatomy = load_case_anatomy(case)
        for contrast in ("t2", "ct", "t1"):
            kidney_ml = float(np.exp(rng.uniform(np.log(300), np.log(2500))))
            simulated = renalkit.simulate_abdomen(
                TEST_SEED + case_index, contrast, kidney_ml=kidney_ml, anatomy=anatomy
            )
            result = build_result(model.segment(simulated.scan))
            scores_by_contrast[contrast].append(score_result(result, simulated.label))
            measured_ml = result.report["total_cyst_volume_ml"]
            errors_by_contrast[contrast].append(
                None if measured_ml is None else 100 * (measured_ml / sum(simulated.cyst_ml.values()) - 1)
            )
    print_score_table(scores_by_contrast)
    for contrast, errors_percent in errors_by_contrast.items():
        non_null_errors = np.array([error for error in errors_percent if error is not None])
        print(f"Cyst volume, {contrast}: reported for {len(non_null_errors)} of {len(errors_percent)}")
        if len(non_null_errors):
            print(f"  bias {non_null_errors.mean():+.1f}%, {format_error_summary(np.abs(non_null_errors))}")


def evaluate_rater_bias(rng: np.random.Generator) -> None:
    """Print the variation in how far CT labels extend beyond the kidney's intensity edge, in percent of volume."""
    excess_percent = []
    for _, scan, label in read_labelled_scans("ct*/btcv*"):
        if np.count_nonzero(label.voxels) * label.grid.voxel_volume_ml > 2 * MIN_KIDNEY_ML:
            grid, side_map = smooth_kidneys(label)
            distance_mm = compute_signed_distance_mm(side_map > 0)
            bias_mm = measure_label_bias_mm(resample(scan, grid), distance_mm, KIDNEY_SPACING_MM)
            excess_percent.append(100 * (np.sum(distance_mm < 0) / np.sum(distance_mm < -bias_mm) - 1))
    deviations_percent = np.abs(np.array(excess_percent) - np.median(excess_percent))
    print(f"Labels differ from one rule for the edge by {format_mean_and_max(deviations_percent)}, in volume")


def iter_degraded_scans(scan: Image, label: Image, rng: np.random.Generator) -> Iterator[Image]:
    """Yield `scan` unchanged, then with strong noise, with blur, and with a double image."""
    voxels, kidney_contrast = (
        scan.voxels.astype(np.float32),
        float(np.median(scan.voxels[label.voxels > 0]) - np.percentile(scan.voxels, 5)),
    )
    noisy_voxels = voxels + rng.standard_normal(voxels.shape, np.float32) * kidney_contrast * rng.uniform(
        *NOISE_FACTOR_RANGE
    )
    yield scan
    # An MR magnitude image is non-negative at any noise level.
    yield scan.replace_voxels(noisy_voxels if is_ct(scan) else np.abs(noisy_voxels))
    yield scan.replace_voxels(ndimage.gaussian_filter(voxels, rng.uniform(*BLUR_SIGMA_RANGE_MM) / scan.grid.spacing_mm))
    yield scan.replace_voxels(
        (voxels + np.roll(voxels, int(rng.uniform(*GHOST_SHIFT_RANGE_MM) / scan.grid.spacing_mm[2]), 2)) / 2
    )


def format_flag_counts(kidneys: Sequence[tuple[float, bool]]) -> str:
    """Return the counts of flagged failed masks and flagged accurate masks, from one (Dice, is_flagged) per kidney."""
    failed_flags = [is_flagged for dice, is_flagged in kidneys if dice < FAILED_DICE_THRESHOLD]
    accurate_flags = [is_flagged for dice, is_flagged in kidneys if dice > ACCURATE_DICE_THRESHOLD]
    return (
        f"flagged {sum(failed_flags)} of {len(failed_flags)} kidneys with Dice under {FAILED_DICE_THRESHOLD}, "
        f"and {sum(accurate_flags)} of {len(accurate_flags)} over {ACCURATE_DICE_THRESHOLD}"
    )


def print_flag_counts(cases: Iterable[EvaluationCase], rng: np.random.Generator) -> None:
    """Print the flag counts over each scan and its degraded copies."""
    kidneys = [
        kidney
        for model, scan, label in cases
        for degraded_scan in iter_degraded_scans(scan, label, rng)
        for kidney in segment_and_score(model, degraded_scan, label)
    ]
    print(format_flag_counts([(kidney["dice"], kidney["is_flagged"]) for kidney in kidneys]), flush=True)


def evaluate_mri_flags(rng: np.random.Generator) -> None:
    """Count the bundled abdomen model's flags on degraded real MRIs."""
    model = open_model(MODEL)
    print_flag_counts(
        ((model, *entry[1:]) for pattern in MRI_PATTERNS.values() for entry in read_labelled_scans(pattern)), rng
    )


def evaluate_ct_flags(rng: np.random.Generator) -> None:
    """Count the bundled abdomen model's flags on degraded copies of the CTs in its training set."""
    model = open_model(MODEL)
    print_flag_counts(((model, *entry[1:]) for entry in read_labelled_scans("ct*/btcv*")), rng)


def evaluate_fold_flags(rng: np.random.Generator) -> None:
    """Count each fold's flags on degraded copies of its held-out CTs."""
    print_flag_counts((entry[1:] for entry in iter_held_out_cts()), rng)


def evaluate_unmodified_scans(rng: np.random.Generator) -> None:
    """Count the reports marked `doubtful` for unmodified real scans, with the bundled models.

    A rejected input raises an error and ends the run.
    """
    reports_by_condition = defaultdict(list)
    for _, scan, label in [
        *read_labelled_scans("ct*/btcv*"),
        *read_labelled_scans("mr*/*"),
        *read_labelled_scans("adpkd_t2/*"),
    ]:
        reports_by_condition["measure"].append(renalkit.measure_mask(scan, label).report)
    for _, scan, label in read_labelled_scans("ct*/btcv*"):
        reports_by_condition["CT, no outline"].append(renalkit.segment_ct(scan).report)
        reports_by_condition["CT, outlines"].append(
            renalkit.segment_ct(scan, draw_mid_slice_outlines(label.voxels)).report
        )
    for condition, reports in reports_by_condition.items():
        print(f"{condition}: {sum(report['doubtful'] for report in reports)} of {len(reports)} are doubtful")


def evaluate_slice_order(rng: np.random.Generator) -> None:
    """Count the real scans that are flagged for their slice order, as they are and after each kind of reordering."""
    flags_by_order = defaultdict(list)
    for _, scan, label in read_labelled_scans("*/*"):
        count = scan.grid.shape[axis := find_slice_axis(scan)]
        orders = {"unchanged": np.arange(count), "interleaved": np.r_[0:count:2, 1:count:2]}
        orders |= {"stored twice": np.r_[0:count, 0:count], "shuffled": rng.permutation(count)}
        for name, order in orders.items():
            images = [image.replace_voxels(image.voxels.take(order, axis)) for image in (scan, label)]
            flags_by_order[name].append(bool(check_slice_order(*images)))
    for name, flags in flags_by_order.items():
        print(f"{name}: {sum(flags)} of {len(flags)} are flagged")


# Benchmark functions, keyed by command-line name.
BENCHMARKS = {
    "mri": evaluate_mri,
    "repeat": evaluate_repeatability,
    "ct": evaluate_ct_folds,
    "forest": evaluate_forest,
    "raters": evaluate_rater_bias,
    "cut": evaluate_truncation,
    "cysts": evaluate_cysts,
    "sound": evaluate_unmodified_scans,
    "slice_order": evaluate_slice_order,
    "mri_flags": evaluate_mri_flags,
    "ct_flags": evaluate_ct_flags,
    "fold_flags": evaluate_fold_flags,
}

if __name__ == "__main__":
    for benchmark_name in sys.argv[1:] or BENCHMARKS:
        print(f"{benchmark_name}:")
        BENCHMARKS[benchmark_name](np.random.default_rng(0))
