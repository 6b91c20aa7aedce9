import csv

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from renalkit import InputError
from renalkit.tables.number_parsing import parse_number
from renalkit.tables.table import read_table, write_table
from renalkit.utils.text_io import read_json, read_text

PLAIN_CSV = "image,height_m\nnière.nii,1.75\n"


@pytest.mark.parametrize(
    "content",
    [
        PLAIN_CSV.encode(),
        PLAIN_CSV.encode("utf-8-sig"),
        PLAIN_CSV.replace("\n", "\r\n").encode("cp1252"),
        PLAIN_CSV.replace(",", "\t").encode("utf-16"),
        "Image;Height (m)\n\nnière.nii;1,75\n;\n".encode(),
        "Cohort of 2026,\n,\nIMAGE, height_m,\nnière.nii , 1.75,\n".encode(),
        "sep=;\nimage;height_m\nnière.nii;1,75".encode(),
    ],
)
def test_read_table_accepts_spreadsheet_encodings_and_delimiters(tmp_path, content):
    (tmp_path / "list.csv").write_bytes(content)
    (row,) = read_table(tmp_path / "list.csv", ["image"])
    assert (row.get_text("image"), row.get_number("height_m")) == ("nière.nii", 1.75)


@pytest.mark.parametrize(
    ("content", "cause"),
    [("image,height_m\na,1,75\n", "more cells"), ("image,image\na,b\n", "twice"), ("scan\na\n", "no header row")],
)
def test_read_table_reports_cause_of_ambiguous_table(tmp_path, content, cause):
    (tmp_path / "list.csv").write_text(content)
    with pytest.raises(InputError, match=f"list.csv.*{cause}"):
        read_table(tmp_path / "list.csv", ["image"])


@given(st.floats(-1e9, 1e9))
def test_parse_number_accepts_either_decimal_separator(value):
    assert parse_number(repr(value), "") == parse_number(repr(value).replace(".", ","), "") == value


def test_read_json_reports_line_of_syntax_error(tmp_path):
    (tmp_path / "a.json").write_text('{\n"a": 1,,\n}')
    with pytest.raises(InputError, match="line 2"):
        read_json(tmp_path / "a.json")


def test_write_table_escapes_formula_text(tmp_path):
    write_table(tmp_path / "t.csv", ["a", "b"], [{"a": "=1+1", "b": -2.5}])
    assert list(csv.reader((tmp_path / "t.csv").read_text().splitlines()))[1] == ["'=1+1", "-2.5"]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["519", "1,234", "2,500"], [519, 1234, 2500]),
        (["519", "1.234", "2.500"], [519, 1234, 2500]),
        (["519", "1,234", "1500"], [519, 1234, 1500]),
        (["1,234", "0,5"], [1.234, 0.5]),
        (["1,234", "519.5"], [1234, 519.5]),
        (["1.234", "519,5", "1.234,5"], [1234, 519.5, 1234.5]),
        (["0", "1,234", "2,468", "617", "308,500"], [0, 1.234, 2.468, 617, 308.5]),
        (["2", "1,750"], [2, 1.75]),
        (["1.234", "2.468"], [1.234, 2.468]),
    ],
)
def test_read_table_infers_thousands_separator_from_column(tmp_path, cells, expected):
    (tmp_path / "t.csv").write_text("\n".join(["value\tname", *(f"{cell}\ta" for cell in cells)]))
    assert [row.get_number("value") for row in read_table(tmp_path / "t.csv", ["value", "name"])] == expected


def test_get_number_rejects_ambiguous_comma(tmp_path):
    (tmp_path / "t.csv").write_text('value\n"1,234"\n"2,500"\n')
    with pytest.raises(InputError, match=r"column value: 1,234 could be 1234 or 1\.234"):
        read_table(tmp_path / "t.csv", ["value"])[0].get_number("value")


def test_read_table_converts_heading_units_and_warns_about_similar_headings(tmp_path, capsys):
    (tmp_path / "t.csv").write_text("image,Age,Height (cm),weight at baseline\na,40,175,70\n")
    (row,) = read_table(tmp_path / "t.csv", ["image"], ["age_years", "height_m", "weight_kg"])
    assert (row.get_number("age_years"), row.get_number("height_m"), row.get_number("weight_kg")) == (40, 1.75, None)
    assert "weight_at_baseline is not used" in capsys.readouterr().err


def test_write_table_does_not_escape_negative_number_text(tmp_path):
    write_table(tmp_path / "a.csv", ["a", "b"], [{"a": "-3.2", "b": "-3+2"}])
    assert (tmp_path / "a.csv").read_text().splitlines()[1] == "-3.2,'-3+2"


@given(
    st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff")),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
@example("image,checked\na,✓\n", "utf-8")
@example("image,cost\na,5€\n", "utf-8")
def test_read_text_returns_unicode_text_unchanged(tmp_path_factory, text, encoding):
    path = tmp_path_factory.mktemp("text") / "a.txt"
    path.write_bytes(text.encode(encoding))
    assert read_text(path) == text
