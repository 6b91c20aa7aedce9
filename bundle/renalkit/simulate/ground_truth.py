"""The volume fractions that each network learns, from a phantom. Each result is (classes, voxels)."""

import numpy as np

from renalkit.imaging.substructures import ABDOMEN_PARTS, ORGANS
from renalkit.simulate.phantom import BACKGROUND_HU, CONTENT, CYST, CYST_CORE, KIDNEY, Phantom
from renalkit.simulate.spheres import IN_LIVER, SIDE
from renalkit.simulate.subject import Subject
from renalkit.simulate.tissues import TISSUE_COUNT, Tissue
from renalkit.utils.jit import compile_kernel

MIN_ORGAN_HU = -20.0  # `Phantom.tissues` extends each organ into the adjacent fat, which is below this


def compute_part_fractions(phantom: Phantom, side: int) -> np.ndarray:
    """Return the disjoint fractions of `ABDOMEN_PARTS`, for the kidney on `side`."""
    fractions = np.zeros((len(ABDOMEN_PARTS), len(phantom.sides)), np.float32)
    _fill_parts(phantom, side, fractions)
    return fractions


def compute_organ_fractions(phantom: Phantom, subject: Subject) -> np.ndarray:
    """Return the disjoint fractions of the right and left kidneys, each with its pelvis, and then of `ORGANS`."""
    fractions = np.zeros((2 + len(ORGANS), len(phantom.sides)), np.float32)
    _fill_organs(phantom, np.r_[np.zeros(TISSUE_COUNT, bool), subject.fluid[:, SIDE] == IN_LIVER], fractions)
    return fractions


@compile_kernel
def _fill_parts(phantom: Phantom, side: int, fractions: np.ndarray) -> None:
    layers, _, contents, sides, _ = phantom
    for voxel in range(len(sides)):
        kidney, content = layers[KIDNEY, voxel], contents[voxel]
        if sides[voxel] != side:
            continue
        if content == Tissue.PELVIS or content == Tissue.CALYX:
            fractions[2, voxel] = min(layers[CONTENT, voxel], 1 - kidney)
        if kidney > 0:
            mass = min(layers[CONTENT, voxel], kidney) if content == Tissue.TUMOUR else 0
            cyst = min(layers[CYST, voxel], kidney - mass)
            core = min(layers[CYST_CORE, voxel], cyst)
            fractions[0, voxel], fractions[1, voxel] = kidney - mass - cyst, core
            fractions[3, voxel], fractions[4, voxel] = mass, cyst - core


@compile_kernel
def _fill_organs(phantom: Phantom, is_liver_cyst: np.ndarray, fractions: np.ndarray) -> None:
    layers, tissues, contents, sides, _ = phantom
    for voxel in range(len(sides)):
        kidney, tissue, content = layers[KIDNEY, voxel], tissues[voxel], contents[voxel]
        fluid = min(layers[CONTENT, voxel], 1 - kidney)
        if content == Tissue.PELVIS or content == Tissue.CALYX:
            fractions[sides[voxel] - 1, voxel] = kidney + fluid
        elif kidney > 0:
            fractions[sides[voxel] - 1, voxel] = kidney
        if is_liver_cyst[content]:
            fractions[4, voxel] = fluid
        if layers[BACKGROUND_HU, voxel] > MIN_ORGAN_HU:
            if tissue == Tissue.LIVER or tissue == Tissue.SPLEEN:
                fractions[2 if tissue == Tissue.LIVER else 3, voxel] = 1 - kidney - fluid
            elif tissue == Tissue.SPINAL_FLUID or tissue == Tissue.CORD or tissue == Tissue.ARTERY:
                fractions[6 if tissue == Tissue.ARTERY else 5, voxel] = 1 - kidney - fluid
