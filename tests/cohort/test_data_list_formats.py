"""Data lists read from spreadsheets or built from directories written by other tools."""

import datetime
import tracemalloc

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import renalkit
from renalkit.cohort.data_list import read_data_list
from renalkit.tables.date_parsing import infer_date_orders, parse_date
from tests.helpers import make_noise_image, save_image, write_dicom

DATE_FORMATS = [
    "%Y-%m-%d",
    "%Y%m%d",
    "%d.%m.%Y",
    "%m.%d.%Y",
    "%d/%m/%Y",
    "%m/%d/%y",
    "%d %b %Y",
    "%B %d, %Y",
    "%d-%b-%y",
    "%m/%d/%Y 9:30 AM",
]


@given(st.lists(st.dates(datetime.date(1990, 1, 1), datetime.date(2060, 1, 1))), st.sampled_from(DATE_FORMATS))
def test_parse_date_round_trips_column_with_one_unambiguous_date(dates, date_format):
    dates = [*dates, datetime.date(2024, 3, 15)]
    cells = [date.strftime(date_format) for date in dates]
    assert [parse_date(cell, infer_date_orders(cells)) for cell in cells] == dates


def test_parse_date_accepts_spreadsheet_serial_number():
    assert parse_date("45366") == parse_date("2024-03-15T10:00:00") == parse_date("15th March 2024")


@pytest.mark.parametrize("other_dates", [["04/05/2024"], ["13/05/2024", "05/13/2024"]])
def test_ambiguous_date_fails_only_its_case(tmp_path, other_dates):
    (tmp_path / "a.csv").write_text(
        "\n".join(["image,date", *(f"a,{date}" for date in ["03/04/2024", "2024-01-02", *other_dates])])
    )
    first_case, second_case, *_ = read_data_list(tmp_path / "a.csv")
    assert "could be 2024-04-03 or 2024-03-04" in first_case.error
    assert second_case.patient.date == "2024-01-02"


def test_date_parsing_rejects_ambiguous_field_order(tmp_path):
    with pytest.raises(renalkit.InputError, match="2015-03-24 or 2024-03-15"):
        parse_date("24-03-15")
    workbook = openpyxl.Workbook()
    for row in (["image", "date"], ["a", "15/03/2024"], ["b", datetime.datetime(2024, 4, 3), "a note"]):
        workbook.active.append(row)
    workbook.save(tmp_path / "a.xlsx")
    first_case, second_case = read_data_list(tmp_path / "a.xlsx")
    assert first_case.patient.date == "2024-03-15"
    assert "2024-04-03 or 2024-03-04" in second_case.error


def test_read_data_list_ignores_two_headings_for_one_column(tmp_path, capsys):
    (tmp_path / "a.csv").write_text("image,CT date,MRI date\na,2020-01-01,2021-01-01")
    assert read_data_list(tmp_path / "a.csv")[0].patient.date is None
    assert "mri_date is not used" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("patient_id", "expected_subject_count"), [("DEIDENTIFIED", 2), ("N/A", 2), ("XXXX", 2), ("ANON001", 1)]
)
def test_make_data_list_does_not_group_by_placeholder_patient_id(tmp_path, patient_id, expected_subject_count):
    for name in "ab":
        write_dicom(tmp_path / "export" / name, make_noise_image(), PatientID=patient_id)
    assert (
        len({case.subject for case in renalkit.make_data_list(tmp_path / "export", tmp_path / "a.csv")})
        == expected_subject_count
    )


def test_read_data_list_reads_workbook_like_equivalent_csv(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes on the study"])
    sheet = workbook.create_sheet()
    sheet.append(["My cohort"])
    sheet.append([])
    sheet.append(["Patient ID", "Image", "Scan date", "Age", "Height (m)", "Hct"])
    sheet.append([101.0, "a.nii", datetime.datetime(2024, 3, 4), 40, 1.755, 0.42])
    sheet.append(["P2", "b.nii", "15.03.2024", "41", None, "40%"])
    workbook.save(tmp_path / "a.xlsx")
    (tmp_path / "a.csv").write_text(
        "subject,image,date,age_years,height_m,haematocrit\n101,a.nii,2024-03-04,40,1.755,0.42\nP2,b.nii,2024-03-15,41,,0.4\n"
    )
    assert read_data_list(tmp_path / "a.xlsx") == read_data_list(tmp_path / "a.csv")


def test_make_data_list_treats_per_organ_directory_as_one_label(tmp_path, ct):
    (organ_directory := tmp_path / "data" / "s1" / "segmentations").mkdir(parents=True)
    save_image(organ_directory.parent / "ct.nii.gz", ct.scan)
    for value, name in enumerate(("liver", "kidney_right", "kidney_left")):
        save_image(
            organ_directory / f"{name}.nii.gz", ct.label.replace_voxels((ct.label.voxels == value).astype("uint8"))
        )
    (case,) = renalkit.make_data_list(tmp_path / "data", tmp_path / "cases.csv")
    assert (case.name, case.label) == ("s1", organ_directory)


@pytest.mark.parametrize("layout", ["{patient}/{study_date}/{series_number}", "all", "."])
def test_make_data_list_reads_pacs_subjects_and_dates_without_identifiers(tmp_path, layout):
    scans = [("A", "20230101", 2, 6), ("A", "20240101", 2, 7), ("A", "20240101", 5, 8), ("B", "20230505", 2, 9)]
    for patient, study_date, series_number, slice_count in [*scans, ("B", "20230505", 1, 1)]:
        series_directory = (
            tmp_path / "export" / layout.format(patient=patient, study_date=study_date, series_number=series_number)
        )
        write_dicom(
            series_directory,
            make_noise_image(shape=(7, 6, slice_count)),
            PatientID=f"SECRET{patient}",
            StudyDate=study_date,
            SeriesNumber=series_number,
        )
    renalkit.make_data_list(tmp_path / "export", tmp_path / "cases.csv")
    cases_by_slice_count = {
        renalkit.read_image(case.image, case.options).grid.shape[2]: case
        for case in read_data_list(tmp_path / "cases.csv")
    }
    assert {slice_count: case.patient.date.replace("-", "") for slice_count, case in cases_by_slice_count.items()} == {
        scan[3]: scan[1] for scan in scans
    }
    assert (
        cases_by_slice_count[6].subject
        == cases_by_slice_count[7].subject
        == cases_by_slice_count[8].subject
        != cases_by_slice_count[9].subject
    )
    assert "SECRET" not in (tmp_path / "cases.csv").read_text()


def test_read_data_list_expands_merged_cells_and_rejects_uncalculated_formula(tmp_path):
    workbook = openpyxl.Workbook()
    for row in (["subject", "image", "age"], ["P", "a.nii", 40], [None, "b.nii", "=C2+2"], [None, "c.nii", None]):
        workbook.active.append(row)
    workbook.active.merge_cells("A2:A3")
    workbook.save(tmp_path / "list.xlsx")
    cases = read_data_list(tmp_path / "list.xlsx")
    assert [case.subject for case in cases] == ["P", "P", "c"]
    assert "a formula with no saved value" in cases[1].error


@pytest.mark.parametrize(
    ("column", "first_spelling", "second_spelling"),
    [("subject", "Anna", "ANNA"), ("subject", "Zo\u00eb", "Zoe\u0308"), ("case", "P 1", "p  1")],
)
def test_read_data_list_rejects_two_spellings_of_subject(tmp_path, column, first_spelling, second_spelling):
    (tmp_path / "list.csv").write_text(
        f"{column},image,date\n{first_spelling},a.nii,2024-01-01\n{second_spelling},b.nii,2025-01-01\n",
        encoding="utf-8",
    )
    with pytest.raises(renalkit.InputError, match=f"'{first_spelling}' and '{second_spelling}'"):
        read_data_list(tmp_path / "list.csv")


@pytest.mark.parametrize(
    ("file_name", "prefix", "entry", "suffix"),
    [("list.csv", "case,image\n", "a,b.nii\n", ""), ("list.json", "[", '{"image": "b.nii"},', "{}]")],
)
def test_read_data_list_rejects_oversized_list_before_parsing(tmp_path, file_name, prefix, entry, suffix):
    (tmp_path / file_name).write_text(prefix + entry * (20 * 2**20 // len(entry)) + suffix)
    tracemalloc.start()
    try:
        with pytest.raises(renalkit.InputError, match="100,000"):
            read_data_list(tmp_path / file_name)
        assert tracemalloc.get_traced_memory()[1] < 200 * 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        ("list.csv", "image,parts,organs\na.nii,p/a.nii,o/a.nii\nb.nii,,\n"),
        ("list.json", '{"training": [{"image": "a.nii", "parts": "p/a.nii", "organs": "o/a.nii"}, "b.nii"]}'),
    ],
)
def test_read_data_list_resolves_parts_and_organs(tmp_path, file_name, content):
    (tmp_path / file_name).write_text(content)
    labelled, unlabelled = read_data_list(tmp_path / file_name)
    assert (labelled.parts, labelled.organs) == (tmp_path / "p" / "a.nii", tmp_path / "o" / "a.nii")
    assert labelled.list_label_files() == [labelled.parts, labelled.organs]
    assert (unlabelled.parts, unlabelled.organs, labelled.extra_cells) == (None, None, {})


def test_make_data_list_finds_and_checks_parts_and_organs(tmp_path):
    (directory := tmp_path / "data").mkdir()
    for role in ("image", "parts", "organs"):
        save_image(directory / f"a_{role}.nii.gz", make_noise_image())
    (case,) = renalkit.make_data_list(directory, tmp_path / "cases.csv")
    assert (case.parts, case.organs) == (directory / "a_parts.nii.gz", directory / "a_organs.nii.gz")
    (directory / "dataset.json").write_text('{"training": [{"image": "a_image.nii.gz", "parts": "missing.nii.gz"}]}')
    with pytest.raises(renalkit.InputError, match=r"missing\.nii\.gz"):
        renalkit.make_data_list(directory, tmp_path / "other.csv")
