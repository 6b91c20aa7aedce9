import numpy as np
import pytest

import renalkit
from renalkit.cli.main import main
from renalkit.imaging.image import Image
from renalkit.measure.agreement import compute_bland_altman, compute_intraclass_correlation
from tests.helpers import save_image, select_right_kidney


def test_intraclass_correlation_matches_shrout_and_fleiss():
    ratings = np.array([[9, 2, 5, 8], [6, 1, 3, 2], [8, 4, 6, 8], [7, 1, 2, 6], [10, 5, 6, 9], [6, 2, 4, 7]])
    assert compute_intraclass_correlation(ratings) == pytest.approx(0.29, abs=0.005)


def test_bland_altman_returns_bias_and_limits_of_agreement():
    statistics = compute_bland_altman([100, 200, 300], [110, 220, 330])
    assert [statistics[f"{name}_ml"] for name in ("lower_limit", "bias", "upper_limit")] == pytest.approx(
        [0.4, 20, 39.6]
    )
    assert statistics["bias_percent"] == pytest.approx(100 * 10 / 105)
    assert compute_bland_altman([100], [110])["icc"] is None


def test_compare_accepts_mask_directories_data_lists_and_cohorts(tmp_path, files, ct, capsys):
    for reader, case_b_mask in (("one", ct.label), ("two", select_right_kidney(ct.label))):
        save_image(tmp_path / reader / "=a.nii.gz", ct.label)
        save_image(tmp_path / reader / "b.nii.gz", case_b_mask)
    save_image(tmp_path / "two" / "extra.nii.gz", ct.label)
    kidney_summary, total_summary = summary = renalkit.compare(tmp_path / "one", tmp_path / "two", tmp_path / "out")
    left_ml = (ct.label.voxels == 2).sum() * ct.scan.grid.voxel_volume_ml
    assert (kidney_summary["count"], kidney_summary["dice"], kidney_summary["mean_surface_mm"]) == (4, 0.75, 0)
    assert total_summary["bias_ml"] == pytest.approx(-left_ml / 2)
    assert "left out: extra" in capsys.readouterr().err

    rows = [f"{name},{files['ct']},one/{name}.nii.gz,two/{name}.nii.gz" for name in ("=a", "b")]
    (list_path := tmp_path / "list.csv").write_text("\n".join(["case,image,label,mask", *rows]))
    renalkit.run_cohort(list_path, cohort_directory := tmp_path / "cohort")
    assert renalkit.compare(list_path, cohort_directory, tmp_path / "out") == summary
    assert renalkit.compare(tmp_path / "one", cohort_directory, tmp_path / "out") == summary
    assert renalkit.compare(cohort_directory, cohort_directory, tmp_path / "out")[0]["dice"] == 1
    assert renalkit.compare(files["ct_label"], cohort_directory / "b", tmp_path / "out")[0]["dice"] == 0.5


@pytest.mark.parametrize(
    ("first_values", "second_values", "expected_dice"),
    [((1, 0), (1, 0), 1), ((1, 2), (1, 0), 0.5), ((1, 2), (0, 1), 0.5), ((0, 255), (1, 2), 0.5)],
)
def test_compare_without_scan_assigns_side_of_single_kidney(tmp_path, first_values, second_values, expected_dice):
    paths = []
    for name, (right_value, left_value) in (("first", first_values), ("second", second_values)):
        voxels = np.zeros((70, 30, 40), np.uint8)
        voxels[36:64, 4:26, 4:36], voxels[8:20, 9:21, 8:30] = right_value, left_value  # 140 mm and 60 mm wide.
        paths.append(save_image(tmp_path / f"{name}.nii.gz", Image(voxels, np.diag([5.0, 4, 4, 1]))))
    assert renalkit.compare(*paths, tmp_path / "out")[0]["dice"] == expected_dice


def test_compare_rejects_results_of_different_scans(tmp_path, files, ct, capsys):
    renalkit.measure_mask(files["ct"], ct.label, tmp_path / "a")
    renalkit.measure_mask(ct.scan.replace_voxels(ct.scan.voxels + 1), ct.label, tmp_path / "b")
    assert main(["compare", str(tmp_path / "a"), str(tmp_path / "b"), "--out", str(tmp_path / "out")]) == 2
    assert "another scan" in capsys.readouterr().err


def test_compare_pairs_single_mask_directories_by_name(tmp_path, ct):
    first_path, second_path = (
        save_image(tmp_path / f"reader{number}" / f"patient{number}.nii.gz", ct.label) for number in (1, 2)
    )
    with pytest.raises(renalkit.InputError, match="no case in common"):
        renalkit.compare(first_path.parent, second_path.parent, tmp_path / "out")
    assert renalkit.compare(first_path, second_path, tmp_path / "out")[0]["dice"] == 1


def test_agreement_page_names_cases_and_missing_kidney(tmp_path, ct):
    for reader, label in (("a", ct.label), ("b", ct.label.replace_voxels(ct.label.voxels * (ct.label.voxels == 1)))):
        save_image(tmp_path / reader / "anna.nii", ct.label)
        save_image(tmp_path / reader / "<ben>.nii", label)
    renalkit.compare(tmp_path / "a", tmp_path / "b", tmp_path / "out")
    page = (tmp_path / "out" / "agreement.html").read_text()
    assert "widens the limits of agreement: &lt;ben&gt; (left)." in page
    assert all(text in page for text in ("<title>anna right</title>", 'href="pairs.csv"', ">upper limit +"))
