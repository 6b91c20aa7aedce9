"""Two tabs, reruns and restarts against a live review server in Chromium, and access to the server."""

import stat
import urllib.error
import urllib.request
from urllib.parse import urlsplit

import pytest

from renalkit.server.credentials import Credentials, load_token
from tests.history.stub_study import RIGHT_INDEX
from tests.support.browser import ReviewPage

PATIENT_COLUMNS = "case,image,age_years,height_m,typical"


def open_tab(tabs, url, reader):
    """Open the worklist in a new tab that does not refresh when it gains the focus, and enter `reader`."""
    tab = ReviewPage(tabs(), url)
    tab.page.add_init_script("addEventListener('focus', event => event.stopImmediatePropagation(), true)")
    tab.page.goto(url)
    tab.wait_for_selector("tbody img")
    tab.page.fill("#reader", reader)
    return tab


def test_reloaded_tab_signs_with_its_own_reader(study, start_server, tabs):
    with start_server() as url:
        first_tab, _ = open_tab(tabs, url, "Ann"), open_tab(tabs, url, "Ben")
        first_tab.open("A").page.reload()
        assert "You sign as Ann" in first_tab.wait_for_case("A").get_text("#about")
        first_tab.press("a")
    assert study.read_summary()["A"]["reviewed_by"] == "Ann"


def test_accept_skips_case_that_other_tab_rejected(study, start_server, tabs):
    study.run("A,0.nii", "B,1.nii", "C,2.nii")
    with start_server() as url:
        first_tab, second_tab = (open_tab(tabs, url, reader).open(key) for reader, key in (("Ann", "A"), ("Ben", "B")))
        second_tab.press("x")
        second_tab.page.keyboard.type("Motion\n")
        second_tab.wait_for_case("C")
        first_tab.press("a")
        first_tab.wait_for_case("C").press("a")
    assert [row["review"] for row in study.read_summary().values()] == ["accepted", "rejected", "accepted"]


@pytest.mark.parametrize("is_edited", [False, True])
def test_accept_after_live_rerun_first_shows_new_class(study, start_server, tabs, is_edited):
    old_class = study.run("A,0.nii,18,1.8,yes", columns=PATIENT_COLUMNS)["A"]["mayo_class"]
    with start_server() as url:
        tab = open_tab(tabs, url, "Ann").open("A")
        if is_edited:
            study.apply_action("A", "erase", RIGHT_INDEX)
            tab.page.reload()
            tab.wait_for_case("A").wait_for_selector("#numbers:not(.unfinished)")
        assert old_class in tab.get_text("#numbers table")
        new_class = study.run("A,0.nii,18,1.2,yes", columns=PATIENT_COLUMNS)["A"]["mayo_class"]
        tab.press("a")
        assert "has changed" in tab.get_text("#message") and new_class != old_class
        assert new_class in tab.get_text("#numbers table")
        assert "Height in m from 1.8 to 1.2" in tab.get_text("#history")
    row = study.read_summary()["A"]
    assert (row["review"], row["height_m"]) == ("edited" if is_edited else "to review", "1.2")


def test_worklist_link_works_after_restart(study, start_server, tabs):
    with start_server() as url:
        tab = open_tab(tabs, url, "Ann").open("A")
    tab.page.click("text=Worklist")
    tab.wait_for_selector("#message:not([hidden])")
    study.run("renamed,0.nii")
    with start_server(urlsplit(url).port) as new_url:
        assert new_url == url
        tab.page.click("text=Worklist")
        tab.wait_for_selector("#worklist:not([hidden]) a[href='#renamed']")


def test_review_server_requires_token(start_server):
    def get_status(url, data=None):
        try:
            return urllib.request.urlopen(url, data).status
        except urllib.error.HTTPError as error:
            return error.code

    with start_server() as url:
        origin = url.rpartition("/")[0]
        for path in ("", "/worklist", "/cases/A/pictures", "/results/A/report.html"):
            assert [get_status(base + path) for base in (url, origin, f"{origin}/{'0' * 32}", url[:-1])] == [
                200,
                401,
                401,
                401,
            ]
        assert get_status(f"{origin}/cases/A/action", b"{}") == 401


def test_token_is_reused_only_while_its_file_is_private(tmp_path):
    token = load_token(tmp_path)
    (path,) = tmp_path.iterdir()
    assert (load_token(tmp_path), stat.S_IMODE(path.stat().st_mode)) == (token, 0o600)
    path.chmod(0o644)
    assert token not in {load_token(tmp_path), load_token(tmp_path)}
    assert load_token(tmp_path / "missing") != load_token(tmp_path / "missing")
    assert not Credentials(token).accepts("")
