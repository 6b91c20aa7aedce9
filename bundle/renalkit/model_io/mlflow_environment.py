"""The environment files of an MLflow model. renalkit is not on PyPI, so they include a wheel of the running code."""

import base64
import hashlib
import json
import platform
import re
import tomllib
import zipfile
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import yaml
from packaging.version import Version

from renalkit.model_io.serialization import ModelFile, read_model_file
from renalkit.utils.bundle_paths import get_bundle_root, get_bundled_model_path
from renalkit.version import __version__

PYTHON_ENV_NAME = "python_env.yaml"
CONDA_ENV_NAME = "conda.yaml"
# These take gigabytes, and inference imports them only to replay a MONAI transform.
TRAINING_PACKAGES = ("torch", "monai", "pytorch-ignite")


def write_environment(model_path: Path, output_directory: Path) -> None:
    """Write the wheel, requirements.txt, and the virtualenv and conda specifications for the model at `model_path`."""
    model = read_model_file(model_path)
    excluded_packages = () if '"MonaiStep"' in json.dumps(model.recipe) else TRAINING_PACKAGES
    requirements = [f"./{_write_wheel(model, output_directory)}", *_list_pinned_dependencies(excluded_packages)]
    (output_directory / "requirements.txt").write_text("".join(f"{line}\n" for line in requirements))
    python_version = platform.python_version()
    python_env = {"python": python_version, "build_dependencies": ["pip"], "dependencies": ["-r requirements.txt"]}
    conda_dependencies = [f"python={python_version}", "pip", {"pip": requirements}]
    conda_env = {"name": "renalkit", "channels": ["conda-forge"], "dependencies": conda_dependencies}
    (output_directory / PYTHON_ENV_NAME).write_text(yaml.safe_dump(python_env))
    (output_directory / CONDA_ENV_NAME).write_text(yaml.safe_dump(conda_env))


def _list_pinned_dependencies(excluded_packages: tuple[str, ...]) -> list[str]:
    """Return renalkit's dependencies, each pinned to its installed version if there is one."""
    if (project_path := get_bundle_root() / "pyproject.toml").is_file():
        requirements = tomllib.loads(project_path.read_text(encoding="utf-8"))["project"]["dependencies"]
    else:
        requirements = metadata.requires("renalkit")
    pins = {re.split(r"[^\w.-]", requirement)[0]: requirement for requirement in requirements}
    for name in pins:
        with suppress(metadata.PackageNotFoundError):
            # PyPI has no local versions, such as torch's +cpu.
            pins[name] = f"{name}=={metadata.version(name).partition('+')[0]}"
    return [pin for name, pin in pins.items() if name not in excluded_packages]


def _write_wheel(model: ModelFile, output_directory: Path) -> str:
    """Write a wheel of the package, with no shipped model but a forest's localiser. Return its file name."""
    package, root = Path(__file__).resolve().parents[1], get_bundle_root()
    paths = {
        path.relative_to(package.parent).as_posix(): path
        for path in sorted(package.rglob("*"))
        if path.is_file() and "__pycache__" not in path.parts and not path.is_relative_to(root / "models")
    }
    data_paths = [root / "configs" / "metadata.json", root / "LICENSE"]
    if model.kind == "forest":
        data_paths.append(get_bundled_model_path("localiser" if model.card.scan_kind == "ct" else "abdomen"))
    paths |= {f"renalkit/{path.relative_to(root).as_posix()}": path for path in data_paths}
    paths |= {path.name: path for path in package.parent.glob("renalkit_disable_telemetry.pth")}
    files = {name: path.read_bytes() for name, path in paths.items()}
    version = Version(__version__)  # A wheel's name needs the normalised form, such as 0.3.0.dev0.
    dist_info = f"renalkit-{version}.dist-info"
    files[f"{dist_info}/METADATA"] = f"Metadata-Version: 2.1\nName: renalkit\nVersion: {version}\n".encode()
    files[f"{dist_info}/WHEEL"] = b"Wheel-Version: 1.0\nGenerator: renalkit\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    record = "".join(f"{name},sha256={_encode_digest(content)},{len(content)}\n" for name, content in files.items())
    files[f"{dist_info}/RECORD"] = f"{record}{dist_info}/RECORD,,\n".encode()
    # MLflow reuses an environment whose requirements have the same text, so the build tag identifies the content.
    wheel_name = f"renalkit-{version}-0{hashlib.sha256(record.encode()).hexdigest()[:12]}-py3-none-any.whl"
    with zipfile.ZipFile(output_directory / wheel_name, "w") as wheel:
        for name, content in files.items():
            wheel.writestr(name, content)
    return wheel_name


def _encode_digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
