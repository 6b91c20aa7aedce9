"""The pretraining configs make the shipped U-Nets from simulation alone."""

import itertools

import monai.bundle
import numpy as np
import pytest
import torch

import renalkit
from renalkit.cascade.config import StageConfig
from renalkit.transforms.serialization import serialize_config
from renalkit.workflow import ResumeTraining, StageDataset, WholeScand, datasets, open_networks
from renalkit.workflow.datasets import BatchStream
from tests.support.bundle_runner import list_logged_runs, parse_config, run_bundle

TINY_SETTINGS = {"epochs": 2, "localiser_epochs": 1, "steps_per_epoch": 2, "batch_size": 1, "procedural_count": 1}
TINY_SETTINGS |= {f"{stage}_network::filters": [8, 8, 8, 8] for stage in ("localiser", "segmenter")}
TINY_SHAPES = {
    "abdomen": {"localiser_transforms::1::shape": [32, 32, 32], "segmenter_transforms::1::shape": [32, 32, 32]},
    "dce": {"localiser_transforms::4::shape": [32, 32, 32], "segmenter_transforms::3::shape": [32, 32, 32]},
}


@pytest.fixture(autouse=True)
def _validate_on_two_samples(monkeypatch):
    monkeypatch.setattr(datasets, "SIMULATED_VALIDATION_COUNT", 2)


class RandomSamples:
    """A stand-in for the simulator, whose samples are constant images of a random value."""

    share = 1

    def __call__(self, stage_name: str, stage: StageConfig, random):
        image = renalkit.Image(np.full((1, 8, 8, 8), random.random(), np.float32), np.eye(4))
        return {"image": image, "label": image, "grid": image.grid}


@pytest.mark.parametrize(
    ("model_name", "names"), [("abdomen", ("abdomen", "train_abdomen")), ("cascade", ("dce", "train"))]
)
def test_pretraining_and_fine_tuning_configs_declare_shipped_model(model_name, names):
    model = renalkit.open_model(model_name)
    classes = {"organs": model.recipe.organs, "lesions": model.recipe.lesions} if model_name == "abdomen" else {}
    for parser in (parse_config(f"pretrain_{names[0]}", model="shipped", **classes), parse_config(names[1])):
        assert serialize_config(parser.get_parsed_content("recipe")) == serialize_config(model.recipe)
        shapes = {name: tensor.shape for name, tensor in parser.get_parsed_content("network_def").state_dict().items()}
        assert shapes == {name: tensor.shape for name, tensor in open_networks(model_name).state_dict().items()}


def test_added_classes_leave_starting_predictions_unchanged():
    shipped = open_networks("abdomen")
    networks = parse_config("pretrain_abdomen", model="shipped").get_parsed_content("networks").eval()
    channels = torch.rand(1, 4, 16, 16, 16, generator=torch.Generator().manual_seed(0))
    for stage, class_count in (("localiser", 8), ("segmenter", 6)):
        expected, logits = (getattr(cascade, stage)(channels) for cascade in (shipped, networks))
        assert logits.shape[1] == class_count
        assert torch.allclose(logits[:, : expected.shape[1]], expected, atol=1e-4)
        assert torch.equal(logits.argmax(1), expected.argmax(1))


@pytest.mark.parametrize(("reuse", "workers"), [(1, 0), (4, 0), (4, 2)])
def test_batch_stream_reuses_samples_and_resumes_at_any_step(reuse, workers):
    dataset = StageDataset(None, "localiser", [WholeScand((8, 8, 8))], simulated=RandomSamples())

    def read_values(start_step, step_count, workers):
        stream = BatchStream(dataset, 2, workers, reuse, torch.device("cpu"), torch.float32, start_step)
        return np.array([batch["image"][:, 0, 4, 4, 4].tolist() for batch in itertools.islice(stream, step_count)])

    values = read_values(0, 200, 0)
    assert len(np.unique(values)) == pytest.approx(400 / reuse, rel=0.25 if reuse > 1 else 0)
    assert np.array_equal(read_values(170, 30, workers), values[170:])


@pytest.mark.parametrize(("name", "file_name"), [("abdomen", "abdomen.safetensors"), ("dce", "model.pt")])
def test_pretraining_runs_from_exported_bundle_and_resumes(tmp_path, monkeypatch, name, file_name):
    config_path = renalkit.export_bundle(tmp_path / "bundle") / "configs" / f"pretrain_{name}.yaml"
    monkeypatch.chdir(tmp_path)
    original_seed, settings = ResumeTraining._seed, TINY_SETTINGS | TINY_SHAPES[name] | {"reuse": 2}

    def seed_or_raise(self, trainer):
        if trainer.state.iteration == 3:
            raise MemoryError
        original_seed(self, trainer)

    with monkeypatch.context() as patch, pytest.raises(RuntimeError):
        patch.setattr(ResumeTraining, "_seed", seed_or_raise)
        monai.bundle.run("training", config_file=str(config_path), **settings)
    monai.bundle.run("training", config_file=str(config_path), **settings)
    output_directory = tmp_path / "runs" / f"pretrain_{name}"
    card = renalkit.open_model(output_directory / file_name).card
    assert (card.trained_on, card.scan_kind) == ("simulation", "dce" if name == "dce" else "volume")
    client, runs = list_logged_runs(output_directory / "mlflow.db")
    assert [point.step for point in client.get_metric_history(runs[-1].info.run_id, "loss")] == [2]
    assert {"localiser_validation_dice", "segmenter_validation_dice"} == runs[-3].data.metrics.keys()


def test_anatomy_list_is_cached_and_excludes_held_out_fold(tmp_path, ct_data_list):
    settings = {"anatomy": ct_data_list, "cache_dir": tmp_path, "procedural_count": 0, "fold": 0, "folds": 2}
    simulated = parse_config("pretrain_abdomen", **settings).get_parsed_content("simulated")
    (cache_path,) = tmp_path.glob("anatomy_*")
    modified_ns = cache_path.stat().st_mtime_ns
    assert parse_config("pretrain_abdomen", **settings).get_parsed_content("simulated").cases == simulated.cases
    assert (len(simulated.cases), cache_path.stat().st_mtime_ns) == (1, modified_ns)


def test_diverged_training_saves_no_model(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "renalkit.cascade.losses.DiceCrossEntropy.forward", lambda _, logits, label: logits.sum() * np.nan
    )
    with pytest.raises(renalkit.InputError, match="diverged in epoch 1"):
        run_bundle("training", "pretrain_abdomen", output_dir=tmp_path, **TINY_SETTINGS, **TINY_SHAPES["abdomen"])
    assert not (tmp_path / "abdomen.safetensors").exists()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA")
def test_cuda_graph_training_matches_cpu_loss(tmp_path):
    settings, losses = TINY_SETTINGS | TINY_SHAPES["abdomen"] | {"steps_per_epoch": 15, "batch_size": 2}, {}
    for device in ("cpu", "cuda"):
        run_bundle("training", "pretrain_abdomen", output_dir=tmp_path / device, device=device, **settings)
        client, runs = list_logged_runs(tmp_path / device / "mlflow.db")
        losses[device] = [point.value for point in client.get_metric_history(runs[-1].info.run_id, "loss")]
    assert losses["cuda"] == pytest.approx(losses["cpu"], rel=0.05)
    assert losses["cuda"][1] < 0.95 * losses["cuda"][0]
