"""Conversion between bundle config entries and the model config stored in a model file."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from monai.transforms import Compose, Randomizable, RandomizableTrait

from renalkit.cascade.config import CascadeConfig, StageConfig
from renalkit.forest.config import ForestConfig
from renalkit.measure.confidence import EVIDENCE_FUNCTIONS
from renalkit.pipeline.model_base import Model
from renalkit.transforms.base import DictTransform, Item, MonaiTransformSpec, apply_tensor_transform
from renalkit.transforms.serialization import TARGET_KEY, SerializableConfig, resolve_external_class
from renalkit.utils.errors import InputError, require
from renalkit.workflow.settings import Settings

MODEL_EVIDENCE_NAMES = ("steadiness", "consensus", "outline_dice")  # computed by a model, not by `ConfidenceFeatures`


@dataclass(frozen=True)
class ExternalRandomTransform(RandomizableTrait):
    """Wrapper for a random MONAI or user transform. It applies only in training, so the model does not record it."""

    transform: Callable[[Item], Item]

    def __call__(self, item: Item) -> Item:
        if isinstance(self.transform, Randomizable):
            self.transform.set_random_state(int(item["random"].integers(2**31)))
        return apply_tensor_transform(self.transform, item)


def flatten_transforms(transforms: Any) -> list[Any]:
    """Flatten arbitrarily nested `Compose` objects, lists and tuples into one list."""
    if type(transforms) is Compose or isinstance(transforms, list | tuple):
        return [step for child in getattr(transforms, "transforms", transforms) for step in flatten_transforms(child)]
    return [] if transforms is None else [transforms]


def recorded_steps(transforms: Any, settings: Settings) -> list[Any]:
    """Convert each transform to a `DictTransform` or, if it is random and external, an `ExternalRandomTransform`."""
    steps: list[Any] = []
    for transform in flatten_transforms(transforms):
        if isinstance(transform, DictTransform | RandomizableTrait):
            steps.append(transform if isinstance(transform, DictTransform) else ExternalRandomTransform(transform))
        elif (entry := get_serializable_entry(transform, settings)) and entry.get("source_key", "image") == "image":
            steps.append(MonaiTransformSpec(entry.pop(TARGET_KEY), entry))
        else:
            raise InputError(
                f"The transform {type(transform).__name__} cannot be recorded in the model, so segmenting would not "
                "repeat it. Use those of renalkit.workflow, MONAI's intensity, spatial and cropping ones with plain "
                "values and no use of the label, or any random one."
            )
    return steps


def select_deterministic_steps(steps: list[Any]) -> list[DictTransform]:
    return [step for step in steps if not isinstance(step, RandomizableTrait)]


def get_serializable_entry(component: object, settings: Settings) -> dict[str, Any] | None:
    """Return the config entry of `component`, or None if a model file cannot rebuild the component from it."""
    entry = settings.find_entry(component)
    try:
        return json.loads(json.dumps(entry)) if entry and resolve_external_class(entry[TARGET_KEY]) else None
    except TypeError:
        return None


def cascade_recipe(steps: dict[str, list[Any]], **settings: Any) -> CascadeConfig:
    """Validate the transform order and return the cascade's config.

    Args:
        steps: The transforms of each stage, including the random ones, by stage name.
        **settings: The other fields of `CascadeConfig`.
    """
    stages = {}
    for name, stage_steps in steps.items():
        stages[name] = stage = StageConfig.from_transforms(select_deterministic_steps(stage_steps))
        if tuple(stage_steps[: len(stage.before)]) != stage.before:
            raise InputError(f"Before the {name}'s view, random transforms must follow the deterministic ones.")
        for step in stage_steps[: stage_steps.index(stage.view)]:
            transform_class = type(step.transform) if isinstance(step, ExternalRandomTransform) else type(step)
            if transform_class.__module__.startswith("monai.transforms.spatial"):
                raise InputError(
                    f"The {name}'s view resamples by world position, and would undo {transform_class.__name__}. "
                    "Put that transform after the view, or use renalkit.workflow.RandPatientAffined."
                )
        for step in stage.after:
            if isinstance(step, MonaiTransformSpec) and ".intensity." not in step.name:
                raise InputError(f"{step.name} would move the {name}'s view. Put it before the view.")
    return CascadeConfig(**stages, **_validate_evidence(settings))  # type: ignore[arg-type]


def forest_recipe(steps: list[Any], stages: Sequence[Any], earlier: Model | None, **settings: Any) -> ForestConfig:
    """Return the forest's config.

    Args:
        steps: The preprocessing transforms, all of which must be deterministic.
        stages: The config of each forest stage.
        earlier: A forest model whose transforms and stages replace `steps` and `stages`. The scalar settings `trees`,
            `samples_per_tree`, `anchoring` and `least_confidence` still apply.
        **settings: The other fields of `ForestConfig`.
    """
    if earlier is not None:
        require(earlier.kind == "forest", "model", earlier.card.file, "a forest")
        sizes = {name: getattr(stages[0], name) for name in ("trees", "samples_per_tree")}
        config = replace(earlier.recipe, stages=tuple(replace(stage, **sizes) for stage in earlier.recipe.stages))
        anchoring = settings["anchoring"] and config.anchoring
        return replace(config, anchoring=anchoring, least_confidence=settings["least_confidence"])
    if any(isinstance(step, RandomizableTrait) for step in steps):
        raise InputError("The forest takes no random transforms. Set its `augmentation` instead.")
    return ForestConfig.from_transforms(steps, stages, **_validate_evidence(settings))


def _validate_evidence(settings: dict[str, Any]) -> dict[str, Any]:
    """Check that each entry of `settings["evidence"]` has a known name and two distinct limits. Return `settings`."""
    allowed_names = [*MODEL_EVIDENCE_NAMES, *EVIDENCE_FUNCTIONS]
    for name, limits in settings["evidence"].items():
        is_valid = name in allowed_names and len(set(limits)) == 2
        require(is_valid, "evidence", name, f"one of {', '.join(allowed_names)}, with two limits")
    return settings


def to_bundle_config(serialized: Any) -> Any:
    """Convert serialized entries from a model file to bundle config entries.

    Expressions, references and unknown targets are rejected, so the result can instantiate only the model's transforms
    and networks.
    """
    if isinstance(serialized, list):
        return [to_bundle_config(child) for child in serialized]
    if not isinstance(serialized, dict):
        require(not str(serialized).startswith(("$", "@", "%")), "A setting in the model", serialized, "a plain value")
        return serialized
    if serialized.get(TARGET_KEY) == MonaiTransformSpec.serialized_name:
        return to_bundle_config({**serialized["settings"], TARGET_KEY: serialized["name"]})
    entry = {name: to_bundle_config(child) for name, child in serialized.items() if not name.startswith("_")}
    if (target := serialized.get(TARGET_KEY)) is None:
        return entry
    if (config_class := SerializableConfig.registry.get(target)) is None:
        require(bool(resolve_external_class(target)), "A step in the model", target, "a known one")
        return {TARGET_KEY: target, **entry}
    field_names = config_class.get_field_names()
    arguments = {field_names.get(key, key): value for key, value in entry.items()}
    return {TARGET_KEY: f"renalkit.workflow.{config_class.__name__}", **arguments}
