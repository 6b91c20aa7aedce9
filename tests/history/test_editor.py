"""The review page's tools in Chromium, on the stub study. Each test checks the stored masks."""

import re

import numpy as np
import pytest

from renalkit.imaging.substructures import Organ, Part
from renalkit.pipeline.case_directory import CaseDirectory
from renalkit.qc.flags import Flag
from tests.history.stub_study import BACKGROUND_INDEX, LABELS, LEFT_INDEX, RIGHT_INDEX, SCANS, read_rows
from tests.support.browser import ReviewPage

GRID, LABEL = SCANS[0].grid, LABELS[0]


@pytest.fixture
def tab(study, start_server, tabs):
    """Case A of three, with a brush that covers one voxel."""
    study.run("A,0.nii,P,2020-01-01", "B,0.nii,Q,2021-06-01", "C,1.nii,P,2022-01-01", columns="case,image,subject,date")
    with start_server() as url:
        review_page = ReviewPage(tabs(), url).open("A")
        review_page.press("5", *"[[[[[", "1")
        yield review_page


def load_layers(study, key="A"):
    directory = CaseDirectory(study.out / key)
    layers = directory.load_layers(directory.state.step.snapshot, SCANS[0])
    return {name: layer.voxels for name, layer in layers.items() if hasattr(layer, "voxels")}


def list_changed_voxels(study):
    return [tuple(index) for index in np.argwhere(load_layers(study)["mask"] != LABEL).tolist()]


def to_mm(*indices):
    return GRID.to_world(indices)


def get_pane_pixels(tab):
    return tab.page.evaluate("document.querySelector('canvas.plane').toDataURL()")


def click_polygon(tab, indices, button="left"):
    tab.move_to_slice(to_mm(*indices)[0])
    for pixel in tab.to_pixels(to_mm(*indices)):
        tab.page.mouse.click(*pixel, button=button)


def make_square(x, y, z, size):
    return [
        (x - 0.4, y - 0.4, z),
        (x + size - 0.6, y - 0.4, z),
        (x + size - 0.6, y + size - 0.6, z),
        (x - 0.4, y + size - 0.6, z),
    ]


def test_brush_paints_right_button_erases_and_redo_restores(study, tab):
    tab.press("5")
    tab.draw(to_mm(BACKGROUND_INDEX))
    tab.draw(to_mm(RIGHT_INDEX), "right")
    assert list_changed_voxels(study) == [RIGHT_INDEX, BACKGROUND_INDEX]
    tab.press("u", "Control+z")
    assert list_changed_voxels(study) == []
    tab.press("Control+Shift+Z")
    assert list_changed_voxels(study) == [BACKGROUND_INDEX]
    tab.draw(to_mm(LEFT_INDEX), "right")
    assert tab.page.is_disabled("#redo")


@pytest.mark.parametrize("key", ["Escape", "1", "6"])
def test_escape_or_change_of_tool_cancels_stroke(study, tab, key):
    def interrupt():
        tab.page.keyboard.press(key)
        tab.page.mouse.move(*tab.to_pixels(to_mm(LEFT_INDEX))[0])

    tab.press("5")
    tab.draw(to_mm(BACKGROUND_INDEX, (35, 11, 9)), before_release=interrupt)
    assert list_changed_voxels(study) == [] and tab.page.is_hidden("#message")


def test_tool_key_does_not_change_brush_size(tab):
    tab.press("5", "]", "]")
    tab.page.focus("#brush")
    tab.press("6")
    assert (tab.get_text("#brush-size"), tab.get_text("#tool-name")) == ("3 mm", "Erase")


def test_brush_cursor_and_stroke_are_drawn_within_pointer_event(tab):
    tab.press("5", *"]]]]]]")
    tab.page.evaluate(
        """() => {
          window.snapshots = [];
          const takeSnapshot = () => snapshots.push(document.querySelector("canvas.plane").toDataURL());
          for (const type of ["pointermove", "pointerdown"]) addEventListener(type, takeSnapshot);
        }"""
    )
    initial_pixels = get_pane_pixels(tab)
    start, end = tab.to_pixels(to_mm(BACKGROUND_INDEX, (32, 13, 9)))
    tab.page.mouse.move(*start)
    tab.page.mouse.down()
    tab.page.mouse.move(*end)
    assert len({initial_pixels, *tab.page.evaluate("snapshots")}) == 4


def test_polygon_is_literal_and_interpolation_fills_slices_between(study, tab):
    tab.press("9")
    tab.page.select_option("#side", "1")
    for z in (7, 11):
        click_polygon(tab, [*make_square(34, 9, z, 3), (33, 6, z)])
        tab.press("Backspace", "Enter")
    squares = [[(x, y, z) for x in range(34, 37) for y in range(9, 12) for z in zs] for zs in ((7, 11), range(7, 12))]
    assert list_changed_voxels(study) == squares[0]
    tab.press("i")
    assert set(squares[1]) <= set(list_changed_voxels(study)) and len(list_changed_voxels(study)) <= 50
    click_polygon(tab, [*(corners := make_square(30, 10, 9, 2)), corners[0]], "right")
    tab.wait_until_idle()
    assert not load_layers(study)["mask"][30:32, 10:12, 9].any()


def test_island_is_removed(study, tab):
    tab.press("5")
    tab.draw(to_mm((36, 14, 9)))
    assert list_changed_voxels(study) == [(36, 14, 9)]
    tab.press("k")
    assert list_changed_voxels(study) == []


@pytest.mark.parametrize(
    ("structure", "index", "layer", "value", "side"),
    [
        ("cyst", RIGHT_INDEX, "parts", Part.CYST, 1),
        ("mass", LEFT_INDEX, "parts", Part.MASS, 2),
        ("pelvis", RIGHT_INDEX, "parts", Part.PELVIS, 0),
        ("liver", BACKGROUND_INDEX, "organs", Organ.LIVER, 0),
    ],
)
def test_structure_is_painted_and_erased(study, tab, structure, index, layer, value, side):
    tab.press("5")
    tab.page.select_option("#structure", structure)
    tab.draw(to_mm(index))
    layers = load_layers(study)
    assert (np.argwhere(layers[layer] == value).tolist(), layers["mask"][index]) == ([list(index)], side)
    assert structure in tab.get_text(".readout").lower() and structure in tab.get_text("#history")
    tab.draw(to_mm(index), "right")
    assert not (load_layers(study).get(layer, LABEL * 0) == value).any()


def test_delete_acts_only_on_clicked_kidney_and_nothing_carries_over(study, tab):
    tab.press("7")
    tab.draw(to_mm(BACKGROUND_INDEX))
    assert list_changed_voxels(study) == [] and "no kidney at that point" in tab.get_text("#message")
    tab.press("7")
    tab.draw(to_mm(LEFT_INDEX))
    assert np.array_equal(load_layers(study)["mask"], LABEL * (LABEL == 1))
    tab.press("7", "h", "p")
    tab.open("B").draw(to_mm(LEFT_INDEX))
    assert np.array_equal(load_layers(study, "B")["mask"], LABEL)
    assert tab.page.is_checked("[name=contour]") and tab.page.is_checked("[name=parts]")


@pytest.mark.parametrize(("key", "structure"), [("6", "kidney"), ("5", "pelvis")])
def test_outline_asks_before_discarding_manual_edit(study, tab, key, structure):
    tab.press(key)
    tab.page.select_option("#structure", structure)
    tab.draw(to_mm(RIGHT_INDEX))
    tab.press("2")
    tab.start_drawing(to_mm(*make_square(27, 7, 9, 7)))
    tab.page.mouse.up()
    tab.page.wait_for_selector("dialog[open]:has-text('right kidney was drawn or edited by hand')")
    tab.press("Enter")
    assert list_changed_voxels(study) == [RIGHT_INDEX]


def test_zoom_keeps_point_under_pointer_and_whole_scan_keeps_view(study, tab):
    tab.move_to_slice(to_mm(LEFT_INDEX)[0])
    tab.page.mouse.move(*(pixel := tab.to_pixels(to_mm(LEFT_INDEX))[0]))
    tab.press("+", "+", "+", "6")
    tab.page.fill("[name=width]", "123")
    title = tab.page.get_attribute("canvas.plane", "aria-label")
    tab.page.click("#whole")
    tab.wait_until_idle()
    assert (tab.page.get_attribute("canvas.plane", "aria-label"), tab.page.input_value("[name=width]")) == (
        title,
        "123",
    )
    tab.page.mouse.click(*pixel)
    tab.wait_until_idle()
    assert list_changed_voxels(study) == [LEFT_INDEX]


def test_lower_resolution_is_stated(study, start_server, tabs, monkeypatch):
    monkeypatch.setattr("renalkit.server.review.case_session.MAX_VIEWER_VOXELS", LABEL.size / 3)
    with start_server() as url:
        (tab := ReviewPage(tabs(), url).open("A")).press("w")
        assert tab.get_text("[name=resolution]") == "Shown at 1/2 resolution"


def test_keyboard_alone_deletes_kidney_and_enters_patient(study, tab):
    tab.press("Shift+ArrowLeft", "Shift+ArrowRight", "7", "Enter")
    assert len(np.unique(load_layers(study)["mask"])) == 2
    tab.press("u")
    tab.page.focus("[name=age_years]")
    tab.press(*"40", "Tab", *"1.8", "Tab", "ArrowDown")
    assert re.search(r"Mayo class\s+1[A-E]", tab.get_text("#overview"))


def test_entered_patient_survives_rerun_until_its_cell_changes(study, tab):
    tab.page.fill("[name=height_m]", "1.8")
    tab.press("Tab")
    assert "Height in m from none to 1.8" in tab.get_text("#history")
    columns = "case,image,age_years,height_m"
    assert study.run("A,0.nii,30,", columns=columns)["A"]["height_m"] == 1.8
    study.model_version += 1
    assert study.run()["A"]["height_m"] == 1.8
    assert study.run("A,2.nii,30,", columns=columns)["A"].get("height_m") is None
    assert study.run("A,0.nii,30,", columns=columns)["A"]["height_m"] == 1.8
    assert study.run("A,0.nii,30,1.6", columns=columns)["A"]["height_m"] == 1.6


def test_shortcuts_do_not_reach_patient_fields_or_act_behind_dialog_or_open_polygon(study, tab):
    tab.page.focus("[name=height_m]")
    tab.press(*"1.8", "Enter")
    tab.wait_for_selector("canvas:focus")
    tab.press("9", "?")
    tab.page.click("dialog[open] dt")
    tab.press("a", "Escape")
    click_polygon(tab, make_square(34, 9, 9, 3))
    tab.press("a", "]", "Enter")
    state = CaseDirectory(study.out / "A").state
    assert (state.inputs.options["height_m"], state.decision, len(list_changed_voxels(study))) == (1.8, None, 9)


def test_liver_edit_keeps_kidney_flag_and_kidney_replaces_liver(study, start_server, tabs):
    study.flags, study.model_version = (Flag("needs_outline", "Outline the kidneys."),), 1
    study.run()
    with start_server() as url:
        (tab := ReviewPage(tabs(), url).open("A")).press("5")
        tab.page.select_option("#structure", "liver")
        tab.draw(to_mm(BACKGROUND_INDEX))
        assert tab.page.locator("#flags .doubtful").count() == 1
        tab.page.select_option("#structure", "kidney")
        tab.draw(to_mm(BACKGROUND_INDEX))
    layers = load_layers(study)
    assert layers["mask"][BACKGROUND_INDEX] and not layers.get("organs", LABEL * 0)[BACKGROUND_INDEX]


def test_other_visit_is_shown_aligned_with_growth(tab):
    tab.press("b")
    assert re.fullmatch(
        r"2022-01-01: \d+ mL\. Growth [+-][\d.]+% a year", tab.page.get_attribute(".compared", "aria-label")
    )
    assert tab.page.is_visible(".compared")
    tab.press("7")
    tab.draw(to_mm(LEFT_INDEX))
    tab.wait_for_selector(".compared[aria-label$=mL]")
    tab.press("b")
    assert tab.page.is_hidden(".compared")


def test_worklist_counts_agree_with_filters_and_export(study, tab):
    tab.press("a")
    tab.page.click("#home")
    page, names = tab.page, tab.page.locator("#worklist tbody tr:not(.subject) th")
    page.wait_for_selector("#progress:has-text('1 of 3 decided'):visible")
    assert page.inner_text(".subject a").endswith("% a year")
    for index, label in enumerate(page.locator("#filter option").all_inner_texts()):
        page.select_option("#filter", index=index)
        assert f"({names.count()})" in label
    assert "No case matches" in page.inner_text("#matches")
    page.select_option("#filter", "")
    page.fill("#first-date", "2021-01-01")
    page.fill("#last-date", "2021-12-31")
    assert names.all_inner_texts() == ["B"]
    page.click("text=Export 1 accepted mask")
    page.wait_for_selector("#message:has-text('lists 1')")
    assert len(read_rows(study.out / "accepted.csv")) == 1


def test_warning_and_numbers_are_beside_accept_in_narrow_window(study, start_server, tabs):
    study.flags, study.model_version = (Flag("low_confidence", "Check the contour.", 1),), 1
    study.run()
    with start_server() as url:
        (page := tabs()).set_viewport_size({"width": 500, "height": 700})
        page.goto(url)
        page.wait_for_selector("tbody img")
        page.select_option("#flag", "Low confidence")
        ReviewPage(page, url).open("A")
        assert all(
            page.locator(selector).bounding_box()["y"] < 250
            for selector in ("#accept", ".doubtful:visible", ".figures")
        )
        assert page.evaluate("document.documentElement.scrollWidth") == 500
