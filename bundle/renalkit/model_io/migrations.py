"""In-memory migration of a model file from format 1 to format 2. The numeric values are constants of release 0.1.0."""

from typing import Any

import numpy as np

# Format 2 name of each renamed format 1 transform. Any other name gains the suffix "d".
RENAMED_TRANSFORMS = {"SingleFrame": "ScaleScand", "KidneyBox": "CropToKidneyd", "Standardise": "ScaleChannelsd"}
CASCADE_EVIDENCE = {
    "located_share": [0.1, 0.7],
    "edge_support": [0.05, 0.3],
    "enhancement": [0.03, 0.2],
    "jitter": [5, 0.4],
}
FOREST_EVIDENCE = {
    "consensus": [-0.5, 0.88],
    "outline_dice": [-1, 0.65],
    "edge_support": [0.05, 0.3],
    "walled_in": [0.35, 0.15],
    "stops_short": [5, 0],
    "located_dice": [-0.15, 0.82],
    "outline_located": [-0.9, 0.3],
}
# Contact with this fraction of a crop face means truncation. A kidney always touches a tight crop, such as the paper's.
PADDED_CONTACT_FRACTION = 0.01
TIGHT_CONTACT_FRACTION = 0.1
MAX_TIGHT_CROP_MARGIN = 0.03
# Format 1 did not record the random transforms, so further training uses the weakest augmentation.
AUGMENTATIONS: list[dict[str, Any]] = [
    {"_target_": "RandPatientAffined", "rotation_deg": 15, "stretch": 0.1},
    {"_target_": "RandBoxd"},
]

Arrays = dict[str, np.ndarray]


def migrate_format_1(header: dict[str, Any], arrays: Arrays) -> tuple[dict[str, Any], Arrays]:
    """Return the format 2 header and arrays for those of a format 1 file."""
    networks: dict[str, Any]
    if "recipes" in header:
        model_kind, config, card = "cascade", *_migrate_cascade(header["recipes"])
        target = {"_target_": "renalkit.cascade.unet.UNet"}
        networks = {name: target | settings for name, settings in header["networks"].items()}
        card["overlay"] |= {f"{name}_network": architecture for name, architecture in networks.items()}
    elif "view" in header["recipe"]:
        model_kind, config, card = "cascade", *_migrate_cascade({"localiser": header["recipe"]})
        networks = {"localiser": None}
    else:
        model_kind, config = "forest", _migrate_forest(header["recipe"])
        card = {"scan_kind": "ct", "configs": ["train_forest.yaml"], "overlay": {"keep_trees": True, "refine": False}}
        networks = {"refiner": None} if "refiner" in arrays else {}
        arrays = {"refiner:graph" if name == "refiner" else name: array for name, array in arrays.items()}
    card |= {"method": model_kind, **header["about"]}
    return {"format_version": 2, "kind": model_kind, "card": card, "recipe": config, "networks": networks}, arrays


def _migrate_transform(serialized: dict[str, Any]) -> dict[str, Any]:
    return {"_target_": RENAMED_TRANSFORMS.get(serialized["name"], serialized["name"] + "d"), **serialized["settings"]}


def _migrate_cascade(stages: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the format 2 config and model card fields for the `stages` of a format 1 cascade."""
    config: dict[str, Any] = {"_target_": "CascadeRecipe", "evidence": CASCADE_EVIDENCE}
    overlay: dict[str, Any] = {}
    for name, stage in stages.items():
        channels, view = _migrate_transform(stage["channels"]), _migrate_transform(stage["view"])
        scaling = [] if stage["scaling"]["name"] == "KeepScale" else [_migrate_transform(stage["scaling"])]
        config[name] = {"_target_": "StageRecipe", "before": [channels], "view": view, "after": scaling}
        overlay[f"{name}_transforms"] = [channels, *map(dict, AUGMENTATIONS), view, *scaling]
    fraction = PADDED_CONTACT_FRACTION if view.get("margin", 0) > MAX_TIGHT_CROP_MARGIN else TIGHT_CONTACT_FRACTION
    config["search"] = overlay["search"] = {"_target_": "BoxSearch", "contact_share": fraction}
    if channels["_target_"] != "ScaleScand":
        return config, {"scan_kind": "dce", "configs": ["train.yaml"], "overlay": overlay}
    scan_kind = "ct" if channels["window_hu"] else "volume"
    return config, {"scan_kind": scan_kind, "configs": ["train.yaml", "volumes.yaml"], "overlay": overlay}


def _migrate_forest(serialized: dict[str, Any]) -> dict[str, Any]:
    framing, is_anchored = _migrate_transform(serialized["framing"]), serialized["anchor_to_outline"]
    return {
        "_target_": "ForestRecipe",
        "intensity": [{"_target_": "ScaleScand", "window_hu": framing.pop("window_hu")}],
        "framing": framing,
        "channels": [_migrate_transform(transform) for transform in serialized["channel_steps"]],
        "stages": [{"_target_": "Stage", **stage["settings"]} for stage in serialized["stages"]],
        "context": {"_target_": "AutoContext", "mm_per_hu": 0.5},
        "anchoring": {"_target_": "Anchoring"} if is_anchored else None,
        "evidence": FOREST_EVIDENCE,
        "least_confidence": 0.3 if is_anchored else 0,
    }
