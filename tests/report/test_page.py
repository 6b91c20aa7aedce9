import json
import re
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image as PilImage
from playwright.sync_api import expect

import renalkit
from renalkit.imaging.geometry import SIDE_COLOURS
from renalkit.pipeline.report_builder import build_result
from renalkit.qc.flags import NEEDS_REVIEW_CODES, Flag
from renalkit.report import display_labels
from renalkit.report.viewer_data import find_acquired_plane
from tests.helpers import reorder_axes, select_right_kidney

# Counts the pixels of each side's colour in the left and right halves of the main pane.
COUNT_CONTOUR_PIXELS_JS = """colours => {
  const pane = document.querySelector("canvas.plane"), half = pane.width >> 1, context = pane.getContext("2d");
  return colours.map(colour => [0, half].map(left => {
    const { data } = context.getImageData(left, 0, half, pane.height);
    let count = 0;
    for (let at = 0; at < data.length; at += 4) count += colour.every((band, k) => Math.abs(data[at + k] - band) < 40);
    return count;
  }));
}"""


def open_report(tabs, result_directory):
    page = tabs()
    page.goto((result_directory / "report.html").as_uri())
    page.wait_for_selector(".viewer[data-ready]")
    return page


def detect_contours(page):
    """Return a boolean array (side, pane half) that is True where the main pane shows that side's contour."""
    return np.array(page.evaluate(COUNT_CONTOUR_PIXELS_JS, [list(colour) for colour in SIDE_COLOURS.values()])) > 50


def get_pane_title(page):
    return page.locator("canvas.plane").first.get_attribute("aria-label")


def get_pane_data_url(page):
    return page.evaluate("document.querySelector('canvas.plane').toDataURL()")


def test_report_is_self_contained_readable_and_escapes_title(tmp_path, dce_result, tabs):
    dce_result.write(tmp_path, "<script>window.hacked = 1</script>")
    assert not re.search(r"""(src|href)=["'](?!data:)""", (tmp_path / "report.html").read_text())
    assert (tmp_path / "report.html").stat().st_size < 4e6
    page = open_report(tabs, tmp_path)
    assert page.evaluate("window.hacked") is None
    assert page.inner_text("#left_gfr_ml_min").startswith(f"{dce_result.report['left']['gfr_ml_min']:.1f}")
    assert not re.search(r"[a-z]_[a-z]", page.inner_text("main"))
    assert {"Patlak plot", "Drainage of the pelvis"} <= set(page.locator("figcaption").all_inner_texts())
    assert len(re.findall(rb"/Type\s*/Page\b", page.pdf())) in (1, 2)
    assert "Flagged" not in display_labels.format_flag_titles(NEEDS_REVIEW_CODES)


def test_viewer_updates_on_each_key_and_gesture(tmp_path, dce_result, tabs):
    dce_result.write(tmp_path)
    page = open_report(tabs, tmp_path)
    assert detect_contours(page).tolist() == [[True, False], [False, True]]
    page.mouse.move(700, 400)
    page.locator("canvas.plane").first.focus()
    rendered_views = {initial_view := get_pane_data_url(page)}
    for key in ("ArrowRight", "+", "p", "g", "v", "ArrowDown"):
        page.keyboard.press(key)
        rendered_views.add(get_pane_data_url(page))
    page.mouse.down(button="right")
    page.mouse.move(760, 430)
    page.mouse.up(button="right")
    assert len(rendered_views | {get_pane_data_url(page)}) == 8
    previous_title = get_pane_title(page)
    page.mouse.wheel(0, 100)
    page.wait_for_function("before => document.querySelector('canvas').ariaLabel !== before", arg=previous_title)
    page.keyboard.press("h")
    assert not detect_contours(page).any()
    page.reload()
    page.wait_for_selector(".viewer[data-ready]")
    assert get_pane_data_url(page) == initial_view


def test_viewer_shows_every_slice_by_number_including_erased_slice(tmp_path, ct, tabs):
    scan, label = (reorder_axes(image, (2, 0, 1), (-1, 1, -1)) for image in (ct.scan, ct.label))
    slice_indices = np.flatnonzero(label.voxels.any(axis=(1, 2)))
    label.voxels[erased_index := slice_indices[len(slice_indices) // 2]] = 0
    renalkit.measure_mask(scan, label, tmp_path)
    page, has_contour = open_report(tabs, tmp_path), {}
    page.locator("canvas.plane").first.focus()
    for _ in range(40):
        page.keyboard.press("PageUp")
    while (slice_index := int(get_pane_title(page).split()[1]) - 1) not in has_contour:
        has_contour[slice_index] = detect_contours(page).any()
        page.keyboard.press("ArrowDown")
    assert set(range(slice_indices[0] - 3, slice_indices[-1] + 4)) <= has_contour.keys()
    assert [slice_index for slice_index in slice_indices[2:-2] if not has_contour[slice_index]] == [erased_index]


def test_keys_go_to_focused_element_and_work_with_caps_lock(tmp_path, dce_result, tabs):
    dce_result.write(tmp_path)
    page = open_report(tabs, tmp_path)
    title, opacity = get_pane_title(page), page.input_value("[name=opacity]")
    page.keyboard.press("Tab")
    page.keyboard.press("PageDown")
    expect(page.locator("h1")).not_to_be_in_viewport()
    page.press("[name=opacity]", "ArrowUp")
    assert (get_pane_title(page), page.input_value("[name=opacity]") > opacity) == (title, True)
    page.keyboard.press("H")
    assert not detect_contours(page).any()


def test_window_has_numbers_and_presets_and_pointer_shows_value(tmp_path, ct, tabs):
    renalkit.measure_mask(ct.scan, ct.label, tmp_path)
    page = open_report(tabs, tmp_path)
    views = {get_pane_data_url(page)}
    page.select_option("[name=preset]", "Unenhanced")
    assert (page.input_value("[name=width]"), page.input_value("[name=level]")) == ("200", "30")
    page.fill("[name=level]", "90")
    for name in ("fill", "crosshair", "smooth"):
        views.add(get_pane_data_url(page))
        page.click(f"[name={name}]")
    assert len(views | {get_pane_data_url(page)}) == 5
    # The crosshair starts inside a kidney, and the corner of the pane shows no kidney.
    kidney_hu = float(page.inner_text("[name=intensity]").split()[1])
    page.locator("canvas.plane").first.hover(position={"x": 3, "y": 3})
    assert float(page.inner_text("[name=intensity]").split()[1]) < 0 < kidney_hu
    assert page.locator(".readout li").all_inner_texts()[:2] == ["Right kidney", "Left kidney"]


@pytest.mark.parametrize(("spacing_mm", "expected_plane"), [((2, 2.3, 2), 1), ((2, 2, 2), 2), ((2, 2, 2), 1)])
def test_viewer_opens_in_acquired_plane(spacing_mm, expected_plane):
    scan = renalkit.Image(np.zeros((4, 5, 6)), np.diag([*spacing_mm, 1]))
    order = (0, 2, 1) if spacing_mm[1] == 2 and expected_plane == 1 else (0, 1, 2)
    assert find_acquired_plane(reorder_axes(scan, order, (1, 1, 1))) == expected_plane


def test_outline_advice_names_its_plane_and_appears_only_for_low_confidence(ct_result):
    assert "would help most" not in ct_result.view.render_numbers()
    segmentation = replace(ct_result.segmentation, flags=(Flag("low_confidence", "Check it.", 2),))
    advice = re.findall(
        r"the (\w+) kidney would help most on (\w+) slice", build_result(segmentation).view.render_numbers()
    )
    assert advice == [("left", "axial")]


def test_viewer_volume_covers_location_of_missing_kidney(tmp_path, ct):
    renalkit.measure_mask(ct.scan, select_right_kidney(ct.label), tmp_path)
    stack = json.loads(re.search(r'id="stack">(.*?)</script>', (tmp_path / "report.html").read_text())[1])
    left_mm = ct.label.grid.to_world(np.argwhere(ct.label.voxels == 2))
    indices = renalkit.Image(np.empty(stack["shape"]), stack["affine"]).grid.to_index(left_mm)
    assert ((indices > 0) & (indices < stack["shape"])).all()


def test_report_lists_visits_in_growth_table(ct, tabs, tmp_path):
    earlier_result = renalkit.measure_mask(ct.scan, ct.label, date="2020-05-01")
    renalkit.measure_mask(ct.scan, ct.label, tmp_path, date="2023-05-01", earlier=earlier_result)
    assert re.search(r"2020-05-01\s+\d+\s+2023-05-01\s+\d+\s+\+0.0", open_report(tabs, tmp_path).inner_text("main"))


@pytest.fixture
def cohort_rows(tmp_path, files):
    rows = [f"{name},{files['ct']},{files['ct_label']}" for name in ("a", "b&c", "d")]
    (tmp_path / "list.csv").write_text("\n".join(["case,image,mask", *rows]))
    return renalkit.run_cohort(tmp_path / "list.csv", tmp_path / "out")


def test_cohort_reports_link_to_neighbours_and_index_fits_narrow_viewport(tmp_path, cohort_rows, tabs):
    page = open_report(tabs, tmp_path / "out" / "a")
    for link, heading in (("Next", "b&c"), ("Next", "d"), ("Previous", "b&c"), ("All cases", "Cohort")):
        page.click(f"nav >> text={link}")
        page.wait_for_selector(f'h1:text-is("{heading}")')
    page.set_viewport_size({"width": 500, "height": 800})
    assert page.evaluate("document.querySelector('.wide').scrollWidth") <= 500


def test_index_and_report_show_same_confidence(tmp_path, files, tabs):
    (tmp_path / "list.csv").write_text(f"case,image\na,{files['ct']}")
    (row,) = renalkit.run_cohort(tmp_path / "list.csv", tmp_path)
    assert f"<td>{row['confidence']:.2f}</td>" in (tmp_path / "index.html").read_text()
    assert open_report(tabs, tmp_path / "a").inner_text("tr:has(#left_confidence) b") == f"{row['confidence']:.2f}"


def test_cohort_rerun_replaces_stale_report_of_failed_case(tmp_path, cohort_rows):
    list_path, report_path = tmp_path / "list.csv", tmp_path / "out" / "d" / "report.html"
    valid_list_text, original_html = list_path.read_text(), report_path.read_text()
    list_path.write_text(valid_list_text.replace("\nd,", "\nd,missing"))
    renalkit.run_cohort(list_path, tmp_path / "out")
    assert "failed when the cohort was last run" in report_path.read_text()
    assert "volume, mL" not in report_path.read_text()
    list_path.write_text(valid_list_text)
    renalkit.run_cohort(list_path, tmp_path / "out")
    assert report_path.read_text() == original_html


def test_overlay_draws_right_kidney_on_left(tmp_path, ct):
    renalkit.measure_mask(reorder_axes(ct.scan, (2, 0, 1), (-1, 1, 1)), ct.label, tmp_path)
    coronal = np.asarray(PilImage.open(tmp_path / "overlay.png"))[30:, 40:440]
    right_columns, left_columns = (np.nonzero((coronal == SIDE_COLOURS[side]).all(axis=-1))[1] for side in (1, 2))
    assert right_columns.max() < left_columns.min()
