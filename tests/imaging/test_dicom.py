import shutil
from dataclasses import replace

import numpy as np
import pytest
from pydicom.uid import JPEG2000Lossless, RLELossless

from renalkit import InputError, read_image
from renalkit.options.groups import ReadOptions
from tests.helpers import make_noise_image, write_dicom


@pytest.mark.parametrize(
    "write_options",
    [{}, {"syntax": RLELossless}, {"syntax": JPEG2000Lossless}, {"start_s": 86_396}, {"series_per_frame": True}],
)
def test_read_image_round_trips_dicom_series(tmp_path, write_options):
    series = make_noise_image(4, (40, 36, 3))
    paths = write_dicom(tmp_path, series, **write_options)
    (tmp_path / "deep" / "er").mkdir(parents=True)
    paths[1, 1].rename(tmp_path / "deep" / "er" / "x")
    (tmp_path / "notes.txt").write_text("stray")
    loaded = read_image(tmp_path)
    assert np.array_equal(loaded.voxels, series.voxels)
    assert np.allclose(loaded.affine, series.affine)
    assert np.allclose(loaded.frame_times_s, series.frame_times_s)
    assert (loaded.acquisition.tr_s, loaded.acquisition.flip_deg) == (pytest.approx(0.0036), 15)


def test_read_image_preserves_gantry_tilt_shear_and_voxels(tmp_path):
    scan = make_noise_image()
    sheared_affine = scan.affine.copy()
    sheared_affine[1, 2] = 0.8
    write_dicom(tmp_path, replace(scan, affine=sheared_affine))
    loaded = read_image(tmp_path)
    assert np.array_equal(loaded.voxels, scan.voxels)
    assert np.allclose(loaded.affine, sheared_affine)


@pytest.mark.parametrize("frame_count", [1, 3])
def test_read_image_reports_missing_slice(tmp_path, frame_count):
    write_dicom(tmp_path, make_noise_image(frame_count))[0, 2].unlink()
    with pytest.raises(InputError, match="slice is missing"):
        read_image(tmp_path)


def test_read_image_reports_duplicate_slice(tmp_path):
    shutil.copy(write_dicom(tmp_path, make_noise_image())[0, 2], tmp_path / "copy")
    with pytest.raises(InputError, match=r"doubled.*copy"):
        read_image(tmp_path)


def test_read_image_lists_multiple_series_and_selects_by_number(tmp_path):
    write_dicom(tmp_path, make_noise_image())
    write_dicom(tmp_path, make_noise_image(shape=(7, 6, 4)), SeriesNumber=8, SeriesDescription="venous")
    with pytest.raises(InputError, match=r"(?s)--series.*8: CT venous"):
        read_image(tmp_path)
    assert read_image(tmp_path, ReadOptions(series="8")).grid.shape == (7, 6, 4)


def test_read_image_reports_truncated_slice_file(tmp_path):
    path = write_dicom(tmp_path, make_noise_image())[0, 1]
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match=path.name):
        read_image(tmp_path)
