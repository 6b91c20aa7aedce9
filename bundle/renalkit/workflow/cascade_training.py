"""Initialise a cascade's networks, train them sequentially, and write the model."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import ignite.distributed as idist
import numpy as np
from torch import nn

from renalkit.cascade.config import CascadeConfig, StageConfig
from renalkit.cascade.torch_modules import load_weights
from renalkit.cascade.unet import UNet
from renalkit.imaging.substructures import Part
from renalkit.model_io.onnx_network import Network
from renalkit.pipeline.cascade_model import CascadeModel
from renalkit.pipeline.model_base import Model
from renalkit.transforms.base import DictTransform
from renalkit.transforms.serialization import serialize_config
from renalkit.utils.errors import InputError
from renalkit.workflow.config_conversion import get_serializable_entry, select_deterministic_steps
from renalkit.workflow.fine_tuning import select_better_model
from renalkit.workflow.inferers import bundle_model
from renalkit.workflow.outputs import ModelOutput
from renalkit.workflow.sample_sources import ExampleCache
from renalkit.workflow.settings import Settings
from renalkit.workflow.simulated_samples import SimulatedExamples
from renalkit.workflow.trainer import DICE_METRIC_NAME, NetworkTrainer

NEW_CLASS_LOG_ODDS = -4.0  # against the background; low enough to leave the starting model's masks unchanged


class FrozenBatchNorm3d(nn.BatchNorm3d):
    """Batch normalisation with frozen statistics, which a few small batches of a single contrast would bias."""

    def train(self, mode: bool = True) -> "FrozenBatchNorm3d":
        return super().train(False)


def select_starting_model(
    model: Path | None, shipped: str, root: Path | None, steps: dict[str, list[Any]], settings: Settings
) -> Model | None:
    """Return the model that training starts from, or None to start from random weights.

    Args:
        model: A model, None, or "auto". That selects the shipped model unless the config declares other networks or
            other input channels.
        shipped: The name of the shipped model.
        root: The bundle directory that contains the shipped models, or None for this bundle.
        steps: The transforms of each stage.
        settings: The run's settings, which hold the network entries.
    """
    if str(model) != "auto":
        return bundle_model(model, shipped, root) if model else None
    candidate = bundle_model(None, shipped, root)
    for name, shipped_stage in candidate.recipe.stages.items():
        stage = name in steps and StageConfig.from_transforms(select_deterministic_steps(steps[name]))
        entry, architecture = settings.config.get(f"{name}_network") or {}, candidate.networks[name].architecture or {}
        shipped_entries = serialize_config(shipped_stage)
        # An expression, such as the number of classes, follows the starting model.
        changed_values = [entry.get(key) for key in entry | architecture if entry.get(key) != architecture.get(key)]
        is_same = all(str(value).startswith("$") for value in changed_values)
        is_same &= settings.config.get("compartments") is not False
        if not (stage and serialize_config(replace(stage, view=shipped_stage.view)) == shipped_entries and is_same):
            print(f"The {name} differs from the shipped model's, so training starts from random weights.")
            return None
    return candidate


def starting_networks(
    networks: nn.Module, earlier: Model | None, keep_statistics: bool = False, norm_momentum: float | None = None
) -> nn.Module:
    """Return `networks`, initialised with the weights of `earlier` if there is such a model.

    Args:
        networks: The module declared in the config, with one child per stage.
        earlier: The model to start from, or None to keep the initial weights.
        keep_statistics: Whether to freeze the batch normalisation statistics of `earlier`.
        norm_momentum: The weight of each batch in those statistics, or None for each layer's own.
    """
    if not hasattr(networks, "localiser"):
        raise InputError("network_def must contain both stages. Set localiser_network or segmenter_network instead.")
    for name, module in networks.named_children() if earlier else ():
        try:
            load_weights(module, _add_missing_classes(earlier.networks[name], module))  # type: ignore[union-attr]
        except (KeyError, RuntimeError) as error:
            remedy = "Use the config that it was trained with, or give --model null."
            raise InputError(f"{earlier.card.file}: its {name} differs from this config's. {remedy}") from error  # type: ignore[union-attr]
    for module in networks.modules():
        if type(module) is nn.BatchNorm3d:
            module.momentum = norm_momentum or module.momentum
            module.__class__ = FrozenBatchNorm3d if earlier and keep_statistics else nn.BatchNorm3d
    return networks


def _add_missing_classes(network: Network, module: nn.Module) -> Network:
    """Extend the output layer of a U-Net to the classes of `module`. Each new class starts improbable."""
    if not isinstance(module, UNet):
        return network
    prefix, layer = f"head.{len(module.head) - 1}", module.head[-1]
    kernel, bias = network.weights[f"{prefix}.weight"], network.weights[f"{prefix}.bias"]
    sources = [*range(len(bias))] + [0] * (layer.out_channels - len(bias))  # type: ignore[operator]
    kernel = kernel.take(sources, axis=int(layer.transposed))  # type: ignore[arg-type]
    bias = bias[sources] + NEW_CLASS_LOG_ODDS * (np.arange(len(sources)) >= len(bias))
    return replace(network, weights=network.weights | {f"{prefix}.weight": kernel, f"{prefix}.bias": bias})


def train_cascade(
    trainers: list[NetworkTrainer],
    output: ModelOutput,
    settings: Settings,
    cache: ExampleCache | None = None,
    simulated: SimulatedExamples | None = None,
    recipe: CascadeConfig | None = None,
    half_precision_file: bool = False,
) -> Path:
    """Train each stage in order, save the model, and return its path.

    Args:
        trainers: One trainer per stage.
        output: The destination and metadata of the model.
        settings: The run's settings, which supply the config entry of each network.
        cache: The labelled training samples, or None if every sample is simulated.
        simulated: The source of simulated samples, if any.
        recipe: The cascade's config. Required if `cache` is None.
        half_precision_file: Whether to store the kernels as float16, which halves the file's size.
    """
    config, tracker = cache.recipe if cache else recipe, output.tracker
    assert config is not None
    is_simulated = bool(simulated and simulated.share)
    if cache and config.compartments and not (cache.earlier or is_simulated or Part.MEDULLA in cache.labelled_parts):
        remedy = "Add a parts column to the data list, or give --model shipped or --simulated_share 0.5."
        raise InputError(f"No label marks the medulla, so --compartments cannot be learned. {remedy}")
    datasets = {"training": cache.training_cases, "validation": cache.validation_cases} if cache else {}
    cases, scan_kinds = ([*cache.cases], {*cache.scan_kinds}) if cache else ([], set())
    if simulated and is_simulated:
        # The CTs that lend their anatomy to simulated series are not scans that a DCE model could be scored on.
        cases += [] if config.localiser.takes_series else simulated.cases
        scan_kinds.add("dce" if config.localiser.takes_series else "volume")
        datasets["anatomy"] = simulated.cases
    overlay = _build_overlay(config, trainers, settings, cache)
    card = output.build_card(cases, scan_kinds, overlay, inherit_provenance=True, uses_simulation=is_simulated)
    with tracker.start_run(f"{card.method} training", {"learning_rate": trainers[0].peak_rates[0]}):
        tracker.log_datasets(datasets)
        for trainer in trainers:
            with tracker.start_run(trainer.stage):
                trainer.run()
                dice = trainer.get_final_dice()
            tracker.log_metrics({f"{trainer.stage}_{DICE_METRIC_NAME}": dice})
        if idist.get_rank() == 0:
            networks = {trainer.stage: trainer.export_network(settings, half_precision_file) for trainer in trainers}
            model: Model = CascadeModel(card, config, networks)
            if cache and cache.earlier and config.segmenter:
                dataset = trainers[-1].data_loader.dataset
                model = select_better_model(cache.earlier, model, cache.validation_cases, dataset, tracker)
            output.save(model)
    return output.path


def _build_overlay(
    config: CascadeConfig, trainers: list[NetworkTrainer], settings: Settings, cache: ExampleCache | None
) -> dict[str, Any]:
    """Return the config entries with which the server fine-tunes the model."""
    overlay = serialize_config({"detector": config.finder, "search": config.search, "evidence": config.evidence})
    for trainer in trainers:
        if entry := get_serializable_entry(trainer.module, settings):
            overlay[f"{trainer.stage}_network"] = entry
        if cache:  # Pretraining lacks the spatial augmentation that labelled scans need.
            steps = [step for step in trainer.data_loader.dataset.steps if isinstance(step, DictTransform)]
            overlay |= {f"{trainer.stage}_transforms": serialize_config(steps), "localiser_fill_mm": cache.fill_mm}
    return overlay
