"""Conversion of a phantom's tissue fractions to the water and fat signals of one contrast."""

from typing import NamedTuple

import numpy as np

from renalkit.imaging.geometry import Grid
from renalkit.simulate.phantom import (
    ADMIXTURE,
    BACKGROUND_HU,
    CONTENT,
    CORTEX,
    MEDULLA,
    RENAL_TEXTURE,
    WALL,
    Phantom,
    clamp_unit,
)
from renalkit.simulate.subject import Subject
from renalkit.simulate.tissues import TISSUE_COUNT, Tissue
from renalkit.simulate.warping import FINE, decode_noise
from renalkit.utils.jit import compile_kernel

UNENHANCED_SOFT_TISSUE_HU = 35.0  # any excess in the source anatomy is treated as enhancement
PURE_FAT_HU = -90.0  # the fat fraction rises linearly from 0 HU to this
CT_RENAL_TEXTURE_HU = 50  # per 100 HU of the source kidney's texture


class Contrast(NamedTuple):
    """A signal model. The arrays are float32, and are indexed by `Tissue`.

    Attributes:
        is_ct: Whether the signals are in HU.
        signals: The water signal of each tissue.
        slopes: For MRI, the signal change per 100 HU of the source anatomy, which transfers its texture. For CT, the
            gain on the source anatomy's enhancement.
        texture_stds: The standard deviation of a fine random texture, in the units of `signals`.
        fat_signal: The fat signal after any suppression. It is negative if fat is out of phase with water.
    """

    is_ct: bool
    signals: np.ndarray
    slopes: np.ndarray
    texture_stds: np.ndarray
    fat_signal: float = 0.0


def shade_phantom(phantom: Phantom, subject: Subject, grid: Grid, contrast: Contrast) -> np.ndarray:
    """Return the water signal and the fat fraction of each voxel, (2, x, y, z). For CT, the fat fraction is 0.

    Args:
        phantom: The rendering of `subject` on `grid`.
        subject: The simulated patient.
        grid: The grid of the result.
        contrast: The signal model.
    """
    simple_signal, haemorrhage_signal = contrast.signals[[Tissue.CYST, Tissue.HAEMORRHAGE]]
    cyst_signals = simple_signal + subject.haemorrhage_weights * (haemorrhage_signal - simple_signal)
    content_signals = np.r_[contrast.signals, cyst_signals if contrast.is_ct else abs(cyst_signals)]
    images = np.zeros((2, len(phantom.tissues)), np.float32)
    _shade_voxels(phantom, contrast, content_signals, subject.anatomy.typical_hu, images)
    return images.reshape(2, *grid.shape)


@compile_kernel
def _shade_voxels(
    phantom: Phantom, contrast: Contrast, content_signals: np.ndarray, typical_hu: np.ndarray, images: np.ndarray
) -> None:
    (layers, tissues, contents, _, noise), (is_ct, signals, slopes, texture_stds, _) = phantom, contrast
    for voxel in range(len(tissues)):
        tissue, hu, fine = tissues[voxel], layers[BACKGROUND_HU, voxel], decode_noise(noise[voxel, FINE])
        if tissue == Tissue.AIR:
            water, fat = signals[tissue], 0.0
        elif is_ct:
            water, fat = hu + (slopes[tissue] - 1) * max(hu - UNENHANCED_SOFT_TISSUE_HU, 0), 0.0
        else:
            fat = clamp_unit(hu * (1 / PURE_FAT_HU))
            texture = min(max((hu - typical_hu[tissue]) * 0.01, -0.6), 1) * (1 - fat)
            water = (1 - fat) * abs(signals[tissue] + slopes[tissue] * texture + texture_stds[tissue] * fine)
        wall, cortex, medulla = layers[WALL, voxel], layers[CORTEX, voxel], layers[MEDULLA, voxel]
        background = 1 - wall - cortex - medulla - layers[CONTENT, voxel]
        if background < 1:
            texture = layers[RENAL_TEXTURE, voxel] * slopes[Tissue.CORTEX.value] * (CT_RENAL_TEXTURE_HU if is_ct else 1)
            content_std = texture_stds[contents[voxel] if contents[voxel] < TISSUE_COUNT else Tissue.CYST.value]
            water *= background
            content = content_signals[contents[voxel]]
            second_content = Tissue.CYST.value if contents[voxel] == Tissue.TUMOUR else Tissue.HAEMORRHAGE.value
            content += layers[ADMIXTURE, voxel] * (signals[second_content] - content)
            water += layers[CONTENT, voxel] * (content + content_std * fine)
            water += cortex * signals[Tissue.CORTEX.value] + medulla * signals[Tissue.MEDULLA.value]
            water += (cortex + medulla) * (texture + texture_stds[Tissue.CORTEX.value] * fine)
            water += wall * signals[Tissue.CYST_WALL.value]
        images[0, voxel], images[1, voxel] = water, background * fat
