import http.client
import json
import os
import shutil
import time
from urllib.parse import urlsplit

import numpy as np
import pytest
import SimpleITK as sitk

import renalkit
from renalkit.cli.main import main
from renalkit.cohort.synthetic_dataset import write_ct_cohort, write_dce_cohort
from renalkit.simulate.dce.protocol import DceProtocol
from renalkit.utils.bundle_paths import get_bundled_model_path
from tests.helpers import ROOT, compute_dice, list_backups, load_voxels, reorder_axes, save_image, select_right_kidney
from tests.support.bundle_runner import list_logged_runs
from tests.support.label_server import build_slicer_params, run_label_server, to_foreground_scribbles

client_module = pytest.importorskip("monailabel.client")
httpx = pytest.importorskip("httpx")
training = pytest.importorskip("renalkit.server.monai_label.training")
SMALL_FOREST_SETTINGS = {"patches": 4, "trees": 1, "samples_per_tree": 500}
TINY_CT_CASCADE_PATH = ROOT / "tests" / "format_2" / "fixtures" / "cascade.pt"
TOKEN = "a-secret-of-twenty-two"


@pytest.fixture(scope="module")
def studies_directory(tmp_path_factory, files, ct):
    directory = tmp_path_factory.mktemp("studies")
    for path in (files["ct"], files["dce"], files["dce"].with_name("dce.json")):
        shutil.copy(path, directory)
    save_image(directory / "turned.nii.gz", reorder_axes(ct.scan, (2, 0, 1), (1, -1, 1)))
    return directory


@pytest.fixture(scope="module")
def url(studies_directory):
    with run_label_server(studies_directory) as (url, _):
        yield url


@pytest.fixture
def client(url, tmp_path):
    return client_module.MONAILabelClient(url, str(tmp_path))


@pytest.fixture
def http_client(url):
    with httpx.Client(base_url=url, trust_env=False, timeout=120) as session:
        yield session


def get_reference_directory(studies_directory, scan_kind):
    """Return where the server caches its reference set. One coarse case there saves simulating and scoring three."""
    name = f"simulated_{scan_kind}_{training.REFERENCE_SEED}_{training.REFERENCE_CASE_COUNT}"
    return studies_directory / ".renalkit" / name


def wait_for_training(client):
    deadline = time.monotonic() + 400
    while client.train_status(check_if_running=True) and time.monotonic() < deadline:
        time.sleep(0.2)
    return client.train_status()


def test_info_lists_models_labels_and_trainers(client):
    info = client.info()
    assert {name: model["type"] for name, model in info["models"].items()} == {
        "automatic": "segmentation",
        "cascade": "segmentation",
        "abdomen": "scribbles",
        "forest": "scribbles",
        "cysts": "segmentation",
    }
    assert (info["labels"], list(info["trainers"])) == (
        ["right kidney", "left kidney"],
        ["abdomen", "forest", "cascade"],
    )


def test_infer_accepts_series_by_id_upload_and_session(client, files, dce):
    expected = renalkit.segment_dce(files["dce"])
    sidecar = json.loads(files["dce"].with_name("dce.json").read_text())
    client.upload_image(str(files["dce"]), "uploaded", dict(sidecar))
    session_id = client.create_session(str(files["dce"]))["session_id"]
    responses = [
        client.infer("cascade", "dce", {}),
        client.infer("automatic", "uploaded", {}),
        client.infer("cascade", "", dict(sidecar), file=str(files["dce"])),
        client.infer("cascade", "", dict(sidecar), session_id=session_id),
    ]
    for path, report in responses:
        assert np.array_equal(load_voxels(path), expected.mask.voxels)
        assert (report["total_gfr_ml_min"], report["flags"]) == (expected.report["total_gfr_ml_min"], [])


def test_datastore_returns_one_enhanced_frame_of_series(http_client, tmp_path, dce):
    (tmp_path / "shown.nii.gz").write_bytes(http_client.get("/datastore/image?image=dce").content)
    frame, kidney_mask = load_voxels(tmp_path / "shown.nii.gz"), dce.label.voxels == 1
    assert frame[kidney_mask].mean() > 2 * dce.series.voxels[1][kidney_mask].mean()


@pytest.mark.parametrize("model", ["abdomen", "forest"])
def test_infer_with_outline_matches_segment_ct(client, studies_directory, files, model):
    path, report = client.infer(model, "turned", {}, label_in=str(files["outline"]))
    expected = renalkit.segment_ct(studies_directory / "turned.nii.gz", files["outline"], model=model)
    assert np.array_equal(load_voxels(path), expected.mask.voxels)
    assert report["total_volume_ml"] == expected.report["total_volume_ml"]


def test_infer_with_scribbles_segments_only_outlined_kidney(client, tmp_path, files, ct):
    scribbles_path = str(save_image(tmp_path / "s.nii.gz", to_foreground_scribbles(ct.outline, 2)))
    path, report = client.infer("forest", "ct", build_slicer_params("left kidney"), label_in=scribbles_path)
    assert path.endswith(".nrrd")
    assert (report["right"], report["flags"]) == (None, [])
    expected = renalkit.segment_ct(files["ct"], files["outline"], model="forest").mask.voxels == 2
    assert compute_dice(sitk.GetArrayFromImage(sitk.ReadImage(path)).T > 0, expected) > 0.99


def test_infer_accepts_slicer_patient_params_and_serves_report(client, http_client):
    config = client.info()["models"]["automatic"]["config"]
    default_params = {name: value[0] if isinstance(value, list) else value for name, value in config.items()}
    assert client.infer("automatic", "ct", default_params)[1]["mayo_class"] is None
    _, report = client.infer(
        "automatic", "ct", default_params | {"age_years": "40", "height_m": "1.8", "typical": "yes"}
    )
    assert 'href="ct/report.html"' in http_client.get("/results/").text
    assert f"<b>{report['mayo_class']}</b>" in http_client.get("/results/ct/report.html").text


def test_save_label_assigns_sides_by_position_and_backs_up_previous_label(
    client, studies_directory, tmp_path, files, ct
):
    def download_final_label():
        return load_voxels(client.download_label("ct", "final"))

    # Slicer's `idx` counts the two scribble layers, whereas its voxel values skip them.
    label_params = {"label_info": [{"name": "left kidney", "idx": 1}, {"name": "right kidney", "idx": 4}]}
    swapped_label = ct.label.replace_voxels(np.array([0, 2, 1], np.uint8)[ct.label.voxels])
    client.save_label("ct", str(save_image(tmp_path / "both.nii.gz", swapped_label)), params=dict(label_params))
    assert np.array_equal(download_final_label(), ct.label.voxels)
    previous_label_bytes = (studies_directory / "labels" / "final" / "ct.nii.gz").read_bytes()
    with pytest.raises(client_module.client.MONAILabelClientException, match="was not saved"):
        client.save_label("ct", str(files["outline"]))
    assert np.array_equal(download_final_label(), ct.label.voxels)
    client.save_label("ct", str(save_image(tmp_path / "one.nii.gz", select_right_kidney(ct.label))))
    assert ("ct.nii.gz", previous_label_bytes) in list_backups(studies_directory / ".renalkit" / "results" / "ct")


def test_cysts_task_returns_segments_that_can_be_submitted(client, studies_directory, tmp_path, polycystic_mri):
    case, expected = polycystic_mri
    client.upload_image(str(save_image(tmp_path / "cystic.nii.gz", case.scan)), "cystic")
    path, params = client.infer("cysts", "cystic", {})
    labels = load_voxels(path)
    assert np.array_equal(labels, expected.mask.voxels + 2 * (expected.parts.voxels == 4))
    assert (params["label_names"]["left kidney cysts"], params["total_cyst_count"] > 10) == (4, True)
    label_info = [{"name": name, "idx": value} for name, value in params["label_names"].items()]
    client.save_label("cystic", path, params={"label_info": label_info})
    assert np.array_equal(load_voxels(client.download_label("cystic", "final")), expected.mask.voxels)
    for path in studies_directory.glob("**/cystic.nii.gz"):
        path.unlink()


def test_infer_rejects_scribbles_on_contralateral_kidney(client, tmp_path, ct):
    with pytest.raises(
        client_module.client.MONAILabelClientException, match=r"Status: 400.*drawing is on the patient.*left"
    ):
        client.infer(
            "forest",
            "ct",
            build_slicer_params("right kidney"),
            label_in=str(save_image(tmp_path / "s.nii.gz", to_foreground_scribbles(ct.outline, 2))),
        )


@pytest.mark.parametrize(
    ("method", "route", "request_options", "expected_status"),
    [
        ("GET", "/info/", {"headers": {"Host": "other.example"}}, 403),
        ("GET", "/info/", {"headers": {"Origin": "http://other.example"}}, 403),
        ("GET", "/info/", {"headers": {"Sec-Fetch-Site": "cross-site"}}, 403),
        ("POST", "/infer/forest?image={outside}", {}, 404),
        ("POST", "/infer/forest?image=../x", {}, 404),
        ("POST", "/infer/forest?image=ct", {"data": {"params": '{"label": "x.nii"}'}}, 400),
        ("POST", "/infer/forest?image=ct", {"data": {"params": '{"image": "x.nii"}'}}, 400),
        ("POST", "/infer/forest?image=ct", {"data": {"params": '{"result_extension": "/../x.nii"}'}}, 400),
        ("POST", "/infer/cascade?image=dce", {"data": {"params": '{"frame_times_s": "times.txt"}'}}, 400),
        ("POST", "/infer/forest?image=ct", {"data": {"params": "[1"}}, 400),
        ("POST", "/infer/forest?image=ct", {"files": {"label": ("a.nii.gz", b"junk")}}, 400),
        ("POST", "/infer/forest", {"files": {"file": ("a.mhd", b"junk")}}, 400),
        (
            "POST",
            "/infer/forest",
            {
                "files": {
                    "file": (
                        "a.nrrd",
                        b"NRRD0004\ntype: uint8\ndimension: 3\nsizes: 2 2 2\nencoding: raw\ndata file: ../x\n\n",
                    )
                }
            },
            400,
        ),
        ("POST", "/infer/forest?session_id=../..", {}, 404),
        ("POST", "/infer/forest?image=dce", {}, 400),
        ("POST", "/infer/cascade?image=ct", {}, 400),
        ("POST", "/infer/other?image=ct", {}, 404),
        ("PUT", "/datastore/image?image=../x", {"files": {"file": ("a.nii", b"junk")}}, 400),
        ("PUT", "/datastore/label?image=ct&tag=../../x", {"files": {"label": ("a.nii", b"junk")}}, 400),
        ("PUT", "/session/?uncompress=true", {"files": {"files": ("a.nii", b"junk")}}, 400),
        ("DELETE", "/session/%2E%2E", {}, 404),
        ("DELETE", "/datastore/image?id=ct", {}, 404),
        ("POST", "/train/forest", {"json": {"output_dir": "x"}}, 400),
        ("POST", "/train/cascade", {"json": {"model": "x.pt"}}, 400),
        ("POST", "/train/forest", {"json": {"trees": "$1 + 1"}}, 400),
        ("POST", "/activelearning/other", {"json": {}}, 404),
        ("POST", "/batch/infer/forest", {}, 404),
        ("GET", "/proxy/dicom/qido/x", {}, 404),
        ("GET", "/logs/", {}, 404),
        ("GET", "/model/forest", {}, 404),
    ],
)
def test_server_rejects_invalid_request_with_detail_and_removes_uploads(
    http_client, studies_directory, files, method, route, request_options, expected_status
):
    response = http_client.request(method, route.format(outside=files["ct"]), **request_options)
    assert (response.status_code, type(response.json()["detail"])) == (expected_status, str)
    assert "access-control-allow-origin" not in response.headers
    assert http_client.get("/info/").status_code == 200
    assert not [path for path in (studies_directory / ".renalkit" / "renalkit_uploads").iterdir() if path.is_file()]


def test_server_requires_its_token_in_address_or_as_password(url, http_client, tmp_path):
    origin, _, token = url.rpartition("/")
    client = client_module.MONAILabelClient(origin, str(tmp_path))
    assert client.auth_enabled() and not client_module.MONAILabelClient(url, str(tmp_path)).auth_enabled()
    for unauthorized_call in (client.datastore, lambda: client.auth_token("me", "")):
        with pytest.raises(client_module.client.MONAILabelClientException, match="401"):
            unauthorized_call()
    client.update_auth(client.auth_token("me", token))
    assert "ct" in client.datastore()["objects"]
    assert http_client.get("/datastore", follow_redirects=True).status_code == 200


def test_server_rejects_oversized_upload_before_reading_body(url):
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=30)
    connection.request("PUT", f"{urlsplit(url).path}/datastore/image", headers={"Content-Length": str(3 * 2**30)})
    assert connection.getresponse().status == 413


@pytest.mark.parametrize(
    ("name", "expected_study_id"), [("turned", "turned_2"), ("5: ABD/PEL W CONTRAST", "5_ABD_PEL_W_CONTRAST")]
)
def test_upload_accepts_any_name_without_overwriting(
    url, studies_directory, tmp_path, files, ct, name, expected_study_id
):
    uploader, original_bytes = (
        client_module.MONAILabelClient(url, str(tmp_path), "uploader"),
        (studies_directory / "turned.nii.gz").read_bytes(),
    )
    assert [uploader.upload_image(str(files["ct"]), name)["image"] for _ in range(2)] == [expected_study_id] * 2
    assert load_voxels(uploader.infer("automatic", name, {})[0]).shape == ct.scan.grid.shape
    assert (studies_directory / "turned.nii.gz").read_bytes() == original_bytes


def test_serve_requires_token_for_non_loopback_host(studies_directory, monkeypatch, capsys):
    monkeypatch.delenv("RENALKIT_TOKEN", raising=False)
    assert main(["serve", "--studies", str(studies_directory), "--host", "0.0.0.0"]) == 2
    assert "RENALKIT_TOKEN" in capsys.readouterr().err


def test_next_sample_returns_least_certain_study(client, tmp_path, ct, dce_result):
    # Every study so far is a copy of one of these two scans.
    results = (renalkit.segment(ct.scan), dce_result)
    min_confidence = min(value for result in results for value in result.segmentation.confidence.values())
    assert client.next_sample("least_certain", {})["confidence"] == pytest.approx(min_confidence, abs=0.001)
    noise_hu = np.random.default_rng(0).normal(0, 600, ct.scan.grid.shape).astype(np.int16)
    client.upload_image(
        str(save_image(tmp_path / "noisy.nii.gz", ct.scan.replace_voxels(ct.scan.voxels + noise_hu))), "noisy"
    )
    assert client.next_sample("least_certain", {})["id"] == "noisy"


def test_training_stops_on_request_and_skips_promotion_with_too_few_patients(client, studies_directory, files, ct):
    for study in ("ct", "turned"):
        client.save_label(study, str(files["ct_label"]))
    reoriented_label = load_voxels(client.download_label("turned", "final"))
    assert np.array_equal(reoriented_label, reorder_axes(ct.label, (2, 0, 1), (1, -1, 1)).voxels)
    write_ct_cohort(get_reference_directory(studies_directory, "ct"), spacing_mm=4)
    initial_served_models = client.info()["served"]
    client.train_start("forest", {})
    assert client.train_stop()["status"] == "STOPPED"
    client.train_start("forest", dict(SMALL_FOREST_SETTINGS))
    status = wait_for_training(client)
    assert (status["status"], status["result"]["served"]) == ("DONE", False), status
    assert "0 held-out patients" in status["result"]["why"]
    assert (client.info()["served"], client.info()["train_stats"]["forest"]["epoch"]) == (initial_served_models, 100)
    trained_model = renalkit.open_model(
        studies_directory / ".renalkit" / "training" / status["id"] / "forest.safetensors"
    )
    assert len(trained_model.forests[0].roots) > len(renalkit.open_model("forest").forests[0].roots)
    assert trained_model.networks["refiner"].graph == renalkit.open_model("forest").networks["refiner"].graph
    runs = list_logged_runs(studies_directory / ".renalkit" / "mlflow.db")[1]
    assert [run.info.run_name for run in runs][-3:] == ["forest training", *["forest evaluation"] * 2]


@pytest.fixture(scope="module")
def custom_studies_directory(tmp_path_factory, dce):
    """Return a directory of labelled studies: six series of different subjects, and two CTs."""
    directory, every_second_pixel = tmp_path_factory.mktemp("custom"), np.s_[::2, ::2, :]
    series, series_label = dce.series.crop(every_second_pixel), dce.label.crop(every_second_pixel)
    studies = {f"s{index}": (series.replace_voxels(series.voxels + index), series_label) for index in range(6)}
    (directory / "subjects.csv").write_text("case,subject\n" + "".join(f"{name},{name}\n" for name in studies))
    for seed in (51, 52):
        case = renalkit.simulate_ct(seed, spacing_mm=4)
        studies[f"ct{seed}"] = case.scan, case.label
    for name, (scan, label) in studies.items():
        save_image(directory / f"{name}.nii.gz", scan)
        save_image(directory / "labels" / "final" / f"{name}.nii.gz", label)
    write_ct_cohort(get_reference_directory(directory, "ct"), spacing_mm=4)
    protocol = DceProtocol(pixel_mm=4, slice_mm=6, frame_step_s=6, duration_s=120)
    write_dce_cohort(get_reference_directory(directory, "dce"), protocol=protocol)
    return directory


@pytest.fixture(scope="module")
def corrupted_model_path(tmp_path_factory):
    import torch

    # With an offset batch-norm `running_mean` the model segments nothing; a few training steps correct the statistics.
    checkpoint = torch.load(get_bundled_model_path("cascade"), weights_only=True)
    checkpoint["model"]["segmenter.up.2.1.running_mean"] += 3
    torch.save(checkpoint, path := tmp_path_factory.mktemp("models") / "corrupted.pt")
    return path


@pytest.fixture(scope="module")
def custom_url(custom_studies_directory, corrupted_model_path):
    """Yield the URL of a server that requires TOKEN and serves two models other than the bundled ones."""
    options = ("--cascade", corrupted_model_path, "--abdomen", TINY_CT_CASCADE_PATH)
    with run_label_server(custom_studies_directory, *options, env=os.environ | {"RENALKIT_TOKEN": TOKEN}) as (url, _):
        yield url.rpartition("/")[0]


@pytest.fixture
def authenticated_client(custom_url, tmp_path):
    client = client_module.MONAILabelClient(custom_url, str(tmp_path))
    client.update_auth(client.auth_token("me", TOKEN))
    return client


def test_server_with_token_rejects_missing_and_wrong_password(custom_url, tmp_path):
    client = client_module.MONAILabelClient(custom_url, str(tmp_path))
    assert client.auth_enabled()
    for unauthorized_call in (client.info, lambda: client.auth_token("me", "wrong")):
        with pytest.raises(client_module.client.MONAILabelClientException, match="401"):
            unauthorized_call()


def test_training_promotes_better_model_and_retains_previous(
    authenticated_client, custom_studies_directory, corrupted_model_path
):
    initial_digest = authenticated_client.info()["served"]["cascade"]
    authenticated_client.train_start("cascade", {"epochs": 1, "localiser_epochs": 1, "steps_per_epoch": 8})
    status = wait_for_training(authenticated_client)
    assert status["result"]["served"], status
    assert authenticated_client.info()["served"]["cascade"] != initial_digest
    assert corrupted_model_path.exists()
    output_directory = custom_studies_directory / ".renalkit"
    assert (output_directory / json.loads((output_directory / "served.json").read_text())["cascade"]).exists()


def test_training_fine_tunes_served_volume_cascade(authenticated_client, custom_studies_directory):
    initial_digest = authenticated_client.info()["served"]["abdomen"]
    authenticated_client.train_start("abdomen", {"epochs": 1, "localiser_epochs": 1, "steps_per_epoch": 1})
    status = wait_for_training(authenticated_client)
    assert status["status"] == "DONE", status
    trained_model_path = next((custom_studies_directory / ".renalkit" / "training" / status["id"]).glob("model.*"))
    result = renalkit.segment_ct(custom_studies_directory / "ct52.nii.gz", model=trained_model_path)
    assert result.report["model"]["digest"] != initial_digest
