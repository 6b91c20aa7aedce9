"""Time each job and its peer in the same run, with the same thread count. Run this on an idle machine.

python -m benchmarks.speed [PART ...]
"""

import shutil
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np

import renalkit
from benchmarks import interfaces, training_speed
from benchmarks.cohorts import DATA_DIRECTORY, WORK_DIRECTORY
from benchmarks.exact import compute_dijkstra_distance_mm
from benchmarks.inputs import ensure_typical_series, find_ct_case, load_real_ct, write_dynamic_dicom
from benchmarks.releases import unpack_release
from benchmarks.timing import measure_median_s, print_comparison, sample_memory_mb, time_call, time_command
from renalkit.cohort.data_list import read_data_list
from renalkit.forest.geodesic import compute_geodesic_distance_mm
from renalkit.imaging.geometry import find_bounding_box
from renalkit.measure.gfr import estimate_gfr
from renalkit.tables.table import write_table

# Geodesic cost of an intensity difference, in mm per HU. Heuristic.
MM_PER_HU = 0.5


def time_geodesic_distance() -> None:
    """Time the geodesic distance against FastGeodis and dijkstra3d, and print its error against exact Dijkstra."""
    import dijkstra3d

    from benchmarks.peers import compute_fastgeodis_distance

    scan, label, _ = load_real_ct("btcv0040")
    box = (slice(None, None, 2), slice(None, None, 2), slice(60, 160))
    scan, seeds = scan.crop(box), label.voxels[box] == 1
    seeds[..., np.arange(100) != int(np.median(np.nonzero(seeds)[2]))] = False
    hu, spacing_mm = np.ascontiguousarray(scan.voxels), scan.grid.spacing_mm
    renalkit_s = measure_median_s(lambda: compute_geodesic_distance_mm(hu, seeds, spacing_mm, MM_PER_HU))
    print_comparison(
        "Geodesic distance, 256 x 256 x 100",
        renalkit_s,
        "FastGeodis, 4 iterations",
        measure_median_s(lambda: compute_fastgeodis_distance(hu, seeds, spacing_mm), 1),
    )
    cost = np.asfortranarray(1 + MM_PER_HU * np.linalg.norm(np.gradient(hu), axis=0), np.float32)
    print_comparison(
        "The same",
        renalkit_s,
        "dijkstra3d",
        measure_median_s(lambda: dijkstra3d.distance_field(cost, np.argwhere(seeds).tolist()), 1),
    )
    kidney_box = find_bounding_box(label.voxels[box] == 1, np.ceil(25 / spacing_mm))
    approximate_mm, exact_mm = (
        compute_distance(hu[kidney_box], seeds[kidney_box], spacing_mm, MM_PER_HU)[~seeds[kidney_box]]
        for compute_distance in (compute_geodesic_distance_mm, compute_dijkstra_distance_mm)
    )
    print(
        "Mean error against exact Dijkstra, within 25 mm of the kidney's box: "
        f"{100 * np.abs(approximate_mm / exact_mm - 1).mean():.2f}%"
    )


def time_dce_in_process(implementation: str) -> None:
    """Time the "renalkit" or "baseline" cascade. `time_dce_segmentation` calls this in a subprocess.

    Prints the duration in seconds, the peak memory beyond the loaded series and models in MB, and the total peak in MB.
    """
    from benchmarks.peers import BaselineCascade
    from renalkit.pipeline.model_registry import open_model

    series, label = (renalkit.read_image(path) for path in ensure_typical_series())
    boxes, baseline, cascade = (
        {side: find_bounding_box(label.voxels == side) for side in (1, 2)},
        BaselineCascade(),
        open_model("cascade"),
    )
    with sample_memory_mb() as samples_mb:
        duration_s = measure_median_s(
            lambda: cascade.segment(series) if implementation == "renalkit" else baseline.segment(series, boxes)
        )
    print(duration_s, max(samples_mb) - samples_mb[0], max(samples_mb))


def time_dce_segmentation() -> None:
    """Compare the duration and memory of the DCE cascade and the baseline cascade, in one subprocess each."""
    ensure_typical_series()
    renalkit_values, peer_values = (
        [
            float(token)
            for token in time_command(
                sys.executable, "-c", f"from benchmarks.speed import *; time_dce_in_process({implementation!r})"
            )[2].split()
        ]
        for implementation in ("renalkit", "baseline")
    )
    print_comparison("DCE 224 x 224 x 32 x 55, in memory", renalkit_values[0], "stock cascade", peer_values[0])
    print_comparison(
        "The same, memory beyond the loaded series", renalkit_values[1], "stock cascade", peer_values[1], "MB"
    )
    print_comparison("The same, whole process", renalkit_values[2], "stock cascade", peer_values[2], "MB")


def time_segment_commands() -> None:
    """Time `renalkit segment` without outlines, from process start to report, interleaved with `import torch`."""
    scan_paths = {
        "CT, btcv0040": find_ct_case("btcv0040").image,
        "CT, btcv0005": find_ct_case("btcv0005").image,
        "Polycystic T2, adpkd002": DATA_DIRECTORY / "adpkd_t2" / "adpkd002_image.nii.gz",
        "Oblique T2, S05V01": DATA_DIRECTORY / "mr_coronal" / "S05V01_t2_image.nii.gz",
        "DCE, 224 x 224 x 32 x 55": ensure_typical_series()[0],
    }
    commands: dict[str, tuple[str | Path, ...]] = {"import torch": ("-c", "import torch")}
    commands |= {
        name: ("-m", "renalkit", "segment", path, "--out", WORK_DIRECTORY / "out") for name, path in scan_paths.items()
    }
    rounds = [[time_command(sys.executable, *arguments)[:2] for arguments in commands.values()] for _ in range(6)]
    medians = np.median(rounds[1:], axis=0)
    for name, (duration_s, peak_mb) in zip(commands, medians, strict=True):
        print(f"| {name} | {duration_s:.2f} s | {duration_s / medians[0, 0]:.2f}x | {peak_mb / 1000:.2f} GB |")


def time_cohort_commands() -> None:
    """Time `renalkit cohort` against release 0.1.0, which is extracted from git. Both run without outlines."""
    release_directory = unpack_release("0.1.0", WORK_DIRECTORY / "0.1.0")
    ct_paths = [case.image for case in read_data_list(WORK_DIRECTORY / "ct.csv")]
    series_paths = [case.image for case in read_data_list(WORK_DIRECTORY / "dce_test" / "cases.csv")][:12]

    def time_cohort(image_paths: list[Path], method: str, *environment: str) -> tuple[float, float]:
        """Return (duration in seconds, peak memory in MB). `environment` holds NAME=VALUE assignments."""
        with tempfile.TemporaryDirectory() as directory:
            rows = [{"case": f"c{index}", "image": path} for index, path in enumerate(image_paths)]
            write_table(Path(directory, "list.csv"), ["case", "image"], rows)
            arguments = (
                "-m",
                "renalkit",
                "cohort",
                f"{directory}/list.csv",
                "--method",
                method,
                "--out",
                f"{directory}/results",
            )
            return time_command("env", *environment, sys.executable, *arguments)[:2]

    for method, image_paths in (("ct", ct_paths), ("dce", series_paths)):
        environments = ((), (f"PYTHONPATH={release_directory / 'bundle'}",))
        for environment in environments:
            time_cohort(image_paths[:1], method, *environment)
        (current_s, peak_mb), (release_s, _) = (
            time_cohort(image_paths, method, *environment) for environment in environments
        )
        print_comparison(
            f"A cohort of {len(image_paths)}, {method} ({peak_mb:.0f} MB)", current_s, "release 0.1.0", release_s
        )
    print(
        "Three and six times as many CTs:", *(f"{time_cohort(factor * ct_paths, 'ct')[1]:.0f} MB" for factor in (3, 6))
    )


def time_sliding_window() -> None:
    """Time the abdomen model against sliding-window inference.

    The scan is small, which favours the peer: its time grows with the field of view, and renalkit's is nearly constant.
    """
    from benchmarks.peers import build_sliding_window_segmenter

    scan = renalkit.read_image(DATA_DIRECTORY / "adpkd_t2" / "adpkd002_image.nii.gz")
    model, segment_with_peer = renalkit.open_model("abdomen"), build_sliding_window_segmenter()
    segment_with_peer(scan.crop((slice(0, 16),) * 3))
    renalkit_s = measure_median_s(lambda: model.segment(scan))
    print_comparison(
        "Polycystic T2, adpkd002, in memory",
        renalkit_s,
        "nnU-Net's shape, untrained",
        time_call(lambda: segment_with_peer(scan))[0],
    )


def time_dicom_reading() -> None:
    """Time reading a dynamic DICOM series against MONAI's ITKReader."""
    from monai.data import ITKReader

    def read_with_itk(reader: ITKReader, directory: Path) -> object:
        return reader.get_data(reader.read(directory))

    for frame_count in (25, 250):
        directory = WORK_DIRECTORY / f"dicom_{frame_count}"
        shutil.rmtree(directory, ignore_errors=True)
        write_dynamic_dicom(directory, frame_count, (224, 224, 30))
        renalkit_s = measure_median_s(partial(renalkit.read_image, directory), 2)
        with sample_memory_mb() as samples_mb:
            renalkit.read_image(directory)
        reader = ITKReader()
        peer_s = measure_median_s(partial(read_with_itk, reader, directory), 2)
        print_comparison(
            f"Dynamic DICOM, {30 * frame_count:,} files ({max(samples_mb) - samples_mb[0]:.0f} MB)",
            renalkit_s,
            "MONAI's ITKReader",
            peer_s,
        )


def time_curve_fits() -> None:
    """Time the GFR fits of the real curves against dcmri, and `measure_function` on the typical series."""
    from benchmarks.gfr_accuracy import load_renograms
    from benchmarks.peers import estimate_dcmri_gfr_ml_min
    from renalkit.measure.renogram import measure_function
    from renalkit.options.groups import GfrParameters

    renograms = load_renograms()[1]
    with warnings.catch_warnings(action="ignore"):
        peer_s = measure_median_s(
            lambda: [estimate_dcmri_gfr_ml_min(curves, side) for curves in renograms for side in (1, 2)], 1
        )
    print_comparison(
        f"Curve fits, {2 * len(renograms)} kidneys",
        measure_median_s(lambda: [estimate_gfr(curves) for curves in renograms]),
        "dcmri",
        peer_s,
    )
    series, label = (renalkit.read_image(path) for path in ensure_typical_series())
    print(
        "Aorta, motion correction, fits and GFR map of the typical series: "
        f"{measure_median_s(lambda: measure_function(series, label, GfrParameters())):.2f} s"
    )


# Benchmark functions, keyed by command-line name.
BENCHMARKS = {
    "geodesic": time_geodesic_distance,
    "forest": training_speed.time_forest,
    "dce": time_dce_segmentation,
    "sliding_window": time_sliding_window,
    "start_up": time_segment_commands,
    "dicom": time_dicom_reading,
    "curves": time_curve_fits,
    "interfaces": interfaces.time_interfaces,
    "server": interfaces.measure_server_load,
    "cohort": time_cohort_commands,
    "bundle_cohort": interfaces.measure_cohort_memory,
}

if __name__ == "__main__":
    for benchmark_name in sys.argv[1:] or BENCHMARKS:
        BENCHMARKS[benchmark_name]()
