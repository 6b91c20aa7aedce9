"""Tests of the optimiser, the loss and network serialization."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from renalkit.cascade.losses import DiceCrossEntropy
from renalkit.cascade.onnx_export import export_onnx_network
from renalkit.cascade.optimiser import OrthogonalAdam, compute_orthogonal_approximation
from renalkit.cascade.torch_modules import build_torch_modules, predict_probabilities
from renalkit.cascade.unet import UNet
from renalkit.model_io.serialization import ModelCard, ModelFile, read_model_file, write_model_file
from renalkit.model_io.torch_checkpoint import read_checkpoint

UNET_KWARGS = {"in_channels": 2, "classes": 2, "filters": [8, 16], "strided": True, "normalise_all": True, "patch": 2}


@given(st.integers(0, 10**6), st.integers(8, 40), st.integers(60, 200), st.booleans())
def test_orthogonal_approximation_matches_polar_factor(seed, row_count, column_count, is_tall):
    matrix = torch.randn(
        (column_count, row_count) if is_tall else (row_count, column_count),
        generator=torch.Generator().manual_seed(seed),
    )
    left_vectors, _, right_vectors = torch.linalg.svd(matrix, full_matrices=False)
    projected = left_vectors.T @ compute_orthogonal_approximation(matrix) @ right_vectors.T
    assert torch.allclose(projected, projected.diagonal().diag(), atol=1e-3)
    assert 0.65 < projected.diagonal().min() <= projected.diagonal().max() < 1.25


def test_orthogonal_adam_matches_adamw_on_narrow_layers_and_muon_on_wide():
    torch.manual_seed(0)
    weights = [torch.randn(shape, requires_grad=True) for shape in ((2, 8, 1, 1, 1), (8, 8, 3, 3, 3))]
    reference_weights = [weight.detach().flatten(1).clone().requires_grad_() for weight in weights]
    optimisers = [
        OrthogonalAdam(weights, 0.1),
        torch.optim.AdamW(reference_weights[:1], 0.1, weight_decay=0.02),
        torch.optim.Muon(reference_weights[1:], 0.1, 0.02, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
    ]
    for _ in range(3):
        for weight, reference_weight in zip(weights, reference_weights, strict=True):
            weight.grad = torch.randn_like(weight)
            reference_weight.grad = weight.grad.flatten(1).clone()
        for optimiser in optimisers:
            optimiser.step()
    assert torch.allclose(weights[0].flatten(1), reference_weights[0])
    # torch.optim.Muon computes in bfloat16, hence the tolerance. The weights change by about 0.04.
    assert torch.allclose(weights[1].flatten(1), reference_weights[1], atol=0.005)


def test_dice_cross_entropy_matches_monai():
    from monai.losses import DiceCELoss

    torch.manual_seed(0)
    logits, target = torch.randn(2, 3, 6, 5, 4), torch.randn(2, 3, 6, 5, 4).softmax(1)
    reference_loss = DiceCELoss(include_background=False, softmax=True, squared_pred=True, smooth_nr=10, smooth_dr=10)
    assert DiceCrossEntropy()(logits, target) == pytest.approx(reference_loss(logits, target).item(), rel=1e-5)


def test_unet_learns_to_segment_noisy_spheres():
    torch.manual_seed(0)
    network, loss = UNet(**UNET_KWARGS), DiceCrossEntropy()
    optimiser = OrthogonalAdam(network.parameters(), 0.02)

    def generate_batch():
        centres, coordinates = torch.rand(4, 3, 1, 1, 1) * 8 + 4, torch.tensor(np.indices((16, 16, 16)))
        sphere = ((coordinates - centres).square().sum(1, keepdim=True) < 25).float()
        return torch.cat([sphere, 0 * sphere], 1) + torch.randn(4, 2, 16, 16, 16), torch.cat([1 - sphere, sphere], 1)

    for _ in range(120):
        images, target = generate_batch()
        loss(network(images), target).backward()
        optimiser.step()
        optimiser.zero_grad()
    images, target = generate_batch()
    predicted, expected = network.eval()(images).argmax(1), target[:, 1]
    # Baseline: the optimal threshold on the noisy image has a Dice score of 0.4.
    assert 2 * (predicted * expected).sum() / (predicted.sum() + expected.sum()) > 0.8


@pytest.mark.parametrize("file_name", ["model.pt", "model.safetensors", "model.onnx"])
def test_model_file_round_trip_preserves_predictions(tmp_path, file_name):
    torch.manual_seed(0)
    module, channels = UNet(**UNET_KWARGS), torch.rand(2, 16, 24, 32)
    module(channels[None])
    network = export_onnx_network(module, {"_target_": "renalkit.cascade.unet.UNet", **UNET_KWARGS}, (2, 8, 8, 8))
    write_model_file(
        tmp_path / file_name, ModelFile("cascade", ModelCard("cascade", "ct"), None, {"localiser": network})
    )
    networks, expected = read_model_file(tmp_path / file_name).networks, predict_probabilities(module, channels.numpy())
    assert np.allclose(networks["localiser"](channels.numpy()), expected, atol=1e-5)
    if not file_name.endswith(".onnx"):
        assert np.array_equal(
            predict_probabilities(build_torch_modules(networks)["localiser"], channels.numpy()), expected
        )


@given(
    st.lists(st.integers(1, 5), min_size=0, max_size=4),
    st.sampled_from([torch.float32, torch.int64, torch.half]),
    st.data(),
)
def test_read_checkpoint_matches_tensor_saved_by_torch(tmp_path_factory, shape, dtype, data):
    tensor = (100 * torch.rand([2, *shape])).to(dtype)[1].permute(data.draw(st.permutations(range(len(shape)))))
    torch.save({"a": [tensor, "text"]}, path := tmp_path_factory.mktemp("saved") / "a.pt")
    array, text = read_checkpoint(path)["a"]
    assert np.array_equal(array, tensor.numpy()) and text == "text"
