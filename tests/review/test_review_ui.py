import csv
import json
import re
import shutil

import numpy as np
import pytest

import renalkit
from renalkit.cohort.data_list import read_data_list
from tests.helpers import compute_dice, load_voxels, save_image, select_right_kidney
from tests.support.browser import ReviewPage, list_serious_violations, run_review_server, trace_contour_mm

INJECTION_CASE_NAME = "=1+<img src=x onerror=window.hacked=1>"


@pytest.fixture(scope="module")
def processed_cohort(tmp_path_factory, files, ct):
    """Return the directory of a processed cohort.

    Its cases are a CT, the same CT with a mask that lacks the left kidney, a DCE series, and a missing file.
    """
    directory = tmp_path_factory.mktemp("study")
    save_image(directory / "one.nii.gz", select_right_kidney(ct.label))
    rows = [
        ["case", "subject", "image", "mask", "age_years", "height_m", "typical", "frame_times", "site"],
        [INJECTION_CASE_NAME, "P", files["ct"], "", 40, 1.8, "yes", "", "north"],
        ["half", "Q", files["ct"], "one.nii.gz", 40, 1.8, "yes", "", "south"],
        ["series", "R", files["dce"], "", "", "", "", "", ""],
        ["lost", "P", "missing.nii.gz", "", "", "", "", "", ""],
    ]
    with (directory / "list.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    renalkit.run_cohort(directory / "list.csv", directory / "out")
    return directory


@pytest.fixture
def output_directory(processed_cohort, tmp_path):
    return shutil.copytree(processed_cohort, tmp_path / "study") / "out"


def read_summary(output_directory):
    with (output_directory / "summary.csv").open() as file:
        return {row["case"].lstrip("'"): row for row in csv.DictReader(file)}


def get_contour_centre_mm(label, side):
    return trace_contour_mm(label, side, 2).mean(axis=0)


def test_review_edits_persist_through_reload_accept_and_export(output_directory, ct, tabs):
    original_mask = load_voxels(output_directory / "half" / "kidneys.nii.gz")
    with run_review_server(output_directory) as server:
        review_page = ReviewPage(tabs(), server.url).open("half")
        assert "Mayo imaging class" not in review_page.get_text("#numbers")
        review_page.press("2")
        review_page.draw(trace_contour_mm(ct.label, 2, 2))
        outlined_ml = float(review_page.get_text("#left_volume_ml"))
        assert "Mayo imaging class" in review_page.get_text("#numbers")

        review_page.page.click("[data-tool=erase]")
        review_page.page.fill("#brush", "14")
        erased_mm = get_contour_centre_mm(ct.label, 2) + np.array([[-18, -8, 0], [-18, 8, 0]])
        review_page.draw(erased_mm)
        review_page.press("7")
        review_page.draw([get_contour_centre_mm(ct.label, 1)])
        assert review_page.get_text("#right_volume_ml") == "\N{EN DASH}"
        review_page.press("Control+z")

        review_page.page.reload()
        review_page.wait_for_case("half")
        assert outlined_ml - 3 < float(review_page.get_text("#left_volume_ml")) <= outlined_ml
        review_page.wait_for_selector("#numbers:not(.unfinished)")
        review_page.press("a")
        review_page.page.wait_for_selector("#case h1:not(:text-is('half'))")
        review_page.page.click("text=Worklist")
        review_page.page.click("#export")
        review_page.page.wait_for_selector("#message:has-text('accepted.csv lists 1')")

    (exported_case,) = read_data_list(output_directory / "accepted.csv")
    mask, erased_index = (
        load_voxels(exported_case.label),
        np.rint(ct.label.grid.to_index(erased_mm.mean(axis=0))).astype(int),
    )
    assert np.array_equal(mask == 1, original_mask == 1)
    assert compute_dice(mask == 2, ct.label.voxels == 2) > 0.88
    assert [mask[tuple(np.add(erased_index, [0, 0, slice_offset]))] for slice_offset in (-1, 0, 1)] == [2, 0, 2]
    events = json.loads((output_directory / "half" / "review.json").read_text())["events"]
    assert [event["action"] for event in events] == ["outline", "erase", "clear", "undo", "accept"]
    row = read_summary(output_directory)["half"]
    assert (row["review"], row["site"], row["mayo_class"]) == ("accepted", "south", "1A")

    # A rerun must not overwrite the reviewed mask with the one in the data list's `mask` column.
    renalkit.run_cohort(output_directory.parent / "list.csv", output_directory)
    assert np.array_equal(load_voxels(exported_case.label), mask)
    assert read_summary(output_directory)["half"] == row


def test_review_edit_survives_server_kill_and_stale_tab_cannot_accept(output_directory, ct, tabs):
    case_key = read_summary(output_directory)[INJECTION_CASE_NAME]["folder"].lstrip("'")
    automatic_mask = load_voxels(output_directory / case_key / "kidneys.nii.gz")
    paint_point_mm = get_contour_centre_mm(ct.label, 1) + np.array([45, 0, 0])
    with run_review_server(output_directory) as server:
        first_tab, second_tab = (ReviewPage(tabs(), server.url).open(case_key) for _ in range(2))
        second_tab.page.evaluate("addEventListener('focus', event => event.stopImmediatePropagation(), true)")
        first_tab.press("5")
        first_tab.draw([paint_point_mm])
        second_tab.press("a")
        assert "has changed in another tab" in second_tab.get_text("#message")
        assert "painted the right kidney" in second_tab.get_text("#history")
        server.kill()
    assert np.array_equal(load_voxels(output_directory / case_key / "kidneys.nii.gz"), automatic_mask)
    with run_review_server(output_directory) as server:
        assert "edited" in ReviewPage(tabs(), server.url).open(case_key).get_text("#about")
    added_indices = np.argwhere(load_voxels(output_directory / case_key / "kidneys.nii.gz") != automatic_mask)
    assert 4 <= len(added_indices) <= 12
    assert np.linalg.norm(ct.label.grid.to_world(added_indices) - paint_point_mm, axis=1).max() < 3.5
    backup_path = json.loads((output_directory / case_key / "review.json").read_text())["automatic_mask"]
    assert np.array_equal(load_voxels(output_directory / case_key / backup_path), automatic_mask)
    assert read_summary(output_directory)[INJECTION_CASE_NAME]["review"] == "edited"


def test_worklist_sorts_filters_and_escapes_text(output_directory, tabs):
    with run_review_server(output_directory) as server:
        page = tabs()
        page.goto(server.url)
        page.wait_for_selector("tbody img")
        case_headers = page.locator("tbody tr:not(.subject) th")
        assert case_headers.all_inner_texts()[:2] == ["lost", INJECTION_CASE_NAME]
        page.fill("#reader", "<b>Reader</b>")
        page.fill("#search", "onerror")
        assert case_headers.all_inner_texts() == [INJECTION_CASE_NAME]
        page.click("#start")
        page.wait_for_selector(".viewer[data-ready]")
        page.keyboard.press("x")
        page.keyboard.type("@SUM(1) <i>a hidden pole</i>\n")
        page.wait_for_selector("#progress:has-text('1 of 4 decided'):visible")
        assert "rejected\n@SUM(1) <i>a hidden pole</i>" in page.inner_text("#worklist table")
        page.fill("#search", "")
        page.select_option("#filter", "rejected")
        page.click("tbody th a")
        page.wait_for_selector("#history:has-text('<b>Reader</b> rejected it: @SUM(1) <i>a hidden pole</i>')")
        assert page.evaluate("window.hacked") is None
    assert read_summary(output_directory)[INJECTION_CASE_NAME]["rejected_because"] == "'@SUM(1) <i>a hidden pole</i>"
    assert "&lt;i&gt;a hidden pole" in (output_directory / "index.html").read_text()


def test_every_page_is_accessible_and_has_no_markup_in_its_text(output_directory, tabs):
    renalkit.compare(output_directory, output_directory, output_directory / "agreement")
    page = tabs()
    with run_review_server(output_directory) as server:
        page.goto(server.url)
        page.wait_for_selector("tbody img")
        assert list_serious_violations(page) == []
        for key in ("half", "series"):
            ReviewPage(page, server.url).open(key).press("5")
            assert list_serious_violations(page) == []
            assert not re.search(r"`|[a-z]_[a-z]|--[a-z]", page.inner_text("#case"))
        page.keyboard.press("?")
        assert list_serious_violations(page) == [] and "Interpolate" in page.inner_text("dialog[open]")
    for name in ("index.html", "half/report.html", "series/report.html", "agreement/agreement.html"):
        page.goto((output_directory / name).as_uri())
        assert list_serious_violations(page) == [] and "`" not in page.inner_text("main")


def test_aortic_region_edit_persists_after_cohort_rerun(output_directory, dce, dce_result, tabs):
    core_mm = dce_result.renogram.aorta_mm
    lumen_mm = np.median(core_mm, axis=0)
    path_mm = [core_mm[np.abs(core_mm[:, 2] - lumen_mm[2] - offset_mm) < 4].mean(axis=0) for offset_mm in (0, 15, -15)]
    with run_review_server(output_directory) as server:
        review_page = ReviewPage(tabs(), server.url).open("series")
        review_page.page.wait_for_selector("#numbers:not(.unfinished)")
        automatic_gfr_text = review_page.get_text("#right_gfr_ml_min")
        review_page.press("8")
        review_page.draw([lumen_mm + np.array([-25, 0, 0])])
        review_page.page.wait_for_selector("#flags:has-text('There is no GFR')")
        review_page.page.click("text=Worklist")
        review_page.page.wait_for_selector("tr.doubtful:has-text('No GFR')")
        review_page.open("series").press("u", "8")
        review_page.draw(path_mm[:2])
        other_slice_mm = core_mm[core_mm[:, 1] != core_mm[np.abs(core_mm[:, 1] - path_mm[0][1]).argmin(), 1]][:1]
        review_page.draw(other_slice_mm)
        review_page.draw(path_mm)
        review_page.page.wait_for_selector("#numbers:not(.unfinished)")
        assert float(review_page.get_text("#right_gfr_ml_min").split()[0]) == pytest.approx(
            float(automatic_gfr_text.split()[0]), rel=0.15
        )
    aorta = renalkit.read_image(output_directory / "series" / "aortic_region.nii.gz")
    assert aorta.voxels[tuple(np.rint(aorta.grid.to_index([*other_slice_mm, path_mm[0]])).astype(int).T)].all()
    edited_total_gfr = read_summary(output_directory)["series"]["total_gfr_ml_min"]
    renalkit.run_cohort(output_directory.parent / "list.csv", output_directory)
    assert read_summary(output_directory)["series"]["total_gfr_ml_min"] == edited_total_gfr
    report = json.loads((output_directory / "series" / "report.json").read_text())
    assert (report["assumptions"]["aorta"], report["confidence"]) == ("given", dce_result.findings.confidence)
    # The mask is still the model's, so a new one may replace it. The aortic region stays.
    assert dce_result.write(output_directory / "series").findings.assumptions["aorta"] == "given"
