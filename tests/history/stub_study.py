"""A study of tiny scans with a stub model, and the operations that a user performs on it."""

import csv
import json
from itertools import count
from types import SimpleNamespace

import numpy as np
import PIL.Image

import renalkit
from renalkit.imaging.image import Image
from renalkit.model_io.serialization import ModelCard
from renalkit.pipeline.scan_loading import load_scan
from renalkit.pipeline.segmentation import Segmentation
from renalkit.server.review.cohort_session import CohortSession
from renalkit.server.review.request_schema import Action
from tests.helpers import load_voxels, save_image
from tests.support.analytic_phantom import ORIGIN_MM, SPACING_MM, make_ct_voxels, make_label

AFFINE = np.vstack([np.column_stack([np.diag(SPACING_MM) * 2, ORIGIN_MM]), [0, 0, 0, 1]]).astype(float)
VOXEL_ML = np.prod(np.diag(AFFINE)) / 1000
SCAN_COUNT = 4
# The kidneys of scan N have radii N mm larger, and its voxels an offset of N HU.
LABELS = [make_label(index)[::2, ::2, ::2] for index in range(SCAN_COUNT)]
SCANS = [Image(make_ct_voxels(index)[::2, ::2, ::2] + np.int16(index), AFFINE) for index in range(SCAN_COUNT)]
# Voxel indices inside the right and the left kidney of every scan.
RIGHT_INDEX = (30, 10, 9)
LEFT_INDEX = (10, 10, 10)
BACKGROUND_INDEX = (34, 10, 9)  # Beside the right kidney.


def predict_mask(scan_index, model_version=0):
    """Return the stub model's mask. Each version omits more voxels of the left kidney."""
    mask = LABELS[scan_index].copy()
    mask[tuple(np.argwhere(mask == 2)[:model_version].T)] = 0
    return mask


def _find_no_kidneys(scan):
    return Segmentation(scan, scan.replace_voxels(np.zeros(scan.grid.shape, np.uint8)), "whole_kidney")


def read_rows(path):
    return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []


class StubStudy:
    """The scans N.nii, list.csv and the results in out/, with an in-process review session."""

    def __init__(self, directory, monkeypatch):
        self.directory, self.model_version, self.flags, self.segmented_count = directory, 0, (), 0
        self.before_segmenting, self._session = lambda: None, None
        for index, scan in enumerate(SCANS):
            save_image(directory / f"{index}.nii", scan)
        model = SimpleNamespace(locate=lambda scan: {}, segment=_find_no_kidneys, card=ModelCard("stub", "volume"))
        for module in ("pipeline.case_derivation", "pipeline.external_mask", "server.review.case_session"):
            monkeypatch.setattr(f"renalkit.{module}.open_default_model", lambda scan: model)
        for module in ("cohort.runner", "pipeline.api"):
            monkeypatch.setattr(f"renalkit.{module}.segment_scan", self._segment_scan)
        monkeypatch.setattr("renalkit.pipeline.external_mask.validate_mask", lambda *_: [])
        monkeypatch.setattr("renalkit.report.page.ReportView.overview", PIL.Image.new("RGB", (8, 8)))
        monkeypatch.setattr("renalkit.cohort.runner.compute_bundled_digests", lambda _: [self.model_version])
        monkeypatch.setattr("renalkit.server.review.cohort_session.TABLES_DELAY_S", 3600)

    @property
    def out(self):
        return self.directory / "out"

    @property
    def session(self):
        if self._session is None:
            self._session = CohortSession(self.out)
            self._session.wait_for_writes()
        return self._session

    def run(self, *lines, columns="case,image", **options):
        """Run the cohort on the CSV `lines`, or on the previous ones, and return its rows by case name."""
        if lines:
            (self.directory / "list.csv").write_text("\n".join([columns, *lines]))
        rows = renalkit.run_cohort(self.directory / "list.csv", self.out, workers=1, **options)
        return {row["case"]: row for row in rows}

    def apply_action(self, key, action, index=None, by="Ann"):
        """Apply an action to the case directory `key`, with a brush that covers only the voxel at `index`."""
        case, path_mm = self.session.open_case(key), [] if index is None else SCANS[0].grid.to_world([index]).tolist()
        version = case.get_view(False, complete=action == "accept")["version"]
        case.apply_action(Action(action=action, by=by, version=version, path_mm=path_mm, radius_mm=1, reason="Motion"))

    def stop_server(self):
        self.session.close()
        self._session = None

    def kill_server(self):
        if self._session:
            self._session.wait_for_writes()
            self._session._tables_timer.cancel()
        self._session = None

    def read_report(self, key):
        return json.loads((self.out / key / "report.json").read_text())

    def read_page(self, key):
        return (self.out / key / "report.html").read_text()

    def read_mask(self, key):
        return load_voxels(self.out / key / "kidneys.nii.gz")

    def read_summary(self):
        return {row["case"]: row for row in read_rows(self.out / "summary.csv")}

    def save_mask(self, relative_path, voxels):
        return save_image(self.directory / relative_path, Image(voxels, AFFINE))

    def _segment_scan(self, image, *_):
        self.before_segmenting()
        self.segmented_count += 1
        scan = load_scan(image, "any")
        index = next(index for index in count() if np.array_equal(SCANS[index].voxels, scan.voxels))
        mask = Image(predict_mask(index, self.model_version), AFFINE)
        card = ModelCard("stub", "volume", path=self.directory / "stub.pt", digest=f"v{self.model_version}")
        parts = mask.replace_voxels((mask.voxels > 0) * np.uint8(5))
        return Segmentation(scan, mask, "whole_kidney", card, {1: 0.9, 2: 0.8}, self.flags, parts=parts)
