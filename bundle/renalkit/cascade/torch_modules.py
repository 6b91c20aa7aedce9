"""A model's networks as torch modules, for training, GPU inference and MONAI's tools."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import nn

from renalkit.model_io.onnx_network import Network
from renalkit.transforms.serialization import TARGET_KEY, resolve_external_class

# The wider dtype in which a `Network` losslessly stores each of these. `load_state_dict` casts the tensors back.
STORED_DTYPES = dict.fromkeys([torch.float16, torch.bfloat16], torch.float32)
STORED_DTYPES |= dict.fromkeys([torch.uint16, torch.uint32], torch.int64)


class Cascade(nn.Module):
    """Both stages as one module. `forward` runs the segmenter and `locate` the localiser, and both return logits."""

    def __init__(self, localiser: nn.Module, segmenter: nn.Module) -> None:
        super().__init__()
        self.localiser, self.segmenter = localiser, segmenter

    def forward(self, crop: torch.Tensor) -> torch.Tensor:
        return self.segmenter(crop)

    @torch.jit.export
    def locate(self, scan: torch.Tensor) -> torch.Tensor:
        return self.localiser(scan)


def build_torch_modules(networks: Mapping[str, Network]) -> nn.Module:
    """Build those `networks` that have a MONAI or renalkit architecture, and load their weights.

    Other networks are omitted, and run only as ONNX graphs.
    """
    modules = {}
    for name, network in networks.items():
        architecture = dict(network.architecture or {})
        if network.weights and (network_class := resolve_external_class(architecture.pop(TARGET_KEY, ""))):
            # Drop `pretrained` so that nothing is downloaded: the weights come from the model file.
            modules[name] = network_class(**{key: value for key, value in architecture.items() if key != "pretrained"})
            load_weights(modules[name], network)
    return (Cascade(**modules) if modules.keys() == {"localiser", "segmenter"} else nn.ModuleDict(modules)).eval()


def to_stored_array(tensor: torch.Tensor) -> np.ndarray:
    return tensor.to(STORED_DTYPES.get(tensor.dtype, tensor.dtype)).numpy()


def load_weights(module: nn.Module, network: Network) -> None:
    module.load_state_dict({name: torch.tensor(weight) for name, weight in network.weights.items()})


def is_same_on_cpu(module: nn.Module, network: Network) -> bool:
    """Return whether `module` is on the CPU and has exactly the weights of `network`."""
    state = module.state_dict()
    if state.keys() != network.weights.keys() or not all(tensor.is_cpu for tensor in state.values()):
        return False
    return all(np.array_equal(to_stored_array(tensor), network.weights[name]) for name, tensor in state.items())


def predict_probabilities(module: nn.Module, channels: np.ndarray) -> np.ndarray:
    """Return the class probabilities, (classes, x, y, z), for an input of shape (channels, x, y, z)."""
    with torch.inference_mode():
        return module(torch.from_numpy(channels)[None].to(next(module.parameters()).device))[0].softmax(0).cpu().numpy()
