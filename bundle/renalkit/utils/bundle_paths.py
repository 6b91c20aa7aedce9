"""Paths of the bundled configs and models."""

import shutil
from pathlib import Path

from renalkit.utils.atomic_io import PathLike, write_directory_atomically
from renalkit.utils.errors import InputError

BUNDLED_MODELS = {
    "abdomen": "abdomen.safetensors",
    "forest": "forest.safetensors",
    "cascade": "model.pt",
    "localiser": "ct_localiser.onnx",
}


def get_bundle_root() -> Path:
    """Return the directory that contains configs/ and models/: the package in a wheel, or the repository root."""
    package_directory = Path(__file__).resolve().parents[1]
    return package_directory if (package_directory / "configs").is_dir() else package_directory.parents[1]


def get_bundled_model_path(name: str, root: PathLike | None = None) -> Path:
    """Return the path of model `name` in the bundle at `root`, falling back to the package's copy.

    The fallback serves bundles that were exported before the model existed.
    """
    model_path = Path(root or get_bundle_root()) / "models" / BUNDLED_MODELS[name]
    return model_path if model_path.is_file() else get_bundle_root() / "models" / BUNDLED_MODELS[name]


def export_bundle(folder: PathLike) -> Path:
    """Write a standard MONAI bundle to the new or empty directory `folder`, and return its path.

    The exported configs use the exported models, wherever renalkit is installed.
    """
    directory = Path(folder)
    if directory.exists() and (directory.is_file() or any(directory.iterdir())):
        raise InputError(f"{directory}: it exists and is not an empty directory. Choose a new directory.")
    with write_directory_atomically(directory) as staging_directory:
        for name in ("configs", "models", "docs"):
            shutil.copytree(get_bundle_root() / name, staging_directory / name, copy_function=shutil.copyfile)
            (staging_directory / name).chmod(0o755)
        shutil.copyfile(get_bundle_root() / "LICENSE", staging_directory / "LICENSE")
    return directory
