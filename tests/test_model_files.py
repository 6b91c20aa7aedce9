"""Integrity checks of model files, and storage of tensors of any dtype."""

import json
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
import torch

import renalkit
from renalkit import InputError
from renalkit.cascade.onnx_export import export_onnx_network
from renalkit.cascade.torch_modules import load_weights
from renalkit.model_io.serialization import read_model_file, write_model_file
from renalkit.utils.bundle_paths import BUNDLED_MODELS, get_bundled_model_path


def overwrite_middle(source, destination, replacement):
    content = bytearray(source.read_bytes())
    start = len(content) // 2
    content[start : start + len(replacement)] = replacement
    destination.write_bytes(content)
    return destination


@pytest.mark.parametrize("name", BUNDLED_MODELS)
@pytest.mark.parametrize("replacement", [bytes(2**16), b"\x01\x02"], ids=["64 KB of zeros", "two bytes"])
def test_open_model_refuses_corrupted_file(tmp_path, name, replacement):
    path = overwrite_middle(get_bundled_model_path(name), tmp_path / BUNDLED_MODELS[name], replacement)
    with pytest.raises(InputError, match=rf"{path.name}: .*(corrupted|CRC|INVALID_PROTOBUF)"):
        renalkit.open_model(path)


def test_open_model_accepts_file_without_checksum_unless_blocks_are_zeroed(tmp_path):
    with safetensors.safe_open(get_bundled_model_path("abdomen"), "numpy") as file:
        header = {name: value for name, value in json.loads(file.metadata()["renalkit"]).items() if name != "sha256"}
    path = tmp_path / "model.safetensors"
    safetensors.numpy.save_file(
        safetensors.numpy.load_file(get_bundled_model_path("abdomen")), path, {"renalkit": json.dumps(header)}
    )
    assert renalkit.open_model(path).recipe == renalkit.open_model("abdomen").recipe
    with pytest.raises(InputError, match="consecutive zeros"):
        renalkit.open_model(overwrite_middle(path, tmp_path / "zeroed.safetensors", bytes(2**16)))


class ScaledConvolution(torch.nn.Module):
    def __init__(self, scales):
        super().__init__()
        self.convolution = torch.nn.Conv3d(1, 2, 1)
        self.register_buffer("scales", scales)

    def forward(self, image):
        return self.convolution(image) * self.scales.float().view(1, 2, 1, 1, 1)


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
@pytest.mark.parametrize("dtype", ["int8", "int16", "int32", "float64", "float16", "bfloat16"])
def test_network_round_trips_tensor_dtype(tmp_path, dtype, suffix):
    module = ScaledConvolution(torch.tensor([3, -5]).to(getattr(torch, dtype)))
    content = read_model_file(get_bundled_model_path("cascade"))
    write_model_file(
        tmp_path / f"a{suffix}",
        replace(content, networks={"segmenter": export_onnx_network(module, None, (1, 4, 4, 4))}),
    )
    network = read_model_file(tmp_path / f"a{suffix}").networks["segmenter"]
    image = np.random.default_rng(0).normal(size=(1, 3, 4, 5)).astype(np.float32)
    expected = module(torch.from_numpy(image)[None])[0].softmax(0).detach().numpy()
    assert network(image) == pytest.approx(expected, abs=1e-5)
    load_weights(restored := ScaledConvolution(torch.zeros_like(module.scales)), network)
    assert torch.equal(restored.scales, module.scales)


def test_write_model_file_preserves_non_contiguous_array(tmp_path):
    array = np.arange(6, dtype=np.float32).reshape(2, 3).T
    content = replace(read_model_file(get_bundled_model_path("forest")), networks={}, arrays={"transposed": array})
    write_model_file(tmp_path / "a.safetensors", content)
    assert np.array_equal(read_model_file(tmp_path / "a.safetensors").arrays["transposed"], array)


def test_read_model_file_reads_bfloat16_checkpoint(tmp_path):
    checkpoint = torch.load(get_bundled_model_path("cascade"))
    checkpoint["model"]["segmenter.scales"] = torch.tensor([1.5, -3], dtype=torch.bfloat16)
    torch.save(checkpoint, tmp_path / "model.pt")
    assert read_model_file(tmp_path / "model.pt").networks["segmenter"].weights["scales"].tolist() == [1.5, -3]
