"""Write a report's measurements as a DICOM structured report (TID 1500) that references the SEG."""

from pathlib import Path

import highdicom
from highdicom import sr
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from renalkit.imaging.geometry import SIDE_NAMES
from renalkit.imaging.io.dicom.segmentation import (
    build_series_attributes,
    read_source_headers,
    save_dataset,
    suppress_dicom_warnings,
)
from renalkit.imaging.segment_names import parse_side
from renalkit.report.schema import Report

PRIVATE_SCHEME = "99RENALKIT"  # DICOM reserves coding scheme designators that start with 99 for private use
ML = Code("ml", "UCUM", "ml")
MM = Code("mm", "UCUM", "mm")
PERCENT = Code("%", "UCUM", "%")
SECONDS = Code("s", "UCUM", "s")
ML_MIN = Code("ml/min", "UCUM", "ml/min")
# (concept, unit) of each field of `Kidney` that is exported.
KIDNEY_CONCEPTS = {
    "volume_ml": (codes.SCT.Volume, ML),
    "length_mm": (codes.SCT.Length, MM),
    "cyst_volume_ml": (Code("CYSTVOL", PRIVATE_SCHEME, "Cyst volume"), ML),
    "gfr_ml_min": (Code("SKGFR", PRIVATE_SCHEME, "Single-kidney glomerular filtration rate"), ML_MIN),
    "gfr_sd_ml_min": (Code("SKGFRSD", PRIVATE_SCHEME, "Standard deviation of single-kidney GFR"), ML_MIN),
    "split_percent": (Code("SPLIT", PRIVATE_SCHEME, "Split renal function"), PERCENT),
    "cortex_volume_ml": (Code("CORTEXVOL", PRIVATE_SCHEME, "Cortical volume"), ML),
    "medulla_volume_ml": (Code("MEDULLAVOL", PRIVATE_SCHEME, "Medullary volume"), ML),
    "pelvis_volume_ml": (Code("PELVISVOL", PRIVATE_SCHEME, "Volume of the pelvis and calyces"), ML),
    "plasma_flow_ml_min": (Code("RPF", PRIVATE_SCHEME, "Renal plasma flow"), ML_MIN),
    "time_to_peak_s": (Code("TTP", PRIVATE_SCHEME, "Time to peak"), SECONDS),
    "calyceal_transit_s": (Code("CTT", PRIVATE_SCHEME, "Calyceal transit time"), SECONDS),
    "renal_transit_s": (Code("RTT", PRIVATE_SCHEME, "Renal transit time"), SECONDS),
}
# (concept, unit) of each field of `Report` that is exported.
TOTAL_CONCEPTS = {
    "total_volume_ml": (Code("TKV", PRIVATE_SCHEME, "Total kidney volume"), ML),
    "httkv_ml_m": (Code("HTTKV", PRIVATE_SCHEME, "Height-adjusted total kidney volume"), Code("ml/m", "UCUM", "ml/m")),
    "total_gfr_ml_min": (Code("GFR", PRIVATE_SCHEME, "Total glomerular filtration rate"), ML_MIN),
}


def write_measurements(path: Path, report: Report, segmentation_file: Path, source_files: list[Path]) -> None:
    """Write the measurements of `report` as a Comprehensive SR document.

    Args:
        path: Output file.
        report: Measurements and flags to export.
        segmentation_file: DICOM SEG whose segments the measurements reference.
        source_files: DICOM files of the source series, which are listed as evidence.
    """
    with suppress_dicom_warnings(segmentation_file, "the SEG of a structured report"):
        segmentation, groups = highdicom.seg.segread(segmentation_file), []
        # highdicom's from_segmentation fails on a single-segment SEG, whose number is in the shared functional groups.
        series = sr.SourceSeriesForSegmentation(segmentation.ReferencedSeriesSequence[0].SeriesInstanceUID)
        for segment in segmentation.SegmentSequence:
            side_name = SIDE_NAMES[parse_side(segment.SegmentLabel) or 0]
            reference = sr.ReferencedSegment(
                segmentation.SOPClassUID, segmentation.SOPInstanceUID, segment.SegmentNumber, source_series=series
            )
            group = sr.VolumetricROIMeasurementsAndQualitativeEvaluations(
                sr.TrackingIdentifier(highdicom.UID(), f"{side_name} kidney"),
                referenced_segment=reference,
                finding_sites=[sr.FindingSite(codes.SCT.Kidney, laterality=getattr(codes.SCT, side_name.title()))],
                measurements=_build_measurements(report.kidneys[side_name], KIDNEY_CONCEPTS),
            )
            groups.append(group)
        totals = sr.MeasurementsAndQualitativeEvaluations(
            sr.TrackingIdentifier(highdicom.UID(), "both kidneys"),
            measurements=_build_measurements(report, TOTAL_CONCEPTS),
            qualitative_evaluations=_build_evaluations(report),
        )
        device = sr.DeviceObserverIdentifyingAttributes(uid=highdicom.UID(), name="renalkit")
        content = sr.MeasurementReport(
            sr.ObservationContext(observer_device_context=sr.ObserverContext(codes.DCM.Device, device)),
            procedure_reported=Code("363679005", "SCT", "Imaging procedure"),
            imaging_measurements=[*groups, totals],
        )
        evidence = [segmentation, *read_source_headers(source_files)]
        document = sr.ComprehensiveSR(evidence, content, **build_series_attributes(901, "Kidney measurements"))
    save_dataset(path, document)


def _build_measurements(section: object, concepts: dict[str, tuple[Code, Code]]) -> list[sr.Measurement]:
    """Return a measurement for each field in `concepts` whose value in `section` is not None."""
    entries = [(concept, getattr(section, field), unit) for field, (concept, unit) in concepts.items()]
    return [sr.Measurement(concept, value, unit) for concept, value, unit in entries if value is not None]


def _build_evaluations(report: Report) -> list[sr.QualitativeEvaluation]:
    """Return the qualitative results, including the flags, because a PACS does not display report.html."""
    entries = [
        (Code("VOLUMEOF", PRIVATE_SCHEME, "Volumes are of"), report.volume_of),
        (Code("MAYO", PRIVATE_SCHEME, "Mayo imaging class"), report.mayo_class),
        (Code("DOUBTFUL", PRIVATE_SCHEME, "Doubtful result"), "yes" if report.doubtful else "no"),
        (Code("REVIEW", PRIVATE_SCHEME, "State of review"), report.review and report.review.state),
        *((Code("FLAG", PRIVATE_SCHEME, "Flag"), flag) for flag in report.flags),
    ]
    return [
        sr.QualitativeEvaluation(concept, Code(value[:16], PRIVATE_SCHEME, value.replace("_", " ")))
        for concept, value in entries
        if value
    ]
