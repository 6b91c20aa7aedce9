"""Fine-tuning starts from the shipped model, learns only what the labels cover, and never returns a worse model."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import renalkit
from renalkit.cohort.data_list import read_data_list
from renalkit.imaging.substructures import Part
from renalkit.workflow import ExampleCache, StageDataset, fine_tuning, open_networks
from renalkit.workflow.training_step import complete_label
from tests.helpers import ROOT, compute_dice, load_voxels, save_image
from tests.support.bundle_runner import list_logged_runs, parse_config, read_csv_rows, run_bundle

SHORT_TRAINING_SETTINGS = {"epochs": 1, "localiser_epochs": 1, "steps_per_epoch": 2, "batch_size": 1}
SMALL_SHAPE_OVERRIDES = {"localiser_transforms::4::shape": [32, 32, 32], "segmenter_transforms::3::shape": [32, 32, 32]}


@pytest.fixture
def unparted_data_list(tmp_path, dce_data_list):
    """Return the DCE cohort without its parts column."""
    rows = [f"{case.name},{case.image},{case.label}\n" for case in read_data_list(dce_data_list)]
    (tmp_path / "unparted.csv").write_text("case,image,label\n" + "".join(rows))
    return tmp_path / "unparted.csv"


@given(st.integers(0, 10**6), st.lists(st.integers(0, 3), min_size=4, max_size=4))
def test_complete_label_keeps_group_totals_and_predicted_proportions(seed, groups):
    generator = torch.Generator().manual_seed(seed)
    logits, label = torch.randn(2, 1, 4, 3, 2, 5, generator=generator)
    label, groups = label.softmax(1), torch.tensor(groups)
    completed = complete_label(label, groups[None], logits)
    for group in groups:
        members = groups == group
        expected = label[:, members].sum(1, keepdim=True) * logits[:, members].softmax(1)
        assert torch.allclose(completed[:, members], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("names", "overrides", "is_shipped"),
    [
        (["train"], {}, True),
        (["train"], SMALL_SHAPE_OVERRIDES, True),
        (["train"], {"model": "null"}, False),
        (["train"], {"compartments": "false"}, False),
        (["train"], {"segmenter_network::filters": [8, 8, 8, 8]}, False),
        (["train"], {"localiser_transforms::0::edges_s": [0, 10, 20, 30, 40]}, False),
        *((["train", overlay], {}, False) for overlay in ("pca", "paper", "volumes", "ct_localiser")),
    ],
)
def test_default_starting_model_is_shipped_unless_config_declares_another_network(names, overrides, is_shipped):
    earlier = parse_config(*names, **overrides).get_parsed_content("earlier")
    assert (earlier and earlier.card.digest) == (renalkit.open_model("cascade").card.digest if is_shipped else None)


def test_default_fine_tuning_keeps_unlabelled_parts_and_logs_parent_run(tmp_path, unparted_data_list, dce, dce_result):
    settings = SHORT_TRAINING_SETTINGS | {"steps_per_epoch": 4, "simulated::procedural_count": 1}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fine_tuning, "DRIFT_SAMPLE_COUNT", 1)
        run_bundle("training", "train", data_list=unparted_data_list, output_dir=tmp_path, **settings)
    result = renalkit.segment_dce(dce.series, model=tmp_path / "model.pt")
    for part in (Part.CORTEX, Part.MEDULLA, Part.PELVIS):
        assert compute_dice(result.parts.voxels == part, dce_result.parts.voxels == part) > 0.9
    client, (parent, _, segmenter) = list_logged_runs(tmp_path / "mlflow.db")
    assert [point.step for point in client.get_metric_history(segmenter.info.run_id, "validation_dice")] == [0, 1]
    assert parent.data.params["learning_rate"] == "0.0005"
    assert {entry.dataset.name for entry in parent.inputs.dataset_inputs} == {"training", "validation"}
    assert parent.data.metrics["segmenter_validation_dice"] >= segmenter.data.metrics["validation_dice"]
    assert parent.data.metrics["validation_dice_before"] > 0.8
    assert abs(parent.data.metrics["simulated_medulla_volume_change_percent"]) < 20


@pytest.mark.parametrize("keeps_best_epoch", [True, False])
def test_harmful_fine_tuning_returns_starting_weights(tmp_path, unparted_data_list, keeps_best_epoch):
    settings = SHORT_TRAINING_SETTINGS | {"learning_rate": 0.2, "simulated_share": 0, "steps_per_epoch": 1}
    settings |= {} if keeps_best_epoch else {"train::handlers::1::_disabled_": True, "patience_epochs": None}
    run_bundle("training", "train", data_list=unparted_data_list, output_dir=tmp_path, **settings)
    metrics = list_logged_runs(tmp_path / "mlflow.db")[1][0].data.metrics
    assert (metrics["validation_dice_after"] == metrics["validation_dice_before"]) == keeps_best_epoch
    weights, shipped_weights = open_networks(tmp_path / "model.pt").state_dict(), open_networks().state_dict()
    assert all(torch.equal(weights[name], shipped_weights[name]) for name in shipped_weights)


def test_parts_labels_are_targets_only_where_they_mark_a_part(tmp_path, files, dce):
    save_image(
        tmp_path / "parts.nii.gz", dce.parts.replace_voxels(dce.parts.voxels * (dce.parts.voxels != Part.PELVIS))
    )
    row = f"{files['dce']},{files['dce_label']}"
    (tmp_path / "list.csv").write_text(f"case,image,label,parts\nparted,{row},parts.nii.gz\nunparted,{row},\n")
    cache = ExampleCache(
        read_data_list(tmp_path / "list.csv"), renalkit.open_model("cascade").recipe, tmp_path, None, 5, 0
    )
    samples = [read_sample() for read_sample in cache.list_samples("segmenter", held_out=False).values()]
    assert [sample["class_groups"].tolist() for sample in samples] == [[0, 1, 2, 0]] * 2 + [[0, 1, 1, 0]] * 2
    steps = [cache.recipe.segmenter.before[0], cache.recipe.segmenter.view]
    dataset = StageDataset(cache, "segmenter", steps).to_held_out()
    assert [dataset[index]["class_groups"].tolist() for index in (0, 2)] == [[0, 1, 2, 3], [0, 1, 1, 3]]
    medulla_ml = sum(sample["label"].voxels[1].sum() * sample["label"].grid.voxel_volume_ml for sample in samples[:2])
    assert medulla_ml == pytest.approx(
        (dce.parts.voxels == Part.MEDULLA).sum() * dce.parts.grid.voxel_volume_ml, rel=0.01
    )


def test_compartments_train_from_random_weights_only_with_parts_labels(tmp_path, dce_data_list, unparted_data_list):
    settings = SHORT_TRAINING_SETTINGS | SMALL_SHAPE_OVERRIDES | {"model": "null", "compartments": "true"}
    with pytest.raises(renalkit.InputError, match="Add a parts column"):
        run_bundle("training", "train", data_list=unparted_data_list, output_dir=tmp_path, **settings)
    run_bundle("training", "train", data_list=dce_data_list, output_dir=tmp_path, **settings)
    assert renalkit.open_model(tmp_path / "model.pt").parts == (Part.CORTEX, Part.MEDULLA, Part.PELVIS)


def test_evaluation_scores_labelled_parts_and_rejects_unknown_values(tmp_path, files, dce, dce_result):
    save_image(tmp_path / "parts.nii.gz", dce.parts)
    save_image(tmp_path / "wrong.nii.gz", dce.parts.replace_voxels(dce.parts.voxels * 7))
    row = f"{files['dce']},{files['dce_label']}"
    (tmp_path / "list.csv").write_text(f"case,image,label,parts\na,{row},parts.nii.gz\nb,{row},wrong.nii.gz\n")
    with pytest.raises(renalkit.InputError, match=r"wrong\.nii\.gz: a parts label .* 2 medulla"):
        run_bundle("evaluation", "evaluate", data_list=tmp_path / "list.csv", output_dir=tmp_path, device="cpu")
    right_row, parts = read_csv_rows(tmp_path / "scores.csv")[0], load_voxels(tmp_path / "parts.nii.gz")
    predicted = (dce_result.parts.voxels == Part.MEDULLA) & (dce_result.mask.voxels == 1)
    expected_dice = compute_dice(predicted, np.logical_and(parts == Part.MEDULLA, dce.label.voxels == 1))
    assert (float(right_row["medulla_dice"]), right_row["cyst_dice"]) == (pytest.approx(expected_dice, abs=1e-4), "")


def test_fine_tuning_a_cascade_of_plain_scans_simulates_nothing():
    parser = parse_config("train", "volumes", model=ROOT / "tests" / "format_2" / "fixtures" / "cascade.pt")
    assert parser.get_parsed_content("earlier") and parser.get_parsed_content("simulated_share") == 0
