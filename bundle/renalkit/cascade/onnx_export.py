"""Export of a torch module to an ONNX `Network`."""

import io
import warnings
from typing import Any

import onnx
import torch

from renalkit.cascade.torch_modules import STORED_DTYPES, to_stored_array
from renalkit.model_io.onnx_network import Network


class _Softmax(torch.nn.Module):
    """Softmax over the class axis. ONNX Runtime's operator is several times slower on any axis but the last."""

    def forward(self, logits: torch.Tensor) -> torch.Tensor:
        exponentials = (logits - logits.amax(1, keepdim=True)).exp()
        return exponentials / exponentials.sum(1, keepdim=True)


def export_onnx_network(
    module: torch.nn.Module, architecture: dict[str, Any] | None, input_shape: tuple[int, ...]
) -> Network:
    """Export `module`, followed by a softmax, as a graph with dynamic spatial axes.

    Args:
        module: The network. It is moved to the CPU and set to evaluation mode.
        architecture: The config entry that rebuilds `module`, or None.
        input_shape: The shape of the input used for tracing, (channels, x, y, z).
    """
    module, buffer = module.cpu().eval(), io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            torch.nn.Sequential(module, _Softmax()).eval(),
            (torch.zeros(1, *input_shape),),
            buffer,  # type: ignore[arg-type]
            input_names=["scan"],
            dynamic_axes={"scan": {2: "x", 3: "y", 4: "z"}},
            # Without constant folding, each weight keeps its name and value.
            do_constant_folding=False,
            dynamo=False,
        )
    graph = onnx.load_from_string(buffer.getvalue())
    state = module.state_dict()
    weights = {name: to_stored_array(tensor).copy() for name, tensor in state.items()}
    for initializer in graph.graph.initializer:
        # A tensor that is stored in another dtype keeps its own copy in the graph.
        if (name := initializer.name.removeprefix("0.")) in state and state[name].dtype not in STORED_DTYPES:
            onnx.external_data_helper.set_external_data(initializer, name)
            initializer.ClearField("raw_data")
    return Network(graph.SerializeToString(), weights, architecture)
