"""Run each documentation page's code blocks in order, in a directory with the input files that the page assumes."""

import re
import shlex
import shutil
from pathlib import Path
from unittest import mock

import monai.bundle
import pytest
import torch
from fire import Fire

import renalkit
import renalkit.workflow
from renalkit.cli.main import main
from renalkit.cohort import synthetic_dataset
from renalkit.measure.curves import write_curves
from renalkit.utils.bundle_paths import get_bundled_model_path
from tests.helpers import ROOT
from tests.support.bundle_runner import read_csv_rows

# Matches a fenced code block. Groups: the file name that precedes it (optional), the language and the content.
CODE_BLOCK_PATTERN = re.compile(r"(?:`(\S+)`:\n\n)?^```(sh|python|csv|yaml)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# Shell lines that are skipped: installation, serving and the benchmarks have separate tests or commands.
SKIPPED_COMMAND_PREFIXES = ("./setup.sh", "source ", "pip ", "mlflow ui")


@pytest.fixture(autouse=True)
def _prepare_working_directory(tmp_path, monkeypatch):
    """Change to `tmp_path`, link the configs, and patch the review server to exit immediately after startup."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("renalkit.server.review.app.run_server", lambda gate, listener: listener.close())
    (tmp_path / "configs").symlink_to(ROOT / "configs")


@pytest.fixture
def _reuse_simulations(monkeypatch, ct, dce, polycystic_mri):
    """Make `renalkit simulate` write the session's cases, for pages whose checks do not depend on its arguments."""
    for name, case in {"simulate_ct": ct, "simulate_dce": dce, "simulate_abdomen": polycystic_mri[0]}.items():
        monkeypatch.setattr(synthetic_dataset, name, mock.create_autospec(getattr(renalkit, name), return_value=case))


def run_code_blocks(page_path, transform_text=lambda text: text):
    """Run the code blocks of `page_path`, after `transform_text`, and return the namespace of the Python blocks."""
    blocks = CODE_BLOCK_PATTERN.findall(transform_text((ROOT / page_path).read_text()))
    assert blocks
    namespace = {}
    for file_name, language, text in blocks:
        if language == "python":
            exec(text, namespace)
        elif language == "csv":
            Path(file_name).write_text(text)
        elif language == "sh":
            for line in text.replace("\\\n", "").splitlines():
                if not line.startswith(SKIPPED_COMMAND_PREFIXES):
                    run_command_line(shlex.split(line, comments=True))
    return namespace


def run_command_line(arguments):
    """Run one command. A bundle job stops after config and settings validation; tests/workflow runs the full jobs."""
    if arguments[0] == "renalkit":
        assert main(arguments[1:]) == 0, arguments
        return
    assert arguments[:3] == ["python", "-m", "monai.bundle"], arguments
    if arguments[3] != "run":
        Fire(getattr(monai.bundle, arguments[3]), arguments[4:])
        return
    with mock.patch("renalkit.workflow.monai_patches._monai_run") as mock_run:
        Fire(monai.bundle.run, arguments[4:])
    mock_run.assert_called_once()


@pytest.mark.usefixtures("_reuse_simulations")
def test_readme_examples_report_total_volume(tmp_path, files):
    (tmp_path / "cases.csv").write_text(f"image,label\n{files['ct']},{files['ct_label']}\n")
    run_code_blocks("README.md")
    assert read_csv_rows(tmp_path / "results" / "summary.csv")[0]["total_volume_ml"]


def test_tkv_walkthrough_reports_mayo_class_and_growth_rate(tmp_path):
    run_code_blocks("docs/walkthrough-tkv.md")
    assert all(row["mayo_class"] for row in read_csv_rows(tmp_path / "results" / "summary.csv"))
    assert 2 < float(read_csv_rows(tmp_path / "results" / "subjects.csv")[0]["growth_percent_per_year"]) < 12


def test_gfr_walkthrough_reports_total_gfr(tmp_path):
    run_code_blocks("docs/walkthrough-gfr.md")
    assert float(read_csv_rows(tmp_path / "results" / "summary.csv")[0]["total_gfr_ml_min"]) > 0


def test_python_examples_report_mayo_class():
    assert run_code_blocks("docs/python.md")["result"].findings.mayo_class


def test_ct_examples_report_growth_rate(tmp_path, files, ct, ct_result):
    for name, source in {"scan": "ct", "outline": "outline", "mask": "ct_label"}.items():
        shutil.copy(files[source], tmp_path / f"{name}.nii.gz")
    ct_result.write(tmp_path / "2024")
    renalkit.measure_mask(ct.scan, ct_result, tmp_path / "2025", date="2025-03-01")
    run_code_blocks("docs/ct.md")
    run_code_blocks("docs/trials.md")
    assert '"percent_per_year"' in (tmp_path / "2026" / "report.json").read_text()


def test_dce_examples_compute_gfr(tmp_path, files, dce, dce_result):
    shutil.copy(files["dce"], tmp_path / "series.nii.gz")
    shutil.copy(files["dce"].with_name("dce.json"), tmp_path / "series.json")
    write_curves(tmp_path / "a.csv", dce_result.renogram.columns)
    header = "case,curves,field_t,tr_s,flip_deg,right_volume_ml,left_volume_ml\n"
    (tmp_path / "cases.csv").write_text(f"{header}a,a.csv,3,0.0036,15,150,150\n")
    run_code_blocks("docs/dce.md")
    assert read_csv_rows(tmp_path / "result" / "gfr.csv")[0]["status"] == "ok"


def test_training_and_review_examples_report_agreement(tmp_path, files, ct_result):
    for subdirectory, source in (("images", "ct"), ("labels", "ct_label")):
        (tmp_path / "my_folder" / subdirectory).mkdir(parents=True)
        shutil.copy(files[source], tmp_path / "my_folder" / subdirectory / "a.nii.gz")
    shutil.copy(files["ct"], tmp_path / "scan.nii.gz")
    (tmp_path / "runs" / "mine").mkdir(parents=True)
    for name in ("abdomen", "forest"):
        shutil.copy(get_bundled_model_path(name), tmp_path / "runs" / "mine")
    for reader in ("reader_a", "reader_b"):
        ct_result.write(tmp_path / reader)
    run_code_blocks("docs/training.md")
    run_code_blocks("docs/review.md")
    assert float(read_csv_rows(tmp_path / "agreement" / "agreement.csv")[0]["dice"]) == 1


@pytest.mark.usefixtures("_reuse_simulations")
def test_simulation_examples_write_one_case_per_cohort(tmp_path):
    run_code_blocks("docs/simulation.md", lambda text: text.replace("--count 20", "--count 1"))
    assert [len(read_csv_rows(path)) for path in tmp_path.glob("simulated*/cases.csv")] == [1, 1, 1]


def test_editing_examples_export_model_and_apply_overlays(tmp_path):
    blocks = CODE_BLOCK_PATTERN.findall((ROOT / "docs" / "editing.md").read_text())
    (tmp_path / "mine.yaml").write_text("".join(text for _, language, text in blocks if language == "yaml"))
    (tmp_path / "models").symlink_to(ROOT / "models")
    main(["export-bundle", "--out", "my_bundle"])
    assert isinstance(run_code_blocks("docs/editing.md")["network"], renalkit.workflow.Cascade)
    assert (tmp_path / "model.ts").exists()
    with mock.patch("renalkit.workflow.monai_patches._monai_run") as mock_run:
        monai.bundle.run("training", config_file=["configs/train.yaml", "configs/volumes.yaml", "mine.yaml"])
    network, config = map(mock_run.call_args.args[0].parser.get_parsed_content, ("segmenter_network", "recipe"))
    assert network(torch.zeros(1, 1, *config.segmenter.view.shape)).shape == (1, 2, 64, 64, 48)
