"""The result of one case, and the writing of its output files."""

import html
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from renalkit.imaging.geometry import SIDE_NAMES
from renalkit.imaging.image import Image
from renalkit.imaging.io.archives import resolve_archive_members
from renalkit.imaging.io.nifti import write_nifti
from renalkit.imaging.io.nrrd_io import write_slicer_segmentation
from renalkit.imaging.io.reader import get_volume_suffix
from renalkit.measure.curves import write_curves
from renalkit.measure.cyst_instances import CYST_COLUMNS
from renalkit.options.case import Options
from renalkit.pipeline import result_files
from renalkit.pipeline.case_directory import CaseDirectory
from renalkit.pipeline.history import Inputs
from renalkit.pipeline.output_commit import commit_outputs, list_reusable_masks
from renalkit.pipeline.provenance import build_inputs
from renalkit.pipeline.result_files import (
    AORTA_NAME,
    FORMAT_FILES,
    MASK_FILES,
    MASK_NAME,
    PAGE_NAME,
    REPORT_NAME,
    SR_NAME,
)
from renalkit.pipeline.segmentation import Segmentation
from renalkit.report.page import ReportView, compile_case_page
from renalkit.report.schema import Report
from renalkit.tables.table import write_table
from renalkit.utils.atomic_io import PathLike, write_json
from renalkit.utils.concurrency import map_in_parallel
from renalkit.utils.errors import InputError, print_warning, translate_read_errors
from renalkit.utils.output_manifest import compute_file_digest

if TYPE_CHECKING:
    from renalkit.imaging.io.dicom.segmentation import AlgorithmType
    from renalkit.measure.renogram import Renogram

SEG_NAME = FORMAT_FILES["dicom-seg"]
# Output file names for each value of `Options.also`.
FILES_BY_EXPORT_FORMAT = {name: [file] for name, file in FORMAT_FILES.items()} | {"dicom-sr": [SEG_NAME, SR_NAME]}


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """Segmentation and measurements of one case. `findings` is the typed report; `report` is the same as a dict."""

    segmentation: Segmentation
    findings: Report
    renogram: "Renogram | None" = None
    options: Options = field(default_factory=Options)
    inputs: tuple[Path, ...] = ()
    rebuild: "Callable[[Segmentation, Options], Result] | None" = None  # Is `build_result`, which imports this module.
    growth_picture: str | None = None  # A base64 JPEG of where the kidneys grew.

    def __repr__(self) -> str:
        volumes = [f"{name} {kidney.volume_ml:.0f} mL" for name, kidney in self.findings.kidneys.items()]
        return f"<Result: {', '.join([*volumes, *self.findings.flags])}>"

    def _repr_html_(self) -> str:
        """Return the report page in an iframe, for display in a notebook."""
        page = self.view.render_page(Path(self.segmentation.scan.name).name)
        return f'<iframe sandbox="allow-scripts" srcdoc="{html.escape(page)}" width="100%" height="760"></iframe>'

    @cached_property
    def report(self) -> dict[str, Any]:
        return self.findings.model_dump()

    @property
    def mask(self) -> Image:
        return self.segmentation.mask

    @property
    def parts(self) -> Image | None:
        return self.segmentation.parts

    @property
    def view(self) -> ReportView:
        images = self.segmentation.scan, self.mask, self.parts
        return ReportView(self.report, *images, self._reported_renogram, self.growth_picture, self.segmentation.organs)

    @cached_property
    def _reported_renogram(self) -> "Renogram | None":
        """Return the renogram, with NaN in its GFR map for each kidney whose GFR is withheld."""
        withheld_sides = [side for side, name in SIDE_NAMES.items() if f"{name}.gfr_ml_min" in self.findings.withheld]
        if not (withheld_sides and self.renogram and (gfr_map := self.renogram.gfr_map)):
            return self.renogram
        if all(kidney.gfr_ml_min is None for kidney in self.findings.kidneys.values()):
            return replace(self.renogram, gfr_map=None)
        voxels = np.where(np.isin(self.mask.voxels, withheld_sides), np.float32("nan"), gfr_map.voxels)
        return replace(self.renogram, gfr_map=gfr_map.replace_voxels(voxels))

    def write(self, folder: PathLike, title: str | None = None, *, replace_edit: bool = False) -> "Result":
        """Write all output files atomically: either every file is written or none is.

        Args:
            folder: Output directory.
            title: Heading of the report page. Defaults to the case's name in a cohort, or else the directory name.
            replace_edit: Whether to replace a mask that was edited in `folder`. The edited mask moves to earlier/.

        Returns:
            The result as it was written, with the directory's state of review.
        """
        with CaseDirectory.lock(folder) as directory:
            scan, in_cohort = self.segmentation.scan, directory.has_result and directory.state.inputs.in_cohort
            if self.segmentation.card and not (replace_edit or directory.find_mask_name(self.segmentation.inputs)):
                _require_unprotected_mask(directory)
            title = title or (directory.state.inputs.name if in_cohort else directory.path.resolve().name)
            result = self.record(
                directory, build_inputs(scan, self.options, directory.path, name=title, in_cohort=in_cohort)
            )
        directory.register_with_priors()
        return result

    def record(self, directory: CaseDirectory, inputs: Inputs, **origin_fields: Any) -> "Result":
        """Append this result to the history in the locked `directory`, write the output files, and return the result.

        Args:
            directory: Case directory.
            inputs: Record of this result's scan and options.
            **origin_fields: Further fields of the mask's `Origin`.
        """
        segmentation = self.segmentation
        with directory.revert_on_error():
            if directory.holds_scan(segmentation.scan):
                directory.open_history(segmentation.scan)
                directory.record_inputs(inputs)
                if segmentation.aorta is None and segmentation.scan.frames > 1:
                    segmentation = replace(segmentation, aorta=directory.load_retained_aorta(segmentation.scan))
            else:
                directory.switch_scan(inputs)
            directory.record_mask(segmentation, **origin_fields)
            review, result = directory.state.build_review(), self
            entered = {name: directory.state.inputs.options.get(name) for name in directory.state.inputs.overridden}
            is_changed = review.state != segmentation.review_state or segmentation.aorta is not self.segmentation.aorta
            if self.rebuild and (is_changed or entered):
                options = replace(self.options, patient=replace(self.options.patient, **entered))
                result = self.rebuild(replace(segmentation, review=review), options)
            return replace(result, inputs=self.inputs).write_outputs(directory)

    def write_outputs(self, directory: CaseDirectory) -> "Result":
        """Write the output files of the locked `directory`, whose current mask this is, and return the result."""
        state, names = directory.state, {MASK_NAME}.union(*(FILES_BY_EXPORT_FORMAT[name] for name in self.options.also))
        retained_names = {name for name in list_reusable_masks(directory) if name in {*names, state.step.origin.file}}
        if any(directory.is_same_file(AORTA_NAME, path) for path in self.inputs):
            retained_names.add(AORTA_NAME)
        names = (names | {AORTA_NAME}) - retained_names
        # The history has a copy of this directory's own mask, so that input may be replaced.
        inputs = [
            path for path in self.inputs if path not in self.segmentation.inputs or not directory.find_mask_name([path])
        ]
        with commit_outputs(directory, retained_names, inputs) as staging:
            report = directory.attach_history(self.findings)
            notes = self._write_dicom(staging, names, directory.path, report) if names & {SEG_NAME, SR_NAME} else []
            report = report.model_copy(update={"notes": [*report.notes, *notes]})
            view = replace(self.view, report=report.model_dump())
            tasks = [
                lambda: view.overview.save(staging / result_files.OVERLAY_NAME, compress_level=1),
                lambda: view.viewer_data,
                lambda: self._write_volumes(staging, names),
                lambda: view.figures,
                compile_case_page,
            ]
            map_in_parallel(lambda task: task(), tasks)
            page = view.render_page(
                state.inputs.name, directory.path.resolve().name if state.inputs.in_cohort else None
            )
            (staging / PAGE_NAME).write_text(page, encoding="utf-8")
            digest = compute_file_digest((staging if MASK_NAME in names else directory.path) / MASK_NAME)
            report = report.model_copy(update={"mask_digest": digest})
            write_json(staging / REPORT_NAME, report.model_dump())
        for note in notes:
            print_warning(note)
        return replace(self, findings=report)

    def _write_volumes(self, staging: Path, names: set[str]) -> None:
        renogram = self._reported_renogram
        self._write_volume(staging / MASK_NAME, self.mask if MASK_NAME in names else None)
        self._write_volume(staging / result_files.PARTS_NAME, self.parts)
        self._write_volume(staging / result_files.ORGANS_NAME, self.segmentation.organs)
        self._write_volume(staging / AORTA_NAME, self.segmentation.aorta if AORTA_NAME in names else None)
        self._write_volume(staging / result_files.GFR_MAP_NAME, renogram.gfr_map if renogram else None)
        if cyst_map := self.segmentation.cysts:
            self._write_volume(staging / result_files.CYST_LABELS_NAME, cyst_map.labels)
            write_table(staging / result_files.CYST_TABLE_NAME, CYST_COLUMNS, cyst_map.list_rows())
        if renogram and renogram.columns:
            write_curves(staging / result_files.CURVES_NAME, renogram.columns)
        if (nrrd_name := FORMAT_FILES["seg.nrrd"]) in names:
            write_slicer_segmentation(staging / nrrd_name, self.segmentation.scan.replace_voxels(self.mask.voxels))

    def _write_volume(self, path: Path, volume: Image | None) -> None:
        if volume is not None:
            write_nifti(path, volume.voxels, volume.affine, self.segmentation.scan.viewer_transform)

    def _write_dicom(
        self, staging_directory: Path, output_names: set[str], output_directory: Path, report: Report
    ) -> list[str]:
        """Write the DICOM SEG and SR in `output_names`.

        Returns:
            A note with the cause if a file could not be written. Such a failure does not abort the other outputs.
        """
        from renalkit.imaging.io.dicom.segmentation import write_segmentation

        segmentation = self.segmentation
        seg_path = (staging_directory if SEG_NAME in output_names else output_directory) / SEG_NAME
        try:
            if not segmentation.scan.files or get_volume_suffix(segmentation.scan.files[0]):
                raise InputError("A SEG refers to its source images, and this scan is not DICOM. Use seg.nrrd.")
            if not self.mask.voxels.any():
                raise InputError("The mask is empty.")
            with (
                resolve_archive_members(segmentation.scan.files) as source_paths,
                translate_read_errors(segmentation.scan.name, "the source of a DICOM SEG"),
            ):
                if SEG_NAME in output_names:
                    write_segmentation(seg_path, self.mask, source_paths, _get_algorithm_type(segmentation))
                if SR_NAME in output_names:
                    from renalkit.report.dicom_sr import write_measurements

                    write_measurements(staging_directory / SR_NAME, report, seg_path, source_paths)
        except InputError as error:
            return [f"No DICOM {'SR' if seg_path.exists() else 'SEG'} was written. {error}"]
        return []


def _require_unprotected_mask(directory: CaseDirectory) -> None:
    changed_names = [name for name in directory.changed_names if name in MASK_FILES]
    if changed_names or (directory.has_result and directory.state.is_protected):
        name = next(
            name for name in (*changed_names, directory.state.step.origin.file, MASK_NAME) if name in MASK_FILES
        )
        remedy = "Measure it with `renalkit measure`, or write elsewhere."
        raise InputError(f"{directory.path / name} was edited or accepted, and would be replaced. {remedy}")


def _get_algorithm_type(segmentation: Segmentation) -> "AlgorithmType":
    """Return the DICOM Segment Algorithm Type of `segmentation`."""
    if segmentation.card is None:
        return "SEMIAUTOMATIC" if segmentation.corrected else "MANUAL"
    return "SEMIAUTOMATIC" if segmentation.outlined else "AUTOMATIC"
