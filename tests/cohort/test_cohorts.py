import csv
import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.metrics import compute_hausdorff_distance

import renalkit
from renalkit import InputError
from renalkit.cli.main import main
from renalkit.cohort.data_list import Case, parse_dataset_labels, read_data_list
from renalkit.cohort.directory_assignment import make_directory_name
from renalkit.cohort.folds import evaluation_cases, select_training_cases, split_fold
from renalkit.cohort.metrics import compute_overlap_scores
from tests.helpers import ROOT, save_image, write_dicom


@pytest.mark.parametrize("file_name", ["example.csv", "example.json"])
def test_read_data_list_reads_example_lists(file_name):
    cases = read_data_list(ROOT / "data_lists" / file_name)
    assert [(case.subject, case.split, case.error) for case in cases] == [("s01", "training", None)] * 2 + [
        ("s02", "test", None)
    ]


@given(st.lists(st.integers(0, 30), min_size=3, unique=True), st.integers(1, 3))
def test_split_fold_partitions_subjects(subjects, scans_per_subject):
    cases = [Case(f"{subject}_{scan}", str(subject), ROOT) for subject in subjects for scan in range(scans_per_subject)]
    splits = [split_fold(cases, fold, 3) for fold in range(3)]
    assert sorted(case.name for _, validation_cases in splits for case in validation_cases) == sorted(
        case.name for case in cases
    )
    assert not any(
        {case.subject for case in training_cases} & {case.subject for case in validation_cases}
        for training_cases, validation_cases in splits
    )


@given(st.text(max_size=80) | st.sampled_from(["..", "../x", "index.html", "CON"]))
def test_make_directory_name_returns_safe_distinct_child_name(name):
    assert (ROOT / make_directory_name(name)).resolve().parent == ROOT.resolve()
    assert make_directory_name(name) not in ("index.html", "CON", make_directory_name(name + "/"))


def test_overlap_scores_match_monai(ct):
    shifted_voxels = np.roll(ct.label.voxels, (2, 1), (0, 2))
    scores = compute_overlap_scores(ct.label.replace_voxels(shifted_voxels), ct.label, 1)
    masks = [torch.from_numpy(voxels == 1)[None, None] for voxels in (shifted_voxels, ct.label.voxels)]
    expected_mm = compute_hausdorff_distance(*masks, True, percentile=95, spacing=ct.label.grid.spacing_mm.tolist())
    assert scores["hausdorff95_mm"] == pytest.approx(expected_mm.item(), abs=0.01)
    assert scores["dice"] == pytest.approx(((masks[0] & masks[1]).sum() / masks[1].sum()).item())


@pytest.mark.parametrize(
    ("image_pattern", "label_pattern"),
    [
        ("{}.nii.gz", "{}_label.nii.gz"),
        ("images/{}.nii.gz", "labels/{}.nii.gz"),
        ("{}/imaging.nii.gz", "{}/segmentation.nii.gz"),
        ("imagesTr/{}_0000.nii.gz", "labelsTr/{}.nii.gz"),
        ("imagesTr/{}.nii.gz", "labelsTr/{}.nii.gz"),
    ],
)
def test_make_data_list_supports_each_directory_layout(tmp_path, ct, image_pattern, label_pattern):
    data_directory, names, has_dataset_json = tmp_path / "data", ["case_01", "case_02"], "Tr" in image_pattern
    for name in names:
        save_image(data_directory / image_pattern.format(name), ct.scan)
        save_image(
            data_directory / label_pattern.format(name),
            ct.label.replace_voxels(np.array([0, 5, 4], np.uint8)[ct.label.voxels]),
        )
    if has_dataset_json:
        training_section = (
            {}
            if "0000" in image_pattern
            else {
                "training": [
                    {"image": image_pattern.format(name), "label": label_pattern.format(name)} for name in names
                ]
            }
        )
        (data_directory / "dataset.json").write_text(
            json.dumps({"labels": {"liver": 1, "kidney_left": 4, "kidney_right": 5}} | training_section)
        )
    renalkit.make_data_list(data_directory, tmp_path / "list.csv", kidney_values=None if has_dataset_json else "5,4")
    cases = read_data_list(tmp_path / "list.csv")
    assert [(case.name, case.label, case.options.kidney_values) for case in cases] == [
        (name, data_directory / label_pattern.format(name), (5, 4)) for name in names
    ]


def test_make_data_list_treats_dicom_directory_as_case(tmp_path, ct):
    write_dicom(tmp_path / "data" / "p1" / "series", ct.scan)
    save_image(tmp_path / "data" / "p1" / "label.nii.gz", ct.label)
    (case,) = renalkit.make_data_list(tmp_path / "data", tmp_path / "list.csv")
    assert (case.image.name, case.label.name) == ("p1", "label.nii.gz")


def test_make_data_list_reports_all_invalid_cases(tmp_path, files):
    for name, source in {"a": "ct", "b": "ct", "c": "ct", "a_label": "ct_label", "b_label": "dce_label"}.items():
        shutil.copy(files[source], tmp_path / f"{name}.nii.gz")
    with pytest.raises(InputError, match=r"(?s)2 of 3 cases.*b: .*not on the grid.*c: .*no label"):
        renalkit.make_data_list(tmp_path, tmp_path / "list.csv")


def test_cohort_continues_after_failed_case_and_reruns_only_changed_cases(tmp_path, files, ct, capsys):
    outline_path, output_directory = shutil.copy(files["outline"], tmp_path / "outline.nii.gz"), tmp_path / "out"
    rows = [
        f"<script>;{files['ct']};{files['outline']};",
        "=1+1;absent.nii;;",
        f"../x;{files['ct']};outline.nii.gz;1,8",
        f"tall;{files['ct']};;180",
    ]
    (tmp_path / "list.csv").write_text("\r\n".join(["Case;Image;Outline;Height_m", *rows]), "utf-8-sig")

    def run_cohort_command():
        assert main(["cohort", str(tmp_path / "list.csv"), "--method", "ct", "--out", str(output_directory)]) == 2
        summary = list(csv.DictReader((output_directory / "summary.csv").read_text().splitlines()))
        return summary, [
            (output_directory / row["folder"] / "report.json").stat().st_mtime_ns for row in summary if row["folder"]
        ]

    summary, first_mtimes_ns = run_cohort_command()
    assert [(row["case"], row["status"]) for row in summary] == [
        ("<script>", "ok"),
        ("'=1+1", "failed"),
        ("../x", "ok"),
        ("tall", "failed"),
    ]
    assert "centimetres" in capsys.readouterr().err
    index_html = (output_directory / "index.html").read_text()
    assert "<script>" not in index_html
    assert index_html.index("=1+1") < index_html.index("&lt;script&gt;")
    assert not (tmp_path / "x").exists()
    save_image(outline_path, ct.outline.replace_voxels(ct.outline.voxels * (ct.outline.voxels == 1)))
    summary, second_mtimes_ns = run_cohort_command()
    assert (
        second_mtimes_ns[0] == first_mtimes_ns[0],
        second_mtimes_ns[1] == first_mtimes_ns[1],
        summary[2]["left_volume_ml"],
    ) == (True, False, "")


def test_cohort_remeasures_and_preserves_edited_mask(tmp_path, files, ct):
    (tmp_path / "list.csv").write_text(f"image,outline\n{files['ct']},{files['outline']}\n")
    renalkit.run_cohort(tmp_path / "list.csv", tmp_path, "ct")
    edited_bytes = save_image(
        tmp_path / "ct" / "kidneys.nii.gz", ct.label.replace_voxels(ct.label.voxels % 2)
    ).read_bytes()
    for _ in range(2):
        (row,) = renalkit.run_cohort(tmp_path / "list.csv", tmp_path, "ct")
        assert (row["status"], row["left_volume_ml"]) == ("ok", None)
    with pytest.raises(InputError, match="was edited"):
        renalkit.segment_ct(ct.scan, ct.outline, tmp_path / "ct")
    assert (tmp_path / "ct" / "kidneys.nii.gz").read_bytes() == edited_bytes


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ({"1": "kidney", "2": "tumor"}, "1"),
        ({"1": "kidney", "2": "tumor", "3": "cyst"}, "1 3"),
        ({"renal cortex": 1, "renal medulla": 2, "renal pelvis": 3}, "1 2"),
        ({"kidney_cyst_left": 23, "kidney_left": 3, "liver cyst": 9, "kidney_right": 2}, "2 3 23"),
        ({"liver": 1, "liver cyst": 2}, None),
    ],
)
def test_parse_dataset_labels_selects_kidney_parts_and_cysts(labels, expected):
    assert parse_dataset_labels(labels) == expected


def test_make_data_list_preserves_dataset_json_fields(tmp_path, files):
    entries = [{"image": str(files[name]), "subject": "p1", "height_m": 1.7} for name in ("ct", "dce")]
    (tmp_path / "dataset.json").write_text(json.dumps({"training": entries}))
    renalkit.make_data_list(tmp_path, tmp_path / "list.csv")
    assert [(case.subject, case.patient.height_m) for case in read_data_list(tmp_path / "list.csv")] == [
        ("p1", 1.7)
    ] * 2


@given(st.lists(st.sampled_from(["P", "p", "f_p", "f_p_2", "F_P_3"]), min_size=1, max_size=7))
def test_read_data_list_assigns_unique_case_directories(tmp_path_factory, names):
    path = tmp_path_factory.mktemp("list") / "list.csv"
    path.write_text("\n".join(["case,image", *(f"{name},f/{index}.nii" for index, name in enumerate(names))]))
    cases = read_data_list(path)
    assert len({make_directory_name(case.name).casefold() for case in cases}) == len(names)
    assert [case.subject for case in cases] == names


@pytest.mark.parametrize("fold", [None, 0, 1])
def test_select_training_cases_excludes_test_subjects(fold):
    cases = [
        Case(f"{index}", f"{index // 2}", ROOT, ROOT, split="test" if index in (0, 3) else None) for index in range(12)
    ]
    training_subjects = {case.subject for case in select_training_cases(cases, fold, 2)}
    assert training_subjects and not training_subjects & {
        "0",
        "1",
        *(case.subject for case in evaluation_cases(cases, fold, 2)),
    }


def test_cohort_selects_method_per_scan(tmp_path, files, polycystic_mri):
    scans = [files["ct"], files["dce"], save_image(tmp_path / "mri.nii.gz", polycystic_mri[0].scan)]
    (tmp_path / "list.csv").write_text("\n".join(["image", *map(str, scans)]))
    rows = renalkit.run_cohort(tmp_path / "list.csv", tmp_path / "out")
    assert [row["volume_of"] for row in rows] == ["whole_kidney", "parenchyma", "whole_kidney"]
    assert rows[2]["cystic_index_percent"] == polycystic_mri[1].report["cystic_index_percent"]
