"""Extraction of a stage's training samples from a labelled scan, with a margin for rotation."""

from itertools import product

import numpy as np
import torch

from renalkit.cascade.config import StageConfig
from renalkit.cascade.detection import compute_mask_bounds_mm
from renalkit.imaging.geometry import SIDE_NAMES, Grid, find_bounding_box
from renalkit.imaging.image import Image
from renalkit.imaging.modality import attach_modality
from renalkit.imaging.morphology import close_mask
from renalkit.imaging.resample import shrink
from renalkit.imaging.substructures import Part, assign_pelves
from renalkit.transforms.base import Item, LazyPreprocessedImage
from renalkit.transforms.spatial import WholeScand

MAX_STORED_INTENSITY = 1000  # scanner intensities can exceed the range of float16, so they are scaled to this
CORNER_DIRECTIONS = np.array([offset for offset in product(range(-2, 3), repeat=3) if any(offset)], np.float32)


def extract_stage_samples(
    config: StageConfig,
    scan: Image,
    label: Image,
    fill_mm: float,
    margin_fraction: float,
    parts: Image,
    classes: tuple[int, ...],
) -> list[dict[str, np.ndarray]]:
    """Return one sample for a localiser, or one per kidney for a segmenter.

    Args:
        config: The stage's preprocessing.
        scan: A volume or a series.
        label: The kidney label map, on the grid of `scan`.
        fill_mm: The radius of the morphological closing of each kidney, in mm, which makes a thin rim a solid target
            on a coarse grid. 0 disables it.
        margin_fraction: The margin around each box, as a fraction of its longest side.
        parts: A label map on the grid of `scan`, of `Organ` for a localiser or `Part` for a segmenter. It may be empty.
        classes: The values of `parts` that the stage learns. A segmenter's first also takes the rest of `label`.

    Returns:
        A dictionary of arrays per sample. `voxels`, the intensities divided by `unit`, and `fractions`, those of the
        classes, are float16 with shape (x, y, z, channels).
    """
    scan, label, part_labels = scan.to_canonical(), label.to_canonical(), parts.to_canonical().voxels
    preprocessed_scan, samples = LazyPreprocessedImage(config.before, scan), []
    is_localiser = isinstance(config.view, WholeScand)
    side_labels = assign_pelves(label, part_labels) if Part.PELVIS in classes and not is_localiser else label.voxels
    masks = {side: side_labels == side for side in SIDE_NAMES}
    for mask in filter(np.any, masks.values()) if fill_mm else ():
        box = find_bounding_box(mask)
        mask[box] = close_mask(mask[box], label.grid.spacing_mm, fill_mm)
    for side in [0] if is_localiser else [side for side in masks if masks[side].any()]:
        bounds_mm = compute_mask_bounds_mm(masks[side], label.grid) if side else scan.grid.get_bounds_mm()
        size_mm, spacing_mm = np.ptp(bounds_mm, axis=0), config.view.make_grid(bounds_mm, side).spacing_mm
        extent = Grid.from_box(bounds_mm.mean(axis=0), size_mm + 2 * margin_fraction * size_mm.max(), (1, 1, 1))
        image, box = shrink(preprocessed_scan.get_region(extent), spacing_mm), scan.grid.find_covering_box(extent)
        if is_localiser:
            targets = [mask[box] for mask in masks.values()]
            targets += [(part_labels[box] == organ) & ~(targets[0] | targets[1]) for organ in classes]
        else:
            targets = [masks[side][box] & (part_labels[box] == part) for part in classes]
            targets[0] = masks[side][box] & ~np.any(targets[1:], axis=0)
        fractions = shrink(label.crop(box).replace_voxels(np.stack(targets)), spacing_mm)
        unit = np.float32(max(float(np.abs(image.voxels).max()) / MAX_STORED_INTENSITY, 1e-30))
        sample = {"voxels": _to_half(image.voxels / unit), "affine": image.affine, "unit": [unit], "side": [side]}
        sample |= {"fractions": _to_half(fractions.voxels), "label_affine": fractions.affine, "bounds_mm": bounds_mm}
        sample["corners_mm"] = _find_extreme_corners_mm(masks[side], label.grid) if side else bounds_mm
        sample["slice_axis"] = [scan.grid.spacing_mm.argmax()]
        samples.append({key: np.ascontiguousarray(value) for key, value in sample.items()})
    return samples


def to_training_item(arrays: dict[str, np.ndarray], *, is_ct: bool) -> Item:
    """Convert one sample from `extract_stage_samples` to an item for the random transforms."""
    voxels, fractions = (torch.tensor(arrays[name]).float().movedim(-1, 0).numpy() for name in ("voxels", "fractions"))
    item: Item = {"image": attach_modality(Image(voxels * arrays["unit"][0], arrays["affine"]), is_ct)}
    item |= {"label": Image(fractions, arrays["label_affine"]), "bounds_mm": arrays["bounds_mm"]}
    return item | {"corners_mm": arrays["corners_mm"]} | {key: int(arrays[key][0]) for key in ("side", "slice_axis")}


def _to_half(channels: np.ndarray) -> np.ndarray:
    # torch converts between float16 and float32 several times faster than NumPy.
    return torch.from_numpy(np.ascontiguousarray(np.moveaxis(channels, 0, -1))).half().numpy()


def _find_extreme_corners_mm(mask: np.ndarray, grid: Grid) -> np.ndarray:
    """Return voxel corners, (points, 3), whose bounding box approximates that of `mask` under any rotation."""
    box = find_bounding_box(mask)
    # Only a voxel at the end of a run along z can be extreme.
    is_end = mask[box] & ~(np.roll(mask[box], 1, 2) & np.roll(mask[box], -1, 2))
    is_end[..., [0, -1]] = mask[box][..., [0, -1]]
    points_mm = grid.crop(box).to_world(np.argwhere(is_end))
    outermost_mm = points_mm[(CORNER_DIRECTIONS @ points_mm.T.astype(np.float32)).argmax(axis=1)]
    return outermost_mm + np.sign(CORNER_DIRECTIONS @ grid.affine[:3, :3]) @ grid.affine[:3, :3].T / 2
