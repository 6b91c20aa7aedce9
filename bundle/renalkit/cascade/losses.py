"""Losses on logits and one-hot targets, both (batch, classes, x, y, z). Targets may be fractions."""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import nn

from renalkit.utils.errors import require

SPATIAL_AXES = (1, 2, 3)  # of one class
DICE_SMOOTHING_VOXELS = 10  # heuristic term in the denominator of the soft Dice loss


class InverseFrequencyCrossEntropy(nn.Module):
    """The paper's loss: cross-entropy with each class weighted by the inverse of its voxel frequency."""

    def forward(self, logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        voxel_counts = target.sum(dim=(0, 2, 3, 4))
        class_losses = -(target * logits.log_softmax(1)).sum(dim=(0, 2, 3, 4)) / voxel_counts.clamp(min=1)
        return class_losses[voxel_counts > 0].mean()


class DiceCrossEntropy(nn.Module):
    """Cross-entropy plus a soft Dice loss on each sample's kidneys, so a thin rim weighs as much as a full kidney.

    MONAI's DiceCELoss is equivalent, but several times slower on a CPU.

    Args:
        classes_are_parts: Whether to compute the Dice on the union of the classes. Only the cross-entropy then
            separates them, which keeps their probabilities calibrated.
        unions: The classes of each Dice term, in place of the above. Classes that a network lacks are ignored.
        weights: The weight of each of `unions`.
    """

    is_capturable = True  # it never synchronises with the CPU, so a CUDA graph can contain it

    def __init__(
        self, classes_are_parts: bool = False, unions: Sequence[Sequence[int]] = (), weights: Sequence[float] = ()
    ) -> None:
        super().__init__()
        require(len(weights) == len(unions), "weights", weights, f"{len(unions)} numbers, one for each of unions")
        self.classes_are_parts, self.terms = classes_are_parts, list(zip(unions, weights, strict=True))

    def forward(self, logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        log_probability, classes = logits.log_softmax(1), range(1, target.shape[1])
        terms = [(classes, 1)] if self.classes_are_parts else [([index], 1 / len(classes)) for index in classes]
        loss = -(target * log_probability).sum() / target[:, 0].numel()
        channels = log_probability.exp().unbind(1), target.unbind(1)
        for union, weight in self.terms or terms:
            if indices := [index for index in union if index in classes]:
                predicted, expected = (reduce(torch.add, [values[index] for index in indices]) for values in channels)
                size = (predicted.square() + expected.square()).sum(SPATIAL_AXES) + DICE_SMOOTHING_VOXELS
                loss = loss + weight * ((predicted - expected).square().sum(SPATIAL_AXES) / size).mean()
        return loss
