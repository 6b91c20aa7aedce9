"""The model card and the output path of a trained model."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from renalkit.cohort.data_list import Case
from renalkit.cohort.loading import compute_scan_digest
from renalkit.model_io.serialization import ModelCard, write_model_file
from renalkit.pipeline.model_base import Model
from renalkit.pipeline.segmentation import require_volume_of
from renalkit.utils.bundle_paths import get_bundle_root
from renalkit.utils.errors import InputError, require
from renalkit.utils.output_manifest import OutputManifest
from renalkit.workflow.tracking import Tracker


@dataclass(frozen=True)
class ModelOutput:
    """The destination and metadata of a trained model.

    Attributes:
        output_dir: The directory to write the model to.
        name: The model's file name.
        method: The method name recorded in the model card.
        config: The file name of the config that can continue training the model.
        volume_of: The structure that the labels cover: "parenchyma" or "whole_kidney".
        tracker: The MLflow tracker.
        earlier: The model that training starts from, if any.
    """

    output_dir: Path
    name: str
    method: str
    config: str
    volume_of: str
    tracker: Tracker
    earlier: Model | None = None

    def __post_init__(self) -> None:
        require_volume_of(self.volume_of)
        directory, remedy = self.path.parent.resolve(), "Choose another --output_dir."
        is_in_bundle = directory.name == "models" and (directory.parent / "configs" / "metadata.json").is_file()
        if is_in_bundle or directory == (get_bundle_root() / "models").resolve():
            raise InputError(f"{self.output_dir} holds the shipped models of a bundle. {remedy}")
        if self.earlier and (earlier_path := self.earlier.card.path) and earlier_path.resolve() == self.path.resolve():
            raise InputError(f"{earlier_path} is the model being fine-tuned, and would be overwritten. {remedy}")

    @property
    def path(self) -> Path:
        return Path(self.output_dir, self.name)

    def build_card(
        self,
        cases: list[Case],
        scan_kinds: set[str],
        overlay: dict[str, Any],
        *,
        inherit_provenance: bool,
        uses_simulation: bool = False,
    ) -> ModelCard:
        """Return the card of the trained model.

        Args:
            cases: The training cases.
            scan_kinds: The types of their scans.
            overlay: The config overrides to record in the card.
            inherit_provenance: Whether to include the training data and scan type of `earlier`.
            uses_simulation: Whether samples were also simulated during training.
        """
        sources = {"simulation" if case.simulated else "patients" for case in cases}
        digests, kinds = tuple(map(compute_scan_digest, cases)), set(scan_kinds)
        if uses_simulation:
            sources.add("simulation")
        if inherit_provenance and self.earlier:
            sources.update(self.earlier.card.trained_on.split(" and "))
            kinds.add(self.earlier.card.scan_kind)
            digests = (*self.earlier.card.training_digests, *digests)
        require(len(kinds) == 1 or "dce" not in kinds, "model", "for another kind of scan", "for the same kind")
        scan_kind: Any = kinds.pop() if len(kinds) == 1 else "volume"
        card = ModelCard(self.method, scan_kind, self.volume_of, " and ".join(sorted(sources)))
        return replace(card, training_digests=digests, configs=(self.config,), overlay=overlay)

    def save(self, model: Model) -> None:
        """Write `model` to `path` and log it. An existing model of the same name is backed up under earlier/."""
        with OutputManifest(self.path.parent).write_atomically(always_back_up=[self.name]) as temporary_directory:
            write_model_file(temporary_directory / self.name, model.to_file())
        print(f"The model is {self.path}")
        self.tracker.log_model(self.path)
