from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA

from renalkit import InputError
from renalkit.cascade.detection import compute_mask_bounds_mm
from renalkit.cascade.losses import InverseFrequencyCrossEntropy
from renalkit.cascade.predict import CascadePredictor
from renalkit.cascade.unet import UNet
from renalkit.imaging.bolus import attach_bolus_arrival, find_bolus_arrival_s
from renalkit.imaging.resample import resample_to_label_map
from renalkit.pipeline.model_registry import open_model
from renalkit.simulate.dce.protocol import DceProtocol
from renalkit.transforms.serialization import deserialize_config, serialize_config
from renalkit.transforms.temporal import BolusTiming, InterpolatedCurvesd, PrincipalComponentsd, TimeWindowsd
from renalkit.workflow import RandPatientAffined
from tests.helpers import compute_dice, make_noise_image


def test_unet_default_layer_counts_match_paper():
    layer_types = [type(layer).__name__ for layer in UNet(5, 3, dropout=0.25).modules()]
    counts = [layer_types.count(name) for name in ("Conv3d", "MaxPool3d", "Dropout", "ConvTranspose3d", "BatchNorm3d")]
    assert counts == [19, 4, 4, 4, 1]


def test_inverse_frequency_cross_entropy_matches_weighted_torch_loss():
    torch.manual_seed(0)
    logits, classes = torch.randn(2, 3, 4, 5, 6), torch.randint(0, 9, (2, 4, 5, 6)).clamp(max=2)
    expected = torch.nn.functional.cross_entropy(logits, classes, 1 / classes.ravel().bincount())
    assert InverseFrequencyCrossEntropy()(logits, torch.eye(3)[classes].movedim(-1, 1)) == pytest.approx(
        expected.item()
    )


def test_find_bolus_arrival_ignores_non_steady_state_first_frame(dce):
    voxels = dce.series.voxels.copy()
    voxels[0] *= 2
    assert find_bolus_arrival_s(dce.series.replace_voxels(voxels)) == pytest.approx(DceProtocol().arrival_s + 7, abs=6)


def test_interpolated_curves_are_invariant_to_bolus_delay(dce):
    delayed_series = replace(dce.series, voxels=dce.series.voxels[[1, 1, 1, 1, *range(1, dce.series.frames)]])
    delayed_series = replace(
        delayed_series, frame_times_s=np.concatenate([np.arange(4) * 3.3, dce.series.frame_times_s[1:] + 9.9])
    )
    original_curve, delayed_curve = (
        InterpolatedCurvesd().fit_mapping(series)(series).voxels[:, dce.label.voxels == 1].mean(axis=1)
        for series in (dce.series, delayed_series)
    )
    assert np.allclose(original_curve, delayed_curve, rtol=0.02)


def test_principal_components_match_scikit_learn_including_sign(dce):
    downsampled = dce.series.crop((slice(None, None, 2),) * 3)
    actual = PrincipalComponentsd().fit_mapping(downsampled)(downsampled).voxels.reshape(5, -1)
    expected = (
        PCA(5).fit_transform(InterpolatedCurvesd().fit_mapping(downsampled)(downsampled).voxels.reshape(50, -1).T).T
    )
    assert all(
        np.corrcoef(actual_component, expected_component)[0, 1] > 0.99
        for actual_component, expected_component in zip(actual[:3], expected[:3], strict=True)
    )


def test_rand_patient_affine_mirroring_swaps_label_sides():
    image = make_noise_image(2)
    sample = {
        "image": image,
        "label": image,
        "bounds_mm": image.grid.get_bounds_mm(),
        "side": 0,
        "random": np.random.default_rng(0),
    }
    mirrored = RandPatientAffined(mirror_share=1)(sample)["label"]
    assert np.array_equal(mirrored.to_canonical().voxels[0], image.to_canonical().voxels[1, ::-1])


def test_cascade_predictor_expands_undersized_bounding_box(dce):
    cascade, scan = open_model("cascade"), dce.series.to_canonical()
    bounds_mm = compute_mask_bounds_mm(dce.label.voxels == 1, dce.label.grid)
    bounds_mm[:, 2] += np.ptp(bounds_mm[:, 2]) * np.array([0.3, -0.15])
    probability = CascadePredictor(cascade.recipe, cascade.networks, scan).segment_from(1, bounds_mm).probability
    assert compute_dice(resample_to_label_map({1: [probability]}, dce.label.grid) == 1, dce.label.voxels == 1) > 0.9


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_open_model_does_not_execute_pickled_code(tmp_path):
    torch.save({"model": Payload(tmp_path / "ran")}, tmp_path / "model.pt")
    with pytest.raises(InputError, match="tensors and plain values"):
        open_model(tmp_path / "model.pt")
    assert not (tmp_path / "ran").exists()


def test_time_windows_use_serialized_bolus_timing(dce):
    series, late_windows = attach_bolus_arrival(dce.series), TimeWindowsd(bolus=BolusTiming(arrival_level=0.8))
    assert np.array_equal(
        deserialize_config(serialize_config(late_windows)).compute_weights(series), late_windows.compute_weights(series)
    )
    assert not np.allclose(late_windows.compute_weights(series), TimeWindowsd().compute_weights(series))
