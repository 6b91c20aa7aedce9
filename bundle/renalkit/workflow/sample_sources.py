"""Labelled scans as a source of a cascade's training samples."""

from functools import partial
from pathlib import Path

import ignite.distributed as idist
import numpy as np
import safetensors.numpy

from renalkit.cascade.config import CascadeConfig
from renalkit.cascade.training_samples import extract_stage_samples, to_training_item
from renalkit.cohort.data_list import Case
from renalkit.cohort.folds import select_training_cases, split_validation
from renalkit.cohort.loading import (
    load_all,
    load_case_label,
    load_case_organs,
    load_case_parts,
    load_case_scan,
    read_organ_names,
)
from renalkit.imaging.modality import attach_modality, is_ct
from renalkit.imaging.substructures import ORGANS, Organ, Part, assign_pelves
from renalkit.pipeline.model_base import Model
from renalkit.pipeline.series_alignment import align_series
from renalkit.transforms.base import Item
from renalkit.transforms.serialization import serialize_config
from renalkit.utils.atomic_io import compute_content_digest, write_file_atomically
from renalkit.version import __version__
from renalkit.workflow.datasets import SampleReaders


class ExampleCache:
    """Validate every training case, and cache each stage's samples on disk under a digest of all their inputs.

    A part is learned from the cases that have a `parts` label, provided that at least one of those labels marks it.

    Args:
        cases: The whole cohort.
        recipe: The cascade's config.
        folder: The cache directory.
        fold: The zero-based fold to exclude, or None.
        folds: The number of folds.
        validation_share: The fraction of subjects held out for validation.
        fill_mm: The radius of the morphological closing of the localiser's target, in mm. 0 disables it.
        room: The margin cached around each box, as a fraction of its longest side.
        earlier: The model being fine-tuned, if any.
    """

    def __init__(
        self,
        cases: list[Case],
        recipe: CascadeConfig,
        folder: Path,
        fold: int | None,
        folds: int,
        validation_share: float,
        fill_mm: float = 0.0,
        room: float = 0.25,
        earlier: Model | None = None,
    ) -> None:
        self.recipe, self.fill_mm, self.earlier = recipe, fill_mm, earlier
        self._directory, self._margin = Path(folder), room
        self.cases = select_training_cases(cases, fold, folds)
        self.training_cases, self.validation_cases = split_validation(self.cases, validation_share)
        with idist.one_rank_first():
            files = load_all(self.cases, self._cache_case, "checking and caching")
        self._files = {case.name: case_files for case, case_files in zip(self.cases, files, strict=True)}
        metadata = [_read_metadata(case_files["localiser"]) for case_files in files]
        self.scan_kinds = {entry["scan_kind"] for entry in metadata}
        self.labelled_parts = {Part(int(value)) for entry in metadata for value in entry["parts"].split()}

    def list_samples(self, stage: str, held_out: bool) -> SampleReaders:
        readers: SampleReaders = {}
        for case_index, case in enumerate(self.validation_cases if held_out else self.training_cases):
            path = self._files[case.name][stage]
            metadata = _read_metadata(path)
            groups = self._group_parts(case) if stage == "segmenter" else self._group_organs(metadata["organs"])
            for index in range(int(metadata["count"])):
                readers[f"{path.name} {index} {case_index}"] = partial(_read_sample, path, index, groups)
        return readers

    def _group_parts(self, case: Case) -> Item:
        """Group each unlabelled part with the class that the label of `case` includes it in."""
        parts, groups = self.recipe.parts, np.arange(1 + len(self.recipe.parts))
        for index, part in enumerate(parts, 1):
            if part == Part.CYST_WALL:
                groups[index] = groups[1 + parts.index(Part.CYST)]
            elif not (case.parts and part in self.labelled_parts):
                groups[index] = 0 if part == Part.PELVIS else 1
        is_labelled = np.array([True, *(part in self.labelled_parts for part in parts)])
        return {"class_groups": groups, "is_class_labelled": is_labelled}

    def _group_organs(self, labelled_values: str) -> Item:
        """Group each organ that is not among a case's `labelled_values` with the class that includes it."""
        organs = ORGANS * self.recipe.organs
        groups = np.array([0, 1, 2, *((2 + organ) * (str(organ.value) in labelled_values.split()) for organ in organs)])
        if organs and not groups[2 + Organ.LIVER_CYST]:
            groups[2 + Organ.LIVER_CYST] = groups[2 + Organ.LIVER]
        return {"class_groups": groups, "is_class_labelled": groups == np.arange(len(groups))}

    def _cache_case(self, case: Case) -> dict[str, Path]:
        """Write the samples of `case` unless they are already cached, and return each stage's file."""
        paths, stages = [*case.list_image_files(), *case.list_label_files()], self.recipe.stages
        classes = self.recipe.parts, self.recipe.organs, read_organ_names(case)
        settings = case.options, self.fill_mm, self._margin, classes, __version__
        digest = compute_content_digest([path for path in paths if path.exists()], settings)
        digests = {name: compute_content_digest([], digest, serialize_config(stages[name]))[:24] for name in stages}
        files = {name: self._directory / f"{name}_{digests[name]}.safetensors" for name in stages}
        if all(path.is_file() for path in files.values()):
            return files
        scan = attach_modality(load_case_scan(case, "dce" if self.recipe.localiser.takes_series else "volume"))
        label = load_case_label(case, scan)
        scan, parts = align_series(scan, label), load_case_parts(case, label)
        metadata = {"scan_kind": "dce" if scan.frames > 1 else "ct" if is_ct(scan) else "mri"}
        metadata["parts"] = " ".join(map(str, np.unique(parts.voxels[parts.voxels > 0])))
        organs = load_case_organs(case, label)
        metadata["organs"] = " ".join(map(str, np.unique(organs.voxels[organs.voxels > 0])))
        extent = label.replace_voxels(assign_pelves(label, parts.voxels)) if Part.PELVIS in self.recipe.parts else label
        targets = {
            "localiser": (extent, self.fill_mm, self._margin, organs, ORGANS * self.recipe.organs),
            "segmenter": (label, 0.0, self._margin, parts, self.recipe.parts),
        }
        for name, stage in stages.items():
            samples = extract_stage_samples(stage, scan, *targets[name])
            arrays = {f"{index}.{key}": sample[key] for index, sample in enumerate(samples) for key in sample}
            with write_file_atomically(files[name]) as temporary_path:
                temporary_path.write_bytes(safetensors.numpy.save(arrays, metadata | {"count": str(len(samples))}))
        return files


def _read_metadata(path: Path) -> dict[str, str]:
    with safetensors.safe_open(path, "numpy") as file:
        return file.metadata()


def _read_sample(path: Path, index: int, entries: Item) -> Item:
    with safetensors.safe_open(path, "numpy") as file:
        names = [name for name in file.keys() if name.startswith(f"{index}.")]  # noqa: SIM118 (not a dict)
        arrays = {name.partition(".")[2]: file.get_tensor(name) for name in names}
        return to_training_item(arrays, is_ct=file.metadata()["scan_kind"] == "ct") | entries
