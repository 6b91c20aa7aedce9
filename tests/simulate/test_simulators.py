import numpy as np
import pytest

import renalkit
from renalkit.cohort.synthetic_dataset import write_ct_cohort


@pytest.mark.parametrize("kidney_ml", [300, 2500])
def test_simulate_ct_generates_cystic_kidneys_of_requested_volume(kidney_ml):
    case = renalkit.simulate_ct(1, kidney_ml=kidney_ml, spacing_mm=3)
    assert (case.label.voxels > 0).sum() * case.label.grid.voxel_volume_ml / 2 == pytest.approx(kidney_ml, rel=0.25)
    assert (case.scan.voxels[case.label.voxels > 0] < 30).mean() > 0.1


def test_simulate_ct_is_deterministic_for_seed(ct):
    assert np.array_equal(renalkit.simulate_ct(41, spacing_mm=2.0).scan.voxels, ct.scan.voxels)


def test_simulated_right_kidney_is_on_patient_right(ct, dce):
    for label in (ct.label, dce.label):
        right_mm, left_mm = (label.grid.to_world(np.argwhere(label.voxels == side)).mean(axis=0) for side in (1, 2))
        assert right_mm[0] > left_mm[0] + 80


def test_write_ct_cohort_does_not_overwrite_real_data(tmp_path):
    (tmp_path / "image.nii.gz").write_text("real")
    with pytest.raises(renalkit.InputError, match="would be overwritten"):
        write_ct_cohort(tmp_path)
