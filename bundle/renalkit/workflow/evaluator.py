"""The dataset and evaluator that run a model on whole cases."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import ignite.distributed as idist
import numpy as np
import torch
from ignite.engine import Engine, Events
from monai.engines import Evaluator
from monai.transforms import Activationsd, AsDiscreted

from renalkit.cohort.data_list import Case
from renalkit.cohort.failures import format_failure, require_no_failures
from renalkit.cohort.loading import load_case_scan
from renalkit.cohort.results import CohortResults
from renalkit.imaging.geometry import SIDE_NAMES
from renalkit.imaging.image import Image
from renalkit.imaging.io.adapters import METADATA_KEY, extract_metadata, from_tensor
from renalkit.imaging.modality import attach_modality
from renalkit.imaging.resample import resample_to_label_map
from renalkit.imaging.substructures import Organ, Part
from renalkit.transforms.base import Item, MonaiTransformSpec, apply_transforms
from renalkit.transforms.serialization import iter_nested_configs
from renalkit.utils.errors import InputError, require
from renalkit.workflow.case_transforms import get_source_scan
from renalkit.workflow.config_conversion import flatten_transforms
from renalkit.workflow.inferers import ModelInferer
from renalkit.workflow.tracking import Tracker


class CaseDataset:
    """Yield an item for every case, but load only this rank's cases that have no up-to-date entry in `results`."""

    def __init__(self, cases: list[Case], transform: Any, results: CohortResults | None = None) -> None:
        self.data, self.transform, self.results = cases, flatten_transforms(transform), results
        if results is not None:
            results.assign_directories(cases)
            # No rank may write until all ranks have listed the same directories.
            idist.barrier()

    def __len__(self) -> int:
        return len(self.data)

    def __iter__(self) -> Iterator[Item]:
        results = self.results
        for index, case in enumerate(self.data):
            if index % idist.get_world_size() != idist.get_rank() or (results is not None and results.reuse_mask(case)):
                yield {"case": case, "skipped": True}
            elif results is not None and case.mask:
                steps = [lambda item: item | {"result": results.measure(item["case"])}]
                yield apply_transforms_safely(steps, {"case": case})
            else:
                yield apply_transforms_safely(self.transform, {"case": case, "image": str(case.image)})


def apply_transforms_safely(steps: Sequence[Callable[[Item], Item]], item: Item) -> Item:
    """Apply `steps` to `item`, and store any exception under `error` so that the remaining cases still run.

    An item that has already failed or is skipped is returned unchanged.
    """
    if "error" in item or "skipped" in item:
        return item
    try:
        return apply_transforms(steps, item)
    except Exception as error:
        return {"case": item["case"], "error": format_failure(error)}


class CaseEvaluator(Evaluator):
    """Segment each case of a dataset.

    Handlers receive the current case in `state.output` and, on completion, all ranks' failures in `state.failures`.

    Args:
        device: The device to move `network` to.
        dataset: The cases.
        network: The model's networks as one torch module.
        inferer: The inferer that runs the model.
        tracker: The MLflow tracker.
        name: The name of the MLflow run.
        postprocessing: Transforms applied to `pred`. The result replaces the mask of the case's `segmentation`, on the
            grid of its `scan`.
        val_handlers: Handlers to attach to this evaluator.
    """

    def __init__(
        self,
        device: torch.device,
        dataset: CaseDataset,
        network: torch.nn.Module,
        inferer: ModelInferer,
        tracker: Tracker,
        name: str,
        postprocessing: Any = None,
        val_handlers: Sequence[Any] = (),
    ) -> None:
        super().__init__(device, dataset, decollate=False)
        require(isinstance(inferer, ModelInferer), "inferer", type(inferer).__name__, "renalkit.workflow.ModelInferer")
        for step in flatten_transforms(postprocessing):
            if isinstance(step, Activationsd | AsDiscreted) and "pred" in step.keys:
                raise InputError(f"pred holds labels already, and {type(step).__name__} would corrupt them. Remove it.")
        steps = iter_nested_configs(inferer.model.recipe)
        recorded_transform_names = {step.name for step in steps if isinstance(step, MonaiTransformSpec)}
        for transform_class in map(type, dataset.transform):
            if f"{transform_class.__module__}.{transform_class.__name__}" in recorded_transform_names:
                raise InputError(f"The model replays its own {transform_class.__name__}. Remove it from preprocessing.")
        self.network, self.inferer, self._tracker, self._run_name = network.to(device), inferer, tracker, name
        self._steps = [self._run_inference, *flatten_transforms(postprocessing), _apply_final_mask]
        self._results = dataset.results
        self._failures: list[tuple[str, str]] = []
        self.add_event_handler(Events.EPOCH_COMPLETED, self._gather_failures)
        for handler in val_handlers:
            handler.attach(self)
        self.add_event_handler(Events.ITERATION_COMPLETED, self._record_failure)

    def run(self, global_epoch: int = 1) -> None:
        self._failures = []
        run_lock = self._results.lock_run() if self._results and idist.get_rank() == 0 else nullcontext()
        with run_lock, self._tracker.start_run(self._run_name):
            super().run(global_epoch)
        require_no_failures(self.state.failures, len(self.data_loader))

    def _iteration(self, engine: Engine, item: Item) -> Item:
        # A case with an edited or external mask already has its result.
        return item if "result" in item else apply_transforms_safely(self._steps, item)

    def _run_inference(self, item: Item) -> Item:
        if METADATA_KEY not in item["image"].meta:
            # MONAI's loaders discard the modality and the frame times.
            item = item | {"scan": load_case_scan(item["case"], self.inferer.model.card.scan_kind)}
            item["image"].meta[METADATA_KEY] = extract_metadata(attach_modality(item["scan"]))
        guidance = item.get("guidance") if self.inferer.model.takes_outlines else None
        pred = self.inferer(item["image"][None], self.network, guidance)
        return item | {"segmentation": pred.meta.pop("segmentation"), "pred": pred[0]}

    def _record_failure(self) -> None:
        if "error" in self.state.output:
            self._failures.append((self.state.output["case"].name, self.state.output["error"]))

    def _gather_failures(self) -> None:
        self.state.failures = dict([entry for entries in idist.all_gather(self._failures) for entry in entries])


def _apply_final_mask(item: Item) -> Item:
    """Update the item's `segmentation` with the postprocessed `pred`, on the grid of the source scan."""
    scan, segmentation, pred = get_source_scan(item), item["segmentation"], from_tensor(item["pred"])
    if len(pred.voxels) != 1 or pred.voxels.max() > max(SIDE_NAMES):
        raise InputError("After postprocessing, pred must be one channel, with 1 right and 2 left. Correct the config.")
    mask = _resample_labels_to_scan(scan, pred.replace_voxels(pred.voxels[0]), SIDE_NAMES)
    model_mask = _resample_labels_to_scan(scan, segmentation.mask, SIDE_NAMES)
    # Slice indices are not valid on a different grid.
    outlines = segmentation.next_outlines if model_mask is segmentation.mask.voxels else {}
    parts = segmentation.parts and scan.replace_voxels(_resample_labels_to_scan(scan, segmentation.parts, Part))
    organs = segmentation.organs and scan.replace_voxels(_resample_labels_to_scan(scan, segmentation.organs, Organ))
    scan_mask = Image(model_mask, scan.affine, name=segmentation.mask.name)
    segmentation = replace(segmentation, scan=scan, mask=scan_mask, parts=parts, organs=organs, next_outlines=outlines)
    if not np.array_equal(mask, model_mask):
        segmentation = segmentation.replace_mask(mask, "Postprocessing changed the mask.")
    return item | {"segmentation": segmentation}


def _resample_labels_to_scan(scan: Image, labels: Image, label_values: Any) -> np.ndarray:
    if labels.grid.shape == scan.grid.shape and np.allclose(labels.affine, scan.affine):
        return labels.voxels.astype(np.uint8, copy=False)
    masks = {int(value): [labels.replace_voxels(labels.voxels == value)] for value in label_values}
    return resample_to_label_map(masks, scan.grid)
