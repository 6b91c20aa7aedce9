"""The default optimiser."""

from collections.abc import Iterable
from typing import Any

import torch

MIN_ORTHOGONAL_CHANNELS = 8  # narrower layers, the first and the last, do not benefit from orthogonalised updates
MOMENTUM = 0.9  # heuristic
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # linear, cubic and quintic, as in torch.optim.Muon
NEWTON_SCHULZ_ITERATIONS = 5  # maps every singular value above 0.002 to between 0.7 and 1.2
UPDATE_RMS = 0.2  # matches an Adam step, so that both update rules can use one learning rate


class OrthogonalAdam(torch.optim.AdamW):
    """Apply Muon's orthogonalised momentum to convolution weights, and AdamW to the other parameters.

    torch.optim.Muon accepts only 2D weights. A step never synchronises with the GPU, so it can be captured in a CUDA
    graph.

    Args:
        params: The parameters to optimise.
        lr: The learning rate of both update rules.
        weight_decay: The decoupled weight decay of both update rules.
        **adam_options: Additional arguments to `torch.optim.AdamW`.
    """

    def __init__(
        self, params: Iterable[torch.Tensor], lr: float | torch.Tensor, weight_decay: float = 0.02, **adam_options: Any
    ) -> None:
        groups: list[dict[str, list[torch.Tensor]]] = [{"params": []}, {"params": []}]
        for weight in params:
            groups[weight.ndim == 5 and min(weight.shape[:2]) >= MIN_ORTHOGONAL_CHANNELS]["params"].append(weight)
        super().__init__(groups, lr, weight_decay=weight_decay, **adam_options)

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        group = self.param_groups[1]
        for weight in group["params"]:
            if weight.grad is None:
                continue
            if not self.state[weight]:
                # Adam cannot load a state that has no "step" entry.
                self.state[weight] = {"momentum": torch.zeros_like(weight), "step": torch.tensor(0.0)}
            momentum = self.state[weight]["momentum"]
            momentum.lerp_(weight.grad, 1 - MOMENTUM)
            direction = compute_orthogonal_approximation(weight.grad.lerp(momentum, MOMENTUM).flatten(1))
            update = UPDATE_RMS * max(direction.shape) ** 0.5 * direction.reshape(weight.shape)
            weight.sub_(group["lr"] * update.add(weight, alpha=group["weight_decay"]))
            weight.grad = None
        super().step()


def compute_orthogonal_approximation(matrix: torch.Tensor) -> torch.Tensor:
    """Return the 2D `matrix` with its singular values mapped close to 1 by Newton-Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return compute_orthogonal_approximation(matrix.T).T
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / (matrix.norm() + 1e-20)
    for _ in range(NEWTON_SCHULZ_ITERATIONS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear)
    return matrix
