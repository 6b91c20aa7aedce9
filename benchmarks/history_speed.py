"""Time reruns of a finished study by its size, and the review server's answers against release 0.2.0.

python -m benchmarks.history_speed [rerun] [decision]
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import urllib.request
from pathlib import Path
from typing import Any

import numpy as np

import renalkit
from benchmarks.cohorts import DATA_DIRECTORY, WORK_DIRECTORY
from benchmarks.inputs import save_image
from benchmarks.releases import ROOT, unpack_release
from benchmarks.timing import time_call
from renalkit.imaging.image import Image
from renalkit.model_io.serialization import ModelCard
from renalkit.pipeline.case_directory import CaseDirectory
from renalkit.pipeline.guidance import Guidance
from renalkit.pipeline.history import Event
from renalkit.pipeline.model_base import Model
from renalkit.pipeline.segmentation import Segmentation
from renalkit.tables.table import write_table

STUDY_DIRECTORY = WORK_DIRECTORY / "history"
CASE_COUNTS = (200, 2000)
SCAN_PATTERNS = {"Polycystic T2": "adpkd_t2/*004", "CT": "ct/*0026"}
REQUEST_COUNT = 15
PAUSE_S = 0.2  # Before each request, so that it does not compete with the previous one's background write.


class ThresholdModel(Model):
    """Takes each voxel's side from its value, so that thousands of cases can be prepared in minutes."""

    def segment(self, scan: Image, guidance: Guidance | None = None) -> Segmentation:
        return Segmentation(
            scan, Image((scan.voxels // 10_000).astype(np.uint8), scan.affine), "whole_kidney", self.card
        )


def run_study(case_count: int, prefix: str) -> float:
    """Run the first `case_count` tiny scans as cases named `prefix` and a number, and return the CPU seconds."""
    rows = [{"case": f"{prefix}{index}", "image": f"scans/{index}.nii"} for index in range(case_count)]
    write_table(STUDY_DIRECTORY / "cases.csv", ["case", "image"], rows)
    start_time_s, model = time.process_time(), ThresholdModel(ModelCard("threshold", "volume"), None)
    results = renalkit.run_cohort(STUDY_DIRECTORY / "cases.csv", STUDY_DIRECTORY / str(case_count), model=model)
    assert all(row["status"] == "ok" for row in results)
    return time.process_time() - start_time_s


def time_reruns() -> None:
    """Print the CPU time of a rerun in which every case has a decision, unchanged and with every row renamed."""
    voxels = np.zeros((12, 6, 6), np.int16)
    voxels[8:10, 2:4, 1:5], voxels[2:4, 2:4, 1:5] = 10_000, 20_000
    print("| Cases | Unchanged, s | All renamed, s |\n|---|---|---|")
    for case_count in CASE_COUNTS:
        for index in range(case_count):
            save_image(STUDY_DIRECTORY / "scans" / f"{index}.nii", Image(voxels + index, np.diag([20, 20, 20, 1])))
        run_study(case_count, "first")
        for path in (STUDY_DIRECTORY / str(case_count)).glob("*/"):
            with CaseDirectory.lock(path) as directory:
                if not directory.state.decision:  # The study is kept for the next run of this benchmark.
                    directory.append(Event(action="reject", reason="Benchmark"))
        run_study(case_count, "first")
        print(
            f"| {case_count} | {run_study(case_count, 'first'):.1f} | {run_study(case_count, 'second'):.1f} |",
            flush=True,
        )


def time_requests(tree: Path, image_path: Path) -> list[float]:
    """Return the minimum and median seconds in which the release in `tree` answers a decision, then a stroke."""
    environment, case_directory = (
        os.environ | {"PYTHONPATH": str(tree / "bundle")},
        WORK_DIRECTORY / "decision" / "case",
    )
    shutil.rmtree(case_directory, ignore_errors=True)
    command = [sys.executable, "-m", "renalkit"]
    subprocess.run(
        [*command, "segment", image_path, "--out", case_directory], env=environment, check=True, capture_output=True
    )
    centre_mm = np.array(json.loads((case_directory / "report.json").read_text())["right"]["centre_mm"])

    def request_json(route: str, body: Any = None) -> Any:
        data, headers = body and json.dumps(body).encode(), {"Content-Type": "application/json"}
        with urllib.request.urlopen(urllib.request.Request(f"{url}/{route}", data, headers)) as response:
            return json.load(response)

    def time_action(action: str, **fields: Any) -> float:
        request_json("worklist" if action == "reject" else "cases/case/view")  # The worklist waits for any write.
        body = {"action": action, "by": "A", "version": request_json("cases/case/view")["version"], **fields}
        time.sleep(PAUSE_S)
        return time_call(lambda: request_json("cases/case/action", body))[0]

    arguments = [*command, "review", str(case_directory), "--port", "0"]
    with subprocess.Popen(arguments, env=environment, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = re.findall(r"http://\S+", next(iter(server.stdout or ())))[0]
            decisions_s = [time_action("reject", reason="Benchmark") for _ in range(REQUEST_COUNT)]
            points_mm = [centre_mm + np.array([0, 0, 5 * index - 35]) for index in range(REQUEST_COUNT)]
            strokes_s = [time_action("erase", path_mm=[point.tolist()], radius_mm=15) for point in points_mm]
        finally:
            server.send_signal(signal.SIGINT)
    return [float(time_s) for times_s in (decisions_s, strokes_s) for time_s in np.percentile(times_s, [0, 50])]


def time_decisions() -> None:
    print("| Scan | Release | Decision: minimum, ms | Median | Brush: minimum, ms | Median |\n" + "|---" * 6 + "|")
    for scan_name, pattern in SCAN_PATTERNS.items():
        (image_path,) = DATA_DIRECTORY.glob(f"{pattern}_image.nii.gz")
        for name, tree in (("0.2.0", unpack_release("0.2.0", WORK_DIRECTORY / "0.2.0")), ("This", ROOT)):
            print(
                f"| {scan_name} | {name} |", *(f"{1000 * time_s:.0f} |" for time_s in time_requests(tree, image_path))
            )


BENCHMARKS = {"rerun": time_reruns, "decision": time_decisions}

if __name__ == "__main__":
    for benchmark_name in sys.argv[1:] or BENCHMARKS:
        BENCHMARKS[benchmark_name]()
