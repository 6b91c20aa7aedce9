"""One optimiser step of a U-Net, and its replay as a CUDA graph."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from monai.inferers import Inferer
from torch import nn

from renalkit.workflow.datasets import Batch

MIN_BFLOAT16_WIDTH_VOXELS = 3  # of the deepest level; below it, oneDNN's weight gradients read invalid memory
GRAPH_WARM_UP_STEPS = 3  # create the optimiser's state and let cuDNN select its algorithms, which a graph cannot do
MIN_PROBABILITY = 1e-12


class HalfPrecisionInferer(Inferer):
    """Run a network in bfloat16 on a GPU that supports it, and renalkit's U-Net on a CPU that does."""

    def __init__(self, enabled: bool = True) -> None:
        self.enabled = enabled

    def __call__(self, inputs: torch.Tensor, network: nn.Module) -> torch.Tensor:
        size_multiple = getattr(getattr(network, "module", network), "size_multiple", math.inf)
        is_wide_enough = min(inputs.shape[2:]) >= MIN_BFLOAT16_WIDTH_VOXELS * size_multiple
        is_enabled = self.enabled and supports_bfloat16(inputs.device) and (inputs.is_cuda or is_wide_enough)
        # A CUDA graph cannot contain autocast's cache.
        with torch.autocast(inputs.device.type, torch.bfloat16, is_enabled, cache_enabled=False):
            return network(inputs).float()


def supports_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def complete_label(label: torch.Tensor, class_groups: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    """Divide each group's labelled fraction among the group's classes, in the proportions that `logits` predict.

    Args:
        label: Class fractions, (batch, classes, x, y, z).
        class_groups: A group number per class, (batch, classes). A label does not distinguish classes of one group.
        logits: A network's output, with the shape of `label`.
    """
    is_same_group = (class_groups[:, :, None] == class_groups[:, None]).to(label.dtype)
    probability = logits.softmax(1).flatten(2).clamp(min=MIN_PROBABILITY)
    return (probability / (is_same_group @ probability) * (is_same_group @ label.flatten(2))).view_as(label)


@dataclass(frozen=True)
class TrainingStep:
    """A callable that updates `network` from one batch, and returns the batch with `pred` and `loss`.

    Attributes:
        network: The network being trained.
        reference: A frozen network that completes partial labels. If None, `network` itself does, which is equivalent
            to a loss on the groups' total probabilities.
        inferer: Runs both networks.
        loss_function: A loss on logits and class fractions.
        optimiser: The optimiser of `network`.
        max_gradient_norm: The limit of the gradient's L2 norm, or None.
        has_partial_labels: Whether any sample's `class_groups` merge classes.
    """

    network: nn.Module
    reference: nn.Module | None
    inferer: Inferer
    loss_function: nn.Module
    optimiser: torch.optim.Optimizer
    max_gradient_norm: float | None
    has_partial_labels: bool

    def __call__(self, batch: Batch) -> Batch:
        image, label = batch["image"].float(), batch["label"].float()
        logits = self.inferer(image, self.network.train())
        if self.has_partial_labels:
            with torch.no_grad():
                reference_logits = self.inferer(image, self.reference) if self.reference else logits
                label = complete_label(label, batch["class_groups"], reference_logits)
        loss = self.loss_function(logits, label)
        loss.backward()
        if self.max_gradient_norm:
            nn.utils.clip_grad_norm_(self.network.parameters(), self.max_gradient_norm)
        self.optimiser.step()
        self.optimiser.zero_grad()
        return {"image": image, "label": label, "pred": logits.detach(), "loss": loss.detach()}


class CudaGraphStep:
    """Replay a step as a CUDA graph. Launching its many small kernels would otherwise take longer than running them."""

    def __init__(self, step: Callable[[Batch], Batch]) -> None:
        self._step, self._stream, self._graph, self._step_count = step, torch.cuda.Stream(), torch.cuda.CUDAGraph(), 0

    def __call__(self, batch: Batch) -> Batch:
        self._step_count += 1
        if self._step_count <= GRAPH_WARM_UP_STEPS:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream), torch.backends.cudnn.flags(enabled=True, benchmark=True):
                output = self._step(batch)
            torch.cuda.current_stream().wait_stream(self._stream)
            return output
        if self._step_count == GRAPH_WARM_UP_STEPS + 1:
            self._inputs = {key: tensor.clone() for key, tensor in batch.items()}
            with torch.cuda.graph(self._graph, stream=self._stream), torch.backends.cudnn.flags(True, True):
                self._output = self._step(self._inputs)
        for key, tensor in batch.items():
            self._inputs[key].copy_(tensor)
        self._graph.replay()
        return self._output
