"""Tests that exported DICOM SEG and SR files are valid and round-trip, also through a PACS."""

import io
import json
import shutil
import socket
import subprocess
import time
from contextlib import suppress

import highdicom
import httpx
import numpy as np
import pydicom
import pytest
from pydicom.sr.codedict import codes
from pydicom.uid import EnhancedMRImageStorage

import renalkit
from renalkit.imaging.labels import read_kidneys
from tests.helpers import select_right_kidney, write_dicom

FUNCTIONAL_GROUP_KEYWORDS = {
    "PixelMeasuresSequence": ["PixelSpacing", "SliceThickness"],
    "PlanePositionSequence": ["ImagePositionPatient"],
    "PlaneOrientationSequence": ["ImageOrientationPatient"],
}
ORTHANC_PATH = shutil.which("Orthanc") or shutil.which("/usr/sbin/Orthanc")


def convert_to_enhanced_mr(paths):
    """Replace the slice files in `paths` with one multi-frame file that stores all geometry per frame."""
    slices = [pydicom.dcmread(path) for path in paths]
    frames = [pydicom.Dataset() for _ in slices]
    for frame, source in zip(frames, slices, strict=True):
        for group, keywords in FUNCTIONAL_GROUP_KEYWORDS.items():
            item = pydicom.Dataset()
            item.update({keyword: source.pop(pydicom.tag.Tag(keyword)).value for keyword in keywords})
            setattr(frame, group, [item])
    multiframe = slices[0]
    multiframe.PixelData = b"".join(dataset.PixelData for dataset in slices)
    multiframe.update({"SOPClassUID": EnhancedMRImageStorage, "Modality": "MR", "NumberOfFrames": len(slices)})
    multiframe.PerFrameFunctionalGroupsSequence = frames
    for path in paths:
        path.unlink()
    multiframe.save_as(paths[0], enforce_file_format=True)


@pytest.fixture(scope="module", params=["classic", "no frame of reference", "enhanced", "zip"])
def dicom_export(request, tmp_path_factory, ct):
    directory = tmp_path_factory.mktemp("dicom")
    source = directory / "scan"
    tags = {"StudyDate": "20240315", "PatientSize": 1.8, "PatientAge": "040Y"}
    tags |= {"FrameOfReferenceUID": None} if request.param == "no frame of reference" else {}
    paths = list(write_dicom(source, ct.scan, **tags).values())
    if request.param == "enhanced":
        convert_to_enhanced_mr(paths)
    source = shutil.make_archive(source, "zip", source) if request.param == "zip" else source
    result = renalkit.measure_mask(
        source, ct.label.voxels, directory / "out", also="dicom-sr", age_years=41, typical=True
    )
    return result, directory / "out"


def get_volumes_ml(document):
    groups = document.content.get_volumetric_roi_measurement_groups()
    return {group.tracking_identifier: group.get_measurements(codes.SCT.Volume)[0].value for group in groups}


def test_report_records_source_of_patient_fields(dicom_export):
    report = dicom_export[0].report
    assert (report["patient"]["age_years"], report["patient"]["height_m"]) == (41, 1.8)
    assert report["patient_sources"] == {"age_years": "given", "typical": "given", "height_m": "scan", "date": "scan"}
    assert "Scanned on 2024-03-15 (from the scan)" in (dicom_export[1] / "report.html").read_text()


def test_seg_and_sr_round_trip(dicom_export):
    result, output_directory = dicom_export
    assert np.array_equal(
        read_kidneys(output_directory / "kidneys.dcm", result.segmentation.scan).voxels, result.mask.voxels
    )
    document, segmentation = (
        highdicom.sr.srread(output_directory / "measurements.dcm"),
        pydicom.dcmread(output_directory / "kidneys.dcm"),
    )
    assert get_volumes_ml(document) == {
        f"{side} kidney": result.report[side]["volume_ml"] for side in ("right", "left")
    }
    for group in document.content.get_volumetric_roi_measurement_groups():
        segment = group.referenced_segment
        assert segment.referenced_sop_instance_uid == segmentation.SOPInstanceUID
        assert (
            segmentation.SegmentSequence[segment.referenced_segment_numbers[0] - 1].SegmentLabel
            == group.tracking_identifier
        )


def test_sr_is_written_for_single_kidney(tmp_path, ct):
    write_dicom(tmp_path / "scan", ct.scan)
    result = renalkit.measure_mask(tmp_path / "scan", select_right_kidney(ct.label), tmp_path / "out", also="dicom-sr")
    document = highdicom.sr.srread(tmp_path / "out" / "measurements.dcm")
    assert get_volumes_ml(document) == {"right kidney": result.report["right"]["volume_ml"]}


@pytest.mark.skipif(not shutil.which("dciodvfy"), reason="needs dicom3tools")
@pytest.mark.parametrize(
    ("file_name", "iod_name"), [("kidneys.dcm", "Segmentation"), ("measurements.dcm", "ComprehensiveSR")]
)
def test_dciodvfy_reports_no_errors(dicom_export, file_name, iod_name):
    lines = subprocess.run(
        ["dciodvfy", dicom_export[1] / file_name], capture_output=True, text=True
    ).stderr.splitlines()
    assert iod_name in lines
    assert [line for line in lines if line.startswith("Error")] == []


@pytest.fixture(scope="module")
def pacs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("orthanc")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    settings = {"HttpPort": port, "RemoteAccessAllowed": False, "DicomServerEnabled": False}
    (directory / "orthanc.json").write_text(
        json.dumps(settings | {"StorageDirectory": "store", "IndexDirectory": "store"})
    )
    server = subprocess.Popen([ORTHANC_PATH, directory / "orthanc.json"], stderr=subprocess.DEVNULL, cwd=directory)
    with server, httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client:
        try:
            for _ in range(300):
                with suppress(httpx.TransportError):
                    client.get("/system")
                    break
                time.sleep(0.1)
            yield client
        finally:
            server.terminate()


@pytest.mark.skipif(not ORTHANC_PATH, reason="needs orthanc")
def test_pacs_round_trips_seg_and_sr_in_one_study(dicom_export, pacs):
    output_directory = dicom_export[1]
    instances = [
        pacs.post("/instances", content=(output_directory / name).read_bytes()).json()
        for name in ("kidneys.dcm", "measurements.dcm")
    ]
    assert len({instance["ParentStudy"] for instance in instances}) == 1
    segmentation, document = (
        io.BytesIO(pacs.get(f"/instances/{instance['ID']}/file").content) for instance in instances
    )
    assert np.array_equal(
        *(pydicom.dcmread(source).pixel_array for source in (segmentation, output_directory / "kidneys.dcm"))
    )
    assert get_volumes_ml(highdicom.sr.srread(document))["left kidney"] == dicom_export[0].report["left"]["volume_ml"]
