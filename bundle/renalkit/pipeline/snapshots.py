"""The masks of a history. Each is one bit-packed NIfTI file, cropped to the labelled region and named by its digest."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from renalkit.imaging.geometry import SIDE_NAMES, find_bounding_box
from renalkit.imaging.grid_alignment import align_to_grid
from renalkit.imaging.image import Image
from renalkit.imaging.io.nifti import write_nifti
from renalkit.imaging.io.reader import read_image
from renalkit.pipeline.history import OutlineRecord, Snapshot
from renalkit.pipeline.segmentation import Segmentation
from renalkit.utils.atomic_io import write_file_atomically

SNAPSHOT_DIRECTORY_NAME = "review"
# The (bit offset, maximum value) in a packed voxel of each image field of `Segmentation`.
LAYER_BITS = {"mask": (0, 0b11), "parts": (2, 0b111), "aorta": (5, 0b1), "organs": (6, 0b11)}
DIGEST_LENGTH = 16


def save_snapshot(directory: Path, segmentation: Segmentation, outlines: Sequence[OutlineRecord] = ()) -> Snapshot:
    """Write the layers of `segmentation` under the case directory `directory`, and return their record."""
    layers = {name: image for name in LAYER_BITS if (image := getattr(segmentation, name))}
    crops, affine, offset = _crop_layers(layers)
    digests = {name: _compute_digest(crops["mask"] == side, offset) for side, name in SIDE_NAMES.items()}
    digests |= {name: _compute_digest(crop, offset) for name, crop in crops.items() if name != "mask"}
    file_digest = hashlib.sha256(repr((digests, affine.round(2).tolist())).encode()).hexdigest()[:DIGEST_LENGTH]
    if not (path := directory / SNAPSHOT_DIRECTORY_NAME / f"{file_digest}.nii.gz").is_file():
        with write_file_atomically(path) as staging_path:
            packed = sum(crop * np.uint8(1 << LAYER_BITS[name][0]) for name, crop in crops.items())
            write_nifti(staging_path, np.asarray(packed, np.uint8), affine)
    digests.pop("aorta", None)  # The aortic region is not part of the mask that a decision applies to.
    file, sides = path.relative_to(directory).as_posix(), segmentation.cyst_labelled_sides
    return Snapshot(file=file, digests=digests, cyst_labelled_sides=sides, outlines=list(outlines))


def load_snapshot(directory: Path, snapshot: Snapshot, scan: Image) -> dict[str, Image | None]:
    """Return the image fields of `Segmentation` that `snapshot` stores, on the grid of `scan`."""
    packed, layers = read_image(directory / (snapshot.file or "")), dict[str, Image | None]()
    for name, (offset, max_value) in LAYER_BITS.items():
        layer = packed.replace_voxels(packed.voxels.astype(np.uint8, copy=False) >> offset & max_value)
        is_stored = name == "mask" or name in snapshot.digests or layer.voxels.any()
        layers[name] = align_layer(layer, scan) if is_stored else None
    return layers


def align_layer(layer: Image, scan: Image) -> Image:
    return Image(align_to_grid(layer, scan).astype(np.uint8, copy=False), scan.affine, name="the mask")


def has_same_kidneys(snapshot: Snapshot, digests: dict[str, str]) -> bool:
    return all(snapshot.digests.get(name) == digests[name] for name in SIDE_NAMES.values())


def compute_kidney_digests(mask: Image) -> dict[str, str]:
    """Return the entries of `Snapshot.digests` for the kidneys in `mask`."""
    crops, _, offset = _crop_layers({"mask": mask})
    return {name: _compute_digest(crops["mask"] == side, offset) for side, name in SIDE_NAMES.items()}


def _crop_layers(layers: dict[str, Image]) -> tuple[dict[str, np.ndarray], np.ndarray, np.ndarray]:
    """Return the labelled region of `layers` in canonical orientation, its affine, and its offset in that grid."""
    # Scanning a whole volume is fastest in its stored orientation.
    boxes = [find_bounding_box(image.voxels, 2) for image in layers.values() if image.voxels.max()]
    boxes = boxes or [(slice(0, 3),) * 3]
    box = tuple(slice(min(box[axis].start for box in boxes), max(box[axis].stop for box in boxes)) for axis in range(3))
    crops = {name: image.crop(box).to_canonical() for name, image in layers.items()}
    affine = crops["mask"].affine
    offset = np.rint(layers["mask"].to_canonical().grid.to_index(affine[:3, 3])).astype(int)
    return {name: np.asfortranarray(crop.voxels, np.uint8) for name, crop in crops.items()}, affine, offset


def _compute_digest(crop: np.ndarray, offset: np.ndarray) -> str:
    """Return a digest of the labels `crop`, which start at `offset`. It does not depend on their empty margin."""
    if not crop.any():
        return "empty"
    inner_box = find_bounding_box(crop)
    start = [int(outer + inner.start) for outer, inner in zip(offset, inner_box, strict=True)]
    content = repr((start, crop[inner_box].shape)).encode() + crop[inner_box].tobytes("F")
    return hashlib.sha256(content).hexdigest()[:DIGEST_LENGTH]
