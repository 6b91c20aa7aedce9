"""Compare GFR with isotope GFR on real curves, with ground truth on simulations, and with dcmri's forward model.

python -m benchmarks.gfr_accuracy [real] [hard] [range] [simulated] [motion] [forward]
"""

import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product
from typing import cast

import numpy as np
from matplotlib.figure import Figure

import renalkit
from benchmarks.cohorts import DATA_DIRECTORY, TEST_SEED, WORK_DIRECTORY, select_dce_test_sources
from renalkit.cohort.anatomies import load_case_anatomy
from renalkit.imaging.image import Acquisition
from renalkit.measure.aortic_gain import Priors
from renalkit.measure.curves import Curves, read_cases, read_curves
from renalkit.measure.gfr import RenalFunction, estimate_gfr
from renalkit.measure.gfr_parameters import fill_from_acquisition
from renalkit.measure.renogram import measure_function
from renalkit.measure.spgr import SpgrSequence
from renalkit.options.groups import GfrParameters
from renalkit.simulate.dce.protocol import DceProtocol, KidneyPhysiology, draw_dce_protocol
from renalkit.simulate.dce.series import SimulatedSeries
from renalkit.simulate.dce.tracer import (
    HAEMATOCRIT,
    TIMES_S,
    compute_parker_blood_mm,
    draw_blood_mm,
    simulate_kidney_curves,
)
from renalkit.tables.table import Row, read_table

# Grid of priors that the cross-validation selects from.
CANDIDATE_PRIORS = [
    Priors(
        gain_spread=gain_spread,
        blood_fraction=blood_fraction,
        filtration_range_per_min=(min_filtration, 0.65),
        filtration_spread=filtration_spread,
    )
    for gain_spread, blood_fraction, min_filtration, filtration_spread in product(
        (0.35, 0.55), (0.28, 0.33, 0.4), (0.1, 0.15, 0.2), (0.55, 1.0)
    )
]
# Simulated (right, left) filtration rates, in mL/min per mL, from no function to hyperfiltration.
FILTRATIONS_PER_MIN = [(0.25, 0.0), (0.08, 0.15), (0.45, 0.35), (0.55, 0.65)]
# Number of cross-validation folds for selecting the priors.
FOLD_COUNT = 5
# Kidney volume for the simulated curves, in mL.
KIDNEY_VOLUME_ML = 150
# Pre-contrast T1 of blood for the simulated curves, in seconds.
BLOOD_T1_S = 1.63
# Pre-contrast T1 of kidney tissue for the simulated curves, in seconds.
KIDNEY_T1_S = 1.54
# Longitudinal relaxivity of the contrast agent for the simulated curves, in 1/(mM s).
RELAXIVITY_PER_MM_S = 4

# Maps a case's curves to the faulty inputs of `estimate_gfr`.
Fault = Callable[[Curves], tuple[Curves, GfrParameters]]


def load_renograms() -> tuple[list[Row], list[Curves]]:
    """Return the table row and the curves of each real renography case."""
    cases = read_cases(DATA_DIRECTORY / "renography" / "cases.csv")
    return cases, [read_curves(case, DATA_DIRECTORY / "renography") for case in cases]


def fit_renograms(
    renograms: list[Curves], parameters: GfrParameters | None = None, priors: Priors | None = None
) -> Iterator[np.ndarray]:
    """Return an iterator over the GFR and its SD: two (cases, 2) arrays in mL/min, with NaN for no estimate."""
    renal_functions = [estimate_gfr(curves, parameters, priors) for curves in renograms]
    return (
        np.array(
            [
                [getattr(renal_function.kidneys.get(side), field_name, np.nan) for side in (1, 2)]
                for renal_function in renal_functions
            ]
        )
        for field_name in ("gfr_ml_min", "sd_ml_min")
    )


def print_agreement(title: str, estimated_ml_min: np.ndarray, reference_ml_min: np.ndarray) -> None:
    """Print the bias and SD of the GFR error, and the SD of the split function error. Arrays are (cases, 2)."""
    errors_ml_min = estimated_ml_min - reference_ml_min
    split_errors_percent = 100 * (
        estimated_ml_min[:, 0] / estimated_ml_min.sum(axis=1) - reference_ml_min[:, 0] / reference_ml_min.sum(axis=1)
    )
    sd_summary = f"SD {np.nanstd(errors_ml_min, ddof=1):.1f}, split SD {np.nanstd(split_errors_percent, ddof=1):.1f}"
    print(
        f"{title}: {np.isnan(estimated_ml_min).sum()} of {estimated_ml_min.size} unanswered, "
        f"bias {np.nanmean(errors_ml_min):+.1f}, {sd_summary}"
    )


def evaluate_real_curves() -> None:
    """Compare the GFR from real curves with isotope GFR, and write the Bland-Altman plots."""
    cases, renograms = load_renograms()
    reference_rows = {
        row.get_text("case"): row for row in read_table(DATA_DIRECTORY / "renography" / "reference.csv", ["case"])
    }
    reference_ml_min = np.array(
        [
            [reference_rows[case.get_text("case")].get_number(f"{side}_gfr_ml_min") for side in ("right", "left")]
            for case in cases
        ]
    )
    fields_t = np.array([curves.acquisition.field_t for curves in renograms])

    def print_agreement_by_field(title: str, estimated_ml_min: np.ndarray) -> None:
        print_agreement(title, estimated_ml_min, reference_ml_min)
        for field_t in np.unique(fields_t):
            print_agreement(
                f"  at {field_t:g} T", estimated_ml_min[fields_t == field_t], reference_ml_min[fields_t == field_t]
            )

    subjects = sorted({cast(str, case.get_text("subject")) for case in cases})
    folds = np.array([subjects.index(cast(str, case.get_text("subject"))) % FOLD_COUNT for case in cases])
    # `candidate_fits` has the axes (priors, GFR or SD, case, side).
    candidate_fits, selected_fits = (
        np.array([list(fit_renograms(renograms, None, priors)) for priors in CANDIDATE_PRIORS]),
        np.empty((2, *reference_ml_min.shape)),
    )
    for fold in range(FOLD_COUNT):
        best_index = np.nanmean((candidate_fits[:, 0] - reference_ml_min)[:, folds != fold] ** 2, axis=(1, 2)).argmin()
        selected_fits[:, folds == fold] = candidate_fits[best_index][:, folds == fold]
    default_ml_min, default_sds_ml_min = fit_renograms(renograms)
    for title, (estimated_ml_min, sds_ml_min) in (
        (f"priors chosen by {FOLD_COUNT}-fold cross-validation", selected_fits),
        ("defaults", (default_ml_min, default_sds_ml_min)),
    ):
        print_agreement_by_field(title, estimated_ml_min)
        is_estimated, absolute_errors = np.isfinite(estimated_ml_min), np.abs(estimated_ml_min - reference_ml_min)
        coverages = [
            f"{(absolute_errors < sd_count * sds_ml_min).sum() / is_estimated.sum():.0%}" for sd_count in (1, 2)
        ]
        print(f"  within 1 and 2 reported SDs: {coverages}")
    sds_ml_min = np.nanstd(candidate_fits[:, 0] - reference_ml_min, axis=(1, 2), ddof=1)
    print(f"SD over all {len(CANDIDATE_PRIORS)} priors: {sds_ml_min.min():.1f} to {sds_ml_min.max():.1f}")
    print_agreement_by_field("aorta trusted", next(fit_renograms(renograms, GfrParameters(trust_aorta=True))))

    volumes_ml = np.array([[curves.volumes_ml[side] for side in (1, 2)] for curves in renograms])
    volume_fit_ml_min = volumes_ml * (volumes_ml * reference_ml_min).sum() / (volumes_ml**2).sum()
    print_agreement("a multiple of volume, fitted to the reference", volume_fit_ml_min, reference_ml_min)
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for axes, (title, estimated_ml_min) in zip(
        figure.subplots(1, 2, sharex=True, sharey=True),
        {"renalkit": default_ml_min, "Volume alone, fitted to the reference": volume_fit_ml_min}.items(),
        strict=True,
    ):
        errors_ml_min = (estimated_ml_min - reference_ml_min).ravel()
        axes.plot((estimated_ml_min + reference_ml_min).ravel() / 2, errors_ml_min, ".")
        for z_score in (-1.96, 0, 1.96):
            axes.axhline(
                np.nanmean(errors_ml_min) + z_score * np.nanstd(errors_ml_min, ddof=1),
                color="grey",
                linestyle="--" if z_score else "-",
            )
        axes.set(title=title, xlabel="mean of the two, mL/min", ylabel="estimate - isotope GFR, mL/min")
    figure.savefig(WORK_DIRECTORY / "bland_altman.png", dpi=100)


def evaluate_input_faults() -> None:
    """Print the median change in total GFR under each fault in the real inputs, excluding rejected fits."""

    def make_aorta_fault(distort_enhancement: Callable[[np.ndarray, float], np.ndarray]) -> Fault:
        def apply_fault(curves: Curves) -> tuple[Curves, GfrParameters]:
            baseline = curves.aorta[1:4].mean()
            return replace(
                curves, aorta=baseline + distort_enhancement(curves.aorta - baseline, baseline)
            ), GfrParameters()

        return apply_fault

    def make_parameter_fault(**factors: float) -> Fault:
        def apply_fault(curves: Curves) -> tuple[Curves, GfrParameters]:
            nominal = fill_from_acquisition(GfrParameters(), curves.acquisition)
            return curves, GfrParameters(**{name: factor * getattr(nominal, name) for name, factor in factors.items()})

        return apply_fault

    faults = {
        "Aortic rise halved": make_aorta_fault(lambda enhancement, baseline: enhancement / 2),
        "Aortic rise doubled": make_aorta_fault(lambda enhancement, baseline: enhancement * 2),
        "Inflow adds half the baseline": make_aorta_fault(lambda enhancement, baseline: enhancement + baseline / 2),
        "Peak cut to 60%": make_aorta_fault(
            lambda enhancement, baseline: np.minimum(enhancement, 0.6 * enhancement.max())
        ),
        "Flip angle stated 25% low": make_parameter_fault(flip_deg=0.75),
        "Blood T1 stated 25% high": make_parameter_fault(blood_t1_s=1.25),
    }
    renograms = load_renograms()[1]
    for trust_aorta in (False, True):
        original_totals_ml_min = [
            estimate_gfr(curves, GfrParameters(trust_aorta=trust_aorta)).total_ml_min for curves in renograms
        ]
        for fault_name, fault in faults.items():
            faulty_totals_ml_min = [
                estimate_gfr(curves, replace(parameters, trust_aorta=trust_aorta)).total_ml_min
                for curves, parameters in map(fault, renograms)
            ]
            relative_changes = np.array(
                [
                    abs(faulty / original - 1) if faulty else np.nan
                    for original, faulty in zip(original_totals_ml_min, faulty_totals_ml_min, strict=True)
                    if original
                ]
            )
            print(
                f"{fault_name}, aorta {'trusted' if trust_aorta else 'corrected'}: "
                f"{np.nanmedian(relative_changes):.0%}; "
                f"{np.isnan(relative_changes).sum()} of {len(relative_changes)} refused"
            )


def evaluate_function_range() -> None:
    """Score simulated curves at a fixed volume, from almost no function to hyperfiltration. Real curves are noisier."""
    for relative_noise in (0.01, 0.05, 0.1):
        gfr_pairs_ml_min = []
        for seed in range(100):
            rng = np.random.default_rng([TEST_SEED, seed])
            protocol, filtration_per_min = draw_dce_protocol(rng), rng.uniform(0.02, 0.65)
            times_s, sequence = protocol.compute_frame_times_s(), SpgrSequence(protocol.tr_s, protocol.flip_deg)
            blood_mm = draw_blood_mm(protocol.dose, rng)
            tissues = [simulate_kidney_curves(blood_mm, filtration_per_min, 0.65, False, rng) for _ in range(2)]
            aorta_signal, *kidney_signals = (
                sequence.compute_signal(
                    1 / t1_s
                    + RELAXIVITY_PER_MM_S * np.interp(times_s - protocol.arrival_s, TIMES_S, concentration_mm, left=0)
                )
                * rng.lognormal(0, relative_noise, len(times_s))
                for t1_s, concentration_mm in [
                    (BLOOD_T1_S, blood_mm),
                    *((KIDNEY_T1_S, 0.65 * cortex + 0.35 * medulla) for cortex, medulla in tissues),
                ]
            )
            curves = Curves(
                times_s,
                aorta_signal,
                dict(enumerate(kidney_signals, 1)),
                {1: KIDNEY_VOLUME_ML, 2: KIDNEY_VOLUME_ML},
                Acquisition("MR", protocol.tr_s, protocol.flip_deg, 3),
            )
            gfr_pairs_ml_min += [
                (KIDNEY_VOLUME_ML * filtration_per_min, kidney.gfr_ml_min)
                for kidney in estimate_gfr(curves).kidneys.values()
            ]
        true_ml_min, estimated_ml_min = np.transpose(gfr_pairs_ml_min)
        print(
            f"{relative_noise:.0%} noise, {len(gfr_pairs_ml_min)} of 200 kidneys: "
            f"median error {np.median(np.abs(estimated_ml_min / true_ml_min - 1)):.0%}, "
            f"slope {np.polyfit(true_ml_min, estimated_ml_min, 1)[0]:.2f}"
        )


def simulate_test_cases(case_count: int, breathing_mm: float) -> Iterator[tuple[DceProtocol, SimulatedSeries]]:
    """Yield series at a fixed body size over a range of function and dose, from the cascade's held-out anatomies."""
    bodies = [load_case_anatomy(case) for case in select_dce_test_sources()["anatomy"]]
    for index in range(case_count):
        rng = np.random.default_rng([TEST_SEED, index])
        kidneys = {
            side: KidneyPhysiology(rng.uniform(0.08, 0.5), rng.uniform(4, 12) if rng.random() < 0.3 else None)
            for side in ("right", "left")
        }
        protocol = replace(
            draw_dce_protocol(rng),
            size=1.0,
            dose=(0.25, 0.5, 0.75, 1.0)[index % 4],
            right=kidneys["right"],
            left=kidneys["left"],
            breathing_mm=breathing_mm,
        )
        yield protocol, renalkit.simulate_dce(TEST_SEED + index, protocol, anatomy=bodies[index % len(bodies)])


def compute_errors_percent(renal_function: RenalFunction, case: SimulatedSeries) -> list[float]:
    """Return the signed relative GFR error of each kidney, or infinity for a kidney with no estimate."""
    return [
        100 * (renal_function.kidneys[side].gfr_ml_min / cast(float, true_ml_min) - 1)
        if side in renal_function.kidneys
        else np.inf
        for side, true_ml_min in case.gfr_ml_min.items()
    ]


def evaluate_simulated_series() -> None:
    """Score GFR from predicted masks, for each body at infant, child and adult size.

    Each body and size uses the same acquisition protocol at every level of function.
    """
    bodies, rows = [load_case_anatomy(case) for case in select_dce_test_sources()["anatomy"]], []
    for index, (size, body) in enumerate(product((0.42, 0.7, 1.0), bodies)):
        rng = np.random.default_rng([TEST_SEED, 1, index])
        base_protocol = draw_dce_protocol(rng, size=size)
        for right_per_min, left_per_min in FILTRATIONS_PER_MIN:
            protocol = replace(
                base_protocol,
                duration_s=200,
                right=KidneyPhysiology(right_per_min),
                left=KidneyPhysiology(left_per_min, 8 * size if index % 2 else None),
            )
            case = renalkit.simulate_dce(TEST_SEED + index, protocol, anatomy=body)
            renogram = renalkit.segment_dce(case.series, haematocrit=HAEMATOCRIT).renogram
            for side, kidney in protocol.kidneys.items():
                estimate = renogram and renogram.function.kidneys.get(side)
                volume_ml = np.count_nonzero(case.label.voxels == side) * case.label.grid.voxel_volume_ml
                rows.append((size, kidney.filtration_per_min, estimate.gfr_ml_min / volume_ml if estimate else np.nan))
    sizes, true_per_min, estimated_per_min = np.array(rows).T
    is_estimated, is_filtering = np.isfinite(estimated_per_min), true_per_min > 0
    errors_percent = np.where(
        is_estimated, 100 * (estimated_per_min / np.where(is_filtering, true_per_min, 1) - 1), np.inf
    )
    print(
        f"{len(rows)} kidneys, {(~is_estimated).sum()} unanswered, which count as errors: median absolute error "
        f"{np.median(np.abs(errors_percent[is_filtering])):.1f}%, "
        f"median {np.median(errors_percent[is_filtering & is_estimated]):+.1f}%, "
        f"slope per mL {np.polyfit(true_per_min[is_estimated], estimated_per_min[is_estimated], 1)[0]:.2f}"
    )
    print(
        "by size:",
        *(
            f"{size}: {np.median(np.abs(errors_percent[is_filtering & (sizes == size)])):.1f}%"
            for size in np.unique(sizes)
        ),
    )
    print(
        "median estimate by true filtration rate:",
        *(
            f"{level}: {np.nanmedian(estimated_per_min[true_per_min == level]):.3f}"
            for level in np.unique(true_per_min)
        ),
    )


def evaluate_motion_correction() -> None:
    """Compare the GFR of each series with and without breathing, using the true masks so that only motion differs."""
    changes_by_correction: dict[bool, list[float]] = {True: [], False: []}
    for (_, static_case), (_, moving_case) in zip(
        simulate_test_cases(8, breathing_mm=0), simulate_test_cases(8, breathing_mm=10), strict=True
    ):
        static_errors_percent = np.array(
            compute_errors_percent(
                measure_function(static_case.series, static_case.label, GfrParameters(), correct_motion=False).function,
                static_case,
            )
        )
        for correct_motion, changes_percent in changes_by_correction.items():
            changes_percent += list(
                compute_errors_percent(
                    measure_function(
                        moving_case.series, moving_case.label, GfrParameters(), correct_motion=correct_motion
                    ).function,
                    moving_case,
                )
                - static_errors_percent
            )
    for correct_motion, changes_percent in changes_by_correction.items():
        print(
            f"10 mm of breathing moves GFR by a median of {np.nanmedian(np.abs(changes_percent)):.1f}% "
            f"{'with' if correct_motion else 'without'} correction"
        )


def evaluate_forward_model() -> None:
    """Score GFR on noise-free curves from dcmri's two-compartment filtration model."""
    import dcmri

    times_s, errors_percent = np.arange(0, 240, 0.5), []
    blood_mm = 0.5 * compute_parker_blood_mm(times_s - 20) * (times_s > 20)
    for gfr_ml_min, transit_s in product((15, 40, 70), (130, 200, 300)):
        tissue_mm = dcmri.conc_kidney(
            blood_mm / 0.55, 0.04, 0.2, gfr_ml_min / 60 / KIDNEY_VOLUME_ML, transit_s, t=times_s, kinetics="2CF"
        )
        aorta_signal, kidney_signal = (
            dcmri.signal_ss(1, 1 / t1_s + RELAXIVITY_PER_MM_S * concentration_mm, 0.004, 17)[::4]
            for t1_s, concentration_mm in ((BLOOD_T1_S, blood_mm), (KIDNEY_T1_S, tissue_mm))
        )
        curves = Curves(
            times_s[::4], aorta_signal, {1: kidney_signal}, {1: KIDNEY_VOLUME_ML}, Acquisition("MR", 0.004, 17, 3)
        )
        # In dcmri, filtration dilutes the plasma, so the arterial plasma clearance is this fraction of the nominal GFR.
        clearance_ml_min = gfr_ml_min * 0.04 / (0.04 + gfr_ml_min / 60 / KIDNEY_VOLUME_ML)
        estimated_ml_min = estimate_gfr(curves).total_ml_min
        assert estimated_ml_min is not None
        errors_percent.append(100 * abs(estimated_ml_min / clearance_ml_min - 1))
    print(
        f"dcmri's forward model, {len(errors_percent)} kidneys: median error {np.median(errors_percent):.1f}%, "
        f"largest {max(errors_percent):.1f}%"
    )


# Benchmark functions, keyed by command-line name.
BENCHMARKS = {
    "real": evaluate_real_curves,
    "hard": evaluate_input_faults,
    "range": evaluate_function_range,
    "simulated": evaluate_simulated_series,
    "motion": evaluate_motion_correction,
    "forward": evaluate_forward_model,
}

if __name__ == "__main__":
    for benchmark_name in sys.argv[1:] or BENCHMARKS:
        BENCHMARKS[benchmark_name]()
