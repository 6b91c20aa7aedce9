import time

import numpy as np
import pytest

from renalkit import read_image
from renalkit.imaging.io.nrrd_io import write_nrrd
from tests.helpers import make_noise_image, reorder_axes


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
def test_write_nrrd_round_trips_voxels_and_affine(tmp_path, dtype):
    image = reorder_axes(make_noise_image(), (1, 2, 0), (-1, 1, 1))
    write_nrrd(tmp_path / "a.nrrd", image.replace_voxels(image.voxels.astype(dtype)))
    loaded = read_image(tmp_path / "a.nrrd")
    np.testing.assert_array_equal(loaded.voxels, image.voxels.astype(dtype), strict=True)
    np.testing.assert_array_equal(loaded.affine, image.affine)


def test_write_nrrd_writes_no_timestamp(tmp_path):
    write_nrrd(tmp_path / "a.nrrd", make_noise_image())
    header = (tmp_path / "a.nrrd").read_bytes().partition(b"\n\n")[0].decode()
    assert time.strftime("%Y-%m-", time.gmtime()) not in header
