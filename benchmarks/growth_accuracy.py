"""Score registered growth, the identity check and the separation of cysts.

python -m benchmarks.growth_accuracy [warped] [simulated] [rescan] [identity] [cysts] [exophytic] [peer] [speed]
"""

import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import chain, combinations
from pathlib import Path
from typing import Any

import numpy as np

import renalkit
from benchmarks.abdomen_accuracy import MODEL, read_labelled_scans
from benchmarks.cohorts import DATA_DIRECTORY, TEST_SEED, WORK_DIRECTORY, group_ct_folds
from benchmarks.inputs import save_image
from benchmarks.timing import time_call, time_command
from renalkit.cohort.anatomies import load_cached_anatomy
from renalkit.imaging.geometry import SIDE_NAMES, find_bounding_box
from renalkit.imaging.image import Image
from renalkit.imaging.overlap import compute_mask_dice
from renalkit.imaging.resample import sample_points
from renalkit.measure.cyst_instances import MIN_COUNTED_DIAMETER_MM, compute_diameter_mm
from renalkit.measure.growth import INTERVAL_SDS, REPEAT_LOG_SD
from renalkit.measure.registration import register_kidney
from renalkit.pipeline.scan_comparison import compare_scans
from renalkit.pipeline.segmentation import Segmentation
from renalkit.simulate.structural.follow_up import warp_to_follow_up

MAX_GROWTH_PERCENT = 15
INTERVAL_YEARS = 2  # Between the visits of every pair.
WARPS_PER_SCAN = 4
KIDNEY_ML_RANGE = (300, 2500)
CYST_TEST_SEED = 1900  # The patients of TEST_SEED showed that noise split the cysts on CT.
MIN_MATCH_DICE = 0.5  # Of a true and a predicted cyst.

# Two segmentations, and the true gain in volume in percent.
Pair = tuple[Segmentation, Segmentation, float]


def segment(scan: Image) -> Segmentation:
    return renalkit.open_model(MODEL).segment(scan)


def iter_warped_pairs(warp_count: int) -> Iterator[Pair]:
    """Yield each real polycystic scan with follow-ups that are made from it, by linear and cubic interpolation."""
    for scan_index, (_, scan, label) in enumerate(read_labelled_scans("adpkd*/*")):
        baseline = segment(scan)
        for warp_index in range(warp_count):
            random = np.random.default_rng([TEST_SEED, scan_index, warp_index])
            growth_percent, order = random.uniform(0, MAX_GROWTH_PERCENT), 1 + 2 * (warp_index % 2)
            follow_up, _, true_percent = warp_to_follow_up(scan, label, growth_percent, random, order)
            yield baseline, segment(follow_up), true_percent


def iter_simulated_patients(first_seed: int = TEST_SEED) -> Iterator[tuple[int, dict[str, Any], float]]:
    """Yield a seed, the other arguments of `simulate_abdomen`, and a growth in percent, for each real CT anatomy."""
    for index, case in enumerate(chain(*group_ct_folds())):
        random = np.random.default_rng([first_seed, index])
        kidney_ml = float(np.exp(random.uniform(*np.log(KIDNEY_ML_RANGE))))
        arguments = {"kidney_ml": kidney_ml, "anatomy": load_cached_anatomy(WORK_DIRECTORY / "anatomy_cache", case)}
        yield first_seed + index, arguments, random.uniform(0, MAX_GROWTH_PERCENT)


def print_growth_errors(pairs: Iterator[Pair]) -> None:
    rows = []
    for first, second, true_percent in pairs:
        result, true_log_change = compare_scans(first, second), np.log1p(true_percent / 100)
        volumes_ml = [
            np.count_nonzero(entry.mask.voxels) * entry.mask.grid.voxel_volume_ml for entry in (first, second)
        ]
        log_changes = np.array([result.log_change, np.diff(np.log(volumes_ml))[0]])
        margins = INTERVAL_SDS * np.array([result.log_change_sd, np.sqrt(2) * REPEAT_LOG_SD])
        is_matched = result.is_same_patient(INTERVAL_YEARS)
        changed_count = sum(cyst.status in ("new", "collapsed") for cyst in result.cysts)
        errors = 100 * np.expm1(log_changes) - true_percent
        rows.append(
            [
                *errors,
                *(abs(log_changes - true_log_change) < margins),
                *100 * margins,
                is_matched,
                changed_count,
                len(result.cysts),
            ]
        )
    errors, is_covered, margins_percent, (matches, changed_counts, cyst_counts) = np.split(
        np.transpose(rows), [2, 4, 6]
    )
    for index, name in enumerate(("registered", "subtracted")):
        print(
            f"{name}: RMS error {np.sqrt(np.mean(errors[index] ** 2)):.2f} points, largest "
            f"{abs(errors[index]).max():.2f}, bias {errors[index].mean():+.2f}; an interval of "
            f"{np.median(margins_percent[index]):.1f} covers {is_covered[index].sum():.0f} of {len(rows)}"
        )
    print(f"{matches.sum():.0f} pass as one patient.")
    print(f"{changed_counts.sum():.0f} of {cyst_counts.sum():.0f} large cysts are falsely new or collapsed.")


def evaluate_warped() -> None:
    print_growth_errors(iter_warped_pairs(WARPS_PER_SCAN))


def evaluate_simulated() -> None:
    """Score pairs that are each rendered and acquired anew, in another breath-hold. One patient in four is on CT."""

    def iter_pairs() -> Iterator[Pair]:
        for seed, arguments, growth_percent in iter_simulated_patients():
            contrast = "ct" if seed % 4 == 3 else "t2"
            first, second = (
                renalkit.simulate_abdomen(seed, contrast, growth_percent=percent, **arguments)
                for percent in (None, growth_percent)
            )
            yield segment(first.scan), segment(second.scan), 100 * (second.kidney_ml / first.kidney_ml - 1)

    print_growth_errors(iter_pairs())


def evaluate_rescan() -> None:
    for sequence in ("t2", "t1", "mprage"):
        print(f"{sequence}:")
        first, second = (segment(scan) for _, scan, _ in read_labelled_scans(f"mr_coronal/S01*_{sequence}"))
        print_growth_errors(iter([(first, second, 0)]))


def evaluate_identity() -> None:
    """Count the pairs of different real patients, within each data set, whose registration passes as one patient's."""
    for pattern in ("mr_t2/*", "adpkd*/*"):
        segmentations = [segment(scan) for _, scan, _ in read_labelled_scans(pattern)]
        results = [compare_scans(*pair) for pair in combinations(segmentations, 2)]
        for years in (INTERVAL_YEARS, 5 * INTERVAL_YEARS):
            count = sum(entry.is_same_patient(years) for entry in results)
            print(f"{pattern}, {years} years apart: {count} of {len(results)} pass")


def score_cysts(labels: Image, truth: Image) -> tuple[float, float]:
    """Return the F1 score for the counted cysts, and the relative error of their number."""
    labels = labels.crop(find_bounding_box(labels.voxels, 10))
    true_values = sample_points(truth, labels.grid.get_points_mm(), 0, "grid-constant")
    sizes, true_sizes = (np.bincount(values.ravel()) for values in (labels.voxels, true_values))
    is_shared = (labels.voxels > 0) & (true_values > 0)
    pairs, overlaps = np.unique([labels.voxels[is_shared], true_values[is_shared]], return_counts=True, axis=1)
    matches = pairs[:, 2 * overlaps / (sizes[pairs[0]] + true_sizes[pairs[1]]) > MIN_MATCH_DICE]
    volumes_ml = (np.bincount(image.voxels.ravel()) * image.grid.voxel_volume_ml for image in (labels, truth))
    counted = [np.flatnonzero(compute_diameter_mm(ml) >= MIN_COUNTED_DIAMETER_MM)[1:] for ml in volumes_ml]
    precision, recall = (np.isin(values, matched).mean() for values, matched in zip(counted, matches, strict=True))
    return 2 * precision * recall / (precision + recall), len(counted[0]) / len(counted[1]) - 1


def evaluate_cysts() -> None:
    rows: dict[str, list[list[float]]] = {"t2": [], "ct": []}
    for seed, arguments, _ in iter_simulated_patients(CYST_TEST_SEED):
        for contrast, scores in rows.items():
            case = renalkit.simulate_abdomen(seed, contrast, **arguments)
            if len((result := segment(case.scan)).cyst_labelled_sides) == len(SIDE_NAMES) and result.cysts:
                volume_error = sum(cyst.volume_ml for cyst in result.cysts.cysts) / sum(case.cyst_ml.values()) - 1
                scores.append(
                    [*score_cysts(result.cysts.labels, case.cysts), volume_error, case.scan.grid.spacing_mm.max()]
                )
    for contrast, scores in rows.items():
        f1, count_errors, volume_errors, steps_mm = np.transpose(scores)
        print(
            f"{contrast}: {len(f1)} have cysts. F1 {f1.mean():.3f}, and {f1[steps_mm <= 4].mean():.3f} for the "
            f"{(steps_mm <= 4).sum()} with slices up to 4 mm. Median count error {np.median(abs(count_errors)):.0%}, "
            f"within 15% for {(abs(count_errors) <= 0.15).sum()}. Volume error {abs(volume_errors).mean():.1%}, "
            f"bias {volume_errors.mean():+.1%}, within 10% for {(abs(volume_errors) <= 0.1).sum()}."
        )


def evaluate_exophytic() -> None:
    for path in sorted(DATA_DIRECTORY.glob("adpkd_t2/*_exophytic.nii.gz")):
        cyst_map = segment(renalkit.read_image(str(path).replace("_exophytic", "_image"))).cysts
        assert cyst_map is not None
        dice = compute_mask_dice(cyst_map.get_exophytic_mask(), renalkit.read_image(path).voxels > 0)
        print(f"{path.name}: Dice {dice:.3f}")


def register_with_itk(scans: tuple[Image, Image], masks: tuple[Image, Image]) -> np.ndarray:
    """Return a kidney's volume in both scans in mL, by SimpleITK's affine and then B-spline registration."""
    import SimpleITK as sitk

    def convert(image: Image, box: tuple[slice, ...]) -> Any:
        image = image.crop(box)
        converted = sitk.GetImageFromArray(image.voxels.T.astype(np.float32))
        converted.SetOrigin(image.affine[:3, 3].tolist())
        converted.SetSpacing(image.grid.spacing_mm.tolist())
        converted.SetDirection((image.affine[:3, :3] / image.grid.spacing_mm).ravel().tolist())
        return converted

    boxes = [
        find_bounding_box(mask.voxels, np.ceil(margin_mm / mask.grid.spacing_mm))
        for mask, margin_mm in zip(masks, (8, 30), strict=True)
    ]
    (fixed, moving), (fixed_mask, moving_mask) = (list(map(convert, images, boxes)) for images in (scans, masks))
    affine = sitk.CenteredTransformInitializer(
        fixed_mask, moving_mask, sitk.AffineTransform(3), sitk.CenteredTransformInitializerFilter.MOMENTS
    )
    spline = sitk.BSplineTransformInitializer(fixed, [3, 3, 4])
    for transform in (affine, spline):
        method = sitk.ImageRegistrationMethod()
        method.SetMetricAsMattesMutualInformation(32)
        method.SetMetricFixedMask(sitk.BinaryDilate(fixed_mask > 0, [2, 2, 1]))
        method.SetMetricSamplingStrategy(method.RANDOM)
        method.SetMetricSamplingPercentage(0.2, 1)
        method.SetInterpolator(sitk.sitkLinear)
        if transform is affine:
            method.SetOptimizerAsRegularStepGradientDescent(1, 0.01, 100)
            method.SetOptimizerScalesFromPhysicalShift()
            method.SetShrinkFactorsPerLevel([2, 1])
            method.SetSmoothingSigmasPerLevel([3, 0])
        else:
            method.SetOptimizerAsLBFGSB(numberOfIterations=30)
            method.SetMovingInitialTransform(affine)
        method.SetInitialTransform(transform, inPlace=True)
        method.Execute(fixed, moving)
    geometry = fixed.GetSize(), fixed.GetOrigin(), fixed.GetSpacing(), fixed.GetDirection()
    field = sitk.TransformToDisplacementField(
        sitk.CompositeTransform([affine, spline]), sitk.sitkVectorFloat64, *geometry
    )
    shifts_mm, grid = sitk.GetArrayFromImage(field).T, masks[0].grid.crop(boxes[0])
    gradient = np.moveaxis(np.array([np.gradient(shift_mm) for shift_mm in shifts_mm]), (0, 1), (-2, -1))
    volumes_ml = abs(np.linalg.det(grid.affine[:3, :3] + gradient))[masks[0].voxels[boxes[0]]] / 1000
    return np.array([len(volumes_ml) * grid.voxel_volume_ml, volumes_ml.sum()])


def evaluate_peer() -> None:
    methods: dict[str, Any] = {
        "renalkit": lambda *images: register_kidney(*images).kidney_volumes_ml,
        "SimpleITK": register_with_itk,
    }
    rows: dict[str, list[tuple[float, float]]] = {name: [] for name in methods}
    for first, second, true_percent in iter_warped_pairs(1):
        kidneys = [
            tuple(entry.mask.replace_voxels(entry.mask.voxels == side) for entry in (first, second))
            for side in SIDE_NAMES
        ]
        for name, method in methods.items():
            durations_s, volumes_ml = zip(
                *(time_call(partial(method, (first.scan, second.scan), masks)) for masks in kidneys), strict=True
            )
            earlier_ml, later_ml = np.sum(volumes_ml, axis=0)
            rows[name].append((100 * (later_ml / earlier_ml - 1) - true_percent, sum(durations_s)))
    for name, results in rows.items():
        errors, durations = np.transpose(results)
        print(f"{name}: RMS error {np.sqrt(np.mean(errors**2)):.2f} points, {durations.mean():.1f} s for a pair")


def evaluate_speed() -> None:
    """Time `renalkit cohort` on the visits of one real patient, with dates and, so that none is registered, without."""
    _, scan, label = next(read_labelled_scans("adpkd_t2/*004"))
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for index in range(8):
            follow_up = warp_to_follow_up(scan, label, 2 * index, np.random.default_rng(index))[0]
            save_image(directory / f"{index}.nii.gz", follow_up.replace_voxels(follow_up.voxels.astype(np.int16)))
        for count in (2, 4, 8):
            durations_s = []
            for date in ("", "{}-01-01"):
                rows = [f"P,{index}.nii.gz,{date.format(2020 + index)}" for index in range(count)]
                (path := directory / "list.csv").write_text("\n".join(["subject,image,date", *rows]))
                durations_s.append(
                    time_command(
                        sys.executable, "-m", "renalkit", "cohort", path, "--out", directory / f"{count}{len(date)}"
                    )[0]
                )
            print(f"{count} visits: {durations_s[0]:.1f} s to segment, and {durations_s[1]:.1f} s with their growth")


# Benchmark functions, keyed by command-line name.
BENCHMARKS = {
    "warped": evaluate_warped,
    "simulated": evaluate_simulated,
    "rescan": evaluate_rescan,
    "identity": evaluate_identity,
    "cysts": evaluate_cysts,
    "exophytic": evaluate_exophytic,
    "peer": evaluate_peer,
    "speed": evaluate_speed,
}

if __name__ == "__main__":
    for benchmark_name in sys.argv[1:] or BENCHMARKS:
        print(f"{benchmark_name}:", flush=True)
        BENCHMARKS[benchmark_name]()
