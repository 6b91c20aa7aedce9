"""Simulation as a source of a cascade's training samples."""

from contextlib import suppress
from functools import partial
from pathlib import Path

import ignite.distributed as idist
import numpy as np

from renalkit.cascade.config import CascadeConfig, StageConfig
from renalkit.cascade.training_samples import extract_stage_samples, to_training_item
from renalkit.cohort.anatomies import compute_anatomy_digest, load_cached_anatomy, load_case_anatomy
from renalkit.cohort.data_list import Case, read_data_list
from renalkit.cohort.folds import select_training_cases
from renalkit.cohort.loading import load_all
from renalkit.imaging.substructures import Part, assign_pelves
from renalkit.measure.curves import read_cases, read_curves
from renalkit.simulate.dce.training_samples import simulate_training_series
from renalkit.simulate.procedural import generate_horseshoe_anatomy, generate_procedural_anatomy
from renalkit.simulate.structural.training_samples import simulate_localiser_sample, simulate_segmenter_sample
from renalkit.transforms.base import Item, apply_transforms
from renalkit.transforms.spatial import WholeScand
from renalkit.transforms.temporal import NoContrastError
from renalkit.utils.atomic_io import compute_content_digest
from renalkit.utils.concurrency import map_in_parallel
from renalkit.utils.errors import InputError, require_between

FIRST_PROCEDURAL_SEED = 7001  # the default cohorts and the tests use other seeds
MAX_PROCEDURAL_COUNT = 200  # each takes about 35 MB


class SimulatedExamples:
    """Simulate a new subject and scan for a fraction of the training samples: CT or MRI, or else DCE-MRI.

    Args:
        share: The fraction of samples that are simulated, from 0 to 1.
        anatomy: A data list of labelled CTs or label maps to simulate from, or None. Held-out subjects are excluded.
        cases: The labelled cohort, which determines the held-out subjects. If empty, `anatomy` itself is split.
        fold: The zero-based fold that is held out, or None.
        folds: The number of folds.
        procedural_count: The number of procedural anatomies to add.
        cache_dir: The directory in which the prepared anatomies are cached, or None.
        recipe: The cascade's config. Required for DCE-MRI.
        fill_mm: For DCE-MRI, the radius of the morphological closing of the localiser's target.
        curves: For DCE-MRI, a table of measured curves that some series follow, or None.
        horseshoe_count: The number of horseshoe kidneys to add, up to `procedural_count`.
    """

    def __init__(
        self,
        share: float,
        anatomy: Path | None,
        cases: list[Case],
        fold: int | None,
        folds: int,
        procedural_count: int = 3,
        cache_dir: Path | None = None,
        recipe: CascadeConfig | None = None,
        fill_mm: float = 0,
        curves: Path | None = None,
        horseshoe_count: int = 0,
    ) -> None:
        require_between("simulated_share", share, 0, 1)
        require_between("procedural_count", procedural_count, int(not anatomy), MAX_PROCEDURAL_COUNT, is_integer=True)
        self.share, self._recipe, self._fill_mm = share, recipe, fill_mm
        anatomy_cases = read_data_list(anatomy) if anatomy and share else []
        cohort = cases or anatomy_cases
        training_subjects = {case.subject.casefold() for case in cohort and select_training_cases(cohort, fold, folds)}
        held_out_subjects = {case.subject.casefold() for case in cohort} - training_subjects
        self.cases = [case for case in anatomy_cases if case.subject.casefold() not in held_out_subjects]
        load_anatomy = partial(load_cached_anatomy, Path(cache_dir)) if cache_dir else load_case_anatomy
        with idist.one_rank_first():
            self._anatomies = load_all(self.cases, load_anatomy, "preparing anatomy") if self.cases else []
        seeds = range(FIRST_PROCEDURAL_SEED, FIRST_PROCEDURAL_SEED + procedural_count) if share else []
        self._anatomies += map_in_parallel(generate_procedural_anatomy, seeds)
        self._anatomies += map_in_parallel(generate_horseshoe_anatomy, seeds[:horseshoe_count])
        self._curves = [read_curves(row, curves.parent) for row in read_cases(curves)] if curves else []
        self.digest = compute_content_digest([curves] if curves else [], list(map(compute_anatomy_digest, self.cases)))

    def __call__(self, stage_name: str, stage: StageConfig, random: np.random.Generator) -> Item:
        """Return a simulated sample, to which the transforms `stage.before` have been applied."""
        is_localiser = isinstance(stage.view, WholeScand)
        if not stage.takes_series:
            if self._recipe and Part.CYST not in self._recipe.parts:
                raise InputError("Simulated CT and MRI need the abdomen model's classes. Give --simulated_share 0.")
            simulate_sample = simulate_localiser_sample if is_localiser else simulate_segmenter_sample
            item = simulate_sample(self._anatomies, stage.view, random)  # type: ignore[arg-type]
            label = item["label"].replace_voxels(self._merge_classes(item["label"].voxels, is_localiser))
            return apply_transforms(stage.before, item | {"label": label})
        assert self._recipe is not None
        while True:  # A thin rim may be absent from a label at low resolution.
            case, side = simulate_training_series(self._anatomies, self._curves, is_localiser, random)
            label = case.label if is_localiser else case.label.replace_voxels(side * (case.label.voxels == side))
            fill_mm = self._fill_mm * is_localiser
            if is_localiser and Part.PELVIS in self._recipe.parts:
                label = label.replace_voxels(assign_pelves(label, case.parts.voxels))
            classes = () if is_localiser else self._recipe.parts
            with suppress(NoContrastError):  # Other bolus settings detect the arrival anew, in a crop with no aorta.
                for sample in extract_stage_samples(stage, case.series, label, fill_mm, 1, case.parts, classes):
                    return to_training_item(sample, is_ct=False)

    def _merge_classes(self, fractions: np.ndarray, is_localiser: bool) -> np.ndarray:
        """Reduce the simulated classes to those of a cascade without `organs` or `lesions`."""
        if is_localiser:
            return fractions if self._recipe and self._recipe.organs else fractions[:2]
        parenchyma, cyst, _, mass, wall = fractions
        return fractions if self._recipe and self._recipe.lesions else np.stack([parenchyma + mass, cyst + wall])
