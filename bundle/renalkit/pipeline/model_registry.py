"""Model loading with an LRU cache, and selection of the bundled model for a scan."""

import os
import pkgutil
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

from renalkit.imaging.image import Image
from renalkit.model_io.serialization import read_model_file
from renalkit.pipeline.model_base import Model
from renalkit.utils.atomic_io import PathLike, compute_content_digest
from renalkit.utils.bundle_paths import BUNDLED_MODELS, get_bundled_model_path
from renalkit.utils.errors import InputError, translate_read_errors

# Import path of the class for each model type. A class is imported when a file of that type is first read.
MODEL_TYPES = {
    "cascade": "renalkit.pipeline.cascade_model:CascadeModel",
    "forest": "renalkit.pipeline.forest_model:ForestModel",
}
# The bundled models that segment, in order of preference. The other bundled model only localises.
SEGMENTER_NAMES = ("abdomen", "forest", "cascade")
MODEL_CACHE_SIZE = 6  # Heuristic.
MODEL_DIGEST_LENGTH = 16  # In hexadecimal characters.
ModelSource = PathLike | Model


def open_model(model: ModelSource, localiser: ModelSource | None = None, root: PathLike | None = None) -> Model:
    """Load a model, and attach a localiser if it needs one.

    Args:
        model: Model file, MLflow runs:/ or models:/ URI, name of a bundled model, or loaded `Model`.
        localiser: Model that locates the kidneys for a forest, in any of the same forms.
        root: Root directory of the bundle in which model names are resolved.
    """
    loaded_model = model if isinstance(model, Model) else _load_model(model, root)
    if not loaded_model.needs_localiser:
        if localiser is not None:
            raise InputError(f"{loaded_model.card.file}: this model does not use a localiser. Omit the localiser.")
        return loaded_model
    if localiser is None and loaded_model.localiser:
        return loaded_model
    localiser = resolve_model_name(localiser, "localiser" if loaded_model.card.scan_kind == "ct" else "abdomen")
    return replace(loaded_model, localiser=partial(open_model, localiser, root=root))


def open_default_model(scan: Image) -> Model:
    """Load the bundled model for `scan`. For a single volume, its `locate` finds the kidneys in any CT or MRI."""
    return open_model(select_default_model(scan.frames))


def resolve_model_name(model: ModelSource | None, default_name: str) -> ModelSource:
    """Return `default_name` if `model` is None or the string "shipped", and otherwise `model`."""
    return default_name if model is None or (not isinstance(model, Model) and str(model) == "shipped") else model


def select_default_model(frame_count: int, localiser: ModelSource | None = None) -> str:
    """Return the name of the bundled model for a scan with `frame_count` frames.

    For a single frame, a `localiser` selects the forest, which is the only model that uses one.
    """
    if frame_count > 1:
        return "cascade"
    return "abdomen" if localiser is None else "forest"


def compute_bundled_digests(localiser: ModelSource | None = None) -> list[str | None]:
    """Return the digest of every model file that a run without a chosen model can use.

    No model is loaded unless `localiser` is given.
    """
    digests = [compute_content_digest([get_bundled_model_path(name)])[:MODEL_DIGEST_LENGTH] for name in BUNDLED_MODELS]
    localised_digests = open_model(select_default_model(1, localiser), localiser).digests if localiser else ()
    return [*digests, *localised_digests]


def _load_model(model: PathLike, root: PathLike | None) -> Model:
    name, path = os.fspath(model), Path(model)
    if name.startswith(("runs:/", "models:/")):
        from renalkit.model_io.mlflow_flavor import download_model

        path = download_model(name)
    elif name in BUNDLED_MODELS and not path.is_file():
        path = get_bundled_model_path(name, root)
    if not path.is_file():
        raise InputError(f"{path}: no such model file. Check the path, or name one of abdomen, forest and cascade.")
    return _read_model_cached(path.absolute(), path.stat().st_mtime_ns)


@lru_cache(maxsize=MODEL_CACHE_SIZE)
def _read_model_cached(path: Path, modified_ns: int) -> Model:
    """Read the model at `path`. `modified_ns` is part of the cache key, so a modified file is read again."""
    with translate_read_errors(path, "a renalkit model"):
        model_file = read_model_file(path)
        if model_file.kind not in MODEL_TYPES:
            raise InputError(f"{path}: unsupported model type {model_file.kind!r}. Upgrade renalkit.")
        return pkgutil.resolve_name(MODEL_TYPES[model_file.kind]).from_file(model_file)
