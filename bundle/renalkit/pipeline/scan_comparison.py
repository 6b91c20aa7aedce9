"""Comparison of two scans of a patient by registration, and its cache in the later scan's case directory."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np

from renalkit.imaging.geometry import SIDE_NAMES, find_bounding_box
from renalkit.imaging.grid_alignment import align_to_grid
from renalkit.imaging.image import Image
from renalkit.imaging.io.reader import read_image
from renalkit.measure.contrast_signature import compute_contrast_signature
from renalkit.measure.cyst_tracking import track_cysts
from renalkit.measure.patient_matching import is_same_kidney_shape
from renalkit.measure.registration import KidneyRegistration, estimate_log_change_sd, register_kidney
from renalkit.pipeline.case_directory import CaseDirectory
from renalkit.pipeline.case_state import CaseState
from renalkit.pipeline.history import Record
from renalkit.pipeline.provenance import load_recorded_scan
from renalkit.pipeline.result_files import CYST_LABELS_NAME
from renalkit.pipeline.segmentation import Segmentation
from renalkit.report.growth_picture import render_growth_picture
from renalkit.report.schema import CystChange
from renalkit.utils.atomic_io import compute_content_digest, write_file_atomically
from renalkit.utils.concurrency import map_in_parallel
from renalkit.utils.errors import InputError
from renalkit.version import __version__

CACHE_DIRECTORY_NAME = "comparisons"

ScanSource = CaseDirectory | Segmentation


class _CachedRecord(Record):
    key: str = ""  # A digest of the masks that the record was computed from.


RecordT = TypeVar("RecordT", bound=_CachedRecord)


class _Signature(_CachedRecord):
    levels: list[float]


class ScanComparison(_CachedRecord):
    """The change of both kidneys between two scans. `correlation` and `strain` are means, weighted by volume."""

    log_change: float
    log_change_sd: float
    correlation: float
    strain: float
    kidney_ml: float  # The mean volume of one kidney.
    cysts: list[CystChange]
    rigid_maps: dict[int, list[list[float]]]  # By side, the (4, 4) map from the earlier scan's world to the later's.
    picture: str  # A base64 JPEG.

    def is_same_patient(self, interval_years: float) -> bool:
        return is_same_kidney_shape(self.correlation, self.strain, self.kidney_ml, self.log_change, interval_years)


@dataclass(frozen=True, eq=False)
class _Images:
    scan: Image
    mask: Image
    cyst_labels: Image | None
    cyst_labelled_sides: tuple[int, ...]
    is_manual: bool

    def extract_kidney(self, side: int) -> Image:
        kidneys = self.mask.crop(find_bounding_box(self.mask.voxels, 1))
        return kidneys.replace_voxels(kidneys.voxels == side)

    def extract_cysts(self, side: int) -> Image | None:
        if self.cyst_labels is None or side not in self.cyst_labelled_sides:
            return None
        labels = self.cyst_labels.crop(box := find_bounding_box(self.mask.voxels, 1))
        return labels.replace_voxels(labels.voxels * (self.mask.voxels[box] == side))


def compare_scans(earlier: ScanSource, later: ScanSource) -> ScanComparison:
    """Register the kidneys that both scans show. Raise InputError if a stored case's scan cannot be loaded.

    If a person drew or edited only one of the masks, the change is integrated over that mask, and otherwise over both.
    """

    def compute() -> ScanComparison:
        return _compare_images(*map_in_parallel(_load_images, (earlier, later)))

    if isinstance(earlier, CaseDirectory) and isinstance(later, CaseDirectory):
        return _load_or_compute(ScanComparison, [earlier, later], compute)
    return compute()


def load_contrast_signature(directory: CaseDirectory) -> list[float]:
    """Compute the contrast signature of a stored case that has a kidney."""

    def compute() -> _Signature:
        segmentation = _load_segmentation(directory)
        return _Signature(levels=compute_contrast_signature(segmentation.scan, segmentation.mask))

    return _load_or_compute(_Signature, [directory], compute).levels


def _load_or_compute(
    record_type: type[RecordT], directories: list[CaseDirectory], compute: Callable[[], RecordT]
) -> RecordT:
    """Return `compute()`, which depends on the scans and masks of `directories`, cached in the last of them."""
    states = [directory.state for directory in directories]
    key = compute_content_digest([], [(state.step.snapshot, _is_manual(state)) for state in states], __version__)
    name = compute_content_digest([], [state.inputs.scan for state in states])[:16]
    path = Path(directories[-1].path, CACHE_DIRECTORY_NAME, f"{name}.json")
    with suppress(OSError, ValueError):
        if (record := record_type.model_validate_json(path.read_bytes())).key == key:
            return record
    record = compute().model_copy(update={"key": key})
    with suppress(OSError, InputError), write_file_atomically(path) as staging_path:  # It may be read-only.
        staging_path.write_text(record.model_dump_json(), encoding="utf-8")
    return record


def _is_manual(state: CaseState) -> bool:
    return state.build_review().mask_source != "model"


def _load_segmentation(directory: CaseDirectory) -> Segmentation:
    scan, step = load_recorded_scan(directory.state.inputs, directory.path), directory.state.step
    return Segmentation(scan, volume_of=step.origin.volume_of, **directory.load_layers(step.snapshot, scan))


def _load_images(source: ScanSource) -> _Images:
    entry = _load_segmentation(source) if isinstance(source, CaseDirectory) else source
    is_manual = _is_manual(source.state) if isinstance(source, CaseDirectory) else source.card is None
    if isinstance(source, CaseDirectory) and (path := source.path / CYST_LABELS_NAME).is_file():
        labels: Image | None = Image(align_to_grid(read_image(path), entry.scan), entry.scan.affine)
    else:
        labels = entry.cysts.labels if entry.cysts else None
    return _Images(entry.scan, entry.mask, labels, entry.cyst_labelled_sides, is_manual)


def _compare_images(earlier: _Images, later: _Images) -> ScanComparison:
    scans = earlier.scan, later.scan
    weights = float(earlier.is_manual >= later.is_manual), float(later.is_manual >= earlier.is_manual)
    kidneys = {side: (earlier.extract_kidney(side), later.extract_kidney(side)) for side in SIDE_NAMES}
    sides = [side for side, masks in kidneys.items() if all(mask.voxels.any() for mask in masks)]

    def compare_kidney(side: int) -> tuple[KidneyRegistration, list[CystChange]]:
        registration = register_kidney(scans, kidneys[side], weights)
        earlier_cysts, later_cysts = earlier.extract_cysts(side), later.extract_cysts(side)
        tracked = (
            track_cysts(registration, scans, (earlier_cysts, later_cysts)) if earlier_cysts and later_cysts else []
        )
        return registration, [
            CystChange(side=SIDE_NAMES[side], status=cyst.status, **cyst._asdict()) for cyst in tracked
        ]

    registrations, cyst_lists = zip(*map_in_parallel(compare_kidney, sides), strict=True)
    volumes_ml = np.array([registration.kidney_volumes_ml for registration in registrations])
    (earlier_ml, later_ml), sizes_ml = volumes_ml.sum(axis=0), volumes_ml.sum(axis=1)
    return ScanComparison(
        log_change=np.log(later_ml) - np.log(earlier_ml),
        log_change_sd=estimate_log_change_sd(registrations),
        correlation=np.average([registration.correlation for registration in registrations], weights=sizes_ml),
        strain=np.average([registration.strain for registration in registrations], weights=sizes_ml),
        kidney_ml=volumes_ml.mean(),
        cysts=[cyst for cysts in cyst_lists for cyst in cysts],
        rigid_maps={side: entry.fit_rigid_map().tolist() for side, entry in zip(sides, registrations, strict=True)},
        picture=render_growth_picture(dict(zip(sides, registrations, strict=True)), later.scan),
    )
