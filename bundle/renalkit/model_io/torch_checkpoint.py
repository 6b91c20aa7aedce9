"""Read a `torch.save` checkpoint as numpy arrays. Importing torch would take longer than the segmentation."""

import io
import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np

# The numpy dtype of each class torch.<name>Storage. numpy lacks bfloat16, which is the upper 16 bits of a float32.
INTEGER_DTYPES = {"Bool": "?", "Byte": "u1", "Char": "i1", "Short": "<i2", "Int": "<i4", "Long": "<i8"}
FLOAT_DTYPES = {"Half": "<f2", "Float": "<f4", "Double": "<f8", "ComplexFloat": "<c8", "ComplexDouble": "<c16"}
DTYPES = INTEGER_DTYPES | FLOAT_DTYPES | {"BFloat16": "bfloat16"}


def read_checkpoint(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        return _Unpickler(archive).load()


class _Unpickler(pickle.Unpickler):
    """An unpickler restricted to tensors and plain values, so that a file cannot execute code."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive, self._root_directory = archive, archive.namelist()[0].partition("/")[0]
        super().__init__(io.BytesIO(archive.read(f"{self._root_directory}/data.pkl")))

    def find_class(self, module: str, name: str) -> Any:
        allowed_globals = {"torch._utils._rebuild_tensor_v2": _rebuild_array, "collections.OrderedDict": OrderedDict}
        allowed_globals |= {f"torch.{prefix}Storage": dtype for prefix, dtype in DTYPES.items()}
        if f"{module}.{name}" not in allowed_globals:
            raise ValueError("it is not a file of tensors and plain values")
        return allowed_globals[f"{module}.{name}"]

    def persistent_load(self, persistent_id: Any) -> np.ndarray:
        _, dtype, key, *_ = persistent_id
        data = self._archive.read(f"{self._root_directory}/data/{key}")  # zipfile verifies each member's CRC.
        if dtype == "bfloat16":
            return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
        return np.frombuffer(data, dtype)


def _rebuild_array(storage: np.ndarray, offset: int, shape: list[int], strides: list[int], *_: Any) -> np.ndarray:
    """Return a view of `storage`, replacing torch's `_rebuild_tensor_v2`. `offset` and `strides` are in elements."""
    byte_strides = [storage.itemsize * stride for stride in strides]
    return np.ndarray(shape, storage.dtype, storage, offset * storage.itemsize, byte_strides)
