"""The training engine for every U-Net: a cascade's localiser and segmenter, and the forest's refiner."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import ignite.distributed as idist
import torch
from ignite.engine import Engine, Events
from monai.engines import SupervisedEvaluator, SupervisedTrainer
from monai.handlers import MeanDice
from monai.inferers import Inferer
from torch import nn
from torch.utils.data import DataLoader

from renalkit.cascade.onnx_export import export_onnx_network
from renalkit.cascade.optimiser import OrthogonalAdam
from renalkit.cascade.unet import UNet
from renalkit.model_io.onnx_network import Network
from renalkit.utils.errors import InputError, require_between
from renalkit.workflow.config_conversion import get_serializable_entry
from renalkit.workflow.datasets import Batch, BatchStream, StageDataset
from renalkit.workflow.settings import Settings
from renalkit.workflow.training_step import CudaGraphStep, TrainingStep, supports_bfloat16

DICE_METRIC_NAME = "validation_dice"
MAX_REUSE = 100


class NetworkTrainer(SupervisedTrainer):
    """Train one network, with periodic validation.

    Handlers may also use the attributes `stage`, `module`, `reference`, `validator` and `best`.

    Args:
        network: A module that maps (batch, channels, x, y, z) to logits of shape (batch, classes, x, y, z).
        dataset: The stage's training samples. Its held-out split is used for validation.
        loss_function: A loss on logits and targets that have one channel per class.
        optimiser: A factory that takes the network's parameters.
        inferer: The inferer for training and validation.
        device: The device to train on.
        max_epochs: The maximum number of epochs.
        epoch_length: The number of steps per epoch.
        batch_size: The number of samples per step on each rank.
        train_handlers: Additional handlers to attach.
        val_interval: The number of epochs between validations. The last epoch is always validated.
        decay_learning_rate: Whether to use the warm-up and decay schedule instead of a constant learning rate.
        workers: The number of data-loading processes.
        warm_up_share: The initial fraction of the steps over which the learning rate rises linearly.
        decay_share: The final fraction of the steps over which it falls linearly to zero.
        max_gradient_norm: The limit of the gradient's L2 norm, or None.
        reuse: The average number of batches that each sample is in. Above 1, a GPU is not limited by data loading.
    """

    def __init__(
        self,
        network: nn.Module,
        dataset: StageDataset,
        loss_function: nn.Module,
        optimiser: Callable[..., torch.optim.Optimizer],
        inferer: Inferer,
        device: torch.device | str,
        max_epochs: int,
        epoch_length: int,
        batch_size: int,
        train_handlers: Sequence[Any],
        val_interval: int = 1,
        decay_learning_rate: bool = True,
        workers: int = 0,
        warm_up_share: float = 0.05,
        decay_share: float = 0.6,
        max_gradient_norm: float | None = None,
        reuse: int = 1,
    ) -> None:
        require_between("reuse", reuse, 1, MAX_REUSE, is_integer=True)
        device = torch.device(device)
        is_half = device.type == "cuda" and getattr(inferer, "enabled", False) and supports_bfloat16(device)
        stream = BatchStream(dataset, batch_size, workers, reuse, device, torch.bfloat16 if is_half else torch.float32)
        validate_network(network, dataset.stage, stream.shapes["image"], stream.shapes["label"][0], loss_function)
        self.stage, self.module = dataset.stage, network.to(device)
        self.reference = copy.deepcopy(network).eval() if dataset.is_fine_tuning else None
        self.best: dict[str, Any] = {"dice": -1.0, "epoch": 0, "weights": None, "stopped": False}
        metric = {DICE_METRIC_NAME: MeanDice(output_transform=self._compute_masks)}
        loader = DataLoader(dataset.to_held_out())
        options = {"inferer": inferer, "key_val_metric": metric, "decollate": False}
        self.validator = SupervisedEvaluator(device, loader, network, **options)
        wrapped = nn.parallel.DistributedDataParallel(network) if idist.get_world_size() > 1 else network
        optimizer = optimiser(network.parameters())
        super().__init__(device, max_epochs, stream, wrapped, optimizer, loss_function, epoch_length, decollate=False)
        self.inferer, self.peak_rates = inferer, [float(group["lr"]) for group in optimizer.param_groups]
        self._schedule_shares = (warm_up_share, decay_share) if decay_learning_rate else None
        self._step: Callable[[Batch], Batch] = TrainingStep(
            wrapped, self.reference, inferer, loss_function, optimizer, max_gradient_norm, dataset.has_partial_labels
        )
        # Other networks, losses and optimisers may synchronise with the CPU, which a graph cannot contain.
        is_capturable = isinstance(wrapped, UNet) and isinstance(optimizer, OrthogonalAdam)
        if device.type == "cuda" and is_capturable and getattr(loss_function, "is_capturable", False):
            for group in optimizer.param_groups:
                group |= {"lr": torch.tensor(group["lr"], device=device), "capturable": True}
            self._step = CudaGraphStep(self._step)
        is_due = Events.EPOCH_COMPLETED(lambda _, epoch: epoch % val_interval == 0 or epoch == max_epochs)
        self.add_event_handler(Events.EPOCH_COMPLETED, self._require_finite_weights)
        self.add_event_handler(is_due, self.validate)
        for handler in train_handlers:
            handler.attach(self)

    def validate(self) -> None:
        self.validator.run(max(self.state.epoch, 1))

    def get_final_dice(self) -> float:
        """Return the validation Dice of the weights that training ended with."""
        if self.best["weights"] is None and DICE_METRIC_NAME not in self.validator.state.metrics:
            self.validate()  # The run resumed after its last epoch.
        return float(self.best["dice"] if self.best["weights"] else self.validator.state.metrics[DICE_METRIC_NAME])

    def export_network(self, settings: Settings, is_half_precision: bool = False) -> Network:
        architecture = get_serializable_entry(self.module, settings)
        network = export_onnx_network(self.module, architecture, self.data_loader.shapes["image"])
        kernels = {name: array.astype("f2") for name, array in network.weights.items() if array.ndim > 1}
        return replace(network, weights=network.weights | kernels) if is_half_precision else network

    def _iteration(self, engine: Engine, batch: Batch) -> Batch:
        if self._schedule_shares:
            step_count = self.state.max_epochs * self.state.epoch_length
            factor = compute_learning_rate_factor(self.state.iteration - 1, step_count, *self._schedule_shares)
            for group, peak_rate in zip(self.optimizer.param_groups, self.peak_rates, strict=True):
                rate = factor * peak_rate
                group["lr"] = group["lr"].fill_(rate) if torch.is_tensor(group["lr"]) else rate
        return self._step(batch)

    def _require_finite_weights(self) -> None:
        if not all(weight.isfinite().all() for weight in self.module.state_dict().values()):
            raise InputError(f"The {self.stage} diverged in epoch {self.state.epoch}. Lower --learning_rate.")

    def _compute_masks(self, output: Batch) -> list[torch.Tensor]:
        """Return the predicted and labelled masks: both kidneys for a localiser, and the labelled region otherwise."""
        fractions = [output["pred"].softmax(1), output["label"]]
        if self.stage == "localiser":
            return [classes[:, 1:3] > 0.5 for classes in fractions]
        # A class that is grouped with the background, such as an unlabelled pelvis, is not scored.
        is_scored = self.validator.state.batch["class_groups"][0] != 0
        return [classes[:, is_scored].sum(1, keepdim=True) > 0.5 for classes in fractions]


def validate_network(
    network: nn.Module, stage: str, input_shape: tuple[int, ...], class_count: int, loss: nn.Module | None = None
) -> None:
    """Raise `InputError` if `network` or `loss` is incompatible with the stage's samples.

    Args:
        network: The network to check. It is not modified.
        stage: The stage's name, for error messages.
        input_shape: The shape of one input, (channels, x, y, z).
        class_count: The expected number of output channels.
        loss: The loss to check, if any.
    """
    channel_count, size = input_shape[0], tuple(input_shape[1:])
    remedy = f"It must take {channel_count} channels of {size} voxels to {class_count} classes of the same shape."
    try:
        # Training mode updates the batch statistics, so use a copy. Deep supervision adds outputs only in that mode.
        with torch.no_grad(), torch.random.fork_rng([]):
            logits = copy.deepcopy(network).cpu().train()(torch.zeros(2, *input_shape))
    except (RuntimeError, ValueError) as error:
        raise InputError(f"The {stage}'s network does not fit its transforms ({error}). {remedy}") from error
    if (shape := getattr(logits, "shape", ())[1:]) != (class_count, *size):
        raise InputError(f"The {stage}'s network gives {tuple(shape) or 'several outputs'}. {remedy}")
    try:
        loss and copy.deepcopy(loss).cpu()(logits, logits.softmax(1))
    except (AssertionError, RuntimeError, ValueError) as error:
        raise InputError(f"The loss does not fit ({error}). Labels have a channel for each class already.") from error


def compute_learning_rate_factor(step: int, step_count: int, warm_up_share: float, decay_share: float) -> float:
    """Return the learning rate multiplier: linear warm-up, plateau, then linear decay.

    Args:
        step: The zero-based step.
        step_count: The total number of steps.
        warm_up_share: The initial fraction of the steps over which the multiplier rises to 1.
        decay_share: The final fraction of the steps over which it falls to 0.
    """
    warm_up_steps, decay_steps = max(math.ceil(warm_up_share * step_count), 1), max(decay_share * step_count, 1)
    return min((step + 1) / warm_up_steps, 1, (step_count - step) / decay_steps)
