from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import entropy

from renalkit import InputError, open_model, segment_ct
from renalkit.forest.channels import GeodesicDistanced
from renalkit.forest.config import ForestConfig
from renalkit.forest.features import (
    LEVELS,
    allocate_integrals,
    compute_responses,
    convert_features_to_voxels,
    integrate,
)
from renalkit.forest.growing import Stage, find_best_splits
from renalkit.forest.patches import WholeVolumed
from renalkit.forest.training import extract_examples, train_forests
from renalkit.model_io.serialization import ModelCard, write_model_file
from renalkit.pipeline.forest_model import ForestModel, serialize_forests
from renalkit.transforms.intensity import ScaleScand
from renalkit.utils import concurrency
from tests.helpers import compute_side_dices

FOREST_CONFIG = ForestConfig(
    (ScaleScand((-125, 275)),),
    WholeVolumed(5),
    (GeodesicDistanced(),),
    (Stage(trees=3, samples_per_tree=4000),),
    anchoring=None,
)


@pytest.fixture(scope="module")
def model(ct):
    forests = train_forests(FOREST_CONFIG, extract_examples(FOREST_CONFIG, ct.scan, ct.label, None, "a"), seed=3)
    return ForestModel(ModelCard("forest", "ct"), FOREST_CONFIG, arrays=serialize_forests(forests))


@given(st.integers(0, 10**6), st.integers(0, 5))
def test_compute_responses_combines_two_box_means(seed, function_index):
    channels = list(np.random.default_rng(seed).random((2, 12, 11, 10), np.float32))
    integrals, response = allocate_integrals(2, (12, 11, 10)), np.empty((1, 1), np.float32)
    integrate(channels, integrals)
    feature_mm = np.array([[0, 2, 0, -4, 4, 8, 0, 1, -4, 2, 0, 0, 4, 4, function_index]], np.float32)
    compute_responses(
        integrals,
        np.array([[5, 5, 5]], np.int32),
        convert_features_to_voxels(feature_mm, 2.0),
        np.zeros(1, np.int64),
        response,
    )
    first_mean, second_mean = channels[0][5:8, 3:8, 3].mean(), channels[1][3, 5:8, 4:7].mean()
    assert response[0, 0] / LEVELS == pytest.approx(
        [
            first_mean,
            first_mean - second_mean,
            abs(first_mean - second_mean),
            first_mean + second_mean,
            min(first_mean, second_mean),
            max(first_mean, second_mean),
        ][function_index],
        abs=5e-4,
    )


@given(st.integers(0, 10**6))
def test_find_best_splits_maximises_information_gain(seed):
    random = np.random.default_rng(seed)
    responses, labels = random.uniform(0, 100, (60, 7)).astype(np.float32), random.integers(0, 3, 60).astype(np.uint8)

    def compute_split_entropy(is_above):
        return sum(subset.sum() * entropy(np.bincount(labels[subset])) for subset in (is_above, ~is_above))

    (feature_index,), (best_threshold,) = find_best_splits(
        responses, labels, np.arange(60), np.array([0, 60]), 3, 10, 1
    )
    candidate_entropies = [
        compute_split_entropy(column > threshold)
        for column in responses.T
        for threshold in np.linspace(column.min(), column.max(), 12)[1:-1]
    ]
    assert compute_split_entropy(responses[:, feature_index] > best_threshold) == pytest.approx(
        min(candidate_entropies)
    )


def test_train_forests_is_independent_of_thread_count(ct, model, monkeypatch):
    monkeypatch.setattr(concurrency, "get_thread_count", lambda: 3)
    (retrained,) = train_forests(FOREST_CONFIG, extract_examples(FOREST_CONFIG, ct.scan, ct.label, None, "a"), seed=3)
    assert np.array_equal(retrained.features_mm, model.forests[0].features_mm)
    assert np.array_equal(retrained.thresholds, model.forests[0].thresholds)


def test_saved_three_class_forest_fits_training_scan(tmp_path, ct, model):
    write_model_file(tmp_path / "f.safetensors", model.to_file())
    assert open_model(tmp_path / "f.safetensors").forests[0].histograms.shape[1] == 3
    assert (
        min(
            compute_side_dices(
                segment_ct(ct.scan, ct.outline, model=tmp_path / "f.safetensors").mask.voxels, ct.label.voxels
            )
        )
        > 0.85
    )


def test_forest_model_rejects_out_of_range_child_indices(tmp_path, ct, model):
    corrupted_forest = replace(model.forests[0], children=model.forests[0].children + 10**6)
    write_model_file(tmp_path / "f.safetensors", replace(model, arrays=serialize_forests([corrupted_forest])).to_file())
    with pytest.raises(InputError, match="do not fit"):
        segment_ct(ct.scan, ct.outline, model=tmp_path / "f.safetensors")
