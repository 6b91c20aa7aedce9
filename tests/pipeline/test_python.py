"""Tests of the argument and return types of the Python API."""

import html
import inspect
import json
import pickle
import subprocess
import sys
from dataclasses import dataclass, replace

import jsonschema
import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from monai.data import MetaTensor
from monai.transforms import LoadImage, Orientation

import renalkit
from renalkit.cli.main import main
from renalkit.imaging.io.adapters import as_image
from renalkit.model_io.serialization import ModelCard, write_model_file
from renalkit.pipeline import model_registry as models
from renalkit.pipeline.model_base import Model
from renalkit.pipeline.segmentation import Segmentation
from renalkit.server.monai_label.training_job import TrainingJob
from tests.helpers import ROOT, compute_side_dices, load_voxels, make_noise_image, reorder_axes, save_image
from tests.support.bundle_runner import read_csv_rows, run_bundle

LOADERS = {
    "nibabel": nibabel.load,
    "SimpleITK": sitk.ReadImage,
    "MONAI": LoadImage(),
    "MONAI, turned": lambda path: Orientation("ILP", labels=None)(LoadImage(ensure_channel_first=True)(path)),
}


@pytest.mark.parametrize("frame_count", [1, 4])
@pytest.mark.parametrize("loader", LOADERS)
def test_as_image_preserves_geometry_of_third_party_images(tmp_path, loader, frame_count):
    image = reorder_axes(make_noise_image(frame_count), (1, 2, 0), (1, -1, 1))
    converted = as_image(LOADERS[loader](save_image(tmp_path / "a.nii.gz", image))).to_canonical()
    assert np.array_equal(converted.voxels.squeeze(), image.to_canonical().voxels)
    assert np.allclose(converted.affine, image.to_canonical().affine, atol=1e-4)


@pytest.mark.parametrize("loader", list(LOADERS)[:3])
def test_segment_accepts_third_party_images_as_scan_and_outline(files, ct_result, loader):
    result = renalkit.segment(LOADERS[loader](files["ct"]), outline=LOADERS[loader](files["outline"]))
    assert min(compute_side_dices(result.mask.voxels, ct_result.mask.voxels)) > 0.999


def test_segment_reads_timing_from_nibabel_series_and_requires_it_for_monai(files, dce_result):
    assert renalkit.segment(nibabel.load(files["dce"])).report["total_gfr_ml_min"] == pytest.approx(
        dce_result.report["total_gfr_ml_min"], rel=0.01
    )
    with pytest.raises(renalkit.InputError, match="frame times are unknown"):
        renalkit.segment(LoadImage()(files["dce"]))


@pytest.mark.parametrize(
    "wrap_array", [sitk.GetImageFromArray, MetaTensor, lambda voxels: nibabel.Nifti1Image(voxels, None)]
)
def test_segment_rejects_image_without_orientation(ct, wrap_array):
    with pytest.raises(renalkit.InputError, match="sides are unknown"):
        renalkit.segment(wrap_array(np.ascontiguousarray(ct.scan.voxels)))


def test_measure_mask_accepts_result_as_mask_and_earlier_visit(polycystic_mri):
    case, result = polycystic_mri
    baseline_result = renalkit.measure_mask(case.scan, result, date="2024-01-01")
    assert baseline_result.report["total_cyst_volume_ml"] == result.report["total_cyst_volume_ml"] > 0
    enlarged_images = [
        replace(image, affine=np.diag([1.1, 1, 1, 1]) @ image.affine) for image in (case.scan, result.mask)
    ]
    growth = renalkit.measure_mask(*enlarged_images, date="2025-01-01", earlier=baseline_result).findings.growth
    assert growth.percent_per_year == pytest.approx(10, abs=0.1)


def test_public_functions_declare_options_as_explicit_keywords():
    for function in (
        renalkit.segment,
        renalkit.segment_ct,
        renalkit.segment_dce,
        renalkit.measure_mask,
        renalkit.run_cohort,
        renalkit.gfr,
    ):
        parameters = inspect.signature(function).parameters
        assert (parameters["fit_s"].default, parameters["age_years"].annotation) == (120, float | None)
        assert all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters.values())


def test_result_has_short_repr_and_embeds_report_in_html_repr(ct):
    result = renalkit.measure_mask(replace(ct.scan, name='"><b>.nii'), ct.label)
    assert repr(result) == "<Result: right {:.0f} mL, left {:.0f} mL>".format(
        *(kidney.volume_ml for kidney in result.findings.kidneys.values())
    )
    html_repr = result._repr_html_()
    assert (html_repr.count("<"), "data:image/jpeg" in html_repr, '"><b>.nii' in html.unescape(html_repr)) == (
        2,
        True,
        False,
    )


def test_reports_match_published_schema(tmp_path, dce_result):
    published_schema = json.loads((ROOT / "docs" / "report.schema.json").read_text())
    assert published_schema == renalkit.Report.model_json_schema()
    dce_result.write(tmp_path)
    for path in (tmp_path / "report.json", ROOT / "tests" / "format_1" / "out" / "P1" / "report.json"):
        jsonschema.validate(json.loads(path.read_text()), published_schema)


def test_measure_mask_names_invalid_field_of_earlier_report(tmp_path, ct, ct_result):
    (tmp_path / "report.json").write_text(json.dumps(ct_result.report | {"total_volume_ml": "much"}))
    with pytest.raises(renalkit.InputError, match="its total_volume_ml is wrong"):
        renalkit.measure_mask(ct.scan, ct.label, date="2025-01-01", earlier=f"{tmp_path}=2024-01-01")


def test_segment_imports_neither_torch_nor_monai(files):
    code = "import sys, renalkit; renalkit.segment(sys.argv[1]); print({'torch', 'monai'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code, files["dce"]], text=True).strip() == "set()"


@dataclass(frozen=True, eq=False)
class Atlas(Model):
    kind = "atlas"

    def segment(self, scan, guidance=None):
        sides = {side: scan.replace_voxels(self.arrays["label"] == side) for side in (1, 2)}
        return Segmentation.from_probabilities(scan, sides, dict.fromkeys(sides, 1.0), self.card, sides)


def test_registered_model_type_works_in_command_cohort_and_bundle(tmp_path, files, ct, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.setitem(sys.modules, "atlas", sys.modules[__name__])
    monkeypatch.setitem(models.MODEL_TYPES, "atlas", "atlas:Atlas")
    model_path, data_list_path = tmp_path / "atlas.safetensors", tmp_path / "list.csv"
    write_model_file(model_path, Atlas(ModelCard("atlas", "ct"), None, arrays={"label": ct.label.voxels}).to_file())
    data_list_path.write_text(f"case,image,label\none,{files['ct']},{files['ct_label']}\n")
    assert (
        main(["segment", str(files["ct"]), "--model", str(model_path), "--out", str(tmp_path / "command" / "one")]) == 0
    )
    assert main(["cohort", str(data_list_path), "--model", str(model_path), "--out", str(tmp_path / "cohort")]) == 0
    run_bundle(
        "inference", "inference_forest", data_list=data_list_path, model=model_path, output_dir=tmp_path / "bundle"
    )
    for front_end in ("command", "cohort", "bundle"):
        assert np.array_equal(load_voxels(tmp_path / front_end / "one" / "kidneys.nii.gz"), ct.label.voxels)
    run_bundle("evaluation", "evaluate", data_list=data_list_path, model=model_path, output_dir=tmp_path)
    assert [float(row["dice"]) for row in read_csv_rows(tmp_path / "scores.csv")] == [1, 1]


@pytest.mark.parametrize(
    "entry", [{"_target_": "os.system"}, {"_target_": "monai.transforms.intensity.array.Any"}, "$1 + 1"]
)
def test_training_job_rejects_code_in_model_overlay(entry):
    with pytest.raises(renalkit.InputError, match="in the model"):
        TrainingJob(ModelCard("cascade", "dce", overlay={"segmenter_transforms": [entry]})).overlay  # noqa: B018


@pytest.mark.parametrize("model", ["forest", "abdomen"])
def test_shipped_ct_model_segments_real_scan(real_data, model):
    """Pass no outline, so that the forest model also runs its localiser."""
    mask = renalkit.segment(real_data / "ct_more" / "btcv0032_image.nii.gz", model=model).mask
    assert min(compute_side_dices(mask.voxels, load_voxels(real_data / "ct_more" / "btcv0032_label.nii.gz"))) > 0.93


def test_single_case_functions_can_be_sent_to_process_pool():
    assert pickle.loads(pickle.dumps(renalkit.segment)) is renalkit.segment
