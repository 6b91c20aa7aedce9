"""Job arrays, the worker count, and the error message of a run with many failures."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

import renalkit
from renalkit.cli.main import main
from renalkit.cohort.failures import format_failure_list
from tests.helpers import save_image
from tests.support.bundle_runner import read_csv_rows

TABLE_NAMES = ("summary.csv", "subjects.csv", "index.html")


@pytest.fixture
def segmented_paths(monkeypatch, ct_result):
    """Replace the model with a stub whose mask is `ct_result`'s, and return the list of scans that it has segmented."""
    paths = []

    def segment_scan(path, *arguments):
        scan = renalkit.read_image(path)
        paths.append(path)
        return replace(ct_result.segmentation, scan=scan, mask=scan.replace_voxels(ct_result.mask.voxels), parts=None)

    monkeypatch.setattr("renalkit.cohort.runner.segment_scan", segment_scan)
    return paths


@pytest.fixture
def data_list(tmp_path, ct):
    """Three visits of one subject, which all have the same case name, and a missing file."""
    for index in range(3):
        affine = ct.scan.affine * ([1 + 0.02 * index] * 3 + [1])
        save_image(tmp_path / f"{index}.nii", replace(ct.scan, voxels=ct.scan.voxels + index, affine=affine))
    rows = [f"anna,{index}.nii,202{index}-01-01" for index in range(3)]
    (tmp_path / "list.csv").write_text("\n".join(["case,image,date", *rows, "ben,missing.nii,"]))
    return tmp_path / "list.csv"


def test_concurrent_shards_and_final_run_equal_plain_run(tmp_path, data_list, segmented_paths):
    plain_rows = renalkit.run_cohort(data_list, tmp_path / "plain")
    segmented_paths.clear()
    output_directory = tmp_path / "sharded"
    with ThreadPoolExecutor(5) as pool:
        shards = list(pool.map(lambda k: renalkit.run_cohort(data_list, output_directory, shard=f"{k}/5"), range(1, 6)))
    assert shards == [*([row] for row in plain_rows), []]
    assert all(path.is_dir() for path in output_directory.iterdir())
    assert renalkit.run_cohort(data_list, output_directory) == plain_rows
    assert sorted(path.name for path in segmented_paths) == ["0.nii", "1.nii", "2.nii"]
    for name in TABLE_NAMES:
        assert (output_directory / name).read_text() == (tmp_path / "plain" / name).read_text()
    assert 5 < float(read_csv_rows(output_directory / "subjects.csv")[0]["growth_percent_per_year"]) < 7


def test_shard_leaves_other_shards_edited_mask_and_tables_unchanged(tmp_path, ct, files, segmented_paths, capsys):
    """Both rows have one scan, so a shard that knew only its own row would claim the other row's edited mask."""
    (tmp_path / "list.csv").write_text(f"case,image\na,{files['ct']}\n")
    renalkit.run_cohort(tmp_path / "list.csv", output_directory := tmp_path / "out")
    save_image(output_directory / "a" / "kidneys.nii.gz", ct.label)
    contents = {path: path.read_bytes() for path in output_directory.rglob("*") if path.is_file()}
    (tmp_path / "list.csv").write_text(f"case,image\na,{files['ct']}\nb,{files['ct']}\n")
    assert main(["cohort", str(tmp_path / "list.csv"), "--out", str(output_directory), "--shard", "2/2"]) == 0
    assert "without --shard" in capsys.readouterr().out
    assert (output_directory / "b" / "report.json").is_file()
    assert {path: path.read_bytes() for path in contents} == contents


@pytest.mark.parametrize("option", [*(f"--shard={text}" for text in ("0/3", "4/3", "/3", "2", "")), "--workers=0"])
def test_cohort_rejects_invalid_shard_or_worker_count(tmp_path, capsys, option):
    assert main(["cohort", "list.csv", "--out", str(tmp_path / "out"), option]) == 2
    assert f"error: {option[2:].partition('=')[0]} is" in capsys.readouterr().err


@pytest.mark.parametrize("worker_count", [1, 3])
def test_workers_sets_number_of_concurrent_cases(tmp_path, monkeypatch, worker_count):
    barrier, thread_ids = threading.Barrier(worker_count, timeout=30), set()

    def wait_for_other_workers(*arguments):
        thread_ids.add(threading.get_ident())
        barrier.wait()
        raise renalkit.InputError("passed the barrier")

    monkeypatch.setattr("renalkit.cohort.runner.segment_scan", wait_for_other_workers)
    (tmp_path / "list.csv").write_text("\n".join(["image", *(f"{index}.nii" for index in range(6))]))
    rows = renalkit.run_cohort(tmp_path / "list.csv", tmp_path / "out", workers=worker_count)
    assert ({row["error"] for row in rows}, len(thread_ids)) == ({"passed the barrier"}, worker_count)


def test_cohort_summarises_many_missing_files(tmp_path, capsys):
    rows = [*(f"scan_{index}.nii," for index in range(300)), "tall.nii,180"]
    (tmp_path / "list.csv").write_text("\n".join(["image,height_m", *rows]))
    assert main(["cohort", str(tmp_path / "list.csv"), "--out", str(tmp_path / "out")]) == 2
    heading, missing_line, height_line = capsys.readouterr().err.partition("error: ")[2].splitlines()
    assert heading.startswith("301 of 301 cases failed")
    assert "scan_0.nii: no such file" in missing_line and "299 more cases" in missing_line
    assert "centimetres" in height_line
    assert all(row["error"] for row in read_csv_rows(tmp_path / "out" / "summary.csv"))


def test_format_failure_list_limits_distinct_causes():
    lines = format_failure_list({f"case_{length}": "x" * length for length in range(1, 51)}).strip().splitlines()
    assert (len(lines), lines[-1]) == (21, "- 30 more cases have other errors.")
