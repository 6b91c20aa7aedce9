"""Time CT and DCE segmentation through the Python API, the command line, the bundle and the server."""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

import renalkit
from benchmarks.cohorts import WORK_DIRECTORY
from benchmarks.drivers import run_server
from benchmarks.inputs import ensure_series_files, ensure_typical_series, find_ct_case, load_real_ct, save_image
from benchmarks.timing import measure_median_s, sample_memory_mb, time_call, time_command
from renalkit.imaging.geometry import find_nonzero_indices
from renalkit.server.monai_label.scribbles import BACKGROUND, FOREGROUND
from renalkit.simulate.structural.scans import draw_mid_slice_outlines
from renalkit.tables.table import write_table
from renalkit.utils.bundle_paths import get_bundle_root

if TYPE_CHECKING:
    from monailabel.client import MONAILabelClient

# Directory of the input scans, which is also the server's studies directory.
STUDIES_DIRECTORY = WORK_DIRECTORY / "timing"
# Slicer's segments, and the params that it sends with scribbles on the right kidney.
SEGMENT_VALUES = {"right kidney": 1, "left kidney": 2, BACKGROUND: 3, FOREGROUND: 4}
SLICER_PARAMS = {
    "label_info": [{"name": name, "id": value} for name, value in SEGMENT_VALUES.items()],
    "selected_label_name": "right kidney",
    "result_extension": ".nrrd",
    "result_dtype": "uint8",
}


def time_bundle_run(config_path: Path, data_list: Path, output_directory: Path) -> tuple[float, float, str]:
    """Run a bundle config in a subprocess, and return (duration in seconds, peak memory in MB, stdout)."""
    options = ("--config_file", str(config_path), "--data_list", str(data_list), "--output_dir", str(output_directory))
    return time_command(sys.executable, "-m", "monai.bundle", "run", *options)


def ensure_ct_files() -> dict[str, tuple[Path, Path]]:
    """Write three CTs unless they exist, and return their (scan, outline) paths, keyed by size.

    "small" is simulated, "usual" is btcv0040, and "tenfold" is btcv0040 with each slice split into ten.
    """
    paths_by_size = {
        size: (STUDIES_DIRECTORY / f"ct_{size}.nii.gz", STUDIES_DIRECTORY / "outlines" / f"{size}.nii.gz")
        for size in ("small", "usual", "tenfold")
    }
    if not paths_by_size["tenfold"][1].exists():
        small_ct, (scan, label, _) = renalkit.simulate_ct(77, spacing_mm=3), load_real_ct("btcv0040")
        outline, thin_slice_affine = draw_mid_slice_outlines(label.voxels), scan.affine @ np.diag([1, 1, 0.1, 1])
        thin_slice_outline = np.zeros((*outline.shape[:2], 10 * outline.shape[2]), np.uint8, order="F")
        thin_slice_outline[..., 5::10] = outline
        tenfold_images = (
            renalkit.Image(scan.voxels.astype(np.int16).T.repeat(10, axis=0).T, thin_slice_affine),
            renalkit.Image(thin_slice_outline, thin_slice_affine),
        )
        for size, images in {
            "small": (small_ct.scan, small_ct.outline),
            "usual": (scan, label.replace_voxels(outline)),
            "tenfold": tenfold_images,
        }.items():
            for path, image in zip(paths_by_size[size], images, strict=True):
                save_image(path, image)
        paths_by_size["usual"][0].write_bytes(find_ct_case("btcv0040").image.read_bytes())
    return paths_by_size


def create_client(url: str) -> "MONAILabelClient":
    from monailabel.client import MONAILabelClient

    return MONAILabelClient(url, tempfile.mkdtemp(dir=WORK_DIRECTORY))


def time_interfaces() -> None:
    """Print a table of the duration and peak memory of each interface, for three sizes of CT and of DCE series."""
    series_paths = {
        "small": ensure_series_files("dce_small", (96, 96, 20), 30),
        "usual": ensure_typical_series(),
        "tenfold": ensure_series_files("dce_tenfold", (384, 384, 60), 100),
    }
    inputs = [("ct", size, *paths) for size, paths in ensure_ct_files().items()] + [
        ("dce", size, paths[0], None) for size, paths in series_paths.items()
    ]
    print("| Input | Python, warm | Command line | Bundle | Server, first request |\n|---|---|---|---|---|")
    with run_server("serve", "--studies", STUDIES_DIRECTORY) as (url, server_pid):
        for scan_type, size, image_path, outline_path in inputs:
            output_directory, client = Path(tempfile.mkdtemp(dir=WORK_DIRECTORY)), create_client(url)
            write_table(
                output_directory / "list.csv", ["image", "outline"], [{"image": image_path, "outline": outline_path}]
            )
            segment, input_paths = (
                (renalkit.segment_ct, [image_path, outline_path])
                if outline_path
                else (renalkit.segment_dce, [image_path])
            )
            config_path = (
                get_bundle_root() / "configs" / ("inference_abdomen.yaml" if outline_path else "inference.yaml")
            )
            python_s = measure_median_s(partial(segment, *input_paths, output_directory / "python"), 1)
            cli_run = time_command(
                sys.executable,
                "-m",
                "renalkit",
                f"segment-{scan_type}",
                image_path,
                *(("--outline", outline_path) if outline_path else ()),
                "--out",
                output_directory / "line",
            )
            bundle_run = time_bundle_run(config_path, output_directory / "list.csv", output_directory)
            with sample_memory_mb(server_pid) as samples_mb:
                model_name = "abdomen" if outline_path else "cascade"
                server_s = time_call(
                    partial(client.infer, model_name, f"{scan_type}_{size}", {}, outline_path and str(outline_path))
                )[0]
            cells = [
                f"{duration_s:.1f} s, {peak_mb / 1000:.1f} GB"
                for duration_s, peak_mb in (cli_run[:2], bundle_run[:2], (server_s, max(samples_mb)))
            ]
            image_info = renalkit.info(image_path)
            shape_text = " x ".join(map(str, image_info["shape"] + [image_info["frames"]] * (scan_type == "dce")))
            print(f"| {scan_type.upper()}, {shape_text} | {python_s:.1f} s | {' | '.join(cells)} |", flush=True)


def measure_server_load() -> None:
    """Time a second scribble on one study, then 200 mixed requests from 4 concurrent clients."""
    ct_paths, small_series_path = ensure_ct_files(), ensure_series_files("dce_small", (96, 96, 20), 30)[0]
    scan, outline = (renalkit.read_image(path) for path in ct_paths["usual"])
    scribbles = outline.replace_voxels((outline.voxels == 1) * np.int16(SEGMENT_VALUES[FOREGROUND]))
    first_path = save_image(WORK_DIRECTORY / "first.nii.gz", scribbles)
    x, y, z = find_nonzero_indices(scribbles.voxels).max(axis=0)
    scribbles.voxels[x : x + 20, y + 8 : y + 11, z + 5] = SEGMENT_VALUES[BACKGROUND]
    second_path = save_image(WORK_DIRECTORY / "second.nii.gz", scribbles)
    right_outline = outline.replace_voxels(outline.voxels * (outline.voxels == 1))
    both_kidneys_s, right_kidney_s = (
        measure_median_s(partial(renalkit.segment_ct, scan, outline_image))
        for outline_image in (outline, right_outline)
    )
    expected_masks = {
        "abdomen": renalkit.segment_ct(*ct_paths["small"]).mask.voxels,
        "cascade": renalkit.segment_dce(small_series_path).mask.voxels,
    }
    with run_server("serve", "--studies", STUDIES_DIRECTORY) as (url, server_pid):
        client = create_client(url)
        client.infer("abdomen", "ct_usual", dict(SLICER_PARAMS), str(first_path))
        stroke_s = measure_median_s(lambda: client.infer("abdomen", "ct_usual", dict(SLICER_PARAMS), str(second_path)))
        print(
            f"A second stroke on btcv0040: {stroke_s:.2f} s. In memory: {right_kidney_s:.2f} s for that kidney, "
            f"{both_kidneys_s:.2f} s for both."
        )

        def run_client(client_index: int) -> int:
            """Send 50 requests, and return the number of correct responses."""
            client, correct_count = create_client(url), 0
            for request_index in range(client_index, client_index + 50):
                if request_index % 3 == 2:
                    correct_count += client.info()["name"] == "renalkit"
                else:
                    model_name, study_id, label_path = (
                        ("abdomen", "ct_small", str(ct_paths["small"][1])),
                        ("cascade", "dce_small", None),
                    )[request_index % 3]
                    mask = renalkit.read_image(client.infer(model_name, study_id, {}, label_path)[0])
                    correct_count += np.array_equal(mask.voxels, expected_masks[model_name])
            return correct_count

        with sample_memory_mb(server_pid) as samples_mb, ThreadPoolExecutor(4) as pool:
            duration_s, correct_count = time_call(lambda: sum(pool.map(run_client, range(4))))
        peaks_text = ", ".join(f"{quarter.max():.0f}" for quarter in np.array_split(np.array(samples_mb), 4))
        print(
            f"{correct_count} of 200 mixed requests from 4 clients were correct, in {duration_s:.0f} s. "
            f"Peak MB in each quarter: {peaks_text}."
        )


def measure_cohort_memory() -> None:
    """Print the duration and peak memory of bundle inference on 10 and on 100 cases."""
    image_path, outline_path = ensure_ct_files()["small"]
    for case_count in (10, 100):
        output_directory = Path(tempfile.mkdtemp(dir=WORK_DIRECTORY))
        write_table(
            output_directory / "list.csv",
            ["case", "image", "outline"],
            [{"case": f"c{index}", "image": image_path, "outline": outline_path} for index in range(case_count)],
        )
        config_path = get_bundle_root() / "configs" / "inference_abdomen.yaml"
        duration_s, peak_mb, _ = time_bundle_run(config_path, output_directory / "list.csv", output_directory)
        print(f"{case_count} cases through the bundle: {duration_s:.0f} s, peak {peak_mb:.0f} MB")
