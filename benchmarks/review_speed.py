"""Time the review page in Chromium, from a user's gesture until the response is rendered.

python -m benchmarks.review_speed [gestures] [worklist] [memory]
"""

import shutil
import sys
import time
from pathlib import Path

import numpy as np
import psutil
from playwright.sync_api import Page

import renalkit
from benchmarks.cohorts import DATA_DIRECTORY, WORK_DIRECTORY
from benchmarks.drivers import TimedReviewPage, launch_chromium, run_server, trace_contour_mm
from benchmarks.inputs import save_image
from renalkit.cohort.summary import CohortEntry, write_summary
from renalkit.imaging.geometry import Grid
from renalkit.imaging.resample import resample
from renalkit.tables.table import write_table

# Directory of the generated scans and their results.
REVIEW_DIRECTORY = WORK_DIRECTORY / "review"
# Glob pattern of each real scan under DATA_DIRECTORY, keyed by its table row name.
SCAN_PATTERNS = {"Polycystic T2": "adpkd_t2/*004", "Axial T2": "mr_t2/*08", "CT": "ct/*0026"}
# Keyboard shortcuts of the tools.
OUTLINE_KEY = "2"
STROKE_KEY = "3"
BRUSH_KEY = "5"
# The points of a kidney's contour that are drawn with each tool.
POINT_RANGES = {STROKE_KEY: slice(0, 4), BRUSH_KEY: slice(8, 14), OUTLINE_KEY: slice(None)}


def prepare_cohort() -> list[str]:
    """Segment the real scans, a CT resampled to full scanner size and a simulated series. Return the case names."""
    shutil.rmtree(REVIEW_DIRECTORY, ignore_errors=True)
    image_paths = {}
    for scan_name, pattern in SCAN_PATTERNS.items():
        (image_paths[scan_name],) = DATA_DIRECTORY.glob(f"{pattern}_image.nii.gz")
    ct = renalkit.read_image(image_paths["CT"]).to_canonical()
    grid = Grid.from_box(ct.grid.get_bounds_mm().mean(axis=0), np.ptp(ct.grid.get_bounds_mm(), axis=0), (512, 512, 200))
    noise_hu = np.random.default_rng(0).normal(0, 12, grid.shape)
    image_paths["Large CT"] = save_image(
        REVIEW_DIRECTORY / "large.nii.gz", renalkit.Image((resample(ct, grid) + noise_hu).astype("i2"), grid.affine)
    )
    simulated = renalkit.simulate_dce(7)
    image_paths["Series"] = save_image(REVIEW_DIRECTORY / "series.nii.gz", simulated.series)
    rows = [{"case": scan_name.replace(" ", "_"), "image": path} for scan_name, path in image_paths.items()]
    write_table(REVIEW_DIRECTORY / "cases.csv", ["case", "image"], rows)
    renalkit.run_cohort(REVIEW_DIRECTORY / "cases.csv", REVIEW_DIRECTORY / "out")
    return [str(row["case"]) for row in rows]


def time_gestures(page: Page) -> None:
    """Print a table of the latency of opening each case, advancing to it, and applying each tool."""
    case_names = prepare_cohort()
    print("| Scan | Voxels | Opened cold, s | Next case, s | Stroke, s | Brush, s | Outline, s |\n" + "|---" * 7 + "|")
    with run_server("review", REVIEW_DIRECTORY / "out") as (url, _):
        review_page = TimedReviewPage(page, url)
        for case_name in case_names:
            mask = renalkit.read_image(REVIEW_DIRECTORY / "out" / case_name / "kidneys.nii.gz")
            contours_mm = [trace_contour_mm(mask, side) for side in (1, 2)]
            page.goto("about:blank")
            start_time_s = time.perf_counter()
            page.goto(f"{url}/#{case_name}")
            review_page.wait_until_drawn(case_name)
            cold_open_s = time.perf_counter() - start_time_s
            review_page.wait_for_case(case_name)
            time.sleep(3)
            latencies_s = [
                np.median([review_page.time_gesture(tool_key, contours_mm[index][point_range]) for index in (0, 1, 0)])
                for tool_key, point_range in POINT_RANGES.items()
            ]
            shape_text = " x ".join(map(str, mask.grid.shape))
            print(
                f"| {case_name} | {shape_text} | {cold_open_s:.2f} | {time_next_case(review_page, case_name):.2f} |",
                *(f"{latency_s:.2f} |" for latency_s in latencies_s),
            )


def time_next_case(review_page: TimedReviewPage, case_name: str) -> float:
    """Return the seconds from accepting the preceding case in the worklist until `case_name` is rendered."""
    page = review_page.page
    previous_name = page.evaluate(
        "async name => { const { order } = await import('./static/worklist.js');"
        " const index = order.findIndex(row => row.key === name); return order.at(index - 1).key }",
        case_name,
    )
    review_page.open_case(previous_name)
    time.sleep(4)
    start_time_s = time.perf_counter()
    page.keyboard.press("a")
    review_page.wait_until_drawn(case_name)
    duration_s = time.perf_counter() - start_time_s
    # Edit the accepted case, which reopens it for review.
    mask = renalkit.read_image(REVIEW_DIRECTORY / "out" / previous_name / "kidneys.nii.gz")
    review_page.open_case(previous_name)
    review_page.time_gesture(BRUSH_KEY, trace_contour_mm(mask, 1)[:1])
    return duration_s


def write_duplicate_results(case_count: int) -> Path:
    """Write a cohort of `case_count` copies of one real result, and return its directory."""
    output_directory = REVIEW_DIRECTORY / f"copies_{case_count}"
    (image_path,) = DATA_DIRECTORY.glob(f"{SCAN_PATTERNS['Polycystic T2']}_image.nii.gz")
    shutil.rmtree(output_directory, ignore_errors=True)
    renalkit.segment(image_path, output_directory / "0")
    for index in range(1, case_count):
        shutil.copytree(output_directory / "0", output_directory / str(index))
    write_summary(
        output_directory, [CohortEntry(str(index), f"P{index // 3}", str(index)) for index in range(case_count)], False
    )
    return output_directory


def time_worklist(page: Page) -> None:
    with run_server("review", results_directory := write_duplicate_results(1000)) as (url, _):
        start_time_s = time.perf_counter()
        page.goto(url)
        TimedReviewPage(page, url).wait_for_selector("tbody img")
        print(
            "A worklist of 1,000 cases, from a server that has just started: "
            f"{time.perf_counter() - start_time_s:.2f} s"
        )
    shutil.rmtree(results_directory)


def measure_memory(page: Page) -> None:
    """Print the resident memory of the server and the browser while 100 cases are opened, edited and accepted."""
    results_directory = write_duplicate_results(100)
    mask = renalkit.read_image(results_directory / "0" / "kidneys.nii.gz")
    path_mm, rss_bytes = trace_contour_mm(mask, 1)[:3], []
    with run_server("review", results_directory) as (url, server_pid):
        review_page = TimedReviewPage(page, url)
        review_page.open_case("0")
        for index in range(100):
            review_page.wait_for_case(str(index))
            review_page.time_gesture(BRUSH_KEY, path_mm)
            review_page.page.keyboard.press("a")
            browser_processes = [
                child for child in psutil.Process().children(recursive=True) if "chrom" in child.name()
            ]
            browser_bytes = sum(process.memory_info().rss for process in browser_processes)
            rss_bytes.append([psutil.Process(server_pid).memory_info().rss, browser_bytes])
    early_mb, late_mb = (
        np.median(rss_bytes[case_range], axis=0) / 1e6 for case_range in (slice(10, 30), slice(80, 100))
    )
    print(
        f"The server and the browser use {early_mb.round()} MB over cases 11-30, and {late_mb.round()} MB over 81-100"
    )


# Benchmark functions, keyed by command-line name.
BENCHMARKS = {"gestures": time_gestures, "worklist": time_worklist, "memory": measure_memory}

if __name__ == "__main__":
    with launch_chromium() as browser:
        for benchmark_name in sys.argv[1:] or BENCHMARKS:
            BENCHMARKS[benchmark_name](browser.new_page(viewport={"width": 1400, "height": 850}))
