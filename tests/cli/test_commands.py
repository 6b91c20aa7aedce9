import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from renalkit.cli.main import main
from tests.helpers import ROOT, load_voxels, save_image, write_dicom
from tests.support.bundle_runner import read_csv_rows


def test_info_does_not_import_torch_numba_or_itk(files):
    script = (
        "import sys; from renalkit.cli.main import main; main(sys.argv[1:]); "
        "print({'torch', 'numba', 'itk'} & set(sys.modules))"
    )
    info_json, imported_modules = subprocess.check_output(
        [sys.executable, "-c", script, "info", files["dce"], "--json"], text=True
    ).splitlines()
    assert json.loads(info_json)["frame_times_s"][:2] == [0, 3.3]
    assert imported_modules == "set()"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("segment-ct absent.nii", "absent.nii: no such file"),
        ("segment-ct {ct} --outline {dce_label}", "is not on the grid"),
        ("segment-ct {ct} --height-m 180", "centimetres"),
        ("segment-ct {ct} --model {ct}", "cannot be read as a renalkit model"),
        ("segment-dce {ct}", "`renalkit segment`"),
        ("gfr {ct}", "not a text file"),
    ],
)
def test_main_reports_invalid_input_and_writes_nothing(tmp_path, files, capsys, arguments, message):
    assert main([*arguments.format(**files).split(), "--out", str(tmp_path / "out")]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_gfr_reads_spreadsheet_csv_curves(tmp_path, dce_result):
    renal_function = dce_result.renogram.function
    curves = renal_function.curves
    lines = [
        ";".join(f"{value:.6f}".replace(".", ",") for value in row)
        for row in zip(curves.times_s, curves.aorta, *curves.kidneys.values(), strict=True)
    ]
    (tmp_path / "a.csv").write_text("\r\n".join(["Time_s;Aorta;Right_kidney;Left_kidney", *lines]), "utf-8-sig")
    header = "case,curves,field_t,tr_s,flip_deg,right_volume_ml,left_volume_ml\n"
    (tmp_path / "cases.csv").write_text(
        f"{header}a,a.csv,3,0.0036,15,{curves.volumes_ml[1]},{curves.volumes_ml[2]}\nb,a.csv,3,,15,99,99\nc,absent.csv,3,1,1,1,1\n"
    )
    assert main(["gfr", str(tmp_path / "cases.csv"), "--out", str(tmp_path)]) == 2
    rows = read_csv_rows(tmp_path / "gfr.csv")
    assert [row["status"] for row in rows] == ["ok", "no_gfr", "failed"]
    assert float(rows[0]["left_gfr_ml_min"]) == pytest.approx(renal_function.kidneys[2].gfr_ml_min, rel=1e-4)


@pytest.mark.usefixtures("dce_result")
def test_wheel_runs_outside_checkout(tmp_path, files):
    """The wheel is installed without dependencies into a directory that precedes the checkout on `sys.path`."""
    site = tmp_path / "site"

    def run_python(*arguments):
        environment = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.check_output([sys.executable, *map(str, arguments)], cwd=tmp_path, env=environment, text=True)

    run_python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT)
    pip_options = ["--no-deps", "--no-index", "--no-compile", "--target", site]
    run_python("-m", "pip", "install", *pip_options, *tmp_path.glob("*.whl"))
    # Reuse the kernels that `dce_result` compiled. numba accepts a cached kernel only if its source is identical.
    for path in (ROOT / "bundle").rglob("*.nb[ci]"):
        (destination := site / path.parent.relative_to(ROOT / "bundle")).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, destination)
    script = "from renalkit.utils.bundle_paths import get_bundle_root; print(get_bundle_root())"
    assert run_python("-c", script).strip() == str(site / "renalkit")
    output = run_python("-m", "renalkit", "segment-ct", files["ct"], "--outline", files["outline"], "--out", "ct")
    assert "total:" in output
    run_python("-m", "renalkit", "export-bundle", "--out", "mine")
    (tmp_path / "list.csv").write_text(f"image\n{files['dce']}\n")
    settings = ["--data_list", "list.csv", "--output_dir", "dce"]
    run_python("-m", "monai.bundle", "run", "--config_file", "mine/configs/inference.yaml", *settings)
    assert read_csv_rows(tmp_path / "dce" / "summary.csv")[0]["total_gfr_ml_min"]


def test_measure_selects_kidney_values_from_multi_organ_label(tmp_path, files, ct):
    organs = np.array([0, 4, 3], np.uint8)[ct.label.voxels]
    organs[:3, :3, :3] = 1
    arguments = [
        "measure",
        str(files["ct"]),
        str(save_image(tmp_path / "organs.nii.gz", ct.label.replace_voxels(organs))),
        "--out",
        str(tmp_path),
    ]
    assert main([*arguments, "--kidney-values", "8,9"]) == 2
    assert main([*arguments, "--kidney-values", "4,3"]) == 0
    assert np.array_equal(load_voxels(tmp_path / "kidneys.nii.gz"), ct.label.voxels)


def test_segment_does_not_import_numba_or_pydicom_for_nifti_volume(tmp_path, files):
    script = "import sys; from renalkit.cli.main import run; run(); print({'numba', 'pydicom'} & set(sys.modules))"
    command = [sys.executable, "-c", script, "segment", files["ct"], "--out", tmp_path]
    assert subprocess.check_output(command, text=True).splitlines()[-1] == "set()"


def test_info_imports_pydicom_for_dicom_input(tmp_path, ct):
    write_dicom(tmp_path / "scan", ct.scan.crop((slice(0, 9), slice(0, 8), slice(0, 4))))
    info_json = subprocess.check_output([sys.executable, "-m", "renalkit", "info", tmp_path / "scan", "--json"])
    assert json.loads(info_json)["shape"] == [9, 8, 4]
