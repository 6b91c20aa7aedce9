"""Names of the files in a case directory, and the readers of its report and manifest."""

from pathlib import Path

from pydantic import ValidationError

from renalkit.report.schema import FORMAT_VERSION, Report
from renalkit.utils.errors import InputError, check_format
from renalkit.utils.output_manifest import OutputManifest, compute_file_digest
from renalkit.utils.text_io import read_json

REPORT_NAME = "report.json"
REVIEW_NAME = "review.json"
MASK_NAME = "kidneys.nii.gz"
PARTS_NAME = "parts.nii.gz"
ORGANS_NAME = "organs.nii.gz"
CYST_LABELS_NAME = "cysts.nii.gz"
CYST_TABLE_NAME = "cysts.csv"
PAGE_NAME = "report.html"
CURVES_NAME = "curves.csv"
SR_NAME = "measurements.dcm"
AORTA_NAME = "aortic_region.nii.gz"
OVERLAY_NAME = "overlay.png"
GFR_MAP_NAME = "gfr_map.nii.gz"
FORMAT_FILES = {"seg.nrrd": "kidneys.seg.nrrd", "dicom-seg": "kidneys.dcm"}
MASK_FILES = (MASK_NAME, *FORMAT_FILES.values())
EDITABLE_FILES = (*MASK_FILES, AORTA_NAME)  # Another program's changes to these enter the history.
# By field of `Segmentation`.
LAYER_FILES = {"mask": MASK_NAME, "parts": PARTS_NAME, "aorta": AORTA_NAME, "organs": ORGANS_NAME}
# Output files of release 0.1.0, which wrote no manifest.
FORMAT_1_FILES = (*MASK_FILES, GFR_MAP_NAME, OVERLAY_NAME, PAGE_NAME, REPORT_NAME)
# The report is last, because its presence marks the other files as complete.
RESULT_FILES = (
    *(PARTS_NAME, ORGANS_NAME, CYST_LABELS_NAME, CYST_TABLE_NAME, CURVES_NAME, SR_NAME, AORTA_NAME, REVIEW_NAME),
    *FORMAT_1_FILES,
)


def compute_editable_digests(directory: Path) -> dict[str, str]:
    return {name: compute_file_digest(directory / name) for name in EDITABLE_FILES if (directory / name).is_file()}


def open_manifest(directory: Path, report: Report | None) -> OutputManifest:
    """Return a case's manifest. If it lacks the stored `report`, the files beside that count as modified outputs."""
    manifest = OutputManifest(directory)
    manifest.metadata.clear()  # Release 0.2.0 stored the inputs here.
    if report:
        names = FORMAT_1_FILES if report.version == "0.1.0" else RESULT_FILES
        if REPORT_NAME not in manifest.digests:
            manifest.digests |= {name: [] for name in names} | {MASK_NAME: [report.mask_digest or ""]}
        manifest.digests.setdefault(REVIEW_NAME, [])
    return manifest


def read_report(path: Path) -> Report:
    content = read_json(path)
    if not isinstance(content, dict) or "total_volume_ml" not in content:
        raise InputError(f"{path}: this is not a renalkit report. Give a {REPORT_NAME}.")
    check_format(path, content.get("format_version"), FORMAT_VERSION)
    try:
        return Report.model_validate(content)
    except ValidationError as error:
        first_error = error.errors()[0]
        cause = f"its {'.'.join(map(str, first_error['loc']))} is wrong ({first_error['msg']})"
        raise InputError(f"{path}: {cause}. Measure that scan again.") from error
