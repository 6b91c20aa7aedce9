"""Abstract model interface that every front end uses."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np

from renalkit.imaging.image import Image
from renalkit.imaging.modality import is_hounsfield
from renalkit.imaging.substructures import Part
from renalkit.model_io.onnx_network import Network
from renalkit.model_io.serialization import ModelCard, ModelFile
from renalkit.pipeline.guidance import Guidance
from renalkit.pipeline.segmentation import Segmentation
from renalkit.transforms.serialization import deserialize_config, serialize_config
from renalkit.utils.errors import InputError

Runner = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True, eq=False)
class Model(ABC):
    """Base class of segmentation models.

    `card.scan_kind` specifies the accepted scan type. To add a model type, subclass this class and register it in
    `model_registry.MODEL_TYPES`.
    """

    kind: ClassVar[str]
    card: ModelCard
    recipe: Any
    networks: Mapping[str, Network] = field(default_factory=dict)
    arrays: Mapping[str, np.ndarray] = field(default_factory=dict)
    # Callables, keyed by network name, that override the network's ONNX graph, such as a module on a GPU.
    runners: Mapping[str, Runner] = field(default_factory=dict)
    # Factory that opens the localiser model. Used only if `needs_localiser` is true.
    localiser: Callable[[], "Model"] | None = None
    needs_localiser: ClassVar[bool] = False

    @classmethod
    def from_file(cls, model_file: ModelFile) -> Self:
        return cls(model_file.card, deserialize_config(model_file.recipe), model_file.networks, model_file.arrays)

    def to_file(self) -> ModelFile:
        return ModelFile(self.kind, self.card, serialize_config(self.recipe), dict(self.networks), dict(self.arrays))

    @property
    def takes_outlines(self) -> bool:
        return False

    @property
    def parts(self) -> tuple[Part, ...]:
        """Return the substructures that the model labels within a kidney."""
        return ()

    @property
    def digests(self) -> tuple[str | None, ...]:
        """Return the digest of every model file that the results depend on, including the localiser's."""
        return (self.card.digest, *(self.localiser().digests if self.localiser else ()))

    def accepts_scan(self, scan: Image) -> bool:
        """Return whether `scan` is of the kind that `card.scan_kind` names."""
        if scan.frames > 1:
            return self.card.scan_kind == "dce"
        return self.card.scan_kind in ("volume", "ct" if is_hounsfield(scan) else "mri")

    @abstractmethod
    def segment(self, scan: Image, guidance: Guidance | None = None) -> Segmentation:
        """Segment the kidneys in `scan`. If `guidance` is not None, segment only the outlined kidneys."""

    def locate(self, scan: Image) -> dict[int, Image]:
        """Return a coarse probability map for each detected kidney, keyed by side."""
        raise InputError(f"{self.card.file}: this model is no localiser. Give a ct_localiser.onnx, or leave it out.")

    def get_runner(self, name: str) -> Runner:
        return self.runners.get(name) or self.networks[name]
