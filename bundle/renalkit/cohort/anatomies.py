"""Loading of real anatomy as the input of a simulation."""

from pathlib import Path

import numpy as np

from renalkit.cohort.data_list import Case
from renalkit.cohort.loading import load_case_label, load_case_scan, read_organ_names
from renalkit.imaging.geometry import SIDE_NAMES
from renalkit.imaging.io.reader import read_image
from renalkit.imaging.substructures import ORGAN_NAMES_FILE
from renalkit.simulate.anatomy import Anatomy
from renalkit.simulate.from_ct import build_anatomy_from_ct
from renalkit.simulate.from_labels import build_anatomy_from_labels
from renalkit.utils.atomic_io import compute_content_digest, write_file_atomically
from renalkit.utils.errors import InputError, translate_read_errors
from renalkit.version import __version__

MIN_KIDNEY_ML = 3  # a smaller fragment has too few points to define a shape
# The names of a CT's organ values if no file names them.
DEFAULT_ORGAN_NAMES = {1: "aorta", 2: "gallbladder", 5: "liver", 6: "pancreas", 7: "spleen", 8: "stomach"}
DEFAULT_ORGAN_NAMES |= {9: "vena_cava", 10: "portal_vein"}


def load_case_anatomy(case: Case) -> Anatomy:
    """Build an anatomy from a labelled CT or, if `case.image` equals `case.organs`, from that label map alone."""
    names, is_label_map = read_organ_names(case), case.organs == case.image
    if is_label_map and names is None:
        remedy = f'Write {ORGAN_NAMES_FILE} beside it, as in {{"44": "liver"}}.'
        raise InputError(f"{case.organs}: the values of this label map have no names. {remedy}")
    names = names or DEFAULT_ORGAN_NAMES
    image = load_case_scan(case, "any" if is_label_map else "ct")
    label = load_case_label(case, image)
    for side, name in SIDE_NAMES.items():
        if 0 < (volume_ml := np.count_nonzero(label.voxels == side) * label.grid.voxel_volume_ml) < MIN_KIDNEY_ML:
            raise InputError(f"{case.label}: {volume_ml:.1f} mL of {name} kidney is too little to simulate. Remove it.")
    if is_label_map:
        return build_anatomy_from_labels(image, names, label, seed=int(np.count_nonzero(label.voxels)))
    return build_anatomy_from_ct(image, label, read_image(case.organs) if case.organs else None, names)


def compute_anatomy_digest(case: Case) -> str:
    organ_paths = [case.organs, case.organs.with_name(ORGAN_NAMES_FILE)] if case.organs else []
    paths = [path for path in (*case.list_image_files(), *case.list_label_files(), *organ_paths) if path.exists()]
    return compute_content_digest(paths, case.options, __version__)[:24]


def load_cached_anatomy(cache_directory: Path, case: Case) -> Anatomy:
    """Return the anatomy of `case`, which is built only if `cache_directory` does not already hold it."""
    path = cache_directory / f"anatomy_{compute_anatomy_digest(case)}.npz"
    if not path.is_file():
        anatomy = load_case_anatomy(case)
        with write_file_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            np.savez(file, **anatomy._asdict())
    with translate_read_errors(path, "a cached anatomy"), np.load(path) as arrays:
        return Anatomy(**arrays)
