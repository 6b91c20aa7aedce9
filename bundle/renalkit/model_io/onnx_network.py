"""Inference with a trained network in ONNX Runtime, without torch."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from renalkit.utils.concurrency import get_thread_count


@dataclass(frozen=True, eq=False)
class Network:
    """A trained network.

    Attributes:
        graph: The serialized ONNX graph. It references `weights` as external data, so a model file stores them once for
            both ONNX and torch.
        weights: The parameter arrays, by name.
        architecture: The config entry that builds the network in torch. Release 0.1.0 did not always store one.
    """

    graph: bytes
    weights: dict[str, np.ndarray] = field(default_factory=dict)
    architecture: dict[str, Any] | None = None

    @cached_property
    def session(self) -> Any:
        return create_inference_session(self.graph, self.weights)

    def __call__(self, channels: np.ndarray) -> np.ndarray:
        """Return the (classes, x, y, z) posterior probabilities for (channels, x, y, z) input."""
        return self.session.run(None, {"scan": channels[None]})[0][0]


def create_inference_session(graph: bytes, weights: dict[str, np.ndarray], *, optimised: bool = True) -> Any:
    """Return a CPU ONNX Runtime session for the serialized `graph`, with `weights` as its external data."""
    import onnxruntime

    # ORT_DISABLE_TELEMETRY does not cover the TraceLogging backend of older Windows builds.
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = get_thread_count()
    # Idle threads would otherwise busy-wait and compete with the forest for CPU cores.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.enable_cpu_mem_arena = False  # The arena retains a session's peak allocation for its lifetime.
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if buffers := [weight.tobytes() for weight in weights.values()]:
        options.add_external_initializers_from_files_in_memory(list(weights), buffers, list(map(len, buffers)))
    return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
