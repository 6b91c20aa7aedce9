"""MONAI Label's local datastore, extended with time series, label validation and a scan cache."""

import contextlib
import itertools
import os
import re
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from cachetools import LRUCache
from fastapi import HTTPException
from monailabel.datastore.local import LocalDatastore

from renalkit.imaging.bolus import select_nephrogram_frame
from renalkit.imaging.frame_times import parse_frame_times_s
from renalkit.imaging.image import Image
from renalkit.imaging.io.nifti import write_nifti
from renalkit.imaging.io.reader import list_associated_files, read_header, read_image
from renalkit.imaging.io.sidecar import get_sidecar_path
from renalkit.options.case import Options
from renalkit.pipeline.external_mask import load_external_segmentation
from renalkit.pipeline.report_builder import build_result
from renalkit.pipeline.scan_loading import load_scan
from renalkit.server.monai_label.params import SIDECAR_KEYS, map_submitted_names, parse_case_options
from renalkit.server.monai_label.request_validation import IMAGE_SUFFIXES
from renalkit.server.monai_label.results import ResultStore
from renalkit.utils.atomic_io import compute_content_digest, write_file_atomically, write_json
from renalkit.utils.errors import InputError, require, translate_read_errors
from renalkit.utils.output_manifest import OutputManifest
from renalkit.utils.text_io import read_json

SCAN_CACHE_BYTES = 2**30
MAX_ID_LENGTH = 60  # In characters, excluding any numeric suffix that makes a study id unique.
AFFINE_TOLERANCE_MM = 1e-3  # For the affines of two scans to count as equal. Heuristic.


@contextlib.contextmanager
def delete_uploads_on_error(*uploads: Any) -> Iterator[None]:
    """Delete the temporary files in `uploads` on an exception. MONAI Label deletes them only on success."""
    try:
        yield
    except BaseException:
        for upload in uploads:
            if upload and Path(upload).parent == Path(tempfile.gettempdir()):
                Path(upload).unlink(missing_ok=True)
        raise


def get_file_signature(path: Path) -> tuple[Any, ...]:
    """Return the path, modification time (ns) and size (bytes) of each file of the image, for use as a cache key."""
    return tuple((str(file), file.stat().st_mtime_ns, file.stat().st_size) for file in list_associated_files(path))


class StudyDatastore(LocalDatastore):
    def __init__(self, directory: Path, output_dir: Path, results: ResultStore) -> None:
        if not os.access(directory, os.W_OK):
            raise InputError(f"{directory}: MONAI Label stores its index and labels here. Give a writable directory.")
        with translate_read_errors(directory / "datastore_v2.json", "MONAI Label's index"):
            super().__init__(str(directory), extensions=[f"*{suffix}" for suffix in IMAGE_SUFFIXES])
        self.directory, self._frames_dir, self._results = directory, output_dir / "frames", results
        self._aliases_path = output_dir / "upload_names.json"
        # Maps client id, then the client's name for an upload, to the study id.
        self._aliases: dict[str, dict[str, str]] = read_json(self._aliases_path) if self._aliases_path.is_file() else {}
        # Sizes are capped, so a scan larger than the cache is still cached, as the only entry.
        self._scan_cache: LRUCache = LRUCache(SCAN_CACHE_BYTES, lambda scan: min(scan.voxels.nbytes, SCAN_CACHE_BYTES))

    def resolve_study_id(self, name: str, params: dict[str, Any]) -> str:
        """Return the study id for a client's `name`. Slicer retains its upload name if the id differs."""
        return self._aliases.get(str(params.get("client_id")), {}).get(name, name)

    def record_study_alias(self, study: str, params: dict[str, Any], name: str | None = None) -> None:
        """Persistently map this client's `name` (by default the study id itself) to `study`."""
        if self.resolve_study_id(name or study, params) != study:
            self._aliases.setdefault(str(params.get("client_id")), {})[name or study] = study
            write_json(self._aliases_path, self._aliases)

    def get_source_path(self, study: str) -> Path:
        """Return the path of the study's original image file. Raise HTTP 404 if it does not exist."""
        if not Path(super().get_image_uri(study)).is_file():
            self.refresh()
        if not (path := Path(super().get_image_uri(study))).is_file():
            remedy = "Give an id from /datastore/?output=all, or upload a file."
            raise HTTPException(404, f"There is no study {study[:80]!r}. {remedy}")
        return path

    def get_scan(self, path: Path) -> Image:
        key = get_file_signature(path)
        if key not in self._scan_cache:
            self._scan_cache[key] = load_scan(path, "any")
        return self._scan_cache[key]

    def get_image_uri(self, image_id: str) -> str:
        """Return the path of the image to display.

        Slicer displays only 3D volumes, so for a time series this is a cached copy of its nephrogram frame.
        """
        path = self.get_source_path(image_id)
        if read_header(path).frames == 1:
            return str(path)
        frame_path = self._frames_dir / compute_content_digest([], get_file_signature(path))[:16] / f"{image_id}.nii.gz"
        if not frame_path.is_file():
            frame = select_nephrogram_frame(self.get_scan(path))
            with write_file_atomically(frame_path) as temporary_path:
                write_nifti(temporary_path, frame.voxels, frame.affine, self.get_scan(path).viewer_transform)
        return str(frame_path)

    def get_image_info(self, image_id: str) -> dict[str, Any]:
        display_path = Path(self.get_image_uri(image_id))
        return super().get_image_info(image_id) | {"path": str(display_path), "name": display_path.name}

    def add_image(self, image_id: str, image_filename: str, image_info: dict[str, Any]) -> str:
        """Store an uploaded image and return its study id. An existing study is never overwritten.

        Args:
            image_id: Requested id. If it is not a valid file name or belongs to a different scan, an unused id is
                derived from it.
            image_filename: Path of the uploaded file.
            image_info: Request params, which may contain `client_id` and the SIDECAR_KEYS.
        """
        with delete_uploads_on_error(image_filename):
            scan = load_scan(image_filename, "any")
            sidecar = {key: image_info[key] for key in SIDECAR_KEYS if key in image_info}
            is_nifti = not image_filename.endswith(".nrrd")
            require(is_nifti or not sidecar, "params", sidecar, "left out for NRRD, whose header holds them")
            if (frame_times := parse_case_options(sidecar).read.frame_times) is not None:
                sidecar["frame_times_s"] = parse_frame_times_s(frame_times, scan.frames).tolist()
            self.refresh()
            candidate_ids = _generate_study_ids(image_id)
            study = next(candidate for candidate in candidate_ids if self._is_id_available(candidate, scan, sidecar))
            if study not in self.list_images():
                if sidecar:
                    write_json(get_sidecar_path(self.directory / f"{study}.nii"), sidecar)
                super().add_image(study, image_filename, {})
            self.record_study_alias(study, image_info, image_id)
            return study

    def _is_id_available(self, study: str, scan: Image, sidecar: dict[str, Any]) -> bool:
        """Return whether the id `study` is unused or already refers to an identical scan and sidecar."""
        sidecar_path = get_sidecar_path(self.directory / f"{study}.nii")
        if study not in self.list_images():
            used_ids = {used_id.casefold() for used_id in (*self.list_images(), "datastore_v2")}
            is_unused = study.casefold() not in used_ids
            return is_unused and (not sidecar_path.exists() or read_json(sidecar_path) == sidecar)
        with contextlib.suppress(InputError):
            stored_scan = self.get_scan(self.get_source_path(study))
            return (
                np.allclose(stored_scan.affine, scan.affine, atol=AFFINE_TOLERANCE_MM)
                and np.array_equal(stored_scan.voxels, scan.voxels)
                and (not sidecar or (sidecar_path.exists() and read_json(sidecar_path) == sidecar))
            )
        return False

    def save_label(self, image_id: str, label_filename: str, label_tag: str, label_info: dict[str, Any]) -> str:
        """Validate a submitted label, store it as NIfTI on the study's grid (1 right, 2 left), and return the study id.

        A previous label with the same tag is backed up.

        Args:
            image_id: Study id, or the client's alias for it.
            label_filename: Path of the uploaded label map.
            label_tag: MONAI Label tag to store the label under.
            label_info: Request params, which may contain `client_id` and the segment list `label_info`.
        """
        with delete_uploads_on_error(label_filename), tempfile.TemporaryDirectory() as temporary_directory:
            study = self.resolve_study_id(image_id, label_info)
            scan, options = self.get_scan(self.get_source_path(study)), self._results.options.get(study, Options())
            segment_names = map_submitted_names(label_info, int(read_image(label_filename).voxels.max()))
            segmentation = load_external_segmentation(scan, label_filename, options, names=segment_names)
            if not segmentation.mask.voxels.any():
                raise InputError("The label is empty. Segment the kidneys before submitting it.")
            if incomplete_flags := [flag for flag in segmentation.flags if flag.code == "incomplete_mask"]:
                cause = incomplete_flags[0].cause
                raise InputError(f"The label was not saved. {cause}. Finish it, or press Update on an outline.")
            if left_out_flags := [flag for flag in segmentation.flags if flag.code == "left_out" and flag.side]:
                raise InputError(f"The label was not saved. {left_out_flags[0].message} If not, delete it.")
            self._results.wait_for_write()
            if Path(previous_label := self.get_label_uri(study, label_tag)).is_file():
                manifest = OutputManifest(self._results.get_directory(study))
                manifest.back_up_and_save(Path(previous_label), "another label was submitted")
            label_path = Path(temporary_directory, "label.nii.gz")
            write_nifti(label_path, segmentation.mask.voxels, scan.affine, scan.viewer_transform)
            super().save_label(study, str(label_path), label_tag, {})
            self._results.write_in_background(study, build_result(replace(segmentation, inputs=()), options))
            return study


def _generate_study_ids(name: str) -> Iterator[str]:
    """Yield `name`, sanitised if it is not a valid study id, and then numbered variants without end."""
    sanitised_id = re.sub(r"[^\w-]+", "_", name).strip("_")[:MAX_ID_LENGTH] or "study"
    is_file_name = re.fullmatch(r'[^./\\:*?"<>|][^/\\:*?"<>|]*', name) and name.isprintable()
    yield name if is_file_name and len(name) <= MAX_ID_LENGTH and not name.endswith(IMAGE_SUFFIXES) else sanitised_id
    yield from (f"{sanitised_id}_{number}" for number in itertools.count(2))
