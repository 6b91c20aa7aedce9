"""Event handlers for `NetworkTrainer`."""

import copy
from pathlib import Path
from typing import Any

import ignite.distributed as idist
import numpy as np
import torch
from ignite.engine import Events

from renalkit.report.slice_rendering import render_training_overlay
from renalkit.utils.atomic_io import compute_content_digest, write_file_atomically
from renalkit.utils.errors import translate_read_errors
from renalkit.workflow.progress import TrainingProgressBar
from renalkit.workflow.settings import Settings
from renalkit.workflow.tracking import Tracker
from renalkit.workflow.trainer import DICE_METRIC_NAME, NetworkTrainer


class KeepBest:
    """Restore the weights with the best validation Dice, and stop after `patience_epochs` without improvement.

    In fine-tuning, the starting weights are the first candidate.
    """

    def __init__(self, patience_epochs: int | None) -> None:
        self._patience_epochs = patience_epochs or np.inf

    def attach(self, trainer: NetworkTrainer) -> None:
        trainer.validator.add_event_handler(Events.EPOCH_COMPLETED, self._compare, trainer)
        trainer.add_event_handler(Events.COMPLETED, self._restore_best_weights)
        if trainer.reference is not None:
            trainer.add_event_handler(Events.EPOCH_STARTED(once=1), lambda: self._validate_starting_weights(trainer))

    def _validate_starting_weights(self, trainer: NetworkTrainer) -> None:
        trainer.state.epoch = 0
        trainer.validate()
        trainer.state.epoch = 1

    def _restore_best_weights(self, trainer: NetworkTrainer) -> None:
        if trainer.best["weights"] is not None:
            trainer.module.load_state_dict(trainer.best["weights"])

    def _compare(self, validator: Any, trainer: NetworkTrainer) -> None:
        dice, epoch = float(validator.state.metrics[DICE_METRIC_NAME]), trainer.state.epoch
        # Early stopping does not apply until the best Dice is above 0.
        if dice >= trainer.best["dice"] or trainer.best["dice"] <= 0:
            trainer.best |= {"dice": dice, "epoch": epoch, "weights": copy.deepcopy(trainer.module.state_dict())}
        elif epoch - trainer.best["epoch"] >= self._patience_epochs:
            trainer.best["stopped"] = True
            trainer.terminate()


class ResumeTraining:
    """Save a checkpoint after each epoch, and resume from it when the same job is run again.

    On a CPU, a resumed run produces the same weights as an uninterrupted one.
    """

    def __init__(self, settings: Settings, output_dir: Path, seed: int) -> None:
        self._settings, self._base_seed, self._directory = settings, seed, Path(output_dir, "checkpoints")

    def attach(self, trainer: NetworkTrainer) -> None:
        trainer.add_event_handler(Events.STARTED, self._load_checkpoint)
        trainer.add_event_handler(Events.ITERATION_STARTED, self._seed)
        trainer.add_event_handler(Events.EPOCH_COMPLETED, self._save_checkpoint)

    def _seed(self, trainer: NetworkTrainer) -> None:
        entropy = [self._base_seed, idist.get_rank(), trainer.state.iteration]
        torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))

    def _load_checkpoint(self, trainer: NetworkTrainer) -> None:
        # A job is identified by its settings, its data and its initial weights.
        state, dataset = trainer.state, trainer.data_loader.dataset
        weight_sums = [float(tensor.cpu().double().sum()) for tensor in trainer.module.state_dict().values()]
        data_ids = [name for name, _ in dataset.data], dataset.simulated and dataset.simulated.digest
        config = {name: value for name, value in self._settings.get_config_without_paths().items() if name != "workers"}
        digest = compute_content_digest([], config, data_ids, weight_sums, idist.get_world_size())
        self._path = self._directory / f"{trainer.stage}_{digest[:12]}.pt"
        if not self._path.is_file():
            return
        with translate_read_errors(self._path, "a checkpoint"):
            checkpoint = torch.load(self._path, state.device, weights_only=True)
        trainer.module.load_state_dict(checkpoint["network"])
        # The parameter groups depend on the device, and follow from the settings.
        trainer.optimizer.load_state_dict(trainer.optimizer.state_dict() | {"state": checkpoint["optimiser"]["state"]})
        trainer.best = checkpoint["best"]
        state.epoch = state.max_epochs if trainer.best["stopped"] else checkpoint["epoch"]
        state.iteration = trainer.data_loader.start_step = state.epoch * state.epoch_length
        print(f"The {trainer.stage} resumes after epoch {checkpoint['epoch']}, from {self._path}.")

    def _save_checkpoint(self, trainer: NetworkTrainer) -> None:
        if idist.get_rank() == 0:
            checkpoint = {"network": trainer.module.state_dict(), "optimiser": trainer.optimizer.state_dict()}
            with write_file_atomically(self._path) as temporary_path, temporary_path.open("wb") as file:
                torch.save(checkpoint | {"epoch": trainer.state.epoch, "best": trainer.best}, file)


class LogTraining:
    """Show a progress bar, and log the loss, validation Dice and a validation overlay to MLflow by epoch."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker

    def attach(self, trainer: NetworkTrainer) -> None:
        trainer.add_event_handler(Events.STARTED, self._open_progress_bar)
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self._record_step)
        trainer.add_event_handler(Events.EPOCH_COMPLETED, self._log_epoch)
        trainer.add_event_handler(Events.COMPLETED, lambda: self._progress_bar.close())
        trainer.validator.add_event_handler(Events.EPOCH_COMPLETED, self._log_validation, trainer)

    def _open_progress_bar(self, trainer: NetworkTrainer) -> None:
        options = {"unit": "step", "mininterval": 2, "disable": idist.get_rank() > 0}
        total = trainer.state.max_epochs * trainer.state.epoch_length
        self._progress_bar, self._loss_sum = TrainingProgressBar(desc=trainer.stage, total=total, **options), 0.0
        self._displayed_metrics: dict[str, float] = {}

    def _record_step(self, trainer: NetworkTrainer) -> None:
        # The sum stays on the device, because reading each loss would wait for the GPU.
        self._loss_sum += trainer.state.output["loss"]
        self._progress_bar.update(trainer.state.iteration - self._progress_bar.n)

    def _log_epoch(self, trainer: NetworkTrainer) -> None:
        self._log_metric("loss", float(self._loss_sum) / trainer.state.epoch_length, trainer)
        learning_rate = float(trainer.optimizer.param_groups[0]["lr"])
        self._tracker.log_metrics({"learning_rate": learning_rate}, trainer.state.epoch)
        self._loss_sum = 0.0

    def _log_validation(self, validator: Any, trainer: NetworkTrainer) -> None:
        self._log_metric(DICE_METRIC_NAME, float(validator.state.metrics[DICE_METRIC_NAME]), trainer)
        image, label, logits = (validator.state.output[key][0].cpu().numpy() for key in ("image", "label", "pred"))
        overlay = render_training_overlay(image[image.std(axis=(1, 2, 3)).argmax()], label.argmax(0), logits.argmax(0))
        self._tracker.log_image(overlay, f"{trainer.stage}_epoch_{trainer.state.epoch:04d}")

    def _log_metric(self, name: str, value: float, trainer: NetworkTrainer) -> None:
        self._tracker.log_metrics({name: value}, trainer.state.epoch)
        self._displayed_metrics[name] = value
        self._progress_bar.set_postfix(self._displayed_metrics, refresh=False)
