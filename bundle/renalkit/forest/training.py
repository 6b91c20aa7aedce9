"""Train the stages of a `ForestConfig` on labelled scans."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from renalkit.forest.augment import Example, Variation
from renalkit.forest.config import ForestConfig
from renalkit.forest.geodesic import compute_chamfer_distance_mm
from renalkit.forest.growing import Samples, Stage, grow_tree
from renalkit.forest.stage_state import StageState
from renalkit.forest.trees import Forest
from renalkit.imaging.image import Image
from renalkit.imaging.outline_extraction import extract_mid_slice_outlines
from renalkit.imaging.resample import resample, shrink
from renalkit.imaging.slice_outline import Outlines
from renalkit.transforms.base import LazyPreprocessedImage
from renalkit.utils.concurrency import map_in_parallel
from renalkit.utils.errors import InputError

# Heuristic values.
NEAR_SAMPLE_FRACTION = 0.7  # of the first stage's samples; the rest come from the whole patch
NEAR_DISTANCE_MM = 12.0  # from a kidney
# Each tree excludes one fold, so the next stage trains on out-of-fold estimates, which have the errors to correct.
SUBJECT_FOLD_COUNT = 4
MIN_GROUP_SIZE = 16  # in examples, for the sampling weights
GROUP_WEIGHT_EXPONENT = -1.5
UNAUGMENTED_DIVISOR = 5  # with augmentation, at most one patch in this many is unaugmented
EXAMPLE_ZOOM = 1.3  # size of an example relative to its patch, which leaves a margin for rotation and zoom
LOG_ZOOM_MEAN = 0.03
LOG_ZOOM_SD = 0.08


def extract_examples(
    config: ForestConfig, scan: Image, label: Image, outlines: Outlines | None, subject: str
) -> list[Example]:
    """Return one example per patch of a labelled scan, cropped and downsampled for training.

    Args:
        config: Forest settings.
        scan: The scan, before preprocessing.
        label: Kidney mask whose values are the sides.
        outlines: Slice outlines by side. A side without any uses the middle slice of `label`.
        subject: Subject identifier.
    """
    preprocessed, label = config.preprocess_scan(scan), label.to_canonical()
    label_outlines = extract_mid_slice_outlines(label)
    outlines = {side: (outlines or {}).get(side, default_outlines) for side, default_outlines in label_outlines.items()}
    examples = []
    for sides in config.framing.group_sides(list(outlines)):
        enlarged_grid, _ = config.framing.make_grid(preprocessed.grid, outlines, sides, EXAMPLE_ZOOM)
        spacing_mm = config.framing.make_grid(preprocessed.grid, outlines, sides, 1)[0].spacing_mm
        region = shrink(preprocessed.get_region(enlarged_grid), spacing_mm)
        cropped_label = label.crop(label.grid.find_covering_box(enlarged_grid))
        masks = cropped_label.replace_voxels(np.stack([cropped_label.voxels == side for side in sides]))
        arrays = (region.voxels[0], *resample(shrink(masks, spacing_mm), region.grid))
        images = [Image(np.ascontiguousarray(voxels, np.float32), region.affine) for voxels in arrays]
        patch_outlines = {side: outlines[side] for side in sides if side in outlines}
        examples.append(Example(images[0], dict(zip(sides, images[1:], strict=True)), patch_outlines, subject))
    return examples


@dataclass(eq=False)
class _Volume:
    state: StageState
    labels: np.ndarray
    subject: str
    subject_fold: int
    stack: np.ndarray | None
    pools: list[tuple[np.ndarray, float]]  # flat voxel indices to sample from, each with its fraction of the samples


def train_forests(
    config: ForestConfig,
    examples: list[Example],
    *,
    variation: Variation | None = None,
    patch_count: int = 0,
    seed: int = 0,
    stacks: list[tuple[str, np.ndarray]] | None = None,
    progress: Callable[[str, int, int], None] = lambda task, completed, total: None,
) -> list[Forest]:
    """Train one forest per stage.

    Args:
        config: Forest settings.
        examples: Examples from `extract_examples`.
        variation: Augmentation, or None.
        patch_count: With `variation`, augmented copies are added until there are this many patches.
        seed: Random seed.
        stacks: If provided, it is extended with the refiner's training data: each patch's subject and an (x, y, z,
            channels) uint8 array in [0, 255] of its channels, its out-of-fold posterior and its label.
        progress: Called with the task name, the completed count and the total count.
    """
    if not examples:
        raise InputError("No training case has a labelled kidney. Check the labels and which values are the kidneys.")
    total_patch_count = max(len(examples), patch_count if variation else 0)
    # Additional copies favour the smaller groups, so that many simulated kidneys do not outweigh a few real ones.
    group_sizes = Counter(example.group for example in examples)
    weights = [max(group_sizes[example.group], MIN_GROUP_SIZE) ** GROUP_WEIGHT_EXPONENT for example in examples]
    probabilities = np.array(weights) / np.sum(weights)
    unaugmented_count = min(len(examples), total_patch_count // UNAUGMENTED_DIVISOR)
    subjects = sorted({example.subject for example in examples})
    fold_count = min(SUBJECT_FOLD_COUNT, len(subjects), *(stage.trees for stage in config.stages))

    def map_with_progress(task: str, function: Callable[[int], object], total: int) -> list:
        finished: list[int] = []

        def run_step(index: int) -> object:
            result = function(index)
            finished.append(index)
            progress(task, len(finished), total)
            return result

        return map_in_parallel(run_step, range(total))

    def prepare_volume(index: int) -> _Volume:
        rng = np.random.default_rng([seed, 0, index])
        example_index = index if index < len(examples) else rng.choice(len(examples), p=probabilities)
        example, zoom = examples[example_index], 1.0
        if variation is not None and index >= unaugmented_count:
            example, zoom = variation(example, rng), float(np.exp(rng.normal(LOG_ZOOM_MEAN, LOG_ZOOM_SD)))
        image = LazyPreprocessedImage((), example.scan)
        patch = config.prepare_patch(image, example.outlines, tuple(example.kidneys), zoom)
        fractions = np.stack([resample(kidney, patch.grid, outside=0) for kidney in example.kidneys.values()])
        labels = np.where(fractions.max(axis=0) > 0.5, fractions.argmax(axis=0) + 1, 0).astype(np.uint8)
        state, stack = StageState(patch, config), None
        if stacks is not None:
            stack = np.stack(list(map(_quantise_to_uint8, [*patch.channels, fractions[0], fractions[0]])), -1)
        del patch.channels[1:]
        near_mask = (compute_chamfer_distance_mm(labels > 0, patch.spacing_mm) < NEAR_DISTANCE_MM) & patch.scanned
        pools = [_make_pool(near_mask, NEAR_SAMPLE_FRACTION), _make_pool(patch.scanned, 1 - NEAR_SAMPLE_FRACTION)]
        return _Volume(state, labels, example.subject, subjects.index(example.subject) % fold_count, stack, pools)

    def train_stage(stage_number: int, stage: Stage) -> Forest:
        needs_estimates = stage_number < len(config.stages) or stacks is not None
        holds_out_fold = fold_count > 1 and needs_estimates

        def grow_stage_tree(tree_index: int) -> Forest:
            rng = np.random.default_rng([seed, stage_number, tree_index])
            held_out_fold = tree_index % fold_count if holds_out_fold else None
            samples = _draw_samples([volume for volume in volumes if volume.subject_fold != held_out_fold], stage, rng)
            return grow_tree(samples, stage, config.framing.spacing_mm, rng)

        def advance_volume(index: int) -> None:
            volume, state = volumes[index], volumes[index].state
            held_out_trees = np.arange(volume.subject_fold, stage.trees, fold_count) if holds_out_fold else slice(None)
            state.run_stage(stage, forest, config.framing.spacing_mm, held_out_trees)
            if stage_number == len(config.stages):
                assert volume.stack is not None and state.posteriors is not None
                volume.stack[..., -2] = _quantise_to_uint8(state.posteriors[1])
            else:
                state.begin_stage(config.stages[stage_number])
                volume.pools = [_make_pool(state.active_mask if state.active_mask.any() else state.patch.scanned, 1.0)]

        forest = Forest.join(map_with_progress(f"stage {stage_number} trees", grow_stage_tree, stage.trees))
        if needs_estimates:
            map_with_progress(f"stage {stage_number} estimates", advance_volume, len(volumes))
        return forest

    volumes = map_with_progress("patches", prepare_volume, total_patch_count)
    forests = [train_stage(stage_number, stage) for stage_number, stage in enumerate(config.stages, start=1)]
    if stacks is not None:
        stacks += [(volume.subject, volume.stack) for volume in volumes if volume.stack is not None]
    return forests


def _quantise_to_uint8(values: np.ndarray) -> np.ndarray:
    return (values * 255 + 0.5).astype(np.uint8)


def _make_pool(mask: np.ndarray, sample_fraction: float) -> tuple[np.ndarray, float]:
    return np.flatnonzero(mask).astype(np.int32), sample_fraction


def _draw_samples(volumes: list[_Volume], stage: Stage, rng: np.random.Generator) -> Samples:
    voxels, labels, samples_per_volume = [], [], stage.samples_per_tree / len(volumes)
    for volume in volumes:
        pools = [(pool, max(round(fraction * samples_per_volume), 1)) for pool, fraction in volume.pools if len(pool)]
        flat_indices = np.sort(np.concatenate([rng.choice(pool, sample_count) for pool, sample_count in pools]))
        voxels.append(np.column_stack(np.unravel_index(flat_indices, volume.labels.shape)).astype(np.int32))
        labels.append(volume.labels.ravel()[flat_indices])
    integrals, class_count = [volume.state.integrals for volume in volumes], len(volumes[0].state.patch.sides) + 1
    volume_indices = np.repeat(np.arange(len(volumes)), list(map(len, labels)))
    return Samples(integrals, volume_indices, np.concatenate(voxels), np.concatenate(labels), class_count)
