"""Adapters that expose any `Model` as a MONAI network and inferer."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from monai.inferers import Inferer

from renalkit.cascade.torch_modules import build_torch_modules, is_same_on_cpu, predict_probabilities
from renalkit.imaging.io.adapters import METADATA_KEY, from_tensor, to_tensor
from renalkit.imaging.modality import is_hounsfield
from renalkit.pipeline.guidance import Guidance
from renalkit.pipeline.model_base import Model
from renalkit.pipeline.model_registry import ModelSource, open_model, resolve_model_name
from renalkit.pipeline.scan_loading import load_scan
from renalkit.transforms.serialization import SerializableConfig, iter_nested_configs, replace_nested_config
from renalkit.utils.errors import InputError, require


def bundle_model(model: ModelSource | None, shipped: str, root: Path | None, localiser: Path | None = None) -> Model:
    """Open `model` or, by default, the bundle's model named `shipped`.

    Args:
        model: The model to open, or None for the default.
        shipped: The name of the default model.
        root: The bundle directory that contains the shipped models, or None for this bundle.
        localiser: The model file that locates the kidneys for a forest, or None for the default.
    """
    return open_model(resolve_model_name(model, shipped), localiser, root)


def open_networks(model: ModelSource | None = None, root: Path | None = None) -> torch.nn.Module:
    """Return the networks of `model` as one torch module, with their weights loaded."""
    return build_torch_modules(bundle_model(model, "cascade", root).networks)


def recorded_step(model: Model, name: str) -> SerializableConfig:
    """Return the first step in the config of `model` whose class is named `name`."""
    for step in iter_nested_configs(model.recipe):
        if type(step).__name__ == name:
            return step
    raise InputError(f"{model.card.file}: this model has no {name}. Use the config for its kind: see docs/training.md.")


def override_step(model: Model, name: str, **settings: Any) -> SerializableConfig | None:
    """Return the model's step of class `name` with the `settings` that are not None, or None if they all are."""
    overrides = _drop_unset(settings)
    return replace(recorded_step(model, name), **overrides) if overrides else None  # type: ignore[type-var]


def _drop_unset(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


class ModelInferer(Inferer):
    """Run a model on one whole scan: locate, crop and segment each kidney using the model's recorded steps.

    The output has shape (1, 1, x, y, z), with 1 for the right kidney and 2 for the left. Its `meta["segmentation"]`
    holds the full `Segmentation`.

    Args:
        model: The model to run.
        steps: Each replaces the recorded step of the same class.
        **settings: Each that is not None replaces that field of the model's config, such as `forest_weight`.
    """

    def __init__(self, model: Model, steps: Sequence[SerializableConfig] = (), **settings: Any) -> None:
        overrides = _drop_unset(settings)
        config = replace(model.recipe, **overrides) if overrides else model.recipe
        for step in steps:
            recorded_step(model, type(step).__name__)
            config = replace_nested_config(config, step)
        self.model = replace(model, recipe=config)

    def __call__(self, inputs: torch.Tensor, network: torch.nn.Module, guidance: Guidance | None = None) -> Any:
        require(len(inputs) == 1, "The batch size", len(inputs), "1")
        scan = from_tensor(inputs[0])
        scan = scan.replace_voxels(scan.voxels[0]) if len(scan.voxels) == 1 else scan
        if METADATA_KEY not in getattr(inputs, "meta", {}):
            scan = load_scan(scan, self.model.card.scan_kind)
        elif scan.acquisition.modality == "CT" and not is_hounsfield(scan):
            raise InputError(
                "After preprocessing, the CT is not in Hounsfield units. The model scales intensities itself, as it "
                "was trained to: move that transform to the training config."
            )
        # On a CPU the ONNX graph is faster than torch, and reproduces the CLI's mask exactly.
        runners = {
            name: partial(predict_probabilities, module)
            for name, module in network.named_children()
            if not is_same_on_cpu(module, self.model.networks[name])
        }
        segmentation = replace(self.model, runners={**self.model.runners, **runners}).segment(scan, guidance)
        pred = to_tensor(segmentation.mask.replace_voxels(segmentation.mask.voxels.copy("K")))[None]
        pred.meta["segmentation"] = segmentation
        return pred
