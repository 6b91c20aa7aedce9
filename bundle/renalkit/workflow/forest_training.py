"""Train the forest and its U-Net refiner on a cohort."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
from torch import nn

from renalkit.cohort.data_list import Case
from renalkit.cohort.folds import select_training_cases, split_validation
from renalkit.cohort.loading import load_all, load_case_label, load_case_outline, load_case_scan
from renalkit.cohort.metrics import compute_overlap_scores
from renalkit.forest.augment import Example, Variation
from renalkit.forest.config import ForestConfig
from renalkit.forest.patches import AroundEachKidneyd
from renalkit.forest.training import extract_examples, train_forests
from renalkit.forest.trees import Forest
from renalkit.imaging.image import Image
from renalkit.imaging.modality import is_ct
from renalkit.imaging.resample import resample_to_label_map
from renalkit.pipeline.forest_model import ForestModel, serialize_forests
from renalkit.report.slice_rendering import SliceRenderer
from renalkit.threads import release_freed_memory
from renalkit.transforms.base import Item, LazyPreprocessedImage
from renalkit.utils.errors import InputError, require
from renalkit.workflow.datasets import SampleReaders
from renalkit.workflow.outputs import ModelOutput
from renalkit.workflow.progress import TrainingProgressBar
from renalkit.workflow.settings import Settings
from renalkit.workflow.trainer import NetworkTrainer, validate_network

# Heuristic limits.
LOGGED_EXAMPLE_COUNT = 4  # training examples that are scored and logged as overlays
MAX_VALIDATION_PATCHES = 8  # in the refiner's validation set


class ForestExamples:
    """Validate every training case, and keep the region of each that the forest needs.

    Args:
        cases: The whole cohort.
        recipe: The forest's config.
        fold: The zero-based fold to exclude, or None.
        folds: The number of folds.
    """

    def __init__(self, cases: list[Case], recipe: ForestConfig, fold: int | None, folds: int) -> None:
        self.recipe, self.cases = recipe, select_training_cases(cases, fold, folds)
        self.scan_kinds: set[str] = set()
        self.data = list(chain.from_iterable(load_all(self.cases, self._load_examples, "checking and reading")))

    def _load_examples(self, case: Case) -> list[Example]:
        scan = load_case_scan(case, "volume")
        self.scan_kinds.add("ct" if is_ct(scan) else "mri")
        guidance, label = load_case_outline(case, scan), load_case_label(case, scan)
        examples = extract_examples(self.recipe, scan, label, guidance.outlines if guidance else None, case.subject)
        return [replace(example, group=case.groups.get(next(iter(example.kidneys)))) for example in examples]


class RefinerExamples:
    """The forest's training patches, each with its posterior. Forest training populates `stacks`."""

    def __init__(self, dataset: ForestExamples, network: nn.Module, validation_share: float) -> None:
        framing = dataset.recipe.framing
        if not isinstance(framing, AroundEachKidneyd):
            raise InputError("The U-Net needs the patches of AroundEachKidneyd. Use that, or give --refine false.")
        validate_network(network, "refiner", (dataset.recipe.channel_count + 1, *framing.shape), 2)
        self._spacing_mm, self._splits = framing.spacing_mm, split_validation(dataset.cases, validation_share)
        self.stacks: list[tuple[str, np.ndarray]] = []

    def list_samples(self, stage: str, held_out: bool) -> SampleReaders:
        subjects = {case.subject for case in self._splits[held_out]}
        stacks = [stack for subject, stack in self.stacks if subject in subjects]
        return {
            f"{hashlib.sha256(stack[::4].tobytes()).hexdigest()} {index}": partial(self._make_item, stack)
            for index, stack in enumerate(stacks[: MAX_VALIDATION_PATCHES if held_out else None])
        }

    def _make_item(self, stack: np.ndarray) -> Item:
        image, label = (
            Image(np.moveaxis(channels * np.float32(1 / 255), -1, 0), np.diag([self._spacing_mm] * 3 + [1]))
            for channels in (stack[..., :-1], stack[..., -1:])
        )
        return {"image": image, "label": label, "bounds_mm": image.grid.get_bounds_mm(), "side": 0}


@dataclass(frozen=True)
class ForestTrainer:
    """Train the forests and, optionally, the U-Net refiner, then save the model.

    Attributes:
        dataset: The training examples.
        augmentation: The random variation of the examples, or None.
        patches: The number of patches that augmented copies extend the examples to.
        seed: The random seed.
        output: The destination and metadata of the model.
        settings: The run's settings.
        refiner: A factory for the U-Net's trainer, called after forest training has populated `refiner_examples`.
        refiner_examples: The U-Net's samples, or None to train no U-Net.
        keep_trees: Whether to add the new trees to those of `output.earlier`.
    """

    dataset: ForestExamples
    augmentation: Variation | None
    patches: int
    seed: int
    output: ModelOutput
    settings: Settings
    refiner: Callable[[], NetworkTrainer]
    refiner_examples: RefinerExamples | None
    keep_trees: bool = False

    def __post_init__(self) -> None:
        require(bool(self.output.earlier) or not self.keep_trees, "keep_trees", True, "false where there is no model")
        is_valid = isinstance(self.augmentation, Variation | None)
        require(is_valid, "augmentation", self.augmentation, "a Variation, or null")

    def run(self) -> Path:
        dataset, tracker, earlier = self.dataset, self.output.tracker, self.output.earlier
        overlay = {"keep_trees": True, "refine": False}
        card = self.output.build_card(dataset.cases, dataset.scan_kinds, overlay, inherit_provenance=self.keep_trees)
        with tracker.start_run("forest training"):
            forests, networks = self._train_forests(), {}
            if self.keep_trees:
                assert isinstance(earlier, ForestModel)
                forests, networks = list(map(_interleave_forests, earlier.forests, forests)), dict(earlier.networks)
            if self.refiner_examples is not None:
                trainer = self.refiner()
                with tracker.start_run("refiner"):
                    trainer.run()
                networks = {"refiner": trainer.export_network(self.settings)}
                self.refiner_examples.stacks.clear()
            model = ForestModel(card, dataset.recipe, networks, serialize_forests(forests))
            self.output.save(model)
            self._log_training_fit(model)
        return self.output.path

    def _train_forests(self) -> list[Forest]:
        with TrainingProgressBar(mininterval=1) as progress_bar:

            def update_progress(task: str, completed_count: int, total_count: int) -> None:
                if completed_count == 1:
                    progress_bar.set_description(task, refresh=False)
                    progress_bar.reset(total_count)
                progress_bar.update()

            forests = train_forests(
                self.dataset.recipe,
                self.dataset.data,
                variation=self.augmentation,
                patch_count=self.patches,
                seed=self.seed,
                stacks=self.refiner_examples.stacks if self.refiner_examples else None,
                progress=update_progress,
            )
        release_freed_memory()
        return forests

    def _log_training_fit(self, model: ForestModel) -> None:
        """Log the Dice and overlays of training examples. These verify that training worked, not generalisation."""
        examples, dice_scores, tracker = self.dataset.data, [], self.output.tracker
        stride = max(len(examples) // LOGGED_EXAMPLE_COUNT, 1)
        for index, example in enumerate(examples[::stride][:LOGGED_EXAMPLE_COUNT]):
            scan = example.scan
            kidneys = model.predictor.predict_kidneys(LazyPreprocessedImage((), scan), example.outlines)
            predicted = {side: [kidney.probability] for side, kidney in kidneys.items()}
            expected = {side: [fraction] for side, fraction in example.kidneys.items()}
            mask = scan.replace_voxels(resample_to_label_map(predicted, scan.grid))
            label = scan.replace_voxels(resample_to_label_map(expected, scan.grid))
            side_scores = [compute_overlap_scores(mask, label, side) for side in example.outlines]
            dice_scores += [scores["dice"] for scores in side_scores if scores]
            renderer = replace(SliceRenderer.from_scan(scan, mask, label), window=(0, 1))
            tracker.log_image(renderer.render_overview(), f"training_{index}")
        node_count, dice = sum(len(forest.children) for forest in model.forests), float(np.mean(dice_scores))
        tracker.log_metrics({"training_dice": dice, "nodes": node_count, "training_cases": len(self.dataset.cases)})


def _interleave_forests(earlier: Forest, new: Forest) -> Forest:
    """Join two forests with alternating trees, so that the trees evaluated before an early exit come from both."""
    tree_order = np.argsort(np.concatenate([np.arange(len(forest.roots)) for forest in (earlier, new)]), kind="stable")
    return replace(joined := Forest.join([earlier, new]), roots=joined.roots[tree_order])
