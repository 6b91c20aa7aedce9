"""Model file reading and writing: a JSON header and named arrays in a safetensors, torch or ONNX container."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import safetensors.numpy

from renalkit.model_io.migrations import migrate_format_1
from renalkit.model_io.onnx_network import Network, create_inference_session
from renalkit.model_io.torch_checkpoint import read_checkpoint
from renalkit.utils.atomic_io import compute_content_digest, write_file_atomically
from renalkit.utils.errors import InputError, check_format
from renalkit.version import __version__

FORMAT_VERSION = 2
HEADER_KEY = "renalkit"
GRAPH_SUFFIX = ":graph"  # Follows a network's name, in the name of the array that holds its ONNX graph.
CHECKSUM_KEY = "sha256"
BLANK_CHECKSUM = "?" * 64  # As long as a hexadecimal SHA-256 digest.
DIGEST_LENGTH = 16
ZERO_RUN_BYTES = 16 * 1024  # No trained network has this many consecutive zeros, but an interrupted copy does.
NETWORK_NAMES = ("localiser", "segmenter", "refiner")
ScanKind = Literal["ct", "mri", "volume", "dce"]  # "volume" is a single CT or MRI volume.


@dataclass(frozen=True)
class ModelCard:
    """Descriptive metadata of a model."""

    method: str  # Shown in reports.
    scan_kind: ScanKind
    volume_of: str = "whole_kidney"  # Or "parenchyma".
    trained_on: str = "patients"  # Or "simulation", or "patients and simulation".
    trained_with_version: str = __version__
    training_digests: tuple[str, ...] = ()  # Lets evaluation detect the scans that the model was trained on.
    configs: tuple[str, ...] = ()  # The config files for further training, which `overlay` overrides.
    overlay: dict[str, Any] = field(default_factory=dict)
    path: Path | None = None
    digest: str | None = None

    @property
    def file(self) -> str | None:
        return self.path and self.path.name  # type: ignore[return-value]


@dataclass(frozen=True, eq=False)
class ModelFile:
    """The contents of a model file.

    `kind` selects the `Model` class that interprets the other fields. `recipe` contains every setting that affects a
    mask.
    """

    kind: str
    card: ModelCard
    recipe: Any
    networks: dict[str, Network] = field(default_factory=dict)
    arrays: dict[str, np.ndarray] = field(default_factory=dict)


def read_model_file(path: Path) -> ModelFile:
    """Read and verify a model file, migrating format 1 to the current format."""
    header, arrays = _read_header_and_arrays(path)
    if header["format_version"] == 1:
        header, arrays = migrate_format_1(header, arrays)
    check_format(path, header["format_version"], FORMAT_VERSION)
    networks = {}
    for name, architecture in header["networks"].items():
        weights = {key.removeprefix(f"{name}."): arrays.pop(key) for key in list(arrays) if key.startswith(f"{name}.")}
        # The shipped networks' kernels may be stored in half precision.
        weights |= {key: weight.astype(np.float32) for key, weight in weights.items() if weight.dtype == np.float16}
        networks[name] = Network(bytes(arrays.pop(name + GRAPH_SUFFIX, b"")), weights, architecture)
    card = replace(ModelCard(**header["card"]), path=path, digest=compute_content_digest([path])[:DIGEST_LENGTH])
    return ModelFile(header["kind"], card, header["recipe"], networks, arrays)


def write_model_file(path: Path, content: ModelFile) -> None:
    """Write `content` atomically, in the container that the suffix of `path` selects.

    A .pt file is also a checkpoint for MONAI's tools. An .onnx file contains only the localiser. Any other suffix
    selects safetensors.
    """
    header = {
        "format_version": FORMAT_VERSION,
        "kind": content.kind,
        "card": asdict(replace(content.card, path=None, digest=None)),
        "recipe": content.recipe,
        "networks": {name: network.architecture for name, network in content.networks.items()},
    }
    arrays = dict(content.arrays)
    for name, network in content.networks.items():
        arrays |= {f"{name}.{key}": weight for key, weight in network.weights.items()}
        arrays[name + GRAPH_SUFFIX] = np.frombuffer(network.graph, np.uint8)
    with write_file_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        if path.suffix == ".pt":
            import torch

            tensors = {key: torch.tensor(array) for key, array in arrays.items()}
            # `monai.bundle.load` reads weights only at the top level, and `ckpt_export` only under a key. Both entries
            # reference the same tensors, so they are stored once.
            weights = {key: tensor for key, tensor in tensors.items() if not key.endswith(GRAPH_SUFFIX)}
            torch.save({**tensors, "model": weights, HEADER_KEY: json.dumps(header)}, file)
        elif path.suffix == ".onnx":
            # The header is part of the graph, so the checksum is computed with its own field blank.
            header[CHECKSUM_KEY] = BLANK_CHECKSUM
            graph = _build_standalone_graph(content.networks["localiser"], json.dumps(header))
            file.write(graph.replace(BLANK_CHECKSUM.encode(), compute_checksum(_to_graph_arrays(graph)).encode()))
        else:
            # Safetensors ignores strides, and a checkpoint's kernels may be in channels-last order.
            arrays = {key: np.asarray(array, order="C") for key, array in arrays.items()}
            header[CHECKSUM_KEY] = compute_checksum(arrays)
            file.write(safetensors.numpy.save(arrays, {HEADER_KEY: json.dumps(header)}))


def compute_checksum(arrays: Mapping[str, np.ndarray]) -> str:
    """Return the SHA-256 of the arrays' names and contents."""
    digest = hashlib.sha256()
    for name in sorted(arrays):
        digest.update(name.encode())
        digest.update(arrays[name].tobytes())
    return digest.hexdigest()


def _read_header_and_arrays(path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    with path.open("rb") as file:
        prefix = file.read(9)
    # torch saves a zip archive, whose members already have checksums.
    if prefix.startswith(b"PK") and not prefix.endswith(b"{"):
        content = read_checkpoint(path)
        arrays = content.pop("model") | {key: array for key, array in content.items() if key.endswith(GRAPH_SUFFIX)}
        return json.loads(content[HEADER_KEY]) if HEADER_KEY in content else content, arrays
    if prefix.endswith(b"{"):  # Safetensors starts with its header's length and then its JSON.
        with safetensors.safe_open(path, "numpy") as file:
            header, arrays = json.loads(file.metadata()[HEADER_KEY]), safetensors.numpy.load_file(path)
    else:
        graph = path.read_bytes()
        metadata = create_inference_session(graph, {}, optimised=False).get_modelmeta().custom_metadata_map
        header = json.loads(metadata[HEADER_KEY])
        checksum = header.get(CHECKSUM_KEY, BLANK_CHECKSUM)
        arrays = _to_graph_arrays(graph.replace(checksum.encode(), BLANK_CHECKSUM.encode()))
    _verify_integrity(path, header, arrays)
    return header, arrays


def _to_graph_arrays(graph: bytes) -> dict[str, np.ndarray]:
    return {"localiser" + GRAPH_SUFFIX: np.frombuffer(graph, np.uint8)}


def _verify_integrity(path: Path, header: dict[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    """Raise InputError if the file is corrupted.

    Files of release 0.2.0 and earlier have no checksum, so only zero-filled blocks are detected in them.
    """
    checksum = header.get(CHECKSUM_KEY)
    # A forest's arrays can contain long runs of zeros, so only those of its networks are searched.
    network_arrays = (array for name, array in arrays.items() if name.startswith(NETWORK_NAMES))
    if checksum is not None and checksum != compute_checksum(arrays):
        cause = "its weights do not match its checksum"
    elif checksum is None and any(bytes(ZERO_RUN_BYTES) in array.tobytes() for array in network_arrays):
        cause = f"its weights contain {ZERO_RUN_BYTES // 1024} KB or more of consecutive zeros"
    else:
        return
    raise InputError(f"{path}: the model file is corrupted: {cause}. Copy or download it again.")


def _build_standalone_graph(network: Network, header: str) -> bytes:
    """Return the serialized ONNX model of `network`, with its weights embedded and `header` in its metadata."""
    import onnx

    onnx_model = onnx.load_from_string(network.graph)
    for initializer in onnx_model.graph.initializer:
        if initializer.external_data:
            weight = network.weights[initializer.external_data[0].value]
            initializer.CopyFrom(onnx.numpy_helper.from_array(weight, initializer.name))
    onnx.helper.set_model_props(onnx_model, {HEADER_KEY: header})
    return onnx_model.SerializeToString()
