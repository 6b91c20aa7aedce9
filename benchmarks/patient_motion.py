"""Compare the function of simulated series, whose patients move abruptly, with that of the same series at rest.

python -m benchmarks.patient_motion [COUNT] [SEED]
"""

import sys

import numpy as np

import renalkit
from benchmarks.cohorts import TEST_SEED
from renalkit.imaging.bolus import require_frame_times_s
from renalkit.simulate.dce.patient_motion import move_patient
from renalkit.simulate.dce.protocol import draw_dce_protocol

MAX_SHIFT_MM = 30
MAX_ROTATION_DEG = 5
STEP_TIME_RANGE_S = (-10, 100)  # from the bolus arrival
GFR_TOLERANCE_PERCENT = 10
SPLIT_TOLERANCE_POINTS = 3


def evaluate_steps(case_count: int = 40, first_seed: int = TEST_SEED) -> None:
    outcomes = []
    for seed in range(first_seed, first_seed + case_count):
        random = np.random.default_rng(seed)
        series = renalkit.simulate_dce(seed, protocol := draw_dce_protocol(random)).series
        if (still := renalkit.segment_dce(series).report)["total_gfr_ml_min"] is None:
            continue
        directions = random.normal(size=(2, 3))
        directions *= random.random((2, 1)) / np.linalg.norm(directions, axis=1, keepdims=True)
        shift_mm, rotation_deg = directions * [[MAX_SHIFT_MM], [MAX_ROTATION_DEG]]
        step_s = protocol.arrival_s + random.uniform(*STEP_TIME_RANGE_S)
        fractions = require_frame_times_s(series) > step_s
        moved = renalkit.segment_dce(move_patient(series, shift_mm, rotation_deg, fractions)).report
        outcome, errors = f"withheld ({', '.join(moved['flags'])})", ""
        if moved["total_gfr_ml_min"] is not None:
            gfr_percent = 100 * (moved["total_gfr_ml_min"] / still["total_gfr_ml_min"] - 1)
            split_points = moved["left"]["split_percent"] - still["left"]["split_percent"]
            is_close = abs(gfr_percent) <= GFR_TOLERANCE_PERCENT and abs(split_points) <= SPLIT_TOLERANCE_POINTS
            outcome = "within tolerance" if is_close else "wrong"
            errors = f"GFR {gfr_percent:+.1f}%, split {split_points:+.1f} points"
        print(
            f"{seed}: size {protocol.size:.1f}, {shift_mm.round()} mm at {step_s:.0f} s: {outcome} {errors}", flush=True
        )
        outcomes.append(outcome)
    for outcome, count in zip(*np.unique(outcomes, return_counts=True), strict=True):
        print(f"{count} of {len(outcomes)}: {outcome}")


if __name__ == "__main__":
    evaluate_steps(*map(int, sys.argv[1:]))
